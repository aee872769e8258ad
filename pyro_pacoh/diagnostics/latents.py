"""The training tasks' own latents, drawn once under each φ."""

import numpy as np
import torch
from torch import Tensor

from ..families.linear import Linear
from ..model.predictive import Adapted
from ..model.sampling import ImportanceSampling
from ..model.solver import TaskSolver
from ..posterior import simulation
from ..posterior.fit import Fit
from ..runtime import distributions
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks, group_by_size

_DRAWS_AT_ONCE = 128
_POINTS_AT_ONCE = 256
# Draws times points: some ten seconds' work.
_MOST_WORK = 500_000


def is_quick(posterior: Fit, tasks: Tasks, draws: int) -> bool:
    return not posterior.adaptation(None).runs_a_method and draws * len(tasks.x) <= _MOST_WORK


def task_latents(posterior: Fit, tasks: Tasks, z: Tensor, seed: int) -> Sites:
    """By name, (S, tasks, ...): the sites of `prior`, or where those are weights, the function.

    A site whose shape depends on a task's size has no task axis, and is left out.
    """
    model, adaptation = posterior.model, _adaptation(posterior)
    groups = group_by_size(tasks.sizes, pad=model.hypotheses.can_pad, max_points=_POINTS_AT_ONCE)
    found = []
    with isolated(seed), torch.no_grad():
        phis = [posterior.constrain(rows) for rows in z.split(_DRAWS_AT_ONCE)]
        for positions in groups:
            batch = model.data.batch(tasks, positions)
            power, parts = posterior.temperatures.powers(batch.sizes), []
            for some in phis:
                adapted = adaptation.adapt(model, some, batch, power)
                if model.family.is_opaque:
                    parts.append(_function(adapted, _typical_rows(posterior, tasks, positions)))
                else:
                    parts.append(_sites(adapted))
            found.append({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
    order = np.argsort(np.concatenate(groups))
    return {
        name: torch.cat([each[name] for each in found], 1)[:, order]
        for name, first in found[0].items()
        if all(name in each and each[name].shape[2:] == first.shape[2:] for each in found)
    }


def _adaptation(posterior: Fit) -> TaskSolver:
    """`Linear`'s closed form draws one prior and task at a time; this is batched, and as exact."""
    is_linear = isinstance(posterior.model, Linear)
    return ImportanceSampling() if is_linear else posterior.adaptation(None)


def _components(adapted: Adapted) -> Tensor:
    """One component for each prior and task, (K, B)."""
    priors, _, count = adapted.log_weights.shape
    chosen = torch.distributions.Categorical(logits=adapted.log_weights).sample()
    return chosen + count * torch.arange(priors).to(chosen)[:, None]


def _sites(adapted: Adapted) -> Sites:
    hypotheses = adapted.model.hypotheses

    def one_prior(phi: Sites, z: Tensor) -> Sites:
        return hypotheses.over_tasks(
            lambda row, task: hypotheses.values(phi, row, task), z, adapted.context
        )

    return hypotheses.over(one_prior, adapted.phis, adapted.draw(_components(adapted)))


def _typical_rows(posterior: Fit, tasks: Tasks, positions: np.ndarray) -> Batch:
    """For each task, one row at the typical input of all tasks."""
    point = simulation.typical_input(tasks.schema, tasks.x.numpy())[None]
    own = tasks[positions]
    rows = Tasks.from_inputs([torch.from_numpy(point)], tasks.schema)[np.zeros(len(own), int)]
    return posterior.model.data.batch(simulation.described_as(rows, own))


def _function(adapted: Adapted, rows: Batch) -> Sites:
    """A normal draw of each task's expected target, in the data's units."""
    model, mixture = adapted.model, adapted.predict(rows)
    scaling, chosen = model.data.scaling, (_components(adapted), torch.arange(len(rows.x)), 0)
    mean = mixture.apply(lambda fn, y: distributions.mean(fn))[chosen]
    variance = mixture.apply(lambda fn, y: distributions.variance(fn)) - mixture.noise_variance()
    drawn = mean + variance[chosen].nan_to_num(0.0).clamp(min=0).sqrt() * torch.randn_like(mean)
    if classes := model.data.schema.classes:
        drawn = drawn.clamp(0, len(classes) - 1)
    return {"task_function": scaling.y_shift + scaling.y_scale * drawn.cpu()}
