"""Numbers as people write them: 1,234.5 and 1.234,5 and 1 234,5 and (12) and 5 % and $3."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

_SYMBOLS = re.compile("US\\$|R\\$|CHF|EUR|USD|GBP|[$€£¥₹₩₽%]")
_LOOKALIKES = str.maketrans("−–‒\u00a0\u202f\u2009’，．", "---   ',.")
_PLAIN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?)", re.IGNORECASE)


def _grouped(marks: str) -> re.Pattern[str]:
    """An integer part in groups of three, or in the Indian way, followed by no further digit."""
    mark = f"(?P<mark>[{marks} '])"
    western = r"\d{3}(?:(?P=mark)\d{3})*"
    indian = r"(?:\d\d(?P=mark))+\d{3}"
    return re.compile(rf"[-+]?[1-9]\d{{0,2}}{mark}(?:{western}|{indian})(?!\d)")


_GROUPED = {".": _grouped(","), ",": _grouped(".")}
# A fraction that cannot be a group of thousands.
_FRACTION = {
    mark: re.compile(rf"[-+]?(?![1-9]\d{{0,2}}[{mark}]\d{{3}} *$)\d*[{mark}]\d") for mark in ".,"
}


def parse_number(text: str, decimal: str) -> float | None:
    """The value of `text` under a decimal mark, or None if it is no number.

    >>> parse_number("1.234,5", ","), parse_number("(12.5%)", "."), parse_number("1,5", ".")
    (1234.5, -0.125, None)
    """
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    percent = "%" in text
    text = _SYMBOLS.sub("", text.translate(_LOOKALIKES), count=1).strip()
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1].strip()
    elif text.endswith("-"):
        text = "-" + text[:-1]
    text = text.replace("- ", "-", 1) if text.startswith("- ") else text
    if whole := _GROUPED[decimal].match(text):
        text = whole[0].replace(whole["mark"], "") + text[whole.end() :]
    if decimal == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    if not _PLAIN.fullmatch(text):
        return None
    if percent and text[-1].isdigit() and "e" not in text.lower():
        return float(text + "e-2")  # unlike a division, this makes 12.3% equal 0.123 in every bit
    return float(text) / (100 if percent else 1)


def parse_numbers(cells: Sequence[str | float], decimal: str) -> list[float] | None:
    """All the cells as numbers, or None if one of them is not."""
    texts = list(map(str, cells))
    if re.fullmatch(rf"[-+0-9eE{decimal}]*", "".join(texts)):  # the common case, done quickly
        with contextlib.suppress(ValueError):
            return [float(text.replace(",", ".")) for text in texts]
    numbers = []
    for cell in cells:
        number = parse_number(cell, decimal) if isinstance(cell, str) else cell
        if number is None:
            return None
        numbers.append(number)
    return numbers


def shows_mark(texts: Sequence[str], mark: str) -> bool:
    """Whether one of the numbers has `mark` where it can only be a decimal mark."""
    return any(map(_FRACTION[mark].match, texts))


def could_be_thousands(values: np.ndarray, may_be_foreign: bool) -> bool:
    """Whether numbers that were read with a decimal mark need a look at their text."""
    if values.dtype.kind != "f":
        return False
    sizes = np.abs(values)
    has_hundreds = (sizes[sizes == np.rint(sizes)] >= 100).any()  # such as 950 beside 1.200
    return may_be_foreign or bool(has_hundreds and not (sizes >= 1000).any())


def is_number(cell: str | float) -> bool:
    return any(parse_numbers([cell], decimal) for decimal in ".,")


def symbol(cell: str | float) -> str:
    """The currency or percent sign of a number, if it has one."""
    found = _SYMBOLS.search(cell) if isinstance(cell, str) else None
    return found[0] if found else ""
