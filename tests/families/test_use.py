"""GP and Linear as people use them: odd data, their own parts, files and mistakes."""

from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

import pyro_pacoh as pacoh
from pyro_pacoh import kernels, likelihoods, means
from pyro_pacoh.runtime.isolation import isolated, validation
from tests.families import helpers

FAMILIES = pytest.mark.parametrize("family", [pacoh.GP, pacoh.Linear])


def fit(model, tasks, method=None, **options):
    return pacoh.fit(model, tasks, method, **({"seed": 0, "progress": False} | options))


def counts(f, rng):
    return rng.poisson(np.exp(f + 5)).astype(float)


CASES = {
    "gp": (pacoh.GP(), {"covariates": 1}),
    "essay": (pacoh.GP.essay(), {}),
    "vanilla": (pacoh.GP.vanilla(), {}),
    "parts": (
        pacoh.GP(
            means.Constant() + means.Learned(network=kernels.Network([4])),
            kernels.Columns(kernels.Periodic(), [0]) * kernels.Matern(0.5) + kernels.Constant(),
        ),
        {"target": lambda f, rng: np.c_[f, f**2]},
    ),
    "counts": (pacoh.GP(likelihood=likelihoods.NegativeBinomial()), {"target": counts}),
    "two-classes": (pacoh.GP(), {"target": lambda f, rng: np.where(f > 0, "yes", "no")}),
    "linear": (pacoh.Linear(), {"covariates": 1}),
    "heavy-tails": (pacoh.Linear(likelihoods.StudentT(df=4, warp=likelihoods.Skew())), {}),
    "classes": (pacoh.Linear(), {"target": lambda f, rng: rng.choice(list("abc"), len(f))}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", ["map", "vi", "svgd"])
def test_a_saved_prior_predicts_the_same(name, method, tmp_path):
    model, data = CASES[name]
    tasks = helpers.tasks(**data)
    posterior = fit(model, tasks, method, steps=2)
    posterior.save(tmp_path / "prior.pacoh")
    loaded = pacoh.load(tmp_path / "prior.pacoh")
    assert loaded.model == posterior.model
    before, after = (each.adapt_many(tasks).predict(tasks) for each in (posterior, loaded))
    np.testing.assert_array_equal(before.log_prob(tasks.y), after.log_prob(tasks.y))
    assert np.isfinite(before.stddev).all()


@FAMILIES
@pytest.mark.parametrize("size", [1, 3])
def test_no_axis_is_taken_for_another(family, size):
    """Particles, tasks, points, inputs and target columns all have one size."""
    target = {"target": lambda f, rng: f[:, None] * np.arange(1, size + 1)}
    tasks = helpers.tasks([size] * size, inputs=size, covariates=size, **target)
    posterior = fit(family(), tasks, pacoh.SVGD(size), steps=2)
    together = posterior.evidence(tasks).log_evidence
    mean = posterior.adapt_many(tasks).predict(tasks).mean.reshape(size, -1)
    for i in range(size):
        own = []
        for k in range(size):
            phis = {name: value[k : k + 1] for name, value in posterior.phis.items()}
            alone = posterior.evidence(tasks[[i]], phis=phis).log_evidence
            np.testing.assert_allclose(together[k, i], alone.item())
            single = posterior.with_fits(priors=posterior.priors[k : k + 1])
            own.append(single.adapt_many(tasks[[i]]).predict(tasks[[i]]).mean.ravel())
        np.testing.assert_allclose(mean[i], np.mean(own, 0))


@pytest.mark.parametrize("name", ["gp", "counts", "linear", "heavy-tails"])
def test_padding_changes_nothing(name):
    model, data = CASES[name]
    tasks = helpers.tasks((1, 3, 20), **data)
    posterior = fit(model, tasks, "map", steps=2)

    def results(some):
        prediction = posterior.adapt_many(some).predict(some)
        return posterior.evidence(some).log_evidence[0], prediction.log_prob(some.y)

    alone = zip(*(results(tasks[[i]]) for i in range(3)), strict=True)
    for together, parts in zip(results(tasks), alone, strict=True):
        np.testing.assert_allclose(together, np.concatenate(parts), rtol=1e-7)


@FAMILIES
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_constant_targets_and_a_fixed_input(family, dtype):
    tasks = pacoh.Tasks.from_arrays([([5.0] * size, [7.0] * size) for size in (1, 4, 30)])
    posterior = fit(family(), tasks, "map", steps=200, learning_rate=0.2, dtype=dtype)
    for context in ([], [[5.0] * 30, [7.0] * 30]):
        prediction = posterior.adapt(*context).predict([5.0, 5.0, 5.1])
        np.testing.assert_allclose(prediction.mean, 7, atol=0.02)
        np.testing.assert_allclose(prediction.sample(5, seed=0), 7, atol=0.1)


@FAMILIES
def test_pyros_own_tools_take_the_models(family):
    tasks = helpers.tasks(covariates=1)
    posterior, model = fit(family(), tasks, steps=2), family()
    with isolated(0), validation(True):
        gibbs = posterior.model.gibbs(
            posterior.guide(), *tasks[2], beta=2.0, covariates=tasks.covariates[2]
        )
        for view in (model.meta(tasks), gibbs):
            svi = SVI(view, AutoNormal(view), pyro.optim.Adam({}), Trace_ELBO())
            assert np.isfinite(svi.step())
        drawn = Predictive(model.generative(tasks), guide=posterior.guide, num_samples=2)()
    assert drawn["y"].shape[-1] == len(tasks.y)


@FAMILIES
def test_pyros_svi_on_a_gibbs_model_reaches_the_closed_form(family):
    model = family(likelihood=likelihoods.Gaussian(0.7, 0), task_scale=False)
    tasks = helpers.tasks((3, 4))
    posterior = fit(model, tasks, "map", steps=2)
    with isolated(0):
        phi = posterior.guide()
        gibbs = posterior.model.gibbs(phi, *tasks[0], beta=6.0)
        guide = AutoMultivariateNormal(gibbs, init_scale=0.3)
        optimiser = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.99})
        svi = SVI(gibbs, guide, optimiser, Trace_ELBO())
        for _ in range(400):
            svi.step()
        elbos = -np.array([svi.evaluate_loss() for _ in range(100)])
    # The guide can equal this Gaussian posterior, and then the ELBO is ln Z.
    batch, power = posterior.model.data.batch(tasks, [0]), torch.tensor([2.0], dtype=torch.float64)
    exact = posterior.model.closed_form.log_evidence(phi, batch, power).item()
    error = 4 * elbos.std() / 10
    assert exact - 0.1 - error < elbos.mean() < exact + error
    assert error < 0.25


