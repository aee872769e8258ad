import math

import numpy as np
import pytest
from scipy.special import logsumexp

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.arviz.compat import arviz
from tests import conjugate
from tests.diagnostics import support

# With 8,000 draws the Monte Carlo error of one task's figure is about 0.01.
DRAWS, TOLERANCE = 8000, 0.05


@pytest.mark.parametrize("lam", [20.0, math.inf])
def test_it_agrees_with_the_exact_refit_without_each_task(tasks, lam):
    posterior = support.fit(tasks, "vi", steps=300, lam=lam)
    result, exact = posterior.loo(draws=DRAWS), support.left_out(tasks, lam)
    assert np.abs(result.per_task["elpd"] - exact).max() < TOLERANCE
    assert not result.unreliable
    # Neither the training fit nor a formula without the weights would pass.
    terms = posterior.to_arviz(draws=2000).log_likelihood["log_evidence"].values[0]
    assert np.abs(logsumexp(terms, 0) - math.log(2000) - exact).max() > TOLERANCE
    if lam < math.inf:
        assert np.abs(math.log(2000) - logsumexp(-terms, 0) - exact).max() > 5 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("lam", [6.0, math.inf])
def test_on_the_hand_written_model_it_agrees_with_real_refits(lam):
    tasks = conjugate.tasks([5] * 6)
    result = support.fit(tasks, "vi", conjugate.model(), steps=300, lam=lam).loo(draws=DRAWS)
    for i, (x, y) in enumerate(tasks):
        refit = support.fit(tasks[np.arange(6) != i], "vi", steps=400, lam=lam * 5 / 6)
        phis = refit.chains[0].sample(DRAWS, seed=0)
        terms = refit.evidence(pacoh.Tasks.from_arrays([(x, y)]), phis=phis).log_evidence
        expected = logsumexp(terms) - math.log(DRAWS)
        # A refit by mean-field VI has an error of its own, since it drops a correlation.
        assert result.per_task["elpd"].iloc[i] == pytest.approx(expected, abs=3 * TOLERANCE)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")
def test_six_tasks_of_five_points_give_six_labelled_entries(named):
    result = named.loo(draws=200)
    assert list(result.per_task.index) == list(named.tasks.labels)
    assert result.elpd == pytest.approx(result.per_task["elpd"].sum())
    assert "6 tasks" in repr(result)


def test_a_task_that_dominates_the_fit_is_named():
    pairs = [tuple(task) for task in conjugate.tasks([10, 10])]
    pairs.append(tuple(conjugate.tasks([10], center=(6, 6))[0]))
    posterior = support.fit(pacoh.Tasks.from_arrays(pairs, labels=list("abc")), "vi")
    with pytest.warns(pacoh.PacohWarning, match="'c'.*cross_validate"):
        assert "c" in posterior.loo().unreliable


def test_too_few_draws_or_no_density_point_to_cross_validation(by_svgd, tasks):
    with pytest.raises(pacoh.ModelError, match=r"has 16.*cross_validate"):
        by_svgd.loo()
    with pytest.raises(pacoh.ModelError, match=r"no density.*cross_validate"):
        support.fit(tasks, None, conjugate.model(), objective="reptile", steps=1).loo()


@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning", "ignore:Estimated shape")
@pytest.mark.parametrize("draws", [50, 4000])
def test_the_limit_for_k_is_arvizs(by_vi, draws):
    theirs = arviz().loo(by_vi.to_arviz(draws=draws, latents=False), pointwise=True)
    result = by_vi.loo(draws=draws)
    assert result.highest_k == pytest.approx(theirs.good_k)
    assert len(result.unreliable) == (result.per_task["pareto_k"] > theirs.good_k).sum()
