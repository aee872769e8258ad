"""Dates, durations and clock times as days."""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from .files.dates import ISO, has_zone, parse_clock
from .names import show

DAY = pd.Timedelta(days=1)


def is_iso_text(texts: pd.Series) -> bool:
    return bool(ISO.fullmatch(texts.iloc[0]) and to_utc(texts).notna().all())


def is_clock_text(texts: pd.Series) -> bool:
    return all(parse_clock(text) is not None for text in texts.unique())


def to_utc(values: pd.Series) -> pd.Series:
    """Timestamps in UTC, without a zone; NaT for what is not one."""
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    if pd.api.types.infer_dtype(values) in ("floating", "integer", "mixed-integer-float"):
        values = pd.Series([None] * len(values), dtype=object)  # pandas would read nanoseconds
    stamps = pd.to_datetime(values, errors="coerce", utc=True, format="ISO8601")
    return stamps.dt.tz_localize(None).dt.as_unit("us")


def zone_of(name: str, values: pd.Series) -> str:
    """The time zone of some dates: "" if they have none, and "UTC" if they have several."""
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        zone = str(values.dtype.tz).removeprefix("dateutil/")
        try:
            pd.Timestamp(0, tz=zone)
        except (KeyError, ValueError):  # a zone object that has no name
            return "UTC"
        return zone
    if values.dtype.kind != "O" or isinstance(values.dtype, pd.PeriodDtype):
        return ""
    examples = {_is_zoned(value): value for value in values.unique()}
    if len(examples) > 1:
        raise InputError(
            f"Column {name!r} has {show(examples[False])}, but also {show(examples[True])}. Give "
            "all times a zone, or none."
        )
    return "UTC" if True in examples else ""


def days_since(name: str, values: pd.Series, origin: str | None, zone: str) -> pd.Series:
    """The days from `origin` to each date, for a column that was learned in `zone`."""
    stamps = to_utc(values)
    if stamps.notna().all() and bool(zone) != bool(zone_of(name, values)):
        if zone:
            first = np.ones(len(stamps), bool)  # of an hour that the clocks repeat
            stamps = to_utc(stamps.dt.tz_localize(zone, first, "shift_forward"))
        warn(
            f"Column {name!r} has no time zone, but the training data had one, so its times are "
            f"read in {zone}. Give them their zone with .dt.tz_localize."
            if zone
            else f"Column {name!r} has a time zone, but the training data had none, so those are "
            "taken for UTC. If they were local times, drop the zone with .dt.tz_localize(None)."
        )
    return (stamps - pd.Timestamp(origin)) / DAY


def to_dates(elapsed: np.ndarray, origin: str, zone: str) -> Any:
    """The dates that lie `elapsed` after `origin`."""
    stamps = np.datetime64(origin, "us") + elapsed
    return pd.DatetimeIndex(stamps, tz="UTC").tz_convert(zone).array if zone else stamps


def to_days(values: pd.Series) -> np.ndarray:
    """Durations, or clock times since midnight, in days; NaN for what is neither."""
    if values.dtype.kind != "m":
        codes, seen = pd.factorize(values)
        durations = pd.Series([_duration(value) for value in seen.tolist()], dtype=object)
        values = pd.to_timedelta(durations, errors="coerce").take(codes)
    return np.asarray(values / DAY, dtype=np.float64)


def _duration(value: Any) -> Any:
    if isinstance(value, datetime.time):
        value = value.replace(tzinfo=None).isoformat()
    if isinstance(value, str) and (seconds := parse_clock(value)) is not None:
        return datetime.timedelta(seconds=seconds)
    is_text = isinstance(value, str) and not value.strip().isdigit()
    return value if is_text or isinstance(value, datetime.timedelta | np.timedelta64) else None


def _is_zoned(value: Any) -> bool:
    if isinstance(value, str):
        return has_zone(value)
    return isinstance(value, datetime.datetime) and value.tzinfo is not None
