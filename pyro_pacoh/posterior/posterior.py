"""A posterior: weighted fits, of which a single model has one. It adapts, predicts and scores."""

import textwrap
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from ..errors import InputError, warn
from ..model.objectives import PACOH
from ..model.solver import SolverLike, TaskSolver
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..settings import check_level
from ..tasks import Episodes, Schema, Tasks
from ..tasks.episodes import as_task, as_tasks, episodes_of, paired, paired_in
from ..tasks.levels import keys
from ..tasks.names import Names, listing
from .bulk import predict_table
from .calibration import Calibration
from .fit import Fit, TaskEvidence, draw_from
from .gibbs import StackedGibbs, possible
from .guards import warn_of_context
from .outliers import implausible, set_aside, suspects
from .overlaps import seen_before
from .privacy import with_labels
from .scores import Scores, as_episodes, evaluate
from .simulation import log_jacobians
from .summary import describe
from .support import Support
from .task import TaskPosterior, TaskPosteriors
from .training import Training

_SPARE_WEIGHT = 1e-30


@dataclass(frozen=True, eq=False)
class Stacking:
    """How a learner arrived at its mixture.

    Attributes:
        learner: its settings.
        choices: the arguments of `fit` that were given, which a refit repeats.
        decisions: sentences, which are saved and so name no task and no row.
        scores: each member's held-out log density.
        is_complete: whether all members were tried.
    """

    learner: Any
    choices: Mapping[str, Any]
    decisions: tuple[str, ...]
    scores: np.ndarray
    is_complete: bool = True


