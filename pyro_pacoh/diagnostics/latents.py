"""Draws for the training tasks: one hypothesis and one set of targets for each task and φ."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.base import Model
from ..model.predictive import Adapted
from ..posterior import simulation
from ..posterior.arviz.layout import can_predict
from ..posterior.arviz.task import replicate
from ..posterior.fit import Fit
from ..runtime import distributions
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks
from .density import blocks

# Draws times points that take some seconds: with a closed form, an estimator, a fit for each task.
_MOST_EXACT, _MOST_ESTIMATED, _MOST_OPTIMISED = 2_000_000, 500_000, 2_000
FEW_DRAWS = 20  # enough for a predictive check


class TaskDraws(NamedTuple):
    """S draws from the training tasks' Gibbs posteriors. Arrays are in the data's units.

    Attributes:
        latents: (S, tasks, ...): the sites of `prior`, or where those are weights, the function.
            A site whose shape depends on a task's size has no task axis, and is left out.
        targets: (S, points, ...), drawn from the likelihood at those same hypotheses.
        log_likelihood: (S, points), of the observed targets there; NaN if rows have none.
    """

    latents: Sites
    targets: np.ndarray
    log_likelihood: np.ndarray


def affordable_draws(posterior: Fit, tasks: Tasks) -> int:
    """For how many φ the tasks' posteriors are found without being asked for."""
    solver = posterior.adaptation(None)
    most = _MOST_OPTIMISED if solver.runs_a_method else _MOST_ESTIMATED
    return max(FEW_DRAWS, (_MOST_EXACT if solver.is_exact else most) // len(tasks.x))


def task_draws(posterior: Fit, tasks: Tasks, z: Tensor, seed: int, latents: bool) -> TaskDraws:
    """One draw under each row of z."""
    model, solver = posterior.model, posterior.adaptation(None)
    targets = np.full((len(z), *tasks.y.shape), np.nan)
    log_likelihood = np.full((len(z), len(tasks.x)), np.nan)
    sites: dict[str, list[tuple[slice, np.ndarray, Tensor]]] = {}
    with isolated(seed), torch.no_grad():
        phis = posterior.constrain(z)
        pad = model.hypotheses.can_pad and solver.takes_padding
        for rows, positions, batch in blocks(posterior, tasks, len(z), pad=pad):
            some = {name: value[rows] for name, value in phis.items()}
            adapted = solver.adapt(model, some, batch, posterior.temperatures.powers(batch.sizes))
            hypotheses = adapted.draw_under_each_prior()
            if latents:
                for name, value in _latents(model, adapted, hypotheses, tasks, positions).items():
                    sites.setdefault(name, []).append((rows, positions, value.cpu()))
            if can_predict(posterior):
                drawn, terms = _replicates(model, adapted, hypotheses)
                places = _places(tasks, positions, batch)
                targets[rows, places] = simulation.in_data_units(model, drawn[:, batch.mask])
                log_likelihood[rows, places] = terms[:, batch.mask].cpu().numpy()
    log_likelihood += simulation.log_jacobians(model, tasks)
    return TaskDraws(_assembled(sites, len(z), len(tasks)), targets, log_likelihood)


def new_task_targets(posterior: Fit, tasks: Tasks, z: Tensor, seed: int) -> np.ndarray:
    """For each row of z, the targets of a fresh task at each training task's inputs."""
    drawn = np.empty((len(z), *tasks.y.shape))
    with isolated(seed), torch.no_grad():
        phis = posterior.constrain(z)
        for rows, positions, batch in blocks(posterior, tasks, len(z)):
            some = {name: value[rows] for name, value in phis.items()}
            values = simulation.draw_targets(posterior.model, some, batch)[:, batch.mask]
            places = _places(tasks, positions, batch)
            drawn[rows, places] = simulation.in_data_units(posterior.model, values)
    return drawn


def _places(tasks: Tasks, positions: np.ndarray, batch: Batch) -> np.ndarray:
    """Where the batch's real points lie among all."""
    places = tasks.offsets[positions, None] + np.arange(batch.mask.shape[1])
    return places[batch.mask.cpu().numpy()]


def _replicates(model: Model, adapted: Adapted, z: Tensor) -> tuple[Tensor, Tensor]:
    independently = model.hypotheses.independently

    def one_prior(phi: Sites, rows: Tensor) -> tuple[Tensor, Tensor]:
        return independently(
            lambda row, task: replicate(model, phi, row, task), rows, adapted.context
        )

    return independently(one_prior, adapted.phis, z)


def _latents(
    model: Model, adapted: Adapted, z: Tensor, tasks: Tasks, positions: np.ndarray
) -> Sites:
    schema = tasks.schema
    if model.family.is_opaque:
        is_ordered = len(schema.classes or ()) <= 2 or schema.targets[0].ordered
        if schema.image_shape or not is_ordered:
            return {}
        return _function(adapted, model.data.batch(_typical_rows(tasks, positions)))

    def one_prior(phi: Sites, rows: Tensor) -> Sites:
        return model.hypotheses.over_tasks(
            lambda row, task: model.hypotheses.values(phi, row, task), rows, adapted.context
        )

    return model.hypotheses.over(one_prior, adapted.phis, z)


def _assembled(
    sites: dict[str, list[tuple[slice, np.ndarray, Tensor]]], draws: int, tasks: int
) -> Sites:
    """Those sites that all tasks have, and in one shape."""
    whole = {}
    for name, parts in sites.items():
        first = parts[0][2]
        is_alike = all(value.shape[2:] == first.shape[2:] for *_, value in parts)
        if is_alike and sum(value.shape[:2].numel() for *_, value in parts) == draws * tasks:
            whole[name] = first.new_empty(draws, tasks, *first.shape[2:])
            for rows, positions, value in parts:
                whole[name][rows, positions] = value
    return whole


def _typical_rows(tasks: Tasks, positions: np.ndarray) -> Tasks:
    """For each task, one row at the typical input of all tasks."""
    point = simulation.typical_input(tasks.schema, tasks.x.numpy())[None]
    own = tasks[positions]
    rows = Tasks.from_inputs([torch.from_numpy(point)], tasks.schema)[np.zeros(len(own), int)]
    return simulation.described_as(rows, own)


def _function(adapted: Adapted, rows: Batch) -> Sites:
    """A normal draw of each task's expected target, in the data's units."""
    model, mixture = adapted.model, adapted.predict(rows)
    scaling = model.data.scaling
    chosen = adapted.component_of_each_prior(), torch.arange(len(rows.x)), 0
    mean = mixture.apply(lambda fn, y: distributions.mean(fn))[chosen]
    variance = mixture.apply(lambda fn, y: distributions.variance(fn)) - mixture.noise_variance()
    drawn = mean + variance[chosen].nan_to_num(0.0).clamp(min=0).sqrt() * torch.randn_like(mean)
    if classes := model.data.schema.classes:
        drawn = drawn.clamp(0, len(classes) - 1)
    return {"task_function": scaling.y_shift + scaling.y_scale * drawn.cpu()}
