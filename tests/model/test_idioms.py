"""Pyro's idioms in a user's model, against algebra and sums over a grid."""

import copy
import itertools
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import DiscreteCosineReparam, HaarReparam, LocScaleReparam
from pyro.nn import PyroModule
from scipy import special, stats
from torch.distributions import constraints

import pyro_pacoh as pacoh
from tests import conjugate
from tests.model.support import center, level, log_evidence, observing, series, started

GRID = np.linspace(-6, 6, 2401)
TASKS = series([0.3, 2.4, 1.9], [-0.5, 0.1], [2.2, 0.4, 3.1, 1.8])
NOISY = observing(lambda level, x: dist.Normal(level, 0.5))


def on_grid(phi, log_likelihood):
    """The log evidence, given the log likelihood at each level of the grid."""
    log_prior = stats.norm(phi["center"], 0.7).logpdf(GRID)
    return special.logsumexp(log_prior + log_likelihood) + np.log(GRID[1] - GRID[0])


@pytest.mark.parametrize("beta", [None, 1.5])
def test_a_discrete_latent_for_each_task(beta):
    shares, means = np.array([0.5, 0.3, 0.2]), np.array([0.0, 2.0, -3.0])

    def prior(center):
        kind = pyro.sample("kind", dist.Categorical(torch.tensor(shares).float()))
        return level(center + torch.tensor(means).float()[kind])

    posterior, phi = started(pacoh.MetaModel(center, prior, NOISY), TASKS, beta=beta)

    def by_kind(y):
        terms = posterior.power * stats.norm(GRID[:, None], 0.5).logpdf(y).sum(-1)
        return np.log(shares) + [on_grid({"center": phi["center"] + m}, terms) for m in means]

    truth = [special.logsumexp(by_kind(y)) for _, y in TASKS]
    np.testing.assert_allclose(log_evidence(posterior, TASKS), truth, atol=1e-3)
    kinds = posterior.adapt([0], [1.1]).sample(4000, seed=0)["kind"]
    found = np.bincount(kinds, minlength=3) / 4000
    np.testing.assert_allclose(found, special.softmax(by_kind([1.1])), atol=4 * 0.5 / np.sqrt(4000))
    with pytest.raises(pacoh.ModelError, match="discrete latent, which no gradient"):
        posterior.adapt([0], [1.1], method="svgd")


def test_discrete_latents_alone_are_summed_exactly():
    def prior(center):
        return center + pyro.sample(
            "on", dist.Bernoulli(0.3).expand([2]).to_event(1)
        ) @ torch.tensor([1.0, 2.0])

    posterior, phi = started(pacoh.MetaModel(center, prior, NOISY), TASKS)
    levels, shares = phi["center"] + np.arange(4), [0.49, 0.21, 0.21, 0.09]

    def truth(y):
        return special.logsumexp(stats.norm(levels[:, None], 0.5).logpdf(y).sum(-1), b=shares)

    assert posterior.objective.fidelity == "exact"
    np.testing.assert_allclose(
        log_evidence(posterior, TASKS), [truth(y) for _, y in TASKS], atol=1e-4
    )
    found = posterior.adapt([0], [1.4]).predict([1]).log_prob(2.0)
    assert found[0] == pytest.approx(truth([1.4, 2.0]) - truth([1.4]), abs=1e-4)


def test_the_data_may_rule_out_some_values_of_a_discrete_latent():
    """An N-mixture: no fewer animals live at a site than were ever counted there."""
    tasks, counts = series([3, 1, 2], [0, 5]), np.arange(9)

    def prior(center):
        return pyro.sample("animals", dist.Binomial(8, logits=center))

    seen = observing(lambda animals, x: dist.ExtendedBinomial(animals, 0.4))
    posterior, phi = started(pacoh.MetaModel(center, prior, seen), tasks)
    shares = stats.binom(8, special.expit(phi["center"])).pmf(counts)
    truth = [np.log(shares @ stats.binom(counts[:, None], 0.4).pmf(y).prod(-1)) for _, y in tasks]
    np.testing.assert_allclose(log_evidence(posterior, tasks), truth, atol=1e-4)


