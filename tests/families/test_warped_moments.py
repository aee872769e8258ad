"""Moments by nested quadrature, against simulation."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from pyro_pacoh import likelihoods
from pyro_pacoh.likelihoods.compound import compound
from pyro_pacoh.likelihoods.warps import Warped, _warped_moments


def test_the_moments_of_warped_student_noise_about_an_uncertain_function():
    likelihood = likelihoods.StudentT(warp=likelihoods.Skew())
    given = {"noise": 0.3, "df_above_2": 6.0, "skew": 0.5, "skew_centre": 0.2, "skew_width": 0.7}
    values = {name: torch.tensor([value], dtype=torch.float64) for name, value in given.items()}
    mean, variance = values["skew"], values["skew_width"]
    fn = likelihood.to_targets(values, compound(likelihood, values, mean, variance))
    rng = np.random.default_rng(0)
    f = rng.normal(0.5, 0.7**0.5, 400_000) + 0.3 * rng.standard_t(8, 400_000)
    y = likelihood.warp.to_targets(values)(torch.tensor(f)).numpy()
    assert fn.mean.item() == pytest.approx(y.mean(), abs=4 * stats.sem(y))
    assert fn.variance.item() == pytest.approx(y.var(), abs=4 * stats.sem((y - y.mean()) ** 2))


@pytest.mark.parametrize("df", [None, 2.5, 9.0])
def test_the_mean_under_a_skew_is_that_of_any_warp_on_the_same_grid(df):
    loc, scale = torch.tensor([[-3.0, 0.1, 2.0], [0.01, 1.0, 5.0]], dtype=torch.float64)
    values = dict(
        zip(("skew", "skew_centre", "skew_width"), (loc, loc.flip(0), scale), strict=True)
    )
    base = dist.StudentT(df, loc, scale) if df else dist.Normal(loc, scale)
    to_targets = likelihoods.Skew().to_targets(values)
    plain, _ = _warped_moments(base, to_targets)
    torch.testing.assert_close(Warped(base, to_targets).mean, plain, rtol=1e-12, atol=1e-12)
