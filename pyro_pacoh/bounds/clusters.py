"""Which of some tasks are independent of one another."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..errors import InputError, warn
from ..posterior.overlaps import Seen, classes_of, joined, overlapping, sliding
from ..tasks import Episodes, Tasks
from ..tasks.columns import spans
from ..tasks.levels import UNKNOWN, keys, labels_of, task_levels
from ..tasks.missing import is_missing
from ..tasks.names import column, counted, has, key, listing, matches, show


@dataclass(frozen=True, eq=False)
class Clusters:
    """Tasks in groups that are independent, but for the classes that they share.

    Attributes:
        codes: each task's cluster.
        classes: (tasks, classes), true where an N-way task holds a class of its pool.
        origin: what follows "a new task" in a sentence.
        notes: the assumptions that this adds.
    """

    codes: np.ndarray
    classes: sparse.csr_array | None = None
    origin: str = ""
    notes: tuple[str, ...] = ()

    @property
    def are_single(self) -> bool:
        """Whether all the tasks are independent."""
        return self.classes is None and len(np.unique(self.codes)) == len(self.codes)

    def __getitem__(self, kept: np.ndarray) -> "Clusters":
        classes = None if self.classes is None else self.classes[np.flatnonzero(kept)]
        return replace(self, codes=pd.factorize(self.codes[kept])[0], classes=classes)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Each cluster's mean of its tasks' values."""
        return np.bincount(self.codes, values) / np.bincount(self.codes)

    def weights(self) -> np.ndarray:
        """How much each cluster counts. Those that hold any one class count at most 1 together."""
        if self.classes is None:
            return np.ones(self.codes.max() + 1)
        held = self._held()
        return 1 / held.multiply(held.sum(0)).max(1).toarray().ravel()

    def apart(self) -> np.ndarray:
        """A mask over the tasks that keeps clusters with no class in common, the first ones."""
        if self.classes is None:
            return np.ones(len(self.codes), bool)
        held = self._held()
        taken, kept = np.zeros(held.shape[1], bool), []
        for classes in np.split(held.indices, held.indptr[1:-1]):
            kept.append(not taken[classes].any())
            taken[classes] |= kept[-1]
        return np.array(kept)[self.codes]

    def _held(self) -> sparse.csr_array:
        return sparse.csr_array(_table(self.codes, np.arange(len(self.codes))) @ self.classes)


class _Levels(NamedTuple):
    """Each task's level of a column, and whether the fit has seen it, if that can be told."""

    name: str | None
    values: np.ndarray
    seen: np.ndarray | None = None

    @property
    def codes(self) -> np.ndarray:
        return pd.factorize(keys(self.values))[0]


def clusters_of(
    tasks: Tasks, cluster: Any = None, source: Any = None, earlier: Sequence[Seen] = ()
) -> Clusters:
    """The clusters that `cluster` names or the tasks record, joined where their data overlap.

    `tasks` have the encoding of a fit, and `source` is the form in which they came, which may hold
    more columns. The fit's `earlier` tasks tell which levels it has seen.
    """
    found = Clusters(np.arange(len(tasks)))
    columns = _describing(tasks, earlier)
    if cluster is None:
        found = _recorded(tasks, columns) or found
    elif cluster is not False:
        found = _of_levels(_named(tasks, cluster, source, earlier))
    elif classes_of(tasks) is not None:
        note = "Later tasks are drawn from the same examples. This says nothing of new classes."
        return replace(found, origin=" from this same pool of examples", notes=(note,))
    return _with_classes(_with_overlaps(_with_shared(found, columns), tasks), tasks)


def _describing(tasks: Tasks, earlier: Sequence[Seen]) -> list[_Levels]:
    """The pooled columns that describe whole tasks, and the parts of their key that recur."""
    pooled = [_from_column(tasks, c.name, earlier) for c in tasks.schema.pooled if c.per_task]
    keyed = [_from_key(tasks, place, earlier) for place in _key_places(tasks)]
    return pooled + [each for each in keyed if each.codes.max() < len(tasks) - 1]


def _recorded(tasks: Tasks, columns: list[_Levels]) -> Clusters | None:
    """The groups of `few_shot_tasks`, or the coarsest column whose levels are mostly new."""
    if "group" in tasks.task_extras:
        return _clusters(tasks.task_extras["group"].numpy(), "a new group")
    new = [each for each in columns if each.seen is not None and each.seen.mean() <= 0.5]
    return _of_levels(min(new, key=lambda each: each.codes.max())) if new else None


