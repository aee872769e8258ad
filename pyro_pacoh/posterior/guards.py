"""Warnings that a result cannot be trusted, and what they remember of the training data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import ReliabilityWarning, warn
from ..tasks import Tasks
from ..tasks.columns import Column, spans
from ..tasks.names import counted, show
from .extremes import extent, is_code, outlying

# By column: the rounded range of its training values, and the limits beyond which one is far out.
Extents = Mapping[str, np.ndarray]

_INPUT_RATIO, _TARGET_RATIO = 2.0, 4.0
_FEWEST_FOR_A_MEDIAN = 3
_MOST_COLUMNS, _MOST_NAMED = 256, 3
_MOST_STANDARD_ERRORS = 5
_SIZES = ("exposure", "trials", "weights", "stderr")
_MEND = "If it is a slip or a code for a missing value, correct it or leave it out."


class _Values(NamedTuple):
    """The measured values of one column, with the task and the source row of each."""

    key: str
    column: Column
    values: np.ndarray
    owners: np.ndarray
    rows: np.ndarray | None  # a covariate has none
    exposure: np.ndarray | float = 1.0
    stderr: np.ndarray | float = 0.0
    censored: np.ndarray | float = 0.0

    @property
    def is_target(self) -> bool:
        return self.key.startswith("y")

    @property
    def is_measure(self) -> bool:
        """Exposures and their like may be of any size, so only codes such as 9999 are suspect."""
        return self.key in _SIZES

    @property
    def rates(self) -> np.ndarray:
        return self.values / self.exposure

    def by_task(self) -> tuple[np.ndarray, np.ndarray]:
        """Each value's distance from its task's median, and whether that median can be trusted."""
        is_known = np.bincount(self.owners)[self.owners] >= _FEWEST_FOR_A_MEDIAN
        if len(self.owners) and self.owners[0] == self.owners[-1]:
            return self.rates - np.median(self.rates), is_known
        groups = pd.Series(self.rates).groupby(self.owners)
        return self.rates - groups.transform("median").to_numpy(), is_known

    def text(self, value: float) -> str:
        if self.column.kind == "number" or self.column.since_start:
            return f"{value:.10g}" if value == round(value) else f"{value:.6g}"
        return str(pd.Index(self.column.decode(np.array([[value]])))[0]).removesuffix(" 00:00:00")

    def naming(self, tasks: Tasks, wrong: np.ndarray) -> str:
        """Such as "Column 'y' has 9999 at task 'a', row 3, and 2 more such values"."""
        at = int(np.where(wrong, np.abs(self.values - np.median(self.values)), -1).argmax())
        label = tasks.labels[self.owners[at]]
        is_named = label is not None and (len(tasks) > 1 or self.rows is None)
        places = [f"task {show(label)}"] * is_named
        places += [] if self.rows is None else [tasks.name_row(self.rows[at])]
        others = int(wrong.sum()) - 1
        return (
            f"Column {self.column.name!r} has {self.text(self.values[at])}"
            + f" at {', '.join(places)}" * bool(places)
            + f" (and {counted(others, 'more such value')})" * bool(others)
        )


def extents(tasks: Tasks) -> dict[str, np.ndarray]:
    """The limits by which new values are judged. Gross outliers do not stretch them."""
    found = {}
    for each in _columns(tasks):
        clean = ~_outliers(each._replace(censored=0.0))
        ratio = _TARGET_RATIO if each.is_target else _INPUT_RATIO
        found[each.key] = extent(each.rates[clean], each.owners[clean], ratio)
        if each.is_target:
            offsets, is_known = each.by_task()
            clean &= is_known
            if clean.any() and np.ptp(offsets[clean]):
                found[f"{each.key}/within"] = extent(offsets[clean], each.owners[clean], ratio)
    return found


def warn_of_outliers(tasks: Tasks) -> None:
    """Name the gross outliers among training data."""
    found = []
    for each in _columns(tasks):
        if (wrong := _outliers(each)).any():
            low, high = (each.text(end(each.values[~wrong])) for end in (np.min, np.max))
            is_inside = each.values[wrong].max() < each.values[~wrong].max() and (
                each.values[wrong].min() > each.values[~wrong].min()
            )
            beside = "the rest of its task" if is_inside else f"the others, of {low} to {high}"
            cure = "use likelihoods.StudentT()" if each.is_target else "transform the column"
            found.append(
                f"{each.naming(tasks, wrong)}, far from {beside}. That can distort the whole fit. "
                + _MEND
                + f" If it is real, {cure}." * (not each.is_measure)
            )
    _warn(found)


def warn_of_context(training: Extents, contexts: Tasks) -> None:
    """Name the values of new tasks that lie far beyond those of the training tasks."""
    _warn([m for each in _columns(contexts) if (m := _beyond(training, contexts, each, "context"))])


def warn_of_queries(training: Extents, queries: Tasks) -> None:
    """Name the inputs at which a prediction would be a far extrapolation."""
    _warn([m for each in _inputs(queries) if (m := _beyond(training, queries, each, "query"))])


def _beyond(training: Extents, tasks: Tasks, each: _Values, where: str) -> str | None:
    if (name := each.key) not in training:
        return None
    low, high, *limits = training[name]
    wrong = _outside(each.rates, limits, each) & (not each.is_measure)
    reach = _TARGET_RATIO * max(abs(low), abs(high))
    if (is_far := np.abs(each.rates) > reach).any():
        wrong |= is_far & is_code(each.values) & (each.censored * each.rates >= 0)
    span = f"the training range of {each.text(low)} to {each.text(high)}" if wrong.any() else ""
    if wrong.any() and not (each.is_target or each.is_measure):
        return (
            f"{each.naming(tasks, wrong)} of the {where}, far outside {span}. Predictions there "
            "are guesses, and their intervals may be too narrow. Check the value and its units, "
            "or fit on tasks that reach so far. If it is a time and tasks start at different "
            "times, count it from each task's start, with since_start=."
        )
    if wrong.any():
        span += " for each unit of exposure" * isinstance(each.exposure, np.ndarray)
        is_most = 2 * wrong.sum() > len(wrong) > 1
        cure = "Check that it has the units of the training data." if is_most else _MEND
        return (
            f"{each.naming(tasks, wrong)} of the context, far outside {span}. That can throw off "
            f"all of the task's predictions. {cure}"
        )
    if f"{name}/within" in training and len(each.values) >= _FEWEST_FOR_A_MEDIAN:
        offsets, is_known = each.by_task()
        if (wrong := is_known & _outside(offsets, training[f"{name}/within"][2:], each)).any():
            return (
                f"{each.naming(tasks, wrong)} of the context, far further from the task's other "
                f"values than in any training task. That can throw off its predictions. {_MEND}"
            )
    return None


def _outside(values: np.ndarray, limits: Any, each: _Values) -> np.ndarray:
    """A censored value is outside only if all that it allows is."""
    slack = _MOST_STANDARD_ERRORS * each.stderr
    is_low, is_high = values + slack < limits[0], values - slack > limits[1]
    return (is_low & (each.censored <= 0)) | (is_high & (each.censored >= 0))


def _outliers(each: _Values) -> np.ndarray:
    """Values far from all others, or from those of their own task."""
    if not len(each.values):
        return np.zeros(0, bool)
    wrong = outlying(each.rates)
    if each.is_measure:
        return wrong & is_code(each.values)
    if each.is_target:
        offsets, is_known = each.by_task()
        wrong &= each.censored * (each.rates - np.median(each.rates)) >= 0
        wrong[is_known] |= outlying(offsets[is_known]) & (each.censored * offsets >= 0)[is_known]
        distances = np.abs(each.values - np.median(each.values))
        wrong &= distances >= _MOST_STANDARD_ERRORS * each.stderr
        if isinstance(each.exposure, np.ndarray):  # one event in a short time is a huge rate
            wrong &= each.values > _MOST_STANDARD_ERRORS + np.median(each.values)
    elif 2 * len(np.unique(each.owners[wrong])) > each.owners[-1] + 1 and each.rows is not None:
        wrong[:] = False  # most tasks have it, as with the top dose of a design
    return wrong


def _columns(tasks: Tasks) -> Iterator[_Values]:
    """The columns of numbers, dates and durations, without gaps and unmeasured targets."""
    schema, extras = tasks.schema, {name: each.numpy() for name, each in tasks.extras.items()}
    owners, count, counts = tasks.owners, len(tasks.x), _has_weight(tasks)
    yield from _inputs(tasks)
    for column, at in _ordered(schema.covariates):
        own: Any = np.ones(len(tasks), bool)
        if "covariate_gaps" in tasks.task_extras:
            own = tasks.task_extras["covariate_gaps"][:, at].numpy() == 0
        yield _Values(
            f"c{at}", column, tasks.covariates.numpy()[own, at], np.flatnonzero(own), None
        )
    for role, name in schema.measures:
        if role in _SIZES:
            values = extras[role][counts]
            yield _Values(role, Column(name, "number"), values, owners[counts], tasks.rows[counts])
    if not count or "trials" in extras:  # successes are bounded by their trials
        return
    y, observed = tasks.y.numpy().reshape(count, -1), extras.get("observed", counts)
    known = observed.reshape(count, -1) & counts[:, None]
    for column, at in _ordered(schema.targets):
        own = _index(np.broadcast_to(known, y.shape)[:, at])
        measures = {
            name: extras[name][own] for name in ("exposure", "stderr", "censored") if name in extras
        }
        yield _Values(f"y{at}", column, y[own, at], owners[own], tasks.rows[own], **measures)


def _inputs(tasks: Tasks) -> Iterator[_Values]:
    owners, counts, gaps = tasks.owners, _has_weight(tasks), tasks.extras.get("gaps")
    if len(owners) and len(tasks.schema.inputs) <= _MOST_COLUMNS:
        for column, at in _ordered(tasks.schema.inputs):
            own = _index(counts if gaps is None else counts & (gaps.numpy()[:, at] == 0))
            yield _Values(f"x{at}", column, tasks.x.numpy()[own, at], owners[own], tasks.rows[own])


def _index(mask: np.ndarray) -> np.ndarray | slice:
    """A mask would copy every column, even if it leaves nothing out."""
    return slice(None) if mask.all() else mask


def _has_weight(tasks: Tasks) -> np.ndarray:
    return np.asarray(tasks.extras.get("weights", np.ones(len(tasks.rows)))) > 0


def _ordered(columns: tuple[Column, ...]) -> Iterator[tuple[Column, int]]:
    kinds = ("number", "date", "duration")
    return ((column, span.start) for column, span in spans(columns) if column.kind in kinds)


def _warn(messages: list[str]) -> None:
    for message in messages[:_MOST_NAMED]:
        warn(message, ReliabilityWarning)
    if (others := len(messages) - _MOST_NAMED) > 0:
        warn(f"The same goes for {counted(others, 'more column')}.", ReliabilityWarning)
