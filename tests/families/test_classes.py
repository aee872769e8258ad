"""More than two classes."""

from functools import partial

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.likelihoods.compound import compound
from pyro_pacoh.runtime.isolation import isolated
from tests.families import helpers

LETTERS = {"target": lambda f, rng: np.array(list("abc"))[np.digitize(f, [-0.4, 0.4])]}


def test_class_probabilities_are_the_mean_softmax():
    mean, variance = torch.tensor([[1.0, 0, -2, 0.5, 0], [4.0, 0.1, 9, 1, 2]], dtype=torch.float64)
    noise = torch.from_numpy(np.random.default_rng(0).normal(size=(400_000, 5)))
    found = compound(pacoh.likelihoods.Categorical(), {}, mean, variance).probs
    expected = (mean + variance.sqrt() * noise).softmax(-1).mean(0)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_the_variational_posterior_predicts_as_importance_sampling_does():
    tasks = helpers.tasks((4, 8, 12), inputs=1, **LETTERS)
    posterior, _ = helpers.unfitted(pacoh.Linear(scale=1.0), tasks)
    found, expected, before = (
        posterior.adapt_many(contexts, method=method).predict(tasks).probabilities
        for contexts, method in [
            (tasks, None),
            (tasks, pacoh.ImportanceSampling(8192)),
            (tasks.split_points(0).context, None),
        ]
    )
    assert abs(found - expected).mean() < 0.1 * abs(before - expected).mean()


def test_a_gp_learns_classes_that_no_line_separates():
    rng = np.random.default_rng(0)

    def tasks(count):
        x = rng.uniform(-3, 3, (count, 10))
        rings = np.digitize(abs(x + rng.normal(0, 0.15, (count, 1))), [1, 2])
        return pacoh.Tasks.from_arrays(zip(x, np.array(list("abc"))[rings], strict=True))

    posterior = pacoh.fit(pacoh.GP(), tasks(40), "map", steps=150, seed=0, progress=False)
    # Linear logits give each class one interval, and so are right in 2/3 of the cases at best.
    assert posterior.evaluate(tasks(60), context_size=4).accuracy > 0.8


@pytest.mark.parametrize("family", [pacoh.Linear, pacoh.GP])
def test_padding_changes_nothing(family):
    tasks = helpers.tasks((2, 5, 9), **LETTERS)
    posterior, phi = helpers.unfitted(family(), tasks)
    bound = partial(posterior.evidence, estimator=pacoh.Variational())
    alone = [bound(tasks[[i]]).log_evidence.item() for i in range(3)]
    np.testing.assert_allclose(bound(tasks).log_evidence[0], alone)

    # The default may weigh draws, and a task's draws depend on its place in the batch.
    model = posterior.model
    batch = model.data.batch(tasks, np.arange(3))
    found = []
    for each in (batch, batch.joined(batch._replace(mask=torch.zeros_like(batch.mask)))):
        with isolated(0):
            found.append(model.default_solver().estimate(model, phi, each, torch.ones(3).double()))
    np.testing.assert_allclose(*(each.log_evidence for each in found))


@pytest.mark.parametrize("amplitude", [0.5, 2.0])
def test_a_gp_s_evidence_under_a_softmax_is_that_of_plain_draws(amplitude):
    counts = np.array([14, 7, 3])
    labels = np.array(list("abc")).repeat(counts)
    tasks = pacoh.Tasks.from_arrays([(np.zeros(len(labels)), labels)])
    kernel = pacoh.kernels.Constant(amplitude, spread=0)
    posterior, phi = helpers.unfitted(pacoh.GP(pacoh.means.Constant(), kernel), tasks)
    centre = (phi["mean.value"] + posterior.model.data.statistics.level).numpy()
    logits = torch.from_numpy(np.random.default_rng(0).normal(centre, amplitude, (400_000, 3)))
    truth = (logits.log_softmax(-1) @ torch.from_numpy(counts).double()).exp().mean().log().item()
    assert posterior.evidence(tasks).log_evidence.item() == pytest.approx(truth, abs=0.1)
