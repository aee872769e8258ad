"""Whether a table's target stays where it is and then jumps."""

import math

import numpy as np

from ..families.jumps import Jumps, resolution
from ..tasks import Tasks
from .reading import Reading

_LEAST_REPEATS, _LEAST_SHARE = 10, 0.2
_FAR_MORE = 2.0


def jumps(tasks: Tasks, reading: Reading) -> Jumps | None:
    """The model of levels that stay and then jump, if the table calls for it."""
    schema, axis = tasks.schema, reading.axis
    has_options = schema.measures or schema.pooled or schema.keep_missing
    is_one_number = reading.target.kind in ("real", "positive") and not schema.y_shape
    if axis is None or has_options or not is_one_number:
        return None
    order = np.lexsort((axis.values[:, 0], tasks.owners))
    time, y = axis.values[order, 0], tasks.y.numpy()[order]
    changes = np.diff(y)[(np.diff(tasks.owners) == 0) & (np.diff(time) > 0)]
    repeats = np.sum(changes == 0)
    if repeats < _LEAST_REPEATS or not changes.any():
        return None
    needed = max(_LEAST_SHARE, _FAR_MORE * _share_by_chance(y, changes))
    return Jumps(axis.position) if repeats / len(changes) >= needed else None


def _share_by_chance(y: np.ndarray, changes: np.ndarray) -> float:
    """How often a value would repeat if it never stayed: the highest of three estimates."""
    steps = np.abs(changes) / resolution(y)
    rounded_normal = math.erf(0.5 / math.sqrt(2 * np.mean(steps**2)))
    one_step_up = np.mean((steps > 0) & (steps < 1.5)) / 2
    independent = np.sum((np.unique(y, return_counts=True)[1] / len(y)) ** 2)
    return float(max(rounded_normal, one_step_up, independent))
