"""What a method is: it starts a state and advances it. The loop belongs to `training`."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..errors import FitError, ModelError
from ..runtime.isolation import child_seed, reseed
from ..settings import Settings, check_choice, check_count, check_positive
from .target import Latents, Target

# Maps a method's parameters to its objective and the direction in which to move them.
Ascent = Callable[[Tensor], tuple[Tensor, Tensor]]
Statistics = dict[str, float]

# Adam forgets faster than usual, since gradients shrink by orders of magnitude early in a fit.
_MOMENTUM, _MEMORY = 0.9, 0.99
_WARM_UP_SHARE = 0.03
_ATTEMPTS = 3


@dataclass(frozen=True)
class Schedule(Settings):
    """How many steps to take, and how long each is.

    The learning rate is in units of the prior's spread. With "cosine" it rises over the first 3%
    of the steps and then falls to zero.
    """

    steps: int
    learning_rate: float
    decay: str = "cosine"

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_positive("learning_rate", self.learning_rate)
        check_choice("decay", self.decay, ("cosine", "constant"))

    def rate(self, step: int) -> float:
        """The learning rate at a step, counted from 0."""
        if self.decay == "constant":
            return self.learning_rate
        warm_up = min(1.0, (step + 1) / (_WARM_UP_SHARE * self.steps))
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2


class State(NamedTuple):
    """All that a method needs to go on: its parameters, Adam's two moments, the steps taken.

    `tuning` has a factor on each parameter's learning rate, if any; for a sampler, its walkers and
    what it has tuned.
    """

    parameters: Tensor
    momentum: Tensor
    power: Tensor
    step: int = 0
    tuning: Tensor | None = None

    @classmethod
    def at(cls, parameters: Tensor) -> "State":
        """The state before the first step."""
        return cls(parameters, torch.zeros_like(parameters), torch.zeros_like(parameters))


class Method(Settings, ABC):
    """A way to approximate a `Target`. Its parameters are one tensor, by default of particles.

    To write one, subclass this or `GradientMethod` as a frozen dataclass, and `register` it.
    """

    name: ClassVar[str]
    has_density: ClassVar[bool] = False
    is_sampler: ClassVar[bool] = False  # its parameters are draws, which follow a warm-up
    needs_fixed_target: ClassVar[bool] = False  # all tasks in each step, and no fresh noise
    stops_itself: ClassVar[bool] = False  # when it `has_converged`; the steps are only a limit
    is_movable: ClassVar[bool] = False  # `moved_to` suits its parameters
    chains: ClassVar[int] = 1
    particles: int = 1  # of which a prediction leaves none out

    @property
    def reads_data(self) -> bool:
        """Whether it looks at a task's points itself, and so must not be given padding."""
        return False

    def moved_to(self, state: State, centre: Tensor, spread: Tensor) -> State:
        """The first state, had the prior this centre and spread in u."""
        return state._replace(parameters=centre + spread * state.parameters, tuning=spread)

    def drift(self, state: State) -> float:
        """How far the latest gradients agree: about 0 at an optimum, and 1 on a steady climb."""
        return 0.0

    def has_converged(self, state: State) -> bool:
        """Whether it has stopped itself."""
        return False

    def bind(self, latents: Latents) -> Self:
        """This method, made ready for a model. Only one that refers to sites by name needs that."""
        return self

    def _with(self, **found: Any) -> Self:
        """A copy that has attributes beside its settings."""
        bound = copy.copy(self)
        vars(bound).update(found)
        return bound

    @abstractmethod
    def start(self, target: Target) -> Tensor:
        """The first parameters."""

    def first_state(self, target: Target) -> State:
        """The state before the first step."""
        return State.at(self.start(target))

    @abstractmethod
    def iterate(
        self, target: Target, schedule: Schedule, state: State, seed: int | None = None
    ) -> Iterator[tuple[State, Statistics]]:
        """Yield each further state of the schedule, with figures for the history."""

    def draw(self, parameters: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` points u, (*batch, S, size), and their log density: 0 for particles."""
        total = parameters.shape[-2]
        kept = min(count, total)
        points = parameters[..., torch.arange(kept) * total // kept, :]
        return points, points.new_zeros(points.shape[:-1])

    def representatives(self, parameters: Tensor, size: int, count: int) -> Tensor:
        """Like `draw`, for points that stand for the whole and need not be independent."""
        return self.draw(parameters, size, count)[0]

    def solve(self, target: Target, schedule: Schedule) -> Tensor:
        """The parameters at the end of the schedule, with no record kept."""
        state = self.first_state(target)
        for reached, _ in self.iterate(target, schedule, state):
            state = reached
        return state.parameters


class GradientMethod(Method):
    """A method that follows a direction, by default with Adam."""

    @abstractmethod
    def ascent(self, target: Target) -> Ascent:
        """The function that gives the objective and the direction."""

    def drift(self, state: State) -> float:
        faded = _MOMENTUM**state.step
        agreement = (state.momentum / (1 - faded)).square() / (
            state.power / (1 - _MEMORY**state.step)
        )
        by_chance = (1 - _MOMENTUM) / (1 + _MOMENTUM) * (1 + faded) / (1 - faded)
        return agreement.nan_to_num(0.0, 0.0).mean().item() - by_chance

    def move(self, state: State, direction: Tensor, rate: float) -> State:
        """Take one step."""
        step = state.step + 1
        momentum = state.momentum.lerp(direction, 1 - _MOMENTUM)
        power = state.power.lerp(direction.square(), 1 - _MEMORY)
        size = (power / (1 - _MEMORY**step)).sqrt_().add_(1e-12)
        size = size if state.tuning is None else size / state.tuning
        parameters = state.parameters.addcdiv(momentum, size, value=rate / (1 - _MOMENTUM**step))
        return State(parameters, momentum, power, step, state.tuning)

    def iterate(
        self, target: Target, schedule: Schedule, state: State, seed: int | None = None
    ) -> Iterator[tuple[State, Statistics]]:
        ascent = self.ascent(target)
        while state.step < schedule.steps:
            if seed is not None:  # a stream for each step lets a resumed fit match an unbroken one
                reseed(child_seed(seed, state.step))
            value, direction = finite_ascent(ascent, state, schedule)
            state = self.move(state, direction, schedule.rate(state.step))
            yield state, {"objective": value}


def check_fixed_target(method: Method, target: Target, point: Tensor, most: int) -> None:
    """Refuse a target that is too large for a dense covariance, not finite at `point`, or noisy."""
    name = type(method).__name__
    if target.size > most:
        raise ModelError(
            f"{name} suits small models, and this one has {target.size:,} unknowns where the "
            f'limit is {most:,}. Use method="svgd" or "vi".'
        )
    value, _ = finite_ascent(target.score, State.at(point), Schedule(1, 1.0))
    if not math.isclose(
        value, target.log_densities(point).mean().item(), rel_tol=1e-5, abs_tol=1e-8
    ):
        raise ModelError(
            f"{name} needs a density that is the same each time, and this one is noisy. Remove "
            'the subsampling, or use method="svgd" or "vi".'
        )


def finite_ascent(ascent: Ascent, state: State, schedule: Schedule) -> tuple[float, Tensor]:
    """The objective and the direction, tried again with fresh noise if one draw overflows."""
    for _ in range(_ATTEMPTS):
        try:
            value, direction = ascent(state.parameters)
        except torch.linalg.LinAlgError:
            continue
        objective = value.mean().item()
        if math.isfinite(objective) and math.isfinite(direction.square().sum().item()):
            return objective, direction
    if state.step == 0:
        raise FitError(
            "The density or its gradient is not finite at step 0, near the centre of the prior. "
            "Check that the data lie in the likelihood's support, and that the prior's scale "
            "suits their units."
        )
    raise FitError(
        f"The density or its gradient stopped being finite at step {state.step}. Try a "
        f"learning_rate below {schedule.learning_rate:g}, or a narrower prior."
    )
