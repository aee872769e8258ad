"""A model is its three Pyro functions: they choose the solver, and changing them takes effect."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.inspect import get_model_relations
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh import likelihoods

TASKS = pacoh.datasets.Sinusoid().tasks(6, 5)
CONTEXT, QUERY = ([0.0, 1.0], [5.0, 6.0]), [-1.0, 2.0]
TINY = pacoh.kernels.Network((3,))
READY = {pacoh.Linear: {}, pacoh.GP: {"network": TINY}, pacoh.BNN: {"network": pacoh.MLP((3,))}}


def fit(model, tasks=TASKS, steps=1, **options):
    return pacoh.fit(model, tasks, "map", steps=steps, seed=0, progress=False, **options)


def unmoved(model, tasks=TASKS):
    """A fit that stays where it starts, which is the same φ for models of one hyper-prior."""
    return fit(model, tasks, learning_rate=1e-12)


def uneven(sizes, inputs=1, seed=0):
    rng = np.random.default_rng(seed)
    return pacoh.Tasks.from_arrays(
        [(rng.normal(size=(m, inputs)), rng.normal(size=m)) for m in sizes]
    )


@pytest.mark.parametrize("family", READY)
def test_a_fit_and_a_prediction_run_the_pyro_functions(family):
    calls = []

    class Counting(family):
        def prior(self, *args, **kwargs):
            calls.append("prior")
            return super().prior(*args, **kwargs)

        def likelihood(self, *args, **kwargs):
            calls.append("likelihood")
            return super().likelihood(*args, **kwargs)

    def count(steps):
        calls.clear()
        return fit(Counting(**READY[family]), steps=steps), calls.count("likelihood")

    (_, few), (posterior, more) = count(1), count(6)
    assert more >= few + 5
    calls.clear()
    found = posterior.adapt(*CONTEXT).predict(QUERY).mean
    assert {"prior", "likelihood"} <= set(calls)
    usual = fit(family(**READY[family]), steps=6).adapt(*CONTEXT).predict(QUERY).mean
    np.testing.assert_allclose(found, usual, rtol=1e-6)


@pytest.mark.parametrize("family", READY)
@pytest.mark.parametrize("where", ["prior", "likelihood"])
@pytest.mark.parametrize("factor", [1.0, 3.0])
def test_an_affine_change_of_f_is_exact(family, where, factor):
    def changed(hypothesis):
        return hypothesis._replace(f=factor * hypothesis.f + 2)

    class ByPrior(family):
        def prior(self, *args, **kwargs):
            return changed(super().prior(*args, **kwargs))

    class ByLikelihood(family):
        def likelihood(self, hypothesis, *args, **kwargs):
            return super().likelihood(changed(hypothesis), *args, **kwargs)

    options = READY[family] | {"likelihood": likelihoods.Gaussian(0.3)}
    mine = unmoved((ByPrior if where == "prior" else ByLikelihood)(**options))
    before, after = (each.adapt().predict(QUERY) for each in (unmoved(family(**options)), mine))
    shift, unit = TASKS.y.mean().item(), TASKS.y.std(correction=0).item()
    is_exact = family is not pacoh.BNN or factor == 1  # its noise level is then one more latent
    assert mine.model.is_exact == is_exact
    error = 1e-4 if is_exact else after.function_stddev.max()
    np.testing.assert_allclose(
        after.mean, shift + factor * (before.mean - shift) + 2 * unit, atol=error
    )
    if is_exact:
        np.testing.assert_allclose(
            after.function_stddev, factor * before.function_stddev, rtol=1e-3
        )


@pytest.mark.parametrize("family", [pacoh.Linear, pacoh.GP])
def test_a_further_site_is_integrated_out(family, tmp_path):
    class WithOffset(family):
        def prior(self, *args, **kwargs):
            offset = pyro.sample("offset", dist.Normal(0.0, 2.0))
            drawn = super().prior(*args, **kwargs)
            return drawn._replace(f=drawn.f + offset)

    options = READY[family] | {"likelihood": likelihoods.Gaussian(0.3), "task_scale": False}
    mine, usual = unmoved(WithOffset(**options)), unmoved(family(**options))
    assert mine.model.default_solver() == pacoh.Exact()
    added = (mine.adapt().predict(QUERY).stddev ** 2) - usual.adapt().predict(QUERY).stddev ** 2
    np.testing.assert_allclose(added, 4 * TASKS.y.var(correction=0), rtol=1e-4)
    assert mine.adapt(*CONTEXT).sample(50, seed=0)["offset"].shape == (50,)

    mine.save(tmp_path / "prior")
    again = pacoh.load(tmp_path / "prior", model=WithOffset(**options))
    np.testing.assert_allclose(*(p.adapt(*CONTEXT).predict(QUERY).mean for p in (again, mine)))


def test_a_likelihood_of_ones_own_sees_counts_as_they_are():
    class Counts(pacoh.Linear):
        def likelihood(self, hypothesis, x, y=None, **extras):
            with pyro.plate("points", len(x)):
                return pyro.sample("y", dist.Poisson(hypothesis.f.exp()), obs=y)

    rng = np.random.default_rng(0)
    tasks = pacoh.Tasks.from_arrays([(rng.normal(size=6), rng.poisson(4.0, 6)) for _ in range(8)])
    prediction = fit(Counts(), tasks, steps=40).adapt([0.0, 1.0], [4, 4]).predict([0.5])
    assert prediction.kind == "counts"
    assert prediction.mean[0] == pytest.approx(4, abs=1)
    assert replace(Counts(likelihoods.Poisson()), scale=1.0).observation == likelihoods.Poisson()


def test_a_parameter_that_nothing_would_learn_is_refused():
    class WithParameter(pacoh.Linear):
        def prior(self, *args, **kwargs):
            drawn = super().prior(*args, **kwargs)
            return drawn._replace(f=drawn.f + pyro.param("shift", torch.zeros(())))

    with pytest.raises(pacoh.ModelError, match=r"shift.*hyper_prior"):
        WithParameter().bind(TASKS)


@pytest.mark.parametrize("family", READY)
def test_a_ready_models_functions_make_the_same_model(family):
    ready = family(**READY[family]).bind(TASKS)
    mixed = pacoh.MetaModel(ready.hyper_prior, ready.prior, ready.likelihood)
    ours, theirs = unmoved(mixed), unmoved(family(**READY[family]))
    phi, batch = ours.guide(), ready.data.batch(TASKS)
    found = (p.model.closed_form.log_evidence(phi, batch, batch.sizes / 5) for p in (ours, theirs))
    torch.testing.assert_close(*found)


def test_a_ready_prior_takes_a_users_likelihood():
    def likelihood(hypothesis, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Normal(hypothesis.f, 0.25), obs=y)

    fixed = pacoh.Linear(likelihoods.Gaussian(0.25, spread=0))
    ready = fixed.bind(TASKS)
    mine = fit(pacoh.MetaModel(ready.hyper_prior, ready.prior, likelihood), steps=3)
    phi, batch = mine.guide(), ready.data.batch(TASKS)
    found = (m.closed_form.log_evidence(phi, batch, batch.sizes / 5) for m in (mine.model, ready))
    torch.testing.assert_close(*found)


def hyper_prior():
    return pyro.sample("spread", dist.LogNormal(torch.tensor(0.0, dtype=torch.float64), 0.5))


def observe(mean, x, y=None):
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(mean, 0.3), obs=y)


def check_against_algebra(model, tasks, covariance):
    """ln Z, and a prediction, by the multivariate normal of the targets."""
    posterior = fit(model, tasks)
    assert posterior.objective.evidence == pacoh.Exact()
    spread = posterior.sample()["spread"].item()

    def whole(x):
        return spread**2 * covariance(np.asarray(x)) + 0.09 * np.eye(len(x))

    truth = [stats.multivariate_normal.logpdf(y, cov=whole(x)) for x, y in tasks]
    np.testing.assert_allclose(posterior.evidence(tasks).log_evidence[0], truth, rtol=1e-5)
    (x, y), new = tasks[1], tasks[2].x
    both, m = whole(np.vstack([x, new])), len(x)
    gain = np.linalg.solve(both[:m, :m], both[:m, m:]).T
    found = posterior.adapt(x, y).predict(new)
    np.testing.assert_allclose(found.mean, gain @ y.numpy(), atol=1e-5)
    np.testing.assert_allclose(
        found.stddev**2, np.diag(both[m:, m:] - gain @ both[:m, m:]), rtol=1e-4
    )


@pytest.mark.parametrize("inputs", [2, 20, 1500])
def test_a_users_linear_model_is_exact(inputs):
    def prior(spread):
        w = pyro.sample("w", dist.Normal(0.0, spread).expand([inputs]).to_event(1))
        return pyro.sample("b", dist.Normal(w[0], spread)), w

    model = pacoh.MetaModel(hyper_prior, prior, lambda h, x, y=None: observe(h[0] + x @ h[1], x, y))

    def covariance(x):
        design = np.c_[np.ones(len(x)), x + np.eye(inputs)[0]]
        return design @ design.T

    check_against_algebra(model, uneven((1, 4, 6), inputs), covariance)


@pytest.mark.parametrize("whitened", [False, True])
def test_a_users_gaussian_process_is_exact(whitened):
    def kernel(x):
        return torch.exp(-((x - x.T) ** 2) / 2) + 1e-6 * torch.eye(len(x))

    def prior(spread, x):
        root = spread * torch.linalg.cholesky(kernel(x))
        if whitened:
            return root @ pyro.sample("u", dist.Normal(x.new_zeros(len(x)), 1.0).to_event(1))
        return pyro.sample("f", dist.MultivariateNormal(x.new_zeros(len(x)), scale_tril=root))

    model = pacoh.MetaModel(hyper_prior, prior, observe)
    check_against_algebra(model, uneven((1, 4, 6, 50)), lambda x: kernel(torch.tensor(x)).numpy())


def weights(spread):
    return pyro.sample("w", dist.Normal(0.0, spread).expand([5]).to_event(1))


@pytest.mark.parametrize(
    "mean",
    [
        lambda w, x: (x @ w).tanh(),
        lambda w, x: x @ w + 0.01 * w[0] ** 2,
        lambda w, x: (x @ w).clamp(max=5.0),
        lambda w, x: torch.where(x[:, 0] > 9, w[0] * w[1], x @ w),  # in one row of one task
    ],
)
def test_what_is_not_linear_is_sampled(mean):
    tasks = uneven((4,) * 30, 5)
    tasks = replace(
        tasks, x=tasks.x.index_put((torch.tensor(45), torch.tensor(0)), tasks.x.new_tensor(10.0))
    )
    model = pacoh.MetaModel(hyper_prior, weights, lambda w, x, y=None: observe(mean(w, x), x, y))
    assert isinstance(model.bind(tasks).default_solver(), pacoh.ImportanceSampling)


@pytest.mark.parametrize(
    "family", [lambda f: dist.Poisson(f.exp()), lambda f: dist.Bernoulli(logits=f)]
)
def test_a_smooth_observation_is_variational(family):
    def likelihood(w, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", family(x @ w / 3), obs=y)

    tasks = uneven((3, 6), 5)
    tasks = replace(tasks, y=(tasks.y > 0).double())
    posterior = fit(pacoh.MetaModel(hyper_prior, weights, likelihood), tasks)
    assert isinstance(posterior.objective.evidence, pacoh.Variational)
    sampled = posterior.evidence(tasks, estimator=pacoh.ImportanceSampling(20_000)).log_evidence
    gap = sampled - posterior.evidence(tasks).log_evidence
    assert np.all((gap > -0.01) & (gap < 0.02 * tasks.sizes))


@pytest.mark.parametrize(
    ("family", "shared", "own"),
    [
        (pacoh.Linear, "center", "w"),
        (pacoh.GP, "task_scale.df_above_2", "whitened"),
        (pacoh.BNN, "loc", "weights"),
    ],
)
def test_pyro_sees_the_plate_of_tasks(family, shared, own):
    relations = get_model_relations(family(**READY[family]).generative(TASKS[:1], observed=True))
    assert {f"task0/{own}", "task0/y"} <= set(relations["plate_sample"]["tasks"])
    assert shared not in relations["plate_sample"]["tasks"]
    parents = relations["sample_sample"]
    assert f"task0/{own}" in parents["task0/y"]
    assert shared in parents[f"task0/{own}"] + parents.get("task0/precision", [])
