"""The No-U-Turn sampler."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..runtime.isolation import child_seed, reseed
from ..settings import check_count
from .laplace import gaussian_near
from .method import Method, Schedule, State, Statistics, check_fixed_target
from .target import Points, Target
from .trajectories import Transitions, normal, transitions

MOST_COORDINATES = 500

_MOST_WALKERS, _STEPS_A_WALKER = 32, 24
_TUNING_ROUNDS, _LEAST_ROUND, _LONGEST_ROUND = 10, 3, 64
_SETTLING = 0.75  # after this share of the warm-up, only the step size changes


class Round(NamedTuple):
    """The steps from `first` to before `last`, which the walkers take between two pauses."""

    first: int
    last: int
    length: int  # transitions of each walker


class _Tuning(NamedTuple):
    """The sampler between two rounds. Before the first, `walkers` holds only their centre."""

    root: Tensor
    step_size: Tensor
    walkers: Tensor

    @classmethod
    def of(cls, tuning: Tensor) -> "_Tuning":
        size = tuning.shape[-1]
        root, step_size, walkers = tuning.tensor_split([size, size + 1], -2)
        return cls(root, step_size[..., :1], walkers)

    @property
    def packed(self) -> Tensor:
        step_size = self.step_size.expand_as(self.root[..., :1, :])
        return torch.cat([self.root, step_size, self.walkers], -2)


@dataclass(frozen=True)
class NUTS(Method):
    """Markov chain Monte Carlo, which is exact in the limit: the method for small models.

    The first half of the steps tunes the sampler, and the second half are the draws. A fit runs
    four chains unless `chains=` says otherwise. A chain starts from a Gaussian near the mode, and
    shares its steps among walkers that are tuned together and evaluated in one batch.

    Args:
        target_accept: the acceptance rate to tune for. Raise it if transitions diverge.
        max_tree_depth: a step evaluates the density at most 2 to this power times.
        walkers: by default one for every 24 steps, and at most 32. Fewer walkers each go further,
            which is slower but suits a posterior that is far from Gaussian.
    """

    target_accept: float = 0.8
    max_tree_depth: int = 7
    walkers: int | None = None

    name = "nuts"
    is_sampler = True
    needs_fixed_target = True
    chains = 4

    def __post_init__(self) -> None:
        check_count("max_tree_depth", self.max_tree_depth)
        if self.walkers is not None:
            check_count("walkers", self.walkers)
        if not 0 < self.target_accept < 1:
            raise InputError(f"target_accept must lie between 0 and 1, not {self.target_accept}.")

    def start(self, target: Target) -> Tensor:
        return self.first_state(target).parameters

    def first_state(self, target: Target) -> State:
        point = target.start(1)
        check_fixed_target(self, target, point, MOST_COORDINATES)
        mean, root, _ = gaussian_near(target, point)
        step_size = torch.full_like(mean[..., :1], target.size**-0.25)
        return State.at(mean)._replace(tuning=_Tuning(root, step_size, mean).packed)

    def iterate(
        self, target: Target, schedule: Schedule, state: State, seed: int | None = None
    ) -> Iterator[tuple[State, Statistics]]:
        """The parameters are the draws so far, or during warm-up the latest point.

        Within a round the state keeps the tuning with which it began, to repeat it on resuming.
        """
        seed = int(torch.randint(2**31, ())) if seed is None else seed
        warm_up = schedule.steps // 2
        assert state.tuning is not None
        tuning, draws = _Tuning.of(state.tuning), state.parameters
        for number, (first, last, length) in enumerate(self.rounds(schedule.steps)):
            if last <= state.step:
                continue
            reseed(child_seed(seed, number))
            root, step_size, u = tuning
            points = target.at(u) if first else self._spread(target, tuning, schedule.steps)
            made = transitions(target, points, root, step_size, length, self.max_tree_depth)
            before, tuning = tuning.packed, tuning._replace(walkers=made.points.u[..., -1, :])
            if first < warm_up:
                tuning = self._tuned(tuning, made, number, last <= _SETTLING * warm_up)
            earlier = max(0, first - warm_up)
            draws = torch.cat([draws[..., :earlier, :], made.points.u.flatten(-3, -2)], -2)
            draws = draws[..., : earlier + last - first, :]
            values, diverged, energies = (
                part.reshape(-1, points.u.shape[-2] * length).mean(0).tolist()
                for part in (made.points.value, made.diverged, made.energy)
            )
            for step in range(max(first, state.step), last):
                row = step - first
                shown = slice(row, row + 1) if step < warm_up else slice(earlier + row + 1)
                kept = tuning.packed if step + 1 == last else before
                reached = state._replace(
                    parameters=draws[..., shown, :], step=step + 1, tuning=kept
                )
                diverging = diverged[row] * (step >= warm_up)
                yield (
                    reached,
                    {"objective": values[row], "diverging": diverging, "energy": energies[row]},
                )

    def walkers_for(self, steps: int) -> int:
        """How many walkers share so many steps."""
        usual = min(_MOST_WALKERS, steps // _STEPS_A_WALKER)
        return max(1, min(self.walkers or usual, steps // 2))

    def walkers_of(self, steps: int) -> Tensor:
        """The walker behind each draw."""
        sampling = (each for each in self.rounds(steps) if each.first >= steps // 2)
        return torch.cat([torch.arange(last - first) // length for first, last, length in sampling])

    def rounds(self, steps: int) -> Iterator[Round]:
        """The warm-up, then the draws. Within a round the steps go walker by walker."""
        walkers, warm_up = self.walkers_for(steps), steps // 2
        tuning = max(_LEAST_ROUND, math.ceil(warm_up / walkers / _TUNING_ROUNDS))
        for start, end, length in ((0, warm_up, tuning), (warm_up, steps, _LONGEST_ROUND)):
            for first in range(start, end, walkers * length):
                last = min(end, first + walkers * length)
                yield Round(first, last, math.ceil((last - first) / walkers))

    def _spread(self, target: Target, tuning: _Tuning, steps: int) -> Points:
        """Walkers drawn from the first Gaussian. One that has no density goes to its centre."""
        centre = tuning.walkers.repeat_interleave(self.walkers_for(steps), -2)
        points = target.at(centre + normal(centre) @ tuning.root)
        if points.value.isfinite().all():
            return points
        return target.at(points.u.where(points.value.isfinite(), centre))

    def _tuned(self, tuning: _Tuning, made: Transitions, number: int, is_early: bool) -> _Tuning:
        root, step_size, _ = tuning
        excess = made.acceptance.mean((-2, -1), keepdim=True) - self.target_accept
        step_size = step_size * (excess * 2.5 / math.sqrt(1 + number / 2)).exp()
        # A walker far below the others has fallen off a curved ridge. It joins the middle one.
        middle, whose = made.points.value[..., -1, :].median(-2, keepdim=True)
        is_near = made.points.value > middle[..., None] - 4 - 2.5 * math.sqrt(root.shape[-1])
        packed = made.points.packed
        packed = packed.where(is_near, packed.take_along_dim(whose[..., None], -3))
        if is_early:
            root = _improved(root, Points.unpacked(packed.flatten(-3, -2)))
        return _Tuning(root, step_size, Points.unpacked(packed).u[..., -1, :])


def _improved(root: Tensor, points: Points) -> Tensor:
    """The root of a covariance Σ that solves Σ Cov(score) Σ = Cov(u), from points (*batch, N, D).

    For a Gaussian target that is exact from any D + 1 points, wherever they lie, so a short
    warm-up is enough. Directions of which the points say little keep the scale of `root`.
    """
    u, score = ((part - part.mean(-2, keepdim=True)).cpu().double() for part in points[:2])
    like, root = root, root.cpu().double()
    u, score = torch.linalg.solve(root, u, left=False), score @ root.mT
    kept = (2 + u.shape[-2] / 4) * torch.eye(u.shape[-1]).to(u)
    half = _power(u.mT @ u + kept, 0.5)
    return (_power(half @ (score.mT @ score + kept) @ half, -0.25, 1.0) @ half @ root).to(like)


def _power(matrix: Tensor, exponent: float, least: float = 0.0) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp(min=least)[..., None, :] ** exponent) @ vectors.mT
