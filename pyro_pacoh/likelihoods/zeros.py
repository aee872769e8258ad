"""Counts and amounts with more zeros than their likelihood would give.

The log odds of a zero are `zero_logit` − `zero_slope` · (f + ln exposure), and both are learned.
So the zeros of a new task say something of its function, as far as they did in the training tasks.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from ..errors import InputError
from ..parts import Sizes, Tree, check_part
from ..tasks import Scaling, Schema, Tasks
from .amounts import Amounts, Gamma, LogNormal
from .base import Smooth
from .counts import Binomial, NegativeBinomial, Poisson, log_exposure
from .inflated import Inflated
from .tails import log_complement


@dataclass(frozen=True)
class _ExtraZeros(Smooth):
    base: Smooth = NegativeBinomial()  # noqa: RUF009

    filler = 0.0
    bases: ClassVar[tuple[type, ...]]

    def __post_init__(self) -> None:
        check_part("base", self.base, Smooth, "likelihoods.Poisson()")
        if not isinstance(self.base, self.bases):
            names = ", ".join(f"{each.__name__}()" for each in self.bases)
            raise InputError(f"{type(self).__name__} takes one of {names}; not {self.base!r}.")

    def log_odds(self, values: Tree, f: Tensor) -> Tensor:
        """Of a zero that does not come from `base`."""
        return values["zero_logit"] - values["zero_slope"] * (f + log_exposure(values))

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        centre, precision = self.base.peak(values, y.where(y > 0, 1.0))
        return centre, precision.where(y > 0, 0.1)

    @property
    def link(self) -> str:
        return f"{self.base.link}, apart from the extra zeros"

    @property
    def is_multiplicative(self) -> bool:
        return self.base.is_multiplicative

    def sized(self, tasks: Tasks) -> Self:
        return replace(self, base=self.base.sized(tasks))

    @property
    def has_row_effects(self) -> bool:
        return self.base.has_row_effects

    @property
    def measures(self) -> Collection[str]:
        return self.base.measures

    def scaling(self, tasks: Tasks) -> Scaling:
        return self.base.scaling(tasks)

    def level(self, tasks: Tasks) -> Tensor:
        # It lies between the levels at which all zeros, and none, come from `base`.
        return (self.base.level(tasks) + self.base.level(_without_zeros(tasks))) / 2

    def check_measures(self, schema: Schema) -> None:
        self.base.check_measures(schema)

    def check_targets(self, tasks: Tasks) -> None:
        self._refuse(tasks, tasks.y < 0, "no negative numbers")
        self.base.check_targets(_without_zeros(tasks))


def _without_zeros(tasks: Tasks) -> Tasks:
    observed = (tasks.y != 0) & tasks.extras.get("observed", True)
    return replace(tasks, extras={**tasks.extras, "observed": observed})


@dataclass(frozen=True)
class ZeroInflated(_ExtraZeros):
    """A count that is either a structural zero, or a draw from `base`, which may be zero too.

    Args:
        base: `NegativeBinomial()`, `Poisson()` or `Binomial()`.
    """

    bases = NegativeBinomial, Poisson, Binomial

    def hyper_prior(self, sizes: Sizes) -> Tree:
        zeros = {"zero_logit": sizes.normal(-1.0, 2.0), "zero_slope": sizes.normal(0.0, 0.5)}
        return self.base.hyper_prior(sizes) | zeros

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        inner, log_odds = self.base.unwarped(values, f), self.log_odds(values, f)
        log_share = logsigmoid(-log_odds)
        either = log_odds.logaddexp(inner.log_prob(torch.zeros((), dtype=f.dtype, device=f.device)))
        return Inflated(inner, log_share, log_share + either)


@dataclass(frozen=True)
class Hurdle(_ExtraZeros):
    """A count or an amount that is either zero, or a positive draw from `base`.

    Args:
        base: `NegativeBinomial()` or `Poisson()` for counts; `Gamma()` or `LogNormal()` for
            amounts.
    """

    bases = NegativeBinomial, Poisson, Gamma, LogNormal

    def hyper_prior(self, sizes: Sizes) -> Tree:
        zeros = {"zero_logit": sizes.normal(0.0, 2.0), "zero_slope": sizes.normal(1.0, 1.5)}
        return self.base.hyper_prior(sizes) | zeros

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        inner, log_odds = self.base.unwarped(values, f), self.log_odds(values, f)
        log_share = logsigmoid(-log_odds)
        if not isinstance(self.base, Amounts):
            zero = torch.zeros((), dtype=f.dtype, device=f.device)
            log_share = log_share - log_complement(inner.log_prob(zero))
        return Inflated(inner, log_share, logsigmoid(log_odds))
