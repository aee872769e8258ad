"""The names, dimensions and coordinates of the ArviZ groups."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from ...inference.approximation import Approximation
from ...runtime.tracing import Sites
from ...tasks import Schema, Tasks
from ..fit import Fit
from .compat import container

DRAW = ("chain", "draw")
_OWN_NAMES = (*DRAW, "task", "point", "grid", "input", "target", "class", "step")


def data_groups(tasks: Tasks, weights: np.ndarray | None = None) -> dict[str, xr.Dataset]:
    schema, constants = tasks.schema, xr.Dataset(coords={"point": np.arange(len(tasks.x))})
    extras = {name: values.numpy().copy() for name, values in tasks.extras.items()}
    if schema.inputs:
        x = np.where(extras["gaps"] > 0, np.nan, tasks.x) if "gaps" in extras else tasks.x.numpy()
        constants["x"] = (("point", "input"), x.copy())
        constants = constants.assign_coords(input=list(schema.feature_names))
    for role, _ in schema.measures:
        constants[role] = ("point", extras[role])
    for i, column in enumerate(schema.pooled):
        known = dict(enumerate(map(str, column.levels)))
        labels = [known.get(level, "") for level in extras["levels"][:, i].tolist()]
        constants[variable_name(f"pooled_{column.name}")] = ("point", np.array(labels, str))
    if weights is not None:
        constants["task_weight"] = xr.DataArray(
            weights, {"task": task_labels(tasks.labels)}, "task"
        )
    y = np.where(extras["observed"], tasks.y, np.nan) if "observed" in extras else tasks.y.numpy()
    observed = xr.Dataset(_columns(y.copy(), schema, ()), point_coords(tasks))
    return {"observed_data": observed, "constant_data": constants}


def target_draws(drawn: np.ndarray, tasks: Tasks) -> xr.Dataset:
    return draws_dataset(_columns(drawn, tasks.schema, DRAW), point_coords(tasks))


def _columns(values: np.ndarray, schema: Schema, leading: tuple[str, ...]) -> dict[str, Any]:
    columns = np.moveaxis(values, -1, 0) if schema.y_shape else [values]
    is_whole = schema.classes and not np.isnan(values).any()
    return {
        variable_name(name): ((*leading, "point"), column.astype(int) if is_whole else column)
        for name, column in zip(schema.y_columns, columns, strict=True)
    }


def point_coords(tasks: Tasks) -> dict[str, Any]:
    owners = np.repeat(task_labels(tasks.labels), tasks.sizes)
    return {"point": np.arange(len(tasks.x)), "task": ("point", owners)}


def site_variables(sites: Sites, shape: tuple[int, ...], *known: str) -> dict[str, Any]:
    """The sites as variables. The axes after the draws' are the `known` ones, then numbered."""
    variables = {}
    for site, value in sites.items():
        name = variable_name(site)
        dims = (*DRAW, *known, *(f"{name}_dim_{i}" for i in range(value.dim() - 1 - len(known))))
        variables[name] = dims, value.unflatten(0, shape).contiguous().cpu().numpy()
    return variables


def draws_dataset(
    variables: Mapping[str, Any], coords: Mapping[str, Any] | None = None
) -> xr.Dataset:
    dataset = xr.Dataset(variables, coords)
    unlabelled = {dim: size for dim, size in dataset.sizes.items() if dim not in dataset.coords}
    return dataset.assign_coords({dim: np.arange(size) for dim, size in unlabelled.items()})


def sampler_statistics(chains: Sequence[Approximation], draws: int) -> dict[str, Any]:
    """NUTS's figures for the transition to each of the up to `draws` that a chain gives."""
    if not all("diverging" in chain.history for chain in chains):
        return {}

    def kept(name: str) -> np.ndarray:
        rows = [np.array(chain.history[name][-len(chain.state.parameters) :]) for chain in chains]
        rows = [
            row[np.arange(draws) * len(row) // draws] if draws < len(row) else row for row in rows
        ]
        return np.stack([row[: min(map(len, rows))] for row in rows])

    found = {"lp": (DRAW, kept("objective")), "diverging": (DRAW, kept("diverging") > 0)}
    has_energy = all(len(c.history.get("energy", ())) >= len(c.state.parameters) for c in chains)
    return found | ({"energy": (DRAW, kept("energy"))} if has_energy else {})


def variable_name(name: str) -> str:
    """A name that netCDF takes, and that no dimension has."""
    return f"{name}_" if name in _OWN_NAMES else re.sub("/", "_", name)


def task_labels(labels: np.ndarray) -> np.ndarray:
    return labels if labels.dtype.kind in "iuf" else np.array([str(each) for each in labels])


def can_predict(posterior: Fit) -> bool:
    return not posterior.model.data.capabilities.cannot_predict


def fit_attributes(posterior: Fit) -> dict[str, Any]:
    temperatures = posterior.temperatures
    return {
        "inference_library": "pyro_pacoh",
        "inference_library_version": version("pyro-pacoh"),
        "model": repr(posterior.model),
        "objective": repr(posterior.objective),
        "method": repr(posterior.method),
        "steps": posterior.steps,
        "seed": str(posterior.seed),  # it may not fit in netCDF's integers
        "lam": float(temperatures.lam),
        "beta": "task size" if temperatures.beta is None else float(temperatures.beta),
    }


def with_attributes(groups: Mapping[str, xr.Dataset], attributes: Mapping[str, Any]) -> Any:
    return container({n: group.assign_attrs(attributes) for n, group in groups.items()}, attributes)
