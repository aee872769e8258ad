"""W1, W2 and their gradients on the linear model, against algebra."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import PACMAML, SGLD, SVGD, FirstOrderPACOH, Optimised
from pyro_pacoh.inference.target import frame_of
from pyro_pacoh.model.temperatures import Temperatures
from pyro_pacoh.runtime.isolation import isolated
from pyro_pacoh.runtime.tracing import RunAt
from tests import conjugate
from tests.few_shot.support import CENTER, NOISE, VARIANTS, FirstPoints, terms_and_gradients

CONTEXT = 3
TASKS = conjugate.tasks([2, 3, 7, 12])
# Mirrored chains cancel each other's noise on a Gaussian, so two give the posterior mean.
LANGEVIN = Optimised(SGLD(), steps=400, learning_rate=0.03)
MODE = pacoh.Descent(steps=100, proximal=True)  # and its mode is its mean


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


@pytest.mark.parametrize(
    ("variant", "sampler"), [("centred", LANGEVIN), ("non-centred", LANGEVIN), ("centred", MODE)]
)
def test_the_sampled_gradient_of_w1_is_the_exact_one(variant, sampler):
    _, gradients = terms_and_gradients(VARIANTS[variant](), FirstOrderPACOH(sampler), TASKS, 3.0)
    for gradient, (x, y) in zip(gradients, TASKS, strict=True):
        exact = slope(lambda c, x=x, y=y: conjugate.log_evidence(c, x, y, power=3 / len(y)))
        assert gradient == pytest.approx(exact, abs=0.01)


def test_svgd_samples_give_it_too():
    sampler = Optimised(SVGD(8), steps=300)
    _, gradients = terms_and_gradients(conjugate.model(), FirstOrderPACOH(sampler), TASKS)
    exact = np.array([slope(lambda c, x=x, y=y: conjugate.log_evidence(c, x, y)) for x, y in TASKS])
    # SVGD's particles are not draws: their mean is near the posterior's, but not at it.
    assert np.linalg.norm(gradients - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("sampler", [LANGEVIN, MODE])
def test_the_sampled_gradient_of_w2_follows_its_formula_and_is_biased(sampler):
    objective = PACMAML(sampler, FirstPoints(CONTEXT))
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


def _ready_terms(model, tasks, objective, jitter=0.3):
    """The terms at a random φ, and their derivative along a random direction."""
    model = model.bind(tasks)
    with isolated(0):
        batch, temperatures = model.data.batch(tasks), Temperatures.of(tasks.sizes, "inf", 4.0)
        centre, spread = (vector[0] for vector in frame_of(model.hyper_prior))
        start, direction = centre + jitter * spread * torch.randn(2, len(centre)).double()
        distance = torch.zeros((), dtype=torch.float64, requires_grad=True)
        phi = RunAt(start + distance * (direction - centre)).call(model.hyper_prior)
        terms = objective(model, phi, batch, temperatures)
    return model, phi, terms, torch.autograd.grad(terms.sum(), distance)[0]


@pytest.mark.parametrize("model", [pacoh.Linear(), pacoh.Linear(task_scale=True)], ids=repr)
def test_the_closed_form_of_linear_agrees_with_sampling_from_its_pyro_code(model):
    # A task's scale has heavier tails than a Gaussian proposal. Draws from the prior cover them.
    sampler = pacoh.ImportanceSampling(*((500_000, 2) if model.task_scale else (100_000,)))
    exact, sampled = (
        _ready_terms(model, TASKS, PACMAML(estimator, FirstPoints(CONTEXT), 1.5))[2:]
        for estimator in (pacoh.Exact(), sampler)
    )
    torch.testing.assert_close(sampled, exact, rtol=0.02, atol=0.05)


def test_the_closed_form_of_the_default_gp_agrees_with_its_own_pyro_code():
    """Plain Monte Carlo over the prior, which knows nothing of the warp or the task's scale."""
    tasks = TASKS[[2]]
    objective = PACMAML(pacoh.Exact(), FirstPoints(CONTEXT), 0.5)
    model, phi, terms, _ = _ready_terms(pacoh.GP(), tasks, objective, jitter=0.1)
    batch, estimates = model.data.batch(tasks), []
    subset = batch._replace(mask=batch.mask & (torch.arange(7) < CONTEXT))
    for seed in range(10):
        with isolated(seed), torch.no_grad():
            z = model.hypotheses.draw(phi, batch, 40_000)
            part = 0.5 / CONTEXT * model.hypotheses.score(phi, z, subset)[1][0]
            whole = 4 / 7 * model.hypotheses.score(phi, z, batch)[1][0]
        estimates.append(part.logsumexp(0) - math.log(40_000) + part.softmax(0) @ (whole - part))
    error = np.std(estimates, ddof=1) / math.sqrt(10)
    assert error < 0.01 * abs(terms.item())
    assert terms.item() == pytest.approx(np.mean(estimates), abs=5 * error)


