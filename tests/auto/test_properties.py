"""What must not matter to a forecast, and what the data must decide."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh.families.softplus import SoftplusNegativeBinomial
from pyro_pacoh.model.gaussian import processes
from tests.auto.tables import fit, panel, tasks_of

# Errors of an expected nature are set aside by a second warning, after one that names them.
pytestmark = pytest.mark.filterwarnings("ignore:.*(distort the whole fit|far outside)")

BASE = panel(20, 6).assign(y=lambda rows: np.log(rows["y"]))
BASE["arm"] = np.where(np.arange(120) % 5 < 2, "a", "b")
COLUMNS = ["day", "size", "arm"]


def forecast(frame, x=COLUMNS):
    is_new = frame.index >= 96
    is_asked = is_new & (frame.index % 6 >= 3)
    posterior = fit(tasks_of(frame[~is_new], x=x), ["additive"])
    found = posterior.predict(frame[is_asked], context=frame[is_new & ~is_asked])
    return found.sort_index()[["mean", "lower", "upper"]].to_numpy()


@pytest.fixture(scope="module")
def expected():
    return forecast(BASE)


@pytest.mark.parametrize("seed", range(2))
def test_order_labels_units_and_origins_do_not_matter(expected, seed):
    rng = np.random.default_rng(seed)
    units, origins = 10 ** rng.uniform(-3, 3, 3), rng.uniform(-50, 50, 3)
    origins[2] = -abs(origins[2])
    frame = BASE.sample(frac=1, random_state=seed)
    frame[["day", "size", "y"]] = units * (frame[["day", "size", "y"]] + origins)
    frame["id"] = rng.permutation(20)[frame["id"]].astype(str)
    frame["arm"] = frame["arm"].map({"a": "z", "b": "y"})
    found = forecast(frame, rng.permutation(COLUMNS).tolist()) / units[2] - origins[2]
    # The eight priors are draws. They hold about a tenth of the variance, to within a half.
    spread = (expected[:, 2:] - expected[:, 1:2]) / 3.29
    assert np.abs((found - expected) / spread).mean() < 0.1


def growth(groups, noise, seed=0):
    rng = np.random.default_rng(seed)
    group, day = np.divmod(np.arange(groups * 8), 8)
    y = 0.8 * rng.normal(size=groups)[group] + 0.5 * day + noise * rng.normal(size=len(day))
    return pd.DataFrame({"id": group, "day": day, "y": y})


def test_whole_numbers_are_forecast_beyond_their_range():
    frame = growth(20, 0.3).assign(y=lambda rows: (18 + rows["y"]).round())
    top, posterior = frame["y"].max(), fit(tasks_of(frame, x=["day"]))
    adapted = posterior.adapt(np.arange(6.0), top - np.array([3, 2, 2, 1, 1, 0]))
    assert adapted.predict([9.0]).quantile(0.9) > top


def test_a_narrow_win_does_not_make_measurements_a_score():
    frame = growth(20, 0.4).assign(y=lambda rows: (3 + rows["y"] - 0.2 * rows["day"]).round())
    top, posterior = frame["y"].max(), fit(tasks_of(frame, x=["day"]))
    # From day 3 to day 12 the truth rises by 2.7.
    assert posterior.adapt(np.arange(4.0), np.full(4, top - 1)).predict([12.0]).mean > top + 0.5


def test_a_context_beyond_a_guessed_scale_is_believed():
    frame = growth(40, 0.5)
    frame["y"] = np.array([1, 2, 5, 6])[np.digitize(frame["y"], [0.5, 1.7, 3])]
    posterior = fit(tasks_of(frame, x=["day"]))
    assert "is an ordered score" in posterior.decisions[0]
    assert posterior.adapt(np.arange(4.0), [9, 10, 10, 11]).predict([3.0]).mean > 8


def test_a_small_negative_code_and_a_wrong_lone_row_are_set_aside():
    frame = growth(25, 0.5).assign(y=lambda rows: 10 * np.exp(rows["y"]))
    train, new = frame[:192], frame[192:]
    wrong = train.assign(y=train["y"].mask(train.index == 11, -1))
    wrong = pd.concat([wrong, pd.DataFrame({"id": [50], "day": 0, "y": 1e9}, [500])])
    with pytest.warns(pacoh.ReliabilityWarning, match="-1 at task 1, row 11 .*1 more.* set aside"):
        posterior = fit(tasks_of(wrong, ["day"]))
    with pytest.warns(pacoh.ReliabilityWarning, match="-1 at .*row 194 .* set aside"):
        found = posterior.adapt(new[:4].assign(y=new["y"].mask(new.index == 194, -1)))
    expected = fit(tasks_of(train.drop(11), ["day"])).adapt(new[:4].drop(194))
    np.testing.assert_allclose(found.predict([6.0]).mean, expected.predict([6.0]).mean, rtol=1e-3)


@pytest.mark.parametrize("kind", ["positive", "count"])
def test_effects_are_ratios_too_where_the_model_multiplies(kind, tmp_path):
    frame = growth(30, 0.3).assign(y=lambda rows: 5 * np.exp(rows["y"] - 0.3 * rows["day"]))
    if kind == "count":
        frame["y"] = np.random.default_rng(0).poisson(frame["y"])
    fit(tasks_of(frame, ["day"]), target=kind).save(tmp_path / "auto.pacoh")
    day = pacoh.load(tmp_path / "auto.pacoh").effects().loc["day"]
    # The noise of 0.3 leaves the slope an error of 0.3/√(30·42), and counting about as much again.
    assert np.log(day["ratio"]) == pytest.approx(0.2, abs=0.04)
    assert 0.015 < np.log(day["ratio_upper"] / day["ratio_lower"]) < 0.09


def test_an_input_below_the_range_is_not_clamped_and_widens_the_forecast():
    adapted = fit(tasks_of(BASE)).adapt(BASE[:3])
    least = BASE["size"].min()
    found = adapted.predict(pd.DataFrame({"day": 2, "size": least * np.array([1, 0, -1, -3])}))
    assert (np.diff(found.mean) < 0).all()
    assert (np.diff(found.stddev) > 0).all()


@pytest.mark.parametrize("kind", ["real", "skewed", "count"])
def test_one_wrong_value_is_set_aside_but_a_high_task_is_believed(kind):
    frame = growth(21, 0.3)
    amounts = 30 * np.exp(frame["y"] / 2)
    counts = np.random.default_rng(0).poisson(amounts)
    frame["y"] = {"real": 65 + frame["y"], "skewed": amounts, "count": counts}[kind]
    train, new, asked = frame[:160], frame[160:165], frame[165:]
    clean = fit(tasks_of(train.drop(11), x=["day"]))
    with pytest.warns(pacoh.ReliabilityWarning, match="9999 at task 1, row 11 .* set aside"):
        posterior = fit(tasks_of(train.assign(y=train["y"].mask(train.index == 11, 9999)), ["day"]))
    with pytest.warns(pacoh.ReliabilityWarning, match="9999 at .*row 162 .* set aside"):
        found = posterior.adapt(new.assign(y=new["y"].mask(new.index == 162, 9999))).predict(asked)
    expected = clean.adapt(new.drop(162)).predict(asked)
    np.testing.assert_allclose(found.mean, expected.mean, rtol=1e-3)
    high = posterior.adapt(new.assign(y=3 * new["y"])).predict(asked)
    assert (high.mean > 2 * expected.mean).all()


def test_a_walk_that_tasks_share_widens_later_forecasts():
    rng, (group, day) = np.random.default_rng(0), np.divmod(np.arange(20 * 40), 40)
    y = rng.normal(size=20)[group] + rng.normal(0, 0.3, 40).cumsum()[day] + rng.normal(0, 0.1, 800)
    frame = pd.DataFrame({"id": group, "day": day, "y": y})
    found = fit(tasks_of(frame, x=["day"])).adapt(frame[:40]).predict([40.0, 48.0])
    # 39 steps tell the walk's spread to 11%, and the backtests correct it by about as much.
    np.testing.assert_allclose(found.stddev, np.sqrt(0.09 * np.array([1, 9]) + 0.01), rtol=0.5)


def test_dates_bring_their_weekdays():
    frame = growth(16, 0.1).assign(id=lambda rows: rows["id"] // 4)
    frame["day"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(128) % 32, "D")
    frame["y"] = frame["id"] + 2.0 * (frame["day"].dt.day_of_week == 6) - 3
    frame["y"] += np.random.default_rng(0).normal(0, 0.1, 128)
    later = pd.DataFrame({"id": 0, "day": pd.date_range("2024-04-02", periods=7)})
    posterior = fit(tasks_of(frame, x=["day"]), None)
    assert posterior.weights["mixed"] == 0
    found = posterior.predict(later)
    np.testing.assert_allclose(
        found["mean"], 2.0 * (later["day"].dt.day_of_week == 6) - 3, atol=0.3
    )


def test_counts_under_a_softplus_are_negative_binomial():
    likelihood, values = SoftplusNegativeBinomial(knee=50.0), {"concentration": torch.tensor(4.0)}
    f = torch.tensor([-40.0, -1, 3, 5, 30], dtype=torch.float64)
    y, mean = torch.tensor([0.0, 2, 17, 40, 900]).double(), 50 * np.log1p(f.exp().numpy() / 50)
    found = likelihood.log_prob(values, f, y)
    np.testing.assert_allclose(found, stats.nbinom.logpmf(y, 4, 4 / (4 + mean)), atol=1e-5)
    np.testing.assert_allclose(
        likelihood.unwarped(values, likelihood.peak(values, y)[0]).mean, y + 0.5, rtol=1e-5
    )


def test_a_long_context_that_runs_into_the_future_is_filtered_exactly(monkeypatch):
    posterior, rng = fit(tasks_of(growth(12, 0.3), x=["day"])), np.random.default_rng(0)
    day = rng.uniform(-1, 12, 300)
    y = 0.5 * day + rng.normal(0, 0.3, 300)
    found = posterior.adapt(day, y).predict([3.0, 13.0]).to_frame()
    monkeypatch.setattr(processes, "MOST_POINTS_UNFILTERED", 1000)
    expected = posterior.adapt(day, y).predict([3.0, 13.0]).to_frame()
    pd.testing.assert_frame_equal(found, expected, rtol=1e-6)