def test_a_discrete_latent_for_each_point():
    def likelihood(level, x, y=None):
        with pyro.plate("points", len(x)):
            wild = pyro.sample("wild", dist.Bernoulli(0.2), infer={"enumerate": "parallel"})
            return pyro.sample("y", dist.Normal(level + wild, 0.8 + 2 * wild), obs=y)

    def each(y, of=lambda fn: fn.pdf):
        calm, wild = stats.norm(GRID[:, None], 0.8), stats.norm(GRID[:, None] + 1, 2.8)
        return 0.8 * of(calm)(y) + 0.2 * of(wild)(y)

    posterior, phi = started(pacoh.MetaModel(center, level, likelihood), TASKS)
    truth = [on_grid(phi, np.log(each(y)).sum(-1)) for _, y in TASKS]
    np.testing.assert_allclose(log_evidence(posterior, TASKS, 4000), truth, atol=0.02)
    prediction, known = posterior.adapt([0], [0.4]).predict([1]), np.log(each(0.4))[:, 0]
    for found, of in ((np.exp(prediction.log_prob(1.5)), "pdf"), (prediction.cdf(1.5), "cdf")):
        further = np.log(each(1.5, lambda fn, of=of: getattr(fn, of)))[:, 0]
        expected = np.exp(on_grid(phi, known + further) - on_grid(phi, known))
        assert found[0] == pytest.approx(expected, abs=0.015)
    draws = prediction.sample(4000, seed=0)[:, 0]
    assert draws.mean() == pytest.approx(prediction.mean[0], abs=4 * stats.sem(draws))
    assert draws.std() == pytest.approx(prediction.stddev[0], rel=0.08)


def test_a_discrete_latent_may_switch_a_rate_off():
    def likelihood(level, x, y=None):
        with pyro.plate("points", len(x)):
            on = pyro.sample("on", dist.Bernoulli(0.7), infer={"enumerate": "parallel"})
            return pyro.sample("y", dist.Poisson(on * level.exp()), obs=y)

    tasks, model = series([0, 9, 12, 0, 10], [0, 3]), pacoh.MetaModel(center, level, likelihood)
    posterior, phi = started(model, tasks)
    counts = stats.poisson(np.exp(GRID[:, None]))
    truth = [
        on_grid(phi, np.log(0.7 * counts.pmf(y) + 0.3 * (y.numpy() == 0) + 1e-300).sum(-1))
        for _, y in tasks
    ]
    np.testing.assert_allclose(log_evidence(posterior, tasks, 4000), truth, atol=0.02)


def test_a_chain_of_discrete_states_is_sent_to_the_hmm():
    def likelihood(level, x, y=None):
        state = torch.zeros(())
        for t in pyro.markov(range(len(x))):
            state = pyro.sample(f"state_{t}", dist.Bernoulli(0.1 + 0.8 * state))
            pyro.sample(f"y_{t}", dist.Normal(level + state, 1.0), obs=None if y is None else y[t])

    with pytest.raises(pacoh.ModelError, match="DiscreteHMM"):
        pacoh.MetaModel(center, level, likelihood).bind(TASKS)


def test_a_discrete_hmm_against_every_path():
    start, moves = np.array([0.6, 0.4]), np.array([[0.9, 0.1], [0.3, 0.7]])

    def likelihood(center, x, y=None):
        logits = (torch.tensor(each).log().float() for each in (start, moves))
        emission = dist.Normal(center + torch.tensor([0.0, 2.0]), 0.5)
        return pyro.sample("y", dist.DiscreteHMM(*logits, emission, duration=len(x)), obs=y)

    posterior, phi = started(pacoh.MetaModel(center, lambda c: c, likelihood), TASKS)
    y, paths = np.array([0.1, 2.2]), np.array(list(itertools.product([0, 1], repeat=4)))
    weights = (start @ moves)[paths[:, 0]] * moves[paths[:, :-1], paths[:, 1:]].prod(-1)
    means = phi["center"] + 2 * paths
    weights *= stats.norm(means[:, :2], 0.5).pdf(y).prod(-1)
    weights /= weights.sum()
    prediction = posterior.adapt([0, 1], y).predict([2, 3])
    np.testing.assert_allclose(prediction.mean, weights @ means[:, 2:], atol=1e-4)
    density = weights @ stats.norm(means[:, 2:], 0.5).pdf(1.0)
    np.testing.assert_allclose(prediction.log_prob(1.0), np.log(density), atol=1e-4)
    products = prediction.sample(4000, seed=0).prod(-1)
    assert products.mean() == pytest.approx(
        weights @ means[:, 2:].prod(-1), abs=4 * stats.sem(products)
    )


