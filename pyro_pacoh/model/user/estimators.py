"""The solver that suits a user's model, chosen by trying each on it."""

import math
from typing import Any

import numpy as np
import torch

from ...inference.target import frame_of
from ...runtime.tracing import Sites
from ...tasks import Tasks, group_by_size
from ...tasks.splitting import spaced
from ..defaults import is_small
from ..gaussian.declared import Declared
from ..gaussian.probed import Probed
from ..gaussian.verification import (
    holds,
    ignores_padding,
    looks_linear,
    small_batch,
    some_prior,
    varied_batches,
)
from ..proposal import MOST_FOR_EIGEN
from ..sampling import MOST_FOR_IMPORTANCE, ImportanceSampling, missed_mass
from ..solver import TaskModel
from .hypotheses import UserHypotheses
from .survey import task_at

_MOST_LATENTS = 5000  # that grow with the rows, and so have a sparse Hessian
_MOST_FOR_QUADRATURE = 3  # with so few latents it is closer than a variational bound
_DRAWS, _LEAST_EFFECTIVE = 256, 4.0
_HESSIAN_ENTRIES_A_STEP, _LEAST_BATCH = 200_000, 4
_ROWS_IN_ONE_STEP = 2000
_FEW_LATENTS = 8  # fewer save no time
_PRIORS_TO_SCAN, _TASKS_TO_SCAN, _ROWS_TO_SCAN, _ROWS_OF_A_CONTEXT = 3, 12, 200, 3
_MOST_MISSED, _WORK_OF_A_SCAN = 0.05, 10


def gaussian_reading(model: TaskModel, tasks: Tasks, has_ready_parts: bool) -> dict[str, Any]:
    """The capabilities of a latent Gaussian model, if the code is one; otherwise none."""
    capabilities = model.data.capabilities
    is_plain = not (
        capabilities.discrete or capabilities.summed_sites or capabilities.cannot_predict
    )
    if not (
        is_plain and capabilities.has_continuous_latents and capabilities.predicts == "distribution"
    ):
        return {}
    phi, few = some_prior(model), small_batch(model, tasks)
    declared, probed = Declared(model), Probed(model)
    batches = varied_batches(model, tasks)
    short = [batch.take(points=slice(_ROWS_TO_SCAN)) for batch in batches]
    is_declared = (
        has_ready_parts and holds(declared, phi, short) and ignores_padding(declared, phi, few)
    )
    if is_declared and not declared.structure.has_outer:
        return {"evidence": "declared"}
    is_linear = looks_linear(probed, phi, batches[0]) and holds(probed, phi, batches)
    size = most_latents(model.hypotheses, tasks)  # type: ignore[arg-type]
    if is_linear and (probed.structure.is_conjugate or size > _MOST_FOR_QUADRATURE):
        can_pad = capabilities.is_pointwise and ignores_padding(probed, phi, batches[0])
        return {"evidence": "probed", "can_pad_evidence": capabilities.can_pad_evidence or can_pad}
    return {"evidence": "declared"} if is_declared and declared.structure.has_head else {}


def sampled_reading(model: TaskModel, phi: Sites, tasks: Tasks) -> dict[str, Any]:
    """The capabilities of any other model."""
    return {"evidence": _better_estimator(model, phi, tasks), "several_modes": _modes(model, tasks)}


def _modes(model: TaskModel, tasks: Tasks) -> str | None:
    """Scan some tasks under some priors. A few rows may allow modes that many rule out."""
    capabilities = model.data.capabilities
    is_plain = not (capabilities.discrete or capabilities.grows or capabilities.has_flexible_prior)
    if not is_plain or not 0 < model.hypotheses.size() <= MOST_FOR_EIGEN:
        return None
    is_batched = capabilities.can_vectorize and capabilities.can_vectorize_tasks
    priors = [some_prior(model) for _ in range(_PRIORS_TO_SCAN if is_batched else 1)]
    phis = {name: torch.stack([phi[name] for phi in priors]) for name in priors[0]}
    some = tasks[spaced(len(tasks), _TASKS_TO_SCAN if is_batched else 1)]
    for name, rows in (("tasks", _ROWS_TO_SCAN), ("contexts", _ROWS_OF_A_CONTEXT)):
        for group in group_by_size(some.sizes.clip(max=rows), pad=model.hypotheses.can_pad):
            batch = model.data.batch(some, group).take(points=slice(rows))
            if missed_mass(model, phis, batch).max() > _MOST_MISSED:
                return name
    return None


def _better_estimator(model: TaskModel, phi: Sites, tasks: Tasks) -> str:
    """ "importance" or "prior".

    Latents for each point leave prior sampling no chance. For others, a Laplace approximation that
    does not hold, as for a network, is not worth its cost.
    """
    size = most_latents(model.hypotheses, tasks)  # type: ignore[arg-type]
    if size <= MOST_FOR_EIGEN or (model.data.capabilities.grows and size <= _MOST_LATENTS):
        return "importance"
    if size > MOST_FOR_IMPORTANCE:
        return "prior"
    found = []
    for position in np.argsort(-tasks.sizes, kind="stable")[:3]:
        batch = model.data.batch(tasks, [position])
        found.append(ImportanceSampling(_DRAWS).estimate(model, phi, batch, batch.sizes**0))
    effective = torch.cat([each.sample_size for each in found]).nan_to_num(0.0).median()
    return "importance" if effective >= _LEAST_EFFECTIVE else "prior"


def tasks_per_step(hypotheses: UserHypotheses, tasks: Tasks, usual: int) -> int:
    """All tasks of a short table, which spares φ a batch's noise; few if Hessians are large."""
    if hypotheses.capabilities.evidence == "prior":
        return usual
    size = frame_of(hypotheses.model.hyper_prior)[0].numel()
    if len(tasks.x) <= _ROWS_IN_ONE_STEP and is_small(size, work_of(hypotheses, tasks)):
        usual = max(usual, len(tasks))
    affordable = _HESSIAN_ENTRIES_A_STEP // max(1, most_latents(hypotheses, tasks)) ** 2
    return min(usual, max(_LEAST_BATCH, affordable))


def work_of(hypotheses: UserHypotheses, tasks: Tasks) -> float:
    """`Defaults.work`: rows times a task's latents."""
    capabilities = hypotheses.capabilities
    work = (
        len(tasks.x) * len(hypotheses.choices) * max(_FEW_LATENTS, most_latents(hypotheses, tasks))
    )
    is_batched = capabilities.can_vectorize and capabilities.can_vectorize_tasks
    is_smooth = not capabilities.has_flexible_prior and capabilities.predicts != "point"
    work *= _WORK_OF_A_SCAN if capabilities.several_modes == "tasks" else 1
    return work if is_batched and is_smooth else math.inf


def most_latents(hypotheses: UserHypotheses, tasks: Tasks) -> int:
    """Those of the largest task."""
    return hypotheses.size(task_at(hypotheses.model.data, tasks, int(tasks.sizes.argmax())))
