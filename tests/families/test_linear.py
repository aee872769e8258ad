"""Linear, against the conjugate hyper-posterior and statsmodels."""

import math

import numpy as np
import pandas as pd
import pyro
import pytest
import statsmodels.api as sm
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import likelihoods
from tests import conjugate

CONJUGATE = pacoh.Linear(
    likelihoods.Gaussian(noise=0.3, spread=0),
    center_scale=1.0,
    scale=conjugate.SPREAD,
    spread=0,
    intercept=False,
)


@pytest.mark.parametrize("method", ["map", "vi", "svgd"])
@pytest.mark.parametrize(("lam", "beta"), [(math.inf, None), (12, None), (3.5, 2.0)])
def test_methods_recover_the_conjugate_hyper_posterior(method, lam, beta):
    tasks = conjugate.tasks([2, 3, 5, 8, 13, 30] * 2)
    scaling = pacoh.Scaling.identity(tasks.schema)
    posterior = pacoh.fit(
        CONJUGATE, tasks, method, lam=lam, beta=beta, scaling=scaling, seed=0, progress=False
    )
    mean, covariance = conjugate.hyper_posterior(tasks, lam=lam, beta=beta)
    sd, draws = np.sqrt(np.diag(covariance)), posterior.sample(20_000, seed=0)["center"]
    assert np.all(abs(draws.mean(0) - mean) < 0.1 * sd)
    if method != "map":
        np.testing.assert_allclose(draws.std(0), sd, rtol=0.1 if method == "vi" else 0.2)


def test_a_tasks_own_coefficients_follow_the_gibbs_posterior():
    tasks = conjugate.tasks([4, 4])
    scaling = pacoh.Scaling.identity(tasks.schema)
    posterior = pacoh.fit(
        CONJUGATE, tasks, "map", beta=2.0, steps=5, scaling=scaling, seed=0, progress=False
    )
    center, count = posterior.phis["center"][0].numpy(), 20_000
    mean, covariance = conjugate.gibbs_posterior(center, *tasks[0], power=0.5)
    draws = posterior.adapt(*tasks[0]).sample(count, seed=0)["w"]
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert np.all(abs(whitened.mean(1)) < 4 / math.sqrt(count))
    assert np.all(abs(np.cov(whitened) - np.eye(2)) < 4 * math.sqrt(2 / count))


def test_with_many_tasks_the_mode_is_statsmodels_maximum_likelihood_fit():
    rng, n, m = np.random.default_rng(0), 120, 8
    dose = rng.normal(size=n)
    w = rng.multivariate_normal([1, -1], [[0.5, 0.2], [0.2, 0.3]], n)
    w += np.outer(dose, [0.7, 0.3])
    task, x = np.repeat(np.arange(n), m), rng.normal(size=n * m)
    y = w[task, 0] + w[task, 1] * x + 0.4 * rng.normal(size=n * m)
    frame = pd.DataFrame({"task": task, "x": x, "dose": dose[task], "y": y})
    tasks = pacoh.Tasks.from_frame(frame, task="task", x=["x"], y="y", covariates=["dose"])
    scaling = pacoh.Scaling.identity(tasks.schema)
    fitted = pacoh.fit(pacoh.Linear(), tasks, "map", scaling=scaling, seed=0, progress=False)
    found = fitted.summary()["mean"]

    reference = sm.MixedLM.from_formula("y ~ x * dose", frame, "~x", groups="task").fit(reml=False)
    sds = np.sqrt(np.diag(reference.cov_re))
    expected = {
        "center[0]": reference.fe_params["Intercept"],
        "center[1]": reference.fe_params["x"],
        "effects[0, 0]": reference.fe_params["dose"],
        "effects[0, 1]": reference.fe_params["x:dose"],
        "scale[0]": sds[0],
        "scale[1]": sds[1],
        "correlation[0]": reference.cov_re.iloc[0, 1] / sds.prod(),
        "likelihood.noise": math.sqrt(reference.scale),
    }
    # The hyper-prior moves each by about 1/n; their standard errors are ten times that.
    assert dict(found) == pytest.approx(expected, abs=1 / n)


@pytest.mark.parametrize(("varying", "formula"), [([], "~1"), ("b", "~b")])
def test_only_the_named_slopes_vary_as_in_statsmodels(varying, formula):
    rng, n, m = np.random.default_rng(0), 100, 6
    task, (a, b) = np.repeat(np.arange(n), m), rng.normal(size=(2, n * m))
    y = rng.normal(1, 0.7, n)[task] - a + rng.normal(0.5, 0.4, n)[task] * b
    frame = pd.DataFrame({"task": task, "a": a, "b": b, "y": y + 0.4 * rng.normal(size=n * m)})
    tasks = pacoh.Tasks.from_frame(frame, task="task", x=["a", "b"], y="y")
    options = {"scaling": pacoh.Scaling.identity(tasks.schema), "seed": 0, "progress": False}
    found = pacoh.fit(pacoh.Linear(varying=varying), tasks, "map", steps=250, **options).sample()

    reference = sm.MixedLM.from_formula("y ~ a + b", frame, formula, groups="task").fit(reml=False)
    np.testing.assert_allclose(found["center"][0], reference.fe_params, atol=1 / n)
    np.testing.assert_allclose(found["scale"][0], np.diag(reference.cov_re) ** 0.5, atol=1 / n)


def test_an_unknown_varying_slope_is_refused():
    with pytest.raises(pacoh.InputError, match=r"varying names 'dose'.*Choose"):
        pacoh.Linear(varying=["dose"]).bind(conjugate.tasks([2, 3]))


def test_the_summary_of_few_tasks_has_the_spread_of_a_grid():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(5, 6))  # the tasks do not differ
    frame = pd.DataFrame({"id": np.arange(5).repeat(6), "y": y.ravel()})
    tasks = pacoh.Tasks.from_frame(frame, task="id", y="y")
    posterior = pacoh.fit(pacoh.Linear(), tasks, seed=0, progress=False)
    sites, y = pyro.poutine.trace(posterior.model.hyper_prior).get_trace(), (y - y.mean()) / y.std()
    declared = {name: site["fn"] for name, site in sites.iter_stochastic_nodes()}
    scale, noise = np.meshgrid(np.linspace(1e-3, 4, 800), np.linspace(0.4, 2.5, 200))
    between, width = noise**2 + 6 * scale**2, declared["center"].stddev.item()
    within, means = np.square(y - y.mean(1, keepdims=True)).sum(), 6 * np.square(y.mean(1)).sum()
    logs = -within / noise**2 / 2 - 25 * np.log(noise) - means / between / 2 - 2 * np.log(between)
    logs -= np.log(between + 30 * width**2) / 2
    for name, values in (("scale", scale[..., None]), ("likelihood.noise", noise)):
        logs += declared[name].log_prob(torch.from_numpy(values)).numpy()
    weights = np.exp(logs - logs.max())
    mean = np.average(scale, weights=weights)
    stddev = np.average((scale - mean) ** 2, weights=weights) ** 0.5
    found = posterior.summary().loc["scale[0]"]
    assert found["mean"] == pytest.approx(mean, abs=0.15 * stddev)
    assert found["sd"] == pytest.approx(stddev, rel=0.15)
    assert weights[scale < found["5%"]].sum() / weights.sum() == pytest.approx(0.05, abs=0.025)
