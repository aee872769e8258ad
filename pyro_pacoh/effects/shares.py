"""How the variance of the targets divides: between groups, within them, and noise."""

import numpy as np

from ..posterior.posterior import Posterior
from ..tasks import Tasks
from .explanation import Estimate
from .outputs import before_context, expected, measured, noise_variance, row_weights, thinned

NAMES = ("share(between groups)", "share(within groups)", "share(noise)")
_MOST_TASKS, _MOST_POINTS = 300, 40
_RESAMPLES = 1000


def variance_shares(posterior: Posterior, tasks: Tasks) -> list[dict[str, Estimate]]:
    """For each output, an analysis of variance in which the model says how much is noise.

    The intervals come from resampling whole tasks.
    """
    tasks = thinned(tasks, _MOST_TASKS, _MOST_POINTS)
    y, counts = measured(posterior, tasks)
    adapted = posterior.knowing(tasks.labels).condition(tasks).predict(tasks)
    misfit = (y - expected(adapted, tasks.schema)) ** 2
    noise = misfit if adapted.kind == "point" else noise_variance(adapted, tasks.schema)
    columns = np.stack([y, before_context(posterior, tasks), noise, misfit])
    # Counts differ by their exposure or trials alone, so it is their rates that are analysed.
    for role in {"exposure", "trials"} & tasks.extras.keys():
        sizes = tasks.extras[role].numpy()[:, None]
        counts = counts & (sizes > 0)
        columns = columns / np.where(sizes > 0, sizes, 1) ** np.reshape([1, 1, 2, 2], (4, 1, 1))
    owners, powers = tasks.owners, row_weights(tasks)
    return [
        _shares(owners[own], powers[own], *columns[:, own, k]) for k, own in enumerate(counts.T)
    ]


def _shares(
    groups: np.ndarray,
    powers: np.ndarray,
    y: np.ndarray,
    trend: np.ndarray,
    noise: np.ndarray,
    misfit: np.ndarray,
) -> dict[str, Estimate]:
    groups = np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(groups, powers)
    count = len(sizes)
    resampled = np.random.default_rng(0).multinomial(count, np.ones(count) / count, _RESAMPLES)
    weights = np.vstack([np.ones(count), resampled]) * sizes  # the first row is the data's own
    weights /= weights.sum(1, keepdims=True)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, powers * values) / sizes

    def parts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The variance of the groups' means, and each group's variance about its own."""
        centres = means(values - values.mean())
        spread = (weights @ centres**2 - (weights @ centres) ** 2) * count / max(1, count - 1)
        return spread, means((values - means(values)[groups]) ** 2)

    between, within = parts(y)
    total = np.maximum(between + weights @ within, np.finfo(float).tiny)
    # The model gives the noise its size, and the resampled misfit its uncertainty.
    wobble = weights @ means(misfit)
    wobble = wobble / wobble[0] if wobble[0] else np.ones_like(wobble)
    noisy = np.minimum(np.average(noise, weights=powers) * wobble, total)
    # Groups' means also differ by their noise, and by the inputs that each happened to get.
    by_inputs, along_inputs = parts(trend)
    by_chance = np.minimum(by_inputs, weights @ (along_inputs / np.maximum(sizes - 1, 1)))
    between = (between - noisy * (weights @ (1 / sizes)) - by_chance).clip(0, total - noisy)
    shares = np.stack([between, total - noisy - between, noisy]) / total
    return {
        name: Estimate.of_draws(share[1:])._replace(mean=float(share[0]))
        if np.ptp(share)
        else Estimate.without_error(share[0])
        for name, share in zip(NAMES, shares, strict=True)
    }
