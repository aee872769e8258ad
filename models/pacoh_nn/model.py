"""PACOH-NN as published: a learned Gaussian prior over a network's weights."""

import math
from itertools import pairwise

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh

LAYERS = list(pairwise([2, 32, 32, 32, 32, 1]))  # two inputs, one output
SIZES = [size for inputs, outputs in LAYERS for size in (inputs * outputs, outputs)]


def hyper_prior(noise=0.2):
    zeros = torch.zeros(sum(SIZES))
    loc = pyro.sample("loc", dist.Normal(zeros, 1.0).to_event(1))
    log_scale = pyro.sample("log_scale", dist.Normal(zeros - 3, 1.0).to_event(1))
    noise_loc = pyro.sample("noise_loc", dist.Normal(math.log(noise), 1.0))
    noise_log_scale = pyro.sample("noise_log_scale", dist.Normal(math.log(0.22), 0.7))
    return dist.Normal(loc, log_scale.exp()), dist.Normal(noise_loc, noise_log_scale.exp())


def prior(phi):
    weights, log_noise = phi
    return pyro.sample("weights", weights.to_event(1)), pyro.sample("log_noise", log_noise)


def network(weights, x):
    parts = iter(weights.split(SIZES))
    for i, (inputs, outputs) in enumerate(LAYERS):
        x = (x.relu() if i else x) @ next(parts).view(outputs, inputs).T + next(parts)
    return x[:, 0]


def likelihood(hypothesis, x, y=None):
    weights, log_noise = hypothesis
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(network(weights, x), log_noise.exp()), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


def read_tasks():
    return pacoh.datasets.Cauchy().tasks()


def run(steps=1000, test_tasks=20):
    tasks, episodes = read_tasks(), pacoh.datasets.Cauchy().episodes(test_tasks, query_size=50)
    posterior = pacoh.fit(
        model,
        tasks,
        pacoh.SVGD(particles=3, per_coordinate=False),
        objective=pacoh.PACOH(pacoh.PriorSampling(samples=5)),
        lam="n",
        steps=steps,
        learning_rate=1.5e-3,
        batch_size=8,
        scaling=pacoh.Scaling.learn(tasks),  # a MetaModel otherwise sees the data unscaled
        seed=0,
    )
    vanilla = pacoh.fit(pacoh.baselines.vanilla_bnn(), tasks, seed=0)
    fits = {"PACOH-NN": posterior, "vanilla BNN": vanilla}
    svgd = pacoh.Optimised(pacoh.SVGD(particles=5, per_coordinate=False), steps=100)
    table = pd.DataFrame({n: dict(fit.evaluate(episodes, method=svgd)) for n, fit in fits.items()})
    print(table.round(2))

    pacoh.plots.prediction(posterior.adapt(*episodes.context[0], method=svgd))
    return table


if __name__ == "__main__":
    run()
    plt.show()
