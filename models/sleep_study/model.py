"""Varying intercepts and slopes: how fast does one person slow down without sleep?"""

from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh


def hyper_prior():
    # The intercept in ms and the slope in ms a day: a MetaModel sees the data unscaled.
    typical, doubt = torch.tensor([250.0, 0.0]), torch.tensor([50.0, 15.0])
    mean = pyro.sample("mean", dist.Normal(typical, doubt).to_event(1))
    spread = pyro.sample("spread", dist.LogNormal((doubt / 2).log(), 0.7).to_event(1))
    correlation = pyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    noise = pyro.sample("typical_noise", dist.LogNormal(3.0, 1.0))
    noise_spread = pyro.sample("noise_spread", dist.LogNormal(-1.0, 0.5))
    return mean, spread[:, None] * correlation, noise, noise_spread


def prior(phi):
    mean, root, noise, noise_spread = phi
    line = pyro.sample("line", dist.MultivariateNormal(mean, scale_tril=root))
    return line, pyro.sample("noise", dist.LogNormal(noise.log(), noise_spread))


def likelihood(person, x, y=None):
    (intercept, slope), noise = person
    with pyro.plate("days", len(x)):
        return pyro.sample("reaction", dist.Normal(intercept + slope * x[:, 0], noise), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


def run(steps=150, folds=3):
    tasks = pacoh.datasets.grouped_table("sleepstudy")
    posterior = pacoh.fit(model, tasks, steps=steps, seed=0)
    print(posterior.summary())
    pacoh.plots.task_posteriors(posterior, most=3)

    candidates = {"Linear()": pacoh.Linear(), "this model": model}
    return pacoh.compare(candidates, tasks, folds=folds, context_size=3, steps=steps)


if __name__ == "__main__":
    print(run())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
