"""The default schedule follows the amount of data."""

import warnings

import pytest

import pyro_pacoh as pacoh

SINUSOID = pacoh.datasets.Sinusoid()


def schedule(model, count, **options):
    tasks = SINUSOID.tasks(count)
    return pacoh.fit(model, tasks, stop_after=1, seed=0, progress=False, **options).schedule


@pytest.mark.parametrize("model", [pacoh.GP(), pacoh.Linear(), pacoh.BNN()], ids=repr)
def test_steps_grow_with_the_root_of_the_tasks(model):
    few, many, more = (schedule(model, count).steps for count in (20, 4000, 16_000))
    assert few <= 500 < many
    assert more == pytest.approx(2 * many, abs=1)


def test_a_short_schedule_covers_the_same_distance_and_a_given_one_is_left_alone():
    own, given = schedule(pacoh.GP(), 20), schedule(pacoh.GP(), 4000, steps=500)
    assert (given.steps, given.learning_rate) == (500, 0.05)
    assert own.steps < 500
    assert own.steps * own.learning_rate == pytest.approx(500 * 0.05)


def test_small_subsets_keep_the_long_schedule_that_their_noise_needs():
    found = schedule(pacoh.GP(), 20, objective="pacmaml", context_size=3)
    assert (found.steps, found.learning_rate) == (1500, 0.05)


def test_the_essays_schedule_is_the_published_one_for_any_data():
    assert {schedule(pacoh.BNN.essay(), count).steps for count in (20, 4000)} == {20_000}


def test_a_default_schedule_resumes_exactly_and_does_not_warn(tmp_path):
    tasks, options = SINUSOID.tasks(), {"method": "svgd", "seed": 0, "progress": False}
    with warnings.catch_warnings(action="error"):
        whole = pacoh.fit(pacoh.Linear(), tasks, **options)
    pacoh.fit(pacoh.Linear(), tasks, stop_after=70, **options).save(tmp_path / "half.pacoh")
    with pytest.warns(pacoh.ReliabilityWarning, match="never finished"):
        half = pacoh.load(tmp_path / "half.pacoh")
    assert half.resume(tasks, progress=False).priors.equal(whole.priors)


@pytest.mark.slow
def test_many_tasks_bring_the_gp_near_the_oracle():
    episodes = SINUSOID.episodes(query_size=50)
    posterior = pacoh.fit(pacoh.GP(), SINUSOID.tasks(4000), seed=0, progress=False)
    errors = (SINUSOID.oracle(episodes) - episodes.query.y.numpy()).reshape(len(episodes.query), -1)
    assert posterior.evaluate(episodes).rmse < 1.05 * ((errors**2).mean(1) ** 0.5).mean()
