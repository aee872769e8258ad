"""A task's own noise level, integrated out together with a function that is linear in u.

The model is r = Ju + noise, with u ~ N(0, I) and a log-normal size of the noise. One
eigendecomposition integrates u out for every size at once, and a grid integrates over the size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .primitives import noise_variance

_COARSE, _FINE = 49, 25  # nodes of the grid that finds the mass, and of the one that weighs it
_REACH = 12.0  # of the coarse grid, in prior standard deviations
_NEGLIGIBLE = 12.0  # nats below the peak
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class NoiseLevel(NamedTuple):
    """The prior of the argument of `noise_level`, for each group of functions."""

    loc: Tensor
    scale: Tensor
    floor: Tensor

    def variance(self, standard: Tensor) -> Tensor:
        """The noise's variance at ε, (..., *groups), as a multiple of that at ε = 0."""
        log_noise = (self.loc + self.scale * standard).clamp(max=100)
        return noise_variance(log_noise, self.floor) / noise_variance(self.loc, self.floor)


class NoiseIntegral:
    """A batch of such models, (..., *groups).

    Args:
        design, residual: J, (..., m, F), and r, (..., m), in units of the noise at ε = 0. Each row
            is multiplied by the root of its power, which for padding is zero.
        count: the rows' total power.
    """

    def __init__(self, design: Tensor, residual: Tensor, count: Tensor, level: NoiseLevel) -> None:
        self.count, self.level = count[..., None], NoiseLevel(*(part[..., None] for part in level))
        residual = residual[..., None, :]
        self.is_dual = design.shape[-2] <= design.shape[-1]
        if self.is_dual:
            gram, target = design @ design.mT, residual
        else:
            gram, target = design.mT @ design, residual @ design
            self.squares = residual.square().sum(-1)
        # Eigenvectors have no gradient where eigenvalues coincide, as padding makes them. ln Z is
        # stationary in them, so they can be held fixed.
        basis = torch.linalg.eigh(gram.detach()).eigenvectors
        self.gram, self.target = basis.mT @ gram @ basis, target @ basis
        self.eigenvalues = self.gram.diagonal(dim1=-2, dim2=-1).clamp(min=0)

    def log_evidence(self) -> Tensor:
        """ln Z without the normaliser of the noise at ε = 0, with exact first derivatives."""
        nodes = self._grid()
        return self._log_density(nodes).logsumexp(-1) + (nodes[..., 1] - nodes[..., 0]).log()

    def quantiles(self, levels: Tensor) -> Tensor:
        """Those of the posterior of ε, at the `levels`, (..., L)."""
        ends = self._grid()
        nodes = _between(ends[..., :1], ends[..., -1:], 8 * _FINE)
        weights = self._log_density(nodes).softmax(-1)
        below = (weights.cumsum(-1)[..., None, :] < levels[..., None]).sum(-1)
        return nodes.gather(-1, below.clamp(max=nodes.shape[-1] - 1))

    def _log_density(self, nodes: Tensor) -> Tensor:
        """The joint density of the data and of ε."""
        variance = self.level.variance(nodes)
        each, eigenvalues = variance[..., None], self.eigenvalues[..., None, :]
        solved = (self.target / (eigenvalues + each)).detach()
        # bᵀ(G + v)⁻¹b is the maximum of this form, so the maximiser needs no gradient either.
        misfit = (solved * (2 * self.target - solved @ self.gram - each * solved)).sum(-1)
        if not self.is_dual:
            misfit = (self.squares - misfit) / variance
        volume = (eigenvalues / each).log1p().sum(-1) + self.count * variance.log()
        return -(misfit + volume + nodes.square()) / 2 - _HALF_LOG_2PI

    def _grid(self) -> Tensor:
        """Evenly spaced nodes that cover the posterior of the noise."""
        with torch.no_grad():
            coarse = torch.linspace(-_REACH, _REACH, _COARSE).to(self.gram)
            density = self._log_density(coarse)
            matters = density >= density.amax(-1, keepdim=True) - _NEGLIGIBLE
            cell = 2 * _REACH / (_COARSE - 1)
            low = coarse.where(matters, _REACH).amin(-1, keepdim=True) - cell
            high = coarse.where(matters, -_REACH).amax(-1, keepdim=True) + cell
            return _between(low, high, _FINE)


def _between(low: Tensor, high: Tensor, count: int) -> Tensor:
    return low + (high - low) * torch.linspace(0, 1, count, dtype=low.dtype, device=low.device)
