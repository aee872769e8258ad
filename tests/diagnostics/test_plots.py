import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.axes import Axes
from scipy.stats import norm

import pyro_pacoh as pacoh
from pyro_pacoh import plots
from tests import conjugate
from tests.diagnostics import support


def line(axes, label):
    return next(each for each in axes.get_lines() if each.get_label().startswith(label)).get_data()


def test_a_prediction_shows_its_mean_band_and_context_in_the_users_terms(named, table):
    adapted, settings = named.adapt(table[:3]), dict(matplotlib.rcParams)
    _, given = pyplot.subplots()
    assert plots.prediction(adapted, level=0.8, ax=given) is given
    assert (given.get_xlabel(), given.get_ylabel()) == (r"dose (\$)", "level <mg/l>")
    x, mean = line(given, "mean")
    assert (x.min(), x.max()) == (table["dose ($)"].min(), table["dose ($)"].max())
    assert np.allclose(mean, adapted.predict(x).mean)
    lower, upper = adapted.predict(x).interval(0.8)
    band = given.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((lower.min(), upper.max()))
    assert np.allclose(line(given, "context")[1], table["level <mg/l>"][:3])
    assert dict(matplotlib.rcParams) == settings


def test_a_prediction_shows_the_rows_asked_for_along_the_input_that_goes_on():
    shop, week = np.divmod(np.arange(40), 8)
    frame = pd.DataFrame({"shop": shop, "price": np.cos(week + shop), "week": week})
    frame["sold"] = shop + week - frame["price"]
    tasks = pacoh.Tasks.from_frame(frame[week < 5], task="shop", x=["price", "week"], y="sold")
    posterior = pacoh.fit(pacoh.Linear(), tasks, "map", steps=5, seed=0, progress=False)
    adapted, future = posterior.adapt(tasks[2]), frame[week >= 5].drop(columns="sold")
    x, mean = line(plots.prediction(adapted, future[::-1]), "mean")
    assert list(x) == [5, 6, 7]
    assert np.allclose(mean, adapted.predict(future[future["shop"] == 2]).mean)


@pytest.mark.parametrize("likelihood", [pacoh.likelihoods.Bernoulli(), pacoh.likelihoods.Poisson()])
def test_the_band_of_an_effect_stays_in_the_targets_range(likelihood):
    x = np.linspace(-1, 1, 30)
    tasks = pacoh.Tasks.from_arrays(
        [(x, 1 * (x > edge)) for edge in np.linspace(-0.9, 0.9, 8) ** 3 + 0.4]
    )
    posterior = pacoh.fit(pacoh.Linear(likelihood), tasks, "map", steps=20, seed=0, progress=False)
    bands = plots.effects(posterior, level=0.9999).collections[0].get_paths()
    assert min(each.vertices[:, 1].min() for each in bands) == 0


def test_draws_before_and_after_the_fit_have_the_right_spread(by_svgd, tasks):
    def slopes(axes):
        curves = [each.get_data() for each in axes.get_lines()[1:]]
        return np.array([(y[-1] - y[0]) / (x[-1] - x[0]) for x, y in curves])

    before = slopes(plots.prior(support.model(), tasks, draws=400))
    after = slopes(plots.prior(by_svgd, draws=400))
    assert before.std() == pytest.approx(np.hypot(1, conjugate.SPREAD), rel=0.15)
    assert after.std() == pytest.approx(conjugate.SPREAD, rel=0.15)
    assert after.mean() == pytest.approx(conjugate.hyper_posterior(tasks)[0][0], abs=0.1)


def test_calibration_follows_the_diagonal_only_for_the_true_noise(by_svgd):
    levels, covered = line(plots.calibration(by_svgd, conjugate.tasks([40] * 200, seed=1)), "200")
    assert np.abs(covered - levels).max() < 0.04
    noisy = conjugate.tasks([200] * 20, noise=0.6, seed=1)
    levels, covered = line(plots.calibration(by_svgd, noisy), "20 ")
    expected = 2 * norm.cdf(norm.ppf(0.5 + levels / 2) / 2) - 1
    assert np.abs(covered - expected).max() < 0.04


def test_the_plots_of_scores_adapt_as_they_are_asked_to(by_svgd, tasks):
    point = pacoh.Descent(steps=0)
    with pytest.raises(pacoh.ModelError, match="point predictor"):
        plots.calibration(by_svgd, tasks, method=point)
    unadapted = plots.learning_curve(by_svgd, tasks, sizes=[0, 2], method=point).lines[0]
    assert unadapted.get_ydata()[0] == pytest.approx(unadapted.get_ydata()[1])


