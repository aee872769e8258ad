"""A linear layer under any likelihood: the best Gaussian posterior and its bound, or the mode.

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
# Maps outputs (..., m, C), and further tensors, to the log likelihood (...), its slope in each
# output, and minus its Hessian at each point, (..., m, C, C).
Derivatives = Callable[..., tuple[Tensor, Tensor, Tensor]]

_NARROW = 1e-6
_TOLERANCE = 1e-2  # nats gained by a step of full length
# Of Newton's method: the most steps, the most that one moves an output, and the move that ends it.
_MOST_STEPS, _LONGEST_MOVE, _LAST_MOVE = 100, 4.0, 2e-3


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
    (basis, design), offset = _in_span(design.double()), offset.double()
    search = partial(_search, rounds, expectation)
    mean, covariance, divergence = outside_vmap(search, design, offset, *arguments)
    centre, spread = _marginals(design, mean, covariance)
    expected = expectation(offset + centre, spread, *arguments)
    return VariationalLayer(expected - divergence, basis, mean, covariance)


def find_mode(
    design: Tensor, offset: Tensor, derivatives: Derivatives, *arguments: Tensor
) -> Tensor:
    """The most probable ε, (..., C, F), differentiated implicitly.

    The slope of the log joint stays zero as the design moves. So one more Newton step leads
    nowhere, but has the mode's derivative, and the search needs no graph.
    """
    basis, within = _in_span(design.detach())
    found, root = outside_vmap(partial(_newton, derivatives), within, offset, *arguments)
    mode = (basis @ found[..., None])[..., 0]
    slope = derivatives(offset + _outputs(design, mode), *arguments)[1]
    step = _pulled_back(design, slope) - mode
    along = (step[..., None, :] @ basis)[..., 0, :]  # across it, the curvature is the prior's
    return mode + step + (basis @ (_solved(root, along) - along)[..., None])[..., 0]


def _newton(
    derivatives: Derivatives, design: Tensor, offset: Tensor, *arguments: Tensor
) -> tuple[Tensor, Tensor]:
    """The mode, and the Cholesky factor of the curvature there. A step that loses is halved."""

    def assess(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        value, slope, precision = derivatives(offset + _outputs(design, point), *arguments)
        root = _root(design, precision)[0]
        step = _solved(root, _pulled_back(design, slope) - point)
        return value - point.square().sum((-2, -1)) / 2, step, root

    point = torch.zeros_like(design.sum(-2))
    value, step, root = assess(point)
    for _ in range(_MOST_STEPS if design.numel() else 0):
        move = _outputs(design, step).abs().amax((-2, -1), keepdim=True)
        if not (is_active := move > _LAST_MOVE).any():
            break
        step = step * (_LONGEST_MOVE / move).clamp(max=1)
        reached, next_step, next_root = assess(trial := point + step)
        is_better = is_active & (reached > value)[..., None, None]
        value, point = reached.where(is_better[..., 0, 0], value), trial.where(is_better, point)
        step, root = next_step.where(is_better, step / 2), next_root.where(is_better, root)
    return point, root


def _in_span(design: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis that spans the points' features, and the design in its terms."""
    points, features = design.shape[-2:]
    if points >= features:
        return torch.eye(features).to(design).expand(*design.shape[:-2], -1, -1), design
    basis = torch.linalg.qr(design.detach().mT).Q
    return basis, design @ basis


def _outputs(design: Tensor, weights: Tensor) -> Tensor:
    return (design * weights[..., None, :]).sum(-1).mT


def _pulled_back(design: Tensor, slope: Tensor) -> Tensor:
    return (design * slope.mT[..., None]).sum(-2)


def _solved(root: Tensor, vector: Tensor) -> Tensor:
    return torch.cholesky_solve(vector.flatten(-2)[..., None], root).reshape(vector.shape)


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
    root, failed = _root(design, precision)
    covariance = torch.cholesky_inverse(root)
    mean = (covariance @ (shift.mT[..., None, :] @ design).flatten(-3)[..., None])[..., 0]
    variances, pivots = (each.diagonal(dim1=-2, dim2=-1) for each in (covariance, root))
    divergence = ((variances + mean.square() - 1) / 2 + pivots.log()).sum(-1)
    return mean, covariance, divergence.where(failed == 0, torch.inf)


def _root(design: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of ε's precision; the prior's where the second result is not 0."""
    weighted = design[..., :, None, :, :] * precision.movedim(-3, -1)[..., None]
    blocks = weighted.mT @ design[..., None, :, :, :]
    matrix = blocks.transpose(-3, -2).flatten(-4, -3).flatten(-2)
    unit = torch.eye(matrix.shape[-1]).to(matrix)
    root, failed = torch.linalg.cholesky_ex(matrix + unit)
    return root.where((failed == 0)[..., None, None], unit), failed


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
