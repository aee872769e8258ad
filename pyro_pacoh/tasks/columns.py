"""How one column of a table becomes numbers, and how the numbers become its values again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..errors import InputError
from .files.cells import disguised_kind
from .missing import FIT_WITH_GAPS, is_missing, refuse_infinite, refuse_missing
from .names import (
    Locator,
    column_at,
    column_names,
    find_all,
    key,
    listing,
    number_columns,
    plain,
    positions_by_key,
    show,
)
from .times import days_since, is_clock_text, is_iso_text, to_dates, to_days, to_utc, zone_of

Kind = Literal["number", "boolean", "date", "duration", "category", "class"]

MAX_LEVELS = 1000
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float", "decimal", "empty"), "number"),
    **dict.fromkeys(("datetime64", "datetime", "date", "period"), "date"),
    **dict.fromkeys(("timedelta64", "timedelta", "time"), "duration"),
    **dict.fromkeys(("string", "categorical"), "category"),
    "boolean": "boolean",
}


@dataclass(frozen=True)
class Column:
    """A column's name and encoding.

    A boolean becomes 0 or 1, a date the days since `origin`, a duration days, a category one
    indicator for each of its `levels`, and a class (a categorical target) its level's index.

    Attributes:
        anonymous: it is a column of a plain array, so its position counts and not its name.
        ordered: its classes have an order.
        zone: the time zone of its dates, if they have one.
        since_start: each task's earliest value is subtracted.
        per_task: it is pooled, and has one level in each training task.
    """

    name: str
    kind: Kind = "number"
    levels: tuple[Any, ...] = ()
    origin: str | None = None
    anonymous: bool = False
    ordered: bool = False
    zone: str = ""
    since_start: bool = False
    per_task: bool = False

    @classmethod
    def learn(cls, name: str, values: pd.Series, locate: Locator, target: bool = False) -> "Column":
        """Choose the encoding for `values`, of which not all are missing."""
        values, locate = _present(values, locate, ~is_missing(values))
        kind = _kind(name, values, locate)
        if target and kind in ("date", "duration"):
            raise InputError(f"The target {name!r} holds {kind}s. Convert it to a number of days.")
        if kind == "date":
            origin = to_utc(values).min().isoformat()
            return cls(name, kind, origin=origin, zone=zone_of(name, values))
        if kind == "boolean" and target:
            return cls(name, "class", (False, True))
        if kind != "category":
            return cls(name, kind)
        declared = isinstance(values.dtype, pd.CategoricalDtype)
        if declared:
            levels = list(
                (values if target else values.cat.remove_unused_categories()).cat.categories
            )
        else:
            levels = sorted(values.unique())
            _refuse_disguised(name, levels)
        if len(levels) > MAX_LEVELS and not target:
            raise InputError(
                f"Column {name!r} has {len(levels):,} different values, and each would become an "
                f"input of its own (the limit is {MAX_LEVELS:,}). Name it in pooled= instead."
            )
        ordered = target and declared and bool(values.cat.ordered)
        return cls(name, "class" if target else kind, tuple(map(storable, levels)), ordered=ordered)

    def from_new_year(self) -> "Column":
        """With dates counted from 1 January, so that a saved prior lacks the earliest one."""
        return replace(self, origin=f"{self.origin[:4]}-01-01T00:00:00") if self.origin else self

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each number that a value becomes."""
        if self.kind == "category":
            return tuple(f"{self.name}={level}" for level in self.levels)
        return (self.name,)

    @property
    def width(self) -> int:
        """How many numbers a value becomes."""
        return len(self.levels) if self.kind == "category" else 1

    def encode(self, values: pd.Series, locate: Locator, gaps: bool = False) -> np.ndarray:
        """Numbers of shape (len(values), width): finite or, with `gaps`, NaN where missing."""
        missing = is_missing(values)
        if len(values) and not missing.any():
            return self._numbers(values, locate)
        refuse_infinite(self.name, values, locate)
        if not gaps:
            refuse_missing(self.name, values, locate, FIT_WITH_GAPS)
        numbers = np.full((len(values), self.width), np.nan)
        if not missing.all():
            numbers[~missing] = self._numbers(*_present(values, locate, ~missing))
        return numbers

    def _numbers(self, values: pd.Series, locate: Locator) -> np.ndarray:
        if self.kind == "category":
            return np.eye(self.width)[self._codes(values, self.levels, locate)]
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.astype(values.cat.categories.dtype)
        if self.kind in ("class", "boolean"):
            numbers = self._codes(values, self.levels or (False, True), locate)
        elif self.kind == "date":
            numbers = days_since(self.name, values, self.origin, self.zone)
        elif self.kind == "duration":
            numbers = to_days(values)
        elif values.dtype.kind in "mMc":
            numbers = np.full(len(values), np.nan)
        elif values.dtype.kind in "fiu":
            numbers = values.to_numpy()
        else:
            numbers = pd.to_numeric(values, errors="coerce")
        numbers = np.array(numbers, dtype=np.float64)
        if not (finite := np.isfinite(numbers)).all():
            at = int(finite.argmin())
            raise InputError(
                f"Column {self.name!r} must hold {self.kind}s, but has {show(values.iloc[at])} "
                f"at {locate(at)}. Correct that value."
            )
        return numbers[:, None]

    def decode(self, numbers: np.ndarray) -> Any:
        """The values that `encode` turns into `numbers`."""
        first = numbers[:, 0]
        missing = np.isnan(first)
        if self.kind in ("category", "class"):
            codes = numbers.argmax(1) if self.kind == "category" else first
            codes = np.where(missing, -1, codes).astype(int)
            return pd.Categorical.from_codes(codes, list(self.levels), ordered=self.ordered)
        if self.kind in ("date", "duration"):
            elapsed = np.rint(first * 86_400e6).astype("timedelta64[us]")
            return elapsed if self.origin is None else to_dates(elapsed, self.origin, self.zone)
        if self.kind == "boolean":
            return pd.arrays.BooleanArray(first == 1, missing) if missing.any() else first == 1
        return first.astype(np.float64)

    def _codes(self, values: pd.Series, levels: tuple[Any, ...], locate: Locator) -> np.ndarray:
        positions = positions_by_key(levels)
        if all(isinstance(level, bool) for level in levels):
            for i, level in enumerate(levels):
                positions |= dict.fromkeys((str(int(level)), str(level).lower()), i)
                positions[str(level).upper()] = i
        codes, seen = pd.factorize(values)
        codes = np.array([positions.get(key(value), -1) for value in seen], dtype=int)[codes]
        if (codes < 0).any():
            at = int(codes.argmin())
            raise InputError(
                f"Column {self.name!r} has {show(values.iloc[at])} at {locate(at)}, a category "
                f"that the training data lack; they have {listing(levels)}. Use one of those, or "
                "fit again with data that include it"
                + (", or with that column in pooled=." if self.kind == "category" else ".")
            )
        return codes


