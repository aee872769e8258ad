"""Certificates and bounds of fitted posteriors, against a model with closed forms."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import softmax

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, ModelError, bounds
from pyro_pacoh.posterior.training import Training
from tests import conjugate

OFF = bounds.error_beyond(0.5)
TRAIN, FRESH = conjugate.tasks([6] * 40), conjugate.tasks([8] * 300, seed=1)


class World(pacoh.datasets.Environment):
    def draw(self, rng, n, m, test):
        x, w = rng.normal(size=(n, m, 2)), rng.normal((1.0, -0.5), conjugate.SPREAD, (n, 1, 2))
        return x, rng.normal((x * w).sum(-1), 0.3)


def fit(tasks=TRAIN, method="map", model=None, steps=2, **options):
    model = model or conjugate.model()
    return pacoh.fit(model, tasks, method, steps=steps, seed=0, progress=False, **options)


def centred(posterior, mean, scale, tasks=None):
    """The posterior with 𝒬 = N(mean, scale²), as if it had been fitted to `tasks`."""
    (chain,) = posterior.chains
    parameters = torch.tensor(np.stack([mean, np.log(scale)])).float()
    chains = (replace(chain, state=chain.state._replace(parameters=parameters)),)
    posterior = posterior.with_fits(chains=chains, priors=parameters[:1])
    if tasks is None:
        return posterior
    return replace(posterior.with_fits(tasks=tasks), training=Training.of(tasks))


@pytest.fixture(scope="module")
def vi():
    mean, covariance = conjugate.hyper_posterior(TRAIN)
    return centred(fit(method="vi"), mean, np.diag(covariance) ** 0.5)


def exact_means(center, episodes):
    return np.array(
        [
            q.x.numpy() @ conjugate.gibbs_posterior(center, *c)[0]
            for c, q in zip(*episodes, strict=True)
        ]
    )


def test_a_certificate_on_fresh_tasks_matches_the_closed_form(vi):
    certificate = vi.certify(
        FRESH, loss=lambda p, y: abs(p.mean - y) > 0.5, context_size=5, by="order", inequality="kl"
    )
    episodes = FRESH.split_points(5, by="order")
    errors = exact_means(vi.priors[0].numpy(), episodes).ravel() - episodes.query.y.numpy()
    risk, bound = np.mean(abs(errors) > 0.5), certificate.bound
    assert certificate.risk == pytest.approx(risk)
    assert stats.entropy([risk, 1 - risk], [bound, 1 - bound]) == pytest.approx(math.log(20) / 300)
    assert vi.certify(episodes, loss=OFF, inequality="kl").bound == pytest.approx(bound)
    assert risk < vi.certify(episodes, loss=OFF).bound < bound
    assert certificate.predictors == (vi,)


def test_the_sentence_can_be_quoted(vi):
    certificate = vi.certify(FRESH, loss=OFF, context_size=5)
    share = math.ceil(1000 * certificate.bound) / 10
    assert certificate.sentence == (
        "With 95% confidence, on a new task with 5 known points, picked at random, after "
        f"adaptation by the exact formula, at most {share}% of predictions are off by more "
        "than 0.5, on average."
    )
    assert "No bound holds under a shift" in " ".join(str(certificate).split())
    assert "vacuous" in vi.certify(FRESH[:5], loss=bounds.error_beyond(1e-6)).sentence


def test_a_certificate_on_the_training_tasks_matches_the_closed_form(vi):
    certificate = vi.certify(loss=OFF, context_size=4, by="order", draws=3)
    episodes = TRAIN.split_points(4, by="order")
    centers = np.array([each.priors[0].numpy() for each in certificate.predictors])
    errors = [exact_means(c, episodes).ravel() - episodes.query.y.numpy() for c in centers]
    mean, covariance = conjugate.hyper_posterior(TRAIN)
    ratios = stats.norm(mean, np.diag(covariance) ** 0.5).logpdf(centers) - stats.norm.logpdf(
        centers
    )
    risk, bound = np.mean(np.abs(errors) > 0.5), certificate.bound
    budget = ratios.sum(1).mean() + math.log(2 * math.sqrt(40) / 0.05)
    assert len(np.unique(centers, axis=0)) == 3
    assert stats.entropy([risk, 1 - risk], [bound, 1 - bound]) == pytest.approx(budget / 40, 1e-4)
    assert "not from their mixture" in " ".join(str(certificate).split())


def test_the_ready_losses_match_their_definitions(vi):
    x, y = (part.numpy() for part in FRESH[0])
    y = y + np.linspace(-2, 2, 8)
    prediction = vi.adapt(*FRESH[0]).predict(x)
    lower, upper = prediction.interval(0.8)
    assert (bounds.interval_miss(0.8)(prediction, y) == ((y < lower) | (y > upper))).all()
    squares = np.minimum((prediction.mean - y) ** 2, 2.25) / 2.25
    assert bounds.clipped_squared_error(1.5)(prediction, y) == pytest.approx(squares)
    logs = (np.clip(-prediction.log_prob(y), 0.5, 3) - 0.5) / 2.5
    assert bounds.clipped_log_loss(0.5, 3)(prediction, y) == pytest.approx(logs)


def test_classes_reach_the_loss_as_labels():
    def likelihood(w, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Bernoulli(logits=5 * x @ w), obs=y)

    def labelled(tasks):
        frame = tasks.to_frame()
        frame["y"] = np.where(frame["y"] > 0, "up", "down")
        return pacoh.Tasks.from_frame(frame, task="task", x=["x0", "x1"], y="y")

    model = pacoh.MetaModel(conjugate.hyper_prior, conjugate.prior, likelihood)
    posterior = fit(labelled(TRAIN), model=model, steps=20)
    episodes = labelled(FRESH[:50]).split_points(4)
    certificate = posterior.certify(episodes, loss=bounds.zero_one())
    assert certificate.risk == pytest.approx(1 - posterior.evaluate(episodes).accuracy)
    assert certificate.trivial == 0.5
    with pytest.raises(InputError, match="zero_one"):
        posterior.certify(episodes, loss=OFF)


def test_tasks_too_small_to_score_are_not_counted(vi):
    tasks = conjugate.tasks([3] * 5 + [7] * 10, seed=2)
    certificate = vi.certify(tasks, loss=OFF, context_size=5)
    assert certificate.settings["n"] == 10
    assert "5 had none" in certificate.assumptions[-1]
    with pytest.raises(InputError, match="context_size=5"):
        vi.certify(loss=OFF, context_size=6)


def test_seen_tasks_are_refused_after_saving_too(tmp_path):
    validation = conjugate.tasks([6] * 5, seed=3)
    (posterior := fit(validation=validation)).save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh", model=conjugate.model())
    x, y = TRAIN[4]
    disguised = pacoh.Tasks.from_arrays({"new": FRESH[0], "alias": (x[[3, 0, 2]], y[[3, 0, 2]])})
    for tasks in (TRAIN, validation, validation[[2]].split_points(2), disguised):
        with pytest.raises(InputError, match="not fresh"):
            posterior.certify(tasks, loss=OFF)
    for tasks in (TRAIN, validation):  # as whole sets, a file knows them by a checksum
        with pytest.raises(InputError, match="not fresh"):
            loaded.certify(tasks, loss=OFF)
    with pytest.raises(InputError, match=r"1 of these 2 .*'alias'"):
        loaded.certify(disguised, loss=OFF, training=TRAIN[::-1])
    assert "not checked" in loaded.certify(TRAIN, loss=OFF, assume_fresh=True).assumptions[-1]
    for call in (loaded.certify, loaded.calibrate):
        with pytest.raises(InputError, match=r"training=.*assume_fresh=True"):
            call(FRESH)
        with pytest.raises(InputError, match="not the tasks that the prior was fitted to"):
            call(FRESH, training=TRAIN[1:])
    with pytest.warns(pacoh.PacohWarning, match="served to validate"):
        checked = loaded.certify(FRESH, loss=OFF, training=TRAIN)
    assert checked.bound == posterior.certify(FRESH, loss=OFF).bound


def test_copies_of_a_task_do_not_count_as_more_tasks(vi):
    twice = FRESH[[0, 1, 2, 0]]
    for tasks in (twice, pacoh.Tasks.from_arrays([(x.flip(0), y.flip(0)) for x, y in twice])):
        with pytest.raises(InputError, match="1 of these 4 tasks are copies"):
            vi.certify(tasks, loss=OFF)
    with pytest.raises(InputError, match="copies"):
        fit(TRAIN[[*range(9), 0]], "vi").certify(loss=OFF)


def test_the_sentence_says_how_tasks_were_split(vi):
    tasks = conjugate.tasks([4, 8, 10], seed=4)
    for options, words in [
        ({}, "2 to 5 known points (50% of its points),"),
        ({"context_size": np.array([1, 2, 3])}, "1 to 3 known points,"),
        ({"context_size": 1, "by": "x0"}, "1 known point, its earliest by x0,"),
    ]:
        assert words in vi.certify(tasks, **options).sentence


def test_a_loaded_prior_needs_its_own_training_tasks(vi, tmp_path):
    vi.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh", model=conjugate.model())
    again = loaded.certify(TRAIN, on="training", loss=OFF, draws=1)
    assert again.bound == vi.certify(loss=OFF, draws=1).bound
    with pytest.raises(InputError, match="Pass the training tasks"):
        loaded.certify(loss=OFF)
    with pytest.raises(InputError, match="not the 40 tasks"):
        loaded.certify(FRESH[:40], on="training", loss=OFF)


@pytest.mark.parametrize("method", ["map", "svgd"])
def test_point_masses_need_fresh_tasks(method):
    posterior = fit(method=method)
    for call in (posterior.certify, posterior.bound):
        with pytest.raises(ModelError, match=r"point masses.*fresh tasks"):
            call(loss=OFF)
    assert posterior.certify(FRESH[:50], loss=OFF).bound < 0.8


class Scaled(pacoh.MetaModel):
    def learn_scaling(self, tasks):
        return pacoh.Scaling.learn(tasks)


class Peeking(pacoh.MetaModel):
    def inspect(self, tasks):
        return super().inspect(tasks).with_statistics(noise=float(tasks.y.std()))


def variant(kind):
    return kind(conjugate.hyper_prior, conjugate.prior, conjugate.observing())


def test_what_was_learned_from_the_certified_tasks_is_refused():
    learn = pacoh.Scaling.learn
    for scaling in (None, learn(TRAIN)):
        with pytest.raises(ModelError, match="scaling was learned"):
            fit(method="vi", model=variant(Scaled), scaling=scaling).certify(loss=OFF)
    fixed = fit(method="vi", model=variant(Scaled), scaling=learn(FRESH))
    assert fixed.certify(loss=OFF, draws=1).settings["n"] == 40
    with pytest.raises(InputError, match="scaling was learned from them"):
        fixed.certify(FRESH, loss=OFF)
    with pytest.raises(InputError, match="scaling was learned from them"):
        fit(FRESH[:20], scaling=learn(FRESH)).certify(FRESH[20:], loss=OFF)
    with pytest.raises(ModelError, match="took 'noise'"):
        fit(method="vi", model=variant(Peeking)).certify(loss=OFF)


def test_dates_counted_from_a_training_task_are_refused():
    frame = TRAIN.to_frame()
    frame["x0"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame["x0"], "D")
    tasks = pacoh.Tasks.from_frame(frame, task="task", x=["x0", "x1"], y="y")
    with pytest.raises(ModelError, match="origin of x0"):
        fit(tasks, "vi").certify(loss=OFF)


def test_a_flat_hyper_prior_is_refused():
    def prior(center):
        return pyro.sample("w", dist.Normal(center, pyro.param("width", torch.ones(2))).to_event(1))

    model = pacoh.MetaModel(conjugate.hyper_prior, prior, conjugate.observing())
    with pytest.raises(ModelError, match="'width' is flat"):
        fit(method="vi", model=model).certify(loss=OFF)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda p, y: (p.mean - y) ** 2, r"lie in \[0, 1\].*Clip"),
        (lambda p, y: y * np.nan, "finite"),
        (lambda p, y: np.mean(p.mean > y), "each point"),
        (lambda p, y: p.mean[:, None] > y, "each point"),
        (bounds.log_loss(), "unbounded"),
        (bounds.zero_one, "brackets"),
        ("zero_one", "must be a function"),
    ],
)
def test_bad_losses_are_refused(vi, loss, words):
    with pytest.raises(InputError, match=words):
        vi.certify(FRESH[:30], loss=loss)
    with pytest.raises(InputError, match=words):
        vi.bound(loss=loss, draws=1, samples=4)


def exact_terms(center, tasks, power, context_size=None):
    """The mean log loss and KL divergence of the tasks' Gibbs posteriors."""
    found = []
    for x, y in ((x.numpy(), y.numpy()) for x, y in tasks):
        mean, cov = conjugate.gibbs_posterior(
            center, x[:context_size], y[:context_size], 1.5, power
        )
        squares = np.mean((y - x @ mean) ** 2 + (x @ cov * x).sum(1))
        ratio = cov / conjugate.SPREAD**2
        distance = ((mean - center) ** 2).sum() / conjugate.SPREAD**2
        kl = (np.trace(ratio) + distance - 2 - np.linalg.slogdet(ratio)[1]) / 2
        found.append((math.log(2 * math.pi * 1.5**2) / 2 + squares / (2 * 1.5**2), kl))
    return np.mean(found, 0)


