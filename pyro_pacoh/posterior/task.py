"""New tasks, adapted to their context points."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError
from ..inference.approximation import as_guide
from ..model.adaptation import Adaptation
from ..model.data import select
from ..model.predictive import Adapted
from ..runtime.isolation import isolated
from ..runtime.tracing import PyroModel, Sites
from ..settings import check_count
from ..tasks import Batch, Tasks, group_by_size
from .bulk import check_paired
from .piece import Piece, choose_components
from .prediction import Prediction
from .summary import summarise

if TYPE_CHECKING:
    from .hyper import HyperPosterior

# Points in one batched call. It bounds memory, since each is held once for every component.
POINTS_AT_ONCE = 4096
_POINTS_TO_KEEP = 50_000


class Group(NamedTuple):
    """Tasks that were adapted together: their positions, and component weights of shape (C, B)."""

    positions: np.ndarray
    adapted: Adapted
    log_weights: Tensor

    def select(self, rows: np.ndarray) -> "Group":
        """Some of the tasks."""
        if len(rows) == len(self.positions):
            return self
        index = torch.from_numpy(rows)
        return Group(self.positions[rows], self.adapted.select(index), self.log_weights[:, index])


@dataclass(frozen=True, eq=False, repr=False)
class TaskPosteriors(Sequence["TaskPosterior"]):
    """Many adapted tasks, which predict in one batched call. Made by `adapt_many`."""

    posterior: "HyperPosterior"
    contexts: Tasks
    adaptation: Adaptation
    weighted: bool
    seed: int | None
    _groups: list[Group]

    @classmethod
    def of(
        cls,
        posterior: "HyperPosterior",
        contexts: Tasks,
        adaptation: Adaptation,
        weighted: bool,
        seed: int | None,
    ) -> "TaskPosteriors":
        """Adapt each of the posterior's priors to each context."""
        model, groups = posterior.model, []
        adaptation.check(model)
        model.check_targets(contexts)
        for positions in _groups(posterior, contexts.sizes):
            with isolated(seed):
                batch = model.data.batch(contexts, positions)
                power = torch.full_like(batch.sizes, posterior.power)
                adapted = adaptation.adapt(model, posterior.phis, batch, power)
            if (failed := adapted.log_weights.isnan().any(-1).all(0)).any():
                label = contexts[int(positions[failed.int().argmax()])].label
                raise InputError(
                    f"The context of task {label!r} has no finite likelihood. Check it for values "
                    "that a log, a root or a division in the model cannot take."
                )
            shares = torch.zeros_like(adapted.log_weights[..., 0])
            if weighted or model.weighs_priors:
                evidence = posterior.evidence(contexts[positions], seed=seed)
                shares = torch.from_numpy(evidence.log_evidence).to(shares)
            log_weights = adapted.log_weights + shares.log_softmax(0)[..., None]
            groups.append(Group(positions, adapted, log_weights.transpose(1, 2).flatten(0, 1)))
        return cls(posterior, contexts, adaptation, weighted, seed, groups)

    def __len__(self) -> int:
        return len(self.contexts)

    def __getitem__(self, index: int) -> "TaskPosterior":  # type: ignore[override]
        position = range(len(self))[index]
        group = next(group for group in self._groups if position in group.positions)
        group = group.select(np.flatnonzero(group.positions == position))
        only = group._replace(positions=np.array([0]))
        return TaskPosterior(replace(self, contexts=self.contexts[[position]], _groups=[only]))

    def predict(self, queries: Tasks | Iterable[Any]) -> Prediction:
        """Predict at one set of inputs for each task, given as `Tasks` or as a list.

        The prediction holds the points of all tasks end to end, as `queries.y` does.
        """
        data = self.posterior.model.data
        if isinstance(queries, Tasks):
            queries = queries.conform(data.schema)
        else:
            queries = Tasks.from_inputs(queries, data.schema)
        check_paired(self.contexts, queries)
        whole = [part for group in self._groups for part in self._parts(group, queries)]
        cut = whole
        if self.posterior.model.hypotheses.can_pad:  # then no point depends on the others
            cut = [chunk for part in whole for chunk in part.chunks()]
        pieces: Sequence[Piece] = _MadeOnDemand(cut)
        if len(queries.x) <= _POINTS_TO_KEEP:
            with isolated(self.seed), torch.no_grad():
                pieces = list(pieces)
        joint = _MadeOnDemand(whole) if len(cut) > len(whole) else None
        return Prediction(pieces, data, len(queries.x), joint)

    def _parts(self, group: Group, queries: Tasks) -> Iterator["_Part"]:
        for rows in _groups(self.posterior, queries.sizes[group.positions]):
            chosen = group.select(rows)
            if queries.sizes[chosen.positions].any():
                batch = self.posterior.model.data.batch(queries, chosen.positions)
                batch = batch._replace(covariates=chosen.adapted.context.covariates)
                places = queries.offsets[chosen.positions, None] + np.arange(batch.mask.shape[1])
                yield _Part(chosen, batch, places)

    def __repr__(self) -> str:
        return f"TaskPosteriors({self.contexts!r}, adapted by {self.adaptation!r})"


