"""Each argument of Auto and of its fit takes effect, is refused, or is remarked on."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.auto import learner, members, running, stacking
from pyro_pacoh.auto.targets import read_target
from pyro_pacoh.fitting.folds import options_of
from tests.auto.tables import fit, panel, tasks_of

FRAME, INF = panel(40, 6), np.inf
FEW = tasks_of(FRAME)[:5]


@pytest.mark.parametrize(
    ("shift", "lower", "upper", "bounds"),
    [(0, None, 3, (0, INF)), (0, 1, None, (0, INF)), (1, 0, None, (-INF, INF))],
)
def test_a_censoring_limit_is_no_bound(shift, lower, upper, bounds):
    y = FRAME["y"] - shift
    frame = FRAME.assign(y=y.clip(lower, upper), c=np.sign(y - y.clip(lower, upper)))
    assert (frame["c"] != 0).mean() > 0.1
    assert tuple(read_target(tasks_of(frame, censored="c"), None, None).limits[:2]) == bounds


def test_bounds_make_whole_numbers_a_scale_and_not_a_count():
    marks = tasks_of(FRAME.assign(y=np.arange(240) % 60))
    assert read_target(marks, None, None).kind == "count"
    assert tuple(read_target(marks, None, (0, 100)).limits[:2]) == (0, 100)


def test_a_real_target_that_is_read_as_positive_names_the_way_out():
    assert "bounds=(None, None)" in read_target(tasks_of(FRAME), "real", None).decisions[0]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"time": 0}, {}, "time must be"),
        ({"time": ["day"]}, {}, "time must be"),
        ({"by": False}, {}, "by must be"),
        ({"log": True}, {}, "log must list"),
        ({"members": ["mixed"], "period": 7}, {}, "use period="),
        ({"members": ["mixed"]}, {"learning_rate": 0.1}, "has no 'learning_rate'"),
        ({}, {"learning_rate": -1}, "learning_rate must"),
        ({}, {"batch_size": 0}, "batch_size must"),
        ({}, {"decay": "linear"}, "decay must"),
        ({}, {"method": "svdg"}, "method must"),
    ],
)
def test_what_would_be_ignored_is_refused_before_any_fit(settings, options, message, monkeypatch):
    monkeypatch.delattr(learner, "trained")
    with pytest.raises(pacoh.InputError, match=message):
        pacoh.fit(pacoh.Auto(**settings), FEW, progress=False, **options)


def test_a_poor_final_fit_is_warned_of_and_a_refit_repeats_the_choices(tmp_path):
    auto, options = pacoh.Auto(members=["mixed"]), {"steps": 2, "context_size": 9, "lam": 4.0}
    with pytest.warns(pacoh.ApproximationWarning, match="Of the member 'mixed'"):
        posterior = pacoh.fit(auto, FEW, "map", seed=0, progress=False, **options)
    assert "those contexts had 5 at most" in posterior.decisions[-1]
    posterior.save(tmp_path / "auto.pacoh")
    loaded = pacoh.load(tmp_path / "auto.pacoh")
    assert options_of(loaded, 3)["method"] == "map"
    with pytest.warns(pacoh.ApproximationWarning):
        again = loaded.refit(FEW[:2], progress=False)
    assert (again.method.name, again.steps, again.temperatures.lam) == ("map", 2, 4.0)
    assert again.stacking.learner.context_size == 9


def test_a_density_is_not_mixed_with_probabilities():
    counts = tasks_of(FRAME.assign(y=np.random.default_rng(0).poisson(1.0, 240)))[:2]
    auto = pacoh.Auto("count", members=["mixed"], extra={"lines": pacoh.Linear()})
    with pytest.warns(pacoh.PacohWarning) as said:
        posterior = pacoh.fit(auto, counts, steps=3, seed=0, progress=False)
    assert any("predicts real numbers, and the others counts" in str(w.message) for w in said)
    assert list(posterior.members) == ["mixed"]


def test_a_score_beyond_the_scale_is_named():
    frame = FRAME[:12].assign(y=1 + np.arange(12) % 3)
    posterior = fit(tasks_of(frame), target="ordinal", by="DAY")
    assert "where 'day' is least" in posterior.decisions[-1]
    with pytest.warns(pacoh.ReliabilityWarning, match="has 4 .* stays on its scale"):
        posterior.adapt(frame[:1].assign(y=4))


def test_a_sample_of_the_points_is_said_to_be_one(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "_MOST_WORK", 500)
    posterior = fit(tasks_of(FRAME[:60]))
    assert len(posterior.members["mixed"].tasks) < 10
    assert "of the 60 points, trained 'mixed'" in posterior.decisions[-1]
    posterior.save(tmp_path / "auto.pacoh")
    assert " on 10 tasks" in repr(pacoh.load(tmp_path / "auto.pacoh"))


def test_a_cycle_keeps_its_period_when_long_tasks_are_thinned(monkeypatch):
    monkeypatch.setattr(members, "_POINTS_A_TASK", (24, 40))
    frame = panel(2, 700)
    cycle = np.sin(2 * np.pi * frame["day"] / 7)
    frame["y"] = cycle + np.random.default_rng(0).normal(0, 0.2, len(frame))
    posterior = fit(tasks_of(frame, x=["day"]), ["periodic"], period=7, context_size=5, by="day")
    forecast = posterior.adapt(frame[:5]).predict(frame[600:700])
    assert np.abs(forecast.mean - cycle[600:700]).mean() < 0.2


def test_an_infinite_mean_costs_its_member_the_weight():
    trial = stacking.trial_of(tasks_of(FRAME), 1, ["day"], seed=0)
    results = np.ones((2, len(stacking.STRETCHES) + 1, len(trial.owners)))
    results[1, -1] = np.inf
    np.testing.assert_array_equal(stacking.stacked(results, trial)[0], [1, 0])


def test_threads_leave_warnings_as_they_were():
    def plan(trainer):
        pacoh.datasets.Sinusoid().tasks(200)  # long enough for the threads to overlap
        yield from ()

    trainer = members.Trainer(FEW, None, None)
    with warnings.catch_warnings(record=True) as said, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        list(pool.map(lambda name: running._attempt(name, plan, trainer, True), "abcdefgh"))
        warnings.warn("still heard", stacklevel=1)
    assert [str(each.message) for each in said] == ["still heard"]
