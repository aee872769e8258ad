"""Real targets: f plus noise."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ..errors import InputError, ModelError
from ..parts import Sizes, Tree, check_part, check_scales
from ..tasks import Scaling, Tasks
from .base import Expectation, Likelihood, Smooth, column_means
from .quadrature import normal_grid, weighted_sum
from .warps import Log, Positive, Warp


@dataclass(frozen=True)
class _Noise(Smooth):
    noise: float = 0.2
    spread: float = 1.0
    warp: Warp | None = None

    def __post_init__(self) -> None:
        check_scales(self, "noise")
        if self.warp is not None:
            check_part("warp", self.warp, Warp, "likelihoods.Log()")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        own = {"noise": sizes.positive(self.noise, self.spread)}
        return own | (self.warp.hyper_prior(sizes) if self.warp else {})

    def scale(self, values: Tree) -> Tensor:
        """The scale of a row's scatter about f: the noise, and its known standard error."""
        return values["noise"].hypot(values["stderr"]) if "stderr" in values else values["noise"]

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, self.scale(values).pow(-2).expand_as(y)

    @property
    def link(self) -> str | None:
        return "the logarithm of {target}" if self.is_multiplicative else None

    @property
    def is_multiplicative(self) -> bool:
        return isinstance(self.warp, Log)

    @property
    def measures(self) -> Collection[str]:
        # A standard error is in the units of y, and the noise in those of g(y).
        return ("censored",) if self.warp else ("censored", "stderr")

    def scaling(self, tasks: Tasks) -> Scaling:
        if not (self.warp and self.warp.keeps_zero):
            return Scaling.learn(tasks)
        self.check_targets(tasks)
        return by_geometric_mean(tasks)

    def check_targets(self, tasks: Tasks) -> None:
        super().check_targets(tasks)
        if isinstance(self.warp, Log):
            wanted, cure = "only positive numbers under a Log warp", "use Hurdle(LogNormal())"
            self._refuse(tasks, tasks.y < 0, wanted)
            self._refuse(tasks, tasks.y == 0, wanted, cure)
        if isinstance(self.warp, Positive):
            wrong = tasks.y < 0 if self.warp.offset else tasks.y <= 0
            self._refuse(tasks, wrong, "only positive numbers here", "fit with bounds=(None, None)")


def by_geometric_mean(tasks: Tasks) -> Scaling:
    """Standardised inputs, and targets in units of their positive values' geometric mean."""
    scale = column_means(tasks, tasks.y.log(), tasks.y > 0).exp()
    return replace(Scaling.learn(tasks, y=False), y_scale=scale)


@dataclass(frozen=True)
class Gaussian(_Noise):
    """g(y) ~ N(f, noise² + stderr²), for which `GP` and `Linear` are exact unless y is censored.

    Args:
        noise: the median of the noise's log-normal hyper-prior, as a share of the targets' sd.
        spread: the sd of its logarithm; 0 fixes the noise.
        warp: `Skew()` learns a bend for skewed targets, and `Log()` suits positive ones.
    """

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return dist.Normal(f, self.scale(values))

    def alternatives(self) -> list[Likelihood]:
        return [] if isinstance(self.warp, Log) else [StudentT(self.noise, self.spread, self.warp)]


@dataclass(frozen=True)
class StudentT(_Noise):
    """Heavy-tailed noise, which outliers hardly move. The other arguments are `Gaussian`'s.

    Args:
        df: the degrees of freedom, above 2 so that the variance is finite. Learned if None.
    """

    df: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(self, "df")
        if self.df is not None and self.df <= 2:
            raise InputError(f"df must be above 2, for a finite variance, not {self.df!r}.")
        if isinstance(self.warp, Log):
            raise ModelError("Student-t noise under a Log warp has no finite mean. Use Skew().")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        excess = sizes.positive(self.df - 2, 0) if self.df else sizes.positive(2.0, 1.0)
        return super().hyper_prior(sizes) | {"df_above_2": excess}

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return dist.StudentT(2 + values["df_above_2"], f, self.scale(values))

    def expectation(self, values: Tree, y: Tensor, mean: Tensor, variance: Tensor) -> Expectation:
        """The true curvature turns negative at outliers. The EM weight has the same mean."""
        if "censored" in values:
            return super().expectation(values, y, mean, variance)
        nodes, weights = normal_grid(mean, variance)
        fn: Any = self.unwarped(values, mean)
        weight = (fn.df + 1) / (fn.df * fn.scale.square() + (y - nodes).square())
        slope, curvature = (weighted_sum(weights, each) for each in (weight * (y - nodes), weight))
        return Expectation(None, slope, curvature * (fn.df + 1) / (fn.df + 3))
