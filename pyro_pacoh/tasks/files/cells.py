"""What a column of cells holds. Whatever could be read in two ways is refused, not guessed."""

import datetime
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import filterfalse
from string import ascii_lowercase
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
import pandas as pd

from ...errors import InputError, warn
from ..names import Locator, fold, show
from . import dates as calendar
from .numbers import is_number, parse_numbers, symbol
from .options import ReadOptions
from .workbook import Formula

_NOT_AVAILABLE = {
    *("na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "#nv", "\\n", "?"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
_DOTS = {".", *(f".{letter}" for letter in ascii_lowercase)}  # the gaps of Stata, SAS and SPSS
_MISSING = _NOT_AVAILABLE | _DOTS | {"", "none", "nat", "missing", "-", "--", "–", "—"}
_BOOLEANS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), False),
}
_AS_CATEGORY = "If the column holds categories, name it in categorical=."
_NO_WIDTH = "\u200b\u200e\u200f"
_LIMIT = re.compile(r"([<>≤≥])=? *(.+)")
_UNDETECTED = re.compile(r"[<>≤≥].*|n\.?d\.?|bdl|blq|bql|l?lo[dq]", re.IGNORECASE)
_ROUNDED = re.compile(r"\0(\d(?:[.,]\d+)?[eE]\+[1-9]\d|\d{16,}[.,]0+)\0")
LOST_DIGITS = (
    "a long number that has lost its last digits, so different labels may have become one. Export "
    "the column again as text."
)


