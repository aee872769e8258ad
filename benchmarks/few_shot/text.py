"""Ding et al.'s text study: learn on GLUE, then k examples a class of LEOPARD's tasks.

python -m benchmarks.few_shot.text [--only MAML] [--seeds 0 1 2] [--studies "top layer, SST-2"]
python -m benchmarks.few_shot.text --encoder google-bert/bert-base-uncased [--layers 3]

Finished runs are kept, and an unfinished one goes on.
"""

import argparse
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from transformers import AutoConfig

import pyro_pacoh as pacoh
from benchmarks.few_shot import features
from benchmarks.few_shot.study import METHODS, fitted, learner, mean_and_error
from benchmarks.papers.runs import kept
from pyro_pacoh import Tasks, TextClassifier
from pyro_pacoh.datasets import GLUE_TASKS, LEOPARD_TASKS

SHOTS, MOST_CLASSES = (4, 8, 16), 9
TOKENS, GLUE_ROWS, QUERY_ROWS = 64, 1000, 300
INNER_STEPS, TEST_STEPS, INNER_RATE, LAYER_SCALE, MODE_POWER = 2, 6, 3.0, 0.03, 0.25
VALIDATION = ["disaster", "rating_dvd", "restaurant"]  # the settings were chosen on these


class Study(NamedTuple):
    """The number of training `tasks` sets their weight against the hyper-prior."""

    adapts_layers: bool
    sources: tuple[str, ...]
    tasks: int
    steps: int
    batch_size: int
    learning_rate: float


STUDIES = {
    "frozen, GLUE": Study(False, GLUE_TASKS, 2000, 150, 8, 0.05),
    "frozen, SST-2": Study(False, ("sst2",), 150, 150, 8, 0.05),
    "top layer, SST-2": Study(True, ("sst2",), 150, 120, 1, 0.03),
    "top layer, GLUE": Study(True, GLUE_TASKS, 2000, 1000, 1, 0.03),
}


@cache
def encoder_of(name, layers):
    depth = AutoConfig.from_pretrained(name).num_hidden_layers
    return pacoh.TextEncoder(name, frozen=depth - layers, max_tokens=TOKENS)


def accuracies(classify, encoder, contexts):
    """In percent, for each task and k. `classify` gives each context's classes for the queries."""
    found = {}
    for task in LEOPARD_TASKS:
        for k in SHOTS:
            given, (query, truth) = features.leopard(encoder, task, k, contexts, QUERY_ROWS)
            found[f"{task} {k}"] = 100 * np.mean(classify(given, query) == truth)
    return found


@kept
def text_rival(name, layers, contexts, strength):
    """Logistic regression on the pretrained encoder's output, scaled to length 1."""
    encoder = encoder_of(name, layers)

    def output(x):
        return normalize(encoder.upper(torch.from_numpy(x)) if layers else x)

    def classify(given, query):
        fits, new = (
            (LogisticRegression(C=strength).fit(output(x), y) for x, y in given),
            output(query),
        )
        return np.stack([fit.predict(new) for fit in fits])

    return accuracies(classify, encoder, contexts)


def best_rival(*setting):
    """Its C is chosen on the validation tasks."""
    tables = [by_task_and_k([text_rival(*setting, strength)]) for strength in (1, 16, 256)]
    return max(tables, key=lambda table: table.loc[VALIDATION].mean(axis=None))


def with_spare_classes(tasks):
    """BMAML's particles belong to classes, so its head has the most that any task needs."""
    random = np.random.default_rng(0)
    y = [random.permutation(MOST_CLASSES)[task.y.long().numpy()] for task in tasks]
    target = replace(tasks.schema.targets[0], levels=tuple(range(MOST_CLASSES)))
    schema = replace(tasks.schema, targets=(target,))
    return Tasks.from_flat(tasks.x[:], np.concatenate(y).astype(float), tasks.sizes, schema)


def prior(encoder, method, seed, study):
    """Learned on two-class tasks of the largest k, in subsets of the smallest."""
    source = features.glue(encoder, study.sources, GLUE_ROWS)
    tasks = pacoh.few_shot_tasks(**source, ways=2, shots=SHOTS[-1], count=study.tasks, seed=seed)
    model = TextClassifier(encoder, layer_scale=LAYER_SCALE)
    return fitted(
        study,
        with_spare_classes(tasks) if method == "BMAML" else tasks,
        method="map",
        steps=study.steps,
        batch_size=study.batch_size,
        learning_rate=study.learning_rate,
        seed=seed,
        **learner(
            method, model, (2 * SHOTS[0], 2 * SHOTS[-1]), INNER_STEPS, INNER_RATE, particles=2
        )[0],
    )


@kept
def text(name, layers, contexts, method, seed, way, study):
    """A new task is learned by "steps", as in training, or by the head's "mode" alone."""
    encoder = encoder_of(name, layers)
    posterior = prior(encoder, method, seed, study)
    adaptation = pacoh.Descent(TEST_STEPS, INNER_RATE, proximal=method.startswith("PAC"))
    if way == "mode":
        adaptation = pacoh.HeadMode(MODE_POWER)
    elif method == "BMAML":
        adaptation = replace(posterior.leading_fit.adaptation(None), descent=adaptation)

    def classify(given, query):
        xs, ys = zip(*given, strict=True)
        classes, own = int(ys[0].max()) + 1, posterior
        if method != "BMAML":
            own = TextClassifier.with_classes(posterior, range(classes))
        y, sizes = np.concatenate(ys).astype(float), list(map(len, ys))
        known = Tasks.from_flat(np.concatenate(xs), y, sizes, own.schema)
        prediction = own.adapt_many(known, method=adaptation).predict([query] * len(given))
        return prediction.probabilities[:, :classes].argmax(-1).reshape(len(given), -1)

    return accuracies(classify, encoder, contexts)


def by_task_and_k(runs):
    """The mean over the seeds."""
    means = pd.DataFrame(runs).mean()
    return means.set_axis(means.index.str.split(expand=True)).unstack()[list(map(str, SHOTS))]


def row(found, rival):
    """The errors are those of the mean over the tasks."""
    gains = (found - rival).mean(axis="columns")
    others = gains.drop(VALIDATION)
    return dict(found.mean().round(1)) | {
        "gain": mean_and_error(gains),
        "on the six test tasks": mean_and_error(others),
        **dict(gains.round(1)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--layers", type=int, default=1, help="that adapt, where any do")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES)[:3])
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS[1:])
    parser.add_argument("--ways", nargs="+", choices=["steps", "mode"], default=["steps", "mode"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--contexts", type=int, default=3, help="for each task and k, up to 10")
    options = parser.parse_args()

    rival = best_rival(options.encoder, options.layers, options.contexts)
    table = {"Logistic regression": dict(rival.mean().round(1))}
    for title in options.studies:
        study = STUDIES[title]
        setting = options.encoder, options.layers * study.adapts_layers, options.contexts
        for method, way in product(options.only, options.ways):
            runs = [text(*setting, method, seed, way, study) for seed in options.seeds]
            table[f"{title}, {method}, {way}"] = row(by_task_and_k(runs), rival)
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main()
