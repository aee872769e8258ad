"""Forecasts from rolling origins, beside the naive forecast that repeats a task's last value."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..fitting.folds import Options, Split, fit_quietly
from ..posterior.scores import Scores, evaluate, joined, target_weights, task_means
from ..runtime.isolation import child_seed
from ..settings import check_count
from ..tasks import Episodes, Tasks
from ..tasks.columns import Column, spans
from ..tasks.measures import REQUIRED
from ..tasks.names import counted, find, show
from ..tasks.times import DAY

Horizon = int | str | timedelta | np.timedelta64 | None

# Days are floats, so a time that lies exactly one horizon back may be off by rounding.
_MILLISECOND = 1 / 86_400e3


@dataclass(frozen=True, eq=False, repr=False)
class Backtest(Scores):
    """`Scores` of forecasts, with a row of `per_task` for each origin and task.

    `naive_rmse`, or for classes `naive_accuracy`, is the score of the naive forecast.
    """

    @classmethod
    def of(cls, parts: Sequence[Scores], origins: Sequence[Any]) -> "Backtest":
        """The scores from each of the `origins`, together."""
        scores = joined(parts)
        each = pd.Index(origins).repeat([len(part.per_task) for part in parts])
        index = pd.MultiIndex.from_arrays([each, scores.per_task.index], names=["origin", "task"])
        return cls(scores.per_task.set_axis(index), scores.points, scores.gaps, scores.weights)

    @property
    def per_origin(self) -> pd.DataFrame:
        """The averages over tasks, for each origin: the last time that its fit has seen."""
        return self.per_task.groupby(level="origin").mean()

    @property
    def standard_errors(self) -> pd.Series:
        """Those of the averages, where a task's rows count as one cluster."""
        table = self.per_task
        sums = (table - table.mean()).groupby(table.index.codes[1]).sum(min_count=1)
        return sums.sem() * sums.count() / table.count()

    def __repr__(self) -> str:
        origins, tasks = self.per_task.index.levshape
        shown = self.per_origin.drop(columns="calibration_error", errors="ignore")
        _, *scores = super().__repr__().splitlines()
        table = shown.reset_index().to_string(index=False, float_format="{:.4g}".format)
        title = f"Forecasts of {counted(tasks, 'task')} from {counted(origins, 'origin')}"
        return "\n".join([title, *scores, "", table])


def rolling_splits(
    tasks: Tasks, time: str, horizon: Horizon, folds: int, seed: int
) -> dict[Any, Split]:
    """By origin: all that was known then, and the episodes that forecast the next `horizon`.

    The windows follow one another up to the latest time. A row without a time is in none.
    """
    check_count("folds", folds)
    column, times = _times(tasks, time)
    ends = _window_ends(column, np.unique(times[~np.isnan(times)]), horizon, folds)
    is_measured, found = target_weights(tasks).any(1), {}
    whole = tasks.conform(tasks.schema)  # whose parts learn no imputer until they are asked to
    for k, (origin, end) in enumerate(pairwise(ends)):
        is_past, is_ahead = times <= origin, (origin < times) & (times <= end) & is_measured
        if not is_ahead.any() or not (is_past & is_measured).any():
            continue
        past = whole.select_points(is_past)
        train = past[past.sizes > 0].for_training()
        context, query = past.conform(train.schema), whole.conform(train.schema)
        query = query.select_points(is_ahead)
        asked, label = query.sizes > 0, column.decode(np.array([[times[is_past].max()]]))[0]
        found[label] = Split(train, Episodes(context[asked], query[asked]), child_seed(seed, k))
    if not found:
        raise InputError(
            f"No origin has measured targets both before and after it in {column.name!r}. Choose "
            "another horizon, or more folds."
        )
    return found


def fit_and_forecast(options: Options, split: Split, level: float, time: str) -> Scores:
    """The job of one origin."""
    posterior = fit_quietly(options, split.train, split.seed).knowing(split.train.labels)
    scores = evaluate(posterior, split.test, level, seed=split.seed)
    query, guess = split.test.query, naive_forecast(split, time)
    if query.schema.classes:
        beside, naive = "accuracy", task_means(guess == query.y.numpy(), query)
    else:
        is_exact = np.asarray(query.extras.get("censored", 0)) == 0
        beside, naive = "rmse", np.sqrt(task_means((guess - query.y.numpy()) ** 2, query, is_exact))
    table = scores.per_task.copy()
    table.insert(table.columns.get_loc(beside) + 1, f"naive_{beside}", naive)
    return replace(scores, per_task=table)


