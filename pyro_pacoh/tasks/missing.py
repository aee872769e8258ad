"""Finding missing values, and refusing or dropping their rows."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from .names import Locator, column_at, listing, number_columns

FIT_WITH_GAPS = "leave out such rows, or fit to tasks made with keep_missing=True"
_DROP = "pass drop_missing=True to leave out such rows"


def is_missing(values: pd.Series) -> np.ndarray:
    """Which values are absent, blank or infinite."""
    if values.dtype.kind == "f":
        return ~np.isfinite(values.to_numpy(dtype=np.float64, na_value=np.nan))
    if values.dtype.kind != "O":
        return values.isna().to_numpy()
    codes, seen = factorize(values)
    return np.append(are_blank(seen), True)[codes]


def are_blank(distinct: pd.Index) -> np.ndarray:
    """Which of a column's distinct values are infinite, or text without a sign."""
    if distinct.dtype.kind not in "fO":
        return np.zeros(len(distinct), bool)
    values = distinct.tolist()
    return np.array(
        [not v.strip() if isinstance(v, str) else _is_infinite(v) for v in values], bool
    )


def factorize(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """`pandas.factorize`, for a column that the user gave."""
    try:
        return pd.factorize(values)
    except TypeError:
        raise InputError(
            f"Column {values.name!r} holds lists or arrays. Give each entry a column of its own."
        ) from None


def refuse_missing(
    name: str, values: pd.Series, locate: Locator, cure: str = "or leave out such rows"
) -> None:
    """Raise at the first missing value."""
    missing = is_missing(values)
    if missing.any():
        at, others = int(missing.argmax()), int(missing.sum()) - 1
        what = "an infinite" if _is_infinite(values.iloc[at]) else "a missing (NaN)"
        raise InputError(
            f"Column {name!r} has {what} value at {locate(at)}"
            f"{f', and {others:,} more' if others else ''}. Fill it in, {cure}."
        )


def refuse_infinite(name: str, values: pd.Series, locate: Locator) -> None:
    """Raise at the first infinite value: such as the log of 0, it is a result and not a gap."""
    if values.dtype.kind in "fO" and (infinite := values.isin([np.inf, -np.inf])).any():
        raise InputError(
            f"Column {name!r} has an infinite value at {locate(int(infinite.argmax()))}. Correct "
            "it, or leave out such rows."
        )


def complete_rows(
    frame: pd.DataFrame,
    locate: Locator,
    drop_missing: bool,
    keep_missing: bool = False,
    vital: Collection[str] = (),
) -> np.ndarray:
    """The positions of the rows to keep. Without either option, a missing value is refused.

    A gap in a `vital` column is one that `keep_missing` cannot model.
    """
    if drop_missing and keep_missing:
        raise InputError("Pass only one of drop_missing=True and keep_missing=True.")
    complete = np.ones(len(frame), dtype=bool)
    numbers = np.array(sorted(number_columns(frame)), int)
    are_finite = np.isfinite(frame.iloc[:, numbers].to_numpy(np.float64)).all(0)
    for position in np.setdiff1d(np.arange(frame.shape[1]), numbers[are_finite]).tolist():
        name, values = frame.columns[position], column_at(frame, position)
        missing = is_missing(values)
        if missing.all():
            raise InputError(
                f"Column {name!r} holds only missing (NaN) or infinite values, from {locate(0)} "
                "on. Fill it in, or name another."
            )
        if drop_missing:
            complete &= ~missing
        elif missing.any() and not keep_missing:
            is_gap = name not in vital and not _is_infinite(values.iloc[missing.argmax()])
            keep = "pass keep_missing=True to model the gaps, " * is_gap
            refuse_missing(name, values, locate, f"{keep}or {_DROP}")
    if not complete.any():
        raise InputError(
            "Every row has a missing value. Leave out the emptiest column, or pass "
            "keep_missing=True instead."
        )
    return np.flatnonzero(complete)


def report_dropped(labels: pd.Series, kept: np.ndarray) -> None:
    """Warn of the rows that are not `kept`, and of the tasks that went with them."""
    labelled = labels[~is_missing(labels)]
    lost = labelled[~labelled.isin(labels.iloc[kept])].unique()
    tasks = f" No row is left of these tasks: {listing(lost)}." if len(lost) else ""
    dropped = len(labels) - len(kept)
    warn(f"Dropped {dropped:,} of {len(labels):,} rows for missing or infinite values.{tasks}")


def _is_infinite(value: object) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isinf(value))