class Cells:
    """One column of a file, held as its distinct cells, since each needs reading only once."""

    def __init__(self, name: str, raw: pd.Series, locate: Locator, missing: Iterable[Any] = ()):
        self.name, self._index, self._locate = name, raw.index, locate
        is_text = pd.api.types.infer_dtype(raw, skipna=False) == "string"
        if not is_text:
            raw = raw.map(_text_unless_number).astype(object)
        self._codes, distinct = pd.factorize(np.asarray(raw.array))
        self.distinct = distinct.tolist()
        if Formula in set(map(type, self.distinct)):
            self._refuse(
                next(cell for cell in self.distinct if isinstance(cell, Formula)),
                "a formula whose value is not stored. Open the workbook in a spreadsheet program "
                "and save it, or write the values instead.",
            )
        self.distinct = [c.strip().strip(_NO_WIDTH) if type(c) is str else c for c in self.distinct]
        if declared := set(map(as_mark, missing)):
            self.distinct = ["" if as_mark(c) in declared else c for c in self.distinct]

    @cached_property
    def _present(self) -> list[int]:
        return [i for i, cell in enumerate(self.distinct) if str(cell).lower() not in _MISSING]

    @cached_property
    def values(self) -> list[Any]:
        """The distinct cells, but for those that stand for a missing number or date."""
        return [self.distinct[i] for i in self._present]

    @cached_property
    def numbers(self) -> dict[str, list[float]]:
        """`values` as numbers, under each decimal mark that fits them all."""
        readings = {mark: parse_numbers(self.values, mark) for mark in ".,"}
        return {mark: numbers for mark, numbers in readings.items() if numbers is not None}

    def take_limits(self, kind: str | None) -> np.ndarray | None:
        """Read "<0.5" as 0.5, and give each row's side: "left", "right" or "", if any has one."""
        limits = {
            i: match
            for i, cell in enumerate(self.distinct)
            if (match := _LIMIT.fullmatch(str(cell))) and is_number(match[2])
        }
        others = [self.distinct[i] for i in self._present if i not in limits]
        # Classes may be called "<18", "18-65" and ">65".
        if not limits or not (kind == "number" or any(map(is_number, others))):
            return None
        sides = np.full(len(self.distinct) + 1, "", dtype=object)
        for i, match in limits.items():
            sides[i], self.distinct[i] = "left" if match[1] in "<≤" else "right", match[2]
        return sides[self._codes]

    def as_labels(self, gaps: Collection[str] = (), sort: bool = False) -> pd.Series:
        """The cells as typed, as categories. A blank is missing, and so are `gaps`."""
        texts = [cell if type(cell) is str else _text(cell) for cell in self.distinct]
        joined = "\0".join(texts) + "\0"  # so that many labels are searched at once
        self._check_digits(joined)
        if not joined.isascii():
            first: dict[str, str] = {}  # é is one letter, whether stored as one sign or as two
            texts = [first.setdefault(normalize("NFC", text), text) for text in texts]
        labels = np.array([*texts, None], dtype=object)
        for gap in ("", *gaps):
            if f"{gap}\0" in joined:
                labels[labels == gap] = None
        codes, labels = pd.factorize(labels, sort=sort)
        self._check_spellings(labels.tolist())
        dtype = pd.CategoricalDtype(pd.Index(labels, dtype=object))
        return pd.Series(pd.Categorical.from_codes(codes[self._codes], dtype=dtype), self._index)

    def as_task_labels(self) -> pd.Series:
        """`as_labels`, where the gaps of Stata and R would make one task of strangers' rows."""
        others = (_text(cell) for cell in self.distinct if cell != "NA")
        if "NA" in self.distinct and all(re.fullmatch(r"[1-9]\d*", text) for text in others):
            warn(
                f"Column {self.name!r} has 'NA' among numbers, and its rows are read as one task. "
                "If their label is missing, delete them."
            )
        return self.as_labels(["."])

    def _check_digits(self, joined: str) -> None:
        """A float keeps about 16 digits, a workbook 15, and a spreadsheet's CSV as few as 6."""
        if ("+" in joined or "0\0" in joined) and (cut := _ROUNDED.search("\0" + joined)):
            self._refuse(cut[1], LOST_DIGITS)
        long = [cell for cell in self.distinct if type(cell) is not str and abs(cell) >= 1e15]
        if long and (all(c % 10 == 0 for c in long) or any(type(c) is float for c in long)):
            self._refuse(long[0], LOST_DIGITS)

    def _check_spellings(self, labels: list[str]) -> None:
        joined = "\0".join(labels) + "\0"
        folded = re.sub(r"(?:\.0|[.,;]+)\0", "\0", fold(joined))
        if folded == joined or len(set(cores := folded.split("\0")[:-1])) == len(labels):
            return
        first: dict[str, str] = {}
        pairs = (
            (first.setdefault(c, label), label) for c, label in zip(cores, labels, strict=True)
        )
        one, other = next(pair for pair in pairs if pair[0] != pair[1])
        warn(
            f"Column {self.name!r} has both {show(one)} and {show(other)}, which are kept apart. "
            "If they are one, spell them alike."
        )

    def read(self, kind: str | None, decimal: str | None, options: ReadOptions) -> pd.Series:
        """The column as `kind` or, if that is None, as what it looks like."""
        kind = kind or self._kind(options.get("dates"))
        if kind == "number":
            return self._spread(pd.Series(self._as_numbers(decimal, options), dtype=float))
        if kind == "date":
            return self._spread(self._as_dates(options.get("dates")))
        if kind == "duration":
            self._require(lambda c: calendar.parse_clock(_text(c)) is not None, "a time")
            seconds = pd.Series([calendar.parse_clock(c) for c in self.values], dtype=float)
            return self._spread(pd.to_timedelta(seconds, unit="s"))
        if kind == "boolean":
            words = _BOOLEANS | {"1": True, "0": False, "yes": True, "no": False}
            self._require(lambda c: _text(c).lower() in words, "true or false")
            truths = [words[_text(c).lower()] for c in self.values]
            return self._spread(pd.Series(truths, dtype="boolean"))
        return self.as_labels(() if kind == "label" else _DOTS, sort=True)

    def _kind(self, dates: str | None) -> str:
        texts = [_text(cell) for cell in self.values]
        if self.numbers:
            if texts and calendar.are_dates(self.name, texts, dates):
                return "date"
            if texts and calendar.look_like_dates(texts):
                warn(
                    f"Column {self.name!r} is read as numbers, but {show(texts[0])} looks like a "
                    "date. If it is one, pass dates='ymd', or for a week dates='%G%V'."
                )
            return "number"
        if texts and calendar.are_iso(texts):
            return "date"
        if all(text.lower() in _BOOLEANS for text in texts):
            return "boolean"
        if dates and "%" in dates and calendar.readings(texts, dates)[dates].notna().any():
            return "date"
        # A spreadsheet shows a date as its serial number where the cell has lost its format.
        if all(map(calendar.is_date, filterfalse(calendar.is_serial, texts))):
            return "date"
        kind, odd = disguised_kind(texts)
        if kind == "unknown":
            self._refuse(
                odd,
                "which is neither a plain number nor a date in a known spelling. Remove any units, "
                f"or give a date's pattern with dates=. {_AS_CATEGORY}",
            )
        if kind == "category" and (absent := _NOT_AVAILABLE & set(map(fold, self.distinct))):
            spelling = next(cell for cell in self.distinct if fold(cell) in absent)
            warn(
                f"Column {self.name!r} has {show(spelling)}, which is read as a category. If it "
                "marks a missing value, name it in missing=."
            )
        return kind

    def _as_numbers(self, decimal: str | None, options: ReadOptions) -> list[float]:
        given = options.get("decimal")
        readings = {m: numbers for m, numbers in self.numbers.items() if given in (None, m)}
        if not readings:
            self._require(is_number, "a number")
            fits = {m: [bool(parse_numbers([c], m)) for c in self.values] for m in given or ".,"}
            mark = max(fits, key=lambda m: sum(fits[m]))
            self._refuse(
                self.values[fits[mark].index(False)],
                f"which does not fit the decimal mark {mark!r}. Use one mark in the whole column.",
            )
        numbers, *others = readings.values()
        if symbol(" ".join(c for c in self.values if isinstance(c, str))):
            signs = {symbol(c): c for c, n in zip(self.values, numbers, strict=True) if n}
            if len(signs) > 1 and ("%" in signs or len(signs.keys() - {""}) > 1):
                first, *_, last = signs.values()
                self._refuse(last, f"but also {show(first)}. Use one unit in the whole column.")
        if not others or others[0] == numbers:
            return numbers
        at = next(i for i, number in enumerate(numbers) if number != others[0][i])
        if decimal is None and not self._may_group_thousands(options):
            decimal = "."
        if decimal is None:
            self._refuse(
                self.values[at],
                f"which may mean {numbers[at]:.15g} or {others[0][at]:.15g}. Name the decimal mark "
                "with decimal='.' or decimal=','.",
            )
        return readings[decimal]

    def _may_group_thousands(self, options: ReadOptions) -> bool:
        """Whether there is reason to doubt that 1.234 has a decimal point."""
        texts = [cell for cell in self.values if isinstance(cell, str)]
        if options.get("sep") == ";" or any("," in text for text in texts):
            return True
        return any(re.fullmatch(r"-?\d{3}", text) for text in texts) and any(
            re.search(r"\.\d\d0$", text) or re.match(r"-?\d\.", text) for text in texts
        )

    def _as_dates(self, dates: str | None) -> pd.Series:
        texts = [_text(cell) for cell in self.values]
        if "%" not in (dates or "") and texts and (cell := calendar.day_or_year(texts)):
            self._refuse(
                cell,
                "whose number may be a day or a year. Write the years in full or, if these are "
                "months, give their pattern, such as dates='%b-%y'.",
            )
        if not dates and calendar.are_seasons(texts):
            self._refuse(
                texts[0],
                f"which may be a season or a month. For months, pass dates='ymd'. {_AS_CATEGORY}",
            )
        readings = calendar.readings(texts, dates)
        valid = {order: stamps for order, stamps in readings.items() if stamps.notna().all()}
        if not valid:
            closest = max(readings.values(), key=lambda stamps: stamps.count())
            self._refuse(
                self.values[closest.isna().argmax()],
                "which is not a date like the others. Correct it, or give the order or pattern "
                f"with dates=. {_AS_CATEGORY}",
            )
        zoned = [calendar.has_zone(text) for text in texts]
        if any(zoned) and not all(zoned):
            self._refuse(
                texts[zoned.index(False)],
                f"but also {show(texts[zoned.index(True)])}. Give all times a zone, or none.",
            )
        (order, stamps), *others = valid.items()
        for other, rival in others:
            if (differs := stamps != rival).any():
                at = differs.argmax()
                self._refuse(
                    texts[at],
                    f"which may mean {stamps[at]:%d %B %Y} or {rival[at]:%d %B %Y}. Pass "
                    f"dates={order!r} or dates={other!r}.",
                )
        return stamps

    def _spread(self, values: pd.Series) -> pd.Series:
        """From one value for each of `values` to one for each row."""
        return values.set_axis(self._present).reindex(self._codes).set_axis(self._index)

    def _require(self, test: Callable[[Any], bool], what: str) -> None:
        for cell in self.values:
            if test(cell):
                continue
            cure = "Correct it, or if it marks a missing value, name it in missing=."
            if _UNDETECTED.fullmatch(str(cell)):  # to drop just the low values would bias the fit
                cure = (
                    "If it lies beyond a limit of measurement, it is censored and not missing. "
                    "Only a model's single target can be: write the limit as in '<0.5', or mark "
                    "such rows in a column named in censored=, when fitting too."
                )
            self._refuse(cell, f"which is not {what}. {cure} {_AS_CATEGORY}")

    def _refuse(self, cell: Any, problem: str) -> NoReturn:
        code = next(i for i, other in enumerate(self.distinct) if _text(other) == _text(cell))
        where = self._locate(int((self._codes == code).argmax()))
        raise InputError(f"Column {self.name!r} has {show(cell)} at {where}, {problem}")


