"""Will the learned prior serve on new tasks?"""

import math

import numpy as np

from ...posterior.scores import Scores
from .examination import Examination
from .findings import Finding

_WEAKER = 0.25  # as a power; it doubles the width of a Gaussian hyper-prior
_MOST_SENSITIVITY = 0.3
_HARMLESS_GAP, _CERTAIN_GAP = 1.0, 3.0  # in nats a point
_LEVEL, _COVERAGE_SLACK = 0.9, 0.05


def hyper_prior(exam: Examination) -> Finding:
    """How far the predictions move when the hyper-prior is made twice as wide."""
    share = exam.disagreement(exam.before_and_after(_WEAKER))
    return Finding.of(
        share > _MOST_SENSITIVITY,
        share,
        f"A hyper-prior twice as wide moves the predictions by {share:.0%} of their error.",
        "The result leans on the hyper-prior.",
        "Check that it suits the data with plots.prior(model, tasks); add tasks, or raise lam.",
    )


def overfitting(exam: Examination) -> Finding:
    """Meta-overfitting: a prior that suits its training tasks far better than new ones."""
    seen, unseen = _nats(exam.seen_scores), _nats(exam.unseen_scores)
    gap = np.median(seen) - np.median(unseen)
    # Without overfitting both would vary alike, and with it the unseen tasks' spread is huge.
    error = np.std(seen) * math.sqrt(1 / len(seen) + 1 / len(unseen))
    return Finding.of(
        gap > np.clip(3 * error, _HARMLESS_GAP, _CERTAIN_GAP),
        gap,
        f"The median training task scores {abs(gap):.3g} nats a point "
        f"{'above' if gap > 0 else 'below'} the median of {len(unseen):,} held-out tasks.",
        "The prior has overfitted its training tasks.",
        "Add tasks, or use a narrower hyper-prior, a lower lam or a simpler model; see pacoh.tune.",
    )


def coverage(exam: Examination) -> Finding | None:
    """Whether 90% intervals hold 90% of the points of held-out tasks."""
    scores = exam.unseen_scores
    if "coverage" not in scores:
        return None
    share, shares = scores["pooled_coverage"], scores.per_task["coverage"]
    least = math.sqrt(_LEVEL * (1 - _LEVEL) / scores.points.sum())
    error = np.fmax(shares.sem(), least)
    return Finding.of(
        abs(share - _LEVEL) > max(_COVERAGE_SLACK, 3 * error),
        share,
        f"On held-out tasks {_LEVEL:.0%} intervals cover {share:.0%} ± {error:.0%} of the points.",
        f"The intervals are too {'narrow' if share < _LEVEL else 'wide'}.",
        "Choose the likelihood and the temperatures with pacoh.tune.",
    )


def _nats(scores: Scores) -> np.ndarray:
    """Each task's log density; for a point predictor, minus the log of its error."""
    if "log_density" in scores:
        return scores.per_task["log_density"].to_numpy().clip(min=-1e300)
    return -np.log(scores.per_task["rmse"].to_numpy().clip(min=1e-300))
