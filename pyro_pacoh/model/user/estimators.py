"""The estimator of the evidence that suits a user's model, chosen by trying both."""

import math

import numpy as np
import torch

from ...inference.target import frame_of
from ...runtime.tracing import Sites
from ...tasks import Tasks
from ..adaptation import TaskModel
from ..defaults import is_small
from ..evidence import ImportanceSampling, PriorSampling
from ..proposal import MOST_FOR_EIGEN
from .hypotheses import UserHypotheses
from .survey import task_at

_MOST_LATENTS = 1000  # a task's Hessian has their square
_DRAWS, _LEAST_EFFECTIVE = 256, 4.0
_HESSIAN_ENTRIES_A_STEP, _LEAST_BATCH = 200_000, 4
_ROWS_IN_ONE_STEP = 2000
_FEW_LATENTS = 8  # fewer save no time


def better_estimator(model: TaskModel, phi: Sites, tasks: Tasks) -> str:
    """ "importance" or "prior". Both estimates are low on average, so the higher is the better.

    A Laplace approximation that does not hold, as for a network, is not worth its cost. Latents
    for each point leave prior sampling no chance, so there the higher estimate alone decides.
    """
    size = most_latents(model.hypotheses, tasks)  # type: ignore[arg-type]
    if size <= MOST_FOR_EIGEN or size > _MOST_LATENTS:
        return "importance" if size <= MOST_FOR_EIGEN else "prior"
    found = []
    for position in np.argsort(-tasks.sizes, kind="stable")[:3]:
        batch = model.data.batch(tasks, [position])
        power = torch.ones_like(batch.sizes)
        estimators = ImportanceSampling(_DRAWS), PriorSampling(_DRAWS)
        near, blind = (each.estimate(model, phi, batch, power) for each in estimators)
        found.append(torch.cat([near.sample_size, near.log_evidence - blind.log_evidence]))
    effective, gain = torch.stack(found).nan_to_num(0.0).median(0).values
    holds = effective >= _LEAST_EFFECTIVE or (model.data.capabilities.grows and gain > 0)
    return "importance" if holds else "prior"


def tasks_per_step(hypotheses: UserHypotheses, tasks: Tasks, usual: int) -> int:
    """All tasks of a short table, which spares φ a batch's noise; few if Hessians are large."""
    if hypotheses.capabilities.evidence != "importance":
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
    return work if is_batched and is_smooth else math.inf


def most_latents(hypotheses: UserHypotheses, tasks: Tasks) -> int:
    """Those of the largest task."""
    return hypotheses.size(task_at(hypotheses.model.data, tasks, int(tasks.sizes.argmax())))
