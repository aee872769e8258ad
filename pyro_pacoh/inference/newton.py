"""The search for a mode, for one target or a batch: of φ, of tasks' latents, of a sampler's start.

It is Newton's method within a trust region. Where a Hessian is dear, BFGS stands in between two of
them. A step evaluates the target once, since a call of a Pyro model costs more than its arithmetic.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .target import Points, Target

# In units of the prior's precision. Where a target is flat or convex it bounds step and spread.
_LEAST_CURVATURE = 0.2
FIRST_WIDTH, DIFFERENCE = 0.05, 0.02  # of the prior's spread; of the width known so far
_STALE = 0.5  # nats gained since a Hessian, which is a move of one standard deviation

# Maps a target, u (*batch, 1, D) and a rough root of the covariance to u's `Points` and Hessian.
Derivatives = Callable[[Target, Tensor, Tensor], tuple[Points, Tensor]]


def by_differences(target: Target, u: Tensor, root: Tensor) -> tuple[Points, Tensor]:
    """From the scores along the rows of `root`, which also serves a target that is estimated."""
    points = target.at(torch.cat([u, u + DIFFERENCE * root], -2))
    here = Points(*(part[..., :1, :] for part in points))
    score, root = (each.cpu().double() for each in (points.score, root))
    slopes = (score[..., 1:, :] - score[..., :1, :]) @ root.mT / DIFFERENCE
    slopes = slopes.where(points.value[..., 1:, :].isfinite().cpu(), -torch.eye(target.size))
    inverse = torch.linalg.inv_ex(root).inverse
    return here, inverse @ (slopes + slopes.mT) @ inverse.mT / 2


def by_autograd(target: Target, u: Tensor, root: Tensor) -> tuple[Points, Tensor]:
    """Exactly, for a target that can be differentiated twice."""
    return hessian_products(target, u, torch.eye(target.size).to(u))


def hessian_products(target: Target, u: Tensor, vectors: Tensor) -> tuple[Points, Tensor]:
    """With a copy of u for each of the `vectors`, two backward passes give all the products."""
    with torch.enable_grad():
        copies = u.expand(*u.shape[:-2], len(vectors), -1).clone().requires_grad_()
        values = target.log_density(copies)
        (scores,) = torch.autograd.grad(values.sum(), copies, create_graph=True)
        products = torch.zeros_like(copies)
        if scores.requires_grad:
            along = vectors.expand_as(copies)
            (products,) = torch.autograd.grad(scores, copies, along, materialize_grads=True)
    return Points.finite(u, values[..., :1].detach(), scores[..., :1, :].detach()), products


@dataclass(frozen=True)
class LowRankRoot:
    """The matrix scale·I + leftᵀ right, for factors of shape (rank, D), which is never formed."""

    scale: Tensor
    left: Tensor
    right: Tensor

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        return self.scale * rows + rows @ self.left.mT @ self.right

    @property
    def mT(self) -> Self:
        """The transpose, under a tensor's name for it."""
        return replace(self, left=self.right, right=self.left)

    def plus(self, left: Tensor, right: Tensor) -> Self:
        """With leftᵀ right added."""
        return replace(
            self, left=torch.cat([self.left, left]), right=torch.cat([self.right, right])
        )


class Search(NamedTuple):
    """Where a search stands. Each number of a target has the shape (*batch, 1, 1).

    Attributes:
        root: R, (*batch, D, D) or a `LowRankRoot`. Rᵀ R is about the inverse of the curvature.
        radius: how far the next step may move one coordinate.
        gained, age: the rise of the log density, and the steps, since the last Hessian.
    """

    at: Points
    root: Any
    radius: Tensor
    gained: Tensor
    age: int = 0

    @property
    def step(self) -> tuple[Tensor, Tensor, Tensor]:
        """Newton's step in whitened coordinates and in u, and the share of it within the radius."""
        whitened = self.at.score @ self.root.mT
        step = whitened @ self.root
        return whitened, step, (self.radius / step.abs().amax(-1, True)).nan_to_num(1).clamp(max=1)

    @property
    def promise(self) -> Tensor:
        """The nats that a further step should gain."""
        whitened, _, share = self.step
        return whitened.square().sum(-1, True) * share * (1 - share / 2)

    @property
    def mode(self) -> Tensor:
        """The end of the next step, which needs no trial once it promises little."""
        _, step, share = self.step
        return self.at.u + share * step


