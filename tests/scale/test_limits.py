"""Large jobs are cut up, or refused before they start."""

from functools import partial

import numpy as np
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.model.data import DataSpec
from pyro_pacoh.posterior import bulk, gibbs
from tests import conjugate

fit = partial(pacoh.fit, steps=2, seed=0, progress=False)
TASKS = conjugate.tasks([3, 4, 5, 6])
MODELS = pytest.mark.parametrize(
    "model",
    [conjugate.model(), pacoh.Linear(), pacoh.GP(), pacoh.BNN()],
    ids=["user", "linear", "gp", "bnn"],
)


@MODELS
def test_chunks_of_a_long_query_give_the_same_prediction(model, monkeypatch):
    adapted, x = fit(model, TASKS).adapt(*TASKS[0]), TASKS.x[[*range(18), 0]]
    whole = adapted.predict(x)
    monkeypatch.setattr(gibbs, "POINTS_AT_ONCE", 5)
    monkeypatch.setattr(gibbs, "_POINTS_TO_KEEP", 5)
    cut = adapted.predict(x)
    assert len(cut._batches) == 4
    np.testing.assert_allclose(cut.to_frame(), whole.to_frame(), rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(cut.log_prob(x[:, 0]), whole.log_prob(x[:, 0]), rtol=1e-4)
    np.testing.assert_array_equal(cut.sample(3, seed=0), whole.sample(3, seed=0))


def test_a_table_of_predictions_keeps_the_order_of_the_rows(monkeypatch):
    frame = TASKS.to_frame().sample(frac=1, random_state=0)
    tasks = pacoh.Tasks.from_frame(frame, task="task", x=["x0", "x1"], y="y")
    posterior = fit(pacoh.Linear(), tasks)
    monkeypatch.setattr(bulk, "TASKS_AT_ONCE", 3)
    expected = [
        posterior.adapt(frame[frame["task"] == label]).predict(frame.iloc[[row]]).mean[0]
        for row, label in enumerate(frame["task"])
    ]
    np.testing.assert_allclose(posterior.predict_table(tasks, tasks)["mean"], expected)


@MODELS
def test_one_large_task_does_not_pad_the_others(model, monkeypatch):
    tasks, shapes, batch = conjugate.tasks([5000] + [10] * 40), [], DataSpec.batch

    def watched(*arguments):
        shapes.append(tuple(batch(*arguments).mask.shape))
        return batch(*arguments)

    monkeypatch.setattr(DataSpec, "batch", watched)
    fit(model, tasks, "map", batch_size=41, steps=1)
    assert (40, 10) in shapes
    assert max(rows * points for rows, points in shapes) == 5000


def test_a_job_past_a_limit_is_refused_with_its_size():
    long = (np.zeros((100_001, 2)), np.zeros(100_001))
    for model in (pacoh.GP(), conjugate.model()):
        with pytest.raises(pacoh.InputError, match=r"100,001 points.*subset"):
            fit(model, TASKS).adapt(*long)
    with pytest.raises(pacoh.InputError, match=r"20,000 particles.*fewer"):
        fit(conjugate.model(), TASKS, pacoh.SVGD(20_000))
    with pytest.raises(pacoh.InputError, match=r"100,001 points.*fewer"):
        fit(pacoh.Linear(), TASKS).adapt().predict(long[0]).sample(10_000)
