"""New data in whatever form a caller has them, as tasks and episodes of a fitted schema."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError, warn
from .arrays import as_frame, as_long_table, as_table
from .collection import Episodes, Task, Tasks
from .columns import is_anonymous
from .conforming import recoded
from .encoding import encode_table, require_descriptions
from .joining import aligned, with_points
from .levels import UNKNOWN, keys
from .missing import is_missing
from .names import Names, as_list, column, fold, has, holds, key, listing, match_all, matches, show
from .observations import Observations, concatenate, shifted
from .schema import Schema
from .single import encode_task
from .splitting import ragged_arange


def as_tasks(schema: Schema, data: Any, task: Names = None) -> Tasks:
    """`Tasks`, a `Task`, or a long table whose labels are in the columns `task`."""
    if isinstance(data, Tasks) and data.schema == schema:
        return data.conform(schema)
    return Tasks.of(_many(schema, data, task=task))


def as_task(schema: Schema, x: Any, y: Any = None, covariates: Any = None) -> Tasks:
    """One task: a `Task`, a table, a row or arrays."""
    return Tasks.of(_one(schema, x, y, covariates))


def paired_in(schema: Schema, contexts: Any, queries: Any) -> Episodes:
    """`paired` for any data that `as_tasks` takes. The queries need no targets."""
    known, asked = aligned(_many(schema, contexts), _many(schema, queries, True))
    return Episodes(Tasks.of(known), Tasks.of(asked, known))


def paired(contexts: Tasks, queries: Tasks) -> Episodes:
    """For each query its context, by label or else by position, and what both say of their task."""
    before = contexts.observations(), queries.observations()
    known, asked = aligned(*before)
    return Episodes(
        contexts if known is before[0] and not _has_linked_gaps(contexts) else Tasks.of(known),
        queries if asked is before[1] and not _has_linked_gaps(queries) else Tasks.of(asked, known),
    )


def _has_linked_gaps(tasks: Tasks) -> bool:
    """Whether rows that a split has taken away may have informed an imputed input."""
    imputer = tasks.schema.imputer
    return bool(imputer and imputer.within_tasks and tasks.extras["gaps"].any())


def with_queries(contexts: Tasks, queries: Any) -> Episodes:
    """`paired` for `Tasks`, a long table, or inputs for each task: in a list, or by label.

    Contexts that need no change are returned themselves.
    """
    before = contexts.observations()
    known, asked = aligned(before, _queries(before, queries))
    return Episodes(contexts if known is before else Tasks.of(known), Tasks.of(asked, known))


def extended(context: Tasks, x: Any, y: Any) -> Tasks:
    """One task with further points."""
    old = context.observations()
    new = _one(old.schema, x, y, after=old)
    if problem := _other_task(old, new):
        raise InputError(f"{problem}. Add only that task's rows, or adapt to these apart.")
    both = with_points(old, new)
    labels = new.labels if new.labelled and not old.labelled else old.labels
    return Tasks.of(replace(both, labels=labels, rows=np.arange(len(both.rows)), source_index=None))


class Asked(NamedTuple):
    """Episodes, the queries' index in the order of their rows, and which contexts were recalled."""

    episodes: Episodes
    rows: pd.Index
    is_recalled: np.ndarray


def episodes_of(
    schema: Schema, queries: Any, context: Any, task: Names, history: Tasks | None = None
) -> Asked:
    """What `Posterior.predict` is asked. A task without context has its rows in `history`."""
    tables = []
    if isinstance(queries, Task | Tasks):
        if context is None:
            raise InputError(
                "Every point of these tasks has a target. Pass context= too, such as the first "
                "part of tasks.split_points."
            )
        asked = _many(schema, queries, query=True)
        known, index = _many(schema, context, task=task), pd.Index(np.sort(asked.rows))
    else:
        frame = as_long_table(queries, schema.x_columns)
        if context is None:
            context, frame = _split(schema, frame)
        asked, index = _of_table(schema, frame, task, query=True), frame.index
        if isinstance(context, Task | Tasks):
            known = _many(schema, context)
        else:
            context = as_long_table(context, schema.x_columns)
            tables = [frame, *[context] * bool(len(context))]
            known = _of_table(schema, context, task, query=False)
    is_recalled = np.zeros(len(asked), bool)
    if history is not None and history.labelled and known.labelled and asked.labelled:
        known, is_recalled = _recalled(known, asked, history)
    if tables and not (len(asked) and is_recalled.all()):  # the history describes those
        require_descriptions(schema, *tables)
    return Asked(Episodes(*map(Tasks.of, aligned(known, asked, strict=True))), index, is_recalled)