@pytest.mark.parametrize("model", [pacoh.GP(), pacoh.Linear()], ids=repr)
def test_on_whole_tasks_pacmaml_is_pacoh(model):
    tasks = conjugate.tasks([4, 4, 4])
    found, wanted = (
        _ready_terms(model, tasks, objective)[2:]
        for objective in (PACMAML(pacoh.Exact(), pacoh.Subsets(4)), pacoh.PACOH(pacoh.Exact()))
    )
    torch.testing.assert_close(found, wanted)


def test_a_weight_of_two_on_every_row_doubles_both_temperatures():
    frame = pacoh.datasets.Sinusoid().tasks(3, 6).to_frame().assign(w=2.0)

    def term(factor, **options):
        tasks = pacoh.Tasks.from_frame(frame, task="task", x="x", y="y", **options)
        model = pacoh.Linear().bind(tasks, scaling=pacoh.Scaling.identity(tasks.schema))
        objective = pacoh.PACMAML(alpha=3.0 * factor).complete(model, tasks, 2)
        temperatures = Temperatures.of(tasks.sizes, "inf", 6.0 * factor)
        with isolated(0):
            return objective(model, model.hyper_prior(), model.data.batch(tasks), temperatures)

    torch.testing.assert_close(term(1, weights="w"), term(2))
    assert not torch.allclose(term(1), term(2))


@pytest.mark.parametrize("context_size", [2, 9])
def test_a_sample_of_rows_leaves_the_closed_form_unbiased(context_size):
    tasks = conjugate.tasks([20, 11, 3])
    model = pacoh.Linear().bind(tasks)
    batch, temperatures = model.data.batch(tasks), Temperatures.of(tasks.sizes, "inf")
    whole = PACMAML(pacoh.Exact(), pacoh.Subsets(context_size, by="order"), 1.5)
    sampled = replace(whole, scored_rows=6)
    with isolated(0):
        phi = model.hyper_prior()
        truth = whole(model, phi, batch, temperatures)
        draws = torch.stack([sampled(model, phi, batch, temperatures) for _ in range(400)])
        assert sampled.for_fixed_noise()(model, phi, batch, temperatures).equal(truth)
    errors = draws.std(0) / math.sqrt(len(draws))
    assert (errors[:2] > 1e-6).all()
    assert ((draws.mean(0) - truth).abs() < 4 * errors + 1e-9).all()


def test_classes_of_images_default_to_the_mode_which_must_be_proximal():
    tasks = pacoh.few_shot_tasks(
        np.eye(4).reshape(4, 1, 2, 2), list("aabb"), ways=2, shots=2, count=2
    )
    head, whole = (pacoh.BNN(adapt=layers).bind(tasks) for layers in ("head", "all"))
    assert isinstance(PACMAML().complete(head, tasks, None).estimator, pacoh.HeadMode)
    assert PACMAML().complete(whole, tasks, None).estimator == pacoh.Descent(proximal=True)
    assert FirstOrderPACOH().complete(head, tasks, None).sampler == pacoh.Descent(proximal=True)
    for objective in (PACMAML, FirstOrderPACOH):
        with pytest.raises(pacoh.InputError, match=r"Descent\(proximal=True\)"):
            objective(pacoh.Descent())
