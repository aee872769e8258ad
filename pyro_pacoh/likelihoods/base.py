"""What every likelihood is, and how it meets the way in which a row was measured."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution

from ..errors import InputError, ModelError
from ..parts import Sizes, Tree
from ..settings import Settings, is_ours
from ..tasks import Scaling, Schema, Tasks
from ..tasks.batch import MEASURES
from .quadrature import expected_derivatives
from .tails import log_tail
from .warps import Warp, Warped

# The largest |f| that a link takes; exp of it is finite in single precision, also when squared.
MOST_LOG = 40.0

_WHO_TAKES = {
    "exposure": "Poisson(), NegativeBinomial() or their forms with extra zeros",
    "trials": "Binomial()",
    "stderr": "Gaussian() or StudentT(), without a warp",
    "censored": "a likelihood for numbers",
}


class Hypothesis(NamedTuple):
    """A task's function at its inputs, (m, *latent_shape), and the likelihood's values."""

    f: Tensor
    values: Tree


class Likelihood(Settings, ABC):
    """The distribution of one target given f. Calling it is the `likelihood` of a Pyro model.

    It knows nothing of where f comes from. Its hyper-parameters are scalars, which reach it by name
    in `values`, each broadcastable against f. So do those of the row's "exposure", "trials",
    "stderr" and "censored" that it lists in `measures`.
    """

    warp: Warp | None = None
    takes_classes: ClassVar[bool] = False
    # A possible target, which takes the place of one that was not measured.
    filler: ClassVar[float] = 1.0

    def hyper_prior(self, sizes: Sizes) -> Tree:
        """A distribution, or a fixed tensor, for each hyper-parameter by name."""
        return {}

    @abstractmethod
    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        """The distribution of g(y), which without a warp is y."""

    @property
    def is_overridden(self) -> bool:
        """Whether a user's subclass replaced `unwarped`, so inherited shortcuts may be untrue."""
        own, *others = [cls for cls in type(self).__mro__ if "unwarped" in vars(cls)]
        return not is_ours(own) and others != [Likelihood]

    def distribution(self, values: Tree, f: Tensor) -> Distribution:
        """The distribution of the targets, before any censoring."""
        return self.to_targets(values, self.unwarped(values, f))

    def __call__(
        self, hypothesis: Hypothesis, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Tensor:
        if not isinstance(hypothesis, tuple) or len(hypothesis) != 2:
            raise ModelError(
                f"{self!r} takes likelihoods.Hypothesis(f, values), with its own hyper-parameters "
                f'by name, as in {{"noise": noise}}; not a {type(hypothesis).__name__}.'
            )
        f, values = hypothesis
        for name in extras.keys() & set(MEASURES):
            values = values | {name: extras[name][(..., *[None] * (f.dim() - extras[name].dim()))]}
        return _observe(self, f, values, y, extras)

    def log_prob(self, values: Tree, f: Tensor, y: Tensor) -> Tensor:
        """ln p(y | f), which for a censored row is the probability of its tail."""
        warped, log_slope = self.from_targets(values, y)
        if "censored" in values:
            log_slope = log_slope * (values["censored"] == 0)
        return self.warped_log_prob(values, f, warped) + log_slope

    def warped_log_prob(self, values: Tree, f: Tensor, warped: Tensor) -> Tensor:
        """`log_prob` of g(y)."""
        fn = self.unwarped(values, f)
        found = fn.log_prob(warped)
        if (side := values.get("censored")) is None:
            return found
        return found.where(side == 0, log_tail(fn, warped, side > 0))

    def to_targets(self, values: Tree, fn: Distribution) -> Distribution:
        """The distribution of y, from that of g(y)."""
        return Warped(fn, self.warp.to_targets(values)) if self.warp else fn

    def from_targets(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor | float]:
        """g(y), and ln g′(y)."""
        if not self.warp:
            return y, 0.0
        transform = self.warp.to_targets(values).inv
        warped = transform(y)
        return warped, transform.log_abs_det_jacobian(y, warped)

    def alternatives(self) -> list["Likelihood"]:
        """Other likelihoods for the same targets, for `tune` to try."""
        return []

    def readable(self, values: Tree) -> Tree:
        """The hyper-parameters as a person would look at them."""
        return values

    @property
    def link(self) -> str | None:
        """What f is, unless it is the target: words with {target}, {per} unit, {first} and {last}
        class left open."""
        return None

    @property
    def is_multiplicative(self) -> bool:
        """Whether a change of the targets' unit shifts f, and does not scale it."""
        return False

    @property
    def has_row_effects(self) -> bool:
        """Whether the model adds to each row's f a normal error, with the sd "overdispersion"."""
        return False

    # What the likelihood asks of the data.

    @property
    def measures(self) -> Collection[str]:
        """The descriptions of a row that it can honour. Every likelihood honours weights."""
        return ()

    def sized(self, tasks: Tasks) -> Self:
        """A copy with whatever sizes it takes from the training tasks."""
        return self

    def statistics(self) -> dict[str, Any]:
        """What `sized` found and the schema does not say. A saved prior keeps it."""
        return {}

    def attach(self, schema: Schema, scores: tuple[int, ...] | None) -> Self:
        """As `sized`, for data that are only described, as in a saved prior, by any `scores`."""
        return self

    def latent_shape(self, schema: Schema) -> tuple[int, ...]:
        """The shape of f at one point."""
        return schema.y_shape

    def scaling(self, tasks: Tasks) -> Scaling:
        """The units in which the likelihood wants the data: by default, the targets' own."""
        return Scaling.learn(tasks, y=False)

    def level(self, tasks: Tasks) -> Tensor:
        """A typical f of each column once the data are scaled, about which to centre a prior."""
        return tasks.y.new_zeros(self.latent_shape(tasks.schema))

    def check_measures(self, schema: Schema) -> None:
        """Refuse descriptions of a row that would be ignored."""
        for role, column in schema.measures:
            if role != "weights" and role not in self.measures:
                raise ModelError(
                    f"The tasks have {role}={column!r}, which means nothing to {self!r}. Use "
                    f"{_WHO_TAKES[role]}, or leave out {role}=."
                )
            if role in ("stderr", "censored") and schema.y_shape:
                raise ModelError(
                    f"{role}={column!r} cannot describe {len(schema.targets)} targets at once. "
                    "Fit one target at a time."
                )

    def check_targets(self, tasks: Tasks) -> None:
        """Refuse targets that cannot occur."""
        if tasks.schema.classes and not self.takes_classes:
            raise InputError(
                f"The target {tasks.schema.y_columns[0]!r} holds classes, and "
                f"{type(self).__name__} takes numbers. Use Bernoulli(), Categorical() or Ordinal()."
            )

    def _refuse(
        self, tasks: Tasks, wrong: Tensor, wanted: str, cure: str = "choose another likelihood"
    ) -> None:
        if (wrong := wrong & tasks.extras.get("observed", True)).any():
            place = tuple(np.argwhere(wrong.numpy())[0])
            label = tasks.label_of_point(place[0])
            column = tasks.schema.y_columns[place[1] if len(place) > 1 else 0]
            row = tasks.name_row(tasks.rows[place[0]])
            raise InputError(
                f"Task {label!r}, {row}, has {tasks.y[place]:g} in column "
                f"{column!r}, but {type(self).__name__} takes {wanted}. Mend the row, or {cure}."
            )


@effectful(type="observe")
def _observe(
    likelihood: Likelihood, f: Tensor, values: Tree, y: Tensor | None, extras: Tree
) -> Tensor:
    """The site "y". A solver intercepts this call, and so learns the likelihood and its f."""
    values = {name: torch.as_tensor(value).to(f).expand_as(f) for name, value in values.items()}
    fn = likelihood.distribution(values, f)
    if y is not None and extras.keys() & {"censored", "weights", "observed"}:
        weights = extras.get("weights", y.new_ones(len(f))).reshape(-1, *[1] * (y.dim() - 1))
        fn = _Recorded(fn, likelihood, values, f, weights * extras.get("observed", 1))
    with pyro.plate("points", len(f)):
        return pyro.sample("y", fn.to_event(len(fn.batch_shape) - 1), obs=y)  # type: ignore[attr-defined]


class Expectation(NamedTuple):
    """E ℓ, E ∂ℓ/∂f and E −∂²ℓ/∂f² of a log likelihood ℓ, for a Gaussian f."""

    value: Tensor | None  # None where natural-gradient steps are stable without a check on it
    slope: Tensor
    curvature: Tensor


class Smooth(Likelihood):
    """A likelihood with one f for each target, for which a Gaussian posterior is a close one."""

    is_log_concave: ClassVar[bool] = False

    @abstractmethod
    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        """Roughly where one (warped) target puts f, and with what precision."""

    def expectation(self, values: Tree, y: Tensor, mean: Tensor, variance: Tensor) -> Expectation:
        """What a natural-gradient step needs of a (warped) target, for f ~ N(mean, variance)."""
        values, y = {name: value.double() for name, value in values.items()}, y.double()
        found = expected_derivatives(lambda f: self.warped_log_prob(values, f, y), mean, variance)
        is_stable = self.is_log_concave and "censored" not in values
        return Expectation(None if is_stable else found[0], found[1], -found[2])


class _Recorded(dist.TorchDistribution):
    """Targets as a table records them: censored, and each counting `powers` times."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, fn: Distribution, likelihood: Likelihood, values: Tree, f: Tensor, powers: Tensor
    ) -> None:
        super().__init__(fn.batch_shape, validate_args=False)
        self.fn, self.likelihood, self.values, self.f = fn, likelihood, values, f
        self.powers = powers

    @property
    def support(self) -> Any:
        return self.fn.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.fn.sample(sample_shape)

    def log_prob(self, y: Tensor) -> Tensor:
        y = y.where(self.powers > 0, self.likelihood.filler)
        return self.powers * self.likelihood.log_prob(self.values, self.f, y)


def column_means(tasks: Tasks, terms: Tensor, among: Tensor | bool = True) -> Tensor:
    """The mean of one term a target, over each column's measured rows; 0 if there are none."""
    chosen = torch.ones_like(terms, dtype=torch.bool) & among & tasks.extras.get("observed", True)
    return terms.where(chosen, torch.nan).nanmean(0).nan_to_num(0.0)


def measures_of(tasks: Tasks) -> Tree:
    """Each row's measures, broadcastable against `tasks.y`."""
    shape = len(tasks.y), *[1] * (tasks.y.dim() - 1)
    return {name: tasks.extras[name].reshape(shape) for name in tasks.extras.keys() & set(MEASURES)}