def naive_forecast(split: Split, time: str) -> np.ndarray:
    """For each query point its task's last value, or the mean of the training tasks' last values.

    A count keeps its last rate for each unit of exposure, or for each trial.
    """
    context, query = split.test
    last = _last_values(context, time)
    usual = np.ma.masked_invalid(_last_values(split.train, time)).mean(0).filled(np.nan)
    values = np.where(np.isnan(last), usual, last)
    if query.schema.classes:
        return values.argmax(1)[query.owners]
    return (values[query.owners] * _sizes(query)).reshape(query.y.shape)


def _last_values(tasks: Tasks, time: str) -> np.ndarray:
    """Each task's mean of each target at the last time that it was measured; NaN if it never was.

    For classes these are their shares. A censored value is its limit.
    """
    y, weights = tasks.y.numpy(), target_weights(tasks) if len(tasks.y) else np.empty((0, 1))
    classes, owners = tasks.schema.classes, tasks.owners
    values = y[:, None] == np.arange(len(classes)) if classes else np.column_stack([y])
    times = pd.DataFrame(np.where(weights > 0, _times(tasks, time)[1][:, None], np.nan))
    weights = weights * (times == times.groupby(owners).transform("max")).to_numpy()
    sums, totals = (
        pd.DataFrame(part).groupby(owners).sum().reindex(range(len(tasks))).to_numpy()
        for part in (weights * values, weights * _sizes(tasks))
    )
    return sums / np.where(totals > 0, totals, np.nan)


def _sizes(tasks: Tasks) -> np.ndarray:
    """Each point's exposure or trials, (points, 1)."""
    given = [tasks.extras[role].numpy() for role in REQUIRED if role in tasks.extras]
    return np.prod([np.ones(len(tasks.y)), *given], 0)[:, None]


def _times(tasks: Tasks, name: str) -> tuple[Column, np.ndarray]:
    """The input `name`, and its values as the table had them: not from each task's start."""
    try:
        column, span = spans(tasks.schema.inputs)[find(name, tasks.schema.x_columns)]
    except InputError as error:
        raise InputError(f"time= takes one of the inputs. {error}") from None
    if column.kind in ("category", "boolean"):
        raise InputError(f"The input {column.name!r} is no time. Give time= a number or a date.")
    times = tasks.observations().x[:, span.start]
    # Adding a task's start back on may leave equal times a rounding error apart.
    return column, times.round(9) if column.since_start else times


def _window_ends(column: Column, times: np.ndarray, horizon: Horizon, folds: int) -> np.ndarray:
    """The first origin, and then the end of each window. `times` are distinct and ascending."""
    back, ends = np.arange(folds, -1, -1), None
    if horizon is None:
        horizon = max(1, len(times) // (2 * folds))
    if isinstance(horizon, int | np.integer):
        check_count("horizon", horizon)
        if folds * horizon < len(times):
            ends = times[-1 - back * horizon]
    else:
        ends = times.max(initial=-np.inf) - back * _days(column, horizon) + _MILLISECOND
    if ends is None or not (times <= ends[0]).any():
        raise InputError(
            f"{column.name!r} has {counted(len(times), 'different time')}, so {folds} windows with "
            f"a horizon of {show(horizon)} leave none to fit to. Lower folds= or horizon=."
        )
    return ends


def _days(column: Column, horizon: Any) -> float:
    """A duration in days."""
    is_duration = isinstance(horizon, timedelta | np.timedelta64) or (
        isinstance(horizon, str) and horizon.strip()[-1:].isalpha()
    )
    if is_duration and column.kind != "number":
        with suppress(ValueError):
            if (days := pd.Timedelta(horizon) / DAY) > 0:
                return days
    raise InputError(
        f"horizon= takes a whole number of the different times in {column.name!r} or, if those are "
        f"dates or durations, a length such as '28D'; not {horizon!r}."
    )
