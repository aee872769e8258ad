"""`Auto` itself: its settings, and the order in which it works."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..errors import InputError, ModelError
from ..fitting.chains import Options
from ..fitting.start import Choices, Learner
from ..inference.laplace import Laplace
from ..inference.method import Schedule
from ..inference.names import method_named
from ..model.base import Model, check_training_tasks
from ..objectives.forecast import Forecast
from ..posterior.posterior import Posterior, Stacking
from ..posterior.support import Support
from ..posterior.training import Training
from ..runtime.isolation import chosen_seed
from ..settings import check_choice, check_count, check_dtype, check_positive
from ..tasks import Tasks
from ..tasks.names import as_list, find, listing
from . import formulas, steps
from .members import Trainer
from .reading import Reading, read
from .running import Plan, mixable, shortfalls, trained
from .stacking import average_scores, stacked, trial_of
from .targets import KINDS, Bounds, read_target

MEMBERS = ("mixed", "periodic", "scaled", "additive", "jumps", "network")
_LONGEST_FORECAST_CONTEXT = 32  # beyond it, the forecast objective costs more than it gains
# What `fit` takes for one model, and has no meaning for several.
_REFUSED = ("objective", "scaling", "stop_after", "validation", "checkpoint", "distributed")
_OF_AN_OPTIMISER = ("learning_rate", "decay", "batch_size")
_CYCLIC = ("periodic", "scaled", "additive")


@dataclass(frozen=True, repr=False)
class Auto(Learner):
    """Reads the table, fits several models, and mixes them by how they forecast held-out tasks.

    Every argument is optional, and overrules a decision. The result prints the decisions made.

    Args:
        target: "real", "positive", "proportion", "count", "binary", "ordinal" or "classes".
        context_size, by: how the prior will be used, as in `Tasks.split_points`. By default it is
            prepared for contexts of any size, both random and, if there is a time, the earliest.
        bounds: the least and the greatest that a real target can be; None for no limit.
        log: the inputs and covariates of which to take logarithms; () for none.
        time: the input along which a task's departures are correlated, or False for none.
        period: that of a cycle in time, in its units (days for dates), or False for none.
        members: which of the built-in members to fit, by the names that a result prints.
        extra: your own models, as further members: a mapping from name to model.
        seconds: a time budget. Members after the first that do not finish within it are left out.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(Auto(members=["mixed", "periodic"]), tasks, seed=0, progress=False)
    >>> posterior.weights.idxmax()
    'periodic'
    """

    target: str | None = None
    context_size: float | None = None
    by: str | None = None
    bounds: Bounds | None = None
    log: tuple[str, ...] | None = None
    time: str | bool | None = None
    period: float | bool | None = None
    members: tuple[str, ...] = MEMBERS
    extra: Mapping[str, Model] | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            check_choice("target", self.target, KINDS)
        size = self.context_size
        if size is not None and not (isinstance(size, Real) and 0 < size < 1):
            check_count("context_size, if it is not a fraction,", size, least=0)
        if self.period is not None and self.period is not False:
            check_positive("period", self.period)
        if self.seconds is not None:
            check_positive("seconds", self.seconds, infinite=True)
        if not (self.time is None or self.time is False or isinstance(self.time, str)):
            raise InputError(
                "time must be an input's name, or False. Leave it out to have it found."
            )
        if not (self.by is None or isinstance(self.by, str)):
            raise InputError(f'by must be an input\'s name, "order" or "random", not {self.by!r}.')
        if self.log is True:
            raise InputError("log must list inputs, or be (). Leave it out to have them found.")
        if self.members is None:
            object.__setattr__(self, "members", MEMBERS)
        if self.log is False:
            object.__setattr__(self, "log", ())
        for name in ("log", "members", "bounds"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        for name in self.members:
            check_choice("A member, unless it is among extra=,", name, MEMBERS)
        _check_bounds(self.bounds)
        _check_extra(self.extra)
        if not self.members and not self.extra:
            raise InputError("Auto has no members. Name some with members= or extra=.")
        if self.period and not set(self.members) & set(_CYCLIC):
            raise InputError(f"Only {listing(_CYCLIC)} use period=. Add one of them to members=.")

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Auto({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def own_models(self) -> Mapping[str, Model]:
        return self.extra or {}

    def with_own_models(self, models: Mapping[str, Model]) -> "Auto":
        return replace(self, extra=models or None, members=self.members or MEMBERS * (not models))

    def fit(self, tasks: Tasks, choices: Choices, options: Options) -> Posterior:
        deadline = time.time() + (self.seconds or math.inf)
        check_training_tasks(tasks)
        if choices.context_size is not None:
            auto = replace(self, context_size=choices.context_size)
            return auto.fit(tasks, replace(choices, context_size=None), options)
        _check_fit(tasks, choices, options, "network" in self.members or bool(self.extra))
        seed, size = chosen_seed(choices.seed), self.context_size
        ordering = self.by if self.by not in ("random", "order") else None
        tasks.split_points(0, ordering or "order")  # refuses a name that is no input
        if ordering:  # as the table spells it
            ordering = tasks.schema.x_columns[find(ordering, tasks.schema.x_columns)]
        target = read_target(tasks, self.target, self.bounds)
        period = self.period if set(self.members) & set(_CYCLIC) else False
        reading = read(
            tasks, target, self.log, ordering if self.time is None else self.time, period
        )
        cuts = [ordering or self.by or "random"]
        if not self.by and reading.axis and reading.is_time:
            cuts.append(reading.axis.column.name)
        trial = trial_of(tasks, size, cuts, seed)
        trainer = Trainer(tasks, trial, replace(choices, seed=seed), deadline)
        plans = self._plans(tasks, reading, _forecast(tasks, reading, size, cuts[-1]))
        members, notes, is_cut = trained(plans, trainer, options)
        if self.extra:
            members, misfits = mixable(members, self.extra, trial)
            notes += misfits
        notes += shortfalls(members, tasks, size)

        scores = np.stack([member.scores for member in members])
        weights, stretch = stacked(scores, trial)
        if len(tasks) == 1:
            weights, stretch = np.full(len(members), 1 / len(members)), 1.0
            notes.append("One task cannot be held out, so the members count equally.")
        lower, upper, least = target.limits
        decisions = (*reading.decisions, _use_in_words(size, cuts), *notes)
        given = _given(replace(choices, seed=None))
        return Posterior(
            {member.name: replace(member.fit, tasks=tasks) for member in members},
            weights,
            Training.of(tasks),
            Support(lower, upper, least=least),
            stretch,
            Stacking(self, given, decisions, average_scores(scores, trial), not is_cut),
            interrupted=is_cut,
        )

    def _plans(self, tasks: Tasks, reading: Reading, forecast: Forecast | None) -> dict[str, Plan]:
        """The members in the order of their cost, so that a time budget cuts the dearest."""
        written = {
            "mixed": formulas.mixed,
            "scaled": formulas.scaled,
            "additive": formulas.additive,
        }
        written |= {"periodic": formulas.periodic} if reading.period else {}
        plans: dict[str, Plan] = {
            name: partial(
                Trainer.of_formula,
                name=name,
                formula=written[name](reading),
                forecast=forecast if name == "additive" else None,
            )
            for name in MEMBERS
            if name in self.members and name in written
        }
        models = dict(self.own_models)
        if "jumps" in self.members and (jumps := steps.jumps(tasks, reading)):
            models["jumps"] = jumps
        if "network" in self.members:
            models["network"] = formulas.network(reading)
        plans |= {name: partial(Trainer.of_model, name=name, model=m) for name, m in models.items()}
        if not plans:
            raise InputError(
                f"The table does not call for {listing(self.members)}. Name other members"
                + ", or give period=" * ("periodic" in self.members)
                + "."
            )
        return plans


def _forecast(tasks: Tasks, reading: Reading, size: float | None, by: str) -> Forecast | None:
    """The objective for contexts that are a task's earliest points."""
    if by == "random":
        return None
    usual = np.median(tasks.sizes)
    count = (size if size is not None else 0.5) * (1 if size is not None and size >= 1 else usual)
    is_short = 1 <= count < min(tasks.sizes.max(), _LONGEST_FORECAST_CONTEXT)
    positions = (each.position for each in reading.inputs if each.column.name == by)
    return Forecast(int(count), next(positions, None)) if is_short else None


