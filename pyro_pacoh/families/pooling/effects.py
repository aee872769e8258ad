"""The levels' effects as Pyro sites, and what they add to f."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...model.data import DataSpec
from ...model.gaussian.functions import Addition
from ...parts import Sizes, Tree
from ...runtime.recentred import Recentred
from ...runtime.tracing import Sites
from ...tasks import Batch, Schema
from ...tasks.levels import UNNAMED
from .survey import Levels, Typical, approximate_evidence, is_known, saved_levels


@dataclass(frozen=True, eq=False)
class Pooling:
    """The pooled columns of a bound model.

    Attributes:
        surveyed: by position, the columns whose levels have sites, coarsest first.
        of_whole_tasks: for each column, whether all of a task's rows have one level.
        concentration: for each column, the share of a task's rows that one level has.
    """

    schema: Schema
    surveyed: dict[int, Levels]
    of_whole_tasks: Sequence[bool]
    concentration: Sequence[float]

    @classmethod
    def of(cls, data: DataSpec) -> Self:
        """The data's statistics must hold what `survey_tasks` returned."""
        found = data.statistics
        return cls(data.schema, saved_levels(found), found.of_whole_tasks, found.concentration)

    @staticmethod
    def declare(schema: Schema, sizes: Sizes) -> Tree:
        """The hyper-prior of each column's spread, to be put under the key "pooled"."""
        return {column.name: {"scale": sizes.positive(0.3, 1.5)} for column in schema.pooled}

    @property
    def sizes(self) -> dict[str, int]:
        """The number of entries of each site of effects."""
        return {self._site(i, "effects"): c.weight.numel() for i, c in self.surveyed.items()}

    def sample(self, phi: Sites, typical: Callable[[Tensor, Tensor], Typical]) -> Sites:
        """Pyro code for the effects, each (*latent_shape, levels), given the spreads in `phi`.

        The effects are N(0, scale²). Methods see each one less its rough posterior mean, over its
        rough posterior sd. That changes no posterior, but the mode in these coordinates has the
        spread of the marginal likelihood, where the mode of the effects themselves would have 0.

        Args:
            typical: describes the model at inputs (n, d) and covariates (n, c).
        """
        if not self.surveyed:
            return {}
        columns = self.surveyed.values()
        found = typical(*(torch.cat(part) for part in zip(*(c.rows for c in columns), strict=True)))
        counts = [len(column.inputs) for column in columns]
        at = zip(*(part.split(counts, -1) for part in found), strict=True)
        scales = {i: phi[self._site(i, "scale")][..., None] for i in self.surveyed}
        typicals = {i: Typical(*parts) for i, parts in zip(self.surveyed, at, strict=True)}
        for j, share in enumerate(self.concentration):
            if j not in self.surveyed:  # levels within tasks make small tasks differ the more
                variance = share * phi[self._site(j, "scale")][..., None].square()
                for i, column in self.surveyed.items():
                    between = typicals[i].between + variance / column.relative_task_weight
                    typicals[i] = typicals[i]._replace(between=between)
        evidence = approximate_evidence(self.surveyed, scales, typicals)

        effects: dict[int, Tensor] = {}
        for i, column in self.surveyed.items():
            estimate, precision, precision_together = evidence[i]
            for j, coarser in effects.items():
                is_parent = j == column.parent
                explained = coarser[..., column.parents] if is_parent else coarser.mean(-1, True)
                estimate = estimate - explained
            common = (precision * estimate).sum(-1, True) / precision.sum(-1, True)
            prior = scales[i].pow(-2)
            variance = 1 / (prior + precision)
            centre = variance * precision * (estimate - common)
            centre = centre + common * precision_together / (prior + precision_together)
            fn = Recentred(
                dist.Normal(torch.zeros_like(centre), scales[i]), centre, variance.sqrt()
            )
            effects[i] = pyro.sample(self._site(i, "effects"), fn.to_event())
        return {self._site(i, "effects"): value for i, value in effects.items()}

    def at(self, phi: Sites, rows: Batch, context: Batch, static: bool = False) -> list[Addition]:
        """What each column adds to f at `rows`.

        Each unseen level of the `context` has a feature. Other unseen levels, and missing ones,
        count as independent from row to row. With `static` no shape depends on the data, as `vmap`
        over tasks needs.
        """
        added = []
        for i in range(len(self.schema.pooled)):
            scale, column = phi[self._site(i, "scale")], self.surveyed.get(i)
            own, theirs = (self._levels(each, i) for each in (rows, context))
            seen = column.seen if column else None
            known, mean = is_known(own, seen), None
            if column:
                effects = pad(phi[self._site(i, "effects")], (0, 1)).t()
                mean = effects[own.where(known, len(effects) - 1)]
            keys = _distinct(theirs.where(~is_known(theirs, seen), -1), static)
            members = (own[..., None] == keys[..., None, :]) & (own[..., None] >= 0)
            features = _outer(members, scale) if keys.shape[-1] else None
            nugget = None
            if rows is not context or self.schema.keep_missing:
                nugget = _outer(~known & ~members.any(-1), scale.square())
            added.append(Addition(mean, features, nugget))
        return added

    def common_covariance(self, phi: Sites, a: Batch, b: Batch) -> Tensor | None:
        """That of the rows which name the same level, if it is one that the fit has not seen."""
        terms = []
        for i in range(len(self.schema.pooled) if "levels" in a.extras else 0):
            own, theirs = (each.extras["levels"][..., i] for each in (a, b))
            seen = self.surveyed[i].seen if i in self.surveyed else None
            is_new = (own >= 0) & (own != UNNAMED) & ~is_known(own, seen)
            are_equal = is_new[..., None] & (own[..., None] == theirs[..., None, :])
            terms.append(are_equal * phi[self._site(i, "scale")].square())
        return reduce(torch.add, terms) if terms else None

    def _site(self, position: int, what: str) -> str:
        return f"pooled.{self.schema.pooled[position].name}.{what}"

    def _levels(self, rows: Batch, position: int) -> Tensor:
        """A whole task with no label is in one level, if an unknown one."""
        unseen = len(self.schema.pooled[position].levels)
        if "levels" not in rows.extras:
            return torch.full_like(rows.mask, unseen, dtype=torch.long)
        levels = rows.extras["levels"][..., position]
        return levels.where(levels >= 0, unseen) if self.of_whole_tasks[position] else levels


def _distinct(levels: Tensor, static: bool) -> Tensor:
    """Each task's distinct levels, followed by −1s."""
    ordered = levels.sort(descending=True).values
    is_new = ordered != pad(ordered, (1, 0), value=-1)[..., :-1]
    keys = ordered.where(is_new, -1).sort(descending=True).values
    return keys if static else keys[..., : int((keys >= 0).sum(-1).max())]


def _outer(chosen: Tensor, value: Tensor) -> Tensor:
    return chosen.reshape(*chosen.shape, *[1] * value.dim()) * value