def _recalled(
    contexts: Observations, queries: Observations, history: Tasks
) -> tuple[Observations, np.ndarray]:
    """The contexts with the history of the tasks that have none, and a mask of those queries."""
    given, asked = keys(contexts.labels), keys(queries.labels)
    is_recalled = ~asked.isin(given[contexts.sizes > 0])
    if not is_recalled.any() or (earlier := keys(history.labels)).has_duplicates:
        return contexts, np.zeros(len(asked), bool)
    positions = earlier.get_indexer(asked)
    if not (is_recalled := is_recalled & (positions >= 0)).any():
        return contexts, is_recalled
    found = history[positions[is_recalled]].observations()
    own, theirs = found.covariates, queries.covariates[is_recalled]
    if (differs := (np.abs(own - theirs) > 1e-9 * np.abs(own)).any(1)).any():
        warn(
            f"{listing(found.labels[differs], 5)} had other covariates in the training table, so "
            "they are predicted as new tasks. If they are not new, pass their rows as context=."
        )
        found, is_recalled[is_recalled] = found.select(np.flatnonzero(~differs)), ~differs
    others = contexts.select(np.flatnonzero(~given.isin(asked[is_recalled])))
    return concatenate([others, found]), is_recalled


def has_target(schema: Schema, frame: pd.DataFrame) -> np.ndarray:
    """Which rows give a value for any target."""
    known = np.zeros(len(frame), bool)
    for name in schema.y_columns:
        if has(frame, name):
            values = column(frame, name)
            known |= ~is_missing(values) | values.isin([np.inf, -np.inf]).to_numpy()
    return known


def _many(schema: Schema, data: Any, query: bool = False, task: Names = None) -> Observations:
    if isinstance(data, Task):
        return _one(schema, data, query=query)
    if isinstance(data, Tasks):
        return _conformed(data.observations(), schema, query)
    if isinstance(data, list | tuple) and data and all(isinstance(t, Task) for t in data):
        return concatenate([_one(schema, each, query=query) for each in data])
    if not isinstance(data, pd.Series) and as_frame(data, "the table") is None:
        raise InputError(
            f"Expected Tasks or a DataFrame, not {type(data).__name__}. Make Tasks with "
            "Tasks.from_frame, Tasks.read or Tasks.from_arrays."
        )
    frame = as_long_table(data, schema.x_columns)
    if not query:
        require_descriptions(schema, frame)
    return _of_table(schema, frame, task, query)


def _one(
    schema: Schema,
    x: Any,
    y: Any = None,
    covariates: Any = None,
    *,
    query: bool = False,
    after: Observations | None = None,
) -> Observations:
    if not isinstance(x, Task | Tasks):
        return encode_task(schema, x, y, covariates, query=query, after=after)
    if y is not None or covariates is not None:
        raise InputError("A task brings its own targets and covariates. Pass it alone.")
    if isinstance(x, Task) and x.source is None:
        return encode_task(schema, x.x, x.y, x.covariates, query=query, after=after)
    one = _conformed(x.observations(), schema, query)
    if len(one) != 1:
        raise InputError(f"These are {len(one)} tasks. Give one, or use adapt_many.")
    return one


def _conformed(observed: Observations, schema: Schema, query: bool) -> Observations:
    if observed.schema != schema:
        warn_of_unused(observed.schema, schema)
    return recoded(observed, schema, query)


def _queries(contexts: Observations, queries: Any) -> Observations:
    schema = contexts.schema
    if isinstance(queries, Task | Tasks):
        return _placed(_many(schema, queries, query=True), contexts)
    if isinstance(queries, Mapping | pd.Series) and len(queries) and contexts.labelled:
        labels, entries = zip(*queries.items(), strict=True)
        positions = {key(label): i for i, label in enumerate(contexts.labels)}
        if set(map(key, labels)) <= positions.keys() - set(schema.names):
            chosen = contexts.select(np.array([positions[key(label)] for label in labels]))
            return replace(_one_each(chosen, entries), labelled=True)
    one_each = isinstance(queries, list | tuple | pd.Series) and len(queries) == len(contexts)
    if not one_each and as_table(queries, schema.x_columns, "the queries") is not None:
        asked = _many(schema, queries, query=True)
        if (np.diff(asked.rows) < 0).any():
            raise InputError(
                "A prediction lists its points task by task, but this table's tasks are "
                "interleaved. Sort it by task, or use posterior.predict, which keeps any order."
            )
        return asked
    return _one_each(contexts, list(queries))


