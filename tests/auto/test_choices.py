"""Each argument of Auto and of its fit takes effect, is refused, or is remarked on."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.auto import blocks, learner, members, running
from pyro_pacoh.auto.targets import read_target
from pyro_pacoh.fitting.folds import options_of
from tests.auto.tables import fit, panel, tasks_of

FRAME, INF = panel(40, 6), np.inf
FEW = tasks_of(FRAME)[:5]


@pytest.mark.parametrize(
    ("shift", "lower", "upper", "bounds"),
    [(0, None, 3, (-INF, 3)), (0, 1, None, (1, INF)), (1, 0, None, (0, INF))],
)
def test_a_censoring_limit_is_no_bound(shift, lower, upper, bounds):
    y = FRAME["y"] - shift
    frame = FRAME.assign(y=y.clip(lower, upper), c=np.sign(y - y.clip(lower, upper)))
    assert (frame["c"] != 0).mean() > 0.1
    assert tuple(read_target(tasks_of(frame), None, None).bounds) == bounds
    assert tuple(read_target(tasks_of(frame, censored="c"), None, None).bounds) == (-INF, INF)


def test_bounds_make_whole_numbers_a_scale_and_not_a_count():
    marks = tasks_of(FRAME.assign(y=np.arange(240) % 60))
    assert "count" in [each.kind for each in read_target(marks, None, None).readings]
    bounded = read_target(marks, None, (0, 100))
    assert tuple(bounded.bounds) == (0, 100)
    assert "count" not in [each.kind for each in bounded.readings]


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
    monkeypatch.delattr(learner, "Contest")
    with pytest.raises(pacoh.InputError, match=message):
        pacoh.fit(pacoh.Auto(**settings), FEW, progress=False, **options)


def test_a_poor_final_fit_is_warned_of_and_a_refit_repeats_the_choices(tmp_path):
    auto, options = pacoh.Auto(members=["mixed"]), {"steps": 2, "context_size": 9, "lam": 4.0}
    with pytest.warns(pacoh.ApproximationWarning, match="Of the member 'mixed'"):
        posterior = pacoh.fit(auto, FEW, "map", seed=0, progress=False, **options)
    assert "those contexts had 5 at most" in " ".join(posterior.decisions)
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


def test_a_score_beyond_a_given_scale_is_named():
    frame = FRAME[:12].assign(y=1 + np.arange(12) % 3)
    posterior = fit(tasks_of(frame), target="ordinal", by="DAY")
    assert "where 'day' is least" in posterior.decisions[-1]
    with pytest.warns(pacoh.ReliabilityWarning, match="has 4 .* stays on its scale"):
        posterior.adapt(frame[:1].assign(y=4))


def test_rows_outside_the_first_sample_count(monkeypatch):
    frame = FRAME.assign(y=np.log(FRAME["y"]))
    whole = fit(tasks_of(frame)).predict(FRAME[:6].assign(id=-1, y=np.nan))
    monkeypatch.setattr(blocks, "_SAMPLE", 90)
    staged = fit(tasks_of(frame)).predict(FRAME[:6].assign(id=-1, y=np.nan))
    # The sample's mean level alone would be off by about 0.7/√10.
    np.testing.assert_allclose(staged["mean"], whole["mean"], atol=0.05)


def test_a_cycle_keeps_its_period_when_long_tasks_are_cut_into_blocks():
    frame = panel(2, 700)
    cycle = np.sin(2 * np.pi * frame["day"] / 7)
    frame["y"] = cycle + np.random.default_rng(0).normal(0, 0.2, len(frame))
    posterior = fit(tasks_of(frame, x=["day"]), ["periodic"], period=7, context_size=5, by="day")
    forecast = posterior.adapt(frame[:5]).predict(frame[600:700])
    assert np.abs(forecast.mean - cycle[600:700]).mean() < 0.2


def test_a_checkpoint_holds_the_members_so_far_and_resumes(tmp_path, monkeypatch):
    path, auto = tmp_path / "auto.pacoh", pacoh.Auto(members=["mixed", "scaled"])
    whole = pacoh.fit(auto, FEW, seed=0, progress=False, checkpoint=path)
    assert pacoh.load(path).weights.equals(whole.weights)

    def crash(plan, trainer, is_first, attempt=running._attempt):
        return 1 / 0 if plan.keywords["name"] == "scaled" else attempt(plan, trainer, is_first)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(running, "_attempt", crash)
        pacoh.fit(auto, FEW, seed=0, progress=False, checkpoint=tmp_path / "cut.pacoh")
    with pytest.warns(pacoh.PacohWarning, match="before all members"):
        unfinished = pacoh.load(tmp_path / "cut.pacoh")
    assert "scaled" not in unfinished.members
    assert unfinished.resume(FEW, progress=False).weights.equals(whole.weights)


def test_validation_tasks_set_the_spread():
    noisier = panel(40, 6, seed=5).assign(id=lambda rows: rows["id"] + 100)
    noisier["y"] *= np.random.default_rng(0).lognormal(0, 0.4, 240)
    auto, tasks = pacoh.Auto(members=["mixed"]), tasks_of(FRAME)
    posterior = pacoh.fit(auto, tasks, seed=0, progress=False, validation=tasks_of(noisier))
    assert posterior.stretch > 1.2 * fit(tasks).stretch
    with pytest.warns(pacoh.PacohWarning, match="has seen"):
        posterior.evaluate(tasks_of(noisier))


def test_a_process_group_gives_the_fit_of_one_process(tmp_path):
    auto = pacoh.Auto(members=["mixed", "scaled"])
    alone = pacoh.fit(auto, FEW, seed=0, progress=False)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shared = pacoh.fit(auto, FEW, seed=0, progress=False, distributed=True)
    finally:
        torch.distributed.destroy_process_group()
    assert shared.weights.equals(alone.weights)


def test_threads_leave_warnings_as_they_were():
    def plan(trainer):
        pacoh.datasets.Sinusoid().tasks(200)  # long enough for the threads to overlap
        yield from ()

    trainer = members.Trainer(FEW, *[None] * 5)
    with warnings.catch_warnings(record=True) as said, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        list(pool.map(lambda _: running._attempt(plan, trainer, True), "abcdefgh"))
        warnings.warn("still heard", stacklevel=1)
    assert [str(each.message) for each in said] == ["still heard"]


def test_the_correlation_of_level_and_slope_is_learned_for_counts():
    """The factor starts near a saddle, where only rounding would push it off."""
    rng, frame = np.random.default_rng(0), panel(200, 8)
    level, day = rng.normal(size=200)[frame["id"].factorize()[0]], frame["day"].to_numpy()
    frame["y"] = rng.poisson(np.exp(2 + level * (0.5 - 0.1 * (day - 3.5))))
    posterior = fit(tasks_of(frame, x=["day"]), time="day", target="count")
    constant, slope = posterior.leading.phis["kernel.factor.coefficients"][0]
    # The covariance of level and slope, whose relative error in 200 groups is about 0.1.
    assert constant * slope == pytest.approx(-0.5 * 0.1 * day.std(), rel=0.3)


def test_the_network_is_less_sure_beyond_the_training_range():
    tasks, asked = tasks_of(FRAME, x=["day"]), FRAME[:2].assign(id="new", day=[5, 9])
    options = {"steps": 30, "seed": 0, "progress": False}
    auto = pacoh.fit(pacoh.Auto(target="real", members=["network"]), tasks, **options)
    alone = pacoh.fit(auto.leading.model, tasks, **options)
    spreads = [each.predict(asked.drop(columns="y"))["stddev"] for each in (auto.leading, alone)]
    assert auto.leading.model.data.statistics.further_slopes.any()
    np.testing.assert_allclose(*spreads, rtol=0.2)
