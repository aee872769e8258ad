"""The time to reach the same RMSE on Cauchy, by GPyTorch and by the library.

python -m benchmarks.same_accuracy

GPyTorch's settings are chosen on a validation draw. Its loop over tasks makes the same updates as
its batched form, so that one is trained, and the loop's time is scaled up from 100 of its steps.
"""

import itertools
import time
import warnings

import numpy as np
import torch

import pyro_pacoh as pacoh
from benchmarks.gpytorch_pacoh import Baseline
from benchmarks.problems import rmse, synthetic

TARGETS = (1.3, 1.2, 1.15, 1.12)  # times the oracle's RMSE
SEEDS, VALIDATION_SEED = range(3), 1000
GRID = {"batch_size": (5, 20), "rate": (0.003, 0.01, 0.03), "weight_decay": (0.2, 0.6, 1.5)}
CHECKS = np.r_[25:200:25, 200:1001:100]
SHORTER = (25, 50, 100)


def gpytorch_curve(trial, settings):
    """The seconds so far, and the RMSE over the oracle's, at each of `CHECKS`."""
    torch.manual_seed(0)
    baseline, episodes = Baseline(trial.train, batched=True, **settings), trial.episodes
    seconds, errors = zip(
        *(
            (baseline.train(steps), rmse(baseline.predict(episodes), episodes.query))
            for steps in np.diff(CHECKS, prepend=0)
        ),
        strict=True,
    )
    return np.cumsum(seconds), np.array(errors) / trial.oracle


def library_curve(trial):
    """The same for whole fits: cut to `SHORTER` steps at the default's rate, and the default."""
    points = []
    for options in [*({"steps": steps, "learning_rate": 0.125} for steps in SHORTER), {}]:
        start = time.process_time()
        posterior = pacoh.fit(pacoh.GP(), trial.train, seed=0, progress=False, **options)
        seconds = time.process_time() - start
        mean = posterior.adapt_many(trial.episodes.context).predict(trial.episodes.query).mean
        points.append((seconds, rmse(mean, trial.episodes.query) / trial.oracle))
    return np.transpose(points)


def row(name, seconds, errors):
    reached = (seconds[errors <= target] for target in TARGETS)
    times = (f"{each[0]:.1f} s" if len(each) else "never" for each in reached)
    print(f"| {name} | {' | '.join(times)} | {errors.min():.2f} |", flush=True)


def main():
    validation = synthetic("Cauchy", VALIDATION_SEED)
    grid = [dict(zip(GRID, each, strict=True)) for each in itertools.product(*GRID.values())]
    settings = min(grid, key=lambda each: gpytorch_curve(validation, each)[1].min())
    trials = [synthetic("Cauchy", seed) for seed in SEEDS]
    seconds, errors = np.mean([gpytorch_curve(trial, settings) for trial in trials], 0)
    loop = Baseline(trials[0].train, **settings).train(100) / 100
    print(settings, f"| To reach | {' | '.join(map(str, TARGETS))} | Best |", sep="\n")
    row("GPyTorch, a loop over tasks", loop * CHECKS, errors)
    row("GPyTorch, batched over tasks", seconds, errors)
    row("`GP()`", *np.mean([library_curve(trial) for trial in trials], 0))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pacoh.ApproximationWarning)  # most fits are cut short
    main()
