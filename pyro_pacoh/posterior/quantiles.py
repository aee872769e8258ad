"""Quantiles of many distributions at once, from their CDFs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

_GRID = np.array([-2.8, -1.4, 0.0, 1.4, 2.8])  # in standard deviations from the mean
_COUNTS_GRID = np.array([-2.0, 0.0, 1.5])  # likewise, of the logarithm
_MOST_ROUNDS = 200
_MOST_ENTRIES = 2**18  # levels × distributions, in one search
_LARGEST_PROBIT = 40.0
_NODES = 5  # of an interpolation


@dataclass(frozen=True, eq=False)
class Quantiles:
    """Brackets each quantile, and then finds it by interpolation, or narrows it for counts.

    Attributes:
        cdf: takes and gives arrays shaped like `centre`, with a further last axis.
        centre, spread: roughly where each distribution lies; they need not be finite.
        is_discrete: whether only whole numbers occur.
        atoms: values at which a continuous distribution has a probability.
        precision: that of the CDF's arithmetic.
    """

    cdf: Callable[[np.ndarray], np.ndarray]
    centre: np.ndarray
    spread: np.ndarray
    is_discrete: bool
    atoms: tuple[np.ndarray | float, ...] = ()
    precision: float = float(np.finfo(float).eps)

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        """The smallest y whose CDF reaches each of `levels`, along a last axis."""
        size = min(32, max(2, _MOST_ENTRIES // self.centre.size))
        with np.errstate(all="ignore"):
            parts = np.array_split(levels, math.ceil(len(levels) / size))
            found = np.concatenate([self._search(part[:, None]) for part in parts])
        return found.T.reshape(*self.centre.shape, -1)

    def _search(self, levels: np.ndarray) -> np.ndarray:
        """From (levels, 1) to (levels, distributions)."""
        ends, shares, table = self._bracket(levels)
        found = np.where(np.isnan(shares).any(0), np.nan, ends[1])
        if self.is_discrete:
            return found
        is_open = np.isfinite(found)
        for atom, below, at in self._jumps:
            is_atom = (below < levels) & (levels <= at)
            found, is_open = np.where(is_atom, atom, found), is_open & ~is_atom
        return np.where(is_open, self._roots(levels, ends, table, is_open), found)

    def _bracket(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Values below and above each quantile, and the CDF there; each (2, levels, distributions).

        For counts they are neighbours. The levels share one growing table of the CDF, which is the
        third result.
        """
        table, has_failed = self._table, np.zeros(self.centre.size, bool)
        for turn in range(_MOST_ROUNDS):
            (lower, upper), shares = bracket = _tightest(table[0], table[1], levels)
            widest = np.maximum(1, self.precision * abs(upper)) if self.is_discrete else np.inf
            is_open = np.isinf(lower) != np.isinf(upper)
            is_open = (is_open | (upper - lower > widest)) & ~has_failed
            if not is_open.any():
                break
            end = np.where(np.isinf(lower), upper, lower)
            reach = 4 * (abs(end - self._middle) + self._scale)
            middle = ((lower + upper) / 2).clip(end - reach, end + reach)
            if self.is_discrete:  # every fourth round bisects, in case the CDF is far from normal
                low, high = ndtri(shares)
                share = (ndtri(levels) - low) / (high - low)
                share = np.where(np.isfinite(share + low + high) & (turn % 4 < 3), share, 0.5)
                start, stop = np.arcsinh(bracket[0] + 0.5)
                line = (np.sinh(start + share * (stop - start)) - 0.5).clip(lower + 1, upper - 1)
                middle = np.where(np.isfinite(stop - start) & (stop > start), line, middle).round()
            trials = _distinct(np.where(is_open, middle, np.nan))
            tried = self._shares(trials)
            has_failed |= (np.isnan(tried) & ~np.isnan(trials)).any(0)
            table = np.concatenate([table, [trials, tried]], 1)
        # Counts are found exactly, whatever the table holds, so the next search may start from it.
        if self.is_discrete and table.shape[1] <= _MOST_ROUNDS and table.size <= _MOST_ENTRIES:
            vars(self)["_table"] = table
        is_wide = self.is_discrete & (upper - lower > widest)
        return bracket[0], np.where(is_wide, np.nan, shares), table

    def _roots(
        self, levels: np.ndarray, ends: np.ndarray, table: np.ndarray, is_open: np.ndarray
    ) -> np.ndarray:
        """The open quantiles, by interpolating y in its CDF's probit, which is nearly straight.

        SciPy's `find_root` cannot start from a table, and its own work takes longer than the CDF's.
        """
        (lower, upper), found, probits = ends, ends[1], ndtri(levels)
        gaps = _probits(table[1])[:, None] - probits
        nearest = np.argsort(abs(gaps), 0)[_NODES - 1 :: -1]
        ys = table[0][nearest, np.arange(self.centre.size)]
        gaps, is_slow = np.take_along_axis(gaps, nearest, 0), np.zeros_like(is_open)
        for _ in range(_MOST_ROUNDS):
            if not (asked := is_open.any(1)).any():
                break
            middle = (lower + upper) / 2
            y = np.where(is_slow, middle, _interpolated(ys, gaps, lower, upper, middle))
            gap = np.full_like(y, np.nan)
            gap[asked] = _probits(self._shares(np.where(is_open, y, np.nan)[asked]))
            gap -= probits
            lower, upper = np.where(gap < 0, y, lower), np.where(gap >= 0, y, upper)
            is_root = abs(gap) <= self.precision**0.6
            found = np.where(
                is_open, np.where(is_root, y, upper + 0 * gap), found
            )  # else at a jump
            is_wide = upper - lower > self.precision * (self._scale + 4 * abs(y))
            is_open = is_open & is_wide & ~is_root & ~np.isnan(gap)
            is_slow = ~is_slow & (abs(gap) > abs(gaps).min(0) / 2)
            ys, gaps = np.concatenate([ys[1:], [y]]), np.concatenate([gaps[1:], [gap]])
        return found

    def _shares(self, ys: np.ndarray) -> np.ndarray:
        """The CDF at rows of values, (rows, distributions). NaN asks for nothing."""
        idle = -1.0 if self.is_discrete else self._middle  # a count's CDF costs nothing below 0
        asked = np.where(np.isnan(ys), idle, ys).T.reshape(*self.centre.shape, -1)
        return np.where(np.isnan(ys), np.nan, self.cdf(asked).reshape(-1, len(ys)).T.clip(0, 1))

    @cached_property
    def _middle(self) -> np.ndarray:
        middle = np.where(np.isfinite(self.centre), self.centre, 0.0).ravel()
        return middle.round() if self.is_discrete else middle

    @cached_property
    def _scale(self) -> np.ndarray:
        spread, least = self.spread.ravel(), 1.0 if self.is_discrete else 1e-300
        return np.where((spread > 0) & (spread < np.inf), spread, 1.0).clip(least)

    @cached_property
    def _table(self) -> np.ndarray:
        """Values and the CDF at them, (2, rows, distributions)."""
        if self.is_discrete:  # most are about log-normal, and have nothing below 0
            spread = np.sqrt(np.log1p((self._scale / np.hypot(1, self._middle)) ** 2))
            ys = np.sinh(np.arcsinh(self._middle) + _COUNTS_GRID[:, None] * spread)
            ys = np.vstack([ys.round().clip(-1e300, 1e300), np.full(ys.shape[1], -1.0)])
        else:
            ys = self._middle + _GRID[:, None] * self._scale
        return np.stack([ys, self._shares(ys)])

    @cached_property
    def _jumps(self) -> list[np.ndarray]:
        """Each atom, and the CDF just below it and at it."""
        places = [np.broadcast_to(atom, self.centre.shape).ravel() * 1.0 for atom in self.atoms]
        pairs = [np.stack([at - self.precision * abs(at) - self.precision**2, at]) for at in places]
        return [np.concatenate([pair[1:], self._shares(pair)]) for pair in pairs]


