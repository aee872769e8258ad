"""From a long table, or from pairs of arrays, to the checked, flat fields of a `Tasks`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import InputError, warn
from .arrays import as_array, as_frame, finite_copy, is_numeric
from .columns import Column, encode_columns, is_missing, refuse_missing
from .names import Locator, Names, as_list, column, listing, locator, matches, show
from .schema import Schema

Fields = dict[str, Any]  # the arguments of `Tasks.from_flat`
_DROP = "pass drop_missing=True to leave out such rows"


def fields_from_frame(
    table: Any, task: Any, x: Names, y: Names, covariates: Names, drop_missing: bool
) -> Fields:
    """Learn the encodings of a long table, and apply them."""
    frame = as_frame(table, "the table")
    if frame is None:
        raise InputError(
            f"Expected a DataFrame, not a {type(table).__name__}. Use Tasks.read for a file and "
            "Tasks.from_arrays for arrays."
        )
    if not len(frame):
        raise InputError("The table has no rows. Give one row for each point of each task.")
    check_roles(task, x, y, covariates)
    roles = [as_list(names) for names in (task, x, y, covariates)]
    frame = _select(frame, [name for names in roles for name in names])
    (task,), x, y, covariates = ([str(name) for name in names] for names in roles)

    kept = kept_rows(frame, task, drop_missing)
    if len(kept) < len(frame):
        frame = frame.iloc[kept]
    locate = locator(frame, task)
    schema = Schema(
        _learn(frame[x], locate),
        _learn(frame[y], locate, target=True),
        _learn(frame[covariates], locate),
        task,
    )
    fields = encode_frame(frame, schema)
    return fields | {"rows": kept[fields["rows"]]}


def check_roles(task: Any, x: Names, y: Names, covariates: Names) -> None:
    """Refuse a choice of columns that no table can satisfy."""
    if len(as_list(task)) != 1 or not as_list(x) or not as_list(y):
        raise InputError("Name one column as task=, and one or more as each of x= and y=.")
    names = [str(name) for role in (task, x, y, covariates) for name in as_list(role)]
    if len(set(names)) < len(names):
        raise _named_twice(max(names, key=names.count))


def _named_twice(name: Any) -> InputError:
    return InputError(
        f"Column {show(name)} is named twice. Use it as only one of task, x, y and covariates."
    )


def encode_frame(frame: pd.DataFrame, schema: Schema, targets: bool = True) -> Fields:
    """Gather a table's rows by task, in order of appearance, and encode them by `schema`."""
    locate = locator(frame, schema.task_column)
    labels = column(frame, schema.task_column)
    refuse_missing(str(labels.name), labels, locate, "leave out such rows")
    codes, labels = pd.factorize(labels)
    order = np.argsort(codes, kind="stable")
    sizes = np.bincount(codes)
    first = order[np.cumsum(sizes) - sizes]

    def gather(columns: tuple[Column, ...]) -> np.ndarray:
        return encode_columns(columns, frame, locate)[order]

    described = encode_columns(schema.covariates, frame, locate)
    if (varies := described != described[first][codes]).any():
        at, feature = np.argwhere(varies)[0]
        name = [c.name for c in schema.covariates for _ in range(c.width)][feature]
        raise InputError(
            f"The covariate {name!r} changes within a task, at {locate(at)}. A covariate "
            "describes a whole task; list a column that varies under x= instead."
        )
    y = gather(schema.targets) if targets else np.zeros((len(frame), len(schema.targets)))
    return {
        "x": gather(schema.inputs),
        "y": y.reshape(len(y), *schema.y_shape),
        "sizes": sizes,
        "schema": schema,
        "labels": np.array(labels),
        "covariates": described[first],
        "rows": order,
    }


