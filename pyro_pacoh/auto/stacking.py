"""Weights and a correction of the spread, from forecasts of what the members had not seen."""

import numpy as np
from scipy.special import logsumexp

from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..posterior.scores import log_densities
from ..posterior.support import Support
from ..tasks import Episodes
from .trial import Trial

# Factors on the spread, at which the held-out forecasts are scored.
STRETCHES = np.exp([-0.2, 0.0, 0.3])
_UNSTRETCHED = 1

_PRIOR_FORECASTS = 1.0  # a member that is about as good as the best wins so many at the start
_NEAR = 0.3  # a gap in the mean log density, beyond which that advantage fades
_STRETCH_SD, _MOST_STRETCH = 0.15, 1.65
# Variances from few tasks are unsure, and a Newton step does not quite forget one of them. Five
# tasks get 16% more spread, and twenty 1%.
_FEW_TASKS = 4.0
_LEAST_WEIGHT = 0.03
_WORST = 12.0  # no forecast counts as worse than the best by more than this log density


def scored(fit: Fit, support: Support, episodes: Episodes) -> np.ndarray:
    """The log density of each query point at each of `STRETCHES`, (stretches, points)."""
    adapted = Posterior.of(fit, support=support).condition(episodes.context)
    predictions = (adapted.widened(each).predict(episodes.query) for each in STRETCHES)
    return np.stack([log_densities(each, episodes.query) for each in predictions])


def stacked(scores: np.ndarray, trial: Trial) -> tuple[np.ndarray, float]:
    """The members' weights and the stretch, from their `scored` results along a first axis."""
    scores, _, counts = _relative(scores, trial)
    weights = _mixture(scores[:, _UNSTRETCHED], counts)
    weights = weights * (weights >= min(_LEAST_WEIGHT, weights.max()))
    weights /= weights.sum()

    logs = np.log(STRETCHES)
    values = logsumexp(scores, 0, weights[:, None, None]) @ counts - (logs / _STRETCH_SD) ** 2 / 2
    bend, slope, _ = np.polyfit(logs, values, 2)
    top = -slope / (2 * bend) if bend < 0 else logs[values.argmax()]
    stretch = np.exp(np.clip(top, logs[0], np.log(_MOST_STRETCH)))
    return weights, float(stretch * (1 + _FEW_TASKS / max(len(trial.folds), 3) ** 2))


def average_scores(scores: np.ndarray, trial: Trial) -> np.ndarray:
    """Each member's mean held-out log density."""
    scores, best, counts = _relative(scores, trial)
    return (scores[:, _UNSTRETCHED] + best) @ counts / max(counts.sum(), 1e-300)


def _relative(scores: np.ndarray, trial: Trial) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scores less each point's best, that best, and how much each point counts."""
    scores = np.where(np.isfinite(scores), scores, -np.inf)
    best = scores.max((0, 1))
    counts, best = trial.counts * np.isfinite(best), np.nan_to_num(best, neginf=0.0)
    return np.maximum(scores - best, -_WORST), best, counts


def _mixture(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The weights, by EM. Their prior keeps near equals together, whose average does best."""
    averages = scores @ counts / max(counts.sum(), 1e-300)
    prior = _PRIOR_FORECASTS * np.exp(-(((averages - averages.max()) / _NEAR) ** 2)) + 1e-9
    weights, densities = prior / prior.sum(), np.exp(scores)
    for _ in range(200):
        weights = weights * (densities @ (counts / (weights @ densities))) + prior
        weights /= weights.sum()
    return weights
