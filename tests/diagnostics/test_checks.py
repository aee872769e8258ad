"""Each check fires on a fit that was built to have its fault, and is quiet on a healthy one."""

import math
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import chisquare

import pyro_pacoh as pacoh
from pyro_pacoh.diagnostics.checks import generalisation, inference, stein
from pyro_pacoh.diagnostics.checks.examination import Examination
from pyro_pacoh.diagnostics.density import density
from tests import conjugate
from tests.diagnostics import support


def verdict(check, posterior, held_out=None):
    return check(Examination(posterior, held_out, refit=True, seed=0))


def with_parameters(posterior, parameters):
    (chain,) = posterior.chains
    chain = replace(chain, state=chain.state._replace(parameters=parameters))
    return posterior.with_fits(chains=(chain,))


@pytest.mark.parametrize(("method", "own"), [("svgd", "stein"), ("vi", "pareto_k"), ("map", None)])
def test_a_healthy_fit_raises_no_warning(tasks, method, own):
    diagnosis = support.fit(tasks, method, steps=200, chains=2).diagnose()
    expected = {"approximation", "convergence", "chains", "hyper_prior", "overfitting", "coverage"}
    assert set(diagnosis) == expected | ({own, "collapse"} if own else set())
    assert set(diagnosis.to_frame()["status"]) == {"ok"}
    assert diagnosis.ok


def test_the_density_and_its_gradient_are_the_exact_ones(by_svgd, tasks):
    mean, covariance = conjugate.hyper_posterior(tasks)
    z = by_svgd.priors
    found = density(by_svgd, z, gradient=True)
    slopes = (mean - z.numpy()) @ np.linalg.inv(covariance)
    assert np.allclose(found.score, slopes)
    assert np.ptp(found.log_density - (slopes * (z.numpy() - mean)).sum(1) / 2) < 1e-8


