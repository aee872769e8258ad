import json

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from pyro_pacoh import FormatError, Tasks
from pyro_pacoh.tasks import Scaling

X, Y, C = np.random.default_rng(0).normal(3, 2, (3, 6, 2))


def scaled(x, y, /, **options):
    tasks = Tasks.from_arrays([(x, y)])
    return Scaling.learn(tasks, **options).apply(tasks.batch())


def test_agrees_with_scikit_learn():
    tasks = Tasks.from_arrays([(x[None], y[None]) for x, y in zip(X, Y, strict=True)], covariates=C)
    batch = Scaling.learn(tasks).apply(tasks.batch())
    for ours, raw in [(batch.x[:, 0], X), (batch.y[:, 0], Y), (batch.covariates, C)]:
        np.testing.assert_allclose(ours, StandardScaler().fit_transform(raw))


@pytest.mark.parametrize(("shift", "unit"), [(1.7e9, 1), (0, 1e-200), (0, 1e200)])
def test_units_and_offsets_do_not_matter(shift, unit):
    moved, plain = scaled(shift + unit * X, shift + unit * Y), scaled(X, Y)
    np.testing.assert_allclose(moved.x, plain.x, atol=1e-6)
    np.testing.assert_allclose(moved.y, plain.y, atol=1e-6)


def test_constant_columns_get_a_scale_from_their_value():
    x = np.array([[5, 0, 0.3], [5, 0, 0.1 + 0.2], [5, 0, 0.3]])
    scaling = Scaling.learn(Tasks.from_arrays([(x, [7, 7, 7])]))
    assert scaling.x_scale.tolist() == pytest.approx([5, 1, 0.3])
    assert (scaling.y_shift, scaling.y_scale) == (7, pytest.approx(0.07))


def test_what_is_left_alone():
    batch = scaled(X.reshape(3, 2, 2), list("aba"))
    assert torch.equal(batch.x[0], torch.tensor(X, dtype=torch.float32).reshape(3, 2, 2))
    assert batch.y.tolist() == [[0, 1, 0]]
    assert scaled(X, Y, y=False).y[0].tolist() == Y.tolist()
    assert scaled(X, Y, x=False).x[0].tolist() == X.tolist()
    assert scaled(["a"] * 99 + ["b"], np.arange(100)).x.abs().max() == pytest.approx(0.99)


def test_json_is_exact_and_checked():
    scaling = Scaling.learn(Tasks.from_arrays([(X, Y[:, 0])]))
    data = json.loads(json.dumps(scaling.to_json()))
    assert all(map(torch.equal, vars(Scaling.from_json(data)).values(), vars(scaling).values()))
    with pytest.raises(FormatError):
        Scaling.from_json(data | {"y_scale": 0.0})
