"""Ding et al.'s regression study: RMSE from 5 context points, against the training tasks' size.

python -m benchmarks.few_shot_regression [--seeds 0 1 2] [--network-steps 2000] [--only GP]
"""

import argparse
import math
import time

import pandas as pd

import pyro_pacoh as pacoh
from benchmarks import problems
from pyro_pacoh import kernels, likelihoods, means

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


def learners(steps):
    plain = pacoh.BNN(pacoh.MLP((40, 40), waves=0, skip=False), adapt="all", varying_noise=False)
    reptile = {"objective": "reptile", "steps": steps}
    maml = {"objective": "maml", "context_size": CONTEXT, "steps": steps}
    pacmaml = {"objective": "pacmaml", "context_size": CONTEXT}
    return {
        "PACMAML, GP()": (pacoh.GP(), pacmaml),
        "PACOH, GP()": (pacoh.GP(), {}),
        "MAML, BNN()": (pacoh.BNN(), maml),
        "Reptile, BNN()": (pacoh.BNN(), reptile),
        "PACMAML, paper's GP": (paper_gp(), pacmaml | {"method": "map"}),
        "PACOH, paper's GP": (paper_gp(), {"method": "map"}),
        "MAML, plain network": (plain, maml),
        "Reptile, plain network": (plain, reptile),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 10, 30, 50, 100])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--network-steps", type=int, default=150)
    parser.add_argument("--only", default="", help="run the learners whose name contains this")
    options = parser.parse_args()

    environment, rows = pacoh.datasets.Sinusoid(), []
    for seed in options.seeds:
        # Every size takes its points from the same functions, so that sizes compare in pairs.
        largest = environment.tasks(TASKS, max(100, *options.sizes), seed)
        test = environment.episodes(100, CONTEXT, seed=seed)
        oracle = problems.rmse(environment.oracle(test), test.query)
        print(f"seed {seed}, oracle: {oracle:.3f}", flush=True)
        rows += [("oracle", size, oracle) for size in options.sizes]
        for name, (model, settings) in learners(options.network_steps).items():
            for size in options.sizes if options.only in name else ():
                tasks = pacoh.Tasks.from_arrays([(x[:size], y[:size]) for x, y in largest])
                start = time.process_time()
                posterior = pacoh.fit(model, tasks, seed=seed, progress=False, **settings)
                seconds, scores = time.process_time() - start, posterior.evaluate(test)
                rows.append((name, size, scores.rmse))
                print(
                    f"seed {seed}, {name}, m = {size}: {scores.rmse:.3f}, coverage "
                    f"{scores.get('pooled_coverage', math.nan):.2f}, {seconds:.0f} s",
                    flush=True,
                )
    table = pd.DataFrame(rows, columns=["learner", "m", "rmse"])
    print(table.pivot_table("rmse", "learner", "m", sort=False).round(3))


if __name__ == "__main__":
    main()
