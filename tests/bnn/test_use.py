import numpy as np
import pandas as pd
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, InputError, ModelError, likelihoods
from tests.bnn.support import SMALL, fit, make_tasks

pytestmark = pytest.mark.filterwarnings("ignore:The evidence rests")


def assert_survives_a_file(posterior, task, path, **options):
    posterior.save(path / "prior.pacoh")
    for size in (0, len(task)):
        before, after = (
            each.adapt(task.x[:size], task.y[:size], **options).predict(task.x)
            for each in (posterior, pacoh.load(path / "prior.pacoh"))
        )
        assert np.isfinite(before.log_prob(task.y)).all()
        assert np.array_equal(before.log_prob(task.y), after.log_prob(task.y))
        assert np.array_equal(before.sample(3, seed=1), after.sample(3, seed=1))


@pytest.mark.parametrize("method", ["map", "vi", "svgd"])
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (BNN(SMALL), "two"),
        (BNN(SMALL), "classes"),
        (BNN(SMALL, adapt="all"), "real"),
        (BNN(SMALL, likelihoods.Poisson()), "counts"),
    ],
)
def test_each_method_through_save_and_load(model, kind, method, tmp_path):
    tasks = make_tasks(kind)
    assert_survives_a_file(fit(model, tasks, method=method), tasks[1], tmp_path)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")
def test_nuts_through_save_and_load(tmp_path):
    tasks = make_tasks()
    method = pacoh.NUTS(max_tree_depth=2)
    posterior = fit(BNN(SMALL), tasks, method=method, steps=20, chains=1)
    assert_survives_a_file(posterior, tasks[1], tmp_path)


@pytest.mark.parametrize("method", [pacoh.MAP(), pacoh.VI(), pacoh.SVGD(3)])
def test_the_essay_and_each_adaptation_through_save_and_load(method, tmp_path):
    tasks = make_tasks()
    posterior = fit(BNN.essay(), tasks)
    assert (posterior.temperatures.lam, len(posterior.priors)) == (len(tasks), 3)
    assert posterior.objective.evidence == pacoh.PriorSampling(5)
    assert_survives_a_file(posterior, tasks[1], tmp_path, method=pacoh.Optimised(method, steps=3))


def test_text_labels_get_class_probabilities():
    posterior = fit(BNN(SMALL), make_tasks("classes", [20] * 8), method="map", steps=40)
    x = [[-2.5, 0.0], [2.5, 0.0]]
    prediction = posterior.adapt(x, ["low", "top"]).predict(x)
    assert prediction.classes == ("low", "mid", "top")
    assert prediction.labels.tolist() == ["low", "top"]
    assert prediction.probabilities.sum(1) == pytest.approx(1, abs=1e-5)


def test_a_task_s_weights_can_be_read_by_name():
    tasks = make_tasks("two")
    posterior = fit(BNN(SMALL), tasks)
    drawn = posterior.adapt(*tasks[2]).sample(7)
    shapes = {k: v.shape for k, v in posterior.model.named_weights(drawn["weights"]).items()}
    assert shapes == {"head.weight": (7, 2, 9), "head.bias": (7, 2)}
    assert drawn["log_noise"].shape == (7, 2)


def test_constant_and_repeated_data_stay_finite():
    x = np.c_[np.full(30, 5.0), np.zeros(30)]
    tasks = pacoh.Tasks.from_arrays([(x, np.full(30, 7.0)), (x[:1], [7.0])])
    task = fit(BNN(), tasks, method="map", steps=100).adapt(x, np.full(30, 7.0))
    prediction = task.predict([[5.0, 0.0], [5.0, 0.0], [5.1, 0.0]])
    assert prediction.sample(20, seed=0) == pytest.approx(7.0, abs=0.05)


def test_combinations_that_cannot_work_are_refused():
    tasks = make_tasks()
    with pytest.raises(ModelError, match="LastLayer needs"):
        fit(BNN(SMALL, adapt="hidden"), tasks, objective=pacoh.PACOH(pacoh.LastLayer()))
    with pytest.raises(ModelError, match="no closed form"):
        fit(BNN(SMALL, adapt="all"), tasks).adapt(method="exact")
    with pytest.raises(ModelError, match="HeadMode needs"):
        fit(BNN(SMALL), tasks).adapt(method=pacoh.HeadMode())
    with pytest.raises(InputError, match="whole numbers"):
        fit(BNN(SMALL, likelihoods.Poisson()), tasks)


