"""The estimators and the meta model against closed forms and plain loops."""

import itertools
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

import pyro_pacoh as pacoh
from pyro_pacoh.inference.target import Target
from pyro_pacoh.runtime.isolation import isolated
from tests import conjugate

CENTER = np.array([0.7, -0.2])
RAW = (torch.zeros(1, 2, dtype=torch.float64), torch.ones(1, 2, dtype=torch.float64))


def estimate(estimator, model, tasks, power=1.0, phi=None):
    model = model.bind(tasks, dtype=torch.float64)
    batch = model.data.batch(tasks)
    with isolated(0):
        phi = phi or {"center": torch.tensor(CENTER)}
        return estimator.estimate(model, phi, batch, torch.full_like(batch.sizes, power))


def exact_log_target(center, tasks, lam=math.inf, beta=None):
    total = stats.norm.logpdf(center).sum()
    for x, y in tasks:
        weight = 1 / (1 + len(tasks) * (beta or len(y)) / lam)
        total += weight * conjugate.log_evidence(center, x, y, power=(beta or len(y)) / len(y))
    return total


def test_the_closed_form_equals_quadrature():
    x, y = (part.numpy() for part in conjugate.tasks([3])[0])
    grid = np.stack(np.meshgrid(*[np.linspace(-4, 4, 401)] * 2), -1)
    log_joint = stats.norm(CENTER, 0.5).logpdf(grid).sum(-1)
    log_joint += 0.4 * stats.norm(grid @ x.T, 0.3).logpdf(y).sum(-1)
    brute = math.log(np.exp(log_joint).sum() * 0.02**2)
    assert conjugate.log_evidence(CENTER, x, y, power=0.4) == pytest.approx(brute, abs=1e-6)


@pytest.mark.parametrize("power", [1.0, 0.3])
def test_importance_sampling_is_exact_for_a_gaussian_posterior(power):
    tasks = conjugate.tasks([1, 3, 40], noise=0.1)
    found = estimate(pacoh.ImportanceSampling(), conjugate.model(0.1), tasks, power)
    truth = [conjugate.log_evidence(CENTER, x, y, 0.1, power) for x, y in tasks]
    np.testing.assert_allclose(found.log_evidence, truth, atol=1e-4)
    np.testing.assert_allclose(found.sample_size, 16, rtol=1e-4)


def test_prior_sampling_is_unbiased_for_z_and_low_for_its_log():
    tasks = conjugate.tasks([3])
    found = estimate(pacoh.PriorSampling(10), conjugate.model(), tasks[[0] * 4000]).log_evidence
    ratio = (found.numpy() - conjugate.log_evidence(CENTER, *tasks[0])).clip(-700)
    assert np.exp(ratio).mean() == pytest.approx(1.0, abs=4 * stats.sem(np.exp(ratio)))
    assert ratio.mean() < -4 * stats.sem(ratio)


def counts_model(prior):
    def likelihood(rate, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Poisson(rate), obs=y)

    return pacoh.MetaModel(
        lambda: pyro.sample("shape", dist.LogNormal(1.0, 0.5)), prior, likelihood
    )


@pytest.mark.parametrize(
    "estimator", [pacoh.ImportanceSampling(200), pacoh.PriorSampling(200)], ids=repr
)
@pytest.mark.parametrize(
    "family",
    [lambda a: dist.Gamma(a, 1.0), lambda a: dist.LogNormal(a.log(), 0.5)],
    ids=["gamma", "lognormal"],
)
def test_value_and_gradient_on_a_constrained_prior(estimator, family):
    y = np.array([2.0, 5.0, 3.0])
    tasks = pacoh.Tasks.from_arrays([(np.arange(3), y)] * 100)
    model = counts_model(lambda shape: pyro.sample("rate", family(shape)))

    def truth(shape):
        prior = family(torch.tensor(shape, dtype=torch.float64))
        rates = np.linspace(1e-3, 30, 6000)
        joint = prior.log_prob(torch.tensor(rates)).exp().numpy() * stats.poisson.pmf(
            y[:, None], rates
        ).prod(0)
        return math.log(integrate.simpson(joint, x=rates))

    shape = torch.tensor(2.5, dtype=torch.float64, requires_grad=True)
    found = estimate(estimator, model, tasks, phi={"shape": shape}).log_evidence
    slopes = [
        torch.autograd.grad(part.mean(), shape, retain_graph=True)[0] for part in found.chunk(20)
    ]
    assert found.mean().item() == pytest.approx(
        truth(2.5), abs=4 * stats.sem(found.detach()) + 0.005
    )
    slope = (truth(2.501) - truth(2.499)) / 0.002
    assert np.mean(slopes) == pytest.approx(slope, abs=4 * stats.sem(slopes) + 0.005)


