"""The ways in which a table can be read, as far as that can be said before anything is fitted."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy  # which loads scipy.stats on first use, and so not to open a saved prior
from scipy.special import ndtri

from ..errors import InputError
from ..families.terms import Months
from ..tasks import Scaling, Tasks
from ..tasks.names import find, listing
from .inputs import Input, read_inputs, screened
from .targets import TargetReading
from .time import Cycle, calendar, find_axis, find_period, is_schedule, usual_step

_FEWEST_TIMES = 6


@dataclass(frozen=True, eq=False)
class Reading:
    """A table as a member is to see it.

    Attributes:
        detailed: the inputs that get more than a line.
        axis: the input along which a task's departures are correlated, which may be time.
        months: those of the calendar, if the axis is a date and spans a year.
    """

    target: TargetReading
    inputs: list[Input]
    detailed: list[Input]
    axis: Input | None
    is_time: bool
    cycles: tuple[Cycle, ...]
    months: Months | None
    decisions: tuple[str, ...]

    @cached_property
    def is_even(self) -> bool:
        """Whether time is spread so evenly that one process can describe all of it."""
        if not (self.axis and self.is_time) or self.axis.distinct < _FEWEST_TIMES:
            return False
        times = np.unique(self.axis.values)
        span, middle = np.ptp(times), (times[0] + times[-1]) / 2
        return bool(np.diff(times).max() < span / 3 and abs(np.median(times) - middle) < span / 6)


def read(
    tasks: Tasks,
    target: TargetReading,
    log: Collection[str] | None,
    time: str | bool | None,
    period: float | bool | None,
) -> Reading:
    """Decide what the user has left open, as None. See `Auto` for the arguments."""
    schema = tasks.schema
    names = schema.x_columns + schema.covariate_columns
    log = None if log is None else [names[find(name, names)] for name in log]
    name = schema.x_columns[find(time, schema.x_columns)] if isinstance(time, str) else None
    inputs = read_inputs(tasks, log, plain=[name or ""])
    y = _normal_scores(tasks)
    detailed = screened(tasks, inputs, y)
    axis = None
    if name is not None:
        axis = next((each for each in inputs if each.column.name == name and each.distinct), None)
        if axis is None:
            raise InputError(
                f"{name!r} cannot be time: it is constant, or a category. Name another."
            )
    elif time is None:
        likely = [i for i in inputs if i in detailed or i.is_dated or is_schedule(tasks, i)]
        axis = find_axis(tasks, likely, y)
    is_time = bool(axis and (name or axis.is_dated or is_schedule(tasks, axis)))
    detailed = [each for each in inputs if each in detailed or each is axis]

    decisions = []
    if logged := [each.column.name for each in inputs if each.logarithm]:
        verb = "tried" if log is None else "taken"
        decisions.append(f"Logarithms are {verb} of {listing(logged)}. To overrule: log=.")
    if idle := [each.column.name for each in inputs if each not in detailed]:
        decisions.append(f"Only a shrunken line is fitted for {listing(idle, 6)}.")
    if axis:
        role = "is time, and " if is_time else "is not time, but "
        decisions.append(
            f"{axis.column.name!r} {role}a task's departures are correlated along it. To overrule: "
            "time=."
        )
    if period and (axis is None or axis.logarithm):
        raise InputError("period= needs a time that has no logarithm. Name it with time=.")
    cycles, months = [], None
    if axis and not axis.logarithm and period is not False:
        units = Scaling.learn(tasks)
        shift, unit = (each[axis.position].item() for each in (units.x_shift, units.x_scale))
        cycles = (
            [Cycle("wave", period / unit)]
            if period
            else _cycles(tasks, axis, unit, _unexplained(y, inputs, axis))
        )
        for cycle in cycles:
            what = f"A cycle of period {cycle.period * unit:.4g}"
            what = what if cycle.name == "wave" else f"The cycle of a {cycle.name}"
            decisions.append(f"{what} in {axis.column.name!r} is tried. To overrule: period=.")
        has_year = any(cycle.name == "year" for cycle in cycles) and not axis.column.since_start
        if has_year and axis.column.kind == "date" and usual_step(axis.values) * unit < 32:
            months = Months(axis.position, _days_after_2000(axis) + shift, unit)
    return Reading(target, inputs, detailed, axis, is_time, tuple(cycles), months, tuple(decisions))


def _cycles(tasks: Tasks, axis: Input, unit: float, y: np.ndarray) -> list[Cycle]:
    """Those of the calendar, and one that the periodogram shows, unless it is their harmonic."""
    time = axis.values[:, 0]
    cycles = calendar(time, unit) if axis.is_dated else []
    if period := find_period(tasks, time, y):
        ratios = np.array([cycle.period / period for cycle in cycles])
        if not (np.abs(ratios[:, None] / np.arange(1, 5) - 1) < 0.05).any():
            cycles.append(Cycle("wave", period))
    return cycles


def _unexplained(y: np.ndarray, inputs: list[Input], axis: Input) -> np.ndarray:
    """y without what lines in the other inputs explain."""
    others = [each.values for each in inputs if each is not axis]
    lines = np.hstack([np.ones((len(y), 1)), axis.values, *others])
    return y - lines @ np.linalg.lstsq(lines.T @ lines, lines.T @ y, rcond=1e-10)[0]


def _days_after_2000(axis: Input) -> float:
    """Where a date column's days are counted from, by the local clock."""
    origin = pd.Timestamp(axis.column.origin or "")
    if zone := axis.column.zone:
        origin = origin.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return (origin - pd.Timestamp("2000-01-01")) / pd.Timedelta(days=1)


def _normal_scores(tasks: Tasks) -> np.ndarray:
    """The first target, with its outliers and its skew tamed."""
    y = tasks.y.reshape(len(tasks.y), -1)[:, 0].numpy()
    return ndtri(scipy.stats.rankdata(y) / (len(y) + 1))
