"""Every method on eight classic hierarchical models, against quadrature or Pyro's NUTS.

python -m benchmarks.classics [--models NAME ...] [--methods NAME ...] [--seed N] [--cache FOLDER]
python -m benchmarks.classics --against-pyro
"""

import argparse
import time
import warnings
from pathlib import Path

import pyro
import torch
from pyro.infer import MCMC, NUTS

import pyro_pacoh as pacoh
from benchmarks.classic_models import CLASSICS
from benchmarks.classic_references import reference, table

METHODS = ("default", "svgd", "vi", "map")


def row(name, method, seed, cache):
    """The worst errors over the hyper-parameters, in the reference's standard deviations."""
    classic, truth = CLASSICS[name], reference(name, cache)
    tasks, start = classic.tasks(), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pacoh.ApproximationWarning)
        chosen = None if method == "default" else method
        posterior = pacoh.fit(classic.meta_model(), tasks, chosen, seed=seed, progress=False)
    seconds = time.process_time() - start
    draws = table(posterior.sample(4000, seed=0))[truth.index]
    mean = ((draws.mean() - truth["mean"]) / truth["sd"]).abs().max()
    spread = f"{(draws.std() / truth['sd'] - 1).abs().max():.2f}" if len(draws) > 1 else ""
    warned = any(each.category is pacoh.ApproximationWarning for each in caught)
    cells = (name, posterior.method.name, f"{mean:.2f}", spread, "yes" * warned, f"{seconds:.0f}")
    return f"| {' | '.join(cells)} |"


def against_pyro(seed):
    """One chain on eight schools, with as many steps of warm-up as draws."""
    classic = CLASSICS["eight schools"]
    tasks = classic.tasks()
    pacoh.fit(classic.meta_model(), tasks, stop_after=1, progress=False)  # the imports
    for draws in (50, 150, 300):
        start = time.process_time()
        options = {"steps": 2 * draws, "chains": 1, "seed": seed, "progress": False}
        pacoh.fit(classic.meta_model(), tasks, "nuts", **options)
        middle = time.process_time()
        pyro.set_rng_seed(seed)
        MCMC(NUTS(classic.joint()), draws, draws, disable_progbar=True).run()
        print(f"| {draws} | {middle - start:.1f} | {time.process_time() - middle:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CLASSICS, default=CLASSICS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/pyro-pacoh/classics")
    parser.add_argument("--against-pyro", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.against_pyro:
        against_pyro(arguments.seed)
    else:
        for name in arguments.models:
            for method in arguments.methods:
                print(row(name, method, arguments.seed, arguments.cache), flush=True)
