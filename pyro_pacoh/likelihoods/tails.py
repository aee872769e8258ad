"""The logarithms of tail probabilities, which stay accurate far out and have all their gradients.

torch has no incomplete beta function, and its incomplete gamma function has no gradient in the
shape. One continued fraction serves for both.
"""

import math
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import logsigmoid

from ..runtime import distributions
from .warps import Warped

# Pairs of terms. Away from the mean a few suffice; at it, these serve for shapes up to about 500.
_DEPTH = 16
# A gamma variable is the limit of b·Beta(a, b).
_LARGE = 1e8
_TINY = 1e-30


@singledispatch
def log_tail(fn: td.Distribution, y: Tensor, above: Tensor) -> Tensor:
    """ln P(Y > y) where `above`, and ln P(Y ≤ y) elsewhere, for y in the support.

    >>> log_tail(td.Normal(0.0, 1.0), torch.tensor(40.0), torch.tensor(True)).round()
    tensor(-805.)
    """
    below = distributions.cdf(fn, y)
    return torch.where(above, 1 - below, below).clamp(min=_TINY).log()


@log_tail.register
def _normal(fn: td.Normal, y: Tensor, above: Tensor) -> Tensor:
    z = (y - fn.loc) / fn.scale
    return _log_normal_cdf(torch.where(above, -z, z))


@log_tail.register
def _log_normal(fn: td.LogNormal, y: Tensor, above: Tensor) -> Tensor:
    return log_tail(fn.base_dist, y.clamp(min=_TINY).log(), above)


@log_tail.register(Warped)
def _warped(fn: Any, y: Tensor, above: Tensor) -> Tensor:
    return log_tail(fn.base_dist, fn.transforms[0].inv(y), above)


@log_tail.register
def _student(fn: td.StudentT, y: Tensor, above: Tensor) -> Tensor:
    t = (y - fn.loc) / fn.scale
    logit = (t.square().clamp(min=_TINY) / fn.df).log()
    beyond = _beta_tail(torch.full_like(fn.df, 0.5), fn.df / 2, logit, True) - math.log(2)
    return beyond.where((t > 0) == above, log_complement(beyond))


@log_tail.register
def _poisson(fn: td.Poisson, y: Tensor, above: Tensor) -> Tensor:
    return _gamma_tail(y.floor() + 1, fn.rate, ~above)


@log_tail.register
def _negative_binomial(fn: td.NegativeBinomial, y: Tensor, above: Tensor) -> Tensor:
    return _beta_tail(y.floor() + 1, fn.total_count, fn.logits, ~above)


@log_tail.register
def _binomial(fn: td.Binomial, y: Tensor, above: Tensor) -> Tensor:
    failures = (fn.total_count - y.floor()).clamp(min=_TINY)
    return _beta_tail(y.floor() + 1, failures, fn.logits, ~above)


@log_tail.register
def _gamma(fn: td.Gamma, y: Tensor, above: Tensor) -> Tensor:
    return _gamma_tail(fn.concentration, fn.rate * y, above)


@log_tail.register
def _beta(fn: td.Beta, y: Tensor, above: Tensor) -> Tensor:
    return _beta_tail(fn.concentration1, fn.concentration0, y.logit(), above)


def log_complement(log_p: Tensor) -> Tensor:
    """ln(1 − p)."""
    return (-log_p.clamp(max=-_TINY).expm1()).log()


def _log_normal_cdf(z: Tensor) -> Tensor:
    """As `torch.special.log_ndtr`, which `vmap` can only loop over."""
    far, near = z.clamp(max=-10), z.clamp(min=-10)  # erfc underflows in single precision at −13
    inverse = far.square().reciprocal()
    series = 1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse))
    asymptotic = (series / -far).log() - (far.square() + math.log(2 * math.pi)) / 2
    return asymptotic.where(z < -10, ((-near / math.sqrt(2)).erfc() / 2).log())


def _gamma_tail(shape: Tensor, x: Tensor, above: Tensor) -> Tensor:
    logit = (x.double().clamp(min=_TINY) / _LARGE).log()
    return _beta_tail(shape, torch.full_like(shape, _LARGE), logit, above).to(x.dtype)


def _beta_tail(a: Tensor, b: Tensor, logit: Tensor, above: Tensor | bool) -> Tensor:
    """The tail of Beta(a, b) at sigmoid(logit), by the continued fraction DLMF 8.17.22."""
    dtype, (a, b, logit) = logit.dtype, (each.double() for each in (a, b, logit))
    # The fraction converges quickly below the mean, so above it the two ends change places.
    mirrored = logit > ((a + 1) / (b + 1)).log()
    a, b, logit = b.where(mirrored, a), a.where(mirrored, b), (-logit).where(mirrored, logit)
    x, fraction = logit.sigmoid(), torch.ones_like(logit)
    for m in range(_DEPTH, 0, -1):
        top = a + (2 * m - 1)
        fraction = 1 + m * (b - m) * x / (top * (top + 1) * fraction)
        fraction = 1 - (a + (m - 1)) * (a + b + (m - 1)) * x / ((a + (2 * m - 2)) * top * fraction)
    log_beta = (a + 1).lgamma() + b.lgamma() - (a + b).lgamma()
    near = a * logsigmoid(logit) + b * logsigmoid(-logit) - log_beta - fraction.log()
    return near.where(mirrored == above, log_complement(near)).to(dtype)
