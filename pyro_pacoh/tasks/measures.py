"""The columns that say how a row was measured."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from .missing import is_missing, refuse_infinite, refuse_missing
from .names import Locator, column, has, key, show
from .times import to_days

ROLES = ("exposure", "trials", "weights", "stderr", "censored")
NEUTRAL = {"exposure": 1.0, "trials": 1.0, "weights": 1.0, "stderr": 0.0, "censored": 0.0}
#: Without these a prediction has no meaning.
REQUIRED = ("exposure", "trials")
SIDES = ("left", "none", "right")

_SIDE_CODES = {
    **dict.fromkeys(("left", "-1"), -1.0),
    **dict.fromkeys(("none", "0", "false"), 0.0),
    **dict.fromkeys(("right", "1", "+1", "true"), 1.0),
}
_ALLOWED: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "exposure": ("a number above 0", lambda v: v > 0),
    "trials": ("a whole number from 0 up", lambda v: (v >= 0) & (v == v.round())),
    "weights": ("a number from 0 up", lambda v: v >= 0),
    "stderr": ("a number from 0 up", lambda v: v >= 0),
    "censored": ("'left', 'none' or 'right', or -1, 0 or 1", np.isfinite),
}


def informative_rows(
    frame: pd.DataFrame, measures: Mapping[str, str], targets: Sequence[str]
) -> np.ndarray:
    """The positions of the rows whose likelihood is not 1 whatever the model.

    The others have weight 0, no trials or no exposure. They are left out before anything else is
    read, so that their other cells may hold anything. A count above 0 in no trials or no time is
    a mistake, so its row stays to be refused.
    """
    void = np.zeros(len(frame), bool)
    for role in ("weights", *REQUIRED):
        if role in measures and has(frame, measures[role]):
            is_zero = _numbers(role, column(frame, measures[role])) == 0
            for name in targets if role in REQUIRED else ():
                if has(frame, name):
                    is_zero &= ~(_numbers("y", column(frame, name)) > 0)
            void |= is_zero
    return np.flatnonzero(~void)


def read_measure(
    role: str, name: str, frame: pd.DataFrame, locate: Locator, measured: np.ndarray | None
) -> np.ndarray:
    """One number a row. `measured` marks the rows that have a target, and is None for queries."""
    needed = np.full(len(frame), role in REQUIRED) if measured is None else measured
    if not has(frame, name):
        if needed.any():
            report_absent(role, name)
        return np.full(len(frame), NEUTRAL[role])
    values = column(frame, name)
    blank = is_missing(values)
    refuse_infinite(name, values, locate)
    if (blank & needed).any():
        rows = np.flatnonzero(needed)
        cure = "with 'none' if the row is not censored" if role == "censored" else f"as its {role}"
        refuse_missing(
            name, values.iloc[rows], lambda i: locate(int(rows[i])), f"{cure}, or leave out the row"
        )
    numbers = np.where(blank, NEUTRAL[role], _numbers(role, values))
    allowed, test = _ALLOWED[role]
    if (wrong := ~test(numbers)).any():
        at = int(wrong.argmax())
        raise InputError(
            f"Column {name!r} has {show(values.iloc[at])} at {locate(at)}, but {role}= takes "
            f"{allowed}. Correct that value, or leave out the row."
        )
    return numbers


def says_sides(values: pd.Series) -> bool:
    """Whether censoring is given in words, which unlike 1 and −1 have only one meaning."""
    return any(key(value).strip().lower() in ("left", "right") for value in values.unique())


def report_absent(role: str, name: str) -> None:
    """Refuse rows that lack a measure of the training data, or say what is assumed of them."""
    lacks = f"The training tasks had {role}={name!r}, but these rows lack that column"
    if role in REQUIRED:
        raise InputError(f"{lacks}. Give a table that holds it.")
    if role != "weights":
        assumed = "censored" if role == "censored" else "measured with a known error"
        warn(f"{lacks}, so none of them counts as {assumed}. Give a table that holds it.")


def check_successes(y: np.ndarray, trials: np.ndarray, locate: Locator) -> None:
    """Refuse a row with more successes than trials."""
    if (wrong := np.column_stack([y]) > trials[:, None]).any():
        at = int(wrong.any(1).argmax())
        raise InputError(
            f"The target at {locate(at)} counts {np.nanmax(y[at]):g} successes in {trials[at]:g} "
            "trials. Correct the row; trials= names the column of successes and failures together."
        )


def _numbers(role: str, values: pd.Series) -> np.ndarray:
    if role == "censored":
        codes, seen = pd.factorize(values)
        spellings = [key(value).strip().lower().removesuffix(".0") for value in seen]
        return np.array([*(_SIDE_CODES.get(text, np.nan) for text in spellings), np.nan])[codes]
    if values.dtype.kind == "m" and role == "exposure":
        return to_days(values)
    if values.dtype.kind in "mMc":
        return np.full(len(values), np.nan)
    return pd.to_numeric(values, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
