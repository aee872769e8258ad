"""What means, kernels and likelihoods share: how they declare hyper-parameters and read inputs.

A part declares a tree, a nested dict whose leaves are hyper-priors or fixed tensors. The model
makes a Pyro site of each hyper-prior, named by its path, and hands the part a tree of values.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .errors import InputError, ModelError
from .runtime import distributions
from .settings import check_part as check_part
from .settings import check_positive

Tree = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    """What a part needs to know in order to declare its hyper-priors.

    Attributes:
        inputs: the width of `Points.x`.
    """

    inputs: int
    features: int  # the width of `Points.features`
    like: Mapping[str, Any]  # the dtype and device, as keywords for new tensors

    def normal(self, loc: float, scale: float | Tensor, *shape: int) -> Distribution | Tensor:
        """A normal hyper-prior of this shape. A scale of 0 fixes the value."""
        centre = torch.full(shape, loc, **self.like)
        if not centre.numel() or not torch.as_tensor(scale).any():
            return centre
        return dist.Normal(centre, torch.as_tensor(scale, **self.like))

    def positive(
        self, median: float | list[float], spread: float, *shape: int
    ) -> Distribution | Tensor:
        """A log-normal hyper-prior, whose logarithm has the sd `spread`. 0 fixes the value."""
        centre = torch.tensor(median, **self.like).expand(shape)
        return dist.LogNormal(centre.log(), spread) if spread else centre

    def with_inputs(self, inputs: int) -> Self:
        """The sizes seen by a part that is handed other inputs."""
        return replace(self, inputs=inputs)


class Points(NamedTuple):
    """Standardised inputs (..., m, d), and the shared network's features of them (..., m, H)."""

    x: Tensor
    features: Tensor

    def singly(self) -> "Points":
        """Each point as a set of its own, which turns a kernel's matrix into its diagonal."""
        return Points(self.x[..., None, :], self.features[..., None, :])

    def with_intercept(self) -> Tensor:
        """The inputs after a column of ones."""
        return torch.nn.functional.pad(self.x, (1, 0), value=1.0)


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def filled(tree: Tree, values: Mapping[str, Tensor], prefix: str = "") -> Tree:
    """`tree` with each leaf replaced by the value at its path, if there is one."""
    return {
        key: filled(value, values, f"{prefix}{key}.")
        if isinstance(value, dict)
        else values.get(prefix + key, value)
        for key, value in tree.items()
    }


def merged(inner: Tree, own: Tree) -> Tree:
    """A wrapped part's tree and its wrapper's, side by side, which keeps the paths short."""
    if shared := inner.keys() & own.keys():
        raise ModelError(
            f"A kernel and the one around it both declare {min(shared)!r}. Wrap it only once."
        )
    return inner | own


def numbered(names: Iterable[str]) -> list[str]:
    """The names, with a number after those that are repeated.

    >>> numbered(["se", "linear", "se"])
    ['se', 'linear', 'se2']
    """
    given = list(names)
    repeats = (given[: i + 1].count(name) for i, name in enumerate(given))
    return [name + str(n) * (n > 1) for name, n in zip(given, repeats, strict=True)]


def describe(leaf: Distribution | Tensor) -> str:
    """A hyper-prior, or a fixed value, in a few words."""
    if isinstance(leaf, Tensor):
        return f"fixed at {_span(leaf)}"
    fn: Any = distributions.base(leaf)
    count = distributions.shape(leaf).numel()
    times = f" × {count}" * (count > 1)
    if isinstance(fn, dist.LogNormal):
        return f"LogNormal(median {_span(fn.loc.exp())}, spread {_span(fn.scale)}){times}"
    if isinstance(fn, dist.Normal):
        return f"Normal({_span(fn.loc)}, {_span(fn.scale)}){times}"
    return type(fn).__name__ + times


def _span(values: Tensor) -> str:
    return " to ".join(dict.fromkeys(f"{end.item():.3g}" for end in values.aminmax()))


def around(scale: float) -> list[float]:
    """A smaller and a larger scale, for `tune` to try."""
    return [scale * 0.6, scale * 1.5]


def check_scales(part: Any, *names: str) -> None:
    """Refuse a part whose named fields are not positive (or None), or whose spread is negative."""
    for name in names:
        if getattr(part, name) is not None:
            check_positive(name, getattr(part, name))
    spread = getattr(part, "spread", 0)
    if not isinstance(spread, int | float) or not 0 <= spread < math.inf:
        raise InputError(f"spread must be positive, or 0 to fix the values, not {spread!r}.")
