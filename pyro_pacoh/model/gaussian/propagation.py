"""Expectation propagation (Minka, 2001), for targets that only bound f from one side.

A variational Gaussian keeps away from such a bound, and so is far too narrow when all of a context
is censored. Matching the moments of each target's tilted distribution keeps the width.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...likelihoods.quadrature import sinh_grid
from .functions import Functions
from .natural_gradient import Factors, ascend
from .processes import LowRank
from .targets import Targets

_ROUNDS = 20
_REACH = 8.0  # standard deviations of the cavity
_LEAST_SHARE = 1e-6
_MOVES = (1.0, 0.7, 0.4, 0.2) * 6  # the share of a draw that each Metropolis step renews


def propagated(
    functions: Functions, targets: Targets, observed: Tensor, precision: Tensor
) -> tuple[Tensor, Tensor]:
    """These Gaussian observations and precisions, with better ones for the censored targets."""
    censored = (targets.values["censored"] != 0) & (targets.powers > 0)

    def log_likelihood(f: Tensor) -> Tensor:
        return targets.powers * targets.likelihood.log_prob(targets.values, f, targets.y)

    def observations(factors: Factors) -> tuple[Tensor, Tensor]:
        centre = factors.shift / factors.precision
        return centre.where(censored, observed), factors.precision.where(censored, precision)

    def assess(factors: Factors) -> tuple[Factors, None]:
        _, mean, variance = functions.fitted(*observations(factors))
        return _matched(log_likelihood, factors, mean, variance), None

    return observations(ascend(assess, Factors(precision * observed, precision), _ROUNDS))


def censored_draws(
    process: LowRank, targets: Targets, observed: Tensor, precision: Tensor, count: int
) -> Tensor:
    """Posterior draws of one function's weights, (count, B, rank), from `propagated`'s result.

    No Gaussian has the long tail on the open side of a bound, so Metropolis steps follow. Their
    proposals keep the posterior given the other rows, and the censored rows alone judge them.
    """
    censored = (targets.values["censored"] != 0) & (targets.powers > 0)
    spread = observed.new_ones(count, len(observed))

    def log_likelihood(u: Tensor) -> Tensor:
        f = process.mean + (process.features @ u.movedim(0, -1)).movedim(-1, 0)
        terms = targets.powers * targets.likelihood.log_prob(targets.values, f, targets.y)
        return terms.where(censored, 0).sum(-1, keepdim=True)

    def noise(shape: tuple[int, ...], like: Tensor) -> Tensor:  # doubles take five times as long
        return torch.randn(shape, dtype=torch.float32, device=like.device).to(like)

    given_others = partial(process.draw_weights, observed, precision * ~censored, None, noise=noise)
    u, centre = process.draw_weights(observed, precision, None, spread), given_others(0 * spread)
    current = log_likelihood(u)
    for move in _MOVES:
        trial = given_others(move * spread) + (1 - move**2) ** 0.5 * (u - centre)
        reached = log_likelihood(trial)
        is_taken = torch.rand_like(reached).log() < reached - current
        u, current = trial.where(is_taken, u), reached.where(is_taken, current)
    return u


def _matched(
    log_likelihood: Callable[[Tensor], Tensor], factors: Factors, mean: Tensor, variance: Tensor
) -> Factors:
    """The factors that give q the mean and the variance of each cavity times its likelihood.

    Args:
        factors, mean, variance: the present factors, and the marginals of q that they give.
    """
    cavity = (1 / variance - factors.precision).maximum(_LEAST_SHARE / variance)
    pull = factors.precision * mean - factors.shift  # the cavity's log slope at the mean
    reach = _REACH * cavity.rsqrt()
    offsets, spacing = sinh_grid(torch.zeros_like(mean), variance.sqrt(), -reach, reach)
    log_cavity = offsets * (pull - cavity * offsets / 2)
    weights = (spacing + log_cavity + log_likelihood(mean + offsets)).softmax(0)
    moved = (weights * offsets).sum(0)
    spread = (weights * (offsets - moved).square()).sum(0).maximum(_LEAST_SHARE * variance)
    precision = (1 / spread - cavity).maximum(_LEAST_SHARE * cavity)
    return Factors(precision * mean + (cavity + precision) * moved - pull, precision)
