"""`refit`: the earlier prior is carried over by meaning, and few steps then reach a fresh fit."""

import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.overlaps import seen_before
from tests import conjugate
from tests.diagnostics import support

QUIET = {"seed": 0, "progress": False}


def table(seed, arms="bc", start="2024-03-01", unit=1.0):
    random, group = np.random.default_rng(seed), np.repeat(np.arange(20), 6)
    frame = pd.DataFrame({"id": 100 * seed + group, "arm": random.choice(list(arms), 120)})
    day = random.integers(0, 60, 120)
    frame["when"] = pd.Timestamp(start) + pd.to_timedelta(day, "D")
    mean = 50 + 0.2 * day + 5 * (frame.arm == "c") + 3 * random.normal(size=20)[group]
    return frame.assign(y=unit * random.normal(mean, 1))


def tasks_of(frame):
    return pacoh.Tasks.from_frame(frame, task="id", x=["arm", "when"], y="y")


@pytest.mark.parametrize("method", ["svgd", "vi", "map"])
def test_a_fraction_of_the_steps_reach_the_exact_hyper_posterior_of_all_tasks(method):
    tasks = conjugate.tasks(support.SIZES * 2)
    refitted = support.fit(tasks[:20], method).refit(tasks, **QUIET)
    mean, covariance = conjugate.hyper_posterior(tasks)
    gap = refitted.sample(seed=0)["center"].mean(0) - mean
    assert refitted.steps == (100 if method == "vi" else 60)
    assert refitted.refit(tasks, stop_after=1, **QUIET).schedule == refitted.schedule
    assert (np.abs(gap) < 0.3 * np.sqrt(np.diag(covariance))).all()


@pytest.mark.parametrize("model", [pacoh.Linear(varying=["when"]), pacoh.GP()])
def test_a_new_level_and_an_earlier_date_leave_the_start_as_it_was(model, tmp_path):
    """A new first level shifts every position in the encoding, and the dates' origin moves."""
    old, new = table(1), table(2, "abc", "2024-02-20")
    pacoh.fit(model, tasks_of(old), steps=60, **QUIET).save(tmp_path / "prior")
    earlier = pacoh.load(tmp_path / "prior")
    both = tasks_of(pd.concat([old, new[new.id < 202]]))
    start = earlier.refit(both, steps=1, learning_rate=1e-9, **QUIET)
    rows = table(3)[:6].drop(columns="y")
    before, after = (each.adapt().predict(rows) for each in (earlier, start))
    assert start.schema.feature_names[0] == "arm=a"
    assert np.abs(after.mean - before.mean).max() < 0.2 * before.stddev.min()


def test_other_units_are_learned_anew_and_the_earlier_tasks_stay_known():
    old, new = tasks_of(table(1)), tasks_of(table(2, unit=1000))
    refitted = pacoh.fit(pacoh.Linear(), old, steps=100, **QUIET).refit(new, **QUIET)
    assert refitted.steps == 200 / 2
    assert refitted.effects()["mean"]["when"] == pytest.approx(200, rel=0.1)
    assert seen_before(refitted.training.seen, old).all()


def test_other_columns_and_other_methods_are_refused():
    earlier = pacoh.fit(pacoh.Linear(), tasks_of(table(1)), steps=1, **QUIET)
    with pytest.raises(pacoh.InputError, match="inputs 'arm', 'when', but these tasks have 'arm'"):
        earlier.refit(pacoh.Tasks.from_frame(table(2), task="id", x="arm", y="y"))
    with pytest.raises(pacoh.InputError, match="cannot set 'method'"):
        earlier.refit(tasks_of(table(2)), method="vi")