def _tightest(
    ys: np.ndarray, shares: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The brackets that a table gives. An end that it lacks is infinite, and has NaN for a CDF."""
    above = np.where(shares[:, None] >= levels, ys[:, None], np.inf)
    upper = above.min(0)  # rounding can make a CDF fall a little; the first crossing counts
    below = np.where((shares[:, None] < levels) & (ys[:, None] < upper), ys[:, None], -np.inf)
    ends, rows = np.stack([below.max(0), upper]), np.stack([below.argmax(0), above.argmin(0)])
    return ends, np.where(np.isinf(ends), np.nan, shares[rows, np.arange(ys.shape[1])])


def _probits(shares: np.ndarray) -> np.ndarray:
    return ndtri(shares).clip(-_LARGEST_PROBIT, _LARGEST_PROBIT)


def _interpolated(
    ys: np.ndarray, gaps: np.ndarray, lower: np.ndarray, upper: np.ndarray, otherwise: np.ndarray
) -> np.ndarray:
    """The y of gap 0 by Neville's scheme, from as many of the last nodes as keep it in bounds."""
    found = otherwise
    for order in range(1, len(gaps)):
        ys = ys[1:] + (ys[:-1] - ys[1:]) * gaps[order:] / (gaps[order:] - gaps[:-order])
        found = np.where((lower <= ys[-1]) & (ys[-1] <= upper), ys[-1], found)
    return found


def _distinct(trials: np.ndarray) -> np.ndarray:
    """Each column's values once, in as few rows as will hold them; NaN fills the rest."""
    trials = np.sort(trials, 0)
    trials[1:][trials[1:] == trials[:-1]] = np.nan
    trials.sort(0)
    return trials[~np.isnan(trials).all(1)]
