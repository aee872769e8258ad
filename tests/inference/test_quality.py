"""NUTS's draws, the warnings about poor fits, and the result of `infer`."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

import pyro_pacoh as pacoh
from benchmarks.classic_models import CLASSICS
from pyro_pacoh.fitting.chains import target_of
from pyro_pacoh.model.cubature import cubature
from pyro_pacoh.posterior.arviz.compat import arviz
from pyro_pacoh.runtime.isolation import isolated
from tests import conjugate

pytestmark = pytest.mark.filterwarnings("error::pyro_pacoh.PacohWarning")

infer = partial(pacoh.infer, seed=0, progress=False)
fit = partial(pacoh.fit, seed=0, progress=False)
poor = partial(pytest.warns, pacoh.ApproximationWarning)
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOLS = pacoh.Tasks.from_arrays(list(zip(ERRORS[:, None], EFFECTS[:, None], strict=True)))


def schools(x, task, n_tasks, y=None):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", n_tasks):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(theta[task], x[:, 0]), obs=y)


def gaussian(correlation):
    covariance = torch.tensor([[1.0, correlation], [correlation, 1.0]])
    return lambda: pyro.sample("x", dist.MultivariateNormal(torch.tensor([3.0, -1.0]), covariance))


def test_nuts_on_a_skewed_and_badly_scaled_density():
    def model():
        pyro.sample("wait", dist.Exponential(1.0))
        level = pyro.sample("level", dist.Normal(0.0, 1000.0))
        pyro.sample("y", dist.Normal(level, 0.5), obs=torch.tensor(750.0))

    fitted = infer(model, "nuts", steps=6000)
    draws = fitted.sample(3000)
    for name, truth in {"wait": stats.expon(), "level": stats.norm(750, 0.5)}.items():
        # The critical value at 0.1%, for a third as many independent draws.
        assert stats.kstest(draws[name], truth.cdf).statistic < 1.95 / math.sqrt(1000)
    data = fitted.to_arviz(draws=500)
    assert data["posterior"]["wait"].shape == data["sample_stats"]["diverging"].shape == (1, 500)


@pytest.mark.parametrize("method", ["nuts", "svgd", "vi"])
def test_the_false_mode_of_a_vague_prior_is_left(method):
    levels = torch.linspace(220, 260, 20)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1000.0))
        precisions = pyro.sample("precisions", dist.Gamma(0.001, 0.001).expand([2]).to_event(1))
        between, within = 1 / precisions
        pyro.sample("means", dist.Normal(mean, (between + within / 5).sqrt()), obs=levels)
        pyro.sample("contrasts", dist.Normal(0.0, within.sqrt()), obs=torch.full((80,), 6.0))

    draws = infer(model, method, steps=600).sample(seed=0)
    assert draws["mean"].mean() == pytest.approx(240, abs=0.6)
    assert draws["precisions"][:, 1].mean() == pytest.approx(1 / 36, rel=0.06)


@pytest.mark.slow
def test_the_default_on_eight_schools_matches_quadrature():
    posterior = fit(pacoh.MetaModel.from_model(schools, plate="schools"), SCHOOLS)
    assert posterior.method.name == "nuts"

    def density(tau):
        marginal = stats.multivariate_normal(cov=np.diag(ERRORS**2 + tau**2) + 25)
        return stats.halfcauchy.pdf(tau, scale=5) * np.exp(marginal.logpdf(EFFECTS) + 30)

    mass, first, second = (
        integrate.quad(lambda t, n=n: t**n * density(t), 0, 200)[0] for n in range(3)
    )
    mean, tau = first / mass, posterior.sample(2000)["tau"]
    spread = math.sqrt(second / mass - mean**2)
    assert (tau.mean(), tau.std()) == pytest.approx((mean, spread), abs=0.2 * spread)


def test_a_schedule_asks_for_the_optimiser():
    with poor(match="not converged in 2 steps"):
        posterior = fit(pacoh.MetaModel.from_model(schools, plate="schools"), SCHOOLS, steps=2)
    assert posterior.method == pacoh.SVGD()
    assert '"vi"' not in repr(posterior.summary())


@pytest.mark.slow
def test_vi_on_eight_schools_warns():
    with poor(match="spread of 'tau'"):
        fit(pacoh.MetaModel.from_model(schools, plate="schools"), SCHOOLS, "vi", steps=300)


def test_a_warning_measures_the_error_and_stays_with_the_result():
    infer(gaussian(0.3), "vi", steps=300)
    with poor(match=r"spread of 'x' is about 4[1-6]%"):  # √(1 − 0.9²) = 0.44
        fitted = infer(gaussian(0.9), "vi", steps=300)
    summary = fitted.summary()
    assert "poor approximation" in repr(summary)
    np.testing.assert_allclose(summary.loc[["x[0]", "x[1]"], "mean"], [3, -1], atol=0.05)
    data = fitted.to_arviz()
    assert data["posterior"].attrs["caveat"] == fitted.caveat
    assert len(arviz().summary(data)) == 2


def test_an_optimiser_is_not_misled_by_skewed_tasks():
    """Beta-binomial tasks, whose evidence has a closed form. Sixteen draws were 0.4 sd off."""
    classic = CLASSICS["rat tumours"]
    tasks = classic.tasks()
    posterior = fit(classic.meta_model(), tasks, "map", batch_size=len(tasks), stop_after=1)
    z = torch.tensor([[-1.8, 2.7]], requires_grad=True)
    mean, count = z[0, 0].sigmoid(), 1 + z[0, 1].exp()
    closed = dist.BetaBinomial(mean * count, (1 - mean) * count, tasks.x[:, 0].float())
    log_prior = (mean * (1 - mean)).log() - 1.5 * count.log() + z[0, 1]
    (truth,) = torch.autograd.grad(closed.log_prob(tasks.y.float()).sum() + log_prior, z)
    with isolated(0):
        frame = torch.zeros(1, 2), torch.ones(1, 2)
        _, found = target_of(posterior.leading_fit, posterior.method, frame).score(z)
    # An error e in the gradient moves the mode by e · sd standard deviations.
    assert ((found - truth).abs() * torch.tensor([0.11, 0.37]) < 0.1).all()


def test_a_mode_far_from_the_mean_warns():
    def model():
        pyro.sample("scale", dist.LogNormal(0.0, 0.8))

    with poor(match=r"'scale' is 0\.(2[7-9]|3\d?) standard"):  # (e^0.32 − 1) / 1.30 = 0.29
        infer(model, "map", steps=100)


def test_a_funnel_and_a_short_chain_warn():
    x, y = torch.tensor(ERRORS)[:, None].float(), torch.tensor(EFFECTS).float()
    with poor():
        infer(partial(schools, x, torch.arange(8), 8, y), "svgd", steps=200)
    with poor(match="not converged in 10 draws"):
        infer(gaussian(0.0), "nuts", steps=20)


def test_ready_models_warn_only_if_unconverged():
    tasks = conjugate.tasks([6] * 12)
    fit(pacoh.Linear(), tasks)
    for model in (pacoh.Linear(), pacoh.GP()):
        with poor(match="not converged"):
            fit(model, tasks, steps=12, learning_rate=0.01)


def test_narrow_sites_keep_their_limit_and_the_whole_elbo():
    def model():
        pyro.sample("free", dist.Normal(0.0, 2.0))
        pyro.sample("hidden", dist.Normal(0.0, 2.0))

    with poor(match="spread of 'hidden'"):
        fitted = infer(model, pacoh.VI(64, 0.01, ("hidden",), 0.1), steps=300, learning_rate=0.1)
    assert fitted.summary()["sd"].tolist() == pytest.approx([2.0, 0.2], rel=0.06)
    kl = torch.distributions.kl_divergence(dist.Normal(0.0, 0.2), dist.Normal(0.0, 2.0))
    assert np.mean(fitted.history["objective"][-50:]) == pytest.approx(-kl.item(), abs=0.07)
    with pytest.raises(pacoh.InputError, match="'free', 'hidden'"):
        infer(model, pacoh.VI(narrow=("weights",)))


@pytest.mark.slow
@pytest.mark.parametrize("model", [pacoh.GP(), pacoh.BNN()], ids=["GP", "BNN"])
def test_vi_predicts_nearly_as_well_as_svgd(model):
    world = pacoh.datasets.Sinusoid()
    vi, svgd = (
        fit(model, world.tasks(), each).evaluate(world.episodes()) for each in ("vi", "svgd")
    )
    assert vi.rmse < 1.2 * svgd.rmse


@pytest.mark.parametrize("size", [1, 3, 4, 20])
def test_cubature_has_the_moments_of_a_standard_normal(size):
    points, log_shares = cubature((16, size), torch.zeros((), dtype=torch.float64))
    weights = log_shares.exp() / len(points)
    torch.testing.assert_close(weights.sum().item(), 1.0)
    torch.testing.assert_close(weights @ points, torch.zeros(size).double())
    torch.testing.assert_close(points.T * weights @ points, torch.eye(size).double())
