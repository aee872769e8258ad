"""A distribution with point masses at the ends of its range."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..runtime import distributions
from .tails import log_complement, log_tail

_MOST_DOUBLINGS = 60


class WithAtoms(constraints.Constraint):
    """The numbers from 0 to `top`, where the ends have probabilities and the rest densities."""

    def __init__(self, top: float) -> None:
        self.top = top
        self.atoms = (0.0, top) if math.isfinite(top) else (0.0,)

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0) & (value <= self.top)


class Inflated(dist.TorchDistribution):
    """P(0) = exp `log_zero` and P(1) = exp `log_one`; elsewhere exp `log_share` times `inner`.

    Only proportions have `log_one`. For counts, `log_zero` includes the zeros of `inner`.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        inner: Distribution,
        log_share: Tensor,
        log_zero: Tensor,
        log_one: Tensor | None = None,
    ) -> None:
        shape = torch.broadcast_shapes(inner.batch_shape, log_zero.shape)
        super().__init__(shape, validate_args=False)
        self.inner, self.log_share = inner, log_share
        self.log_zero, self.log_one = log_zero, log_one
        self.is_discrete = distributions.support(inner).is_discrete

    @property
    def support(self) -> Any:
        if self.is_discrete:
            return self.inner.support
        return WithAtoms(math.inf if self.log_one is None else 1.0)

    @property
    def mean(self) -> Tensor:
        return self.log_share.exp() * self.inner.mean + self._one

    @property
    def variance(self) -> Tensor:
        squares = self.log_share.exp() * (self.inner.variance + self.inner.mean.square())
        return (squares + self._one - self.mean.square()).clamp(min=0)

    def log_prob(self, y: Tensor) -> Tensor:
        found = (self.log_share + self.inner.log_prob(self.inside(y))).where(y != 0, self.log_zero)
        return found if self.log_one is None else found.where(y != 1, self.log_one)

    def cdf(self, y: Tensor) -> Tensor:
        above = self.log_share.exp() * (1 - distributions.cdf(self.inner, y)) + self._one * (y < 1)
        return (1 - above).where(y >= 0, 0.0)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        like = self.log_zero.expand(self._extended_shape(sample_shape))
        rank = torch.rand_like(like)
        if self.is_discrete:
            return self._count_at(rank)
        drawn = self.inner.expand(like.shape).sample()
        return drawn.where(rank >= self.log_zero.exp(), 0.0).where(rank < 1 - self._one, 1.0)

    def inside(self, y: Tensor) -> Tensor:
        """y, with the point masses moved to where `inner` and its gradients are finite."""
        if self.is_discrete:
            return y
        return y.where((y > 0) if self.log_one is None else (y > 0) & (y < 1), 0.5)

    @property
    def _one(self) -> Tensor | float:
        return 0.0 if self.log_one is None else self.log_one.exp()

    def _count_at(self, rank: Tensor) -> Tensor:
        """The smallest count whose CDF reaches `rank`, by doubling and then bisection."""
        low, high = torch.full_like(rank, -1), torch.zeros_like(rank)
        for doublings in range(_MOST_DOUBLINGS):  # noqa: B007
            if not (short := self.cdf(high) < rank).any():
                break
            low, high = high.where(short, low), (2 * high + 1).where(short, high)
        for _ in range(doublings):
            middle = ((low + high) / 2).ceil()
            short = self.cdf(middle) < rank
            low, high = middle.where(short, low), high.where(short, middle)
        return high


@log_tail.register
def _inflated_tail(fn: Inflated, y: Tensor, above: Tensor) -> Tensor:
    inner = log_tail(fn.inner, fn.inside(y), torch.ones_like(above))
    upper = fn.log_share + (inner if fn.is_discrete else inner.where(y > 0, 0.0))
    if fn.log_one is not None:
        upper = upper.logaddexp(fn.log_one).where(y < 1, math.log(torch.finfo(y.dtype).tiny))
    return upper.where(above, log_complement(upper).maximum(fn.log_zero))
