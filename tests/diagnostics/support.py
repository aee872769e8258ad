"""The conjugate model with closed forms, which makes its many fits and NUTS runs quick."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import multivariate_normal

import pyro_pacoh as pacoh
from tests import conjugate

NOISE = 0.3
SIZES = [3, 8, 5, 12] * 5


def model():
    """`conjugate.model()` as a ready model; a test holds the two together."""
    return _Unscaled(
        pacoh.likelihoods.Gaussian(NOISE, spread=0),
        center_scale=1.0,
        scale=conjugate.SPREAD,
        spread=0,
        intercept=False,
    )


@dataclass(frozen=True, repr=False)
class _Unscaled(pacoh.Linear):
    def learn_scaling(self, tasks):
        return pacoh.Scaling.identity(tasks.schema)


def fit(tasks, method="svgd", chosen=None, **options):
    options = {"steps": 150, "learning_rate": 0.1, "seed": 0, "progress": False} | options
    return pacoh.fit(chosen or model(), tasks, method, **options)


def left_out(tasks, lam=math.inf):
    """Each task's exact log density under the hyper-posterior of the others, weights unchanged."""
    count, densities = len(tasks), []
    for i, (x, y) in enumerate(tasks):
        others = tasks[np.arange(count) != i]
        mean, spread = conjugate.hyper_posterior(others, lam=lam * (count - 1) / count)
        x = x.numpy()
        covariance = conjugate.covariance(x, NOISE, 1.0) + x @ spread @ x.T
        densities.append(multivariate_normal(x @ mean, covariance).logpdf(y.numpy()))
    return np.array(densities)


def calibration_ranks(method, repeats, bins, **options):
    """Simulation-based calibration: the true center's bin among the draws, (repeats, 2)."""
    ranks = []
    for repeat in range(repeats):
        center = np.random.default_rng([1, repeat]).normal(size=2)
        tasks = conjugate.tasks([2, 4, 6], center=center, seed=repeat)
        draws = fit(tasks, method, seed=repeat, **options).sample(1000, seed=repeat)["center"]
        draws = draws[:: len(draws) // (bins - 1)][: bins - 1]  # thinned, so nearly independent
        ranks.append((draws < center).sum(0))
    return np.array(ranks)
