"""Whether tasks are series, and whether a split of them is a forecast."""

import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..auto.inputs import Input, read_inputs
from ..tasks import Episodes, Tasks
from ..tasks.names import fold
from ..tasks.splitting import ordering_feature

_FEWEST_STEPS = 20
_IN_ORDER = 0.9
_MOST_FEATURES_TO_SEARCH = 64
_TIME_NAME = re.compile(r"t|date|timestamp|(time|minute|hour|day|week|month|year|step|visit)s?")
# The share of the query that lies on one side of the context: in a forecast, and at most by chance.
_ALL, _MOST = 0.99, 0.9


class Series(NamedTuple):
    """What shows that a task's points form a series, and the `by` that follows it."""

    sign: str
    by: str


def find_series(tasks: Tasks) -> Series | None:
    """The first sign of an order within tasks."""
    schema, owners = tasks.schema, tasks.owners
    for c in schema.inputs:
        is_named_so = c.kind == "number" and _TIME_NAME.fullmatch(fold(c.name))
        if c.kind in ("date", "duration") or c.since_start or is_named_so:
            return Series(f"{c.name!r} is a time", c.name)
    within = np.diff(owners) == 0
    if within.sum() < _FEWEST_STEPS or "classes" in tasks.task_extras:
        return None
    if not schema.image_shape and schema.x_shape[0] <= _MOST_FEATURES_TO_SEARCH:
        inputs = [each for each in read_inputs(tasks, (), ()) if not each.is_covariate]
        if time := next((each for each in inputs if _orders_the_rows(each, within)), None):
            return Series(f"The rows are in the order of {time.column.name!r}", time.column.name)
        for each in inputs:
            is_shared = 2 < each.distinct <= len(owners) / 2
            visits = pd.DataFrame({"task": owners, "value": each.values[:, 0]})
            if is_shared and not visits.duplicated().any() and each.distinct <= tasks.sizes.max():
                return Series(f"The tasks share one grid of {each.column.name!r}", each.column.name)
    if schema.classes:
        return None
    # In a random order, a squared step between rows is twice the task's variance on average.
    y = pd.Series(tasks.y.reshape(len(owners), -1)[:, 0].numpy())
    variance = y.groupby(owners).transform("var").to_numpy()[1:]
    varies = within & (variance > 0)
    ratios = np.diff(y)[varies] ** 2 / (2 * variance[varies])
    if len(ratios) and ratios.mean() < min(0.8, 1 - 5 / math.sqrt(len(ratios))):
        return Series("Neighbouring rows have similar targets", "order")
    return None


def rejoined(episodes: Episodes) -> Tasks:
    """The whole tasks, with their rows as they stood before the split if that can be told."""
    tasks = episodes.context.with_points(episodes.query)
    if not _share_a_table(episodes):
        return tasks
    return tasks.take(np.lexsort((tasks.rows, tasks.owners)), tasks.sizes, np.arange(len(tasks)))


def is_forecast(episodes: Episodes, by: str) -> bool:
    """Whether the contexts are seen to come first, by an input or in "order"."""
    return _sides(episodes, by)[0] >= _ALL


def is_scattered(episodes: Episodes, by: str) -> bool:
    """Whether the contexts are seen to lie among their queries."""
    return all(share < _MOST for share in _sides(episodes, by))


def _sides(episodes: Episodes, by: str) -> tuple[float, float]:
    """The shares of the query after its whole context, and before it; NaN if not known."""
    context, query = episodes
    if not len(query.y) or (by == "order" and not _share_a_table(episodes)):
        return math.nan, math.nan
    known, asked = context.rows, query.rows
    if by != "order":
        feature = ordering_feature(query.schema.inputs, by)
        known, asked = (part.x[:, feature].numpy() for part in episodes)
    ends = pd.Series(known).groupby(context.owners).agg(["min", "max"]).reindex(query.owners)
    return 1 - (asked < ends["max"]).mean(), 1 - (asked > ends["min"]).mean()


def _share_a_table(episodes: Episodes) -> bool:
    """Parts that were built apart both count their rows from 0."""
    return pd.Index(np.concatenate([part.rows for part in episodes])).is_unique


def _orders_the_rows(each: Input, within: np.ndarray) -> bool:
    steps = np.sign(np.diff(each.values[:, 0])[within])
    return each.distinct > 2 and abs(steps.sum()) >= _IN_ORDER * np.abs(steps).sum() > 0