def _use_in_words(size: float | None, cuts: list[str]) -> str:
    ways = {"random": "at random", "order": "from a task's first rows"}
    taken = " and ".join(ways.get(by, f"where {by!r} is least") for by in cuts)
    sized = "any size" if size is None else f"size {size:g}"
    use = f"Members are judged on contexts of {sized}, taken {taken}."
    return f"{use} To overrule: context_size=, by=."


def _given(choices: Choices) -> dict[str, Any]:
    usual = vars(Choices())
    return {name: each for name, each in vars(choices).items() if each != usual[name]}


def _check_fit(tasks: Tasks, choices: Choices, options: Options, has_optimiser: bool) -> None:
    given = vars(choices) | vars(options)
    if refused := [name for name in _REFUSED if given[name] not in (None, False)]:
        raise InputError(
            f"Auto fits several models, so it does not take {listing(refused)}. Leave that out, or "
            "fit one model, such as GP(). To limit the time, use Auto(seconds=...)."
        )
    # A mistake that reaches only some members would otherwise just drop those.
    chosen = _given(choices)
    Schedule(chosen.get("steps", 1), chosen.get("learning_rate", 1.0), choices.decay)
    for name in ("batch_size", "chains"):
        check_count(name, chosen.get(name, 1))
    if choices.method is not None:
        method_named(choices.method, [Laplace()])
    elif not has_optimiser and (idle := [name for name in _OF_AN_OPTIMISER if name in chosen]):
        raise InputError(
            f"These members are fitted by a Laplace approximation, which has no {listing(idle)}. "
            "Leave that out, or give method=."
        )
    if choices.dtype is not None:
        check_dtype(choices.dtype)
    if tasks.schema.image_shape:
        raise ModelError("Auto takes rows of a table, not images. Use BNN(ConvNet()).")


def _check_bounds(bounds: Any) -> None:
    if bounds is None:
        return
    ends = [end for end in bounds if end is not None]
    are_numbers = all(isinstance(end, Real) and not math.isnan(end) for end in ends)
    if len(bounds) != 2 or not are_numbers or (len(ends) == 2 and ends[0] >= ends[1]):
        raise InputError(f"bounds must be like (0, 100) or (0, None), not {bounds!r}.")


def _check_extra(extra: Any) -> None:
    if extra is None:
        return
    if not isinstance(extra, Mapping) or not all(
        isinstance(name, str) and isinstance(model, Model) for name, model in extra.items()
    ):
        raise InputError(
            f'extra must map names to models, as {{"mine": model}} does, not {extra!r}.'
        )
    if taken := [name for name in extra if name.removesuffix(" forecast") in MEMBERS]:
        raise InputError(f"{listing(taken)} is the name of a member of Auto's own. Choose another.")
