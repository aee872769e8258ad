"""The diagnostics' long experiments. docs/diagnostics.md and choosing-a-model.md have the results.

python -m benchmarks.diagnostics calibration [vi nuts]   # simulation-based calibration
python -m benchmarks.diagnostics shift                   # false alarms and power
python -m benchmarks.diagnostics tune [Cauchy ...]       # coverage after tune
"""

import argparse
import time

import numpy as np
import torch
from scipy.stats import chisquare

import pyro_pacoh as pacoh
from benchmarks import problems
from tests.diagnostics import support

BINS = 5
# For each method: the repeats, and the options of a fit.
CALIBRATION = {
    "vi": (50, {"steps": 100, "learning_rate": 0.2}),
    "nuts": (50, {"steps": 160, "chains": 1}),
}


def calibration(methods):
    """Where the true φ ranks among the draws, over data sets drawn from the conjugate model."""
    for method in methods or CALIBRATION:
        repeats, options = CALIBRATION[method]
        ranks = support.calibration_ranks(method, repeats, BINS, **options)
        for coordinate, column in enumerate(ranks.T):
            counts = np.bincount(column, minlength=BINS)
            print(
                f"{method:<5} center[{coordinate}] {counts}  p = {chisquare(counts).pvalue:.2f}",
                flush=True,
            )


def shift(seeds):
    """The share of 5,000 new tasks flagged at the 5% level, with 1,000 reference tasks."""
    sines, cosines = pacoh.datasets.Sinusoid(), pacoh.datasets.Sinusoid(cosine=True)
    for seed in map(int, seeds or range(3)):
        posterior = pacoh.fit(pacoh.GP(), sines.tasks(seed=seed), seed=seed, progress=False)
        posterior = posterior.with_reference(sines.tasks(1000, seed=100 + seed))
        same, other = (
            posterior.check_shift(environment.tasks(5000, seed=200 + seed))["shifted"].mean()
            for environment in (sines, cosines)
        )
        print(f"seed {seed}: sines {same:.1%}, cosines {other:.1%}", flush=True)


def tune(names):
    """`tune` at its defaults on the validation episodes, and its result on the test episodes."""
    for name in names or ("Cauchy", "Sinusoid", "HCT", "Berkeley"):
        (trial,), (validation,) = (problems.trials(name, 1, each) for each in (False, True))
        start = time.process_time()
        result = pacoh.tune(pacoh.GP(), trial.train, held_out=validation.episodes, progress=False)
        print(f"\n{name}, {time.process_time() - start:.0f} s\n{result}")
        scores = result.posterior.evaluate(trial.episodes)
        print(
            f"test: coverage {scores.pooled_coverage:.1%}, rmse {scores.rmse:.4g}, "
            f"log density {scores.log_density:.3f}",
            flush=True,
        )


def main():
    experiments = {each.__name__: each for each in (calibration, shift, tune)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("cases", nargs="*", help="methods, seeds or problems (default: all)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    experiments[options.experiment](options.cases)


if __name__ == "__main__":
    main()