def test_the_stein_kernel_equals_its_definition():
    z, score = torch.randn(2, 4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def kernel(a, b):
        return (1 + (a - b).square().sum() / 5).rsqrt()

    expected = torch.empty(4, 4, dtype=torch.float64)
    for i, j in np.ndindex(4, 4):
        left, right = torch.func.grad(kernel, (0, 1))(z[i], z[j])
        mixed = torch.func.jacrev(torch.func.grad(kernel), 1)(z[i], z[j]).trace()
        product = score[i] @ score[j] * kernel(z[i], z[j])
        expected[i, j] = product + score[i] @ right + score[j] @ left + mixed
    assert np.allclose(stein.stein_kernel(z.numpy(), score.numpy(), 5.0), expected)


@pytest.mark.parametrize("share", [0.0, 0.1])
def test_collapsed_particles(by_svgd, share):
    particles = by_svgd.chains[0].state.parameters
    healthy = verdict(inference.collapse, by_svgd).value
    collapsed = with_parameters(by_svgd, particles.mean(0).lerp(particles, share))
    finding = verdict(inference.collapse, collapsed)
    assert (finding.status, finding.value) == ("warning", pytest.approx(share * healthy, abs=1e-6))
    assert "collapsed" in finding.message


def test_a_joint_kernel_collapses_in_many_dimensions_and_one_per_coordinate_does_not():
    x = np.random.default_rng(0).normal(size=(6, 5, 40))
    tasks = pacoh.Tasks.from_arrays([(each, each[:, 0]) for each in x])
    fits = [support.fit(tasks, pacoh.SVGD(4, per_coordinate=each)) for each in (False, True)]
    assert [verdict(inference.collapse, each).status for each in fits] == ["warning", "ok"]


def test_particles_in_the_wrong_place(by_svgd):
    moved = with_parameters(by_svgd, by_svgd.chains[0].state.parameters + 0.25)  # two sds
    assert verdict(inference.stein, moved).status == "warning"


def test_a_guide_that_is_too_narrow(by_vi):
    parameters = by_vi.chains[0].state.parameters
    narrow = with_parameters(by_vi, parameters - torch.tensor([[0.0], [math.log(5)]]))
    assert verdict(inference.pareto_k, narrow).status == "warning"
    finding = verdict(inference.collapse, narrow)
    assert (finding.status, finding.value) == ("warning", pytest.approx(0.2, rel=0.25))


@pytest.mark.parametrize(("method", "check"), [("vi", "approximation"), ("nuts", "mixing")])
def test_the_diagnosis_repeats_what_the_fit_warned_of(tasks, method, check):
    with pytest.warns(pacoh.ApproximationWarning) as said:
        posterior = support.fit(tasks[:6], method, steps=12, chains=1)
    finding = posterior.diagnose(refit=False)[check]
    assert finding.status == "warning"
    assert str(said[0].message) in finding.message


def test_a_run_cut_short(tasks):
    paused = verdict(inference.convergence, support.fit(tasks, stop_after=10))
    assert paused.status == "warning"
    assert "step 10 of 150" in paused.message
    assert "resume" in paused.advice


def test_a_schedule_that_is_too_short_though_its_history_is_flat(tasks):
    posterior = support.fit(tasks, "map", steps=8)
    mean, covariance = conjugate.hyper_posterior(tasks)
    gap = posterior.sample()["center"][0] - mean
    finding = verdict(inference.convergence, posterior)
    assert finding.status == "warning"
    assert finding.value == pytest.approx(gap @ np.linalg.solve(covariance, gap) / 2, rel=0.02)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")
def test_a_starved_estimator():
    tasks, model = conjugate.tasks([30] * 6, noise=0.1), conjugate.model(noise=0.1)
    statuses = [
        verdict(
            inference.estimator, support.fit(tasks, "map", model, steps=20, objective=each)
        ).status
        for each in (pacoh.PACOH(pacoh.PriorSampling()), pacoh.PACOH(pacoh.ImportanceSampling()))
    ]
    assert statuses == ["warning", "ok"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")
def test_three_tasks_a_large_network_and_no_hyper_prior():
    stream = torch.Generator().manual_seed(0)
    shapes = {"a": (1, 64), "b": (64,), "c": (64, 64), "d": (64,)}
    starts = {name: torch.randn(shape, generator=stream) for name, shape in shapes.items()}

    def hyper_prior():
        weights = {name: pyro.param(name, start) for name, start in starts.items()}
        return weights, pyro.param("log_noise", torch.tensor(0.0))

    def prior(phi):
        return *phi, pyro.sample("level", dist.Normal(5.0, 0.01))

    def likelihood(hypothesis, x, y=None):
        w, log_noise, level = hypothesis
        mean = level + ((x @ w["a"] + 3 * w["b"]).tanh() @ w["c"] / 8).tanh() @ w["d"] / 8
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Normal(mean, 0.02 + log_noise.exp()), obs=y)

    tasks = pacoh.datasets.Sinusoid().tasks(3, 5)
    model = pacoh.MetaModel(hyper_prior, prior, likelihood)
    posterior = support.fit(tasks, "map", model, steps=300, learning_rate=0.05)
    assert verdict(generalisation.overfitting, posterior).status == "warning"
    held_out = pacoh.datasets.Sinusoid().episodes(20, 4, 10)
    diagnosis = posterior.diagnose(held_out=held_out)
    assert {"overfitting", "coverage"} <= set(diagnosis.warnings)
    assert "too narrow" in diagnosis["coverage"].message


def test_a_hyper_prior_that_contradicts_the_tasks():
    posterior = support.fit(conjugate.tasks([10] * 3, center=(8, -8)), "map", learning_rate=0.5)
    assert verdict(generalisation.hyper_prior, posterior).status == "warning"


def test_restarts_that_find_different_priors():
    def hyper_prior():
        return pyro.sample("frequency", dist.Normal(0.0, 30.0))

    def prior(frequency):
        return frequency, pyro.sample("level", dist.Normal(0.0, 0.1))

    def likelihood(hypothesis, x, y=None):
        with pyro.plate("points", len(x)):
            mean = (hypothesis[0] * x[:, 0]).sin() + hypothesis[1]
            return pyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    x = np.random.default_rng(0).uniform(-4, 4, (4, 8))
    tasks = pacoh.Tasks.from_arrays([(each, np.sin(2 * each)) for each in x])
    model = pacoh.MetaModel(hyper_prior, prior, likelihood)
    posterior = support.fit(tasks, "map", model, steps=25, learning_rate=0.003, chains=4)
    assert verdict(inference.chains, posterior).status == "warning"


@pytest.mark.slow
def test_nuts_healthy_unmixed_and_diverging(tasks):
    healthy = support.fit(tasks[:6], "nuts", steps=300, chains=2).diagnose()
    assert healthy.ok
    assert healthy["mixing"].status == healthy["divergences"].status == "ok"
    short = support.fit(tasks[:6], pacoh.NUTS(max_tree_depth=1), steps=30, chains=2)
    assert verdict(inference.mixing, short).status == "warning"
    careless = support.fit(tasks[:6], pacoh.NUTS(target_accept=0.02), steps=200, chains=1)
    finding = verdict(inference.divergences, careless)
    assert finding.status == "warning"
    assert finding.value == careless.history["diverging"].sum()


@pytest.mark.slow
def test_simulation_based_calibration_of_vi():
    ranks = support.calibration_ranks("vi", repeats=60, bins=5, steps=100, learning_rate=0.2)
    assert chisquare(np.bincount(ranks.ravel(), minlength=5)).pvalue > 0.001


def test_without_its_tasks_a_loaded_prior_says_what_it_could_not_check(by_svgd, tasks):
    loaded = by_svgd.without_tasks()
    diagnosis = loaded.diagnose()
    assert set(diagnosis.to_frame()["status"]) == {"skipped"}
    assert "tasks=" in repr(diagnosis)
    assert loaded.diagnose(tasks, refit=False)["collapse"].status == "ok"


def test_a_point_predictor_is_checked_on_what_it_has(tasks):
    posterior = support.fit(tasks, None, conjugate.model(), objective="pretraining", steps=30)
    diagnosis = posterior.diagnose()
    assert diagnosis["overfitting"].status == "ok"
    assert "collapse" not in diagnosis
