"""Missing values and pooled levels in a BNN, against its Pyro code and brute force."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, ModelError, likelihoods
from pyro_pacoh.model.hypotheses import Hypotheses
from pyro_pacoh.runtime.isolation import isolated
from tests.bnn.support import SMALL, bound, fit

NOISY = likelihoods.Gaussian(0.8, 0.1)
# A likelihood, and the options of the tasks. Sites span tasks, and each visit lies within one.
CASES = {
    "gaps": (NOISY, {"y": ["y", "z"], "x": ["u", "v"], "covariates": "c", "keep_missing": True}),
    "levels": (NOISY, {"y": "y", "x": "u", "pooled": ["site", "visit"]}),
    "counts": (
        likelihoods.Poisson(),
        {"y": "count", "x": ["u", "v"], "pooled": "visit", "keep_missing": True},
    ),
}
DRAWS = 40_000


def table(sizes=(2, 3, 4, 3, 3, 3, 3, 3)):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    u, v, noise = rng.normal(size=(3, len(group)))
    frame = pd.DataFrame({"id": group, "u": u, "v": v, "c": rng.normal(size=len(sizes))[group]})
    frame["y"], frame["z"] = u + v + 0.7 * noise, u - noise
    frame["count"] = rng.poisson(np.exp(0.5 * v))
    frame["site"] = np.resize(["north", "south", "east"], len(group))
    frame["visit"] = [f"{task}-{row % 2}" for row, task in enumerate(group)]
    frame.loc[[0, 3, 6], "v"] = frame.loc[[1, 5], "z"] = frame.loc[group == 1, "c"] = np.nan
    return frame


def tasks_of(case, frame=None):
    return pacoh.Tasks.from_frame(table() if frame is None else frame, task="id", **CASES[case][1])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("adapt", ["head", "hidden.*.bias"])
def test_the_batched_density_is_that_of_the_pyro_code(case, adapt):
    model, phi, batch = bound(BNN(SMALL, CASES[case][0], adapt), tasks_of(case))
    with isolated(0):
        z = model.hypotheses.draw(phi, batch, 3)
        found, expected = (h.score(phi, z, batch) for h in (model.hypotheses, Hypotheses(model)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("case", CASES)
def test_the_evidence_equals_brute_force(case):
    model, phi, batch = bound(BNN(SMALL, CASES[case][0]), tasks_of(case))
    batch, power = batch.take(slice(3)), torch.full((3,), 0.7, dtype=torch.float64)
    with isolated(0), torch.no_grad():
        found = model.default_solver().estimate(model, phi, batch, power).log_evidence
        z = model.hypotheses.draw(phi, batch, DRAWS)
        log_weights = 0.7 * model.hypotheses.score(phi, z, batch)[1]
    error = (log_weights.softmax(-1).square().sum(-1) - 1 / DRAWS).sqrt()
    gap = log_weights.logsumexp(-1) - math.log(DRAWS) - found
    assert error.max() < 0.05
    assert torch.all((-4 * error < gap) & (gap < 4 * error + 0.03 * (case == "counts")))


@pytest.mark.parametrize("case", ["gaps", "levels"])
def test_the_exact_prediction_equals_weighted_draws_from_the_prior(case):
    frame = table()
    posterior = fit(BNN(SMALL, NOISY), tasks_of(case), method="map", steps=1)
    rows = frame[frame["id"] == 1]
    query = rows.drop(columns=["y", "z"]).assign(site=["north", "new", "new"])
    truth = posterior.adapt(rows[:2], method=pacoh.PriorSampling(DRAWS))
    size = 1 / truth.gibbs.groups[0].log_weights.exp().square().sum().item()
    found, expected = posterior.adapt(rows[:2]).predict(query), truth.predict(query)
    assert size > 1000
    assert np.all(abs(found.mean - expected.mean) < 4.5 * expected.function_stddev / size**0.5)
    assert found.function_stddev == pytest.approx(expected.function_stddev, rel=4.5 / size**0.5)
    squares = (found.sample(4000, seed=0) - found.mean) ** 2
    assert np.all(abs(squares.mean(0) - found.stddev**2) < 4.5 * stats.sem(squares))


def test_a_missing_input_adds_its_slope_squared_times_its_variance():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(100), 5)
    frame = pd.DataFrame({"id": group, "u": rng.normal(size=500), "v": rng.normal(size=500)})
    frame["y"] = 3 * frame["v"] + 0.3 * rng.normal(size=500)
    tasks = pacoh.Tasks.from_frame(frame, task="id", x=["u", "v"], y="y", keep_missing=True)
    posterior = fit(BNN(SMALL), tasks, method="map", steps=1)
    known, missing = posterior.adapt().predict(pd.DataFrame({"u": 0.0, "v": [0.0, None]})).stddev
    assert missing**2 - known**2 == pytest.approx(9 * frame["v"].var(), rel=0.1)


def test_a_target_that_was_not_measured_is_not_scored():
    frame, tasks = table(), tasks_of("gaps")
    posterior = fit(BNN(SMALL, NOISY), tasks, method="map", steps=1)
    prediction = posterior.adapt_many(tasks).predict(tasks)
    errors = (prediction.mean - frame[["y", "z"]].to_numpy())[:2]
    scores = posterior.evaluate(pacoh.Episodes(tasks, tasks)).per_task.iloc[0]
    assert scores["rmse"] == pytest.approx(np.sqrt(np.nanmean(errors**2)))
    y, step = frame[["y", "z"]].fillna(0.0).to_numpy(), 1e-2
    alone = (prediction.cdf(y + step) - prediction.cdf(y - step))[1, 0] / (2 * step)
    expected = (prediction.log_prob(y)[0] + np.log(alone)) / 2
    assert scores["log_density"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_known_level_is_used_and_an_unseen_one_gets_the_spread(tmp_path):
    rng, pupil = np.random.default_rng(0), np.repeat(np.arange(150), 4)
    effects, x = rng.normal(size=15), rng.normal(size=len(pupil))
    y = x + effects[pupil % 15] + 0.3 * rng.normal(size=150)[pupil] + 0.3 * rng.normal(size=600)
    frame = pd.DataFrame({"id": pupil, "school": [f"s{i % 15}" for i in pupil], "x": x, "y": y})
    tasks = pacoh.Tasks.from_frame(frame, task="id", x="x", y="y", pooled="school")
    fit(BNN(), tasks, steps=200).save(tmp_path / "schools.pacoh")
    schools = [*(f"s{i}" for i in range(15)), "new"]
    queries = pd.DataFrame({"id": schools, "school": schools, "x": 0.0})
    found = pacoh.load(tmp_path / "schools.pacoh").predict(queries, context=frame[:0])
    # A school's mean has the standard error 0.11, and a new pupil scatters by 0.42 about it.
    assert np.all(abs(found["mean"][:15] - effects) < 4 * 0.11)
    assert found["stddev"][:15].mean() == pytest.approx(np.hypot(0.42, 0.11), rel=0.2)
    assert found["stddev"].iloc[15] == pytest.approx(np.hypot(0.42, effects.std(ddof=1)), rel=0.2)


def test_a_table_with_only_pooled_inputs_is_refused():
    with pytest.raises(ModelError, match="Use Linear"):
        BNN().bind(pacoh.Tasks.from_frame(table(), task="id", x="site", y="y", pooled="site"))
