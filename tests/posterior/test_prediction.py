"""Adaptation, prediction and scores against the closed form of the linear model."""

import numpy as np
import pyro
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from tests import conjugate

TASKS = conjugate.tasks([2, 5, 1, 40, 5, 3])
QUERY = np.array([[1.0, 0.5], [-2.0, 1.0], [1.0, 0.5]])


@pytest.fixture(scope="module")
def posterior():
    return pacoh.fit(conjugate.model(), TASKS, pacoh.SVGD(4), steps=40, seed=0, progress=False)


def exact_mixture(posterior, x, y, power=1.0):
    """Each prior's mean (K, Q), and the covariance (Q, Q) that they share, of the function."""
    found = [conjugate.gibbs_posterior(c, x, y, power=power) for c in posterior.sample()["center"]]
    return np.array([QUERY @ mean for mean, _ in found]), QUERY @ found[0][1] @ QUERY.T


@pytest.mark.parametrize("points", [0, 1, 5])
def test_the_prediction_is_the_mixture_of_gibbs_predictives(posterior, points):
    x, y = (part[:points] for part in TASKS[1])
    prediction = posterior.adapt(x, y).predict(QUERY)
    means, covariance = exact_mixture(posterior, x, y)
    parts = stats.norm(means, np.sqrt(np.diag(covariance) + 0.09))
    np.testing.assert_allclose(prediction.mean, means.mean(0), atol=1e-4)
    np.testing.assert_allclose(prediction.noise_stddev, 0.3, rtol=1e-4)
    # 512 independent pairs of draws: four standard errors of a spread are 12.5%.
    spread = np.sqrt(np.diag(covariance) + means.var(0))
    np.testing.assert_allclose(prediction.function_stddev, spread, rtol=0.125)
    np.testing.assert_allclose(
        prediction.stddev, np.hypot(prediction.function_stddev, 0.3), rtol=1e-4
    )
    at = means.mean(0) + 0.3
    np.testing.assert_allclose(prediction.cdf(at), parts.cdf(at).mean(0), atol=0.03)
    np.testing.assert_allclose(np.exp(prediction.log_prob(at)), parts.pdf(at).mean(0), rtol=0.15)
    for end, level in zip(prediction.interval(0.8), (0.1, 0.9), strict=True):
        np.testing.assert_allclose(prediction.cdf(end), level, atol=1e-4)


def test_a_joint_draw_uses_one_function(posterior):
    prediction = posterior.adapt().predict(QUERY)
    draws = prediction.sample(4000, seed=0)
    assert draws.shape == (4000, 3)
    assert np.std(draws[:, 0] - draws[:, 2]) == pytest.approx(
        0.3 * np.sqrt(2), rel=4 / np.sqrt(8000)
    )
    np.testing.assert_allclose(draws.std(0), prediction.stddev, rtol=4 / np.sqrt(8000))
    assert np.array_equal(prediction.sample(2, seed=1), prediction.sample(2, seed=1))
    assert not np.array_equal(prediction.sample(2), prediction.sample(2))


@pytest.mark.parametrize("method", ["importance", "svgd", "vi", "map"])
def test_every_method_finds_the_tempered_gibbs_posterior(method):
    tasks = conjugate.tasks([4] * 3)
    posterior = pacoh.fit(
        conjugate.model(), tasks, "map", beta=2.0, steps=5, seed=0, progress=False
    )
    x, y = np.array([[1.0, 0], [0, 1], [-1, 0], [0, 2]] * 2), np.linspace(-1, 1, 8)
    mean, covariance = conjugate.gibbs_posterior(posterior.sample()["center"][0], x, y, power=0.5)
    adapted = posterior.adapt(x, y, method=method)
    w, sd = adapted.sample(4000, seed=0)["w"], np.sqrt(np.diag(covariance))
    assert np.all(np.abs(w.mean(0) - mean) < 0.3 * sd)
    if method != "map":
        np.testing.assert_allclose(w.std(0), sd, rtol=0.3)
    np.testing.assert_allclose(adapted.predict(QUERY).noise_stddev, 0.3, rtol=1e-4)


def test_priors_can_be_weighted_by_their_evidence(posterior):
    x, y = np.array([[0.3, 0.1]]), np.array([2.0])
    means, _ = exact_mixture(posterior, x, y)
    weights = np.exp([conjugate.log_evidence(c, x, y) for c in posterior.sample()["center"]])
    expected = weights @ means / weights.sum()
    assert np.abs(expected - means.mean(0)).max() > 0.02
    np.testing.assert_allclose(
        posterior.adapt(x, y, weighted=True).predict(QUERY).mean, expected, atol=1e-3
    )


