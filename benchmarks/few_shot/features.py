"""What the frozen layers make of the few-shot studies' data, kept so that it is computed once."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_pacoh import datasets

CACHE = Path(__file__).parents[2] / "build" / "features"


def cached(key, compute):
    """`compute()`, kept in float16."""
    path = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path.with_suffix(".part.npy"), compute().astype(np.float16))
        path.with_suffix(".part.npy").replace(path)
    return np.load(path).astype(np.float32)


def texts(encoder, table):
    key = f"{encoder!r}{table.reset_index(drop=True).to_json()}"
    return cached(key, lambda: encoder.features(table.text, table.get("pair")))


def some_rows(table, count):
    return table.sample(min(count, len(table)), random_state=0)


def glue(encoder, tasks, rows):
    """The arguments of `few_shot_tasks`. A set of single texts, which are short, has more rows."""
    tables, xs = [], []
    for task in tasks:
        table = datasets.glue(task).query("split == 'train'")
        table = some_rows(table, rows if "pair" in table else 4 * rows)
        tables.append(table.assign(task=task))
        xs.append(texts(encoder, table))
    table = pd.concat(tables)
    return {"x": np.concatenate(xs), "labels": table.label, "groups": table.task}


def leopard(encoder, task, shots, contexts, rows):
    """The first `contexts` of so many `shots`, and some queries, as features and class numbers."""
    given, query = datasets.leopard(task)
    classes = pd.Index(sorted(given.label.unique()))
    tables = [table for _, table in given[given.k == shots].groupby("sample")][:contexts]
    *found, asked = (
        (texts(encoder, table), classes.get_indexer(table.label))
        for table in (*tables, some_rows(query, rows))
    )
    return found, asked


def cifar_fs(encoder, part, each):
    """The arguments of `few_shot_tasks`, from the first `each` images of every class."""
    images, labels = datasets.cifar_fs(part)
    kept = pd.Series(labels).groupby(labels).cumcount().to_numpy() < each
    x = cached(f"{encoder!r}{part}{each}{len(labels)}", lambda: encoder.features(images[kept]))
    return {"x": x, "labels": labels[kept]}
