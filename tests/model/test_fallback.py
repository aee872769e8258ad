"""Code that is Gaussian only for some rows or priors is solved rightly for the others too."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import likelihoods
from tests.model.test_one_definition import READY, fit, uneven, unmoved

pytestmark = pytest.mark.filterwarnings("ignore:.*far outside the training range")
TASKS = uneven((6,) * 12)


def lines(observe, spread=1.0):
    def hyper_prior():
        return pyro.sample("center", dist.Normal(torch.zeros(2).double(), spread).to_event(1))

    def prior(center):
        return pyro.sample("w", dist.Normal(center, 1.0).to_event(1))

    def likelihood(w, x, y=None):
        with pyro.plate("points", len(x)):
            return observe(w[0] + w[1] * x[:, 0], y)

    return pacoh.MetaModel(hyper_prior, prior, likelihood)


@pytest.mark.parametrize("family", READY)
def test_a_change_that_only_a_query_shows(family):
    class ZeroFarAway(family):
        def prior(self, phi, x, *args, **kwargs):
            drawn = super().prior(phi, x, *args, **kwargs)
            return drawn._replace(f=drawn.f * (x[..., 0] < 5))

    posterior = unmoved(ZeroFarAway(**READY[family], likelihood=likelihoods.Gaussian()), TASKS)
    assert posterior.model.is_exact
    found = posterior.adapt([0.0, 1.0], [1.0, 3.0]).predict([10.0])
    assert found.mean[0] == pytest.approx(TASKS.y.mean().item(), abs=1e-5)
    assert found.function_stddev[0] < 1e-3


def test_a_rule_that_only_a_context_shows():
    def observe(mean, y):
        with pyro.poutine.mask(mask=y is None or y > -99):
            return pyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    posterior = unmoved(lines(observe), TASKS)
    assert posterior.model.is_exact
    without = posterior.adapt([0.0], [1.0]).predict([0.0])
    found = posterior.adapt([0.0, 0.0], [1.0, -999.0], seed=0).predict([0.0])
    assert found.mean == pytest.approx(without.mean, abs=4 * without.function_stddev[0] / 32)
    masked = pacoh.Tasks.from_arrays([([0.0, 0.0], [1.0, -999.0]), ([0.0], [1.0])])
    evidence = posterior.evidence(masked).log_evidence[0]
    assert evidence[0] == pytest.approx(evidence[1], abs=1e-4)


def test_a_ceiling_that_only_the_fitted_prior_reaches():
    model = lines(lambda mean, y: pyro.sample("y", dist.Normal(mean.clamp(max=99), 1), obs=y), 30)
    tasks = pacoh.Tasks.from_arrays([(x, 97 + y) for x, y in TASKS])
    assert model.bind(tasks).is_exact
    posterior = fit(model, tasks, steps=50, learning_rate=0.5)
    assert not posterior.model.is_exact
    assert posterior.adapt([-1.0, 0.0], [94.0, 98.0]).predict([9.0]).mean[0] <= 99 + 1e-6


@pytest.mark.parametrize("overrides_prior", [False, True])
def test_the_prior_gets_what_the_hyper_prior_returns(overrides_prior):
    class Shifted(pacoh.Linear):
        def hyper_prior(self):
            phi = super().hyper_prior()
            return phi | {"center": phi["center"] + torch.tensor([5.0, 0.0])}

    class Doubled(Shifted):
        def prior(self, *args, **kwargs):
            drawn = super().prior(*args, **kwargs)
            return drawn._replace(f=2 * drawn.f)

    mine = Doubled() if overrides_prior else Shifted()
    usual, found = (unmoved(m, TASKS).adapt().predict([0.3]).mean for m in (pacoh.Linear(), mine))
    level, unit = TASKS.y.mean().item(), TASKS.y.std(correction=0).item()
    np.testing.assert_allclose(
        found - level, (1 + overrides_prior) * (usual - level + 5 * unit), 1e-5
    )


def test_a_likelihoods_new_distribution_replaces_its_shortcuts():
    class Shifted(likelihoods.StudentT):
        def unwarped(self, values, f):
            return super().unwarped(values, f + 2)

    class Reversed(likelihoods.Categorical):
        def unwarped(self, values, f):
            return super().unwarped(values, -3 * f)

    x = np.linspace(-1, 1, 12)
    found = unmoved(pacoh.Linear(Shifted(0.1)), TASKS).adapt(x, 0 * x, seed=0).predict([0.0])
    assert abs(found.mean[0]) < 0.2
    classes = pacoh.Tasks.from_arrays([(x, list("abc") * 4)] * 4)
    found = unmoved(pacoh.Linear(Reversed()), classes).adapt(x, ["a"] * 12, seed=0).predict([0.0])
    assert found.probabilities[0, 0] > 0.8
