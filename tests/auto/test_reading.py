"""What Auto reads off a table, and how each decision is overruled."""

import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.auto.reading import read
from pyro_pacoh.auto.targets import read_target
from tests.auto.tables import panel, tasks_of

RNG, FRAME, INF = np.random.default_rng(0), panel(40, 6), np.inf


def reading(tasks, log=None, time=None, period=None):
    return read(tasks, read_target(tasks, None, None).readings[0], log, time, period)


def kinds(target):
    return " ".join(each.kind for each in target.readings)


@pytest.mark.parametrize(
    ("y", "expected", "bounds"),
    [
        (RNG.normal(size=240), "real", (-INF, INF)),
        (RNG.lognormal(size=240), "real positive", (-INF, INF)),
        (np.r_[100, RNG.normal(70, 8, 239).round()], "real positive count", (-INF, INF)),
        (RNG.normal(12, 3, 240).clip(max=15), "real positive", (-INF, 15)),
        (RNG.normal(size=240).clip(min=0), "real positive hurdle", (0, INF)),
        (RNG.beta(4, 1, 240), "real positive proportion", (-INF, INF)),
        (RNG.poisson(1.0, 240), "real positive count ordinal", (0, INF)),
        (RNG.integers(0, 2, 240), "binary", (-INF, INF)),
        (RNG.integers(17, 24, 240), "real positive count ordinal", (-INF, INF)),
        (
            pd.Categorical.from_codes(RNG.integers(0, 3, 240), list("cab"), True),
            "ordinal",
            (-INF, INF),
        ),
        (RNG.choice(list("abc"), 240), "classes", (-INF, INF)),
        (np.arange(240) ** 2 + 1, "real positive", (-INF, INF)),
    ],
)
def test_the_readings_of_a_target_and_its_bounds(y, expected, bounds):
    found = read_target(tasks_of(FRAME.assign(y=y)), None, None)
    assert (kinds(found), tuple(found.bounds)) == (expected, bounds)


def test_the_target_can_be_overruled():
    counts = tasks_of(FRAME.assign(y=RNG.poisson(3.0, 240)))
    assert kinds(read_target(counts, "real", None)) == "real positive"
    assert kinds(read_target(counts, "count", None)) == "count"
    free = read_target(tasks_of(FRAME), None, (None, None))
    assert (kinds(free), *free.bounds) == ("real", -INF, INF)
    with pytest.raises(pacoh.InputError, match="not within 0 to 1"):
        read_target(tasks_of(FRAME), None, (0, 1))


def test_logarithms_and_time_are_found_and_can_be_overruled():
    tasks = tasks_of(FRAME, x=["size", "day"])
    found = reading(tasks)
    assert [each.name for each in found.inputs] == ["log(size)", "day"]
    assert (found.axis.name, found.is_time) == ("day", True)
    assert np.corrcoef(found.inputs[0].values[:, 0], np.log(FRAME["size"]))[0, 1] > 0.99
    logs = np.log(FRAME["size"])
    given = reading(tasks, log=["size"]).inputs[0].values[:, 0]
    np.testing.assert_allclose(given, (logs - logs.mean()) / logs.std(ddof=0))
    other = reading(tasks, log=["day"], time="size")
    assert [each.name for each in other.inputs] == ["size", "log(day)"]
    assert other.axis.name == "size"
    assert reading(tasks, time=False).axis is None


@pytest.mark.parametrize("own_phase", [False, True])
def test_a_period_is_found_in_the_units_of_the_data(own_phase):
    frame, rng = panel(12, 40), np.random.default_rng(1)
    phase = own_phase * rng.uniform(0, 7, 12)[frame["id"]]
    y = (
        np.sin(2 * np.pi * (frame["day"] + phase) / 7)
        + 0.05 * frame["day"]
        + rng.normal(0, 0.5, 480)
    )
    tasks = tasks_of(frame.assign(y=y), x=["day"])
    assert reading(tasks).cycles[0].period * frame["day"].std(ddof=0) == pytest.approx(7, rel=0.02)
    assert not reading(tasks, period=False).cycles
    assert "period 30 in 'day'" in reading(tasks, period=30).decisions[-1]


@pytest.mark.parametrize("seed", range(5))
def test_random_walks_have_no_period(seed):
    steps = np.random.default_rng(seed).normal(size=(12, 40))
    assert not reading(tasks_of(panel(12, 40).assign(y=steps.cumsum(1).ravel()), x=["day"])).cycles


def test_idle_inputs_are_screened_out():
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame(rng.normal(size=(240, 30))).add_prefix("x")
    y = inputs["x3"] ** 2 + 1.5 * rng.normal(size=40)[FRAME["id"]] * inputs["x7"]
    frame = inputs.assign(id=FRAME["id"], y=y + rng.normal(0, 0.3, 240))
    detailed = {each.name for each in reading(tasks_of(frame, x=inputs.columns)).detailed}
    assert {"x3", "x7"} <= detailed
    assert len(detailed) <= 4


def test_many_idle_inputs_do_not_make_a_false_find_likely():
    """At a chance of 2% each, more than 3 of 40 tables would have one in 1% of runs."""
    rng, found = np.random.default_rng(0), 0
    for _ in range(40):
        inputs = pd.DataFrame(rng.normal(size=(240, 60))).add_prefix("x")
        frame = inputs.assign(id=FRAME["id"], y=inputs["x0"] + rng.normal(0, 0.3, 240))
        found += len(reading(tasks_of(frame, x=inputs.columns), period=False).detailed) > 1
    assert found <= 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "float"}, "target must be one of"),
        ({"context_size": 2.5}, "context_size"),
        ({"bounds": (1, 0)}, "bounds must be like"),
        ({"members": ["trees"]}, "must be one of 'mixed'"),
        ({"extra": [pacoh.Linear()]}, "extra must map names"),
        ({"extra": {"mixed": pacoh.Linear()}}, "Choose another"),
        ({"seconds": 0}, "seconds must be"),
        ({"by": "dya"}, "Did you mean 'day'"),
        ({"log": "szie"}, "Did you mean 'size'"),
        ({"target": "count"}, "whole numbers"),
        ({"time": False, "period": 7}, "needs a time"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(pacoh.InputError, match=message):
        pacoh.fit(pacoh.Auto(**settings), tasks_of(FRAME), progress=False)
