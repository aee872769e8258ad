import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_pacoh import InputError, Tasks
from pyro_pacoh.tasks import group_by_size


def numbered(sizes):
    """Point j of task i has y = 100·i + j, and x = −y."""
    ys = [100.0 * i + np.arange(size) for i, size in enumerate(sizes)]
    return Tasks.from_arrays([(-y, y) for y in ys], covariates=range(len(sizes)))


def test_padding_repeats_the_first_row():
    batch = numbered([1, 3, 2]).batch([2, 0, -1]).to(torch.float32)
    assert batch.y.tolist() == [[200, 201], [0, 0], [200, 201]]
    assert batch.x[..., 0].tolist() == (-batch.y).tolist()
    assert batch.mask.tolist() == [[True, True], [True, False], [True, True]]
    assert batch.covariates.tolist() == [[2], [0], [2]]
    assert (batch.sizes.dtype, batch.mask.dtype) == (torch.float32, torch.bool)


def test_empty_tasks_are_batched():
    context = numbered([2, 3, 2]).split_points([0, 2, 0], by="order").context
    assert context.batch().y.tolist() == [[100, 100], [100, 101], [100, 100]]
    assert context.batch().sizes.tolist() == [0, 2, 0]
    assert context.batch([0, 2]).x.shape == (2, 0, 1)


@pytest.mark.parametrize(
    "index", [slice(None, None, 2), [0, 2], torch.tensor([0, -1]), np.array([True, False, True])]
)
def test_indexing(index):
    part = numbered([1, 3, 2])[index]
    assert (part.labels.tolist(), part.y.tolist()) == ([0, 2], [0, 200, 201])
    assert part.rows.tolist() == [0, 4, 5]


@pytest.mark.parametrize("index", [3, -4, [3], [-4]])
def test_indexing_out_of_range(index):
    with pytest.raises(IndexError):
        numbered([1, 3, 2])[index]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 300)), st.booleans(), st.none() | st.integers(1, 500))
def test_groups_partition_the_tasks_with_little_waste(sizes, pad, max_points):
    groups = group_by_size(sizes, pad=pad, max_points=max_points)
    assert sorted(i for group in groups for i in group) == list(range(len(sizes)))
    for own in (np.array(sizes)[group] for group in groups):
        assert own.max() <= (max(32, 1.5 * own.min()) if pad and own.min() else own.min())
        assert len(own) == 1 or len(own) * own.max() <= (max_points or np.inf)
    if max_points is None:
        assert len(groups) <= (8 if pad else len(set(sizes)))


def test_split_by_task():
    tasks, state = numbered([2] * 10), np.random.get_state()[1].copy()
    train, test = tasks.split(0.3, seed=1)
    assert len(test) == 3
    assert sorted([*train.labels, *test.labels]) == list(range(10))
    assert tasks.split(3, seed=1)[1].labels.tolist() == test.labels.tolist()
    assert tasks.split(3, seed=2)[1].labels.tolist() != test.labels.tolist()
    assert (np.random.get_state()[1] == state).all()


def test_random_contexts_are_uniform_and_lose_no_point():
    tasks = numbered([4] * 2000)
    context, query = tasks.split_points(1)
    assert sorted([*context.y.tolist(), *query.y.tolist()]) == tasks.y.tolist()
    assert (context.y // 100).tolist() == list(range(2000))
    shares = np.bincount(context.y.long() % 100) / 2000
    assert shares == pytest.approx(0.25, abs=4 * np.sqrt(0.25 * 0.75 / 2000))


def test_split_in_time():
    context, query = numbered([3, 1, 4]).split_points(2, by="x")
    assert [task.y.tolist() for task in context] == [[1, 2], [100], [202, 203]]
    assert [task.y.tolist() for task in query] == [[0], [], [200, 201]]
    assert numbered([3, 1, 4]).split_points(0.5).query.sizes.tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda tasks: tasks.split(2),
        lambda tasks: tasks.split(0),
        lambda tasks: tasks.split(1, seed=-1),
        lambda tasks: tasks.split_points(-1),
        lambda tasks: tasks.split_points(1.5),
        lambda tasks: tasks.split_points([1, 1, 1]),
        lambda tasks: tasks.split_points(1, by="time"),
    ],
)
def test_impossible_splits_are_refused(call):
    with pytest.raises(InputError):
        call(numbered([3, 3]))
