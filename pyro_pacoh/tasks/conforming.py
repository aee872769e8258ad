"""Observations back in their table's values, and from there in another schema's encoding."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from .arrays import to_numpy
from .columns import Column, decode_columns, is_anonymous
from .levels import UNKNOWN, decode_levels, encode_levels, nested_levels
from .measures import NEUTRAL, REQUIRED, SIDES, report_absent
from .names import column, has, listing, matches, show
from .observations import Observations, earliest
from .schema import Schema, encode


def recoded(observed: Observations, schema: Schema, query: bool = False) -> Observations:
    """The same in the encoding of `schema`. A `query` needs no covariates or optional measures."""
    own, gaps = observed.schema, schema.keep_missing
    if own == schema:
        return observed
    if replace(own, imputer=schema.imputer) == schema:
        return replace(observed, schema=schema)

    def locate_task(position: int) -> str:
        return f"task {show(observed.labels[position])}"

    if schema.covariates and not own.covariates and not query:
        raise InputError(
            f"The training tasks had the covariates {listing(schema.covariate_columns)}, but "
            "these have none. Build them with covariates=."
        )
    inputs = to_numpy(observed.x[:])
    inputs = inputs if own.image_shape else _values(own.inputs, inputs)
    x = schema.encode_x(inputs, observed.name_point, gaps).numpy()
    y = schema.encode_y(_values(own.targets, observed.y), observed.name_point, gaps).numpy()
    covariates = np.full((len(observed), schema.n_covariates), np.nan)
    if schema.covariates and own.covariates:
        described = _values(own.covariates, observed.covariates)
        covariates = encode(schema.covariates, described, "covariates", locate_task, gaps=True)
    measures, unseen = _measures(observed, schema, query), dict[int, Any]()
    levels, task_levels = _levels(observed, schema, unseen)
    return replace(
        observed,
        schema=schema,
        x=x,
        y=y,
        measures=measures,
        levels=levels,
        covariates=covariates,
        task_levels=task_levels,
        starts=_starts(observed, schema, x),
        sources=observed.sources if own.classes == schema.classes else {},
        unseen=unseen,
    )


def to_frame(observed: Observations) -> pd.DataFrame:
    """See `Tasks.to_frame`."""
    schema, labels = observed.schema, observed.labels[observed.owners]
    if schema.key_columns and all(isinstance(label, tuple) for label in observed.labels):
        key = pd.DataFrame(labels.tolist(), columns=list(schema.key_columns))
    else:
        key = pd.DataFrame({schema.task_column or "task": labels})
    others = {name: observed.measures[role] for role, name in schema.measures}
    if name := dict(schema.measures).get("censored"):
        others[name] = pd.Categorical.from_codes(others[name].astype(int) + 1, SIDES)
    described = _described(observed)
    parts = [
        key,
        described.drop(columns=list(schema.key_columns), errors="ignore"),
        decode_columns(schema.targets, observed.y),
        pd.DataFrame({name: values for name, values in others.items() if name not in described}),
    ]
    return pd.concat(parts, axis=1).set_axis(observed.rows)


def _described(observed: Observations) -> pd.DataFrame:
    """The covariates, pooled columns and inputs of each point."""
    schema = observed.schema
    pooled = {
        c.name: decode_levels(c, observed.levels[:, i], observed.unseen)
        for i, c in enumerate(schema.pooled)
    }
    covariates = decode_columns(schema.covariates, observed.covariates[observed.owners])
    inputs = decode_columns(schema.inputs, to_numpy(observed.x[:]))
    return pd.concat([covariates, pd.DataFrame(pooled), inputs], axis=1)


def _values(columns: tuple[Column, ...], numbers: np.ndarray) -> Any:
    """Encoded numbers in the form that the user gave: a table, or an array without names."""
    if is_anonymous(columns) and all(c.kind == "number" for c in columns):
        return numbers
    frame = decode_columns(columns, numbers)
    return frame.to_numpy() if is_anonymous(columns) else frame


def _measures(observed: Observations, schema: Schema, query: bool) -> dict[str, np.ndarray]:
    wanted, own, count = dict(schema.measures), observed.measures, len(observed.rows)
    for role in own.keys() - wanted.keys():
        raise InputError(
            f"These tasks were made with {role}=, but the training tasks were not, so it would be "
            "ignored. Leave it out here, or fit again with it."
        )
    for role in wanted.keys() - own.keys():
        if count and (role in REQUIRED or not query):
            report_absent(role, wanted[role])
    return {role: own[role] if role in own else np.full(count, NEUTRAL[role]) for role in wanted}


def _levels(
    observed: Observations, schema: Schema, unseen: dict[int, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The levels of each point, and of each task."""
    levels = np.full((len(observed.rows), len(schema.pooled)), UNKNOWN)
    of_tasks = np.full((len(observed), len(schema.pooled)), UNKNOWN)
    if not schema.pooled:
        return levels, of_tasks
    frame, own = _described(observed), observed.schema.pooled
    for i, c in enumerate(schema.pooled):
        if not has(frame, c.name):
            raise InputError(
                f"The training tasks had pooled={c.name!r}, but these have not. Build them with it."
            )
        levels[:, i] = encode_levels(c, column(frame, c.name), unseen)
        for j in matches(c.name, [other.name for other in own]) if c.per_task else ():
            labels = decode_levels(own[j], observed.task_levels[:, j], observed.unseen)
            of_tasks[:, i] = encode_levels(c, labels, unseen)  # an empty task has only these
    of_rows = nested_levels(schema.pooled, levels, observed.owners, len(observed))
    return levels, np.maximum(of_tasks, of_rows)


def _starts(observed: Observations, schema: Schema, x: np.ndarray) -> np.ndarray:
    """The recorded starts, which may lie before the points that a split has left."""
    starts = earliest(schema, x, observed.owners, len(observed))
    own, wanted = ([c for c in s.inputs if c.since_start] for s in (observed.schema, schema))
    if not own or not wanted:
        return starts
    frame = decode_columns(own, observed.starts)
    for i, c in enumerate(wanted):
        if has(frame, c.name):
            recorded = c.encode(column(frame, c.name), str, gaps=True)[:, 0]
            starts[:, i] = np.where(np.isnan(recorded), starts[:, i], recorded)
    return starts