@pytest.mark.parametrize(("learner", "power"), [("likelihood", 1.0), ("loss", 0.5)])
def test_the_papers_terms_tend_to_those_of_the_exact_gibbs_posteriors(learner, power):
    center = np.array([0.5, 0.0])
    posterior = centred(fit(method="vi", model=conjugate.model(1.5)), center, [1e-4] * 2)
    options = {"loss": bounds.log_loss(), "tails": bounds.SubGaussian(1, 1), "learner": learner}
    terms = posterior.bound(beta=3, draws=1, samples=2000, **options).terms
    loss, kl = exact_terms(center, TRAIN, power)
    # The error of each task's figure is near 1/√2000, and 40 are averaged.
    assert terms["empirical loss"] == pytest.approx(loss, abs=0.005)
    assert 3 * terms["KL(Q ‖ P)"] == pytest.approx(kl, abs=0.015)

    terms = posterior.bound(beta=3, context_size=2, draws=16, samples=250, **options).terms
    rng = np.random.default_rng(0)
    shuffled = [(x[o], y[o]) for x, y in TRAIN for o in (rng.permutation(6) for _ in range(30))]
    loss, kl = exact_terms(center, shuffled, power, 2)
    assert terms["empirical loss"] == pytest.approx(loss, abs=0.01)
    assert 3 * terms["KL(Q ‖ P)"] == pytest.approx(kl, abs=0.02)


