"""The distribution of a target whose f is uncertain: ∫ p(y | f) N(f | mean, variance) df."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, cast

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..parts import Tree
from ..runtime import distributions
from . import Bernoulli, Categorical, Gaussian, Likelihood, Ordinal, Smooth
from .quadrature import normal_grid, normal_points, sinh_grid
from .tails import log_tail

_REACH = 8.0  # standard deviations of f


def compound(likelihood: Likelihood, values: Tree, mean: Tensor, variance: Tensor) -> Distribution:
    """The distribution of g(y), before any censoring."""
    values = {name: value for name, value in values.items() if name != "censored"}
    fn = _Compound(cast(Smooth, likelihood), values, mean, variance)
    match likelihood:
        case Gaussian():
            return dist.Normal(mean, (variance + likelihood.scale(values).square()).sqrt())
        case Bernoulli():
            log_odds = fn.log_prob(torch.ones_like(mean)) - fn.log_prob(torch.zeros_like(mean))
            return dist.Bernoulli(logits=log_odds)
        case Categorical():
            points, spread = normal_points(mean), variance.sqrt()
            shares = sum((mean + spread * point).softmax(-1) for point in points)
            return dist.Categorical(shares / len(points))
        case Ordinal():
            logits = [fn.log_prob(torch.full_like(mean, level)) for level in likelihood.levels]
            return likelihood.of_logits(torch.stack(logits, -1))
    return fn


class _Compound(Distribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, likelihood: Smooth, values: Tree, loc: Tensor, variance: Tensor) -> None:
        super().__init__(loc.shape, validate_args=False)
        self.likelihood, self.values, self.loc, self.f_variance = likelihood, values, loc, variance

    @cached_property
    def support(self) -> Any:
        return self._given(self.loc).support

    def components(self) -> tuple[list[Distribution], Tensor]:
        """The likelihood at each node of a grid over f, and the nodes' weights."""
        nodes, weights = normal_grid(self.loc, self.f_variance)
        return [self._given(node) for node in nodes], weights

    @cached_property
    def mean(self) -> Tensor:
        return self._average(lambda fn: fn.mean)

    @property
    def variance(self) -> Tensor:
        return self._average(lambda fn: fn.variance + (fn.mean - self.mean).square())

    def log_prob(self, y: Tensor) -> Tensor:
        nodes, log_weights = self._around(y)
        return (log_weights + self.likelihood.warped_log_prob(self.values, nodes, y)).logsumexp(0)

    def cdf(self, y: Tensor) -> Tensor:
        nodes, log_weights = self._around(y)
        return (log_weights.exp() * distributions.cdf(self._given(nodes), y)).sum(0)

    def log_tail(self, y: Tensor, above: Tensor) -> Tensor:
        nodes, log_weights = self._around(y)
        return (log_weights + log_tail(self._given(nodes), y, above)).logsumexp(0)

    def _given(self, f: Tensor) -> Distribution:
        return self.likelihood.unwarped(self.values, f)

    def _average(self, statistic: Callable[[Distribution], Tensor]) -> Tensor:
        nodes, weights = normal_grid(self.loc, self.f_variance)
        return (weights * statistic(self._given(nodes))).sum(0)

    def _around(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Nodes of f and their log weights, which resolve the likelihood's peak at y."""
        sd = self.f_variance.sqrt().clamp(min=torch.finfo(y.dtype).eps ** 0.5)
        lower, upper = self.loc - _REACH * sd, self.loc + _REACH * sd
        peak, precision = self.likelihood.peak(self.values, y.expand_as(sd))
        # A target outside the support has no peak, and any grid will do for it.
        peak, width = peak.nan_to_num(0.0), precision.rsqrt().nan_to_num(1.0).clamp(min=1e-6 * sd)
        nodes, spacing = sinh_grid(peak.clamp(lower, upper), width.minimum(4 * sd), lower, upper)
        return nodes, (spacing - ((nodes - self.loc) / sd).square() / 2).log_softmax(0)


log_tail.register(_Compound, _Compound.log_tail)