def learn_columns(
    frame: pd.DataFrame, names: Sequence[str], locate: Locator, target: bool = False
) -> tuple[Column, ...]:
    """An encoding for each of the named columns."""
    numbers = number_columns(frame)
    columns = tuple(
        Column(name) if at in numbers else Column.learn(name, column_at(frame, at), locate, target)
        for name, at in zip(names, find_all(names, column_names(frame)), strict=True)
    )
    if len(columns) > 1 and (classes := [c.name for c in columns if c.kind == "class"]):
        raise InputError(
            f"The target {classes[0]!r} holds classes, so it must be the only target. Fit it "
            "apart from the others."
        )
    return columns


def encode_columns(
    columns: Sequence[Column], frame: pd.DataFrame, locate: Locator, gaps: bool = False
) -> np.ndarray:
    """The encodings of the named columns side by side, in a new array."""
    places, encoded = spans(columns), np.empty((len(frame), sum(c.width for c in columns)))
    positions, numbers = (
        find_all([c.name for c in columns], column_names(frame)),
        number_columns(frame),
    )
    done = [i for i, c in enumerate(columns) if c.kind == "number" and positions[i] in numbers]
    if done:
        block = frame.take([positions[i] for i in done], axis=1).to_numpy(np.float64)
        encoded[:, [places[i][1].start for i in done]] = block
        done = list(compress(done, (~np.isinf(block) if gaps else np.isfinite(block)).all(0)))
    for i in sorted(set(range(len(columns))).difference(done)):
        c, span = places[i]
        encoded[:, span] = c.encode(column_at(frame, positions[i]), locate, gaps)
    return encoded


def decode_columns(columns: Sequence[Column], numbers: np.ndarray) -> pd.DataFrame:
    """The inverse of `encode_columns`."""
    numbers = numbers[:, None] if numbers.ndim == 1 else numbers
    values = {c.name: c.decode(numbers[:, span]) for c, span in spans(columns)}
    return pd.DataFrame(values, index=pd.RangeIndex(len(numbers)))


def spans(columns: Sequence[Column]) -> list[tuple[Column, slice]]:
    """Each column, and where its numbers lie among those of all."""
    stops = accumulate(c.width for c in columns)
    return [(c, slice(stop - c.width, stop)) for c, stop in zip(columns, stops, strict=True)]


def is_anonymous(columns: Sequence[Column]) -> bool:
    return bool(columns) and all(c.anonymous for c in columns)


def storable(level: Any) -> Any:
    """A level as JSON can hold it, with the same `key`."""
    level = plain(level)
    if isinstance(level, tuple):
        return key(level)
    return level if isinstance(level, str | int | float) else str(level)


def _present(values: pd.Series, locate: Locator, mask: np.ndarray) -> tuple[pd.Series, Locator]:
    if mask.all():
        return values, locate
    positions = np.flatnonzero(mask)
    return values.iloc[positions], lambda position: locate(int(positions[position]))


def _kind(name: str, values: pd.Series, locate: Locator) -> Kind:
    inferred = pd.api.types.infer_dtype(values)
    if inferred == "string" and is_iso_text(values):
        return "date"
    if inferred == "string" and is_clock_text(values):
        return "duration"
    if inferred in _KINDS:
        return _KINDS[inferred]
    types = values.map(lambda value: type(value).__name__).to_numpy()
    odd = int((types != pd.Series(types).mode()[0]).argmax())
    raise InputError(
        f"Column {name!r} has {show(values.iloc[odd])} ({types[odd]}) at {locate(odd)}. A column "
        "must hold only real numbers, only text, only booleans or only dates: convert it."
    )


def _refuse_disguised(name: str, levels: list[str]) -> None:
    """Measurements that arrived as text would lose their order if they became categories."""
    kind, example = disguised_kind(levels)
    if kind == "category":
        return
    odd = next((text for text in levels if disguised_kind([text])[0] != kind), example)
    examples = listing(dict.fromkeys([example, odd]))
    raise InputError(
        f"Column {name!r} is text, but looks like numbers or dates: it has {examples}. Convert it "
        "with pandas.to_numeric or to_datetime. If it does hold categories, say so with "
        ".astype('category'), or for a file with categorical=."
    )
