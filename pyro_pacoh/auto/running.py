"""Running the members, and saying which were left out and why."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import torch.distributed as group

from ..errors import FitError, PacohError, PacohWarning, warn
from ..fitting.chains import Options
from ..model.base import Model
from ..posterior import storage
from ..posterior.posterior import Posterior
from ..posterior.support import Support
from ..runtime.jobs import finished, is_worker
from .members import Member, OutOfTimeError, Trainer

_CATCHING = threading.RLock()  # `catch_warnings` in two threads at once would mute all later ones

# Trains a member, and those that start from it.
Plan = Callable[[Trainer], Iterator[Member]]
# The members that a plan made, what stopped it if anything did, and its warnings.
_Attempt = tuple[list[Member], BaseException | None, list[str]]


@dataclass(eq=False)
class Contest:
    """The members so far, a note on each that could not be fitted, and whether Ctrl-C came."""

    trainer: Trainer
    options: Options
    members: list[Member] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_cut: bool = False
    spare: str | None = None  # a member that is to have no weight

    @property
    def _is_first_process(self) -> bool:
        return not (self.options.distributed and group.get_rank())

    def run(
        self, plans: Mapping[str, Plan], label: str, so_far: Callable[[], Posterior] | None = None
    ) -> None:
        """Add the plans' members, which replace any of their names. `so_far` is to checkpoint."""
        jobs = [
            (plan, self.trainer, not (i or self.members)) for i, plan in enumerate(plans.values())
        ]
        names, errors = list(plans), []
        step = group.get_world_size() if self.options.distributed else 1
        step = step if so_far and self.options.checkpoint else max(len(jobs), 1)
        for at in range(0, len(jobs), step):
            if self.is_cut:
                break
            if so_far and self.members:
                self.save(so_far)
            for position, (found, error, said) in sorted(
                self._attempts(jobs[at : at + step], label).items()
            ):
                name = names[at + position]
                self.members = list({each.name: each for each in (*self.members, *found)}.values())
                self.notes += [f"The member {name!r} warns: {message}" for message in said]
                errors += [(f"{name} forecast" if found else name, error)] if error else []
                self.is_cut |= isinstance(error, KeyboardInterrupt)
        if not self.members:
            if isinstance(first := errors[0][1], PacohError | KeyboardInterrupt):
                raise first
            raise FitError(f"No member could be fitted: {first!r}. Check the table.") from first
        for name, error in errors:
            self._note(name, error)

    def save(self, posterior: Callable[[], Posterior]) -> None:
        """Write the checkpoint, if there is to be one."""
        if self.options.checkpoint is not None and self._is_first_process:
            storage.checkpoint(posterior(), self.options.checkpoint)

    def _attempts(self, jobs: list[tuple[Any, ...]], label: str) -> dict[int, _Attempt]:
        """By position. The processes of a group take turns at the jobs, and all get all results."""
        options, own, done = self.options, range(len(jobs)), {}
        if options.distributed:
            own = own[group.get_rank() :: group.get_world_size()]
        bar = label if options.progress and self._is_first_process else None
        results = finished(
            _attempt, (jobs[i] for i in own), options.executor, bar, is_local=options.distributed
        )
        try:
            for position, attempt in results:
                done[own[position]] = attempt
                if isinstance(attempt[1], KeyboardInterrupt):
                    break
        except KeyboardInterrupt as interruption:  # while waiting for other processes
            done = dict.fromkeys(own, ([], interruption, [])) | done
        if options.distributed:
            shares: list[Any] = [None] * group.get_world_size()
            group.all_gather_object(shares, cloudpickle.dumps(done))
            done = {i: each for share in shares for i, each in cloudpickle.loads(share).items()}
        return done

    def _note(self, name: str, error: BaseException) -> None:
        is_rough = any(member.name == name for member in self.members)
        what = f"The member {name!r} " + ("has seen only a sample" if is_rough else "is left out")
        if isinstance(error, OutOfTimeError):
            self.notes.append(f"{what}, since the time was up.")
            return
        cause = "Ctrl-C ended the fit." if isinstance(error, KeyboardInterrupt) else str(error)
        self.notes.append(f"{what}. {type(error).__name__}: {cause}")
        warn(self.notes[-1])


def _attempt(plan: Plan, trainer: Trainer, is_first: bool) -> _Attempt:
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
    members: list[Member], extra: Mapping[str, Model], trainer: Trainer, support: Support
) -> tuple[list[Member], list[str]]:
    """The members that predict the same kind of thing as Auto's own, and a note on each other."""
    if not extra:
        return members, []
    context, query = (part[:1] for part in trainer.trial.rounds[0].episodes)
    kinds = {
        name: Posterior.of(fit, support=support).condition(context).predict(query).outcomes
        for name, fit, *_ in members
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
