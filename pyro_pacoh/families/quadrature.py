"""Integrals over one variable, on fixed grids that lie along a new first axis."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

_HERMITE_NODES = 20


def normal_grid(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Hermite nodes and weights, for a smooth function's mean under N(mean, variance)."""
    nodes, weights = (_along_first(torch.tensor(part), mean) for part in _hermite())
    return mean + variance.sqrt() * nodes, weights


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