def fields_from_arrays(pairs: Any, labels: Any, covariates: Any, drop_missing: bool) -> Fields:
    """Learn the encodings of tasks given as (x, y) pairs, and apply them."""
    if isinstance(pairs, Mapping):
        pairs, labels = pairs.values(), list(pairs) if labels is None else labels
    if isinstance(pairs, pd.DataFrame | str) or not isinstance(pairs, Iterable):
        raise InputError("Expected a list of (x, y) pairs. For a table, use Tasks.from_frame.")
    pairs = list(pairs)
    if not pairs:
        raise InputError("There are no tasks. Give a list of (x, y) pairs, one for each task.")
    labels = _labels(labels, len(pairs))
    xs, ys = zip(*map(_pair, pairs, labels), strict=True)
    sizes = np.array([len(part) for part in xs])
    owner, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    x, y = _stack(xs, "x", labels), _stack(ys, "y", labels)
    kept = np.arange(len(owner))

    def locate(position: int) -> str:
        task = owner[kept[position]]
        return f"task {show(labels[task])}, row {kept[position] - starts[task]}"

    images = isinstance(x, np.ndarray)
    inputs = pd.DataFrame({"x": x.reshape(len(x), -1).sum(1, dtype=float)}) if images else x
    kept = _complete_rows(pd.concat([inputs, y], axis=1), locate, drop_missing)
    if len(kept) < len(owner):
        _report_dropped(pd.Series(labels[owner]), kept)
        x, y = x[kept] if images else x.iloc[kept], y.iloc[kept]
    sizes = np.bincount(owner[kept], minlength=len(sizes))

    schema = Schema(
        () if images else _learn(x, locate, anonymous=_lacks_names(xs[0], "x")),
        _learn(y, locate, target=True, anonymous=_lacks_names(ys[0], "y")),
        image_shape=x.shape[1:] if images else None,
    )
    described = np.empty((len(sizes), 0))
    if covariates is not None:
        columns, described = _covariates(covariates, labels)
        schema = replace(schema, covariates=columns)
    return {
        "x": finite_copy(x, "x", locate, ())
        if images
        else encode_columns(schema.inputs, x, locate),
        "y": encode_columns(schema.targets, y, locate).reshape(len(y), *schema.y_shape),
        "sizes": sizes[sizes > 0],
        "schema": schema,
        "labels": labels[sizes > 0],
        "covariates": described[sizes > 0],
        "rows": kept,
    }


def kept_rows(frame: pd.DataFrame, task: str, drop_missing: bool) -> np.ndarray:
    """The positions of a long table's complete rows, with a warning if that is not all."""
    kept = _complete_rows(frame, locator(frame, task), drop_missing)
    if len(kept) < len(frame):
        _report_dropped(frame[task], kept)
    return kept


def _complete_rows(frame: pd.DataFrame, locate: Locator, drop_missing: bool) -> np.ndarray:
    """The positions of the rows that lack nothing. Unless `drop_missing`, that must be all."""
    complete = np.ones(len(frame), dtype=bool)
    for name, values in frame.items():
        missing = is_missing(values)
        if missing.all():
            raise InputError(
                f"Column {name!r} holds only missing (NaN) or infinite values, from {locate(0)} "
                "on. Fill it in, or name another."
            )
        if missing.any() and not drop_missing:
            refuse_missing(name, values, locate, _DROP)
        complete &= ~missing
    if not complete.any():
        raise InputError("Every row has a missing value. Leave out the emptiest column.")
    return np.flatnonzero(complete)


def _report_dropped(labels: pd.Series, kept: np.ndarray) -> None:
    labelled = labels[~is_missing(labels)]
    lost = labelled[~labelled.isin(labels.iloc[kept])].unique()
    tasks = f" No row is left of these tasks: {listing(lost)}." if len(lost) else ""
    dropped = len(labels) - len(kept)
    warn(f"Dropped {dropped:,} of {len(labels):,} rows for missing or infinite values.{tasks}")


def _select(frame: pd.DataFrame, names: list[Any]) -> pd.DataFrame:
    """The named columns, under the names as given. Levels of the index count as columns."""
    chosen: dict[Any, tuple[str, Any]] = {}
    for name in names:
        if name in frame.index.names and not matches(name, frame.columns):
            values = frame.index.get_level_values(name)
        else:
            values = column(frame, name)
        if values.name in chosen:
            raise _named_twice(name)
        chosen[values.name] = str(name), values.array
    return pd.DataFrame(dict(chosen.values()), index=frame.index, copy=False)


