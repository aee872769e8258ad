"""Weights and a correction of the spread, from forecasts for tasks that the members never saw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..posterior.scores import log_densities
from ..tasks import Episodes, Tasks
from ..tasks.splitting import generator, ragged_arange

# Factors on the spread, at which the held-out forecasts are scored.
STRETCHES = np.exp([-0.2, 0.0, 0.2, 0.5])
_UNSTRETCHED = 1

_FEWEST_EPISODES, _EPISODES, _MOST_REPEATS = 40, 300, 8
_MOST_QUERIES, _MOST_CONTEXT, _MOST_CONTEXT_POINTS = 12, 64, 3000
_PRIOR_TASKS = 2.0  # each member counts as the best on so many tasks beforehand
_STRETCH_SD = 0.15
_STANDARD_ERRORS, _TOLERATED_GAP = 0.5, 0.1
_LEAST_WEIGHT = 0.03
_LARGEST_ERROR = 1e100  # so that an infinite mean leaves the weights finite
_WORST = 12.0  # no forecast counts as worse than the best by more than this log density


class Trial(NamedTuple):
    """Episodes cut from training tasks, and the position of the task behind each."""

    episodes: Episodes
    sources: np.ndarray

    @property
    def owners(self) -> np.ndarray:
        """The training task behind each query point."""
        return self.sources[self.episodes.query.owners]


def trial_of(tasks: Tasks, context_size: float | None, cuts: Sequence[str], seed: int) -> Trial:
    """Episodes as they will be in use: cut in each of these ways, and of any size if it is open."""
    stream = generator(seed)
    usual = min(tasks.sizes.mean() / 2, _MOST_CONTEXT)
    usual = context_size if context_size is not None and context_size >= 1 else usual
    episodes = int(np.clip(_MOST_CONTEXT_POINTS / usual, _FEWEST_EPISODES, _EPISODES))
    usable = stream.permutation(len(tasks))[:episodes]
    most = min(_MOST_REPEATS, episodes // len(usable) // len(cuts) or 1)
    repeats = [1 if by != "random" and context_size is not None else most for by in cuts]
    sources = np.tile(usable, sum(repeats))
    chosen = tasks[sources]
    sizes, points = chosen.sizes, np.arange(len(chosen.x))
    wanted = 1 + stream.random(len(sizes)) * (np.minimum(sizes, _MOST_CONTEXT) - 1)
    if context_size is not None:
        wanted = context_size * (sizes if 0 < context_size < 1 else 1) + 1e-9
    counts = np.minimum(wanted, sizes - 1).astype(int)

    cut = np.repeat(np.arange(len(cuts)), np.multiply(repeats, len(usable)))[chosen.owners]
    is_known, numbered = np.zeros(len(points), bool), replace(chosen, rows=points)
    for i, by in enumerate(cuts):
        known = numbered.split_points(counts, by, seed).context.rows
        is_known[known[cut[known] == i]] = True
    query = chosen.select_points(~is_known)
    is_kept = ragged_arange(query.sizes) * _MOST_QUERIES % query.sizes[query.owners] < _MOST_QUERIES
    return Trial(Episodes(chosen.select_points(is_known), query.select_points(is_kept)), sources)


def scored(fit: Fit, context: Tasks, query: Tasks) -> np.ndarray:
    """For each query point, its log density at each of `STRETCHES`, and last the mean's error."""
    adapted = Posterior.of(fit).condition(context)
    predictions = [adapted.widened(stretch).predict(query) for stretch in STRETCHES]
    errors = np.zeros(len(query.y))
    if (plain := predictions[_UNSTRETCHED]).kind != "classes" and not query.schema.y_shape:
        is_exact = (query.extras.get("censored", 0) == 0) & query.extras.get("observed", True)
        errors = np.abs(plain.mean - query.y.numpy()) * np.asarray(is_exact)
    return np.stack([*(log_densities(each, query) for each in predictions), errors])


def stacked(results: np.ndarray, trial: Trial) -> tuple[np.ndarray, float]:
    """The members' weights and the stretch, from their `scored` results along a first axis.

    Both maximise the mixture's held-out log density, under priors that favour equal weights and no
    stretch, so that a few tasks move them only a little.
    """
    scores, errors = results[:, :-1], results[:, -1]
    counts = point_weights(trial) * np.isfinite(scores).any((0, 1))
    best = np.where(counts > 0, scores.max((0, 1)), 0)
    scores = np.maximum(np.where(counts > 0, scores, 0) - best, -_WORST)
    weights = _mixture(scores[:, _UNSTRETCHED], counts) * _credibility(errors, counts, trial)
    weights = weights * (weights >= min(_LEAST_WEIGHT * weights.sum(), weights.max()))
    weights /= weights.sum()

    logs = np.log(STRETCHES)
    values = logsumexp(scores, 0, weights[:, None, None]) @ counts - (logs / _STRETCH_SD) ** 2 / 2
    peak = int(np.clip(values.argmax(), 1, len(logs) - 2))
    bend, slope, _ = np.polyfit(logs[peak - 1 : peak + 2], values[peak - 1 : peak + 2], 2)
    top = np.clip(-slope / (2 * bend), logs[0], logs[-1]) if bend < 0 else logs[values.argmax()]
    return weights, float(np.exp(top))


def _credibility(errors: np.ndarray, counts: np.ndarray, trial: Trial) -> np.ndarray:
    """A factor on each weight, which falls where a member's errors are clearly the larger.

    The log density keeps a poor but wide member for the sake of its tails, which spoils the mean.
    """
    errors = np.nan_to_num(errors, nan=0.0).clip(max=_LARGEST_ERROR)
    totals = np.stack([np.bincount(trial.owners, each * counts) for each in errors])
    totals = totals[:, np.unique(trial.owners)]
    best = totals[totals.sum(1).argmin()]
    gaps = totals - best
    clear = gaps.mean(1) - _STANDARD_ERRORS * gaps.std(1) / np.sqrt(max(1, len(best) - 1))
    return np.exp(-((clear.clip(0) / (_TOLERATED_GAP * best.mean() + 1e-300)) ** 2) / 2)


def point_weights(trial: Trial) -> np.ndarray:
    """A task's forecasts err together, so its q distinct points count as √q independent ones."""
    owners, query = trial.owners, trial.episodes.query
    distinct = np.bincount(np.unique(np.stack([owners, query.rows]), axis=1)[0])
    weights = np.asarray(query.extras.get("weights", np.ones(len(owners))))
    return np.sqrt(distinct)[owners] / np.bincount(owners)[owners] * weights / weights.mean()


def _mixture(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The weights, by EM."""
    weights = np.full(len(scores), 1 / len(scores))
    for _ in range(200):
        terms = scores + np.log(weights)[:, None]
        mixed = logsumexp(terms, 0)
        weights = np.exp(terms - mixed) @ counts + _PRIOR_TASKS
        weights /= weights.sum()
    return weights


def average_scores(scores: np.ndarray, trial: Trial) -> np.ndarray:
    """Each member's mean log density a point, with its own spread."""
    unstretched = scores[:, _UNSTRETCHED]
    counts = point_weights(trial) * np.isfinite(unstretched).any(0)
    return np.where(counts > 0, unstretched, 0) @ counts / max(counts.sum(), 1e-300)
