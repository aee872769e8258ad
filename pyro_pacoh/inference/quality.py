"""Quick checks of a finished run. Each says what is wrong and what to try, or returns None."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import FitError
from .approximation import Approximation, constrain
from .corrected import MOST_MISFIT
from .laplace import gaussian_near
from .method import Schedule
from .nuts import NUTS
from .reference import importance_sample
from .target import Target

MOST_TO_WEIGH, MOST_TO_COMPARE = 30, 200  # unknowns

_FEWEST_STEPS = 10
_DRAWS = 4000
_FEWEST_EFFECTIVE, _EFFECTIVE_A_WALKER, _SEGMENTS = 40, 2.5, 24
_MOST_DIVERGING = 0.02
# In standard deviations. The first leaves room for noise, so that an error of 0.3 is not missed.
TOLERANCE, ROUGH_TOLERANCE = 0.23, 0.75
_USE_NUTS = 'Use method="nuts", or more steps.'


def caveat(
    chains: Sequence[Approximation], schedule: Schedule, compare: Callable[[], str | None]
) -> str | None:
    """The verdict on a run: by the method's own figures if it has any, or else by `compare`."""
    chain = chains[0]
    if chain.method.is_sampler:
        return unmixed(chains, schedule)
    if chain.method.stops_itself and not chain.method.has_converged(chain.state):
        return f"The fit has not converged in {chain.state.step:,} steps. Fit with more."
    return not_gaussian(chain) if "misfit" in chain.history else compare()


def diverged(share: float) -> str | None:
    """Too large a `share` of divergent transitions."""
    if share <= _MOST_DIVERGING:
        return None
    return (
        f"{share:.0%} of the sampler's transitions diverged, so it misses part of the posterior. "
        "Use NUTS(target_accept=0.95), or write scales in non-centred form."
    )


def unmixed(chains: Sequence[Approximation], schedule: Schedule) -> str | None:
    """Divergences, or walkers that disagree."""
    method, warm_up = chains[0].method, schedule.steps // 2
    diverging = np.mean([chain.history.get("diverging", [0.0])[-warm_up:] for chain in chains])
    if found := diverged(float(diverging)):
        return found
    walkers = method.walkers_for(schedule.steps) if isinstance(method, NUTS) else 1
    draws = torch.stack([chain.state.parameters for chain in chains]).cpu().double()
    count, effective = draws.shape[0] * draws.shape[1], 1.0
    if count >= 2 * _FEWEST_EFFECTIVE:
        if walkers > 1 and isinstance(method, NUTS):
            draws = draws[:, method.walkers_of(schedule.steps).argsort(stable=True)]
        segments = [
            each.mean(0)
            for run in draws
            for each in run.tensor_split(max(walkers, _SEGMENTS // len(draws)))
        ]
        ratios = draws.flatten(0, 1).var(0) / torch.stack(segments).var(0)
        effective = len(segments) * ratios.nan_to_num(0.0).min().item()
    if effective >= max(_FEWEST_EFFECTIVE, _EFFECTIVE_A_WALKER * walkers * len(chains)):
        return None
    worth = f", which are worth about {effective:.0f} independent ones" * (effective > 1)
    return (
        f"The sampler has not converged in {count:,} draws{worth}. Fit with more steps, such as "
        f"steps={max(4 * schedule.steps, 600)}."
    )


def not_gaussian(chain: Approximation) -> str | None:
    """Whether `CorrectedLaplace` had to correct so much that its result is in doubt."""
    if not (misfit := chain.history.get("misfit", [0.0])[-1]) > MOST_MISFIT:
        return None
    return (
        f"The posterior is far from Gaussian (misfit {misfit:.2g}), so this approximation is poor. "
        'Use method="nuts", or write scales in non-centred form.'
    )


def still_climbing(chain: Approximation, by_history: bool) -> str | None:
    """Whether the gradient kept its direction to the end, or the objective its rise."""
    steps, objective = chain.state.step, np.array(chain.history["objective"])
    is_climbing = steps < _FEWEST_STEPS or chain.method.drift(chain.state) > 0.25
    if by_history and not is_climbing:
        _, early, _, late = np.array_split(objective, 4)
        noise = np.diff(late).std() / math.sqrt(len(late))
        # Among draws from the posterior itself, the log density varies by √(D/2).
        harmless = 1 + math.sqrt(chain.centre.shape[-1] / 2)
        is_climbing = late.mean() - early.mean() > max(3 * noise, harmless)
    if not is_climbing:
        return None
    return f"The fit has not converged in {steps:,} steps. Fit with more, or leave out steps=."


class Error(NamedTuple):
    """How far a mean or a spread is off, in the posterior's standard deviations."""

    size: float
    words: str


def inaccurate(
    chains: Sequence[Approximation], target: Target, *, weigh: bool, means_only: bool = False
) -> str | None:
    """Compare the sites' means and spreads with a Gaussian at the mode, corrected if `weigh`."""
    first, share = chains[0], (_DRAWS if target.vectorize else _DRAWS // 4) // len(chains)
    z = torch.cat([chain.draw(share)[0] for chain in chains])
    u = (z - target.centre) / target.spread
    try:
        mode, root, _ = gaussian_near(target, u.mean(0, keepdim=True))
    except (FitError, torch.linalg.LinAlgError):
        return "The fit has not converged: the density breaks down near it. Lower learning_rate."
    tolerance = ROUGH_TOLERANCE if means_only or not weigh else TOLERANCE
    if weigh:
        points, weights = importance_sample(target, mode, root, u)
        if not (effective := 1 / weights.square().sum().item()) >= _FEWEST_EFFECTIVE:
            return (
                "The posterior is far from Gaussian, so the approximation by this method is "
                'probably poor. Compare with method="nuts", or write scales in non-centred form.'
            )
        tolerance += max(0.0, 2 / math.sqrt(effective) - 0.14)
    else:
        points = mode + torch.randn(_DRAWS // 4, target.size).to(mode) @ root
        weights = torch.full((len(points),), 1 / len(points), dtype=torch.float64)
    drawn, wanted = (
        constrain(first.model, each, first.vectorize) for each in (z, target.unstandardise(points))
    )
    errors = [
        error
        for name in drawn
        for error in _errors(name, drawn[name], wanted[name], weights, means_only)
    ]
    worst = max(errors, default=Error(0.0, ""))
    if worst.size <= tolerance:
        return None
    verdict = "has not converged" if means_only else "is a poor approximation"
    return f"The fit by {type(first.method).__name__} {verdict}: {worst.words}. {_USE_NUTS}"


def _errors(
    name: str, drawn: Tensor, wanted: Tensor, weights: Tensor, means_only: bool
) -> list[Error]:
    drawn, wanted = (each.reshape(len(each), -1).cpu().double() for each in (drawn, wanted))
    mean = weights @ wanted
    spread = (weights @ (wanted - mean).square()).sqrt()
    varies = spread > 1e-6 * mean.abs()  # not so the diagonal of a correlation matrix
    if not varies.any():
        return []
    drawn, mean, spread = drawn[:, varies], mean[varies], spread[varies]
    shift = ((drawn.mean(0) - mean) / spread).abs().max().item()
    found = [Error(shift, f"{name!r} is {shift:.2g} standard deviations from its posterior mean")]
    if len(drawn) > 1 and not means_only:
        ratios = drawn.std(0) / spread
        ratio = ratios[(ratios - 1).abs().argmax()].item()
        words = f"the spread of {name!r} is about {ratio:.0%} of the posterior's"
        found.append(Error(abs(ratio - 1), words))
    return found
