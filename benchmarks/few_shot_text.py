"""Ding et al.'s text study: learn on GLUE, then k examples a class of LEOPARD's tasks.

python -m benchmarks.few_shot_text [--encoder google-bert/bert-base-uncased] [--frozen 9]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

import pyro_pacoh as pacoh
from benchmarks import few_shot_features as features
from pyro_pacoh import SGLD, Descent, Optimised, Tasks, TextClassifier
from pyro_pacoh.baselines import BMAML

SHOTS = (4, 8, 16)
MOST_CLASSES = 9


def pooled(tasks):
    """The arguments of `few_shot_tasks`. A task is two of one GLUE task's labels."""
    tables, xs = zip(*tasks.values(), strict=True)
    groups = np.repeat(list(tasks), [len(table) for table in tables])
    return {"x": np.concatenate(xs), "labels": pd.concat(tables).label, "groups": groups, "ways": 2}


def with_spare_classes(tasks):
    """BMAML's particles belong to classes, so its head has the most that any task needs."""
    random = np.random.default_rng(0)
    y = [random.permutation(MOST_CLASSES)[task.y.long().numpy()] for task in tasks]
    target = replace(tasks.schema.targets[0], levels=tuple(range(MOST_CLASSES)))
    schema = replace(tasks.schema, targets=(target,))
    return Tasks.from_flat(tasks.x[:], np.concatenate(y).astype(float), tasks.sizes, schema)


def meta_learner(model, tasks, adaptation, options, steps=None, **settings):
    """Fit, and return a function from contexts and a query to each context's predicted classes."""
    start = time.process_time()
    posterior = pacoh.fit(
        model, tasks, "map", steps=steps or options.steps, seed=0, progress=False, **settings
    )
    print(f"{posterior.objective.name}: fitted in {time.process_time() - start:.0f} s", flush=True)

    def classify(contexts, query, classes):
        prior = posterior
        if isinstance(model, TextClassifier):
            prior = TextClassifier.with_classes(posterior, range(classes))
        xs, ys = zip(*contexts, strict=True)
        schema, sizes = prior.model.data.schema, [len(y) for y in ys]
        given = Tasks.from_flat(np.concatenate(xs), np.concatenate(ys).astype(float), sizes, schema)
        prediction = prior.adapt_many(given, method=adaptation).predict([query] * len(contexts))
        return prediction.probabilities[:, :classes].argmax(-1).reshape(len(contexts), -1)

    return classify


def logistic_regression(contexts, query, classes):
    fits = (LogisticRegression(C=16).fit(normalize(x), y) for x, y in contexts)
    return np.stack([fit.predict(normalize(query)) for fit in fits])


def learners(encoder, tasks, options):
    """The logistic regression has the prior that `TextClassifier` starts from: C = 4²."""
    model, descent = TextClassifier(encoder), Descent(6, options.inner_rate)
    sampler = Optimised(SGLD(temperature=options.temperature), 6, options.sampler_rate)
    subsets = {"context_size": 2 * SHOTS[0]}
    # New tasks have up to 144 points, and need more and shorter steps than the training subsets.
    longer = Optimised(SGLD(temperature=options.temperature), 20, options.sampler_rate / 2)
    found = {} if model.encoder else {"Logistic regression": logistic_regression}
    return found | {
        "MAML": meta_learner(model, tasks, None, options, objective=pacoh.MAML(descent), **subsets),
        "BMAML": meta_learner(
            BMAML(model, 3, descent), with_spare_classes(tasks), None, options, **subsets
        ),
        "PACOH": meta_learner(
            model, tasks, longer, options, objective=pacoh.FirstOrderPACOH(sampler)
        ),
        "PACMAML": meta_learner(
            model, tasks, longer, options, objective=pacoh.PACMAML(sampler), **subsets
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--frozen", type=int, help="the layers that do not adapt; by default all")
    parser.add_argument("--glue-rows", type=int, default=800)
    parser.add_argument("--query-rows", type=int, default=400)
    parser.add_argument("--samples", type=int, default=10, help="contexts for each task and k")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--inner-rate", type=float, default=3.0)
    parser.add_argument("--sampler-rate", type=float, default=0.1)
    parser.add_argument("--temperature", type=float, default=0.01)
    parser.add_argument("--cache", type=Path, default=features.CACHE)
    options = parser.parse_args()

    encoder = pacoh.TextEncoder(options.encoder, frozen=options.frozen)
    train = pooled(features.glue(encoder, "train", options.glue_rows, options.cache))
    tasks = pacoh.few_shot_tasks(**train, shots=SHOTS[-1], count=4 * options.steps)
    classifiers, rows = learners(encoder, tasks, options), []
    for task in pacoh.datasets.LEOPARD_TASKS:
        (table, x), (query, new) = features.leopard(
            encoder, task, options.query_rows, options.cache
        )
        classes = pd.Index(sorted(table.label.unique()))
        y, truth = classes.get_indexer(table.label), classes.get_indexer(query.label)
        for k in SHOTS:
            samples = table[table.k == k].groupby("sample").groups.values()
            contexts = [(x[chosen], y[chosen]) for chosen in samples][: options.samples]
            found = {
                name: 100 * (classify(contexts, new, len(classes)) == truth).mean()
                for name, classify in classifiers.items()
            }
            rows.append({"task": task, "k": k} | found)
            print(task, k, *(f"{name} {value:.1f}" for name, value in found.items()), flush=True)
    results = pd.DataFrame(rows).set_index(["task", "k"])
    print(results.groupby("task").mean().round(1), results.groupby("k").mean().round(1), sep="\n")


if __name__ == "__main__":
    main()
