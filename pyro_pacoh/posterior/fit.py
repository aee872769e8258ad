"""One model's distribution over priors, as plain state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..inference.approximation import Approximation, as_guide
from ..inference.method import Method, Schedule
from ..inference.names import method_named, named_methods
from ..model.base import Model, Phi
from ..model.fallback import is_solved_on_tasks, sampled
from ..model.objectives import Objective
from ..model.sampling import ImportanceSampling
from ..model.solver import Exact, Optimised, SolverLike, TaskSolver
from ..model.temperatures import Temperatures
from ..runtime.isolation import isolated
from ..runtime.tracing import PyroModel, RunAt, Sites
from ..settings import check_choice, check_count
from ..tasks import Batch, Schema, Tasks, group_by_size

# Points in one batched call. It bounds memory, since each is held once for every component.
POINTS_AT_ONCE = 4096


class TaskEvidence(NamedTuple):
    """ln Z, and the effective sample size behind it, each of shape (priors, tasks)."""

    log_evidence: np.ndarray
    sample_size: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The settings and the chains of one model's fit.

    Attributes:
        chains: one for each independent run.
        priors: the K priors that predictions mix, as unconstrained vectors, (K, D).
        tasks: the training tasks, which a loaded prior lacks.
        scaled_by: where the model's units came from. Other tasks also gave it all else that it
            reads off the data.
        chosen_adaptation: how a new task is learned, if the fit found a better way than the
            objective's.
        weighs_priors: whether a new task's context updates φ, unless a call says otherwise.
        counted: the keys of the labels of those contexts that are training tasks.
        interrupted: whether Ctrl-C ended the run that returned this fit.
        is_cut: whether the run was cut short, which its steps do not tell from an early stop.
        sample_size: the median number of effective draws behind a task's evidence, if estimated.
        fresh_schedule: after a refit, the steps and the learning rate of a fit from scratch.
        own_states: each chain's state in a method of the user's, if it was loaded as draws.
    """

    model: Model
    objective: Objective
    temperatures: Temperatures
    schedule: Schedule
    batch_size: int
    seed: int
    chains: tuple[Approximation, ...]
    priors: Tensor
    tasks: Tasks | None = None
    scaled_by: Literal["training tasks", "user", "other tasks"] = "training tasks"
    chosen_adaptation: TaskSolver | None = None
    weighs_priors: bool = False
    counted: pd.Index | None = None
    interrupted: bool = False
    is_cut: bool = False
    sample_size: float | None = None
    fresh_schedule: tuple[int, float] | None = None
    own_states: tuple[Mapping[str, Tensor], ...] = ()

    @property
    def schema(self) -> Schema:
        return self.model.data.schema

    @cached_property
    def phis(self) -> Sites:
        """The priors that predictions mix: each site's K values, along a first axis."""
        with isolated(0):
            return self.constrain(self.priors)

    @property
    def guide(self) -> PyroModel:
        chains, model = self.chains, self.model
        draw = as_guide(
            model.hyper_prior, lambda: chains[int(torch.randint(len(chains), ()))].draw_one()
        )
        return lambda *args, **kwargs: Phi(draw(), model)

    @property
    def method(self) -> Method:
        return self.chains[0].method

    @property
    def steps(self) -> int:
        return min(chain.state.step for chain in self.chains)

    @property
    def is_finished(self) -> bool:
        """Whether the schedule ran out, or the validation tasks ended it."""
        was_validated = all("validation" in chain.history for chain in self.chains)
        return self.steps >= self.schedule.steps or (was_validated and not self.is_cut)

    @property
    def power(self) -> float:
        return self.objective.power(self.temperatures)

    @property
    def history(self) -> pd.DataFrame:
        tables = [pd.DataFrame(chain.history) for chain in self.chains]
        tables = [table.set_axis(table.index + 1) for table in tables]
        return pd.concat(tables, keys=range(len(tables)), names=["chain", "step"]).reset_index()

    def constrain(self, z: Tensor) -> Sites:
        """φ for each row of z: the sites' values, or what `hyper_prior` returns in their place."""

        def phi(row: Tensor) -> Sites:
            run = RunAt(row)
            returned = run.call(self.model.hyper_prior)
            return run.values | returned

        with torch.no_grad():
            return self.model.hypotheses.over(phi, z)

    def readable(self, z: Tensor) -> Sites:
        """The model's readable quantities for each row of z."""
        return self.model.hypotheses.over(self.model.readable, self.constrain(z))

    def adaptation(self, method: SolverLike) -> TaskSolver:
        """The way to a new task's Gibbs posterior that `method` names."""
        if method is None:
            return self.chosen_adaptation or self._usual_adaptation
        if isinstance(method, TaskSolver):
            return method
        closed = {"exact": Exact(), "importance": ImportanceSampling()}
        if not isinstance(method, Method) and not callable(method):
            check_choice("method", method, [*closed, *named_methods()])
            if method in closed:
                return closed[method]
        return Optimised(method_named(method))

    @cached_property
    def _usual_adaptation(self) -> TaskSolver:
        with isolated(0):
            return self.objective.adaptation(self.model)

    def evidence(
        self,
        tasks: Tasks,
        phis: Sites | None = None,
        estimator: TaskSolver | None = None,
        seed: int | None = 0,
    ) -> TaskEvidence:
        """Each task's ln Z under each prior, or under each of `phis`, in the model's units."""
        model, phis = self.model, phis or self.phis
        count = len(next(iter(phis.values())))
        result = np.empty((2, count, len(tasks)))
        with isolated(seed), torch.no_grad():
            chosen = estimator or self.objective.estimator_of_evidence or model.default_solver()
            if not (estimator or is_solved_on_tasks(model, phis, tasks)):
                chosen = sampled(model).default_solver()
            chosen.check(model)

            def estimates(batch: Batch) -> Tensor:
                power = torch.full_like(batch.sizes, self.power)
                return model.hypotheses.over(
                    lambda phi: torch.stack(chosen.estimate(model, phi, batch, power)), phis
                )

            limit = POINTS_AT_ONCE * len(self.priors) // count
            for group in group_by_size(tasks.sizes, pad=model.hypotheses.can_pad, max_points=limit):
                found = estimates(model.data.batch(tasks, group))
                result[..., group] = found.transpose(0, 1).cpu().numpy()
        return TaskEvidence(*result)


def draw_from(chains: tuple[Approximation, ...], count: int) -> Tensor:
    """Up to `count` vectors z, shared evenly between the chains."""
    check_count("count", count)
    return torch.cat([chain.draw(-(-count // len(chains)))[0] for chain in chains])[:count]
