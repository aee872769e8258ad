"""One task from arrays, a table or a row, with covariates that may be given apart."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..errors import InputError, warn
from .arrays import as_array, as_frame, as_table
from .columns import is_anonymous, spans
from .encoding import assemble, no_columns, no_covariates, read_covariates, require_descriptions
from .levels import UNKNOWN, UNNAMED, encode_levels, group
from .measures import NEUTRAL, informative_rows
from .missing import is_missing
from .names import Locator, column, has, holds, key, listing, locator, matches
from .observations import Observations, shifted
from .schema import Schema, encode


def encode_task(
    schema: Schema,
    x: Any,
    y: Any = None,
    covariates: Any = None,
    *,
    query: bool = False,
    after: Observations | None = None,
) -> Observations:
    """One task, from arrays or a table.

    Args:
        query: it needs no targets.
        after: the task's earlier points, which have its covariates and its start.
    """
    if _is_reordered(x, y):
        raise InputError("x and y have the same rows in another order. Pass y.loc[x.index].")
    x = _unless_numbered_row(schema, x)
    table = as_table(x, schema.x_columns or schema.y_columns, "x", schema.y_columns)
    if table is not None and not query and len(table):
        kept = informative_rows(table, dict(schema.measures), schema.y_columns if y is None else ())
        if len(kept) < len(table):
            return _encode_rows(kept, schema, table, y, covariates, after)
    named = schema.task_columns * holds(table, schema.task_columns)
    locate = None if table is None else locator(table, named)
    inputs = schema.encode_x(x if table is None else table, locate, schema.keep_missing).numpy()
    targets = None if query else _targets(schema, y, table, len(inputs), locate)
    frame = _other_columns(schema, table, x, y, len(inputs))
    locate = locate or locator(frame)

    given = _label(schema, frame, locate, query, after)
    if len(frame) and covariates is None and after is None:
        require_descriptions(schema, frame)
    described = None if covariates is None else _description(schema, covariates)
    if described is None and schema.covariates and after is None and not len(frame):
        raise no_covariates(schema)
    labels = np.array([None if query else 0]) if given is None else given
    task = assemble(schema, inputs, targets, np.zeros(len(inputs), int), labels, frame, locate)
    task = replace(task, labelled=given is not None, source_index=frame.index)
    if described is not None:
        task = _described(task, described, frame)
    if schema.since_start and table is None and _counts_from_start(schema, x, len(inputs)):
        starts = np.zeros_like(task.starts) if after is None else np.nan_to_num(after.starts[:1])
        task = replace(task, x=shifted(schema, task.x, starts), starts=starts)
    return task


def _encode_rows(
    kept: np.ndarray,
    schema: Schema,
    table: pd.DataFrame,
    y: Any,
    covariates: Any,
    after: Observations | None,
) -> Observations:
    """`encode_task` for just the `kept` rows."""
    if y is not None:
        if len(y) != len(table):
            raise InputError(
                f"There are {len(y)} targets for {len(table)} rows of x. Give one a row."
            )
        y = y.iloc[kept] if isinstance(y, pd.Series | pd.DataFrame) else as_array(y, "y")[kept]
    if not len(kept) and covariates is None and schema.covariates and after is None:
        covariates = table
    task = encode_task(schema, table.iloc[kept], y, covariates, after=after)
    return replace(task, rows=kept[task.rows], source_index=table.index)


def encode_grid(schema: Schema, x: Any, covariates: Any) -> Observations:
    """See `Tasks.at`."""
    inputs = schema.encode_x(x).numpy()
    count, pooled = len(inputs), len(schema.pooled)
    described = np.zeros(schema.n_covariates) if covariates is None else covariates
    return Observations(
        schema=schema,
        x=inputs,
        y=np.zeros((count, *schema.y_shape)),
        measures={role: np.full(count, NEUTRAL[role]) for role, _ in schema.measures},
        levels=np.full((count, pooled), UNNAMED),
        rows=np.arange(count),
        sizes=np.array([count]),
        labels=np.array([None]),
        covariates=as_array(described, "covariates").astype(np.float64)[None],
        task_levels=np.full((1, pooled), UNKNOWN),
        starts=np.zeros((1, len(schema.since_start))),
        sources={},
        unseen={},
        labelled=False,
        source_index=None,
    )


def _label(
    schema: Schema, frame: pd.DataFrame, locate: Locator, query: bool, after: Observations | None
) -> np.ndarray | None:
    """The one label that the rows give, in an array, if they give one."""
    if not len(frame) or not (task := [name for name in schema.task_columns if has(frame, name)]):
        return None
    named = ~np.any([is_missing(column(frame, name)) for name in task], axis=0)
    _, labels = group(frame if named.all() else frame[named], task, locate)
    if len(labels) > 1 and not query:
        raise InputError(
            f"The table holds {len(labels)} values of {listing(task)}. Give one task's rows, "
            "or use posterior.predict or adapt_many for several."
        )
    if len(labels) > 1 and after is not None and len(after.rows):
        warn(
            f"The rows are of several values of {listing(schema.task_columns)}, but all are "
            "predicted from one task's context. For many tasks, use posterior.predict."
        )
    return labels if len(labels) == 1 and len(task) == len(schema.task_columns) else None


def _targets(
    schema: Schema, y: Any, table: pd.DataFrame | None, count: int, locate: Locator | None
) -> np.ndarray:
    if y is None and count:
        if not holds(table, schema.y_columns):
            raise InputError(
                f"There are {count} inputs but no targets. Pass y, or a table that also holds "
                f"{listing(schema.y_columns)}."
            )
        return schema.encode_y(table, locate, schema.keep_missing).numpy()
    targets = schema.encode_y(y, None, schema.keep_missing).numpy()
    if len(targets) != count:
        raise InputError(f"There are {len(targets)} targets for {count} rows of x. Give one a row.")
    return targets


def _other_columns(
    schema: Schema, table: pd.DataFrame | None, x: Any, y: Any, count: int
) -> pd.DataFrame:
    """Where to look for labels, covariates and measures: in x and in y, with their indices."""
    given = [x if table is None else table, y]
    frames = [
        part.index.to_frame().iloc[:, :0] if isinstance(part, pd.Series) else part for part in given
    ]
    frames = [part for part in frames if isinstance(part, pd.DataFrame) and len(part) == count]
    for name in schema.task_columns if len(frames) > 1 else ():
        labels = [set(map(key, column(f, name).unique())) for f in frames if has(f, name)]
        if len(labels) > 1 and labels[0] != labels[1]:
            raise InputError(f"x and y differ in {name!r}. Give both the same rows of one task.")
    described = (c.name for c in (*schema.covariates, *schema.pooled))
    wanted = (*schema.task_columns, *described, *(name for _, name in schema.measures))
    columns = {
        name: column(frame, name).array
        for frame in reversed(frames)
        for name in wanted
        if name not in schema.y_columns and has(frame, name)
    }
    return pd.DataFrame(columns, frames[0].index, copy=False) if frames else no_columns(count)


def _description(schema: Schema, covariates: Any) -> pd.DataFrame | np.ndarray | None:
    """The argument `covariates` as a table, or as encoded rows if it has no names."""
    names = (*schema.covariate_columns, *(c.name for c in schema.pooled if c.per_task))
    frame = as_frame(covariates, "covariates")
    if isinstance(covariates, pd.Series) and any(matches(n, covariates.index) for n in names):
        frame = pd.DataFrame([covariates.tolist()], columns=covariates.index)
    values = np.atleast_2d(as_array(covariates, "covariates")) if frame is None else frame
    if not values.size:
        return None
    if not names:
        raise InputError("The training tasks had no covariates. Leave out covariates=.")
    with_levels = values.shape[1] == len(names) > len(schema.covariates)
    if frame is None and with_levels and not isinstance(covariates, torch.Tensor):
        return pd.DataFrame(values, columns=list(names)).infer_objects()
    if frame is None or (is_anonymous(schema.covariates) and not holds(frame, names)):
        return encode(schema.covariates, values, "covariates", None, schema.keep_missing)
    if isinstance(covariates, Mapping) and (
        unused := [name for name in covariates if not matches(name, schema.names)]
    ):
        warn(f"The training tasks had no covariate {listing(unused)}. Leave it out.")
    return frame


def _described(
    task: Observations, described: pd.DataFrame | np.ndarray, rows: pd.DataFrame
) -> Observations:
    """One task with the covariates, and pooled levels, that were passed apart."""
    schema, owners = task.schema, np.zeros(len(described), int)
    task_levels, unseen = task.task_levels.copy(), dict(task.unseen)
    if isinstance(described, pd.DataFrame):
        for c in schema.covariates:
            if not has(described, c.name) and not has(rows, c.name):
                raise no_covariates(schema, c.name)
        given = read_covariates(schema, described, owners, 1, locator(described))
        for i, c in enumerate(schema.pooled):
            if c.per_task and has(described, c.name):
                levels = encode_levels(c, column(described, c.name), unseen)
                own = task.levels[:, i]
                if len({*levels, *own} - {UNKNOWN}) > 1:
                    raise InputError(
                        f"covariates= and the rows give several levels of {c.name!r}. Give one."
                    )
                task_levels[0, i] = max(levels.max(), own.max(initial=UNKNOWN))
    else:
        given = described[:1]
        if not np.array_equal(described, given[owners], equal_nan=True):
            raise InputError("covariates= has rows that differ. Give one task's values.")
    own = task.covariates
    for c, span in spans(schema.covariates):
        if (np.abs(given - own)[:, span] > 0).any():
            warn(
                f"covariates= and the table differ in {c.name!r}, and the table's value is not "
                "used. Give it in only one of them."
            )
    covariates = np.where(np.isnan(given), own, given)
    return replace(task, covariates=covariates, task_levels=task_levels, unseen=unseen)


def _unless_numbered_row(schema: Schema, x: Any) -> Any:
    """A row of a table whose columns have numbers for names, which looks much like a column."""
    if not isinstance(x, pd.Series) or x.name is None or not all(map(str.isdigit, schema.names)):
        return x
    if x.index.inferred_type != "integer" or not set(schema.x_columns) <= set(map(str, x.index)):
        return x
    if (str(x.name),) != schema.x_columns:
        return pd.DataFrame([x.tolist()], [x.name], x.index)
    if set(map(str, x.index)) == set(schema.names):
        warn(
            f"This Series is read as column {x.name}, though it could be row {x.name}. Pass a "
            "DataFrame instead."
        )
    return x


def _counts_from_start(schema: Schema, x: Any, count: int) -> bool:
    """Whether an array holds times as `Task.x` does, and not as the table did."""
    if not count:
        return False
    if isinstance(x, torch.Tensor):
        return x.is_floating_point()
    dated = any(c.since_start and c.kind != "number" for c in schema.inputs)
    return dated and as_array(x, "x").dtype.kind in "iuf"


def _is_reordered(x: Any, y: Any) -> bool:
    if not all(isinstance(part, pd.Series | pd.DataFrame) for part in (x, y)):
        return False
    return len(x) == len(y) and not x.index.equals(y.index) and bool(y.index.isin(x.index).all())
