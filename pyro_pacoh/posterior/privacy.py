"""Leaving out of a saved prior the pooled levels that would give a task away.

The label, the size and the effect of a level that only one task has describe that task. To a loaded
prior such a level is new, so it is learned again from the context that comes with it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..families.pooling.survey import saved_levels, with_levels
from ..runtime.isolation import isolated
from ..runtime.tracing import RunAt, RunGiven
from ..tasks import Schema, Tasks
from ..tasks.names import matches
from .fit import Fit
from .training import Training, digest, shared_levels


def public_levels(fits: Sequence[Fit], training: Training) -> list[np.ndarray]:
    """For each pooled column, a mask of the levels that may be saved."""
    data = fits[0].model.data
    masks = [np.ones(len(column.levels), bool) for column in data.schema.pooled]
    if are_surveyed(fits):  # which an older file is too, though it lacks its tasks
        surveyed = saved_levels(data.statistics)
        for i, mask in enumerate(masks):
            mask &= i in surveyed and surveyed[i].spans_tasks.cpu().numpy()
    elif training.shared_levels:
        masks = list(training.shared_levels)
    return _without_the_key(data.schema, masks)


def are_surveyed(fits: Sequence[Fit]) -> bool:
    """Whether the library owns the levels' sites, and so can take some out."""
    return all(fit.model.data.statistics.of_whole_tasks for fit in fits)


def _without_the_key(schema: Schema, masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A part of the tasks' key names them, as the patient does two eyes."""
    pairs = zip(schema.pooled, masks, strict=True)
    return [mask & (not matches(column.name, schema.task_columns)) for column, mask in pairs]


def unlabelled(schema: Schema, masks: Sequence[np.ndarray]) -> Schema:
    """For a user's code, which counts on the levels' numbers: the others only lose their labels."""
    columns = []
    for column, mask in zip(schema.pooled, masks, strict=True):
        needed = range(len(np.trim_zeros(mask, "b")))
        levels = tuple(column.levels[i] if mask[i] else f"(level {i}, not saved)" for i in needed)
        columns.append(replace(column, levels=levels))
    return replace(schema, pooled=tuple(columns))


def with_labels(fit: Fit, tasks: Any, training: Training) -> Fit:
    """The inverse of `unlabelled`, if these are the training tasks."""
    if not isinstance(tasks, Tasks) or tasks.schema == fit.schema or not fit.schema.pooled:
        return fit
    masks = _without_the_key(tasks.schema, shared_levels(tasks))
    if unlabelled(tasks.schema, masks) != fit.schema or digest(tasks) != training.digest:
        return fit
    return replace(fit, model=fit.model.attach(replace(fit.model.data, schema=tasks.schema)))


def restricted(fit: Fit, masks: list[np.ndarray]) -> tuple[Fit, Tensor]:
    """The fit's model and priors with these levels alone, and the coordinates of φ that remain."""
    if all(mask.all() for mask in masks):
        return fit, torch.arange(fit.priors.shape[-1])
    model = fit.model.attach(with_levels(fit.model.data, masks))
    kept = {
        f"pooled.{column.name}.effects": torch.from_numpy(mask)
        for column, mask in zip(fit.schema.pooled, masks, strict=True)
    }

    def prior(phi: dict[str, Tensor]) -> Tensor:
        """An effect's coordinate depends on the other levels, so it is found anew."""
        run = RunGiven({name: v[..., kept[name]] if name in kept else v for name, v in phi.items()})
        run.call(model.hyper_prior)
        return run.unconstrained()

    with isolated(0), torch.no_grad():
        rows = [{name: v[k] for name, v in fit.phis.items()} for k in range(len(fit.priors))]
        priors, run = torch.stack([prior(phi) for phi in rows]), RunAt(fit.priors[0])
        run.call(fit.model.hyper_prior)
    remain = [
        kept[name].repeat(size // len(kept[name]))
        if name in kept
        else torch.ones(size, dtype=torch.bool)
        for name, size in zip(run.latent, run.sizes, strict=True)
    ]
    return replace(fit, model=model, priors=priors), torch.cat(remain).nonzero()[:, 0]
