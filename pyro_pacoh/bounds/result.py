"""A bound as a sum of named terms, with the conditions under which it holds."""

import math
import numbers
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NO_SHIFT = (
    "The tasks are independent draws from the same population as later tasks. No bound holds "
    "under a shift between them."
)
# kl⁻¹ only approaches the largest loss, and a bound this close to it says nothing either.
_LEAST_GAIN = 0.005
_WIDTH = 96


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """With probability 1 − δ over the data, the expected loss is at most `bound`.

    Attributes:
        terms: the named parts that add up to the bound.
        settings: δ, and those of λ, β, n and m that apply.
        assumptions: what must be true and cannot be checked.
        trivial: an expected loss that can be promised with no data at all.
    """

    title: str
    terms: Mapping[str, float]
    settings: Mapping[str, float]
    assumptions: tuple[str, ...]
    trivial: float = math.inf

    @property
    def bound(self) -> float:
        """The sum of the terms."""
        return float(sum(self.terms.values()))

    @property
    def is_vacuous(self) -> bool:
        """Whether the bound promises no more than was known without data."""
        return self.bound >= self.trivial - _LEAST_GAIN * abs(min(self.trivial, 1.0))

    def __float__(self) -> float:
        return self.bound

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the terms as a staircase of bars that ends at the bound."""
        import matplotlib.pyplot as plt

        if not math.isfinite(self.bound):
            raise InputError("An infinite bound cannot be drawn. Print it to see which term it is.")
        ax = ax or plt.subplots(figsize=(6.4, 2.8), layout="constrained")[1]
        sizes = np.array([*self.terms.values(), self.bound])
        starts = np.append(sizes[:-1].cumsum() - sizes[:-1], 0.0)
        colours = ["C0"] * len(self.terms) + ["C1"]
        bars = ax.barh([*self.terms, "bound"], sizes, left=starts, color=colours)
        ax.bar_label(bars, [f"{size:.3f}" for size in sizes], padding=3)
        if math.isfinite(self.trivial):
            ax.axvline(self.trivial, color="grey", linestyle=":", label="vacuous from here")
            ax.legend(loc="upper right", frameon=False)
        ax.use_sticky_edges = False
        ax.margins(x=0.12)
        ax.invert_yaxis()
        ax.set(title=self.title, xlabel="expected loss")
        return ax

    def __repr__(self) -> str:
        settings = ", ".join(f"{name} = {value:.4g}" for name, value in self.settings.items())
        rows = [*self.terms.items(), ("total", self.bound)]
        lines = [f"{self.title} ({settings})", *(f"  {k:<22}{v:>9.4f}" for k, v in rows)]
        if self.is_vacuous:
            lines.append(f"This bound is vacuous: {self.trivial:.4g} can be promised with no data.")
        notes = (wrapped(note, "  - ", "    ") for note in self.assumptions)
        return "\n".join([*lines, "It assumes:", *notes])


def wrapped(text: str, first: str = "", later: str = "") -> str:
    """`text` in lines that fit a terminal."""
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=later)


def check_delta(delta: Any) -> None:
    """Refuse anything but a probability of failure."""
    if not isinstance(delta, numbers.Real) or not 0 < float(delta) < 1:
        raise InputError(
            f"delta is the chance that the bound fails, between 0 and 1, such as 0.05 for 95% "
            f"confidence, not {delta!r}."
        )


def mean_of(name: str, values: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """The mean of a number or of an array, all of whose entries must lie in [low, high]."""
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        array = np.empty(0)
    if not array.size or np.isnan(array).any():
        raise InputError(f"{name} must be a number or an array of numbers, with no NaN.")
    slack = 1e-9  # the rounding of an average
    if array.min() < low - slack or array.max() > high + slack:
        worst = array.min() if array.min() < low - slack else array.max()
        raise InputError(f"{name} must lie between {low:g} and {high:g}, but has {worst:g}.")
    return float(np.clip(array.mean(), low, high))