def disguised_kind(texts: Sequence[str]) -> tuple[str, str]:
    """What distinct texts are meant to be, and one that shows it.

    A single number or date among them is enough, so that a typing error cannot turn a column of
    measurements into categories. "unknown" is for numbers with units and for foreign dates.
    """
    tests: dict[str, Callable[[str], bool]] = {
        "number": is_number,
        "date": calendar.is_date,
        "duration": lambda text: calendar.parse_clock(text) is not None,
    }
    hits = {kind: list(filter(test, texts[:2000])) for kind, test in tests.items()}
    kind = max(hits, key=lambda kind: len(hits[kind]))
    if hits[kind]:
        return kind, hits[kind][0]
    if all(re.search(r"\d", text) for text in texts):
        forms = {re.sub(r"[\d.,]+", "0", text).lstrip("-+") for text in texts}
        measured = len(forms) == 1 and re.fullmatch(r"0 ?[^0]+", min(forms)) and len(texts) > 1
        dated = all(
            re.search(r"\b\d\d?\b.+\b(19|20)\d\d\b|(19|20)\d\d\D+\d\d?\b", t) for t in texts
        )
        dated = dated or calendar.are_foreign_periods(texts)
        if measured or dated or (len(texts) > 12 and all(text[0].isdigit() for text in texts)):
            return "unknown", texts[0]
    return "category", ""


def as_mark(cell: Any) -> str:
    """So that missing=[-999] also finds -999.0 and -999,00."""
    return re.sub(r"(?<=\d)[.,]0+$", "", _text(cell))


def _text(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _text_unless_number(cell: Any) -> Any:
    """A workbook's dates, times and booleans take the same road as those of a text file."""
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    if isinstance(cell, datetime.date | datetime.time | bool):
        return str(cell).removesuffix(" 00:00:00")
    return cell
