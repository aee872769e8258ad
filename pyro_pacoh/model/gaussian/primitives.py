"""Pyro primitives by which a prior says how the site that it has just drawn enters f.

Each is plain arithmetic. A solver intercepts it, as Pyro's handlers do `pyro.sample`, and so learns
the structure of many tasks in one run. Code without them is solved just as exactly, by probing.
"""

from pyro.poutine.runtime import effectful
from torch import Tensor

from .functions import Layout, Remainder
from .processes import Process

# As a share of the targets' spread. Data without noise would otherwise have infinite evidence.
NOISE_FLOOR = 1e-4


@effectful(type="linear")
def linear(
    design: Tensor, weights: Tensor, shape: tuple[int, ...] = (), entries: Tensor | None = None
) -> Tensor:
    """The design, (..., m, r), times the weights, (..., *shape, r), of functions of this `shape`.

    Args:
        entries: the weights' positions in their site, if they are only part of it.
    """
    return design @ weights.mT if shape else (design @ weights[..., None])[..., 0]


@effectful(type="gaussian_process")
def gaussian_process(process: Process, whitened: Tensor, layout: Layout) -> Tensor:
    """mean + L·whitened, where L Lᵀ is the covariance."""
    return layout.outward(
        process.mean + (process.factored().features @ whitened[..., None])[..., 0]
    )


@effectful(type="remainder")
def remainder(added: Remainder, whitened: Tensor) -> Tensor:
    """The same for what pooled levels, missing inputs and single rows add to f."""
    return added.at(whitened)


@effectful(type="noise_level")
def noise_level(log_noise: Tensor, floor: Tensor | float = NOISE_FLOOR) -> Tensor:
    """A task's own factor of the noise: exp(log_noise), but no less than the `floor`."""
    return noise_variance(log_noise, floor).sqrt()


def noise_variance(log_noise: Tensor, floor: Tensor | float) -> Tensor:
    """The square of `noise_level`."""
    return (2 * log_noise).exp() + floor**2
