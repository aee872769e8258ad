"""Censoring codes that the values contradict.

Tables disagree on what 1 means: right-censored here, "below the limit" in pharmacometrics, and
"the event was seen" in survival analysis. Under either of the last two, the rows that are said to
lie above their value hold the lowest values of all. A valid table may have a few such rows, as
early dropouts, so codes are refused only if there are many, or if values pile up, as at a limit.
Even that happens in valid tables, so sides that are spelled out only get a warning.
"""

import numpy as np
import pandas as pd
from scipy.special import betaln

from .names import Locator

# With fewer rows, chance alone could put the censored ones lowest.
_FEWEST_CENSORED, _FEWEST_MEASURED = 3, 10
# A table may mix limits, so that some measured values lie beyond the inner ones.
_FEW_LIMITS, _MOST_OVERLAP, _MOST_OVERLAP_IF_RISING = 3, 0.1, 0.25
_BELOW_ALL_LIMITS = 0.02  # the lowest limit may have censored no row
# A pile has this many times the rows that rounding gives to a value.
_PILE = 4
_CHANCE = 1e-6


def contradiction(
    name: str, y: np.ndarray, sides: np.ndarray, owners: np.ndarray, locate: Locator
) -> str | None:
    """A message, if rows are censored on the side where the measured values lie."""
    for side, said, other, lie in ((1, "right", "left", "below"), (-1, "left", "right", "above")):
        is_censored, is_measured = ((sides == code) & ~np.isnan(y) for code in (side, 0))
        if is_censored.sum() < _FEWEST_CENSORED or is_measured.sum() < _FEWEST_MEASURED:
            continue
        # With this sign, a censored value is said to lie above its limit.
        limits, measured = (pd.Series(side * y[m], owners[m]) for m in (is_censored, is_measured))
        marks = (
            f"Column {name!r} marks {len(limits):,} rows as {said}-censored, the first at "
            f"{locate(int(is_censored.argmax()))}, but their values lie {lie}"
        )
        if _is_end_of_study(limits, measured):
            end = measured.max()
            return (
                f"{marks} {side * end:g}, where {(measured == end).sum():,} measured ones pile up, "
                f"as at a limit. If the column marks the rows that were measured, swap 'none' and "
                f"{said!r}. If not, and that value is a limit, mark its rows too."
            )
        if _are_lower_limits(limits, measured) or _are_lower_limits_of_tasks(limits, measured):
            return (
                f"{marks} the measured ones. If the true values lie {lie} these limits, write "
                f"{other!r} or {-side}."
            )
    return None


def _is_end_of_study(limits: pd.Series, measured: pd.Series) -> bool:
    """Whether the highest value is a pile of measured rows, with hardly any censored one."""
    end = measured.max()
    at_end = (measured == end).sum()
    # True zeros do pile up below a limit of detection.
    if limits.max() > end or end == 0 or _PILE * (limits == end).sum() >= at_end:
        return False
    others = np.unique(np.concatenate([limits, measured]), return_counts=True)[1][:-1]
    is_pile = len(others) and at_end >= max(_FEWEST_MEASURED, _PILE * np.mean(others[-5:]))
    return bool(is_pile or at_end == len(measured))


def _are_lower_limits(limits: pd.Series, measured: pd.Series) -> bool:
    """Whether the measured values begin where the censored ones end, or share a few values."""
    ascending, distinct = np.sort(measured), limits.nunique()
    if limits.max() < ascending[0] and len(limits) >= _FEWEST_MEASURED:
        return True
    # Rounding alone makes rows share values, as it does the measured ones.
    if len(limits) / distinct < max(_FEWEST_CENSORED, len(measured) / measured.nunique()):
        return False
    below = sum(np.searchsorted(ascending, limits, side) for side in ("left", "right")) / 2
    overlap = np.mean(below) / len(measured)
    # More values lie below a higher limit, whereas fewer last until a later dropout.
    if limits.mean() > limits.unique().mean() and distinct > 1:
        is_lowest = limits.min() <= np.quantile(ascending, _BELOW_ALL_LIMITS)
        return bool(is_lowest and overlap <= _MOST_OVERLAP_IF_RISING)
    return bool(
        limits.min() <= ascending[0] and distinct <= _FEW_LIMITS and overlap <= _MOST_OVERLAP
    )


def _are_lower_limits_of_tasks(limits: pd.Series, measured: pd.Series) -> bool:
    """Likewise where each task has a limit of its own, as that of its laboratory."""
    own = limits.groupby(level=0)
    if own.nunique().max() > 1 or limits.nunique() > len(limits) / 2:
        return False
    margins = (measured - own.first().reindex(measured.index)).dropna()
    if len(margins) < _FEWEST_MEASURED or margins.min() < 0:
        return False
    # The chance that a random choice of each task's rows would be its lowest.
    counts = pd.concat([own.size(), (margins > 0).groupby(level=0).sum()], axis=1).dropna()
    k, m = counts.to_numpy(float).T
    return bool(np.sum(np.log(k + m + 1) + betaln(k + 1, m + 1)) < np.log(_CHANCE))
