"""Learning a schema from the training data, a long table or pairs of arrays, and applying it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import InputError
from .arrays import as_array, as_frame, as_long_table, finite_copy, is_numeric
from .columns import Column, encode_columns, learn_columns
from .encoding import assemble, encode_table
from .levels import group, labels_of, learn_pooled
from .measures import informative_rows
from .missing import complete_rows, is_missing, refuse_missing, report_dropped
from .names import Locator, as_list, column, column_names, find_all, listing, locator, select, show
from .observations import Observations
from .roles import Roles
from .schema import Schema


def learn_table(table: Any, roles: Roles, drop_missing: bool, keep_missing: bool) -> Observations:
    """A long table, in the encodings that are learned from it."""
    whole = as_long_table(table, tuple(roles.task))
    if not len(whole):
        raise InputError("The table has no rows. Give one row for each point of each task.")
    names = [*roles.names, *roles.since_start]
    positions = dict(zip(names, find_all(names, column_names(whole)), strict=True))
    roles = roles.respelled(positions.get)
    frame = select(whole, roles.names)

    rows = informative_rows(frame, roles.measures, roles.y)
    if not len(rows):
        raise InputError(
            "Every row has weight 0, no trials or no exposure, so there is nothing to learn from. "
            f"Check the column {listing(roles.measures.values())}."
        )
    frame = frame.iloc[rows] if len(rows) < len(frame) else frame
    vital = [*roles.task, *roles.measures.values()]
    kept = complete_rows(frame, locator(frame, roles.task), drop_missing, keep_missing, vital)
    if len(kept) < len(frame):
        report_dropped(labels_of(frame, roles.task), kept)
        frame = frame.iloc[kept]
    observed = encode_table(_learn_schema(frame, roles, keep_missing), frame, roles.task)
    return replace(observed, rows=rows[kept][observed.rows], source_index=whole.index)


def _learn_schema(frame: pd.DataFrame, roles: Roles, keep_missing: bool) -> Schema:
    locate = locator(frame, roles.task)
    inputs, covariates = (
        learn_columns(frame, [name for name in names if name not in roles.pooled], locate)
        for names in (roles.x, roles.covariates)
    )
    for c in inputs:
        if c.name in roles.since_start and c.kind in ("category", "boolean"):
            raise InputError(f"The input {c.name!r} has no start. Give since_start= a time.")
    pooled: tuple[Column, ...] = ()
    if roles.pooled:
        owners, _ = group(frame, roles.task, locate)
        pooled = tuple(learn_pooled(name, column(frame, name), owners) for name in roles.pooled)
    return Schema(
        tuple(
            replace(c.from_new_year(), since_start=True) if c.name in roles.since_start else c
            for c in inputs
        ),
        learn_columns(frame, roles.y, locate, target=True),
        tuple(c.from_new_year() for c in covariates),
        ", ".join(roles.task),
        measures=tuple(roles.measures.items()),
        pooled=pooled,
        keep_missing=keep_missing,
        key_columns=tuple(roles.task) if len(roles.task) > 1 else (),
    )


def learn_pairs(
    pairs: Sequence[Any], labels: Any, covariates: Any, drop_missing: bool, keep_missing: bool
) -> Observations:
    """Tasks given as (x, y) pairs, in the encodings that are learned from them."""
    if not pairs:
        raise InputError("There are no tasks. Give a list of (x, y) pairs, one for each task.")
    labelled, labels = labels is not None, _labels(labels, len(pairs))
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
    if images and keep_missing:
        raise InputError("Gaps in images cannot be modelled. Pass drop_missing=True instead.")
    kept = complete_rows(pd.concat([inputs, y], axis=1), locate, drop_missing, keep_missing)
    if len(kept) < len(owner):
        report_dropped(pd.Series(labels[owner]), kept)
        x, y = x[kept] if images else x.iloc[kept], y.iloc[kept]

    schema = Schema(
        () if images else _learn(x, locate, anonymous=_lacks_names(xs[0], "x")),
        _learn(y, locate, target=True, anonymous=_lacks_names(ys[0], "y")),
        image_shape=x.shape[1:] if images else None,
        keep_missing=keep_missing,
    )
    described = np.empty((len(sizes), 0))
    if covariates is not None:
        columns, described = _covariates(covariates, labels, keep_missing)
        schema = replace(schema, covariates=columns)
    if images:
        x = finite_copy(x, "x", locate, ())
    else:
        x = encode_columns(schema.inputs, x, locate, gaps=True)
    y = encode_columns(schema.targets, y, locate, gaps=True)
    left, owners = np.unique(owner[kept], return_inverse=True)
    observed = assemble(schema, x, y, owners, labels[left])
    return replace(observed, covariates=described[left], rows=kept, labelled=labelled)


def _learn(
    frame: pd.DataFrame, locate: Locator, anonymous: bool, target: bool = False
) -> tuple[Column, ...]:
    columns = learn_columns(frame, list(frame.columns), locate, target)
    return tuple(replace(c, anonymous=anonymous) for c in columns)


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
        values = values.to_frame(what)  # keeps declared categories
    if (frame := as_frame(values, what)) is not None:
        return pd.DataFrame({str(name): column(frame, name).array for name in frame}, frame.index)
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


def _covariates(
    covariates: Any, labels: np.ndarray, keep_missing: bool
) -> tuple[tuple[Column, ...], np.ndarray]:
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
        if not keep_missing or is_missing(values).all():
            refuse_missing(name, values, locate, "leave out that task, or pass keep_missing=True")
    columns = _learn(frame, locate, anonymous=_lacks_names(part, "covariate"))
    columns = tuple(c.from_new_year() for c in columns)
    return columns, encode_columns(columns, frame, locate, gaps=True)
