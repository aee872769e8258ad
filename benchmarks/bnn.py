"""Accuracy and time of `BNN` in regression. docs/bnn.md has the results.

python -m benchmarks.bnn                           # Cauchy, Sinusoid and Berkeley
python -m benchmarks.bnn Cauchy --model essay --seeds 1
"""

import argparse
import time

import numpy as np
import pandas as pd
import torch

import pyro_pacoh as pacoh
from benchmarks import baseline, problems

MODELS = {"default": pacoh.BNN(), "all": pacoh.BNN(adapt="all"), "essay": pacoh.BNN.essay()}


def measure(model, trial, seed, **options):
    """The scores of one fit, with the CPU seconds of the fit and of one new task."""
    start = time.process_time()
    posterior = pacoh.fit(model, trial.train, seed=seed, progress=False, **options)
    row = {"fit seconds": time.process_time() - start}
    start = time.process_time()
    for context, query in zip(*(part[:5] for part in trial.episodes), strict=True):
        posterior.adapt(*context).predict(query.x).stddev  # noqa: B018
    row["task seconds"] = (time.process_time() - start) / 5
    scores = posterior.evaluate(trial.episodes)
    names = "rmse", "calibration_error", "log_density", "pooled_coverage"
    return row | {name: scores[name] for name in names} | {"oracle": trial.oracle or np.nan}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", default=["Cauchy", "Sinusoid", "Berkeley"])
    parser.add_argument("--model", choices=MODELS, default="default")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="the tasks to tune on")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.problems:
        trials = problems.trials(name, arguments.seeds, arguments.validation)
        rows = [
            measure(MODELS[arguments.model], trial, seed, steps=arguments.steps)
            for seed, trial in enumerate(trials)
        ]
        row = pd.DataFrame(rows).mean()
        row["rmse/oracle"] = row["rmse"] / row["oracle"]
        if name == "Cauchy":
            row["T"] = baseline.gpytorch_time()
            row["T/fit"], row["T/task"] = row["T"] / row[["fit seconds", "task seconds"]]
        print(name, row.dropna().to_string(float_format="{:.4g}".format), sep="\n", flush=True)


if __name__ == "__main__":
    main()
