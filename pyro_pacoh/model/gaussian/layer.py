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
from .natural_gradient import Factors, ascend

# Maps the outputs' means (..., m, C) and covariances (..., m, C, C), and further tensors with the
# same leading axes, to the expected log likelihood (...).
Expectation = Callable[..., Tensor]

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


def _search(
    rounds: int, expectation: Expectation, design: Tensor, offset: Tensor, *arguments: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The best q, as `_gaussian` gives it. Point i's factor acts on g = Jε, its C outputs."""

    def matched(centre: Tensor, spread: Tensor) -> tuple[Factors, Tensor]:
        """The factors that have the expected log likelihood's derivatives, and its value."""
        leaves = centre.detach().requires_grad_(), spread.detach().requires_grad_()
        expected = expectation(offset + leaves[0], leaves[1], *arguments)
        slope, curve = torch.autograd.grad(expected.sum(), leaves)
        precision = -(curve + curve.mT)
        shift = slope + (precision @ centre[..., None])[..., 0]
        return Factors(shift, precision), expected.detach()

    def assess(factors: Factors) -> tuple[Factors, Tensor]:
        mean, covariance, divergence = _gaussian(design, *factors)
        wanted, expected = matched(*_marginals(design, mean, covariance))
        return wanted, expected - divergence

    # From the prior's own width the first steps overshoot, so start as narrow as the curvature.
    zero = torch.zeros_like(offset)
    curvature = matched(zero, torch.diag_embed(zero + _NARROW))[0].precision
    start = Factors(zero, curvature * (curvature.diagonal(dim1=-2, dim2=-1) > 0)[..., None])
    return _gaussian(design, *ascend(assess, start, rounds, _TOLERANCE))


def _gaussian(design: Tensor, shift: Tensor, precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The prior times the factors: mean, covariance and KL from the prior, ∞ if it is improper."""
    weighted = design[..., :, None, :, :] * precision.movedim(-3, -1)[..., None]
    blocks = weighted.mT @ design[..., None, :, :, :]
    matrix = blocks.transpose(-3, -2).flatten(-4, -3).flatten(-2)
    unit = torch.eye(matrix.shape[-1]).to(matrix)
    root, failed = torch.linalg.cholesky_ex(matrix + unit)
    root = root.where((failed == 0)[..., None, None], unit)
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
