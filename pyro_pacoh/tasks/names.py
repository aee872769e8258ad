"""Finding a column by the name that a person typed, and quoting things in messages."""

import difflib
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError

Names = Hashable | Sequence[Hashable]
#: Says where the row at a position came from, such as "task 'a', row 3".
Locator = Callable[[int], str]


def as_list(names: Names) -> list[Any]:
    """One name, several or None, as a list."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def fold(name: Any) -> str:
    """A name without its letter case and stray spaces."""
    text = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(text.split()).casefold()


def matches(name: Any, names: Iterable[Any]) -> list[int]:
    """The positions of `name`: of its exact spelling if that occurs, else of any other."""
    texts = [str(other) for other in names]
    exact = [i for i, text in enumerate(texts) if text == str(name)]
    return exact or [i for i, text in enumerate(texts) if fold(text) == fold(name)]


def find(name: Any, names: Sequence[Any]) -> int:
    """The one position of the column `name`."""
    found = matches(name, names)
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are called {show(name)}. Rename all but one.")
    if not found:
        spellings = {fold(other): other for other in names}
        close = difflib.get_close_matches(fold(name), spellings, n=1)
        hint = f" Did you mean {show(spellings[close[0]])}?" if close else ""
        raise InputError(f"There is no column {show(name)} among {listing(names)}.{hint}")
    return found[0]


def column(frame: pd.DataFrame, name: Any) -> pd.Series:
    """The column `name` of `frame`, whatever its letter case."""
    if frame.columns.is_unique and isinstance(name, str) and name in frame.columns:
        return frame[name]
    return frame.iloc[:, find(name, list(frame.columns))]


def locator(frame: pd.DataFrame, task: str | None = None) -> Locator:
    """Name rows by the frame's index, which for a file holds line numbers, and by their task."""

    def locate(position: int) -> str:
        unit = "line" if frame.index.name == "line" else "row"
        row = f"{unit} {show(frame.index[position])}"
        label = None if task is None else column(frame, task).iloc[position]
        return row if pd.isna(label) is True or label == "" else f"task {show(label)}, {row}"

    return locate


def plain(value: Any) -> Any:
    """A NumPy scalar as its Python counterpart."""
    if isinstance(value, np.datetime64):
        return pd.Timestamp(value)
    return value.item() if isinstance(value, np.generic) else value


def show(value: Any) -> str:
    """A value as a message quotes it."""
    text = repr(value) if isinstance(value := plain(value), str) else str(value)
    return text if len(text) <= 60 else text[:57] + "..."


def counted(count: int, noun: str) -> str:
    """Such as "1 task" or "1,200 tasks"."""
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def listing(values: Iterable[Any], limit: int = 12) -> str:
    """The first few values, quoted."""
    values = list(values)
    more = f" and {len(values) - limit:,} more" if len(values) > limit else ""
    return (", ".join(map(show, values[:limit])) or "none") + more
