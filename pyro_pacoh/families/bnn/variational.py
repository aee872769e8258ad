"""A linear layer under any likelihood: the best Gaussian posterior, and its bound on ln Z.

Output c of point i is f_ic = offset_ic + J_ci·ε_c, with ε ~ N(0, I). The best Gaussian is the
prior times one small Gaussian factor for each point. Natural-gradient steps find the factors, in
the span of the data, so the cost does not grow with the number of features beyond m.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.batching import outside_vmap

# Maps the outputs' means (..., m, C) and covariances (..., m, C, C), and further tensors with the
# same leading axes, to the expected log likelihood (...).
Expectation = Callable[..., Tensor]

_LONGEST_STEP = 0.7  # a full natural-gradient step can oscillate
_NARROW = 1e-6
_TOLERANCE = 1e-2  # nats gained by a step of full length


class VariationalLayer(NamedTuple):
    """The lower bound on ln Z, and q: along `basis` it is N(mean, covariance), else the prior."""

    bound: Tensor  # (...)
    basis: Tensor  # (..., C, F, r), orthonormal
    mean: Tensor  # (..., C·r)
    covariance: Tensor  # (..., C·r, C·r)

    def draw(self, noise: Tensor) -> Tensor:
        """Turn standard normal noise, (..., C, L, F), into draws of ε of the same shape."""
        outputs = noise.shape[-3]
        along = (noise @ self.basis).transpose(-3, -2).flatten(-2)
        moved = self.mean[..., None, :] + along @ torch.linalg.cholesky(self.covariance).mT - along
        return noise + moved.unflatten(-1, (outputs, -1)).transpose(-3, -2) @ self.basis.mT


def fit_layer(
    design: Tensor, offset: Tensor, rounds: int, expectation: Expectation, *arguments: Tensor
) -> VariationalLayer:
    """Maximise E_q ln p(y | f) − KL(q ‖ prior), for J, (..., C, m, F), and offsets (..., m, C).

    It takes at most `rounds` steps. Any q gives a bound, and the gradient is that at a fixed q.
    """
    design, offset = design.double(), offset.double()
    points, features = design.shape[-2:]
    if points < features:
        basis = torch.linalg.qr(design.detach().mT).Q
        design = design @ basis
    else:
        basis = torch.eye(features).to(design).expand(*design.shape[:-2], -1, -1)
    search = partial(_search, rounds, expectation)
    mean, covariance, divergence = outside_vmap(search, design, offset, *arguments)
    centre, spread = _marginals(design, mean, covariance)
    expected = expectation(offset + centre, spread, *arguments)
    return VariationalLayer(expected - divergence, basis, mean, covariance)


class _Point(NamedTuple):
    """One state of the search. Point i's factor is exp(shiftᵀg − gᵀ precision g/2), g = Jε."""

    bound: Tensor
    shift: Tensor
    precision: Tensor
    next_shift: Tensor
    next_precision: Tensor
    mean: Tensor
    covariance: Tensor
    divergence: Tensor


def _search(
    rounds: int, expectation: Expectation, design: Tensor, offset: Tensor, *arguments: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each problem has its own step length and its own end, so none depends on its neighbours."""

    def factors(centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The expected log likelihood, and the factors that have its derivatives."""
        leaves = centre.detach().requires_grad_(), spread.detach().requires_grad_()
        expected = expectation(offset + leaves[0], leaves[1], *arguments)
        slope, curve = torch.autograd.grad(expected.sum(), leaves)
        precision = -(curve + curve.mT)
        return expected.detach(), slope + (precision @ centre[..., None])[..., 0], precision

    def at(shift: Tensor, precision: Tensor) -> _Point:
        mean, covariance, divergence = _gaussian(design, shift, precision)
        expected, *wanted = factors(*_marginals(design, mean, covariance))
        bound = (expected - divergence).nan_to_num(-torch.inf, neginf=-torch.inf)
        return _Point(bound, shift, precision, wanted[0], wanted[1], mean, covariance, divergence)

    # From the prior's own width the first steps overshoot, so start as narrow as the curvature.
    zero = torch.zeros_like(offset)
    curvature = factors(zero, torch.diag_embed(zero + _NARROW))[2]
    best = at(zero, curvature * (curvature.diagonal(dim1=-2, dim2=-1) > 0)[..., None])
    length = torch.full_like(best.bound, _LONGEST_STEP)
    active = torch.ones_like(length, dtype=torch.bool)
    for _ in range(rounds):
        trial = at(
            best.shift.lerp(best.next_shift, _like(length, best.shift)),
            best.precision.lerp(best.next_precision, _like(length, best.precision)),
        )
        gain = trial.bound - best.bound
        better = active & (gain > 0)
        best = _Point(*(a.where(_like(better, a), b) for a, b in zip(trial, best, strict=True)))
        active &= ~(gain.abs() < _TOLERANCE * length) & (length > 1e-9)
        length = torch.where(better, 1.5 * length, length / 2.5).clamp(max=_LONGEST_STEP)
        if not active.any():
            break
    return best.mean, best.covariance, best.divergence


def _like(values: Tensor, other: Tensor) -> Tensor:
    return values.view(*values.shape, *[1] * (other.dim() - values.dim()))


def _gaussian(design: Tensor, shift: Tensor, precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The prior times the factors: mean, covariance and KL from the prior, ∞ if it is improper."""
    weighted = design[..., :, None, :, :] * precision.movedim(-3, -1)[..., None]
    blocks = weighted.mT @ design[..., None, :, :, :]
    matrix = blocks.transpose(-3, -2).flatten(-4, -3).flatten(-2)
    unit = torch.eye(matrix.shape[-1]).to(matrix)
    root, failed = torch.linalg.cholesky_ex(matrix + unit)
    root = root.where(_like(failed == 0, root), unit)
    covariance = torch.cholesky_inverse(root)
    mean = (covariance @ (shift.mT[..., None, :] @ design).flatten(-3)[..., None])[..., 0]
    variances, pivots = (each.diagonal(dim1=-2, dim2=-1) for each in (covariance, root))
    divergence = ((variances + mean.square() - 1) / 2 + pivots.log()).sum(-1)
    return mean, covariance, divergence.where(failed == 0, torch.inf)


def _marginals(design: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, (..., m, C), and the covariance, (..., m, C, C), of Jε at each point."""
    shape = design.shape[-3], design.shape[-1]
    centre = (design @ mean.unflatten(-1, shape)[..., None])[..., 0].mT
    rows = (design @ covariance.unflatten(-2, shape)).unflatten(-1, shape).movedim(-2, -3)
    return centre, (rows * design[..., None, :, :, :]).sum(-1).movedim(-1, -3)


def expected_log_softmax(centre: Tensor, spread: Tensor) -> Tensor:
    """A lower bound on E ln softmax f, (..., C), for f ~ N(centre, spread).

    It is Jensen's inequality for the logits less their mean under softmax(centre), and is exact
    to first order in `spread`. A quadrature would not do: the search learns to dodge its nodes.
    """
    tilt = centre.softmax(-1)
    pull = (spread * tilt[..., None, :]).sum(-1)
    variance = spread.diagonal(dim1=-2, dim2=-1) - 2 * pull + (tilt * pull).sum(-1, keepdim=True)
    return centre - (centre + variance / 2).logsumexp(-1, keepdim=True)
