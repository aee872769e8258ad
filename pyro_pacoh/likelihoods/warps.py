"""Monotone maps g of the targets, such that g(y) and not y follows the likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import ComposeTransform, ExpTransform, Transform, constraints
from torch.nn.functional import logsigmoid, softplus

from ..parts import Sizes, Tree, check_scales
from ..runtime import distributions
from ..settings import Settings

# In units of the scale before the warp.
_REACH, _NODES = 400.0, 64
_ENTRIES_AT_ONCE = 2**15  # so that they stay in the cache


class Warp(Settings, ABC):
    """A map of the targets, whose hyper-parameters are scalars."""

    # Whether zero means something to it, so that the targets must not be centred.
    keeps_zero: ClassVar[bool] = False

    def hyper_prior(self, sizes: Sizes) -> Tree:
        """A distribution, or a fixed tensor, for each hyper-parameter by name."""
        return {}

    @abstractmethod
    def to_targets(self, values: Tree) -> Transform:
        """g⁻¹, an increasing map from the real line to the targets."""


@dataclass(frozen=True)
class Log(Warp):
    """g(y) = ln y, for positive targets whose spread grows with their size."""

    keeps_zero = True

    def to_targets(self, values: Tree) -> Transform:
        return ExpTransform()


@dataclass(frozen=True)
class Skew(Warp):
    """A learned bend, g(y) ∝ sinh(asinh((y − centre)/width) − skew), with g(±1) = ±1.

    This is the skew half of the sinh-arcsinh family: two straight lines joined smoothly, so it
    takes any real target and leaves the tails' weight alone. At skew = 0 it is the identity, and
    `spread` is the hyper-prior's sd of the skew.

    The skew saturates at ±`limit`, so the two slopes differ by exp(2·limit) at most. Without a
    limit, targets that pile up at one value, such as a scale's maximum, bend the map ever further.
    They also draw the bend into a kink beside them, which a `least_width` prevents.
    """

    spread: float = 0.5
    limit: float = 0.6
    least_width: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        check_scales(self, "limit")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {
            "skew": sizes.normal(0.0, self.spread),
            "skew_centre": sizes.normal(0.0, 1.0),
            "skew_width": sizes.positive(1.0, 0.5),
        }

    def to_targets(self, values: Tree) -> Transform:
        skew = self.limit * (values["skew"] / self.limit).tanh()
        return _Bend(skew, values["skew_centre"], values["skew_width"] + self.least_width).inv


@dataclass(frozen=True)
class Positive(Skew):
    """`Skew` of ln(exp(v/knee) − 1): the logarithm well below a learned knee, and a line above it.

    It keeps v = y + offset positive, as `Log` would, but a wide forecast cannot explode.

    Args:
        low, high: the values of v that g maps to −1 and 1.
        knee: the median of its hyper-prior.
        offset: room for zeros. All are in units of the positive targets' geometric mean.
    """

    low: float = 0.5
    high: float = 2.0
    offset: float = 0.0
    knee: float = 2.0

    keeps_zero = True

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return super().hyper_prior(sizes) | {"knee": sizes.positive(self.knee, 2.0)}

    def to_targets(self, values: Tree) -> Transform:
        return ComposeTransform([super().to_targets(values), _Knee(self, values["knee"])])


class _Knee(Transform):
    """knee · softplus(centre + gain · g) − offset."""

    domain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, warp: Positive, knee: Tensor) -> None:
        super().__init__()
        self.knee, self.offset = knee, warp.offset
        self.codomain = constraints.greater_than(-warp.offset)
        low, high = (_softplus_inverse(end / knee) for end in (warp.low, warp.high))
        self.centre, self.gain = (low + high) / 2, (high - low) / 2

    def _call(self, g: Tensor) -> Tensor:
        return self.knee * softplus(self.centre + self.gain * g, threshold=40) - self.offset

    def _inverse(self, y: Tensor) -> Tensor:
        return (_softplus_inverse((y + self.offset) / self.knee) - self.centre) / self.gain

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.knee * self.gain).log() + logsigmoid(self.centre + self.gain * x)


def _softplus_inverse(v: Tensor) -> Tensor:
    return v + (-(-v).expm1()).log()


class _Bend(Transform):
    """`Skew`'s g, rewritten as the hyperbola (y − centre − slant · r(y))/gain + shift."""

    domain = codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, skew: Tensor, centre: Tensor, width: Tensor) -> None:
        super().__init__()
        self.slant, self.centre, self.width = skew.tanh(), centre, width
        high, low = (self.slant * (end - centre).hypot(width) for end in (1, -1))
        self.gain = 1 + (low - high) / 2
        self.shift = centre + (low + high) / 2

    def _call(self, y: Tensor) -> Tensor:
        offset = y - self.centre
        return (offset - self.slant * offset.hypot(self.width) + self.shift) / self.gain

    def _inverse(self, g: Tensor) -> Tensor:
        stretch, start, least = self._inverse_constants
        level = g * stretch - start
        square = torch.addcmul(least, level, level)
        # Where torch's square root comes from MKL, it can take thrice the time of this.
        return torch.addcmul(self.centre + level, self.slant, square * square.rsqrt())

    def mean_of_inverse(self, base: Any) -> Tensor:
        """That of `_warped_moments` in a third of the time, as only the radius needs the grid."""
        stretch, start, least = self._inverse_constants
        middle, step = base.loc * stretch - start, base.scale * stretch
        radius = torch.zeros_like(middle)
        for offsets, weights in _blocks(base):
            level = torch.addcmul(middle, step, offsets)
            square = torch.addcmul(least, level, level)
            radius = radius + _total(weights * square * square.rsqrt())
        return self.centre + middle + self.slant * radius

    @cached_property
    def _inverse_constants(self) -> tuple[Tensor, Tensor, Tensor]:
        flatness = 1 - self.slant.square()
        return self.gain / flatness, self.shift / flatness, self.width.square() / flatness

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        offset = x - self.centre
        return ((1 - self.slant * offset / offset.hypot(self.width)) / self.gain).log()


