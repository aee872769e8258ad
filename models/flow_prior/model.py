"""A normalising flow as the prior: waves of nearly one height, whose weights lie on an arc."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.transforms import AffineCoupling, Permute

import pyro_pacoh as pacoh

LAYERS, HIDDEN = 3, 8


def hyper_prior():
    # Each layer's network is a row of weights in, biases, and weights to the shift and the scale.
    scale = torch.tensor([1.0, 1.0, 0.5, 0.25])[:, None]
    layers = pyro.sample("layers", dist.Normal(0.0, scale).expand([LAYERS, 4, HIDDEN]).to_event(3))
    return layers, pyro.sample("noise", dist.LogNormal(-1.0, 0.5))


def shift_and_log_scale(weights, given):
    hidden = torch.tanh(given * weights[0] + weights[1])
    return (hidden @ weights[2:].T).split(1, -1)


def prior(phi):
    layers, noise = phi
    swap, flow = Permute(torch.tensor([1, 0])), []
    for weights in layers:
        flow += [swap, AffineCoupling(1, partial(shift_and_log_scale, weights))]
    base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
    return pyro.sample("w", dist.TransformedDistribution(base, flow)), noise


def likelihood(wave, x, y=None):
    w, noise = wave
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(x @ w, noise), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


class Waves(pacoh.datasets.Environment):
    """y = A·sin(t + ψ) + noise, which is linear in x = (sin t, cos t)."""

    def draw(self, rng, n, m, test):
        height, phase = rng.normal(2, 0.1, (n, 1)), rng.uniform(-2, 2, (n, 1))
        t = rng.uniform(-np.pi, np.pi, (n, m))
        return np.stack([np.sin(t), np.cos(t)], -1), rng.normal(height * np.sin(t + phase), 0.2)


def read_tasks():
    return Waves().tasks(200, 5)


def run(**options):
    tasks, episodes = read_tasks(), Waves().episodes(300, context_size=1, query_size=10)
    fits = {
        "flow prior": pacoh.fit(model, tasks, "map", seed=0, **options),
        "Gaussian prior": pacoh.fit(pacoh.Linear(intercept=False), tasks, "map", seed=0, **options),
    }
    print(pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()}).round(2))

    _, panels = plt.subplots(1, 2, figsize=(7, 3.6), sharex=True, sharey=True, layout="constrained")
    for axes, (name, posterior) in zip(panels, fits.items(), strict=True):
        for label, context in {"no point": (), "one point": ([[1.0, 0.0]], [0.5])}.items():
            draws = posterior.adapt(*context).predict(np.eye(2)).sample(400, seed=0)
            axes.plot(*draws.T, ".", markersize=3, label=label)
        axes.set(title=name, xlabel="y at t = π/2", ylabel="y at t = 0", aspect="equal")
    panels[0].legend()
    return fits["flow prior"]


if __name__ == "__main__":
    run()
    plt.show()
