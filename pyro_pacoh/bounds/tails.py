"""What is known of a loss's tails, and the constants Ψ that follow from it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..settings import check_positive


class Tails(ABC):
    """Limits on ln E exp(t(E[X] − X)): for a point's loss, and for a task's expected loss."""

    @property
    def range(self) -> tuple[float, float]:
        """The least and the largest loss."""
        return -math.inf, math.inf

    @abstractmethod
    def within_tasks(self, t: np.ndarray) -> np.ndarray:
        """The limit for one point, divided by t. At t = β/m this is Ψ_I."""

    @abstractmethod
    def across_tasks(self, t: float) -> float:
        """The limit for one task, divided by t. At t = λ/n this is Ψ_II."""


@dataclass(frozen=True)
class Bounded(Tails):
    """A loss in [low, high]. By Hoeffding's lemma, Ψ_I + Ψ_II = (β/8m + λ/8n)(high − low)²."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        check_positive("high − low", self.high - self.low)

    @property
    def range(self) -> tuple[float, float]:
        return self.low, self.high

    def within_tasks(self, t: np.ndarray) -> np.ndarray:
        return t * (self.high - self.low) ** 2 / 8

    def across_tasks(self, t: float) -> float:
        return t * (self.high - self.low) ** 2 / 8

    def __str__(self) -> str:
        return f"The loss always lies in [{self.low:g}, {self.high:g}]."


@dataclass(frozen=True)
class SubGaussian(Tails):
    """A loss with Gaussian tails: Ψ_I + Ψ_II = β s_I²/2m + λ s_II²/2n.

    Args:
        within: s_I, which must hold for every hypothesis and task, not only on average.
        across: s_II, for a task's expected loss after adapting.
    """

    within: float
    across: float

    def __post_init__(self) -> None:
        check_positive("within", self.within)
        check_positive("across", self.across)

    def within_tasks(self, t: np.ndarray) -> np.ndarray:
        return t * self.within**2 / 2

    def across_tasks(self, t: float) -> float:
        return t * self.across**2 / 2

    def __str__(self) -> str:
        return f"The loss is {self!r} under every hypothesis and prior."


@dataclass(frozen=True)
class SubGamma(SubGaussian):
    """A loss with a gamma distribution's tails: each term is divided by 1 − c·t.

    Args:
        within_scale, across_scale: c_I and c_II. They need β < m/c_I and λ < n/c_II.
    """

    within_scale: float
    across_scale: float

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("within_scale", "across_scale"):
            if getattr(self, name) != 0:
                check_positive(name, getattr(self, name))

    def within_tasks(self, t: np.ndarray) -> np.ndarray:
        _check_reach(self.within_scale * t.max(), "beta below m/within_scale for every task")
        return super().within_tasks(t) / (1 - self.within_scale * t)

    def across_tasks(self, t: float) -> float:
        _check_reach(self.across_scale * t, "lam below n/across_scale")
        return super().across_tasks(t) / (1 - self.across_scale * t)


def check_tails(tails: object) -> None:
    """Refuse anything but constants for the loss."""
    if not isinstance(tails, Tails):
        raise InputError(
            f"tails must be Bounded(low, high), SubGaussian(...) or SubGamma(...), not {tails!r}."
        )


def _check_reach(share: float, cure: str) -> None:
    if share >= 1:
        raise InputError(
            f"A sub-gamma loss has no bound at this temperature, which is {share:.3g} times its "
            f"limit. Choose {cure}."
        )
