"""Many tasks in flat storage, ready for a model.

All data take one path. A table or arrays are encoded by a schema as `Observations`, which may be
joined, or paired as contexts and queries. `Tasks.of` completes those, and `Tasks.batch` pads them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple, Unpack, overload

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError
from . import conforming, joining
from .arrays import take_rows, to_numpy, to_tensor
from .batch import Batch
from .completion import complete, with_own_imputer
from .files import ReadOptions
from .learning import learn_pairs, learn_table
from .levels import UNKNOWN
from .names import Names, counted, listing, plain, row_name
from .observations import Observations, concatenate, earliest, shifted
from .roles import Roles
from .schema import Schema
from .single import encode_grid, encode_task
from .splitting import generator, held_out, in_context, ordering_feature, ragged_arange


@dataclass(frozen=True, eq=False)
class Task:
    """One small data set, encoded but in the data's own units. A gap in it is NaN.

    Attributes:
        x: the inputs of its m points: (m, d), or (m, ...) for images.
        y: the targets or class indices: (m,), or (m, k) for several columns.
        covariates: the values that describe the whole task, (c,).
        extras: further data of each point by name, as in `Batch`, each (m, ...).
    """

    x: Tensor
    y: Tensor
    label: Any
    covariates: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    source: "tuple[Tasks, int] | None" = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.x)

    def __iter__(self) -> Iterator[Tensor]:
        """Unpack as `x, y = task`."""
        return iter((self.x, self.y))

    def observations(self) -> Observations:
        """This task's points, with what its `source` knows of it."""
        assert self.source is not None
        tasks, position = self.source
        one = tasks.conform(tasks.schema)[[position]]
        return replace(
            one,
            x=self.x,
            y=self.y,
            offsets=np.array([0, len(self)]),
            rows=one.rows if len(one.rows) == len(self) else np.arange(len(self)),
            source_index=one.source_index if len(one.rows) == len(self) else None,
            covariates=self.covariates[None],
            extras=self.extras,
        ).observations()


class Episodes(NamedTuple):
    """For each task, the points to adapt to and the points to predict."""

    context: "Tasks"
    query: "Tasks"


