"""Dates, periods and clock times in their usual spellings. An order is never guessed.

A month, a quarter or a week is read as its first day.
"""

import datetime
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
_PLAIN_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d(:\d\d(\.\d+)?)?")
_NUMERIC = re.compile(rf"(\d{{1,4}})([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d?)\.?{_TIME}")
_YEAR = r"(?P<year>[12]\d{3})"
_ANY_YEAR = r"'?(?P<year>[12]\d{3}|\d\d)"
_PART = r"(?P<unit>[mqhw]|kw|cw) ?(?P<n>\d\d?)"
_PERIODS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"{_YEAR}[-/.]?(?P<n>\d\d)",  # 2023-01, 202301
        rf"(?P<n>\d\d?)[-/.]{_YEAR}",
        rf"{_YEAR}[-/_ ]?{_PART}(?:-(?P<weekday>[1-7]))?",  # 2023Q1, 2023-W05, Stata's 2023m1
        rf"{_PART}[-/_ ]{_YEAR}",
        rf"(?P<unit>q)(?P<n>[1-4])(?:[-/ ]|(?='|\d{{4}})){_ANY_YEAR}",
        rf"(?P<n>[1-4])(?P<unit>q)[-/ ]?{_ANY_YEAR}",
        rf"{_YEAR}[-/ ]?(?P<name>{_MONTH})",
        rf"(?P<name>{_MONTH})\.?[-/ ]?{_ANY_YEAR}",
        rf"(?P<year>\d\d?)[-/ ](?P<name>{_MONTH})",
    )
]
_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTHS_IN = {"m": 1, "q": 3, "h": 6}
_RANGE = re.compile(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d")  # a week, as pandas writes it
_WORDED = re.compile(
    rf"(?=.*(?<![a-z]){_MONTH}(?![a-z]))"
    rf"(?:.*\b[12]\d{{3}}\b.*|\d\d?[- ]?{_MONTH}[- ]?(?:\d\d){{1,2}}{_TIME})",
    re.IGNORECASE,
)
_CLOCK = re.compile(
    r"(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?\s?(?:([ap])\.?m\.?)?", re.IGNORECASE
)
_ZONE = re.compile(r":\d\d(?:[.,]\d+)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$")
_COMPACT = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])")
# Days, weeks and months that are also numbers.
_IN_DIGITS = re.compile(
    rf"{_COMPACT.pattern}|(?:19|20)\d\d(?:0[1-9]|[1-4]\d|5[0-3]|\.(?:0[1-9]|1[0-2]))"
    r"|(?:0?[1-9]|1[0-2])\.(?:19|20)\d\d"
)
_SHORT_MONTH = re.compile(r"(?P<year>(?:19|20)\d\d)\.(?P<n>[1-9]|1[0-2])")
# A spreadsheet's days since 1899, from 1982 to 2064. R's and Stata's counts lie below these.
_SERIAL = re.compile(r"[345]\d{4}(?:[.,]\d+)?")
_DATE_NAME = re.compile(
    r"(?<![a-z])(?:dt|dob|fecha|datetime|timestamp)(?![a-z])|^(?:day|week|month|quarter)$"
    r"|(?<!up)(?<!candi)(?:dates?|datum)(?![a-z])"
)
# Periods that are not read, but must not pass for categories. A column takes one of these forms.
_FOREIGN_MONTH = "m(?:rz|är|ai|ars)|okt|d[eé][czs]|janv|févr|a[bv]r|jui[nl]|août|ene|ago|dic|sept"
_FOREIGN_PERIODS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        r"(?:0[1-9]|1[0-2])[-/]\d\d",
        r"\d\d[-/](?:0[1-9]|1[0-2])",
        r"(?:FY ?)?\d\d(?:\d\d)?[- ]?Q[1-4]|Qtr ?[1-4].*\d\d|\d{4}[年년].*",
        rf"(?:{_FOREIGN_MONTH}|{_MONTH})\.?[- ]?\d\d(?:\d\d)?",
    )
]


def is_date(text: str) -> bool:
    """Whether `text` has the form of a date, valid or not, and not that of a number."""
    if re.fullmatch(r"\d+\.?\d*", text):
        return False
    return any(form.fullmatch(text) for form in (_NUMERIC, _RANGE, _WORDED, *_PERIODS))


def are_iso(texts: Sequence[str]) -> bool:
    return all(map(ISO.fullmatch, texts))


def plain_times(cells: pd.Series) -> pd.Series | None:
    """The timestamps, if all are as pandas or a logger writes them, with no zone and no gap."""
    if not (first := _PLAIN_TIME.fullmatch(str(cells.iloc[0]))):
        return None
    pattern = f"%Y-%m-%d{first[1]}%H:%M" + ":%S" * bool(first[2]) + ".%f" * bool(first[3])
    stamps = pd.to_datetime(cells, format=pattern, errors="coerce", cache=False)
    is_plain = stamps.notna().all() and not cells.isin(["now", "today"]).any()  # pandas takes those
    return stamps.dt.as_unit("us") if is_plain else None


def are_foreign_periods(texts: Sequence[str]) -> bool:
    return any(all(map(form.fullmatch, texts)) for form in _FOREIGN_PERIODS)


