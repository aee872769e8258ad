"""Kernels of a `GP`. Combine them with `+` and `*`, or subclass `Kernel` for one of your own.

A length or an amplitude is in standardised units, and is the median of a log-normal hyper-prior.
`spread` is the sd of its logarithm; `spread=0` fixes it.

>>> kernel = Periodic(period=0.5) * Matern() + Learned(Linear(), features=3)
>>> kernel
Periodic(period=0.5, ...) * Matern(...) + Learned(kernel=Linear(...), features=3, ...)
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ..errors import InputError
from ..model.gaussian.semiseparable import Generators
from ..parts import Points, Sizes, Tree, check_part, check_scales, merged, numbered
from ..settings import Settings, check_count
from .networks import Head, Network

__all__ = [
    "Columns",
    "Constant",
    "Featured",
    "Kernel",
    "Learned",
    "Linear",
    "Matern",
    "Modulated",
    "Network",
    "Periodic",
    "Points",
    "Sizes",
    "SquaredExponential",
    "Warped",
]

T = TypeVar("T")


class Kernel(Settings, ABC):
    """How a task's function varies about the mean, with hyper-parameters that all tasks share."""

    @property
    def name(self) -> str:
        """What the sites of this kernel are called within a sum or a product."""
        return type(self).__name__.lower()

    def hyper_prior(self, sizes: Sizes) -> Tree:
        """A distribution, or a fixed tensor, for each hyper-parameter by name."""
        return {}

    @abstractmethod
    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        """The covariances, (..., n, m), between `a.x` (..., n, d) and `b.x` (..., m, d)."""

    def generators(self, values: Tree, points: Points) -> Generators | None:
        """The same covariances in a form that makes long tasks linear in time, if there is one."""
        return None

    is_common: ClassVar[bool] = False  # all tasks have one and the same draw of this term

    def common_terms(self, values: Tree) -> list[tuple["Kernel", Tree]]:
        """Those of its summands that are common to all tasks, each with its values."""
        return [(self, values)] * self.is_common

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).keys() & {"__call__", "correlation"} and "generators" not in vars(cls):
            cls.generators = Kernel.generators  # type: ignore[method-assign]  # of another kernel

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum.of(self, other)

    def __mul__(self, other: "Kernel") -> "Kernel":
        return Product.of(self, other)


def both(function: Callable[[Points], T], a: Points, b: Points) -> tuple[T, T]:
    """`function` of both sets of points, which in training are one and the same."""
    first = function(a)
    return first, first if b is a else function(b)


class Featured(Kernel):
    """Φ(x)·Φ(x′): each task has its own standard normal weight for each of some features Φ."""

    @abstractmethod
    def features(self, values: Tree, points: Points) -> Tensor:
        """Φ, of shape (..., n, rank)."""

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        u, v = both(partial(self.features, values), a, b)
        return u @ v.mT

    def generators(self, values: Tree, points: Points) -> Generators | None:
        return Generators.of_features(self.features(values, points))


@dataclass(frozen=True, kw_only=True)
class _Stationary(Kernel):
    lengthscale: float | None = None
    amplitude: float = 0.35
    spread: float = 1.0
    per_input: bool = True

    def __post_init__(self) -> None:
        check_scales(self, "lengthscale", "amplitude")

    @abstractmethod
    def correlation(self, squares: Tensor) -> Tensor:
        """The correlation at these squared distances."""

    def hyper_prior(self, sizes: Sizes) -> Tree:
        median, shape = (
            self.lengthscale or max(sizes.inputs, 1) ** 0.5,
            [sizes.inputs] * self.per_input,
        )
        return {
            "lengthscale": sizes.positive(median, self.spread, *shape),
            "amplitude": sizes.positive(self.amplitude, self.spread),
        }

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        u, v = both(lambda points: points.x / values["lengthscale"], a, b)
        left = u.square().sum(-1, keepdim=True)
        right = left if v is u else v.square().sum(-1, keepdim=True)
        squares = torch.sub(left + right.mT, u @ v.mT, alpha=2).clamp(min=1e-30)
        return values["amplitude"].square() * self.correlation(squares)


@dataclass(frozen=True, kw_only=True)
class SquaredExponential(_Stationary):
    """amplitude² exp(−r²/2) with r = ‖(x − x′)/lengthscale‖: very smooth functions.

    The lengthscale is √d by default, and each input has its own unless `per_input` is false.
    """

    @property
    def name(self) -> str:
        return "se"

    def correlation(self, squares: Tensor) -> Tensor:
        return (-0.5 * squares).exp()


