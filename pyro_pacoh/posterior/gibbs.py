"""The Gibbs posteriors of new tasks under each prior of each member, in batches of like size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, ModelError
from ..model.base import Model
from ..model.checks import NOT_DEFINITE
from ..model.fallback import is_in_doubt, is_solved_on, sampler
from ..model.gaussian.common import landmarks
from ..model.predictive import Adapted, Sampled
from ..model.solver import SolverLike, TaskSolver
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks, group_by_size
from .fit import POINTS_AT_ONCE, Fit
from .mixture import BatchMixture, Components
from .prediction import Prediction
from .support import Support
from .updating import Priors, updated

_POINTS_TO_KEEP, _BYTES_TO_KEEP = 50_000, 2**26

# By a member's position, those of what the tasks have in common.
_Landmarks = Callable[[int], Batch | None]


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

    def for_query(self, query: Batch, fit: Fit, seed: int | None) -> "Group":
        """These tasks, sampled anew if the code is not Gaussian at the query."""
        model, adapted = fit.model, self.adapted
        if not is_in_doubt(model) or isinstance(adapted, Sampled):
            return self
        query = query._replace(y=torch.ones_like(query.y))
        is_sequel = model.gaussian and model.gaussian.continues_context
        rows, power = adapted.context.joined(query), torch.full_like(query.sizes, fit.power)
        with isolated(seed):
            if is_solved_on(model, adapted.phis, rows if is_sequel else query):
                return self
            shares = self.log_weights.unflatten(0, (len(adapted.log_weights), -1)).logsumexp(1)
            adapted = sampler(model).adapt(model, adapted.phis, adapted.context, power)
        log_weights = (adapted.log_weights + shares[..., None]).transpose(1, 2).flatten(0, 1)
        return Group(self.positions, adapted, log_weights)


@dataclass(frozen=True, eq=False)
class Gibbs:
    """Many tasks, each adapted under each of one fit's priors."""

    fit: Fit
    adaptation: TaskSolver
    groups: list[Group]

    @classmethod
    def of(
        cls,
        fit: Fit,
        contexts: Tasks,
        grouping: Sequence[np.ndarray],
        adaptation: TaskSolver,
        weighted: bool | None,
        is_alone: bool,
        seed: int | None,
    ) -> "Gibbs":
        """Adapt each of the fit's priors to each context, in batches at these positions.

        If the fit `is_alone`, a task may leave its batch, to have priors of its own.
        """
        model, groups, room = fit.model, [], _BYTES_TO_KEEP
        adaptation.check(model)
        model.check_targets(contexts)
        batches = [Priors(positions, fit.phis) for positions in grouping]
        if fit.weighs_priors if weighted is None else weighted:
            batches = [p for each in grouping for p in updated(fit, contexts, each, is_alone, seed)]
        for positions, phis, log_shares in batches:
            with isolated(seed):
                batch = model.data.batch(contexts, positions)
                power = torch.full_like(batch.sizes, fit.power)
                is_true = adaptation != fit.adaptation(None) or is_solved_on(model, phis, batch)
                solver = adaptation if is_true else sampler(model)
                try:
                    adapted = solver.adapt(model, phis, batch, power)
                except torch.linalg.LinAlgError as error:
                    raise ModelError(f"A context cannot be learned. {NOT_DEFINITE}") from error
            if (failed := adapted.log_weights.isnan().any(-1).all(0)).any():
                label = contexts[int(positions[failed.int().argmax()])].label
                raise InputError(
                    f"The context of task {label!r} has no finite likelihood. Check it for values "
                    "that a log, a root or a division in the model cannot take."
                )
            room -= adapted.bytes_of_factors
            if room < 0 and len(contexts) > 1:  # many tasks must fit in memory
                adapted = adapted.without_factors()
            shares = torch.zeros_like(adapted.log_weights[..., 0])
            if log_shares is not None:
                shares = torch.from_numpy(log_shares).to(shares)
            log_weights = adapted.log_weights + shares.log_softmax(0)[..., None]
            groups.append(Group(positions, adapted, log_weights.transpose(1, 2).flatten(0, 1)))
        return cls(fit, adaptation, groups)

    def select(self, position: int) -> "Gibbs":
        """One of the tasks."""
        if len(self.groups) == 1 and len(self.groups[0].positions) == 1:
            return self
        group = next(group for group in self.groups if position in group.positions)
        group = group.select(np.flatnonzero(group.positions == position))
        return replace(self, groups=[group._replace(positions=np.array([0]))])

    def widened(self, factor: float) -> "Gibbs":
        """See `Adapted.widened`."""
        groups = [each._replace(adapted=each.adapted.widened(factor)) for each in self.groups]
        return replace(self, groups=groups)

    # For one selected task.

    @cached_property
    def task(self) -> Batch:
        """Its context in the model's units, without the batch axis."""
        return self.groups[0].adapted.context.take(0)

    def draw(self, count: int) -> tuple[Sites, Tensor]:
        """Priors, and a hypothesis z under each."""
        _, adapted, log_weights = self.groups[0]
        components = torch.multinomial(log_weights[:, 0].exp(), count, replacement=True)
        return adapted.priors_of(components), adapted.draw(components[:, None])[:, 0]