@pytest.mark.parametrize(
    "method",
    [None, pacoh.Optimised(pacoh.VI(), steps=10), pacoh.Optimised(pacoh.SVGD(), steps=3)],
    ids=repr,
)
def test_many_tasks_at_once_equal_one_at_a_time(posterior, method):
    contexts = TASKS.select_points(np.arange(len(TASKS.x)) > 1)  # the first is empty
    queries = [np.random.default_rng(n).normal(size=(n, 2)) for n in (3, 0, 50, 1, 2, 3)]
    adapted = posterior.adapt_many(contexts, method=method)
    together = adapted.predict(queries)
    apart = [
        posterior.adapt(x, y, method=method).predict(q)
        for (x, y), q in zip(contexts, queries, strict=True)
    ]
    for name in ("mean", "stddev"):
        expected = np.concatenate([getattr(each, name) for each in apart])
        np.testing.assert_allclose(getattr(together, name), expected, atol=1e-3)
    np.testing.assert_allclose(adapted[-1].predict(queries[-1]).mean, apart[-1].mean, atol=1e-3)


def test_points_can_be_added_as_they_arrive(posterior):
    x, y = TASKS[1]
    first = posterior.adapt(x[:2], y[:2])
    before = first.predict(QUERY).mean
    both = first.add(x[2:], y[2:]).predict(QUERY).mean
    np.testing.assert_allclose(both, exact_mixture(posterior, x, y)[0].mean(0), atol=1e-4)
    np.testing.assert_array_equal(first.predict(QUERY).mean, before)


def test_an_adapted_task_has_a_guide_and_a_summary(posterior):
    x, y = TASKS[3]
    adapted, gibbs = posterior.adapt(x, y), posterior.model.gibbs(posterior.guide(), x, y)
    assert np.isfinite(pyro.infer.Trace_ELBO().loss(gibbs, adapted.guide))
    mean, covariance = conjugate.gibbs_posterior(posterior.sample()["center"].mean(0), x, y)
    assert np.all(np.abs(adapted.guide()["w"].numpy() - mean) < 5 * np.sqrt(np.diag(covariance)))
    assert list(adapted.summary().index) == ["w[0]", "w[1]"]
    np.testing.assert_allclose(adapted.summary()["mean"], mean, atol=0.01)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("method", [None, pacoh.Optimised(pacoh.VI(), steps=5)], ids=repr)
def test_adapting_needs_and_keeps_no_graph(posterior, mode, method):
    expected = posterior.adapt(*TASKS[1], method=method).predict(QUERY).mean
    with mode():
        x, y = (part.clone() for part in TASKS[1])
        adapted = posterior.adapt(x, y, method=method)
        np.testing.assert_array_equal(adapted.predict(QUERY).mean, expected)
    state = vars(adapted.gibbs.groups[0].adapted).values()
    assert not any(value.requires_grad for value in state if isinstance(value, torch.Tensor))


def test_scores_follow_their_definitions(posterior):
    episodes = TASKS.split_points(2)  # two tasks have nothing left to predict
    scores, levels = posterior.evaluate(episodes), np.linspace(0.05, 0.95, 20)
    rows, ranks = [], []
    for (x, y), (new_x, new_y) in zip(*episodes, strict=True):
        if len(new_x):
            p, new_y = posterior.adapt(x, y).predict(new_x), new_y.numpy()
            lower, upper = p.interval(0.9)
            ranks.append(p.cdf(new_y))
            error = np.abs((ranks[-1][:, None] <= levels).mean(0) - levels).mean()
            covered = ((lower <= new_y) & (new_y <= upper)).mean()
            rows.append(
                [np.sqrt(np.mean((p.mean - new_y) ** 2)), p.log_prob(new_y).mean(), error, covered]
            )
    np.testing.assert_allclose(scores.per_task, rows, atol=1e-4)
    assert list(scores.per_task.index) == [1, 3, 4, 5]
    assert scores.rmse == scores["rmse"] == pytest.approx(np.mean(rows, 0)[0], abs=1e-4)
    pooled = np.concatenate(ranks)
    expected = np.abs((pooled[:, None] <= levels).mean(0) - levels).mean()
    assert scores.pooled_calibration_error == pytest.approx(expected)
    assert scores.pooled_coverage == pytest.approx((np.abs(pooled - 0.5) <= 0.45).mean())


def test_no_query_points(posterior):
    prediction = posterior.adapt().predict(np.empty((0, 2)))
    assert prediction.mean.shape == prediction.interval()[0].shape == (0,)
    assert prediction.sample(4).shape == (4, 0)


