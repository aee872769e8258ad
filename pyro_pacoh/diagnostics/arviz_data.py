"""A fit, or one adapted task, as ArviZ data."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..errors import InputError
from ..model.data import select
from ..model.predictive import Sampled
from ..runtime import distributions
from ..runtime.isolation import child_seed, chosen_seed, isolated
from ..runtime.tracing import RunAt, Sites
from ..settings import check_count
from ..tasks import Schema, Tasks
from . import simulation
from .compat import container
from .density import blocks, density, draw_hyper_prior, draws_by_chain, log_jacobians, task_weights
from .loo import FEWEST_DRAWS, has_evidence

if TYPE_CHECKING:
    from ..posterior.hyper import HyperPosterior
    from ..posterior.task import TaskPosterior

_DRAW = ("chain", "draw")
_OWN_NAMES = (*_DRAW, "task", "point", "grid", "input", "target", "class", "step")
_GRID_POINTS, _GRID_POINTS_A_SLICE, _MOST_SLICES = 11, 5, 4
_DRAWS_AT_ONCE = 50
_MOST_NUMBERS = 2**28


def to_arviz(posterior: "HyperPosterior", draws: int, seed: int | None) -> Any:
    """See `HyperPosterior.to_arviz`."""
    check_count("draws", draws)
    seed, tasks = chosen_seed(seed), posterior.tasks
    z, _ = draws_by_chain(posterior, draws, seed)
    size = z.shape[-1] + (0 if tasks is None else tasks.y.numel())
    if max(z.shape[:2].numel(), draws) * size > _MOST_NUMBERS:
        raise InputError(
            f"{draws:,} draws of {size:,} numbers each would not fit in memory. Ask for fewer, as "
            f"in to_arviz(draws={max(1, _MOST_NUMBERS // (size * len(z)))})."
        )
    before = draw_hyper_prior(posterior, draws, child_seed(seed, 0))[None]
    groups = {
        "posterior": _parameters(posterior, z, seed),
        "prior": _parameters(posterior, before, seed),
        "history": _history(posterior),
    }
    statistics = _sampler_statistics(posterior, z.shape[:2])
    if tasks is not None:
        groups |= _data(tasks, task_weights(posterior, tasks))
        if _can_predict(posterior):
            groups["posterior_predictive"] = _predictive(posterior, z, tasks, seed)
        if has_evidence(posterior):
            terms, log_density, _ = density(posterior, z.flatten(0, 1), seed)
            terms = (terms + log_jacobians(posterior, tasks)).reshape(*z.shape[:2], -1)
            variables = {"log_evidence": ((*_DRAW, "task"), terms)}
            groups["log_likelihood"] = _draws(variables, {"task": _labels(tasks.labels)})
            statistics["lp"] = (_DRAW, log_density.reshape(z.shape[:2]))
    if statistics:
        groups["sample_stats"] = _draws(statistics)
    return _container(groups, _attributes(posterior) | {"loo": _advice(posterior, z)})


def task_to_arviz(adapted: "TaskPosterior", draws: int, seed: int | None) -> Any:
    """See `TaskPosterior.to_arviz`."""
    check_count("draws", draws)
    posterior, context, model = adapted.posterior, adapted.context, adapted.posterior.model
    hypotheses, (_, gibbs, log_weights) = model.hypotheses, adapted._batch._groups[0]
    task = select(gibbs.context, 0)

    def sites(phi: Sites, z: Tensor) -> Sites:
        return hypotheses.values(phi, z, task)

    def at_context(phi: Sites, z: Tensor) -> tuple[Tensor, Tensor]:
        hypothesis = RunAt(z).call(model.prior, phi, task.x, task.covariates)
        outputs = hypotheses.outputs(hypothesis, task.x, task.y)
        targets = [task.y] if len(outputs) == 1 else task.y.unbind(-1)
        terms = (distributions.log_prob(*pair) for pair in zip(outputs, targets, strict=True))
        log_likelihood = sum(term.reshape(len(task.y), -1).sum(-1) for term in terms)
        return simulation.targets_of(model, hypothesis, task), log_likelihood  # type: ignore[return-value]

    with isolated(seed), torch.no_grad():
        components = _components(log_weights[:, 0].exp(), draws, isinstance(gibbs, Sampled))
        phis, z = gibbs.priors_of(components), gibbs.draw(components[:, None])[:, 0]
        before = hypotheses.independently(
            lambda phi: hypotheses.draw(phi, gibbs.context, 1)[0, 0], phis
        )
        groups = {
            name: _draws(_variables(hypotheses.over(sites, phis, rows), (1, len(rows))))
            for name, rows in (("posterior", z), ("prior", before))
        }
        if len(context.x):
            groups |= _data(context)
        if len(context.x) and _can_predict(posterior):
            drawn, log_likelihood = hypotheses.independently(at_context, phis, z)
            drawn = simulation.in_data_units(model, drawn)[None]
            groups["posterior_predictive"] = _targets(drawn, context)
            if log_likelihood.isfinite().any():  # a point predictor has no density
                terms = log_likelihood.cpu() - model.data.scaling.y_scale.log().sum()
                name = _name("_".join(context.schema.y_columns))
                variables = {name: ((*_DRAW, "point"), terms.numpy()[None])}
                groups["log_likelihood"] = _draws(variables, _points(context))
    return _container(groups, _attributes(posterior) | {"power": posterior.power})


def _components(weights: Tensor, count: int, are_points: bool) -> Tensor:
    """Systematic resampling, which takes equal particles once each, and no more than their ESS."""
    if are_points:
        count = min(count, round(1 / weights.square().sum().item()))
    levels = (torch.arange(count).to(weights) + 0.5) / count
    chosen = torch.searchsorted(weights.cumsum(0), levels).clamp(max=len(weights) - 1)
    return chosen[torch.randperm(count)]


def _parameters(posterior: "HyperPosterior", z: Tensor, seed: int) -> xr.Dataset:
    """The readable quantities, the prior's mean and spread on a grid, and the sites themselves."""
    model, shape = posterior.model, tuple(z.shape[:2])
    with isolated(seed), torch.no_grad():
        phis = posterior.constrain(z.flatten(0, 1))
        readable = model.hypotheses.over(model.readable, phis)
        variables, coords = _variables(readable | phis | readable, shape), {}
        if grid := _grid(posterior):
            task, coords["grid"] = grid
            batch = model.data.batch(task)
            parts = [
                simulation.function_moments(model, posterior.constrain(rows), batch)
                for rows in z.flatten(0, 1).split(_DRAWS_AT_ONCE)
            ]
            mean, spread = (
                torch.cat(each).unflatten(0, shape) for each in zip(*parts, strict=True)
            )
            dims = (*_DRAW, "grid", "target" if task.schema.y_shape else "class")[: mean.dim()]
            if "target" in dims:
                coords["target"] = list(task.schema.y_columns)
            scale = model.data.scaling.y_scale.numpy()
            variables.setdefault("prior_mean", (dims, simulation.in_data_units(model, mean)))
            variables.setdefault("prior_sd", (dims, scale * spread.cpu().numpy()))
    return _draws(variables, coords)


