"""Accuracy and time of a ready model at its defaults, on the papers' problems.

python -m benchmarks.accuracy                      # every problem
python -m benchmarks.accuracy Cauchy --method vi
"""

import argparse
import time

import numpy as np
import pandas as pd
import torch

import pyro_pacoh as pacoh
from benchmarks import problems

MODELS = {
    "auto": pacoh.Auto,
    "gp": pacoh.GP,
    "bnn": pacoh.BNN,
    "linear": pacoh.Linear,
    "essay": pacoh.GP.essay,
    "vanilla": pacoh.GP.vanilla,
}


def measure(name, model, method, seeds, validation):
    """One row of results, averaged over the episodes of all trials."""
    trials, scores, seconds = problems.trials(name, seeds, validation), [], []
    for seed, trial in enumerate(trials):
        start = time.process_time()
        posterior = pacoh.fit(model, trial.train, method, seed=seed, progress=False)
        seconds.append(time.process_time() - start)
        scores.append(posterior.evaluate(trial.episodes))
    row = dict(pd.concat(each.per_task for each in scores).mean())
    row = {key: row[key] for key in ("rmse", "calibration_error", "log_density")}
    row["coverage"] = np.mean([each.pooled_coverage for each in scores])
    row["seconds"] = np.median(seconds)
    if name in problems.SYNTHETIC:
        row["rmse/oracle"] = row["rmse"] / np.mean([trial.oracle for trial in trials])
    return row


def main():
    known = [*problems.SYNTHETIC, *problems.REAL]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", help=f"some of: {' '.join(known)}")
    parser.add_argument("--model", choices=MODELS, default="gp")
    parser.add_argument("--method", choices=["map", "vi", "svgd"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="not the reported episodes")
    options = parser.parse_args()
    if unknown := set(options.problems) - set(known):
        parser.error(f"there is no problem {min(unknown)!r}")
    torch.set_num_threads(1)
    model = MODELS[options.model]()
    for name in options.problems or known:
        try:
            row = measure(name, model, options.method, options.seeds, options.validation)
        except pacoh.InputError as error:
            print(f"{name:<12} skipped: {error}")
            continue
        print(f"{name:<12}", *(f"{key} {value:.4g} " for key, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
