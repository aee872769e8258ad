"""Dates and clock times in their usual spellings. An order is never guessed."""

import re
import warnings
from collections.abc import Sequence

import pandas as pd

_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_TIME = r"(?P<time>(?:T|,? +)\d.*)?"
ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d.*)?")
_NUMERIC = re.compile(rf"(\d{{1,4}})([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d?)\.?{_TIME}")
_MONTH_ONLY = re.compile(r"(?P<y>[12]\d{3})[-/](?P<m>\d\d)|(?P<m2>\d\d?)/(?P<y2>[12]\d{3})")
_WORDED = re.compile(
    rf"(?=.*(?<![a-z]){_MONTH}(?![a-z]))"
    rf"(?:.*\b[12]\d{{3}}\b.*|\d\d?[- ]?{_MONTH}[- ]?(?:\d\d){{1,2}}{_TIME})",
    re.IGNORECASE,
)
_CLOCK = re.compile(
    r"(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s?(?:([ap])\.?m\.?)?", re.IGNORECASE
)
_ZONE = re.compile(r":\d\d(?:[.,]\d+)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$")
COMPACT = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")


def is_date(text: str) -> bool:
    """Whether `text` has the form of a date, valid or not."""
    return any(form.fullmatch(text) for form in (_NUMERIC, _MONTH_ONLY, _WORDED))


def has_zone(text: str) -> bool:
    return bool(_ZONE.search(text))


def readings(cells: Sequence[str], dates: str | None) -> dict[str, pd.Series]:
    """The cells as UTC timestamps under each order that they leave open; NaT where that fails."""
    if dates and "%" in dates:
        return {dates: _timestamps(cells, dates)}
    if all(map(ISO.fullmatch, cells)) and (iso := _timestamps(cells, "ISO8601")).notna().all():
        return {"ymd": iso}

    def under(order: str) -> pd.Series:
        return _timestamps([_unambiguous(cell, order) for cell in cells], "mixed")

    if dates:
        return {dates: under(dates)}
    found = {order: under(order) for order in ("dmy", "mdy")}
    open_forms = [m for cell in cells if (m := _NUMERIC.fullmatch(cell)) and len(m[1]) <= 2]
    if all(m[2] == "." for m in open_forms) and found["dmy"].notna().all():
        del found["mdy"]  # no country writes the month first with dots
    if open_forms and all(len(m[4]) <= 2 for m in open_forms):
        # 24/01/15 may start with its year; that is worth asking if it brings the dates closer.
        ymd = under("ymd")
        spans = [r.max() - r.min() for r in found.values() if r.notna().all()]
        if ymd.notna().all() and all(ymd.max() - ymd.min() < span for span in spans):
            found["ymd"] = ymd
    return found


def parse_clock(text: str) -> float | None:
    """The seconds in "7:05", "31:05:09" or "7:05 pm"."""
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hours, minutes, seconds, half = match.groups("")
    hour = int(hours) % 12 + 12 * (half.lower() == "p") if half else int(hours)
    return 3600 * hour + 60 * int(minutes) + float(seconds.replace(",", ".") or 0)


def _unambiguous(text: str, order: str) -> str | None:
    """A spelling that pandas can read in one way only."""
    if match := _NUMERIC.fullmatch(text):
        order = "ymd" if len(match[1]) > 2 else order
        part = dict(zip(order, (match[1], match[3], match[4]), strict=True))
        year, month, day = (int(part[key]) for key in "ymd")
        if len(part["y"]) not in (2, 4) or not (1 <= month <= 12 and 1 <= day <= 31):
            return None
        year += 0 if len(part["y"]) == 4 else 2000 if year < 69 else 1900
        return f"{year:04}-{month:02}-{day:02} {(match['time'] or '').lstrip('T, ')}".strip()
    if match := _MONTH_ONLY.fullmatch(text):
        month = int(match["m"] or match["m2"])
        return f"{match['y'] or match['y2']}-{month:02}-01" if 1 <= month <= 12 else None
    return text if _WORDED.fullmatch(text) or COMPACT.fullmatch(text) else None


def _timestamps(cells: Sequence[str | None], pattern: str) -> pd.Series:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the parser that pandas falls back on
        try:
            stamps = pd.to_datetime(
                pd.Series(cells, dtype=object), format=pattern, errors="coerce", utc=True
            )
        except ValueError:  # a pattern that is not one
            stamps = pd.to_datetime(pd.Series([None] * len(cells)), utc=True)
    return stamps.dt.tz_localize(None).dt.as_unit("us")
