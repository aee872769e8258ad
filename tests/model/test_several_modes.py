"""Gibbs posteriors that one Laplace approximation cannot cover, against algebra and grids."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.isolation import isolated
from tests import conjugate

SHARES, KINDS = np.array([0.6, 0.3, 0.1]), np.array([[0.0, -4.0], [0.3, 0.5], [-0.2, 5.0]])
SPREAD, NOISE = 0.2, 0.3
# The first input says nothing of the kind, the second little, and the third all.
X, Y = np.array([[1.0, 0.0], [1.0, 0.1], [1.0, 1.0]]), np.array([0.1, 0.3, 4.6])
CONTEXTS = pacoh.Tasks.from_arrays([(X[:size], Y[:size]) for size in (1, 2, 3)])
QUERY = np.array([[1.0, 0.8]])


def observing(mean):
    def likelihood(w, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Normal(mean(w, x), NOISE), obs=y)

    return likelihood


def mixture(center):
    kinds = dist.Normal(center + torch.tensor(KINDS).to(center), SPREAD).to_event(1)
    shares = dist.Categorical(torch.tensor(SHARES).to(center))
    return pyro.sample("w", dist.MixtureSameFamily(shares, kinds))


def log_evidence(center, x, y):
    covariance = SPREAD**2 * x @ x.T + NOISE**2 * np.eye(len(x))
    each = [stats.multivariate_normal(x @ (center + kind), covariance).logpdf(y) for kind in KINDS]
    return special.logsumexp(each, b=SHARES)


def started(prior, mean=lambda w, x: x @ w):
    model = pacoh.MetaModel(conjugate.hyper_prior, prior, observing(mean))
    posterior = pacoh.fit(model, CONTEXTS, "map", steps=1, seed=0, progress=False)
    return posterior, posterior.phis["center"][0].double().numpy()


def assert_near(found, truth):
    """Within the Monte Carlo error, which must itself be small."""
    assert np.all(stats.sem(found) < 0.05)
    assert np.all(np.abs(np.mean(found, 0) - truth) < 4 * stats.sem(found) + 0.005)


@pytest.mark.parametrize("size", [0, 1, 2, 3])
def test_a_mixture_prior_predicts_every_kind(size):
    posterior, center = started(mixture)
    x, y = X[:size], Y[:size]
    targets = ((center + KINDS) @ QUERY[0])[2 * (size == 3) :]
    before = log_evidence(center, x, y) if size else 0.0
    truth = [log_evidence(center, np.vstack([x, QUERY]), [*y, t]) - before for t in targets]
    queries = QUERY.repeat(len(targets), 0)
    found = [posterior.adapt(x, y, seed=s).predict(queries).log_prob(targets) for s in range(24)]
    assert_near(found, truth)


def test_a_mixture_priors_evidence_is_unbiased_and_has_the_right_gradient():
    posterior, center = started(mixture)
    model, repeats = posterior.model, 40
    for position, (x, y) in enumerate(CONTEXTS):
        batch = model.data.batch(CONTEXTS[[position] * repeats])
        values, slopes = [], []
        for seed in range(10):
            phi = {"center": torch.tensor(center, dtype=torch.float32, requires_grad=True)}
            with isolated(seed):
                found = pacoh.ImportanceSampling(64).estimate(
                    model, phi, batch, torch.ones(repeats)
                )
            values.append(found.log_evidence.detach().exp().mean().log())
            slopes.append(torch.autograd.grad(found.log_evidence.mean(), phi["center"])[0])
        x, y = x.numpy(), y.numpy()
        assert_near(values, log_evidence(center, x, y))
        slope = optimize.approx_fprime(center, log_evidence, 1e-6, x, y)
        assert np.all(np.abs(np.mean(slopes, 0) - slope) < 4 * stats.sem(slopes) + 0.05)


def test_several_starts_find_both_signs_that_a_likelihood_allows():
    def prior(center):
        return pyro.sample("w", dist.Normal(center, 2.0).to_event(1))

    posterior, center = started(prior, lambda w, x: (x @ w) ** 2)
    tasks = pacoh.Tasks.from_arrays([(X[:1], [9.0])])
    grid = np.linspace(-8, 8, 16001)
    joint = stats.norm(center[0], 2.0).pdf(grid) * stats.norm(grid**2, NOISE).pdf(9.0)
    estimator = pacoh.ImportanceSampling(200, starts=6)
    found = [posterior.evidence(tasks, estimator=estimator, seed=s)[0].item() for s in range(12)]
    assert_near(found, np.log(joint.sum() * 0.001))


def test_starts_must_be_a_count():
    with pytest.raises(pacoh.InputError, match="starts"):
        pacoh.ImportanceSampling(starts=0)
