"""Gaussian priors over a function's values, and how they are conditioned on noisy values.

An observation comes with a precision w. Padding has precision 0, and a likelihood to the power t
has t/σ², so neither needs a case of its own. Leading axes are a batch of tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .parts import Points


class Update(NamedTuple):
    """What observations y of precision w say, where r = y − mean and W = diag(w).

    E exp(−½ Σ w (y − f)²) = exp(−(log_det + quadratic)/2) under the prior.
    """

    root: Tensor  # the Cholesky factor of I + √W K √W, or of I + Φᵀ W Φ
    whitened: Tensor  # (..., rank, 1)
    weights: Tensor  # √w, (..., m, 1)
    quadratic: Tensor  # rᵀ (K + W⁻¹)⁻¹ r

    @property
    def log_det(self) -> Tensor:
        """ln |I + W K|."""
        return 2 * self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)


@dataclass(frozen=True, eq=False)
class Process(ABC):
    """A function's prior at m points: its `mean`, (..., m), and its `covariance`."""

    mean: Tensor

    @property
    @abstractmethod
    def covariance(self) -> Tensor:
        """K, (..., m, m)."""

    @abstractmethod
    def update(self, y: Tensor, precision: Tensor) -> Update:
        """Condition on noisy values y at these points."""

    @abstractmethod
    def posterior(self, update: Update, query: Self, joint: bool = False) -> tuple[Tensor, Tensor]:
        """The conditioned mean at `query`'s points, and the variances or the `joint` covariance."""

    @abstractmethod
    def posterior_root(self, update: Update, query: Self) -> tuple[Tensor, Tensor]:
        """The conditioned mean, and a matrix R such that the covariance is R Rᵀ."""

    @abstractmethod
    def factored(self) -> "LowRank":
        """The same prior as a linear function of standard normal variables."""


@dataclass(frozen=True, eq=False)
class LowRank(Process):
    """f = mean + Φu with u ~ N(0, I), for `features` Φ of shape (..., m, rank). Linear in m."""

    features: Tensor

    @property
    def covariance(self) -> Tensor:
        return self.features @ self.features.mT

    def update(self, y: Tensor, precision: Tensor) -> Update:
        weights = _root_of(precision)
        features, residual = weights * self.features, weights * (y - self.mean)[..., None]
        root = _root_above_identity(features.mT @ features)
        whitened = _solve(root, features.mT @ residual)
        quadratic = residual.square().sum((-2, -1)) - whitened.square().sum((-2, -1))
        return Update(root, whitened, weights, quadratic.clamp(min=0))

    def posterior(self, update: Update, query: Self, joint: bool = False) -> tuple[Tensor, Tensor]:
        basis = _solve(update.root, query.features.mT)
        mean = query.mean + (basis * update.whitened).sum(-2)
        return mean, basis.mT @ basis if joint else basis.square().sum(-2)

    def posterior_root(self, update: Update, query: Self) -> tuple[Tensor, Tensor]:
        return self.posterior(update, query)[0], _solve(update.root, query.features.mT).mT

    def factored(self) -> "LowRank":
        return self


@dataclass(frozen=True, eq=False)
class Dense(Process):
    """A prior given by a `kernel` between sets of points. Cubic in m."""

    points: Points
    kernel: Callable[[Points, Points], Tensor]
    wants_gradient: bool = field(default_factory=torch.is_grad_enabled)

    @cached_property
    def covariance(self) -> Tensor:
        with torch.set_grad_enabled(self.wants_gradient):  # whoever happens to ask first
            return self.kernel(self.points, self.points)

    def update(self, y: Tensor, precision: Tensor) -> Update:
        weights = _root_of(precision)
        root = _root_above_identity(weights * weights.mT * self.covariance)
        whitened = _solve(root, weights * (y - self.mean)[..., None])
        return Update(root, whitened, weights, whitened.square().sum((-2, -1)))

    def posterior(self, update: Update, query: Self, joint: bool = False) -> tuple[Tensor, Tensor]:
        cross = self.covariance if query is self else self.kernel(self.points, query.points)
        basis = _solve(update.root, update.weights * cross)
        mean = query.mean + (basis * update.whitened).sum(-2)
        if joint:
            return mean, query.covariance - basis.mT @ basis
        if query is self:
            variance = cross.diagonal(dim1=-2, dim2=-1)
        else:
            singly = query.points.singly()
            variance = self.kernel(singly, singly)[..., 0, 0]
        return mean, (variance - basis.square().sum(-2)).clamp(min=_tiny(variance))

    def posterior_root(self, update: Update, query: Self) -> tuple[Tensor, Tensor]:
        mean, covariance = self.posterior(update, query, joint=True)
        return mean, query._jittered_root(covariance)

    def factored(self) -> LowRank:
        return LowRank(self.mean, self._jittered_root(self.covariance))

    def _jittered_root(self, covariance: Tensor) -> Tensor:
        """Repeated points make a covariance singular, and its rounding errors are the prior's."""
        variances = self.covariance.diagonal(dim1=-2, dim2=-1)
        return torch.linalg.cholesky(covariance + torch.diag_embed(jitter(variances)))


def jitter(variances: Tensor) -> Tensor:
    """A variance too small to matter that outweighs the rounding of a kernel matrix."""
    return torch.finfo(variances.dtype).eps ** 0.5 * variances + _tiny(variances)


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
