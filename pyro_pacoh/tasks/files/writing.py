"""Writing a table so that a spreadsheet shows its text as text."""

import csv
import io
import os
import re
import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from ...errors import InputError
from .numbers import is_number
from .options import require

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
    if suffix == ".xlsx":
        data = _workbook(frame)
    elif suffix == ".parquet":
        data = _parquet(frame)
    else:
        text = to_text(frame, "\t" if suffix == ".tsv" else sep, decimal)
        # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
        data = text.encode("utf-8" if text.isascii() else "utf-8-sig")
    if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_text(frame: pd.DataFrame, sep: str = ",", decimal: str = ".") -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe.

    >>> print(to_text(pd.DataFrame({"id": ["=1+1", "007"], "y": [-1.5, None]}), ";", ","))
    id;y
    '=1+1;-1,5
    007;
    """

    def written(cell: Any) -> Any:
        if isinstance(cell, str):
            return f"'{cell}" if _FORMULA.match(cell) and not is_number(cell.strip()) else cell
        if pd.isna(cell) is True:
            return ""
        return str(cell).replace(".", decimal) if isinstance(cell, float) else cell

    text = io.StringIO()
    writer = csv.writer(text, delimiter=sep, lineterminator="\n")
    writer.writerow(map(written, frame.columns))
    writer.writerows(map(written, row) for row in frame.itertuples(index=False, name=None))
    return text.getvalue()


def _workbook(frame: pd.DataFrame) -> bytes:
    openpyxl = require("openpyxl", "Workbooks")
    if len(frame) > _MAX_SHEET_ROWS:
        raise InputError(f"{len(frame):,} rows do not fit on a sheet. Write CSV or Parquet.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def written(value: Any) -> Any:
        if pd.isna(value) is True or (isinstance(value, str) and not value):
            return None
        if (
            isinstance(value, str | bytes)
            or not pd.api.types.is_scalar(value)
            or getattr(value, "tzinfo", None)
        ):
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


def _parquet(frame: pd.DataFrame) -> bytes:
    require("pyarrow", "Parquet files")
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"Parquet cannot hold two columns called {twice!r}. Write CSV or .xlsx.")
    mixed = [n for n, values in frame.items() if "mixed" in pd.api.types.infer_dtype(values)]
    return frame.astype(dict.fromkeys(mixed, "string")).to_parquet(index=False)
