"""Whatever holds a user's data, as arrays and DataFrames."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch

from ..errors import InputError
from .missing import FIT_WITH_GAPS
from .names import Locator, holds, matches


@runtime_checkable
class _ForeignTable(Protocol):
    """A table of Polars or Arrow."""

    columns: Any

    def to_pandas(self) -> pd.DataFrame: ...


@runtime_checkable
class _NamedTuple(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


_ROWS = (Mapping, _NamedTuple)


def as_array(values: Any, what: str) -> np.ndarray:
    """A tensor, Series, list or scalar as an array, which may share its memory."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = [as_array(value, what) for value in values]
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {what} differ in length. Give all the same.") from None
    if array.dtype.kind == "c":
        raise InputError(f"{what} holds complex numbers. Give their two parts a column each.")
    # NumPy turns the numbers of a mixed list into text.
    return np.array(values, dtype=object) if array.dtype.kind == "U" else array


def as_frame(values: Any, what: str) -> pd.DataFrame | None:
    """`values` as a DataFrame if they come with column names, else None."""
    if isinstance(values, pd.DataFrame):
        return values
    if isinstance(values, np.ndarray | np.void) and values.dtype.names:
        return pd.DataFrame(np.atleast_1d(values))
    if _is_plain(values):  # spares the slow checks of protocols
        return None
    if isinstance(values, _NamedTuple):
        return pd.DataFrame([values])
    if isinstance(values, Mapping):
        columns = {name: np.atleast_1d(as_array(v, f"{name!r}")) for name, v in values.items()}
        if len({c.shape for c in columns.values()}) > 1 or any(
            c.ndim > 1 for c in columns.values()
        ):
            shapes = {name: c.shape for name, c in columns.items()}
            raise InputError(f"The columns of {what} have shapes {shapes}. Give all one length.")
        return pd.DataFrame(columns).infer_objects()
    if isinstance(values, list | tuple) and values and isinstance(values[0], _ROWS):
        return pd.DataFrame(list(values))
    return values.to_pandas() if isinstance(values, _ForeignTable) else None


def as_table(
    values: Any, names: tuple[str, ...], what: str, targets: tuple[str, ...] = ()
) -> pd.DataFrame | None:
    """`as_frame`, which also takes a Series that holds `names`.

    That is a row, or a column, of `names` or of `targets`, that has the others in its index.
    """
    if not isinstance(values, pd.Series):
        return as_frame(values, what)
    is_row = values.index.inferred_type in ("string", "mixed-integer")
    if is_row and names and all(matches(name, values.index) for name in names):
        return pd.DataFrame([values.tolist()], [values.name or 0], values.index)
    is_column = matches(values.name, (*names, *targets)) and any(values.index.names)
    return values.to_frame() if is_column and holds(values.to_frame(), names) else None


def as_long_table(table: Any, task: tuple[str, ...]) -> pd.DataFrame:
    """Rows in any form that names their columns."""
    if isinstance(table, pd.Series) and table.name is not None and any(table.index.names):
        return table.to_frame()
    frame = as_table(table, task, "the table")
    if frame is None:
        raise InputError(
            f"Expected a DataFrame, not a {type(table).__name__}. Use Tasks.read for a file and "
            "Tasks.from_arrays for arrays."
        )
    return frame


def _is_plain(values: Any) -> bool:
    first = values[0] if type(values) is list and values else values
    return first is None or isinstance(first, np.ndarray | torch.Tensor | list | int | float)


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf"


def finite_copy(
    array: np.ndarray, what: str, locate: Locator, names: tuple[str, ...], gaps: bool = False
) -> np.ndarray:
    """A floating copy of numbers whose rows are points: float32 for images, else float64.

    With `gaps`, NaN is let through.
    """
    array = np.array(array, dtype=np.float32 if array.ndim > 2 else np.float64, order="C")
    if (wrong := np.isinf(array) if gaps else ~np.isfinite(array)).any():
        at = tuple(np.argwhere(wrong)[0])
        value = "a missing (NaN)" if np.isnan(array[at]) else "an infinite"
        where = f", column {names[at[1]]!r}" if array.ndim == 2 else ""
        cure = FIT_WITH_GAPS if where and np.isnan(array[at]) else "or leave out such rows"
        raise InputError(
            f"{what} has {value} value at {locate(int(at[0]))}{where}. Fill it in, {cure}."
        )
    return array


class LazyRows:
    """A lazy `pool[rows]`, which stands in for an array or a tensor and copies only on demand."""

    def __init__(self, pool: torch.Tensor, rows: np.ndarray) -> None:
        self.pool, self.rows = pool, torch.from_numpy(rows)
        self.shape = torch.Size((len(rows), *pool.shape[1:]))
        self.dtype = pool.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if isinstance(index, tuple):
            return self.pool[self.rows][index]
        return self.pool[self.rows[index]]

    def __getattr__(self, name: str) -> Any:
        """Any other use of a tensor needs all the rows."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[:], name)


def take_rows(x: Any, rows: np.ndarray) -> Any:
    """`x[rows]`, which stays lazy if x is."""
    return LazyRows(x.pool, x.rows.numpy()[rows]) if isinstance(x, LazyRows) else to_numpy(x)[rows]


def concatenate_rows(parts: Sequence[Any]) -> Any:
    """The rows of all parts, which stay lazy if they are of one pool."""
    if all(isinstance(part, LazyRows) and part.pool is parts[0].pool for part in parts):
        return LazyRows(parts[0].pool, np.concatenate([part.rows for part in parts]))
    return np.concatenate([part[:] for part in parts])


def to_numpy(values: Any) -> Any:
    """A tensor as an array that shares its memory, and anything else as it is."""
    return values.numpy() if isinstance(values, torch.Tensor) else values


def to_tensor(values: Any) -> Any:
    """The inverse of `to_numpy`."""
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values
