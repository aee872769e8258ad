"""CSV and its relatives.

pandas parses the rows, but reports neither a row's line nor that it was short. Where the lines do
not answer to the rows one for one, the `csv` module goes through them first.
"""

import csv
import io
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from pandas.api.types import infer_dtype

from ...errors import InputError, unreadable, warn
from .header import MAX_TITLE_ROWS, best_header, is_blank

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_SAMPLE_ROWS = 50
_USUAL_MISSING = ["", "NA", ".", "NaN", "nan", "NULL", "#N/A"]  # `Cells` knows the others
# From pandas 3.1 on, the default parser keeps every bit of a float.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
_PRECISION = {} if _IS_EXACT else {"float_precision": "round_trip"}


class Delimited:
    """A text file. Its header and first rows are read at once, and the rest by `parse`."""

    def __init__(self, data: bytes, names: Sequence[str], sep: str | None, encoding: str | None):
        data = _clean(_decode(data, encoding)).encode()
        self.sep, start = _find_header(data, names, sep)
        stream = io.BytesIO(data)
        records = _records(map(bytes.decode, islice(stream, start, None)), self.sep, start)
        line, self.header, lines = next(records)
        self._first_line, self._body = line + len(lines), data[stream.tell() :]
        first = list(islice(records, _SAMPLE_ROWS))
        self.sample = [row for _, row, _ in first]
        if not first:
            raise InputError("There are no rows below the header. Give one row a point.")
        if _has_row_names(self.header, self.sample, first[0][2][0], self.sep):
            self.header = ["", *self.header]
        self._named = max(i for i, name in enumerate(self.header, 1) if name.strip())
        self._width = max(len(self.header), len(self.sample[0]))  # with separators at the end
        self._is_wide = self._width > 100  # then pandas's costs for each column outweigh the rest
        self.short: list[tuple[int, int]] = []  # rows that lack cells, as (line, cells)

    def parse(self, texts: Collection[int], decimal: str, missing: Iterable[str]) -> pd.DataFrame:
        """Every column, by line. Those that are not in `texts` are numbers if they can be."""
        options = {
            "dtype": None if self._is_wide else dict.fromkeys(texts, object),
            "na_values": [*_USUAL_MISSING, *missing],
            "decimal": decimal,
        }
        try:
            frame = self._read(**options)
        except pd.errors.ParserError:
            frame = None
        if frame is not None and self._is_regular(frame):
            self._lines = pd.RangeIndex(self._first_line, self._first_line + len(frame))
        else:
            self._tidy()
            with unreadable("The file is damaged", "Save it again."):
                frame = self._read(**options)
        if changed := [i for i in sorted(texts) if not _is_text(frame[i])]:
            frame[changed] = self._as_typed(changed)  # "NA" and "007" may be labels
        self._lines = self._lines.rename("line")
        self._kept = ~_is_empty(frame)
        self._texts, self._parsed = set(texts), self._indexed(frame)
        return self._parsed

    def cells(self, positions: Sequence[int]) -> pd.DataFrame:
        """Some columns as they were typed. Call `parse` first."""
        if self._texts.issuperset(positions):
            cells = self._parsed[list(positions)]
        else:
            cells = self._indexed(self._as_typed(positions))
        is_escaped = b'"' in self._body and b'="' in self._body
        if is_escaped or (b"'" in self._body and re.search(b"'[-+=@]", self._body)):
            return cells.map(_unescape).astype(object)
        return cells

    def _as_typed(self, positions: Sequence[int]) -> pd.DataFrame:
        cells = self._read(usecols=sorted(set(positions)), dtype=object, na_filter=False)
        return cells[list(positions)]

    def _read(self, **options: Any) -> pd.DataFrame:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # such a column is read again
            return pd.read_csv(
                io.BytesIO(self._body),
                sep=self.sep,
                names=range(self._width),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                low_memory=not self._is_wide,
                **options,
                **_PRECISION,
            )

    def _indexed(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame.index = self._lines
        return frame if self._kept.all() else frame[self._kept]

    def _is_regular(self, frame: pd.DataFrame) -> bool:
        """Whether each line is one row, which has neither too many cells nor too few."""
        if len(frame) != self._body.count(b"\n"):
            return False
        if not all(_blanks(frame[i]).all() for i in range(len(self.header), self._width)):
            return False
        if not _blanks(frame[self._named - 1]).any():
            return True
        # A short row ends in a gap. Separators inside quotes could make up for those it lacks.
        sep = self.sep.encode()
        quoted = b"".join(self._body.split(b'"')[1::2]).count(sep)
        return self.sep != " " and self._body.count(sep) - quoted == len(frame) * (self._width - 1)

    def _tidy(self) -> None:
        """Give each row the header's width, and note its line."""
        self._width = width = len(self.header)
        numbers, rows = [], []
        source = map(bytes.decode, io.BytesIO(self._body))
        for line, row, lines in _records(source, self.sep, self._first_line - 1, width):
            if "".join(row[width:]).strip():
                raise InputError(
                    f"Line {line} has {len(row)} cells, but the header has {width}. Put quotes "
                    f"around a value that holds {self.sep!r}, or save the file with another "
                    "separator."
                )
            if len(row) < self._named:
                self.short.append((line, len(row)))
            text = "".join(lines)[:-1]
            if len(row) > width:
                text = text.rsplit(self.sep, len(row) - width)[0]
            numbers.append(line)
            rows.append(text + self.sep * (width - len(row)) + "\n")
        self._lines, self._body = pd.Index(numbers), "".join(rows).encode()


def _decode(data: bytes, encoding: str | None) -> str:
    with unreadable(
        f"This is not {encoding or 'plain'} text", "Save it as UTF-8, or pass encoding=."
    ):
        if encoding:
            return data.decode(encoding)
        # Tables look untidy to it, so it must be tolerant, and the usual encodings come first.
        found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=3)
        if not found:
            raise ValueError("it is neither UTF-8, UTF-16, UTF-32 nor Windows-1252")
        match = min(found, key=lambda match: min(_ENCODINGS.index(match.encoding), 2))
    if match.encoding == "cp1252":  # any other code page would pass for it
        warn(
            "The file is not UTF-8 throughout, and is read as Windows-1252. Check its letters, "
            "and save it as UTF-8 or pass encoding=."
        )
    return str(match)


