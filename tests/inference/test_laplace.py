"""The Gaussians at the mode, and the fewer rows that they work on, against algebra."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh.inference.target import Target

QUIET = {"seed": 0, "progress": False}


def test_a_low_rank_gaussian_is_exact_for_balanced_levels():
    """300 levels with one observation each, and an intercept with which they all trade off."""
    y = torch.from_numpy(np.random.default_rng(0).normal(3, 1.2, 300))
    zero = torch.zeros((), dtype=torch.float64)

    def model():
        mean = pyro.sample("mean", dist.Normal(zero, 5.0))
        levels = pyro.sample("levels", dist.Normal(zero, 1.0).expand([300]).to_event(1))
        pyro.sample("y", dist.Normal(mean + levels, 0.5).to_event(1), obs=y)

    design = np.column_stack([np.ones(300), np.eye(300)])
    covariance = np.linalg.inv(4 * design.T @ design + np.diag([1 / 25] + [1] * 300))
    exact = stats.multivariate_normal(4 * covariance @ design.T @ y.numpy(), covariance)
    z, log_density = pacoh.infer(model, "low_rank_laplace", **QUIET).draw(20)
    np.testing.assert_allclose(log_density, exact.logpdf(z), atol=0.01)


@pytest.fixture(scope="module")
def crossed():
    random = np.random.default_rng(0)
    task, item = np.repeat(np.arange(150), 16), random.integers(450, size=2400)
    y = 5 + random.normal(0, 1, 150)[task] + random.normal(0, 0.7, 450)[item]
    frame = pd.DataFrame({"task": task, "item": item, "y": random.normal(y, 0.8)})
    return frame, pacoh.Tasks.from_frame(frame, task="task", x="item", y="y", pooled="item")


def test_many_crossed_levels_get_the_marginal_likelihoods_estimates(crossed):
    frame, tasks = crossed
    posterior = pacoh.fit(pacoh.Linear(), tasks, **QUIET)
    assert posterior.method == pacoh.LowRankLaplace(sites="pooled.item.effects")
    table, y = posterior.effects(), torch.tensor(frame.y.to_numpy())
    parts = [torch.tensor(pd.get_dummies(frame[n]).to_numpy(float)) for n in ("task", "item")]
    counts, design = torch.tensor([part.shape[1] for part in parts]), torch.cat(parts, 1)

    def log_likelihood(v):
        factor, noise = design * v[1:3].repeat_interleave(counts), v[3].square().expand(len(y))
        return dist.LowRankMultivariateNormal(v[0].expand(len(y)), factor, noise).log_prob(y)

    found = torch.tensor(table["mean"].to_numpy())
    covariance = -torch.autograd.functional.hessian(log_likelihood, found).inverse()
    to_the_mode = covariance @ torch.autograd.functional.jacobian(log_likelihood, found)
    errors = covariance.diagonal().sqrt()
    assert (to_the_mode.abs() < 0.5 * errors).all()
    np.testing.assert_allclose(table.stddev, errors, rtol=0.2)


def test_a_paused_low_rank_fit_ends_where_an_unbroken_one_does(crossed, tmp_path):
    _, tasks = crossed
    whole = pacoh.fit(pacoh.Linear(), tasks, "low_rank_laplace", **QUIET)
    paused = pacoh.fit(pacoh.Linear(), tasks, "low_rank_laplace", stop_after=2, **QUIET)
    torch.testing.assert_close(paused.resume(progress=False).priors, whole.priors)
    whole.save(tmp_path / "prior")
    rows = crossed[0].head(16).drop(columns="task")
    before, after = (
        p.adapt(rows).predict(rows).mean for p in (whole, pacoh.load(tmp_path / "prior"))
    )
    np.testing.assert_allclose(after, before)


@pytest.mark.parametrize(
    ("options", "roles"),
    [({}, {"y": "y"}), ({"task_scale": True}, {"y": ["y", "z"], "weights": "w"})],
)
def test_a_tasks_moments_give_the_density_of_its_rows(options, roles):
    """Some tasks have fewer rows than stand for them, and one input is constant within tasks."""
    random, task = np.random.default_rng(0), np.repeat(np.arange(6), [1, 2, 40, 7, 90, 300])
    frame = pd.DataFrame(random.lognormal(size=(440, 4)), columns=["x", "y", "z", "w"])
    frame = frame.assign(task=task, c=task % 2, age=np.sqrt(task))
    tasks = pacoh.Tasks.from_frame(frame, task="task", x=["x", "c"], covariates="age", **roles)
    meta = pacoh.Linear(**options).bind(tasks).meta(tasks)
    assert meta.points <= 30
    short, whole = Target.of(meta), Target.of(lambda: meta(np.arange(6)))
    u = torch.from_numpy(random.normal(0, 0.5, (3, short.size)))
    torch.testing.assert_close(short.score(u), whole.score(u))


def test_the_corrected_gaussian_has_the_moments_of_forty_skewed_unknowns_and_of_their_sum():
    """Each rate is Gamma(7, 2) a posteriori. Its logarithm's mode is 0.19 sd from the mean."""

    def model():
        rates = pyro.sample("rates", dist.Gamma(torch.full((40,), 2.0).double(), 1.0).to_event(1))
        pyro.sample("y", dist.Poisson(rates).to_event(1), obs=torch.full((40,), 5.0))

    found = pacoh.infer(model, "corrected_laplace", **QUIET).sample(20_000, seed=0)["rates"].log()
    mean, variance = stats.loggamma(7, -np.log(2)).stats()
    assert abs(found.sum(1).mean() - 40 * mean) < 0.2 * np.sqrt(40 * variance)
    np.testing.assert_allclose(found.std(0), np.sqrt(variance), rtol=0.15)
