"""The learned distribution over priors."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..inference.approximation import Approximation, as_guide, constrain
from ..inference.infer import method_named
from ..inference.method import Method, Schedule
from ..model.adaptation import Adaptation, Optimised
from ..model.base import Model, Phi, check_tasks
from ..model.evidence import Evidence, Exact, ImportanceSampling
from ..model.objectives import Objective
from ..model.temperatures import Temperatures
from ..runtime.isolation import chosen_seed, isolated
from ..runtime.tracing import PyroModel, Sites
from ..settings import check_choice, check_count
from ..tasks import Episodes, Tasks
from .bulk import predict_table
from .evidence import TaskEvidence, task_evidence
from .summary import describe, summarise
from .task import TaskPosterior, TaskPosteriors

if TYPE_CHECKING:
    from ..bounds import Bound, Certificate
    from ..diagnostics.checks.findings import Diagnosis
    from ..diagnostics.loo import LeaveOneOut
    from ..diagnostics.metrics import Scores

AdaptationLike = str | Method | Adaptation | None


@dataclass(frozen=True, eq=False, repr=False)
class HyperPosterior:
    """A distribution over priors, learned from past tasks. Made by `fit` or `load`.

    It never changes: adapting and resuming return new objects.

    Attributes:
        model: the model, bound to the data's columns and scaling.
        objective: the objective, with the settings that the fit filled in.
        seed: the seed that repeats the fit.
        priors: the K priors that predictions mix, as unconstrained vectors, (K, D). See `phis`.
        tasks: the training tasks. They are not saved, so a loaded posterior has None.
        interrupted: whether Ctrl-C ended the run that returned this object.
    """

    model: Model
    objective: Objective
    temperatures: Temperatures
    schedule: Schedule
    batch_size: int
    seed: int
    chains: tuple[Approximation, ...]  # one for each independent run
    priors: Tensor
    # Small arrays about the training tasks, which are saved with the prior.
    records: Mapping[str, np.ndarray] = field(default_factory=dict)
    tasks: Tasks | None = None
    interrupted: bool = False

    # New tasks.

    def adapt(
        self,
        x: Any = None,
        y: Any = None,
        *,
        covariates: Any = None,
        method: AdaptationLike = None,
        weighted: bool = False,
        seed: int | None = 0,
    ) -> TaskPosterior:
        """The Gibbs posterior of a new task, given its context points, of which there may be none.

        Args:
            x, y: arrays, or tables with the training columns; a table `x` may hold all of them.
            covariates: the values that describe the whole task, if the training tasks had any.
            method: "exact", "importance", "svgd", "vi", "map", or a settings object. The default
                suits the model.
            weighted: weigh each prior by its evidence on the context, not all equally.
            seed: for methods that draw; with the default, the result is the same every time.
        """
        context = self.model.data.schema.task(x, y, covariates)
        return self.adapt_many(context, method=method, weighted=weighted, seed=seed)[0]

    def adapt_many(
        self,
        contexts: Tasks,
        *,
        method: AdaptationLike = None,
        weighted: bool = False,
        seed: int | None = 0,
    ) -> TaskPosteriors:
        """`adapt` for many new tasks in one batched call."""
        contexts = self.conformed(contexts)
        return TaskPosteriors.of(self, contexts, self._adaptation(method), weighted, seed)

    def predict_table(
        self,
        contexts: Tasks,
        queries: Tasks,
        *,
        level: float = 0.9,
        method: AdaptationLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """`Prediction.to_frame` for any number of tasks, in bounded memory.

        The rows are in the order of the queries' source table, and indexed by `queries.rows`.
        """
        episodes, adaptation = Episodes(contexts, queries), self._adaptation(method)
        return predict_table(self, episodes, level, adaptation, seed, executor, progress)

    def evaluate(
        self,
        tasks: Tasks | Episodes,
        *,
        context_size: float | None = None,
        by: str = "random",
        level: float = 0.9,
        method: AdaptationLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = False,
    ) -> "Scores":
        """Adapt to some points of each task, and score the predictions of the others.

        `Tasks` are split as by `Tasks.split_points`, in half unless `context_size` says
        otherwise. `Episodes` are already split. `level` is that of the interval whose coverage
        is reported.
        """
        from ..diagnostics.metrics import as_episodes, evaluate

        episodes = as_episodes(tasks, context_size, by, seed)
        return evaluate(self, episodes, level, self._adaptation(method), seed, executor, progress)

    def evidence(
        self,
        tasks: Tasks,
        *,
        phis: Sites | None = None,
        estimator: Evidence | None = None,
        seed: int | None = 0,
    ) -> TaskEvidence:
        """Each task's ln Z under each prior, or under each of `phis`, in the model's units.

        `estimator` is one of those that `PACOH(evidence=)` takes; by default the fit's own.
        """
        return task_evidence(self, self.conformed(tasks), phis or self.phis, estimator, seed)

    # Guarantees.

    def certify(self, tasks: Tasks | Episodes | None = None, **options: Any) -> "Certificate":
        """Bound the expected loss on a new task, with confidence 1 − δ, by inverting kl.

        Fresh tasks, which the fit has not seen, certify any predictor. Without them the training
        tasks do, if the method was VI and the scaling was fixed beforehand.

        Args:
            loss: a function `(prediction, y)` with values in [0, 1], or one of `pacoh.bounds`.
                By default a wrong class, or a miss of the 90% interval.
            context_size, by, method: as in `evaluate`. The certificate is for these alone.
            delta: the chance that the certificate is false; 0.05 by default.
            on: "training" to give a loaded prior its training tasks again.
            draws: passes over the tasks, each with its own random split and, on the training
                tasks, its own prior. By default 1 on fresh tasks, and 8 on the training tasks.
            assume_fresh: skip the check that the fit has not seen the tasks.
            seed: for the splits and draws. Choose it beforehand, as trying several costs δ.
            progress: show a bar.
        """
        from ..bounds.certificate import certify

        return certify(self, tasks, **options)

    def bound(self, tasks: Tasks | None = None, **options: Any) -> "Bound":
        """The papers' bound on the training tasks, which a loaded prior needs again as `tasks`.

        It has the conditions of `certify` on the training tasks, and is far looser.

        Args:
            loss: as in `certify`, but of a single hypothesis. It may be unbounded, given `tails`.
            learner: "likelihood" for the fit's Gibbs posteriors, or "loss" for those of the loss
                itself, which gives the Gibbs form.
            context_size, alpha: the subset bound at this m′, and its α; by default β·m′/m.
            lam, beta: √n and √m̄ by default. Lists are searched, and share δ.
            delta, tails, size_gap, as_published: as in `bounds.meta_bound`.
            draws, samples, seed: priors drawn from 𝒬, and hypotheses for each prior and task.
        """
        from ..bounds.fitted import posterior_bound

        return posterior_bound(self, tasks, **options)

    # What was learned.

    @cached_property
    def phis(self) -> Sites:
        """The priors that predictions mix: each site's K values, along a first axis."""
        with isolated(0):
            return self.constrain(self.priors)

    def sample(self, count: int = 1000, seed: int | None = None) -> dict[str, np.ndarray]:
        """Draws of φ by site name: `count` of them, or all particles if there are fewer."""
        with isolated(seed):
            drawn = self.constrain(draw_from(self.chains, count))
        return {name: value.cpu().numpy() for name, value in drawn.items()}

    @property
    def guide(self) -> PyroModel:
        """The fit as a Pyro guide for `model.meta` and `model.generative`."""
        chains, model = self.chains, self.model
        draw = as_guide(
            model.hyper_prior, lambda: chains[int(torch.randint(len(chains), ()))].draw_one()
        )
        return lambda *args, **kwargs: Phi(draw(), model)

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """The mean, standard deviation and central interval of the readable hyper-parameters."""
        with isolated(0), torch.no_grad():
            phis = self.constrain(draw_from(self.chains, 1000))
            readable = self.model.hypotheses.over(self.model.readable, phis)
        return summarise({name: value.cpu().numpy() for name, value in readable.items()}, level)

    # Whether to trust it. A loaded posterior takes its training tasks again as `tasks`.

    def to_arviz(
        self, tasks: Tasks | None = None, *, draws: int = 500, seed: int | None = 0
    ) -> Any:
        """The fit as ArviZ data, with up to `draws` for each chain; particles are never repeated.

        `log_likelihood` holds each task's unweighted ln Z. Without the training tasks, the groups
        that need data are left out.
        """
        from ..diagnostics.arviz_data import to_arviz
        from ..diagnostics.known_tasks import with_tasks

        return to_arviz(with_tasks(self, tasks), draws, seed)

    def diagnose(
        self,
        tasks: Tasks | None = None,
        *,
        held_out: Tasks | Episodes | None = None,
        refit: bool = True,
        seed: int | None = 0,
        progress: bool = False,
    ) -> "Diagnosis":
        """Check the fit, and say in plain words what looks wrong and what to try.

        Overfitting and coverage are judged on `held_out` tasks. Without any, and if `refit`, the
        fit is repeated with a third of its tasks held out.
        """
        from ..diagnostics.checks.diagnosis import diagnose
        from ..diagnostics.checks.examination import Examination
        from ..diagnostics.known_tasks import with_tasks

        exam = Examination(with_tasks(self, tasks), held_out, refit, chosen_seed(seed))
        return diagnose(exam, progress)

    def loo(
        self, tasks: Tasks | None = None, *, draws: int = 2000, seed: int | None = 0
    ) -> "LeaveOneOut":
        """Leave one task out without refitting: elpd_i = ln( E Z_i^(1 − w_i) / E Z_i^(−w_i) ).

        Unlike `arviz.loo` it allows for the task's weight w_i, and corrects a guide's draws.
        """
        from ..diagnostics.known_tasks import with_tasks
        from ..diagnostics.loo import loo

        return loo(with_tasks(self, tasks), draws, seed)

    def with_reference(
        self,
        held_out: Tasks | Episodes | None = None,
        *,
        by: str = "random",
        folds: int = 3,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = False,
    ) -> "HyperPosterior":
        """This posterior with the scores that `check_shift` needs. They are saved with it.

        They come from `held_out` tasks, or else from the training tasks by refitting in `folds`.
        `by` says how new contexts arise, as in `Tasks.split_points`.
        """
        from ..diagnostics.shift import with_reference

        return with_reference(self, held_out, by, folds, seed, executor, progress)

    @property
    def has_reference(self) -> bool:
        """Whether `check_shift` can be used."""
        return "shift_scores" in self.records

    def check_shift(
        self, contexts: Tasks | Episodes, *, level: float = 0.05, seed: int | None = 0
    ) -> pd.DataFrame:
        """For each new task, whether its context is unlike those of the reference tasks.

        `p_value` ranks its evidence among theirs at the same size, and `shifted` is p ≤ `level`:
        missing where the context is empty or the references are too few for that level.
        """
        from ..diagnostics.shift import check_shift

        return check_shift(self, contexts, level, seed)

    # The run.

    @property
    def method(self) -> Method:
        """The method that made the fit."""
        return self.chains[0].method

    @property
    def steps(self) -> int:
        """How many steps of the schedule were taken."""
        return min(chain.state.step for chain in self.chains)

    @property
    def power(self) -> float:
        """The power to which a new task's likelihood is raised."""
        return self.objective.power(self.temperatures)

    @property
    def history(self) -> pd.DataFrame:
        """One row for each chain and step: the objective, and whatever else was recorded."""
        tables = [pd.DataFrame(chain.history) for chain in self.chains]
        tables = [table.set_axis(table.index + 1) for table in tables]
        return pd.concat(tables, keys=range(len(tables)), names=["chain", "step"]).reset_index()

    def resume(self, tasks: Tasks | None = None, **options: Any) -> "HyperPosterior":
        """Take the remaining steps of the schedule. A loaded posterior needs its tasks again.

        The options are those of `fit` that steer a run: `progress`, `stop_after`, `validation`,
        `patience`, `checkpoint`, `executor` and `distributed`. All else stays as the fit began.
        """
        from ..fitting import resume

        return resume(self, tasks, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prior to a file that `load` opens. An earlier file is replaced only whole."""
        from .storage import save

        save(self, path)

    def __repr__(self) -> str:
        return describe(self)

    # For the parts of the library that read a posterior.

    def constrain(self, z: Tensor) -> Sites:
        """The sites' values for each row of z."""
        return constrain(self.model.hyper_prior, z, self.model.hypotheses.can_vectorize)

    def conformed(self, tasks: Tasks) -> Tasks:
        """`tasks` in the encoding of the training tasks."""
        check_tasks(tasks)
        return tasks.conform(self.model.data.schema)

    def _adaptation(self, method: AdaptationLike) -> Adaptation:
        if method is None:
            with isolated(0):
                return self.objective.adaptation(self.model)
        if isinstance(method, Adaptation):
            return method
        closed = {"exact": Exact(), "importance": ImportanceSampling()}
        if not isinstance(method, Method):
            check_choice("method", method, [*closed, "svgd", "vi", "map", "nuts"])
            if method in closed:
                return closed[method]
        return Optimised(method_named(method))  # type: ignore[arg-type]


def draw_from(chains: tuple[Approximation, ...], count: int) -> Tensor:
    """Up to `count` vectors z, shared evenly between the chains."""
    check_count("count", count)
    return torch.cat([chain.draw(-(-count // len(chains)))[0] for chain in chains])[:count]
