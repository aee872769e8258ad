"""When `Auto` tries levels that stay and then jump."""

import numpy as np
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.auto.reading import read
from pyro_pacoh.auto.steps import jumps
from pyro_pacoh.auto.targets import read_target
from pyro_pacoh.families.jumps import Jumps

TIME = np.arange(12.0)


def tasks_of(draw, count=30, time=TIME):
    rng = np.random.default_rng(0)
    return pacoh.Tasks.from_arrays([(time, draw(rng)) for _ in range(count)])


def chosen(tasks, time=None):
    return jumps(tasks, read(tasks, read_target(tasks, None, None).readings[0], None, time, False))


def staying(rng):
    return rng.normal(size=13)[(rng.random(12) < 0.2).cumsum()]


def rounded_walk(step):
    return lambda rng: (rng.normal(50, 10) + step * rng.normal(size=12).cumsum()).round()


@pytest.mark.parametrize("draw", [staying, lambda rng: (50 + 5 * staying(rng)).round()])
def test_repeats_call_for_jumps_if_there_is_a_time(draw):
    assert chosen(tasks_of(draw)) == Jumps(position=0)
    assert chosen(tasks_of(draw), time=False) is None


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(size=12),
        lambda rng: rng.normal(size=12).clip(max=-0.5),
        lambda rng: np.full(12, rng.normal()),
        rounded_walk(0.3),
        rounded_walk(1.0),
    ],
)
def test_repeats_that_rounding_or_a_ceiling_explains_do_not(draw):
    assert chosen(tasks_of(draw)) is None


def test_nor_do_rows_that_were_entered_twice():
    assert chosen(tasks_of(lambda rng: rng.normal(size=12).repeat(2), time=TIME.repeat(2))) is None


@pytest.mark.slow
def test_auto_prefers_the_member_and_keeps_a_level(tmp_path):
    auto = pacoh.Auto(members=["mixed", "jumps"])
    pacoh.fit(auto, tasks_of(staying), seed=0, progress=False).save(tmp_path / "prior.pacoh")
    posterior = pacoh.load(tmp_path / "prior.pacoh")
    assert posterior.weights.idxmax() == "jumps"
    prediction = posterior.adapt([0, 1, 2, 3], [-1.0, 0.7, 0.7, 0.7]).predict([4])
    assert prediction.quantile(0.5) == pytest.approx([0.7], abs=0.02)


def test_a_changed_likelihood_is_not_ignored():
    class Changed(Jumps):
        def likelihood(self, hypothesis, x, y=None):
            return super().likelihood(hypothesis, x, y)

    with pytest.raises(pacoh.ModelError, match="MetaModel"):
        Changed().bind(tasks_of(staying))
