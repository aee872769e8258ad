"""A table cut into blocks of rows, so that a fit's cost grows no faster than the table."""

from typing import NamedTuple

import numpy as np

from ..tasks import Tasks
from ..tasks.splitting import generator, ragged_arange

_ENTRIES = 200_000  # of all the covariance matrices
_SIZES = (24, 96)
_RUN = 6
_SAMPLE = 6000


class Blocks(NamedTuple):
    """Each block as a task, and the task from which it is cut.

    The product of the blocks' evidences ignores the correlation between two blocks of one task.
    """

    tasks: Tasks
    owners: np.ndarray

    @classmethod
    def of(cls, tasks: Tasks, time: int | None, seed: int) -> "Blocks":
        """A block is made of short runs in `time`, so that it shows both short and long lags."""
        sizes, most = tasks.sizes, _SIZES[1]
        while most > _SIZES[0] and (sizes * sizes / np.ceil(sizes / most)).sum() > _ENTRIES:
            most -= 4
        counts = -(-sizes // most)
        points = np.arange(len(tasks.x))
        if time is not None:
            points = np.lexsort((tasks.x[:, time].numpy(), tasks.owners))
        runs = tasks.offsets[tasks.owners] + ragged_arange(sizes) // _RUN * _RUN
        points = points[np.lexsort((generator(seed).random(len(points))[runs], tasks.owners))]
        owners = np.repeat(np.arange(len(tasks)), counts)
        own = (sizes[owners] + ragged_arange(counts)) // counts[owners]
        return cls(tasks.take(points, own, owners), owners)

    def select(self, chosen: np.ndarray) -> "Blocks":
        return Blocks(self.tasks[chosen], self.owners[chosen])

    def sample(self, seed: int) -> "Blocks":
        """Enough blocks to compare models, among which every category occurs."""
        tasks = self.tasks
        if len(tasks.x) <= _SAMPLE:
            return self
        order = generator(seed).permutation(len(tasks))
        is_taken = np.zeros(len(tasks), bool)
        is_taken[order[np.cumsum(tasks.sizes[order]) <= _SAMPLE * 2 // 3]] = True
        schema = tasks.schema
        is_level = [
            c.kind in ("category", "boolean")
            for c in schema.inputs + schema.covariates
            for _ in range(c.width)
        ]
        present = np.hstack(
            [np.maximum.reduceat(tasks.x.numpy(), tasks.offsets[:-1]), tasks.covariates]
        )
        for column in present[order][:, is_level].T:
            is_taken[order[np.flatnonzero(column)[:2]]] = True
        return self.select(is_taken)
