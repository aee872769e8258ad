"""The closed forms and the variational bound, against brute force on the models' own Pyro code."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pyro_pacoh as pacoh
from pyro_pacoh import likelihoods
from pyro_pacoh.likelihoods.compound import compound
from pyro_pacoh.model.predictive import Sampled
from pyro_pacoh.runtime.isolation import isolated
from pyro_pacoh.runtime.tracing import RunAt
from tests.families import helpers

# Wide noise keeps plain draws from the prior a good estimator.
NOISY = likelihoods.Gaussian(noise=1.0, spread=0.2, warp=likelihoods.Skew())
TWO = {"target": lambda f, rng: np.c_[f, -(f**2)]}
EXACT = {
    "gp": (pacoh.GP(likelihood=NOISY), {}),
    "gp-columns-covariates": (pacoh.GP(likelihood=NOISY), TWO | {"covariates": 2}),
    "gp-log": (
        pacoh.GP(likelihood=likelihoods.Gaussian(1.0, 0.2, likelihoods.Log())),
        {"target": lambda f, rng: np.exp(f)},
    ),
    "linear": (pacoh.Linear(NOISY, task_scale=True), {"covariates": 1}),
    "linear-columns": (pacoh.Linear(NOISY), TWO),
}
COUNTS = {"target": lambda f, rng: rng.poisson(np.exp(f + 0.5)).astype(float)}
BOUNDED = {
    f"{family.__name__}-{type(likelihood).__name__}": (family(likelihood=likelihood), data)
    for family in (pacoh.GP, pacoh.Linear)
    for likelihood, data in [
        (likelihoods.Poisson(), COUNTS),
        (likelihoods.NegativeBinomial(), COUNTS),
        (likelihoods.Bernoulli(), {"target": lambda f, rng: (f > 0).astype(float)}),
        (likelihoods.StudentT(1.0, 0.2, likelihoods.Skew()), {}),
    ]
}
DRAWS = 40_000


def brute_force(case, power):
    """The prior's draws for tasks of 1, 2 and 4 points, and their normalised weights."""
    model, data = case
    tasks = helpers.tasks((1, 2, 4), **data)
    posterior, phi = helpers.unfitted(model, tasks, beta=power / np.mean(1 / tasks.sizes))
    batch = posterior.model.data.batch(tasks)
    z, log_likelihood = helpers.from_the_prior(posterior.model, phi, batch, DRAWS)
    weights = (power * log_likelihood).softmax(-1)
    log_evidence = (power * log_likelihood).logsumexp(-1) - math.log(DRAWS)
    error = (weights.square().sum(-1) - 1 / DRAWS).sqrt()
    assert error.max() < 0.05
    return posterior, tasks, z, weights, log_evidence.numpy(), error.numpy()


@pytest.mark.parametrize("name", EXACT)
def test_exact_evidence_and_posterior(name):
    posterior, tasks, z, weights, log_evidence, error = brute_force(EXACT[name], power=0.6)
    assert np.all(abs(posterior.evidence(tasks).log_evidence[0] - log_evidence) < 4 * error)

    model, batch = posterior.model, posterior.model.data.batch(tasks)
    with isolated(0):
        adapted = model.closed_form.condition(
            posterior.phis, batch, torch.full_like(batch.sizes, 0.6)
        )
        drawn = adapted.draw(torch.zeros(DRAWS, 3, dtype=torch.long))
    mean = (weights[..., None] * z).sum(1)
    error = (weights[..., None] * (z - mean[:, None])).norm(dim=1).hypot(drawn.std(0) / DRAWS**0.5)
    assert torch.all((drawn.mean(0) - mean).abs() < 4.5 * error)


@pytest.mark.parametrize("name", EXACT)
def test_exact_prediction_is_the_mixture_over_weighted_hypotheses(name):
    posterior, tasks, z, weights, _, _ = brute_force(EXACT[name], power=0.6)
    model, query = posterior.model, helpers.tasks((2, 2, 2), seed=1, **EXACT[name][1])
    found = posterior.adapt_many(tasks).predict(query).cdf(query.y)

    count, context = 1500, model.data.batch(tasks)
    weights = weights[:, :count] / weights[:, :count].sum(-1, keepdim=True)
    batch = model.data.batch(query)._replace(covariates=context.covariates)
    with isolated(0), torch.no_grad():
        sampled = Sampled(model, posterior.phis, context, weights.log()[None], z[None, :, :count])
        cdfs = sampled.predict(batch).apply(lambda fn, y: fn.cdf(y), batch.y)
    weights = weights.T.reshape(count, 3, *[1] * (cdfs.dim() - 2))
    expected = (weights * cdfs).sum(0)
    error = (weights * (cdfs - expected)).norm(dim=0)
    assert np.all(abs(found - expected.flatten(0, 1).numpy()) < 4.5 * error.flatten(0, 1).numpy())


@pytest.mark.parametrize("name", BOUNDED)
def test_the_variational_bound_is_below_the_evidence_and_tight(name):
    posterior, tasks, _, _, log_evidence, error = brute_force(BOUNDED[name], power=0.8)
    gap = log_evidence - posterior.evidence(tasks).log_evidence[0]
    assert np.all(gap > -4 * error)
    assert np.all(gap < 4 * error + 0.01 * tasks.sizes)


