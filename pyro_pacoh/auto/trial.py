"""The episodes on which members are judged: of tasks left out, and of the latest times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..tasks import Episodes, Scaling, Tasks
from ..tasks.splitting import generator, ragged_arange

FOLDS = 5

_FEWEST_EPISODES, _EPISODES, _MOST_REPEATS = 40, 300, 8
_MOST_QUERIES, _MOST_CONTEXT, _MOST_CONTEXT_POINTS = 12, 64, 3000
_ORIGINS, _HORIZONS_IN_THE_SPAN = 2, 6


class Origin(NamedTuple):
    """A `time`, in the units of the input at `position`, from which a backtest forecasts."""

    position: int
    time: float

    def is_past(self, tasks: Tasks) -> np.ndarray:
        """A mask over the points."""
        return tasks.x[:, self.position].numpy() <= self.time


class Round(NamedTuple):
    """Episodes, and what a member may not have seen when it forecasts them.

    Attributes:
        sources: the task behind each episode.
        fold: the tasks of this fold are left out.
        origin: the times after this one are left out.
    """

    episodes: Episodes
    sources: np.ndarray
    fold: int | None = None
    origin: Origin | None = None

    @property
    def owners(self) -> np.ndarray:
        """The task behind each query point."""
        return self.sources[self.episodes.query.owners]

    @property
    def counts(self) -> np.ndarray:
        """A task's forecasts err together, so q distinct points count as √q independent ones."""
        owners, query = self.owners, self.episodes.query
        distinct = np.bincount(np.unique(np.stack([owners, query.rows]), axis=1)[0])
        weights = np.asarray(query.extras.get("weights", np.ones(len(owners))))
        return np.sqrt(distinct)[owners] / np.bincount(owners)[owners] * weights / weights.mean()


@dataclass(frozen=True, eq=False)
class Trial:
    """The rounds, whose query points lie end to end in a member's scores.

    Attributes:
        folds: that of each training task. The highest may have no round.
    """

    rounds: list[Round]
    folds: np.ndarray

    @cached_property
    def owners(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(each.owners for each in self.rounds)])

    @cached_property
    def counts(self) -> np.ndarray:
        return np.concatenate([[], *(each.counts for each in self.rounds)])


def shuffled(tasks: Tasks, seed: int, keep_rows: bool) -> Tasks:
    """The tasks and their rows in a random order that depends on neither their order nor labels."""
    stream, units = generator(seed), Scaling.learn(tasks)
    y = tasks.y.reshape(len(tasks.y), -1).sum(-1).numpy()
    x = ((tasks.x - units.x_shift) / units.x_scale).sum(-1).numpy().round(6)
    y = np.unique(y, return_inverse=True)[1]
    totals = [np.bincount(tasks.owners, each).round(3) for each in (x, y, x * y)]
    chosen = stream.permutation(np.lexsort((*totals, tasks.sizes)))
    places = np.argsort(chosen)[tasks.owners]
    points = np.lexsort((x, y, places))
    keys = points if keep_rows else stream.random(len(points))
    tasks = tasks.for_training()
    return tasks.take(points[np.lexsort((keys, places[points]))], tasks.sizes[chosen], chosen)


def of_new_tasks(tasks: Tasks, context_size: float | None, cuts: Sequence[str], seed: int) -> Trial:
    """Episodes as they will be in use: cut in each of these ways, and of any size if it is open.

    The tasks are in a random order, and the first are taken.
    """
    count = min(len(tasks), _affordable(tasks.sizes.mean() / 2, context_size))
    held = min(count, FOLDS, int(np.ceil(FOLDS * count / len(tasks))))
    folds = np.where(np.arange(len(tasks)) < count, np.arange(len(tasks)) % held, held)
    most = min(
        _MOST_REPEATS, _affordable(tasks.sizes.mean() / 2, context_size) // count // len(cuts)
    )
    repeats = [1 if by != "random" and context_size is not None else most or 1 for by in cuts]
    sources = np.tile(np.arange(count), sum(repeats))
    chosen = tasks[sources]
    sizes, points = chosen.sizes, np.arange(len(chosen.x))
    wanted = 1 + generator(seed).random(len(sizes)) * (np.minimum(sizes, _MOST_CONTEXT) - 1)
    if context_size is not None:
        wanted = context_size * (sizes if 0 < context_size < 1 else 1) + 1e-9
    counts = np.minimum(wanted, sizes - 1).astype(int)

    cut = np.repeat(np.arange(len(cuts)), np.multiply(repeats, count))[chosen.owners]
    is_known, numbered = np.zeros(len(points), bool), replace(chosen, rows=points)
    for i, by in enumerate(cuts):
        known = numbered.split_points(counts, by, seed).context.rows
        is_known[known[cut[known] == i]] = True
    context, query = chosen.select_points(is_known), _thinned(chosen.select_points(~is_known))
    if len(tasks) == 1:
        return Trial([Round(Episodes(context, query), sources)], folds)
    masks = (folds[sources] == fold for fold in range(held))
    rounds = [Round(Episodes(context[m], query[m]), sources[m], i) for i, m in enumerate(masks)]
    return Trial(rounds, folds)


def of_later_times(tasks: Tasks, position: int, context_size: float | None) -> list[Round]:
    """Backtests from the latest origins, in which each task forecasts from its last rows."""
    time = tasks.x[:, position].numpy()
    times = np.unique(time)
    horizon, rounds = max(1, len(times) // _HORIZONS_IN_THE_SPAN), []
    longest = context_size if context_size is not None and context_size >= 1 else _MOST_CONTEXT
    order = np.lexsort((-time, tasks.owners))
    tasks, time = tasks.take(order, tasks.sizes, np.arange(len(tasks))), time[order]
    for last in len(times) - 1 - horizon * np.arange(1, _ORIGINS + 1):
        past = tasks.select_points(time <= times[last])
        query = tasks.select_points((time > times[last]) & (time <= times[last + horizon]))
        context = past.select_points(ragged_arange(past.sizes) < longest)
        most = _affordable(context.sizes.mean(), None) // _ORIGINS
        if len(sources := np.flatnonzero(query.sizes)[: max(most, _FEWEST_EPISODES)]):
            episodes = Episodes(context[sources], _thinned(query[sources]))
            rounds.append(Round(episodes, sources, origin=Origin(position, times[last])))
    return rounds


def of_validation(episodes: Episodes, count: int) -> Trial:
    """The user's own episodes, for which none of the `count` training tasks is left out."""
    sources = np.flatnonzero(episodes.query.sizes)
    asked = Episodes(episodes.context[sources], episodes.query[sources])
    return Trial([Round(asked, sources)], np.zeros(count, int))


def _affordable(usual: float, context_size: float | None) -> int:
    """How many episodes can be scored, if contexts have the `usual` size unless one is given."""
    is_count = context_size is not None and context_size >= 1
    size = context_size if is_count else min(usual, _MOST_CONTEXT)
    return int(np.clip(_MOST_CONTEXT_POINTS / max(size or 1, 1), _FEWEST_EPISODES, _EPISODES))


def _thinned(query: Tasks) -> Tasks:
    places = ragged_arange(query.sizes) * _MOST_QUERIES
    return query.select_points(places % query.sizes[query.owners] < _MOST_QUERIES)
