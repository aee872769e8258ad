"""The CPU time of a user's own linear model and Gaussian process, beside the ready ones.

Both of a pair take the same steps of the same method, and the times include the checked run.
"""

import time
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh


def likelihood(hypothesis, x, y=None):
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(*hypothesis), obs=y)


def linear(inputs):
    def hyper_prior():
        zeros = torch.zeros(inputs + 1)
        center = pyro.sample("center", dist.Normal(zeros, 2.0).to_event(1))
        scale = pyro.sample("scale", dist.LogNormal(zeros - 1, 1.0).to_event(1))
        return center, scale, pyro.sample("noise", dist.LogNormal(-1.0, 1.0))

    def prior(phi, x):
        w = pyro.sample("w", dist.Normal(*phi[:2]).to_event(1))
        return w[0] + x @ w[1:], phi[2]

    return pacoh.MetaModel(hyper_prior, prior, likelihood), pacoh.Linear(correlated=False)


def gaussian_process(inputs):
    def hyper_prior():
        return [
            pyro.sample(name, dist.LogNormal(-0.5, 1.0)) for name in ("length", "size", "noise")
        ]

    def prior(phi, x):
        length, size, noise = phi
        squares = (x[:, None] - x).square().sum(-1)
        covariance = size**2 * (-squares / (2 * length**2)).exp() + 1e-4 * torch.eye(len(x))
        return pyro.sample("f", dist.MultivariateNormal(torch.zeros(len(x)), covariance)), noise

    kernel = pacoh.kernels.SquaredExponential(per_input=False)
    ready = pacoh.GP.plain(pacoh.means.Zero(), kernel)
    return pacoh.MetaModel(hyper_prior, prior, likelihood), ready


def seconds(model, tasks, steps):
    start = time.process_time()
    pacoh.fit(model, tasks, pacoh.SVGD(8), steps=steps, batch_size=32, seed=0, progress=False)
    return time.process_time() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pacoh.PacohWarning)
    random = np.random.default_rng(0)
    print("| Model | Tasks × rows × inputs | Own | Ready | Ratio |\n|---|---|---|---|---|")
    for count, rows, inputs in (40, 10, 1), (200, 30, 10):
        x = random.normal(size=(count, rows, inputs))
        y = (x * random.normal(1, 0.5, (count, 1, inputs))).sum(-1)
        tasks = pacoh.Tasks.from_arrays(list(zip(x, random.normal(y, 0.3), strict=True)))
        for pair in linear, gaussian_process:
            own, ready = ([seconds(m, tasks, steps) for steps in (1, 300)][1] for m in pair(inputs))
            sizes = f"{count} × {rows} × {inputs}"
            print(
                f"| {pair.__name__} | {sizes} | {own:.1f} s | {ready:.1f} s | {own / ready:.1f} |"
            )
