"""Networks' predictions where the training tasks had no rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.fitting.extrapolation import as_trained
from pyro_pacoh.posterior.posterior import Posterior

pytestmark = pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning")
MODELS = [pacoh.GP(task_scale=False, likelihood=pacoh.likelihoods.Gaussian()), pacoh.BNN()]


def waves(count, reach, seed, size=12):
    rng = np.random.default_rng(seed)
    xs = rng.uniform(-reach, reach, (count, size))
    ys = np.sin(1.5 * xs) + rng.normal(0, 0.3, (count, 1)) + rng.normal(0, 0.1, xs.shape)
    return pacoh.Tasks.from_arrays(list(zip(xs, ys, strict=True)))


@pytest.fixture(scope="module", params=MODELS, ids=["GP", "BNN"])
def posterior(request):
    return pacoh.fit(request.param, waves(20, 2.5, 0), "map", steps=150, seed=0, progress=False)


def test_intervals_cover_the_truth_beyond_the_range(posterior):
    new = waves(30, 5, 1, size=40)
    is_inside = (new.x[:, 0].abs() < 2.5).numpy()
    episodes = pacoh.Episodes(new.select_points(is_inside), new.select_points(~is_inside))
    assert posterior.evaluate(episodes)["pooled_coverage"] > 0.8


def test_only_the_variance_beyond_the_range_changes(posterior):
    fit, x = posterior.leading_fit, torch.tensor([-2.0, 0.3, 2.4, 4.0], dtype=torch.float64)
    new, old = (
        Posterior.of(each).adapt([0.0, 1.0], [0.2, 1.1]).predict(x)
        for each in (fit, as_trained(fit))
    )
    units, slope = fit.model.data.scaling, fit.model.data.statistics.further_slopes.item()
    added = ((x - 2.5).relu() / units.x_scale * slope * units.y_scale).numpy() ** 2
    np.testing.assert_allclose(new.mean, old.mean, atol=1e-4)
    np.testing.assert_allclose(new.stddev**2, old.stddev**2 + added, rtol=1e-3)


def test_a_context_beyond_the_range_is_learned_from(posterior):
    x = np.array([0.0, 3.0, 3.5, 4.0])
    predicted = posterior.adapt(x, np.r_[0.0, 3 * (x[1:] - 2.5) - 0.57]).predict([3.75])
    assert predicted.mean.item() == pytest.approx(3 * 1.25 - 0.57, abs=0.3)


def test_the_slopes_survive_a_file_which_holds_no_extreme_row(posterior, tmp_path):
    posterior.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh")
    here, there = (each.adapt([0.0], [0.1]).predict([4.0]).stddev for each in (posterior, loaded))
    assert here == pytest.approx(there)
    data = loaded.model.data
    edges = data.statistics.edges * data.scaling.x_scale + data.scaling.x_shift
    np.testing.assert_allclose(edges[:, 0], [-2.5, 2.5], atol=1e-5)


def test_the_quick_code_is_true_to_the_pyro_code(posterior):
    fit = posterior.leading_fit
    phi = {name: value[0] for name, value in fit.phis.items()}
    assert fit.model.runs_as_written(phi, fit.model.data.batch(waves(2, 5, 2, size=4)))


@pytest.mark.parametrize("model", [pacoh.GP(), pacoh.BNN()], ids=["GP", "BNN"])
def test_several_targets_and_covariates_have_them_too(model):
    rng = np.random.default_rng(0)
    xs, ages = rng.uniform(-1, 1, (12, 6)), np.linspace(0, 1, 12)[:, None]
    ys = np.stack([xs**2 + ages, -xs], -1) + rng.normal(0, 0.1, (12, 6, 2))
    tasks = pacoh.Tasks.from_arrays(list(zip(xs, ys, strict=True)), covariates=ages)
    model = replace(model, rank=1) if isinstance(model, pacoh.GP) else model
    fit = pacoh.fit(model, tasks, "map", steps=20, seed=0, progress=False).leading_fit
    phi = {name: value[0] for name, value in fit.phis.items()}
    far = replace(tasks[:2], x=3 * tasks[:2].x, covariates=tasks[:2].covariates + 2)
    assert fit.model.runs_as_written(phi, fit.model.data.batch(far))
    new, old = (
        Posterior.of(each).adapt(covariates=[3.0]).predict([0.0]).stddev
        for each in (fit, as_trained(fit))
    )
    assert (new > old).all()


def test_a_textbook_gp_stays_one():
    model = pacoh.GP.plain(pacoh.means.Linear(), pacoh.kernels.Matern())
    fitted = pacoh.fit(model, waves(5, 2.5, 0), "map", steps=2, seed=0, progress=False).model
    assert fitted.further_slopes is None