@dataclass(frozen=True, eq=False, repr=False)
class Tasks(Sequence[Task]):
    """An immutable sequence of tasks. Make one with `from_frame`, `read` or `from_arrays`.

    All points lie end to end: task i owns `x[offsets[i]:offsets[i + 1]]`. An integer index gives
    a `Task`; a slice, a list of positions or a mask gives a `Tasks`.

    Attributes:
        x, y: the points of all tasks, shaped as in `Task`, with any gaps filled in.
        labels, covariates: one entry, and one row, for each task.
        rows: each point's position in the source table.
        extras: further data of each point by name, as in `Batch`.

    >>> tasks = Tasks.from_arrays([([0, 1, 2], [5, 6, 7]), ([4], [9])], labels=["a", "b"])
    >>> tasks
    Tasks(2 tasks of 1 to 3 points; x: 'x'; y: 'y')
    >>> tasks[1].label, tasks[1].x.tolist()
    ('b', [[4.0]])
    """

    x: Tensor  # (points, *x_shape)
    y: Tensor  # (points, *y_shape)
    offsets: np.ndarray  # (n + 1,)
    labels: np.ndarray  # (n,)
    covariates: Tensor  # (n, c)
    schema: Schema
    rows: np.ndarray  # (points,)
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # each (points, ...)
    # Each (n, ...): "covariate_gaps", "levels" and "starts", which an empty task has too; and the
    # "classes" and "group" from which `few_shot_tasks` drew it.
    task_extras: Mapping[str, Tensor] = field(default_factory=dict)
    unseen: Mapping[int, Any] = field(default_factory=dict)  # pooled levels that `schema` lacks
    labelled: bool = False  # whether the labels are the user's, and not just positions
    source_index: pd.Index | None = None  # of the table in which `rows` are positions
    # Whether the imputer was learned from just these points. A part of them then learns its own.
    own_imputer: bool = False

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        task: Names,
        x: Names = None,
        y: Names,
        covariates: Names = (),
        drop_missing: bool = False,
        keep_missing: bool = False,
        pooled: Names = (),
        since_start: Names = (),
        exposure: str | None = None,
        trials: str | None = None,
        weights: str | None = None,
        stderr: str | None = None,
        censored: str | None = None,
    ) -> "Tasks":
        """Tasks from a long table with one row a point, in order of first appearance.

        Text, booleans and dates are encoded. A level of the index counts as a column.

        Args:
            task: the column of labels, or several that together name a task.
            x, y: the inputs, if there are any, and the targets.
            covariates: columns that describe a whole task.
            drop_missing: leave out rows with a missing or infinite value, with a warning.
            keep_missing: model the gaps in inputs, covariates and targets. With neither option, a
                missing value is refused.
            pooled: categories whose levels share a learned spread, and may be new in a prediction.
            since_start: inputs, such as a date, to count from each task's earliest value.
            exposure: the time or size over which a row's count was made.
            trials: the number of which a row's target counts the successes.
            weights: multiplies a row's log likelihood.
            stderr: the known standard error of a row's target.
            censored: "left", "none" or "right" (or -1, 0, 1); a censored target holds the limit.

        >>> frame = pd.DataFrame({"id": list("aba"), "arm": list("uvv"), "score": [1, 2, 3]})
        >>> Tasks.from_frame(frame, task="id", x="arm", y="score")[0].x.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        measures = exposure, trials, weights, stderr, censored
        roles = Roles.of(task, x, y, covariates, pooled, since_start, measures)
        return cls._learned(learn_table(frame, roles, drop_missing, keep_missing))

    @classmethod
    def read(
        cls,
        path: str | PathLike[str],
        *,
        task: Names,
        x: Names = None,
        y: Names,
        covariates: Names = (),
        drop_missing: bool = False,
        keep_missing: bool = False,
        pooled: Names = (),
        since_start: Names = (),
        exposure: str | None = None,
        trials: str | None = None,
        weights: str | None = None,
        stderr: str | None = None,
        censored: str | None = None,
        ordered: Sequence[Any] | None = None,
        **options: Unpack[ReadOptions],
    ) -> "Tasks":
        """Tasks from a CSV, TSV, .xlsx or Parquet file; the rest is as in `from_frame`.

        `ordered` lists the target's classes from the lowest up, which makes it ordinal.

        Labels are kept as typed. The header, separator, encoding, decimal mark and order of dates
        are worked out. Where a file allows two readings, the error names the option that settles
        it: `sep`, `decimal`, `dates`, `encoding`, `sheet`, `categorical` or `missing`.
        """
        measures = exposure, trials, weights, stderr, censored
        roles = Roles.of(task, x, y, covariates, pooled, since_start, measures)
        frame, roles = roles.read(path, ordered, options)
        return cls._learned(learn_table(frame, roles, drop_missing, keep_missing))

    @classmethod
    def from_arrays(
        cls,
        pairs: Iterable[Any],
        *,
        labels: Iterable[Any] | None = None,
        covariates: Any = None,
        drop_missing: bool = False,
        keep_missing: bool = False,
    ) -> "Tasks":
        """Tasks from (x, y) pairs of arrays, tensors or lists, or a dict from label to pair.

        x has shape (m,), (m, d) or, for images, (m, ...); y has shape (m,), (m, 1) or (m, k);
        `covariates` has one row a task.
        """
        if isinstance(pairs, Mapping):
            pairs, labels = pairs.values(), list(pairs) if labels is None else labels
        if isinstance(pairs, pd.DataFrame | str) or not isinstance(pairs, Iterable):
            raise InputError("Expected a list of (x, y) pairs. For a table, use Tasks.from_frame.")
        pairs = list(pairs)
        if any(isinstance(pair, Task) and pair.extras for pair in pairs):
            raise InputError(
                "A pair (x, y) would lose these tasks' gaps, measures or pooled columns. Choose "
                "among them with tasks[positions], or put them together with join."
            )
        pairs = [tuple(pair) if isinstance(pair, Task) else pair for pair in pairs]
        return cls._learned(learn_pairs(pairs, labels, covariates, drop_missing, keep_missing))

    @classmethod
    def of(cls, observed: Observations, context: Observations | None = None) -> "Tasks":
        """Observations with their gaps imputed, and their times counted from each task's start.

        The gaps of queries are informed by the rows of their `context`.
        """
        completed = complete(observed, context)
        return cls.from_flat(
            completed.x,
            completed.y,
            observed.sizes,
            observed.schema,
            labels=observed.labels,
            covariates=completed.covariates,
            rows=observed.rows,
            extras=completed.extras,
            task_extras=completed.task_extras,
            unseen=observed.unseen,
            labelled=observed.labelled,
            source_index=observed.source_index,
        )

    @classmethod
    def _learned(cls, observed: Observations) -> "Tasks":
        return replace(cls.of(with_own_imputer(observed)), own_imputer=observed.schema.keep_missing)

    def observations(self) -> Observations:
        """The inverse of `of`."""
        schema, extras, own = self.schema, self.extras, self.task_extras
        given = _with_gaps(self.x, self.y, self.covariates, extras, own.get("covariate_gaps"))
        x, y, covariates = map(to_numpy, given)
        if "starts" in own:
            starts = own["starts"].numpy()
            x = shifted(schema, x, starts[self.owners])
        else:
            starts = earliest(schema, x, self.owners, len(self))
        return Observations(
            schema=schema,
            x=x,
            y=y,
            measures={role: extras[role].numpy() for role, _ in schema.measures},
            levels=extras["levels"].numpy() if schema.pooled else np.empty((len(y), 0), int),
            rows=self.rows,
            sizes=self.sizes,
            labels=self.labels,
            covariates=covariates,
            task_levels=to_numpy(
                own.get("levels", np.full((len(self), len(schema.pooled)), UNKNOWN))
            ),
            starts=starts,
            sources={name: own[name].numpy() for name in ("classes", "group") if name in own},
            unseen=self.unseen,
            labelled=self.labelled,
            source_index=self.source_index,
        )

    @classmethod
    def one(cls, schema: Schema, x: Any = None, y: Any = None, covariates: Any = None) -> "Tasks":
        """One new task, which may be empty. A table `x` may hold all the other columns too."""
        return cls.of(encode_task(schema, x, y, covariates))

    @classmethod
    def at(cls, x: Any, schema: Schema, covariates: Tensor | None = None) -> "Tasks":
        """One task at encoded inputs, such as a grid, with zeros for its targets.

        Its rows have no gaps, unit exposure, trials and weights, and unseen pooled levels.
        """
        return cls.of(encode_grid(schema, x, covariates))

    @classmethod
    def from_inputs(cls, inputs: Iterable[Any], schema: Schema) -> "Tasks":
        """`at` for several x, as one task each."""
        return cls.of(concatenate([encode_grid(schema, x, None) for x in inputs]))

    @classmethod
    def concatenate(cls, parts: Iterable["Tasks"]) -> "Tasks":
        """Tasks of one schema one after the other, whatever their labels."""
        return cls.of(concatenate([part.observations() for part in parts]))

    @classmethod
    def from_flat(
        cls,
        x: Any,
        y: Any,
        sizes: ArrayLike,
        schema: Schema,
        *,
        labels: np.ndarray | None = None,
        covariates: Any = None,
        rows: np.ndarray | None = None,
        extras: Mapping[str, Any] | None = None,
        task_extras: Mapping[str, Any] | None = None,
        unseen: Mapping[int, Any] | None = None,
        labelled: bool = False,
        source_index: pd.Index | None = None,
    ) -> "Tasks":
        """Adopt encoded points that lie end to end, without checking or copying them."""
        offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        count = len(offsets) - 1
        if covariates is None:
            covariates = np.zeros((count, schema.n_covariates))
        return cls(
            to_tensor(x),
            to_tensor(y),
            offsets,
            np.arange(count) if labels is None else labels,
            to_tensor(covariates),
            schema,
            np.arange(len(x)) if rows is None else rows,
            {name: to_tensor(values) for name, values in (extras or {}).items()},
            {name: to_tensor(values) for name, values in (task_extras or {}).items()},
            unseen or {},
            labelled,
            source_index,
        )

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of points of each task, shape (n,)."""
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """The position of each point's task, shape (points,)."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def __len__(self) -> int:
        return len(self.labels)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | Tensor) -> "Tasks": ...
    def __getitem__(self, index: Any) -> "Task | Tasks":
        if isinstance(index, str):
            raise InputError(
                f"Tasks are indexed by position. Use tasks[tasks.labels == {index!r}]."
            )
        if not isinstance(index, slice) and np.ndim(index) == 0:
            i = range(len(self))[index]
            own = slice(int(self.offsets[i]), int(self.offsets[i + 1]))
            extras = {name: values[own] for name, values in self.extras.items()}
            gaps = self.task_extras.get("covariate_gaps")
            x, y, covariates = _with_gaps(
                self.x[own],
                self.y[own],
                self.covariates[i],
                extras,
                None if gaps is None else gaps[i],
            )
            return Task(x, y, plain(self.labels[i]), covariates, extras, (self, i))
        chosen = self._positions(index)
        sizes = self.sizes[chosen]
        points = np.repeat(self.offsets[chosen], sizes) + ragged_arange(sizes)
        return self.take(points, sizes, chosen)

    def label_of_point(self, point: int) -> Any:
        """The label of the task that owns the point at this position of `x` and `y`."""
        return plain(self.labels[np.searchsorted(self.offsets, point, side="right") - 1])

    def name_row(self, row: int) -> str:
        """One of `rows` as a message names it: by the source table's index, or a file's line."""
        return row_name(self.source_index, int(row))

    def batch(self, indices: Any = None) -> Batch:
        """The tasks at `indices` (all by default) padded to one size, in time linear in it."""
        chosen = self._positions(slice(None) if indices is None else indices)
        starts, sizes = self.offsets[chosen], self.sizes[chosen]
        steps = np.arange(sizes.max(initial=0))
        mask = steps < sizes[:, None]
        if len(steps):  # An empty task has no row to repeat, so it borrows one.
            starts = np.where(sizes > 0, starts, starts[sizes.argmax()])
        points = torch.from_numpy(starts[:, None] + steps * mask)
        covariates = self.covariates[torch.from_numpy(chosen)]
        extras = {name: values[points] for name, values in self.extras.items()}
        return Batch(self.x[points], self.y[points], torch.from_numpy(mask), covariates, extras)

    def split(self, test_size: float = 0.2, seed: int | None = 0) -> tuple["Tasks", "Tasks"]:
        """Hold out a random fraction, or number, of whole tasks. Returns (the rest, those)."""
        test = held_out(len(self), test_size, seed)
        rest = self[~test]
        return rest, self.conform(rest.schema)[test]

    def split_points(
        self, context_size: float | ArrayLike, by: str = "random", seed: int | None = 0
    ) -> Episodes:
        """Split each task into a context of `context_size` points and a query of the rest.

        `context_size` is a count, a count for each task, or a fraction. A task that has no more
        points than that gets an empty query. `by` is "random", "order" for the first rows, or an
        input's name for the rows where it is smallest, such as the earliest.

        >>> tasks = Tasks.from_arrays([([3, 1, 2], [30, 10, 20])])
        >>> tasks.split_points(2, by="x").query.y.tolist()
        [30.0]
        """
        keys = None
        if by == "random":
            keys = generator(seed).random(len(self.x))
        elif by != "order":
            keys = self.x[:, ordering_feature(self.schema.inputs, by)].numpy()
        context = in_context(self.sizes, context_size, keys)
        known = self.select_points(context)
        return Episodes(known, self.conform(known.schema).select_points(~context))

    def select_points(self, mask: np.ndarray) -> "Tasks":
        """The same tasks with only the points where `mask`, of shape (points,), is true."""
        points = np.flatnonzero(mask)
        sizes = np.diff(np.searchsorted(points, self.offsets))
        return self.take(points, sizes, np.arange(len(self)))

    def conform(self, schema: Schema) -> "Tasks":
        """These tasks in the encoding of `schema`, such as that of a fitted model."""
        if self.schema == schema:
            return replace(self, own_imputer=False) if self.own_imputer else self
        return Tasks.of(conforming.recoded(self.observations(), schema))

    def for_training(self) -> "Tasks":
        """These tasks as a fit takes them: imputed from themselves alone, and their parts alike."""
        if self.schema.keep_missing and not self.own_imputer:
            return Tasks.of(with_own_imputer(self.observations()))
        return self.conform(self.schema)

    def join(self, other: "Tasks", *, merge: bool = False) -> "Tasks":
        """These tasks and then the others, which may have further categories. Also `a + b`.

        A label that both have is refused, unless `merge` makes one task of all its points. Tasks
        without labels are numbered anew.

        >>> old, new = Tasks.from_arrays({"a": ([0], [5])}), Tasks.from_arrays({"b": ([1], [6])})
        >>> old.join(new).labels.tolist()
        ['a', 'b']
        """
        if not isinstance(other, Tasks):
            raise InputError(
                f"Expected Tasks, not {type(other).__name__}. Make them with Tasks.from_frame."
            )
        return self._learned(joining.join(self.observations(), other.observations(), merge))

    def __add__(self, other: "Tasks") -> "Tasks":
        return self.join(other)

    def with_points(self, other: "Tasks") -> "Tasks":
        """Each task followed by the points of the one at its position in `other`."""
        both = joining.with_points(self.observations(), other.observations())
        return self._learned(both) if self.own_imputer else Tasks.of(both)

    def to_frame(self) -> pd.DataFrame:
        """A long table with one row a point, task by task, indexed by `rows`."""
        if self.schema.image_shape:
            raise InputError("Images do not fit in a table. Use the tensors tasks.x and tasks.y.")
        return conforming.to_frame(self.observations())

    def __repr__(self) -> str:
        schema = self.schema
        low, high = (self.sizes.min(), self.sizes.max()) if len(self) else (0, 0)
        points = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        parts = [
            f"{counted(len(self), 'task')} of {points} point{'s' * int(high != 1)}",
            f"x: {schema.image_shape or listing(schema.x_columns, 6)}",
            f"y: {listing(schema.y_columns, 6)}",
        ]
        if schema.classes:
            parts.append(f"classes: {listing(schema.classes, 6)}")
        if schema.covariates:
            parts.append(f"covariates: {listing(schema.covariate_columns, 6)}")
        if schema.pooled:
            parts.append(f"pooled: {listing((c.name for c in schema.pooled), 6)}")
        parts += [f"{role}: {name!r}" for role, name in schema.measures]
        if "gaps" in self.extras:
            inputs = int(self.extras["gaps"].any(1).sum())
            targets = int((~self.extras["observed"]).sum())
            parts.append(f"gaps: inputs of {counted(inputs, 'row')}, {counted(targets, 'target')}")
        return f"Tasks({'; '.join(parts)})"

    def _positions(self, index: Any) -> np.ndarray:
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        chosen = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
        if chosen.dtype == bool:
            return np.arange(len(self))[chosen]
        if chosen.size and chosen.dtype.kind not in "iu":
            raise InputError("Tasks are indexed by position. Give whole numbers, or a mask.")
        chosen = chosen.astype(np.int64)
        if chosen.size and not -len(self) <= chosen.min() <= chosen.max() < len(self):
            raise IndexError(f"A position is out of range for {len(self)} tasks.")
        return np.where(chosen < 0, chosen + len(self), chosen)

    def take(self, points: np.ndarray, sizes: np.ndarray, chosen: np.ndarray) -> "Tasks":
        """The tasks at the positions `chosen`, which share out `points` in these `sizes`."""
        taken = Tasks.from_flat(
            take_rows(self.x, points),
            self.y.numpy()[points],
            sizes,
            self.schema,
            labels=self.labels[chosen],
            covariates=self.covariates.numpy()[chosen],
            rows=self.rows[points],
            extras={name: values[points] for name, values in self.extras.items()},
            task_extras={name: values[chosen] for name, values in self.task_extras.items()},
            unseen=self.unseen,
            labelled=self.labelled,
            source_index=self.source_index,
        )
        return self._learned(taken.observations()) if self.own_imputer else taken


def _with_gaps(
    x: Tensor,
    y: Tensor,
    covariates: Tensor,
    extras: Mapping[str, Tensor],
    covariate_gaps: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """x, y and the covariates, with NaN where they were imputed."""
    if "gaps" in extras:
        x = x.masked_fill(extras["gaps"] > 0, torch.nan)
        y = y.masked_fill(~extras["observed"], torch.nan)
    if covariate_gaps is not None:
        covariates = covariates.masked_fill(covariate_gaps > 0, torch.nan)
    return x, y, covariates