def test_a_search_over_temperatures_pays_for_itself(vi):
    options = {"loss": OFF, "draws": 1, "samples": 16}
    best = vi.bound(lam=[5, 40], beta=[1, 4, 9], delta=0.06, **options)
    singles = [
        vi.bound(lam=a, beta=b, delta=0.01, **options).bound for a in (5, 40) for b in (1, 4, 9)
    ]
    assert best.bound == pytest.approx(min(singles))


def test_the_size_gap_matches_a_plain_simulation():
    posterior = fit(model=conjugate.model(1.5))
    sizes = {"training_size": 12, "context_size": 1, "lam": 2}
    gap = bounds.size_gap(posterior, World(), loss=OFF, draws=60, tasks=8, samples=64, **sizes)
    rng, gaps = np.random.default_rng(0), []
    for center in rng.normal(size=(600, 2)):
        x, y = World().draw(rng, 8, 32, False)
        errors = rng.normal(center, conjugate.SPREAD, (8, 64, 2)) @ x.swapaxes(1, 2) - y[:, None]
        weights = [softmax(-(errors[..., :m] ** 2).sum(-1) / (2 * 1.5**2), -1) for m in (1, 12)]
        gaps.append(((weights[0] - weights[1]) * (abs(errors[..., 12:]) > 0.5).mean(-1)).sum() / 8)
    truth = math.log(np.exp(2 * np.array(gaps)).mean()) / 2
    assert gap.estimate == pytest.approx(truth, abs=4 * np.std(gaps) / math.sqrt(54))
    assert 0 < truth < gap.limit