class Reference(NamedTuple):
    """Quantiles of the evidence of held-out tasks, against which `check_shift` ranks a new one.

    Attributes:
        by: how contexts were cut from them.
        sizes, counts: sizes of a context, and how many tasks reached each.
        quantiles: (sizes, levels), at the ranks of `training.ranks_among`.
    """

    by: str
    sizes: np.ndarray
    counts: np.ndarray
    quantiles: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Fits by name, which predict as one mixture. `HyperPosterior` adds the layers above.

    Attributes:
        shares: the weight of each fit.
        stretch: a factor on the spread of every member.
        saved_effects: by kind, the effects that a file held.
    """

    fits: Mapping[str, Fit]
    shares: np.ndarray
    training: Training = field(default_factory=Training)
    support: Support = field(default_factory=Support)
    stretch: float = 1.0
    stacking: Stacking | None = None
    calibration: Calibration | None = None
    reference: Reference | None = None
    saved_effects: Mapping[str, np.ndarray] = field(default_factory=dict)
    interrupted: bool = False

    @classmethod
    def of(cls, fit: Fit, **others: Any) -> Self:
        """The posterior of a single model."""
        name = type(fit.model).__name__
        return cls({name: fit}, np.ones(1), interrupted=fit.interrupted, **others)

    # The members.

    @cached_property
    def leading_name(self) -> str:
        """That of the heaviest member among the ordinary posteriors, which PACOH trained."""
        ranks = [isinstance(fit.objective, PACOH) for fit in self.fits.values()]
        return list(self.fits)[int(np.argmax(2 * np.array(ranks) + self.shares))]

    @property
    def leading_fit(self) -> Fit:
        return self.fits[self.leading_name]

    @property
    def used(self) -> dict[str, float]:
        """The weights of the members that have any."""
        return {name: w for name, w in zip(self.fits, self.shares.tolist(), strict=True) if w > 0}

    def prefix(self, member: str) -> str:
        """What stands before the names of a member's own parameters."""
        return "" if self.stacking is None else f"{member}."

    def with_fits(self, **changes: Any) -> Self:
        """The same changes to every fit."""
        return replace(self, fits={n: replace(fit, **changes) for n, fit in self.fits.items()})

    @property
    def schema(self) -> Schema:
        """The columns of the training tasks."""
        return self.leading_fit.schema

    @property
    def is_finished(self) -> bool:
        return self.stacking.is_complete if self.stacking else self.leading_fit.is_finished

    def sample(self, count: int = 1000, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draws of φ by site name: `count` of them, or all particles if there are fewer.

        A mixture has each member's sites under its name, as "mixed.noise".
        """
        with isolated(seed):
            return {
                self.prefix(member) + name: value.cpu().numpy()
                for member, fit in self.fits.items()
                for name, value in fit.constrain(draw_from(fit.chains, count)).items()
            }

    # The training tasks.

    @property
    def tasks(self) -> Tasks | None:
        """The training tasks. They are not saved, so a loaded posterior has None."""
        return self.leading_fit.tasks

    def with_tasks(self, tasks: Any, in_any_order: bool = False) -> Self:
        """The posterior with its training tasks again, if they are given."""
        if tasks is None:
            return self
        posterior = self.with_labels_of(tasks)
        tasks = posterior.conformed(tasks)
        if not self.training.is_of(tasks, in_any_order):
            order = "" if in_any_order else ", in the same order"
            raise InputError(
                f"These are not the tasks that the prior was fitted to. Pass all "
                f"{self.training.count:,} of those{order}. Other tasks go to refit, or in "
                "held_out= where that is offered."
            )
        return replace(posterior.with_fits(tasks=tasks), training=self.training.with_tasks(tasks))

    def with_labels_of(self, tasks: Any) -> Self:
        """With the labels of levels that a file left out, if these are the training tasks."""
        fits = {name: with_labels(fit, tasks, self.training) for name, fit in self.fits.items()}
        return replace(self, fits=fits)

    def without_tasks(self) -> Self:
        """A copy that predicts alike, and is small enough to send to a worker."""
        return replace(self.with_fits(tasks=None), training=self.training.without_tasks())

    def warn_if_seen(self, held_out: Tasks | Episodes) -> int:
        """Say how many tasks that should be new took part in the fit, or in choosing it."""
        seen = self.training.seen
        if isinstance(held_out, Tasks):
            tasks = self.conformed(held_out)
        else:  # a known task may well be the context of its later rows
            context, tasks = paired(*map(self.conformed, held_out))
            if self.training.knows_set(whole := context.with_points(tasks)):
                tasks = whole
        tasks = tasks[tasks.sizes > 0]
        if not len(tasks) or not (found := seen_before(seen, tasks)).any():
            return 0
        warn(
            f"The fit has seen {found.sum():,} of these {len(tasks):,} tasks "
            f"({listing(tasks.labels[found].tolist(), 5)}), so they are not held out and their "
            "scores are too good. Hold out other tasks with tasks.split(), or use cross_validate."
        )
        return int(found.sum())

    # New tasks.

    def condition(
        self,
        contexts: Tasks,
        method: SolverLike = None,
        weighted: bool | None = None,
        seed: int | None = 0,
    ) -> StackedGibbs:
        """Adapt to contexts that follow `schema`."""
        weights = {self.leading_name: 0.0} | self.used
        if spare := self.fits.keys() - self.used.keys():  # they step in where no other can
            takes = [possible(self.fits[name].model, contexts) for name in self.used]
            if not np.any(takes, 0).all():
                weights |= {name: _SPARE_WEIGHT for name in self.fits if name in spare}
        fits, shares = {name: self.fits[name] for name in weights}, np.array([*weights.values()])
        adapted = StackedGibbs.of(fits, shares, self.support, contexts, method, weighted, seed)
        return adapted.widened(self.stretch)

    def predict(
        self,
        frame: Any,
        context: Any = None,
        *,
        level: float = 0.9,
        task: Names = None,
        method: SolverLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = True,
        cold_start: bool = False,
    ) -> pd.DataFrame:
        """Predict for a long table of tasks, in any order of rows.

        A training task that is given no context is predicted from its own training rows, which a
        loaded prior lacks. Any other task without context is predicted by the prior alone.

        Args:
            frame: rows with a target are context for their task, and the others are predicted.
            context: the rows with a target, given apart and matched by label. Then all rows of
                `frame` are predicted, and need no target column.
            level: the probability of the interval.
            task: the column or columns of labels, if not those of the training table.
            method, seed: as in `adapt`.
            cold_start: take every task as new, whatever its label. So does an empty `context`.

        Returns:
            `Prediction.to_frame` on the predicted rows' own index: mean, stddev, lower and upper,
            or class probabilities.
        """
        check_level(level)
        posterior, episodes, index = self._asked(frame, context, task, cold_start)
        if not len(index):
            nothing = self.adapt_many(episodes.context).predict(episodes.query)
            return nothing.to_frame(level).set_axis(index)
        table = predict_table(posterior, episodes, level, method, seed, executor, progress)
        return table.set_axis(index)

    def draws(
        self,
        frame: Any,
        context: Any = None,
        *,
        count: int = 1000,
        seed: int | None = 0,
        task: Names = None,
        method: SolverLike = None,
        cold_start: bool = False,
    ) -> pd.DataFrame:
        """Joint draws of the rows that `predict` would predict: on their index, a column each.

        A column is one possible outcome of all rows together, in which what tasks share is drawn
        once. So sums over rows have the right spread. Several targets give columns (target, draw).

        >>> import pyro_pacoh as pacoh
        >>> tasks = pacoh.datasets.Sinusoid().tasks()
        >>> posterior = pacoh.fit(pacoh.Linear(), tasks, steps=50, seed=0, progress=False)
        >>> rows = pd.DataFrame({"task": ["a", "a", "b"], "x": [0.0, 1.0, 0.0]})
        >>> posterior.draws(rows, count=500).groupby(rows["task"]).sum().shape
        (2, 500)
        """
        posterior, (known, asked), index = self._asked(frame, context, task, cold_start)
        prediction = posterior.adapt_many(known, method=method, seed=seed).predict(asked)
        table = prediction.draws_to_frame(count, seed)
        return table.iloc[np.argsort(asked.rows, kind="stable")].set_axis(index)

    def _asked(
        self, frame: Any, context: Any, task: Names, cold_start: bool
    ) -> tuple[Self, Episodes, pd.Index]:
        cold_start = cold_start or (isinstance(context, pd.DataFrame) and context.empty)
        history = None if cold_start else self.tasks
        episodes, index, is_recalled = episodes_of(self.schema, frame, context, task, history)
        is_alone = episodes.context.sizes == 0
        may_be_known = self.tasks is None and self.schema.task_columns and is_alone.any()
        if may_be_known and not cold_start and "_told" not in vars(self):
            vars(self)["_told"] = True
            warn(
                "A saved prior holds no training rows, so tasks without context are predicted as "
                f"new ones: {listing(episodes.query.labels[is_alone], 3)}. For a known task, pass "
                "its earlier rows as context=. If they are new, pass cold_start=True."
            )
        return self.knowing(episodes.query.labels[is_recalled]), episodes, index

    def knowing(self, labels: np.ndarray) -> Self:
        """For contexts that are the training tasks of these labels, which must not count twice."""
        if not len(labels) or not any(fit.weighs_priors for fit in self.fits.values()):
            return self
        return self.with_fits(counted=keys(labels))

    def adapt(
        self,
        x: Any = None,
        y: Any = None,
        *,
        covariates: Any = None,
        method: SolverLike = None,
        weighted: bool | None = None,
        seed: int | None = 0,
    ) -> TaskPosterior:
        """The Gibbs posterior of a new task, given its context points, of which there may be none.

        Args:
            x, y: arrays, or tables with the training columns; a table `x` may hold all of them,
                and so does a `Task`.
            covariates: the values that describe the whole task, if the training tasks had any.
            method: "exact", "importance", "svgd", "vi", "map", "nuts", a Pyro guide, or a settings
                object. The default suits the model.
            weighted: weigh each prior by its evidence on the context, or all equally. The default
                suits the model.
            seed: for methods that draw; with the default, the result is the same every time.
        """
        context = as_task(self.schema, x, y, covariates)
        return self.adapt_many(context, method=method, weighted=weighted, seed=seed)[0]

    def adapt_many(
        self,
        contexts: Tasks | pd.DataFrame,
        *,
        method: SolverLike = None,
        weighted: bool | None = None,
        seed: int | None = 0,
    ) -> TaskPosteriors:
        """`adapt` for many new tasks in one batched call."""
        contexts = self.conformed(contexts)
        if typical := self.support.typical:
            contexts = set_aside(contexts, self._outliers(contexts, np.array(typical)), "context")
        warn_of_context(self.training.extents, contexts)
        adapted = self.condition(contexts, method, weighted, seed)
        return TaskPosteriors(self, contexts, adapted, method, weighted, seed)

    def _outliers(self, contexts: Tasks, typical: np.ndarray) -> np.ndarray:
        suspected, (name, fit) = suspects(contexts, typical), (self.leading_name, self.leading_fit)
        if suspected.any() and len(self.used) > 1 and possible(fit.model, contexts).all():
            alone = replace(self, fits={name: fit}, shares=np.ones(1))  # it clears most suspects
            suspected = implausible(alone.condition, contexts, suspected, self.used.get(name, 0.0))
        return implausible(self.condition, contexts, suspected)

    def predict_table(
        self,
        contexts: Tasks | pd.DataFrame,
        queries: Tasks | pd.DataFrame,
        *,
        level: float = 0.9,
        method: SolverLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """`Prediction.to_frame` for any number of tasks, in bounded memory.

        The rows are in the order of the queries' source table, and indexed by their positions in
        it, `queries.rows`. `predict` keeps the table's own index, and so is the one to join.
        """
        episodes = paired_in(self.schema, contexts, queries)
        return predict_table(self, episodes, level, method, seed, executor, progress)

    def evaluate(
        self,
        tasks: Tasks | Episodes | pd.DataFrame,
        *,
        context_size: float | None = None,
        by: str = "random",
        level: float = 0.9,
        method: SolverLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> Scores:
        """Adapt to some points of each task, and score the predictions of the others.

        `Tasks` are split as by `Tasks.split_points`, in half unless `context_size` says
        otherwise. `Episodes` are already split. `level` is that of the interval whose coverage
        is reported. Tasks that the fit has seen bring a warning, and the result says so.
        """
        if not isinstance(tasks, Tasks | Episodes):
            tasks = self.conformed(tasks)
        episodes = as_episodes(tasks, context_size, by, seed)
        scores = evaluate(self, episodes, level, method, seed, executor, progress)
        return replace(scores, seen=self.warn_if_seen(tasks))

    def evidence(
        self,
        tasks: Tasks,
        *,
        phis: Sites | None = None,
        estimator: TaskSolver | None = None,
        seed: int | None = 0,
    ) -> TaskEvidence:
        """Each task's ln Z under each prior, or under each of `phis`, in the units of `model`.

        `estimator` is one of those that `PACOH(evidence=)` takes; by default the fit's own. A row
        of a mixture takes one prior of each member, or the mean of a member that has fewer. So the
        mean of Z over the rows is the mixture's evidence, before any `stretch`. Its `phis` are
        named as by `sample`.
        """
        tasks, terms, sizes = self.conformed(tasks), {}, {}
        for name in self.used:
            fit, prefix = self.fits[name], self.prefix(name)
            own = phis and {
                site: torch.as_tensor(phis[prefix + site]).to(fit.priors.device)
                for site in fit.phis
            }
            log_evidence, size = fit.evidence(tasks, own, estimator, seed)
            if self.stacking is None:
                return TaskEvidence(log_evidence, size)
            is_possible = possible(fit.model, tasks) & ~np.isnan(log_evidence)
            log_evidence = np.where(is_possible, log_evidence, -np.inf)
            terms[name], sizes[name] = log_evidence + self.log_jacobians(tasks, name), size
        mixed = self.mixed_evidence(terms) - self.log_jacobians(tasks, self.leading_name)
        return TaskEvidence(
            mixed, np.min([np.resize(each, mixed.shape) for each in sizes.values()], 0)
        )

    def log_evidence(self, tasks: Tasks, seed: int | None) -> np.ndarray:
        """ln of each task's evidence, averaged over all priors, in the data's units."""
        tasks, scores = self.conformed(tasks), np.zeros(len(tasks))
        if (some := tasks.sizes > 0).any():
            terms = self.evidence(tasks[some], seed=seed).log_evidence
            terms = np.where(np.isnan(terms), -np.inf, terms)  # it overflowed
            scores[some] = np.logaddexp.reduce(terms) - np.log(len(terms))
        return scores + self.log_jacobians(tasks, self.leading_name)

    def log_jacobians(self, tasks: Tasks, member: str) -> np.ndarray:
        """What turns each task's ln Z from a member's units into the data's."""
        fit = self.fits[member]
        return fit.power * np.bincount(tasks.owners, log_jacobians(fit.model, tasks), len(tasks))

    def mixed_evidence(self, terms: Mapping[str, np.ndarray]) -> np.ndarray:
        """ln Σ weight · Z, (draws, tasks). A member with fewer draws enters by its mean Z."""
        count, parts = max(map(len, terms.values())), []
        for name, own in terms.items():
            own = own if len(own) == count else np.logaddexp.reduce(own) - np.log(len(own))
            parts.append(own + np.log(self.used[name]))
        return reduce(np.logaddexp, parts)

    def conformed(self, tasks: Any) -> Tasks:
        """`Tasks`, a `Task` or a long table, in the encoding of the training tasks."""
        return as_tasks(self.schema, tasks)

    def __repr__(self) -> str:
        calibrated = self.calibration and f"for {self.calibration.new_task}"
        if self.stacking is None:
            lines = describe(self.leading_fit, self.training.sizes)
            lines |= {"calibrated": calibrated} if calibrated else {}
            return "\n".join(["HyperPosterior", *(f"  {k:<10} {v}" for k, v in lines.items())])
        notes = list(self.stacking.decisions)
        if self.stretch != 1:
            notes.append(f"Held-out forecasts ask for {self.stretch:.2f} times the spread.")
        if calibrated:
            notes.append(f"Intervals are calibrated {calibrated}.")
        columns = {"weight": self.shares, "held-out log density": self.stacking.scores}
        return "\n".join(
            [
                f"{self.stacking.learner!r} on {self.training.count:,} tasks",
                *(
                    textwrap.fill(n, 100, initial_indent="  - ", subsequent_indent="    ")
                    for n in notes
                ),
                pd.DataFrame(columns, list(self.fits)).to_string(float_format="{:.2f}".format),
            ]
        )
