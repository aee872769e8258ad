"""Time and memory as the data grow: python -m benchmarks.scale [steps] [tasks] [queries]

Run one part at a time for its peak memory to be its own.
"""

import multiprocessing
import resource
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.profiler import profile

import pyro_pacoh as pacoh
from benchmarks.speed import fit, library_target, seconds, step_times
from pyro_pacoh.runtime.isolation import isolated

COLUMNS = {"task": "task", "x": "x", "y": "y"}


def table(count, size=10):
    """Tasks that share a sine, each with a level and a slope of its own, and noise of sd 0.1."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (count, size))
    level, slope = rng.normal(0, 0.3, (2, count, 1))
    y = np.sin(x) + level + slope * x + rng.normal(0, 0.1, x.shape)
    return pd.DataFrame({"task": np.arange(count).repeat(size), "x": x.ravel(), "y": y.ravel()})


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB


def allocated_megabytes(posterior):
    """What one step allocates in torch, and at its peak in Python and NumPy."""
    target = library_target(posterior)
    with isolated(0), profile(profile_memory=True) as profiler:
        tracemalloc.start()
        target.score(posterior.chains[0].state.parameters)
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return (python + sum(max(0, e.self_cpu_memory_usage) for e in profiler.events())) / 1e6


def steps():
    few, many = (pacoh.Tasks.from_frame(table(n), **COLUMNS) for n in (1000, 100_000))
    for model in (pacoh.GP(), pacoh.BNN()):
        fits = [fit(model, tasks, steps=2) for tasks in (few, many)]
        small, large = 1000 * step_times(fits[0], [library_target(each) for each in fits])
        memory = " and ".join(f"{allocated_megabytes(each):.1f}" for each in fits)
        print(
            f"A step of {type(model).__name__} at 1,000 and 100,000 tasks: {small:.1f} and "
            f"{large:.1f} ms (ratio {large / small:.2f}), {memory} MB allocated"
        )


def write(path):
    table(1_000_000).to_parquet(path)


def tasks():
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tasks.parquet"
        writer = multiprocessing.get_context("spawn").Process(target=write, args=[path])
        writer.start()
        writer.join()
        stages = {
            "load": partial(pacoh.Tasks.read, path, **COLUMNS),
            "fit": lambda: fit(pacoh.GP(), found["load"], progress=True),
            "score": lambda: found["fit"].evaluate(found["load"], progress=True),
        }
        for name, stage in stages.items():
            took = seconds(lambda name=name, stage=stage: found.update({name: stage()}))
            print(
                f"A million tasks, {name}: {took:.0f} s, peak {peak_gigabytes():.2f} GB", flush=True
            )
    print(found["score"])


def queries():
    training = pacoh.Tasks.from_frame(table(100), **COLUMNS)
    x = np.linspace(-3, 3, 1_000_000)
    for model in (pacoh.GP(), pacoh.BNN()):
        prediction = fit(model, training, steps=50).adapt(*training[0]).predict(x)
        took = seconds(lambda prediction=prediction: (prediction.mean, prediction.stddev))
        print(
            f"{type(model).__name__}, mean and spread at a million points: {took:.0f} s, peak "
            f"{peak_gigabytes():.2f} GB"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("steps", "queries", "tasks"):
        {"steps": steps, "tasks": tasks, "queries": queries}[part]()
