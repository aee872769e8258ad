"""From rows and a schema to `Observations`. Tables, single tasks and arrays end in `assemble`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, ReliabilityWarning, warn
from .censoring import contradiction
from .columns import encode_columns, spans
from .levels import UNKNOWN, encode_levels, group, nested_levels
from .measures import check_successes, informative_rows, read_measure, says_sides
from .missing import FIT_WITH_GAPS, refuse_missing
from .names import Locator, column, has, listing, locator
from .observations import Observations, earliest
from .schema import Schema


def encode_table(
    schema: Schema, table: pd.DataFrame, task: Sequence[str], query: bool = False
) -> Observations:
    """A long table's rows by task, in order of appearance. A `query` needs no targets."""
    if schema.image_shape:
        raise InputError("Images do not fit in a table. Give them as arrays, to adapt.")
    kept = np.arange(len(table))
    if not query:
        kept = informative_rows(table, dict(schema.measures), schema.y_columns)
    frame = table.iloc[kept] if len(kept) < len(table) else table
    locate = locator(frame, task)
    owners, labels = group(frame, task, locate)
    x = encode_columns(schema.inputs, frame, locate, schema.keep_missing)
    y = None if query else encode_columns(schema.targets, frame, locate, schema.keep_missing)
    observed = assemble(schema, x, y, owners, labels, frame, locate)
    return replace(observed, rows=kept[observed.rows], labelled=True, source_index=table.index)


def assemble(
    schema: Schema,
    x: np.ndarray,
    y: np.ndarray | None,
    owners: np.ndarray,
    labels: np.ndarray,
    others: pd.DataFrame | None = None,
    locate: Locator = str,
) -> Observations:
    """Encoded rows, sorted by their `owners`, with what the `others` columns say of them.

    Those hold measures, pooled levels and covariates. Rows without y are rows to predict.
    """
    count, unseen = len(labels), dict[int, Any]()
    others = no_columns(len(x)) if others is None else others
    y = None if y is None else y.reshape(len(x), *schema.y_shape)
    measures = _measures(schema, y, others, owners, locate)
    levels = _levels(schema, others, locate, unseen)
    observed = Observations(
        schema=schema,
        x=x,
        y=np.zeros((len(x), *schema.y_shape)) if y is None else y,
        measures=measures,
        levels=levels,
        rows=np.arange(len(x)),
        sizes=np.bincount(owners, minlength=count),
        labels=labels,
        covariates=read_covariates(schema, others, owners, count, locate),
        task_levels=nested_levels(schema.pooled, levels, owners, count),
        starts=earliest(schema, x, owners, count),
        sources={},
        unseen=unseen,
        labelled=False,
        source_index=None,
    )
    if (owners[1:] >= owners[:-1]).all():
        return observed
    return observed.take(np.argsort(owners, kind="stable"), observed.sizes, np.arange(count))


@lru_cache(maxsize=256)
def no_columns(count: int) -> pd.DataFrame:
    """A table of `count` rows and no column. Making one takes as long as encoding a few arrays."""
    return pd.DataFrame(index=pd.RangeIndex(count))


def _measures(
    schema: Schema, y: np.ndarray | None, frame: pd.DataFrame, owners: np.ndarray, locate: Locator
) -> dict[str, np.ndarray]:
    if not (names := dict(schema.measures)):
        return {}
    measured = None if y is None else ~np.isnan(np.column_stack([y])).all(1)
    found = {role: read_measure(role, names[role], frame, locate, measured) for role in names}
    if y is not None and "trials" in found and not schema.classes:
        check_successes(y, found["trials"], locate)
    if y is not None and "censored" in found:
        name = names["censored"]
        if doubt := contradiction(name, y, found["censored"], owners, locate):
            if not says_sides(column(frame, name)):
                raise InputError(f"{doubt} If the codes hold, write them as 'left' or 'right'.")
            warn(doubt, ReliabilityWarning)
    return found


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