def _with_shared(found: Clusters, columns: list[_Levels]) -> Clusters:
    """Clusters that share a level are independent only given it, so the result is for those."""

    def is_shared(each: _Levels) -> bool:
        if not found.origin and each.seen is not None and each.seen.any():
            return True
        return bool(pd.Series(found.codes).groupby(each.codes).nunique().max() > 1)

    if not (shared := dict.fromkeys(each.name for each in columns if is_shared(each))):
        return found
    note = (
        f"Later tasks come from the same levels of {listing(shared)} as these, in like shares. For "
        "a new level, hold out whole levels and name the column with cluster=."
    )
    origin = found.origin or f" from these levels of {listing(shared)}"
    return replace(found, origin=origin, notes=(*found.notes, note))


def _named(tasks: Tasks, cluster: Any, source: Any, earlier: Sequence[Seen]) -> _Levels:
    schema, is_table = tasks.schema, isinstance(source, pd.DataFrame)
    source = source.query if isinstance(source, Episodes) else source

    def of_rows(values: pd.Series) -> np.ndarray:
        return _one_each(tasks, values.set_axis(labels_of(source, schema.task_columns or ["task"])))

    if not isinstance(cluster, str):
        if is_table and isinstance(cluster, pd.Series) and cluster.index.equals(source.index):
            return _Levels(None, of_rows(cluster))
        values = _one_each(tasks, cluster)
        return _Levels(None, values, _mapped_before(tasks, cluster, values, earlier))
    if _describes(cluster, tasks):
        return _from_column(tasks, cluster, earlier)
    if _key_places(tasks) and (places := matches(cluster, schema.key_columns)):
        return _from_key(tasks, places[0], earlier)
    if not schema.key_columns and matches(cluster, schema.task_columns):
        return _Levels(cluster, tasks.labels)
    if is_table and has(source, cluster):
        return _Levels(cluster, of_rows(column(source, cluster)))
    if isinstance(source, Tasks) and _describes(cluster, source):
        return _Levels(cluster, _from_column(source, cluster).values)
    raise InputError(
        f"The tasks hold no covariate, pooled column or part of their key named {cluster!r}. "
        "Pass a table that has this column, or give cluster= one label for each task."
    )


def _describes(name: str, tasks: Tasks) -> bool:
    return bool(matches(name, [c.name for c in (*tasks.schema.pooled, *tasks.schema.covariates)]))


def _of_levels(levels: _Levels) -> Clusters:
    name, values, seen = levels
    if seen is None or not seen.any():
        return _clusters(values, f"a new level of {name!r}" if name else "a new cluster")
    warn(
        f"The fit has seen the {repr(name) if name else 'cluster'} of {seen.sum():,} of these "
        f"{len(seen):,} tasks, so the result says nothing of a new one. For that, hold out whole "
        f"{'levels' if name else 'clusters'}."
    )
    origin = f"one of these levels of {name!r}" if name else "one of these clusters"
    return _clusters(values, origin, unseen=False)


def _clusters(labels: np.ndarray, origin: str, unseen: bool = True) -> Clusters:
    codes = pd.factorize(keys(labels))[0]
    note = (
        f"The {counted(len(codes), 'task')} form {counted(codes.max() + 1, 'cluster')}. Only those "
        "need be independent, and each counts equally, whatever its size."
    )
    note += " The fit has seen no task of theirs." * unseen
    return Clusters(codes, None, f" from {origin}", (note,))


def _from_key(tasks: Tasks, place: int, earlier: Sequence[Seen]) -> _Levels:
    values = np.array([label[place] for label in tasks.labels], object)
    known = [
        label[place] for each in _at_hand(earlier) if _key_places(each) for label in each.labels
    ]
    seen = keys(values).isin(keys(np.array(known, object))) if known else None
    return _Levels(tasks.schema.key_columns[place], values, seen)


def _key_places(tasks: Tasks) -> range:
    """The places in a key of several columns; none if the labels are not such keys."""
    width = len(tasks.schema.key_columns)
    are_keys = all(isinstance(label, tuple) and len(label) == width for label in tasks.labels)
    return range(width * are_keys)


def named_before(earlier: Sequence[Seen], labels: Iterable[Any]) -> np.ndarray:
    """A mask over `labels`, true where a table gave one to an earlier task."""
    tables = [each for each in _at_hand(earlier) if each.schema.task_column]
    known = {key(label) for each in tables for label in each.labels}
    return np.array([key(label) in known for label in labels], bool)


def _at_hand(earlier: Sequence[Seen]) -> list[Tasks]:
    return [each.tasks for each in earlier if each.tasks is not None]


