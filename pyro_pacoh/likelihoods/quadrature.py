"""Integrals over one variable, on fixed grids that lie along a new first axis."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

_HERMITE_NODES = 20
_LEAST_VARIANCE = 1e-8  # below it, differences between nodes would be lost in rounding


def normal_grid(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and weights, for a smooth function's mean under N(mean, variance)."""
    nodes, weights = (_along_first(torch.tensor(part), mean) for part in _hermite())
    return mean + variance.sqrt() * nodes, weights


def weighted_sum(weights: Tensor, terms: Tensor) -> Tensor:
    """The sum over the nodes of `normal_grid`, in one pass."""
    return torch.tensordot(weights.flatten().to(terms.dtype), terms, 1)


def normal_points(like: Tensor, pairs: int = 64) -> Tensor:
    """Quasi-random N(0, I) points, (2·pairs, k), for an integral over the last axis of `like`."""
    engine = torch.quasirandom.SobolEngine(like.shape[-1], scramble=True, seed=0)
    half = torch.special.ndtri(engine.draw(pairs, dtype=torch.float64).clamp(1e-6, 1 - 1e-6))
    half = half / half.square().mean(0).sqrt()
    return torch.cat([half, -half]).to(like)


def expected_derivatives(
    function: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """E h, E h′ and E h″ under N(mean, variance), from values of h alone, by Stein's lemma.

    `function` is called in double precision.

    >>> one = torch.tensor(1.0)
    >>> [round(part.item(), 4) for part in expected_derivatives(lambda f: f**3, one, 2 * one)]
    [7.0, 9.0, 6.0]
    """
    like, mean, variance = mean, mean.double(), variance.double().clamp(min=_LEAST_VARIANCE)
    nodes, weights = (_along_first(torch.tensor(part), mean) for part in _hermite())
    terms = function(torch.addcmul(mean, variance.sqrt(), nodes))
    powers = (weights * nodes ** torch.arange(3).to(nodes).view(3, *[1] * nodes.dim())).flatten(1)
    value, first, second = torch.tensordot(powers, terms, 1)
    return (
        value.to(like),
        (first / variance.sqrt()).to(like),
        ((second - value) / variance).to(like),
    )


def sinh_grid(
    centre: Tensor, width: Tensor, lower: Tensor, upper: Tensor, count: int = 48
) -> tuple[Tensor, Tensor]:
    """Nodes from `lower` to `upper`, and the logs of their spacing up to a constant.

    They are finest within `width` of the centre and thin out in proportion to the distance, so
    they resolve both a narrow peak and long tails.
    """
    start, stop = (((end - centre) / width).asinh() for end in (lower, upper))
    steps = start + (stop - start) * _along_first(torch.arange(count), start) / (count - 1)
    return centre + width * steps.sinh(), steps.cosh().log()


@cache
def _hermite() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES)
    return nodes, weights / weights.sum()


def _along_first(vector: Tensor, like: Tensor) -> Tensor:
    return vector.to(like.device, like.dtype).view(-1, *[1] * like.dim())
