"""Each shortcut of `BNN` against the plain Pyro code, or against brute force."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, likelihoods
from pyro_pacoh.model.hypotheses import Hypotheses
from tests.bnn.support import SMALL, bound, fit, gradient, make_tasks

CASES = [
    (BNN(SMALL), "real"),
    (BNN(SMALL, adapt="all"), "two"),
    (BNN(SMALL, adapt="hidden.0"), "classes"),
    (BNN(SMALL, likelihoods.StudentT(warp=likelihoods.Skew())), "two"),
    (BNN(SMALL, likelihoods.Poisson(), adapt=["hidden.*.bias", "head"]), "counts"),
    (BNN.essay(), "real"),
    (BNN(SMALL, fixed_spread=True), "classes"),
]


@pytest.mark.parametrize(("model", "kind"), CASES)
def test_batched_scores_equal_the_pyro_code(model, kind):
    model, phi, batch = bound(model, make_tasks(kind, covariates=True))
    z = model.hypotheses.draw(phi, batch, 3).detach()
    ours, generic = (
        torch.stack(h.score(phi, z, batch)) for h in (model.hypotheses, Hypotheses(model))
    )
    torch.testing.assert_close(ours, generic)
    torch.testing.assert_close(gradient(ours, phi), gradient(generic, phi))


def written_out():
    """A 2-3-1 tanh network in which everything adapts, with no help from the library."""

    def hyper_prior():
        sizes = {"loc": 13, "log_scale": 13, "group_log_scale": 4, "noise.loc": 1}
        return {
            name: pyro.sample(name, dist.Normal(0.0, 1.0).expand([size]).to_event(1))
            for name, size in (sizes | {"noise.log_scale": 1}).items()
        }

    def prior(phi):
        groups = phi["group_log_scale"].repeat_interleave(
            torch.tensor([6, 3, 3, 1]), output_size=13
        )
        weights = dist.Normal(phi["loc"], (phi["log_scale"] + groups).exp())
        noise = dist.Normal(phi["noise.loc"], phi["noise.log_scale"].exp())
        return pyro.sample("w", weights.to_event(1)), pyro.sample("u", noise.to_event(1))

    def likelihood(hypothesis, x, y=None):
        w, u = hypothesis
        f = (x @ w[:6].view(3, 2).T + w[6:9]).tanh() @ w[9:12] + w[12]
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Normal(f, ((2 * u).exp() + 1e-8).sqrt()), obs=y)

    return pacoh.MetaModel(hyper_prior, prior, likelihood)


def test_bnn_equals_the_same_network_written_as_a_meta_model():
    tasks = make_tasks(sizes=(1, 2, 3))
    module = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    model = BNN(module, likelihoods.Gaussian(noise=0.7), adapt="all", varying_noise=False)
    model, phi, batch = bound(model, tasks)
    plain = written_out().bind(tasks, dtype=torch.float64)

    z = model.hypotheses.draw(phi, batch, 4).detach()
    ours, theirs = (torch.stack(m.hypotheses.score(phi, z, batch)) for m in (model, plain))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradient(ours, phi), gradient(theirs, phi))

    power = torch.full((3,), 0.5, dtype=torch.float64)
    with torch.no_grad():
        ours, ours_size = pacoh.LastLayer(500).estimate(model, phi, batch, power)
        theirs, their_size = pacoh.PriorSampling(40_000).estimate(plain, phi, batch, power)
    error = (1 / ours_size - 1 / 500 + 1 / their_size - 1 / 40_000).sqrt()
    assert ((ours - theirs).abs() < 4 * error).all()
    assert error.max() < 0.03


def brute_force(model, phi, batch, power, count=100_000):
    with torch.no_grad():
        z = model.hypotheses.draw(phi, batch, count)
        log_weights = power * model.hypotheses.score(phi, z, batch)[1]
    error = (log_weights.softmax(-1).square().sum(-1) - 1 / count).sqrt()
    return log_weights.logsumexp(-1) - math.log(count), error


@pytest.mark.parametrize(
    ("likelihood", "kind", "slack"),
    [
        (likelihoods.Gaussian(0.7), "two", 0),
        (likelihoods.Gaussian(0.7, warp=likelihoods.Skew()), "real", 0),
        (likelihoods.Gaussian(0.5, spread=0, warp=likelihoods.Log()), "positive", 0),
        (likelihoods.NegativeBinomial(), "counts", 0.05),
        (likelihoods.Bernoulli(), "binary", 0.2),
        (likelihoods.Categorical(), "classes", 1.5),
    ],
)
def test_the_evidence_equals_brute_force_or_lies_just_below(likelihood, kind, slack):
    model, phi, batch = bound(BNN(SMALL, likelihood), make_tasks(kind, sizes=(1, 2, 3, 3)))
    power = torch.full((4,), 0.7, dtype=torch.float64)
    found = model.default_solver().estimate(model, phi, batch, power).log_evidence
    truth, error = brute_force(model, phi, batch, 0.7)
    assert error.max() < 0.05
    assert ((truth - slack - 4 * error < found) & (found < truth + 4 * error)).all()


@pytest.mark.parametrize("kind", ["two", "classes"])
def test_padding_and_neighbours_change_nothing(kind):
    tasks = make_tasks(kind, sizes=(1, 3, 40))
    model, phi, batch = bound(BNN(SMALL), tasks)

    def evidence(batch):
        power = torch.ones_like(batch.sizes)
        return model.default_solver().estimate(model, phi, batch, power).log_evidence

    together = evidence(batch)
    apart = torch.cat([evidence(model.data.batch(tasks, [i])) for i in range(3)])
    torch.testing.assert_close(together, apart)
    torch.testing.assert_close(gradient(together, phi), gradient(apart, phi), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("adapt", "kind"), [("head", "two"), pytest.param("all", "real", marks=pytest.mark.slow)]
)
def test_adaptation_equals_weighted_draws_from_the_prior(adapt, kind):
    tasks = make_tasks(kind, sizes=(2, 4, 5))
    model = BNN(SMALL, likelihoods.Gaussian(0.5), adapt=adapt)
    posterior = fit(model, tasks, method="map", steps=1, learning_rate=1e-9)
    x, y = tasks[0]
    truth = posterior.adapt(x, y, method=pacoh.PriorSampling(200_000))
    size = 1 / truth.gibbs.groups[0].log_weights.exp().square().sum().item()
    assert size > 1000
    ours = posterior.adapt(x, y, method=None if adapt == "head" else pacoh.LastLayer(200))
    found, expected = ours.predict(tasks[1].x), truth.predict(tasks[1].x)
    error = np.sqrt(1 / size + (adapt == "all") / 200)
    assert (np.abs(found.mean - expected.mean) < 4 * error * expected.function_stddev).all()
    assert found.stddev == pytest.approx(expected.stddev, rel=4 * error)
    assert found.noise_stddev == pytest.approx(expected.noise_stddev, rel=4 * error)

    draws, reference = (p.sample(4000, seed=0).reshape(4000, -1) for p in (found, expected))
    gap = np.corrcoef(draws.T) - np.corrcoef(reference.T)
    assert np.abs(gap).max() < 4 * np.sqrt(2 / 4000 + error**2)
    assert draws.std(0) == pytest.approx(found.stddev.ravel(), rel=4 / np.sqrt(4000))


@pytest.mark.parametrize(
    ("likelihood", "kind"),
    [(likelihoods.Categorical(), "classes"), (likelihoods.Poisson(), "counts")],
)
def test_the_head_s_mode_is_where_the_gradient_vanishes(likelihood, kind):
    model, phi, batch = bound(BNN(SMALL, likelihood), make_tasks(kind))
    phis = {name: value.detach()[None] for name, value in phi.items()}
    power = torch.full((3,), 0.5, dtype=torch.float64)
    z = pacoh.HeadMode(power=40).adapt(model, phis, batch, power).z[0].requires_grad_()
    log_prior, log_likelihood = Hypotheses(model).score(phi, z, batch)
    pull, push = (
        torch.autograd.grad(term.sum(), z, retain_graph=True)[0] * model.weight_stddev(phi)
        for term in (log_prior, 20 * log_likelihood)
    )
    assert ((pull + push).norm(dim=-1) < 0.02 * pull.norm(dim=-1)).all()
