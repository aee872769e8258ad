"""Putting observations together: more tasks, more points of a task, or a context and its query."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from .columns import Column, spans
from .conforming import recoded
from .levels import UNKNOWN, keys
from .names import fold, key, listing, match_all, misspelling, plain, positions_by_key, show
from .observations import Observations, concatenate
from .schema import Schema


def join(first: Observations, second: Observations, merge: bool) -> Observations:
    """See `Tasks.join`."""
    schema = _common_schema(first, second)
    second = replace(second, rows=second.rows + first.rows.max(initial=-1) + 1)
    both = concatenate([recoded(first, schema), recoded(second, schema)])
    if not (first.labelled or second.labelled or merge):
        return replace(both, labels=np.arange(len(both)))
    if not (again := keys(both.labels).duplicated()).any():
        return both
    if not merge:
        raise InputError(
            f"Both sets have the tasks {listing(both.labels[again])}. If their points belong "
            "together, use join with merge=True. If not, give them different labels."
        )
    return _merged(both, pd.factorize(keys(both.labels))[0])


def with_points(first: Observations, second: Observations) -> Observations:
    """See `Tasks.with_points`."""
    if len(first) != len(second):
        raise InputError(f"There are {len(first)} tasks, but points for {len(second)}.")
    both = concatenate([first, recoded(second, first.schema)])
    return _merged(both, np.tile(np.arange(len(first)), 2))


def aligned(
    contexts: Observations, queries: Observations, strict: bool = False
) -> tuple[Observations, Observations]:
    """For each query its context, both with all that either says of their task.

    They are matched by label if both have labels, and else by position. A part that needs no
    change is returned itself. A covariate on which they differ is refused if `strict`.
    """
    if contexts.labelled and queries.labelled:
        contexts = _by_label(contexts, queries)
    else:
        _check_positions(contexts, queries)
    if conflict := _contradiction(contexts, queries):
        if strict:
            raise InputError(f"{conflict}. Give a task's context and queries the same value.")
        warn(f"{conflict}, which is not used. Adapt anew with the value that you mean.")
        queries = replace(queries, covariates=contexts.covariates)
    contexts = _described_by(contexts, queries)
    return contexts, _described_by(queries, contexts)


def _merged(tasks: Observations, into: np.ndarray) -> Observations:
    """Tasks of which those with the same number in `into`, at most two, become one."""
    first = np.unique(into, return_index=True)[1]
    last = len(into) - 1 - np.unique(into[::-1], return_index=True)[1]
    owners, others = into[tasks.owners], tasks.emptied(last)
    whole = tasks.take(
        np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(first)), first
    )
    if conflict := _contradiction(whole, others):
        raise InputError(f"{conflict}. A covariate describes a whole task, so give it one value.")
    return _described_by(whole, others)


def _described_by(tasks: Observations, others: Observations) -> Observations:
    """Tasks with what the `others` at their positions add; themselves, if that is nothing."""
    own = tasks.covariates, tasks.task_levels, tasks.starts
    if not any(part.size for part in own):
        return tasks
    covariates, levels, starts = new = (
        np.where(np.isnan(tasks.covariates), others.covariates, tasks.covariates),
        np.where(tasks.task_levels == UNKNOWN, others.task_levels, tasks.task_levels),
        np.fmin(tasks.starts, others.starts),
    )
    if all(np.array_equal(*pair, equal_nan=True) for pair in zip(own, new, strict=True)):
        return tasks
    return replace(tasks, covariates=covariates, task_levels=levels, starts=starts)


def _contradiction(tasks: Observations, others: Observations) -> str | None:
    """The first covariate in which tasks differ from the `others`, as a sentence."""
    own, theirs = tasks.covariates, others.covariates
    for task, feature in np.argwhere(np.abs(own - theirs) > 1e-9 * np.abs(own))[:1]:
        c, span = next((c, s) for c, s in spans(tasks.schema.covariates) if feature < s.stop)
        one, other = (show(c.decode(part[[task], span])[0]) for part in (own, theirs))
        who = tasks.name_task(task)
        return f"The covariate {c.name!r} of {who} is {one}, but its further rows say {other}"
    return None


def _by_label(contexts: Observations, queries: Observations) -> Observations:
    if contexts.labels.tolist() == queries.labels.tolist():
        return contexts
    own, theirs = keys(contexts.labels), keys(queries.labels)
    if own.has_duplicates:
        twice = contexts.labels[own.duplicated().argmax()]
        raise InputError(f"Two contexts have the label {show(twice)}. Give each task one.")
    found = own.get_indexer(theirs)
    alone = found < 0
    _warn_of_strangers(contexts.labels[~own.isin(theirs)], queries.labels[alone], not alone.all())
    if not alone.any():
        return contexts if own.equals(theirs) else contexts.select(found)
    each = np.arange(len(queries))
    both = concatenate([contexts, queries.emptied(each)])
    return both.select(np.where(alone, len(own) + each, found))


def _warn_of_strangers(unused: np.ndarray, alone: np.ndarray, any_match: bool) -> None:
    """Queries may lack a context, but not because their label is spelled another way."""
    if not len(unused) or not len(alone):
        return
    if alike := misspelling(alone, unused):
        warn(
            f"The queries of {show(alike[0])} have no context, though there is one of "
            f"{show(alike[1])}. If they are one task, spell them alike."
        )
    elif not any_match:
        warn(
            f"No context has the label of a query, so the prior alone predicts. The contexts are "
            f"of {listing(unused, 3)}, and the queries of {listing(alone, 3)}. Label them alike."
        )


def _check_positions(contexts: Observations, queries: Observations) -> None:
    if len(contexts) != len(queries):
        raise InputError(
            f"There are {len(contexts)} contexts, but queries for {len(queries)} tasks. Give one "
            "set of inputs for each, in the same order; a set may be empty."
        )
    if len(contexts) == 1:
        return
    own, theirs = (pd.Index(part.labels, tupleize_cols=False) for part in (contexts, queries))
    if not own.equals(theirs) and (astray := (own != theirs) & theirs.isin(own)).any():
        place = int(astray.argmax())
        raise InputError(
            f"At position {place} the context is of task {plain(own[place])!r}, but the query "
            f"is of task {plain(theirs[place])!r}. Put both in one order."
        )


def _common_schema(first: Observations, second: Observations) -> Schema:
    """The first's schema, with the second's further levels after its own."""
    own, other = first.schema, second.schema
    if own == other and not first.unseen and not second.unseen:
        return own
    if (ours := _parts(own)) != (theirs := _parts(other)):
        part = next(part for part in ours if ours[part] != theirs[part])
        raise InputError(
            f"These tasks have {listing(ours[part])} as {part}, but the others have "
            f"{listing(theirs[part])}. Build both with the same columns."
        )
    return replace(
        own,
        inputs=_extended(own.inputs, other.inputs),
        targets=_extended(own.targets, other.targets),
        covariates=_extended(own.covariates, other.covariates),
        pooled=_extended(_extended(own.pooled, _pooled_in(first)), _pooled_in(second)),
        keep_missing=own.keep_missing or other.keep_missing,
    )


def _parts(schema: Schema) -> dict[str, list[str]]:
    columns = {"x": schema.inputs, "y": schema.targets, "covariates": schema.covariates}
    columns["pooled"] = schema.pooled
    names = {part: sorted(fold(c.name) for c in each) for part, each in columns.items()}
    return names | {"measures": [role for role, _ in schema.measures]}


def _pooled_in(tasks: Observations) -> tuple[Column, ...]:
    """The pooled columns, with the levels that the tasks hold beyond their schema."""
    columns = []
    for i, c in enumerate(tasks.schema.pooled):
        held = np.unique(tasks.levels[:, i]).tolist()
        new = [tasks.unseen[index] for index in held if index in tasks.unseen]
        columns.append(replace(c, levels=(*c.levels, *new)))
    return tuple(columns)


def _extended(columns: tuple[Column, ...], others: tuple[Column, ...]) -> tuple[Column, ...]:
    def extend(c: Column, other: Column) -> Column:
        known = positions_by_key(c.levels)
        new = [level for level in other.levels if key(level) not in known]
        if not c.levels or not new:
            return replace(c, per_task=c.per_task and other.per_task)
        if not c.ordered:
            return replace(c, levels=(*c.levels, *new), per_task=c.per_task and other.per_task)
        if other.ordered and [known[k] for k in map(key, other.levels) if k in known] == list(
            range(len(c.levels))
        ):
            return other
        raise InputError(
            f"The classes {listing(new)} have no place in the order {listing(c.levels)}. Give "
            f"{c.name!r} the same ordered categories in both tables."
        )

    found = match_all([c.name for c in columns], [other.name for other in others])
    return tuple(extend(c, others[at[0]]) for c, at in zip(columns, found, strict=True))
