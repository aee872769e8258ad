"""The two solvers of a linear layer, against dense algebra and numerical integration."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.distributions import Bernoulli, MultivariateNormal, Normal, Poisson, StudentT

from pyro_pacoh.likelihoods.quadrature import normal_grid
from pyro_pacoh.model.gaussian.layer import expected_log_softmax, fit_layer
from pyro_pacoh.model.gaussian.noise import NoiseIntegral, NoiseLevel
from pyro_pacoh.model.gaussian.processes import LowRank


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def scalar(value):
    return torch.tensor(value, dtype=torch.float64)


@pytest.mark.parametrize(("points", "features"), [(3, 7), (4, 4), (200, 3)])
@pytest.mark.parametrize("power", [1.0, 0.3])
def test_gaussian_evidence_and_gradient_equal_dense_algebra(points, features, power):
    torch.manual_seed(0)
    design = normal(points, features)
    residual = design @ normal(features) + 0.5 * normal(points)
    leaves = [t.requires_grad_() for t in (design, residual, scalar(-1.0), scalar(0.6))]
    loc, scale = leaves[2:]

    nodes = torch.linspace(-5, 5, 201, dtype=torch.float64)
    variance = (2 * (loc + scale * nodes)).exp()
    covariance = design @ design.T + variance[:, None, None] / power * torch.eye(points)
    dense = MultivariateNormal(torch.zeros_like(residual), covariance).log_prob(residual)
    dense = dense + points / 2 * ((1 - power) * (2 * np.pi * variance).log() - np.log(power))
    expected = (dense + Normal(0.0, 1.0).log_prob(nodes)).logsumexp(0) + np.log(0.05)

    weight = power**0.5 / loc.exp()
    padded = (weight * torch.cat([part, 0 * part[:2]]) for part in (design, residual))
    level = NoiseLevel(loc, scale, scalar(1e-4))
    found = NoiseIntegral(*padded, scalar(power * points), level).log_evidence()
    found = found - power * points * (loc + np.log(2 * np.pi) / 2)
    assert found.item() == pytest.approx(expected.item(), abs=1e-4)
    for ours, theirs in zip(
        *(torch.autograd.grad(v, leaves) for v in (found, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("points", "features"), [(2, 15), (9, 3)])
def test_gaussian_posterior_equals_dense_algebra(points, features):
    torch.manual_seed(0)
    design, y, new, precision = normal(points, features), normal(points), normal(4, features), 3.0
    prior, precisions = LowRank(0 * y, design), torch.full_like(y, precision)
    covariance = (torch.eye(features) + precision * design.T @ design).inverse()
    weights = precision * covariance @ design.T @ y
    mean, variance = prior.posterior(prior.update(y, precisions), LowRank(0 * new[:, 0], new))
    torch.testing.assert_close(mean, new @ weights)
    torch.testing.assert_close(variance, (new @ covariance @ new.T).diagonal())

    def unit_vectors(shape, like):
        return torch.eye(*shape, dtype=like.dtype)

    spread = torch.ones(points + features, dtype=torch.float64)
    root = prior.draw_weights(y, precisions, None, spread, unit_vectors) - weights
    torch.testing.assert_close(root.T @ root, covariance)


def by_quadrature(family):
    def expectation(centre, spread, y):
        nodes, weights = normal_grid(centre, spread.diagonal(dim1=-2, dim2=-1))
        return (weights * family(nodes).log_prob(y)).sum((0, -2, -1))

    return expectation


@pytest.mark.parametrize(("points", "features"), [(2, 5), (9, 3)])
def test_the_variational_layer_is_exact_under_gaussian_noise(points, features):
    torch.manual_seed(0)
    design, offset = normal(2, points, features).requires_grad_(), normal(points, 2)
    y = normal(points, 2)
    layer = fit_layer(design, offset, 40, by_quadrature(lambda f: Normal(f, 0.5)), y)
    marginal = MultivariateNormal(offset.T, design @ design.mT + 0.25 * torch.eye(points))
    expected = marginal.log_prob(y.T).sum()
    assert layer.bound.item() == pytest.approx(expected.item(), abs=1e-3)
    ours, theirs = (torch.autograd.grad(value, design)[0] for value in (layer.bound, expected))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()

    draws = layer.draw(normal(2, 20_000, features)).detach()
    covariance = (torch.eye(features) + 4 * design.mT @ design).inverse().detach()
    mean = 4 * covariance @ design.detach().mT @ (y - offset).T[..., None]
    assert (draws.mean(1) - mean[..., 0]).abs().max() < 4 / np.sqrt(20_000)
    assert (draws[0].T.cov() - covariance[0]).abs().max() < 4 * np.sqrt(2 / 20_000)


@pytest.mark.parametrize(
    ("family", "y", "size"),
    [
        (lambda f: Poisson(f.clamp(max=40).exp()), [3.0, 0.0, 5.0], 1.0),
        (lambda f: Poisson(f.clamp(max=40).exp()), [3000.0, 2900.0, 3100.0], 5.0),
        (lambda f: Bernoulli(logits=f), [1.0, 1.0, 0.0], 2.0),
        (lambda f: StudentT(3.0, f, 0.3), [1.0, 1.2, -6.0], 1.0),
    ],
)
def test_the_bound_lies_just_below_the_evidence(family, y, size):
    y = scalar(y)[:, None]
    grid = torch.linspace(-6, 6, 60_001, dtype=torch.float64)
    log_joint = family(size * grid).log_prob(y).sum(0).numpy() + stats.norm.logpdf(grid)
    peak = log_joint.max()
    truth = peak + np.log(integrate.trapezoid(np.exp(log_joint - peak), grid))
    design = torch.full((1, 3, 1), size, dtype=torch.float64)
    found = fit_layer(design, 0 * y, 40, by_quadrature(family), y).bound.item()
    assert truth - 0.1 < found < truth + 1e-3


@pytest.mark.parametrize(("size", "gap"), [(0.1, 0.002), (1.0, 1.0), (5.0, np.inf)])
def test_the_softmax_bound_holds_and_is_tight_when_narrow(size, gap):
    torch.manual_seed(0)
    centre, root = normal(4), size * normal(4, 4) / 2
    noise = normal(100_000, 4) @ root.T
    draws = ((centre + noise).log_softmax(-1) + (centre - noise).log_softmax(-1)) / 2
    slack = draws.mean(0) - expected_log_softmax(centre, root @ root.T)
    assert (slack > -4 * draws.std(0) / np.sqrt(len(draws))).all()
    assert (slack < gap).all()
