"""What `to_arviz` and `summary` show a modeller first."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.arviz.compat import arviz
from tests import conjugate
from tests.diagnostics import support

pytestmark = pytest.mark.filterwarnings("ignore:The spread")


@pytest.mark.parametrize("model", [support.model(), conjugate.model()])
def test_each_tasks_latents_follow_its_gibbs_posterior_under_each_prior(model):
    tasks = conjugate.tasks([3, 40, 5, 12])
    tasks = pacoh.Tasks.from_arrays(dict(zip("dcba", map(tuple, tasks), strict=True)))
    drawn = support.fit(tasks, "vi", model, steps=30).to_arviz(draws=300).posterior
    assert drawn["w"].dims[:3] == ("chain", "draw", "task")
    for task in tasks:
        exact = [conjugate.gibbs_posterior(center, *task) for center in drawn["center"].values[0]]
        offsets = drawn["w"].sel(task=task.label).values[0] - [mean for mean, _ in exact]
        scores = offsets / np.sqrt(np.diag(exact[0][1]))
        assert np.abs(scores.mean(0)).max() < 4 / np.sqrt(300)
        assert np.abs(scores.std(0) - 1).max() < 4 / np.sqrt(600)


@pytest.mark.parametrize("model", [pacoh.Linear(), pacoh.GP(), pacoh.BNN()])
def test_the_posterior_predictive_of_a_task_is_its_prediction_at_its_own_rows(model):
    """With each task's own noise level, too."""
    tasks = pacoh.datasets.Sinusoid().tasks(3, 6)
    posterior = pacoh.fit(model, tasks, "vi", steps=5, seed=0, progress=False)
    narrow = posterior.chains[0].state.parameters - torch.tensor([[0.0], [20.0]])
    chain = replace(
        posterior.chains[0], state=posterior.chains[0].state._replace(parameters=narrow)
    )
    posterior = posterior.with_fits(chains=(chain,), priors=chain.draw(1)[0])
    drawn = posterior.to_arviz(draws=600).posterior_predictive["y"].values[0].reshape(600, 3, 6)
    for i, (x, y) in enumerate(tasks):
        shares = (drawn[:, i, None] < posterior.adapt(x, y).predict(x).quantile([0.1, 0.7])).mean(0)
        assert np.abs(shares - [[0.1], [0.7]]).max() < 4.5 * np.sqrt(0.21 / 600)


@pytest.mark.parametrize("model", [pacoh.GP(), pacoh.BNN()])
def test_networks_lead_with_quantities_in_the_datas_units(model):
    tasks = pacoh.datasets.grouped_table("sleepstudy")
    posterior = pacoh.fit(model, tasks, steps=100, seed=0, progress=False)
    data = posterior.to_arviz(draws=8)
    drawn = data.posterior
    assert list(drawn.data_vars)[:3] == ["prior_mean", "prior_sd", "noise_sd"]
    assert len(arviz().summary(data, kind="stats")) < 80
    assert all(drawn[name].shape[2:] == phi.shape[1:] for name, phi in posterior.phis.items())
    assert 10 < drawn["noise_sd"].mean() < 40  # lme4 finds 25.6
    on_day_4 = tasks.y.view(18, 10)[:, 3:6].mean(1).numpy()
    assert np.abs(drawn["task_function"].mean(("chain", "draw")) - on_day_4).mean() < 12
    assert "standardised inputs and targets" in repr(posterior.summary())


def test_a_spread_that_diagnose_finds_too_small_comes_with_that_caveat(tasks):
    posterior = support.fit(tasks, "vi", steps=10)
    share = f"{posterior.diagnose(refit=False)['collapse'].value:.0%}"
    with pytest.warns(pacoh.PacohWarning, match="understates the uncertainty"):
        data = posterior.to_arviz(draws=2)
    assert share in data.posterior.attrs["spread"]
    assert share in repr(posterior.summary())


def test_a_sound_fit_in_the_datas_units_has_no_caveat(by_vi):
    assert by_vi.summary().attrs["notes"] == []
    assert "w" not in by_vi.to_arviz(draws=2, latents=False).posterior