def test_a_collapsed_model_has_no_task_latent():
    tasks = pacoh.Tasks.from_arrays([([n], [k]) for n, k in [(20, 3), (14, 0), (30, 9)]])
    model = pacoh.MetaModel(
        lambda: pyro.sample("shape", dist.LogNormal(1.0, 1.0).expand([2]).to_event(1)),
        lambda shape: shape,
        observing(lambda shape, x: dist.BetaBinomial(shape[0], shape[1], x[:, 0])),
    )
    posterior, phi = started(model, tasks)
    truth = stats.betabinom(tasks.x[:, 0].int(), *phi["shape"])
    np.testing.assert_allclose(log_evidence(posterior, tasks), truth.logpmf(tasks.y), atol=1e-4)
    prediction = posterior.adapt().predict(tasks.x)
    np.testing.assert_allclose(prediction.log_prob(tasks.y), truth.logpmf(tasks.y), atol=1e-4)
    np.testing.assert_allclose(prediction.mean, truth.mean(), rtol=1e-4)


@pytest.mark.parametrize("centred", [0.0, None])
def test_reparam_changes_neither_evidence_nor_sites(centred):
    prior = pyro.poutine.reparam(conjugate.prior, {"w": LocScaleReparam(centred)})
    tasks = conjugate.tasks([3, 5])
    likelihood = observing(lambda w, x: dist.Normal(x @ w, 0.3))
    posterior, phi = started(pacoh.MetaModel(conjugate.hyper_prior, prior, likelihood), tasks)
    assert list(phi) == ["center"]
    truth = [conjugate.log_evidence(phi["center"], x, y) for x, y in tasks]
    np.testing.assert_allclose(log_evidence(posterior, tasks), truth, atol=1e-3)
    mean, covariance = conjugate.gibbs_posterior(phi["center"], *tasks[0])
    found = posterior.adapt(*tasks[0]).sample(4000, seed=0)["w"].mean(0)
    np.testing.assert_array_less(np.abs(found - mean), 4 * np.sqrt(np.diag(covariance) / 4000))


def slope_of(model, tasks, values):
    """The log target, and its gradient, at the given values of the hyper-prior's sites."""
    values = {name: value.clone().requires_grad_() for name, value in values.items()}
    target = (
        pyro.poutine.trace(pyro.condition(model.meta(tasks), values)).get_trace().log_prob_sum()
    )
    return target.item(), torch.autograd.grad(target, list(values.values()))


def test_an_improper_hyper_prior_adds_nothing():
    def hyper_prior():
        return pyro.sample("center", dist.ImproperUniform(constraints.positive, (), (2,)))

    tasks, at = conjugate.tasks([3, 5]), np.array([0.4, 0.1])
    model = pacoh.MetaModel(
        hyper_prior, conjugate.prior, observing(lambda w, x: dist.Normal(x @ w, 0.3))
    )
    found, _ = slope_of(model, tasks, {"center": torch.tensor(at).float()})
    assert found == pytest.approx(sum(conjugate.log_evidence(at, x, y) for x, y in tasks), abs=1e-3)
    assert (started(model, tasks)[1]["center"] > 0).all()


@pytest.mark.parametrize("where", ["hyper_prior", "prior", "likelihood", "a PyroModule in prior"])
def test_a_module_is_learned_and_left_as_it_was(where):
    """In each place the module's two weights act as the centre of w."""
    kind = PyroModule[torch.nn.Linear] if "PyroModule" in where else torch.nn.Linear
    net, tasks = kind(2, 1, bias=False), conjugate.tasks([3, 5])
    before = copy.deepcopy(net.state_dict())

    def registering(place):
        if where == place:
            pyro.module("net", net, update_module_params=True)

    def hyper_prior():
        registering("hyper_prior")
        return center()

    def prior(_):
        registering("prior")
        return conjugate.prior(
            net(torch.eye(2))[:, 0]
            if "prior" in where[-6:] and where != "hyper_prior"
            else torch.zeros(2)
        )

    def likelihood(w, x, y=None):
        registering("likelihood")
        shift = net(x)[:, 0] if where in ("hyper_prior", "likelihood") else 0
        return observing(lambda w, x: dist.Normal(x @ w + shift, 0.3))(w, x, y)

    posterior, phi = started(pacoh.MetaModel(hyper_prior, prior, likelihood), tasks)
    (name,) = phi.keys() - {"center"}
    at = torch.tensor([[0.4, 0.1]])
    _, (_, found) = slope_of(posterior.model, tasks, {"center": torch.zeros(()), name: at})
    mean, covariance = conjugate.hyper_posterior(tasks)
    truth = np.linalg.solve(covariance, mean - at[0].numpy()) + at[0].numpy()
    np.testing.assert_allclose(found[0], truth, atol=0.01)
    assert posterior.adapt().predict([[1.0, 0.0]]).mean[0] == pytest.approx(
        phi[name][0, 0], abs=1e-3
    )
    torch.testing.assert_close(net.state_dict(), before)
    assert net.weight.grad is None
    assert not pyro.get_param_store().keys()


