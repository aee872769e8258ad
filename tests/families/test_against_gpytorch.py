"""The GP's kernels, evidence, gradients and predictions, against GPyTorch."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels as theirs

import pyro_pacoh as pacoh
from pyro_pacoh import kernels, means
from pyro_pacoh.parts import Points, Sizes
from tests.families import helpers


def scaled(kernel, amplitude, **settings):
    kernel = theirs.ScaleKernel(kernel).double()
    kernel.outputscale = torch.as_tensor(amplitude, dtype=torch.float64) ** 2
    for name, value in settings.items():
        setattr(kernel.base_kernel, name, torch.as_tensor(value, dtype=torch.float64))
    return kernel


FIXED = {"lengthscale": 0.7, "amplitude": 1.3, "spread": 0}
SMOOTH = kernels.SquaredExponential(**FIXED), scaled(theirs.RBFKernel(), 1.3, lengthscale=0.7)
LINE = kernels.Linear(2**0.5, 0, intercept=False), scaled(theirs.LinearKernel(), 1, variance=1)
PAIRS = {
    "se": SMOOTH,
    "linear": LINE,
    **{
        f"matern{nu}": (
            kernels.Matern(nu, **FIXED),
            scaled(theirs.MaternKernel(nu), 1.3, lengthscale=0.7),
        )
        for nu in (0.5, 1.5, 2.5)
    },
    "periodic": (
        kernels.Periodic(1.9, **FIXED),
        scaled(theirs.PeriodicKernel(), 1.3, lengthscale=0.7**2, period_length=1.9),
    ),
    "combined": ((SMOOTH[0] + LINE[0]) * SMOOTH[0], (SMOOTH[1] + LINE[1]) * SMOOTH[1]),
    "columns": (
        kernels.Columns(SMOOTH[0], (1,)),
        scaled(theirs.RBFKernel(active_dims=(1,)), 1.3, lengthscale=0.7),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_kernel(name):
    ours, reference = PAIRS[name]
    a, b = (torch.from_numpy(np.random.default_rng(n).normal(size=(n, 2))) for n in (4, 5))
    values = ours.hyper_prior(Sizes(2, 0, {"dtype": torch.float64}))
    found = ours(values, Points(a, a[:, :0]), Points(b, b[:, :0]))
    torch.testing.assert_close(found, reference(a, b).to_dense())


class Reference(gpytorch.models.ExactGP):
    def __init__(self, x, y, noise, mean, features, kernel):
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise.expand(len(x)) ** 2)
        super().__init__(x, y, likelihood)
        self.mean, self.features, self.kernel = mean, features, kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(
            self.mean(x), self.kernel(self.features(x))
        )

    def log_evidence(self):
        return self.likelihood(self(*self.train_inputs)).log_prob(self.train_targets)


def plain(phi, x, y, power=1.0):
    line = phi["mean.coefficients"]
    return Reference(
        x,
        y,
        phi["likelihood.noise"] / power**0.5,
        lambda x: line[0] + x @ line[1:],
        lambda x: x / phi["kernel.lengthscale"],
        lambda x: (
            scaled(theirs.MaternKernel(2.5), 1, lengthscale=1)(x) * phi["kernel.amplitude"] ** 2
        ),
    )


def perceptron(weights, outputs):
    def network(x):
        used = 0
        for layer, width in enumerate([32] * 4 + [outputs]):
            matrix = weights[used : (used := used + x.shape[1] * width)].view(-1, width)
            x = x @ matrix + weights[used : (used := used + width)]
            x = x.tanh() if layer < 4 else x
        assert used == len(weights)
        return x

    return network


def essay(phi, x, y, power=1.0):
    return Reference(
        x,
        y,
        phi["likelihood.noise"] / power**0.5,
        lambda x: perceptron(phi["mean.weights"], 1)(x)[:, 0],
        perceptron(phi["kernel.feature_weights"], 2),
        scaled(theirs.RBFKernel(), 0.5**0.5, lengthscale=0.5**0.5),
    )


MODELS = [(pacoh.GP.plain(means.Linear(), kernels.Matern(2.5)), plain), (pacoh.GP.essay(), essay)]


@pytest.mark.parametrize(("model", "reference"), MODELS, ids=["plain", "essay"])
@pytest.mark.parametrize("power", [1.0, 0.3])
def test_evidence_and_gradient(model, reference, power):
    tasks = helpers.tasks((2, 3, 40))
    posterior, phi = helpers.unfitted(model, tasks)
    phi = {name: value.clone().requires_grad_() for name, value in phi.items()}
    batch = posterior.model.data.batch(tasks)
    found = posterior.model.closed_form.log_evidence(
        phi, batch, torch.full_like(batch.sizes, power)
    )

    tempering = (1 - power) * (2 * math.pi * phi["likelihood.noise"] ** 2).log() - math.log(power)
    expected = torch.stack(
        [reference(phi, x, y, power).log_evidence() + len(y) / 2 * tempering for x, y in tasks]
    )
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.sum(), list(phi.values())) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("model", "reference"), MODELS, ids=["plain", "essay"])
@pytest.mark.parametrize("beta", [None, 2.0])
def test_prediction(model, reference, beta):
    tasks = helpers.tasks((6, 6))
    posterior, phi = helpers.unfitted(model, tasks, beta=beta)
    (x, y), (query, _) = tasks
    prediction = posterior.adapt(x, y).predict(query)

    with torch.no_grad():
        expected = reference(phi, x, y, (beta or 6) / 6).eval()(query)
    np.testing.assert_allclose(prediction.mean, expected.mean, atol=1e-8)
    np.testing.assert_allclose(prediction.function_stddev, expected.stddev, atol=1e-8)
    np.testing.assert_allclose(prediction.noise_stddev, float(phi["likelihood.noise"]))

    count = 20_000
    covariance = (expected.covariance_matrix + phi["likelihood.noise"] ** 2 * torch.eye(6)).numpy()
    error = np.sqrt((np.outer(*[np.diag(covariance)] * 2) + covariance**2) / count)
    assert np.all(abs(np.cov(prediction.sample(count, seed=0).T) - covariance) < 4.5 * error)


def test_the_essay_preset_has_its_hyper_prior_and_temperatures():
    tasks = helpers.tasks((4, 4, 4))
    posterior, phi = helpers.unfitted(pacoh.GP.essay(scale=0.7), tasks)
    assert (posterior.temperatures.lam, posterior.temperatures.beta) == (3, None)
    assert set(phi) == {"mean.weights", "kernel.feature_weights", "likelihood.noise"}
    weights = helpers.draw_phi(posterior.model)["mean.weights"]
    assert abs(weights.std() / 0.7 - 1) < 4 / math.sqrt(2 * len(weights))
