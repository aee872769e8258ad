"""`Auto` itself: its settings, and the order in which it works."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..errors import InputError, ModelError
from ..fitting.chains import Options
from ..fitting.sharding import agreed_seed
from ..fitting.start import Choices, Learner
from ..inference.laplace import Laplace
from ..inference.method import Schedule
from ..inference.names import method_named
from ..model.base import Model, check_training_tasks
from ..objectives.forecast import Forecast
from ..posterior.outliers import implausible, set_aside, suspects
from ..posterior.posterior import Posterior, Stacking
from ..posterior.scores import as_episodes
from ..posterior.support import Support
from ..posterior.training import Training, digest
from ..runtime.isolation import chosen_seed
from ..settings import check_choice, check_count, check_dtype, check_positive
from ..tasks import Tasks
from ..tasks.episodes import paired_in
from ..tasks.names import as_list, find, listing
from . import steps
from .blocks import Blocks
from .formulas import FORMULAS, Formula, network
from .members import Trainer
from .reading import Reading, read
from .running import Contest, Plan, mixable
from .scales import Start
from .stacking import average_scores, stacked
from .targets import KINDS, Bounds, Target, TargetReading, read_target, typical
from .trial import Trial, of_later_times, of_new_tasks, of_validation, shuffled

MEMBERS = ("mixed", "periodic", "scaled", "additive", "jumps", "network")
_LONGEST_FORECAST_CONTEXT = 32  # beyond it, the forecast objective costs more than it gains
# What `fit` takes for one model, and has no meaning for several.
_REFUSED = ("objective", "scaling", "stop_after")
_OF_AN_OPTIMISER = ("learning_rate", "decay", "batch_size")
_CLEAR_WIN = 4.0  # in nats of all held-out forecasts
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
        members: which of the built-in members to fit; by default all but "network".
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
    members: tuple[str, ...] | None = None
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
        if self.log is False:
            object.__setattr__(self, "log", ())
        for name in ("log", "members", "bounds"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        for name in self.members or ():
            check_choice("A member, unless it is among extra=,", name, MEMBERS)
        _check_bounds(self.bounds)
        _check_extra(self.extra)
        if self.members == () and not self.extra:
            raise InputError("Auto has no members. Name some with members= or extra=.")
        if self.period and not self._has_cycles:
            raise InputError(f"Only {listing(_CYCLIC)} use period=. Add one of them to members=.")

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Auto({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def own_models(self) -> Mapping[str, Model]:
        return self.extra or {}

    def with_own_models(self, models: Mapping[str, Model]) -> "Auto":
        members = self.members or (() if models and self.members == () else None)
        return replace(self, extra=models or None, members=members)

    def fit(self, tasks: Tasks, choices: Choices, options: Options) -> Posterior:
        check_training_tasks(tasks)
        if choices.context_size is not None:
            auto = replace(self, context_size=choices.context_size)
            return auto.fit(tasks, replace(choices, context_size=None), options)
        _check_fit(tasks, choices, options, "network" in (self.members or ()) or bool(self.extra))
        seed = chosen_seed(choices.seed)
        if options.distributed:
            seed = agreed_seed(seed, digest(tasks))
        deadline = time.time() + (self.seconds or math.inf)
        rows = self._without_outliers(tasks, seed)
        return self._fit(tasks, rows, replace(choices, seed=seed), options, deadline)

    def _fit(
        self, tasks: Tasks, rows: Tasks, choices: Choices, options: Options, deadline: float
    ) -> Posterior:
        """Learn from `rows`, which are the `tasks` without their outliers."""
        seed = chosen_seed(choices.seed)
        rows = shuffled(rows, seed, keep_rows=self.by == "order")
        target = read_target(rows, self.target, self.bounds)
        reading, cuts = self._read(rows, target)
        trial, use = self._trial(rows, reading, cuts, seed, options.validation)
        blocks = Blocks.of(rows, reading.axis.position if reading.axis else None, seed)
        support, training = target.support(target.readings), Training.of(tasks)
        trainer = Trainer(rows, blocks, blocks.sample(seed), trial, support, choices, deadline)
        if options.validation is not None:
            training = training.having_seen("validate", trial.rounds[0].episodes)

        contest = Contest(trainer, options)
        kept, plans = self._plans(contest, reading, target, cuts[-1])
        decisions = [*target.in_words(kept), *reading.decisions, use]
        decisions += _shortfalls(tasks, rows, self.context_size)
        result = partial(self._mixture, contest, tasks, training, target.support(kept), decisions)

        contest.run(plans, "members", partial(result, False))
        whole = result(not contest.is_cut)
        contest.save(lambda: whole)
        return whole

    def _without_outliers(self, tasks: Tasks, seed: int) -> Tasks:
        """Without the gross outliers that a mixed model of the other rows finds implausible."""
        suspected = suspects(tasks, np.array(typical(tasks)), only_gross=True)
        if not suspected.any():
            return tasks
        rest = tasks.select_points(suspected.sum(1) == 0)
        pilot = replace(self, members=("mixed",), period=None, extra=None, seconds=None)
        fitted = pilot._fit(
            tasks, rest[rest.sizes > 0], Choices(seed=seed), Options(progress=False), math.inf
        )
        rest = set_aside(tasks, implausible(fitted.condition, tasks, suspected), "training table")
        return rest[rest.sizes > 0]

    def _plans(
        self, contest: Contest, reading: Reading, target: Target, by: str
    ) -> tuple[list[TargetReading], dict[str, Plan]]:
        """The readings of the target that stay, and the members that are still to be fitted."""
        tasks, names = contest.trainer.tasks, self._formulas(reading)
        kept, start = [each for each in target.readings[:2] if each.likelihood.warp][-1:], None
        kept, plans = kept or target.readings[:1], dict[str, Plan]()
        if names:
            kept, start, plans = _readings_compete(contest, names[0], reading, target)
        reading = replace(reading, target=kept[0])
        forecast = _forecast(tasks, reading, self.context_size, by)
        for name in names[1:]:
            plans[name] = _plan(
                name, FORMULAS[name](reading), start, forecast if name == "additive" else None
            )
        if names == ["additive"] and forecast:  # it has only competed so far
            plans["additive"] = _plan("additive", FORMULAS["additive"](reading), start, forecast)
        for name, model in self._models(tasks, reading).items():
            plans[name] = partial(Trainer.of_model, name=name, model=model)
        if not plans and not names:
            raise InputError(
                f"The table does not call for {listing(self.members or ())}. Name other members"
                + ", or give period=" * ("periodic" in (self.members or ()))
                + "."
            )
        return kept, plans

    def _mixture(
        self,
        contest: Contest,
        tasks: Tasks,
        training: Training,
        support: Support,
        decisions: list[str],
        is_complete: bool,
    ) -> Posterior:
        """The members so far, stacked."""
        trainer = contest.trainer
        members, misfits = mixable(contest.members, self.own_models, trainer, support)
        scores, notes = np.stack([each.scores for each in members]), [*contest.notes, *misfits]
        counts = np.array([member.name != contest.spare for member in members])
        weights, stretch = counts / counts.sum(), 1.0
        is_held_out = any(each.origin for each in trainer.trial.rounds) or len(tasks) > 1
        if is_held_out or contest.options.validation is not None:
            weights[counts], stretch = stacked(scores[counts], trainer.trial)
        else:
            notes.append("One task cannot be held out, so the members count equally.")
        given, averages = (
            _given(replace(trainer.choices, seed=None)),
            average_scores(scores, trainer.trial),
        )
        return Posterior(
            {member.name: replace(member.fit, tasks=tasks) for member in members},
            weights,
            training,
            support,
            stretch,
            Stacking(self, given, (*decisions, *notes), averages, is_complete),
            interrupted=contest.is_cut,
        )

    def _read(self, tasks: Tasks, target: Target) -> tuple[Reading, list[str]]:
        """The reading with the plainest target, and the ways in which contexts are cut."""
        ordering = self.by if self.by not in ("random", "order") else None
        tasks.split_points(0, ordering or "order")  # refuses a name that is no input
        if ordering:  # as the table spells it
            ordering = tasks.schema.x_columns[find(ordering, tasks.schema.x_columns)]
        time = ordering if self.time is None else self.time
        period = self.period if self._has_cycles else False
        reading = read(tasks, target.readings[0], self.log, time, period)
        cuts = [ordering or self.by or "random"]
        if not self.by and reading.axis and reading.is_time:
            cuts.append(reading.axis.column.name)
        return reading, cuts

    def _trial(
        self, tasks: Tasks, reading: Reading, cuts: list[str], seed: int, validation: Any
    ) -> tuple[Trial, str]:
        """The episodes that judge the members, and a sentence on them."""
        size, axis, later = self.context_size, reading.axis, []
        if validation is not None:
            asked = as_episodes(
                validation, size if isinstance(validation, Tasks) else None, cuts[-1], seed
            )
            trial = of_validation(paired_in(tasks.schema, *asked), len(tasks))
            return trial, "Members are judged on the validation tasks."
        trial = of_new_tasks(tasks, size, cuts, seed)
        if axis and reading.is_even and (axis.is_dated or not self.by):
            later = of_later_times(tasks, axis.position, size)
        rounds = later if later and len(tasks) == 1 else trial.rounds + later
        return replace(trial, rounds=rounds), _use_in_words(size, cuts, bool(later))

    def _formulas(self, reading: Reading) -> list[str]:
        """The additive members. The readings of the target compete under the first."""
        asked = FORMULAS if self.members is None else self.members
        return [n for n in FORMULAS if n in asked and (reading.cycles or n != "periodic")]

    def _models(self, tasks: Tasks, reading: Reading) -> dict[str, Model]:
        """The members that an optimiser fits."""
        models, asked = dict(self.own_models), ("jumps",) if self.members is None else self.members
        if "jumps" in asked and (jumps := steps.jumps(tasks, reading)):
            models["jumps"] = jumps
        return models | ({"network": network(reading)} if "network" in asked else {})

    @property
    def _has_cycles(self) -> bool:
        return self.members is None or bool(set(self.members) & set(_CYCLIC))


def _readings_compete(
    contest: Contest, name: str, reading: Reading, target: Target
) -> tuple[list[TargetReading], Start | None, dict[str, Plan]]:
    """Fit one formula under each reading of the target, to a sample if the table is large.

    Returns the readings that stay, from the best on; the best one's estimate; and the plans that
    remain for all rows. The plainest reading stays even without a weight, for contexts that the
    others rule out.
    """
    trainer, readings = contest.trainer, {name: target.readings[0]}
    if len(target.readings) > 1:
        readings = {f"{name} as {each.kind}": each for each in target.readings}
    written = {n: FORMULAS[name](replace(reading, target=each)) for n, each in readings.items()}
    contest.run({n: _plan(n, formula, sample=True) for n, formula in written.items()}, "readings")
    members = contest.members
    scores = np.stack([each.scores for each in members])
    # A ceiling was read from all rows, the held-out ones too, so a narrow win says nothing for it.
    is_open = np.array([not readings[each.name].has_ceiling for each in members])
    totals = average_scores(scores, trainer.trial) * trainer.trial.counts.sum()
    stays = is_open | (totals > totals[is_open].max(initial=-math.inf) + _CLEAR_WIN)
    weights = np.zeros(len(members))
    weights[stays], _ = stacked(scores[stays], trainer.trial)
    ranked = [members[i] for i in np.argsort(-weights, kind="stable") if weights[i] or not i]
    names = [name, *(member.name for member in ranked[1:])]
    contest.members = [member._replace(name=n) for n, member in zip(names, ranked, strict=True)]
    contest.spare = None if weights[0] else members[0].name
    plans = {n: _plan(n, written[m.name], m.start) for n, m in zip(names, ranked, strict=True)}
    is_done = trainer.blocks is trainer.sample
    return [readings[member.name] for member in ranked], ranked[0].start, {} if is_done else plans


def _plan(
    name: str,
    formula: Formula,
    start: Start | None = None,
    forecast: Forecast | None = None,
    sample: bool = False,
) -> Plan:
    return partial(
        Trainer.of_formula,
        name=name,
        formula=formula,
        start=start,
        forecast=forecast,
        sample=sample,
    )


def _forecast(tasks: Tasks, reading: Reading, size: float | None, by: str) -> Forecast | None:
    """The objective for contexts that are a task's earliest points."""
    if by == "random":
        return None
    usual = np.median(tasks.sizes)
    count = (size if size is not None else 0.5) * (1 if size is not None and size >= 1 else usual)
    is_short = 1 <= count < min(tasks.sizes.max(), _LONGEST_FORECAST_CONTEXT)
    positions = (each.position for each in reading.inputs if each.column.name == by)
    return Forecast(int(count), next(positions, None)) if is_short else None


def _use_in_words(size: float | None, cuts: list[str], has_backtests: bool) -> str:
    ways = {"random": "at random", "order": "from a task's first rows"}
    taken = " and ".join(ways.get(by, f"where {by!r} is least") for by in cuts)
    sized = "any size" if size is None else f"size {size:g}"
    later = ", and on the latest times" * has_backtests
    use = f"Members are judged on contexts of {sized}, taken {taken}{later}."
    return f"{use} To overrule: context_size=, by=."


def _shortfalls(tasks: Tasks, used: Tasks, size: float | None) -> Iterator[str]:
    if aside := len(tasks.x) - len(used.x):
        yield f"Rows that are set aside as outliers: {aside:,}."
    if size is not None and size >= (largest := tasks.sizes.max()):
        yield f"The largest task has {largest} points, so those contexts had {largest - 1} at most."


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
    if taken := [name for name in extra if _is_own(name)]:
        raise InputError(f"{listing(taken)} is the name of a member of Auto's own. Choose another.")


def _is_own(name: str) -> bool:
    return name.removesuffix(" forecast").partition(" as ")[0] in MEMBERS
