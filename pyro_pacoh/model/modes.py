"""A proposal for Gibbs posteriors that may have several modes, or bend."""

import math

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..inference.newton import log_normal
from ..inference.target import Target
from .cubature import cubature
from .proposal import at_the_mode

_REACH = 1.7  # of the points that are scanned for modes, in units of the prior's spread


class Modes:
    """A mixture q of Gaussians at the modes of a target, each with its mode's share of the mass.

    The searches start at up to `starts` points that are higher than their neighbours, among
    `scanned` that cover the prior evenly and the given `others`, (*batch, P, D).
    """

    def __init__(self, target: Target, starts: int, scanned: int, others: Tensor) -> None:
        uniform = (
            SobolEngine(target.size, scramble=True, seed=0).draw(scanned).clamp(1e-4, 1 - 1e-4)
        )
        even = (_REACH * torch.special.ndtri(uniform)).to(others).expand(*others.shape[:-2], -1, -1)
        u = torch.cat([even, (others - target.centre) / target.spread], -2)
        u = _peaks(u, target.log_densities(u), starts)

        def log_joint(v: Tensor) -> Tensor:
            return target.log_density(v.flatten(-3, -2)).unflatten(-1, (u.shape[-2], -1))

        zeros = torch.zeros_like(u[..., None, :])
        self._target = target
        self._parts = at_the_mode(Target(log_joint, zeros, zeros + 1), u[..., None, :], radius=0.5)
        self._whiteners = torch.linalg.inv_ex(self._parts.root).inverse
        # Dividing by the sum of all components splits a mode's mass among those that found it.
        peaks = self._parts.mode[..., 0, :]
        masses = target.log_densities(peaks) - self._log_parts(peaks).logsumexp(-2)
        self._log_shares = masses.clamp(min=torch.finfo(masses.dtype).min).log_softmax(-1)

    def draw(self, count: int) -> Tensor:
        """Draws z, (*batch, count, D), shared out between the modes by systematic sampling."""
        shares = self._log_shares.exp()
        ticks = (torch.arange(count).to(shares) + torch.rand_like(shares[..., :1])) / count
        chosen = torch.searchsorted(shares.cumsum(-1), ticks).clamp(max=shares.shape[-1] - 1)
        noise = torch.randn(*chosen.shape, self._target.size).to(shares)
        u = self._parts.at(noise[..., None, :, :]).take_along_dim(chosen[..., None, :, None], -3)
        return self._target.unstandardise(u.squeeze(-3))

    def nodes(self, count: int) -> tuple[Tensor, Tensor]:
        """A cubature rule for each mode: z, and the log of each one's weight over the average."""
        noise, log_shares = cubature((count, self._target.size), self._log_shares)
        log_shares = log_shares + self._log_shares[..., None] + math.log(self._log_shares.shape[-1])
        z = self._target.unstandardise(self._parts.at(noise).flatten(-3, -2))
        return z, log_shares.flatten(-2)

    def log_density(self, z: Tensor) -> Tensor:
        """ln q(z)."""
        centre, spread = self._target.centre, self._target.spread
        parts = self._log_shares[..., None] + self._log_parts((z - centre) / spread)
        return parts.logsumexp(-2) - spread.log().sum(-1)

    def _log_parts(self, u: Tensor) -> Tensor:
        noise = (u[..., None, :, :] - self._parts.mode) @ self._whiteners
        return log_normal(noise).sum(-1) - self._parts.log_volume


def _peaks(u: Tensor, values: Tensor, most: int) -> Tensor:
    """The highest of the points u that are above their 2D neighbours; then the highest again."""
    count = min(u.shape[-2], 2 * u.shape[-1] + 1)
    nearest = torch.cdist(u, u).topk(count, largest=False).indices
    around = values.take_along_dim(nearest.flatten(-2), -1).view_as(nearest)
    heights = values.where(values >= around.amax(-1), -torch.inf)
    top, chosen = heights.topk(min(most, max(1, int(heights.isfinite().sum(-1).max()))))
    return u.take_along_dim(chosen.where(top.isfinite(), chosen[..., :1])[..., None], -2)


def draw_near_modes(
    target: Target, pool: Tensor, starts: int, count: int, others: Tensor
) -> tuple[Tensor, Tensor]:
    """`count` draws from the `Modes`, followed by the points `others`, and ln q at all of them."""
    modes = Modes(target, starts, 64, pool)
    z = torch.cat([modes.draw(count), others], -2)
    return z, modes.log_density(z)
