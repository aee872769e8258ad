"""One mixture serves priors and members, and all that is said of it describes one distribution."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import pyro_pacoh as pacoh
from pyro_pacoh import likelihoods
from pyro_pacoh.api.hyper import public
from pyro_pacoh.fitting.folds import fold_of_each
from pyro_pacoh.posterior.posterior import Posterior, Stacking
from pyro_pacoh.posterior.support import Support
from pyro_pacoh.posterior.training import Training

X = [0.0, 2.0, 5.0]
CONTEXT = [1.0, 3.0], [2.0, 4.0]


@pytest.fixture(scope="module")
def tasks():
    rng, owner = np.random.default_rng(0), np.arange(10).repeat(6)
    x = np.tile(np.arange(6.0), 10)
    y = 1 + rng.poisson(np.exp(0.4 * rng.normal(size=10)[owner] + 0.2 * x))
    frame = pd.DataFrame({"id": owner, "x": x, "y": y})
    return pacoh.Tasks.from_frame(frame, task="id", x="x", y="y")


@pytest.fixture(scope="module")
def members(tasks):
    def fit(likelihood, method, **options):
        model = pacoh.Linear(likelihood, varying=())
        return pacoh.fit(model, tasks, method, seed=0, progress=False, **options)

    return {
        "line": fit(likelihoods.Gaussian(), "laplace"),
        "log": fit(likelihoods.LogNormal(), pacoh.SVGD(particles=3), steps=40),
        "count": fit(likelihoods.Poisson(), "map", steps=40),
    }


def mixture(members, support=Support(), **weights):  # noqa: B008
    fits = {name: members[name].leading_fit for name in weights}
    stacking = Stacking(pacoh.Auto(), {}, (), np.zeros(len(fits)))
    training = Training.of(members["line"].tasks)
    shares = np.array(list(weights.values()))
    return public(Posterior(fits, shares, training, support, stacking=stacking))


def test_members_mix_in_the_datas_units(members):
    mixed = mixture(members, line=0.3, log=0.7).adapt(*CONTEXT).predict(X)
    line, log = (members[name].adapt(*CONTEXT).predict(X) for name in ("line", "log"))
    mean = 0.3 * line.mean + 0.7 * log.mean
    squares = 0.3 * (line.stddev**2 + line.mean**2) + 0.7 * (log.stddev**2 + log.mean**2)
    np.testing.assert_allclose([mixed.mean, mixed.stddev**2], [mean, squares - mean**2])
    np.testing.assert_allclose(mixed.cdf(3.0), 0.3 * line.cdf(3.0) + 0.7 * log.cdf(3.0))
    densities = 0.3 * np.exp(line.log_prob(3.0)) + 0.7 * np.exp(log.log_prob(3.0))
    np.testing.assert_allclose(np.exp(mixed.log_prob(3.0)), densities)
    np.testing.assert_allclose(mixed.cdf(mixed.quantile(0.2)), 0.2, atol=1e-6)


@pytest.mark.parametrize("support", [Support(1.5, 4.5), Support(lower=2.0), Support(upper=0.0)])
def test_bounds_hold_in_moments_density_quantiles_and_draws(members, support):
    free = mixture(members, line=0.5, log=0.5).adapt().predict(X)
    bounded = mixture(members, support, line=0.5, log=0.5).adapt().predict(X)
    clipped = free.quantile((np.arange(4000) + 0.5) / 4000).clip(support.lower, support.upper)
    np.testing.assert_allclose(bounded.mean, clipped.mean(0), atol=2e-3)
    np.testing.assert_allclose(bounded.stddev, clipped.std(0), rtol=0.02, atol=0.03)
    np.testing.assert_allclose(bounded.quantile(0.100125), clipped[400], atol=1e-5)
    drawn = bounded.sample(4000, seed=0)
    assert np.all(np.abs(drawn.mean(0) - bounded.mean) <= 4 * bounded.stddev / 4000**0.5 + 1e-4)
    if np.isfinite(low := support.lower):
        np.testing.assert_allclose(np.exp(bounded.log_prob(low)), free.cdf(low), 1e-6)
        assert np.isneginf(bounded.log_prob(low - 0.1)).all()
    if np.isfinite(high := support.upper):
        np.testing.assert_allclose(np.exp(bounded.log_prob(high)), 1 - free.cdf(high), 1e-6)


@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (1, 6)])
def test_rounded_amounts_mix_with_counts(members, bounds):
    support, values = Support(*bounds, whole=True), np.arange(-30.0, 120)
    mixed = mixture(members, support, line=0.3, log=0.3, count=0.4).adapt(*CONTEXT).predict(X[1:])
    parts = {name: each.adapt(*CONTEXT).predict(X[1:]) for name, each in members.items()}
    below = np.array(
        [
            0.3 * (parts["line"].cdf(y + 0.5) + parts["log"].cdf(y + 0.5))
            + 0.4 * parts["count"].cdf(y)
            for y in values
        ]
    )
    below = np.select([values[:, None] < bounds[0], values[:, None] >= bounds[1]], [0, 1], below)
    masses = np.diff(below, axis=0, prepend=0)
    mean = values @ masses
    assert mixed.kind == "counts"
    np.testing.assert_allclose(mixed.mean, mean, 1e-3)
    np.testing.assert_allclose(mixed.stddev, np.sqrt(values**2 @ masses - mean**2), 5e-3)
    for y in (1, 3, 6):
        np.testing.assert_allclose(np.exp(mixed.log_prob(y)), masses[y + 30], 1e-3)
    assert np.array_equal(mixed.quantile(0.8), values[(below >= 0.8).argmax(0)])
    drawn = mixed.sample(2000, seed=0)[:, 0]
    assert stats.binomtest(int((drawn == 3).sum()), 2000, masses[33, 0]).pvalue > 1e-3


def test_a_member_that_cannot_take_a_context_has_no_say_in_that_task(members):
    known = pd.DataFrame({"id": ["a", "b"], "x": 1.0, "y": [0.0, 2.0]})
    asked, mixed = known.drop(columns="y"), mixture(members, line=0.3, log=0.7)
    found = mixed.predict(asked, known)
    pd.testing.assert_frame_equal(found[:1], members["line"].predict(asked[:1], known[:1]))
    pd.testing.assert_frame_equal(found[1:], mixed.predict(asked[1:], known[1:]))
    spare = mixture(members, line=0.0, log=1.0).predict(asked, known)
    pd.testing.assert_frame_equal(spare[:1], found[:1])
    with pytest.raises(pacoh.InputError, match="positive"):
        mixture(members, log=1.0).predict(asked, known)


def test_evidence_and_shift_are_the_mixtures(members, tasks):
    mixed = mixture(members, line=0.3, log=0.7)
    own = [members[name].log_evidence(tasks, 0) for name in ("line", "log")]
    expected = logsumexp(own, 0, b=np.array([[0.3], [0.7]]))
    rows = mixed.evidence(tasks).log_evidence
    unit = tasks.sizes * mixed.model.data.scaling.y_scale.log().item()
    np.testing.assert_allclose(logsumexp(rows, 0) - np.log(len(rows)) - unit, expected)
    shift = mixed.with_reference(folds=2).check_shift(tasks, level=0.2)
    np.testing.assert_allclose(shift["log_evidence"], expected)


def test_leaving_tasks_out_of_a_mixture_repeats_the_whole_fit(tasks):
    auto = pacoh.Auto(members=["mixed"], target="real")
    found = pacoh.fit(auto, tasks, seed=0, progress=False).loo().per_task["elpd"]
    is_out = fold_of_each(len(tasks), 3, 0) == 1
    refit = pacoh.fit(auto, tasks[~is_out], seed=0, progress=False)
    np.testing.assert_allclose(found[is_out], refit.log_evidence(tasks[is_out], 0))


def test_a_members_parameters_stand_under_its_name(members, tasks):
    mixed = mixture(members, line=0.3, log=0.7)
    for name in ("line", "log"):
        own = members[name].summary()
        assert np.allclose(mixed.summary().loc[f"{name}." + own.index, "mean"], own["mean"])
        assert {f"{name}.{site}" for site in members[name].sample(5)} < set(mixed.sample(5))
        assert any(site.startswith(f"{name}.") for site in mixed.adapt(*CONTEXT).sample(5))
    data = mixed.to_arviz(draws=300)
    assert data.posterior["line.likelihood.noise"].shape == (1, 300)
    assert data.posterior["log.likelihood.sigma"].shape == (3,)  # particles are not repeated
    assert data.posterior["log.chosen"].mean() == pytest.approx(0.7, abs=4 * (0.21 / 300) ** 0.5)
    terms = data.log_likelihood["log_evidence"].to_numpy()[0]
    np.testing.assert_allclose(
        logsumexp(terms, 0) - np.log(300), mixed.log_evidence(tasks, 0), atol=0.4
    )
    is_log = data.posterior["log.chosen"].to_numpy()[0] > 0
    assert (data.posterior_predictive["y"].to_numpy()[0, is_log] > 0).all()
    assert mixed.adapt(*CONTEXT).to_arviz(draws=50).posterior_predictive["y"].shape == (1, 50, 2)
