"""A normalising flow as the prior: waves of nearly one height, whose weights lie on an arc."""

from functools import partial
from pathlib import Path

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
    doubt = torch.tensor([1.0, 1.0, 0.5, 0.25])[:, None]
    layers = pyro.sample("layers", dist.Normal(0.0, doubt).expand([LAYERS, 4, HIDDEN]).to_event(3))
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
    """y = A·sin(t + φ) + noise, which is linear in x = (sin t, cos t)."""

    def draw(self, rng, n, m, test):
        height, phase = rng.normal(2, 0.1, (n, 1)), rng.uniform(-2, 2, (n, 1))
        t = rng.uniform(-np.pi, np.pi, (n, m))
        return np.stack([np.sin(t), np.cos(t)], -1), rng.normal(height * np.sin(t + phase), 0.2)


def run(steps=800, test_tasks=300):
    tasks = Waves().tasks(200, 5)
    # With two weights a task, plain draws from the prior are accurate, and need no search.
    objective = pacoh.PACOH(pacoh.PriorSampling(256))
    fits = {
        "Linear()": pacoh.fit(pacoh.Linear(intercept=False), tasks, seed=0),
        "flow": pacoh.fit(model, tasks, "map", objective=objective, steps=steps, seed=0),
    }

    _, panels = plt.subplots(1, 2, figsize=(7, 3.6), sharex=True, sharey=True, layout="constrained")
    for axes, (name, posterior) in zip(panels, fits.items(), strict=True):
        for label, context in {"no point": (), "one point": ([[1.0, 0.0]], [0.5])}.items():
            draws = posterior.adapt(*context).predict(np.eye(2)).sample(400, seed=0)
            axes.plot(*draws.T, ".", markersize=3, label=label)
        axes.set(title=name, xlabel="y at t = π/2", ylabel="y at t = 0", aspect="equal")
    panels[1].legend()

    episodes = Waves().episodes(test_tasks, context_size=1, query_size=10)
    return pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()}).T


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