@pytest.mark.slow
def test_a_convolutional_network_learns_features_for_new_classes(tmp_path):
    """A class is a pattern in one channel; the other holds louder noise, to be filtered out."""
    rng = np.random.default_rng(0)
    labels = np.arange(80).repeat(6)
    images = rng.normal(size=(480, 2, 4, 4)) * np.array([0.2, 3.0])[:, None, None]
    images[:, 0] += rng.normal(size=(80, 4, 4))[labels]
    seen = labels < 60
    tasks = pacoh.few_shot_tasks(images[seen], labels[seen], ways=3, shots=3, count=500)
    episodes = pacoh.few_shot_episodes(
        images[~seen], labels[~seen], ways=3, shots=2, queries=4, count=50
    )
    before, after = (fit(BNN(pacoh.ConvNet((16,))), tasks, steps=steps) for steps in (1, 200))
    assert before.evaluate(episodes).accuracy < 0.6 < 0.8 < after.evaluate(episodes).accuracy
    assert_survives_a_file(after, episodes.query[0], tmp_path)


@pytest.fixture(scope="module")
def on_cauchy():
    """The scores of the defaults, and the oracle's RMSE."""
    cauchy = pacoh.datasets.Cauchy()
    episodes = cauchy.episodes()
    errors = (cauchy.oracle(episodes) - episodes.query.y.numpy()).reshape(100, -1)
    scores = fit(BNN(), cauchy.tasks(), steps=None).evaluate(episodes)
    return scores, np.sqrt((errors**2).mean(1)).mean()


@pytest.mark.slow
def test_the_defaults_come_near_the_oracle_on_cauchy(on_cauchy):
    scores, oracle = on_cauchy
    assert scores.rmse < 1.15 * oracle


@pytest.mark.slow
@pytest.mark.xfail(strict=True, reason="from 20 tasks, BNN's 90% intervals cover about 85%")
def test_the_defaults_are_calibrated_on_cauchy(on_cauchy):
    assert 0.87 < on_cauchy[0].coverage < 0.93


def test_tasks_that_repeat_a_whole_score_keep_the_noise_of_rounding():
    rng = np.random.default_rng(0)
    levels, noises = rng.integers(3, 15, (30, 1)), np.tile([0.0, 1.5], 15)[:, None]
    ys = np.round(levels + noises * rng.normal(size=(30, 12)))
    tasks = pacoh.Tasks.from_arrays([(np.arange(12.0), y) for y in ys])
    posterior = pacoh.fit(pacoh.BNN(), tasks, "map", steps=200, seed=0, progress=False)
    predicted = posterior.adapt(np.arange(8.0), np.full(8, 9.0)).predict([9.0])
    assert predicted.stddev.item() > 0.8 * 12**-0.5  # a uniform error's; the noise varies with x
    assert predicted.log_prob([10.0]).item() > -10


def test_an_all_censored_context_keeps_the_width_that_plain_draws_give():
    rng, x = np.random.default_rng(0), np.tile(np.linspace(-1, 1, 8), 20)
    y = rng.normal(rng.normal(size=20).repeat(8), 0.15)
    frame = pd.DataFrame({"id": np.arange(20).repeat(8), "x": x, "y": y.clip(-1)})
    roles = {"task": "id", "x": "x", "y": "y", "censored": "side"}
    tasks = pacoh.Tasks.from_frame(frame.assign(side=-(y < -1).astype(int)), **roles)
    model = pacoh.BNN(pacoh.MLP((4,), waves=0), varying_noise=False)
    posterior = pacoh.fit(model, tasks, "map", steps=60, seed=0, progress=False)
    context = frame[:8].assign(id=-1, y=0.0, side=-1)
    found, truth = (
        posterior.adapt(context, method=method, seed=0).predict([0.0])
        for method in (None, pacoh.PriorSampling(20_000))
    )
    assert found.mean.item() == pytest.approx(truth.mean.item(), abs=0.06)
    assert found.stddev.item() == pytest.approx(truth.stddev.item(), rel=0.1)