def test_the_single_task_bound_holds_and_says_something(vi):
    ((x, y),) = conjugate.tasks([4000], seed=5)
    task = vi.adapt(x[:200], y[:200])
    bound = bounds.adapted_bound(task, loss=OFF, beta=[40, 80], samples=64, repeats=100)
    floor = np.mean(abs(task.predict(x[200:]).mean - y[200:].numpy()) > 0.5)
    assert floor < bound.bound < 0.7
    assert bound.terms["Monte Carlo"] > 0
    with pytest.raises(InputError, match="not fresh"):
        bounds.adapted_bound(vi.adapt(*TRAIN[0]), loss=OFF)


def test_the_users_random_stream_is_left_alone(vi):
    before = torch.get_rng_state()
    vi.certify(loss=OFF, draws=1)
    vi.bound(loss=OFF, draws=1, samples=4)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("decimals", [1, 3])
def test_rounding_does_not_make_seen_tasks_fresh(decimals):
    def rounded(tasks):
        return pacoh.Tasks.from_arrays([[v.numpy().round(decimals) for v in t] for t in tasks])

    seen, fresh = (pacoh.datasets.Sinusoid().tasks(30, 8, seed=seed) for seed in (0, 1))
    posterior = pacoh.fit(pacoh.Linear(), seen, "map", steps=2, seed=0, progress=False)
    with pytest.raises(pacoh.InputError, match="30 of these 30 tasks are not fresh"):
        posterior.certify(rounded(seen), context_size=3)
    assert posterior.certify(rounded(fresh), context_size=3).bound <= 1
