"""The pieces beneath Auto, each against algebra or another library."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

import pyro_pacoh as pacoh
from pyro_pacoh.auto import stacking
from pyro_pacoh.auto.trial import of_later_times, of_new_tasks
from pyro_pacoh.families.additive import Serial
from pyro_pacoh.inference.laplace import Gaussian, Laplace
from pyro_pacoh.likelihoods.warps import Positive, Warped
from pyro_pacoh.objectives.forecast import Forecast
from pyro_pacoh.parts import Points
from pyro_pacoh.posterior.quantiles import Quantiles
from tests.auto.tables import panel, tasks_of


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_laplace_is_exact_for_a_linear_regression():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 4)) + 2, rng.normal(size=30)

    def model():
        w = pyro.sample("w", dist.Normal(double(0, 0, 0, 0), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(torch.tensor(x) @ w, 0.1).to_event(1), obs=torch.tensor(y))

    fitted = pacoh.infer(model, Laplace(), steps=50, seed=0, progress=False)
    mode, root, width = Gaussian.of(fitted.state.parameters)
    covariance = np.linalg.inv(x.T @ x / 0.01 + np.eye(4))
    np.testing.assert_allclose(root.T @ root, covariance, rtol=1e-4)
    error = mode[0].numpy() - covariance @ x.T @ y / 0.01
    assert error @ np.linalg.solve(covariance, error) < 0.04  # twice the gain at which it stops
    assert width == 1


@pytest.mark.parametrize(
    "truth",
    [
        stats.norm(3, 1e-6),
        stats.t(2.5, 1e6, 40),
        stats.lognorm(2.5),
        stats.cauchy(),
        stats.beta(0.3, 0.4),
    ],
)
def test_quantiles_of_a_density(truth):
    moments = np.array([truth.mean()]), np.array([truth.std()])
    quantiles = Quantiles(truth.cdf, *moments, is_discrete=False)
    levels = np.array([1e-4, 0.05, 0.5, 0.7, 0.999])
    assert truth.cdf(quantiles(levels))[0] == pytest.approx(levels, abs=1e-8)


@pytest.mark.parametrize("truth", [stats.poisson([0.01, 3, 1e5]), stats.nbinom(0.2, [1e-3, 0.5])])
def test_quantiles_of_counts(truth):
    quantiles = Quantiles(lambda y: truth.cdf(y.T).T, truth.mean(), truth.std(), is_discrete=True)
    levels = np.array([1e-4, 0.05, 0.5, 0.95, 0.9999])
    np.testing.assert_array_equal(quantiles(levels), truth.ppf(levels[:, None]).T)


def test_the_positive_warp_is_a_density_above_its_offset_and_a_line_far_up():
    values = dict(
        zip(("skew", "skew_centre", "skew_width", "knee"), double(0.3, 0.2, 1, 5), strict=True)
    )
    to_targets = Positive(low=0.4, high=3.0, offset=0.1).to_targets(values)
    np.testing.assert_allclose(to_targets(double(-1, 1)), [0.3, 2.9])
    fn = Warped(dist.Normal(double(0.5), double(1.2)), to_targets, validate_args=False)
    mass, _ = integrate.quad(lambda y: fn.log_prob(double(y)).exp().item(), -0.1, 4.0)
    assert mass == pytest.approx(fn.cdf(double(4.0)).item(), abs=1e-6)
    assert to_targets(double(2000)) / to_targets(double(1000)) == pytest.approx(2, rel=0.01)


def test_serial_is_the_sum_of_its_three_processes():
    time = double(0.5, 1.0, 3.0)
    values = {"amplitude": double(0.3, 0.5, 0.7), "lengthscale": double(2.0, 4.0)}
    points = Points(time[:, None], time[:, None][:, :0])
    gap = (time[:, None] - time).abs()
    walk = torch.minimum(time[:, None], time) - 0.25
    expected = 0.09 * (-gap / 2).exp() + 0.25 * (-(gap**2) / 32).exp() + 0.49 * walk
    np.testing.assert_allclose(Serial(0, 0.25)(values, points, points), expected)


def test_forecast_scores_the_later_points_as_a_prediction_does():
    frame = panel(5, 6).sample(frac=0.85, random_state=0)  # unequal tasks, out of order
    tasks = tasks_of(frame)
    posterior = pacoh.fit(pacoh.Linear(), tasks, "map", steps=5, seed=0, progress=False)
    phi, model = {name: value[0] for name, value in posterior.phis.items()}, posterior.model
    objective = Forecast(context_size=2, position=0, context_weight=0.0)
    found = objective(model, phi, model.data.batch(tasks), posterior.temperatures)

    context, query = tasks.split_points(2, by="day")
    densities = posterior.adapt_many(context).predict(query).log_prob(query.y)
    densities += model.data.scaling.y_scale.log().item()
    expected = np.bincount(query.owners, densities) / np.sqrt(query.sizes)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "cuts"), [(2, ["day"]), (None, ["random", "day"]), (0.5, ["random"])]
)
def test_held_out_episodes_are_cut_as_asked(size, cuts):
    tasks = tasks_of(panel(10, 6))
    rounds = of_new_tasks(tasks, size, cuts, seed=0).rounds
    sources = np.concatenate([each.sources for each in rounds])
    context, query = ([task for each in rounds for task in each.episodes[i]] for i in (0, 1))
    assert set(sources) == set(range(10))
    assert {len(task.x) for task in context} == {2: {2}, 0.5: {3}, None: {1, 2, 3, 4, 5}}[size]
    are_earliest = []
    for known, asked in zip(context, query, strict=True):
        assert sorted([*known.x[:, 0], *asked.x[:, 0]]) == list(range(6))
        are_earliest.append(known.x[:, 0].max() < asked.x[:, 0].min())
    assert all(are_earliest) == (cuts == ["day"])


def test_backtests_forecast_the_latest_times_from_earlier_rows():
    rounds = of_later_times(tasks_of(panel(4, 12)), 0, None)
    assert [each.origin.time for each in rounds] == [9, 7]
    for (context, query), _, _, origin in rounds:
        assert context.x[:, 0].max() == origin.time
        assert set(query.x[:, 0].tolist()) == {origin.time + 1, origin.time + 2}


def scores_of(y, members):
    stretches = stacking.STRETCHES[:, None]
    return np.array([stats.norm.logpdf(y, mean, sd * stretches) for mean, sd in members])


def test_stacking_finds_the_true_mixture_and_spread():
    trial = of_new_tasks(tasks_of(panel(300, 13)), 1, ["day"], seed=0)
    rng, count = np.random.default_rng(0), len(trial.owners)
    y = np.where(rng.random(count) < 0.7, -3, 3) + rng.normal(0, 1.2, count)
    weights, stretch = stacking.stacked(scores_of(y, [(-3, 1), (3, 1), (30, 1)]), trial)
    np.testing.assert_allclose(weights, [0.7, 0.3, 0], atol=4 * np.sqrt(0.21 / count))
    assert stretch == pytest.approx(1.2, abs=4 * 1.2 / np.sqrt(2 * count))


def test_ten_tasks_do_not_decide_between_near_equals():
    trial = of_new_tasks(tasks_of(panel(10, 4)), 2, ["day"], seed=0)
    for seed in range(20):
        y = np.random.default_rng(seed).normal(size=20)
        weights, _ = stacking.stacked(scores_of(y, [(-0.2, 1), (0.2, 1)]), trial)
        assert weights.min() > 0.2
