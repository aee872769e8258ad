"""A fit as ArviZ data."""

import sys
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..errors import InputError, ModelError, warn
from ..posterior import simulation
from ..posterior.arviz.layout import (
    DRAW,
    can_predict,
    data_groups,
    draws_dataset,
    fit_attributes,
    sampler_statistics,
    site_variables,
    target_draws,
    task_labels,
    variable_name,
    with_attributes,
)
from ..posterior.arviz.mixture import Groups, mixed_groups, mixture_attributes
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..runtime.isolation import child_seed, chosen_seed, isolated
from ..runtime.jobs import progress_bar
from ..runtime.tracing import RunAt, Sites
from ..settings import check_count
from ..tasks import Tasks
from .density import density, draw_hyper_prior, draws_by_chain, log_jacobians, task_weights
from .known_tasks import training_tasks
from .latents import FEW_DRAWS, affordable_draws, new_task_targets, task_draws
from .loo import FEWEST_DRAWS, has_evidence
from .spread import spread_caveat

_GRID_POINTS, _GRID_POINTS_A_SLICE, _MOST_SLICES = 11, 5, 4
_DRAWS_AT_ONCE, _DRAWS_OF_A_LARGE_MIXTURE = 50, 100
_MOST_NUMBERS = 2**28


def to_arviz(posterior: Posterior, draws: int, seed: int | None, latents: bool | None) -> Any:
    """See `HyperPosterior.to_arviz`."""
    check_count("draws", draws)
    seed, tasks = chosen_seed(seed), posterior.tasks
    if posterior.stacking is None:
        return with_attributes(*_groups(posterior.leading_fit, draws, seed, latents))
    members, terms = {}, {}
    used = [posterior.fits[name] for name in posterior.used]
    is_small = tasks is None or all(draws <= affordable_draws(fit, tasks) for fit in used)
    bar = progress_bar("members", len(posterior.fits), is_brief=True)
    for i, (name, fit) in enumerate(posterior.fits.items()):
        count, own = -(-draws // len(fit.chains)), child_seed(seed, i)
        is_used = name in posterior.used
        members[name], _ = _groups(fit, count, own, latents, is_member=True, is_used=is_used)
        if tasks is not None and is_used:
            with isolated(own):
                z = draws_by_chain(fit, count, own)[0].flatten(0, 1)
                phis = fit.constrain(z if latents or is_small else z[:_DRAWS_OF_A_LARGE_MIXTURE])
            log_evidence = fit.evidence(tasks, phis, seed=own).log_evidence
            terms[name] = log_evidence + posterior.log_jacobians(tasks, name)
        bar.update()
    bar.close()
    groups = mixed_groups(members, posterior.used, seed)
    if tasks is not None:
        mixed = posterior.mixed_evidence(terms)
        variables = {"log_evidence": ((*DRAW, "task"), mixed[None])}
        groups["log_likelihood"] = draws_dataset(variables, {"task": task_labels(tasks.labels)})
    attributes = mixture_attributes(posterior.leading_fit, posterior.used)
    return with_attributes(groups, attributes | {"loo": "For a mixture use posterior.loo()."})


def _groups(
    posterior: Fit,
    draws: int,
    seed: int,
    latents: bool | None,
    *,
    is_member: bool = False,
    is_used: bool = True,
) -> tuple[Groups, dict[str, Any]]:
    """One fit's groups and attributes. A member's lack what only describes its own density."""
    tasks = posterior.tasks if is_used else None
    z, _ = draws_by_chain(posterior, draws, seed)
    size = z.shape[-1] + (0 if tasks is None else 4 * tasks.y.numel() if latents else len(tasks))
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
        "log_prior": _log_prior(posterior, z),
    }
    statistics = sampler_statistics(posterior.chains, draws)
    attributes = fit_attributes(posterior) | {"loo": _advice(posterior, z)}
    if not is_member and (caveat := spread_caveat(posterior)):
        attributes["spread"] = caveat
        warn(caveat)
    if tasks is not None:
        groups |= data_groups(tasks, task_weights(posterior, tasks))
        if has_evidence(posterior) and not is_member:
            terms, log_density, _ = density(posterior, z.flatten(0, 1), seed)
            terms = (terms + log_jacobians(posterior, tasks)).reshape(*z.shape[:2], -1)
            variables = {"log_evidence": ((*DRAW, "task"), terms)}
            groups["log_likelihood"] = draws_dataset(variables, {"task": task_labels(tasks.labels)})
            statistics["lp"] = (DRAW, log_density.reshape(z.shape[:2]))
        affordable = sys.maxsize if latents else affordable_draws(posterior, tasks)
        kept, kept_before = _first(z, affordable), _first(before, affordable)
        is_whole = kept.shape == z.shape
        if not is_whole:
            attributes["latents"] = (
                f"The tasks' own latents are left out, and the predictive groups have only the "
                f"first {kept.shape[1]:,} draws of a chain. For all, pass latents=True."
            )
        if can_predict(posterior):
            groups["predictions"] = _new_tasks(posterior, kept, tasks, child_seed(seed, 2))
            try:
                drawn = _new_tasks(posterior, kept_before, tasks, child_seed(seed, 3))
                groups["prior_predictive"] = drawn
            except RuntimeError as error:  # a vague hyper-prior may leave the range of floats
                attributes["prior_predictive"] = f"The hyper-prior's draws fail: {error}"
        try:
            groups |= _own_tasks(posterior, kept, groups, seed, is_whole and latents is not False)
        except InputError as error:  # a task is too large to be drawn
            if latents:
                raise
            attributes["latents"] = str(error)
    if statistics:
        groups["sample_stats"] = draws_dataset(statistics)
    return groups, attributes


