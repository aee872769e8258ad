"""Time and memory as the data grow: python -m benchmarks.scale [PART ...]

The parts are tables, steps, queries, tasks and cores. Run one at a time for its peak memory to be
its own.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.profiler import profile

import pyro_pacoh as pacoh
from pyro_pacoh.fitting import target_of
from pyro_pacoh.inference.method import Schedule
from pyro_pacoh.runtime.isolation import isolated
from pyro_pacoh.tasks import Scaling, group_by_size

COLUMNS = {"task": "task", "x": "x", "y": "y"}
fit = partial(pacoh.fit, seed=0, progress=False)


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def step_times(posterior, targets, rounds=7, steps=10):
    """The median time of a whole step, with the method's update, for each target in turn."""
    chain = posterior.chains[0]
    schedule = Schedule(chain.state.step + steps, 1e-3)

    def run(target):
        return seconds(lambda: list(chain.method.iterate(target, schedule, chain.state, 0))) / steps

    with isolated(0):
        return np.median([[run(target) for target in targets] for _ in range(rounds)], 0)


def library_target(posterior):
    chain = posterior.chains[0]
    with isolated(0):
        return target_of(posterior.leading_fit, chain.method, (chain.centre, chain.spread))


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


def tables():
    """From a table to scaled batches, at ten times each of its sizes in turn."""

    def prepare(frame, inputs):
        roles = {"x": [*inputs, "kind"], "pooled": "level"}
        tasks = pacoh.Tasks.from_frame(frame, **COLUMNS | roles)
        scaling = Scaling.learn(tasks)
        return [scaling.apply(tasks.batch(each)) for each in group_by_size(tasks.sizes, pad=True)]

    usual = {"groups": 2400, "rows": 46, "columns": 8, "levels": 1000, "kinds": 5}
    for larger in (None, *usual):
        sizes = (size * (10 if name == larger else 1) for name, size in usual.items())
        groups, rows, columns, levels, kinds = sizes
        frame, rng = table(groups, rows).sample(frac=1, random_state=0), np.random.default_rng(0)
        inputs = {f"x{i}": rng.normal(size=len(frame)) for i in range(columns)}
        texts = {"level": levels, "kind": kinds}
        texts = {name: rng.integers(count, size=len(frame)) for name, count in texts.items()}
        frame = frame.assign(
            **inputs, **{n: np.char.add("a", v.astype(str)) for n, v in texts.items()}
        )
        took = min(seconds(partial(prepare, frame, inputs)) for _ in range(3))
        tracemalloc.start()
        prepare(frame, inputs)
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(
            f"Ten times the {larger}:" if larger else usual, f"{took:.2f} s, {peak:.0f} MB in NumPy"
        )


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


def cores():
    """Wall time on all cores, the first time and again, against one core. Run it when idle."""
    tasks = pacoh.datasets.Cauchy().tasks()

    def wall(threads, model, **options):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        fit(model, tasks, **options)
        torch.set_num_threads(1)
        return f"{time.perf_counter() - start:.1f} s"

    counts = os.cpu_count(), os.cpu_count(), 1
    print("| four chains of `GP()` |", *(wall(n, pacoh.GP(), chains=4) + " |" for n in counts))
    print("| `Auto()` | |", *(wall(n, pacoh.Auto()) + " |" for n in counts[1:]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (tables, steps, queries, tasks, cores)}
    for name in sys.argv[1:] or parts:
        parts[name]()
