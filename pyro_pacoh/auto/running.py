"""Running the members, and saying which were left out and why."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from ..errors import FitError, PacohError, PacohWarning, warn
from ..fitting.chains import Options
from ..model.base import Model
from ..posterior.posterior import Posterior
from ..runtime.jobs import finished, is_worker
from ..tasks import Tasks
from ..tasks.names import listing
from .members import Member, OutOfTimeError, Trainer
from .stacking import Trial

_CATCHING = threading.RLock()  # `catch_warnings` in two threads at once would mute all later ones

# Trains a member, and those that start from it.
Plan = Callable[[Trainer], Iterator[Member]]
# The members that a plan made, what stopped it if anything did, and its warnings.
_Attempt = tuple[list[Member], BaseException | None, list[str]]


def trained(
    plans: Mapping[str, Plan], trainer: Trainer, options: Options
) -> tuple[list[Member], list[str], bool]:
    """The members that could be fitted, a note on each that could not, and whether Ctrl-C came."""
    jobs = [(name, plan, trainer, i == 0) for i, (name, plan) in enumerate(plans.items())]
    label, names = "members" if options.progress else None, list(plans)
    done: dict[str, _Attempt] = {}
    try:
        for position, attempt in finished(_attempt, jobs, options.executor, label):
            done[names[position]] = attempt
            if isinstance(attempt[1], KeyboardInterrupt):
                break
    except KeyboardInterrupt as interruption:  # while waiting for other processes
        done = dict.fromkeys(names, ([], interruption, [])) | done
    results = {name: done[name] for name in names if name in done}
    members = [member for found, _, _ in results.values() for member in found]
    errors = {name: error for name, (_, error, _) in results.items() if error}
    if not members:
        first = next(iter(errors.values()))
        if isinstance(first, PacohError | KeyboardInterrupt):
            raise first
        raise FitError(f"No member could be fitted: {first!r}. Check the table.") from first
    notes = []
    for name, (found, error, said) in results.items():
        notes += [f"The member {name!r} warns: {message}" for message in said]
        if error is None:
            continue
        lost = f"{name} forecast" if found else name
        if isinstance(error, OutOfTimeError):
            notes.append(f"The member {lost!r} is left out, since the time was up.")
            continue
        cause = "Ctrl-C ended the fit." if isinstance(error, KeyboardInterrupt) else str(error)
        notes.append(f"The member {lost!r} is left out. {type(error).__name__}: {cause}")
        warn(notes[-1])
    return members, notes, any(isinstance(each, KeyboardInterrupt) for each in errors.values())


def _attempt(name: str, plan: Plan, trainer: Trainer, is_first: bool) -> _Attempt:
    members: list[Member] = []
    error: BaseException | None = None
    with _CATCHING, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            if not is_first and time.time() > trainer.deadline:
                raise OutOfTimeError
            for member in plan(replace(trainer, deadline=math.inf) if is_first else trainer):
                members.append(member)
        except (Exception, KeyboardInterrupt) as caught:  # a user's model may raise anything
            if is_worker() and not isinstance(caught, OutOfTimeError | FitError):
                raise  # the caller may have what is lacking here, such as a module of the user's
            error = caught
    own = [str(each.message) for each in said if issubclass(each.category, PacohWarning)]
    return members, error, own[:1] if members and not error else []


def mixable(
    members: list[Member], extra: Mapping[str, Model], trial: Trial
) -> tuple[list[Member], list[str]]:
    """The members that predict the same kind of thing as Auto's own, and a note on each other."""
    context, query = (part[:1] for part in trial.episodes)
    kinds = {
        name: Posterior.of(fit).condition(context).predict(query).outcomes
        for name, fit, _ in members
    }
    wanted = kinds[min(kinds, key=extra.__contains__)]
    notes = [
        f"The member {name!r} is left out. It predicts {kind}, and the others {wanted}. Give it "
        "such a likelihood, or change target=."
        for name, kind in kinds.items()
        if kind != wanted
    ]
    for note in notes:
        warn(note)
    return [member for member in members if kinds[member.name] == wanted], notes


def shortfalls(members: list[Member], tasks: Tasks, size: float | None) -> Iterator[str]:
    """Notes on where the tasks were too small or too many for what was asked."""
    if size is not None and size >= (largest := tasks.sizes.max()):
        yield f"The largest task has {largest} points, so those contexts had {largest - 1} at most."
    seen = {member.name: len((member.fit.tasks or tasks).x) for member in members}
    if thinned := [name for name, count in seen.items() if count < len(tasks.x)]:
        yield (
            f"A random sample, as few as {min(seen.values()):,} of the {len(tasks.x):,} points, "
            f'trained {listing(thinned)}. To use all: fit(..., method="svgd").'
        )
