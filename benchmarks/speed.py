"""Speed on one core, as ratios within one run: python -m benchmarks.speed [steps] [fits]"""

import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import pyro_pacoh as pacoh
from benchmarks import by_hand
from pyro_pacoh.fitting import target_of
from pyro_pacoh.inference.method import Schedule
from pyro_pacoh.runtime.isolation import isolated, seeded
from tests import conjugate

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
        return target_of(posterior, chain.method, (chain.centre, chain.spread))


def steps():
    """Each model's step on a whole set of tasks, the size of its default batch."""
    cauchy, linear = pacoh.datasets.Cauchy().tasks(8), conjugate.tasks([20] * 20)
    by_prior = {"objective": pacoh.PACOH(pacoh.PriorSampling(64))}
    cases = {
        "`GP()`": (pacoh.GP(), cauchy, {}, by_hand.gp),
        "`BNN()`": (pacoh.BNN(), cauchy, {}, by_hand.bnn),
        "linear `MetaModel`": (
            conjugate.model(),
            linear,
            {},
            by_hand.linear_by_importance_sampling,
        ),
        "the same with `PriorSampling(64)`": (
            conjugate.model(),
            linear,
            by_prior,
            by_hand.linear_by_prior_sampling,
        ),
    }
    print("| A step of | Library | By hand | Ratio |")
    for name, (model, tasks, options, write_out) in cases.items():
        posterior = fit(model, tasks, steps=20, batch_size=len(tasks), **options)
        ours, batch = library_target(posterior), posterior.model.data.batch(tasks)
        theirs = replace(ours, log_joint=partial(write_out(posterior), batch=batch))
        results = []
        for target in (ours, theirs):
            with isolated(0), seeded(0):
                results.append(target.score(posterior.chains[0].state.parameters))
        torch.testing.assert_close(*results, rtol=2e-3, atol=2e-3)
        library, hand = 1000 * step_times(posterior, (ours, theirs))
        print(f"| {name} | {library:.1f} ms | {hand:.1f} ms | {library / hand:.2f} |", flush=True)


def fits():
    """Default fits on Cauchy, against the GPyTorch baseline T."""
    from benchmarks.baseline import gpytorch_time

    environment = pacoh.datasets.Cauchy()
    tasks, (context, query) = environment.tasks(), environment.episodes(10)
    network, baseline = fit(pacoh.BNN(), tasks, steps=20), gpytorch_time()
    adapting = [
        seconds(lambda i=i: network.adapt(*context[i]).predict(query[i].x).to_frame())
        for i in range(10)
    ]
    times = {
        "`GP()` fit": seconds(lambda: fit(pacoh.GP(), tasks)),
        "`BNN()` fit": seconds(lambda: fit(pacoh.BNN(), tasks)),
        "`BNN()`: adapt to a task, and predict 200 points with intervals": np.median(adapting),
    }
    print(f"T = {baseline:.0f} s")
    for name, took in times.items():
        print(f"| {name} | {took:.3g} s | T/{baseline / took:.1f} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("steps", "fits"):
        {"steps": steps, "fits": fits}[part]()