class Warped(dist.TransformedDistribution):
    """A normal or Student-t, or a mixture of them, mapped to the targets. Moments by quadrature."""

    @cached_property
    def mean(self) -> Tensor:
        bend, base = self.transforms[0].inv, self.base_dist
        if isinstance(bend, _Bend) and isinstance(base, dist.Normal | dist.StudentT):
            return bend.mean_of_inverse(base)
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    def cdf(self, y: Tensor) -> Tensor:
        return distributions.cdf(self.base_dist, self.transforms[0].inv(y))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        base: Any = self.base_dist
        if isinstance(base, dist.Normal | dist.StudentT):
            return _warped_moments(base, self.transforms[0])
        parts, weights = base.components()
        found = [_warped_moments(part, self.transforms[0]) for part in parts]
        means, variances = map(torch.stack, zip(*found, strict=True))
        mean = (weights * means).sum(0)
        return mean, (weights * (variances + (means - mean).square())).sum(0)


def _warped_moments(base: Any, to_targets: Transform) -> tuple[Tensor, Tensor]:
    median = to_targets(base.loc)
    first = second = torch.zeros_like(median)
    for offsets, weights in _blocks(base):
        offsets = offsets.where(weights > 1e-30, 0.0)  # where the targets could overflow
        gaps = to_targets(torch.addcmul(base.loc, base.scale, offsets)) - median
        weighted = weights * gaps
        first, second = first + _total(weighted), second + _total(weighted * gaps)
    return median + first, second - first * first


def _blocks(base: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Nodes in units of the scale, and the weights that a task's points share; a few at a time."""
    shape = -1, *[1] * base.loc.dim()
    offsets, spacing = (base.loc.new_tensor(part).view(shape) for part in _grid())
    if isinstance(base, dist.Normal):
        log_density = -offsets.square() / 2
    else:
        df = base.df[tuple(slice(None if step else 1) for step in base.df.stride())]
        log_density = -(df + 1) / 2 * (offsets.square() / df).log1p()
    weights = (spacing + log_density).softmax(0)
    step = max(1, _ENTRIES_AT_ONCE // max(1, base.loc.numel()))
    return zip(offsets.split(step), weights.split(step), strict=True)


def _total(terms: Tensor) -> Tensor:
    return terms.sum(0) if len(terms) > 1 else terms[0]


@cache
def _grid() -> tuple[np.ndarray, np.ndarray]:
    steps = np.linspace(-1, 1, _NODES) * np.arcsinh(_REACH)
    return np.sinh(steps), np.log(np.cosh(steps))