class _Part(NamedTuple):
    """The padded queries of a group, and their places (B, Q) in the whole prediction."""

    group: Group
    query: Batch
    places: np.ndarray

    def chunks(self) -> Iterator["_Part"]:
        x, y, mask, covariates = self.query
        for start in range(0, mask.shape[1], POINTS_AT_ONCE):
            some = np.s_[:, start : start + POINTS_AT_ONCE]
            yield _Part(
                self.group, Batch(x[some], y[some], mask[some], covariates), self.places[some]
            )


@dataclass(frozen=True)
class _MadeOnDemand(Sequence[Piece]):
    """Pieces that are not kept, since each holds its points once for every component."""

    parts: list[_Part]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> Piece:  # type: ignore[override]
        (_, adapted, log_weights), query, places = self.parts[index]
        return Piece(
            adapted.predict(query), log_weights, query.mask, places[query.mask.cpu().numpy()]
        )


def _groups(posterior: "HyperPosterior", sizes: np.ndarray) -> list[np.ndarray]:
    return group_by_size(sizes, pad=posterior.model.hypotheses.can_pad, max_points=POINTS_AT_ONCE)


@dataclass(frozen=True, eq=False, repr=False)
class TaskPosterior:
    """One adapted task: its Gibbs posteriors under the learned priors. Made by `adapt`."""

    _batch: TaskPosteriors

    @property
    def posterior(self) -> "HyperPosterior":
        """The hyper-posterior that was adapted."""
        return self._batch.posterior

    @property
    def context(self) -> Tasks:
        """The one task that was adapted to."""
        return self._batch.contexts

    def predict(self, x: Any) -> Prediction:
        """The predictive distribution at the inputs x: an array, or a table with named columns."""
        return self._batch.predict([x])

    def add(self, x: Any, y: Any = None) -> "TaskPosterior":
        """The posterior after these further points. This one stays as it is."""
        old, batch = self.context, self._batch
        new = old.schema.task(x, y, old.covariates[0] if old.schema.n_covariates else None)
        x, y = torch.cat([old.x, new.x]), torch.cat([old.y, new.y])
        both = Tasks.from_flat(
            x, y, [len(x)], old.schema, labels=old.labels, covariates=old.covariates
        )
        return TaskPosteriors.of(
            self.posterior, both, batch.adaptation, batch.weighted, batch.seed
        )[0]

    def sample(self, count: int = 1000, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draws of the task's own parameters, the sites of `prior`, in the model's units."""
        check_count("count", count)
        hypotheses = self.posterior.model.hypotheses
        with isolated(seed), torch.no_grad():
            values = partial(hypotheses.values, task=self._task)
            drawn = hypotheses.over(values, *self._draw(count))
        return {name: value.cpu().numpy() for name, value in drawn.items()}

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """The mean, standard deviation and central interval of each of the task's parameters."""
        return summarise(self.sample(4000, seed=0), level)

    def to_arviz(self, *, draws: int = 1000, seed: int | None = 0) -> Any:
        """The Gibbs posterior as ArviZ data, with at most as many draws as it really has."""
        from ..diagnostics.arviz_data import task_to_arviz

        return task_to_arviz(self, draws, seed)

    @property
    def guide(self) -> PyroModel:
        """A Pyro guide for `model.gibbs`, which draws a hypothesis from the mixture."""

        def guide(*args: object, **kwargs: object) -> Sites:
            with isolated(int(torch.randint(2**31, ()))), torch.no_grad():
                phis, z = self._draw(1)
            phi = {name: value[0] for name, value in phis.items()}
            prior = partial(self.posterior.model.prior, phi, self._task.x, self._task.covariates)
            return as_guide(prior, lambda: (z[0], z.new_zeros(())))()

        return guide

    @cached_property
    def _task(self) -> Any:
        return select(self._batch._groups[0].adapted.context, 0)

    def _draw(self, count: int) -> tuple[Sites, Tensor]:
        _, adapted, log_weights = self._batch._groups[0]
        components = choose_components(log_weights, count)
        return adapted.priors_of(components[:, 0]), adapted.draw(components)[:, 0]

    def __repr__(self) -> str:
        points, priors = len(self.context.x), len(self.posterior.priors)
        return (
            f"TaskPosterior({points} context points, {priors} priors, {self._batch.adaptation!r})"
        )


def check_adapted(adapted: Any) -> None:
    """Refuse anything but one adapted task."""
    if not isinstance(adapted, TaskPosterior):
        raise InputError(f"Expected posterior.adapt(x, y), not {type(adapted).__name__}.")
