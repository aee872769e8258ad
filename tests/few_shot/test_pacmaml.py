"""W1, W2 and their gradients on the linear model, against algebra."""

import math

import numpy as np
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import PACMAML, SGLD, SVGD, FirstOrderPACOH, Optimised
from tests import conjugate
from tests.few_shot.support import CENTER, NOISE, VARIANTS, FirstPoints, terms_and_gradients

CONTEXT = 3
TASKS = conjugate.tasks([2, 3, 7, 12])
# Mirrored chains cancel each other's noise on a Gaussian, so two give the posterior mean.
LANGEVIN = Optimised(SGLD(), steps=400, learning_rate=0.03)


def expected_log_likelihood(x, y, mean, covariance):
    squares = np.sum((y - x @ mean) ** 2) + np.trace(x @ covariance @ x.T)
    return -squares / (2 * NOISE**2) - len(y) * math.log(2 * math.pi * NOISE**2) / 2


def second_bound(center, x, y, alpha=CONTEXT, beta=None):
    """−βW2, by its other form: −β L̂(Q, S) − KL(Q ‖ P)."""
    x, y = x.numpy(), y.numpy()
    mean, covariance = conjugate.gibbs_posterior(
        center, x[:CONTEXT], y[:CONTEXT], power=alpha / CONTEXT
    )
    relative = covariance / conjugate.SPREAD**2
    distance = np.sum((mean - center) ** 2) / conjugate.SPREAD**2
    divergence = (np.trace(relative) + distance - 2 - np.linalg.slogdet(relative)[1]) / 2
    return (beta or len(y)) / len(y) * expected_log_likelihood(x, y, mean, covariance) - divergence


def slope(function):
    """Central differences, which are exact for a quadratic."""
    return np.array([(function(CENTER + e) - function(CENTER - e)) / 2 for e in np.eye(2)])


@pytest.mark.parametrize(("alpha", "beta"), [(None, None), (1.5, 4.0)])
def test_importance_sampling_gives_the_bound_and_its_gradient(alpha, beta):
    objective = PACMAML(pacoh.ImportanceSampling(4000), FirstPoints(CONTEXT), alpha)
    runs = [terms_and_gradients(conjugate.model(), objective, TASKS, beta, s) for s in range(12)]
    runs = np.array([np.column_stack(run) for run in runs])
    errors = runs.std(0, ddof=1) / math.sqrt(len(runs))
    for found, error, (x, y) in zip(runs.mean(0), errors, TASKS, strict=True):

        def truth(center, x=x, y=y):
            return second_bound(center, x, y, alpha or CONTEXT, beta)

        assert (abs(found - [truth(CENTER), *slope(truth)]) < 5 * error + 1e-6).all()
        assert (error < 0.1).all()


@pytest.mark.parametrize("variant", ["centred", "non-centred"])
def test_the_sampled_gradient_of_w1_is_the_exact_one(variant):
    _, gradients = terms_and_gradients(VARIANTS[variant](), FirstOrderPACOH(LANGEVIN), TASKS, 3.0)
    for gradient, (x, y) in zip(gradients, TASKS, strict=True):
        exact = slope(lambda c, x=x, y=y: conjugate.log_evidence(c, x, y, power=3 / len(y)))
        assert gradient == pytest.approx(exact, abs=0.01)


def test_svgd_samples_give_it_too():
    sampler = Optimised(SVGD(8), steps=300)
    _, gradients = terms_and_gradients(conjugate.model(), FirstOrderPACOH(sampler), TASKS)
    exact = np.array([slope(lambda c, x=x, y=y: conjugate.log_evidence(c, x, y)) for x, y in TASKS])
    # SVGD's particles are not draws: their mean is near the posterior's, but not at it.
    assert np.linalg.norm(gradients - exact) < 0.1 * np.linalg.norm(exact)


def test_the_sampled_gradient_of_w2_follows_its_formula_and_is_biased():
    objective = PACMAML(LANGEVIN, FirstPoints(CONTEXT))
    _, gradients = terms_and_gradients(conjugate.model(), objective, TASKS)
    biases = []
    for gradient, task in zip(gradients, TASKS, strict=True):
        x, y = (part.numpy() for part in task)
        few_x, few_y = x[:CONTEXT], y[:CONTEXT]
        from_few = conjugate.gibbs_posterior(CENTER, few_x, few_y)[0]
        from_all = conjugate.gibbs_posterior(CENTER, x, y)[0]
        formula = (x.T @ (y - x @ from_few) - few_x.T @ few_x @ (from_all - from_few)) / NOISE**2
        assert gradient == pytest.approx(formula, rel=0.01, abs=0.01)
        exact = slope(lambda center, task=task: second_bound(center, *task))
        biases.append(np.linalg.norm(formula - exact) / np.linalg.norm(exact))
    assert biases[:2] == pytest.approx([0, 0], abs=1e-9)  # S′ is all of S
    assert min(biases[2:]) > 0.1


def test_a_new_task_keeps_the_power_of_the_subsets():
    objective = PACMAML(alpha=1.5)
    posterior = pacoh.fit(
        conjugate.model(),
        TASKS,
        "map",
        objective=objective,
        context_size=3,
        steps=2,
        progress=False,
    )
    x, y = TASKS[3]
    mean, _ = conjugate.gibbs_posterior(posterior.sample()["center"][0], x, y, power=0.5)
    assert posterior.adapt(x, y).predict(np.eye(2)).mean == pytest.approx(mean, abs=1e-3)
