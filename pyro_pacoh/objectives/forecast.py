"""Training on episodes that are cut as they will be in use."""

import math
from dataclasses import dataclass, replace
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor

from ..model.base import Model
from ..model.gaussian.exact import NormalTargets, log_evidence
from ..model.gaussian.program import GaussianProgram, TaskPrior
from ..model.objectives import Fidelity, Objective
from ..model.temperatures import Temperatures
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks

_MOST_QUERIES = 32
_MOST_INDEPENDENT = 6


@dataclass(frozen=True)
class Forecast(Objective):
    """The log density of each later point of a task, given only its first `context_size` points.

    The evidence scores each point given all earlier ones, so it rewards the next step. This
    rewards what a forecast is asked for, which matters when the model is wrong or tasks drop out.
    The model must be Gaussian, with one target.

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
        context, query, weights = self.episodes(batch)
        program, power = model.gaussian, temperatures.powers(batch.sizes)
        assert program
        errors, log_slopes, df, here = self.errors(program, phi, context, power, query)
        law = dist.Normal(0.0, 1.0) if df is None else dist.StudentT(df[:, None])
        later = (weights * (law.log_prob(errors) + log_slopes)).sum(-1)
        return self.context_weight * log_evidence(here, context, power) + later

    def episodes(self, batch: Batch) -> tuple[Batch, Batch, Tensor]:
        """The contexts, evenly spaced later points, and the weight of each of those."""
        points = batch.mask.shape[1]
        steps, size = torch.arange(points).to(batch.y), min(self.context_size, points)
        keys = steps if self.position is None else batch.x[..., self.position]
        order = keys.where(batch.mask, torch.inf).argsort(dim=-1, stable=True)
        count = min(max(points - size, 1), _MOST_QUERIES)
        later = (batch.sizes - size).clamp(min=0)[:, None]
        taken = later.clamp(1, count)
        chosen = size + ((steps[:count] + 0.5) * later / taken).long()
        query = batch.take(points=order.gather(1, chosen.clamp(max=points - 1)))
        # A task's forecasts err together, so q of them count as √q independent ones.
        weights = later.clamp(max=_MOST_INDEPENDENT).sqrt() / taken * (steps[:count] < taken)
        own = query.powers(torch.ones_like(batch.sizes))
        return batch.take(points=order[:, :size]), query, weights * own

    @staticmethod
    def errors(
        program: GaussianProgram, phi: Sites, context: Batch, power: Tensor, query: Batch
    ) -> tuple[Tensor, Tensor, Tensor | None, TaskPrior]:
        """The standardised errors, their log slopes in y, ν, and the context's prior."""
        (here, there), powers = program.pair(phi, context, query), context.powers(power)
        y, noise, _ = NormalTargets.of(here, context)
        update = here.functions.update(y, powers / noise.square())
        mean, variance = there.functions.posterior(here.functions.process, update)
        y, noise, log_constant = NormalTargets.of(there, query)
        variance, df = variance + noise.square(), here.df
        if df is not None:
            before, df = df, df + powers.sum(-1)
            variance = variance * ((before + update.quadratic) / df)[:, None]
        log_slopes = log_constant + (noise.square() * (2 * math.pi) / variance).log() / 2
        return (y - mean) * variance.rsqrt(), log_slopes, df, here