@dataclass(frozen=True, eq=False)
class StackedGibbs:
    """Many tasks, adapted by each member in the same batches. The leading member comes first.

    Attributes:
        shares: (members, tasks), which sum to 1 for each task.
        bounds: see `Support.admit`.
    """

    members: Mapping[str, Gibbs]
    shares: np.ndarray
    support: Support
    bounds: np.ndarray | None
    seed: int | None

    @classmethod
    def of(
        cls,
        fits: Mapping[str, Fit],
        weights: np.ndarray,
        support: Support,
        contexts: Tasks,
        method: SolverLike,
        weighted: bool | None,
        seed: int | None,
    ) -> "StackedGibbs":
        """A member that cannot have produced a task's context has no say in that task."""
        contexts, bounds = support.admit(contexts)
        takes = np.ones((len(fits), len(contexts)), bool)
        if len(fits) > 1:
            takes = np.stack([possible(fit.model, contexts) for fit in fits.values()])
            takes |= ~takes[weights > 0].any(0)  # then a member says what is wrong
        ways = [fit.adaptation(method) for fit in fits.values()]
        pad = all(way.takes_padding for way in ways) and _can_pad(fits)
        kinds = 2 ** np.arange(len(fits)) @ takes  # a batch has tasks that the same members take
        grouping = [
            np.flatnonzero(kinds == kind)[group]
            for kind in np.unique(kinds)
            for group in _groups(contexts.sizes[kinds == kind], pad)
        ]
        members = {}
        for (name, fit), way, own in zip(fits.items(), ways, takes, strict=True):
            known = contexts if own.all() else contexts.select_points(own[contexts.owners])
            members[name] = Gibbs.of(fit, known, grouping, way, weighted, len(fits) == 1, seed)
        shares = weights[:, None] * takes
        return cls(members, shares / shares.sum(0), support, bounds, seed)

    @property
    def leading(self) -> Gibbs:
        return next(iter(self.members.values()))

    def select(self, position: int) -> "StackedGibbs":
        """One of the tasks."""
        members = {name: each.select(position) for name, each in self.members.items()}
        bounds = None if self.bounds is None else self.bounds[:, [position]]
        return replace(self, members=members, shares=self.shares[:, [position]], bounds=bounds)

    def widened(self, factor: float) -> "StackedGibbs":
        """See `Adapted.widened`."""
        if factor == 1:
            return self
        return replace(self, members={n: each.widened(factor) for n, each in self.members.items()})

    def predict(self, queries: Tasks) -> Prediction:
        """Predict at encoded queries, which are paired with the contexts by position."""
        can_pad = _can_pad({name: each.fit for name, each in self.members.items()})
        whole = cut = list(self._queries(queries, can_pad))
        if can_pad:  # then no point depends on the others
            cut = [chunk for part in whole for chunk in part.chunks()]
        landmarks = cache(partial(self._landmarks, whole))
        batches: Sequence[BatchMixture] = _MadeOnDemand(self, cut, landmarks)
        if len(queries.x) <= _POINTS_TO_KEEP:
            with isolated(self.seed), torch.no_grad():
                batches = list(batches)
        joint = _MadeOnDemand(self, whole, landmarks) if len(cut) > len(whole) else None
        bounds = None if self.bounds is None else self.bounds[:, queries.owners]
        return Prediction(batches, self.leading.fit.model.data, len(queries.x), joint, bounds)

    def _queries(self, queries: Tasks, can_pad: bool) -> Iterator["_Queries"]:
        members = list(self.members.values())
        for i, group in enumerate(self.leading.groups):
            for rows in _groups(queries.sizes[group.positions], can_pad):
                positions = group.positions[rows]
                if not (size := queries.sizes[positions].max()):
                    continue
                used = np.flatnonzero(self.shares[:, positions].any(1)).tolist()
                groups = {m: members[m].groups[i].select(rows) for m in used}
                batches = [
                    members[m]
                    .fit.model.data.batch(queries, positions)
                    ._replace(covariates=own.adapted.context.covariates)
                    for m, own in groups.items()
                ]
                pairs = zip(groups.items(), batches, strict=True)
                groups = {m: g.for_query(b, members[m].fit, self.seed) for (m, g), b in pairs}
                yield _Queries(groups, batches, queries.offsets[positions, None] + np.arange(size))

    def _landmarks(self, queries: list["_Queries"], member: int) -> Batch | None:
        fit = list(self.members.values())[member].fit
        if not (program := fit.model.gaussian) or self.shares.shape[1] == 1:
            return None
        rows = [
            group.adapted.context.joined(batch)
            for each in queries
            for (m, group), batch in zip(each.groups.items(), each.batches, strict=True)
            if m == member
        ]
        return landmarks(program, {name: value[0] for name, value in fit.phis.items()}, rows)

    def mixture_at(self, queries: "_Queries", landmarks: _Landmarks) -> BatchMixture:
        fits, members = [each.fit for each in self.members.values()], []
        for (m, group), batch in zip(queries.groups.items(), queries.batches, strict=True):
            positions, adapted, own = group
            log_weights = own.cpu().double().log_softmax(0)
            log_weights = log_weights + torch.from_numpy(self.shares[m, positions]).log()
            log_weights = log_weights.unflatten(0, (len(adapted.log_weights), -1))
            given = fits[m].model.data, log_weights, self.support.whole, partial(landmarks, m)
            members.append(Components(adapted.predict(batch), *given))
        bounds = None if self.bounds is None else torch.from_numpy(self.bounds[:, positions, None])
        mask, censored = batch.mask.cpu(), batch.extras.get("censored")
        rows = queries.places[mask.numpy()]
        return BatchMixture(members, mask, rows, self.support, bounds, censored)