@pytest.mark.parametrize("method", ["vi", pacoh.SVGD(particles=64)], ids=["vi", "svgd"])
def test_an_optimised_gibbs_posterior_nears_the_exact_one(method):
    tasks = helpers.tasks((4, 3))
    posterior, _ = helpers.unfitted(pacoh.GP(likelihood=likelihoods.Gaussian(0.7, 0)), tasks)
    exact, found = (
        posterior.adapt(*tasks[0], method=each).predict(tasks[1].x) for each in ("exact", method)
    )
    assert np.all(abs(found.mean - exact.mean) < 0.5 * exact.function_stddev)
    np.testing.assert_allclose(found.stddev, exact.stddev, rtol=0.2)


@dataclass(frozen=True)
class Brownian(kernels.Kernel):
    def hyper_prior(self, sizes):
        return {"rate": dist.Gamma(torch.tensor(2.0, **sizes.like), 1.0)}

    def __call__(self, values, a, b):
        return values["rate"] * torch.minimum(a.x, b.x.mT)


def test_a_kernel_of_ones_own_learns_its_hyper_parameter():
    rng, time = np.random.default_rng(0), np.arange(1.0, 21)
    tasks = pacoh.Tasks.from_arrays([(time, rng.normal(0, 2, 20).cumsum()) for _ in range(20)])
    model = pacoh.GP.plain(means.Zero(), Brownian(), likelihood=likelihoods.Gaussian(0.01, 0))
    scaling = pacoh.Scaling.identity(tasks.schema)
    posterior = fit(model, tasks, "map", steps=150, batch_size=20, scaling=scaling)
    squares = np.diff(tasks.y.reshape(20, 20), prepend=0) ** 2
    # The mode over ln(rate) solves rate² + (400/2 − 2) rate = Σ squares / 2.
    expected = np.roots([1, 198, -squares.sum() / 2]).max()
    assert posterior.phis["kernel.rate"].item() == pytest.approx(expected, rel=0.01)


def test_the_vanilla_gp_learns_from_the_context_and_not_from_past_tasks():
    tasks, others = helpers.tasks((9, 9)), helpers.tasks((9, 9), target=lambda f, rng: 5 - f)
    x, scaling = np.linspace(-2, 2, 30), pacoh.Scaling.identity(tasks.schema)
    first, second = (fit(pacoh.GP.vanilla(), each, scaling=scaling) for each in (tasks, others))
    np.testing.assert_allclose(first.priors, second.priors, atol=1e-6)
    noise = np.random.default_rng(0).normal(size=30)
    quiet, loud = (
        first.adapt(np.c_[x, x], x + sd * noise).predict([[0, 0]]).noise_stddev for sd in (0.1, 1)
    )
    assert quiet < 0.2
    assert loud > 0.5


def test_heavy_tails_shrug_off_an_outlier():
    tasks, x = helpers.tasks([10] * 4, inputs=1), np.linspace(-1, 1, 9)
    y = np.where(np.arange(9) == 4, 30.0, 0.0)

    def pull(kind):
        """How far the outlier moves the prediction at its own input."""
        kernel = kernels.SquaredExponential(spread=0)
        model = pacoh.GP.plain(means.Constant(), kernel, likelihood=kind(0.2, spread=0))
        posterior, _ = helpers.unfitted(model, tasks)
        whole, clean = posterior.adapt(x, y), posterior.adapt(x[y == 0], y[y == 0])
        return abs(whole.predict([0.0]).mean - clean.predict([0.0]).mean)

    assert pull(likelihoods.StudentT) < 0.01
    assert pull(likelihoods.Gaussian) > 2


