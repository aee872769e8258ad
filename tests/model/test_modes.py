"""Default solvers on tasks that one independent Gaussian does not describe, against grids."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import pyro_pacoh as pacoh

QUIET = {"seed": 0, "progress": False}
GRID = np.linspace(-1.5, 3, 9001)


def waves(curve):
    def likelihood(log_rate, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Normal(curve(log_rate.exp() * x[:, 0]), 0.2), obs=y)

    return pacoh.MetaModel(
        lambda: pyro.sample("mu", dist.Normal(0.8, 0.2)),
        lambda mu: pyro.sample("log_rate", dist.Normal(mu, 0.3)),
        likelihood,
    )


def tasks_of(curve, count=12):
    random = np.random.default_rng(0)
    rate, t = random.lognormal(0.8, 0.3, (count, 1)), random.uniform(0, 8, (count, 8))
    y = random.normal(curve(torch.tensor(rate * t)), 0.2)
    return pacoh.Tasks.from_arrays(list(zip(t, y, strict=True)))


def log_joint(mu, x, y):
    curves = np.sin(np.exp(GRID)[:, None] * x[:, 0].numpy())
    return stats.norm.logpdf(GRID, mu, 0.3) + stats.norm.logpdf(y.numpy(), curves, 0.2).sum(1)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.ApproximationWarning")
def test_an_unknown_frequency_is_fitted_and_adapted_over_all_its_modes():
    tasks = tasks_of(torch.sin)
    posterior = pacoh.fit(waves(torch.sin), tasks, "laplace", **QUIET)
    mus = np.linspace(0.4, 1.2, 41)
    heights = [sum(special.logsumexp(log_joint(mu, *task)) for task in tasks) for mu in mus]
    weights = special.softmax(heights + stats.norm.logpdf(mus, 0.8, 0.2))
    mean, found = weights @ mus, posterior.summary().loc["mu"]
    spread = np.sqrt(weights @ (mus - mean) ** 2)
    assert (found["mean"], found.sd) == pytest.approx((mean, spread), abs=0.15 * spread)
    for adapted, task in zip(posterior.adapt_many(tasks), tasks, strict=True):
        cdf = special.softmax(log_joint(mean, *task)).cumsum()
        ranks = np.interp(adapted.sample(400, seed=0)["log_rate"], GRID, cdf)
        assert stats.kstest(ranks, "uniform").statistic < 0.15


def test_a_single_mode_keeps_the_single_search():
    assert waves(torch.log1p).bind(tasks_of(torch.log1p)).data.capabilities.several_modes is None


@pytest.mark.filterwarnings("ignore::pyro_pacoh.ApproximationWarning")
def test_a_new_task_gets_the_searches_that_the_fit_was_asked_for():
    solver = pacoh.ImportanceSampling(starts=3)
    model, tasks = waves(torch.log1p), tasks_of(torch.log1p, 3)
    posterior = pacoh.fit(model, tasks, "map", objective=pacoh.PACOH(solver), steps=1, **QUIET)
    assert posterior.leading_fit.adaptation(None) == solver


def test_the_evidence_of_three_classes_is_that_of_quadrature():
    """A bound with independent classes is the looser, the more the tasks differ."""
    random, names = np.random.default_rng(0), np.array(list("abc"))
    y = (random.normal(0, 1.5, (60, 1, 3)) + random.gumbel(size=(60, 8, 3))).argmax(-1)
    frame = pd.DataFrame({"task": np.repeat(np.arange(60), 8), "y": names[y.ravel()]})
    tasks = pacoh.Tasks.from_frame(frame, task="task", y="y")
    fit = pacoh.fit(pacoh.Linear(), tasks, "laplace", **QUIET).leading_fit
    nodes, weights = (
        np.array(list(itertools.product(part, repeat=3)))
        for part in np.polynomial.hermite_e.hermegauss(24)
    )
    counts = (y[..., None] == np.arange(3)).sum(1)

    def errors(scale):
        phis = {
            "center": torch.zeros(1, 3, 1).double(),
            "scale": torch.full((1, 3, 1), scale).double(),
        }
        terms = counts @ special.log_softmax(scale * nodes, 1).T
        exact = special.logsumexp(terms, 1, weights.prod(1) / weights.prod(1).sum())
        return fit.evidence(tasks, phis).log_evidence[0] - exact

    for scale in (0.5, 1.5):
        assert abs(errors(scale).mean()) < 0.02
