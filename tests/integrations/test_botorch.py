from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh

pytest.importorskip("botorch", reason="needs the extra botorch")

from botorch import acquisition
from botorch.optim import optimize_acqf

from pyro_pacoh.integrations.botorch import BoTorchModel

TASKS = pacoh.datasets.Cauchy().tasks(8, 10)
X = torch.tensor([[0.0, 0.5], [0.3, 0.4], [-3.0, 2.0]], dtype=torch.float64)
MODELS = {
    "default": pacoh.GP(),
    "plain": pacoh.GP.plain(pacoh.means.Linear(), pacoh.kernels.Matern()),
    "weighted": pacoh.GP.vanilla(),
    "linear": pacoh.Linear(),
    "heavy tails": pacoh.Linear(pacoh.likelihoods.StudentT()),
    "network": pacoh.BNN(),
}


def fit(model, tasks=TASKS, **options):
    return pacoh.fit(model, tasks, stop_after=1, seed=0, progress=False, **options)


@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("name", MODELS)
def test_moments_equal_those_of_the_prediction(name, size):
    adapted = fit(MODELS[name]).adapt(TASKS[0].x[:size], TASKS[0].y[:size])
    assert_describes(adapted, X, jointly=name != "default")  # a warp changes the correlations


def assert_describes(adapted, x, jointly=True):
    model, prediction = BoTorchModel(adapted), adapted.predict(x)
    noisy = model.posterior(x, observation_noise=True)
    np.testing.assert_allclose(noisy.mean[:, 0], prediction.mean, rtol=1e-5)
    np.testing.assert_allclose(noisy.variance[:, 0].sqrt(), prediction.stddev, rtol=1e-5)
    spread = model.posterior(x).variance[:, 0].sqrt()
    np.testing.assert_allclose(spread, prediction.function_stddev, rtol=1e-5)
    if jointly:
        draws = prediction.sample(20_000, seed=0) - prediction.mean
        products = draws[:, :, None] * draws[:, None, :]
        error = noisy.distribution.covariance_matrix.numpy() - products.mean(0)
        assert np.all(np.abs(error) < 5 * stats.sem(products))


def test_a_mixture_is_described_with_all_its_members():
    names = "plain", "heavy tails", "network"
    posteriors = {name: fit(MODELS[name]) for name in names}
    fits = {name: each.leading_fit for name, each in posteriors.items()}
    mixed = replace(posteriors["plain"], fits=fits, shares=np.array([0.3, 0.3, 0.4]))
    adapted = mixed.adapt(*TASKS[0])
    assert_describes(adapted, X)
    score = acquisition.qUpperConfidenceBound(BoTorchModel(adapted), beta=4.0)
    x = X[None].clone().requires_grad_()
    (slope,), step = torch.autograd.grad(score(x).sum(), x), 1e-2 * torch.ones_like(x)
    change = (score(x + step) - score(x - step)).item() / 2
    assert (slope * step).sum().item() == pytest.approx(change, rel=0.02)


def test_single_precision_and_transforms():
    model = BoTorchModel(fit(pacoh.GP()).adapt(*TASKS[0]))
    close = torch.linspace(0, 1, 200)[:, None].expand(-1, 2)
    assert model.posterior(close).rsample().dtype == torch.float32
    assert model.posterior(X, posterior_transform=lambda posterior, X: X) is X


def test_batches_covariates_and_gradients():
    tasks = pacoh.Tasks.from_arrays([tuple(t) for t in TASKS], covariates=np.arange(8.0)[:, None])
    adapted = fit(pacoh.GP(), tasks).adapt(*TASKS[0], covariates=[2.0])
    model = BoTorchModel(adapted)
    batched = model.posterior(torch.stack([X, -X])[None], observation_noise=True)
    np.testing.assert_allclose(batched.mean[0, 1, :, 0], adapted.predict(-X).mean, rtol=1e-5)
    score = acquisition.UpperConfidenceBound(model, beta=4.0)
    assert torch.autograd.gradcheck(score, X[:, None].clone().requires_grad_(), atol=1e-4)


def test_the_optimiser_finds_the_best_of_a_grid():
    tasks = pacoh.datasets.Sinusoid().tasks()
    adapted = pacoh.fit(pacoh.GP(), tasks, "map", steps=60, seed=0, progress=False).adapt(*tasks[0])
    model, best = BoTorchModel(adapted), tasks[0].y.max()
    bounds = torch.tensor([[-5.0], [3.0]], dtype=torch.float64)
    grid = torch.linspace(-5, 3, 401, dtype=torch.float64).view(-1, 1, 1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        analytic = acquisition.LogExpectedImprovement(model, best)
        _, value = optimize_acqf(analytic, bounds, q=1, num_restarts=4, raw_samples=64)
        assert value >= analytic(grid).max() - 1e-6
        sampled = acquisition.qLogNoisyExpectedImprovement(model, tasks[0].x, cache_root=False)
        pair, both = optimize_acqf(sampled, bounds, q=2, num_restarts=2, raw_samples=32)
        assert both >= sampled(pair[:, None]).max() - 0.01


def test_what_does_not_suit_is_refused():
    posterior = fit(pacoh.Linear())
    with pytest.raises(pacoh.InputError, match="adapt"):
        BoTorchModel(posterior)
    with pytest.raises(pacoh.InputError, match="columns"):
        BoTorchModel(posterior.adapt()).posterior(X[:, :1])
    with pytest.raises(pacoh.InputError, match="own noise"):
        BoTorchModel(posterior.adapt()).posterior(X, observation_noise=X[:, :1])
    pairs = pacoh.Tasks.from_arrays([(task.x, task.x) for task in TASKS])
    with pytest.raises(pacoh.ModelError, match="one number"):
        BoTorchModel(fit(pacoh.Linear(), pairs).adapt())
