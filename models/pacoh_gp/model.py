"""PACOH-GP as published: two networks give a Gaussian process's mean and kernel."""

from itertools import pairwise

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh

INPUTS, HIDDEN, SCALE, JITTER = 1, (32, 32, 32, 32), 3.0, 1e-4


def sample_network(name, outputs):
    """A tanh network, whose weights are one site. The last row of a layer is its bias."""
    shapes = [(rows + 1, columns) for rows, columns in pairwise([INPUTS, *HIDDEN, outputs])]
    sizes = [rows * columns for rows, columns in shapes]
    weights = pyro.sample(name, dist.Normal(torch.zeros(sum(sizes)), SCALE).to_event(1))

    def network(x):
        for i, layer in enumerate(map(torch.reshape, weights.split(sizes), shapes)):
            x = (x.tanh() if i else x) @ layer[:-1] + layer[-1]
        return x

    return network


def hyper_prior():
    mean, features = sample_network("mean", 1), sample_network("features", 2)
    return mean, features, pyro.sample("noise", dist.LogNormal(0.0, SCALE))


def prior(phi, x):
    mean, features, noise = phi
    z = features(x)
    kernel = 0.5 * (-(z[:, None] - z).square().sum(-1)).exp() + JITTER * torch.eye(len(x))
    return pyro.sample("f", dist.MultivariateNormal(mean(x)[:, 0], kernel)), noise


def likelihood(hypothesis, x, y=None):
    f, noise = hypothesis
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(f, noise), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


def read_tasks():
    return pacoh.datasets.Sinusoid().tasks()


def run(steps=1500):
    tasks, episodes = read_tasks(), pacoh.datasets.Sinusoid().episodes(100, query_size=20)
    posterior = pacoh.fit(
        model,
        tasks,
        pacoh.SVGD(particles=5, per_coordinate=False),
        lam="n",
        steps=steps,
        learning_rate=0.005 / SCALE,
        scaling=pacoh.Scaling.learn(tasks),  # a MetaModel otherwise sees the data unscaled
        seed=0,
    )
    fits = {"PACOH-GP": posterior, "vanilla GP": pacoh.fit(pacoh.GP.vanilla(), tasks, seed=0)}
    table = pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()})
    print(table.round(2))

    axes = pacoh.plots.prediction(posterior.adapt(*episodes.context[0]))
    axes.plot(*episodes.query[0], "x", color="black")
    return posterior, table


if __name__ == "__main__":
    run()
    plt.show()
