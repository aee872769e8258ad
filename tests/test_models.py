"""Each entry of models/ runs, briefly, and agrees with a truth reached another way."""

import re
import runpy
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.formula.api as smf
import torch
from pyro import poutine
from scipy import special, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LogisticRegression

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.isolation import isolated

MODELS = Path(__file__).parents[1] / "models"
RENDER = runpy.run_path(str(MODELS / "render.py"))
ENTRIES = RENDER["ENTRIES"]
ABSENT = "No data folder is set|does not exist. Get the data|could not be loaded"
DRAWS = 200_000

slow = pytest.mark.slow


def test_every_entry_has_a_test_and_a_place_in_the_gallery():
    assert all(f"test_{name}" in globals() for name in ENTRIES)
    linked = re.findall(r"\]\((\w+)/README\.md\)", (MODELS / "README.md").read_text("utf-8"))
    assert sorted(linked) == ENTRIES


@pytest.mark.parametrize("name", ENTRIES)
def test_an_entry_has_its_card_and_keeps_to_the_public_names(name):
    card, code = ((MODELS / name / file).read_text("utf-8") for file in ("README.md", "model.py"))
    assert f"$ python models/{name}/model.py" in card
    targets = re.findall(r"\]\(([^):#]+)[#)]", card)
    assert {"picture.png", "diagram.png"} <= set(targets)
    assert all((MODELS / name / target).exists() for target in targets)
    assert not re.search(r"pyro_pacoh\.|\._", code)
    assert set(re.findall(r"\bpacoh\.(\w+)", code)) <= set(pacoh.__all__)


@pytest.fixture
def entry(request):
    """The script that the test is named after. It must have a plate diagram, and draw."""
    try:
        script = RENDER["load"](request.node.name.removeprefix("test_"))
        diagram = RENDER["diagram"](script).source
    except pacoh.InputError as error:
        if re.search(ABSENT, str(error)):
            pytest.skip(str(error))
        raise
    outside, inside = diagram.split("subgraph cluster_tasks")
    assert "fillcolor=white" in outside
    assert "fillcolor=gray" in inside
    shared = re.findall(r"(?m)^\t(\S+) \[label=", outside)
    assert [site for site in shared if f"\t{site} -> " not in diagram] == []
    yield script
    has_drawn = any(axes.has_data() for axes in plt.gcf().axes)
    plt.close("all")
    assert has_drawn


def first_phi(posterior):
    return {name: value[0].double().numpy() for name, value in posterior.phis.items()}


def log_mean(logs):
    """The log of the mean of exp(logs), and its standard error."""
    ratios = np.exp(logs - logs.max())
    return logs.max() + np.log(ratios.mean()), stats.sem(ratios) / ratios.mean()


def assert_evidence_by_brute_force(posterior, tasks, log_densities):
    """Hold ln Z at the fitted φ to the mean likelihood of draws from the card's equations.

    `log_densities(rng, phi, x, y, i)` draws task i's hypotheses, and is of shape (DRAWS, points).
    """
    runs = [posterior.evidence(tasks, seed=seed).log_evidence[0] for seed in range(32)]
    for i, estimates in enumerate(np.transpose(runs)):
        x, y = tasks[i].x.numpy(), tasks[i].y.numpy()
        logs = log_densities(np.random.default_rng(i), first_phi(posterior), x, y, i).sum(1)
        (truth, error), (found, own_error) = log_mean(logs), log_mean(estimates)
        assert max(error, own_error) < 0.1
        assert found == pytest.approx(truth, abs=4 * np.hypot(error, own_error))


def columns(draws):
    return draws.T[..., None]


def mean_rmse(predicted, episodes):
    errors = (predicted - episodes.query.y.numpy()).reshape(len(episodes.query), -1)
    return np.sqrt(np.mean(errors**2, 1)).mean()


@slow
def test_radon(entry):
    posterior = entry["run"](method="corrected_laplace")
    houses = posterior.tasks.to_frame().rename(columns={"log.radon": "y"})
    truth = smf.mixedlm("y ~ uranium + floor", houses, groups="county").fit(method="powell")
    found = posterior.summary().loc[["level", "uranium", "floor"]]
    # REML has no hyper-prior, and ignores the uncertainty of the variances.
    assert np.abs((found["mean"].to_numpy() - truth.fe_params) / truth.bse_fe).max() < 0.25
    np.testing.assert_allclose(found["sd"], truth.bse_fe, rtol=0.15)


