"""The one loop: progress bar, history, early stopping, checkpoints, Ctrl-C and resuming."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tqdm.auto import tqdm

from ..runtime.isolation import child_seed, reseed
from ..runtime.tracing import PyroModel
from ..settings import check_count
from .approximation import Approximation
from .method import Method, Schedule, State, finite_ascent
from .target import Latents, Target

_CHECKS_IN_A_SCHEDULE = 20


@dataclass(frozen=True)
class Watch:
    """What the loop does beside stepping.

    Attributes:
        progress: the label of a progress bar, or None for no bar.
        until: pause after this step of the schedule.
        validate: scores an approximation, higher being better, 20 times in a schedule. The best
            state is the one returned.
        patience: stop after this many validations without a new best.
        checkpoint: called with the approximation so far, at the same 20 points.
    """

    progress: str | None = None
    until: int | None = None
    validate: Callable[[Approximation], float] | None = None
    patience: int = 5
    checkpoint: Callable[[Approximation], None] | None = None

    def __post_init__(self) -> None:
        check_count("patience", self.patience)
        if self.until is not None:
            check_count("stop_after", self.until)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. It carries the steps so far."""

    def __init__(self, approximation: Approximation) -> None:
        super().__init__()
        self.approximation = approximation


def begin(model: PyroModel, target: Target, method: Method, seed: int) -> Approximation:
    """The approximation before the first step."""
    reseed(child_seed(seed))
    method = method.bind(Latents(model, target.centre, target.spread, {}, target.vectorize))
    state = method.first_state(target)
    return Approximation(model, method, state, target.centre, target.spread, {}, target.vectorize)


def train(
    start: Approximation, target: Target, schedule: Schedule, seed: int, watch: Watch
) -> Approximation:
    """Advance an approximation to the end of its schedule, or until `watch` stops it."""
    history = {name: list(values) for name, values in start.history.items()}
    every = max(1, schedule.steps // _CHECKS_IN_A_SCHEDULE)
    state, best = start.state, start.state
    best_score, waited = -math.inf, 0

    def reached(state: State) -> Approximation:
        steps = len(history.get("objective", ()))
        columns = {name: _padded(values, steps) for name, values in history.items()}
        return replace(start, state=state, history=columns)

    label = watch.progress
    bar = tqdm(desc=label, total=schedule.steps, initial=state.step, disable=not label)
    try:
        for state, statistics in start.method.iterate(target, schedule, start.state, seed):
            for name, value in statistics.items():
                _record(history.setdefault(name, []), state.step, value)
            bar.update()
            if start.method.has_converged(state):
                bar.total = state.step
            if state.step % every == 0 or state.step == bar.total:
                bar.set_postfix(objective=f"{statistics['objective']:.4g}", refresh=False)
                if watch.validate:
                    score = watch.validate(reached(state))
                    _record(history.setdefault("validation", []), state.step, score)
                    waited += 1
                    if score > best_score:
                        best, best_score, waited = state, score, 0
                if watch.checkpoint:
                    watch.checkpoint(reached(state))
            if waited >= watch.patience or state.step >= (watch.until or math.inf):
                break
    except KeyboardInterrupt:
        raise Interrupted(reached(state)) from None
    finally:
        bar.close()
    is_over = state.step == schedule.steps or start.method.has_converged(state)
    paused = not is_over and waited < watch.patience
    result = reached(best if best_score > -math.inf and not paused else state)
    if not start.method.stops_itself:  # a search has tried each point at which it stands
        _check_last_step(result, target, schedule)
    return result


def _record(column: list[float], step: int, value: float) -> None:
    """Write the entry of a step. Steps without one hold NaN."""
    del column[step - 1 :]
    column += [math.nan] * (step - 1 - len(column)) + [value]


def _padded(column: list[float], steps: int) -> list[float]:
    return column[:steps] + [math.nan] * (steps - len(column))


def _check_last_step(result: Approximation, target: Target, schedule: Schedule) -> None:
    """Each step checks the point that it leaves, so none has checked the last one."""
    points, _ = result.method.draw(result.state.parameters, target.size, 8)
    finite_ascent(target.score, result.state._replace(parameters=points), schedule)
