"""Meta-learning by adjusting priors (Amit and Meir 2018)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..families.bnn import BNN
from ..inference.map import MAP
from ..inference.method import Schedule
from ..inference.target import Target
from ..inference.vi import mirrored_noise
from ..model.base import Defaults, Model
from ..model.objectives import Objective
from ..model.predictive import Adapted, Sampled
from ..model.solver import TaskSolver
from ..model.temperatures import Temperatures
from ..objectives.offsets import check_has_weights
from ..runtime.tracing import Sites
from ..settings import check_count, check_positive
from ..tasks import Batch, Tasks
from .wrapper import Wrapper, check_model, flat_site

_SITE = "mlap.posteriors"
_DELTA = 0.1
_MAX_PARAMETERS = 200_000_000

# Maps hypotheses (..., L, D) to their log prior and their summed log likelihood, each (..., L).
Score = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class MLAP(Wrapper):
    """Learns the prior together with a diagonal Gaussian Q_i for every training task, from

        L̂(Q_i, S_i) + weight · √((KL(Q_i ‖ P) + ln(2 n m_i/δ)) / (2(m_i − 1))),   δ = 0.1.

    A new task minimises the same. The base model's hyper-prior, weighted through λ, replaces
    the bound's term across tasks. The Q_i are part of the fit, so its size grows with n.

    Args:
        base: any model with weights.
        weight: the bound has 1, for a loss in [0, 1]. The log loss has no such range.
        samples: draws from each Q_i in a step.
        steps, learning_rate: of a new task's optimisation; the rate is in the prior's sds.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(MLAP(steps=5), tasks, steps=5, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).stddev.shape
    (2,)
    """

    base: Model = field(default_factory=partial(BNN, adapt="all"))
    weight: float = 1.0
    samples: int = 2
    steps: int = 200
    learning_rate: float = 0.1

    refuses = ("pooled", "keep_missing")  # they add weights for each row

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("weight", self.weight)
        check_count("samples", self.samples)
        Schedule(self.steps, self.learning_rate)

    def own_statistics(self, base: Model, tasks: Tasks) -> dict[str, Any]:
        check_has_weights(base, tasks, "MLAP")
        shape = len(tasks), 2 * base.hypotheses.size()
        if math.prod(shape) > _MAX_PARAMETERS:
            raise InputError(
                f"MLAP keeps {shape[1]:,} numbers for each of {shape[0]:,} tasks, which is too "
                "many. Use fewer tasks or adapting weights, or fit the base model by itself."
            )
        return {"posteriors": shape}

    def hyper_prior(self) -> Sites:
        start = torch.zeros(self.data.statistics.posteriors, **self.data.like)
        return self.base.hyper_prior() | {_SITE: flat_site(_SITE, start)}

    def for_tasks(self, phi: Sites, positions: Tensor) -> Sites:
        return phi | {_SITE: phi[_SITE][positions]}

    def defaults(self, tasks: Tasks) -> Defaults:
        defaults = self.base.defaults(tasks)
        return replace(defaults, methods=(MAP(),), steps=2 * defaults.steps)

    def default_objective(self) -> Objective:
        return McAllester()

    def task_bounds(
        self, score: Score, frame: tuple[Tensor, Tensor], q: Tensor, sizes: Tensor
    ) -> Tensor:
        """The bound of each task, (..., B), for q of shape (..., B, 1, 2D).

        q holds the mean and the log sd of Q, in units of the prior's mean and sd, `frame`.
        """
        (centre, spread), (loc, log_scale) = frame, q.chunk(2, -1)
        u = loc + log_scale.exp() * mirrored_noise((self.samples, loc.shape[-1]), loc)
        log_prior, log_likelihood = score(torch.addcmul(centre, spread, u))
        to_gaussian = ((loc.square() + (2 * log_scale).exp() - 1) / 2 - log_scale).sum((-2, -1))
        gaussian = -((u.square() + math.log(2 * math.pi)) / 2 + spread.log()).sum(-1)
        kl = to_gaussian + (gaussian - log_prior).mean(-1)  # the second term is 0 for a Gaussian
        confidence = (2 * self.data.statistics.posteriors[0] * sizes.clamp(min=1) / _DELTA).log()
        complexity = ((kl + confidence).clamp(min=1e-6) / (2 * (sizes - 1).clamp(min=1))).sqrt()
        return -log_likelihood.mean(-1) / sizes.clamp(min=1) + self.weight * complexity


@dataclass(frozen=True)
class McAllester(Objective):
    """The objective of `MLAP`: −β_i times task i's bound."""

    name = "mlap"
    fidelity = "surrogate"  # it has no value for a task outside the fit

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        check_model(model, MLAP, "This objective")
        return super().complete(model, tasks, context_size)

    def adaptation(self, model: Model) -> TaskSolver:
        return MinimisedBound()

    def __call__(self, model: Any, phi: Sites, batch: Batch, temperatures: Temperatures) -> Tensor:
        centre, spread = (part[:, None] for part in model.hypotheses.typical(phi, batch))
        score = model.hypotheses.differentiable_scorer(phi, batch)
        bounds = model.task_bounds(score, (centre, spread), phi[_SITE][:, None], batch.sizes)
        return -temperatures.betas(batch.sizes) * bounds


@dataclass(frozen=True)
class MinimisedBound(TaskSolver):
    """`draws` hypotheses from the Gaussian that minimises a new task's bound."""

    draws: int = 32

    def check(self, model: Model) -> None:
        check_model(model, MLAP, "MinimisedBound")

    def adapt(self, model: Any, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        hypotheses = model.hypotheses
        frame = hypotheses.over(lambda phi: hypotheses.typical(phi, context), phis)
        centre, spread = (part.detach()[:, :, None] for part in frame)
        bounds = partial(model.task_bounds, hypotheses.scorer(phis, context), (centre, spread))
        zero = torch.zeros_like(torch.cat([centre, spread], -1))
        target = Target(lambda q: -bounds(q, context.sizes)[..., None], zero, zero + 1, jitter=0.0)
        q = MAP().solve(target, Schedule(model.steps, model.learning_rate))
        loc, log_scale = q.where(context.mask.any(-1)[:, None, None], 0).chunk(2, -1)
        u = loc + log_scale.exp() * mirrored_noise((self.draws, loc.shape[-1]), loc)
        z = torch.addcmul(centre, spread, u)
        return Sampled(model, phis, context, z.new_full(z.shape[:-1], -math.log(self.draws)), z)
