"""Intervals and sets of labels at a size that fresh tasks have shown to be enough.

A point's score says how far the model's interval, or set, must grow to hold its target. For
numbers it is the half-width in normal quantiles: 1.64 at the edge of the model's 90% interval.
For classes it is −ln p, and 0 for the most probable one, so that no set is empty.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaln, ndtr, ndtri

from ..errors import ReliabilityWarning, warn
from ..tasks import Tasks
from .training import LEVELS

# Beyond this score a CDF runs out of digits, so an interval grows linearly.
_TAIL = 3.0
# A target that ties with a calibration point stays inside, in spite of rounding.
_SLACK = 1e-4
_STEPS_AN_OCTAVE = 128
_UNUSUAL_SIZES = 0.1
_FALSE_ALARMS = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What `calibrate` has found, and under which conditions it holds.

    Attributes:
        tables: for each target column (2, K): rising quantiles of the scores, and their levels.
        count: the independent tasks, or clusters, behind it.
        new_task: the task of which it speaks, in words.
        assumptions: what must be true and cannot be checked.
        sizes: the smallest and the largest context.
        adaptation: how the tasks were adapted to.
        is_random: whether the contexts lay at random among their queries.
        caveat: how the present use departs from that, if it does.
    """

    tables: Sequence[np.ndarray]
    count: int
    new_task: str
    assumptions: Sequence[str]
    sizes: Sequence[int]
    adaptation: str
    is_random: bool = False
    caveat: str | None = None

    @classmethod
    def of_scores(cls, scores: np.ndarray, masses: np.ndarray, **described: Any) -> "Calibration":
        """From (points, columns) scores and masses. What the masses lack of 1 lies at infinity."""
        tables = []
        for own, mass in zip(scores.T, masses.T, strict=True):
            order = np.argsort(own)[mass[np.argsort(own)] > 0]
            tables.append(np.stack([own[order], mass[order].cumsum()]))
        return cls(tables, **described).summarised()

    def summarised(self) -> "Calibration":
        """With rounded scores at `LEVELS` alone. A level between two of them takes the higher."""
        tables = []
        for scores, masses in self.tables:
            levels = np.append(LEVELS, 1.0).clip(max=masses.max(initial=0.0))
            places = np.searchsorted(masses, levels - 1e-9)
            tables.append(np.stack([_rounded_up(np.append(scores, 0.0)[places]), levels]))
        return replace(self, tables=tables)

    @property
    def highest_level(self) -> float:
        """Above this level an interval is infinite, and a set holds every class."""
        return min(float(table[1].max(initial=0.0)) for table in self.tables)

    @property
    def sentence(self) -> str:
        """The guarantee in plain words."""
        return (
            f"On {self.new_task}, an interval or a set of labels holds its target with at least "
            "the probability of its level, on average."
        )

    def used_for(self, contexts: Tasks, queries: Tasks, adaptation: str) -> "Calibration":
        """This calibration, with a caveat if it was made for other contexts or another method."""
        (low, high), sizes = self.sizes, contexts.sizes[queries.sizes > 0]
        unusual = (sizes < low) | (sizes > high)
        if adaptation != self.adaptation:
            return replace(self, caveat=f"adaptation by {self.adaptation}, not {adaptation}")
        if unusual.sum() > (low != high) * _UNUSUAL_SIZES * len(sizes):
            known = low if low == high else f"{low} to {high}"
            return replace(self, caveat=f"contexts of {known} points, not {sizes[unusual][0]}")
        if self.is_random and (name := _forecast_along(contexts, queries)):
            return replace(self, caveat=f"contexts picked at random, not the earliest by {name}")
        return self

    def limit(self, level: float) -> np.ndarray:
        """The largest score inside at `level`, for each column."""
        self._warn(level)
        places = (np.searchsorted(masses, level - 1e-9) for _, masses in self.tables)
        pairs = zip(self.tables, places, strict=True)
        return _loosened(np.array([np.append(table[0], np.inf)[place] for table, place in pairs]))

    def _warn(self, level: float) -> None:
        if self.caveat:
            warn(
                f"This prior was calibrated for {self.caveat}, so here its intervals and sets have "
                "no guarantee. Calibrate it for this use.",
                ReliabilityWarning,
            )
        if level - 1e-9 > self.highest_level:
            warn(
                f"A level of {level:g} needs {math.ceil(level / (1 - level) - 1e-9):,} independent "
                f"tasks, and the calibration had {self.count:,}, so intervals are infinite and "
                "sets hold every class. Ask for a lower level, or calibrate on more tasks."
            )

    def __repr__(self) -> str:
        highest = math.floor(1000 * self.highest_level + 1e-6) / 1000
        lines = textwrap.wrap(self.sentence, 96)
        lines += ["", f"Calibration (n = {self.count:,}, levels up to {highest:g})", "It assumes:"]
        for note in self.assumptions:
            lines += textwrap.wrap(note, 96, initial_indent="  - ", subsequent_indent="    ")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Intervals:
    """A distribution's central intervals, as a family that grows without end with the score.

    Attributes:
        unit: the typical spread of the target, which is the least rate of linear growth. So a
            few needle-thin predictions that miss do not blow up all the others.
    """

    quantile: Callable[[float], np.ndarray]
    cdf: Callable[[np.ndarray], np.ndarray]
    unit: np.ndarray
    is_discrete: bool

    def scores(self, y: np.ndarray, just_below: np.ndarray) -> np.ndarray:
        """The least score whose interval holds y."""
        inner = np.maximum(ndtri(self.cdf(just_below).clip(0, 1)), -ndtri(self.cdf(y).clip(0, 1)))
        if (inner < _TAIL).all():
            return inner.clip(0)
        ends, rates = self._tails
        beyond = np.maximum((ends[0] - y) / rates[0], (y - ends[1]) / rates[1])
        return inner.clip(0, _TAIL) + beyond.clip(0)

    def at(self, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends, for one score or one for each column."""
        found = [self._at(float(each)) for each in score]
        if len(found) == 1:
            return found[0]
        lower, upper = np.einsum("kepk->epk", np.array(found))
        return lower.copy(), upper.copy()

    def _at(self, score: float) -> tuple[np.ndarray, np.ndarray]:
        if score <= _TAIL:
            return self.quantile(float(ndtr(-score))), self.quantile(float(ndtr(score)))
        ends, rates = self._tails
        lower, upper = ends[0] - (score - _TAIL) * rates[0], ends[1] + (score - _TAIL) * rates[1]
        if self.is_discrete:
            return np.ceil(lower).clip(np.where(ends[0] < 0, -np.inf, 0)), np.floor(upper)
        return lower, upper

    @cached_property
    def _tails(self) -> tuple[np.ndarray, np.ndarray]:
        ends = np.array(self._at(_TAIL))
        rates = np.abs(ends - np.array(self._at(_TAIL - 1)))
        return ends, np.maximum(rates, self.unit)


def _forecast_along(contexts: Tasks, queries: Tasks) -> str | None:
    """An input in which whole queries come after their contexts, beyond a random split's chance."""
    schema, is_split = contexts.schema, (contexts.sizes > 0) & (queries.sizes > 0)
    if schema.image_shape or not (count := int(is_split.sum())):
        return None
    known, asked = (
        pd.DataFrame(part.x[:].numpy()).groupby(part.owners) for part in (contexts, queries)
    )
    tasks = np.flatnonzero(is_split)
    is_later = asked.min().loc[tasks].to_numpy() > known.max().loc[tasks].to_numpy()
    surprise = _log_splits(contexts.sizes[tasks], queries.sizes[tasks]) @ is_later
    # A union bound over the inputs, and over which of the tasks are the later ones.
    surprise -= _log_splits(is_later.sum(0), (~is_later).sum(0))
    found = np.flatnonzero(surprise > math.log(count * max(len(surprise), 1) / _FALSE_ALARMS))
    return schema.feature_names[found[0]] if len(found) else None


def _log_splits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """ln of the number of ways to split things into two parts of these sizes."""
    return -np.log1p(first + second) - betaln(first + 1, second + 1)


def _rounded_up(scores: np.ndarray) -> np.ndarray:
    """To a grid of about 1%. An exact score would tell whoever has a row that it was used."""
    mantissas, exponents = np.frexp(scores)
    return np.ldexp(np.ceil(mantissas * _STEPS_AN_OCTAVE) / _STEPS_AN_OCTAVE, exponents)


def _loosened(scores: np.ndarray) -> np.ndarray:
    """Scores with slack that is relative within each of their two ranges, and so has no units."""
    inner, beyond = np.minimum(scores * (1 + _SLACK), _TAIL), (scores - _TAIL).clip(0)
    return inner + beyond * (1 + _SLACK) + 1e-12


def class_scores(probabilities: np.ndarray) -> np.ndarray:
    """The score that each class would have if it were the true one."""
    is_top = probabilities == probabilities.max(-1, keepdims=True, initial=0.0)
    return np.where(is_top, 0.0, -np.log(probabilities.clip(1e-300)))