class _Queries(NamedTuple):
    """A group's padded queries in each member's units, and their places (B, Q) among all points."""

    groups: Mapping[int, Group]  # by the member's position
    batches: Sequence[Batch]
    places: np.ndarray

    def chunks(self) -> Iterator["_Queries"]:
        if self.places.shape[1] <= POINTS_AT_ONCE:
            yield self
            return
        for start in range(0, self.places.shape[1], POINTS_AT_ONCE):
            some = slice(start, start + POINTS_AT_ONCE)
            batches = [batch.take(points=some) for batch in self.batches]
            yield _Queries(self.groups, batches, self.places[:, some])


@dataclass(frozen=True)
class _MadeOnDemand(Sequence[BatchMixture]):
    """Mixtures that are not kept, since each holds its points once for every component."""

    adapted: StackedGibbs
    queries: list[_Queries]
    landmarks: _Landmarks

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> BatchMixture:  # type: ignore[override]
        return self.adapted.mixture_at(self.queries[index], self.landmarks)


def possible(model: Model, contexts: Tasks) -> np.ndarray:
    """A mask over the tasks, true where the model can have produced the targets."""
    try:
        model.check_targets(contexts)
    except InputError:
        if len(contexts) <= 1:
            return np.zeros(len(contexts), bool)
        half = len(contexts) // 2
        return np.r_[possible(model, contexts[:half]), possible(model, contexts[half:])]
    return np.ones(len(contexts), bool)


def _can_pad(fits: Mapping[str, Fit]) -> bool:
    return all(fit.model.hypotheses.can_pad for fit in fits.values())


def _groups(sizes: np.ndarray, pad: bool) -> list[np.ndarray]:
    return group_by_size(sizes, pad=pad, max_points=POINTS_AT_ONCE)