def _mapped_before(
    tasks: Tasks, given: Any, values: np.ndarray, earlier: Sequence[Seen]
) -> np.ndarray | None:
    """A mapping that also covers the training tasks tells which clusters those came from."""
    if not _is_mapping(given):
        return None
    labels, clusters = (pd.Series(part, dtype=object) for part in zip(*given.items(), strict=True))
    is_old = named_before(earlier, labels) & ~keys(labels.to_numpy()).isin(keys(tasks.labels))
    return keys(values).isin(keys(clusters[is_old].to_numpy()))


def _is_mapping(given: Any) -> bool:
    is_in_order = isinstance(given, pd.Series) and isinstance(given.index, pd.RangeIndex)
    return isinstance(given, Mapping | pd.Series) and not is_in_order


def _from_column(tasks: Tasks, name: str, earlier: Sequence[Seen] = ()) -> _Levels:
    """The levels of a pooled column or a covariate."""
    schema = tasks.schema
    for i in matches(name, [c.name for c in schema.pooled]):
        levels = task_levels(tasks.extras["levels"].numpy(), tasks.owners, len(tasks))[:, i]
        if schema.pooled[i].per_task or not (levels == UNKNOWN).any():
            seen = (levels >= 0) & (levels < len(schema.pooled[i].levels))
            for each in _at_hand(earlier[:1]):  # a file keeps only the levels that have effects
                seen |= (levels >= 0) & np.isin(levels, each.extras["levels"][:, i].numpy())
            return _Levels(name, levels, seen)
        raise InputError(f"{name!r} varies within a task. A cluster must hold whole tasks.")
    c, span = next((c, span) for c, span in spans(schema.covariates) if matches(name, [c.name]))
    values = np.nan_to_num(tasks.observations().covariates[:, span], nan=np.inf)
    levels = np.unique(values, axis=0, return_inverse=True)[1]
    return _Levels(name, levels, np.full(len(tasks), bool(c.levels)))


def _one_each(tasks: Tasks, given: Any) -> np.ndarray:
    """A cluster's label for each task: from a list, or by the tasks' labels from a mapping."""
    if _is_mapping(given):
        pairs = pd.DataFrame(list(given.items()), columns=["task", "cluster"], dtype=object)
        pairs = pairs.assign(task=keys(pairs["task"].to_numpy())).dropna().drop_duplicates()
        if (twice := pairs["task"].duplicated()).any():
            raise InputError(
                f"Task {show(pairs['task'][twice].iloc[0])} lies in several clusters. A cluster "
                "must hold whole tasks."
            )
        given = pairs.set_index("task")["cluster"].reindex(keys(tasks.labels))
    if np.shape(given) != (len(tasks),):
        raise InputError(
            f"cluster= needs a column's name, a mapping from task to cluster, or one label for "
            f"each of the {len(tasks):,} tasks, not values of shape {np.shape(given)}."
        )
    labels = pd.Series(np.asarray(given))
    if (missing := is_missing(labels)).any():
        raise InputError(f"Task {show(tasks.labels[missing.argmax()])} has no cluster. Give one.")
    return labels.to_numpy()


def _with_overlaps(found: Clusters, tasks: Tasks) -> Clusters:
    count = len(tasks)
    namesakes = pd.factorize(tasks.labels)[0]  # parts of one task, picked more than once
    links = sliding(tasks, found.codes), overlapping(tasks), namesakes
    shared = np.concatenate([k * count + each for k, each in enumerate(links)])
    codes = joined(count, np.tile(np.arange(count), len(links)), shared)
    if codes.max() == found.codes.max():
        return found
    merged = pd.Series(found.codes).groupby(codes).transform("nunique").to_numpy() > 1
    note = (
        f"{merged.sum():,} of the {count:,} tasks share data with others, as overlapping windows "
        f"of a series do. Those count as one, which leaves {counted(codes.max() + 1, 'cluster')}."
    )
    warn(
        f"{note} They are {listing(tasks.labels[merged].tolist(), 5)}. Tasks from one source "
        "depend on each other even so: name it with cluster=."
    )
    return replace(found, codes=codes, notes=(*found.notes, note))


def _with_classes(found: Clusters, tasks: Tasks) -> Clusters:
    if (classes := classes_of(tasks)) is None:
        return found
    shared = replace(found, classes=_table(tasks.owners, pd.factorize(classes)[0], len(tasks)))
    note = (
        f"The tasks are drawn from {len(np.unique(classes)):,} classes, which are what must be "
        "independent. Tasks that share a class do not count in full."
    )
    if shared[tasks.sizes > 0].weights().min() == 1:
        return found
    return replace(shared, origin=found.origin or " of new classes", notes=(*found.notes, note))


def _table(rows: np.ndarray, columns: np.ndarray, height: int | None = None) -> sparse.csr_array:
    shape = height or rows.max() + 1, columns.max() + 1
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)