def _parameters(posterior: Fit, z: Tensor, seed: int) -> xr.Dataset:
    """The prior on a grid, the readable quantities, and the sites themselves."""
    model, shape = posterior.model, tuple(z.shape[:2])
    with isolated(seed), torch.no_grad():
        phis = posterior.constrain(z.flatten(0, 1))
        readable = model.hypotheses.over(model.readable, phis)
        sites = draws_dataset(site_variables(readable | phis | readable, shape))
        on_grid = _on_grid(posterior, z)
    on_grid = on_grid.drop_vars([name for name in on_grid.data_vars if name in sites])
    for column in posterior.schema.pooled:
        if (name := variable_name(f"pooled.{column.name}.effects")) in sites:
            sites = sites.assign_coords({sites[name].dims[-1]: list(map(str, column.levels))})
    if not model.family.is_opaque:
        return sites.merge(on_grid)
    # As coordinates, weights can be looked up by name but stay out of summaries and plots.
    weights = [
        variable_name(name) for name in phis if name not in readable and phis[name].dim() > 1
    ]
    return on_grid.merge(sites).set_coords(weights)


def _on_grid(posterior: Fit, z: Tensor) -> xr.Dataset:
    """The mean and spread of a new task's function, and the noise, in the data's units."""
    if not (grid := _grid(posterior)):
        return xr.Dataset()
    model, (task, labels) = posterior.model, grid
    batch, coords = model.data.batch(task), {"grid": labels}
    try:
        parts = [
            simulation.function_moments(model, posterior.constrain(rows), batch)
            for rows in z.flatten(0, 1).split(_DRAWS_AT_ONCE)
        ]
    except (ModelError, NotImplementedError):  # a user's model may have no mean, or not at these x
        return xr.Dataset()
    mean, spread, noise = (
        torch.cat(each).unflatten(0, z.shape[:2]) for each in zip(*parts, strict=True)
    )
    dims = (*DRAW, "grid", "target" if task.schema.y_shape else "class")[: mean.dim()]
    if "target" in dims:
        coords["target"] = list(task.schema.y_columns)
    scale = model.data.scaling.y_scale.numpy()
    variables = {
        "prior_mean": (dims, simulation.in_data_units(model, mean)),
        "prior_sd": (dims, scale * spread.cpu().numpy()),
    }
    if model.family.is_opaque and noise.shape == mean.shape and noise.any():
        variables["noise_sd"] = dims, scale * noise.cpu().numpy()
    return draws_dataset(variables, coords)


