"""Diagnostics of fits that are not PACOH by a gradient method."""

import pytest

import pyro_pacoh as pacoh
from tests import conjugate

TASKS = conjugate.tasks([4] * 6)
QUICK = {"steps": 2, "seed": 0, "progress": False}


def test_a_nuts_fit_can_be_repeated_in_folds():
    posterior = pacoh.fit(pacoh.Linear(), TASKS, pacoh.NUTS(max_tree_depth=1), chains=1, **QUICK)
    assert posterior.with_reference(folds=2).has_reference


@pytest.mark.parametrize("objective", ["pacmaml", "maml"])
def test_a_term_that_is_no_evidence_is_not_offered_as_one(objective):
    posterior = pacoh.fit(pacoh.Linear(), TASKS, "vi", objective=objective, context_size=2, **QUICK)
    with pytest.raises(pacoh.ModelError, match="cross_validate"):
        posterior.loo()
    assert not hasattr(posterior.to_arviz(draws=5), "log_likelihood")
