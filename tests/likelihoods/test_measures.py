"""Likelihoods and measures in the ready models: evidence, predictions, scores and refusals."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, GP, Linear, PacohError
from pyro_pacoh import likelihoods as lk
from pyro_pacoh.model.hypotheses import Hypotheses
from pyro_pacoh.runtime.isolation import isolated
from tests.likelihoods.tables import GRADES, table, tasks_of, unfitted

NOISY = lk.Gaussian(0.7, 0.1)
SMALL = pacoh.MLP((3,), waves=1)
# A likelihood, a target, and how it was measured.
CASES = {
    "censored": (NOISY, "real", {"censored": "limit", "weights": "w"}),
    "stderr": (NOISY, "real", {"stderr": "se", "weights": "w"}),
    "weights": (NOISY, "real", {"weights": "w"}),
    "student": (lk.StudentT(0.7, 0.1), "real", {"censored": "limit", "stderr": "se"}),
    "exposure": (lk.Poisson(), "count", {"exposure": "years", "censored": "limit"}),
    "binomial": (lk.Binomial(), "successes", {"trials": "size", "weights": "w"}),
    "inflated": (lk.ZeroInflated(), "count", {"exposure": "years"}),
    "hurdle": (lk.Hurdle(lk.Poisson()), "count", {"exposure": "years"}),
    "gamma": (lk.Gamma(2.0), "amount", {"censored": "limit"}),
    "spent": (lk.Hurdle(lk.LogNormal(0.8)), "spent", {}),
    "beta": (lk.Beta(4.0), "share", {}),
    "ordinal": (lk.Ordinal(), "grade", {"weights": "w"}),
    "scores": (lk.Ordinal((0, 2, 5, 6)), "score", {}),
}
FAMILIES = {
    "Linear": lambda likelihood: Linear(likelihood, scale=0.5, spread=0),
    "GP": lambda likelihood: GP.plain(
        pacoh.means.Linear(), pacoh.kernels.SquaredExponential(amplitude=0.5), likelihood=likelihood
    ),
    "BNN": lambda likelihood: BNN(SMALL, likelihood),
}
PAIRS = [("Linear", case) for case in CASES]
PAIRS += [("GP", case) for case in ("censored", "stderr", "binomial", "beta")]
PAIRS += [
    ("BNN", case) for case in ("censored", "stderr", "weights", "exposure", "spent", "scores")
]
DRAWS = 20_000


def prepared(family, case, sizes=(1, 2, 4)):
    likelihood, target, measures = CASES[case]
    frame = table(sizes)
    tasks = tasks_of(frame, target, **measures)
    return unfitted(FAMILIES[family](likelihood), tasks), tasks, frame


@pytest.mark.parametrize(("family", "case"), PAIRS)
def test_the_evidence_lies_at_or_just_below_that_of_the_pyro_model(family, case):
    posterior, tasks, _ = prepared(family, case)
    model, phi = posterior.model, {name: value[0] for name, value in posterior.phis.items()}
    batch, plain = model.data.batch(tasks), Hypotheses(model)
    with isolated(0), torch.no_grad():
        log_weights = 0.7 * plain.score(phi, model.hypotheses.draw(phi, batch, DRAWS), batch)[1]
        evidence = pacoh.LastLayer(200) if family == "BNN" else model.default_solver()
        found = evidence.estimate(model, phi, batch, torch.full_like(batch.sizes, 0.7))
    error = (
        log_weights.softmax(-1).square().sum(-1) - 1 / DRAWS + 1 / found.sample_size / 50
    ).sqrt()
    gap = log_weights.logsumexp(-1) - math.log(DRAWS) - found.log_evidence
    assert error.max() < 0.05
    assert torch.all((-4 * error < gap) & (gap < 4 * error + 0.02 * batch.sizes)), gap


@pytest.mark.parametrize(
    ("family", "case"), [p for p in PAIRS if p[1] not in ("ordinal", "weights")]
)
def test_draws_moments_and_quantiles_describe_one_distribution(family, case):
    posterior, _, frame = prepared(family, case, (4, 4))
    query = frame[4:].drop(columns=[CASES[case][1], "id"])
    prediction = posterior.adapt(frame[:4]).predict(query)
    draws = prediction.sample(DRAWS, seed=0)
    squares = (draws - prediction.mean) ** 2
    assert np.all(abs(draws.mean(0) - prediction.mean) < 4.5 * stats.sem(draws))
    assert np.all(abs(squares.mean(0) - prediction.stddev**2) < 4.5 * stats.sem(squares))
    for level in (0.02, 0.7):
        at, error = prediction.quantile(level), 4.5 * (level * (1 - level) / DRAWS) ** 0.5
        assert np.all(
            ((draws < at).mean(0) < level + error) & ((draws <= at).mean(0) > level - error)
        )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("case", ["weights", "binomial"])
def test_a_weight_equals_repeating_the_row(family, case):
    posterior, tasks, frame = prepared(family, case, (3, 4))
    _, target, measures = CASES[case]
    repeated = tasks_of(frame.loc[frame.index.repeat(frame["w"])].assign(w=1), target, **measures)
    found, expected = (posterior.evidence(each).log_evidence for each in (tasks, repeated))
    np.testing.assert_allclose(found, expected, atol=5e-3)
    scores, same = (posterior.evaluate(pacoh.Episodes(tasks, each)) for each in (tasks, repeated))
    for name in ("rmse", "log_density"):
        assert scores[name] == pytest.approx(same[name])


def test_a_prediction_follows_the_querys_exposure_trials_and_stderr():
    def predicted(case, **column):
        posterior, _, frame = prepared("Linear", case)
        return posterior.adapt(frame[3:]).predict(pd.DataFrame({"x": 0.3} | column))

    rates = predicted("exposure", years=[1.0, 8.0]).mean
    assert rates[1] == pytest.approx(8 * rates[0])
    successes = predicted("binomial", size=[1, 20])
    assert successes.mean[1] == pytest.approx(20 * successes.mean[0])
    assert successes.quantile(1 - 1e-9).tolist() == [1, 20]
    variances = predicted("stderr", se=[0.0, 7.0]).stddev ** 2
    assert variances[1] - variances[0] == pytest.approx(49)


@pytest.mark.parametrize(
    ("family", "case"), [("Linear", "censored"), ("BNN", "censored"), ("Linear", "gamma")]
)
def test_a_censored_row_is_scored_by_its_tail(family, case):
    posterior, tasks, frame = prepared(family, case, (4, 4))
    target, side = frame[CASES[case][1]].to_numpy(), frame["limit"].to_numpy()
    prediction = posterior.adapt_many(tasks).predict(tasks)
    below, step = prediction.cdf(target), 1e-5 * target
    density = (prediction.cdf(target + step) - prediction.cdf(target - step)) / (2 * step)
    expected = np.log(np.select([side < 0, side > 0], [below, 1 - below], density))
    np.testing.assert_allclose(prediction.log_prob(target), expected, atol=1e-3)

    scores = posterior.evaluate(pacoh.Episodes(tasks, tasks)).per_task
    weights = frame["w"].to_numpy() if case == "censored" else np.ones(8)
    first, squares = slice(4), (prediction.mean - target) ** 2
    log_density = np.average(expected[first], weights=weights[first])
    assert scores["log_density"].iloc[0] == pytest.approx(log_density, abs=1e-3)
    exact = (weights * (side == 0))[first]
    assert scores["rmse"].iloc[0] ** 2 == pytest.approx(np.average(squares[first], weights=exact))


def test_a_context_of_limits_alone_keeps_the_posteriors_width():
    frame = table((4, 4))
    limits = frame[:4].assign(limit=1, real=frame["real"].mean())
    model = FAMILIES["Linear"](lk.Gaussian(0.05, 0))
    posterior = unfitted(model, tasks_of(frame, "real", censored="limit"))
    drawn = posterior.adapt(limits, method=pacoh.PriorSampling(100_000))
    assert drawn.gibbs.groups[0].log_weights.exp().square().sum() < 1e-4
    ours, truth = (task.predict([0.0]) for task in (posterior.adapt(limits), drawn))
    assert ours.mean == pytest.approx(truth.mean, abs=0.1 * truth.stddev[0])
    assert ours.stddev == pytest.approx(truth.stddev, rel=0.15)


def test_a_zero_amount_has_a_probability_that_no_unit_changes():
    found = []
    for unit in (1, 1000):
        frame = table((4, 4)).assign(spent=lambda rows, unit=unit: unit * rows["spent"])
        posterior = unfitted(Linear(lk.Hurdle(lk.Gamma())), tasks_of(frame, "spent"))
        prediction = posterior.adapt(frame[:4]).predict([0.0])
        assert prediction.log_prob(0.0) == pytest.approx(np.log(prediction.cdf(0.0)))
        assert prediction.interval()[0] == 0
        found.append(prediction.log_prob(0.0))
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize("model", [Linear(), GP(), BNN(SMALL)])
@pytest.mark.parametrize(
    ("target", "measures", "expected"),
    [
        ("successes", {"trials": "size"}, lk.Binomial(overdispersed=True)),
        ("count", {"exposure": "years"}, lk.NegativeBinomial()),
        ("grade", {}, lk.Ordinal(classes=4)),
    ],
)
def test_the_default_likelihood_follows_the_table(model, target, measures, expected):
    assert model.bind(tasks_of(table((20, 20)), target, **measures)).likelihood == expected


def test_the_default_gives_up_its_warp_for_standard_errors():
    assert GP().bind(tasks_of(table(), "real", stderr="se")).likelihood == lk.Gaussian()


@pytest.mark.parametrize("model", [Linear(), BNN(SMALL)])
def test_ordered_classes_keep_their_order_through_a_file(model, tmp_path):
    frame = table((12, 12))
    posterior = unfitted(model, tasks_of(frame, "grade"))
    posterior.save(tmp_path / "grades.pacoh")
    tasks = [each.adapt(frame[:12]) for each in (posterior, pacoh.load(tmp_path / "grades.pacoh"))]
    before, after = (task.predict([0.0]) for task in tasks)
    assert list(after.classes) == GRADES
    np.testing.assert_allclose(after.probabilities, before.probabilities)
    ends = [posterior.adapt(frame[:12].assign(grade=grade)).predict([0.0]) for grade in GRADES]
    assert np.all(np.diff([end.probabilities[0].cumsum()[:-1] for end in ends], axis=0) < 0)


@pytest.mark.parametrize("case", ["censored", "binomial", "inflated", "spent", "beta", "scores"])
def test_a_saved_prior_keeps_its_likelihood_and_measures(case, tmp_path):
    posterior, tasks, _ = prepared("Linear", case)
    posterior.without_tasks().save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh")
    before, after = (each.adapt_many(tasks).predict(tasks) for each in (posterior, loaded))
    assert loaded.model.likelihood == posterior.model.likelihood
    np.testing.assert_allclose(after.log_prob(tasks.y), before.log_prob(tasks.y))


def test_scores_come_from_the_training_tasks_and_a_context_may_hold_others():
    frame = table((12, 12))
    posterior = unfitted(Linear(lk.Ordinal()), tasks_of(frame, "score"))
    assert posterior.model.likelihood.scores == (0, 2, 5, 6)
    means = [posterior.adapt([0.0] * 3, [y] * 3).predict([0.0]).mean[0] for y in (0, 1, 3, 6, 9)]
    assert means[0] < means[1] < means[2] < means[3] == pytest.approx(means[4])


@pytest.mark.parametrize(
    ("likelihood", "target", "measures", "message"),
    [
        (lk.Gaussian(), "real", {"exposure": "years"}, "exposure='years'.*Poisson"),
        (lk.Poisson(), "successes", {"trials": "size"}, "trials='size'.*Binomial"),
        (lk.Poisson(), "count", {"stderr": "se"}, "stderr='se'.*Gaussian"),
        (lk.Gaussian(warp=lk.Log()), "real", {"stderr": "se"}, "without a warp"),
        (lk.Hurdle(lk.Gamma()), "spent", {"exposure": "years"}, "exposure='years'"),
        (lk.Ordinal(), "score", {"censored": "limit"}, "censored='limit'"),
        (lk.Binomial(), "successes", {}, "trials="),
        (lk.Binomial(), "whole", {"trials": "size", "censored": "limit"}, "right-censored"),
        (lk.Gamma(), "spent", {}, r"row 0, has 0 .*Hurdle\(Gamma\(\)\)"),
        (lk.Beta(), "real", {}, "percentages"),
        (lk.Hurdle(lk.Gamma()), "f", {}, "negative"),
        (lk.ZeroInflated(), "amount", {}, "whole numbers"),
        (lk.Ordinal(), "real", {}, "whole-number"),
        (lk.Ordinal((0, 2)), "score", {}, "add the score"),
        (lk.Ordinal(), "word", {}, "no order"),
    ],
)
def test_what_makes_no_sense_is_refused(likelihood, target, measures, message):
    frame = table((12, 12))
    frame["word"], frame["whole"] = frame["grade"].astype(str), frame["size"]
    with pytest.raises(PacohError, match=message):
        Linear(likelihood).bind(tasks_of(frame, target, **measures))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lk.ZeroInflated(lk.Gamma()), r"Poisson\(\)"),
        (lambda: lk.Hurdle(lk.Poisson), "brackets"),
        (lambda: lk.Ordinal((3, 1)), "rising"),
        (lambda: lk.Ordinal(5), "rising"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(PacohError, match=message):
        make()
