"""Tasks padded into rectangular tensors, and the choice of which tasks share them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# Up to this many points, an extra group costs more than its padding saves.
SMALL_TASK = 32
MAX_STRETCH = 1.5


class Batch(NamedTuple):
    """B tasks, each padded to M points with copies of its first, which `mask` leaves out."""

    x: Tensor  # (B, M, *x_shape)
    y: Tensor  # (B, M, *y_shape)
    mask: Tensor  # (B, M), true at real points
    covariates: Tensor  # (B, c)

    @property
    def sizes(self) -> Tensor:
        """The number of real points of each task, shape (B,), in the dtype of `y`."""
        return self.mask.sum(-1).to(self.y.dtype)

    def to(
        self, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> "Batch":
        """Move to `device`, and cast the floating tensors to `dtype`."""
        return Batch(
            *(t.to(device=device, dtype=dtype if t.is_floating_point() else None) for t in self)
        )


def group_by_size(
    sizes: ArrayLike, *, pad: bool, max_points: int | None = None
) -> list[np.ndarray]:
    """Partition the positions of `sizes` into groups that each make one `Batch`.

    With `pad`, no task is padded beyond 32 points or 1.5 times its size, whichever is more.
    Without it, a group holds one size only. Empty tasks never share a group with others.
    `max_points` caps B·M, though a task that exceeds it alone still gets its own group.

    >>> [group.tolist() for group in group_by_size([10, 5000, 3, 0], pad=True)]
    [[3], [0, 2], [1]]
    """
    order = np.argsort(sizes, kind="stable")
    ascending = np.asarray(sizes)[order]
    groups = []
    start = 0
    while start < len(order):
        smallest = ascending[start]
        limit = max(SMALL_TASK, int(MAX_STRETCH * smallest)) if pad and smallest else smallest
        stop = int(np.searchsorted(ascending, limit, side="right"))
        count = stop - start
        if max_points is not None:
            count = max(1, max_points // max(1, int(ascending[stop - 1])))
        groups += [np.sort(order[i : min(i + count, stop)]) for i in range(start, stop, count)]
        start = stop
    return groups
