"""Notices successes that scatter far more than the binomial distribution lets them."""

import numpy as np

from ..errors import ReliabilityWarning, warn
from ..likelihoods import Binomial
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..tasks import Tasks
from ..tasks.splitting import spaced

_TASKS, _POINTS, _FEWEST_ROWS = 64, 20, 30
# The median of χ² with one degree of freedom. A median is not moved by a few outliers.
_MEDIAN_SQUARE = 0.455
_MOST_RATIO = 3.0
_LEAST_VARIANCE = 1.0  # below it a residual takes too few values for that median to hold


def warn_of_dispersion(fit: Fit, tasks: Tasks) -> None:
    """Warn if rows lie far from their own task's fit, by the measure of their trials."""
    if fit.model.likelihood != Binomial() or "censored" in tasks.extras:
        return
    some = tasks[spaced(len(tasks), _TASKS)].split_points(_POINTS).context
    fitted = Posterior.of(fit).condition(some).predict(some)
    y, variance = some.y.numpy().reshape(len(some.y), -1), np.square(fitted.stddev)
    mean, variance = fitted.mean.reshape(y.shape), variance.reshape(y.shape)
    counts = variance >= _LEAST_VARIANCE
    for name in {"observed", "weights"} & some.extras.keys():
        counts &= some.extras[name].numpy().reshape(len(y), -1) > 0
    for k, own in enumerate(counts.T):
        squares = np.square(y - mean)[own, k] / variance[own, k]
        if (
            own.sum() >= _FEWEST_ROWS
            and (ratio := np.median(squares) / _MEDIAN_SQUARE) > _MOST_RATIO
        ):
            warn(
                f"Column {tasks.schema.y_columns[k]!r} varies about each task's fit {ratio:.0f} "
                "times as much as its trials explain, so the intervals will be too narrow. Use "
                "likelihoods.Binomial(overdispersed=True).",
                ReliabilityWarning,
            )
