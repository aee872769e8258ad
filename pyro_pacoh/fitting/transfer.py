"""Carrying an earlier fit over to other tasks, whose units and levels may differ."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError
from ..inference.approximation import Approximation
from ..inference.method import State
from ..model.base import Model
from ..model.data import DataSpec
from ..model.statistics import Statistics
from ..posterior.fit import Fit
from ..runtime.tracing import RunTypical
from ..tasks import Scaling, Schema
from ..tasks.columns import Column
from ..tasks.names import listing

# Units stay as they were while the data's centre moves by less than so many of them, and its
# spread by less than this factor.
_MOST_SHIFT, _MOST_FACTOR = 2.0, 3.0

# The names of an axis's entries, before and after.
Labels = tuple[Sequence[object], Sequence[object]]


def check_columns(earlier: Schema, schema: Schema) -> None:
    """Refuse tasks about other things."""
    for role, old, new in (
        ("inputs", earlier.x_columns, schema.x_columns),
        ("targets", earlier.y_columns, schema.y_columns),
        ("covariates", earlier.covariate_columns, schema.covariate_columns),
    ):
        if old != new:
            raise InputError(
                f"The earlier fit has the {role} {listing(old)}, but these tasks have "
                f"{listing(new)}. Give the same columns in the same order, or call fit."
            )


def carried_scaling(earlier: Fit, model: Model) -> tuple[Scaling, bool]:
    """The earlier units wherever they still suit `model`'s data, and whether they all do."""
    old, new = earlier.model.data, model.data
    is_fixed, parts, is_whole = earlier.scaled_by != "training tasks", [], True
    for (before, old_shift, old_scale), (after, shift, scale) in zip(
        _units(old), _units(new), strict=True
    ):
        known = dict(zip(_features(before), range(old_shift.numel()), strict=False))
        for at, (feature, column) in enumerate(_features(after).items()):
            if feature not in known:
                continue
            centre = old_shift.view(-1)[known[feature]] + _days(_features(before)[feature], column)
            unit = old_scale.view(-1)[known[feature]]
            is_near = (shift.view(-1)[at] - centre).abs() < _MOST_SHIFT * unit
            is_near &= (scale.view(-1)[at] / unit).log().abs() < np.log(_MOST_FACTOR)
            if is_near or is_fixed:
                shift.view(-1)[at], scale.view(-1)[at] = centre, unit
            else:
                is_whole = False
        parts += [shift, scale]
    return Scaling(*parts), is_whole


def _units(data: DataSpec) -> list[tuple[tuple[Column, ...], Tensor, Tensor]]:
    """The columns of each role with copies of their shifts and scales, in `Scaling`'s order."""
    schema, scaling = data.schema, data.scaling
    return [
        (schema.inputs, scaling.x_shift.clone(), scaling.x_scale.clone()),
        (schema.targets, scaling.y_shift.clone(), scaling.y_scale.clone()),
        (schema.covariates, scaling.covariate_shift.clone(), scaling.covariate_scale.clone()),
    ]


def with_earlier_statistics(model: Model, earlier: Model) -> Model:
    """`model` with the numbers that φ is relative to, such as a network's trend, as they were."""
    old, new = earlier.data, model.data
    encodings = [(s.feature_names, s.covariate_names, s.classes) for s in (old.schema, new.schema)]
    if encodings[0] != encodings[1]:
        return model
    statistics, before = new.statistics.flattened(), old.statistics.flattened()
    for name, value in statistics.items():
        known = before.get(name)
        is_alike = (
            isinstance(value, Tensor) and isinstance(known, Tensor) and known.shape == value.shape
        )
        if is_alike and not name.startswith("pooled_levels"):  # those are of the new tasks' levels
            statistics[name] = known
    return model.attach(replace(new, statistics=Statistics.unflatten(statistics)))


def carried_places(earlier: Model, model: Model) -> Tensor:
    """For each coordinate of `model`'s φ, its place in the earlier φ, or −1 if it is new."""
    old, new = site_places(earlier), site_places(model)
    before, after = earlier.data.schema, model.data.schema
    parts = []
    for name, fresh in new.items():
        places = old.get(name, np.empty(0, int))
        if places.ndim == fresh.ndim:
            for axis, size in enumerate(fresh.shape):
                chosen = _along(name, places.shape[axis], size, before, after)
                places = np.insert(places, places.shape[axis], -1, axis).take(chosen, axis)
        parts.append(places.ravel() if places.shape == fresh.shape else np.full(fresh.size, -1))
    return torch.from_numpy(np.concatenate(parts))


def carried_chain(old: Approximation, start: Approximation, places: Tensor) -> Approximation | None:
    """`start` with the earlier parameters, or None if the method's do not line up with φ."""
    known, fresh = old.state.parameters.to(start.state.parameters), start.state.parameters
    if start.state.tuning is not None:  # it is at the new tasks' own mode already
        return start
    if known.shape == fresh.shape and places.equal(torch.arange(len(places))):
        return replace(start, state=State.at(known.clone()))
    if known.shape[:-1] != fresh.shape[:-1] or fresh.shape[-1] != len(places):
        return None
    places = places.to(fresh.device)
    return replace(start, state=State.at(torch.where(places >= 0, known[..., places], fresh)))


def site_places(model: Model) -> dict[str, np.ndarray]:
    """The places of each site's coordinates in z, in the site's shape where they match it."""
    run = RunTypical()
    run.call(model.hyper_prior)
    sites, start = {}, 0
    for name, site in run.latent.items():
        shape = torch.distributions.biject_to(site.fn.support).inverse_shape(site.value.shape)
        sites[name] = start + np.arange(int(np.prod(shape))).reshape(tuple(shape))
        start += sites[name].size
    return sites


def _along(site: str, was: int, size: int, before: Schema, after: Schema) -> np.ndarray:
    """For each entry of one axis of a site, the earlier entry that meant the same, or −1."""

    def both(schema: Schema) -> tuple[str, ...]:
        return (*schema.feature_names, *schema.covariate_names)

    candidates: list[Labels] = [
        (old.levels, new.levels)
        for old, new in zip(before.pooled, after.pooled, strict=False)
        if new.name in site
    ]
    for old, new in (
        (before.feature_names, after.feature_names),
        (before.covariate_names, after.covariate_names),
        (both(before), both(after)),
    ):
        candidates += [(old, new), ((None, *old), (None, *new))]  # None is an intercept
    for labels in [*candidates, (before.classes or (), after.classes or ())]:
        if tuple(map(len, labels)) == (was, size):
            return _positions(*labels)
    old, new = both(before), both(after)
    if site == "network.weights" and (added := len(new) - len(old)):
        # A GP's flat weights begin with a row of the first layer for each input.
        width, rows = (size - was) // added, _positions(old, new)[:, None]
        first = np.where(rows >= 0, rows * width + np.arange(width), -1).ravel()
        return np.r_[first, np.arange(len(old) * width, was)]
    return np.arange(size) if was == size else np.full(size, -1)


def _positions(old: Sequence[object], new: Sequence[object]) -> np.ndarray:
    known = {label: place for place, label in enumerate(old)}
    return np.array([known.get(label, -1) for label in new], int)


def _features(columns: tuple[Column, ...]) -> dict[str, Column]:
    return {name: column for column in columns for name in column.feature_names}


def _days(old: Column, new: Column) -> float:
    """How much later the earlier dates began to count."""
    if old.origin is None or new.origin is None or new.since_start:
        return 0.0
    return (pd.Timestamp(old.origin) - pd.Timestamp(new.origin)) / pd.Timedelta(days=1)
