"""Invariances and awkward data, for every kind of model."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_pacoh as pacoh
from pyro_pacoh.inference.target import Target
from pyro_pacoh.model.views import MetaTarget
from pyro_pacoh.runtime.isolation import isolated
from tests import conjugate

fit = partial(pacoh.fit, steps=3, seed=0, progress=False, dtype=torch.float64)
READY = {"linear": pacoh.Linear(), "gp": pacoh.GP(), "bnn": pacoh.BNN()}
MODELS = READY | {"user": conjugate.model()}
TASKS = conjugate.tasks([3, 4, 5, 6])

every_model = pytest.mark.parametrize("name", MODELS)
ready_models = pytest.mark.parametrize("name", READY)
quick = settings(max_examples=5, derandomize=True, deadline=None, database=None)
sizes = st.lists(st.sampled_from([1, 2, 3, 9, 40]), min_size=2, max_size=4)


@cache
def fitted(name):
    return fit(MODELS[name], TASKS, pacoh.SVGD(3))


def score(name, tasks, indices=None):
    """The log target and its gradient at three priors."""
    posterior = fitted(name)
    temperatures = posterior.temperatures
    meta = MetaTarget(posterior.model, tasks, posterior.objective, temperatures)
    frame = (torch.zeros_like(posterior.priors[:1]), torch.ones_like(posterior.priors[:1]))
    with isolated(0):
        value, gradient = Target.of(partial(meta, indices), frame).score(posterior.priors)
    return torch.column_stack([value, gradient])


@every_model
@quick
@given(sizes=sizes, seed=st.integers(0, 99))
def test_the_order_of_tasks_and_rows_does_not_matter(name, sizes, seed):
    tasks, rng = conjugate.tasks(sizes, seed=seed), np.random.default_rng(seed)
    orders = [rng.permutation(size) for size in sizes]
    pairs = [(x[order], y[order]) for (x, y), order in zip(tasks, orders, strict=True)]
    shuffled = pacoh.Tasks.from_arrays(pairs[::-1])
    torch.testing.assert_close(score(name, shuffled), score(name, tasks), rtol=1e-5, atol=1e-5)


@every_model
@quick
@given(sizes=sizes, seed=st.integers(0, 99))
def test_padding_and_batch_size_do_not_matter(name, sizes, seed):
    tasks = conjugate.tasks(sizes, seed=seed)
    singly = torch.stack([score(name, tasks, [i]) for i in range(len(tasks))]).mean(0)
    torch.testing.assert_close(singly, score(name, tasks), rtol=1e-5, atol=1e-5)


@ready_models
@quick
@given(powers=st.tuples(st.integers(-6, 6), st.integers(-6, 6)), shift=st.floats(-1e3, 1e3))
def test_a_change_of_units_changes_only_the_units(name, powers, shift):
    a, b = (10.0**power for power in powers)
    tasks = pacoh.Tasks.from_arrays([(a * (x + shift), b * (y - shift)) for x, y in TASKS])
    found = fit(MODELS[name], tasks, pacoh.SVGD(3)).adapt(*tasks[0]).predict(tasks[1].x)
    expected = fitted(name).adapt(*TASKS[0]).predict(TASKS[1].x)
    np.testing.assert_allclose(found.mean / b + shift, expected.mean, atol=1e-4)
    np.testing.assert_allclose(found.stddev / b, expected.stddev, rtol=1e-4)
    log_density = found.log_prob(tasks[1].y) + np.log(b)
    np.testing.assert_allclose(log_density, expected.log_prob(TASKS[1].y), atol=1e-4)


@every_model
@quick
@given(seed=st.integers(0, 99), method=st.sampled_from(["map", "vi", "svgd"]), single=st.booleans())
def test_save_and_load_change_nothing(name, tmp_path_factory, seed, method, single):
    dtype, path = torch.float32 if single else torch.float64, tmp_path_factory.mktemp("p") / "p"
    posterior = fit(MODELS[name], conjugate.tasks([2, 5], seed=seed), method, dtype=dtype, steps=1)
    posterior.save(path)
    loaded = pacoh.load(path, model=None if name in READY else MODELS[name])
    assert loaded.priors.dtype == dtype
    draws = [p.adapt(*TASKS[0]).predict(TASKS[1].x).sample(2, seed) for p in (posterior, loaded)]
    np.testing.assert_array_equal(*draws)


@ready_models
@pytest.mark.parametrize("size", [1, 3])
def test_no_axis_is_taken_for_another(name, size):
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=(size, size)), rng.normal(size=size)) for _ in range(size)]
    tasks = pacoh.Tasks.from_arrays(pairs)
    posterior = fit(MODELS[name], tasks, pacoh.SVGD(size))
    looped = [
        [
            posterior.evidence(
                tasks[[i]], phis=posterior.leading_fit.constrain(z[None])
            ).log_evidence.item()
            for i in range(size)
        ]
        for z in posterior.priors
    ]
    np.testing.assert_allclose(posterior.evidence(tasks).log_evidence, looped, rtol=1e-6)
    apart = np.concatenate([posterior.adapt(x, y).predict(-x).mean for x, y in pairs])
    together = posterior.adapt_many(tasks).predict([-x for x, _ in pairs]).mean
    np.testing.assert_allclose(together, apart, rtol=1e-6)


@ready_models
def test_constant_inputs_and_targets(name):
    tasks = pacoh.Tasks.from_arrays([([5.0] * size, [7.0] * size) for size in (1, 4, 6)])
    prediction = (
        fit(MODELS[name], tasks, steps=60, dtype=None).adapt([5.0], [7.0]).predict([5.0, 5.1])
    )
    np.testing.assert_allclose([prediction.mean, *prediction.interval()], 7.0, atol=0.2)


@ready_models
def test_a_repeated_input_without_noise(name):
    tasks = pacoh.Tasks.from_arrays([([x] * 30, [x**2] * 30) for x in (1.0, 2.0, 3.0)])
    prediction = fit(MODELS[name], tasks, steps=60, dtype=None).adapt(*tasks[1]).predict([2.0] * 9)
    assert np.isfinite(prediction.sample(5)).all()
    np.testing.assert_allclose(prediction.mean, 4.0, atol=0.2)


@every_model
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("points", [0, 1, 5])
def test_adapting_without_autograd(name, mode, points):
    x, y = (part[:points] for part in TASKS[2])
    with mode():
        found = fitted(name).adapt(x.clone(), y.clone()).predict(TASKS[0].x).to_frame()
    assert found.equals(fitted(name).adapt(x, y).predict(TASKS[0].x).to_frame())
