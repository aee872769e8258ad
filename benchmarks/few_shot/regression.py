"""Ding et al.'s regression study: RMSE from 5 context points, against the training tasks' size.

python -m benchmarks.few_shot.regression [--network-steps 2000] [--only GP]

Finished runs are kept.
"""

import argparse
import math
from functools import cache

import pandas as pd

import pyro_pacoh as pacoh
from benchmarks import problems
from benchmarks.few_shot.study import mean_and_error
from benchmarks.papers.runs import kept, timed_fit
from pyro_pacoh import Descent, kernels, likelihoods, means

CONTEXT, TASKS = 5, 20
# The paper's squared loss at β = 30 m is Gaussian noise of variance 1/60; the targets' sd is 1.7.
PAPER_NOISE = math.sqrt(1 / 60) / 1.7


def paper_gp():
    """A network for the mean, ½ exp(−‖ψ(x) − ψ(x′)‖²) on learned features, and fixed noise."""
    network, half = kernels.Network((32, 32)), math.sqrt(0.5)
    smooth = kernels.SquaredExponential(lengthscale=half, amplitude=half, spread=0)
    return pacoh.GP.plain(
        means.Learned(network=network),
        kernels.Learned(smooth, network=network),
        likelihood=likelihoods.Gaussian(noise=PAPER_NOISE, spread=0),
    )


def learners():
    """MAML's rates and inner steps were chosen at m = 30, on the validation seed."""
    plain = pacoh.BNN(pacoh.MLP((40, 40), waves=0, skip=False), adapt="all", varying_noise=False)
    pacmaml = {"objective": "pacmaml", "context_size": CONTEXT}

    def maml(steps):
        return {"objective": pacoh.MAML(Descent(steps, 1.0)), "context_size": CONTEXT}

    reptile = {"objective": "reptile"}
    return {
        "PACMAML, GP()": (pacoh.GP(), pacmaml),
        "PACOH, GP()": (pacoh.GP(), {}),
        "PACMAML, paper's GP": (paper_gp(), pacmaml | {"method": "map"}),
        "PACOH, paper's GP": (paper_gp(), {"method": "map"}),
        "MAML, BNN()": (pacoh.BNN(), maml(3)),
        "Reptile, BNN()": (pacoh.BNN(), reptile),
        "MAML, plain network": (plain, maml(5) | {"learning_rate": 0.3}),
        "Reptile, plain network": (plain, reptile | {"learning_rate": 0.3}),
    }


@cache
def data(seed):
    """Every size takes its points from the same functions, so that sizes compare in pairs."""
    environment = pacoh.datasets.Sinusoid()
    test = environment.episodes(100, CONTEXT, seed=seed)
    return environment.tasks(TASKS, 100, seed), test, environment.oracle


@kept
def regression(name, size, seed, network_steps):
    (model, settings), (largest, test, _) = learners()[name], data(seed)
    if network_steps:
        settings = settings | {"steps": network_steps, "batch_size": TASKS // 2}
    tasks = pacoh.Tasks.from_arrays([(x[:size], y[:size]) for x, y in largest])
    posterior, seconds = timed_fit(tasks, seed, model=model, **settings)
    scores = posterior.evaluate(test)
    coverage = scores.get("pooled_coverage", math.nan)
    return {"rmse": scores.rmse, "coverage": coverage, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 10, 30, 50, 100])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="1000 to validate")
    parser.add_argument("--network-steps", type=int, default=400)
    parser.add_argument("--only", default="", help="run the learners whose name contains this")
    options = parser.parse_args()

    def cell(name, size):
        steps = 0 if "GP" in name else options.network_steps
        runs = [regression(name, size, seed, steps) for seed in options.seeds]
        return mean_and_error([run["rmse"] for run in runs], 3)

    names = [name for name in learners() if options.only in name]
    print(
        pd.DataFrame(
            {m: {name: cell(name, m) for name in names} for m in options.sizes}
        ).to_string()
    )
    oracles = [
        problems.rmse(oracle(test), test.query) for _, test, oracle in map(data, options.seeds)
    ]
    print("oracle:", mean_and_error(oracles, 3))


if __name__ == "__main__":
    main()
