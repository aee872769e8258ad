"""N-way k-shot classification tasks, drawn from any labelled data set."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import InputError
from ..settings import check_count
from .arrays import LazyRows, as_array, as_frame
from .collection import Episodes, Tasks
from .columns import Column
from .missing import is_missing
from .names import key, show
from .splitting import generator


def few_shot_tasks(
    x: Any,
    labels: Any,
    *,
    ways: int,
    shots: int,
    count: int,
    groups: Any = None,
    seed: int | None = 0,
) -> Tasks:
    """`count` tasks, each of `ways` random classes with `shots` random examples of each.

    Within a task the classes are numbered 0 to `ways` − 1 at random. The tasks share one copy of
    x, and `tasks.rows` says which of its rows each point is.

    Args:
        x: the examples: a table, or an array of shape (examples, ...), such as images.
        labels: each example's class.
        groups: each example's group, such as its alphabet. A task then stays within one group,
            drawn in proportion to its number of classes. Groups may reuse labels.

    >>> x, labels = np.arange(12.0), list("aaabbbcccddd")
    >>> few_shot_tasks(x, labels, ways=2, shots=3, count=100)
    Tasks(100 tasks of 6 points; x: 'x'; y: 'class'; classes: 0, 1)
    """
    for name, value, least in (("ways", ways, 2), ("shots", shots, 1), ("count", count, 1)):
        check_count(name, value, least)
    frame = as_frame(x, "x")
    x = as_array(x, "x") if frame is None else frame
    pool = Tasks.from_arrays([(x, np.zeros(len(x)))])
    members = _members(labels, groups, len(x), ways, shots)

    random = generator(seed)
    shares = np.array([len(classes) for classes in members])
    rows = np.array(
        [
            random.choice(members[group][chosen], shots, replace=False)
            for group in random.choice(len(members), count, p=shares / shares.sum())
            for chosen in random.choice(shares[group], ways, replace=False)
        ]
    ).ravel()
    y = np.tile(np.arange(ways, dtype=np.float64).repeat(shots), count)
    target = Column("class", "class", tuple(range(ways)), anonymous=True)
    schema = replace(pool.schema, targets=(target,))
    firsts = rows[::shots].reshape(count, ways)
    sources = {"classes": _names(firsts, labels, groups)}
    if len(members) > 1:
        sources["group"] = _names(firsts[:, 0], groups)
    sizes = np.full(count, ways * shots)
    return Tasks.from_flat(LazyRows(pool.x, rows), y, sizes, schema, rows=rows, task_extras=sources)


def few_shot_episodes(
    x: Any,
    labels: Any,
    *,
    ways: int,
    shots: int,
    queries: int,
    count: int,
    groups: Any = None,
    seed: int | None = 0,
) -> Episodes:
    """Like `few_shot_tasks`, with `queries` more examples of each class to predict.

    >>> x, labels = np.arange(12.0), list("aaabbbcccddd")
    >>> context, query = few_shot_episodes(x, labels, ways=3, shots=1, queries=2, count=10)
    >>> context[0].y.tolist(), query[0].y.tolist()
    ([0.0, 1.0, 2.0], [0.0, 0.0, 1.0, 1.0, 2.0, 2.0])
    """
    check_count("shots", shots)
    check_count("queries", queries)
    tasks = few_shot_tasks(
        x, labels, ways=ways, shots=shots + queries, count=count, groups=groups, seed=seed
    )
    in_context = np.arange(len(tasks.y)) % (shots + queries) < shots
    return Episodes(tasks.select_points(in_context), tasks.select_points(~in_context))


def _members(labels: Any, groups: Any, size: int, ways: int, shots: int) -> list[list[np.ndarray]]:
    """The rows of each class of each group."""
    given = {"groups": np.zeros(size) if groups is None else groups, "labels": labels}
    table = pd.DataFrame({what: _column(values, what, size) for what, values in given.items()})
    members: dict[Any, list[np.ndarray]] = {}
    for (group, label), rows in table.groupby(list(given), sort=False).indices.items():
        if len(rows) < shots:
            raise InputError(
                f"Class {show(label)} has {len(rows)} examples, but a task needs {shots} of each "
                "class. Ask for fewer, or leave out such classes."
            )
        members.setdefault(group, []).append(rows)
    for group, classes in members.items():
        if len(classes) < ways:
            where = "The data set" if groups is None else f"Group {show(group)}"
            raise InputError(
                f"{where} has {len(classes)} classes, too few for {ways}-way tasks. Lower ways=."
            )
    return list(members.values())


def _names(rows: np.ndarray, *columns: Any) -> Tensor:
    """A hash of what the columns hold at `rows`, by which a certificate tells shared classes."""
    distinct, places = np.unique(rows, return_inverse=True)
    given = (as_array(each, "labels")[distinct] for each in columns if each is not None)
    names = np.array([key(each) for each in zip(*given, strict=True)], object)
    return torch.from_numpy(pd.util.hash_array(names).view(np.int64)[places].reshape(rows.shape))


def _column(values: Any, what: str, size: int) -> pd.Series:
    array = as_array(values, what)
    if array.shape != (size,):
        raise InputError(f"{what} has shape {array.shape}. Give one for each of {size} examples.")
    column = pd.Series(array)
    if (missing := is_missing(column)).any():
        raise InputError(f"{what} is missing at row {missing.argmax()}. Leave out such examples.")
    return column


def is_few_shot(tasks: Tasks) -> bool:
    """Whether the targets are classes of images, or classes that `few_shot_tasks` drew."""
    schema = tasks.schema
    return bool(schema.classes and (schema.image_shape or "classes" in tasks.task_extras))