@dataclass(frozen=True)
class Newton:
    """The settings of a search.

    Attributes:
        derivatives: None leaves the curvature to BFGS alone.
        every: steps from one Hessian to the next; by default as many as cost two Hessians.
        tolerance: a search has arrived when a step promises fewer nats.
        radius: the longest first step of one coordinate, in units of the prior's spread.
    """

    derivatives: Derivatives | None = by_differences
    every: int | None = None
    tolerance: float = 0.005
    radius: float = 1.0

    def find(
        self, target: Target, u: Tensor, root: Tensor | None = None, steps: int = 200
    ) -> tuple[Tensor, Tensor]:
        """The mode and the root of the covariance there, from a start (*batch, 1, D)."""
        search = self.begin(target, u, root)
        for _ in range(steps):
            if self.has_arrived(search).all():
                break
            search = self.advance(target, search)
        return search.mode.where(self.has_arrived(search), search.at.u), search.root

    def begin(self, target: Target, u: Tensor, root: Tensor | None = None) -> Search:
        """A search from u. Without a `root` to start from, it takes the Hessian there."""
        if root is None:
            return self.renewed(target, u, FIRST_WIDTH * torch.eye(target.size).to(u))
        return self.at(target.at(u), root)

    def has_arrived(self, search: Search) -> Tensor:
        """For each target, whether it is at its mode, or no step that is worth taking rises."""
        return search.promise < self.tolerance

    def advance(self, target: Target, search: Search) -> Search:
        """Try one step. A target that has arrived stays put, whatever its neighbours do."""
        every = self.every or 2 * target.cost_of(target.size) - 1
        (whitened, step, share), before = search.step, search.at
        promise, is_moving = search.promise, ~self.has_arrived(search)
        trial = before.u + (share * step).where(is_moving, 0)
        if self.derivatives and every == 1:
            at, hessian = self.derivatives(target, trial, search.root)
        else:
            at, hessian = target.at(trial), None
        gain, reach = at.value - before.value, share * step.abs().amax(-1, True)
        is_better = is_moving & (gain > 0)
        if hessian is None:
            root = _bfgs(search.root, share * whitened, before.score - at.score, is_better)
        else:
            root = root_of_inverse(-hessian).to(trial).where(is_better, search.root)
        # After a fall, the top of the parabola through the slope here and the two values.
        slope = share * whitened.square().sum(-1, True)
        shorter = reach * (slope / (2 * (slope - gain))).nan_to_num(0.0).clamp(0.1, 0.5)
        longer = search.radius.maximum(reach * torch.where(gain > promise / 2, 3.0, 1.0))
        # A Hessian that foretold the gain is that of a Gaussian, and holds there too.
        is_news = is_better & (((gain - promise).abs() > 1e-3 * promise) | (search.age > 0))
        search = Search(
            Points(*(new.where(is_better, old) for new, old in zip(at, before, strict=True))),
            root,
            longer.where(is_better, shorter).where(is_moving, search.radius),
            search.gained + gain.where(is_news, 0),
            search.age + 1,
        )
        is_due = search.age >= every or self.has_arrived(search).all()
        if self.derivatives and every > 1 and is_due and (search.gained > _STALE).any():
            return self.renewed(target, search.at.u, search.root)
        return search

    def renewed(self, target: Target, u: Tensor, root: Tensor) -> Search:
        """A search from u with the Hessian there. `root` is the last one."""
        at, hessian = (self.derivatives or by_differences)(target, u, root)
        return self.at(at, root_of_inverse(-hessian).to(u))

    def at(self, at: Points, root: Any) -> Search:
        """A search that has yet to take a step."""
        return Search(at, root, torch.full_like(at.value, self.radius), torch.zeros_like(at.value))


def root_of_inverse(precision: Tensor) -> Tensor:
    """A triangle R with Rᵀ R = precision⁻¹. Where the density is not concave, it is taken to be."""
    precision = precision.nan_to_num(0.0, 0.0, 0.0)
    identity = torch.eye(precision.shape[-1]).to(precision)
    factor, _ = torch.linalg.cholesky_ex(precision)
    is_flat = torch.linalg.cholesky_ex(precision - _LEAST_CURVATURE * identity).info > 0
    if is_flat.any():
        values, axes = torch.linalg.eigh(precision[is_flat].cpu().double())
        roots = (axes * values.abs().clamp(min=_LEAST_CURVATURE).sqrt()[..., None, :]).mT
        upper = torch.linalg.qr(roots, mode="r").R
        factor[is_flat] = (upper.mT * upper.diagonal(0, -2, -1).sign()[..., None, :]).to(factor)
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def log_normal(noise: Tensor) -> Tensor:
    """The standard normal's log density, element by element."""
    return -(noise.square() + math.log(2 * math.pi)) / 2


def _bfgs(root: Any, whitened: Tensor, change: Tensor, is_taken: Tensor) -> Any:
    """In product form: afterwards the covariance maps the score's `change` to the step taken."""
    step = whitened @ root
    curvature = (step * change).sum(-1, True)
    pull = whitened * curvature.sqrt() / whitened.norm(dim=-1, keepdim=True) - change @ root.mT
    counts = is_taken & (curvature > 1e-6 * whitened.square().sum(-1, True))
    pull, step = pull.where(counts, 0), (step / curvature).where(counts, 0)
    return root.plus(pull, step) if isinstance(root, LowRankRoot) else root + pull.mT @ step
