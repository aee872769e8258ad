"""A mixture over kinds of task: patients who recover, stay ill or relapse, and none in between."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh

KINDS = 3


def hyper_prior():
    typical, scale = torch.tensor([6.0, 0.0, 0.0]), torch.tensor([1.0, 2.0, 2.0])
    return (
        pyro.sample("shares", dist.Dirichlet(torch.full([KINDS], 5.0))),
        pyro.sample("centers", dist.Normal(typical, scale).expand([KINDS, 3]).to_event(2)),
        pyro.sample("spread", dist.LogNormal(-1.0, 0.5)),
        pyro.sample("noise", dist.LogNormal(-1.0, 0.5)),
    )


def prior(phi):
    shares, centers, spread, noise = phi
    # A discrete latent cannot be inferred by gradients, so the kind is summed out.
    kinds = dist.Normal(centers, spread).to_event(1)
    return pyro.sample("w", dist.MixtureSameFamily(dist.Categorical(shares), kinds)), noise


def likelihood(patient, x, y=None):
    w, noise = patient
    with pyro.plate("visits", len(x)):
        return pyro.sample("score", dist.Normal(w[0] + x @ w[1:], noise), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


def inputs(time):
    """A rise from 0 to 1, and an arch that is 0 at both ends."""
    return np.stack([time, 4 * time * (1 - time)], -1)


class Patients(pacoh.datasets.Environment):
    def draw(self, rng, n, m, test):
        centers = np.array([[6.0, -4.0, -1.0], [6.0, 0.0, 0.5], [6.0, 1.0, -3.5]])
        w = rng.normal(centers[rng.choice(3, n, p=[0.5, 0.3, 0.2])], 0.2)
        x = inputs(rng.uniform(0, 1, (n, m)))
        return x, rng.normal(w[:, :1] + np.einsum("nmd,nd->nm", x, w[:, 1:]), 0.3)


def read_tasks():
    return Patients().tasks(150, 6)


def run(**options):
    tasks, episodes = read_tasks(), Patients().episodes(300, context_size=1, query_size=10)
    fits = {
        "mixture prior": pacoh.fit(model, tasks, "map", seed=0, **options),
        "Gaussian prior": pacoh.fit(pacoh.Linear(), tasks, "map", seed=0, **options),
    }
    print(pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()}).round(2))

    time, seen = np.linspace(0, 1, 30), (np.array([0.05]), [5.7])
    _, panels = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    for axes, (name, posterior) in zip(panels, fits.items(), strict=True):
        draws = posterior.adapt(inputs(seen[0]), seen[1]).predict(inputs(time)).sample(60, seed=0)
        axes.plot(time, draws.T, color="C0", alpha=0.3, linewidth=0.8)
        axes.plot(*seen, "ko")
        axes.set(title=name, xlabel="time", ylabel="score")
    return fits["mixture prior"]


if __name__ == "__main__":
    run()
    plt.show()
