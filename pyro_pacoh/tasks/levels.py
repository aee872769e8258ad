"""Labels of tasks, and levels of pooled categories, as indices."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd

from ..errors import warn
from .columns import Column, storable
from .missing import are_blank, factorize, is_missing, refuse_missing
from .names import Locator, column, key, misspelling, positions_by_key, show

#: A level that is not given.
UNKNOWN = -1
#: The first index beyond any training level. It stands for some new level.
UNNAMED = 2**32


def labels_of(frame: pd.DataFrame, task: Sequence[str]) -> pd.Series:
    """Each row's label: a tuple, for a key of several columns."""
    if len(task) == 1:
        return column(frame, task[0])
    return pd.Series(list(zip(*(column(frame, name) for name in task), strict=True)), dtype=object)


def group(
    frame: pd.DataFrame, task: Sequence[str], locate: Locator
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's task, numbered in order of appearance, and the tasks' labels."""
    owners, parts = np.zeros(len(frame), np.int64), []
    for name in task:
        codes, seen = _label_codes(name, column(frame, name), locate)
        owners = codes if len(task) == 1 else pd.factorize(owners * len(seen) + codes)[0]
        parts.append((codes, seen))
    if len(task) == 1:
        return owners, np.array(parts[0][1])
    # The numbers rise by one at each task's first row.
    firsts = np.flatnonzero(np.diff(np.maximum.accumulate(owners), prepend=-1))
    return owners, np.fromiter(zip(*(seen[c[firsts]] for c, seen in parts), strict=True), object)


def _label_codes(name: str, values: pd.Series, locate: Locator) -> tuple[np.ndarray, pd.Index]:
    """Each row's label as a number, and the first spelling of each."""
    codes, seen = factorize(values)
    if (codes < 0).any() or are_blank(seen).any():
        refuse_missing(name, values, locate)
    if (labels := np.asarray(seen)).dtype == object:
        same, distinct = pd.factorize(np.array(list(map(key, labels)), object))
        if len(distinct) < len(seen):
            codes, seen = same[codes], seen[np.unique(same, return_index=True)[1]]
    return codes, seen


def keys(labels: np.ndarray) -> pd.Index:
    """What labels are matched by."""
    return pd.Index([key(label) for label in labels], dtype=object)


def learn_pooled(name: str, values: pd.Series, owners: np.ndarray) -> Column:
    """A pooled column, whatever the dtype of its labels. `owners` has each row's task."""
    present = ~is_missing(values)
    codes, seen = pd.factorize(values[present], sort=True)
    levels = {key(level): storable(level) for level in seen}
    per_task = pd.Series(codes).groupby(owners[present]).nunique().max() == 1
    return Column(name, "category", tuple(levels.values()), per_task=bool(per_task))


def encode_levels(pooled: Column, values: pd.Series, unseen: dict[int, Any]) -> np.ndarray:
    """The index of each value's level. Those that `pooled` lacks are added to `unseen`.

    A new level's index is a hash of its label, so that a context and a query agree on it though
    they are read apart.
    """
    positions = positions_by_key(pooled.levels)
    codes, seen = pd.factorize(values.mask(is_missing(values)))
    indices = []
    for level in seen:
        if (index := positions.get(key(level))) is None:
            digest = blake2b(key(level).encode(errors="replace"), digest_size=7).digest()
            index = UNNAMED + 1 + int.from_bytes(digest)
            unseen[index] = storable(level)
        indices.append(index)
    new = [level for level, index in zip(seen, indices, strict=True) if index > UNNAMED]
    if new and (alike := misspelling(new, pooled.levels)):
        warn(
            f"Column {pooled.name!r} has {show(alike[0])}, which counts as a new level, though the "
            f"training data have {show(alike[1])}. If they are one, spell them alike."
        )
    return np.array([*indices, UNKNOWN], dtype=np.int64)[codes]


def decode_levels(pooled: Column, indices: np.ndarray, unseen: Mapping[int, Any]) -> pd.Series:
    """The inverse of `encode_levels`."""
    labels = dict(enumerate(pooled.levels)) | dict(unseen) | {UNKNOWN: None, UNNAMED: None}
    codes, seen = pd.factorize(indices)
    values = pd.Series([labels.get(index, f"new level {index}") for index in seen.tolist()])
    return values.take(codes).reset_index(drop=True)


def task_levels(levels: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """For each task and pooled column, the one level that its rows give, or `UNKNOWN`."""
    highest = np.full((count, levels.shape[1]), UNKNOWN)
    np.maximum.at(highest, owners, levels)
    rows, columns = np.nonzero((levels != UNKNOWN) & (levels != highest[owners]))
    highest[owners[rows], columns] = UNKNOWN
    return highest


def nested_levels(
    pooled: Sequence[Column], levels: np.ndarray, owners: np.ndarray, count: int
) -> np.ndarray:
    """`task_levels` of the columns that describe whole tasks, and `UNKNOWN` for the others."""
    if not any(c.per_task for c in pooled):
        return np.full((count, len(pooled)), UNKNOWN)
    return np.where([c.per_task for c in pooled], task_levels(levels, owners, count), UNKNOWN)
