"""Task solvers that weigh draws of the hypothesis. They serve any program."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..errors import ModelError
from ..inference.target import Target
from ..runtime.batching import outside_vmap
from ..runtime.tracing import Sites
from ..settings import check_count
from ..tasks import Batch
from .modes import Modes
from .predictive import Adapted, Sampled
from .proposal import at_the_mode, near_the_mode
from .solver import Estimate, Served, TaskModel, TaskSolver, gibbs_target

# A fit averages out an estimator's noise over its steps; a prediction has only one try.
DRAWS_TO_PREDICT = 1024
MOST_FOR_IMPORTANCE = 1000  # latents; a task's Hessian has their square
_STARTS, _DRAWS_FOR_A_START = 6, 8
_SCANS_FOR_A_GRADIENT = 32
# Below this effective sample size, a fit warns and so does its diagnosis.
LEAST_SAMPLE_SIZE = 2.0


@dataclass(frozen=True)
class WeightedDraws(TaskSolver[Served]):
    """ln Z̃ = logsumexp(log weights) − ln L over L draws. It is low on average, never high."""

    samples: int = 16

    def __post_init__(self) -> None:
        check_count("samples", self.samples)

    @abstractmethod
    def weighted(
        self, model: Served, phi: Sites, batch: Batch, power: Tensor, count: int, shared: bool
    ) -> tuple[Tensor, Tensor]:
        """Hypotheses (B, count, D) and their log weights. Tasks may share noise if `shared`."""

    def estimate(self, model: Served, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        _, log_weights = self.weighted(model, phi, batch, power, self.samples, False)
        return Estimate.from_weights(log_weights.nan_to_num(-math.inf, neginf=-math.inf))

    def adapt(self, model: Served, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        priors = len(next(iter(phis.values())))
        count = max(self.samples, 2 * (DRAWS_TO_PREDICT // (2 * priors)))
        with torch.no_grad():
            z, log_weights = model.hypotheses.independently(
                lambda phi: self.weighted(model, phi, context, power, count, True), phis
            )
        log_weights = log_weights.nan_to_num(-math.inf, neginf=-math.inf)
        return Sampled(model, phis, context, log_weights.log_softmax(-1), z)


@dataclass(frozen=True)
class PriorSampling(WeightedDraws):
    """Draws from the prior, weighted by their likelihood: the estimator of PACOH-NN.

    It is cheap at any size, but once a task's data are informative one draw takes all the weight,
    and the estimate is far too low.

    Args:
        samples: L, the draws for each prior and task.
    """

    serves_to_predict = False

    def weighted(
        self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor, count: int, shared: bool
    ) -> tuple[Tensor, Tensor]:
        hypotheses = model.hypotheses
        if hypotheses.can_reparameterise:
            z = hypotheses.draw(phi, batch, count)
            return z, power[:, None] * hypotheses.log_likelihood(phi, z, batch)
        # The draws carry no gradient, so a term of value zero carries the prior's score.
        (z,) = for_all_priors(lambda phis: (_draws(model, phis, batch, count),), phi)
        log_prior, log_likelihood = hypotheses.score(phi, z, batch)
        return z, power[:, None] * log_likelihood + log_prior - log_prior.detach()


@dataclass(frozen=True)
class ImportanceSampling(WeightedDraws):
    """Draws from each task's own Laplace approximation q, weighted by P_φ(h) p(S | h)^t / q(h).

    It stays accurate when tasks are informative, and is exact when the Gibbs posterior is
    Gaussian. The proposal is worked out on the spot, so memory does not grow with the number of
    tasks. It needs a Hessian, which suits up to several hundred latents a task. A task's
    discrete latents are enumerated, with an approximation for each combination of their values.

    Args:
        samples: L, the draws for each prior and task.
        starts: searches for a mode. With more than one, q mixes their results half and half with
            the prior itself, which covers what they miss. By default there are 6 if the prior is
            a mixture or a flow, or if a scan of some tasks found several modes; otherwise 1.
        quadrature: take Gauss-Hermite nodes for up to three latents, and for more take draws that
            have exactly q's covariance. The result is closer, and so is its gradient, but it is
            not sure to be low on average. NUTS asks for this by itself, and so does any fit of a
            `MetaModel` with one latent a task.
    """

    starts: int | None = None
    quadrature: bool = False

    is_smooth = True

    def for_fixed_noise(self) -> Self:
        return replace(self, quadrature=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.starts is not None:
            check_count("starts", self.starts)

    @property
    def advice(self) -> str:
        return (
            "The tasks' posteriors are far from Gaussian. Give a task's latents a non-centred "
            f"form, or try objective=PACOH(ImportanceSampling({8 * self.samples})), with starts=6 "
            "if they may have several modes."
        )

    def check(self, model: TaskModel) -> None:
        capabilities = model.data.capabilities
        if not capabilities.has_continuous_latents:
            raise ModelError(
                "A task of this model has no continuous latent to sample, and its evidence is "
                "exact. Leave the choice to the model, or use Exact()."
            )
        if capabilities.discrete and (self.starts or 1) > 1:
            raise ModelError(
                "With a discrete latent there is one search for each of its values. Leave out "
                "starts=."
            )

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        if self.starts is None and model.data.capabilities.several_modes:
            return replace(self, starts=_STARTS).adapt(model, phis, context, power)
        return super().adapt(model, phis, context, power)

    def weighted(
        self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor, count: int, shared: bool
    ) -> tuple[Tensor, Tensor]:
        capabilities = model.data.capabilities
        is_plain = not (capabilities.discrete or capabilities.grows)
        has_several = capabilities.has_flexible_prior or capabilities.several_modes == "tasks"
        starts = self.starts or (_STARTS if has_several and is_plain else 1)
        if starts > 1 and self.quadrature and not capabilities.has_flexible_prior:
            return _by_cubature(model, phi, batch, power, count, starts)
        if starts > 1:
            return _from_several_starts(model, phi, batch, power, count, starts)
        z, log_proposal = for_all_priors(
            lambda phis: near_the_mode(model, phis, batch, power, count, shared, self.quadrature),
            phi,
        )
        log_prior, log_likelihood = model.hypotheses.score(phi, z, batch)
        return z, log_prior + power[:, None] * log_likelihood - log_proposal


def _from_several_starts(
    model: TaskModel, phi: Sites, batch: Batch, power: Tensor, count: int, starts: int
) -> tuple[Tensor, Tensor]:
    near, pooled = (count + 1) // 2, starts * _DRAWS_FOR_A_START

    def propose(phis: Sites) -> tuple[Tensor, Tensor]:
        drawn = _draws(model, phis, batch, pooled + count - near)
        pool, from_prior = drawn.split([pooled, count - near], -2)
        modes = Modes(_target(model, phis, batch, power), starts, pool)
        z = torch.cat([modes.draw(near), from_prior], -2)
        return z, modes.log_density(z)

    z, log_near = for_all_priors(propose, phi)
    log_prior, log_likelihood = model.hypotheses.score(phi, z, batch)
    share = torch.tensor(near / count).to(power)
    log_proposal = torch.logaddexp(share.log() + log_near, (1 - share).log() + log_prior.detach())
    return z, log_prior + power[:, None] * log_likelihood - log_proposal


def _by_cubature(
    model: TaskModel, phi: Sites, batch: Batch, power: Tensor, count: int, starts: int
) -> tuple[Tensor, Tensor]:
    """A rule at each mode, so that the estimate is smooth in φ."""

    z, log_proposal = for_all_priors(
        lambda phis: Modes(_target(model, phis, batch, power), starts).nodes(count), phi
    )
    log_prior, log_likelihood = model.hypotheses.score(phi, z, batch)
    return z, log_prior + power[:, None] * log_likelihood - log_proposal


def missed_mass(model: TaskModel, phis: Sites, batch: Batch) -> Tensor:
    """The share of each posterior, (K, B), that lies at other modes than a single search finds."""
    target = _target(model, phis, batch, torch.ones_like(batch.sizes))
    single = at_the_mode(target, torch.zeros_like(target.centre))
    return Modes(target, _STARTS).share_apart_from(single)


def _target(model: TaskModel, phis: Sites, batch: Batch, power: Tensor) -> Target:
    """A scan keeps no graph, so it can take many points in a call."""
    target = gibbs_target(model, phis, batch, power)
    return replace(target, points=len(target.centre) * batch.y.numel() // _SCANS_FOR_A_GRADIENT)


def _draws(model: TaskModel, phis: Sites, batch: Batch, count: int) -> Tensor:
    """Draws from K priors, (K, B, count, D), that carry no gradient."""
    hypotheses = model.hypotheses
    return hypotheses.independently(lambda phi: hypotheses.draw(phi, batch, count), phis)


def for_all_priors(function: Callable[[Sites], tuple[Tensor, ...]], phi: Sites) -> list[Tensor]:
    """From code written for one φ, call `function` once on all the priors being batched.

    `function` runs outside `vmap`, so it may loop until convergence and use autograd. Its results
    have the priors on a first axis; those of this φ come back, without gradients.
    """
    return outside_vmap(
        lambda *values: function(dict(zip(phi, values, strict=True))), *phi.values()
    )