def _one_each(contexts: Observations, entries: Sequence[Any]) -> Observations:
    if len(entries) != len(contexts):
        raise InputError(
            f"There are {len(contexts)} contexts, but queries for {len(entries)} tasks. Give one "
            "set of inputs for each, in the same order; a set may be empty."
        )
    if _are_alike_arrays(entries) and not contexts.schema.since_start:
        with suppress(InputError):  # which is raised again below, with the row in its own task
            return _read_together(contexts, entries)
    parts = []
    for position, entry in enumerate(entries):
        context = contexts.select(np.array([position])) if len(contexts) > 1 else contexts
        part = _one(contexts.schema, entry, query=True, after=context)
        parts.append(_placed(part, context) if isinstance(entry, Tasks) else part)
        if problem := _other_task(context, parts[-1]):
            warn(f"{problem}. Adapt to their own task, or use posterior.predict for many tasks.")
    return (
        replace(concatenate(parts), labels=contexts.labels, labelled=False) if parts else contexts
    )


def _are_alike_arrays(entries: Sequence[Any]) -> bool:
    if len(entries) < 2 or any(type(each) not in (np.ndarray, Tensor) for each in entries):
        return False
    kinds = {(each.dtype, each.ndim, each.shape[1:]) for each in entries}
    return len(kinds) == 1 and entries[0].ndim > 0


def _read_together(contexts: Observations, entries: Sequence[Any]) -> Observations:
    """Arrays name no task and no start, so they can be read as one and then cut apart."""
    x = torch.cat(list(entries)) if isinstance(entries[0], Tensor) else np.concatenate(entries)
    whole = _one(contexts.schema, x, query=True, after=contexts)
    sizes = np.array([len(each) for each in entries])
    tasks = whole.take(np.arange(len(x)), sizes, np.zeros(len(sizes), int))
    return replace(tasks, labels=contexts.labels, rows=ragged_arange(sizes), source_index=None)


def warn_of_unused(own: Schema, schema: Schema) -> None:
    """Warn of columns that tasks were built with, but that a model of `schema` does not use."""
    parts = [own.covariates, own.pooled, own.inputs, own.targets]
    fitted = [schema.covariates, schema.pooled, schema.inputs, schema.targets]
    unused = [
        c.name
        for columns, others in zip(parts, fitted, strict=True)
        if not others or not (is_anonymous(columns) or is_anonymous(others))
        for c, found in zip(
            columns, match_all([c.name for c in columns], schema.names), strict=True
        )
        if not found
    ]
    if unused:
        warn(
            f"The training tasks had no column {listing(unused)}, so it is not used. Build these "
            "tasks without it, or fit again with it."
        )


def _of_table(schema: Schema, frame: pd.DataFrame, task: Names, query: bool) -> Observations:
    names: Sequence[str] = [str(name) for name in as_list(task)] or schema.task_columns or ["task"]
    if not len(frame):
        frame = pd.DataFrame(columns=list(dict.fromkeys([*names, *schema.names])))
    for name in names:
        try:
            column(frame, name)
        except InputError as error:
            raise InputError(
                f"{error} It says which task a row is of. Add it, name another with task= in "
                "posterior.predict, or use adapt for a single task."
            ) from None
    return encode_table(schema, frame, names, query)


def _split(schema: Schema, frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table's rows that have a target, and the others."""
    known = has_target(schema, frame)
    if len(frame) and known.all():
        raise InputError(
            f"Every row has a value in {listing(schema.y_columns)}, so none is left to predict. "
            "Add rows with an empty target, or pass the rows to predict and context= apart."
        )
    if not holds(frame, schema.y_columns):
        others = {fold(name): name for name in frame if not matches(name, schema.names)}
        for target in map(fold, schema.y_columns):
            alike = difflib.get_close_matches(target, others, 1, 0.7)
            alike += [name for name in others if target in name.replace("_", " ").split()]
            if alike and not has(frame, target):
                warn(
                    f"There is no column {target!r}, so no row is context. If "
                    f"{show(others[alike[0]])} is the target, rename it."
                )
    return frame[known], frame[~known]


def _placed(queries: Observations, contexts: Observations) -> Observations:
    """Queries that are of no task, as from `Tasks.at`, made those of the contexts' tasks."""
    if len(queries) != len(contexts) or any(label is not None for label in queries.labels):
        return queries
    own, starts = contexts.task_levels[queries.owners], np.nan_to_num(contexts.starts)
    return replace(
        queries,
        x=shifted(queries.schema, queries.x, starts[queries.owners]),
        levels=np.where(own != UNKNOWN, own, queries.levels),
        covariates=contexts.covariates,
        starts=starts,
    )


def _other_task(context: Observations, rows: Observations) -> str | None:
    own, theirs = context.labels[0], rows.labels[0]
    if context.labelled and rows.labelled and len(rows.rows) and key(own) != key(theirs):
        return f"These rows are of task {show(theirs)}, but the context is of task {show(own)}"
    return None
