"""A batch's targets, as the variational bound sees them: one term for each entry of f."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...likelihoods import Categorical, Likelihood, Smooth
from ...likelihoods.base import Expectation
from ...likelihoods.quadrature import normal_grid, weighted_sum
from ...parts import Tree
from .natural_gradient import Factors


@dataclass(frozen=True, eq=False)
class Targets:
    """Targets that each have their own f. All tensors are broadcastable against f."""

    likelihood: Smooth
    values: Tree
    y: Tensor
    powers: Tensor

    @staticmethod
    def of(
        likelihood: Likelihood, values: Tree, y: Tensor, powers: Tensor, shape: tuple[int, ...]
    ) -> "Targets":
        """From y and its powers, and the `shape` of f at one row."""
        y = y.where(powers > 0, likelihood.filler)
        if not isinstance(likelihood, Categorical):
            return Targets(cast(Smooth, likelihood), values, y, powers)
        y = one_hot(y.long(), *shape).to(y).mT.contiguous().mT  # laid out as f is, for speed
        return _Classes(cast(Smooth, likelihood), values, y, powers[..., None].expand_as(y))

    def start(self) -> Factors:
        """Gaussian factors that roughly resemble the likelihood."""
        centre, precision = self.likelihood.peak(self.values, self._warped())
        if "censored" in self.values:  # the target may lie anywhere beyond its limit
            precision = 1 / (1 / precision + self.values["censored"].abs())
        return Factors(precision * centre, precision)

    def expectation(self, mean: Tensor, variance: Tensor) -> Expectation:
        """What a natural-gradient step needs, for independent f ~ N(mean, variance)."""
        return self.likelihood.expectation(self.values, self._warped(), mean, variance)

    def expected_log_prob(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Terms whose sum is E ln p(y | f), or a lower bound on it."""
        nodes, weights = normal_grid(mean, variance)
        return weighted_sum(weights, self.likelihood.log_prob(self.values, nodes, self.y))

    def _warped(self) -> Tensor:
        return self.likelihood.from_targets(self.values, self.y)[0]


class _Classes(Targets):
    """One-hot classes under a softmax, which needs no quadrature with the tilted bound.

    For any a, E logsumexp f ≤ ½ Σ a²v + logsumexp(m + (½ − a) v) (Knowles and Minka, 2011). The
    best a is the softmax of the last argument.
    """

    def start(self) -> Factors:
        share = 1 / self.y.shape[-1]
        return Factors(self.y - share, torch.full_like(self.y, share))

    def expectation(self, mean: Tensor, variance: Tensor) -> Expectation:
        _, shares = tilt_of(mean, variance, rounds=1)
        return Expectation(None, self.y - shares, shares * (1 - shares))

    def expected_log_prob(self, mean: Tensor, variance: Tensor) -> Tensor:
        tilt, _ = tilt_of(mean.detach(), variance.detach(), rounds=3)
        normaliser = (mean + (0.5 - tilt) * variance).logsumexp(-1, keepdim=True)
        return self.y * (mean - normaliser) - tilt.square() * variance / 2


def tilt_of(mean: Tensor, variance: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """a by Newton's method, one class at a time, and the softmax that it gives."""
    mean, variance = mean.mT, variance.mT  # a softmax over a short last axis is slow
    raised, tilt = mean + variance / 2, mean.softmax(-2)
    shares = (raised - tilt * variance).softmax(-2)
    for _ in range(rounds):
        tilt = tilt + (shares - tilt) / (1 + variance * shares * (1 - shares))
        shares = (raised - tilt * variance).softmax(-2)
    return tilt.mT, shares.mT
