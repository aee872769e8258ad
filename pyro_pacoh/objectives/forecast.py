"""Training on episodes that are cut as they will be in use."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..model.base import Model
from ..model.evidence import closed_form_of
from ..model.objectives import Fidelity, Objective
from ..model.temperatures import Temperatures
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks

_MOST_QUERIES = 6


@dataclass(frozen=True)
class Forecast(Objective):
    """The log density of each later point of a task, given only its first `context_size` points.

    The evidence scores each point given all earlier ones, so it rewards the next step. This
    rewards what a forecast is asked for, which matters when the model is wrong or tasks drop out.
    Each density is a ratio of two evidences, so the model must have them in closed form.

    Args:
        position: of the input that orders the points; None takes them as they come.
        context_weight: that of the context's own evidence, which keeps φ from overfitting.
    """

    context_size: int
    position: int | None = None
    context_weight: float = 0.3

    name = "forecast"

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        return replace(self, context_size=context_size or self.context_size)

    @property
    def fidelity(self) -> Fidelity:
        return "exact"

    def __call__(
        self, model: Model, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        tasks, points = batch.mask.shape
        steps, size = torch.arange(points).to(batch.y), min(self.context_size, points)
        keys = steps if self.position is None else batch.x[..., self.position]
        order = keys.where(batch.mask, torch.inf).argsort(dim=-1, stable=True)
        context, power = batch.take(points=order[:, :size]), temperatures.powers(batch.sizes)
        known = closed_form_of(model).log_evidence(phi, context, power)
        if not (count := min(points - size, _MOST_QUERIES)):
            return self.context_weight * known
        later = (batch.sizes - size).clamp(min=0)
        taken = later.clamp(1, count)[:, None]
        chosen = size + ((steps[:count] + 0.5) * later[:, None] / taken).long()
        each = torch.arange(tasks, device=order.device).repeat_interleave(count)
        last = order.gather(1, chosen.clamp(max=points - 1)).view(-1, 1)
        extended = batch.take(each, torch.cat([order[each, :size], last], 1))
        gains = (
            closed_form_of(model).log_evidence(phi, extended, power[each]).view(tasks, count)
            - known[:, None]
        )
        average = (gains * (steps[:count] < taken)).sum(-1) / taken[:, 0]
        # A task's forecasts err together, so q of them count as √q independent ones.
        return self.context_weight * known + later.clamp(max=_MOST_QUERIES).sqrt() * average
