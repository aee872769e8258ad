"""From a file to typed columns."""

import io
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
from xopen import xopen

from ...errors import InputError, require, unreadable, warn
from ..names import as_list, find, fold, locator, matches, show
from .cells import LOST_DIGITS, Cells, as_mark
from .dates import could_be_dates, plain_times
from .delimited import Delimited
from .numbers import could_be_thousands, shows_mark
from .options import ReadOptions, check_options
from .workbook import read_workbook

_CLUTTER = re.compile(r"/$|__MACOSX|\.DS_Store$|Thumbs\.db$")  # in a zip file
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt"}
_WORD_OR_DATE = re.compile(r"\d[-/:]\d|[a-zA-Z]{4}")  # which pandas need not try as numbers
_TEXTS = ("category", "label")


@dataclass(frozen=True)
class Table:
    """A file's rows. Its frames are indexed by line number, unless the file is Parquet."""

    values: pd.DataFrame  # the columns asked for, typed, under the names asked for
    header: list[Any]
    read_cells: Callable[[], pd.DataFrame]
    sep: str = ","
    decimal: str = "."

    @cached_property
    def cells(self) -> pd.DataFrame:
        """Every column, as the file has it."""
        return self.read_cells().set_axis(self.header, axis=1)


@dataclass(frozen=True)
class _Request:
    task: str
    kinds: dict[str, str | None]  # of every column, the labels first
    required: list[str]
    censored: tuple[str, str] | None
    options: ReadOptions

    def positions(self, header: list[Any]) -> dict[str, int]:
        """Where the columns stand that the file has."""
        counts, required = Counter(header), set(self.required)
        exact = {name: i for i, name in enumerate(header) if counts[name] == 1}
        return {
            name: exact[name] if name in exact else find(name, header)
            for name in self.kinds
            if name in required or matches(name, header)
        }


def read_table(
    path: str | os.PathLike[str],
    task: str,
    kinds: Mapping[str, str | None],
    optional: Sequence[str] = (),
    censored: tuple[str, str] | None = None,
    **options: Unpack[ReadOptions],
) -> Table:
    """Read the labels `task` as typed, and each column of `kinds` as that kind of `Column`.

    A kind of None is worked out from the cells, and "label" is a category in which only a blank is
    missing. An `optional` column may be absent. `censored` names a target that may hold limits
    such as "<0.5", and the column that then gets their sides. The format is told from the content.
    """
    check_options(options)
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"Expected a file's path, not a {type(path).__name__}. For a DataFrame, use "
            "Tasks.from_frame."
        )
    kinds = {task: None, **kinds}
    for name in as_list(options.get("categorical")):
        if not matches(name, kinds):
            raise InputError(f"{show(name)} is in categorical=, but is not a column in use.")
        kinds |= {other: "category" for other in kinds if fold(other) == fold(name)}
    required = [name for name in kinds if name not in optional]
    request = _Request(task, kinds | {task: "label"}, required, censored, options)
    data = Path(path).expanduser().read_bytes()
    try:
        data = _unpack(data)
        if data.startswith(b"PAR1\x15") or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
            return _from_parquet(data, request)
        if data.startswith(b"PK\x03\x04"):
            return _from_cells(read_workbook(data, required, options.get("sheet")), request)
        return _from_text(data, request)
    except InputError as error:
        raise InputError(f"{Path(path).name}: {error}") from None


def _unpack(data: bytes) -> bytes:
    if data.startswith(b"BZh") and not data.startswith(b"1AY&SY", 4):  # a text, and not bzip2
        return data
    with unreadable("The file is damaged or cut short", "Get it again."):
        with xopen(io.BytesIO(data), "rb", threads=0) as file:
            data = file.read()
        if data.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            files = [name for name in archive.namelist() if not _CLUTTER.search(name)]
            if len(files) == 1:
                return archive.read(files[0])
            if "xl/workbook.xml" not in files:
                raise InputError("This archive is not one table. Save the table as .xlsx or CSV.")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            "This is an old .xls workbook, or one with a password. Save it as a plain .xlsx or CSV."
        )
    return data


def _from_parquet(data: bytes, request: _Request) -> Table:
    pyarrow, parquet = require("pyarrow", "files"), require("pyarrow.parquet", "files")
    with unreadable("The Parquet file is damaged", "Write it again."):
        # As floats, the whole numbers of a column with gaps would lose digits.
        frame = parquet.read_table(pyarrow.BufferReader(data)).to_pandas(integer_object_nulls=True)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    cells = (frame.reset_index(levels) if levels else frame).reset_index(drop=True)
    used = request.positions(list(cells.columns))
    _check_rows(cells)
    missing = [str(value) for value in as_list(request.options.get("missing"))]
    numbers = pd.to_numeric(pd.Series(missing, dtype=object), errors="coerce").dropna().tolist()
    values = {}
    for name, position in used.items():
        series, kind = cells.iloc[:, position], request.kinds[name]
        if kind in _TEXTS and series.dtype.kind == "f" and series.abs().max() >= 2**53:
            raise InputError(f"Column {name!r} has {series.abs().max()}, {LOST_DIGITS}")
        if name != request.task:
            series = series.mask(series.isin(missing + numbers)) if missing else series
            series = series.astype("category") if kind in _TEXTS else series
        values[name] = series
    return Table(pd.DataFrame(values, copy=False), list(cells.columns), lambda: cells)


