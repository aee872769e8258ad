"""PACMAML at the most probable head, against a search on the model's plain density."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

import pyro_pacoh as pacoh
from pyro_pacoh import PACMAML, HeadMode, Subsets, likelihoods
from pyro_pacoh.inference.target import frame_of
from pyro_pacoh.model.temperatures import Temperatures
from pyro_pacoh.runtime.isolation import isolated
from pyro_pacoh.runtime.tracing import RunAt

POWER, ALPHA, BETA, CONTEXT = 20.0, 1.5, 4.0, 3
NETWORK = pacoh.MLP((4,), waves=0, activation="tanh", skip=False)
MODELS = {
    "three classes": (pacoh.BNN(NETWORK), np.array(list("abc"))),
    "two classes": (pacoh.BNN(NETWORK, likelihoods.Bernoulli()), np.array([0, 1, 1])),
    "counts": (pacoh.BNN(NETWORK, likelihoods.Poisson()), np.array([0, 2, 5])),
    "features": (pacoh.ImageClassifier(2), np.array(list("abc"))),
}


def second_bound(model, phi, task):
    """−βW2 of a point mass, with both temperatures and then its value divided by the power."""
    hypotheses, subset = model.hypotheses, task.take(points=slice(CONTEXT))
    centre, spread = hypotheses.typical(phi, task)

    def fit(u, rows):
        return hypotheses.score(phi, (centre + spread * u)[:, None], rows)[1].sum()

    def loss(u):
        u = torch.from_numpy(u).requires_grad_()
        value = u @ u / 2 - POWER * ALPHA / CONTEXT * fit(u, subset)
        return value.item(), torch.autograd.grad(value, u)[0].numpy()

    u = torch.from_numpy(minimize(loss, np.zeros(centre.shape[1]), jac=True, tol=1e-9).x)
    return (BETA / task.sizes * fit(u, task) - u @ u / (2 * POWER)).item()


@pytest.mark.parametrize("name", MODELS)
def test_the_value_and_the_gradient_are_those_of_the_bound(name):
    (model, values), random = MODELS[name], np.random.default_rng(0)
    pairs = [(random.normal(size=(m, 5)), values[np.arange(m) % 3]) for m in (2, 7)]
    tasks = pacoh.Tasks.from_arrays(pairs)
    model = model.bind(tasks, dtype=torch.float64)
    objective = PACMAML(HeadMode(POWER), Subsets(CONTEXT, by="order"), ALPHA)
    batch, temperatures = model.data.batch(tasks), Temperatures.of(tasks.sizes, "inf", BETA)
    with isolated(0):
        centre, spread = (vector[0] for vector in frame_of(model.hyper_prior))
        start, direction = 0.3 * spread * torch.randn(2, len(centre)).double()

        def at(distance):
            return RunAt(centre + start + distance * direction).call(model.hyper_prior)

        distances = torch.tensor([1.0, 0.0], dtype=torch.float64, requires_grad=True)
        terms = model.hypotheses.over(
            lambda d: objective(model, at(d), batch, temperatures), distances
        )
        for i, term in enumerate(terms[1]):
            task = model.data.batch(tasks, [i])
            below, value, above = (second_bound(model, at(d), task) for d in (-3e-3, 0, 3e-3))
            slope = torch.autograd.grad(term, distances, retain_graph=True)[0][1]
            assert term.item() == pytest.approx(value, rel=1e-4)
            assert slope.item() == pytest.approx((above - below) / 6e-3, rel=5e-3, abs=1e-3)


def test_several_subsets_are_disjoint_balanced_and_whole():
    pairs = [(np.zeros(3 * shots), list("abc") * shots) for shots in (1, 2, 5)]
    tasks = pacoh.Tasks.from_arrays(pairs)
    with isolated(0):
        rows, mask = Subsets(6, balanced=True).several(batch := tasks.batch(), most=9)
    assert mask.sum(-1).tolist() == [[3, 0], [6, 0], [6, 6]]
    assert len(rows[2].unique()) == 12
    assert all(batch.y[2, each].long().bincount().tolist() == [2, 2, 2] for each in rows[2])


def clusters(seed):
    """Classes that lie apart in 3 of 12 inputs, so that the features must be learned."""
    random, labels = np.random.default_rng(seed), np.arange(40).repeat(8)
    centres = random.normal(size=(40, 12)) * (np.arange(12) < 3)
    return centres[labels] + random.normal(size=(320, 12)) * np.where(centres[0], 0.2, 1), labels


@pytest.mark.parametrize(("objective", "least"), [("pacmaml", 0.75), ("pacoh-first-order", 0.45)])
def test_by_default_few_shot_classes_are_learned(objective, least):
    tasks = pacoh.few_shot_tasks(*clusters(0), ways=3, shots=4, count=300)
    model = pacoh.BNN(nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3)))
    posterior = pacoh.fit(
        model, tasks, "map", objective=objective, steps=100, seed=0, progress=False
    )
    episodes = pacoh.few_shot_episodes(*clusters(1), ways=3, shots=2, queries=5, count=50)
    assert posterior.evaluate(episodes).accuracy > least


def test_colour_images_keep_the_networks_own_solvers():
    images = np.random.default_rng(0).random((4, 3, 16, 16), np.float32)
    tasks = pacoh.few_shot_tasks(images, list("aabb"), ways=2, shots=2, count=2)
    model = pacoh.BNN(pacoh.ConvNet((4, 4))).bind(tasks)
    assert model.default_solver() == pacoh.LastLayer()
    assert isinstance(PACMAML().complete(model, tasks, None).estimator, HeadMode)
