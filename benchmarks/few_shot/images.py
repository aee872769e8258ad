"""Ding et al.'s ANIL table: 5-way 1-shot accuracy, against the size m of the training tasks.

python -m benchmarks.few_shot.images omniglot [--seeds 0 1 2] [--steps 5000] [--only MAML]
python -m benchmarks.few_shot.images cifar-fs
python -m benchmarks.few_shot.images --mini-imagenet FOLDER --steps 60000

Finished runs are kept, and an unfinished one goes on. --validation scores other classes.
"""

import argparse
import time
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import pyro_pacoh as pacoh
from benchmarks.few_shot import features
from benchmarks.few_shot.omniglot import alphabets
from benchmarks.few_shot.study import METHODS, fitted, learner, mean_and_error
from benchmarks.papers.runs import kept

WAYS, QUERIES, EPISODES = 5, 2, 1000
POINTS_A_STEP, INNER_STEPS = 80, 3


class Study(NamedTuple):
    """The settings were chosen on the validation classes, at m = 20."""

    model: pacoh.Model
    steps: int
    learning_rate: float
    inner_rate: float
    points: int  # in all training tasks together, which sets their weight against the hyper-prior
    power: float = 1.0


CONVOLUTIONAL = pacoh.BNN(pacoh.ConvNet((16, 32, 32, 64)), fixed_spread=True)
NETWORK = Study(CONVOLUTIONAL, 4000, 0.03, 3.0, 200_000)
ON_NETWORK = {
    "FOMAML": NETWORK._replace(steps=600, learning_rate=0.04, inner_rate=0.5),
    "PACOH": NETWORK._replace(steps=600, learning_rate=0.015, inner_rate=0.5),
    "PACMAML-1": NETWORK._replace(learning_rate=0.015),
}
ON_FEATURES = Study(pacoh.ImageClassifier(), 100, 0.05, 3.0, 16_000)


def study(data, method):
    return ON_FEATURES if data == "cifar-fs" else ON_NETWORK.get(method, NETWORK)


@cache
def classes(data, part):
    """The arguments of `few_shot_tasks` for "train", "val" or "test"."""
    if data == "cifar-fs":
        return features.cifar_fs(pacoh.ImageEncoder(size=98), part, 60 if part == "test" else 40)
    if data != "omniglot":
        images, labels = pacoh.datasets.mini_imagenet(part, data)
        return {"x": images, "labels": labels}
    characters = alphabets(validation=part != "test")[part != "train"]
    turns = range(4 if part == "train" else 1)  # a turned character is a new class
    return {
        "x": np.concatenate([np.rot90(characters["x"], turn, (2, 3)) for turn in turns]),
        "labels": np.concatenate([np.char.add(characters["labels"], f" {turn}") for turn in turns]),
    }


@cache
def episodes(data, part):
    return pacoh.few_shot_episodes(
        **classes(data, part), ways=WAYS, shots=1, queries=QUERIES, count=EPISODES
    )


@kept
def images(data, part, method, size, seed, steps, learning_rate, rate, points, power):
    tasks = pacoh.few_shot_tasks(
        **classes(data, "train"), ways=WAYS, shots=size // WAYS, count=points // size, seed=seed
    )
    model = study(data, method).model
    options, adaptation = learner(method, model, (WAYS, size), INNER_STEPS, rate, power)
    schedule = {"steps": steps, "learning_rate": learning_rate, "seed": seed, "method": "map"}
    start = time.process_time()
    posterior = fitted(data, tasks, batch_size=max(1, POINTS_A_STEP // size), **schedule, **options)
    seconds = time.process_time() - start
    scores = posterior.evaluate(episodes(data, part), method=adaptation)
    return {
        "accuracy": 100 * scores.accuracy,
        "error": 100 * scores.standard_errors["accuracy"],
        "log_probability": scores.log_density,
        "calibration_error": scores.pooled_calibration_error,
        "seconds": seconds,
    }


def nearest_centroid(x, y, new):
    centroids = np.stack([x[y == label].mean(0) for label in range(WAYS)])
    return np.linalg.norm(new[:, None] - centroids, axis=-1).argmin(1)


def logistic_regression(x, y, new):
    """With the prior that `ImageClassifier` starts from: C = 4²."""
    return LogisticRegression(C=16).fit(x, y).predict(new)


RIVALS = {"Nearest centroid": nearest_centroid, "Logistic regression": logistic_regression}


@kept
def image_rivals(data, part, name, is_centred):
    """On features of length 1, from which the training classes' mean may first be taken."""
    centre, found = classes(data, "train")["x"].mean(0) * is_centred, []
    for context, query in zip(*episodes(data, part), strict=True):
        x, new = (normalize(task.x.numpy() - centre) for task in (context, query))
        found.append(100 * np.mean(RIVALS[name](x, context.y.numpy(), new) == query.y.numpy()))
    return {"accuracy": np.mean(found), "error": np.std(found, ddof=1) / np.sqrt(len(found))}


def cell(runs):
    """The error is that of the episodes for one seed, and that of the seeds for several."""
    if len(runs) == 1:
        return "{accuracy:.1f} ± {error:.1f}".format(**runs[0])
    return mean_and_error([run["accuracy"] for run in runs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", choices=["omniglot", "cifar-fs"], default="omniglot")
    parser.add_argument("--mini-imagenet", metavar="FOLDER", dest="folder")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 20, 40, 80])
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    for name in Study._fields[1:]:
        parser.add_argument(f"--{name.replace('_', '-')}", type=Study.__annotations__[name])
    options = parser.parse_args()
    data, part = options.folder or options.data, "val" if options.validation else "test"
    given = {name: value for name in Study._fields[1:] if (value := getattr(options, name))}

    def runs(method, size):
        settings = study(data, method)._replace(**given)[1:]
        return [images(data, part, method, size, seed, *settings) for seed in options.seeds]

    table = {m: {name: cell(runs(name, m)) for name in options.only} for m in options.sizes}
    print(pd.DataFrame(table).T.to_string())
    for name in RIVALS if data == "cifar-fs" else ():
        plain, centred = (cell([image_rivals(data, part, name, each)]) for each in (False, True))
        print(f"{name}: {plain}; on centred features {centred}")


if __name__ == "__main__":
    main()
