"""Decisions: tune a classifier on a new data set in ten trials, with a prior from earlier ones."""

from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_pacoh as pacoh

TRIALS = 10


def upper_bound(posterior, tasks, width, seen):
    prediction = posterior.adapt_many(seen).predict(tasks)
    return prediction.mean + width * prediction.stddev


def thompson(posterior, tasks, rng, seen):
    return posterior.adapt_many(seen).predict(tasks).sample(seed=int(rng.integers(2**32)))[0]


def search(tasks, appeal, rng):
    """Each task's regret after each trial. `appeal(seen)` rates every setting of every task."""
    y, rows = grid_of(tasks.y, tasks), np.arange(len(tasks))
    tried, best = np.zeros(y.shape, bool), []
    for _ in range(TRIALS):
        rating = grid_of(appeal(tasks.select_points(tried.ravel())), tasks)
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
    learned = pacoh.fit(pacoh.GP(), train, "map", steps=steps, seed=0)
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


def run(learners=("svm", "adaboost"), steps=500, folds=5, repeats=3):
    rng, table = np.random.default_rng(0), {}
    _, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for learner, axes in zip(learners, panels, strict=False):
        tasks, curves = pacoh.datasets.hpo(learner), {}
        fold = np.arange(len(tasks)) % folds
        for k in range(folds):
            train, test = tasks[fold != k], tasks[fold == k]
            for name, appeal in strategies(train, test, steps, rng).items():
                runs = [search(test, appeal, rng) for _ in range(repeats)]
                curves.setdefault(name, []).extend(np.mean(runs, 0))
        for name, curve in curves.items():
            axes.semilogy(range(1, TRIALS + 1), np.mean(curve, 0), label=name)
        axes.set(title=learner, xlabel="trials", ylabel="regret")
        last = pd.DataFrame({name: np.array(curve)[:, -1] for name, curve in curves.items()})
        table |= {learner: last.mean(), f"{learner}_se": last.sem()}
    plt.figlegend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    return pd.DataFrame(table)


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
