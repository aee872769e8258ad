"""What the inputs are like: which may need a logarithm, and which look idle."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtri

from ..errors import InputError
from ..families.terms import Curve, Exponential, Line
from ..families.transformed import Logarithm
from ..tasks import Scaling, Tasks
from ..tasks.columns import Column

_LONG_TAIL = 2.01  # times the other; a hair above 2, where regular designs would tie
_KNOTS = 9
_MOST_IN_DETAIL = 8
_FALSE_FINDS = 0.02  # the chance that a round of the screening picks an idle input


@dataclass(frozen=True, eq=False)
class Input:
    """An input or a covariate as the members see it: standardised, perhaps after a logarithm."""

    column: Column
    position: int  # among the encoded inputs, then the covariates
    values: np.ndarray  # (points, width)
    is_covariate: bool
    logarithm: Logarithm | None
    is_open: bool  # whether the data may still prefer the plain values to their logarithm

    @property
    def name(self) -> str:
        return f"log({self.column.name})" if self.logarithm else self.column.name

    @cached_property
    def distinct(self) -> int:
        """How many different values a number has; 0 for a category."""
        return 0 if self.column.kind == "category" else len(np.unique(self.values))

    @property
    def is_dated(self) -> bool:
        return self.column.kind in ("date", "duration")

    @property
    def line(self) -> Line:
        return Line(self.position, self.column.width)

    @property
    def plain(self) -> Exponential | None:
        """The standardised values before their logarithm, if the data are to choose."""
        if not (self.is_open and (log := self.logarithm)):
            return None
        values, knee = (
            np.exp(log.spread * self.values),
            (np.log(log.least) - log.centre) / log.spread,
        )
        return Exponential(
            self.position, log.spread, *map(float, (knee, values.mean(), values.std()))
        )

    def curve(self, first: int, last: int) -> Curve:
        """Its knots follow the rows, the distinct values and a little the plain range."""
        levels, values = np.linspace(0, 1, min(_KNOTS, self.distinct)), np.unique(self.values)
        knots = 0.45 * np.quantile(self.values, levels) + 0.4 * np.quantile(values, levels)
        knots += 0.15 * (values[0] + levels * np.ptp(values))
        return Curve(self.position, tuple(knots.tolist()), first, last)


def read_inputs(tasks: Tasks, log: Collection[str] | None, plain: Collection[str]) -> list[Input]:
    """The columns that vary. Those in `log` get a logarithm; by default those with a long tail."""
    schema, units = tasks.schema, Scaling.learn(tasks)
    raw = np.hstack([tasks.x.numpy(), tasks.covariates.numpy()[tasks.owners]])
    shift = np.concatenate([units.x_shift, units.covariate_shift])
    standard = (raw - shift) / np.concatenate([units.x_scale, units.covariate_scale])
    found, stop = [], 0
    for i, column in enumerate(schema.inputs + schema.covariates):
        at, stop = stop, stop + column.width
        values, offset, logarithm = standard[:, at:stop], None, None
        if not np.ptp(values, axis=0).any():
            continue
        if column.name in (log or ()):
            offset = _room_for_zeros(column, raw[:, at])
        elif log is None and column.kind == "number" and column.name not in plain:
            offset = _symmetrising_offset(raw[:, at])
        if offset is not None:
            logs, least = np.log(raw[:, at] + offset), (raw[:, at].min() + offset) / 2
            logarithm = Logarithm(
                at, *map(float, (offset, least, logs.mean(), logs.std(), 1 / least))
            )
            values = logarithm(torch.from_numpy(raw[:, at:stop])).numpy()
        found.append(Input(column, at, values, i >= len(schema.inputs), logarithm, log is None))
    return found


def _symmetrising_offset(values: np.ndarray) -> float | None:
    """The c for which ln(value + c) reaches as far below its median as above (Stedinger, 1980).

    So neither the input's unit nor its origin matters. None if the values have no long upper tail.
    """
    values = np.unique(values)
    below, above = np.median(values) - values[0], values[-1] - np.median(values)
    if len(values) < 4 or above < _LONG_TAIL * below:
        return None
    return below**2 / (above - below) - values[0]


def _room_for_zeros(column: Column, values: np.ndarray) -> float:
    if column.kind != "number" or values.min() < 0:
        raise InputError(
            f"log= names {column.name!r}, but only numbers from 0 up have a logarithm. Omit it."
        )
    return 0.0 if values.min() > 0 else float(np.quantile(values[values > 0], 0.1))


def screened(tasks: Tasks, inputs: list[Input], y: np.ndarray) -> list[Input]:
    """The inputs worth more than a line: all of a few, and of many those that clearly explain y.

    Forward selection, in which an input gains by a common curve or by slopes that differ by task.
    """
    if len(inputs) <= _MOST_IN_DETAIL:
        return inputs
    owners, sizes = tasks.owners, tasks.sizes

    def totals(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, tasks.offsets[:-1])

    def functions(each: Input) -> np.ndarray:
        if each.distinct < 5:
            return each.values
        placed = torch.from_numpy(each.values).expand(-1, each.position + 1)
        return np.hstack([each.values, each.curve(1, 3)(placed).numpy()])

    def gain(each: Input, residual: np.ndarray) -> float:
        basis, means = bases[each], totals(residual) / sizes
        centres = totals(basis) / sizes[:, None]
        if each.is_covariate:
            return _explained(centres - centres.mean(0), means - means.mean())
        basis, residual = basis - centres[owners], residual - means[owners]
        squares = totals(basis[:, 0] ** 2)
        slopes = totals(basis[:, 0] * residual) ** 2 / squares.clip(1e-12)
        chance = (totals(residual**2) / (sizes - 1).clip(1)) * (squares > 1e-12)
        if not chance.any():
            return _explained(basis, residual)
        freedom = chance.sum() ** 2 / (chance**2).sum()  # Satterthwaite's
        return max(_explained(basis, residual), _z_score(slopes.sum() / chance.sum(), freedom))

    bases, residual = {each: functions(each) for each in inputs}, y - y.mean()
    clear = -ndtri(_FALSE_FINDS / (2 * len(inputs)))  # each input has two ways to gain
    chosen: list[Input] = []
    while len(chosen) < _MOST_IN_DETAIL:
        gains = {each: gain(each, residual) for each in inputs if each not in chosen}
        if gains[best := max(gains, key=gains.__getitem__)] < clear:
            break
        chosen.append(best)
        design = np.hstack([np.ones((len(y), 1)), *(bases[each] for each in chosen)])
        residual = y - design @ np.linalg.lstsq(design, y, rcond=None)[0]
    return [each for each in inputs if each in chosen]


def _explained(basis: np.ndarray, y: np.ndarray) -> float:
    """The regression's χ² statistic as a z-score."""
    coefficients, _, rank, _ = np.linalg.lstsq(basis, y, rcond=None)
    if not rank or not y.any():
        return 0.0
    return _z_score(np.sum((basis @ coefficients) ** 2) / np.mean(y**2) / rank, rank)


def _z_score(ratio: float, freedom: float) -> float:
    """That of a χ² over its degrees of freedom, by Wilson and Hilferty's cube root."""
    variance = 2 / (9 * freedom)
    return float((ratio ** (1 / 3) - 1 + variance) / np.sqrt(variance))
