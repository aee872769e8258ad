"""A fit of a `BNN` to few-shot tasks chooses how confidently it adapts."""

import numpy as np
import pytest
from torch import nn

import pyro_pacoh as pacoh
from tests.bnn.support import fit
from tests.posterior.saved_priors import FOLDER

LABELS = np.arange(12).repeat(12)


def clusters(noise, seed):
    random = np.random.default_rng(seed)
    return random.normal(size=(12, 16))[LABELS] + noise * random.normal(size=(len(LABELS), 16))


def tasks(noise):
    return pacoh.few_shot_tasks(clusters(noise, 0), LABELS, ways=3, shots=4, count=30)


def episodes(noise, count=60):
    return pacoh.few_shot_episodes(
        clusters(noise, 1), LABELS, ways=3, shots=2, queries=10, count=count
    )


def fitted(noise, **options):
    return fit(pacoh.BNN(nn.Linear(16, 3), weight_scale=0.1), tasks(noise), method="map", **options)


@pytest.fixture(scope="module")
def tight():
    return fitted(0.6)


def test_tight_classes_get_the_confidence_that_they_deserve(tight):
    chosen, gibbs = (tight.evaluate(episodes(0.6), method=way) for way in (None, pacoh.LastLayer()))
    assert chosen.pooled_calibration_error < 0.05 < 0.15 < gibbs.pooled_calibration_error
    assert chosen.log_density > gibbs.log_density
    assert "HeadMode(power=" in repr(tight)


def test_classes_that_overlap_keep_the_full_posterior():
    assert fitted(10.0).leading_fit.adaptation(None) == pacoh.LastLayer()


@pytest.mark.filterwarnings("ignore::pyro_pacoh.ReliabilityWarning")  # of their wider range
def test_validation_tasks_decide_if_there_are_any():
    assert (
        fitted(0.6, validation=episodes(10.0, 20)).leading_fit.adaptation(None) == pacoh.LastLayer()
    )


def test_the_choice_is_saved_and_a_file_without_one_keeps_the_full_posterior(tight, tmp_path):
    model = pacoh.BNN(nn.Linear(16, 3), weight_scale=0.1)
    tight.save(tmp_path / "prior")
    assert pacoh.load(tmp_path / "prior", model=model).leading_fit.adaptation(
        None
    ) == tight.leading_fit.adaptation(None)
    released = pacoh.load(FOLDER / "v1-images.pacoh")
    assert released.leading_fit.adaptation(None) == pacoh.LastLayer()


def test_pacmaml_lowers_its_power_for_classes_that_overlap():
    posterior = fitted(10.0, objective="pacmaml", steps=20)
    chosen, trained = (
        posterior.evaluate(episodes(10.0), method=way)
        for way in (None, posterior.leading_fit.objective.estimator)
    )
    # What remains is due to the learned mean, which overfits these few points at any power.
    assert chosen.pooled_calibration_error < trained.pooled_calibration_error / 2
    assert chosen.log_density > trained.log_density + 1


def test_pretraining_refuses_classes_that_are_numbered_at_random():
    with pytest.raises(pacoh.InputError, match="at chance"):
        fitted(0.6, objective="pretraining")
