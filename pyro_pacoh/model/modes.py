"""A proposal for Gibbs posteriors that may have several modes, or bend."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..inference.laplace import Gaussian
from ..inference.newton import log_normal
from ..inference.target import Target
from .cubature import cubature
from .proposal import at_the_mode

_REACH = 1.7  # of the points that are scanned for modes, in units of the prior's spread
_SCANNED = (128, 384, 1024)  # for one latent, for two, and for more
_LEAST_LOG_MASS, _LEAST_LOG_SHARE = -1e30, -50.0
_APART = 3.0  # standard deviations between two modes


class Modes:
    """A mixture q of Gaussians at the modes of a target, each with its mode's share of the mass.

    The searches start at up to `starts` points that are higher than their neighbours, among some
    that cover the prior evenly and any `others`, (*batch, P, D).
    """

    def __init__(self, target: Target, starts: int, others: Tensor | None = None) -> None:
        even, nearest = (part.to(target.centre.device) for part in _lattice(target.size))
        u = even.to(target.centre).expand(*target.centre.shape[:-2], -1, -1)
        values = target.log_densities(u)
        heights = _at_peaks(values, values[..., nearest])
        if others is not None:
            others = (others - target.centre) / target.spread
            values = target.log_densities(others)
            around = values[..., None, :].take_along_dim(_neighbours(others), -1)
            u, heights = (
                torch.cat([u, others], -2),
                torch.cat([heights, _at_peaks(values, around)], -1),
            )
        top, chosen = heights.topk(min(starts, max(1, int(heights.isfinite().sum(-1).max()))))
        u = u.take_along_dim(chosen.where(top.isfinite(), chosen[..., :1])[..., None], -2)

        def log_joint(v: Tensor) -> Tensor:
            return target.log_density(v.flatten(-3, -2)).unflatten(-1, (u.shape[-2], -1))

        zeros = torch.zeros_like(u[..., None, :])
        self._target = target
        self._parts = at_the_mode(Target(log_joint, zeros, zeros + 1), u[..., None, :], radius=0.5)
        self._whiteners = torch.linalg.inv_ex(self._parts.root).inverse
        # Dividing by the sum of all components splits a mode's mass among those that found it.
        peaks = self._parts.mode[..., 0, :]
        masses = target.log_densities(peaks) - self._log_parts(peaks).logsumexp(-2)
        self._log_shares = (
            masses.nan_to_num(_LEAST_LOG_MASS, _LEAST_LOG_MASS, _LEAST_LOG_MASS)
            .log_softmax(-1)
            .clamp(min=_LEAST_LOG_SHARE)
        )

    def draw(self, count: int) -> Tensor:
        """Draws z, (*batch, count, D), shared out between the modes by systematic sampling."""
        shares = self._log_shares.exp()
        ticks = (torch.arange(count).to(shares) + torch.rand_like(shares[..., :1])) / count
        chosen = torch.searchsorted(shares.cumsum(-1), ticks).clamp(max=shares.shape[-1] - 1)
        noise = torch.randn(*chosen.shape, self._target.size).to(shares)
        u = self._parts.at(noise[..., None, :, :]).take_along_dim(chosen[..., None, :, None], -3)
        return self._target.unstandardise(u.squeeze(-3))

    def nodes(self, count: int) -> tuple[Tensor, Tensor]:
        """A cubature rule for each mode: z, and ln q(z) less the log of its relative weight."""
        noise, log_weights = cubature((count, self._target.size), self._log_shares)
        u, log_shares = self._parts.at(noise), self._log_shares[..., None]
        log_q = (log_shares + self._log_parts(u.flatten(-3, -2))).logsumexp(-2).view(u.shape[:-1])
        # A mode can be narrower than the rounding of u, which must not put its own nodes outside.
        own = log_shares + log_normal(noise).sum(-1) - self._parts.log_volume
        ratios = (log_q.maximum(own) - log_shares).flatten(-2) - self._target.spread.log().sum(-1)
        log_weights = (log_weights + math.log(u.shape[-3])).repeat(u.shape[-3])
        return self._target.unstandardise(u.flatten(-3, -2)), ratios - log_weights

    def log_density(self, z: Tensor) -> Tensor:
        """ln q(z)."""
        centre, spread = self._target.centre, self._target.spread
        parts = self._log_shares[..., None] + self._log_parts((z - centre) / spread)
        return parts.logsumexp(-2) - spread.log().sum(-1)

    def share_apart_from(self, gaussian: Gaussian) -> Tensor:
        """The mass of the modes that a Gaussian in u does not reach."""
        gaps = self._parts.mode - gaussian.mode[..., None, :, :]
        whiteners = self._whiteners, torch.linalg.inv_ex(gaussian.root).inverse[..., None, :, :]
        distance = torch.minimum(*((gaps @ each).norm(dim=-1)[..., 0] for each in whiteners))
        return (self._log_shares.exp() * (distance > _APART)).sum(-1)

    def _log_parts(self, u: Tensor) -> Tensor:
        noise = (u[..., None, :, :] - self._parts.mode) @ self._whiteners
        return log_normal(noise).sum(-1) - self._parts.log_volume


@cache
def _lattice(size: int) -> tuple[Tensor, Tensor]:
    """Points u that cover a prior evenly, and each one's `_neighbours`."""
    count = _SCANNED[min(size, len(_SCANNED)) - 1]
    with torch.inference_mode(False), torch.device("cpu"):
        uniform = SobolEngine(size, scramble=True, seed=0).draw(count, dtype=torch.float64)
        u = _REACH * torch.special.ndtri(uniform.clamp(1e-4, 1 - 1e-4))
        return u, _neighbours(u)


def _neighbours(u: Tensor) -> Tensor:
    """The positions of each point itself and of the 2D nearest to it."""
    return torch.cdist(u, u).topk(min(u.shape[-2], 2 * u.shape[-1] + 1), largest=False).indices


def _at_peaks(values: Tensor, around: Tensor) -> Tensor:
    return values.where(values >= around.amax(-1), -torch.inf)
