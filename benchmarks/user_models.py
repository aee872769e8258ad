"""Hand-written models at default settings, against an exact answer and against Pyro's NUTS.

python -m benchmarks.user_models [linear] [theoph]
"""

import math
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import pyro_pacoh as pacoh
from tests import conjugate

METHODS = ("map", "vi", "svgd")
DRUG = runpy.run_path(str(Path(__file__).parents[1] / "models/drug_concentration/model.py"))


def full_hierarchy(tasks, draws):
    """Draws from Pyro's NUTS on all subjects' parameters at once, without the library."""
    x, y, _, dose = tasks.batch().to(torch.float32)

    def model():
        mean, spread, noise = DRUG["hyper_prior"]()
        offsets = pyro.sample("offsets", dist.Normal(0.0, 1.0).expand([len(x), 3]).to_event(2))
        curve = DRUG["concentration"]((mean + spread * offsets)[:, None], dose, x[..., 0])
        pyro.sample("y", dist.Normal(curve, noise).to_event(2), obs=y)

    pyro.set_rng_seed(0)
    kernel = NUTS(
        model,
        jit_compile=True,
        ignore_jit_warnings=True,
        max_tree_depth=6,
        init_strategy=pyro.infer.autoguide.init_to_median,
    )
    sampler = MCMC(kernel, draws, 300, disable_progbar=True)
    sampler.run()
    return sampler.get_samples()["mean"].numpy()


def report(label, model, tasks, site, mean, sd, **options):
    for method in METHODS:
        start = time.process_time()
        posterior = pacoh.fit(model, tasks, method, seed=0, progress=False, **options)
        seconds, draws = time.process_time() - start, posterior.sample(4000, seed=0)[site]
        error, ratio = np.abs(draws.mean(0) - mean) / sd, draws.std(0) / sd
        spread = f"{ratio.min():.2f} to {ratio.max():.2f}" if len(draws) > 1 else ""
        print(
            f"| {label} | {method} | {error.max():.2f} | {spread} | {seconds:.0f} s |", flush=True
        )


def linear():
    tasks = conjugate.tasks(np.random.default_rng(0).integers(2, 31, 20), noise=0.1)
    for label, lam in (("linear, λ = n", len(tasks)), ("linear, λ = ∞", math.inf)):
        mean, covariance = conjugate.hyper_posterior(tasks, 0.1, lam)
        sd = np.sqrt(np.diag(covariance))
        report(label, conjugate.model(0.1), tasks, "center", mean, sd, lam=lam)


def theoph():
    tasks = DRUG["read_tasks"]()
    reference = full_hierarchy(tasks, 1200)
    size = pyro.ops.stats.effective_sample_size(torch.tensor(reference)[None])
    print(f"NUTS: mean {reference.mean(0)}, sd {reference.std(0)}, effective draws {size}")
    report("Theoph, λ = ∞", DRUG["model"], tasks, "mean", reference.mean(0), reference.std(0))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Method | Largest error, in sd | sd over the true sd | Fit |")
    for name in sys.argv[1:] or ("linear", "theoph"):
        {"linear": linear, "theoph": theoph}[name]()
