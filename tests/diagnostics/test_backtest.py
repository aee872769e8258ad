"""Backtests against the same forecasts made by hand, with pandas."""

import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, Tasks
from pyro_pacoh.cli import main
from pyro_pacoh.posterior.scores import Scores
from pyro_pacoh.runtime.isolation import child_seed
from pyro_pacoh.selection.backtest import Backtest

QUICK = {"method": "map", "steps": 5, "progress": False}
MONTHS = pd.date_range("2020-01-01", periods=12, freq="MS")
pytestmark = [
    pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ApproximationWarning"),
    pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning"),
]


def shops():
    """In no order, with rows left out. Shop 4 closes early, and shop 5 opens in the last window."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.arange(72) // 12, "month": np.tile(MONTHS, 6)})
    frame = frame.assign(price=rng.normal(size=72), hours=rng.uniform(1, 9, 72))
    frame["y"] = rng.poisson(frame["hours"] * (1 + frame["shop"])).astype(float)
    return frame.drop([3, 19, 20, *range(55, 70)]).sample(frac=1, random_state=0)


def build(frame, **options):
    return Tasks.from_frame(frame, **{"task": "shop", "x": ["price", "month"], "y": "y"} | options)


def backtest(tasks, model=None, **options):
    options = QUICK | {"time": "month", "horizon": 2, "folds": 2} | options
    return pacoh.cross_validate(model or pacoh.Linear(), tasks, **options)


def windows(frame):
    for origin, end in ((MONTHS[7], MONTHS[9]), (MONTHS[9], MONTHS[11])):
        ahead = frame[(frame["month"] > origin) & (frame["month"] <= end)]
        yield origin, frame[frame["month"] <= origin], ahead


def rmse(guess, rows):
    return np.sqrt(((guess - rows["y"]) ** 2).groupby(rows["shop"]).mean())


def test_each_origin_scores_the_forecasts_of_a_fit_to_its_past():
    frame = shops()
    scores = backtest(build(frame))
    for k, (origin, past, ahead) in enumerate(windows(frame)):
        posterior = pacoh.fit(pacoh.Linear(), build(past), seed=child_seed(0, k), **QUICK)
        right = rmse(posterior.predict(ahead, context=past)["mean"], ahead)
        np.testing.assert_allclose(scores.per_task.loc[origin, "rmse"].sort_index(), right, 1e-3)
    assert scores.per_origin.index.tolist() == [MONTHS[7], MONTHS[9]]
    assert "Forecasts of 5 tasks from 2 origins" in repr(scores)


@pytest.mark.parametrize("options", [{}, {"exposure": "hours"}, {"since_start": "month"}])
def test_the_naive_forecast_repeats_the_last_measured_value_or_rate(options):
    frame = shops()
    frame.loc[[7, 23], "y"] = np.nan
    scores = backtest(build(frame, keep_missing=True, **options))
    frame = frame.dropna().assign(size=frame["hours"] if "exposure" in options else 1)
    for origin, past, ahead in windows(frame):
        last = past.sort_values("month").groupby("shop").last()
        rates = last["y"] / last["size"]
        guess = ahead["shop"].map(rates).fillna(rates.mean()) * ahead["size"]
        found = scores.per_task.loc[origin, "naive_rmse"].sort_index()
        np.testing.assert_allclose(found, rmse(guess, ahead))


def test_the_naive_forecast_of_a_class_and_of_several_targets():
    frame = shops().query("shop < 5")
    frame = frame.assign(busy=np.where(frame["y"] > 12, "yes", "no"))
    classes, both = (backtest(build(frame, y=y)).per_task for y in ("busy", ["y", "hours"]))
    for origin, past, ahead in windows(frame):
        last = past.sort_values("month").groupby("shop").last().loc[ahead["shop"]]
        last = last.set_axis(ahead.index)
        hits = (last["busy"] == ahead["busy"]).groupby(ahead["shop"]).mean()
        np.testing.assert_allclose(classes.loc[origin, "naive_accuracy"].sort_index(), hits)
        squares = ((last[["y", "hours"]] - ahead[["y", "hours"]]) ** 2).mean(axis=1)
        right = np.sqrt(squares.groupby(ahead["shop"]).mean())
        np.testing.assert_allclose(both.loc[origin, "naive_rmse"].sort_index(), right)


def test_later_rows_reach_neither_the_fit_nor_the_imputation():
    frame = shops()
    frame["price"] = frame["price"].mask(frame.index % 4 == 0)
    changed = frame.copy()
    changed.loc[frame["month"] > MONTHS[9], ["price", "y"]] += 3
    one, other = (backtest(build(f, keep_missing=True)).per_task for f in (frame, changed))
    pd.testing.assert_frame_equal(one.loc[MONTHS[7]], other.loc[MONTHS[7]])
    assert not np.allclose(one.loc[MONTHS[9]], other.loc[MONTHS[9]])


@pytest.mark.parametrize(
    ("horizon", "origins"), [(None, [5, 8]), (1, [9, 10]), ("61D", [7, 9]), ("13W", [5, 8])]
)
def test_horizons(horizon, origins):
    scores = backtest(build(shops()), horizon=horizon)
    assert scores.per_origin.index.tolist() == MONTHS[origins].tolist()


def test_a_standard_error_counts_tasks_and_not_their_origins():
    part = Scores(pd.DataFrame({"rmse": [1.0, 2, 6]}), np.ones(3), np.zeros(0), np.ones(3))
    thrice = Backtest.of([part] * 3, [1, 2, 3])
    assert thrice.standard_errors["rmse"] == pytest.approx(part.standard_errors["rmse"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "mnth"}, "Did you mean 'month'"),
        ({"time": None}, "needs a time"),
        ({"horizon": 6}, "12 different times, so 2 windows"),
        ({"horizon": "400D"}, "leave none to fit to"),
        ({"horizon": 0}, "horizon must be a whole number"),
        ({"horizon": 0.5}, "length such as"),
        ({"horizon": "2 months"}, "length such as"),
        ({"horizon": "2D", "time": "price"}, "length such as"),
        ({"context_size": 2}, "the context is the past"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        backtest(build(shops()), **options)


def test_the_command_gives_the_same_scores(tmp_path, capsys):
    shops().to_csv(tmp_path / "shops.csv", index=False)
    options = "--task shop --x price month --y y --time month --horizon 2 --folds 2 --quiet"
    options += " --model linear --method map --steps 5"
    out = tmp_path / "scores.csv"
    assert main(["backtest", str(tmp_path / "shops.csv"), "--out", str(out), *options.split()]) == 0
    assert "naive_rmse" in capsys.readouterr().out
    right = backtest(build(shops()), seed=0).per_task
    np.testing.assert_allclose(pd.read_csv(out)[right.columns], right, 1e-4)
