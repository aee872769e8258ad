"""Leave one task out, by importance sampling from the one fit."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from torch import Tensor

from ..errors import ModelError, warn
from ..fitting.folds import Options, fit_quietly, fold_of_each, options_of
from ..model.objectives import PACOH
from ..posterior.arviz.compat import highest_k, pareto_smooth
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..runtime.isolation import chosen_seed
from ..runtime.jobs import run_jobs
from ..settings import check_count
from ..tasks import Tasks
from ..tasks.names import listing
from .density import density, draws_by_chain, log_jacobians, task_weights
from .known_tasks import training_tasks

FEWEST_DRAWS = 30
_DRAWS, _TERMS = (400, 2000), 1_000_000  # by default; terms are draws × tasks
_FOLDS = 3


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut:
    """How well each training task is predicted, as a whole, by a prior learned from the others.

    Attributes:
        per_task: by label, the expected log predictive density `elpd` in the data's units, and
            `pareto_k`. A mixture is refitted, and so has no k.
        highest_k: the k above which an estimate cannot be trusted: 0.7, or less with few draws.
    """

    per_task: pd.DataFrame
    highest_k: float

    @property
    def elpd(self) -> float:
        """The sum over the tasks."""
        return float(self.per_task["elpd"].sum())

    @property
    def standard_error(self) -> float:
        """That of the sum."""
        return float(self.per_task["elpd"].sem() * len(self.per_task))

    @property
    def unreliable(self) -> list[object]:
        """The labels of the tasks whose k is above `highest_k`."""
        return self.per_task.index[self.per_task["pareto_k"] > self.highest_k].tolist()

    def __repr__(self) -> str:
        error = "" if math.isnan(self.standard_error) else f" ± {self.standard_error:.2g}"
        return (
            f"Leave one out of {len(self.per_task):,} tasks: elpd {self.elpd:.5g}{error}; "
            f"Pareto k is above {self.highest_k:.2g} for {len(self.unreliable):,} of them"
        )


def has_evidence(posterior: Fit) -> bool:
    """Whether a task's term is its ln Z. Other objectives score points that they adapted to."""
    return type(posterior.objective) is PACOH


def loo(posterior: Posterior, draws: int | None, seed: int | None) -> LeaveOneOut:
    """See `HyperPosterior.loo`."""
    tasks, fit = training_tasks(posterior), posterior.leading_fit
    if draws is None:  # one of many tasks moves φ little, so fewer draws do
        draws = int(np.clip(_TERMS // len(tasks), *_DRAWS))
    check_count("draws", draws, least=FEWEST_DRAWS)
    if posterior.stacking:  # its members are too large to reweight, and all tasks chose them
        elpd, k = _refitted(posterior, tasks, chosen_seed(seed)), np.full(len(tasks), np.nan)
        limit = highest_k(math.inf)
    else:
        z, log_guide = draws_by_chain(fit, -(-draws // len(fit.chains)), seed)
        if obstacle := _obstacle(fit, log_guide.size):
            raise ModelError(obstacle)
        elpd, k = _reweighted(fit, tasks, z.flatten(0, 1), log_guide.ravel(), seed or 0)
        limit = highest_k(log_guide.size)
    columns = {"elpd": elpd, "pareto_k": k}
    result = LeaveOneOut(pd.DataFrame(columns, pd.Index(tasks.labels, name="task")), limit)
    if result.unreliable:
        warn(
            f"Pareto k is above {limit:.2g} for {len(result.unreliable):,} of {len(tasks):,} "
            f"tasks ({listing(result.unreliable)}), so their estimates cannot be trusted. Use "
            "pacoh.cross_validate(model, tasks), which refits."
        )
    return result


def _obstacle(fit: Fit, draws: int) -> str | None:
    """Why a fit's draws cannot be reweighted, if they cannot."""
    cure = "Use pacoh.cross_validate(model, tasks)"
    if not has_evidence(fit):
        return (
            f"The value of {fit.objective.name} is no density of a task's data, so it cannot "
            f"score one that is left out. {cure}."
        )
    if draws < FEWEST_DRAWS:
        return (
            f"Leaving one task out reweights draws and needs {FEWEST_DRAWS} or more, but this fit "
            f'has {draws}. {cure}, or method="nuts".'
        )
    return None


def _reweighted(fit: Fit, tasks: Tasks, z: Tensor, log_guide: np.ndarray, seed: int) -> np.ndarray:
    """Each task's elpd and Pareto k, (2, tasks)."""
    terms, log_density, _ = density(fit, z, seed)
    # Draws from a guide are first corrected to the hyper-posterior (Magnusson et al. 2019).
    correction = log_density - log_guide if fit.method.has_density else 0.0
    rows = []
    for term, weight, jacobian in zip(
        terms.T, task_weights(fit, tasks), log_jacobians(fit, tasks), strict=True
    ):
        log_weights, k = pareto_smooth(correction - weight * term)
        rows.append((logsumexp(log_weights + term) + jacobian, k))
    return np.transpose(rows)


def _refitted(posterior: Posterior, tasks: Tasks, seed: int) -> np.ndarray:
    """Each task's log evidence under a fit to the other folds."""
    fold, elpd = fold_of_each(len(tasks), _FOLDS, seed), np.empty(len(tasks))
    jobs = [
        (options_of(posterior, (fold != k).sum()), tasks[fold != k], tasks[fold == k], seed)
        for k in np.unique(fold)
    ]
    elpd[np.argsort(fold, kind="stable")] = np.concatenate(
        run_jobs(_of_a_fold, jobs, None, "folds")
    )
    return elpd


def _of_a_fold(options: Options, train: Tasks, rest: Tasks, seed: int) -> np.ndarray:
    return fit_quietly(options, train, seed).log_evidence(rest, seed)