def _first(z: Tensor, affordable: int) -> Tensor:
    """All of the draws, (chains, S, D), or if those are too many, a few of each chain."""
    return z if z.shape[:2].numel() <= affordable else z[:, : -(-FEW_DRAWS // len(z))]


def _log_prior(posterior: Fit, z: Tensor) -> xr.Dataset:
    """Each site's density at its own value, with no Jacobian, as power scaling needs it."""

    def one(row: Tensor) -> Sites:
        run = RunAt(row)
        run.call(posterior.model.hyper_prior)
        return {name: site.log_prob().sum() for name, site in (run.latent | run.observed).items()}

    with isolated(0), torch.no_grad():
        terms = posterior.model.hypotheses.over(one, z.flatten(0, 1))
    return draws_dataset(site_variables(terms, tuple(z.shape[:2])))


def _new_tasks(posterior: Fit, z: Tensor, tasks: Tasks, seed: int) -> xr.Dataset:
    drawn = new_task_targets(posterior, tasks, z.flatten(0, 1), seed)
    return target_draws(drawn.reshape(*z.shape[:2], *tasks.y.shape), tasks)


def _own_tasks(posterior: Fit, z: Tensor, groups: Groups, seed: int, latents: bool) -> Groups:
    """The groups that the training tasks' Gibbs posteriors make or add to."""
    tasks, shape, found = training_tasks(posterior), tuple(z.shape[:2]), {}
    if not (latents or can_predict(posterior)):
        return {}
    drawn = task_draws(posterior, tasks, z.flatten(0, 1), child_seed(seed, 1), latents)
    if can_predict(posterior):
        targets = drawn.targets.reshape(*shape, *tasks.y.shape)
        found["posterior_predictive"] = target_draws(targets, tasks)
    if drawn.latents:
        variables = site_variables(drawn.latents, shape, "task")
        variables = {n: each for n, each in variables.items() if n not in groups["posterior"]}
        own = draws_dataset(variables, {"task": task_labels(tasks.labels)})
        found["posterior"] = groups["posterior"].merge(own)
    if latents and "log_likelihood" in groups and np.isfinite(drawn.log_likelihood).any():
        # As coordinates they serve loo_pit, and leave a bare loo or psens to the tasks' evidence.
        rows = (*DRAW, "point"), drawn.log_likelihood.reshape(*shape, -1)
        coords = dict.fromkeys(map(variable_name, tasks.schema.y_columns), rows)
        found["log_likelihood"] = groups["log_likelihood"].assign_coords(
            point=np.arange(len(tasks.x)), **coords
        )
    return found


def _grid(posterior: Fit) -> tuple[Tasks, list[str]] | None:
    """A sweep of each of the first few inputs, with labels such as "Days=3"."""
    schema = posterior.model.data.schema
    if not schema.inputs or not can_predict(posterior):
        return None
    if (known := simulation.known_inputs(posterior.model, posterior.tasks)) is None:
        return None
    count = _GRID_POINTS if len(schema.inputs) == 1 else _GRID_POINTS_A_SLICE
    rows: dict[str, np.ndarray] = {}
    for position, column in enumerate(schema.inputs[:_MOST_SLICES]):
        x = simulation.sweep(schema, known[0], position, count)
        own = x[:, simulation.features_of(schema, position)]
        values = own[:, 0] if column.since_start else np.asarray(column.decode(own))
        texts = [
            f"{value:.4g}" if column.kind == "number" or column.since_start else str(value)
            for value in values
        ]
        texts = texts if len(set(texts)) == len(texts) else list(map(str, values))
        rows |= {f"{column.name}={text}": row for text, row in zip(texts, x, strict=True)}
    return simulation.task_at(schema, np.stack(list(rows.values())), known[1]), list(rows)


def _history(posterior: Fit) -> xr.Dataset:
    return posterior.history.set_index(["chain", "step"]).astype(float).to_xarray()


def _advice(posterior: Fit, z: Tensor) -> str:
    if not has_evidence(posterior) or z.shape[:2].numel() < FEWEST_DRAWS:
        return "This fit has too few draws, or no density, for LOO. Use pacoh.cross_validate."
    return "az.loo takes every task's weight to be 1, as at lam = inf. Else use posterior.loo()."
