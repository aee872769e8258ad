"""Learning a schema from a long table."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ..errors import InputError
from .columns import Column
from .encoding import Fields, as_long_table, many_tasks
from .levels import group, labels_of, learn_pooled
from .measures import informative_rows
from .missing import complete_rows, report_dropped
from .names import Locator, column, listing, locator
from .roles import Roles
from .schema import Schema


def fields_from_frame(table: Any, roles: Roles, drop_missing: bool, keep_missing: bool) -> Fields:
    """Learn the encodings of a long table, and apply them."""
    whole = as_long_table(table, tuple(roles.task))
    if not len(whole):
        raise InputError("The table has no rows. Give one row for each point of each task.")
    roles = roles.respelled(lambda name: column(whole, name).name)
    columns = {name: column(whole, name).array for name in roles.names}
    frame = pd.DataFrame(columns, index=whole.index, copy=False)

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
    fields = many_tasks(_learn_schema(frame, roles, keep_missing), frame)
    return fields | {"rows": rows[kept][fields["rows"]], "source_index": whole.index}


def learn_columns(
    frame: pd.DataFrame, names: Sequence[str], locate: Locator, target: bool = False
) -> tuple[Column, ...]:
    """An encoding for each of the named columns."""
    columns = tuple(Column.learn(name, column(frame, name), locate, target) for name in names)
    if len(columns) > 1 and (classes := [c.name for c in columns if c.kind == "class"]):
        raise InputError(
            f"The target {classes[0]!r} holds classes, so it must be the only target. Fit it "
            "apart from the others."
        )
    return columns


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
        pooled = tuple(learn_pooled(name, frame[name], owners) for name in roles.pooled)
    return Schema(
        tuple(replace(c, since_start=c.name in roles.since_start) for c in inputs),
        learn_columns(frame, roles.y, locate, target=True),
        covariates,
        ", ".join(roles.task),
        measures=tuple(roles.measures.items()),
        pooled=pooled,
        keep_missing=keep_missing,
        key_columns=tuple(roles.task) if len(roles.task) > 1 else (),
    )
