"""What every baseline shares with the library's own models, and each one's own arithmetic."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch.distributions import MultivariateNormal, kl_divergence

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, ModelError, baselines, kernels, means
from pyro_pacoh.model.temperatures import Temperatures
from pyro_pacoh.runtime.isolation import child_seed, isolated
from tests import conjugate

SMALL = pacoh.BNN(pacoh.MLP((4,), waves=0), adapt="all")
MODELS = {
    "vanilla GP": baselines.vanilla_gp(),
    "vanilla BNN": baselines.vanilla_bnn(network=pacoh.MLP((4,), waves=0, skip=False)),
    "MLL": baselines.MLL(),
    "MLAP": baselines.MLAP(SMALL, steps=20),
    "BMAML": baselines.BMAML(SMALL, 3, pacoh.Descent(2, 1.0)),
    "chaser": baselines.BMAML(SMALL, 3, pacoh.Descent(2, 1.0), loss="chaser"),
    "neural process": baselines.NeuralProcess(3, kernels.Network((8,))),
    "F-PACOH": pacoh.FPACOH(),
}
RAGGED = conjugate.tasks([1, 3, 8, 8, 40, 6])
SPREAD = conjugate.SPREAD


def fit(model, tasks=RAGGED, **options):
    return pacoh.fit(model, tasks, **{"steps": 4, "seed": 0, "progress": False} | options)


def terms(posterior, phi, tasks):
    batch = posterior.model.data.batch(tasks)
    with isolated(0):
        return posterior.objective(
            posterior.model, phi, batch, Temperatures.of(tasks.sizes, math.inf)
        )


@pytest.mark.parametrize("name", MODELS)
def test_a_baseline_adapts_scores_saves_and_resumes(name, tmp_path):
    posterior = fit(MODELS[name], batch_size=3)
    x, y = conjugate.tasks([7], seed=1)[0]
    empty, known = posterior.adapt().predict(x), posterior.adapt(x[:4], y[:4]).predict(x)
    assert (empty.stddev > 0).all()
    assert not np.allclose(empty.mean, known.mean)
    assert known.sample(3).shape == (3, 7)
    assert np.isfinite(posterior.evaluate(RAGGED[1:4]).log_density)
    assert "HyperPosterior" in repr(posterior)
    posterior.summary()

    fit(MODELS[name], batch_size=3, stop_after=2).save(tmp_path / "prior.pacoh")
    resumed = pacoh.load(tmp_path / "prior.pacoh").resume(RAGGED, progress=False)
    assert resumed.is_finished
    if name != "MLAP":  # its posteriors of single tasks are not saved, and so start afresh
        assert resumed.adapt(x[:4], y[:4]).predict(x).mean == pytest.approx(known.mean)


@pytest.mark.parametrize("name", ["vanilla BNN", "MLAP", "BMAML", "neural process"])
def test_a_baseline_takes_classes_and_covariates(name):
    pairs = [(x, np.array(list("abc"))[np.digitize(y, [-0.5, 0.5])]) for x, y in RAGGED]
    tasks = pacoh.Tasks.from_arrays(pairs, covariates=np.arange(6.0))
    prediction = fit(MODELS[name], tasks).adapt(*pairs[2], covariates=1.0).predict(pairs[3][0])
    assert prediction.probabilities.sum(1) == pytest.approx(np.ones(8))
    assert prediction.classes == ("a", "b", "c")


def test_baselines_can_be_compared():
    chosen = {name: MODELS[name] for name in ("neural process", "MLAP", "BMAML")}
    episodes = RAGGED[2:4].split_points(3, seed=0)
    table = pacoh.compare(chosen, RAGGED[1:], held_out=episodes, steps=2, progress=False)
    seed = child_seed(0, 0)  # of the only split
    for name, model in chosen.items():
        scores = fit(model, RAGGED[1:], steps=2, seed=seed).evaluate(episodes, seed=seed)
        for column in ("rmse", "log_density"):
            assert table.loc[name, column] == pytest.approx(scores.per_task[column].mean())


def test_a_wrapped_model_keeps_its_own_estimator():
    base = pacoh.Linear(pacoh.likelihoods.StudentT())
    wrapped, plain = fit(baselines.MLL(base)), fit(base)
    assert wrapped.objective == plain.objective
    phi = {name: value[0] for name, value in plain.phis.items()}
    assert torch.equal(terms(wrapped, phi, RAGGED[1:4]), terms(plain, phi, RAGGED[1:4]))


def test_the_vanilla_bnns_prior_stays_centred_on_zero():
    posterior = pacoh.fit(MODELS["vanilla BNN"], RAGGED, progress=False)
    assert posterior.phis["loc"].abs().max().item() == 0.0


def test_the_vanilla_bnn_takes_only_its_units_from_the_tasks():
    other = pacoh.Tasks.from_arrays([(x, y.flip(0)) for x, y in RAGGED])
    first, second = (fit(MODELS["vanilla BNN"], each) for each in (RAGGED, other))
    assert torch.equal(first.priors, second.priors)


def test_mll_finds_the_maximum_of_the_likelihood_where_map_shrinks():
    tasks = conjugate.tasks([4] * 2, center=(3.0, -3.0))
    best = optimize.minimize(lambda c: -sum(conjugate.log_evidence(c, *t) for t in tasks), [0, 0]).x
    objective = pacoh.PACOH(pacoh.ImportanceSampling(2))
    posterior = fit(
        baselines.MLL(conjugate.model()), tasks, objective=objective, steps=100, learning_rate=0.3
    )
    assert posterior.phis["center"][0].numpy() == pytest.approx(best, abs=0.03)
    assert abs(conjugate.hyper_posterior(tasks)[0] - best).max() > 0.2


def stein_step(u, score):
    squares = ((u[:, None] - u) ** 2).sum(-1)
    bandwidth = np.median(squares[np.triu_indices(len(u), 1)]) / math.log(len(u) + 1)
    kernel = np.exp(-squares / bandwidth)
    return (kernel @ score + 2 / bandwidth * (kernel[..., None] * (u[:, None] - u)).sum(1)) / len(u)


def stein_descent(center, u, x, y):
    for _ in range(2):
        u = u + 0.05 * stein_step(u, SPREAD * (y - (center + SPREAD * u) @ x.T) @ x / 0.09) / len(y)
    return u


@pytest.mark.parametrize("loss", ["ensemble", "chaser"])
def test_bmaml_adapts_and_learns_as_a_plain_loop_does(loss):
    tasks = conjugate.tasks([6])
    x, y = (part.numpy() for part in tasks[0])
    model = baselines.BMAML(conjugate.model(), 3, pacoh.Descent(2, 0.05), loss, disjoint=False)
    posterior = fit(model, tasks, context_size=6, steps=1)
    phi = {name: value[0].clone().requires_grad_() for name, value in posterior.phis.items()}
    start = np.concatenate([value.detach().numpy().ravel() for value in phi.values()]).astype(float)

    def adapted(flat):
        return flat[:2] + SPREAD * stein_descent(flat[:2], flat[2:].reshape(3, 2), x, y)

    assert posterior.adapt(x, y).predict(x).mean == pytest.approx(
        (adapted(start) @ x.T).mean(0), abs=1e-5
    )
    leaders = start[:2] + SPREAD * stein_descent(
        start[:2], (adapted(start) - start[:2]) / SPREAD, x, y
    )

    def value(flat):
        if loss == "chaser":
            return -6 * (((adapted(flat) - leaders) / SPREAD) ** 2).sum(1).mean() / (2 * 0.1)
        return math.log(stats.norm(adapted(flat) @ x.T, 0.3).pdf(y).prod(1).mean())

    term = terms(posterior, phi, tasks).sum()
    gradient = torch.cat([part.ravel() for part in torch.autograd.grad(term, list(phi.values()))])
    assert term.item() == pytest.approx(value(start), rel=1e-4)
    assert gradient.numpy() == pytest.approx(
        optimize.approx_fprime(start, value), rel=2e-3, abs=2e-3
    )


def test_bmaml_with_one_particle_is_maml():
    descent, options = pacoh.Descent(2, 0.1), {"context_size": 2, "steps": 1}
    bmaml = fit(baselines.BMAML(conjugate.model(), 1, descent), RAGGED[2:4], **options)
    maml = fit(
        conjugate.model(), RAGGED[2:4], objective=pacoh.MAML(descent, disjoint=True), **options
    )
    phi = {"center": torch.tensor([0.3, 0.1]), "bmaml.particles": torch.zeros(1, 2)}
    assert torch.allclose(terms(bmaml, phi, RAGGED[2:4]), terms(maml, phi, RAGGED[2:4]))


def mcallester(q, center, x, y, n):
    """The bound for Q = N(q[:2], exp(q[2:])²), in closed form."""
    mean, variance = q[:2], np.exp(2 * q[2:])
    loss = np.mean((y - x @ mean) ** 2 + x**2 @ variance) / 0.18 + math.log(2 * math.pi * 0.09) / 2
    kl = (
        ((mean - center) ** 2 + variance) / SPREAD**2 - 1 - np.log(variance / SPREAD**2)
    ).sum() / 2
    return loss + math.sqrt((kl + math.log(20 * n * len(y))) / (2 * (len(y) - 1)))


def test_mlap_minimises_its_bound_over_the_prior_and_every_tasks_posterior():
    tasks = conjugate.tasks([5, 9, 7])
    data = [(x.numpy(), y.numpy()) for x, y in tasks]

    def total(flat):
        pairs = zip(flat[2:].reshape(3, 4), data, strict=True)
        return flat[:2] @ flat[:2] / 2 + sum(
            len(y) * mcallester(q, flat[:2], x, y, 3) for q, (x, y) in pairs
        )

    best = optimize.minimize(total, np.zeros(14)).x
    model = baselines.MLAP(conjugate.model(), samples=16, steps=300)
    posterior = fit(model, tasks, steps=500, batch_size=2)
    center, own = (value[0].numpy() for value in posterior.phis.values())
    assert center == pytest.approx(best[:2], abs=0.05)
    assert center + SPREAD * own[:, :2] == pytest.approx(best[2:].reshape(3, 4)[:, :2], abs=0.05)

    q = optimize.minimize(mcallester, np.zeros(4), (center, *data[0], 3)).x
    prediction = posterior.adapt(*data[0], method=baselines.mlap.MinimisedBound(2000)).predict(
        np.eye(2)
    )
    assert prediction.mean == pytest.approx(q[:2], abs=0.01)
    assert prediction.function_stddev == pytest.approx(np.exp(q[2:]), rel=0.1)


def test_the_neural_process_ignores_order_and_padding():
    posterior = fit(MODELS["neural process"])
    x, y = RAGGED[1]
    alone = posterior.adapt(x.flip(0), y.flip(0)).predict(x).mean
    assert posterior.adapt_many(RAGGED[1:3]).predict(RAGGED[1:3]).mean[:3] == pytest.approx(
        alone, abs=1e-5
    )


def test_the_neural_process_objective_is_its_elbo():
    task = conjugate.tasks([2])
    posterior = fit(baselines.NeuralProcess(1, kernels.Network((8,))), task, context_size=1)
    model, phi = posterior.model, {name: value[0] for name, value in posterior.phis.items()}
    whole = model.encode(phi, model.data.batch(task))
    parts = [
        model.encode(phi, model.data.batch(task.select_points(np.arange(2) == i))) for i in (0, 1)
    ]
    grid = torch.linspace(-8, 8, 801).view(1, -1, 1)
    log_q = whole.log_prob(grid).ravel()
    log_likelihood = model.hypotheses.score(phi, grid, model.data.batch(task))[1].ravel()
    log_ratio = log_q - sum(part.log_prob(grid).ravel() for part in parts) / 2
    drawn = terms(posterior, phi, task[[0] * 4000])
    truth = (log_q.softmax(0) * (log_likelihood - log_ratio)).sum()
    assert abs(drawn.mean() - truth) < 4 * drawn.std() / 4000**0.5


@pytest.mark.slow
def test_the_neural_process_learns_to_use_its_context():
    tasks = conjugate.tasks([12] * 300)
    posterior = fit(baselines.NeuralProcess(4), tasks, steps=None)
    episodes = conjugate.tasks([30] * 100, seed=1)
    informed, blind = (posterior.evaluate(episodes, context_size=m).rmse for m in (10, 0))
    assert informed < 0.7 * blind


def test_f_pacoh_is_the_evidence_less_the_kl_from_a_plain_gp():
    tasks = pacoh.datasets.Sinusoid().tasks(4, 3)
    base = pacoh.GP.plain(
        means.Constant(), kernels.SquaredExponential(lengthscale=0.8, amplitude=0.6, spread=0)
    )
    posterior = fit(pacoh.FPACOH(base, (-20, 20), lengthscale=0.4, strength=2, points=8), tasks)
    model, phi = posterior.model, {name: value[0] for name, value in posterior.phis.items()}
    batch = model.data.batch(tasks)
    with isolated(0):
        x = model.measurement_points(batch)
    assert torch.equal(x[:, :3].sort(1).values, batch.x.sort(1).values)
    uniform = x[:, 3:] * model.data.scaling.x_scale + model.data.scaling.x_shift
    assert 10 < uniform.abs().max() < 20

    def process(mean, amplitude, lengthscale):
        covariance = amplitude**2 * (-((x - x.mT) / lengthscale).square() / 2).exp()
        return MultivariateNormal(mean + 0 * x[..., 0], covariance + 0.01 * torch.eye(8))

    kl = kl_divergence(process(phi["mean.value"], 0.6, 0.8), process(0, 1, 0.4))
    evidence = model.closed_form.log_evidence(phi, batch, torch.ones(4))
    assert torch.allclose(terms(posterior, phi, tasks), evidence - 3 * 2 * (1 / 2 + 1 / 12) * kl)


@pytest.mark.slow
def test_f_pacoh_stays_uncertain_away_from_the_data_where_mll_does_not():
    tasks = pacoh.datasets.Sinusoid().tasks(20, 16)
    near = tasks.x[:, 0].abs().numpy() < 2
    far = pacoh.Episodes(
        tasks.select_points(near), tasks.select_points(tasks.x[:, 0].abs().numpy() > 3)
    )
    models = pacoh.FPACOH(domain=(-5, 5)), baselines.MLL()
    ours, theirs = (fit(model, far.context, steps=400).evaluate(far) for model in models)
    assert ours.log_density > theirs.log_density + 1
    assert ours.pooled_coverage > theirs.pooled_coverage + 0.2


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: baselines.MLL(pacoh.GP), InputError, "brackets"),
        (lambda: baselines.BMAML(loss="leader"), InputError, "chaser"),
        (lambda: pacoh.FPACOH(pacoh.BNN()), ModelError, "regularises a GP"),
        (lambda: pacoh.FPACOH(domain=(5, -5)), InputError, "lowest, highest"),
        (lambda: fit(pacoh.FPACOH(domain=([0] * 3, 1))), InputError, "has 3 inputs"),
        (lambda: fit(baselines.MLAP(pacoh.GP())), ModelError, "has none"),
        (lambda: fit(baselines.BMAML(pacoh.GP())), ModelError, "has none"),
        (lambda: fit(MODELS["MLAP"], context_size=2), InputError, "Leave out context_size"),
        (lambda: fit(MODELS["neural process"], context_size=40), InputError, "Lower context_size"),
        (lambda: fit(SMALL, objective=MODELS["BMAML"].default_objective()), ModelError, "BMAML"),
    ],
)
def test_bad_settings_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_bmaml_classifies_from_one_example_of_each_class():
    rng = np.random.default_rng(0)
    labels = np.arange(20).repeat(6)
    x = rng.normal(size=(20, 16))[labels] + 0.1 * rng.normal(size=(120, 16))
    tasks = pacoh.few_shot_tasks(x, labels, ways=5, shots=2, count=20)
    episodes = pacoh.few_shot_episodes(x, labels, ways=5, shots=1, queries=3, count=20, seed=1)
    close, apart = (
        fit(baselines.BMAML(pacoh.BNN(SMALL.network), 3, **options), tasks, context_size=5)
        .evaluate(episodes)
        .accuracy
        for options in ({}, {"spread": 3.0})
    )
    assert apart + 0.2 < close
    assert close > 0.8
