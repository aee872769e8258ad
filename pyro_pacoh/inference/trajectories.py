"""No-U-Turn transitions of many walkers, which share each evaluation of the density.

A call of a Pyro model costs about the same for one point as for dozens. No walker waits for
another: one that ends a trajectory begins its next in the following evaluation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .target import Points, Target

_DIVERGED = 1000.0  # the error in energy, as in Stan
_JITTER = 0.25  # of the step size, so that no walker is stuck where the density is sharp


class Transitions(NamedTuple):
    """What each of W walkers did in T transitions. The axes begin with (*batch, W, T)."""

    points: Points
    acceptance: Tensor
    diverged: Tensor
    energy: Tensor  # the Hamiltonian with which a transition began


def transitions(
    target: Target, start: Points, root: Tensor, step_size: Tensor, count: int, max_depth: int
) -> Transitions:
    """Multinomial NUTS (Betancourt 2017), with the inverse mass matrix rootᵀ root.

    A trajectory grows at its `head`; to grow the other way, the ends are swapped and reversed.
    An end holds its point, and its offset and momentum in the whitened coordinates.
    """
    size, like, chosen = target.size, start.value, start.packed
    zero, own = torch.zeros_like(like), 2 * size + 1
    head = tail = torch.cat([chosen, start.u, start.u], -1)
    backwards = torch.cat([like.new_ones(own + size), -like.new_ones(size)])
    # The new half of a trajectory must not turn within any of its subtrees, of 2, 4, ... leaves.
    spans = 2 ** torch.arange(1, max(2, max_depth), device=like.device)
    firsts = like.new_zeros(*like.shape[:-1], len(spans), 2 * size)
    results = like.new_zeros(*like.shape[:-1], count, own + 3)
    done, leaf, depth, leaps = (zero.long() for _ in range(4))
    proposal, energy, length = chosen, zero, zero
    log_weight, log_new_weight, accepted = zero, zero, zero

    while (active := done < count).any():
        begins, momentum, uniform = leaps == 0, normal(start.u), _uniform(like, 4)
        at_rest = torch.cat([chosen, torch.zeros_like(start.u), momentum.expand_as(start.u)], -1)
        head, tail = (at_rest.where(begins, end) for end in (head, tail))
        energy = (_kinetic(momentum) - chosen[..., -1:]).where(begins, energy)
        length = (step_size * (1 + _JITTER * (2 * uniform[0] - 1))).where(begins, length)
        log_weight, accepted, depth = (v.where(~begins, 0) for v in (log_weight, accepted, depth))

        flips = (leaf == 0) & (uniform[1] < 0.5)
        head, tail = (tail * backwards).where(flips, head), (head * backwards).where(flips, tail)
        head = _leapfrog(target, head, root, length, active)
        point, phase = head.split([own, 2 * size], -1)
        gain = energy - _kinetic(phase[..., size:]) + point[..., -1:]
        gain = gain.nan_to_num(-torch.inf, neginf=-torch.inf)
        diverged, accepted, leaps = gain < -_DIVERGED, accepted + gain.clamp(max=0).exp(), leaps + 1

        log_new_weight = gain.where(leaf == 0, log_new_weight.logaddexp(gain))
        proposal = point.where(uniform[2].log() <= gain - log_new_weight, proposal)
        firsts = phase[..., None, :].where((leaf % spans == 0)[..., None], firsts)
        leaf = leaf + 1
        turned = _turned(firsts, phase[..., None, :])[..., 0] & (leaf % spans == 0)
        failed = diverged | turned.any(-1, keepdim=True)
        doubled = (leaf == 2**depth) & ~failed
        chosen = proposal.where(doubled & (uniform[3].log() < log_new_weight - log_weight), chosen)
        log_weight = log_weight.logaddexp(log_new_weight).where(doubled, log_weight)
        depth = depth + doubled
        ends = failed | (doubled & (_turned(tail[..., own:], phase) | (depth == max_depth)))

        record = torch.cat([chosen, accepted / leaps, diverged, energy], -1)
        slot = ends & (done == torch.arange(count, device=like.device))
        results = record[..., None, :].where(slot[..., None], results)
        done, leaps, leaf = done + ends, leaps * ~ends, leaf * ~(ends | doubled)
    return Transitions(Points.unpacked(results[..., :own]), *results[..., own:].unbind(-1))


def _leapfrog(target: Target, end: Tensor, root: Tensor, length: Tensor, active: Tensor) -> Tensor:
    u, score, _, offset, momentum = end.split([*[target.size] * 2, 1, *[target.size] * 2], -1)
    momentum = momentum + length / 2 * (score @ root.mT)
    u = u + length * (momentum @ root)
    needed = active.reshape(-1, active.shape[-2]).any(0)
    packed = end[..., : 2 * target.size + 1].clone()
    packed[..., needed, :] = target.at(u[..., needed, :]).packed
    kick = length / 2 * (Points.unpacked(packed).score @ root.mT)
    return torch.cat([packed, offset + length * momentum, momentum + kick], -1)


def _turned(first: Tensor, last: Tensor) -> Tensor:
    (start, outset), (end, arrival) = first.chunk(2, -1), last.chunk(2, -1)
    ahead = (((end - start) * momentum).sum(-1, keepdim=True) for momentum in (outset, arrival))
    return torch.minimum(*ahead) <= 0


def _kinetic(momentum: Tensor) -> Tensor:
    return momentum.square().sum(-1, keepdim=True) / 2


def normal(like: Tensor) -> Tensor:
    """Noise for (*batch, W, D). Tasks share it, so that no result depends on its neighbours."""
    return torch.randn_like(like[:, :1] if like.dim() > 3 else like)


def _uniform(like: Tensor, count: int) -> Tensor:
    return torch.special.ndtr(normal(like.expand(*like.shape[:-1], count))).movedim(-1, 0)[
        ..., None
    ]
