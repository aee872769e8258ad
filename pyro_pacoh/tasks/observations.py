"""Encoded rows by task, as they were observed. They are what is read, joined and paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .arrays import concatenate_rows, take_rows
from .names import row_name, show
from .schema import Schema
from .splitting import ragged_arange


@dataclass(frozen=True, eq=False, repr=False)
class Observations:
    """The points of n tasks end to end, in numbers, with nothing filled in.

    A value that was not given is NaN, or for a pooled level `UNKNOWN`, and times are absolute.
    Whatever depends on more than one cell is left to `Tasks.of`, since a task's context and its
    query may each know a part of it.
    """

    schema: Schema
    # For each point:
    x: np.ndarray  # (points, *x_shape)
    y: np.ndarray  # (points, *y_shape)
    measures: Mapping[str, np.ndarray]  # by role, such as "weights"
    levels: np.ndarray  # (points, pooled columns)
    rows: np.ndarray  # its position in the source table
    # For each task, which may have no point:
    sizes: np.ndarray
    labels: np.ndarray
    covariates: np.ndarray  # (n, c)
    task_levels: np.ndarray  # (n, pooled columns), of those that describe whole tasks
    starts: np.ndarray  # (n, inputs that count from the start)
    sources: Mapping[str, np.ndarray]  # the "classes" and "group" of a few-shot task
    # As in `Tasks`:
    unseen: Mapping[int, Any]
    labelled: bool
    source_index: pd.Index | None

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def owners(self) -> np.ndarray:
        """The position of each point's task."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @cached_property
    def firsts(self) -> np.ndarray:
        """The position of each task's first point."""
        return np.cumsum(self.sizes) - self.sizes

    def name_task(self, task: int) -> str:
        """The task at this position, as a message names it."""
        return f"task {show(self.labels[task])}" if self.labelled else "the task"

    def name_point(self, point: int) -> str:
        """The point at this position, as a message names it."""
        row = row_name(self.source_index, int(self.rows[point]))
        return f"task {show(self.labels[self.owners[point]])}, {row}"

    def take(self, points: np.ndarray, sizes: np.ndarray, chosen: np.ndarray) -> "Observations":
        """The tasks at the positions `chosen`, which share out `points` in these `sizes`."""
        return replace(
            self,
            x=take_rows(self.x, points),
            y=self.y[points],
            measures={role: values[points] for role, values in self.measures.items()},
            levels=self.levels[points],
            rows=self.rows[points],
            sizes=sizes,
            labels=self.labels[chosen],
            covariates=self.covariates[chosen],
            task_levels=self.task_levels[chosen],
            starts=self.starts[chosen],
            sources={name: values[chosen] for name, values in self.sources.items()},
        )

    def select(self, chosen: np.ndarray) -> "Observations":
        """The whole tasks at the positions `chosen`."""
        firsts, sizes = self.firsts[chosen], self.sizes[chosen]
        return self.take(np.repeat(firsts, sizes) + ragged_arange(sizes), sizes, chosen)

    def emptied(self, chosen: np.ndarray) -> "Observations":
        """The tasks at the positions `chosen`, without their points."""
        return self.take(np.empty(0, int), np.zeros(len(chosen), int), chosen)


def concatenate(parts: Sequence[Observations]) -> Observations:
    """Tasks of one schema, one after the other."""
    first, *others = parts
    if not others:
        return first
    labels = [part.labels for part in parts]
    if len({each.dtype for each in labels}) > 1:
        labels = [pd.Series(each).astype(object).to_numpy() for each in labels]
    shapes = ({(name, each.shape[1:]) for name, each in part.sources.items()} for part in parts)
    sources = sorted(name for name, _ in set.intersection(*shapes))
    return Observations(
        schema=first.schema,
        x=concatenate_rows([part.x for part in parts]),
        y=np.concatenate([part.y for part in parts]),
        measures={r: np.concatenate([part.measures[r] for part in parts]) for r in first.measures},
        levels=np.concatenate([part.levels for part in parts]),
        rows=np.concatenate([part.rows for part in parts]),
        sizes=np.concatenate([part.sizes for part in parts]),
        labels=np.concatenate(labels),
        covariates=np.concatenate([part.covariates for part in parts]),
        task_levels=np.concatenate([part.task_levels for part in parts]),
        starts=np.concatenate([part.starts for part in parts]),
        sources={name: np.concatenate([part.sources[name] for part in parts]) for name in sources},
        unseen={index: level for part in parts for index, level in part.unseen.items()},
        labelled=any(part.labelled for part in parts),
        source_index=None if any(len(part.rows) for part in others) else first.source_index,
    )


def earliest(schema: Schema, x: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Each task's least value of the inputs that count from its start; NaN if it has none."""
    starts = np.full((count, len(schema.since_start)), np.nan)
    for i, feature in enumerate(schema.since_start):
        np.fmin.at(starts[:, i], owners, x[:, feature])
    return starts


def shifted(schema: Schema, x: np.ndarray, by: np.ndarray) -> np.ndarray:
    """x, with a row of `by` added to each point's inputs that count from the start."""
    if not schema.since_start:
        return x
    x = x.copy()
    x[:, schema.since_start] += by
    return x
