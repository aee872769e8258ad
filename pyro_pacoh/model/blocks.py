"""A composite likelihood, for tasks too large to take whole in each step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.tracing import Sites
from ..settings import check_count
from ..tasks import Batch
from .predictive import Adapted
from .solver import Estimate, Exact, TaskModel, TaskSolver


@dataclass(frozen=True)
class Blocks(TaskSolver):
    """A large task's ln Z as the sum over random blocks of its points, each taken as a task.

    This composite likelihood ignores the correlation between blocks, so it is not a bound. In
    return a step's cost does not grow with a task's size. A task that fits in one block is left
    whole, and a new task is always adapted on all its points.

    Args:
        size: the points in a block.
        count: the most blocks of one task in a step. Their sum is scaled up to the whole task.
        evidence: how a block's ln Z is worked out.
    """

    size: int = 64
    count: int = 2
    evidence: TaskSolver = Exact()  # noqa: RUF009

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_count("count", self.count)

    def check(self, model: TaskModel) -> None:
        self.evidence.check(model)

    def estimate(self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        tasks, points = batch.mask.shape
        if points <= self.size:
            return self.evidence.estimate(model, phi, batch, power)
        count = min(self.count, points // self.size)
        keys = torch.rand(tasks, points, device=power.device) + ~batch.mask  # padding comes last
        chosen = keys.argsort(-1)[:, : count * self.size].reshape(-1, self.size)
        rows = torch.arange(tasks, device=power.device).repeat_interleave(count)
        blocks = batch.take(rows, chosen)
        terms, sample_size = self.evidence.estimate(model, phi, blocks, power[rows])
        share = blocks.sizes.view(tasks, count).sum(-1) / batch.sizes
        return Estimate(terms.view(tasks, count).sum(-1) / share, sample_size[::count])

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        return self.evidence.adapt(model, phis, context, power)
