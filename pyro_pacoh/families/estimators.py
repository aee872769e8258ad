"""Estimators of ln Z for `GP` and `Linear`, where the closed form is missing or too dear."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from ..errors import ModelError
from ..likelihoods import Categorical, Smooth
from ..model.evidence import Estimate, Evidence, Exact
from ..model.predictive import Adapted
from ..parts import Tree
from ..runtime.batching import outside_vmap
from ..runtime.tracing import Sites
from ..settings import check_count
from ..tasks import Batch
from .conditioned import Conditioned
from .functions import Functions
from .moment_matching import propagated
from .natural_gradient import ROUNDS_TO_PREDICT, Factors, ascend
from .priors import GaussianPrior, TaskPrior
from .processes import Update
from .targets import Targets

if TYPE_CHECKING:
    from ..model.base import Model

_LEAST_PRECISION = 1e-6


@dataclass(frozen=True)
class Variational(Evidence):
    """The bound ln Z ≥ t E_q ln p(y | f) − KL(q ‖ P_φ), for a Gaussian q over a task's function.

    q is the prior conditioned on one Gaussian pseudo-observation per target. Natural-gradient steps
    find these anew for each bound, so it has no noise and keeps no state for a task. Under a
    softmax q takes the classes' functions to be independent.

    Args:
        rounds: the steps taken for each bound.
    """

    rounds: int = 6

    is_smooth = True

    def __post_init__(self) -> None:
        check_count("rounds", self.rounds)

    def check(self, model: "Model") -> None:
        is_smooth = isinstance(model.likelihood, Smooth | Categorical)
        if not isinstance(model.family, GaussianPrior) or not is_smooth or model.is_exact:
            raise ModelError(
                "Variational suits GP and Linear with one of the library's likelihoods, where "
                "there is no closed form. Leave the choice to the model."
            )

    def estimate(self, model: "Model", phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        family = cast(GaussianPrior, model.family)
        functions, values = family.prior_of(phi, batch)
        targets = _targets(family, values, batch, power)
        # At the best pseudo-observations the bound is flat in them, so they need no gradient.
        with torch.no_grad():
            observations = _for_all_priors(family, functions, targets, self.rounds)
        _, mean, variance = fitted = functions.fitted(*observations)
        terms = targets.powers * targets.expected_log_prob(mean, variance)
        return Estimate(_bound(terms, observations, fitted), torch.full_like(power, math.inf))

    def adapt(self, model: "Model", phis: Sites, context: Batch, power: Tensor) -> Adapted:
        return Conditioned.of(
            cast(GaussianPrior, model.family), phis, context, power, self._observed
        )

    def _observed(
        self, family: GaussianPrior, prior: TaskPrior, context: Batch, power: Tensor
    ) -> tuple[Tensor, Tensor]:
        targets = _targets(family, prior.values, context, power)
        found = pseudo_observations(prior.functions, targets, max(self.rounds, ROUNDS_TO_PREDICT))
        is_censored = "censored" in targets.values
        return propagated(prior.functions, targets, *found) if is_censored else found


def pseudo_observations(
    functions: Functions, targets: Targets, rounds: int
) -> tuple[Tensor, Tensor]:
    """Gaussian observations and their precisions, with which the prior becomes q."""

    def observations(factors: Factors) -> tuple[Tensor, Tensor]:
        return factors.shift / factors.precision, targets.powers * factors.precision

    def assess(factors: Factors) -> tuple[Factors, Tensor | None]:
        current = observations(factors)
        _, mean, variance = fitted = functions.fitted(*current)
        expected, slope, curvature = targets.expectation(mean, variance)
        curvature = curvature.clamp(min=_LEAST_PRECISION)
        bound = None if expected is None else _bound(targets.powers * expected, current, fitted)
        return Factors(curvature * mean + slope, curvature), bound

    observed, precision = observations(ascend(assess, targets.start(), rounds))
    return observed.detach(), precision.detach()


def _for_all_priors(
    family: GaussianPrior, functions: Functions, targets: Targets, rounds: int
) -> tuple[Tensor, Tensor]:
    """`pseudo_observations` outside `vmap`, where all priors' tasks are one batch."""
    process = functions.process
    by_name = targets.values | {"y": targets.y, "powers": targets.powers}
    by_name |= {} if functions.nugget is None else {"nugget": functions.nugget}

    def together(*stacked: Tensor) -> tuple[Tensor, ...]:
        mean, matrix, *rest = (part.flatten(0, 1) for part in stacked)
        values, own = dict(zip(by_name, rest, strict=True)), process.of_matrix(mean, matrix)
        y, powers, nugget = values.pop("y"), values.pop("powers"), values.pop("nugget", None)
        merged = Functions(family.layout, own, own, None, nugget, None)
        observed = type(targets)(family.likelihood, values, y, powers)
        with torch.no_grad():
            found = pseudo_observations(merged, observed, rounds)
        return tuple(part.unflatten(0, stacked[0].shape[:2]) for part in found)

    matrix = process.matrix.expand(*process.mean.shape, -1)
    values = (value.expand_as(functions.mean) for value in by_name.values())
    observed, precision = outside_vmap(together, process.mean, matrix, *values)
    return observed, precision


def _targets(family: GaussianPrior, values: Tree, batch: Batch, power: Tensor) -> Targets:
    return Targets.of(family.likelihood, values, batch.y, batch.powers(power), family.latent_shape)


def _bound(
    expected: Tensor, observations: tuple[Tensor, Tensor], fitted: tuple[Update, Tensor, Tensor]
) -> Tensor:
    """Each task's sum of `expected`, less KL(q ‖ prior)."""
    (observed, precision), (update, mean, variance) = observations, fitted
    misfit = precision * ((observed - mean).square() + variance)
    normaliser = (update.log_det + update.quadratic).reshape(len(mean), -1).sum(-1)
    return (expected + misfit / 2).flatten(1).sum(-1) - normaliser / 2


@dataclass(frozen=True)
class Blocks(Evidence):
    """A large task's ln Z as the sum over random blocks of its points, each taken as a task.

    This composite likelihood ignores the correlation between blocks, so it is not a bound. In
    return a step's cost does not grow with a task's size. A task that fits in one block is left
    whole, and a new task is always adapted on all its points.

    Args:
        size: the points in a block.
        count: the most blocks of one task in a step. Their sum is scaled up to the whole task.
        evidence: how a block's ln Z is worked out.
    """

    size: int = 64
    count: int = 2
    evidence: Evidence = Exact()  # noqa: RUF009

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_count("count", self.count)

    def check(self, model: "Model") -> None:
        self.evidence.check(model)

    def estimate(self, model: "Model", phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        tasks, points = batch.mask.shape
        if points <= self.size:
            return self.evidence.estimate(model, phi, batch, power)
        count = min(self.count, points // self.size)
        keys = torch.rand(tasks, points, device=power.device) + ~batch.mask  # padding comes last
        chosen = keys.argsort(-1)[:, : count * self.size].reshape(-1, self.size)
        rows = torch.arange(tasks, device=power.device).repeat_interleave(count)
        blocks = batch.take(rows, chosen)
        terms, sample_size = self.evidence.estimate(model, phi, blocks, power[rows])
        share = blocks.sizes.view(tasks, count).sum(-1) / batch.sizes
        return Estimate(terms.view(tasks, count).sum(-1) / share, sample_size[::count])

    def adapt(self, model: "Model", phis: Sites, context: Batch, power: Tensor) -> Adapted:
        return self.evidence.adapt(model, phis, context, power)
