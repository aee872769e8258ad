"""These run on ArviZ 0.23 and, through .ci/arviz1, on 1.x."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import halfnorm, multivariate_normal, norm

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.arviz.compat import arviz, pareto_smooth
from tests import conjugate
from tests.diagnostics import support

az = arviz()
GROUPS = [
    "posterior",
    "prior",
    "log_likelihood",
    "posterior_predictive",
    "prior_predictive",
    "predictions",
    "log_prior",
    "observed_data",
    "constant_data",
    "sample_stats",
    "history",
]


def groups_of(data):
    return set(data.children if hasattr(data, "children") else data.groups())


@pytest.fixture(scope="module")
def data(by_vi):
    return by_vi.to_arviz(draws=1000)


def test_the_log_likelihood_is_each_tasks_unweighted_evidence(tasks):
    posterior = support.fit(tasks, "vi", conjugate.model(), steps=5, lam="n", beta=4.0)
    data = posterior.to_arviz(draws=3)
    centers = data.posterior["center"].values[0]
    expected = [
        [conjugate.log_evidence(c, x, y, power=4 / len(y)) for x, y in tasks] for c in centers
    ]
    assert np.allclose(data.log_likelihood["log_evidence"].values[0], expected, atol=2e-3)
    weight = 1 / (1 + 4.0)
    assert np.allclose(data.constant_data["task_weight"], weight)
    joint = norm.logpdf(centers).sum(-1) + weight * np.sum(expected, 1)
    assert np.allclose(data.sample_stats["lp"].values[0], joint, atol=1e-2)
    assert (data.posterior.attrs["lam"], data.posterior.attrs["beta"]) == (20.0, 4.0)


def test_the_log_likelihood_is_in_the_datas_units(named):
    data, scaling = named.to_arviz(draws=2), named.model.data.scaling
    phi = {name: values.values[0, 0] for name, values in data.posterior.items()}
    x, y = named.tasks[0]
    design = np.c_[np.ones(5), ((x - scaling.x_shift) / scaling.x_scale).numpy()]
    rho, scale = phi["correlation"].item(), scaling.y_scale.item()
    between = np.outer(phi["scale"], phi["scale"]) * [[1, rho], [rho, 1]]
    covariance = design @ between @ design.T + phi["likelihood.noise"] ** 2 * np.eye(5)
    mean = scaling.y_shift.item() + scale * design @ phi["center"]
    expected = multivariate_normal(mean, scale**2 * covariance).logpdf(y)
    assert data.log_likelihood["log_evidence"].values[0, 0, 0] == pytest.approx(expected)


def test_the_prior_and_the_predictive_have_the_right_moments(data, tasks):
    assert groups_of(data) == set(GROUPS)
    before = data.prior["center"].values[0]
    assert np.abs(before.mean(0)).max() < 4 / math.sqrt(1000)
    assert np.abs(before.std(0) - 1).max() < 4 / math.sqrt(2000)
    x, centers = tasks.x.numpy(), data.posterior["center"].values[0]
    spread = np.sqrt(conjugate.SPREAD**2 * (x**2).sum(1) + support.NOISE**2)
    residuals = (data.predictions["y"].values[0] - centers @ x.T) / spread
    assert np.abs(residuals.mean(0)).max() < 4.5 / math.sqrt(1000)
    assert np.abs(residuals.std(0) - 1).max() < 4.5 / math.sqrt(2000)
    assert np.array_equal(data.observed_data["y"], tasks.y)


def assert_standard(scores):
    assert np.abs(scores.mean(0)).max() < 4.5 / math.sqrt(len(scores))
    assert np.abs(scores.std(0) - 1).max() < 4.5 / math.sqrt(2 * len(scores))


def test_the_posterior_predictive_and_the_rows_follow_the_exported_latents(data, tasks):
    means = (data.posterior["w"].values[0][:, tasks.owners] * tasks.x.numpy()).sum(-1)
    assert_standard((data.posterior_predictive["y"].values[0] - means) / support.NOISE)
    rows = norm.logpdf(tasks.y.numpy(), means, support.NOISE)
    assert np.allclose(data.log_likelihood["y"].values[0], rows)


def test_the_prior_predictive_and_the_log_prior_follow_the_exported_sites(data, tasks):
    x, centers = tasks.x.numpy(), data.prior["center"].values[0]
    spread = np.sqrt(conjugate.SPREAD**2 * (x**2).sum(1) + support.NOISE**2)
    assert_standard((data.prior_predictive["y"].values[0] - centers @ x.T) / spread)
    assert np.allclose(data.log_prior["center"], norm.logpdf(data.posterior["center"]).sum(-1))


def test_the_log_prior_of_a_scale_has_no_jacobian(tasks):
    def hyper_prior():
        return pyro.sample("scale", dist.HalfNormal(2.0))

    def prior(scale):
        return pyro.sample("w", dist.Normal(0.0, scale).expand([2]).to_event(1))

    def likelihood(w, x, y=None):
        return pyro.sample("y", dist.Normal(x @ w, 0.3).to_event(1), obs=y)

    model = pacoh.MetaModel(hyper_prior, prior, likelihood)
    data = support.fit(tasks[:4], "vi", model, steps=2).to_arviz(draws=5)
    assert np.allclose(data.log_prior["scale"], halfnorm(scale=2).logpdf(data.posterior["scale"]))


def test_a_large_export_keeps_the_first_predictive_draws_unless_all_are_asked_for(
    by_vi, monkeypatch
):
    monkeypatch.setattr("pyro_pacoh.diagnostics.latents._MOST_EXACT", 0)
    for latents, kept in ((None, 20), (True, 60)):
        data = by_vi.to_arviz(draws=60, latents=latents)
        for group in ("posterior_predictive", "prior_predictive", "predictions"):
            assert data[group].sizes["draw"] == kept
        assert data.log_likelihood.sizes["draw"] == 60
        assert ("w" in data.posterior) == bool(latents) != ("latents" in data.posterior.attrs)


def test_weighted_hypotheses_of_an_adapted_task_are_not_repeated(tasks):
    adapted = support.fit(tasks, "map", steps=2).adapt(*tasks[0], method=pacoh.PriorSampling())
    w = adapted.to_arviz().posterior["w"].values[0]
    assert 1 < len(w) == len(np.unique(w[:, 0]))


@pytest.mark.parametrize(("model", "error"), [(support.model(), 1e-6), (conjugate.model(), 0.13)])
def test_the_grid_holds_the_priors_mean_and_spread(tasks, model, error):
    drawn = support.fit(tasks, "map", model, steps=20).to_arviz(draws=2).posterior
    x = np.tile(np.quantile(tasks.x.numpy(), 0.5, axis=0, method="lower"), (5, 1))
    x[:, 0] = np.linspace(tasks.x[:, 0].min().item(), tasks.x[:, 0].max().item(), 5)
    assert drawn["grid"].values[0] == f"x0={x[0, 0]:.4g}"
    spread = conjugate.SPREAD * np.linalg.norm(x, axis=1)
    gap = drawn["prior_mean"].values[0, 0, :5] - x @ drawn["center"].values[0, 0]
    assert np.abs(gap / spread).max() < error  # four standard errors of 1,024 draws
    assert np.allclose(drawn["prior_sd"].values[0, 0, :5], spread, rtol=error)


def test_particles_are_never_repeated_and_only_restarts_are_chains(tasks):
    data = support.fit(tasks, pacoh.SVGD(3), steps=10, chains=2).to_arviz()
    assert data.posterior["center"].shape == (2, 3, 2)
    assert len(np.unique(data.posterior["center"].values[..., 0])) == 6
    assert data.history["objective"].shape == (2, 10)
    assert "cross_validate" in data.posterior.attrs["loo"]


def test_nuts_gives_its_chains_and_divergences(tasks):
    posterior = support.fit(tasks[:4], "nuts", steps=20, chains=2)
    data = posterior.to_arviz()
    assert data.sample_stats["diverging"].shape == data.sample_stats["lp"].shape == (2, 10)
    recorded = posterior.history.query("step > 10")["objective"].to_numpy().reshape(2, 10)
    assert np.allclose(data.sample_stats["lp"], recorded)


def test_nutss_energy_is_that_of_a_gaussian(tasks):
    """Above the mode it is half a χ² of 2D degrees of freedom, for position and momentum."""
    posterior = support.fit(tasks[:4], "nuts", steps=400, chains=2)
    data = posterior.to_arviz(latents=False)
    mean, covariance = conjugate.hyper_posterior(tasks[:4])
    below = multivariate_normal(mean, covariance).logpdf
    peak = (data.sample_stats["lp"] - below(data.posterior["center"])).mean() + below(mean)
    assert float(data.sample_stats["energy"].mean() + peak) == pytest.approx(2, abs=4 * 0.12)


def test_arvizs_own_functions_work(data, tasks):
    mean, covariance = conjugate.hyper_posterior(tasks)
    summary = az.summary(data, var_names=["center"], round_to="none")
    assert np.abs(summary["mean"].astype(float) - mean).max() < 0.3 * covariance[0, 0] ** 0.5
    assert az.plot_forest(data, var_names=["center"]) is not None
    assert az.plot_pair(data, var_names=["center"]) is not None
    result = az.loo(data, pointwise=True)
    pointwise = result.elpd_i if hasattr(result, "elpd_i") else result.loo_i
    assert np.abs(pointwise.values - support.left_out(tasks)).max() < 0.15
    wide = pacoh.Linear(pacoh.likelihoods.Gaussian(1.0, spread=0))
    worse = support.fit(tasks, "vi", wide, steps=100).to_arviz(draws=1000)
    assert list(az.compare({"wide": worse, "true": data}).index) == ["true", "wide"]


def test_labels_and_names_survive_netcdf(named, tmp_path):
    data = named.to_arviz(draws=40)
    data.to_netcdf(str(tmp_path / "fit.nc"))
    again = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert list(again.log_likelihood["task"].values) == list(named.tasks.labels)
    assert np.array_equal(again.observed_data["level <mg_l>"], named.tasks.y)
    assert np.array_equal(again.posterior["prior_mean"], data.posterior["prior_mean"])
    assert again.posterior.attrs["lam"] == math.inf


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (pacoh.GP(), "level <mg/l>", {"method": "svgd"}),
        (pacoh.GP(), ["level <mg/l>", "other"], {"method": "map"}),
        (pacoh.GP(), "high", {"method": "vi"}),
        (pacoh.Linear(), "grade", {"method": "svgd"}),
        (pacoh.BNN(), "level <mg/l>", {"method": "vi"}),
        (pacoh.BNN(), "grade", {"method": "svgd"}),
        (pacoh.BNN(), "other", {"method": None, "objective": "reptile"}),
    ],
)
@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")
def test_every_family_exports(table, tmp_path, model, y, options):
    x = ["dose ($)", "day", "arm"]
    tasks = pacoh.Tasks.from_frame(table, task="who", x=x, y=y, covariates="age")
    posterior = support.fit(tasks, chosen=model, steps=2, learning_rate=None, **options)
    adapted = posterior.adapt(table[:3])
    for i, data in enumerate([posterior.to_arviz(draws=4), adapted.to_arviz(draws=4)]):
        assert {"posterior", "prior", "posterior_predictive", "observed_data"} <= groups_of(data)
        for group in groups_of(data):
            assert all(np.isfinite(values).all() for values in data[group].data_vars.values())
        data.to_netcdf(str(tmp_path / f"{i}.nc"))
        if i == 0:
            assert "arm=<i>b" in data.posterior["prior_sd"]["grid"]
            assert ("log_likelihood" in groups_of(data)) == ("objective" not in options)


def test_a_loaded_prior_exports_what_it_can_and_takes_its_tasks_again(table, tmp_path):
    tasks = pacoh.Tasks.from_frame(table, task="who", x="dose ($)", y="other")
    support.fit(tasks, chosen=pacoh.Linear(), steps=5).save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh")
    assert groups_of(loaded.to_arviz(draws=5)) == {"posterior", "prior", "log_prior", "history"}
    assert groups_of(loaded.to_arviz(tasks, draws=5)) == set(GROUPS)
    with pytest.raises(pacoh.InputError, match="not the tasks"):
        loaded.to_arviz(tasks[1:])


def test_an_adapted_task_exports_its_gibbs_posterior(tasks):
    posterior, (x, y) = support.fit(tasks, "map"), tasks[0]
    data = posterior.adapt(x, y).to_arviz(draws=2000)
    mean, covariance = conjugate.gibbs_posterior(posterior.sample()["center"][0], x, y)
    w, spread = data.posterior["w"].values[0], np.sqrt(np.diag(covariance))
    assert np.abs((w.mean(0) - mean) / spread).max() < 4 / math.sqrt(2000)
    assert np.allclose(w.std(0), spread, rtol=4 / math.sqrt(4000))
    expected = norm.logpdf(y, w @ x.numpy().T, support.NOISE)
    assert np.allclose(data.log_likelihood["y"].values[0], expected)
    assert len(az.summary(data)) == 2
    assert groups_of(posterior.adapt().to_arviz(draws=5)) == {"posterior", "prior"}


def test_an_adapted_tasks_particles_appear_once_each(tasks):
    posterior = support.fit(tasks, pacoh.SVGD(2), conjugate.model(), steps=3)
    adapted = posterior.adapt(*tasks[0], method=pacoh.Optimised(pacoh.SVGD(3), steps=5))
    w = adapted.to_arviz().posterior["w"].values[0]
    assert len(w) == len(np.unique(w[:, 0])) == 6


def test_an_export_leaves_the_random_stream_alone(by_svgd):
    before = torch.get_rng_state()
    first, second = (by_svgd.to_arviz(draws=3).posterior_predictive["y"].values for _ in "12")
    assert np.array_equal(first, second)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_smoothing_finds_the_shape_of_a_known_tail(shape):
    log_ratios = -shape * np.log(np.random.default_rng(0).random(40_000))
    log_weights, k = pareto_smooth(log_ratios)
    assert k == pytest.approx(shape, abs=4 * (1 + shape) / math.sqrt(600))  # a tail of 3√S draws
    assert np.exp(log_weights).sum() == pytest.approx(1)
    assert log_weights.argmax() == log_ratios.argmax()
