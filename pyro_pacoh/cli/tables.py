"""Reading the table of a command in the encoding of a saved prior."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError
from ..tasks import Schema, Tasks
from ..tasks.columns import Column
from ..tasks.episodes import as_tasks, has_target
from ..tasks.files import Table, read_table
from ..tasks.levels import labels_of
from ..tasks.measures import REQUIRED
from ..tasks.missing import is_missing, report_dropped
from .arguments import reader_options


def task_columns(args: argparse.Namespace, schema: Schema) -> list[str]:
    return args.task or list(schema.task_columns) or ["task"]


def read_tasks(args: argparse.Namespace, schema: Schema, path: Path | None = None) -> Tasks:
    """A table in which every row has its targets: by default the command's own."""
    frame = _read(args, schema, path or args.table, optional=[]).values
    kept = _kept(args, schema, frame, np.ones(len(frame), bool))
    tasks = as_tasks(schema, frame.iloc[kept], task_columns(args, schema))
    return replace(tasks, rows=kept[tasks.rows], source_index=frame.index)


def read_episodes(
    args: argparse.Namespace, schema: Schema
) -> tuple[Table, pd.DataFrame, pd.DataFrame]:
    """The command's table, the rows that are context, and those that are to be predicted."""
    optional = [name for role, name in schema.measures if role not in REQUIRED]
    if args.context:  # then either table may describe the tasks
        optional += [*schema.covariate_columns, *(c.name for c in schema.pooled if c.per_task)]
    table = _read(args, schema, args.table, [*optional, *schema.y_columns])
    frame = table.values
    if args.context:
        context = _read(args, schema, args.context, optional).values
        context = context.iloc[_kept(args, schema, context, np.ones(len(context), bool))]
        return table, context, frame.iloc[_kept(args, schema, frame, np.zeros(len(frame), bool))]
    frame = frame.iloc[_kept(args, schema, frame, has_target(schema, frame))]
    known = has_target(schema, frame)
    return table, frame[known], frame[~known]


def _read(args: argparse.Namespace, schema: Schema, path: Path, optional: list[str]) -> Table:
    """The columns of `schema`. Of the `optional` ones, those that the file has."""
    if schema.image_shape:
        raise InputError("This prior takes images, which a table cannot hold. Use it from Python.")
    task, *others = task_columns(args, schema)
    kinds = dict.fromkeys([*others, *(c.name for c in schema.pooled)], "category")
    kinds |= {n: "category" if role == "censored" else "number" for role, n in schema.measures}
    kinds |= {c.name: _kind(c) for c in (*schema.inputs, *schema.covariates, *schema.targets)}
    if task in kinds and not others:
        raise InputError(f"The model uses the column {task!r}. Name the labels' with task=.")
    optional = [name for name in optional if name not in (task, *others, *schema.x_columns)]
    # "NA" and "." mark a gap, unless the training table had them as categories.
    columns = (*schema.inputs, *schema.covariates, *schema.targets, *schema.pooled)
    kinds |= {c.name: "label" for c in columns if "." in c.levels}
    as_typed = {task, *others, *(c.name for c in columns if "NA" in c.levels)}
    sides = dict(schema.measures).get("censored")
    censored = (schema.y_columns[0], sides) if sides else None
    table = read_table(path, task, kinds, optional, censored, **reader_options(args))
    values = table.values
    for name in values:
        if kinds.get(name) in ("category", "label") and name not in as_typed:
            values[name] = values[name].mask(values[name].isin(["NA"]))
    return table


def _kind(column: Column) -> str:
    if column.levels:
        return "boolean" if isinstance(column.levels[0], bool) else "category"
    return column.kind


def _kept(
    args: argparse.Namespace, schema: Schema, frame: pd.DataFrame, known: np.ndarray
) -> np.ndarray:
    """The positions of the rows to use. Only a `known` row needs its targets and their measures."""
    complete = np.ones(len(frame), bool)
    if args.drop_missing:
        spare = {name for role, name in schema.measures if role not in REQUIRED}
        spare = (spare | set(schema.y_columns)) - set(schema.x_columns)
        for name, values in frame.items():
            complete &= ~is_missing(values) | (~known & (name in spare))
    kept = np.flatnonzero(complete)
    if not len(kept):
        raise InputError("Every row has a missing value. Fill in the emptiest column.")
    if len(kept) < len(frame):
        report_dropped(labels_of(frame, task_columns(args, schema)), kept)
    return kept
