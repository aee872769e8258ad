import numpy as np
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.tracing import RunTypical

SMALL = pacoh.MLP((3,), waves=1)


def make_tasks(kind="real", sizes=(1, 3, 12), seed=0, covariates=False):
    rng, pairs = np.random.default_rng(seed), []
    for size in sizes:
        x = rng.normal(size=(size, 2))
        f = x[:, 0] + 0.5 * rng.normal() + 0.3 * rng.normal(size=size)
        targets = {
            "real": f,
            "two": np.stack([f, np.sin(x[:, 1]) + 0.2 * rng.normal(size=size)], 1),
            "positive": np.exp(f),
            "counts": rng.poisson(np.exp(f + 2)),
            "binary": f > 0,
            "classes": np.array(["low", "mid", "top"])[np.digitize(f, [-0.5, 0.5])],
        }
        pairs.append((x, targets[kind]))
    described = rng.normal(size=(len(sizes), 1)) if covariates else None
    return pacoh.Tasks.from_arrays(pairs, covariates=described)


def bound(model, tasks):
    """The model in float64, a φ away from the hyper-prior's centre, and all tasks as a batch."""
    model = model.bind(tasks, dtype=torch.float64)
    torch.manual_seed(0)
    run = RunTypical()
    run.call(model.hyper_prior)
    phi = {k: (s.value + 0.3 * (s.fn.sample() - s.value)) for k, s in run.latent.items()}
    return model, {k: v.requires_grad_() for k, v in phi.items()}, model.data.batch(tasks)


def gradient(value, phi):
    parts = torch.autograd.grad(value.sum(), list(phi.values()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def fit(model, tasks, **options):
    return pacoh.fit(model, tasks, **{"steps": 3, "seed": 0, "progress": False} | options)
