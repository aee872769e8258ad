"""New tasks, adapted to their context points."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import torch

from ..errors import InputError
from ..inference.approximation import as_guide
from ..model.meta_model import MetaModel
from ..model.sampling import ImportanceSampling
from ..model.solver import SolverLike
from ..runtime.isolation import isolated
from ..runtime.tracing import PyroModel, Sites
from ..settings import check_count
from ..tasks import Schema, Tasks
from ..tasks.episodes import extended, with_queries
from . import lines
from .calibration import Calibration
from .gibbs import Gibbs, StackedGibbs
from .guards import warn_of_queries
from .prediction import Prediction
from .summary import summarise, units_note
from .training import Training

_DRAWS_IN_A_SUMMARY = 4000
_DRAWS_TO_RESAMPLE, _NUMBERS_TO_RESAMPLE = 2**15, 2**20


class Adapter(Protocol):
    """What adapted tasks and their scores need of a `Posterior`."""

    @property
    def schema(self) -> Schema: ...

    @property
    def training(self) -> Training: ...

    @property
    def calibration(self) -> Calibration | None: ...

    def prefix(self, member: str) -> str: ...

    def adapt_many(
        self,
        contexts: Tasks,
        *,
        method: SolverLike = None,
        weighted: bool | None = None,
        seed: int | None = 0,
    ) -> "TaskPosteriors": ...

    def conformed(self, tasks: Tasks) -> Tasks: ...

    def without_tasks(self) -> Self: ...


@dataclass(frozen=True, eq=False, repr=False)
class TaskPosteriors(Sequence["TaskPosterior"]):
    """Many adapted tasks, which predict in one batched call. Made by `adapt_many`."""

    posterior: Adapter
    contexts: Tasks
    adapted: StackedGibbs
    method: SolverLike
    weighted: bool | None
    seed: int | None

    def __len__(self) -> int:
        return len(self.contexts)

    def __getitem__(self, index: int) -> "TaskPosterior":  # type: ignore[override]
        position = range(len(self))[index]
        if len(self) == 1:
            return TaskPosterior(self)
        only = self.adapted.select(position)
        return TaskPosterior(replace(self, contexts=self.contexts[[position]], adapted=only))

    def predict(self, queries: Tasks | Iterable[Any]) -> Prediction:
        """Predict for each task: at `Tasks`, a long table, or a list or dict of inputs.

        Labelled queries meet the context of their label. The prediction holds the points of all
        tasks end to end, as `queries.y` does.
        """
        contexts, asked = with_queries(self.contexts, queries)
        return (self if contexts is self.contexts else self.readapted(contexts))._predict(asked)

    def readapted(self, contexts: Tasks) -> "TaskPosteriors":
        """Other contexts, adapted in the same way."""
        return self.posterior.adapt_many(
            contexts, method=self.method, weighted=self.weighted, seed=self.seed
        )

    def _predict(self, queries: Tasks) -> Prediction:
        warn_of_queries(self.posterior.training.extents, queries)
        prediction = self.adapted.predict(queries)
        if (calibration := self.posterior.calibration) is None:
            return prediction
        leading = self.adapted.leading
        is_usual = self.weighted in (None, leading.fit.weighs_priors)
        adaptation = repr(leading.adaptation) + f" with weighted={self.weighted}" * (not is_usual)
        calibration = calibration.used_for(self.contexts, queries, adaptation)
        return replace(prediction, _calibration=calibration)

    def __repr__(self) -> str:
        return f"TaskPosteriors({self.contexts!r}, adapted by {self.adapted.leading.adaptation!r})"


@dataclass(frozen=True, eq=False, repr=False)
class TaskPosterior:
    """One adapted task: its Gibbs posteriors under the learned priors. Made by `adapt`."""

    _batch: TaskPosteriors

    @property
    def posterior(self) -> Any:
        """The hyper-posterior that was adapted."""
        return self._batch.posterior

    @property
    def context(self) -> Tasks:
        """The one task that was adapted to."""
        return self._batch.contexts

    def predict(self, x: Any) -> Prediction:
        """The predictive distribution at the inputs x: an array, a table, a row or a `Task`."""
        return self._batch.predict([x])

    def add(self, x: Any, y: Any = None) -> "TaskPosterior":
        """The posterior after these further points. This one stays as it is."""
        return self._batch.readapted(extended(self.context, x, y))[0]

    def sample(self, count: int = 1000, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draws of the task's own parameters, the sites of `prior`, in the model's units.

        A mixture has each member's under its name, as "mixed.f".
        """
        check_count("count", count)
        return {
            prefix + name: values
            for prefix, gibbs in self._members.items()
            for name, values in _sites(gibbs, count, seed).items()
        }

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """The mean, standard deviation and central interval of what was learned of the task.

        A `MetaModel` lists its own sites. Any other model gives the task's `level` and its slope
        along each input, and then those sites that mean something one by one, such as `w`.
        """
        models = {prefix: gibbs.fit.model for prefix, gibbs in self._members.items()}
        drawn: dict[str, np.ndarray] = {}
        notes: list[str | None] = []
        if not all(isinstance(model.family, MetaModel) for model in models.values()):
            drawn = lines.level_and_slopes(self.adapted, self.context, _DRAWS_IN_A_SUMMARY)
        if has_line := bool(drawn):
            notes.append(lines.NOTE)
        for prefix, model in models.items():
            if not (has_line and model.is_opaque):
                sites = _sites(self._members[prefix], _DRAWS_IN_A_SUMMARY, 0)
                drawn |= {
                    prefix + n: v for n, v in sites.items() if n != "remainder" or not has_line
                }
                notes.append(units_note(model, subject="The other rows" if has_line else "These"))
        return summarise(drawn, level, "\n".join(dict.fromkeys(filter(None, notes))))

    @property
    def _members(self) -> dict[str, Gibbs]:
        return {self.posterior.prefix(name): each for name, each in self._to_read.members.items()}

    @cached_property
    def _to_read(self) -> StackedGibbs:
        """Resampling repeats weighted draws, so parameters take many more than a prediction."""
        batch, solver = self._batch, self.gibbs.adaptation
        is_default = batch.method is None and len(self.adapted.members) == 1
        if not (is_default and isinstance(solver, ImportanceSampling)):
            return self.adapted
        cost = len(self.context.x) + self.gibbs.fit.model.hypotheses.size()
        count = min(_DRAWS_TO_RESAMPLE, _NUMBERS_TO_RESAMPLE // max(cost, 1))
        samples = max(solver.samples, 2 * (count // (2 * len(self.gibbs.fit.priors))))
        finer = replace(batch, method=replace(solver, samples=samples))
        return finer.readapted(batch.contexts).adapted

    def to_arviz(self, *, draws: int = 1000, seed: int | None = 0) -> Any:
        """The Gibbs posterior as ArviZ data, with at most as many draws as it really has."""
        from .arviz.task import task_to_arviz  # xarray is slow to import

        return task_to_arviz(self._to_read, self.context, draws, seed, "" not in self._members)

    @property
    def guide(self) -> PyroModel:
        """A Pyro guide for `model.gibbs`, which draws a hypothesis from the mixture."""

        def guide(*args: object, **kwargs: object) -> Sites:
            with isolated(int(torch.randint(2**31, ()))), torch.no_grad():
                phis, z = self.gibbs.draw(1)
            phi = {name: value[0] for name, value in phis.items()}
            model, task = self.gibbs.fit.model, self.gibbs.task
            prior = partial(model.prior, phi, task.x, task.covariates, **task.extras)
            return as_guide(prior, lambda: (z[0], z.new_zeros(())))()

        return guide

    @property
    def gibbs(self) -> Gibbs:
        """The leading member's posteriors of this task, in its units."""
        return self._batch.adapted.leading

    @property
    def adapted(self) -> StackedGibbs:
        """All members' posteriors of this task."""
        return self._batch.adapted

    def __repr__(self) -> str:
        points = len(self.context.x)
        priors = sum(len(each.fit.priors) for each in self.adapted.members.values())
        return f"TaskPosterior({points} context points, {priors} priors, {self.gibbs.adaptation!r})"


def _sites(gibbs: Gibbs, count: int, seed: int | None) -> dict[str, np.ndarray]:
    hypotheses = gibbs.fit.model.hypotheses
    with isolated(seed), torch.no_grad():
        drawn = hypotheses.over(partial(hypotheses.values, task=gibbs.task), *gibbs.draw(count))
    return {name: value.cpu().numpy() for name, value in drawn.items()}


def check_adapted(adapted: Any) -> None:
    """Refuse anything but one adapted task."""
    if not isinstance(adapted, TaskPosterior):
        raise InputError(f"Expected posterior.adapt(x, y), not {type(adapted).__name__}.")
