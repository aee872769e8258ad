import math

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import kstest

import pyro_pacoh as pacoh
from tests import conjugate
from tests.diagnostics import support


@pytest.fixture(scope="module")
def referenced(by_svgd):
    return by_svgd.with_reference(conjugate.tasks([3] * 300 + [20] * 700, seed=1))


def test_the_p_value_is_the_rank_of_the_exact_evidence(by_svgd):
    reference, new = conjugate.tasks([4] * 30, seed=1), conjugate.tasks([4] * 5, seed=2)
    centers = by_svgd.phis["center"].numpy()

    def scores(tasks):
        terms = [[conjugate.log_evidence(center, *task) for center in centers] for task in tasks]
        return logsumexp(terms, 1) - math.log(len(centers))

    table = by_svgd.with_reference(reference).check_shift(new)
    assert np.allclose(table["log_evidence"], scores(new))
    assert np.allclose(
        table["p_value"], (1 + (scores(reference) <= scores(new)[:, None]).sum(1)) / 31
    )
    assert not by_svgd.has_reference


@pytest.mark.parametrize(
    ("size", "used", "references"), [(2, 2, 1000), (18, 16, 700), (50, 20, 700)]
)
def test_p_values_are_uniform_at_any_size(referenced, size, used, references):
    table = referenced.check_shift(conjugate.tasks([size] * 100, seed=size))
    assert set(table["points"]) == {used}
    assert set(table["references"]) == {references}
    assert kstest(table["p_value"], "uniform").pvalue > 0.001


def test_another_environment_is_flagged_and_an_empty_context_is_not_judged(referenced):
    other = conjugate.tasks([8] * 20, center=(-3, 3), seed=3).split_points([0] + [8] * 19)
    flags = referenced.check_shift(other)["shifted"]
    assert flags.isna().tolist() == [True] + [False] * 19
    assert flags[1:].all()


def test_too_few_references_are_said_to_be_so(by_svgd):
    posterior = by_svgd.with_reference(conjugate.tasks([5] * 18, seed=1))
    far = conjugate.tasks([5], center=(9, 9))
    with pytest.warns(pacoh.PacohWarning, match="18 reference tasks.*takes 19"):
        assert posterior.check_shift(far)["shifted"].isna().all()
    assert posterior.check_shift(far, level=0.1)["shifted"].all()
    with pytest.raises(pacoh.InputError, match="with_reference"):
        by_svgd.check_shift(far)
    with pytest.raises(pacoh.InputError, match="level"):
        posterior.check_shift(far, level=5)


def test_cross_validated_references_are_saved_with_the_prior(table, tmp_path):
    tasks = pacoh.Tasks.from_frame(table, task="who", x="day", y="level <mg/l>")
    posterior = support.fit(tasks, chosen=pacoh.Linear(), steps=20).with_reference(
        by="day", folds=2
    )
    posterior.save(tmp_path / "prior.pacoh")
    result = pacoh.load(tmp_path / "prior.pacoh").check_shift(tasks, level=0.2)
    assert result.equals(posterior.check_shift(tasks, level=0.2))
    assert list(result.index) == list(tasks.labels)
    assert set(result["references"]) == {6}


@pytest.mark.slow
def test_sinusoids_against_cosines():
    sines, cosines = pacoh.datasets.Sinusoid(), pacoh.datasets.Sinusoid(cosine=True)
    posterior = pacoh.fit(pacoh.GP(), sines.tasks(), seed=0, progress=False)
    posterior = posterior.with_reference(sines.tasks(1000, seed=1))
    assert 0.03 <= posterior.check_shift(sines.tasks(5000, seed=2))["shifted"].mean() <= 0.07
    assert posterior.check_shift(cosines.tasks(1000, seed=3))["shifted"].mean() > 0.9


def test_tasks_that_were_fitted_are_no_reference(by_svgd, tasks):
    with pytest.warns(pacoh.PacohWarning, match="has seen"):
        by_svgd.with_reference(tasks[1::2])
