"""The one reader: rows in any form, encoded by a schema, as the fields of unfilled tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from .censoring import check_censoring
from .columns import encode_columns, spans
from .levels import UNKNOWN, encode_levels, group, task_levels
from .measures import check_successes, informative_rows, read_measure
from .missing import FIT_WITH_GAPS, refuse_missing
from .names import Locator, column, has, listing, locator
from .schema import Schema, as_table

Fields = dict[str, Any]  # the arguments of `Tasks.from_flat`


def as_long_table(table: Any, task: tuple[str, ...]) -> pd.DataFrame:
    """Rows in any form that names their columns."""
    if isinstance(table, pd.Series) and table.name is not None and any(table.index.names):
        return table.to_frame()
    frame = as_table(table, task, "the table")
    if frame is None:
        raise InputError(
            f"Expected a DataFrame, not a {type(table).__name__}. Use Tasks.read for a file and "
            "Tasks.from_arrays for arrays."
        )
    return frame


def many_tasks(
    schema: Schema, frame: pd.DataFrame, task: Sequence[str] = (), query: bool = False
) -> Fields:
    """A long table's rows by task, in order of appearance. A `query` needs no targets."""
    if schema.image_shape:
        raise InputError("Images do not fit in a table. Give them as arrays, to adapt.")
    task, index = task or schema.task_columns, frame.index
    kept = np.arange(len(frame))
    if not query:
        kept = informative_rows(frame, dict(schema.measures), schema.y_columns)
        frame = frame.iloc[kept] if len(kept) < len(frame) else frame
    locate = locator(frame, task)
    owners, labels = group(frame, task, locate)
    x = encode_columns(schema.inputs, frame, locate, schema.keep_missing)
    y = None if query else encode_columns(schema.targets, frame, locate, schema.keep_missing)
    fields = gather(schema, x, y, frame, owners, len(labels), locate)
    fields |= {"rows": kept[fields["rows"]], "source_index": index}
    return fields | {"labels": labels, "labelled": True}


def require_descriptions(schema: Schema, *frames: pd.DataFrame) -> None:
    """Refuse tables of which none holds some covariate or pooled column."""
    for c in (*schema.covariates, *schema.pooled):
        if not any(has(frame, c.name) for frame in frames):
            if c in schema.covariates:
                raise no_covariates(schema, c.name)
            raise InputError(
                f"The training tasks had pooled={c.name!r}, but these rows lack that column. Give "
                "a table that holds it; a level may be new."
            )


def no_covariates(schema: Schema, name: str | None = None) -> InputError:
    return InputError(
        f"The training tasks had the covariates {listing(schema.covariate_columns)}"
        f"{f', but there is no column {name!r}' if name else ''}. Give the new task's values as "
        "columns of its table or, in adapt, with covariates=."
    )


def gather(
    schema: Schema,
    x: np.ndarray,
    y: np.ndarray | None,
    frame: pd.DataFrame,
    owners: np.ndarray,
    count: int,
    locate: Locator,
) -> Fields:
    """Read the columns besides x and y, and sort the rows by task."""
    measured = None if y is None else ~np.isnan(np.column_stack([y])).all(1)
    extras = {
        role: read_measure(role, name, frame, locate, measured) for role, name in schema.measures
    }
    if "trials" in extras and y is not None and not schema.classes:
        check_successes(y, extras["trials"], locate)
    if "censored" in extras and y is not None:
        name = dict(schema.measures)["censored"]
        check_censoring(name, y.ravel(), extras["censored"], owners, locate)
    task_extras, unseen = {}, dict[int, Any]()
    if schema.pooled:
        extras["levels"] = _levels(schema, frame, locate, unseen)
        task_extras["levels"] = task_levels(extras["levels"], owners, count)
    order = np.argsort(owners, kind="stable")
    shape = (len(x), *schema.y_shape)
    return {
        "x": x[order],
        "y": np.zeros(shape) if y is None else y.reshape(shape)[order],
        "sizes": np.bincount(owners, minlength=count),
        "schema": schema,
        "covariates": read_covariates(schema, frame, owners, count, locate),
        "rows": order,
        "source_index": frame.index,
        "extras": {name: values[order] for name, values in extras.items()},
        "task_extras": task_extras,
        "unseen": unseen,
    }


def _levels(
    schema: Schema, frame: pd.DataFrame, locate: Locator, unseen: dict[int, Any]
) -> np.ndarray:
    levels = np.full((len(frame), len(schema.pooled)), UNKNOWN)
    for i, c in enumerate(schema.pooled):
        if len(frame) and (has(frame, c.name) or not c.per_task):
            values = column(frame, c.name)
            if not c.per_task and not schema.keep_missing:
                refuse_missing(c.name, values, locate, FIT_WITH_GAPS)
            levels[:, i] = encode_levels(c, values, unseen)
    return levels


def read_covariates(
    schema: Schema, frame: pd.DataFrame, owners: np.ndarray, count: int, locate: Locator
) -> np.ndarray:
    """Each task's covariates, from whichever of its rows give them; NaN if none does."""
    covariates = np.full((count, schema.n_covariates), np.nan)
    for c, span in spans(schema.covariates):
        if not has(frame, c.name):
            continue
        numbers = c.encode(column(frame, c.name), locate, gaps=True)
        rows = np.flatnonzero(~np.isnan(numbers[:, 0]))
        tasks, first = np.unique(owners[rows], return_index=True)
        covariates[tasks, span] = numbers[rows[first]]
        if (varies := (numbers[rows] != covariates[owners[rows], span]).any(1)).any():
            raise InputError(
                f"The covariate {c.name!r} changes within a task, at "
                f"{locate(int(rows[varies.argmax()]))}. A covariate describes a whole task; list "
                "a column that varies under x= instead."
            )
    return covariates