@dataclass(frozen=True)
class Matern(_Stationary):
    """Rougher functions: `smoothness` ν is 0.5 (like a random walk), 1.5 or 2.5.

    The other arguments are those of `SquaredExponential`.
    """

    smoothness: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smoothness not in (0.5, 1.5, 2.5):
            raise InputError(f"smoothness must be 0.5, 1.5 or 2.5, not {self.smoothness!r}.")

    def correlation(self, squares: Tensor) -> Tensor:
        r = (2 * self.smoothness * squares).sqrt()
        decay = (-r).exp()
        if self.smoothness == 0.5:
            return decay
        return decay * (1 + r if self.smoothness == 1.5 else 1 + r + r.square() / 3)

    def generators(self, values: Tree, points: Points) -> Generators | None:
        if points.x.shape[-1] != 1 or self.smoothness == 2.5:
            return None
        rate = math.sqrt(2 * self.smoothness) / values["lengthscale"].reshape(())
        found = Generators.of_matern(points.x[..., 0], rate, self.smoothness == 1.5)
        return found.scaled(values["amplitude"])


@dataclass(frozen=True)
class Periodic(Kernel):
    """amplitude² exp(−2 Σ_j sin²(π (x_j − x′_j)/period) / lengthscale²).

    The evidence has many modes in the period, so its spread is a tenth of the others'.
    """

    period: float = 1.0
    lengthscale: float = 1.0
    amplitude: float = 0.35
    spread: float = 1.0

    def __post_init__(self) -> None:
        check_scales(self, "period", "lengthscale", "amplitude")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {
            "period": sizes.positive(self.period, self.spread / 10),
            "lengthscale": sizes.positive(self.lengthscale, self.spread),
            "amplitude": sizes.positive(self.amplitude, self.spread),
        }

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        def on_circle(points: Points) -> Tensor:
            angle = 2 * math.pi * points.x / values["period"]
            return torch.cat([angle.cos(), angle.sin()], -1)

        u, v = both(on_circle, a, b)
        exponent = (u @ v.mT - a.x.shape[-1]) / values["lengthscale"].square()
        return values["amplitude"].square() * exponent.exp()


@dataclass(frozen=True)
class Linear(Featured):
    """s₀² + Σ_j s_j² x_j x′_j: each task has an intercept and slopes of its own.

    s₀ has the median `amplitude`, and each s_j that over √d.
    """

    amplitude: float = 0.35
    spread: float = 1.0
    intercept: bool = True

    def __post_init__(self) -> None:
        check_scales(self, "amplitude")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        slopes = [self.amplitude / max(sizes.inputs, 1) ** 0.5] * sizes.inputs
        medians = [self.amplitude] * self.intercept + slopes
        return {"amplitude": sizes.positive(medians, self.spread, len(medians))}

    def features(self, values: Tree, points: Points) -> Tensor:
        return (points.with_intercept() if self.intercept else points.x) * values["amplitude"]


@dataclass(frozen=True)
class Constant(Featured):
    """amplitude²: each task has a level of its own."""

    amplitude: float = 0.35
    spread: float = 1.0

    def __post_init__(self) -> None:
        check_scales(self, "amplitude")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"amplitude": sizes.positive(self.amplitude, self.spread)}

    def features(self, values: Tree, points: Points) -> Tensor:
        return values["amplitude"].expand(*points.x.shape[:-1], 1)


@dataclass(frozen=True)
class _Wrapper(Kernel):
    """a(x) · kernel(g(x), g(x′)) · a(x′), for other `inputs` g and any `amplitude` a."""

    kernel: Kernel

    def __post_init__(self) -> None:
        check_part("kernel", self.kernel, Kernel, "kernels.Matern()")

    @property
    def name(self) -> str:
        return self.kernel.name

    def inputs(self, values: Tree, points: Points) -> Tensor:
        return points.x

    def amplitude(self, values: Tree, points: Points) -> Tensor | None:
        return None

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        matrix = self.kernel(values, *both(lambda p: p._replace(x=self.inputs(values, p)), a, b))
        u, v = both(partial(self.amplitude, values), a, b)
        return matrix if u is None or v is None else u[..., None] * v[..., None, :] * matrix

    def generators(self, values: Tree, points: Points) -> Generators | None:
        x = self.inputs(values, points)
        found = self.kernel.generators(values, points._replace(x=x))
        if found and x is not points.x:
            found = found._replace(position=None)  # it counted other inputs
        amplitude = self.amplitude(values, points)
        return found if found is None or amplitude is None else found.scaled(amplitude)


