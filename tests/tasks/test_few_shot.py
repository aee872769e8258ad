import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_pacoh import InputError, few_shot_episodes, few_shot_tasks
from pyro_pacoh.tasks import Scaling

LABELS = np.repeat(np.arange(9), 6)
GROUPS = np.where(LABELS < 3, "small", "large")
IMAGES = np.arange(54.0)[:, None, None, None] * np.ones((1, 2, 2))  # each shows its own row


def rows_of(task):
    return task.x[:, 0, 0, 0].long().numpy()


def test_a_task_has_distinct_classes_of_one_group_and_no_repeated_example():
    tasks = few_shot_tasks(IMAGES, LABELS, groups=GROUPS, ways=3, shots=4, count=600)
    for task in tasks:
        rows = rows_of(task)
        classes = LABELS[rows].reshape(3, 4)
        assert task.y.tolist() == [0] * 4 + [1] * 4 + [2] * 4
        assert (classes == classes[:, :1]).all()
        assert (len(set(classes[:, 0])), len(set(rows)), len(set(GROUPS[rows]))) == (3, 12, 1)
    first = np.bincount(LABELS[tasks.rows[::12]]) / 600
    assert np.abs(first - 1 / 9).max() < 4 * np.sqrt(1 / 9 * 8 / 9 / 600)


def test_an_episode_predicts_other_examples_of_the_same_classes():
    context, query = few_shot_episodes(IMAGES, LABELS, ways=4, shots=2, queries=3, count=20)
    for seen, unseen in zip(context, query, strict=True):
        assert not set(rows_of(seen)) & set(rows_of(unseen))
        meaning = dict(zip(seen.y.tolist(), LABELS[rows_of(seen)], strict=True))
        assert [meaning[y] for y in unseen.y.tolist()] == LABELS[rows_of(unseen)].tolist()


def test_the_tasks_behave_like_any_others():
    table = pd.DataFrame({"row": np.arange(54.0), "arm": ["a", "b"] * 27})
    tasks = few_shot_tasks(table, LABELS, ways=2, shots=3, count=10)
    rows = tasks.rows.reshape(10, 6)
    assert np.array_equal(tasks.batch([7, 2]).x[..., 0], rows[[7, 2]])
    assert np.array_equal(tasks[3:5].to_frame()["row"], rows[3:5].ravel())
    assert np.array_equal(tasks.split_points(1, by="row").context.rows, rows.min(1))
    assert Scaling.learn(tasks).x_shift[0].item() == pytest.approx(rows.mean())
    assert torch.equal(pickle.loads(pickle.dumps(tasks)).batch().x, tasks.batch().x)


def test_images_are_not_copied_for_each_task():
    images = np.zeros((54, 1, 100, 100), dtype=np.float32)
    tracemalloc.start()
    context, _ = few_shot_episodes(images, LABELS, ways=3, shots=3, queries=3, count=500)
    part = context.split()[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * images.nbytes
    assert part.x.pool.shape == images.shape


def test_the_seed_decides_the_tasks():
    a, b, c = (few_shot_tasks(IMAGES, LABELS, ways=2, shots=2, count=9, seed=s) for s in (1, 1, 2))
    assert np.array_equal(a.rows, b.rows)
    assert not np.array_equal(a.rows, c.rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shots": 7}, "Class 0 has 6 examples"),
        ({"ways": 10}, "The data set has 9 classes"),
        ({"ways": 4, "groups": GROUPS}, "Group 'small' has 3 classes"),
        ({"ways": 1}, "ways must be"),
        ({"labels": LABELS[1:]}, "one for each of 54"),
        ({"labels": [None, *LABELS[1:]]}, "missing at row 0"),
        ({"x": IMAGES * np.nan}, "NaN"),
    ],
)
def test_impossible_requests_are_refused(change, message):
    request = {"x": IMAGES, "labels": LABELS, "ways": 2, "shots": 2, "count": 3} | change
    with pytest.raises(InputError, match=message):
        few_shot_tasks(**request)
