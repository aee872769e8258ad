"""Estimates with their uncertainty, in a form small enough to save with a prior."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from ..errors import FormatError
from ..posterior.summary import Summary
from ..settings import check_level
from ..tasks import Schema
from ..tasks.columns import Column

# Quantiles are kept at these normal scores, between which they are nearly straight.
_SCORES = np.linspace(-4, 4, 33)


class Estimate(NamedTuple):
    """One uncertain number."""

    mean: float
    stddev: float
    quantiles: list[float]

    @classmethod
    def of_draws(cls, draws: np.ndarray) -> Self:
        quantiles = np.quantile(draws, special.ndtr(_SCORES))
        return cls(float(draws.mean()), float(draws.std()), quantiles.tolist())

    @classmethod
    def of_error(cls, mean: float, stddev: float, df: float) -> Self:
        """An estimate whose standard error has `df` degrees of freedom."""
        quantiles = mean + stddev * special.stdtrit(df, special.ndtr(_SCORES))
        return cls(float(mean), float(stddev), quantiles.tolist())

    @classmethod
    def without_error(cls, mean: float) -> Self:
        return cls(float(mean), np.nan, [np.nan] * len(_SCORES))

    def interval(self, level: float) -> np.ndarray:
        return np.interp(special.ndtri([0.5 - level / 2, 0.5 + level / 2]), _SCORES, self.quantiles)


class Curve(NamedTuple):
    """The average prediction of `output` as one column runs over `values`, or its levels."""

    column: str
    output: str
    values: list[float]
    means: list[float]
    stddevs: list[float]  # of the differences from the curve's own average


@dataclass(frozen=True)
class Explanation:
    """The rows of `effects()`, what to say below them, and the curves of `plots.effects`.

    Attributes:
        ratios: for some rows, the change in a logarithm, which is shown as a factor.
    """

    rows: Mapping[str, Estimate]
    notes: list[str]
    curves: list[Curve] = field(default_factory=list)
    ratios: Mapping[str, Estimate] = field(default_factory=dict)

    def table(self, level: float) -> pd.DataFrame:
        check_level(level)
        rows = [(each.mean, each.stddev, *each.interval(level)) for each in self.rows.values()]
        table = Summary(rows, index=list(self.rows), columns=["mean", "stddev", "lower", "upper"])
        if self.ratios:
            logs = [(each.mean, *each.interval(level)) for each in self.ratios.values()]
            with np.errstate(over="ignore"):
                factors = pd.DataFrame(np.exp(logs), list(self.ratios))
            table[["ratio", "ratio_lower", "ratio_upper"]] = factors
        table.attrs["notes"] = [f"The intervals hold {100 * level:g}%.", *self.notes]
        return table

    def to_array(self) -> np.ndarray:
        """As bytes, since a saved prior holds arrays of numbers only."""
        parts = [self.rows, self.notes, self.curves, self.ratios]
        return np.frombuffer(json.dumps(parts).encode(), np.uint8)

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        try:
            rows, notes, curves, *ratios = json.loads(array.tobytes())
            rows, ratios = (
                {name: Estimate(*each) for name, each in part.items()}
                for part in (rows, dict(*ratios))  # an older file has no ratios
            )
            return cls(rows, notes, [Curve(*each) for each in curves], ratios)
        except (AttributeError, TypeError, ValueError) as error:
            raise FormatError(f"The saved effects are damaged: {error!r}. Save anew.") from None


def contrasts(columns: tuple[Column, ...]) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Names, an origin and one step for each name, in the columns' encoding.

    A number starts at 0 and steps by 1. A category starts at its first level, and steps from there
    to each other level.
    """
    width = sum(column.width for column in columns)
    names, origin, steps, start = [], np.zeros(width), [], 0
    for column in columns:
        is_category = column.kind == "category"
        origin[start] = is_category
        for offset in range(is_category, column.width):
            step = np.zeros(width)
            step[start] = -1.0 * is_category
            step[start + offset] = 1.0
            names.append(column.feature_names[offset])
            steps.append(step)
        start += column.width
    return names, origin, np.reshape(steps, (len(steps), width))


def notes_on_columns(schema: Schema) -> list[str]:
    """What a step of each category, date and duration means."""
    columns = (*schema.inputs, *schema.covariates)
    firsts = [column.feature_names[0] for column in columns if column.kind == "category"]
    notes = [f"Categories are compared with {', '.join(firsts)}."] * bool(firsts)
    for column in columns:
        unit = " days" * (column.kind in ("date", "duration"))
        if column.since_start:
            notes.append(f"{column.name} counts{unit} from each task's start.")
        elif unit:
            since = f" since {column.origin.removesuffix('T00:00:00')}" if column.origin else ""
            notes.append(f"{column.name} counts days{since}.")
    return notes


def add_row(rows: dict[str, Estimate], name: str, estimate: Estimate) -> str:
    """Returns its name: a column called "noise", say, must not take that row's place."""
    while name in rows:
        name += "_"
    rows[name] = estimate
    return name
