"""Gaps, unseen levels and linked targets: against the models' Pyro code, and dense algebra."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh import likelihoods
from pyro_pacoh.model.predictive import Sampled
from pyro_pacoh.runtime.isolation import isolated
from pyro_pacoh.runtime.tracing import Run
from tests.families import helpers

NAN = math.nan
COLUMNS = ["id", "x", "arm", "age", "site", "rater", "w", "a", "b"]
TRAINING = pd.DataFrame(
    [
        [1, 0.3, "u", 0.5, "p", "i", 1.0, 0.4, 0.1],
        [1, -1.0, "v", 0.5, "p", "j", 2.0, -0.2, NAN],
        [2, 1.2, "t", -1.0, "p", "i", 1.0, 1.1, -0.7],
        [2, NAN, "u", -1.0, "p", "k", 0.5, NAN, 0.3],
        [3, 0.1, "v", 1.5, "q", "j", 1.0, 0.2, 0.9],
        [3, -0.6, "u", 1.5, "q", "k", 1.0, -0.5, 0.6],
        [4, 0.9, "t", NAN, "q", "i", 1.0, 0.8, -0.1],
    ],
    columns=COLUMNS,
)
CONTEXT = pd.DataFrame(
    [
        [5, 0.5, "u", NAN, "new", "i", 1.0, 0.9, NAN],
        [5, NAN, "v", NAN, "new", "fresh", 1.5, 0.4, -0.6],
        [5, -0.8, None, NAN, "new", None, 1.0, NAN, 0.2],
        [6, 1.0, "t", 0.2, "p", "fresh", 1.0, -0.3, 0.5],
    ],
    columns=COLUMNS,
)
QUERY = pd.DataFrame(
    [
        [5, 0.1, "v", NAN, "new", "fresh", 1.0, 0.5, 0.1],
        [5, NAN, "u", NAN, "new", "other", 1.0, 1.0, -0.4],
        [6, 0.4, "u", 0.2, "p", "j", 1.0, 0.0, 0.7],
        [6, -0.3, None, 0.2, "p", "other", 1.0, -0.6, 0.3],
    ],
    columns=COLUMNS,
)
ROLES = {
    "task": "id",
    "x": ["x", "arm"],
    "covariates": "age",
    "pooled": ["rater", "site"],
    "weights": "w",
    "keep_missing": True,
}
NOISY = likelihoods.Gaussian(noise=1.3, spread=0.2, warp=likelihoods.Skew())
CASES = {
    "linear": (pacoh.Linear(NOISY, task_scale=True, varying=["x"]), "a"),
    "linear-linked": (pacoh.Linear(NOISY, task_scale=True), ["a", "b"]),
    "linear-apart": (pacoh.Linear(NOISY, rank=0), ["a", "b"]),
    "gp": (pacoh.GP(likelihood=NOISY), "a"),
    "gp-linked": (pacoh.GP(likelihood=NOISY), ["a", "b"]),
}
DRAWS = 20_000


def prepared(model, y, change=lambda frame: frame, roles=ROLES):
    """An unfitted prior, and the context and the query in its encoding."""
    training, context, query = (
        pacoh.Tasks.from_frame(change(frame), y=y, **roles)
        for frame in (TRAINING, pd.concat([CONTEXT, TRAINING]), pd.concat([QUERY, TRAINING]))
    )
    posterior, phi = helpers.unfitted(model, training, scaling=None)
    return posterior, phi, posterior.conformed(context[:2]), posterior.conformed(query[:2])


def brute_force(posterior, phi, context):
    batch = posterior.model.data.batch(context)
    z, log_likelihood = helpers.from_the_prior(posterior.model, phi, batch, DRAWS)
    weights = log_likelihood.softmax(-1)
    error = (weights.square().sum(-1) - 1 / DRAWS).sqrt().numpy()
    assert error.max() < 0.05
    return z, weights, log_likelihood.logsumexp(-1).numpy() - math.log(DRAWS), error


@pytest.mark.parametrize("name", CASES)
def test_the_closed_forms_are_those_of_the_pyro_code(name):
    posterior, phi, context, query = prepared(*CASES[name])
    z, weights, log_evidence, error = brute_force(posterior, phi, context)
    assert np.all(abs(posterior.evidence(context).log_evidence[0] - log_evidence) < 4 * error)

    model, batch = posterior.model, posterior.model.data.batch(context)
    with isolated(0):
        adapted = model.closed_form.condition(posterior.phis, batch, torch.ones_like(batch.sizes))
        drawn = adapted.draw(torch.zeros(DRAWS, 2, dtype=torch.long))
    mean = (weights[..., None] * z).sum(1)
    error = (weights[..., None] * (z - mean[:, None])).norm(dim=1).hypot(drawn.std(0) / DRAWS**0.5)
    assert torch.all((drawn.mean(0) - mean).abs() < 4.5 * error)

    count, rows = 500, model.data.batch(query)
    weights = weights[:, :count] / weights[:, :count].sum(-1, keepdim=True)
    with isolated(0), torch.no_grad():
        sampled = Sampled(model, posterior.phis, batch, weights.log()[None], z[None, :, :count])
        densities = sampled.predict(rows).log_prob(rows.y).exp()
        found = adapted.predict(rows).log_prob(rows.y).exp()[0]
    expected = (weights.T[..., None] * densities).sum(0)
    error = (weights.T[..., None] * (densities - expected)).norm(dim=0)
    assert torch.all((found - expected).abs() < 4.5 * error)


@pytest.mark.parametrize("name", ["linear", "linear-linked", "gp-linked"])
def test_joint_draws_have_the_predicted_moments(name):
    posterior, _, context, query = prepared(*CASES[name])
    prediction = posterior.adapt_many(context).predict(query)
    draws = prediction.sample(DRAWS, seed=0)
    squares = (draws - prediction.mean) ** 2
    assert np.all(abs(draws.mean(0) - prediction.mean) < 4.5 * stats.sem(draws))
    assert np.all(abs(squares.mean(0) - prediction.stddev**2) < 4.5 * stats.sem(squares))


def counted(frame):
    return frame.assign(a=(2 * frame.a).abs().round(), b=(3 * frame.b).abs().round())


def classed(frame):
    return frame.assign(a=pd.cut(frame.a, [-9, 0, 0.45, 9], labels=list("lmh")).astype(object))


@pytest.mark.parametrize(
    ("model", "y", "change", "slack"),
    [
        (pacoh.Linear(likelihoods.Poisson()), ["a", "b"], counted, 0.02),
        (pacoh.GP(likelihood=likelihoods.Poisson()), "a", counted, 0.02),
        (pacoh.Linear(center_scale=1.0), "a", classed, 0.05),
        (pacoh.GP(), "a", classed, 0.05),
    ],
)
def test_the_variational_bound_is_below_the_evidence_and_tight(model, y, change, slack):
    posterior, phi, context, _ = prepared(model, y, change)
    _, _, log_evidence, error = brute_force(posterior, phi, context)
    gap = log_evidence - posterior.evidence(context).log_evidence[0]
    assert np.all(gap > -4 * error)
    assert np.all(gap < 4 * error + slack * context.sizes)


def test_gaps_and_unseen_levels_add_the_variance_that_algebra_gives():
    posterior, phi, context, query = prepared(pacoh.Linear(correlated=False), "a")
    both = posterior.model.data.batch(context.with_points(query), [0]).take(0)
    center, effects, scale = (phi[name].numpy() for name in ("center", "effects", "scale"))
    slopes, gaps = (center + both.covariates.numpy() @ effects)[1:], both.extras["gaps"].numpy()
    design = np.c_[np.ones(5), both.x]

    shares = both.x.numpy()[:, 1:] + posterior.model.data.scaling.x_shift.numpy()[1:]
    doubts = np.zeros((5, 4, 4))
    doubts[:, 0, 0] = gaps[:, 0] ** 2
    doubts[2, 1:, 1:] = np.diag(shares[2]) - np.outer(shares[2], shares[2])
    of_inputs = np.einsum("rij,ij->r", doubts, np.outer(slopes, slopes) + np.diag(scale[1:] ** 2))
    of_age = design @ effects[0] * both.extras["covariate_gaps"][0, 0].item()
    raters = np.array(["known", "fresh", "missing", "fresh", "other"])
    same_rater = (raters[:, None] == raters) & (raters != "known")
    covariance = (
        design * scale**2 @ design.T
        + np.diag(of_inputs + phi["likelihood.noise"].item() ** 2 / both.extras["weights"].numpy())
        + np.outer(of_age, of_age)
        + phi["pooled.site.scale"].item() ** 2
        + phi["pooled.rater.scale"].item() ** 2 * same_rater
    )
    mean = design @ np.r_[(center + both.covariates.numpy() @ effects)[0], slopes]
    mean[0] += phi["pooled.rater.effects"][0].item()

    known, asked = [0, 1], [3, 4]  # row 2 has no measured target
    gain = np.linalg.solve(covariance[np.ix_(known, known)], covariance[np.ix_(known, asked)]).T
    expected = mean[asked] + gain @ (both.y.numpy() - mean)[known]
    spread = covariance[np.ix_(asked, asked)] - gain @ covariance[np.ix_(known, asked)]
    scaling, found = posterior.model.data.scaling, posterior.adapt_many(context).predict(query)
    unit = scaling.y_scale.item()
    np.testing.assert_allclose(found.mean[:2], scaling.y_shift.item() + unit * expected)
    np.testing.assert_allclose(found.stddev[:2], unit * np.diag(spread) ** 0.5)


def test_a_rows_measured_target_tells_the_noise_of_its_unmeasured_one():
    roles = {"task": "id", "x": "x", "keep_missing": True}
    posterior, phi, *_ = prepared(pacoh.Linear(), ["a", "b"], roles=roles)
    model, x = posterior.model, [0.5, -0.8, 0.5]
    context = pd.DataFrame({"x": x[:2], "a": [1.5, 0.4], "b": [NAN, -0.6]})
    found = posterior.adapt(context).predict(x[:1])

    scaled = (
        torch.tensor(x[:2])[:, None] - model.data.scaling.x_shift
    ) / model.data.scaling.x_scale
    batch = model.data.batch(pacoh.Tasks.one(model.data.schema, context))
    with isolated(0), torch.no_grad():  # the joint distribution of both rows, by simulation

        def simulate():
            hypothesis = model.prior(phi, scaled, batch.covariates[0])
            return hypothesis.f + hypothesis.values["noise"] * torch.randn(2, 2)

        y = model.hypotheses.independently(lambda _: Run().call(simulate), torch.arange(200_000))
    y = (model.data.scaling.y_shift + model.data.scaling.y_scale * y).flatten(1).numpy()
    others = np.c_[np.ones(len(y)), y[:, [0, 2, 3]]]
    coefficients, (squares,), *_ = np.linalg.lstsq(others, y[:, 1])
    spread = math.sqrt(squares / len(y))
    assert found.mean[0, 1] == pytest.approx(coefficients @ [1, 1.5, 0.4, -0.6], abs=0.04 * spread)
    assert found.stddev[0, 1] == pytest.approx(spread, rel=0.01)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_saved_prior_predicts_the_same_and_padding_changes_nothing(name, dtype, tmp_path):
    model, y = CASES[name]
    tasks = pacoh.Tasks.from_frame(TRAINING, y=y, **ROLES)
    posterior = pacoh.fit(model, tasks, pacoh.SVGD(2), steps=2, dtype=dtype, seed=0, progress=False)
    posterior.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh")
    together = posterior.predict(QUERY, context=CONTEXT)
    pd.testing.assert_frame_equal(loaded.predict(QUERY, context=CONTEXT), together)
    alone = loaded.predict(QUERY[QUERY.id == 6], context=CONTEXT[CONTEXT.id == 6])
    np.testing.assert_allclose(alone, together[QUERY.id == 6], atol=1e-4)
    assert (loaded.predict(QUERY, context=CONTEXT[:0]).filter(like="stddev") > 0).all(axis=None)
    assert loaded.summary().index.str.startswith("pooled.site.scale").any()
    assert "pooled.site.effects" in str(loaded.model)
