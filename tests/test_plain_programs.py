"""The gallery's plain Pyro programs have the densities of `GP.essay()` and `BNN.essay()`."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pyro import poutine

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.isolation import isolated

TASKS = pacoh.datasets.Cauchy().tasks(n=4, m=6)
UNSCALED = pacoh.Scaling.identity(TASKS.schema)


def program(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "models" / name / "model.py"))


def log_joint(model, values):
    trace = poutine.trace(poutine.condition(model, values)).get_trace()
    assert set(trace.stochastic_nodes) <= {"tasks", "points"}  # no site is left to chance
    return trace.log_prob_sum().item()


@pytest.mark.parametrize("seed", [0, 1])
def test_pacoh_gp_has_the_hyper_posterior_and_the_predictions_of_the_essays_gp(seed):
    plain = program("pacoh_gp")
    essay = pacoh.GP.essay(plain["SCALE"])
    fit = pacoh.fit(essay, TASKS, "map", steps=3, scaling=UNSCALED, seed=seed, progress=False)
    phi = {name: value[0] for name, value in fit.phis.items()}
    own = {"log_noise": phi["likelihood.noise"].log()}
    with isolated(0):
        shapes = {name: value.shape for name, value in plain["hyper_prior"](2).items()}
        for name, site in {"mean": "mean.weights", "features": "kernel.feature_weights"}.items():
            layers = {layer: shape for layer, shape in shapes.items() if layer.startswith(name)}
            parts = phi[site].split([shape.numel() for shape in layers.values()])
            own |= {
                layer: part.view(layers[layer]) for layer, part in zip(layers, parts, strict=True)
            }
        found = log_joint(partial(plain["model"], TASKS.x.view(4, 6, 2), TASKS.y.view(4, 6)), own)
        expected = log_joint(fit.model.meta(TASKS), phi)
    # The essay's site is the noise itself, so its density has a Jacobian.
    assert found == pytest.approx(expected + own["log_noise"].item(), abs=1e-6)

    mean, variance = plain["predict"](own, *TASKS[0], TASKS[1].x)
    prediction = fit.adapt(*TASKS[0]).predict(TASKS[1].x)
    np.testing.assert_allclose(mean, prediction.mean, rtol=1e-5)
    np.testing.assert_allclose(variance.sqrt(), prediction.stddev, rtol=1e-5)


@pytest.mark.parametrize("seed", [0, 1])
def test_pacoh_nn_has_the_hyper_prior_the_prior_and_the_likelihood_of_the_essays_bnn(seed):
    plain = program("pacoh_nn")
    essay = pacoh.BNN.essay().bind(TASKS, scaling=UNSCALED, dtype=torch.float64)
    # The essay's model centres its noise on a fifth of what a straight line leaves unexplained.
    hyper_prior = partial(plain["hyper_prior"], 0.2 * essay.data.statistics.residual.item())
    model = pacoh.MetaModel(hyper_prior, plain["prior"], plain["likelihood"])
    model = model.bind(TASKS, dtype=torch.float64)
    with isolated(seed):
        phi = essay.hyper_prior()
        own = {name.replace(".", "_"): value.squeeze() for name, value in phi.items()}
        assert log_joint(hyper_prior, own) == pytest.approx(log_joint(essay.hyper_prior, phi))

        phi["loc"] = own["loc"] = 0.2 * phi["loc"]  # keeps the outputs near the targets
        theirs, ours = essay.gibbs(phi, *TASKS[0], beta=3.0), model.gibbs(own, *TASKS[0], beta=3.0)
        drawn = poutine.trace(theirs).get_trace().nodes
        task = {name: drawn[name]["value"] for name in ("weights", "log_noise")}
        found = log_joint(ours, {name: value.squeeze() for name, value in task.items()})
        # Only the essay's floor of 1e-4 on the noise sets them apart.
        assert found == pytest.approx(log_joint(theirs, task), rel=1e-4)
