"""Guides and NUTS at both levels, against the conjugate model's closed forms."""

import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide
from pyro.nn import PyroModule, PyroParam
from torch.distributions import constraints

import pyro_pacoh as pacoh
from pyro_pacoh import settings
from tests import conjugate

TASKS = conjugate.tasks([3, 4, 5, 6])
fit = partial(pacoh.fit, conjugate.model(), TASKS, seed=0, progress=False)
infer = partial(pacoh.infer, seed=0, progress=False)


def gaussian(site, start):
    loc = pyro.param("loc", start)
    root = pyro.param("root", 0.3 * torch.eye(2), constraint=constraints.lower_cholesky)
    pyro.sample(site, dist.MultivariateNormal(loc, scale_tril=root))


def hyper_guide():
    gaussian("center", torch.zeros(2))


def task_guide(phi, x, y):
    assert len(y) in (5, 6)
    gaussian("w", phi["center"] + 0 * (1 / x).sum())  # padding would make this NaN


def by_sites(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(pyro.poutine.block(model, expose=["rate"])))
    guide.append(autoguide.AutoDiagonalNormal(pyro.poutine.block(model, hide=["rate"])))
    return guide


def two_sites():
    pyro.sample("rate", dist.LogNormal(1.0, 0.3))
    with pyro.plate("pair", 2):
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("level", dist.Normal(0.0, 1.0)), 1.0),
            obs=torch.full((2,), 2.0),
        )


class ModuleGuide(PyroModule):
    def __init__(self):
        super().__init__()
        self.scale = PyroParam(torch.ones(3), constraints.positive)
        self.layer = torch.nn.Linear(1, 3)

    def forward(self):
        loc = self.layer(torch.zeros(1))
        pyro.sample("rate", dist.LogNormal(loc[0], self.scale[0]))
        with pyro.plate("pair", 2):
            pyro.sample("level", dist.Normal(loc[1:], self.scale[1:]))


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(settings, "registry", {})


def assert_follows(draws, mean, covariance, tolerance):
    spread = np.sqrt(np.diag(covariance))
    assert np.abs((draws.mean(0) - mean) / spread).max() < tolerance
    np.testing.assert_allclose(draws.std(0), spread, rtol=tolerance)


@pytest.mark.filterwarnings("error")
def test_a_hand_written_guide_finds_the_hyper_posterior():
    posterior = fit(hyper_guide, steps=150)
    assert_follows(posterior.sample(4000, 0)["center"], *conjugate.hyper_posterior(TASKS), 0.15)
    assert not pyro.get_param_store().keys()


def test_a_fitted_guide_can_go_to_another_process():
    fitted = infer(two_sites, by_sites, steps=2)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fitted)).sample(3, 0), fitted.sample(3, 0))


@pytest.mark.parametrize(
    "guide",
    [by_sites, ModuleGuide(), autoguide.AutoNormal(two_sites)],
    ids=["list", "module", "instance"],
)
def test_guides_that_name_their_sites(guide):
    fitted = infer(two_sites, pacoh.Guide(guide, samples=32), steps=150, learning_rate=0.1)
    draws = fitted.sample(4000, seed=0)
    found = np.column_stack([draws["rate"].log(), draws["level"]])
    assert_follows(found, np.ones(3), np.diag([0.09, 0.5, 0.5]), 0.15)
    log_evidence = 2 * dist.Normal(0.0, 2**0.5).log_prob(torch.tensor(2.0)).item()
    assert np.mean(fitted.history["objective"][-10:]) == pytest.approx(log_evidence, abs=0.05)
    if isinstance(guide, ModuleGuide):
        assert guide.scale.tolist() == [1.0] * 3


@pytest.mark.parametrize("method", [task_guide, autoguide.AutoMultivariateNormal, "nuts"])
def test_the_gibbs_posterior(method):
    posterior = fit("map", steps=2, chains=2)
    adapted = posterior.adapt_many(TASKS[2:], method=pacoh.Optimised(method, 120, 0.1, draws=1000))
    for position, (x, y) in enumerate(TASKS[2:]):
        truths = [
            conjugate.gibbs_posterior(each, x, y) for each in posterior.phis["center"].numpy()
        ]
        means = np.array([mean for mean, _ in truths])
        covariance = truths[0][1] + np.cov(means.T, ddof=0)
        assert_follows(adapted[position].sample(2000)["w"], means.mean(0), covariance, 0.2)


@pytest.mark.parametrize(
    ("method", "stop"),
    [
        (partial(autoguide.AutoLowRankMultivariateNormal, rank=1), 3),
        (hyper_guide, 3),
        (pacoh.NUTS(walkers=2), 4),
        (pacoh.NUTS(walkers=2), 11),
    ],
)
def test_a_saved_fit_resumes_exactly(method, stop, tmp_path):
    path, options = tmp_path / "prior.pacoh", {"steps": 16, "chains": 1}
    fit(method, stop_after=stop, **options).save(path)
    given = {"method": method} if method is hyper_guide else {}
    with pytest.warns(pacoh.PacohWarning, match="never finished"):
        loaded = pacoh.load(path, model=conjugate.model(), **given)
    resumed, unbroken = loaded.resume(TASKS, progress=False), fit(method, **options)
    assert resumed.priors.equal(unbroken.priors)
    assert resumed.history.equals(unbroken.history)


