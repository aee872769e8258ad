"""Successes whose log odds have an error in each row."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pyro_pacoh as pacoh
from tests.likelihoods.tables import tasks_of, unfitted

SCATTERED = pacoh.likelihoods.Binomial(overdispersed=True)


def table(tasks, scatter, seed=0):
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(tasks), 6)
    frame = pd.DataFrame({"id": group, "x": rng.normal(size=len(group)), "size": 400})
    f = 0.5 * frame.x + 0.7 * rng.normal(size=tasks)[group] + scatter * rng.normal(size=len(group))
    return frame.assign(y=rng.binomial(frame["size"], special.expit(f - 1)))


def fit(model, frame):
    tasks = tasks_of(frame, "y", trials="size")
    return pacoh.fit(model, tasks, "map", steps=80, seed=0, progress=False)


@pytest.mark.parametrize(
    "model",
    [
        pacoh.Linear(SCATTERED, varying=[]),
        pytest.param(pacoh.GP(likelihood=SCATTERED), marks=pytest.mark.slow),
        pytest.param(pacoh.BNN(likelihood=SCATTERED), marks=pytest.mark.slow),
    ],
)
def test_the_scatter_is_learned_and_intervals_cover(model, tmp_path):
    fit(model, table(60, 0.5)).save(tmp_path / "prior")
    posterior, new = pacoh.load(tmp_path / "prior"), table(150, 0.5, seed=1)
    assert posterior.phis["likelihood.overdispersion"].item() == pytest.approx(0.5, abs=0.08)
    context, query = new[::2], new[1::2]
    predicted = posterior.predict(query, context=context)
    assert 0.85 < query.y.between(predicted.lower, predicted.upper).mean() < 0.95


def test_a_rows_error_is_its_own():
    """Two rows at one input share their task's level alone, whose variance a large context ends."""
    frame = table(1, 0.0).loc[[0] * 300].assign(y=200)
    posterior = unfitted(pacoh.Linear(SCATTERED), tasks_of(table(3, 0.5), "y", trials="size"))
    prediction = posterior.adapt(frame).predict(frame[:2])
    errors = posterior.phis["likelihood.overdispersion"].item() * stats.norm.ppf(
        np.linspace(0, 1, 4001)[1::2]
    )
    expected = stats.binom(400, special.expit(errors)[:, None]).pmf([200, 150]).mean(0)
    np.testing.assert_allclose(prediction.log_prob([200, 150]), np.log(expected), atol=0.02)
    assert abs(np.corrcoef(prediction.sample(2000, seed=0).T)[0, 1]) < 4 / np.sqrt(2000)


def test_the_default_finds_scatter_and_only_where_there_is_some():
    for truth in (0.5, 0.0):
        found = fit(pacoh.Linear(), table(20, truth)).effects().loc["overdispersion"]
        assert found["mean"] == pytest.approx(truth, abs=3 * found.stddev + 0.02)
