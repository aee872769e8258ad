"""Models whose points depend on one another, against the Gaussian that they all describe."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh.bounds.resampling import Resampler
from pyro_pacoh.inference.target import Target
from pyro_pacoh.model.sparsity import Sparsity
from pyro_pacoh.runtime.isolation import isolated
from tests.model.support import (
    assert_predicts,
    center,
    conditional,
    level,
    log_evidence,
    observing,
    series,
    started,
)

RHO, SIGMA, NOISE = 0.8, 0.6, 0.4
STATIONARY = SIGMA / np.sqrt(1 - RHO**2)
RNG = np.random.default_rng(0)
TASKS = series(*(RNG.normal(size=size).cumsum() / 2 for size in (6, 3, 5)))


def state_covariance(size):
    return STATIONARY**2 * RHO ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def covariance(size):
    return state_covariance(size) + NOISE**2 * np.eye(size)


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float32)


def from_shocks(center, size):
    shocks = pyro.sample("shocks", dist.Normal(0.0, 1.0).expand([size]).to_event(1))
    return center + tensor(np.linalg.cholesky(state_covariance(size))) @ shocks


def filled_in_place(center, x):
    shocks = pyro.sample("shocks", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    state, last = torch.zeros(len(x)), 0
    for t in range(len(x)):
        state[t] = last = RHO * last + (SIGMA if t else STATIONARY) * shocks[t]
    return center + state


def joint_state(center, x):
    fn = dist.MultivariateNormal(center.expand(len(x)), tensor(state_covariance(len(x))))
    return pyro.sample("state", fn)


def step_by_step(center, x, y=None):
    state = 0
    for t in range(len(x)):
        state = pyro.sample(f"state_{t}", dist.Normal(RHO * state, SIGMA if t else STATIONARY))
        pyro.sample(f"y_{t}", dist.Normal(center + state, NOISE), obs=None if y is None else y[t])


def multivariate(center, x, y=None):
    return pyro.sample(
        "y", dist.MultivariateNormal(center.expand(len(x)), tensor(covariance(len(x)))), obs=y
    )


def hmm(hidden):
    """Any further hidden dimension is not observed."""

    def likelihood(center, x, y=None):
        start, shock = (
            dist.Normal(torch.zeros(hidden), s).to_event(1) for s in (STATIONARY, SIGMA)
        )
        noise = dist.Normal(center[None], NOISE).to_event(1)
        fn = dist.GaussianHMM(
            start, RHO * torch.eye(hidden), shock, torch.eye(hidden, 1), noise, duration=len(x)
        )
        return pyro.sample("y", fn, obs=None if y is None else y[:, None])

    return likelihood


NOISY = observing(lambda state, x: dist.Normal(state, NOISE))
# The prior, the likelihood, and the draws behind a prediction unless it is exact.
FORMS = {
    "a prior of x": (lambda center, x: from_shocks(center, len(x)), NOISY, 512),
    "latents in the likelihood": (
        lambda c: c,
        lambda c, x, y=None: NOISY(from_shocks(c, len(x)), x, y),
        512,
    ),
    "filled in place": (filled_in_place, NOISY, 512),
    "a joint latent": (joint_state, NOISY, 512),
    "a site for each step": (lambda c: c, step_by_step, 512),
    "MultivariateNormal": (lambda c: c, multivariate, None),
    "GaussianHMM": (lambda c: c, hmm(1), None),
    "GaussianHMM of two states": (lambda c: c, hmm(2), None),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_ar1_state_of_any_length_forecasts_past_its_context(name):
    prior, likelihood, draws = FORMS[name]
    posterior, phi = started(pacoh.MetaModel(center, prior, likelihood), TASKS)
    truth = [
        stats.multivariate_normal(phi["center"] + 0 * y.numpy(), covariance(len(y))).logpdf(y)
        for _, y in TASKS
    ]
    np.testing.assert_allclose(log_evidence(posterior, TASKS), truth, atol=2e-3)
    padded = pyro.condition(posterior.model.meta(TASKS), {"center": tensor(phi["center"])})
    found = pyro.poutine.trace(padded).get_trace().log_prob_sum().item()
    assert found == pytest.approx(sum(truth) + stats.norm.logpdf(phi["center"]), abs=5e-3)
    for y in (np.array([0.5, 1.6, 2.0, 1.1]), np.zeros(0)):
        adapted = posterior.adapt(np.arange(len(y)), y) if len(y) else posterior.adapt()
        prediction = adapted.predict(len(y) + np.arange(3))
        assert_predicts(prediction, *conditional(phi["center"], covariance(len(y) + 3), y), draws)


def test_a_state_for_each_time_fills_in_between_the_context():
    def prior(center, x):
        return from_shocks(center, int(x.max()) + 1)

    likelihood = observing(lambda state, x: dist.Normal(state[x[:, 0].long()], NOISE))
    times = [[0, 4, 2], [1, 2, 0], [5, 3, 0]]
    tasks = pacoh.Tasks.from_arrays([(each, [0.3, 1.2, -0.4]) for each in times])
    with pytest.warns(pacoh.PacohWarning, match="tasks run in a loop"):
        posterior = pacoh.fit(
            pacoh.MetaModel(center, prior, likelihood), tasks, "map", steps=1, progress=False
        )
    mean = posterior.phis["center"].item()
    truth = [
        stats.multivariate_normal([mean] * 3, covariance(6)[np.ix_(t, t)]).logpdf([0.3, 1.2, -0.4])
        for t in times
    ]
    np.testing.assert_allclose(log_evidence(posterior, tasks), truth, atol=2e-3)
    order, y = [0, 3, 1, 5], np.array([1.5, -0.5])
    prediction = posterior.adapt(order[:2], y).predict(order[2:])
    assert_predicts(prediction, *conditional(mean, covariance(6)[np.ix_(order, order)], y), 512)


def test_a_target_that_depends_on_the_one_before():
    def likelihood(level, x, y=None):
        last = 0.0
        for t in range(len(x)):
            last = pyro.sample(
                f"y_{t}", dist.Normal(level + RHO * last, SIGMA), obs=None if y is None else y[t]
            )

    posterior, phi = started(pacoh.MetaModel(center, level, likelihood), TASKS)
    lags = np.subtract.outer(np.arange(5), np.arange(5))
    response = np.tril(RHO ** np.abs(lags))
    joint = response @ (0.7**2 + SIGMA**2 * np.eye(5)) @ response.T
    y = np.array([0.5, 1.6])
    prediction = posterior.adapt([0, 1], y).predict([2, 3, 4])
    assert_predicts(prediction, *conditional(phi["center"] * response.sum(1), joint, y), 512)


def test_a_task_latent_under_a_multivariate_student():
    def likelihood(center, x, y=None):
        root = tensor(np.linalg.cholesky(covariance(len(x))))
        return pyro.sample("y", dist.MultivariateStudentT(5.0, center.expand(len(x)), root), obs=y)

    posterior, phi = started(pacoh.MetaModel(center, level, likelihood), TASKS)
    grid = np.linspace(-5, 5, 801)

    def log_joint(y):
        each = stats.multivariate_t(shape=covariance(len(y)), df=5).pdf(
            np.subtract.outer(y, grid).T
        )
        return np.log(each @ stats.norm(phi["center"], 0.7).pdf(grid))

    found = posterior.adapt([0, 1], [0.5, 2.5]).predict([2]).log_prob(1.0)
    assert found[0] == pytest.approx(log_joint([0.5, 2.5, 1.0]) - log_joint([0.5, 2.5]), abs=0.03)


def test_a_query_before_its_context_is_reported():
    posterior, _ = started(pacoh.MetaModel(center, lambda c: c, multivariate), TASKS)
    with pytest.warns(pacoh.PacohWarning, match='by="order"'):
        posterior.adapt([0, 2], [0.1, 0.2]).predict([1])


@pytest.mark.filterwarnings("error::pyro_pacoh.PacohWarning")
def test_saving_a_forecaster_asks_it_for_no_earlier_rows(tmp_path):
    posterior, _ = started(pacoh.MetaModel(center, lambda c: c, multivariate), TASKS)
    posterior.save(tmp_path / "a.pacoh")
    loaded = pacoh.load(tmp_path / "a.pacoh", model=posterior.model)
    torch.testing.assert_close(loaded.phis, posterior.phis)


def test_latents_that_cannot_be_carried_on_say_why():
    def prior(center, x):
        return from_shocks(center, len(x)).flip(0)

    posterior, _ = started(pacoh.MetaModel(center, prior, NOISY), TASKS)
    with pytest.raises(pacoh.ModelError, match="new points come last"):
        posterior.adapt([0], [0.1]).predict([1])


def test_three_hundred_gaussian_latents_are_exact():
    tasks = series(RNG.multivariate_normal(np.zeros(300), covariance(300)))
    posterior, phi = started(pacoh.MetaModel(center, *FORMS["a prior of x"][:2]), tasks)
    assert posterior.objective.evidence == pacoh.Exact()
    truth = stats.multivariate_normal(np.full(300, phi["center"]), covariance(300)).logpdf(tasks.y)
    assert log_evidence(posterior, tasks)[0] == pytest.approx(truth, abs=0.01)
    sampled = posterior.leading_fit.evidence(tasks, estimator=pacoh.ImportanceSampling())
    assert sampled.log_evidence.item() == pytest.approx(truth, abs=0.01)


def test_two_hundred_skewed_latents_against_quadrature():
    def likelihood(center, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample(
                "y", dist.Poisson(pyro.sample("extra", dist.Normal(center, 0.5)).exp()), obs=y
            )

    tasks = series(RNG.poisson(np.exp(RNG.normal(0.5, 0.5, 200))))
    model = pacoh.MetaModel(center, lambda c: c, likelihood).bind(tasks)
    grid = np.linspace(-4, 5, 901)

    def truth(at):
        each = stats.poisson(np.exp(grid)).pmf(tasks.y[:, None]) @ stats.norm(at, 0.5).pdf(grid)
        return np.log(each * 0.01).sum()

    batch, values, slopes = model.data.batch(tasks), [], []
    for seed in range(8):
        at = torch.tensor(0.3, requires_grad=True)
        with isolated(seed):
            found = pacoh.ImportanceSampling().estimate(model, {"center": at}, batch, torch.ones(1))
        values.append(found.log_evidence.item())
        slopes.append(torch.autograd.grad(found.log_evidence, at)[0].item())
    assert np.mean(values) == pytest.approx(truth(0.3), abs=4 * stats.sem(values) + 0.05)
    usual = model.default_solver().estimate(model, {"center": at}, batch, torch.ones(1))
    assert 0 < truth(0.3) - usual.log_evidence.item() < 0.002 * 200  # the default is a bound
    slope = (truth(0.301) - truth(0.299)) / 0.002
    assert np.mean(slopes) == pytest.approx(slope, abs=4 * stats.sem(slopes))


def test_a_network_keeps_prior_sampling():
    def prior(center):
        return pyro.sample("w", dist.Normal(center, 2.0).expand([3, 20]).to_event(2))

    likelihood = observing(lambda w, x: dist.Normal((x * w[0] + w[1]).tanh() @ w[2], 0.1))
    assert (
        pacoh.MetaModel(center, prior, likelihood).bind(TASKS).default_solver()
        == pacoh.PriorSampling()
    )


@pytest.mark.parametrize("extra", [0.0, 1.0], ids=["as the first", "with further entries"])
def test_a_sparse_hessian_equals_torchs(extra):
    def density(z, extra):
        chain = (z[..., 2:] - z[..., :1].tanh() * z[..., 1:-1]).square().sum(-1)
        return -chain - z.exp().sum(-1) - extra * z[..., 5] * z[..., 20]

    def target(extra):
        zeros = torch.zeros(1, 1, 40, dtype=torch.float64)
        return Target(lambda z: density(z, extra), zeros, zeros + 1)

    with isolated(0):
        sparsity, u = Sparsity.of(target(0.0)), torch.randn(1, 1, 40, dtype=torch.float64)
        _, found = sparsity.derivatives(target(extra), u, torch.eye(40))
    assert sparsity.colours.max() == 3
    torch.testing.assert_close(found[0], torch.func.hessian(density)(u[0, 0], extra))


def test_dependent_points_are_not_scored_one_by_one_for_a_bound():
    model = pacoh.MetaModel(center, lambda c: c, multivariate).bind(TASKS)
    with pytest.raises(pacoh.ModelError, match="depend on one another"):
        Resampler(model, None, (0.0, 1.0), "likelihood", 1.0, 4)


def wide_by_step(x, task, n_tasks, y=None):
    mean, state = center(), 0
    with pyro.plate("series", n_tasks):
        for t in range(len(x) // n_tasks):
            state = pyro.sample(f"state_{t}", dist.Normal(RHO * state, SIGMA if t else STATIONARY))
            pyro.sample(
                f"y_{t}",
                dist.Normal(mean + state, NOISE),
                obs=None if y is None else y.view(n_tasks, -1)[:, t],
            )


def wide_at_once(x, task, n_tasks, y=None):
    mean = center()
    with pyro.plate("series", n_tasks):
        state = joint_state(mean, x[: len(x) // n_tasks])
        pyro.sample(
            "y",
            dist.Normal(state, NOISE).to_event(1),
            obs=None if y is None else y.view(n_tasks, -1),
        )


def wide_collapsed(x, task, n_tasks, y=None):
    mean = center()
    with pyro.plate("series", n_tasks):
        multivariate(mean, x[: len(x) // n_tasks], None if y is None else y.view(n_tasks, -1))


@pytest.mark.parametrize(
    ("model", "draws"), [(wide_by_step, 512), (wide_at_once, 512), (wide_collapsed, None)]
)
def test_a_hierarchical_model_over_a_wide_array(model, draws):
    tasks = series(*np.random.default_rng(0).normal(size=(3, 4)))
    posterior, phi = started(pacoh.MetaModel.from_model(model, "series"), tasks)
    y = np.array([0.5, 1.6])
    prediction = posterior.adapt([0, 1], y).predict([2, 3, 4])
    assert_predicts(prediction, *conditional(phi["center"], covariance(5), y), draws)
