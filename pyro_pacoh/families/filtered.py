"""Tasks whose posterior is a chain of `Regimes`, filtered forwards and backwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..model.predictive import Adapted, Mixture, Statistic
from ..runtime.tracing import Sites
from ..tasks import Batch
from .regimes import Regimes


def in_order(batch: Batch, position: int) -> tuple[Tensor, Tensor, Tensor]:
    """The times, the targets and the mask, in order of time and with the padding last."""
    keys = batch.x[..., position].where(batch.mask, math.inf)
    batch = batch.take(points=keys.argsort(dim=-1, stable=True))
    return batch.x[..., position], batch.y, batch.mask


@dataclass(frozen=True, eq=False)
class Filtered(Adapted):
    """The posteriors of B tasks under K priors, as `Regimes.messages` with a first axis for K.

    A query that no jump parts from a point of the context has that point's value, plus the noise.
    """

    forward: Tensor
    backward: Tensor
    regimes_of: Callable[[Sites], Regimes]
    position: int

    def predict(self, query: Batch) -> Mixture:
        return _Predictive(self, query)

    def draw(self, components: Tensor) -> Tensor:
        def several(prior: int, task: int, count: int) -> Tensor:
            time, y, mask = (each[0] for each in in_order(self.context.take([task]), self.position))
            group, moves = self.chain(prior).paths(time[mask], y[mask], count)
            stays = self.forward.shape[-1]
            moves = pad(moves, (0, int((~mask).sum())), value=stays)
            return torch.cat([group[:, None], moves], 1).to(y)

        return _for_each_draw(components, several)

    def chain(self, prior: int) -> Regimes:
        """That of one of the K priors."""
        return self.regimes_of({name: value[prior] for name, value in self.phis.items()})


@dataclass(frozen=True, eq=False)
class _Predictive(Mixture):
    """Normals at the context's value before a query, at that after it, and at each regime."""

    adapted: Filtered
    query: Batch

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return statistic(self._distribution, y)

    def noise_variance(self) -> Tensor:
        return self._distribution.component_distribution.variance[..., 0]

    def draw(self, components: Tensor) -> Tensor:
        adapted, position = self.adapted, self.adapted.position

        def several(prior: int, task: int, count: int) -> Tensor:
            context, query = adapted.context.take(task), self.query.take(task)
            time = torch.cat([context.x[context.mask, position], query.x[query.mask, position]])
            y = pad(context.y[context.mask], (0, int(query.mask.sum())), value=math.nan)
            time, order = time.sort(stable=True)
            drawn = _values(adapted.chain(prior), time, y[order], count)[:, order.argsort()]
            return pad(drawn[:, y.isnan()], (0, int((~query.mask).sum())))

        return _for_each_draw(components, several)

    @cached_property
    def _distribution(self) -> dist.MixtureSameFamily:
        priors = range(len(self.adapted.forward))
        weights, loc, scale = map(torch.stack, zip(*map(self._components, priors), strict=True))
        return dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(loc, scale))

    def _components(self, prior: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, means and sds under one prior, each (B, Q, 2 + R)."""
        adapted, position = self.adapted, self.adapted.position
        regimes, now = adapted.chain(prior), self.query.x[..., position].contiguous()
        time, y, mask = in_order(adapted.context, position)
        count = torch.searchsorted(time.where(mask, math.inf), now, right=True)  # of earlier rows
        tasks = torch.arange(len(now), device=now.device)[:, None]
        time, y, mask = (pad(each, (1, 1)) for each in (time, y, mask))
        before, after = (tasks, count), (tasks, count + 1)
        has_before, has_after = mask[before][..., None, None], mask[after][..., None, None]

        stay, moved = regimes.moves(time[before], now)
        belief = adapted.forward[prior][before]
        stayed = belief * stay * has_before
        unseen = regimes.shares[:, None] * regimes.opening(now)
        jumped = (belief[..., None] * moved).sum(-2).where(has_before, unseen)

        stay, moved = regimes.moves(now, time[after])
        kept, arrived, _ = regimes.densities(y[before], y[after])
        later = adapted.backward[prior][tasks, (count + 1).clamp(max=time.shape[1] - 2)]
        stays = stay * later * has_after
        jumps = (moved * (arrived * later)[..., None, :]).sum(-1).where(has_after, 1)

        as_before = (stayed * (jumps + stays * kept)).sum((-2, -1))
        as_after = (jumped * stays * arrived).sum((-2, -1))
        weights = torch.cat([torch.stack([as_before, as_after], -1), (jumped * jumps).sum(-2)], -1)
        centres = regimes.centre.expand(*now.shape, -1)
        loc = torch.cat([torch.stack([y[before], y[after]], -1), centres], -1)
        return weights, loc, torch.cat([regimes.noise.expand(2), regimes.width]).expand_as(loc)


def _values(regimes: Regimes, time: Tensor, y: Tensor, count: int) -> Tensor:
    """Joint draws, (S, M), of one task's values where y is NaN. The rows are in order of time."""
    moves = regimes.paths(time, y, count)[1]
    rows, known = torch.arange(len(y), device=y.device), ~y.isnan()
    began = (rows * (moves < len(regimes.centre))).cummax(-1).values
    spread = (regimes.width**2 - regimes.noise**2).clamp(min=0).sqrt()
    regime = moves.gather(1, began)
    level = torch.normal(regimes.centre[regime], spread[regime]).gather(1, began)
    earlier = (rows * known).cummax(0).values
    later = rows.where(known, len(y) - 1).flip(0).cummin(0).values.flip(0)
    for nearest in (later, earlier):
        level = y[nearest].where(known[nearest] & (began[:, nearest] == began), level)
    return level + regimes.noise * torch.randn_like(level)


def _for_each_draw(components: Tensor, function: Callable[[int, int, int], Tensor]) -> Tensor:
    """Collect `function(prior, task, count)`, which makes `count` draws, into (S, B, ...)."""
    result = None
    for task, chosen in enumerate(components.T):
        for prior in chosen.unique().tolist():
            rows = chosen == prior
            drawn = function(prior, task, int(rows.sum()))
            if result is None:
                result = drawn.new_empty(*components.shape, *drawn.shape[1:])
            result[rows, task] = drawn
    assert result is not None
    return result