@dataclass(frozen=True)
class Columns(_Wrapper):
    """`kernel` on the inputs at these positions only, counted in `schema.feature_names`."""

    positions: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.positions, tuple | list | range):
            raise InputError(f"positions must be a list, such as [0, 2], not {self.positions!r}.")
        object.__setattr__(self, "positions", tuple(self.positions))

    def hyper_prior(self, sizes: Sizes) -> Tree:
        if not self.positions or not set(self.positions) <= set(range(sizes.inputs)):
            raise InputError(
                f"There are {sizes.inputs} inputs, so positions must list some of 0 to "
                f"{sizes.inputs - 1}, not {self.positions!r}."
            )
        return self.kernel.hyper_prior(sizes.with_inputs(len(self.positions)))

    def inputs(self, values: Tree, points: Points) -> Tensor:
        return points.x[..., list(self.positions)]


@dataclass(frozen=True)
class Learned(_Wrapper):
    """`kernel` on some learned `features` ψ(x) in place of x: a deep kernel.

    ψ is of about this `scale`, and reads the shared network unless it has a `network` of its own.
    """

    features: int = 2
    scale: float = 1.0
    network: Network | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("features", self.features)
        check_scales(self, "scale")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        own = {"feature_weights": Head(self.features, self.scale, self.network).hyper_prior(sizes)}
        return merged(self.kernel.hyper_prior(sizes.with_inputs(self.features)), own)

    def inputs(self, values: Tree, points: Points) -> Tensor:
        return Head(self.features, self.scale, self.network)(values["feature_weights"], points)


@dataclass(frozen=True)
class Warped(_Wrapper):
    """`kernel` on x + ψ(x), for a learned ψ of about this `scale`: a lengthscale that varies."""

    scale: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(self, "scale")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        own = {"warp_weights": Head(sizes.inputs, self.scale).hyper_prior(sizes)}
        return merged(self.kernel.hyper_prior(sizes), own)

    def inputs(self, values: Tree, points: Points) -> Tensor:
        return points.x + points.features @ values["warp_weights"]


@dataclass(frozen=True)
class Modulated(_Wrapper):
    """exp ψ(x) · `kernel` · exp ψ(x′), for a learned ψ: an amplitude that varies."""

    scale: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(self, "scale")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        own = {"amplitude_weights": Head(1, self.scale).hyper_prior(sizes)}
        return merged(self.kernel.hyper_prior(sizes), own)

    def amplitude(self, values: Tree, points: Points) -> Tensor:
        return (points.features @ values["amplitude_weights"]).exp()[..., 0]


@dataclass(frozen=True, repr=False)
class _Combination(Kernel):
    terms: tuple[Kernel, ...]

    _combine: ClassVar[Callable[[Tensor, Tensor], Tensor]]

    @classmethod
    def of(cls, first: Kernel, second: Kernel) -> Kernel:
        check_part("A term of a kernel", second, Kernel, "kernels.Constant()")
        terms = (each.terms if isinstance(each, cls) else (each,) for each in (first, second))
        return cls(sum(terms, ()))

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {name: term.hyper_prior(sizes) for name, term in self._named()}

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        matrices = (term(values[name], a, b) for name, term in self._named())
        return reduce(type(self)._combine, matrices)

    def _named(self) -> list[tuple[str, Kernel]]:
        return list(zip(numbered(term.name for term in self.terms), self.terms, strict=True))


class Sum(_Combination):
    """What `+` makes."""

    _combine = torch.add

    def common_terms(self, values: Tree) -> list[tuple[Kernel, Tree]]:
        return [each for name, term in self._named() for each in term.common_terms(values[name])]

    def generators(self, values: Tree, points: Points) -> Generators | None:
        return Generators.of_sum([t.generators(values[name], points) for name, t in self._named()])

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


class Product(_Combination):
    """What `*` makes."""

    _combine = torch.mul

    def __repr__(self) -> str:
        return " * ".join(f"({t!r})" if isinstance(t, Sum) else repr(t) for t in self.terms)