def are_seasons(texts: Sequence[str]) -> bool:
    """Whether each is a year and the next, as 2008-09 and 2009-10 are."""
    pairs = (re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", text) for text in texts)
    return len(texts) > 1 and all(pair and int(pair[1]) + 1 == int(pair[2]) for pair in pairs)


def is_serial(text: str) -> bool:
    return bool(_SERIAL.fullmatch(text))


def look_like_dates(texts: Sequence[str]) -> bool:
    """Whether numbers could all be dates, such as 20230131 or 202301."""
    return all(_IN_DIGITS.fullmatch(text) for text in texts)


def could_be_dates(name: str, sample: Sequence[str], dates: str | None) -> bool:
    """Whether a column of numbers needs a look at its text, to judge by its first cells."""
    first = next((text.strip() for text in sample if text[:1].isdigit()), None)
    if first is None:
        return False
    is_month = bool(_SHORT_MONTH.fullmatch(first))
    return is_month or look_like_dates([first]) or are_dates(name, [first], dates)


def are_dates(name: str, texts: Sequence[str], dates: str | None) -> bool:
    """Whether the column's name, `dates` or a needless zero shows that numbers are dates."""
    if all(map(_SHORT_MONTH.fullmatch, texts)) and len(set(map(len, texts))) > 1:
        return bool(dates) or any(text.endswith(".10") for text in texts)  # October, and not 2023.1
    if dates and "%" in dates and len(texts[0]) >= 4:
        stamps = _timestamps(texts, dates)
        if (stamps.dt.year.between(1900, 2100) & (stamps.dt.strftime(dates) == texts)).all():
            return True
    if look_like_dates(texts):
        return bool(dates) or any(text.startswith("0") for text in texts)
    return all(map(is_serial, texts)) and bool(_DATE_NAME.search(_words(name)))


def _words(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", name.strip()).lower()


def day_or_year(texts: Sequence[str]) -> str | None:
    """A cell such as Jan-23, if its column lies closer together as days than as months."""
    parts = list(map(_period_parts, texts)) if _period_parts(texts[0]) else [None]
    if not all(part and "name" in part and 1 <= int(part["year"]) <= 31 for part in parts):
        return None
    pairs = [(_MONTH_NAMES.index(p["name"][:3].lower()), int(p["year"])) for p in parts if p]
    months = [12 * number + month for month, number in pairs]
    days = sorted(31 * month + number for month, number in pairs)
    # Days may run across the new year, so their span is the year less its widest gap.
    span = 372 - max(b - a for a, b in zip(days, [*days[1:], days[0] + 372], strict=True))
    has_one_digit = any(len(p["year"]) == 1 for p in parts if p)
    return texts[0] if has_one_digit or span < max(months) - min(months) else None


def has_zone(text: str) -> bool:
    return bool(_ZONE.search(text))


def readings(cells: Sequence[str], dates: str | None) -> dict[str, pd.Series]:
    """The cells as UTC timestamps under each order that they leave open; NaT where that fails."""
    if dates and "%" in dates:
        return {dates: _timestamps(cells, dates)}
    if are_iso(cells) and (iso := _timestamps(cells, "ISO8601")).notna().all():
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
        year, month, day = _full_year(part["y"]), int(part["m"]), int(part["d"])
        if len(part["y"]) not in (2, 4) or not (1 <= month <= 12 and 1 <= day <= 31):
            return None
        return f"{year:04}-{month:02}-{day:02} {(match['time'] or '').lstrip('T, ')}".strip()
    if parts := _period_parts(text):
        return _first_day(parts)
    if match := _RANGE.fullmatch(text):
        return match[1]
    if is_serial(text):
        seconds = round(86_400 * float(text.replace(",", ".")))
        return str(datetime.datetime(1899, 12, 30) + datetime.timedelta(seconds=seconds))
    return text if _WORDED.fullmatch(text) or _COMPACT.fullmatch(text) else None


def _period_parts(text: str) -> dict[str, str] | None:
    match = next(filter(None, (form.fullmatch(text) for form in (*_PERIODS, _SHORT_MONTH))), None)
    return match and {name: part for name, part in match.groupdict().items() if part}


def _first_day(parts: dict[str, str]) -> str | None:
    year, unit = _full_year(parts["year"]), parts.get("unit", "m")
    n = _MONTH_NAMES.index(parts["name"][:3].lower()) + 1 if "name" in parts else int(parts["n"])
    try:
        if months := _MONTHS_IN.get(unit.lower()):
            return str(datetime.date(year, months * (n - 1) + 1, 1))
        if unit == "w" and 1 <= n <= 52:  # Stata's, of which the first starts with the year
            return str(datetime.date(year, 1, 1) + datetime.timedelta(weeks=n - 1))
        return str(datetime.date.fromisocalendar(year, n, int(parts.get("weekday", 1))))
    except ValueError:
        return None


def _full_year(digits: str) -> int:
    return int(digits) + (0 if len(digits) == 4 else 2000 if int(digits) < 69 else 1900)


def _timestamps(cells: Sequence[str | None], pattern: str) -> pd.Series:
    if re.search("%[UVW]", pattern) and not re.search("%[aAuwd]", pattern):
        cells, pattern = [f"{cell} 1" for cell in cells], f"{pattern} %u"  # a week needs a day
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the parser that pandas falls back on
        try:
            stamps = pd.to_datetime(
                pd.Series(cells, dtype=object), format=pattern, errors="coerce", utc=True
            )
        except ValueError:  # a pattern that is not one
            stamps = pd.to_datetime(pd.Series([None] * len(cells)), utc=True)
    return stamps.dt.tz_localize(None).dt.as_unit("us")
