"""Each likelihood given f, against SciPy and algebra."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

from pyro_pacoh import likelihoods as lk
from pyro_pacoh.likelihoods.compound import compound
from pyro_pacoh.likelihoods.tails import log_tail
from pyro_pacoh.runtime import distributions
from pyro_pacoh.runtime.isolation import isolated

F, ZEROS = 0.4, {"zero_logit": -0.3, "zero_slope": 0.7}
MU, P = np.exp(F), special.expit(F)


def tensors(*parts):
    def one(part):
        return torch.tensor(part, dtype=torch.float64)

    return [{k: one(v) for k, v in p.items()} if isinstance(p, dict) else one(p) for p in parts]


# A likelihood, its values, SciPy's distribution at f = F, and targets out into both tails.
PLAIN = {
    "gaussian": (lk.Gaussian(), {"noise": 0.3, "stderr": 0.4}, stats.norm(F, 0.5), [-9, 0.3, 12]),
    "log": (
        lk.Gaussian(warp=lk.Log()),
        {"noise": 0.3},
        stats.lognorm(0.3, scale=MU),
        [0.01, 1.5, 90],
    ),
    "student": (
        lk.StudentT(),
        {"noise": 0.3, "stderr": 0.4, "df_above_2": 1.5},
        stats.t(3.5, F, 0.5),
        [-50, 0.1, 0.41, 1.3, 200],
    ),
    "poisson": (lk.Poisson(), {"exposure": 3.0}, stats.poisson(3 * MU), [0, 4, 5, 60]),
    "large": (lk.Poisson(), {"exposure": 100.0}, stats.poisson(100 * MU), [20, 148, 150, 400]),
    "negative": (
        lk.NegativeBinomial(),
        {"exposure": 3.0, "concentration": 2.5},
        stats.nbinom(2.5, 2.5 / (2.5 + 3 * MU)),
        [0, 4, 200],
    ),
    "binomial": (lk.Binomial(), {"trials": 40.0}, stats.binom(40, P), [0, 23, 24, 39]),
    "gamma": (lk.Gamma(), {"concentration": 2.5}, stats.gamma(2.5, 0, MU / 2.5), [1e-3, 1.5, 40]),
    "lognormal": (lk.LogNormal(), {"sigma": 0.6}, stats.lognorm(0.6, scale=MU), [0.01, 2, 90]),
    "beta": (
        lk.Beta(),
        {"concentration": 6.0, "zero_cutpoint": -80.0, "one_cutpoint": 80.0},
        stats.beta(6 * P, 6 * (1 - P)),
        [0.01, 0.6, 0.999],
    ),
}
# A likelihood, its values, and the upper end of the targets that matter.
MIXED = {
    "inflated": (lk.ZeroInflated(lk.Poisson()), ZEROS | {"exposure": 2.0}, 60),
    "inflated-binomial": (lk.ZeroInflated(lk.Binomial()), ZEROS | {"trials": 7.0}, 7),
    "hurdle": (lk.Hurdle(), ZEROS | {"concentration": 2.0}, 150),
    "hurdle-gamma": (lk.Hurdle(lk.Gamma()), ZEROS | {"concentration": 2.0}, np.inf),
    "hurdle-lognormal": (lk.Hurdle(lk.LogNormal()), ZEROS | {"sigma": 0.5}, np.inf),
    "beta": (lk.Beta(), {"concentration": 6.0, "zero_cutpoint": -1.0, "one_cutpoint": 1.5}, 1),
    "scores": (lk.Ordinal((0, 2, 5, 6)), {"gap_1": 1.0, "gap_2": 0.5}, 6),
}


@pytest.mark.parametrize("name", PLAIN)
def test_density_and_censored_tails_equal_scipys(name):
    likelihood, values, truth, y = PLAIN[name]
    density = truth.logpmf if hasattr(truth, "logpmf") else truth.logpdf
    for side, expected in [(-1.0, truth.logcdf), (0.0, density), (1.0, truth.logsf)]:
        found = likelihood.log_prob(*tensors(values | {"censored": side}, F, y))
        np.testing.assert_allclose(found, expected(y), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", [*PLAIN, "hurdle", "hurdle-gamma"])
def test_censored_tails_have_the_right_gradients(name):
    likelihood, values, *_, y = PLAIN.get(name) or (*MIXED[name], [0, 1, 9])
    values, f, y = tensors(values, F, y)
    learned = [key for key in values if key not in ("trials", "exposure", "stderr")]
    sides = torch.tensor([[-1.0], [0.0], [1.0]])

    def log_prob(f, *given):
        own = values | dict(zip(learned, given, strict=True)) | {"censored": sides}
        return likelihood.log_prob(own, f, y)

    leaves = [each.requires_grad_() for each in (f, *map(values.get, learned))]
    assert torch.autograd.gradcheck(log_prob, leaves, eps=1e-3, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", MIXED)
def test_mass_moments_cdf_tails_and_draws_agree(name):
    likelihood, values, top = MIXED[name]
    fn = likelihood.distribution(*tensors(values, F))

    def integral(function, end):
        def term(y):
            return function(y) * fn.log_prob(*tensors(float(y))).exp().item()

        if fn.support.is_discrete:
            return sum(map(term, range(int(end) + 1)))
        return integrate.quad(term, 0, end)[0] + sum(term(a) for a in fn.support.atoms if a <= end)

    assert integral(lambda y: 1, top) == pytest.approx(1)
    assert integral(lambda y: y, top) == pytest.approx(fn.mean)
    assert integral(lambda y: y**2, top) == pytest.approx(fn.variance + fn.mean**2)
    with isolated(0):
        draws = fn.sample((20_000,))
    for y in tensors(0.0, 0.7, min(top, 3.0)):
        below = integral(lambda y: 1, y.item())
        assert distributions.cdf(fn, y) == pytest.approx(below)
        tails = log_tail(fn, y, torch.tensor([False, True])).exp()
        np.testing.assert_allclose(tails, [below, 1 - below], atol=1e-6)
        assert (draws <= y).double().mean() == pytest.approx(below, abs=4 * 0.5 / 20_000**0.5)


def test_zeros_are_added_to_a_count_and_replaced_in_a_hurdle():
    y, zero = np.arange(6.0), special.expit(-0.3 - 0.7 * (F + np.log(2)))
    given, counts = tensors(ZEROS | {"exposure": 2.0}, F, y), stats.poisson(2 * MU)
    inflated = zero * (y == 0) + (1 - zero) * counts.pmf(y)
    hurdle = np.where(y == 0, zero, (1 - zero) * counts.pmf(y) / counts.sf(0))
    np.testing.assert_allclose(lk.ZeroInflated(lk.Poisson()).log_prob(*given).exp(), inflated)
    np.testing.assert_allclose(lk.Hurdle(lk.Poisson()).log_prob(*given).exp(), hurdle)


def test_ordinal_is_the_cumulative_logit_and_an_unknown_score_is_either_neighbour():
    likelihood, values, _ = MIXED["scores"]
    shares = np.diff(special.expit(np.array([-np.inf, -1.0, 0.0, 0.5, np.inf]) - F))
    found = likelihood.log_prob(*tensors(values, F, [0, 2, 5, 6, 3, -1, 9])).exp()
    np.testing.assert_allclose(found, [*shares, shares[1] + shares[2], shares[0], shares[3]])
    classes = lk.Ordinal(classes=4).distribution(*tensors(values, F))
    np.testing.assert_allclose(classes.probs, shares)


@pytest.mark.parametrize("name", ["poisson", "negative", "binomial", "scores"])
def test_the_expected_derivatives_equal_those_of_autograd(name):
    likelihood, values = (PLAIN | MIXED)[name][:2]
    values, y, mean, variance = tensors(values, [0, 2, 6], [-1.0, 0.3, 2.0], [0.5, 1e-3, 0.2])
    z = torch.linspace(-8, 8, 2001, dtype=torch.float64)[:, None]
    f, weights = (mean + variance.sqrt() * z).requires_grad_(), (-z.square() / 2).softmax(0)
    (slope,) = torch.autograd.grad(likelihood.log_prob(values, f, y).sum(), f, create_graph=True)
    (second,) = torch.autograd.grad(slope.sum(), f)
    expected = (weights * slope).sum(0), -(weights * second).sum(0)
    found = likelihood.expectation(values, y, mean, variance)
    torch.testing.assert_close(found[1:], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["binomial", "gamma", "hurdle", "hurdle-lognormal", "beta"])
@pytest.mark.parametrize("sd", [0.05, 1.5])
def test_the_average_over_an_uncertain_f_equals_a_fine_sum(name, sd):
    likelihood, values = (PLAIN | MIXED)[name][:2]
    targets = {"beta": [0, 1e-3, 0.7, 1], "gamma": [0.01, 1, 30]}.get(name, [0, 1, 7, 30])
    values, y, mean, variance = tensors(values, targets, [F] * len(targets), [sd**2] * len(targets))
    z = torch.linspace(-8, 8, 4001, dtype=torch.float64)[:, None]
    weights, given = (-z.square() / 2).softmax(0), likelihood.distribution(values, F + sd * z)
    fn = compound(likelihood, values, mean, variance)
    density = (weights * given.log_prob(y).exp()).sum(0)
    np.testing.assert_allclose(fn.log_prob(y), density.log(), atol=5e-3)
    np.testing.assert_allclose(fn.cdf(y), (weights * distributions.cdf(given, y)).sum(0), atol=1e-3)