@slow
def test_sleep_study(entry):
    def log_densities(rng, phi, x, y, i):
        root = phi["spread"][:, None] * phi["cholesky"]
        a, b = columns(rng.multivariate_normal(phi["mean"], root @ root.T, DRAWS))
        noise = rng.lognormal(np.log(phi["typical_noise"]), phi["noise_spread"], (DRAWS, 1))
        return stats.norm.logpdf(y, a + b * x[:, 0], noise)

    posterior = entry["run"](method="map", steps=40)
    assert_evidence_by_brute_force(posterior, posterior.tasks[:3], log_densities)


@slow
def test_drug_concentration(entry):
    def log_densities(rng, phi, x, y, i):
        ka, ke, clearance = columns(rng.lognormal(phi["mean"], phi["spread"], (DRAWS, 3)))
        t, dose = x[:, 0], posterior.tasks.covariates[i].item()
        curve = dose * ka * ke / (clearance * (ka - ke)) * (np.exp(-ke * t) - np.exp(-ka * t))
        return stats.norm.logpdf(y, curve, phi["noise"])

    posterior = entry["run"](method="map", steps=40)
    assert_evidence_by_brute_force(posterior, posterior.tasks[:3], log_densities)


@slow
def test_melanoma(entry):
    def log_densities(rng, phi, x, y, i):
        log_risk, k = rng.normal(phi["level"], phi["spread"], (DRAWS, 1)), phi["concentration"]
        mean = tasks[[i]].extras["exposure"].numpy() * np.exp(log_risk + phi["uvb"] * x[:, 0])
        return stats.nbinom.logpmf(y, k, k / (k + mean))

    posterior = entry["run"](method="map", steps=40)
    tasks = posterior.tasks[:3]
    assert_evidence_by_brute_force(posterior, tasks, log_densities)