def test_large_tasks_are_fitted_in_blocks_and_the_largest_contexts_refused():
    tasks = helpers.tasks((6000, 5, 5))
    posterior = fit(pacoh.GP(), tasks, steps=2, batch_size=3)
    assert isinstance(posterior.objective.evidence, pacoh.Blocks)
    with pytest.raises(pacoh.InputError, match=r"context of 6,000 points.*Linear"):
        posterior.adapt(*tasks[0])
    prediction = posterior.adapt(*tasks[1]).predict(np.tile(tasks[0].x, (2, 1)))
    np.testing.assert_allclose(*prediction.mean.reshape(2, -1))  # across chunks
    with pytest.raises(pacoh.InputError, match="joint draw of 12,000 points"):
        prediction.sample()
    linear = fit(pacoh.Linear(), tasks, steps=2).adapt(*tasks[0])
    assert linear.predict(tasks[0].x).sample(2).shape == (2, 6000)


def test_printing_shows_every_hyper_prior():
    posterior = fit(pacoh.GP(), helpers.tasks(), steps=1)
    assert repr(pacoh.GP(task_scale=False)) == "GP(task_scale=False)"
    for text in (str(pacoh.GP()), str(posterior.model)):
        assert all(name in text for name in posterior.phis)
    assert "likelihood.noise  fixed at 0.3" in str(pacoh.Linear(likelihoods.Gaussian(0.3, 0)))


@pytest.mark.parametrize(
    ("likelihood", "bad", "wanted"),
    [
        (likelihoods.Poisson(), 1.5, "whole numbers"),
        (likelihoods.NegativeBinomial(), -1.0, "whole numbers"),
        (likelihoods.Bernoulli(), 2.0, "0 and 1"),
        (likelihoods.Gaussian(warp=likelihoods.Log()), 0.0, "positive"),
    ],
)
def test_impossible_targets_are_named(likelihood, bad, wanted):
    good, wrong = ([0.0, 1.0], [1.0, 1.0]), ([0.0, 1.0], [1.0, bad])
    model = pacoh.GP(likelihood=likelihood)
    with pytest.raises(pacoh.InputError, match=f"Task 1, row 3, has {bad:g}.*{wanted}"):
        fit(model, pacoh.Tasks.from_arrays([good, wrong]))
    with pytest.raises(pacoh.InputError, match=wanted):
        fit(model, pacoh.Tasks.from_arrays([good]), steps=1).adapt(*wrong)


LETTERS = helpers.tasks(**CASES["classes"][1])


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda: pacoh.GP(kernel=kernels.Matern), "with brackets"),
        (lambda: pacoh.GP(kernel="rbf"), "kernels.Matern"),
        (lambda: pacoh.Linear("poisson"), "likelihoods"),
        (lambda: kernels.Matern() + 1, "Constant"),
        (lambda: kernels.Matern(2), "0.5, 1.5 or 2.5"),
        (lambda: kernels.Matern(lengthscale=-1), "positive"),
        (lambda: likelihoods.Gaussian(spread=-1), "0 to fix"),
        (lambda: likelihoods.StudentT(df=1), "above 2"),
        (lambda: likelihoods.StudentT(warp=likelihoods.Log()), "Skew"),
        (lambda: fit(pacoh.GP(network=None), helpers.tasks()), "network="),
        (lambda: fit(pacoh.GP(rank=2), helpers.tasks()), "several targets"),
        (lambda: pacoh.Linear(rank=-1), "at least 0"),
        (lambda: fit(pacoh.Linear(likelihoods.Poisson()), LETTERS), "Categorical"),
        (lambda: fit(pacoh.Linear(likelihoods.Categorical()), helpers.tasks()), "category"),
        (
            lambda: fit(pacoh.GP(), helpers.tasks(), objective=pacoh.PACOH(pacoh.Variational())),
            "Leave the choice",
        ),
        (
            lambda: fit(pacoh.GP(kernel=kernels.Columns(kernels.Matern(), [2])), helpers.tasks()),
            "0 to 1",
        ),
    ],
)
def test_mistakes_name_their_cure(mistake, cure):
    with pytest.raises(pacoh.PacohError, match=cure):
        mistake()


def test_a_kernel_that_is_not_positive_definite_is_refused_in_words():
    class Distance(pacoh.kernels.Kernel):
        def __call__(self, values, a, b):
            return (a.x - b.x.mT).abs()

    with pytest.raises(pacoh.ModelError, match="A kernel must be symmetric"):
        pacoh.fit(pacoh.GP(kernel=Distance()), pacoh.datasets.Sinusoid().tasks(), progress=False)
