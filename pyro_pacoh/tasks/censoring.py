"""Censoring codes that the values contradict.

Tables disagree on what 1 means: right-censored here, "below the limit" in pharmacometrics, and
"the event was seen" in survival analysis. Under either of the last two, the rows that are said to
lie above their value hold the lowest values of all. A valid table may have a few such rows, as
early dropouts, so codes are refused only if the values also pile up, as they do at a limit.
"""

import numpy as np
import pandas as pd
from scipy.special import betaln

from ..errors import InputError, warn
from .names import Locator

# With fewer rows, chance alone could put the censored ones lowest.
_FEWEST_CENSORED, _FEWEST_MEASURED = 3, 10
# A table may mix a few limits, so that some measured values lie beyond the inner ones.
_MOST_LIMITS, _MOST_OVERLAP = 3, 0.1
_CHANCE = 1e-6


def check_censoring(
    name: str, y: np.ndarray, sides: np.ndarray, owners: np.ndarray, locate: Locator
) -> None:
    """Refuse rows that are censored on the side where the measured values lie."""
    for side, said, other, lie in ((1, "right", "left", "below"), (-1, "left", "right", "above")):
        is_censored, is_measured = ((sides == code) & ~np.isnan(y) for code in (side, 0))
        if is_censored.sum() < _FEWEST_CENSORED or is_measured.sum() < _FEWEST_MEASURED:
            continue
        # With this sign, a censored value is said to lie above its limit.
        limits, measured = (pd.Series(side * y[m], owners[m]) for m in (is_censored, is_measured))
        found = (
            f"Column {name!r} marks {len(limits):,} rows as {said}-censored, the first at "
            f"{locate(int(is_censored.argmax()))}, but their values lie {lie} the measured ones."
        )
        recode = f"If the true values lie {lie} these limits, write {other!r} or {-side}."
        if _are_lower_limits(limits, measured) or _are_lower_limits_of_tasks(limits, measured):
            raise InputError(
                f"{found} {recode} If the codes are right, such rows say almost nothing: leave "
                "them out."
            )
        if limits.max() >= measured.min():
            continue
        if measured.nunique() == 1:
            raise InputError(
                f"{found} Those all equal {side * measured.iloc[0]:g}, as at a limit. If the "
                f"column marks the rows that were measured, swap 'none' and {said!r}."
            )
        if len(limits) >= _FEWEST_MEASURED:
            warn(f"{found} {recode}")


def _are_lower_limits(limits: pd.Series, measured: pd.Series) -> bool:
    """Whether the censored rows share a few values, from which the measured ones begin."""
    if limits.nunique() > min(_MOST_LIMITS, len(limits) // _FEWEST_CENSORED):
        return False
    ascending = np.sort(measured)
    below = sum(np.searchsorted(ascending, limits, side) for side in ("left", "right")) / 2
    return bool(limits.min() <= ascending[0] and np.mean(below) <= _MOST_OVERLAP * len(measured))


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
