"""Is a new task like the training tasks? Its evidence is ranked among those of held-out tasks.

If the new task and the R reference tasks are exchangeable, its rank is uniform, so
p = (1 + #{references that score no higher}) / (R + 1) is a valid p-value for any fit. Only
rounded quantiles of the references are kept, so p is rounded up a little.
"""

import math
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from ..fitting.folds import Options, fit_quietly, fold_of_each, options_of
from ..posterior.posterior import Posterior, Reference
from ..posterior.training import quantiles_of, ranks_among
from ..runtime.isolation import child_seed, chosen_seed
from ..runtime.jobs import run_jobs
from ..tasks import Episodes, Tasks
from .density import evenly

# Scores are kept at each size up to 16, and then at sizes that grow by a quarter up to 256.
SIZES = np.unique(np.r_[1:16, np.geomspace(16, 256, 13).round()]).astype(int)
_MOST_REFERENCES = 5000
_STEP, _WIDEST = 0.02, np.sqrt(SIZES)  # in standard deviations, which outliers must not inflate


def reference_of(
    posterior: Posterior,
    held_out: Tasks | Episodes | None,
    by: str,
    folds: int,
    seed: int | None,
    executor: Executor | None,
    progress: bool,
) -> Reference:
    """See `HyperPosterior.with_reference`."""
    seed = chosen_seed(seed)
    if held_out is not None:
        tasks = held_out.context if isinstance(held_out, Episodes) else held_out
        tasks = evenly(posterior.conformed(tasks), _MOST_REFERENCES)
        if not len(tasks.x):
            raise InputError("The held-out tasks have no points. Give tasks with some.")
        posterior.warn_if_seen(tasks)
        scores = _reference_scores(posterior, tasks, by, seed)
    elif posterior.tasks is None:
        raise InputError("A saved prior holds no tasks to cross-validate. Pass held-out tasks.")
    else:
        tasks, jobs = posterior.tasks, []
        tasks[:1].split_points(1, by)  # refuse a wrong name before the fits
        fold = fold_of_each(len(tasks), folds, seed)
        for k in np.unique(fold).tolist():
            train, rest = tasks[fold != k], evenly(tasks[fold == k], _MOST_REFERENCES // folds)
            jobs.append((_members(posterior, len(train)), train, rest, by, child_seed(seed, k)))
        label = "reference scores" if progress else None
        scores = np.concatenate(run_jobs(_fold_scores, jobs, executor, label))
    return Reference(by, SIZES, *quantiles_of(_rounded_down(scores)))


def _rounded_down(scores: np.ndarray) -> np.ndarray:
    """Each column on a grid about its mean. An exact score would give its task away."""
    finite = np.ma.masked_invalid(scores)
    centre, step = finite.mean(0).filled(0), _STEP * finite.std(0).filled(0).clip(0.1, _WIDEST)
    return centre + step * np.floor((scores - centre) / step)


def check_shift(
    posterior: Posterior, contexts: Tasks | Episodes, level: float, seed: int | None
) -> pd.DataFrame:
    """See `HyperPosterior.check_shift`."""
    needed = references_needed(level)
    if posterior.reference is None:
        raise InputError(
            "This prior has no reference scores. Add them with posterior = "
            "posterior.with_reference(held_out_tasks), or with no argument to cross-validate."
        )
    contexts = posterior.conformed(contexts.context if isinstance(contexts, Episodes) else contexts)
    if posterior.stacking is None:
        posterior.leading_fit.model.check_targets(contexts)
    by, sizes, counts, quantiles = posterior.reference
    # A context is cut down to the largest size at which there are enough references.
    usable = np.flatnonzero(counts >= min(needed, counts.max()))
    column = np.minimum(np.searchsorted(sizes, contexts.sizes, side="right") - 1, usable[-1])
    points = np.where(column >= 0, sizes[column], 0)
    scores = posterior.log_evidence(contexts.split_points(points, by, seed).context, seed)

    p_values = np.ones(len(contexts))
    for j in np.unique(column[column >= 0]):
        ranks = np.append(ranks_among(counts[j]), counts[j] + 1)
        places = np.searchsorted(quantiles[j], scores[column == j], side="right")
        p_values[column == j] = ranks[places] / (counts[j] + 1)
    flags = pd.array(p_values <= level, dtype="boolean")
    flags[(column < 0) | (counts[column] < needed)] = pd.NA
    if counts.max() < needed:
        warn(
            f"With {counts.max():,} reference tasks no p-value can fall below "
            f"{1 / (counts.max() + 1):.2g}, so no task can be flagged at the level {level:g}. That "
            f"takes {needed:,} reference tasks or more; or raise the level."
        )
    columns = {
        "points": points,
        "log_evidence": scores,
        "references": np.where(column >= 0, counts[column], 0),
        "p_value": p_values,
        "shifted": flags,
    }
    return pd.DataFrame(columns, pd.Index(contexts.labels, name="task"))


def references_needed(level: float) -> int:
    """The fewest reference tasks with which a p-value can reach `level`."""
    if not 0 < level < 1:
        raise InputError(f"The level must lie between 0 and 1, such as 0.05, not {level!r}.")
    return math.ceil(1 / level - 1 - 1e-9)


def _members(posterior: Posterior, count: int) -> list[tuple[Options, float]]:
    """The options that repeat each member on `count` tasks, and its weight.

    Its units stay the same, or the folds' evidences could not be compared.
    """
    fits = [(posterior.fits[name], weight) for name, weight in posterior.used.items()]
    return [
        (options_of(Posterior.of(fit), count) | {"scaling": fit.model.data.scaling}, weight)
        for fit, weight in fits
    ]


def _fold_scores(
    members: list[tuple[Options, float]], train: Tasks, rest: Tasks, by: str, seed: int
) -> np.ndarray:
    terms = [
        math.log(weight) + _reference_scores(fit_quietly(options, train, seed), rest, by, seed)
        for options, weight in members
    ]
    with np.errstate(invalid="ignore"):  # at sizes that a task does not reach
        return np.logaddexp.reduce(terms)


def _reference_scores(posterior: Posterior, tasks: Tasks, by: str, seed: int) -> np.ndarray:
    """(tasks, sizes), with NaN where a task has too few points."""
    scores = np.full((len(tasks), len(SIZES)), np.nan)
    for j, size in enumerate(SIZES[tasks.sizes.max() >= SIZES].tolist()):
        enough = tasks.sizes >= size
        contexts = tasks[enough].split_points(size, by, seed).context
        scores[enough, j] = posterior.log_evidence(contexts, seed)
    return scores
