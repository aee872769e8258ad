"""One task."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from .collection import Tasks


@dataclass(frozen=True, eq=False)
class Task:
    """One small data set, encoded but in the data's own units. A gap in it is NaN.

    Attributes:
        x: the inputs of its m points: (m, d), or (m, ...) for images.
        y: the targets or class indices: (m,), or (m, k) for several columns.
        covariates: the values that describe the whole task, (c,).
        extras: further data of each point by name, as in `Batch`, each (m, ...).
    """

    x: Tensor
    y: Tensor
    label: Any
    covariates: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    source: "tuple[Tasks, int] | None" = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.x)

    def __iter__(self) -> Iterator[Tensor]:
        """Unpack as `x, y = task`."""
        return iter((self.x, self.y))

    def alone(self) -> "Tasks":
        """This task as `Tasks`, like those of its `source`."""
        assert self.source is not None
        tasks, position = self.source
        one = tasks.conform(tasks.schema)[[position]]
        return replace(
            one,
            x=self.x,
            y=self.y,
            offsets=np.array([0, len(self)]),
            rows=one.rows if len(one.rows) == len(self) else np.arange(len(self)),
            source_index=one.source_index if len(one.rows) == len(self) else None,
            covariates=self.covariates[None],
            extras=self.extras,
        )
