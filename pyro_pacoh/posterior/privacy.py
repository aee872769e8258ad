"""Leaving out of a saved prior the pooled levels that would give a task away.

The label, the size and the effect of a level that only one task has describe that task. To a loaded
prior such a level is new, so it is learned again from the context that comes with it.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..families.pooling.survey import saved_levels, with_levels
from ..runtime.isolation import isolated
from ..runtime.tracing import RunAt, RunGiven
from ..tasks.names import matches
from .fit import Fit


def shared_levels(fits: Collection[Fit]) -> list[np.ndarray]:
    """For each pooled column, a mask of the levels that may be saved.

    They span several tasks, and are no part of the tasks' key, as the patient of two eyes is.
    """
    data = next(iter(fits)).model.data
    masks = [np.ones(len(column.levels), bool) for column in data.schema.pooled]
    if not all(fit.model.data.statistics.of_whole_tasks for fit in fits):
        return masks  # a user's code counts on the levels' numbers
    surveyed = saved_levels(data.statistics)
    for i, column in enumerate(data.schema.pooled):
        is_open = i in surveyed and not matches(column.name, data.schema.task_columns)
        masks[i] &= is_open and surveyed[i].spans_tasks.cpu().numpy()
    return masks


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