@pytest.mark.parametrize("name", ["GP-Poisson", "Linear-Bernoulli", "GP-StudentT"])
def test_the_gradient_of_the_bound_equals_finite_differences(name):
    model, data = BOUNDED[name]
    tasks = helpers.tasks(**data)
    posterior, _ = helpers.unfitted(model, tasks)
    model, batch = posterior.model, posterior.model.data.batch(tasks)

    def bound(z):
        phi = RunAt(z).call(model.hyper_prior)
        power = torch.ones_like(batch.sizes)
        return pacoh.Variational(rounds=40).estimate(model, phi, batch, power).log_evidence.sum()

    with isolated(0):
        z = posterior.priors[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(bound(z), z)
        step = 1e-5 * gradient / gradient.norm()
        slope = (bound(z + step) - bound(z - step)).item() / 2e-5
    # Student-t's stand-ins have a surrogate curvature, so they are only nearly stationary.
    assert slope == pytest.approx(gradient.norm().item(), rel=0.03 if "Student" in name else 1e-4)


@pytest.mark.parametrize("name", ["gp", "gp-columns-covariates", "gp-log", "GP-Poisson"])
def test_draws_moments_density_and_cdf_describe_one_distribution(name):
    model, data = (EXACT | BOUNDED)[name]
    tasks = helpers.tasks((5, 5), **data)
    posterior, _ = helpers.unfitted(model, tasks)
    task = posterior.adapt_many(tasks)[0]
    prediction = task.predict(tasks[1].x[:2])
    draws = prediction.sample(DRAWS, seed=0)
    squares = (draws - prediction.mean) ** 2
    assert np.all(abs(draws.mean(0) - prediction.mean) < 4.5 * stats.sem(draws))
    assert np.all(abs(squares.mean(0) - prediction.stddev**2) < 4.5 * stats.sem(squares))
    at = prediction.quantile(0.3)
    assert np.all(abs((draws <= at).mean(0) - prediction.cdf(at)) < 4.5 * 0.5 / DRAWS**0.5)
    if at.ndim == 1:
        step = 1 if prediction.kind == "counts" else 1e-6
        slope = (prediction.cdf(at) - prediction.cdf(at - step)) / step
        np.testing.assert_allclose(np.exp(prediction.log_prob(at)), slope, rtol=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "density", "y", "mean", "sd"),
    [
        (likelihoods.Poisson(), lambda y, f: stats.poisson.pmf(y, np.exp(f)), 0, 1.0, 2.0),
        (likelihoods.Poisson(), lambda y, f: stats.poisson.pmf(y, np.exp(f)), 5000, 6.0, 1.0),
        (likelihoods.StudentT(), lambda y, f: stats.t.pdf(y, 3, f, 0.01), 2.0, 0.0, 1.0),
        (likelihoods.StudentT(), lambda y, f: stats.t.pdf(y, 3, f, 0.01), 30.0, 0.0, 1.0),
        (likelihoods.StudentT(), lambda y, f: stats.t.pdf(y, 3, f, 0.01), 0.01, 0.0, 1e-4),
        (likelihoods.Bernoulli(), lambda y, f: stats.logistic.cdf(f), 1, -3.0, 6.0),
    ],
)
def test_quadrature_resolves_sharp_likelihoods(likelihood, density, y, mean, sd):
    def integrand(f):
        return density(y, f) * stats.norm.pdf(f, mean, sd)

    peak = math.log(y + 0.5) if isinstance(likelihood, likelihoods.Poisson) else y
    ends = mean - 9 * sd, mean + 9 * sd
    expected, _ = integrate.quad(integrand, *ends, points=[np.clip(peak, *ends)], epsabs=0)
    noise, one, y_, mean_, variance = torch.tensor([0.01, 1, y, mean, sd**2], dtype=torch.float64)
    fn = compound(likelihood, {"noise": noise, "df_above_2": one}, mean_, variance)
    assert fn.log_prob(y_).item() == pytest.approx(math.log(expected), abs=2e-3)


def test_the_skew_is_the_sinh_arcsinh_map_through_plus_and_minus_one():
    skew, centre, width = torch.tensor([1.2, -0.4, 0.6], dtype=torch.float64)
    values = {"skew": skew, "skew_centre": centre, "skew_width": width}
    warp = likelihoods.Skew(limit=2.0).to_targets(values).inv
    y = torch.tensor([-1, 1, -30, 0.2, 9], dtype=torch.float64, requires_grad=True)
    raw = (((y - centre) / width).asinh() - 2 * (skew / 2).tanh()).sinh()
    expected = 2 * (raw - raw[0].item()) / (raw[1] - raw[0]).item() - 1
    torch.testing.assert_close(warp(y), expected)
    torch.testing.assert_close(warp.inv(expected), y)
    (slope,) = torch.autograd.grad(expected.sum(), y)
    torch.testing.assert_close(warp.log_abs_det_jacobian(y, expected), slope.log())


def test_blocks_add_up_to_the_evidence_when_points_are_independent():
    kernel = pacoh.kernels.SquaredExponential(lengthscale=1e-4, spread=0)
    tasks = helpers.tasks((3, 8, 12, 12))
    posterior, _ = helpers.unfitted(pacoh.GP.plain(pacoh.means.Linear(), kernel), tasks)
    exact = posterior.evidence(tasks).log_evidence[0]
    whole = posterior.evidence(tasks, estimator=pacoh.Blocks(size=4, count=3)).log_evidence[0]
    np.testing.assert_allclose(whole, exact, rtol=1e-6)

    repeated = tasks[[1] * 400 + [2] * 400]
    some = posterior.evidence(repeated, estimator=pacoh.Blocks(size=4, count=1)).log_evidence
    some = some.reshape(2, 400)
    assert np.all(abs(some.mean(1) - exact[1:3]) < 4 * stats.sem(some, 1))
