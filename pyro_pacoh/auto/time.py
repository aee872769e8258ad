"""Which input is time, and which cycles it may have."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..tasks import Tasks
from .inputs import Input

_SCHEDULED = 3.0  # how many standard errors of serial dependence a schedule is worth
_CALENDAR = {"day": 1.0, "week": 7.0, "year": 365.25}

_FEWEST_CYCLES = 1.8
_OVERSAMPLING = 8
_MOST_FREQUENCIES, _MOST_POINTS = 1500, 4000
_FEWEST_FOR_OWN_PHASE = 7
_HARMONICS, _WHOLE_STEPS = 4, 0.05
_CLEAR, _PROMINENCE = 15.0, 2.0


def find_axis(tasks: Tasks, inputs: list[Input], y: np.ndarray) -> Input | None:
    """The input along which a task's departures are most alike; a date if there is one.

    The order of the rows and of the columns plays no part.
    """
    ordered = [each for each in inputs if not each.is_covariate and each.distinct > 2]
    ordered = [each for each in ordered if each.is_dated] or ordered
    if len(ordered) < 2:
        return next(iter(ordered), None)

    def within(values: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(values, tasks.offsets[:-1]) / tasks.sizes[:, None]
        return values - means[tasks.owners]

    lines, target = within(np.hstack([each.values for each in inputs])), within(y[:, None])[:, 0]
    residuals = target - lines @ np.linalg.lstsq(lines.T @ lines, lines.T @ target, rcond=1e-10)[0]

    def rank(each: Input) -> tuple[float, int, str]:
        score = _serial_dependence(tasks, each, residuals) + _SCHEDULED * is_schedule(tasks, each)
        return round(score, 6), -each.distinct, each.column.name

    return max(ordered, key=rank)


def _serial_dependence(tasks: Tasks, each: Input, residuals: np.ndarray) -> float:
    """A z-score for the likeness of residuals that are neighbours along an input."""
    cells = pd.Series(residuals).groupby([tasks.owners, each.values[:, 0]]).agg(["sum", "size"])
    owners, values = (
        cells.index.get_level_values(0),
        (cells["sum"] / cells["size"] ** 0.5).to_numpy(),
    )
    products = (values[1:] * values[:-1])[np.diff(owners) == 0]
    counts = np.bincount(owners)
    by_chance = -np.sum(values**2 / counts[owners])  # since a task's residuals add up to zero
    return float((products.sum() - by_chance) / (np.linalg.norm(products) + 1e-12))


def is_schedule(tasks: Tasks, each: Input) -> bool:
    """Whether a task has each value once, at regular steps, at shared values or from one start."""
    order = np.lexsort((each.values[:, 0], tasks.owners))
    values = each.values[order, 0].round(9)
    steps = np.diff(values)[np.diff(tasks.owners) == 0]
    if not len(steps) or np.mean(steps > 0) < 0.9:
        return False
    starts = values[tasks.offsets[:-1]]
    is_regular = np.mean(np.isclose(steps, np.median(steps), rtol=1e-3)) > 0.5
    has_one_start = len(tasks) > 2 and np.mean(starts == np.median(starts)) > 0.5
    return bool(is_regular or has_one_start or 3 * each.distinct <= len(values))


def usual_step(time: np.ndarray) -> float:
    """The gap between two distinct times. Those that nearly agree do not count."""
    gaps = np.sort(np.diff(np.unique(time)))
    return float(gaps[np.searchsorted(gaps.cumsum(), gaps.sum() / 4)])


class Cycle(NamedTuple):
    """A cycle's name in the calendar, or "wave", and its period in standardised time."""

    name: str
    period: float


def calendar(time: np.ndarray, days: float) -> list[Cycle]:
    """The cycles that dates can show, if one unit of `time` has so many `days`."""
    step, span = usual_step(time) * days, np.ptp(time) * days
    return [
        Cycle(name, period / days)
        for name, period in _CALENDAR.items()
        if 1.9 * step < period <= span + step
    ]


def find_period(tasks: Tasks, time: np.ndarray, y: np.ndarray) -> float | None:
    """The period of a peak that stands clear of noise and of slow drift, in the units of `time`.

    Each task's own line is taken out first. A cycle may have one phase for all tasks, or one each.
    """
    count = max(1, int(np.searchsorted(tasks.offsets[1:], _MOST_POINTS)))
    starts, stop = tasks.offsets[:count], tasks.offsets[count]
    time, y, owners, sizes = time[:stop], y[:stop], tasks.owners[:stop], tasks.sizes[:count]
    values = np.unique(time)
    if len(values) < 8:
        return None
    span, step = values[-1] - values[0], usual_step(values)
    highest = min(1 / (2.2 * step), _MOST_FREQUENCIES / _OVERSAMPLING / span)

    def totals(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, -1)

    centred = time - (totals(time) / sizes)[owners]
    direction = centred / np.sqrt(totals(centred**2) + 1e-12)[owners]

    def detrended(values: np.ndarray) -> np.ndarray:
        line = totals(values * direction)[..., owners] * direction
        return values - (totals(values) / sizes)[..., owners] - line

    y, free = detrended(y), (sizes - 2).clip(0)
    is_long = sizes >= _FEWEST_FOR_OWN_PHASE

    def evidence(frequencies: np.ndarray) -> np.ndarray:
        """Log likelihood ratios in excess of chance, for a common phase and for each task's own."""
        angles = 2 * np.pi * frequencies[:, None] * time
        a, b = detrended(np.sin(angles)), detrended(np.cos(angles))
        sums = [totals(each) for each in (a * a, b * b, a * b, a * y, b * y, y[None] ** 2)]
        common = free.sum() * _gain(*(each.sum(-1) for each in sums))
        own = ((free - 2) * _gain(*sums) - 1)[:, is_long].sum(-1) / np.sqrt(is_long.sum() or 1)
        return np.stack([common, 2.5 * own])

    frequencies = np.arange(1 / span, highest, 1 / (_OVERSAMPLING * span))
    if len(frequencies) < 2 * _OVERSAMPLING:
        return None
    for row, power in enumerate(np.hstack([evidence(f) for f in np.array_split(frequencies, 8)])):
        peak = int(power.argmax())
        # Drift has its power at the lowest frequencies, and falls from there.
        trough = power[: peak + 1].min()
        is_clear = power[peak] > max(_CLEAR, _PROMINENCE * max(trough, np.median(power)))
        if is_clear and frequencies[peak] * span >= _FEWEST_CYCLES:
            near = frequencies[peak] + np.linspace(-1, 1, 41) / (2 * span)
            # The harmonics sharpen the peak, and a whole number of steps is the likelier period.
            near = np.r_[
                1 / step / np.round(1 / step / frequencies[peak] + np.r_[-1:2]).clip(2), near
            ]
            harmonics = range(1, 1 + int(min(_HARMONICS, highest / frequencies[peak])))
            power = np.sum([evidence(k * near)[row] for k in harmonics], 0)
            power[:3] += _WHOLE_STEPS * power.max()
            return float(1 / near[np.argmax(power)])
    return None


def _gain(
    aa: np.ndarray, bb: np.ndarray, ab: np.ndarray, ay: np.ndarray, by: np.ndarray, yy: np.ndarray
) -> np.ndarray:
    """−½ ln(1 − R²) of a regression of y on a and b, from their inner products."""
    explained = (bb * ay**2 - 2 * ab * ay * by + aa * by**2) / (aa * bb - ab**2 + 1e-9)
    return -np.log1p(-(explained / (yy + 1e-300)).clip(0, 1 - 1e-9)) / 2
