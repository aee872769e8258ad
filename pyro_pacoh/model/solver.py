"""A task solver takes a model, φ and tasks, and finds each task's Gibbs posterior and its ln Z.

Q(h) = P_φ(h) p(S | h)^t / Z, where t is the likelihood's power.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..errors import ApproximationWarning, ModelError, warn
from ..inference.method import Method, Schedule
from ..inference.names import MethodLike, method_named
from ..inference.quality import diverged
from ..inference.target import Latents, Target
from ..runtime.tracing import Sites
from ..settings import Settings, check_count
from ..tasks import Batch
from .hypotheses import Hypotheses
from .predictive import Adapted, Sampled
from .program import Program


class ClosedForm(Protocol):
    """A way to a model's ln Z and Gibbs posteriors that has no error."""

    def log_evidence(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor:
        """For one φ and B tasks, each likelihood to its `power`."""

    def condition(self, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        """For K priors along the first axis of `phis`."""


class TaskModel(Program, Protocol):
    """What a solver needs of a `Model`."""

    @property
    def hypotheses(self) -> Hypotheses: ...

    @property
    def closed_form(self) -> ClosedForm | None: ...


# The kind of model that a solver serves: a family's own may need more than the protocol.
Served = TypeVar("Served", bound=TaskModel)


class Estimate(NamedTuple):
    """ln Z of each task, and the effective sample size behind it: infinite if it is exact."""

    log_evidence: Tensor
    sample_size: Tensor

    @classmethod
    def from_weights(cls, log_weights: Tensor) -> "Estimate":
        """The log of the mean of each task's weights, (B, L)."""
        sample_size = 1 / log_weights.detach().softmax(-1).square().sum(-1)
        return cls(log_weights.logsumexp(-1) - math.log(log_weights.shape[-1]), sample_size)


class TaskSolver(Settings, ABC, Generic[Served]):
    """Every solver can `adapt`. One that also knows the posterior's normaliser can `estimate`."""

    is_exact: ClassVar[bool] = False
    is_smooth: ClassVar[bool] = False  # under fixed random numbers, nearly the exact ln Z
    serves_to_predict: ClassVar[bool] = True  # its posterior is good enough to be the default
    runs_a_method: ClassVar[bool] = False  # a fit for each task, too slow to make unasked

    @abstractmethod
    def adapt(self, model: Served, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        """Adapt with each likelihood to its `power`, (B,). `phis` has K priors on a first axis."""

    def estimate(self, model: Served, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        """ln Z for one φ and B tasks, each likelihood to its `power`; differentiable in φ."""
        raise ModelError(f"{self!r} does not give ln Z. Use Exact() or ImportanceSampling().")

    @property
    def gives_evidence(self) -> bool:
        """Whether it can `estimate`."""
        return type(self).estimate is not TaskSolver.estimate

    def for_fixed_noise(self) -> Self:
        """The form to use when every call gets the same random numbers."""
        return self

    @property
    def advice(self) -> str:
        """What to do if few of its draws are effective."""
        return f"In place of {self!r}, try objective=PACOH(ImportanceSampling()), or more samples."

    @property
    def words(self) -> str:
        """What ends "adaptation by …" in a sentence."""
        return type(self).__name__

    @property
    def takes_padding(self) -> bool:
        """Whether contexts of several sizes may share a batch."""
        return True

    def check(self, model: Served) -> None:
        """Refuse a model for which this cannot work."""


SolverLike = MethodLike | TaskSolver | None


@dataclass(frozen=True)
class Exact(TaskSolver):
    """The model's closed form."""

    is_exact = is_smooth = True

    @property
    def words(self) -> str:
        return "the exact formula"

    def check(self, model: TaskModel) -> None:
        closed_form_of(model)

    def estimate(self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        log_evidence = closed_form_of(model).log_evidence(phi, batch, power)
        return Estimate(log_evidence, torch.full_like(power, math.inf))

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        return closed_form_of(model).condition(phis, context, power)


def closed_form_of(model: TaskModel) -> ClosedForm:
    """Refuse a model that has none."""
    if (found := model.closed_form) is None:
        raise ModelError(
            f"This {type(model).__name__} has no closed form, which takes Gaussian latents that "
            "enter a normal observation linearly. Leave the choice to the model, or use "
            "ImportanceSampling()."
        )
    return found


def gibbs_target(model: TaskModel, phis: Sites, batch: Batch, power: Tensor) -> Target:
    """The Gibbs posteriors of all priors and tasks as one target of batch shape (K, B).

    A search starts with the prior's own spread.
    """
    hypotheses = model.hypotheses
    with torch.no_grad():
        centre, spread = hypotheses.over(lambda phi: hypotheses.typical(phi, batch), phis)
    return Target(tempered(model, phis, batch, power), centre[:, :, None], spread[:, :, None], 1.0)


def tempered(
    model: TaskModel, phis: Sites, batch: Batch, power: Tensor
) -> Callable[[Tensor], Tensor]:
    """The unnormalised log Gibbs posteriors, as a function of z of shape (K, B, L, D)."""
    score = model.hypotheses.scorer(phis, batch)

    def log_joint(z: Tensor) -> Tensor:
        log_prior, log_likelihood = score(z)
        return log_prior + power[:, None] * log_likelihood

    return log_joint


@dataclass(frozen=True)
class Optimised(TaskSolver):
    """The Gibbs posterior by any method or guide, started from the prior.

    Args:
        learning_rate: in units of the prior's spread.
        draws: the hypotheses that a guide or `NUTS` gives a task, over all priors.
    """

    method: Method
    steps: int = 300
    learning_rate: float = 0.15
    draws: int = 512

    runs_a_method = True

    @property
    def words(self) -> str:
        return f"{self.steps:,} steps of {type(self.method).__name__}"

    def __post_init__(self) -> None:
        check_count("draws", self.draws)
        Schedule(self.steps, self.learning_rate)
        object.__setattr__(self, "method", method_named(self.method))

    @property
    def takes_padding(self) -> bool:
        return not self.method.reads_data

    def check(self, model: TaskModel) -> None:
        if not model.data.capabilities.has_continuous_latents:
            raise ModelError(
                "A task of this model has no continuous latent to optimise, and its posterior is "
                'exact. Leave out method=, or use "exact".'
            )

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        target = gibbs_target(model, phis, context, power)
        method = self.method.bind(_latents(model, phis, context, target))
        count = math.ceil(self.draws / len(target.centre))
        if method.is_sampler:
            parameters = _sampled(method, target, max(self.steps, 2 * count))
        else:
            parameters = method.solve(target, Schedule(self.steps, self.learning_rate))
            count = count if method.has_density else parameters.shape[-2]
        z = target.unstandardise(method.draw(parameters, target.size, count)[0])
        return Sampled(model, phis, context, z.new_full(z.shape[:-1], -math.log(z.shape[-2])), z)


def _latents(model: TaskModel, phis: Sites, context: Batch, target: Target) -> Latents:
    def prior(phi: Sites, x: Tensor, y: Tensor, covariates: Tensor, extras: Sites) -> None:
        model.prior(phi, x, covariates, **extras)

    priors, tasks = target.centre.shape[:2]
    parts = {"x": context.x, "y": context.y, "covariates": context.covariates}
    known = tree_map(
        lambda part: part.expand(priors, *part.shape), parts | {"extras": dict(context.extras)}
    )
    known["phi"] = {name: v[:, None].expand(-1, tasks, *v.shape[1:]) for name, v in phis.items()}
    return Latents(prior, target.centre, target.spread, known, model.hypotheses.can_vectorize)


def _sampled(method: Method, target: Target, steps: int) -> Tensor:
    state, diverging = method.first_state(target), 0.0
    for state, statistics in method.iterate(target, Schedule(steps, 1.0), state):  # noqa: B020, B007
        diverging += statistics.get("diverging", 0.0)
    if caveat := diverged(diverging / (steps - steps // 2)):
        warn(caveat, ApproximationWarning)
    return state.parameters