@pytest.mark.parametrize(("lam", "beta"), [(math.inf, None), (3.0, None), (2.0, 1.5)])
@pytest.mark.parametrize("sizes", [(1, 3, 40), (3, 3, 3), (1,)])
@pytest.mark.parametrize("particles", [1, 3])
def test_the_target_equals_a_plain_loop(lam, beta, sizes, particles):
    tasks = conjugate.tasks(sizes)
    meta = conjugate.model().bind(tasks, dtype=torch.float64).meta(tasks, lam=lam, beta=beta)
    centers = np.random.default_rng(0).normal(size=(particles, 2))
    with isolated(0):
        values, scores = Target.of(meta, RAW).score(torch.tensor(centers))
    mean, covariance = conjugate.hyper_posterior(tasks, lam=lam, beta=beta)
    np.testing.assert_allclose(
        values, [exact_log_target(c, tasks, lam, beta) for c in centers], atol=1e-4
    )
    np.testing.assert_allclose(scores, (mean - centers) @ np.linalg.inv(covariance), atol=1e-4)


def test_batches_average_to_the_full_objective():
    tasks = conjugate.tasks([2, 3, 4, 5, 6, 7])
    meta = conjugate.model().meta(tasks, lam=6, batch_size=2)
    at_center = pyro.condition(meta, {"center": torch.tensor(CENTER)})
    values = [
        pyro.poutine.trace(at_center).get_trace(pair).log_prob_sum().item()
        for pair in itertools.combinations(range(6), 2)
    ]
    assert np.mean(values) == pytest.approx(exact_log_target(CENTER, tasks, lam=6), abs=1e-3)
    with isolated(0):
        drawn = [pyro.poutine.trace(at_center).get_trace().log_prob_sum().item() for _ in range(60)]
    assert np.abs(np.subtract.outer(drawn, values)).min(1).max() < 1e-3
    assert np.mean(drawn) == pytest.approx(np.mean(values), abs=4 * stats.sem(drawn))


def variant(mean):
    def likelihood(w, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.StudentT(5.0, mean(w, x), 0.3), obs=y)

    return pacoh.MetaModel(conjugate.hyper_prior, conjugate.prior, likelihood)


def test_the_looped_path_equals_the_batched_one():
    tasks, centers = conjugate.tasks([2, 5, 3]), torch.tensor([[0.5, 0.1], [1.0, -1.0]]).double()
    with pytest.warns(pacoh.PacohWarning, match="loop") as caught:
        looped = variant(lambda w, x: x @ w if w[0] > -100 else -x @ w).bind(
            tasks, dtype=torch.float64
        )
    assert len(caught) == 1
    batched = variant(lambda w, x: x @ w).bind(tasks, dtype=torch.float64)
    results = []
    for model in (looped, batched):
        meta = model.meta(tasks, batch_size=2)
        with isolated(0):
            target = Target.of(meta, RAW, vectorize=model.hypotheses.can_vectorize)
            results.append(target.score(centers))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "mean",
    [
        lambda w, x: (x - x.mean(0)) @ w,
        lambda w, x: x @ w / len(x),
        lambda w, x: (x - x[0]) @ w,
        lambda w, x: x.cumsum(0) @ w,
    ],
    ids=["mean", "len", "first", "cumsum"],
)
def test_a_model_that_would_see_the_padding_is_not_padded(mean):
    tasks = conjugate.tasks([2, 5, 3])
    posterior = pacoh.fit(variant(mean), tasks, "map", steps=1, seed=0, progress=False)
    assert not posterior.model.hypotheses.can_pad
    together = posterior.adapt_many(tasks).predict(tasks).mean
    apart = [posterior.adapt(x, y).predict(x).mean for x, y in tasks]
    np.testing.assert_allclose(together, np.concatenate(apart), atol=1e-5)