def test_a_learning_curve_ends_at_the_score_of_the_whole_context(by_svgd):
    episodes = conjugate.tasks([12] * 30, seed=1).split_points(6)
    sizes, errors = plots.learning_curve(by_svgd, episodes).get_lines()[0].get_data()
    assert (sizes[0], sizes[-1]) == (0, 6)
    assert errors[-1] == pytest.approx(by_svgd.evaluate(episodes).rmse)
    assert errors[0] > 2 * errors[-1]


def test_posteriors_lie_between_the_prior_and_the_points(named):
    axes = plots.shrinkage(named)
    seen, fitted = line(axes, "the task's points")[0], line(axes, "its posterior")[0]
    assert 0.5 < fitted @ seen / (seen @ seen) < 1


@pytest.mark.parametrize(
    ("x", "y", "model", "count"),
    [
        (["dose ($)", "day"], "level <mg/l>", pacoh.GP(), 2),
        (["day", "arm", "dose ($)"], ["other", "level <mg/l>"], pacoh.Linear(), 3),
        (["dose ($)"], "high", pacoh.Linear(), 1),
        (["dose ($)", "other"], "grade", pacoh.BNN(), 3),
        (["arm"], "grade", pacoh.Linear(), 1),
    ],
)
@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")
def test_every_plot_draws_for_every_kind_of_column(table, x, y, model, count):
    tasks = pacoh.Tasks.from_frame(table, task="who", x=x, y=y, covariates="age")
    posterior = support.fit(tasks, "map", model, steps=3, validation=tasks)
    predicted = plots.prediction(posterior.adapt(table[:4]))
    assert np.size(predicted) == count
    drawn = [
        predicted,
        plots.tasks(tasks),
        plots.prior(model, tasks, draws=2),
        plots.task_posteriors(posterior, most=2),
        plots.calibration(posterior, tasks),
        plots.history(posterior),
    ]
    for axes in drawn:
        assert all(isinstance(each, Axes) and each.get_xlabel() for each in np.ravel(axes))
        np.ravel(axes)[0].figure.draw_without_rendering()


def test_panels_divide_one_axes_or_fill_several(named):
    figure, (left, right) = pyplot.subplots(1, 2)
    axes = plots.hyper_posterior(named, ["center"], ax=left)
    assert [each.get_xlabel() for each in axes] == ["center[0]", "center[1]"]
    assert set(figure.axes) == {right, *axes}
    with pytest.raises(pacoh.InputError, match="2 Matplotlib axes"):
        plots.hyper_posterior(named, ["center"], ax=[right])


def test_images_stand_in_the_row_of_their_predicted_class():
    dark, light = np.zeros((1, 16, 16)), np.ones((1, 16, 16))
    dark[0, 8, 8] = 1.0
    x, y = np.stack([dark, light] * 3), ["dark", "light"] * 3
    tasks = pacoh.Tasks.from_arrays([(x, y)] * 2)
    posterior = pacoh.fit(pacoh.BNN(pacoh.ConvNet((8, 8))), tasks, steps=20, seed=0, progress=False)
    axes = plots.images(posterior.adapt(x[:2], y[:2]), x[:3], ["dark", "light", "light"])
    shown = [(each.get_extent()[3], each.get_array().mean().round()) for each in axes.images]
    assert shown == [(0, 0), (0, 0), (0, 0), (1, 1), (1, 1)]
    assert sum(note.get_text().startswith("×") for note in axes.texts) == 1
    assert [label.get_text() for label in axes.get_yticklabels()] == ["dark", "light"]
    with pytest.raises(pacoh.InputError, match="holds no images"):
        plots.images(posterior.adapt(x[:2], y[:2]), x[:0])


def test_mistakes_are_named(named):
    with pytest.raises(pacoh.InputError, match="needs classes of grey or RGB images"):
        plots.images(named.adapt_many(named.tasks)[0], named.tasks[0].x)
    with pytest.raises(pacoh.InputError, match="no column 'dosis'"):
        plots.tasks(named.tasks, x="dosis")
    with pytest.raises(pacoh.InputError, match="Pass the tasks"):
        plots.prior(pacoh.GP())
    with pytest.raises(pacoh.InputError, match="no quantity 'centre'"):
        plots.hyper_posterior(named, ["centre"])
    with pytest.raises(pacoh.InputError, match=r"posterior\.adapt"):
        plots.prediction(named)