def _learn(
    frame: pd.DataFrame, locate: Locator, target: bool = False, anonymous: bool = False
) -> tuple[Column, ...]:
    columns = tuple(
        replace(Column.learn(name, values, locate, target), anonymous=anonymous)
        for name, values in frame.items()
    )
    if len(columns) > 1 and (classes := [c.name for c in columns if c.kind == "class"]):
        raise InputError(
            f"The target {classes[0]!r} holds classes, so it must be the only target. Fit it "
            "apart from the others."
        )
    return columns


def _labels(labels: Any, count: int) -> np.ndarray:
    if labels is None:
        return np.arange(count)
    given = as_list(labels.tolist() if isinstance(labels, torch.Tensor) else labels)
    index = pd.Index(given, tupleize_cols=False)
    if len(index) != count:
        raise InputError(f"There are {len(index)} labels for {count} tasks. Give one for each.")
    if (missing := is_missing(pd.Series(index))).any():
        raise InputError(f"Task {missing.argmax()} has a missing label. Give it one.")
    if index.has_duplicates:
        twice = index[index.duplicated()][0]
        raise InputError(f"Two tasks have the label {show(twice)}. Give each its own.")
    return np.array(index)


def _pair(pair: Any, label: Any) -> tuple[Any, Any]:
    """One task's x and y, each as a DataFrame or as an array of two axes or more."""
    if hasattr(pair, "label"):  # a Task
        pair = pair.x, pair.y
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(
            f"Task {show(label)} is not an (x, y) pair. Give a list like [(x1, y1), (x2, y2)]."
        )
    x, y = _part(pair[0], "x"), _part(pair[1], "y")
    if len(x) != len(y) or y.ndim > 2:
        raise InputError(
            f"Task {show(label)} has {len(x)} rows of x, but y has shape {np.shape(pair[1])}. "
            f"Give y the shape ({len(x)},), or ({len(x)}, k) for k targets."
        )
    if not x.size or not y.size:
        raise InputError(f"Task {show(label)} is empty. Leave it out, or give it a point.")
    return x, y


def _part(values: Any, what: str) -> Any:
    if isinstance(values, pd.Series) and values.dtype.kind not in "biuf":
        return values.to_frame(what)  # keeps declared categories
    if (frame := as_frame(values, what)) is not None:
        return frame.rename(columns=str)
    array = np.atleast_1d(as_array(values, what))
    return array[:, None] if array.ndim == 1 else array


def _lacks_names(part: Any, what: str) -> bool:
    return not isinstance(part, pd.DataFrame) or list(part.columns) == [what]


def _stack(parts: Sequence[Any], what: str, labels: np.ndarray) -> Any:
    """All tasks' rows as one DataFrame or, if they are images, one array."""

    def form(part: Any) -> Any:
        return sorted(part.columns) if isinstance(part, pd.DataFrame) else part.shape[1:]

    for part, label in zip(parts, labels, strict=True):
        if form(part) != form(parts[0]):
            raise InputError(
                f"A row of {what} is {form(part)} in task {show(label)}, but {form(parts[0])} in "
                f"task {show(labels[0])}. Give every task the same columns, with one row a point."
            )
    if isinstance(parts[0], pd.DataFrame):
        return pd.concat(parts, ignore_index=True)
    array = np.concatenate(parts)
    if array.ndim == 2:
        width = array.shape[1]
        names = [what] if width == 1 else [f"{what}{i}" for i in range(width)]
        return pd.DataFrame(array, columns=names, copy=False).infer_objects()
    if not is_numeric(array):
        raise InputError(f"{what} has several axes a point, so it must hold numbers only.")
    return array


def _covariates(covariates: Any, labels: np.ndarray) -> tuple[tuple[Column, ...], np.ndarray]:
    part = _part(covariates, "covariate")
    if not part.size and len(part) == len(labels):
        return (), np.empty(part.shape)
    if len(part) != len(labels) or part.ndim > 2:
        raise InputError(
            f"covariates has shape {part.shape}. Give one row for each of the {len(labels)} tasks."
        )
    frame = _stack([part], "covariate", labels[:1])

    def locate(position: int) -> str:
        return f"task {show(labels[position])}"

    for name, values in frame.items():
        refuse_missing(name, values, locate, "leave out that task")
    columns = _learn(frame, locate, anonymous=_lacks_names(part, "covariate"))
    return columns, encode_columns(columns, frame, locate)
