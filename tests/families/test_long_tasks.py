"""The filter for long tasks gives what the kernel's own matrix gives."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import kernels, means
from pyro_pacoh.families.additive import Factor, Scaled, Serial
from pyro_pacoh.runtime.isolation import isolated

LENGTHS = 300, 270


@dataclass(frozen=True)
class Halved(kernels.Matern):
    def correlation(self, squares):
        return super().correlation(squares) / 2


FILTERED = {
    "features": kernels.Linear() + kernels.Constant(),
    "rough": kernels.Columns(kernels.Matern(0.5), [0]) + kernels.Linear(),
    "smooth": kernels.Modulated(kernels.Warped(kernels.Columns(kernels.Matern(1.5), [1]))),
    "serial": Factor(means.Linear())
    + Scaled(Serial(0, -0.5, means.Linear(), local_trend=True), means.Linear()),
}
DENSE = {
    "two times": kernels.Columns(kernels.Matern(), [0]) + kernels.Columns(kernels.Matern(), [1]),
    "changed": kernels.Columns(Halved(), [0]),
}


@pytest.mark.parametrize("name", FILTERED | DENSE)
def test_evidence_gradient_and_prediction_equal_those_of_the_matrix(name):
    random = np.random.default_rng(0)
    pairs = [(random.normal(size=(m, 2)).round(1), random.normal(size=m)) for m in LENGTHS]
    tasks = pacoh.Tasks.from_arrays(pairs)
    model = pacoh.GP.plain(means.Linear(), (FILTERED | DENSE)[name]).bind(tasks)
    with isolated(0):
        phi = {name: value.requires_grad_() for name, value in model.hyper_prior().items()}
    batch = model.data.batch(tasks)
    query = batch.take(points=slice(7))._replace(x=1.5 * batch.x[:, :7])
    here, there = (prior.functions.process for prior in model.gaussian.pair(phi, batch, query))
    update = here.update(batch.y, 4.0 * batch.mask.double())
    assert (update.root.numel() == 0) == (name in FILTERED)

    found = (update.log_det + update.quadratic).sum()
    mean, variance = here.posterior(update, there)
    cross, expected = here.kernel(here.points, there.points), 0
    for i, m in enumerate(LENGTHS):
        covariance = here.covariance[i, :m, :m] + torch.eye(m) / 4
        residual = (batch.y - here.mean)[i, :m]
        gain = torch.linalg.solve(covariance, cross[i, :m]).T
        expected += (4 * covariance).logdet() + residual @ torch.linalg.solve(covariance, residual)
        torch.testing.assert_close(mean[i], there.mean[i] + gain @ residual)
        torch.testing.assert_close(
            variance[i], there.variance[i] - (gain @ cross[i, :m]).diagonal()
        )
    torch.testing.assert_close(found, expected)
    sites = [value for site, value in phi.items() if site.startswith("kernel")]
    slopes = [torch.autograd.grad(each, sites, retain_graph=True) for each in (found, expected)]
    torch.testing.assert_close(*slopes, rtol=1e-5, atol=1e-5)
