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
    if isinstance(name, str) and name.isascii() and name.isalnum():  # quick, for wide tables
        return name.lower()
    text = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(text.split()).casefold()


def matches(name: Any, names: Iterable[Any]) -> list[int]:
    """The positions of `name`: of its exact spelling if that occurs, else of any other."""
    return match_all([name], names)[0]


def match_all(wanted: Sequence[Any], names: Iterable[Any]) -> list[list[int]]:
    """`matches` for each of `wanted`, in time linear in both."""

    def positions(spell: Callable[[str], str]) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for i, text in enumerate(texts):
            found.setdefault(spell(text), []).append(i)
        return found

    texts = [str(other) for other in names]
    exact = positions(str)
    loose = {} if all(str(name) in exact for name in wanted) else positions(fold)
    return [exact.get(str(name)) or loose.get(fold(name), []) for name in wanted]


def find(name: Any, names: Sequence[Any]) -> int:
    """The one position of the column `name`."""
    return find_all([name], names)[0]


def find_all(wanted: Sequence[Any], names: Sequence[Any]) -> list[int]:
    """`find` for each of `wanted`."""
    matched = match_all(wanted, names)
    for name, found in zip(wanted, matched, strict=True):
        if len(found) > 1:
            raise InputError(f"{len(found)} columns are called {show(name)}. Rename all but one.")
        if not found:
            spellings = {fold(other): other for other in names}
            close = difflib.get_close_matches(fold(name), spellings, n=1)
            hint = f" Did you mean {show(spellings[close[0]])}?" if close else ""
            raise InputError(f"There is no column {show(name)} among {listing(names)}.{hint}")
    return [found[0] for found in matched]


def has(frame: pd.DataFrame, name: Any) -> bool:
    """Whether `column` finds `name`."""
    return (isinstance(name, str) and name in frame.columns) or holds(frame, (name,))


def holds(frame: pd.DataFrame | None, names: Sequence[Any]) -> bool:
    """Whether there are `names`, and `frame` has them all."""
    return frame is not None and bool(names) and all(match_all(names, column_names(frame)))


def column(frame: pd.DataFrame, name: Any) -> pd.Series:
    """The column `name` of `frame`, or else that level of its index, whatever its letter case."""
    if frame.columns.is_unique and isinstance(name, str) and name in frame.columns:
        return _in_numpy(frame[name])
    return column_at(frame, find(name, column_names(frame)))


def column_at(frame: pd.DataFrame, position: int) -> pd.Series:
    """The column at this position of `column_names`."""
    if position < frame.shape[1]:
        return _in_numpy(frame.iloc[:, position])
    name = column_names(frame)[position]
    level = frame.index.get_level_values(frame.index.names.index(name))
    return _in_numpy(pd.Series(level.array, frame.index, name=level.name))


def column_names(frame: pd.DataFrame) -> list[Any]:
    """The names of the columns, and then of the index's levels that no column hides."""
    names, levels = frame.columns.tolist(), [n for n in frame.index.names if n is not None]
    hidden = match_all(levels, names) if levels else []
    return names + [level for level, found in zip(levels, hidden, strict=True) if not found]


def select(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """A table of just the columns that `column` finds by `names`, under those names."""
    positions = find_all(names, column_names(frame))
    if max(positions) >= frame.shape[1]:
        levels = (column_at(frame, i) for i in range(frame.shape[1], max(positions) + 1))
        frame = pd.concat([frame, *levels], axis=1)
    return frame.iloc[:, positions].set_axis(list(names), axis=1)


def number_columns(frame: pd.DataFrame) -> set[int]:
    """The positions of the columns of NumPy's floats and integers, which are handled as a block.

    pandas takes longer to hand out one column than to convert a thousand numbers.
    """
    return {i for i, t in enumerate(frame.dtypes) if isinstance(t, np.dtype) and t.kind in "fiu"}


def _in_numpy(values: pd.Series) -> pd.Series:
    """Arrow and sparse columns in the dtype that pandas has for their kind."""
    if isinstance(values.dtype, pd.ArrowDtype):
        import pyarrow

        return pyarrow.array(values).to_pandas().set_axis(values.index).rename(values.name)
    return values.sparse.to_dense() if isinstance(values.dtype, pd.SparseDtype) else values


def locator(frame: pd.DataFrame, task: Names = None) -> Locator:
    """Name rows by the frame's index, which for a file holds line numbers, and by their task."""

    def locate(position: int) -> str:
        row = row_name(frame.index, position)
        parts = [column(frame, name).iloc[position] for name in as_list(task)]
        if not parts or any(pd.isna(part) is True or part == "" for part in parts):
            return row
        return f"task {show(parts[0] if len(parts) == 1 else tuple(parts))}, {row}"

    return locate


def row_name(index: pd.Index | None, position: int) -> str:
    """Such as "row 3", or for a file "line 5"."""
    if index is None:
        return f"row {position}"
    return f"{'line' if index.name == 'line' else 'row'} {show(index[position])}"


def key(label: Any) -> str:
    """The same text for 2, 2.0 and "2", or a day and its midnight: a file tells none apart."""
    if isinstance(label, tuple):
        return repr(tuple(map(key, label)))
    if type(label) is not str:
        label = plain(label)
        label = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return label.removesuffix(" 00:00:00")


def positions_by_key(levels: Iterable[Any]) -> dict[str, int]:
    """Where each level stands. "3.0", as pandas writes 3 in a column with gaps, also finds "3"."""
    exact = {key(level): i for i, level in enumerate(levels)}
    wholes = ((text.removesuffix(".0"), i) for text, i in exact.items())
    others = {w + end: i for w, i in wholes if w.removeprefix("-").isdigit() for end in ("", ".0")}
    return others | exact


def misspelling(labels: Iterable[Any], known: Iterable[Any]) -> tuple[Any, Any] | None:
    """A label, and a known one that differs from it only in case, spaces or leading zeros."""

    def loosely(label: Any) -> tuple[str, ...]:
        parts = label if isinstance(label, tuple) else (label,)
        return tuple(fold(key(part)).removesuffix(".0").lstrip("0") for part in parts)

    spellings = {loosely(label): label for label in known}
    pairs = ((label, spellings.get(loosely(label))) for label in labels)
    return next((pair for pair in pairs if pair[1] is not None), None)


def plain(value: Any) -> Any:
    """A NumPy scalar as its Python counterpart."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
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
