"""The small tanh networks behind learned means and kernels."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..errors import InputError
from ..parts import Points, Sizes, around, check_scales
from ..settings import Settings, check_count

_DEEP_WEIGHTS, _DEEP_BIASES = 1.5, 0.5


class NeedsNetworkError(InputError):
    """A part reads the shared network. A GP has one only if some part does."""


@dataclass(frozen=True)
class Network(Settings):
    """Hidden tanh layers, whose weights and biases are one hyper-parameter: a flat vector.

    Args:
        hidden: the widths of the layers.
        sharpness: the hyper-prior's sd of a first-layer unit's slope and bias. Larger values
            allow finer detail. The sds of all weights shrink with the root of the fan-in.
        spherical: one sd for every weight and bias instead, as in the papers.
    """

    hidden: tuple[int, ...] = (16, 16)
    sharpness: float = 3.0
    spherical: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list) or not self.hidden:
            raise InputError(f"hidden must list the widths, such as (16, 16), not {self.hidden!r}.")
        object.__setattr__(self, "hidden", tuple(self.hidden))
        for width in self.hidden:
            check_count("A width in hidden", width)
        check_scales(self, "sharpness", "spherical")

    def hyper_prior(
        self, sizes: Sizes, outputs: int = 0, scale: float = 1.0
    ) -> Distribution | Tensor:
        """The weights' distribution; with `outputs`, also those of a linear layer of `scale`."""
        spreads = [(self.sharpness,) * 2, *[(_DEEP_WEIGHTS, _DEEP_BIASES)] * (len(self.hidden) - 1)]
        sds = []
        for (fan_in, fan_out), (weight, bias) in zip(
            self._shapes(sizes.inputs, outputs), [*spreads, (scale, scale)], strict=False
        ):
            sds += [weight / max(fan_in, 1) ** 0.5] * (fan_in * fan_out) + [bias] * fan_out
        scales = torch.tensor(sds, dtype=sizes.like["dtype"], device="cpu")
        return sizes.normal(0.0, self.spherical or scales, len(sds))

    def __call__(self, weights: Tensor, x: Tensor, outputs: int = 0) -> Tensor:
        """The last hidden layer at x of shape (..., d), or the linear layer after it."""
        shapes = self._shapes(x.shape[-1], outputs)
        pieces = weights.split([size for a, b in shapes for size in (a * b, b)])
        for layer, shape in enumerate(shapes):
            x = x @ pieces[2 * layer].view(shape) + pieces[2 * layer + 1]
            x = x.tanh() if layer < len(self.hidden) else x
        return x

    def alternatives(self) -> list["Network"]:
        """The same layers under a narrower and a wider hyper-prior."""
        if self.spherical:
            return [replace(self, spherical=scale) for scale in around(self.spherical)]
        return [replace(self, sharpness=scale) for scale in around(self.sharpness)]

    def _shapes(self, inputs: int, outputs: int) -> list[tuple[int, int]]:
        return list(pairwise([inputs, *self.hidden, *[outputs] * bool(outputs)]))


@dataclass(frozen=True)
class Head:
    """Learned functions of the inputs: a linear layer on the shared network, or a `network`."""

    outputs: int
    scale: float
    network: Network | None = None

    def hyper_prior(self, sizes: Sizes) -> Distribution | Tensor:
        if self.network:
            return self.network.hyper_prior(sizes, self.outputs, self.scale)
        if not sizes.features:
            raise NeedsNetworkError(
                "A learned part reads the GP's shared network, but that is None. Pass "
                "network=kernels.Network() to the GP or to the part."
            )
        return sizes.normal(0.0, self.scale / sizes.features**0.5, sizes.features, self.outputs)

    def __call__(self, weights: Tensor, points: Points) -> Tensor:
        """The functions' values, (..., m, outputs)."""
        if self.network:
            return self.network(weights, points.x, self.outputs)
        return points.features @ weights