def test_a_module_that_pyro_does_not_know_is_reported():
    net = torch.nn.Linear(1, 1)
    model = pacoh.MetaModel(
        center, level, observing(lambda h, x: dist.Normal(h + net(x)[:, 0], 1.0))
    )
    with pytest.warns(pacoh.PacohWarning, match=r"not trained.*pyro\.module"):
        model.bind(TASKS)
    net.requires_grad_(False)
    started(model, TASKS)


def below_zero(reduce, constant):
    def likelihood(level, x, y=None):
        noise = dist.Normal(level, 0.5)
        if y is not None:
            pyro.factor("below", reduce((y <= 0) * torch.special.log_ndtr(-level / 0.5)))
            if constant:
                pyro.factor("constant", 0 * level - 3)
        with pyro.plate("points", len(x)), pyro.poutine.mask(mask=y is None or y > 0):
            return pyro.sample("y", noise, obs=y)

    return likelihood


def factor_alone(level, x, y=None):
    noise = dist.Normal(level, 0.5)
    with pyro.plate("points", len(x)):
        if y is None:
            return pyro.sample("y", noise)
        below = torch.special.log_ndtr(-level / 0.5)
        return pyro.factor("y", torch.where(y > 0, noise.log_prob(y), below))


def second_site(level, x, y=None):
    noise = dist.Normal(level, 0.5)
    with pyro.plate("points", len(x)):
        if y is not None:
            with pyro.poutine.mask(mask=y <= 0):
                pyro.sample("below", dist.Bernoulli(noise.cdf(0 * y)), obs=torch.ones_like(y))
        with pyro.poutine.mask(mask=y is None or y > 0):
            return pyro.sample("y", noise, obs=y)


@pytest.mark.parametrize(
    "likelihood",
    [
        below_zero(lambda t: t, False),
        below_zero(torch.sum, False),
        below_zero(torch.sum, True),
        factor_alone,
        second_site,
    ],
    ids=["by point", "summed", "with a constant", "alone", "as a second site"],
)
def test_factors_and_masks_count_in_a_prediction(likelihood):
    tasks = series([0.0, 0.4, 1.1], [0.0, 0.0], [0.9, 0.2])
    posterior, phi = started(pacoh.MetaModel(center, level, likelihood), tasks)
    censored, measured = stats.norm.logcdf(-GRID / 0.5), stats.norm(GRID, 0.5).logpdf(0.3)
    truth = [
        on_grid(phi, censored + each) - on_grid(phi, censored) for each in (censored, measured)
    ]
    found = posterior.adapt([0], [0.0]).predict([1, 2]).log_prob([0.0, 0.3])
    np.testing.assert_allclose(found, truth, atol=0.08)
    episodes = series([0.0, 0.0, 0.3]).split_points(1, by="order")
    scores = posterior.evaluate(episodes)
    assert scores.log_density == pytest.approx(found.mean(), abs=1e-4)
    mean = posterior.adapt([0], [0.0]).predict([2]).mean[0]
    assert scores.rmse == pytest.approx(abs(0.3 - mean), abs=1e-4)  # a limit is no measurement


def test_a_measurement_of_the_whole_task_informs_a_prediction():
    def likelihood(level, x, y=None):
        pyro.sample("assay", dist.Normal(level, 0.3), obs=torch.tensor(1.0))
        return NOISY(level, x, y)

    posterior, phi = started(pacoh.MetaModel(center, level, likelihood), TASKS)
    precisions = np.array([0.7, 0.3, 0.5]) ** -2
    mean = precisions @ [phi["center"], 1.0, 0.2] / precisions.sum()
    truth = stats.norm(mean, np.sqrt(1 / precisions.sum() + 0.5**2))
    prediction = posterior.adapt([0], [0.2]).predict([1])
    assert prediction.mean[0] == pytest.approx(mean, abs=1e-3)
    assert prediction.log_prob(0.8) == pytest.approx(truth.logpdf(0.8), abs=4 / np.sqrt(1024))


def test_a_distribution_that_reads_the_targets_does_not_predict_without_them():
    def likelihood(level, x, y=None):
        before = 0.0 if y is None else torch.cat([y.new_zeros(1), y[:-1]])
        return NOISY(level + 0.8 * before, x, y)

    posterior, _ = started(pacoh.MetaModel(center, level, likelihood), TASKS)
    with pytest.raises(pacoh.ModelError, match="site 'y' depends on y"):
        posterior.adapt([0], [2.0]).predict([1])