def _grid(posterior: "HyperPosterior") -> tuple[Tasks, list[str]] | None:
    """A sweep of each of the first few inputs, with labels such as "Days=3"."""
    schema = posterior.model.data.schema
    if schema.image_shape or not _can_predict(posterior):
        return None
    if (known := simulation.known_inputs(posterior.model, posterior.tasks)) is None:
        return None
    count = _GRID_POINTS if len(schema.inputs) == 1 else _GRID_POINTS_A_SLICE
    rows: dict[str, np.ndarray] = {}
    for position, column in enumerate(schema.inputs[:_MOST_SLICES]):
        x = simulation.sweep(schema, known[0], position, count)
        values = np.asarray(column.decode(x[:, simulation.features_of(schema, position)]))
        texts = [f"{value:.4g}" if column.kind == "number" else str(value) for value in values]
        texts = texts if len(set(texts)) == len(texts) else list(map(str, values))
        rows |= {f"{column.name}={text}": row for text, row in zip(texts, x, strict=True)}
    return simulation.task_at(schema, np.stack(list(rows.values())), known[1]), list(rows)


def _predictive(posterior: "HyperPosterior", z: Tensor, tasks: Tasks, seed: int) -> xr.Dataset:
    """For each φ, a fresh task at each training task's inputs: the draw that ln Z scores."""
    flat = z.flatten(0, 1)
    drawn = np.empty((len(flat), *tasks.y.shape))
    with isolated(seed), torch.no_grad():
        for rows, positions, batch in blocks(posterior, tasks, len(flat)):
            phis = posterior.constrain(flat[rows])
            values = simulation.draw_targets(posterior.model, phis, batch)[:, batch.mask]
            places = tasks.offsets[positions, None] + np.arange(batch.mask.shape[1])
            places = places[batch.mask.cpu().numpy()]
            drawn[rows, places] = simulation.in_data_units(posterior.model, values)
    return _targets(drawn.reshape(*z.shape[:2], *tasks.y.shape), tasks)


