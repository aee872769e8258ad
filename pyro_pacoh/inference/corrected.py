"""Laplace's Gaussian, corrected for the posterior's skew and tails."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..runtime.isolation import seeded
from .laplace import Gaussian, GaussianMethod, Laplace, balanced_noise
from .method import Schedule, State, Statistics
from .target import Target

MOST_MISFIT = 0.45

_STEPS_TO_THE_MODE, _MOST_ROUNDS = 150, 10
_POINTS_A_ROUND, _MOST_PAIRS = 2**16, 128
_SETTLED = 0.15  # a round's largest move of any mean, in standard deviations; half that of a spread
_PRECISION_FACTORS = (0.5, 8.0)  # the least and the most in one round
_NEARLY_GAUSSIAN, _HOPELESS = 0.1, 100.0  # misfits
_ENTROPY = math.log(2 * math.pi * math.e) / 2


@dataclass(frozen=True)
class CorrectedLaplace(GaussianMethod):
    """A full-rank Gaussian with about the posterior's mean and covariance, in unconstrained space.

    It starts as `Laplace` does. A few natural-gradient steps then lead to the highest ELBO: each
    takes the scores at 2D or more draws, and makes their least-squares line the Gaussian's own.
    That Gaussian is too narrow, to second order by the covariance of the line's residuals, which is
    therefore added. The largest share that a coordinate's variance gains so is the history's
    "misfit". Unlike importance weights, it can judge a fit of hundreds of unknowns. Above 0.45 the
    second order no longer holds, as for a spread that may be zero, and nothing is added.
    """

    name = "corrected_laplace"

    def has_converged(self, state: State) -> bool:
        return state.tuning is not None and state.tuning.numel() > 0 and not state.tuning.any()

    def iterate(
        self, target: Target, schedule: Schedule, state: State, seed: int | None = None
    ) -> Iterator[tuple[State, Statistics]]:
        """After Laplace's steps, `tuning` counts the rounds that are left."""
        if state.tuning is None:
            first = replace(schedule, steps=min(schedule.steps, _STEPS_TO_THE_MODE))
            for state, statistics in Laplace().iterate(target, first, state):  # noqa: B020
                yield state, statistics
        pairs = max(target.size + 2, min(_MOST_PAIRS, _POINTS_A_ROUND // (2 * target.points)))
        with seeded(0):  # the same noise in each round, so that they can settle
            noise = balanced_noise(2 * pairs, target.size, state.parameters)
        left = _MOST_ROUNDS if state.tuning is None else int(state.tuning.sum()) or _MOST_ROUNDS
        while state.step < schedule.steps and not self.has_converged(state):
            gaussian, widened, move, statistics = _round(target, state.parameters, noise)
            left = left - 1 if move > _SETTLED else 0
            state = state._replace(
                parameters=(gaussian if left else widened).parameters,
                step=state.step + 1,
                tuning=noise.new_tensor([left]),
            )
            yield state, statistics


def _round(
    target: Target, parameters: Tensor, noise: Tensor
) -> tuple[Gaussian, Gaussian, float, Statistics]:
    """The next Gaussian, the same widened, how far it has moved, and the figures of the round."""
    before = Gaussian.of(parameters)
    points, root = target.at(before.at(noise)), (before.width * before.root).cpu().double()
    noise, score = noise.cpu().double(), points.score.cpu().double() @ root.mT
    mean, slopes = score.mean(-2, keepdim=True), -noise.mT @ score / len(noise)
    slopes, spread = (slopes + slopes.mT) / 2, root.norm(dim=-2, keepdim=True)
    values, axes = torch.linalg.eigh(slopes)
    is_too_narrow = values.min() < _PRECISION_FACTORS[0]  # in a sum that no coordinate shows
    values = values.clamp(*_PRECISION_FACTORS)[..., None, :]
    residuals = ((score - mean + noise @ slopes) @ axes / values) @ axes.mT @ root
    misfit = (residuals / spread).square().mean(-2).amax(-1)[..., None, None]

    rate = 1 / (1 + misfit.clamp(max=1))  # far from a Gaussian, whole steps overshoot
    shift = rate * (mean @ axes / values).clamp(-1, 1) @ axes.mT @ root
    after = (axes * values ** (-rate / 2)) @ axes.mT @ root
    change = (after.norm(dim=-2, keepdim=True) / spread).log()
    # The length of the whitened step bounds the move of any sum of coordinates.
    move = max((mean @ axes / values).norm(dim=-1).max(), (2 * change.abs() / rate).max()).item()
    move = math.inf if is_too_narrow and misfit.max() < _NEARLY_GAUSSIAN else move
    added = residuals * (misfit <= MOST_MISFIT) / math.sqrt(len(noise))
    widened = torch.linalg.qr(torch.cat([after, added], -2), mode="r").R

    mode, is_finite = before.mode + shift.to(parameters), points.value.isfinite()
    entropy = before.log_volume.mean() + target.spread.log().sum(-1).mean() + _ENTROPY * target.size
    statistics = {
        "objective": (points.value[is_finite].mean() + entropy).item(),
        "misfit": min(misfit.max().item(), _HOPELESS) if is_finite.all() else _HOPELESS,
    }
    return Gaussian(mode, after.to(mode)), Gaussian(mode, widened.to(mode)), move, statistics
