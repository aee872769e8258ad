"""Single targets that are too far from the rest of their task to be believed.

A quick rule finds the suspects, and the posterior decides: one that it could have forecast from
its task's other rows stays. So does a task that is high throughout.
"""

from collections.abc import Callable

import numpy as np

from ..errors import ReliabilityWarning, warn
from ..tasks import Tasks
from ..tasks.names import counted, show
from .extremes import outlying
from .gibbs import StackedGibbs

_SUSPECT_RATIO = 5.0  # times the distance from a task's median within which most of it lies
_MOST_OF_A_TASK = 0.74
_RARE = 0.05
_LEAST_PROBABILITY = 1e-5


def suspects(tasks: Tasks, typical: np.ndarray, only_gross: bool = False) -> np.ndarray:
    """A mask of the targets that stand apart in their task, as they are or as logarithms.

    Args:
        typical: a value of each target, which decides between two rows that disagree.
        only_gross: they must also stand apart from all else that the table has.
    """
    y = tasks.y.numpy().reshape(len(tasks.y), len(typical))
    found = np.zeros(y.shape, bool)
    if tasks.schema.classes or "trials" in tasks.extras or not len(y):
        return found
    is_known = np.asarray(tasks.extras.get("observed", np.ones(y.shape, bool))).reshape(y.shape)
    is_known = is_known & (np.asarray(tasks.extras.get("censored", 0)).reshape(-1, 1) == 0)
    rates = y / np.asarray(tasks.extras.get("exposure", 1)).reshape(-1, 1)
    for column, own in enumerate(is_known.T):
        values, owners, middle = rates[own, column], tasks.owners[own], typical[column]
        is_code = _negative_codes(y[own, column], owners, only_gross) & (middle >= 0)
        scales, amounts = [(values, middle)], np.where(is_code, 0.0, values)
        if len(values) and amounts.min() >= 0 and middle > 0:
            room = 0 if amounts.min() > 0 else min(amounts[amounts > 0].min(initial=np.inf), middle)
            scales.append((np.log(amounts + room), np.log(middle + room)))
        for values, middle in scales:
            offsets, is_far = _far_from_the_rest(values, owners, middle)
            if only_gross:  # a task of one row has only the other tasks to stand apart from
                is_far = (is_far & outlying(offsets)) | (
                    (is_far | (tasks.sizes[owners] == 1)) & outlying(values)
                )
            found[own, column] |= is_far | is_code
    return found


def _negative_codes(y: np.ndarray, owners: np.ndarray, only_gross: bool) -> np.ndarray:
    """A −1 or a −9 among amounts need not be far from them to rule out their logarithm."""
    is_negative = y < 0
    if only_gross and (len(np.unique(y[is_negative])) > 1 or is_negative.sum() > _RARE * len(y)):
        return np.zeros(len(y), bool)
    are_few = 2 * np.bincount(owners, is_negative) <= np.bincount(owners)
    return is_negative & (y == y.round()) & are_few[owners]


def _far_from_the_rest(
    values: np.ndarray, owners: np.ndarray, typical: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each value's offset from its task's median, and whether that is far for its task."""
    sizes = np.bincount(owners)
    starts, sizes = (sizes.cumsum() - sizes)[owners], sizes[owners]
    ascending = values[np.lexsort((values, owners))]
    offsets = values - np.clip(typical, *(ascending[starts + (sizes - i) // 2] for i in (1, 0)))
    distances = np.abs(offsets)[np.lexsort((np.abs(offsets), owners))]
    usual = distances[starts + (_MOST_OF_A_TASK * (sizes - 1)).astype(int)]
    return offsets, np.abs(offsets) > _SUSPECT_RATIO * usual


def implausible(
    condition: Callable[[Tasks], StackedGibbs],
    tasks: Tasks,
    suspected: np.ndarray,
    share: float = 1.0,
) -> np.ndarray:
    """Those of the `suspected` targets that are far in the tail, given their task's other rows.

    If `condition` is that of a mixture's member with this `share`, they include the mixture's.
    """
    wrong, rows = np.zeros_like(suspected), suspected.sum(1) > 0
    if not rows.any():
        return wrong
    chosen = np.unique(tasks.owners[rows])
    rest, asked = tasks.select_points(~rows)[chosen], tasks.select_points(rows)[chosen]
    prediction, y = condition(rest).predict(asked), asked.y.numpy()
    below = y - (0.5 if prediction.kind == "counts" else 1e-7 * np.abs(y) + 1e-21)
    tails = np.minimum(prediction.cdf(y), 1 - prediction.cdf(below))
    wrong[rows] = share * tails.reshape(len(y), -1) < _LEAST_PROBABILITY
    return wrong & suspected


def set_aside(tasks: Tasks, wrong: np.ndarray, where: str) -> Tasks:
    """The tasks without the rows of the `wrong` targets, of which a warning names the first."""
    if not wrong.any():
        return tasks
    (point, column), others = np.argwhere(wrong)[0], int(wrong.sum()) - 1
    value, label = tasks.y.reshape(wrong.shape)[point, column], tasks.label_of_point(point)
    warn(
        f"Column {tasks.schema.y_columns[column]!r} has {value:g} at "
        + f"task {show(label)}, " * (tasks.labelled or len(tasks) > 1)
        + f"{tasks.name_row(tasks.rows[point])} of the {where}"
        + f" (and {counted(others, 'more such value')})" * bool(others)
        + ", far from all that the task's other rows suggest. It is set aside. If it is a slip or "
        "a code for a missing value, correct it or leave it out.",
        ReliabilityWarning,
    )
    return tasks.select_points(wrong.sum(1) == 0)