def _clean(text: str) -> str:
    """With one kind of line end, and one at the end."""
    text = text.replace("\ufeff", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not re.fullmatch(r"[^\n\x1a\x00]\n", text[-2:]):  # a long text is slow to copy
        text = text.rstrip("\n\x1a\x00") + "\n"
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(
            f"Line {line} holds a NUL byte, so the file is damaged or is not text. Save it again "
            "as CSV, .xlsx or Parquet, or pass encoding=."
        )
    return text


def _find_header(data: bytes, names: Sequence[str], sep: str | None) -> tuple[str, int]:
    """The separator, and how many lines lie above the header."""

    def rows(separators: str) -> Iterator[tuple[tuple[str, int], list[str]]]:
        """The row that would start at each line, so that a stray quote in a title does no harm."""
        stream, offset = io.BytesIO(data), 0
        for start, line in enumerate(islice(io.BytesIO(data), MAX_TITLE_ROWS)):
            for each in [s for s in separators if s.encode() in line] or separators[0]:
                stream.seek(offset)
                lines = map(bytes.decode, islice(stream, 5))
                yield (each, start), next(_reader(lines, each), [])
            offset += len(line)

    with unreadable("The first lines are not a table", "Save it as CSV, .xlsx or Parquet."):
        found = best_header(
            rows({None: ",;\t|", "tab": "\t", "\\t": "\t"}.get(sep, str(sep))), names
        )
        if sep is None and found.names < len(names):
            # A space also splits prose, so it must show more names than the others to be chosen.
            found = max(found, best_header(rows(" "), names), key=lambda header: header.names)
    if not found.filled:
        raise InputError("The file is empty. It needs a header row, then one row a point.")
    return found.place


def _reader(lines: Iterable[str], sep: str, strict: bool = False) -> Any:
    limit = csv.field_size_limit()  # which belongs to the whole process, so the cell must give way

    def prepared(line: str) -> str:
        if len(line) > limit:
            line = re.sub(f'([^"\n{re.escape(sep)}]{{1000}})[^"\n{re.escape(sep)}]+', r"\1", line)
        return line.strip() + "\n" if sep == " " else line

    return csv.reader(map(prepared, lines), delimiter=sep, skipinitialspace=True, strict=strict)


def _records(
    source: Iterable[str], sep: str, skipped: int, width: int = 0
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The rows that hold something, each as its first line's number, its cells and its lines."""
    lines: list[str] = []

    def watched() -> Iterator[str]:
        for line in chain(source, ["\n"]):  # which a quotation mark left open will swallow
            lines.append(line.strip() + "\n" if sep == " " else line)
            yield line

    try:
        for row in _reader(watched(), sep):
            if len(lines) > 1:  # a cell with line breaks, or a stray mark that swallows rows
                if all(line.count(sep) == width - 1 for line in lines):
                    raise csv.Error
                list(_reader(lines, sep, strict=True))
            if "".join(row).strip():
                width = width or len(row)
                yield skipped + 1, row, lines
            skipped, lines = skipped + len(lines), []
    except csv.Error:
        raise InputError(
            f'A quotation mark (") on line {skipped + 1} is not closed where it should be, so it '
            "would swallow what follows. Close it or remove it."
        ) from None


def _has_row_names(header: list[str], rows: list[list[str]], first_line: str, sep: str) -> bool:
    """R's `write.table` puts no name above its column of row names."""
    names = {row[0] for row in rows}
    if len(names) < len(rows) or any(len(row) != len(header) + 1 for row in rows):
        return False
    are_numbers = all(map(str.isdigit, names))
    has_last = any(row[-1].strip() for row in rows)
    if has_last and sep != ",":  # with commas, a decimal comma would add a cell too
        return True
    # R quotes its row numbers but no other number. A program that quotes every cell does not.
    is_quoted = first_line.startswith('"')
    bare = re.sub('"[^"]*"', "", first_line).strip(f"{sep} \n")
    if is_quoted and bare and (are_numbers or has_last):
        return True
    if not has_last and len(rows) > 2 and (are_numbers or is_quoted) and header[0].strip():
        warn(
            f"Each row has one more cell than the header, and it is taken for a separator at the "
            f"end. If the column under {header[0]!r} holds R's row names, add a name for it."
        )
    return False


def _is_text(column: pd.Series) -> bool:
    return column.dtype == object and infer_dtype(column, skipna=False) == "string"


def _blanks(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "fiub":
        return np.isnan(column.to_numpy())
    codes, distinct = pd.factorize(column)
    return np.array([*map(is_blank, distinct.tolist()), True])[codes]


def _is_empty(frame: pd.DataFrame) -> np.ndarray:
    """Which rows hold nothing. A column of numbers tells soonest."""
    empty = np.ones(len(frame), bool)
    dtypes = frame.dtypes.tolist()
    for i in sorted(range(len(dtypes)), key=lambda i: dtypes[i].kind == "O"):
        empty[empty] = _blanks(frame[i] if empty.all() else frame[i][empty])
        if not empty.any():
            break
    return empty


def _unescape(cell: str) -> str:
    """Undo the ="007" and '=1+1 that keep a spreadsheet from converting a text."""
    if cell.startswith('="') and cell.endswith('"') and cell.count('"') == 2:
        return cell[2:-1]
    return cell[1:] if re.match(r"'+[-+=@]", cell) else cell
