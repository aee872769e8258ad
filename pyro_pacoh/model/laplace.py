"""Gaussian approximations at the mode, for a batch of small targets."""

import torch
from torch import Tensor

from ..inference.target import Target

_MOST_ITERATIONS = 40
TOLERANCE = 0.02  # nats left to gain; importance weights correct what remains
STEP_SHARES = (0.0, 1.0, 0.5, 0.2, 0.05, 0.01, 0.001)
# In units of the prior's precision. Where a target is flat or convex it bounds step and spread.
_LEAST_CURVATURE = 0.2


def laplace(target: Target) -> tuple[Tensor, Tensor, Tensor]:
    """Find each mode by Newton's method with a line search.

    Returns the mode (*batch, 1, D), a root R (*batch, D, D) such that mode + ε R follows the
    approximation for standard normal ε, and ln |det R| (*batch, 1).
    """
    u = torch.zeros_like(target.centre)
    shares = torch.tensor(STEP_SHARES).to(u)[:, None]
    settled = torch.zeros_like(u[..., :1], dtype=torch.bool)
    for _ in range(_MOST_ITERATIONS):
        gradient, hessian = derivatives(target, u)
        curvature, axes = torch.linalg.eigh(-hessian)
        curvature = curvature.abs().clamp(min=_LEAST_CURVATURE)[..., None, :]
        step = (gradient @ axes / curvature) @ axes.mT
        close = (gradient * step).sum(-1, keepdim=True) < 2 * TOLERANCE
        # A settled row stays put, so that its result does not depend on its neighbours.
        settled = settled | close
        if settled.all():
            break
        values = _heights(target, u + shares * step)
        share = shares[values.argmax(-1, keepdim=True)]
        settled = settled | (share == 0)
        u = torch.where(settled, u, u + share * step)
    mode = target.unstandardise(torch.where(close, u + step, u))
    root = (axes * curvature.rsqrt()) @ axes.mT * target.spread
    return mode, root, (target.spread.log() - curvature.log() / 2).sum(-1)


def _heights(target: Target, u: Tensor) -> Tensor:
    with torch.no_grad():
        return target.log_density(u).nan_to_num(-torch.inf)


def derivatives(target: Target, u: Tensor, vectors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The gradient, and the Hessian's product with each of `vectors`: by default the Hessian.

    With a copy of u for each vector, two backward passes give them all.
    """
    vectors = torch.eye(target.size).to(u) if vectors is None else vectors
    copies = u.expand(*u.shape[:-2], len(vectors), -1).clone().requires_grad_()
    (gradients,) = torch.autograd.grad(target.log_density(copies).sum(), copies, create_graph=True)
    hessian = torch.zeros_like(copies)
    if gradients.requires_grad:
        along = vectors.expand_as(copies)
        (hessian,) = torch.autograd.grad(gradients, copies, along, materialize_grads=True)
    gradient = gradients[..., :1, :].detach()
    return gradient.nan_to_num(0.0, 0.0, 0.0), hessian.nan_to_num(0.0, 0.0, 0.0)