@pytest.mark.filterwarnings("ignore:.*never finished")
def test_a_guide_is_needed_again_unless_it_is_registered(registry, tmp_path):
    path, paused = tmp_path / "prior.pacoh", fit(hyper_guide, steps=4, stop_after=2)
    load = partial(pacoh.load, path, model=conjugate.model())
    paused.save(path)
    with pytest.raises(pacoh.InputError, match=r"load\(path, method="):
        load().resume(TASKS, progress=False)
    with pytest.raises(pacoh.InputError, match=r"fitted by Guide\(hyper_guide"):
        load(method=task_guide)
    pacoh.register(hyper_guide)
    paused.save(path)
    assert load().resume(TASKS, progress=False).priors.equal(fit(hyper_guide, steps=4).priors)


@dataclass(frozen=True)
class Ascend(pacoh.GradientMethod):
    points: int = 2

    name = "ascend"

    def start(self, target):
        return target.start(self.points)

    def ascent(self, target):
        return target.score


@dataclass(frozen=True)
class Steady(pacoh.kernels.Kernel):
    size: float = 1.0

    def hyper_prior(self, sizes):
        return {}

    def __call__(self, values, a, b):
        return self.size * (a.x @ b.x.mT + 1)


def test_a_registered_kernel_and_method_are_saved_by_name(registry, tmp_path):
    path = tmp_path / "prior.pacoh"
    pacoh.register(Ascend), pacoh.register(Steady)
    model = pacoh.GP.plain(pacoh.means.Linear(), Steady(0.5) + pacoh.kernels.Matern())
    posterior = pacoh.fit(model, TASKS, "ascend", steps=2, seed=0, progress=False)
    posterior.save(path)
    loaded, (x, y) = pacoh.load(path), TASKS[0]
    assert (loaded.model, loaded.method) == (model, Ascend())
    np.testing.assert_array_equal(
        *(each.adapt(x, y).predict(x).mean for each in (loaded, posterior))
    )
    settings.registry.clear()
    with pytest.raises(pacoh.FormatError, match=r"register\(Steady\)"):
        pacoh.load(path)


def test_a_file_can_name_only_what_is_known(registry):
    with pytest.raises(KeyError):
        settings.decode({"autoguide": "__builtins__"})
    calls = []
    pacoh.register(lambda: calls.append(1), name="guide")
    with pytest.raises(pacoh.FormatError):
        settings.decode({"registered": "guide", "fields": {}})
    assert not calls


def positive():
    pyro.sample("rate", dist.Gamma(2.0, 1.0))


def loc():
    return pyro.param("loc", torch.tensor(1.0))


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda: pyro.sample("rat", dist.LogNormal(loc(), 1.0)), "must draw the site 'rate'"),
        (lambda: pyro.sample("rate", dist.Normal(loc(), 1.0)), "whole real line"),
        (lambda: pyro.sample("rate", dist.Delta(loc())), "single point"),
        (lambda: pyro.sample("rate", dist.Poisson(loc())), "rsample"),
        (lambda: pyro.sample("rate", dist.LogNormal(0.0, 1.0)), "nothing to train"),
        (lambda x, y: y.mean(), "no data in fit"),
        (autoguide.AutoNormal(lambda x: positive()), "Pass its class"),
    ],
)
def test_mistakes_in_a_guide(guide, message):
    with pytest.raises(pacoh.ModelError, match=message):
        infer(positive, guide)


def test_a_guide_of_betas_and_dirichlets_finds_the_conjugate_posterior():
    """torch's own sampler of these has no gradient under vmap."""
    counts = torch.tensor([12.0, 6.0, 2.0])

    def model():
        share = pyro.sample("share", dist.Beta(2.0, 2.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("heads", dist.Binomial(20, share), obs=torch.tensor(14.0))
        pyro.factor("rolls", counts @ shares.log())

    def guide():
        found = pyro.param("found", torch.full([5], 3.0), constraint=constraints.positive)
        pyro.sample("share", dist.Beta(found[0], found[1]))
        pyro.sample("shares", dist.Dirichlet(found[2:]))

    draws = infer(model, pacoh.Guide(guide, samples=128), steps=300).sample(4000, seed=0)
    truths = {"share": dist.Beta(16.0, 8.0), "shares": dist.Dirichlet(1 + counts)}
    for name, exact in truths.items():
        np.testing.assert_allclose(draws[name].mean(0), exact.mean, atol=0.01)
        np.testing.assert_allclose(draws[name].std(0), exact.stddev, rtol=0.06)


def test_a_gamma_guide_finds_a_tasks_conjugate_posterior():
    def likelihood(rate, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Poisson(rate), obs=y)

    def guide(phi):
        mean = pyro.param("mean", phi["level"], constraint=constraints.positive)
        count = pyro.param("count", torch.tensor(4.0), constraint=constraints.positive)
        pyro.sample("rate", dist.Gamma(count, count / mean))

    model = pacoh.MetaModel(
        lambda: pyro.sample("level", dist.LogNormal(1.0, 0.01)),
        lambda level: pyro.sample("rate", dist.Gamma(4.0, 4.0 / level)),
        likelihood,
    )
    tasks = pacoh.Tasks.from_arrays([([0, 1], [7, 9]), ([0, 1], [2, 1])])
    posterior = pacoh.fit(model, tasks, "laplace", seed=0, progress=False)
    rate = posterior.adapt(*tasks[0], method=guide).sample(4000, seed=0)["rate"]
    exact = dist.Gamma(4.0 + 16, 4 / np.e + 2)
    assert float(rate.mean()) == pytest.approx(exact.mean.item(), rel=0.03)
    assert float(rate.std()) == pytest.approx(exact.stddev.item(), rel=0.1)