@slow
def test_autoregression(entry):
    def log_densities(rng, phi, x, y, i):
        """The series as one Gaussian, whose covariance is σ²ρ^|s − t|/(1 − ρ²)."""
        level, z, log_sigma = columns(rng.normal(phi["mean"], phi["spread"], (DRAWS // 20, 3)))
        rho, lags = np.tanh(z)[..., None], np.abs(x - x.T)
        covariance = np.exp(2 * log_sigma)[..., None] * rho**lags / (1 - rho**2)
        weighted = np.linalg.solve(covariance, (y - level)[..., None])[..., 0]
        log_volume = np.linalg.slogdet(2 * np.pi * covariance).logabsdet[:, None]
        return -((y - level) * weighted + log_volume / len(y)) / 2

    posterior = entry["run"](method="map", steps=30)
    assert_evidence_by_brute_force(posterior, posterior.tasks[:3], log_densities)

    past, future = posterior.tasks[:1].split_points(12, by="year")
    adapted = posterior.adapt(*past[0])
    level, z, _ = columns(np.asarray(adapted.sample(4000, seed=0)["dynamics"]))
    paths = level + np.tanh(z) ** np.arange(1, 6) * (past.y[-1].item() - level)
    forecast = adapted.predict(future.x)
    # The forecast is itself a mean over draws, of which a few hundred are effective.
    assert np.abs((forecast.mean - paths.mean(0)) / forecast.stddev).max() < 0.2


@slow
def test_item_response(entry):
    posterior = entry["run"]()
    tasks, (traits, weights) = posterior.tasks, special.roots_hermitenorm(61)
    answers = (tasks.x * tasks.y[:, None]).reshape(len(tasks), -1, 24).sum(1).numpy()

    def log_density(z):
        """Of the difficulties and log discriminations, with the traits summed out on a grid."""
        difficulty, log_discrimination = z[:, None, :24], z[:, None, 24:]
        logits = np.exp(log_discrimination) * (traits[:, None] - difficulty)
        logs = logits @ answers.T + special.log_expit(-logits).sum(-1, keepdims=True)
        evidence = special.logsumexp(logs + np.log(weights)[:, None], axis=1).sum(-1)
        return evidence - np.sum((z / np.repeat([2.0, 0.5], 24)) ** 2, -1) / 2

    # Importance sampling corrects a wide Gaussian about the fit, whatever the fit's own error.
    draws = posterior.sample(4000, seed=0)
    z = np.hstack([draws["difficulty"], np.log(draws["discrimination"])])
    proposal = stats.multivariate_normal(z.mean(0), 1.1 * np.cov(z.T), seed=0)
    points = proposal.rvs(6000)
    logs = np.concatenate([log_density(part) for part in np.split(points, 30)])
    shares = special.softmax(logs - proposal.logpdf(points))
    error = np.sqrt(np.sum(shares**2) + 1 / len(z))
    assert error < 0.1
    assert np.abs((shares @ points - z.mean(0)) / z.std(0)).max() < 4 * error


@slow
def test_batting_averages(entry):
    posterior = entry["run"](steps=200)
    hits = posterior.tasks.y.numpy()
    mean, log_k = np.meshgrid(np.linspace(0.15, 0.4, 101), np.linspace(1, 9, 101))
    a, b = mean * np.exp(log_k), (1 - mean) * np.exp(log_k)
    logs = stats.betabinom.logpmf(hits, 45, a[..., None], b[..., None]).sum(-1)
    shares = special.softmax(logs + stats.beta.logpdf(mean, 2, 6) + stats.norm.logpdf(log_k, 4.5))

    def assert_moments(draws, mean, square):
        sd = np.sqrt(square - mean**2)
        assert np.mean(draws) == pytest.approx(mean, abs=0.2 * sd)
        assert np.std(draws) == pytest.approx(sd, rel=0.15)

    draws = {name: np.asarray(each) for name, each in posterior.sample(4000, seed=0).items()}
    for found, grid in ((draws["mean"], mean), (np.log(draws["concentration"]), log_k)):
        assert_moments(found, np.sum(shares * grid), np.sum(shares * grid**2))

    # Given each prior, the best player's posterior is the conjugate Beta.
    mean, k = (posterior.phis[name].numpy() for name in ("mean", "concentration"))
    exact = stats.beta(mean * k + hits[0], (1 - mean) * k + 45 - hits[0])
    player = posterior.adapt_many(posterior.tasks[:1], method=entry["task_guide"], weighted=False)
    skill = np.asarray(player[0].sample(4000, seed=0)["skill"])
    assert_moments(skill, exact.mean().mean(), np.mean(exact.var() + exact.mean() ** 2))


@slow
def test_physionet(entry):
    posterior = entry["run"](method="map", steps=30)
    phi, (x, y) = first_phi(posterior), posterior.tasks[0]
    constant = kernels.ConstantKernel
    drift = constant(phi["amplitude"] ** 2) * kernels.Matern(phi["timescale"].item(), nu=0.5)
    kernel = constant(phi["spread"] ** 2) + drift + kernels.WhiteKernel(phi["noise"] ** 2)
    truth = GaussianProcessRegressor(kernel, optimizer=None).fit(x, y.numpy() - phi["mean"])
    evidence = posterior.evidence(posterior.tasks[:1]).log_evidence.item()
    assert evidence == pytest.approx(truth.log_marginal_likelihood(), rel=1e-4)

    hours = [[10.5], [50.0]]
    mean, sd = truth.predict(hours, return_std=True)
    prediction = posterior.adapt(x, y).predict(hours)
    np.testing.assert_allclose(prediction.mean, mean + phi["mean"], rtol=1e-4)
    np.testing.assert_allclose(prediction.stddev, sd, rtol=1e-3)


def assert_near_the_oracle(posterior, episodes, means, noise):
    """`means(x)` has the noiseless y of tasks drawn by the simulator, in shape (draws, points)."""
    gaps, prediction = [], posterior.adapt_many(episodes.context).predict(episodes.query)
    found = np.reshape(prediction.log_prob(episodes.query.y), (len(episodes.query), -1))
    for context, query, own in zip(*episodes, found, strict=True):
        known, new = (stats.norm.logpdf(y, means(x.numpy()), noise) for x, y in (context, query))
        log_shares = special.log_softmax(known.sum(1))[:, None]
        gaps.append(np.mean(special.logsumexp(log_shares + new, axis=0) - own))
    # A Gaussian prior is about 0.5 nats a point behind.
    assert -3 * stats.sem(gaps) < np.mean(gaps) < 0.2


@slow
def test_mixture_prior(entry):
    rng, centers = np.random.default_rng(0), np.array([[6, -4, -1], [6, 0, 0.5], [6, 1, -3.5]])
    w = rng.normal(centers[rng.choice(3, 4000, p=[0.5, 0.3, 0.2])], 0.2)
    episodes = entry["Patients"]().episodes(100, context_size=1, query_size=10)
    posterior = entry["run"](steps=81, stop_after=80)  # a paused fit is spared its costly check
    assert_near_the_oracle(posterior, episodes, lambda x: w[:, :1] + w[:, 1:] @ x.T, 0.3)


@slow
def test_flow_prior(entry):
    rng = np.random.default_rng(0)
    height, phase = rng.normal(2, 0.1, (4000, 1)), rng.uniform(-2, 2, (4000, 1))
    episodes = entry["Waves"]().episodes(100, context_size=1, query_size=10)
    posterior = entry["run"](steps=200)
    assert_near_the_oracle(
        posterior, episodes, lambda x: height * np.sin(np.arctan2(*x.T) + phase), 0.2
    )


@slow
def test_logistic_certificate(entry):
    posterior, table = entry["run"](counts=[256], steps=40)
    # The certified predictor: one prior for each task, then its most probable class.
    rng, tasks = np.random.default_rng(0), 2000
    true_w, x = rng.normal(10, 3, (tasks, 2, 1)), rng.uniform(-1, 1, (tasks, 5, 2))
    signs = np.where(rng.random((tasks, 5, 1)) < special.expit(x @ true_w), 1, -1)
    centers = np.asarray(posterior.sample(tasks, seed=0)["center"])[..., None]
    logs = special.log_expit(signs * (x @ rng.normal(centers, 10, (tasks, 2, 200))))
    right = np.sum(special.softmax(logs[:, :4].sum(1), axis=1) * np.exp(logs[:, 4]), 1) > 0.5
    error, found = 1 - right.mean(), table.loc[256]
    assert found["error on new tasks"] == pytest.approx(error, abs=4 * stats.sem(right))
    assert error < found["certificate"] < 0.5 < found["papers' bound"]


def log_joint(model, values):
    trace = poutine.trace(poutine.condition(model, values)).get_trace()
    assert set(trace.stochastic_nodes) <= {"tasks", "points"}  # no site is left to chance
    return trace.log_prob_sum().item()


@slow
def test_pacoh_gp(entry):
    posterior, table = entry["run"](steps=200)
    assert table.loc["rmse", "PACOH-GP"] < table.loc["rmse", "vanilla GP"]

    # GP.essay() has its own networks and kernel, and no jitter.
    tasks, phis = posterior.tasks, posterior.phis
    essay = pacoh.GP.essay(entry["SCALE"])
    theirs = pacoh.fit(essay, tasks, steps=1, scaling=pacoh.Scaling.learn(tasks), seed=0)
    same = {
        "mean.weights": phis["mean"],
        "kernel.feature_weights": phis["features"],
        "likelihood.noise": (phis["noise"] ** 2 + entry["JITTER"]).sqrt(),
    }
    expected = theirs.evidence(tasks, phis={name: v.double() for name, v in same.items()})
    found = posterior.evidence(tasks).log_evidence
    np.testing.assert_allclose(found, expected.log_evidence, atol=5e-3)


@slow
def test_pacoh_nn(entry):
    rmse = entry["run"](steps=300, test_tasks=3).loc["rmse"]
    assert rmse["PACOH-NN"] < rmse["vanilla BNN"]

    tasks = pacoh.datasets.Cauchy().tasks(n=4, m=6)
    unscaled = pacoh.Scaling.identity(tasks.schema)
    essay = pacoh.BNN.essay().bind(tasks, scaling=unscaled, dtype=torch.float64)
    # The essay's model centres its noise on a fifth of what a straight line leaves unexplained.
    hyper_prior = partial(entry["hyper_prior"], 0.2 * essay.data.statistics.residual.item())
    model = pacoh.MetaModel(hyper_prior, entry["prior"], entry["likelihood"])
    model = model.bind(tasks, dtype=torch.float64)
    with isolated(0):
        phi = essay.hyper_prior()
        own = {name.replace(".", "_"): value.squeeze() for name, value in phi.items()}
        assert log_joint(hyper_prior, own) == pytest.approx(log_joint(essay.hyper_prior, phi))

        phi["loc"] = own["loc"] = 0.2 * phi["loc"]  # keeps the outputs near the targets
        theirs, ours = essay.gibbs(phi, *tasks[0], beta=3.0), model.gibbs(own, *tasks[0], beta=3.0)
        drawn = poutine.trace(theirs).get_trace().nodes
        task = {name: drawn[name]["value"] for name in ("weights", "log_noise")}
        found = log_joint(ours, {name: value.squeeze() for name, value in task.items()})
        # Only the essay's floor of 1e-4 on the noise sets them apart.
        assert found == pytest.approx(log_joint(theirs, task), rel=1e-4)


@slow
def test_four_learners(entry):
    waves = pacoh.datasets.Sinusoid()
    rmse = entry["run"](waves, test_tasks=10, steps=150).loc["rmse"]
    episodes = waves.episodes(10, query_size=50)
    best = mean_rmse(waves.oracle(episodes), episodes)
    for name in ("PACOH-GP", "PACOH-NN"):
        assert 0.9 * best < rmse[name] < (best + rmse["vanilla BNN"]) / 2


@slow
def test_pupils_in_schools(entry):
    found = entry["run"]().effects()
    # By REML on the same rows, from lme4 1.1-31.
    lmer = {"intercept": -0.810, "year": 0.733, "sd(intercept)": 0.787, "sd(year)": 0.150}
    lmer |= {"corr(intercept, year)": 0.39, "sd(schoolid)": 0.373, "noise": 0.551}
    for name, estimate in lmer.items():
        mean, sd = found.loc[name, ["mean", "stddev"]]
        assert mean == pytest.approx(estimate, abs=sd / 2), name
    np.testing.assert_allclose(found.stddev[["intercept", "year"]], [0.064, 0.008], rtol=0.15)


@slow
def test_liver_markers(entry):
    found = entry["run"](steps=80)
    # The peer: least squares of bilirubin on the other markers of the same visit.
    visits = entry["read_visits"]()
    line = smf.ols("log_bilirubin ~ albumin + log_cholesterol", visits.query("id % 3 != 0")).fit()
    peer = line.predict(visits.loc[found.index]).fillna(found.truth.mean())
    excess = (found.log_bilirubin_mean - found.truth) ** 2 - (peer - found.truth) ** 2
    assert excess.mean() < 2 * excess.sem()
    assert found.log_bilirubin_mean.corr(found.truth) > 4 / np.sqrt(len(found))
    covered = found.truth.between(found.log_bilirubin_lower, found.log_bilirubin_upper)
    assert covered.mean() == pytest.approx(0.9, abs=3 * np.sqrt(0.09 / len(found)))


@slow
def test_few_shot_images(entry):
    accuracy = entry["run"](steps=30, test_tasks=20).loc["accuracy"]
    on_pixels = [
        LogisticRegression().fit(known.x.flatten(1), known.y).score(new.x.flatten(1), new.y)
        for known, new in zip(*entry["read_episodes"](20), strict=True)
    ]
    assert accuracy.min() > np.mean(on_pixels)


@slow
def test_few_shot_text(entry):
    accuracy = entry["run"](steps=5, rows=60, samples=2, targets=["airline"])["airline"]
    contexts, query = pacoh.datasets.leopard("airline")
    query = query.sample(60, random_state=0)
    x, peer = entry["features"](query), []
    for _, context in contexts.query("k == 4 and sample < 2").groupby("sample"):
        classifier = LogisticRegression().fit(entry["features"](context), context["label"])
        peer.append(classifier.score(x, query["label"]))
    # The card claims no gain from meta-learning. The standard error of an accuracy is 0.06.
    np.testing.assert_allclose(accuracy, np.mean(peer), atol=0.06)


@slow
def test_bayesian_optimisation(entry):
    table = entry["run"](steps=150, folds=2, repeats=1)
    # The best of ten random trials has rank r with probability C(n − r, 9)/C(n, 10).
    y = entry["read_tasks"]().y.numpy().reshape(50, -1)
    regrets = np.sort((y.max(1, keepdims=True) - y) / np.ptp(y, axis=1, keepdims=True))
    n = y.shape[1]
    shares = special.comb(n - np.arange(1, n + 1), 9) / special.comb(n, 10)
    expected = regrets @ shares
    error = np.sqrt(np.sum(regrets**2 @ shares - expected**2)) / len(y)
    assert table.regret["random search"] == pytest.approx(expected.mean(), abs=4 * error)
    assert table.regret["learned prior, UCB"] < expected.mean() - 2 * error
