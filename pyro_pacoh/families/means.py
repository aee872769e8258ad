"""Mean functions of a `GP`. Add them with `+`, or subclass `Mean` for one of your own.

>>> Linear() + Learned(scale=1.0)
Linear(scale=1.0) + Learned(scale=1.0, network=None)
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from ..parts import Points, Sizes, Tree, check_part, check_scales, numbered
from ..settings import Settings
from .networks import Head, Network

__all__ = ["Constant", "Learned", "Linear", "Mean", "Zero"]


class Mean(Settings, ABC):
    """A function of the standardised inputs, with hyper-parameters that all tasks share."""

    def hyper_prior(self, sizes: Sizes) -> Tree:
        """A distribution, or a fixed tensor, for each hyper-parameter by name."""
        return {}

    @abstractmethod
    def __call__(self, values: Tree, points: Points) -> Tensor:
        """The mean, (..., m), at `points.x` of shape (..., m, d)."""

    def __add__(self, other: "Mean") -> "Mean":
        check_part("A term of a mean", other, Mean, "means.Constant()")
        terms = (each.terms if isinstance(each, Sum) else (each,) for each in (self, other))
        return Sum(sum(terms, ()))


@dataclass(frozen=True)
class Zero(Mean):
    """Zero, which is the training targets' average, since they are standardised."""

    def __call__(self, values: Tree, points: Points) -> Tensor:
        return points.x.new_zeros(points.x.shape[:-1])


@dataclass(frozen=True)
class Constant(Mean):
    """One value everywhere, with the hyper-prior N(0, scale²)."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        check_scales(self, "scale")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"value": sizes.normal(0.0, self.scale)}

    def __call__(self, values: Tree, points: Points) -> Tensor:
        return values["value"].expand(points.x.shape[:-1])


@dataclass(frozen=True)
class Linear(Mean):
    """An intercept, then a slope for each input, each with the hyper-prior N(0, scale²)."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        check_scales(self, "scale")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"coefficients": sizes.normal(0.0, self.scale, 1 + sizes.inputs)}

    def __call__(self, values: Tree, points: Points) -> Tensor:
        return points.with_intercept() @ values["coefficients"]


@dataclass(frozen=True)
class Learned(Mean):
    """A network's output, of about this `scale` under the hyper-prior.

    It reads the GP's shared network, unless it has a `network` of its own.
    """

    scale: float = 3.0
    network: Network | None = None

    def __post_init__(self) -> None:
        check_scales(self, "scale")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"weights": Head(1, self.scale, self.network).hyper_prior(sizes)}

    def __call__(self, values: Tree, points: Points) -> Tensor:
        return Head(1, self.scale, self.network)(values["weights"], points).squeeze(-1)


@dataclass(frozen=True, repr=False)
class Sum(Mean):
    """What `+` makes."""

    terms: tuple[Mean, ...]

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {name: term.hyper_prior(sizes) for name, term in self._named()}

    def __call__(self, values: Tree, points: Points) -> Tensor:
        return reduce(torch.add, (term(values[name], points) for name, term in self._named()))

    def _named(self) -> list[tuple[str, Mean]]:
        names = numbered(type(term).__name__.lower() for term in self.terms)
        return list(zip(names, self.terms, strict=True))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))