def test_a_starved_estimator_is_reported():
    tasks, objective = conjugate.tasks([30] * 4, noise=0.05), pacoh.PACOH(pacoh.PriorSampling())
    with pytest.warns(pacoh.PacohWarning, match="effective draws"):
        pacoh.fit(conjugate.model(0.05), tasks, "map", objective=objective, steps=5, progress=False)


def test_a_model_without_a_closed_form_refuses_to_be_exact():
    def bent(w, x, y=None):
        return conjugate.observing(0.3)(w.tanh(), x, y)

    model = pacoh.MetaModel(conjugate.hyper_prior, conjugate.prior, bent)
    with pytest.raises(pacoh.ModelError, match="no closed form"):
        model.meta(conjugate.tasks([3]), objective=pacoh.PACOH(pacoh.Exact()))


@pytest.mark.parametrize("mean", [lambda w, x: (x - x.mean(0)) @ w, lambda w, x: x @ w / len(x)])
def test_a_statistic_of_the_inputs_refuses_other_queries_than_the_context_s(mean):
    tasks = conjugate.tasks([4, 5, 3])
    posterior = pacoh.fit(variant(mean), tasks, "map", steps=1, seed=0, progress=False)
    with pytest.raises(pacoh.ModelError, match=r"x\.mean\(\).*covariate"):
        posterior.adapt(*tasks[0]).predict(tasks[1].x)
    assert np.isfinite(posterior.adapt().predict(tasks[1].x).mean).all()


def test_a_mean_loss_does_not_count_as_such_a_statistic():
    def likelihood(w, x, y=None):
        pyro.factor("loss", -(x @ w - y).square() / len(x))
        return x @ w

    def hyper_prior():
        return pyro.sample("center", dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    def prior(center):
        return pyro.sample("w", dist.Normal(center, 1.0).to_event(1))

    model = pacoh.MetaModel(hyper_prior, prior, likelihood).bind(conjugate.tasks([4, 5]))
    assert not model.data.capabilities.mixes_rows


def gamma_poisson():
    def hyper_prior():
        return pyro.sample("rate", dist.LogNormal(0.0, 0.1))

    def prior(rate):
        return pyro.sample("mean", dist.Gamma(2.0, rate))

    def likelihood(mean, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Poisson(mean), obs=y)

    frame = pd.DataFrame({"id": list("aabbbc"), "y": [1, 4, 0, 2, 1, 3]})
    model = pacoh.MetaModel(hyper_prior, prior, likelihood)
    tasks = pacoh.Tasks.from_frame(frame, task="id", y="y")
    return pacoh.fit(model, tasks, "map", steps=1, seed=0, progress=False), tasks


def test_a_table_without_inputs_is_padded():
    posterior, tasks = gamma_poisson()
    assert posterior.model.hypotheses.can_pad
    rate = posterior.phis["rate"].item()
    exact = [
        math.lgamma(2 + y.sum())
        + 2 * math.log(rate)
        - (2 + y.sum()) * math.log(rate + len(y))
        - (y + 1).lgamma().sum().item()
        for _, y in tasks
    ]
    np.testing.assert_allclose(posterior.evidence(tasks).log_evidence[0], exact, atol=0.02)


def test_a_task_s_resampled_draws_hardly_repeat():
    posterior, tasks = gamma_poisson()
    adapted, rate = posterior.adapt_many(tasks)[1], posterior.phis["rate"].item()
    draws = adapted.sample(1000, seed=0)["mean"]
    assert len(np.unique(draws)) > 900
    assert stats.kstest(draws, stats.gamma(2 + 3, scale=1 / (rate + 3)).cdf).pvalue > 1e-3
