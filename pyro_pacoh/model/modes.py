"""A proposal for Gibbs posteriors that may have several modes, or bend."""

import math

import torch
from torch import Tensor

from ..inference.target import Target
from .laplace import laplace


def draw_near_modes(
    target: Target, pool: Tensor, starts: int, count: int, others: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw from a mixture q of Laplace approximations, each with its mode's share of the mass.

    The searches start at `starts` points of `pool`, (*batch, P, D), that lie far apart. Returns
    `count` draws followed by the points `others`, and ln q at all of them.
    """
    spread = pool.std(-2, keepdim=True).clamp(min=torch.finfo(pool.dtype).eps)
    centres = pool.take_along_dim(_far_apart(pool / spread, starts)[..., None], -2)

    def log_joint(z: Tensor) -> Tensor:
        return target.log_joint(z.flatten(-3, -2)).unflatten(-1, (starts, -1))

    modes, roots, log_volumes = laplace(
        Target(log_joint, centres[..., None, :], spread[..., None, :])
    )
    whiteners = torch.linalg.inv_ex(roots).inverse

    def log_densities(z: Tensor) -> Tensor:
        noise = (z[..., None, :, :] - modes) @ whiteners
        return -(noise.square() + math.log(2 * math.pi)).sum(-1) / 2 - log_volumes

    with torch.no_grad():
        # Dividing by the sum of all components splits a mode's mass among those that found it.
        peaks = modes[..., 0, :]
        masses = target.log_joint(peaks) - log_densities(peaks).logsumexp(-2)
        log_shares = masses.nan_to_num(torch.finfo(masses.dtype).min).log_softmax(-1)
        ticks = (torch.arange(count).to(masses) + torch.rand_like(masses[..., :1])) / count
        chosen = torch.searchsorted(log_shares.exp().cumsum(-1), ticks).clamp(max=starts - 1)
        noise = torch.randn(*chosen.shape, target.size).to(pool)
        drawn = (modes + noise[..., None, :, :] @ roots).take_along_dim(
            chosen[..., None, :, None], -3
        )
        z = torch.cat([drawn.squeeze(-3), others], -2)
        return z, (log_shares[..., None] + log_densities(z)).logsumexp(-2)


def _far_apart(points: Tensor, count: int) -> Tensor:
    """The positions of the first point and, in turn, of the one farthest from all so far."""
    chosen = [torch.zeros_like(points[..., :1, 0], dtype=torch.long)]
    nearest = torch.full_like(points[..., 0], math.inf)
    while len(chosen) < count:
        last = points.take_along_dim(chosen[-1][..., None], -2)
        nearest = nearest.minimum((points - last).square().sum(-1))
        chosen.append(nearest.argmax(-1, keepdim=True))
    return torch.cat(chosen, -1)
