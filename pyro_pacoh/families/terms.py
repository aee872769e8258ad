"""Terms of an additive model: lines, curves and waves in the standardised inputs, and products."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..settings import Settings

# The days from 1 January 2000 to the start of each month of four years, after which they repeat.
_MONTH_STARTS = (
    (np.datetime64("2000-01") + np.arange(49) - np.datetime64("2000-01-01")).astype(float).tolist()
)


class Basis(Settings, ABC):
    """Functions of the inputs, scaled so that standard normal coefficients give a sum near ±1."""

    @property
    @abstractmethod
    def size(self) -> int:
        """How many functions there are."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Their values, (..., size), at x of shape (..., d)."""


@dataclass(frozen=True)
class Line(Basis):
    """The inputs from `position` on: one number, or the `width` indicators of a category."""

    position: int
    width: int = 1

    @property
    def size(self) -> int:
        return self.width

    def __call__(self, x: Tensor) -> Tensor:
        return x[..., self.position : self.position + self.width]


@dataclass(frozen=True)
class Exponential(Basis):
    """(exp(rate·v) − shift)/unit of an input v, straight below `knee`. It undoes a logarithm."""

    position: int
    rate: float
    knee: float
    shift: float
    unit: float

    @property
    def size(self) -> int:
        return 1

    def __call__(self, x: Tensor) -> Tensor:
        v = x[..., self.position, None]
        above = v.clamp(min=self.knee)
        return ((self.rate * above).exp() * (1 + self.rate * (v - above)) - self.shift) / self.unit


@dataclass(frozen=True)
class Curve(Basis):
    """Cosines of the frequencies `first` to `last` in an input's smoothed rank among `knots`.

    The curve has detail where the data are dense, and levels off outside their range.
    """

    position: int
    knots: tuple[float, ...]
    first: int
    last: int

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def __call__(self, x: Tensor) -> Tensor:
        knots, widths, angles, decay = (torch.from_numpy(each).to(x) for each in self._constants)
        rank = ((x[..., self.position, None] - knots) / widths).sigmoid().mean(-1, keepdim=True)
        return (rank * angles).cos() * decay

    @cached_property
    def _constants(self) -> tuple[np.ndarray, ...]:
        knots, frequencies = np.array(self.knots), np.arange(self.first, self.last + 1)
        return (
            knots,
            np.gradient(knots) / 2,
            math.pi * frequencies,
            (self.first / frequencies) ** 1.5,
        )


@dataclass(frozen=True)
class Wave(Basis):
    """The sine and the cosine of an input, with this `period`."""

    position: int
    period: float

    @property
    def size(self) -> int:
        return 2

    def __call__(self, x: Tensor) -> Tensor:
        angle = x[..., self.position] * (2 * math.pi / self.period)
        return torch.stack([angle.sin(), angle.cos()], -1)


@dataclass(frozen=True)
class Walk(Basis):
    """A random walk of unit variance a unit of time, straight between `knots` and level outside."""

    position: int
    knots: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.knots) - 1

    def __call__(self, x: Tensor) -> Tensor:
        knots = torch.tensor(self.knots, dtype=x.dtype, device=x.device)
        return _steps(x[..., self.position], knots) * knots.diff().sqrt()


@dataclass(frozen=True)
class Trend(Basis):
    """A local trend: its slope takes a random step between two `knots`, which fades in `memory`."""

    position: int
    knots: tuple[float, ...]
    memory: float

    @property
    def size(self) -> int:
        return len(self.knots) - 1

    def __call__(self, x: Tensor) -> Tensor:
        knots = torch.tensor(self.knots, dtype=x.dtype, device=x.device)
        since = (x[..., self.position, None] - (knots[1:] + knots[:-1]) / 2).relu()
        return (since / -self.memory).expm1() * (-self.memory * knots.diff().sqrt())


@dataclass(frozen=True)
class Shocks(Basis):
    """An effect of its own at each of `knots`, as for each date. It is straight between them."""

    position: int
    knots: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.knots)

    def __call__(self, x: Tensor) -> Tensor:
        k = self.knots
        knots = torch.tensor(
            (2 * k[0] - k[1], *k, 2 * k[-1] - k[-2]), dtype=x.dtype, device=x.device
        )
        return -_steps(x[..., self.position], knots).diff()


def _steps(time: Tensor, knots: Tensor) -> Tensor:
    """How much of each span between two knots has passed."""
    return ((time[..., None] - knots[:-1]) / knots.diff()).clamp(0, 1)


@dataclass(frozen=True)
class Months(Basis):
    """An indicator for each month of the calendar, from 1901 to 2099.

    Args:
        origin, unit: the input is (days since 1 January 2000 − origin)/unit.
    """

    position: int
    origin: float
    unit: float

    @property
    def size(self) -> int:
        return 12

    def __call__(self, x: Tensor) -> Tensor:
        # The margin keeps a local midnight in its day when the clocks change.
        day = (self.origin + self.unit * x[..., self.position, None] + 0.05) % _MONTH_STARTS[-1]
        passed = (day >= torch.tensor(_MONTH_STARTS[1:], dtype=x.dtype, device=x.device)).sum(
            -1, keepdim=True
        )
        return (passed % 12 == torch.arange(12, device=x.device)).to(x)


@dataclass(frozen=True)
class Term(Settings):
    """All products of one function from each of `bases`. With no bases it is the constant 1.

    Attributes:
        name: what the term is called in tables, such as "dose" or "curve(day):arm".
        scale: the typical size of its coefficients.
    """

    name: str
    bases: tuple[Basis, ...]
    scale: float

    @property
    def size(self) -> int:
        """How many coefficients the term has."""
        return math.prod(basis.size for basis in self.bases)


def design(terms: tuple[Term, ...], x: Tensor) -> Tensor:
    """The terms' functions side by side, (..., total size), at x of shape (..., d)."""
    values = {basis: basis(x) for basis in {basis for term in terms for basis in term.bases}}
    columns = []
    for term in terms:
        product, *others = [values[basis] for basis in term.bases] or [x.new_ones(*x.shape[:-1], 1)]
        for other in others:
            product = (product[..., :, None] * other[..., None, :]).flatten(-2)
        columns.append(product)
    return torch.cat(columns, -1)


def scales(terms: tuple[Term, ...]) -> list[float]:
    """The scale of each column of `design`."""
    return [term.scale for term in terms for _ in range(term.size)]
