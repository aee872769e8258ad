"""Gaussian priors over a function's values, and how they are conditioned on noisy values.

An observation comes with a precision w. Padding has precision 0, and a likelihood to the power t
has t/σ², so neither needs a case of its own. Leading axes are a batch of tasks.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...parts import Points
from ...runtime.batching import is_batching
from .semiseparable import Generators

_MOST_POINTS_IN_ONE_BLOCK, _ROWS_IN_A_BLOCK = 512, 96
_FEW_FEATURES, _FEW_ENTRIES = 8, 4096
MOST_POINTS_UNFILTERED = 256


class Update(NamedTuple):
    """What observations y of precision w say, where r = y − mean and W = diag(w).

    E exp(−½ Σ w (y − f)²) = exp(−(log_det + quadratic)/2) under the prior.
    """

    root: Tensor  # the Cholesky factor of I + √W K √W, or of I + Φᵀ W Φ; empty for a filter
    whitened: Tensor  # (..., rank, 1)
    weights: Tensor  # √w, (..., m, 1)
    quadratic: Tensor  # rᵀ (K + W⁻¹)⁻¹ r
    eliminated: Tensor | None = None  # the part of `log_det` that `root` does not hold

    @property
    def log_det(self) -> Tensor:
        """ln |I + W K|."""
        own = 2 * self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return own if self.eliminated is None else own + self.eliminated


@dataclass(frozen=True, eq=False)
class Process(ABC):
    """A function's prior at m points: its `mean`, (..., m), and its `covariance`."""

    mean: Tensor

    @property
    @abstractmethod
    def covariance(self) -> Tensor:
        """K, (..., m, m)."""

    @property
    @abstractmethod
    def variance(self) -> Tensor:
        """The diagonal of K."""

    @property
    @abstractmethod
    def matrix(self) -> Tensor:
        """With the mean, all that conditioning needs at these very points."""

    @classmethod
    @abstractmethod
    def of_matrix(cls, mean: Tensor, matrix: Tensor) -> Self:
        """A prior that can be conditioned, but knows no other points."""

    @property
    @abstractmethod
    def known(self) -> tuple[Tensor, ...]:
        """What `posterior` needs of these points besides their update."""

    @abstractmethod
    def moved_to(self, known: tuple[Tensor, ...]) -> Self:
        """This prior at other points, as far as `posterior` reads it, from their `known`."""

    @abstractmethod
    def plus(self, features: Tensor) -> Self:
        """The prior of f + Φu, for `features` Φ, (..., m, rank), and an independent u ~ N(0, I)."""

    @abstractmethod
    def update(self, y: Tensor, precision: Tensor, row_features: Tensor | None = None) -> Update:
        """Condition on noisy values y at these points.

        With `row_features` Λ, (..., m/k, k, rank), each row of k points has the further noise Λe.
        """

    @abstractmethod
    def posterior(self, update: Update, query: Self, joint: bool = False) -> tuple[Tensor, Tensor]:
        """The conditioned mean at `query`'s points, and the variances or the `joint` covariance."""

    @abstractmethod
    def posterior_by_row(self, update: Update, query: Self, width: int) -> tuple[Tensor, Tensor]:
        """The conditioned mean, and the covariance within each row of `width` points."""

    @abstractmethod
    def draw(
        self, y: Tensor, precision: Tensor, row_features: Tensor | None, query: Self, spread: Tensor
    ) -> Tensor:
        """Conditioned draws at `query`, (S, ..., q), each `spread`, (S, ...), times as wide."""

    @abstractmethod
    def factored(self) -> "LowRank":
        """The same prior as a linear function of standard normal variables."""


