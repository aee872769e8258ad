"""The Gaussian at the mode: as a method, and as the start of other methods."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..runtime.isolation import seeded
from .approximation import Approximation
from .method import Method, Schedule, State, Statistics, check_fixed_target, finite_ascent
from .newton import Newton, Search, by_differences, log_normal
from .target import Points, Target

MOST_COORDINATES = 1000

_WIDTHS, _DRAWS_FOR_ELBO = (1.0, 0.8, 0.64, 0.5, 0.35, 0.2, 0.1), 8
_STEPS_TO_START = 200
_VAGUE, _WIDTHS_A_STEP = 10.0, 5.0
_RESTARTS, _MOST_TO_SCAN, _LEAPS = 3, 50, (1.5, 3.0, 5.0, 8.0)  # in units of the prior's spread
_REACH, _MOST_ON_A_LINE, _POINTS_TO_SCAN = 3.0, 200, 400_000


class Gaussian(NamedTuple):
    """N(mode, width² rootᵀ root), where `mode` has the shape (*batch, 1, D)."""

    mode: Tensor
    root: Any  # (*batch, D, D), or what stands for such a matrix
    width: Tensor | float = 1.0

    @classmethod
    def of(cls, parameters: Tensor) -> "Gaussian":
        """The inverse of `parameters`."""
        mode, width, root = parameters.tensor_split([1, 2], -2)
        return cls(mode, root, width[..., :1])

    @property
    def parameters(self) -> Tensor:
        """All in one tensor, as a method keeps them."""
        return torch.cat([self.mode, self.width * torch.ones_like(self.mode), self.root], -2)

    def at(self, noise: Tensor) -> Tensor:
        """The draws that standard normal `noise` makes."""
        return self.mode + self.width * (noise @ self.root)

    @property
    def log_volume(self) -> Tensor:
        """ln |det| of the map from noise to draws, (*batch, 1)."""
        return (self.width * self.root).slogdet().logabsdet[..., None]


class GaussianMethod(Method):
    """A method whose parameters are a `Gaussian`, and which first searches for the mode."""

    has_density = needs_fixed_target = stops_itself = True
    family: ClassVar[type[Gaussian]] = Gaussian

    def start(self, target: Target) -> Tensor:
        point = target.start(1)
        check_fixed_target(self, target, point, MOST_COORDINATES)
        if is_vague(target.spread):
            return gaussian_near(target, point).parameters
        return Gaussian(point, Newton().begin(target, point).root).parameters

    def draw(self, parameters: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
        gaussian = self.family.of(parameters)
        noise = torch.randn(count, size, dtype=parameters.dtype, device=parameters.device)
        return gaussian.at(noise), log_normal(noise).sum(-1) - gaussian.log_volume

    def representatives(self, parameters: Tensor, size: int, count: int) -> Tensor:
        return Gaussian.of(parameters).at(balanced_noise(count, size, parameters))


@dataclass(frozen=True)
class Laplace(GaussianMethod):
    """N(mode, −Hessian⁻¹) in unconstrained space, for up to 1,000 unknowns.

    It takes Newton or BFGS steps on all tasks, and stops when it has converged: the schedule's
    steps are a limit, and its learning rate is not used.

    Args:
        hessian: take the Hessian, on the way and at the mode. Otherwise BFGS updates the first
            one, which is enough to start from the fit to a similar target.
        narrow: if draws fall off a curved ridge, shrink the Gaussian to the highest ELBO.

    >>> import pyro, pyro.distributions as dist, pyro_pacoh as pacoh
    >>> def model():
    ...     mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    ...     pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(3.0))
    >>> summary = pacoh.infer(model, "laplace", seed=0, progress=False).summary()
    >>> summary.loc["mean", ["mean", "sd"]].astype(float).round(1).tolist()
    [1.5, 0.7]
    """

    hessian: bool = True
    narrow: bool = True

    name = "laplace"

    def has_converged(self, state: State) -> bool:
        return state.tuning is not None

    def newton(self, target: Target) -> Newton:
        """The settings of its search."""
        return Newton(by_differences if self.hessian else None)

    def iterate(
        self, target: Target, schedule: Schedule, state: State, seed: int | None = None
    ) -> Iterator[tuple[State, Statistics]]:
        """In place of Adam's moments, the state holds the score and the search's own numbers."""
        if self.has_converged(state) or state.step >= schedule.steps:
            return
        newton, family = self.newton(target), self.family
        point, root, width = family.of(state.parameters)
        search = _unpacked(state, root) if state.step else newton.begin(target, point, root)
        if not search.at.value.isfinite().all():
            finite_ascent(target.score, state._replace(parameters=point), schedule)
        while state.step < schedule.steps and not self.has_converged(state):
            if not newton.has_arrived(search).all():
                search = newton.advance(target, search)
            state = _packed(search, family(search.at.u, search.root, width), state.step + 1)
            has_arrived = bool(newton.has_arrived(search).all())
            if has_arrived or state.step == schedule.steps:
                found = family(search.mode if has_arrived else search.at.u, search.root, width)
                found = narrowed(target, found, search.at.value) if self.narrow else found
                nothing = point[..., :0, :]
                state = State(found.parameters, nothing, nothing, state.step)
                state = state._replace(tuning=nothing) if has_arrived else state
            yield state, {"objective": search.at.value.mean().item()}


def _packed(search: Search, gaussian: Gaussian, step: int) -> State:
    (_, score, value), _, radius, gained, age = search
    numbers = torch.cat([value, radius, gained, torch.full_like(value, age)], -1)
    return State(gaussian.parameters, score, numbers, step)


def _unpacked(state: State, root: Any) -> Search:
    value, radius, gained, age = state.power.split(1, -1)
    at = Points(state.parameters[..., :1, :], state.momentum, value)
    return Search(at, root, radius, gained, int(age.max()))


def balanced_noise(count: int, size: int, like: Tensor) -> Tensor:
    """Normal rows in opposite pairs. Their mean is exact; with 2D rows, so is their covariance."""
    pairs = (count + 1) // 2
    half = torch.randn(pairs, size, dtype=torch.float64)
    left, _, right = torch.linalg.svd(half, full_matrices=False)
    half = (math.sqrt(max(pairs, size)) * left @ right).to(like)
    return torch.stack([half, -half], 1).flatten(0, 1)[:count]


def narrowed(target: Target, gaussian: Gaussian, peak: Tensor | None = None) -> Gaussian:
    """The Gaussian at the width with the highest ELBO, unless that gains less than its noise.

    Draws that lie no further below the log density's `peak` than a Gaussian's do settle that.
    """
    with seeded(0):
        noise = balanced_noise(_DRAWS_FOR_ELBO, target.size, gaussian.mode)
    widths = noise.new_tensor(_WIDTHS)

    def elbo(width: Tensor) -> Tensor:
        values = target.log_densities(gaussian._replace(width=width).at(noise))
        return values.mean(-1) + target.size * width.log()

    elbos = [elbo(widths[0]) + 1 + target.size / 20]
    is_gaussian = peak is not None and (elbos[0] > peak[..., 0] - target.size / 2).all()
    for width in () if is_gaussian else widths[1:]:
        elbos.append(elbo(width))
        if (elbos[-1] < elbos[-2]).all():
            break
    return gaussian._replace(width=widths[torch.stack(elbos).argmax(0)][..., None, None])


def gaussian_near(target: Target, point: Tensor) -> Gaussian:
    """A Gaussian that resembles the target, by a search that starts at `point`.

    A funnel's density rises without end towards its neck. So of the Gaussians along the way, the
    one with the highest ELBO is taken, as in Pathfinder (Zhang et al. 2022).
    """
    path = _path(target, point)
    for _ in range(_RESTARTS if target.size <= _MOST_TO_SCAN and point.dim() == 2 else 0):
        if (higher := _higher(target, path[-1].mode)) is None:
            break
        path += _path(target, higher)
    path.append(narrowed(target, path[-1]))
    noise = balanced_noise(_DRAWS_FOR_ELBO, target.size, point)
    values = target.log_densities(torch.cat([each.at(noise) for each in path], -2))
    elbos = values.unflatten(-1, (len(path), -1)).mean(-1)
    elbos = elbos + torch.cat([each.log_volume for each in path], -1)
    elbos[..., -1] += 1 + math.sqrt(target.size)  # the estimates are noisy, and a mode is safest
    best = len(path) - 1 - elbos.flip(-1).argmax(-1)
    found = torch.stack([each.parameters for each in path], -3)
    mode, root, width = Gaussian.of(
        found.take_along_dim(best[..., None, None, None], -3)[..., 0, :, :]
    )
    return Gaussian(mode, width * root)


def _path(target: Target, point: Tensor) -> list[Gaussian]:
    """The Gaussians after 1, 2, 4, ... steps of a search, and at its end."""
    newton, path = Newton(), []
    search = newton.begin(target, point)
    for step in range(1, _STEPS_TO_START):
        if newton.has_arrived(search).all():
            break
        search = newton.advance(target, search)
        if math.log2(step).is_integer():
            path.append(Gaussian(search.at.u, search.root))
    return [*path, Gaussian(search.at.u, search.root)]


def _higher(target: Target, mode: Tensor) -> Tensor | None:
    """A better point along some axis, by leaps from the mode and by a scan across the prior.

    A vague prior has a false mode where a spread is 0, and a frequency has many narrow ones.
    """
    axes = torch.eye(target.size).to(mode)
    count = min(_MOST_ON_A_LINE, _POINTS_TO_SCAN // (target.size * max(1, target.points)))
    line = torch.linspace(-_REACH, _REACH, count if target.vectorize else 0).to(mode)
    leaps = (mode + sign * leap * axes for leap in _LEAPS for sign in (1, -1))
    points = torch.cat([mode, *leaps, *(mode + (place - mode) * axes for place in line)])
    values = target.log_densities(points)
    return points[values.argmax()][None] if values.max() > values[0] + 1 else None


def is_vague(spread: Tensor) -> bool:
    """Whether a prior is so wide that steps in its units may never settle, as with N(0, 1000²)."""
    return bool(spread.max() >= _VAGUE)


def near_the_mode(start: Approximation, target: Target, is_restart: bool) -> Approximation:
    """An optimiser's start, moved to a mode, with steps that suit the posterior's width.

    A restart searches from its own first point, so that chains can still reveal other modes.
    """
    own, _ = start.method.draw(start.state.parameters, target.size, 1)
    mode, root, _ = gaussian_near(target, own if is_restart else torch.zeros_like(target.centre))
    spread = (_WIDTHS_A_STEP * root.norm(dim=-2, keepdim=True)).clamp(max=1)
    return replace(start, state=start.method.moved_to(start.state, mode, spread))