def _data(tasks: Tasks, weights: np.ndarray | None = None) -> dict[str, xr.Dataset]:
    schema, constants = tasks.schema, xr.Dataset(coords={"point": np.arange(len(tasks.x))})
    if not schema.image_shape:
        constants["x"] = (("point", "input"), tasks.x.numpy().copy())
        constants = constants.assign_coords(input=list(schema.feature_names))
    if weights is not None:
        constants["task_weight"] = xr.DataArray(weights, {"task": _labels(tasks.labels)}, "task")
    observed = xr.Dataset(_columns(tasks.y.numpy().copy(), schema, ()), _points(tasks))
    return {"observed_data": observed, "constant_data": constants}


def _targets(drawn: np.ndarray, tasks: Tasks) -> xr.Dataset:
    return _draws(_columns(drawn, tasks.schema, _DRAW), _points(tasks))


def _columns(values: np.ndarray, schema: Schema, leading: tuple[str, ...]) -> dict[str, Any]:
    columns = np.moveaxis(values, -1, 0) if schema.y_shape else [values]
    return {
        _name(name): ((*leading, "point"), column.astype(int) if schema.classes else column)
        for name, column in zip(schema.y_columns, columns, strict=True)
    }


def _points(tasks: Tasks) -> dict[str, Any]:
    owners = np.repeat(_labels(tasks.labels), tasks.sizes)
    return {"point": np.arange(len(tasks.x)), "task": ("point", owners)}


def _history(posterior: "HyperPosterior") -> xr.Dataset:
    return posterior.history.set_index(["chain", "step"]).astype(float).to_xarray()


def _sampler_statistics(posterior: "HyperPosterior", shape: torch.Size) -> dict[str, Any]:
    """Whether the step to each kept draw diverged."""
    rows = []
    for chain in posterior.chains:
        if "diverging" in chain.history:
            total = len(chain.state.parameters)
            kept = np.arange(min(shape[1], total)) * total // min(shape[1], total)
            rows.append(np.array(chain.history["diverging"][-total:])[kept] > 0)
    return {"diverging": (_DRAW, np.stack(rows))} if len(rows) == shape[0] else {}


def _variables(sites: Sites, shape: tuple[int, ...]) -> dict[str, Any]:
    variables = {}
    for name, value in sites.items():
        dims = (*_DRAW, *(f"{_name(name)}_dim_{i}" for i in range(value.dim() - 1)))
        variables[_name(name)] = (dims, value.unflatten(0, shape).contiguous().cpu().numpy())
    return variables


def _draws(variables: Mapping[str, Any], coords: Mapping[str, Any] | None = None) -> xr.Dataset:
    dataset = xr.Dataset(variables, coords)
    unlabelled = {dim: size for dim, size in dataset.sizes.items() if dim not in dataset.coords}
    return dataset.assign_coords({dim: np.arange(size) for dim, size in unlabelled.items()})


def _name(name: str) -> str:
    """A name that netCDF takes, and that no dimension has."""
    return f"{name}_" if name in _OWN_NAMES else re.sub("/", "_", name)


def _labels(labels: np.ndarray) -> np.ndarray:
    return labels if labels.dtype.kind in "iuf" else labels.astype(str)


def _can_predict(posterior: "HyperPosterior") -> bool:
    return not posterior.model.data.facts.get("cannot_predict")


def _attributes(posterior: "HyperPosterior") -> dict[str, Any]:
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


def _advice(posterior: "HyperPosterior", z: Tensor) -> str:
    if not has_evidence(posterior) or z.shape[:2].numel() < FEWEST_DRAWS:
        return "This fit has too few draws, or no density, for LOO. Use pacoh.cross_validate."
    return "az.loo takes every task's weight to be 1, as at lam = inf. Else use posterior.loo()."


def _container(groups: Mapping[str, xr.Dataset], attributes: Mapping[str, Any]) -> Any:
    return container({n: group.assign_attrs(attributes) for n, group in groups.items()}, attributes)
