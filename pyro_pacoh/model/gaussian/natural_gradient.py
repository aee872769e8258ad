"""Natural-gradient ascent of a variational bound, where q is a prior times Gaussian factors.

Each target has the factor exp(shift·f − precision·f²/2). A step moves it towards the factor that
has the slope and the curvature of the target's expected log likelihood under q.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# A fit tolerates a slightly loose bound; a prediction has only one try.
ROUNDS_TO_PREDICT = 40
_LONGEST_STEP = 0.7  # a full step can oscillate


class Factors(NamedTuple):
    """The natural parameters of the factors. The leading axes are independent problems."""

    shift: Tensor
    precision: Tensor

    def towards(self, other: "Factors", length: Tensor | float) -> "Factors":
        """A step of this length, which may differ between the problems."""
        pairs = zip(self, other, strict=True)
        if not isinstance(length, Tensor):
            return Factors(*(torch.lerp(a, b, length) for a, b in pairs))
        return Factors(*(a + _like(length.to(a.dtype), a) * (b - a) for a, b in pairs))

    def where(self, chosen: Tensor, other: "Factors") -> "Factors":
        """These factors for the `chosen` problems, and the `other` for the rest."""
        return Factors(
            *(torch.where(_like(chosen, a), a, b) for a, b in zip(self, other, strict=True))
        )


# Maps factors to the factors that a full step would reach, and to each problem's bound.
Assess = Callable[[Factors], tuple[Factors, Tensor | None]]


def ascend(assess: Assess, factors: Factors, rounds: int, tolerance: float = 0.0) -> Factors:
    """The factors after at most `rounds` steps.

    A step that lowers a problem's bound is taken back and shortened. If `assess` gives no bound,
    every step is taken. A problem ends when a step of full length would gain less than `tolerance`
    nats, which must be 0 under `vmap`. No problem's result depends on its neighbours.
    """
    wanted, bound = assess(factors)
    if bound is None:
        for _ in range(rounds - 1):
            factors = factors.towards(wanted, _LONGEST_STEP)
            wanted, _ = assess(factors)
        return factors.towards(wanted, _LONGEST_STEP)

    bound = bound.nan_to_num(-torch.inf, neginf=-torch.inf)
    length = torch.full_like(bound, _LONGEST_STEP)
    active = torch.ones_like(bound, dtype=torch.bool)
    for _ in range(rounds):
        trial = factors.towards(wanted, length)
        next_wanted, reached = assess(trial)
        assert reached is not None
        gain = reached - bound
        better = active & (gain > 0)
        factors, wanted = trial.where(better, factors), next_wanted.where(better, wanted)
        bound = reached.where(better, bound)
        active = active & ~(gain.abs() < tolerance * length) & (length > 1e-9)
        length = torch.where(better, 1.5 * length, length / 2.5).clamp(max=_LONGEST_STEP)
        if tolerance and not active.any():
            break
    return factors


def _like(values: Tensor, other: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (other.dim() - values.dim())).to(other.device)