def test_bad_arguments_are_named(posterior):
    prediction = posterior.adapt().predict(QUERY)
    for call, message in [
        (lambda: prediction.interval(90), "between 0 and 1"),
        (lambda: prediction.log_prob([1.0, 2.0]), "2 targets for 3 points"),
        (lambda: prediction.cdf([1.0, np.nan, 0.0]), "row 1"),
        (lambda: prediction.probabilities, "Bernoulli or categorical"),
        (lambda: posterior.adapt(QUERY, [1.0]), "1 targets for 3 rows"),
        (lambda: posterior.adapt(method="hmc"), "must be one of"),
        (lambda: posterior.adapt_many(TASKS).predict([QUERY]), "6 contexts"),
        (lambda: posterior.evaluate(TASKS, context_size=40), "smaller context_size"),
        (lambda: posterior.model.gibbs({"center": [1.0]}, *TASKS[0]), r"'center', of shape \(2,\)"),
    ]:
        with pytest.raises(pacoh.PacohError, match=message):
            call()


@pytest.mark.filterwarnings("error", "ignore::pyro_pacoh.ApproximationWarning")
@pytest.mark.parametrize(
    ("method", "columns", "note"),
    [
        ("map", ["mean"], "no spread"),
        (pacoh.SVGD(3), ["mean", "sd"], "too few"),
        ("vi", ["mean", "sd", "5%", "95%"], ""),
    ],
)
def test_a_summary_says_why_a_column_is_missing(method, columns, note):
    fitted = pacoh.fit(conjugate.model(), TASKS, method, lam="n", steps=2, progress=False)
    assert list(fitted.summary().columns) == columns
    assert note in str(fitted.summary())
    assert "λ = 6, β = task size; task weight 0.02439 to 0.5" in str(fitted)


def test_rows_of_different_tasks_are_never_mixed_up():
    frame, columns = TASKS.to_frame(), {"task": "task", "x": ["x0", "x1"], "y": "y"}
    tasks, backwards = (pacoh.Tasks.from_frame(f, **columns) for f in (frame, frame[::-1]))
    fitted = pacoh.fit(pacoh.Linear(), tasks, steps=1, progress=False)
    right, matched = (fitted.adapt_many(tasks).predict(part).mean for part in (tasks, backwards))
    np.testing.assert_allclose(matched[::-1], right)
    scores = [fitted.evaluate(pacoh.Episodes(tasks, part))["rmse"] for part in (tasks, backwards)]
    assert scores[1] == pytest.approx(scores[0])
    for call, message in [
        (lambda: fitted.adapt_many(TASKS).predict(TASKS[::-1]), "query is of task 5"),
        (lambda: fitted.adapt(frame), "adapt_many"),
        (lambda: fitted.adapt(frame[:2], frame["y"][:2][::-1]), "another order"),
    ]:
        with pytest.raises(pacoh.InputError, match=message):
            call()


def test_a_fitted_phi_brings_its_units_to_the_gibbs_model():
    tasks = pacoh.Tasks.from_arrays([(x, 250 + 50 * y) for x, y in TASKS])
    fitted = pacoh.fit(pacoh.Linear(), tasks, "map", steps=2, progress=False)
    phi, w = fitted.guide(), fitted.adapt(*tasks[1]).guide()

    def log_joint(model, phi):
        gibbs = pyro.condition(model.gibbs(phi, *tasks[1]), w)
        return pyro.poutine.trace(gibbs).get_trace().log_prob_sum().item()

    assert log_joint(pacoh.Linear(), phi) == log_joint(fitted.model, phi)
    with pytest.warns(pacoh.PacohWarning, match="posterior.model"):
        assert log_joint(pacoh.Linear(), dict(phi)) < log_joint(fitted.model, phi) - 1000


@pytest.mark.parametrize("empty", [(np.zeros((0, 2)), np.zeros(0)), ([], []), (None, None)])
def test_the_gibbs_model_of_no_points_is_the_prior_once_the_sizes_are_known(empty):
    model, center = conjugate.model(), [0.3, -0.2]
    with pytest.raises(pacoh.InputError, match=r"empty context.*model\.bind\(tasks\)\.gibbs"):
        model.gibbs({"center": center}, *empty)
    trace = pyro.poutine.trace(model.bind(TASKS).gibbs({"center": center}, *empty)).get_trace()
    prior = stats.norm(center, conjugate.SPREAD).logpdf(trace.nodes["w"]["value"]).sum()
    assert trace.log_prob_sum().item() == pytest.approx(prior, abs=1e-4)


def test_changing_a_result_leaves_the_prediction_alone(posterior):
    prediction = posterior.adapt().predict(QUERY)
    before = prediction.mean.tolist()
    prediction.mean[:] = 1000
    assert prediction.mean.tolist() == before
