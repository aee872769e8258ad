"""Seen tasks are recognised in any disguise, and unseen ones are not, even on discrete data."""

import numpy as np
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.overlaps import Seen, copies, seen_before


def seen(old, new):
    old, new = (pacoh.Tasks.from_arrays(pairs) for pairs in (old, new))
    return seen_before([Seen.of("train", old)], new)


def continuous(rng):
    return rng.normal(size=(6, 2)), rng.normal(size=6)


def rounded(rng):
    return np.arange(10.0), np.round(rng.normal(250, 25) + rng.normal(0, 20, 10))


def classes(rng):
    return rng.normal(size=(6, 2)), rng.integers(2, size=6)


def coins(rng, size=5):
    return np.arange(size), (rng.random(size) < rng.beta(2, 2)).astype(float)


def counts(rng):
    return np.arange(30), rng.poisson(rng.gamma(2, 3), 30)


def mostly_zero(rng):
    return np.arange(20), rng.normal(size=20) * (rng.random(20) < rng.beta(0.3, 1))


def level_scores(rng):
    """Like a coma score: long runs of one value, at irregular hours."""
    hours = np.flatnonzero(rng.random(48) < rng.choice([0.15, 0.3, 1.0]))
    levels = rng.choice(np.arange(3, 16), 2, p=np.array([1] * 12 + [12]) / 24)
    return np.append(hours, 48), levels[(np.append(hours, 48) > rng.integers(96)).astype(int)]


def few_functions(rng):
    """Noise-free tasks, so that different tasks are often identical."""
    return np.arange(12), np.arange(12) * rng.integers(1, 60) + 0.5


KINDS = [continuous, rounded, classes, coins, counts, mostly_zero, level_scores, few_functions]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("old", "new"), [(20, 200), (200, 20), (100, 100), (50, 1)])
def test_unrelated_tasks_raise_no_alarm(kind, old, new):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        assert not seen(*([kind(rng) for _ in range(n)] for n in (old, new))).any()


@pytest.mark.parametrize("kind", [continuous, rounded, classes, counts])
@pytest.mark.parametrize("disguise", ["whole", "reordered", "part", "extended", "float32"])
def test_one_seen_task_among_fresh_ones_is_found(kind, disguise):
    rng = np.random.default_rng(0)
    old, new = ([kind(rng) for _ in range(60)] for _ in range(2))
    x, y = old[7]
    new[3] = {
        "whole": (x, y),
        "reordered": (x[::-1], y[::-1]),
        "part": (x[len(x) // 3 :], y[len(x) // 3 :]),
        "extended": tuple(np.concatenate(pair) for pair in zip(old[7], new[3], strict=True)),
        "float32": (x.astype(np.float32), y.astype(np.float32)),
    }[disguise]
    assert np.flatnonzero(seen(old, new)).tolist() == [3]


def test_two_points_suffice_on_continuous_data_even_beside_a_duplicated_task():
    rng = np.random.default_rng(0)
    old = [continuous(rng) for _ in range(20)]
    assert seen([*old, old[0]], [(old[5][0][:2], old[5][1][:2])]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_training_set_is_found_in_any_order(kind):
    rng = np.random.default_rng(0)
    old = [kind(rng) for _ in range(30)]
    assert seen(old, [(x[::-1], y[::-1]) for x, y in old[::-1]]).all()


def test_many_seen_tasks_are_found_where_no_single_one_could_be():
    rng = np.random.default_rng(0)
    old = [coins(rng, 16) for _ in range(100)]
    assert seen(old, old[:50]).mean() > 0.5


@pytest.mark.parametrize("kind", KINDS)
def test_equal_tasks_are_copies_only_if_their_labels_or_their_rarity_say_so(kind):
    rng = np.random.default_rng(0)
    tasks = pacoh.Tasks.from_arrays([kind(rng) for _ in range(200)])
    assert not copies(tasks).any()
    assert np.flatnonzero(copies(tasks[[*range(200), 3]])).tolist() == [200]


def test_images_and_many_tasks():
    rng = np.random.default_rng(0)
    old = [(rng.random((3, 1, 8, 8)), np.arange(3)) for _ in range(10)]
    assert seen(old[:6], old[5:]).tolist() == [True, False, False, False, False]
    world = pacoh.datasets.Sinusoid()
    many = world.tasks(100_000)
    earlier = [Seen.of("train", many)]
    assert not seen_before(earlier, world.tasks(5000, seed=1)).any()
    assert seen_before(earlier, many[[99_999, 5]]).all()


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["GCS", "HCT"])
def test_other_patients_raise_no_alarm(data_folder, variable):
    train, validation, test = pacoh.datasets.physionet(variable, data_folder)
    earlier = [Seen.of("train", train), Seen.of("validate", pacoh.Tasks.with_points(*validation))]
    assert not seen_before(earlier, test.context).any()
    assert not seen_before(earlier, test.query).any()
    assert seen_before(earlier, train[:20]).mean() > 0.5
