"""Writing a table so that a spreadsheet shows its text as text."""

import datetime
import io
import math
import os
import re
from decimal import Decimal
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import InputError, require
from .numbers import is_number
from .replacing import replacing

_MAX_SHEET_ROWS = 1_048_575
_FORMULA = re.compile(r"\s*'*[-+=@]")


def write_table(
    frame: pd.DataFrame, path: str | os.PathLike[str], sep: str = ",", decimal: str = "."
) -> None:
    """Write .xlsx, .parquet, .tsv or else CSV. An earlier file stays whole if this fails."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".json"):
        raise InputError(f"Cannot write {suffix}. End the name in .csv, .tsv, .xlsx or .parquet.")
    with replacing(path) as file:
        if suffix == ".xlsx":
            file.write(_workbook(frame))
        elif suffix == ".parquet":
            file.write(_parquet(frame))
        else:
            text = to_text(frame, "\t" if suffix == ".tsv" else sep, decimal)
            # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
            file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def to_text(frame: pd.DataFrame, sep: str = ",", decimal: str = ".") -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe.

    >>> print(to_text(pd.DataFrame({"id": ["=1+1", "007"], "y": [-1.5, None]}), ";", ","))
    id;y
    '=1+1;-1,5
    007;
    """

    def written(cell: Any) -> str:
        if isinstance(cell, str):
            return f"'{cell}" if _FORMULA.match(cell) and not is_number(cell.strip()) else cell
        if pd.isna(cell) is True:
            return ""
        return str(cell).replace(".", decimal) if isinstance(cell, float) else str(cell)

    def cells_of(column: pd.Series) -> pd.Series:
        is_plain = column.dtype == np.float64 and decimal == "."  # as thousands of draws are
        return column if is_plain else column.astype(object).map(written)

    cells = pd.concat([cells_of(column) for _, column in frame.items()], axis=1)
    header = list(map(written, frame.columns))
    return cells.to_csv(sep=sep, header=header, index=False, lineterminator="\n")


def _workbook(frame: pd.DataFrame) -> bytes:
    openpyxl = require("openpyxl", "files")
    if len(frame) > _MAX_SHEET_ROWS:
        raise InputError(f"{len(frame):,} rows do not fit on a sheet. Write CSV or Parquet.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def written(value: Any) -> Any:
        if pd.isna(value) is True or (isinstance(value, str) and not value):
            return None
        if not _fits_a_cell(value):
            text = openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value))
            cell = openpyxl.cell.WriteOnlyCell(sheet, text)
            cell.data_type, cell.number_format = "s", "@"
            return cell
        return value

    for row in (frame.columns, *frame.astype(object).itertuples(index=False, name=None)):
        sheet.append([written(value) for value in row])
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()


def _fits_a_cell(value: Any) -> bool:
    """Whether a sheet holds `value` as it is. It keeps 15 digits, and knows no time zones."""
    if isinstance(value, Integral):
        return abs(int(value)) < 10**15
    if isinstance(value, Decimal):
        return len(value.as_tuple().digits) <= 15
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None
    return isinstance(value, Real | np.bool_) and math.isfinite(value)


def _parquet(frame: pd.DataFrame) -> bytes:
    require("pyarrow", "files")
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"Parquet cannot hold two columns called {twice!r}. Write CSV or .xlsx.")
    mixed = [n for n, values in frame.items() if "mixed" in pd.api.types.infer_dtype(values)]
    return frame.astype(dict.fromkeys(mixed, "string")).to_parquet(index=False)
