"""Small tasks, and priors drawn at random, for the tests of GP and Linear."""

import numpy as np
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.isolation import isolated


def tasks(sizes=(1, 3, 7), inputs=2, target=lambda f, rng: f, covariates=0, seed=0):
    rng = np.random.default_rng(seed)
    xs = [rng.normal(size=(size, inputs)) for size in sizes]
    fs = [np.sin(x[:, 0]) + 0.5 * rng.normal() + 0.2 * rng.normal(size=len(x)) for x in xs]
    described = rng.normal(size=(len(sizes), covariates)) if covariates else None
    pairs = [(x, target(f, rng)) for x, f in zip(xs, fs, strict=True)]
    return pacoh.Tasks.from_arrays(pairs, covariates=described)


def unfitted(model, tasks, **options):
    """One prior near the hyper-prior's centre, which sees the data as they are."""
    options = {"scaling": pacoh.Scaling.identity(tasks.schema)} | options
    posterior = pacoh.fit(model, tasks, "map", steps=1, seed=0, progress=False, **options)
    # A fit may start far out, where plain draws from the prior are too poor a reference.
    centre, spread = (
        part.flatten() for part in (posterior.chains[0].centre, posterior.chains[0].spread)
    )
    noise = torch.from_numpy(np.random.default_rng(0).normal(size=(1, len(centre))))
    posterior = posterior.with_fits(priors=centre + 0.3 * spread * noise)
    return posterior, {name: value[0] for name, value in posterior.phis.items()}


def draw_phi(model, seed=0):
    with isolated(seed):
        return model.hyper_prior()


def from_the_prior(model, phi, batch, count):
    """Draws z of the model's own Pyro code, with their log likelihoods."""
    with isolated(0), torch.no_grad():
        z = model.hypotheses.draw(phi, batch, count)
        return z, model.hypotheses.score(phi, z, batch)[1]