def _from_text(data: bytes, request: _Request) -> Table:
    options = request.options
    file = Delimited(data, request.required, options.get("sep"), options.get("encoding"))
    header, used = file.header, request.positions(file.header)
    first_rows = list(zip_longest(*file.sample, header, fillvalue=""))
    samples = {
        name: first_rows[i][:-1]
        for name, i in used.items()
        if request.kinds[name] in (None, "number") and not _WORD_OR_DATE.search(first_rows[i][0])
    }
    mark = options.get("decimal") or "."
    if file.sep != "," and not options.get("decimal"):
        mark = "," if any(shows_mark(texts, ",") for texts in samples.values()) else "."
    missing = [form(value) for value in as_list(options.get("missing")) for form in (str, as_mark)]
    parsed = file.parse({i for name, i in used.items() if name not in samples}, mark, missing)
    _check_rows(parsed)
    # A short row that reaches into a required column shows up there as a missing value.
    last = max(used[name] for name in request.required)
    if shifted := [(line, count) for line, count in file.short if count > last]:
        warn(
            f"Line {shifted[0][0]} has only {shifted[0][1]} cells ({len(shifted):,} such lines in "
            "all). They are taken for the first columns: check that none is left out before them."
        )

    numbers, shown = _plain_numbers(parsed, used, samples, request, mark, file.sep)
    for name in [] if options.get("dates") or missing else list(used)[1:]:
        may_be_times = name not in samples and request.kinds[name] in (None, "date")
        if may_be_times and (times := plain_times(parsed[used[name]])) is not None:
            numbers[name] = times  # too many are distinct to read each one apart

    def cells() -> pd.DataFrame:
        return file.cells(range(len(header)))

    others = [name for name in used if name not in numbers.columns]
    columns = _columns(file.cells([used[name] for name in others]), others, request)
    if header[used[request.task]].strip() in columns[request.task].distinct:
        return _from_cells(cells().set_axis(header, axis=1), request, file.sep)
    values, decimal = _typed(columns, request, file.sep, shown)
    frame = pd.concat([pd.DataFrame(values, copy=False), numbers], axis=1)
    return Table(frame, header, cells, file.sep, decimal)


def _plain_numbers(
    parsed: pd.DataFrame,
    used: dict[str, int],
    samples: Mapping[str, Sequence[str]],
    request: _Request,
    mark: str,
    sep: str,
) -> tuple[pd.DataFrame, set[str]]:
    """The columns whose text can only mean what pandas read, and `mark` if they show it."""
    dtypes = parsed.dtypes.tolist()
    found = {name: used[name] for name in samples if dtypes[used[name]].kind in "fiu"}
    may_be_foreign = mark == "," or sep == ";" or len(found) < len(samples)
    dates, decimal = request.options.get("dates"), request.options.get("decimal")
    plain, shown = {}, set()
    for name, position in found.items():
        if could_be_dates(name, samples[name], dates):
            continue
        if shows_mark(samples[name], mark):
            shown.add(mark)
        elif not decimal and could_be_thousands(parsed[position].to_numpy(), may_be_foreign):
            continue
        plain[name] = position
    numbers = parsed.iloc[:, list(plain.values())].to_numpy(float)
    return pd.DataFrame(numbers, parsed.index, list(plain), copy=False), shown


def _from_cells(cells: pd.DataFrame, request: _Request, sep: str = ",") -> Table:
    """A table in which every cell is looked at, as in a workbook."""
    header = list(cells.columns)
    used = request.positions(header)
    repeats = cells
    for i in used.values():
        repeats = repeats[repeats.iloc[:, i] == header[i]]
    if len(repeats):
        warn(f"Left out {len(repeats):,} repeats of the header, from line {repeats.index[0]} on.")
        cells = cells.drop(repeats.index)
    _check_rows(cells)
    columns = _columns(cells.iloc[:, list(used.values())], list(used), request)
    values, decimal = _typed(columns, request, sep, set())
    return Table(pd.DataFrame(values, copy=False), header, lambda: cells, sep, decimal)


def _check_rows(frame: pd.DataFrame) -> None:
    if not len(frame):
        raise InputError("There are no rows below the header. Give one row a point.")


def _columns(cells: pd.DataFrame, names: list[str], request: _Request) -> dict[str, Cells]:
    """`cells` has the columns `names`, of which the first holds the labels."""
    labels = cells.iloc[:, :1].set_axis([request.task], axis=1)
    locate, missing = locator(labels, request.task), as_list(request.options.get("missing"))
    columns = {request.task: Cells(request.task, labels[request.task], locator(labels))}
    for i, name in enumerate(names[1:], 1):
        columns[name] = Cells(name, cells.iloc[:, i], locate, missing)
    return columns


def _typed(
    columns: dict[str, Cells], request: _Request, sep: str, shown: set[str]
) -> tuple[dict[str, Any], str]:
    """The columns' values, and their decimal mark. `shown` has the marks of other columns."""
    labels = columns.pop(request.task).as_task_labels()
    last = labels.iloc[-1]
    if fold(last) in _SUMMARIES and (labels == last).sum() == 1:
        raise InputError(
            f"The last row, line {labels.index[-1]}, is labelled {show(last)} and looks like a "
            "summary of the others. Delete it or, if it is a task, give it another label."
        )
    target, sides_name = request.censored or ("", "")
    numeric = [name for name in columns if request.kinds[name] in (None, "number")]
    sides = columns[target].take_limits(request.kinds[target]) if target in numeric else None
    # A column that fits one decimal mark only speaks for those that fit both.
    shown = shown.union(*(columns[n].numbers for n in numeric if len(columns[n].numbers) == 1))
    options = request.options | {"sep": sep}
    decimal = options.get("decimal") or (shown.pop() if len(shown) == 1 else None)
    values = {name: c.read(request.kinds[name], decimal, options) for name, c in columns.items()}
    if sides is not None:
        given = values[sides_name].astype(object) if sides_name in values else "none"
        values[sides_name] = pd.Series(
            np.where(sides == "", given, sides), labels.index, "category"
        )
    return {request.task: labels} | values, decimal or "."
