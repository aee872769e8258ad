"""The three ordinary Pyro models that a hyper-prior, a prior and a likelihood make."""

import random
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyro
import torch
from pyro.contrib.autoname import scope
from torch import Tensor

from ..errors import InputError
from ..runtime.isolation import seeded, validation
from ..runtime.tracing import PyroModel, RunGiven, RunTypical, Sites
from ..settings import check_count, check_positive
from ..tasks import Batch, Tasks, group_by_size
from .moments import condensed, rows_needed
from .objectives import PACOH, Objective, Trainable
from .solver import Exact
from .temperatures import Temperatures


@dataclass(frozen=True)
class Shard:
    """One of `count` processes that share the tasks of each batch."""

    rank: int
    count: int


@dataclass(frozen=True, eq=False)
class MetaTarget:
    """The hyper-posterior as a Pyro model: the hyper-prior, and a weighted factor for each task.

    Attributes:
        batch_size: tasks drawn at each call, or None for all. The plate scales them up to n.
        fixed_noise: give the objective the same random numbers at each call.
        shard: work out only this share of the tasks. The mean over the shards is the whole.
    """

    model: Trainable
    tasks: Tasks
    objective: Objective
    temperatures: Temperatures
    batch_size: int | None = None
    fixed_noise: bool = False
    shard: Shard | None = None

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)

    def __call__(self, indices: Any = None) -> Sites:
        """Run the model, on the tasks at `indices` if they are given."""
        phi = self.model.hyper_prior()
        if indices is not None:
            positions, batches = self._grouped(np.asarray(indices))
        elif self.batch_size is None or self.batch_size >= len(self.tasks):
            positions, batches = self._all_tasks
        else:
            positions, batches = self._grouped(self._subsample(self.batch_size))
        objective = self.objective.for_fixed_noise() if self.fixed_noise else self.objective
        # Outside the plate, so that the plates of the user's likelihood get their usual axes.
        with pyro.poutine.block(), validation(False), self._noise():
            like = self.model.data.like
            cast = {
                name: v if v.dtype == like["dtype"] else v.to(**like) for name, v in phi.items()
            }
            groups = positions.split([len(weights) for _, weights in batches])
            phis = (self.model.for_tasks(cast, group) for group in groups)
            parts = [
                weights * objective(self.model, own, batch, self.temperatures)
                for own, (batch, weights) in zip(phis, batches, strict=True)
            ]
        subsample = positions if len(positions) < len(self.tasks) else None
        with pyro.plate("tasks", len(self.tasks), subsample=subsample):
            pyro.factor("evidence", parts[0] if len(parts) == 1 else torch.cat(parts))
        return phi

    def _noise(self) -> Any:
        if self.fixed_noise:
            return seeded(0)
        if self.shard:  # shards use up unlike amounts of the stream, and must stay in step
            return seeded(int(torch.randint(2**31, ())) + self.shard.rank)
        return nullcontext()

    def _subsample(self, count: int) -> np.ndarray:
        """Pyro's plate would shuffle all n indices; this takes time in proportion to the batch."""
        stream = random.Random(int(torch.randint(2**62, ())))
        return np.array(stream.sample(range(len(self.tasks)), count))

    @cached_property
    def _all_tasks(self) -> tuple[Tensor, list[tuple[Batch, Tensor]]]:
        positions, batches = self._grouped(np.arange(len(self.tasks)))
        if self.points == len(self.tasks.x):
            return positions, batches
        rows, weights = zip(*batches, strict=True)
        return positions, [(condensed(rows), torch.cat(weights))]

    @cached_property
    def points(self) -> int:
        """The rows that a call on all tasks reads: fewer than theirs, if their moments will do."""
        is_plain = self.objective == PACOH(Exact()) and self.temperatures.beta is None
        needs_moments = is_plain and self.model.needs_only_moments
        return rows_needed(self.tasks) if needs_moments else len(self.tasks.x)

    def _grouped(self, indices: np.ndarray) -> tuple[Tensor, list[tuple[Batch, Tensor]]]:
        """The positions of our share of `indices`, and its batches with their tasks' weights."""
        shard = self.shard or Shard(0, 1)
        own = indices[shard.rank :: shard.count]
        groups = group_by_size(self.tasks.sizes[own], pad=self.model.hypotheses.can_pad_evidence)
        batches = [self.model.data.batch(self.tasks, own[group]) for group in groups]
        share = len(own) * shard.count / len(indices)  # 1 if the shards are of one size
        weighted = [(batch, share * self.temperatures.weights(batch.sizes)) for batch in batches]
        return torch.from_numpy(own[np.concatenate(groups)]), weighted


def gibbs_model(
    model: Trainable, phi: Mapping[str, Any], batch: Batch, beta: float | None
) -> PyroModel:
    """The prior at φ, and the likelihood of a batch's one task to the power β/m."""
    task = batch.take(0)
    if beta is not None:
        check_positive("beta", beta)
    values = _checked_phi(model, phi)

    def gibbs() -> Any:
        hypothesis = model.prior(values, task.x, task.covariates, **task.extras)
        if len(task.x):
            with pyro.poutine.scale(scale=1.0 if beta is None else beta / len(task.x)):
                model.likelihood(hypothesis, task.x, task.y, **task.extras)
        return hypothesis

    return gibbs


def _checked_phi(model: Trainable, phi: Mapping[str, Any]) -> Sites:
    run = RunTypical()
    run.call(model.hyper_prior)
    values = {}
    for name, site in run.latent.items():
        value = torch.as_tensor(phi[name], **model.data.like) if name in phi else None
        if value is None or value.shape != site.value.shape:
            given = "nothing" if value is None else f"shape {tuple(value.shape)}"
            raise InputError(
                f"phi must hold one value of site {name!r}, of shape {tuple(site.value.shape)}, "
                f"but has {given}. One draw of a posterior is posterior.guide()."
            )
        values[name] = value
    return RunGiven(values).call(model.hyper_prior)


def generative_model(model: Trainable, tasks: Tasks, observed: bool) -> PyroModel:
    """φ, then each task's hypothesis and targets, one task after another."""
    scaling = model.data.scaling
    batches = [model.data.batch(tasks, [i]) for i in range(len(tasks))]

    def generative() -> Tensor | None:
        phi = model.hyper_prior()
        targets = []
        for i in pyro.plate("tasks", len(batches)):
            task = batches[i].take(0)
            with scope(prefix=f"task{i}"):
                hypothesis = model.prior(phi, task.x, task.covariates, **task.extras)
                if observed:
                    model.likelihood(hypothesis, task.x, task.y, **task.extras)
                else:
                    targets.append(model.hypotheses.simulate(hypothesis, task))
        if observed:
            return None
        drawn = torch.cat(targets)
        return pyro.deterministic(
            "y", scaling.y_shift.to(drawn) + scaling.y_scale.to(drawn) * drawn
        )

    return generative
