"""A sheet of an .xlsx workbook, as a table of its cells' values indexed by row number."""

import io
import re
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...errors import InputError, require, unreadable
from ..names import listing, matches
from .header import MAX_TITLE_ROWS, best_header, is_blank


class Formula(str):
    """A formula whose value the workbook does not store."""


def read_workbook(data: bytes, names: Sequence[str], sheet: str | None) -> pd.DataFrame:
    """The cells below the header, on the one sheet that has the columns."""
    sheets = _load(data, data_only=True).worksheets
    if sheet is not None:
        titles = [s.title for s in sheets]
        sheets = [sheets[i] for i in matches(sheet, titles)]
        if not sheets:
            raise InputError(f"There is no sheet {sheet!r}. Choose one of {listing(titles)}.")

    grids = {s.title: _grid(s) for s in sheets}
    found = {
        title: best_header(enumerate(grid[:MAX_TITLE_ROWS] or [[]]), names)
        for title, grid in grids.items()
    }
    if not any(header.filled for header in found.values()):
        raise InputError("The workbook is empty. It needs a header row, then one row a point.")
    title = max(found, key=lambda title: found[title][:2])
    rivals = [other for other in found if found[other].names == found[title].names > 0]
    if len(rivals) > 1:
        raise InputError(
            f"The sheets {listing(rivals)} all have the columns. Pick one with sheet=."
        )

    start = found[title].place
    _mark_formulas(data, next(s for s in sheets if s.title == title), grids[title])
    header, *body = grids[title][start:]
    rows = {i: row for i, row in enumerate(body, start + 2) if not all(map(is_blank, row))}
    columns = ["" if name is None else str(name) for name in header]
    cells = pd.DataFrame(list(rows.values()), index=list(rows), columns=columns, dtype=object)
    return cells.rename_axis("line")


def _load(data: bytes, **options: bool) -> Any:
    openpyxl = require("openpyxl", "files")
    with unreadable("The workbook is damaged", "Save it again."), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        return openpyxl.load_workbook(io.BytesIO(data), **options)


def _mark_formulas(data: bytes, sheet: Any, grid: list[list[Any]]) -> None:
    """A script stores no value beside a formula, or 0 and a request to work them all out."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    parts = (archive.read(name) for name in archive.namelist() if "worksheets/" in name)
    if not any(re.search(rb"[<:]f[ >]", part) for part in parts):
        return
    formulas = [
        (cell, sheet[cell.coordinate])
        for row in _load(data)[sheet.title].iter_rows()
        for cell in row
        if cell.data_type == "f"
    ]
    is_requested = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml"))
    are_stand_ins = is_requested and not any(stored.value for _, stored in formulas)
    for cell, stored in formulas:
        if stored.data_type == "n" and (stored.value is None or are_stand_ins):
            grid[cell.row - 1][cell.column - 1] = Formula(getattr(cell.value, "text", cell.value))


def _grid(sheet: Any) -> list[list[Any]]:
    grid = [list(map(_value, row)) for row in sheet.iter_rows(min_row=1, min_col=1)]
    # A label merged down its task's rows belongs to each of them.
    for merged in sheet.merged_cells.ranges:
        for row in grid[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    return grid


def _value(cell: Any) -> Any:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))  # 7 shown as 007
    return cell.value
