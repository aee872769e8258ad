"""Tables with gaps: what a fit learns from them, and whether its intervals hold."""

import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh

FAMILIES = pytest.mark.parametrize("family", [pacoh.Linear, pacoh.GP])


def fit(model, tasks, method=None, **options):
    return pacoh.fit(model, tasks, method, **({"seed": 0, "progress": False} | options))


def holed(count, rng):
    """Eight rows a task. A quarter of the doses and a fifth of the ages are missing."""
    task = np.arange(count).repeat(8)
    (time, dose), (age, level, slope) = rng.normal(size=(2, len(task))), rng.normal(size=(3, count))
    dose = 0.5 * time + dose
    y = (age + 0.4 * level)[task] - time + (1.5 + 0.3 * slope[task]) * dose
    frame = pd.DataFrame({"id": task, "time": time, "y": rng.normal(y, 0.3)})
    frame["dose"] = np.where(rng.random(len(task)) < 0.25, np.nan, dose)
    return frame.assign(age=np.where(rng.random(count) < 0.2, np.nan, age)[task])


@pytest.mark.slow
@FAMILIES
def test_intervals_hold_on_rows_with_gaps_and_without(family):
    rng, roles = np.random.default_rng(0), {"x": ["time", "dose"], "y": "y", "covariates": "age"}
    tasks = pacoh.Tasks.from_frame(holed(250, rng), task="id", keep_missing=True, **roles)
    posterior, new = fit(family(), tasks, steps=300), holed(1200, rng)
    for size in (0, 4):
        known = new.groupby("id").cumcount() < size
        asked = new[~known].join(
            posterior.predict(new[~known].drop(columns="y"), context=new[known])
        )
        inside, no_dose = asked.y.between(asked.lower, asked.upper), asked.dose.isna()
        for rows in (no_dose, ~no_dose, asked.age.isna()):
            assert 0.86 < inside[rows].mean() < 0.94
        assert asked.stddev[no_dose].mean() > 1.5 * asked.stddev[~no_dose].mean()


def linked(count, rng):
    """Two targets whose levels have the correlation −0.9, and whose noises 0.6."""
    task = np.arange(count).repeat(6)
    levels = rng.multivariate_normal([0, 0], [[1, -0.9], [-0.9, 1]], count)
    noise = 0.4 * rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], len(task))
    x = rng.normal(size=len(task))
    frame = pd.DataFrame(levels[task] + noise + np.outer(x, [1, 0.5]), columns=["a", "b"])
    return frame.assign(id=task, x=x)


@pytest.mark.slow
@pytest.mark.parametrize("model", [pacoh.Linear(varying=[]), pacoh.GP()], ids=["Linear", "GP"])
def test_one_target_informs_another_that_was_never_measured(model):
    rng = np.random.default_rng(0)
    frame, new = linked(200, rng), linked(500, rng)
    frame[["a", "b"]] = frame[["a", "b"]].mask(rng.random((len(frame), 2)) < 0.25)
    tasks = pacoh.Tasks.from_frame(frame, task="id", x="x", y=["a", "b"], keep_missing=True)
    posterior = fit(model, tasks, steps=300)
    found = posterior.summary()["mean"]
    assert found["target_correlation[0]"] == pytest.approx(-0.9, abs=0.07)
    assert found["noise_correlation[0]"] == pytest.approx(0.6, abs=0.1)

    known = new.groupby("id").cumcount() < 4
    asked = posterior.predict(new[~known][["id", "x"]], context=new[known].assign(b=np.nan))
    error, truth = (asked.b_mean - new.b[~known]).std(), new.b[~known]
    # With the true parameters the error is 0.61, and without the other target 1.08.
    assert error < 0.68
    assert 0.86 < truth.between(asked.b_lower, asked.b_upper).mean() < 0.94


def steady(count, rng):
    """An input that differs between tasks by 2, and within one by 0.3. A quarter is missing."""
    task = np.arange(count).repeat(8)
    x = rng.normal(2 * rng.normal(size=count)[task], 0.3)
    y = rng.normal(x + 0.5 * rng.normal(size=count)[task], 0.2)
    return pd.DataFrame({"id": task, "x": np.where(rng.random(len(x)) < 0.25, np.nan, x), "y": y})


def test_a_task_s_other_rows_inform_a_missing_input():
    frame = steady(80, np.random.default_rng(0))
    tasks = pacoh.Tasks.from_frame(frame, task="id", x="x", y="y", keep_missing=True)
    posterior = fit(pacoh.Linear(), tasks)
    slope = posterior.effects().loc["x"]
    assert abs(slope["mean"] - 1) < 3 * slope["stddev"] < 0.1

    context = pd.DataFrame({"id": -1, "x": [3.7, 4.3, 4.1, 3.9], "y": [3.7, 4.3, 4.1, 3.9]})
    asked = pd.DataFrame({"id": -1, "x": [np.nan, 2.0]})
    alone, together = (posterior.predict(rows, context=context) for rows in (asked[:1], asked))
    pd.testing.assert_frame_equal(alone, together[:1])
    assert alone["mean"].item() == pytest.approx(4, abs=0.1)
    assert alone["stddev"].item() == pytest.approx(np.hypot(0.3, 0.2) * 1.25**0.5, rel=0.15)
