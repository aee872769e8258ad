"""What a model remembers of its training table, so that new data are encoded alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..errors import FormatError, InputError
from .arrays import as_array, as_table, finite_copy, is_numeric
from .columns import Column, Kind, encode_columns, is_anonymous, spans
from .imputation import Imputer
from .measures import ROLES
from .names import Locator, holds, listing, locator, show

_COLUMN_FIELDS = ("inputs", "targets", "covariates", "pooled")


@dataclass(frozen=True)
class Schema:
    """The columns of a set of tasks, and their encodings.

    >>> import pyro_pacoh as pacoh
    >>> frame = pd.DataFrame({"id": [1, 1], "dose": [2.5, 4], "arm": ["a", "b"], "y": [3, 5]})
    >>> pacoh.Tasks.from_frame(frame, task="id", x=["dose", "arm"], y="y").schema.feature_names
    ('dose', 'arm=a', 'arm=b')
    """

    inputs: tuple[Column, ...]
    targets: tuple[Column, ...]
    covariates: tuple[Column, ...] = ()
    task_column: str | None = None  # for a key of several columns, their names joined
    image_shape: tuple[int, ...] | None = None  # of inputs with several axes, and no columns
    measures: tuple[tuple[str, str], ...] = ()  # pairs such as ("exposure", the column's name)
    pooled: tuple[Column, ...] = ()
    keep_missing: bool = False
    imputer: Imputer | None = None  # with `keep_missing`
    key_columns: tuple[str, ...] = ()  # of a key of several

    @property
    def task_columns(self) -> tuple[str, ...]:
        """The names of the columns that hold a task's label."""
        return self.key_columns or (() if self.task_column is None else (self.task_column,))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all columns in use."""
        columns = (*self.covariates, *self.pooled, *self.inputs, *self.targets)
        names = (*self.task_columns, *(c.name for c in columns), *(n for _, n in self.measures))
        return tuple(dict.fromkeys(names))

    @property
    def options(self) -> tuple[str, ...]:
        """The options of `Tasks.from_frame` in use that a model must honour."""
        used = [role for role, _ in self.measures]
        return (*used, *["pooled"] * bool(self.pooled), *["keep_missing"] * self.keep_missing)

    @property
    def x_columns(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return tuple(c.name for c in self.inputs)

    @property
    def y_columns(self) -> tuple[str, ...]:
        """The names of the targets."""
        return tuple(c.name for c in self.targets)

    @property
    def covariate_columns(self) -> tuple[str, ...]:
        """The names of the covariates."""
        return tuple(c.name for c in self.covariates)

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each entry of an encoded input, such as "dose" or "arm=b"."""
        return _feature_names(self.inputs)

    @property
    def covariate_names(self) -> tuple[str, ...]:
        """A name for each entry of the encoded covariates."""
        return _feature_names(self.covariates)

    @cached_property
    def since_start(self) -> list[int]:
        """The positions in x of the inputs that count from each task's start."""
        return [span.start for c, span in spans(self.inputs) if c.since_start]

    @property
    def x_shape(self) -> tuple[int, ...]:
        """The shape of one encoded input."""
        return self.image_shape or (len(self.feature_names),)

    @property
    def y_shape(self) -> tuple[int, ...]:
        """The shape of one point's targets: () for one, (k,) for several."""
        return () if len(self.targets) == 1 else (len(self.targets),)

    @property
    def n_covariates(self) -> int:
        return len(self.covariate_names)

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """What the class indices in `y` stand for; None if the targets are numbers."""
        return self.targets[0].levels or None

    def encode_x(self, x: Any, locate: Locator | None = None, gaps: bool = False) -> Tensor:
        """Inputs as a new tensor of shape (m, *x_shape); None gives no rows.

        Columns with names are found by name, others by position. A plain array of numbers that
        is as wide as the encoding is taken to be encoded already. With `gaps`, a missing value
        becomes NaN instead of an error.
        """
        if self.image_shape is None:
            return torch.from_numpy(encode(self.inputs, x, "x", locate, gaps))
        array = as_array([] if x is None else x, "x")
        if not array.size:
            array = np.empty((0, *self.image_shape))
        if array.shape[1:] != self.image_shape or not is_numeric(array):
            raise InputError(
                f"x has shape {array.shape} and dtype {array.dtype}. Give numbers of shape "
                f"(points, {', '.join(map(str, self.image_shape))})."
            )
        return torch.from_numpy(finite_copy(array, "x", locate or _row, ()))

    def encode_y(self, y: Any, locate: Locator | None = None, gaps: bool = False) -> Tensor:
        """Targets as a new tensor of shape (m, *y_shape); None gives no rows.

        Classes are given by label or by index. Where the labels are numbers themselves, only a
        floating tensor, as `Task.y` is, is taken to hold indices.
        """
        numbers = encode(self.targets, y, "y", locate, gaps)
        return torch.from_numpy(numbers.reshape(len(numbers), *self.y_shape))

    def to_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`."""
        fields = asdict(self)
        for role in _COLUMN_FIELDS:
            fields[role] = [c | {"levels": list(c["levels"])} for c in fields[role]]
        return fields | {"image_shape": self.image_shape and list(self.image_shape)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Schema":
        """The inverse of `to_json`."""
        try:
            inputs, targets, covariates, pooled = (
                tuple(_column_from_json(c, role == "pooled") for c in data[role])
                for role in _COLUMN_FIELDS
            )
            shape = data["image_shape"] and tuple(map(int, data["image_shape"]))
            if not targets:
                raise ValueError("no targets")
            measures = tuple((role, str(name)) for role, name in data["measures"])
            if any(role not in ROLES for role, _ in measures):
                raise ValueError(f"measures {measures}")
            imputer = None
            if keep_missing := bool(data["keep_missing"]):
                width = sum(c.width for c in (*covariates, *inputs))
                imputer = Imputer.from_json(data["imputer"], width, len(targets))
            return cls(
                inputs,
                targets,
                covariates,
                data["task_column"],
                shape,
                measures,
                pooled,
                keep_missing,
                imputer,
                tuple(map(str, data["key_columns"])),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"The description of the columns is damaged: {error!r}.") from None


def encode(
    columns: tuple[Column, ...], values: Any, what: str, locate: Locator | None, gaps: bool = False
) -> np.ndarray:
    """Values in any container as a new array with one row a point."""
    names, features = tuple(c.name for c in columns), _feature_names(columns)
    frame = as_table(values, names, what)
    if values is None or (frame is not None and not len(frame)):
        return np.empty((0, len(features)))
    if frame is not None and (not is_anonymous(columns) or holds(frame, names)):
        return encode_columns(columns, frame, locate or locator(frame), gaps)

    array = np.atleast_1d(as_array(values if frame is None else frame, what))
    if not len(array):
        return np.empty((0, len(features)))
    shape, array = array.shape, array[:, None] if array.ndim == 1 else array
    if array.shape[1:] == (len(features),) and _is_encoded(columns, array, values):
        numbers = finite_copy(array, what, locate or _row, features, gaps)
        if columns and columns[0].kind == "class":
            _check_indices(numbers, columns[0], locate or _row)
        return numbers
    if array.shape[1:] != (len(names),):
        raise InputError(
            f"{what} has shape {shape}, but needs one row a point and one column for each of "
            f"{listing(names)}. Reshape it to (points, {len(names)})."
        )
    frame = pd.DataFrame(array, columns=list(names)).infer_objects()
    return encode_columns(columns, frame, locate or _row, gaps)


def _row(position: int) -> str:
    return f"row {position}"


def _feature_names(columns: tuple[Column, ...]) -> tuple[str, ...]:
    return tuple(name for c in columns for name in c.feature_names)


def _is_encoded(columns: tuple[Column, ...], array: np.ndarray, given: Any) -> bool:
    if not is_numeric(array):
        return False
    if isinstance(given, Tensor) and given.is_floating_point():
        return True
    if len(columns) != array.shape[1]:
        return True
    levels = [level for c in columns for level in c.levels]
    return all(isinstance(level, str) and not level.isdigit() for level in levels)


def _check_indices(numbers: np.ndarray, target: Column, locate: Locator) -> None:
    wrong = ~np.isin(numbers[:, 0], np.arange(len(target.levels))) & ~np.isnan(numbers[:, 0])
    if wrong.any():
        at = int(wrong.argmax())
        raise InputError(
            f"y has {show(numbers[at, 0])} at {locate(at)}. Give one of the classes "
            f"{listing(target.levels)}, or its index."
        )


def _column_from_json(data: Mapping[str, Any], is_pooled: bool) -> Column:
    kind, levels, origin = data["kind"], tuple(data["levels"]), data["origin"]
    if (
        kind not in get_args(Kind)
        or (bool(levels) != (kind in ("category", "class")) and not is_pooled)
        or len(set(levels)) != len(levels)
        or pd.isna(pd.Timestamp(origin)) == (kind == "date")
    ):
        raise ValueError(f"column {data['name']!r}")
    flags = {name: bool(data[name]) for name in ("ordered", "since_start", "per_task")}
    name, anonymous = str(data["name"]), bool(data["anonymous"])
    return Column(name, kind, levels, origin, anonymous, zone=data["zone"], **flags)
