"""A hand-written linear model, at default settings, against its exact hyper-posterior."""

import math

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.isolation import isolated
from tests import conjugate

TASKS = conjugate.tasks(np.random.default_rng(0).integers(2, 31, 20), noise=0.1)
FEW = conjugate.tasks([3, 4, 5, 6])


def assert_recovers(draws, mean, covariance, tolerance=0.3):
    sd = np.sqrt(np.diag(covariance))
    assert np.all(np.abs(draws.mean(0) - mean) < tolerance * sd)
    if len(draws) > 1:
        np.testing.assert_allclose(draws.std(0), sd, rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("lam", [len(TASKS), math.inf])
@pytest.mark.parametrize("method", ["map", "vi", "svgd"])
def test_default_settings(method, lam):
    posterior = pacoh.fit(conjugate.model(0.1), TASKS, method, lam=lam, seed=0, progress=False)
    draws = posterior.sample(4000, seed=0)["center"]
    assert_recovers(draws, *conjugate.hyper_posterior(TASKS, 0.1, lam))


@pytest.mark.parametrize("method", ["map", "vi", "svgd"])
def test_tempered_and_subsampled(method):
    options = {"lam": 10.0, "beta": 2.0, "batch_size": 10, "steps": 150}
    posterior = pacoh.fit(conjugate.model(0.1), TASKS, method, seed=0, progress=False, **options)
    draws = posterior.sample(4000, seed=0)["center"]
    assert_recovers(draws, *conjugate.hyper_posterior(TASKS, 0.1, 10.0, 2.0))


@pytest.mark.slow
def test_nuts():
    posterior = pacoh.fit(
        conjugate.model(), FEW, "nuts", steps=200, chains=2, seed=0, progress=False
    )
    assert len(posterior.chains) == 2
    # Four standard errors at 100 effective draws.
    assert_recovers(posterior.sample()["center"], *conjugate.hyper_posterior(FEW), tolerance=0.4)


def test_pyros_svi_runs_on_the_meta_model():
    meta = conjugate.model().meta(FEW, lam=4, batch_size=3)
    with isolated(0), pyro.validation_enabled():
        guide = AutoNormal(meta, init_scale=0.5)
        svi = SVI(meta, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), Trace_ELBO())
        for _ in range(300):
            svi.step()
        draws = np.array([guide()["center"].detach().numpy() for _ in range(500)])
    assert_recovers(draws, *conjugate.hyper_posterior(FEW, lam=4), tolerance=0.4)


@pytest.mark.slow
def test_pyros_nuts_runs_on_the_meta_model():
    with isolated(0), pyro.validation_enabled():
        sampler = MCMC(
            NUTS(conjugate.model().meta(FEW, lam=math.inf)), 200, 60, disable_progbar=True
        )
        sampler.run()
    draws = sampler.get_samples()["center"].numpy()
    assert_recovers(draws, *conjugate.hyper_posterior(FEW), tolerance=0.4)


def test_pyros_nuts_runs_on_the_gibbs_model():
    x, y = FEW[3]
    gibbs = conjugate.model().gibbs({"center": [0.3, 0.3]}, x, y, beta=2.0)
    with isolated(0), pyro.validation_enabled():
        sampler = MCMC(NUTS(gibbs), 250, 80, disable_progbar=True)
        sampler.run()
    truth = conjugate.gibbs_posterior(np.array([0.3, 0.3]), x, y, power=2 / 6)
    assert_recovers(sampler.get_samples()["w"].numpy(), *truth, tolerance=0.4)


@pytest.mark.parametrize("method", ["map", "vi", "svgd"])
def test_pyros_predictive_runs_on_the_generative_model(method):
    model = conjugate.model()
    posterior = pacoh.fit(model, FEW, method, steps=30, seed=0, progress=False)
    with isolated(0), pyro.validation_enabled():
        drawn = Predictive(model.generative(FEW), guide=posterior.guide, num_samples=200)()
        assert math.isfinite(Trace_ELBO().loss(model.meta(FEW), posterior.guide))
    y, center = (
        drawn["y"].reshape(200, -1).double(),
        torch.tensor(posterior.sample(4000, 0)["center"]),
    )
    assert torch.all((y.mean(0) - FEW.x @ center.double().mean(0)).abs() < 4 * y.std(0) / 200**0.5)
    assert drawn["task2/w"].reshape(200, -1).shape == (200, 2)


def test_the_observed_generative_model_is_the_full_hierarchy():
    values = {"center": torch.tensor([0.1, 0.2])} | {f"task{i}/w": torch.ones(2) for i in range(4)}
    joint = pyro.condition(conjugate.model().generative(FEW, observed=True), values)
    normal = torch.distributions.Normal
    expected = (
        normal(0, 1).log_prob(values["center"]).sum()
        + 4 * normal(values["center"], 0.5).log_prob(torch.ones(2)).sum()
        + normal(FEW.x.sum(1), 0.3).log_prob(FEW.y).sum()
    )
    assert pyro.poutine.trace(joint).get_trace().log_prob_sum().item() == pytest.approx(
        expected.item(), rel=1e-5
    )