@dataclass(frozen=True, eq=False)
class LowRank(Process):
    """f = mean + Φu with u ~ N(0, I), for `features` Φ of shape (..., m, rank).

    It is conditioned through u or, if there are fewer points than features, through f. So the cost
    is linear in the larger of the two.
    """

    features: Tensor

    @property
    def covariance(self) -> Tensor:
        return self.features @ self.features.mT

    @property
    def variance(self) -> Tensor:
        return self.features.square().sum(-1)

    @property
    def matrix(self) -> Tensor:
        return self.features

    @classmethod
    def of_matrix(cls, mean: Tensor, matrix: Tensor) -> Self:
        return cls(mean, matrix)

    @property
    def known(self) -> tuple[Tensor, ...]:
        return (self.features,)

    def moved_to(self, known: tuple[Tensor, ...]) -> Self:
        return replace(self, features=known[0])

    def plus(self, features: Tensor) -> Self:
        own = self.features.expand(*features.shape[:-1], -1)
        return replace(self, features=torch.cat([own, features], -1))

    def update(self, y: Tensor, precision: Tensor, row_features: Tensor | None = None) -> Update:
        if self._is_wide:
            return self._dual.update(y, precision, row_features)
        weights, features, residual, eliminated = self._whitened(y, precision, row_features)
        root = _root_above_identity(features.mT @ features)
        whitened = _solve(root, features.mT @ residual)
        quadratic = residual.square().sum((-2, -1)) - whitened.square().sum((-2, -1))
        return Update(root, whitened, weights, quadratic.clamp(min=0), eliminated)

    def posterior(self, update: Update, query: Self, joint: bool = False) -> tuple[Tensor, Tensor]:
        if self._is_wide:
            return self._dual.posterior(update, query._dual, joint)
        mean, basis = self._project(update, query)
        return mean, basis.mT @ basis if joint else basis.square().sum(-2)

    def posterior_by_row(self, update: Update, query: Self, width: int) -> tuple[Tensor, Tensor]:
        if self._is_wide:
            mean, basis = self._dual._project(update, query._dual)
            return mean, _within_rows(query.features, width) - _within_rows(basis.mT, width)
        mean, basis = self._project(update, query)
        return mean, _within_rows(basis.mT, width)

    def draw(
        self, y: Tensor, precision: Tensor, row_features: Tensor | None, query: Self, spread: Tensor
    ) -> Tensor:
        u = self.draw_weights(y, precision, row_features, spread)
        return query.mean + (query.features @ u.movedim(0, -1)).movedim(-1, 0)

    def draw_weights(
        self,
        y: Tensor,
        precision: Tensor,
        row_features: Tensor | None,
        spread: Tensor,
        noise: Callable[[tuple[int, ...], Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Conditioned draws of u, (S, ..., rank), from standard normal `noise(shape, like)`."""
        _, features, residual, _ = self._whitened(y, precision, row_features)
        *batch, points, rank = features.shape
        shape = (*batch, len(spread), rank + points * self._is_wide)
        free = (noise or _normal)(shape, features).mT * spread.movedim(0, -1)[..., None, :]
        if self._is_wide:  # Matheron's rule: a draw from the prior, moved by what it gets wrong
            u, errors = free.split([rank, points], -2)
            root = _root_above_identity(features @ features.mT)
            u = u + features.mT @ torch.cholesky_solve(residual - features @ u - errors, root)
        else:
            root = _root_above_identity(features.mT @ features)
            shifted = _solve(root, features.mT @ residual) + free
            u = torch.linalg.solve_triangular(root.mT, shifted, upper=True)
        return u.movedim(-1, 0)

    def factored(self) -> "LowRank":
        return self

    @property
    def _is_wide(self) -> bool:
        return self.features.shape[-1] > max(self.features.shape[-2], _FEW_FEATURES)

    @cached_property
    def _dual(self) -> "Dense":
        return _Gram(self.mean, Points(self.features, self.features), lambda a, b: a.x @ b.x.mT)

    def _whitened(
        self, y: Tensor, precision: Tensor, row_features: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """√w; then Φ and y − mean in units in which the noise is white, and that step's log_det."""
        weights = _root_of(precision)
        features, residual = weights * self.features, weights * (y - self.mean)[..., None]
        if row_features is None:
            return weights, features, residual, None
        shared = weights.unflatten(-2, row_features.shape[-3:-1]) * row_features
        both, eliminated = _decorrelated(torch.cat([features, residual], -1), shared)
        return weights, both[..., :-1], both[..., -1:], eliminated

    def _project(self, update: Update, query: Self) -> tuple[Tensor, Tensor]:
        basis = _solve(update.root, query.features.mT)
        return query.mean + (basis * update.whitened).sum(-2), basis


@dataclass(frozen=True, eq=False)
class Dense(Process):
    """A prior given by a `kernel` between sets of points, plus any `features`.

    It is cubic in m, unless the kernel has `generators`: then a filter takes the place of a root.

    If `stacked`, the kernel is that of several functions: its matrix has an axis for independent
    functions before its last two, and an entry for each correlated function at each point.
    """

    points: Points
    kernel: Callable[[Points, Points], Tensor]
    features: Tensor | None = None
    stacked: bool = False
    wants_gradient: bool = field(default_factory=torch.is_grad_enabled)
    generators: Callable[[Points], Generators | None] | None = None

    @cached_property
    def covariance(self) -> Tensor:
        with torch.set_grad_enabled(self.wants_gradient):  # whoever happens to ask first
            return self._cross(self)

    @property
    def variance(self) -> Tensor:
        return self._by_row().diagonal(dim1=-2, dim2=-1).flatten(-2)

    @property
    def matrix(self) -> Tensor:
        return self.covariance

    @classmethod
    def of_matrix(cls, mean: Tensor, matrix: Tensor) -> Self:
        return cls(mean, Points(mean, mean), lambda a, b: matrix, stacked=True)

    @property
    def known(self) -> tuple[Tensor, ...]:
        return (*self.points, *([] if self.features is None else [self.features]))

    def moved_to(self, known: tuple[Tensor, ...]) -> Self:
        x, features, *added = known
        return replace(self, points=Points(x, features), features=added[0] if added else None)

    def plus(self, features: Tensor) -> Self:
        known = [] if self.features is None else [self.features]
        return replace(self, features=torch.cat([*known, features], -1))

    def update(self, y: Tensor, precision: Tensor, row_features: Tensor | None = None) -> Update:
        weights = _root_of(precision)
        if row_features is None and self._filter:
            residual = weights * (y - self.mean)[..., None]
            whitened, log_det = self._filter.scaled(weights[..., 0]).whiten(residual)
            quadratic = whitened.square().sum((-2, -1))
            return Update(whitened[..., :0, :0], whitened, weights, quadratic, log_det)
        is_large = weights.shape[-2] > _MOST_POINTS_IN_ONE_BLOCK and row_features is None
        if is_large and not (self.wants_gradient or self.stacked or is_batching()):
            root = self._lower_triangle(weights)
            torch.linalg.cholesky(root, out=root)
        else:
            covariance = self.covariance
            if row_features is not None:
                covariance = covariance + row_covariance(row_features)
            root = _root_above_identity(weights * weights.mT * covariance)
        whitened = _solve(root, weights * (y - self.mean)[..., None])
        return Update(root, whitened, weights, whitened.square().sum((-2, -1)))

    def posterior(self, update: Update, query: Self, joint: bool = False) -> tuple[Tensor, Tensor]:
        if joint:
            mean, basis = self._project(update, query)
            return mean, query.covariance - basis.mT @ basis
        cross, variance = self._cross_and_variance(query)
        mean, basis = self._project(update, query, cross)
        return mean, (variance - basis.square().sum(-2)).clamp(min=_tiny(variance))

    def posterior_by_row(self, update: Update, query: Self, width: int) -> tuple[Tensor, Tensor]:
        mean, basis = self._project(update, query)
        return mean, query._by_row() - _within_rows(basis.mT, width)

    def draw(
        self, y: Tensor, precision: Tensor, row_features: Tensor | None, query: Self, spread: Tensor
    ) -> Tensor:
        mean, covariance = self.posterior(self.update(y, precision, row_features), query, True)
        root = jittered_root(covariance, query.covariance)
        departures = root @ _normal((*mean.shape, len(spread)), mean)
        return mean + spread[..., None] * departures.movedim(-1, 0)

    def factored(self) -> LowRank:
        return LowRank(self.mean, jittered_root(self.covariance))

    def whiten(self, update: Update, columns: Tensor) -> Tensor:
        """L⁻¹ `columns`, for the L that made `update.whitened`."""
        if update.root.shape[-1] or not self._filter:
            return _solve(update.root, columns)
        return self._filter.scaled(update.weights[..., 0]).whiten(columns)[0]

    @property
    def has_generators(self) -> bool:
        """Whether a long task would be filtered."""
        return bool(self.generators and self.generators(self.points))

    @cached_property
    def _filter(self) -> Generators | None:
        if not self.generators or self.points.x.shape[-2] <= MOST_POINTS_UNFILTERED:
            return None
        added = [] if self.features is None else [Generators.of_features(self.features)]
        with torch.set_grad_enabled(self.wants_gradient):
            return Generators.of_sum([self.generators(self.points), *added])

    def _cross_and_variance(self, query: Self) -> tuple[Tensor, Tensor]:
        if query is self:
            return self.covariance, self.covariance.diagonal(dim1=-2, dim2=-1)
        count, (*batch, asked) = self.points.x.shape[-2], query.mean.shape
        if math.prod(batch) * (count + asked) ** 2 > _FEW_ENTRIES or self.stacked:
            return self._cross(query), query.variance
        # With few points a kernel's time goes on its operations, so one call on all is quicker.
        both = self.moved_to(
            tuple(torch.cat(p, -2) for p in zip(self.known, query.known, strict=True))
        )
        matrix = both._cross(both)
        return matrix[..., :count, count:], matrix.diagonal(dim1=-2, dim2=-1)[..., count:]

    def _project(
        self, update: Update, query: Self, cross: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        cross = self._cross(query) if cross is None else cross
        basis = self.whiten(update, update.weights * cross)
        return query.mean + (basis * update.whitened).sum(-2), basis

    def _lower_triangle(self, weights: Tensor) -> Tensor:
        """That of I + √W K √W, which is all that is factorised, in blocks that fit the cache."""
        count = weights.shape[-2]
        upper = weights.new_empty(*weights.shape[:-1], count)
        for start in range(0, count, _ROWS_IN_A_BLOCK):
            rows, columns = slice(start, start + _ROWS_IN_A_BLOCK), slice(start, None)
            block = self._at(rows)._cross(self._at(columns)) * weights[..., rows, :]
            upper[..., rows, columns] = block.mul_(weights.mT[..., columns])
        upper.diagonal(dim1=-2, dim2=-1).add_(1)
        return upper.mT

    def _at(self, rows: slice) -> Self:
        points = Points(*(part[..., rows, :] for part in self.points))
        features = None if self.features is None else self.features[..., rows, :]
        return replace(self, mean=self.mean[..., rows], points=points, features=features)

    def _cross(self, other: Self) -> Tensor:
        matrix = self.kernel(self.points, other.points)
        if self.features is None or other.features is None:
            return matrix
        return matrix + self.features @ other.features.mT

    def _by_row(self) -> Tensor:
        singly = self.points.singly()
        blocks = self.kernel(singly, singly)
        blocks = blocks.transpose(-4, -3) if self.stacked else blocks
        if self.features is None:
            return blocks
        return blocks + _within_rows(self.features, blocks.shape[-1])


class _Gram(Dense):
    """A `LowRank` prior, whose features are the points."""

    @property
    def variance(self) -> Tensor:
        return self.points.x.square().sum(-1)


def jittered_root(covariance: Tensor, prior: Tensor | None = None) -> Tensor:
    """The Cholesky factor of a covariance that may be singular, with the rounding of `prior`."""
    variances = (covariance if prior is None else prior).diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky(covariance + torch.diag_embed(jitter(variances)))


def row_covariance(row_features: Tensor) -> Tensor:
    """The block-diagonal covariance, (..., m·k, m·k), of features (..., m, k, rank) of each row."""
    rows, width = row_features.shape[-3:-1]
    row = torch.arange(rows, device=row_features.device).repeat_interleave(width)
    flat = row_features.flatten(-3, -2)
    return flat @ flat.mT * (row[:, None] == row)


def jitter(variances: Tensor) -> Tensor:
    """A variance too small to matter that outweighs the rounding of a kernel matrix."""
    return torch.finfo(variances.dtype).eps ** 0.5 * variances + _tiny(variances)


def _normal(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.randn(shape, dtype=like.dtype, device=like.device)


def _tiny(like: Tensor) -> float:
    return torch.finfo(like.dtype).eps ** 2


def _root_of(precision: Tensor) -> Tensor:
    # The root of exactly 0 would have no gradient.
    return precision.clamp(min=_tiny(precision)).sqrt()[..., None]


def _root_above_identity(matrix: Tensor) -> Tensor:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.cholesky(matrix + identity)


def _solve(root: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, right, upper=False)


def _within_rows(features: Tensor, width: int) -> Tensor:
    rows = features.unflatten(-2, (features.shape[-2] // width, width))
    return rows @ rows.mT


def _decorrelated(columns: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    """Whiten `columns` under the covariance I + ΛΛᵀ of each row, and sum its log determinants.

    Taking one column of Λ at a time avoids a Cholesky factor for every row.
    """
    both = torch.cat([shared, columns.unflatten(-2, shared.shape[-3:-1])], -1)
    radii = []
    for _ in range(shared.shape[-1]):
        first, both = both[..., :1], both[..., 1:]
        radius = (1 + first.square().sum(-2, keepdim=True)).sqrt()
        both = both - first / (radius * (radius + 1)) * (first * both).sum(-2, keepdim=True)
        radii.append(radius)
    return both.flatten(-3, -2), 2 * torch.cat(radii, -1).log().sum((-3, -2, -1))
