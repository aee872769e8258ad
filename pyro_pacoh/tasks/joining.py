"""Putting tasks together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from ..errors import InputError
from .columns import Column, spans
from .conforming import recoded
from .filling import filled, learned, own_levels, starts_of, timed_features, unfilled
from .levels import UNKNOWN, keys
from .names import fold, key, listing, matches, positions_by_key, show
from .schema import Schema

if TYPE_CHECKING:
    from .collection import Tasks


def join(first: "Tasks", second: "Tasks", merge: bool) -> "Tasks":
    """See `Tasks.join`."""
    schema = _common_schema(first, second)
    second = replace(second, rows=second.rows + first.rows.max(initial=-1) + 1)
    both = stacked([recoded(unfilled(tasks), schema) for tasks in (first, second)])
    if not (first.labelled or second.labelled or merge):
        both = replace(both, labels=np.arange(len(both)))
    elif (again := keys(both.labels).duplicated()).any():
        if not merge:
            raise InputError(
                f"Both sets have the tasks {listing(both.labels[again])}. If their points belong "
                "together, use join with merge=True. If not, give them different labels."
            )
        both = merged(both, pd.factorize(keys(both.labels))[0])
    return learned(both)


def with_points(first: "Tasks", second: "Tasks") -> "Tasks":
    """See `Tasks.with_points`."""
    if len(first) != len(second):
        raise InputError(f"There are {len(first)} tasks, but points for {len(second)}.")
    both = stacked([unfilled(first), recoded(unfilled(second), first.schema)])
    both = merged(both, np.tile(np.arange(len(first)), 2))
    return learned(both) if first.own_imputer else filled(both)


def stacked(parts: Sequence["Tasks"]) -> "Tasks":
    """Tasks of one schema, one after the other."""
    if len(parts) == 1:
        return parts[0]
    first = parts[0]
    labels = [part.labels for part in parts]
    if len({each.dtype for each in labels}) > 1:
        labels = [pd.Series(each).astype(object).to_numpy() for each in labels]
    own = [_task_extras(part) for part in parts]
    shapes = [{(name, values.shape[1:]) for name, values in each.items()} for each in own]
    common = sorted(name for name, _ in set.intersection(*shapes))
    return first.from_flat(
        torch.cat([part.x[:] for part in parts]),
        torch.cat([part.y for part in parts]),
        np.concatenate([part.sizes for part in parts]),
        first.schema,
        labels=np.concatenate(labels),
        covariates=torch.cat([part.covariates for part in parts]),
        rows=np.concatenate([part.rows for part in parts]),
        extras={name: torch.cat([part.extras[name] for part in parts]) for name in first.extras},
        task_extras={name: torch.cat([each[name] for each in own]) for name in common},
        unseen={index: level for part in parts for index, level in part.unseen.items()},
        labelled=any(part.labelled for part in parts),
        source_index=None if any(len(part.rows) for part in parts[1:]) else first.source_index,
    )


def merged(tasks: "Tasks", into: np.ndarray) -> "Tasks":
    """Unfilled tasks of which those with the same number in `into`, at most two, become one."""
    first = np.unique(into, return_index=True)[1]
    last = len(into) - 1 - np.unique(into[::-1], return_index=True)[1]
    empty = tasks.select_points(np.zeros(len(tasks.rows), bool))
    empty = replace(empty, task_extras=_task_extras(tasks))
    if conflict := contradiction(empty[first], empty[last]):
        raise InputError(f"{conflict}. A covariate describes a whole task, so give it one value.")
    described = described_by(empty[first], empty[last])
    owners = into[tasks.owners]
    whole = tasks.take(
        np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(first)), first
    )
    return replace(whole, covariates=described.covariates, task_extras=described.task_extras)


def described_by(tasks: "Tasks", others: "Tasks") -> "Tasks":
    """Unfilled tasks with what the `others` at their positions add; themselves, if nothing."""
    gained = tasks.covariates.isnan() & ~others.covariates.isnan()
    own, theirs = _task_extras(tasks), _task_extras(others)
    new = dict(own)
    if "levels" in own:
        new["levels"] = own["levels"].where(own["levels"] != UNKNOWN, theirs["levels"])
    if "starts" in own:
        new["starts"] = own["starts"].fmin(theirs["starts"])
    same = (np.array_equal(new[name], own[name], equal_nan=True) for name in own)
    if not gained.any() and all(same):
        return tasks
    covariates = others.covariates.where(gained, tasks.covariates)
    return replace(tasks, covariates=covariates, task_extras=new)


def contradiction(tasks: "Tasks", others: "Tasks") -> str | None:
    """The first covariate in which unfilled tasks differ from the `others`, as a sentence."""
    own, theirs = tasks.covariates.numpy(), others.covariates.numpy()
    for task, feature in np.argwhere(np.abs(own - theirs) > 1e-9 * np.abs(own))[:1]:
        c, span = next((c, s) for c, s in spans(tasks.schema.covariates) if feature < s.stop)
        one, other = (show(c.decode(part[[task], span])[0]) for part in (own, theirs))
        who = f"task {show(tasks.labels[task])}" if tasks.labelled else "the task"
        return f"The covariate {c.name!r} of {who} is {one}, but its further rows say {other}"
    return None


def _task_extras(tasks: "Tasks") -> dict[str, torch.Tensor]:
    extras = dict(tasks.task_extras)
    if tasks.schema.pooled:
        extras["levels"] = own_levels(tasks)
    if timed_features(tasks.schema):
        extras["starts"] = starts_of(tasks)
    return extras


def _common_schema(first: "Tasks", second: "Tasks") -> Schema:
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


def _pooled_in(tasks: "Tasks") -> tuple[Column, ...]:
    """The pooled columns, with the levels that the tasks hold beyond their schema."""
    columns = []
    for i, c in enumerate(tasks.schema.pooled):
        held = tasks.extras["levels"][:, i].unique().tolist()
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

    names = [other.name for other in others]
    return tuple(extend(c, others[matches(c.name, names)[0]]) for c in columns)
