"""What the library is measured against: GPyTorch's time T, and statsmodels' mixed models.

Run it to print T on this machine: python -m benchmarks.baseline
"""

import time
import warnings

import gpytorch
import numpy as np
import statsmodels.api as sm
import torch
from scipy.interpolate import BSpline
from scipy.stats import norm

import pyro_pacoh as pacoh


class _TaskGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, shared):
        super().__init__(x, y, shared["likelihood"])
        self.shared = shared

    def forward(self, x):
        covariance = self.shared["kernel"](self.shared["features"](x))
        return gpytorch.distributions.MultivariateNormal(self.shared["mean"](x)[:, 0], covariance)


def _network(outputs):
    layers = []
    for inputs in (2, 32, 32, 32):
        layers += [torch.nn.Linear(inputs, 32), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, outputs))


def gpytorch_time(timed_steps=200, warm_up=20):
    """T: the CPU seconds of 10,000 Adam steps on Cauchy, scaled up from `timed_steps`.

    Each step loops over 5 tasks, each an `ExactGP` with shared 4 × 32 tanh networks for the mean
    and the features. That is how the cheapest method of the PACOH research code works.
    """
    shared = torch.nn.ModuleDict(
        {
            "mean": _network(1),
            "features": _network(2),
            "kernel": gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2)),
            "likelihood": gpytorch.likelihoods.GaussianLikelihood(),
        }
    )
    tasks = [(x.float(), y.float()) for x, y in pacoh.datasets.Cauchy().tasks()]
    models = [_TaskGP(x, y, shared) for x, y in tasks]
    scores = [gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp) for gp in models]
    optimiser, rng = torch.optim.Adam(shared.parameters(), 1e-3), np.random.default_rng(0)

    def run(steps):
        start = time.process_time()
        for _ in range(steps):
            optimiser.zero_grad()
            chosen = rng.choice(len(tasks), 5, replace=False)
            (-sum(scores[i](models[i](tasks[i][0]), tasks[i][1]) for i in chosen)).backward()
            optimiser.step()
        return time.process_time() - start

    run(warm_up)
    return run(timed_steps) * 10_000 / timed_steps


def mixed_model_log_density(train, episodes, spline=False):
    """Each episode's mean log density under a mixed model, fitted by REML.

    A task has its own intercept and its own slope in the first input. The mean is linear in all
    inputs, and with `spline` it is a cubic spline in the first.
    """
    x, y = train.x.numpy(), train.y.numpy()
    x_shift, x_scale, y_shift, y_scale = x.mean(0), x.std(0), y.mean(), y.std()
    first = (x[:, 0] - x_shift[0]) / x_scale[0]
    knots = np.r_[[first.min()] * 4, np.quantile(first, [1 / 3, 2 / 3]), [first.max()] * 4]

    def designs(inputs):
        inputs = (inputs - x_shift) / x_scale
        own = np.c_[np.ones(len(inputs)), inputs[:, 0]]
        curve = BSpline(knots, np.eye(6), 3)(inputs[:, 0]) if spline else own
        return np.c_[curve, inputs[:, 1:]], own

    (shared, own), groups = designs(x), np.repeat(np.arange(len(train)), train.sizes)
    with warnings.catch_warnings(record=True):  # a variance near zero is reported as a failure
        fit = sm.MixedLM((y - y_shift) / y_scale, shared, groups, own).fit()

    scores = []
    for context, query in zip(*episodes, strict=True):
        shared, own = designs(np.r_[context.x.numpy(), query.x.numpy()])
        mean = y_shift + y_scale * shared @ fit.fe_params
        covariance = y_scale**2 * (own @ fit.cov_re @ own.T + fit.scale * np.eye(len(own)))
        m = len(context)
        gain = np.linalg.solve(covariance[:m, :m], covariance[:m, m:])
        predicted = mean[m:] + gain.T @ (context.y.numpy() - mean[:m])
        variance = np.diag(covariance)[m:] - (gain * covariance[:m, m:]).sum(0)
        scores.append(norm.logpdf(query.y.numpy(), predicted, np.sqrt(variance)).mean())
    return np.array(scores)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"T = {gpytorch_time():.0f} s")
