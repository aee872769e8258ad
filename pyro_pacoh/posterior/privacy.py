"""Leaving out of a saved prior the pooled levels that would give a task away.

The label, the size and the effect of a level that only one task has describe that task. To a loaded
prior such a level is new, so it is learned again from the context that comes with it.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..families.pooling.survey import with_levels
from ..runtime.isolation import isolated
from ..runtime.tracing import RunAt, RunGiven
from ..tasks.names import matches
from .fit import Fit

# A part of the tasks' key must span more, since a patient's two eyes are two tasks but one person.
_LEAST_TASKS, _LEAST_TASKS_OF_A_KEY = 2, 3


def shared_levels(fit: Fit) -> list[np.ndarray]:
    """For each pooled column, a mask of the levels that may be saved."""
    schema, tasks, masks = fit.schema, fit.tasks, []
    has_sites = dict(fit.model.data.statistics.pooled)
    for i, column in enumerate(schema.pooled):
        count = len(column.levels)
        if tasks is None:  # loaded; without effects, each level lay within one task
            is_idle = f"pooled.{column.name}.scale" in fit.phis and i not in has_sites
            masks.append(np.full(count, not is_idle))
            continue
        levels = np.unique([tasks.extras["levels"][:, i].numpy(), tasks.owners], axis=1)[0]
        spans = np.bincount(levels[(levels >= 0) & (levels < count)], minlength=count)
        is_key = matches(column.name, schema.task_columns)
        masks.append(spans >= (_LEAST_TASKS_OF_A_KEY if is_key else _LEAST_TASKS))
    return masks


def restricted(fit: Fit, masks: list[np.ndarray]) -> tuple[Fit, Tensor]:
    """The fit's model and priors with these levels alone, and the coordinates of φ that remain."""
    # A user's code has no such statistics. It counts on the levels' numbers, and keeps them all.
    if all(mask.all() for mask in masks) or not fit.model.data.statistics.of_whole_tasks:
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
