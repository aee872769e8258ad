"""Decisions: tune a classifier on a new data set in ten trials, with a prior from earlier ones."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_pacoh as pacoh

TRIALS = 10

model = pacoh.GP()


def upper_bound(posterior, tasks, width, seen):
    prediction = posterior.adapt_many(seen).predict(tasks)
    return prediction.mean + width * prediction.stddev


def thompson(posterior, tasks, rng, seen):
    return posterior.adapt_many(seen).predict(tasks).sample(seed=int(rng.integers(2**32)))[0]


def search(tasks, acquisition, rng):
    """Each task's regret after each trial. `acquisition(seen)` rates each task's settings."""
    y, rows = grid_of(tasks.y, tasks), np.arange(len(tasks))
    tried, best = np.zeros(y.shape, bool), []
    for _ in range(TRIALS):
        rating = grid_of(acquisition(tasks.select_points(tried.ravel())), tasks)
        rating = rating + 1e-9 * rng.random(y.shape)  # breaks ties
        tried[rows, np.where(tried, -np.inf, rating).argmax(1)] = True
        best.append(np.where(tried, regrets(y), 1).min(1))
    return np.transpose(best)


def grid_of(values, tasks):
    return np.asarray(values).reshape(len(tasks), -1)


def regrets(y):
    """The distance from a data set's best accuracy, as a share of its range."""
    return (y.max(1, keepdims=True) - y) / np.ptp(y, axis=1, keepdims=True)


def strategies(train, test, steps, rng):
    learned = pacoh.fit(model, train, "map", steps=steps, seed=0)
    vanilla = pacoh.fit(pacoh.GP.vanilla(), train, seed=0, progress=False)
    on_average = np.tile(-regrets(grid_of(train.y, train)).mean(0), len(test))
    return {
        "learned prior, UCB": partial(upper_bound, learned, test, 1),
        "learned prior, Thompson": partial(thompson, learned, test, rng),
        "vanilla GP, UCB": partial(upper_bound, vanilla, test, 1),
        "vanilla GP, wider UCB": partial(upper_bound, vanilla, test, 2),
        "best on average": lambda seen: on_average,
        "random search": lambda seen: np.zeros(len(test.y)),
    }


def read_tasks():
    return pacoh.datasets.hpo("svm")


def run(steps=500, folds=5, repeats=3):
    tasks, rng, curves = read_tasks(), np.random.default_rng(0), {}
    fold = np.arange(len(tasks)) % folds
    for k in range(folds):
        training, test = tasks[fold != k], tasks[fold == k]
        for name, acquisition in strategies(training, test, steps, rng).items():
            runs = [search(test, acquisition, rng) for _ in range(repeats)]
            curves.setdefault(name, []).extend(np.mean(runs, 0))
    last = pd.DataFrame({name: np.array(curve)[:, -1] for name, curve in curves.items()})
    table = pd.DataFrame({"regret": last.mean(), "standard error": last.sem()})
    print(table.round(3))

    _, axes = plt.subplots(figsize=(7.5, 3.4), layout="constrained")
    for name, curve in curves.items():
        axes.semilogy(range(1, TRIALS + 1), np.mean(curve, 0), label=name)
    axes.set(xlabel="trials", ylabel="regret")
    plt.figlegend(loc="outside right center")
    return table


if __name__ == "__main__":
    run()
    plt.show()
