"""Positive amounts, and proportions."""

from collections.abc import Collection
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..parts import Sizes, Tree, check_scales
from ..tasks import Scaling, Tasks
from .base import MOST_LOG, Smooth, column_means, measures_of
from .inflated import Inflated
from .noise import by_geometric_mean


class Amounts(Smooth):
    """Positive numbers, in units of their geometric mean."""

    is_multiplicative = True

    @property
    def measures(self) -> Collection[str]:
        return ("censored",)

    def scaling(self, tasks: Tasks) -> Scaling:
        return by_geometric_mean(tasks)

    def check_targets(self, tasks: Tasks) -> None:
        super().check_targets(tasks)
        self._refuse(tasks, tasks.y < 0, "only positive numbers")
        cure = f"give zeros a probability with Hurdle({type(self).__name__}())"
        self._refuse(tasks, tasks.y == 0, "only positive numbers", cure)


@dataclass(frozen=True)
class Gamma(Amounts):
    """Positive amounts with the mean μ = exp f and the variance μ²/concentration.

    Args:
        concentration: the median of its log-normal hyper-prior.
        spread: the sd of its logarithm; 0 fixes it.
    """

    concentration: float = 4.0
    spread: float = 1.5

    link = "the logarithm of the mean {target}"

    def __post_init__(self) -> None:
        check_scales(self, "concentration")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"concentration": sizes.positive(self.concentration, self.spread)}

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        shape = values["concentration"]
        return dist.Gamma(shape, shape / f.clamp(-MOST_LOG, MOST_LOG).exp())

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.log(), values["concentration"].expand_as(y)


@dataclass(frozen=True)
class LogNormal(Amounts):
    """ln y ~ N(f, sigma²), for use in a `Hurdle`. Without zeros, `Gaussian(warp=Log())` is exact.

    Args:
        sigma: the median of its log-normal hyper-prior.
        spread: the sd of its logarithm; 0 fixes it.
    """

    sigma: float = 0.5
    spread: float = 1.0

    link = "the logarithm of {target}"

    def __post_init__(self) -> None:
        check_scales(self, "sigma")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"sigma": sizes.positive(self.sigma, self.spread)}

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return dist.LogNormal(f, values["sigma"])

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        return y.log(), values["sigma"].pow(-2).expand_as(y)


@dataclass(frozen=True)
class Beta(Smooth):
    """Proportions from 0 to 1, ends included.

    Between the ends y is a beta variable with the mean μ = sigmoid f and the variance
    μ(1 − μ)/(1 + concentration). Against that, an exact 0 has the log odds `zero_cutpoint` − f and
    an exact 1 has f − `one_cutpoint`. Both are learned; without such targets they move far out.

    Args:
        concentration: the median of its log-normal hyper-prior.
        spread: the sd of its logarithm; 0 fixes it.
    """

    concentration: float = 10.0
    spread: float = 1.5

    link = "the logit of the mean {target}"

    def __post_init__(self) -> None:
        check_scales(self, "concentration")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {
            "concentration": sizes.positive(self.concentration, self.spread),
            "zero_cutpoint": sizes.normal(-6.0, 4.0),
            "one_cutpoint": sizes.normal(6.0, 4.0),
        }

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        total, f = values["concentration"], f.clamp(-MOST_LOG, MOST_LOG)
        zero, one = values["zero_cutpoint"] - f, f - values["one_cutpoint"]
        log_share = torch.nn.functional.logsigmoid(-zero.logaddexp(one))
        inner = dist.Beta(total * f.sigmoid(), total * (-f).sigmoid())
        return Inflated(inner, log_share, log_share + zero, log_share + one)

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        total = values["concentration"]
        mean = (total * y.clamp(0, 1) + 0.5) / (total + 1)
        precision = (total + 1) * mean * (1 - mean)
        return mean.logit(), precision

    @property
    def measures(self) -> Collection[str]:
        return ("censored",)

    def level(self, tasks: Tasks) -> Tensor:
        return column_means(tasks, tasks.y).logit(eps=1e-6)

    def check_targets(self, tasks: Tasks) -> None:
        super().check_targets(tasks)
        wanted, y = "proportions from 0 to 1", tasks.y
        self._refuse(tasks, (y < 0) | (y > 1), wanted, "divide percentages by 100")
        if (side := measures_of(tasks).get("censored")) is not None:
            self._refuse(tasks, (side > 0) & (y == 1), wanted, "do not mark it as right-censored")
