"""The Gaussian prior over all of a task's latent functions, at some rows.

Outside this file f has the shape (..., m, *latent_shape). A `Process` sees independent functions
as a batch, (..., k, m), and correlated ones as a single function with k points a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .processes import LowRank, Process, Update, jittered_root, row_covariance

_JITTER = 1e-9


class Layout(NamedTuple):
    """Converts between the two shapes. The process's axis for the functions is called groups."""

    latent_shape: tuple[int, ...]
    correlated: bool

    @property
    def points_a_row(self) -> int:
        """How many entries of one covariance matrix's side a row takes."""
        return self.latent_shape[0] if self.correlated else 1

    @property
    def groups(self) -> tuple[int, ...]:
        """The shape of one value for each group of correlated functions."""
        return (1,) if self.correlated else self.latent_shape

    def inward(self, f: Tensor) -> Tensor:
        """(..., m, k) as (..., groups, points)."""
        if self.correlated:
            return f.flatten(-2)[..., None, :]
        return f.mT if self.latent_shape else f

    def outward(self, f: Tensor) -> Tensor:
        """The inverse of `inward`."""
        if self.correlated:
            (count,) = self.latent_shape
            return f[..., 0, :].unflatten(-1, (f.shape[-1] // count, count))
        return f.mT if self.latent_shape else f

    def features(self, each: Tensor) -> Tensor:
        """Features (..., m, rank, k) that no two functions share, as (..., groups, points, _)."""
        if self.correlated:
            blocks = torch.diag_embed(each).transpose(-3, -2)
            return blocks.flatten(-2).flatten(-3, -2)[..., None, :, :]
        return each.movedim(-1, -3) if self.latent_shape else each

    def total(self, terms: Tensor) -> Tensor:
        """The sum of one term for each entry of f, over each group's points."""
        return self.inward(terms).sum(-1)

    def summed(self, terms: Tensor) -> Tensor:
        """The sum over a last axis for the functions or their groups, if there is one."""
        return terms.sum(-1) if self.latent_shape else terms

    def at_rows(self, values: Tensor) -> Tensor:
        """One value for each group, (..., *groups), broadcastable against f."""
        return values[..., None, :] if self.latent_shape else values[..., None]


class Addition(NamedTuple):
    """What is added to the functions: mean + features·u + √nugget·e, with standard normal u and e.

    All of a task's rows share u, and each has its own e. The mean and the nugget are shaped like f,
    and the features (..., m, rank, *latent_shape).
    """

    mean: Tensor | None = None
    features: Tensor | None = None
    nugget: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Remainder:
    """The sum of some `Addition`s, and of any noise that a row's targets share.

    Attributes:
        features: (..., groups, points, rank).
        row_features: (..., m, k, rank), the loadings of that noise.
        inputs_name_a_row: whether a query at the inputs of a context row asks for that very row.
    """

    layout: Layout
    mean: Tensor
    features: Tensor | None = None
    nugget: Tensor | None = None
    row_features: Tensor | None = None
    inputs_name_a_row: bool = False

    @classmethod
    def of(cls, layout: Layout, zero: Tensor, added: Sequence[Addition]) -> Self:
        """`zero` is shaped like f."""
        means = [each.mean for each in added if each.mean is not None]
        features = [each.features for each in added if each.features is not None]
        nuggets = [each.nugget for each in added if each.nugget is not None]
        joined = torch.cat([layout.features(each) for each in features], -1) if features else None
        return cls(
            layout, sum(means, zero), joined, reduce(torch.add, nuggets) if nuggets else None
        )

    @cached_property
    def root(self) -> Tensor:
        """R, (..., groups, points, points), such that this is mean + R·N(0, I); or no columns."""
        inward = self.layout.inward
        if self.features is None and self.nugget is None and self.row_features is None:
            return inward(self.mean)[..., None][..., :0]
        nugget = torch.zeros_like(self.mean) if self.nugget is None else self.nugget
        covariance = torch.diag_embed(inward(nugget).double())
        if self.features is not None:
            covariance = covariance + self.features.double() @ self.features.double().mT
        if self.row_features is not None:
            covariance = covariance + row_covariance(self.row_features.double()[..., None, :, :, :])
        return jittered_root(covariance)

    def at(self, whitened: Tensor) -> Tensor:
        """Its value for standard normal variables, (..., groups, points)."""
        used = whitened[..., : self.root.shape[-1]]
        departure = torch.einsum("...pr,...r->...p", self.root.to(used), used)
        return self.mean + self.layout.outward(departure)

    def continued(self, whitened: Tensor, query: Self) -> Tensor:
        """One draw at new rows for each of `whitened`. The rows must share their features."""
        drawn = query.mean.expand(len(whitened), *query.mean.shape)
        if query.nugget is not None:
            drawn = drawn + query.nugget.sqrt() * torch.randn_like(drawn)
        if self.features is None or query.features is None:
            return drawn
        seen = torch.linalg.solve_triangular(self.root, self.features.double(), upper=False)
        unit = torch.eye(seen.shape[-1]).to(seen)
        left = torch.linalg.cholesky((1 + _JITTER) * unit - seen.mT @ seen)
        free = torch.randn(*whitened.shape[:-1], len(unit)).to(whitened)
        loadings = query.features @ torch.cat([seen.mT, left], -1).to(whitened)
        shared = torch.einsum("...pr,...r->...p", loadings, torch.cat([whitened, free], -1))
        return drawn + self.layout.outward(shared)

    def double(self) -> Self:
        """The same in double precision."""
        parts = {name: getattr(self, name) for name in ("features", "nugget", "row_features")}
        return replace(self, **{name: v.double() for name, v in parts.items() if v is not None})


@dataclass(frozen=True, eq=False)
class Functions:
    """A model's `own` process, whose mean is all of f's, and the random part of any remainder."""

    layout: Layout
    own: Process
    remainder: Remainder | None = None

    @cached_property
    def process(self) -> Process:
        """All that two rows can have in common."""
        features = self.remainder.features if self.remainder else None
        return self.own if features is None else self.own.plus(features)

    @property
    def mean(self) -> Tensor:
        """The prior mean of f."""
        return self.layout.outward(self.own.mean)

    @property
    def nugget(self) -> Tensor | None:
        """The variance that each entry of f has to itself."""
        return self.remainder.nugget if self.remainder else None

    @property
    def row_features(self) -> Tensor | None:
        """See `Remainder`."""
        return self.remainder.row_features if self.remainder else None

    def factored(self) -> LowRank:
        """All of f as a linear function of the standard normal variables behind it."""
        whole = self.own.factored()
        return whole.plus(self.remainder.root.to(whole.mean)) if self.remainder else whole

    def without_nugget(self, precision: Tensor) -> Tensor:
        """The precision with which an observation of f tells the rest of f."""
        return precision if self.nugget is None else precision / (1 + precision * self.nugget)

    def update(self, y: Tensor, precision: Tensor) -> Update:
        """Condition on noisy values of f. The update's scalars have the shape (..., groups)."""
        update = self.process.update(*self._observations(y, precision))
        if self.nugget is None:
            return update
        log_det = self.layout.total((precision * self.nugget).log1p())
        eliminated = log_det if update.eliminated is None else log_det + update.eliminated
        return update._replace(eliminated=eliminated)

    def fitted(self, y: Tensor, precision: Tensor) -> tuple[Update, Tensor, Tensor]:
        """The update, and the mean and the variance that it gives f at these very rows."""
        update = self.update(y, precision)
        mean, variance = map(self.layout.outward, self.process.posterior(update, self.process))
        if self.nugget is None:
            return update, mean, variance
        kept = 1 / (1 + precision * self.nugget)
        return update, y + kept * (mean - y), kept * (kept * variance + self.nugget)

    def posterior(self, source: Process, update: Update) -> tuple[Tensor, Tensor]:
        """The moments of f here, given an update at `source`, without the targets' shared noise."""
        mean, variance = map(self.layout.outward, source.posterior(update, self.process))
        return mean, variance if self.nugget is None else variance + self.nugget

    def posterior_by_row(self, source: Process, update: Update) -> tuple[Tensor, Tensor]:
        """The mean of correlated functions, and each row's (k, k) covariance without the nugget."""
        mean, blocks = source.posterior_by_row(update, self.process, self.layout.points_a_row)
        return self.layout.outward(mean), blocks[..., 0, :, :, :]

    def draw(self, y: Tensor, precision: Tensor, query: Self, spread: Tensor) -> Tensor:
        """f at new rows without the nugget, given y: once for each of `spread`, (S, B, groups)."""
        drawn = self.process.draw(*self._observations(y, precision), query.process, spread)
        return self.layout.outward(drawn)

    def _observations(self, y: Tensor, precision: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = None if self.row_features is None else self.row_features[..., None, :, :, :]
        return self.layout.inward(y), self.layout.inward(self.without_nugget(precision)), rows
