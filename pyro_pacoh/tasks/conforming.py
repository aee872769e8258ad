"""Tasks back in their table's values, and from there in another schema's encoding."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError
from .columns import Column, decode_columns, is_anonymous
from .filling import filled, imputed_anew, own_levels, unfilled
from .levels import UNKNOWN, decode_levels, encode_levels, task_levels
from .measures import NEUTRAL, REQUIRED, SIDES, report_absent
from .names import column, has, listing, matches, show
from .schema import Schema, encode

if TYPE_CHECKING:
    from .collection import Tasks


def conform(tasks: "Tasks", schema: Schema) -> "Tasks":
    """See `Tasks.conform`."""
    if tasks.schema == schema:
        return replace(tasks, own_imputer=False) if tasks.own_imputer else tasks
    if replace(tasks.schema, imputer=schema.imputer) == schema:
        return imputed_anew(tasks, schema.imputer)
    return filled(recoded(unfilled(tasks), schema))


def recoded(tasks: "Tasks", schema: Schema, query: bool = False) -> "Tasks":
    """`conform` for unfilled tasks. A `query` needs no covariates, nor optional measures."""
    own, gaps = tasks.schema, schema.keep_missing
    if own == schema:
        return tasks
    if replace(own, imputer=schema.imputer) == schema:
        return replace(tasks, schema=schema)

    def locate(position: int) -> str:
        return (
            f"task {show(tasks.label_of_point(position))}, {tasks.name_row(tasks.rows[position])}"
        )

    def locate_task(position: int) -> str:
        return f"task {show(tasks.labels[position])}"

    if schema.covariates and not own.covariates and not query:
        raise InputError(
            f"The training tasks had the covariates {listing(schema.covariate_columns)}, but "
            "these have none. Build them with covariates=."
        )
    inputs = _values(own.inputs, tasks.x) if not own.image_shape else tasks.x.numpy()
    x = schema.encode_x(inputs, locate, gaps)
    y = schema.encode_y(_values(own.targets, tasks.y), locate, gaps)
    covariates = torch.from_numpy(np.full((len(tasks), schema.n_covariates), np.nan))
    if schema.covariates and own.covariates:
        described = _values(own.covariates, tasks.covariates)
        covariates = torch.from_numpy(
            encode(schema.covariates, described, "covariates", locate_task, gaps=True)
        )
    extras, task_extras = _measures(tasks, schema, query), _starts(tasks, schema)
    if own.classes == schema.classes:
        task_extras |= {k: v for k, v in tasks.task_extras.items() if k in ("classes", "group")}
    unseen: dict[int, Any] = {}
    if schema.pooled:
        extras["levels"], task_extras["levels"] = _levels(tasks, schema, unseen)
    return replace(
        tasks,
        x=x,
        y=y,
        covariates=covariates,
        schema=schema,
        extras=extras,
        task_extras=task_extras,
        unseen=unseen,
    )


def to_frame(tasks: "Tasks") -> pd.DataFrame:
    """See `Tasks.to_frame`."""
    tasks, schema = unfilled(tasks), tasks.schema
    labels = tasks.labels[tasks.owners]
    if schema.key_columns and all(isinstance(label, tuple) for label in tasks.labels):
        key = pd.DataFrame(labels.tolist(), columns=list(schema.key_columns))
    else:
        key = pd.DataFrame({schema.task_column or "task": labels})
    others = {name: tasks.extras[role].numpy() for role, name in schema.measures}
    if name := dict(schema.measures).get("censored"):
        others[name] = pd.Categorical.from_codes(others[name].astype(int) + 1, SIDES)
    described, targets = _described(tasks), decode_columns(schema.targets, tasks.y.numpy())
    parts = [
        key,
        described.drop(columns=list(schema.key_columns), errors="ignore"),
        targets,
        pd.DataFrame({name: values for name, values in others.items() if name not in described}),
    ]
    return pd.concat(parts, axis=1).set_axis(tasks.rows)


def _described(tasks: "Tasks") -> pd.DataFrame:
    """The covariates, pooled columns and inputs of each point."""
    schema = tasks.schema
    pooled = {
        c.name: decode_levels(c, tasks.extras["levels"][:, i].numpy(), tasks.unseen)
        for i, c in enumerate(schema.pooled)
    }
    covariates = decode_columns(schema.covariates, tasks.covariates.numpy()[tasks.owners])
    inputs = decode_columns(schema.inputs, tasks.x.numpy())
    return pd.concat([covariates, pd.DataFrame(pooled), inputs], axis=1)


def _values(columns: tuple[Column, ...], numbers: Tensor) -> Any:
    """Encoded numbers in the form that the user gave: a table, or an array without names."""
    if is_anonymous(columns) and all(c.kind == "number" for c in columns):
        return numbers.numpy()
    frame = decode_columns(columns, numbers.numpy())
    return frame.to_numpy() if is_anonymous(columns) else frame


def _measures(tasks: "Tasks", schema: Schema, query: bool) -> dict[str, Tensor]:
    wanted, own = dict(schema.measures), dict(tasks.schema.measures)
    for role in own.keys() - wanted.keys():
        raise InputError(
            f"These tasks were made with {role}=, but the training tasks were not, so it would be "
            "ignored. Leave it out here, or fit again with it."
        )
    for role in wanted.keys() - own.keys():
        if len(tasks.rows) and (role in REQUIRED or not query):
            report_absent(role, wanted[role])
    return {
        role: tasks.extras[role]
        if role in own
        else torch.from_numpy(np.full(len(tasks.rows), NEUTRAL[role]))
        for role in wanted
    }


def _levels(tasks: "Tasks", schema: Schema, unseen: dict[int, Any]) -> tuple[Tensor, Tensor]:
    frame, own = _described(tasks), tasks.schema.pooled
    levels = np.full((len(frame), len(schema.pooled)), UNKNOWN)
    of_tasks = np.full((len(tasks), len(schema.pooled)), UNKNOWN)
    for i, c in enumerate(schema.pooled):
        if not has(frame, c.name):
            raise InputError(
                f"The training tasks had pooled={c.name!r}, but these have not. Build them with it."
            )
        levels[:, i] = encode_levels(c, column(frame, c.name), unseen)
        for j in matches(c.name, [other.name for other in own]):  # an empty task has only these
            labels = decode_levels(own[j], own_levels(tasks)[:, j].numpy(), tasks.unseen)
            of_tasks[:, i] = encode_levels(c, labels, unseen)
    of_tasks = np.maximum(of_tasks, task_levels(levels, tasks.owners, len(tasks)))
    return torch.from_numpy(levels), torch.from_numpy(of_tasks)


def _starts(tasks: "Tasks", schema: Schema) -> dict[str, Tensor]:
    """The recorded starts, which may lie before the points that a split has left."""
    own, wanted = ([c for c in s.inputs if c.since_start] for s in (tasks.schema, schema))
    if not wanted or "starts" not in tasks.task_extras:
        return {}
    frame = decode_columns(own, tasks.task_extras["starts"].numpy())
    starts = np.full((len(tasks), len(wanted)), np.nan)
    for i, c in enumerate(wanted):
        if has(frame, c.name):
            starts[:, i] = c.encode(column(frame, c.name), str, gaps=True)[:, 0]
    return {"starts": torch.from_numpy(starts)}