@pytest.mark.parametrize("reparam", [DiscreteCosineReparam(), HaarReparam(), None])
def test_a_fixed_map_is_not_taken_for_a_flow(reparam):
    flow = dist.transforms.spline(4).requires_grad_(False)

    def prior(center):
        normal = dist.Normal(center, 0.7).expand([4]).to_event(1)
        with pyro.poutine.reparam(config={"steps": reparam}):
            fn = normal if reparam else dist.TransformedDistribution(normal, flow)
            return pyro.sample("steps", fn).sum()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a spline cannot be batched
        model = pacoh.MetaModel(center, prior, NOISY).bind(TASKS)
    assert model.data.capabilities.has_flexible_prior == (reparam is None)


def test_a_masked_target_may_lie_outside_the_support():
    def hurdle(level, x, y=None):
        with pyro.plate("points", len(x)), pyro.poutine.mask(mask=y is None or y > 0):
            return pyro.sample("y", dist.LogNormal(level, 0.5), obs=y)

    tasks = series([0.0, 0.4, 1.1], [2.0, 0.0])
    posterior, phi = started(pacoh.MetaModel(center, level, hurdle), tasks)
    truth = [
        on_grid(phi, stats.lognorm(0.5, scale=np.exp(GRID[:, None])).logpdf(y[y > 0]).sum(-1))
        for _, y in tasks
    ]
    np.testing.assert_allclose(log_evidence(posterior, tasks), truth, atol=1e-3)


def test_code_that_branches_on_the_data_loops_over_tasks_only():
    def likelihood(level, x, y=None):
        return NOISY(level + (1 if x.max() > 1 else 0), x, y)

    with pytest.warns(pacoh.PacohWarning, match=r"tasks run in a loop.*test_idioms.py.*x.max"):
        model = pacoh.MetaModel(center, level, likelihood).bind(TASKS)
    assert model.hypotheses.can_vectorize
    found, _ = slope_of(model, TASKS, {"center": torch.tensor(0.2)})
    shifted = [stats.norm(GRID[:, None] + (len(y) > 2), 0.5).logpdf(y).sum(-1) for _, y in TASKS]
    truth = stats.norm.logpdf(0.2) + sum(on_grid({"center": 0.2}, each) for each in shifted)
    assert found == pytest.approx(truth, abs=1e-3)


def test_censored_rows_may_be_taken_out_by_a_boolean_index():
    def likelihood(level, x, y=None):
        if y is None:
            return NOISY(level, x)
        pyro.factor("below", (y <= 0).sum() * torch.special.log_ndtr(-level / 0.5))
        return pyro.sample(
            "y", dist.Normal(level, 0.5).expand(y[y > 0].shape).to_event(1), obs=y[y > 0]
        )

    tasks = series([0.0, 0.4, 1.1], [0.0, 0.0], [0.9, 0.2])
    with pytest.warns(pacoh.PacohWarning, match="tasks run in a loop"):
        posterior = pacoh.fit(
            pacoh.MetaModel(center, level, likelihood),
            tasks,
            "map",
            steps=1,
            seed=0,
            progress=False,
        )
    phi = {"center": posterior.phis["center"].item()}
    terms = stats.norm.logcdf(-GRID / 0.5), stats.norm(GRID, 0.5).logpdf(0.3)
    found = posterior.adapt().predict([1, 2]).log_prob([0.0, 0.3])
    np.testing.assert_allclose(found, [on_grid(phi, each) for each in terms], atol=0.08)


def test_a_point_mixture_with_a_transformed_and_scaled_observation():
    def likelihood(level, x, y=None):
        with pyro.plate("points", len(x)):
            shift = pyro.sample("shift", dist.Bernoulli(0.3))
            with pyro.poutine.scale(scale=0.5):
                pyro.sample("y", dist.Normal(level + shift, 0.8), obs=y.abs().log())

    posterior, phi = started(pacoh.MetaModel(center, lambda c: c, likelihood), TASKS)
    logs = [np.log(np.abs(y.numpy()))[:, None] for _, y in TASKS]
    each = [stats.norm(phi["center"] + np.arange(2), 0.8).pdf(y) ** 0.5 @ [0.7, 0.3] for y in logs]
    np.testing.assert_allclose(
        log_evidence(posterior, TASKS), [np.log(e).sum() for e in each], atol=1e-4
    )


def test_a_summary_lists_each_correlation_once_and_no_constant():
    def model():
        root = pyro.sample("root", dist.LKJCholesky(2, 2.0))
        pyro.sample("whole", dist.Normal(root @ root.T, 1.0).to_event(2))

    rows = pacoh.infer(model, "laplace", seed=0, progress=False).summary().index
    assert [row for row in rows if "root" in row] == ["root[1, 0]", "root[1, 1]"]
    assert sum("whole" in row for row in rows) == 4
