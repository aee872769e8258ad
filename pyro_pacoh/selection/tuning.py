"""Choosing settings on held-out tasks, with Optuna."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..api.hyper import HyperPosterior, public
from ..errors import FitError, InputError, require
from ..fitting.folds import Options, Split, checked, fit_and_score, fit_quietly, splits
from ..fitting.start import Learner
from ..model.base import Model, check_training_tasks
from ..posterior.scores import Scores
from ..runtime.isolation import child_seed, chosen_seed
from ..settings import check_count, check_level
from ..tasks import Episodes, Tasks
from .comparison import Table, score_all
from .space import Space, default_space

# The position of each setting's value in the space.
Choice = dict[str, int]

# Trials proposed together. It is fixed, so that the result does not depend on the executor.
_ROUND = 2
_PROPOSALS_FOR_A_NEW_CHOICE = 50
_POINTS_TO_SCORE, _MIN_QUERY_SIZE = 4000, 20
_COST_OF_MISCOVERAGE = 5.0  # nats, so 0.05 for each percentage point


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The result of `tune`.

    Attributes:
        posterior: the fit with the best settings, on all the training tasks.
        options: those settings, model included: `fit(tasks=tasks, **options)`.
        trials: every trial, best first. Trial 0 has the defaults. Having been chosen for them,
            the best scores are optimistic.
    """

    posterior: HyperPosterior
    options: Options
    trials: pd.DataFrame

    def __repr__(self) -> str:
        shown = self.trials[[name for name in self.trials if name != "changes"]]
        short = self.trials["changes"].map(lambda text: text[:59] + "…" * (len(text) > 59))
        return f"Tuning, best trial first\n{Table(shown.assign(changes=short))!r}"


def tune(
    model: Model,
    tasks: Tasks,
    *,
    held_out: Tasks | Episodes | None = None,
    folds: int = 3,
    trials: int = 10,
    space: Mapping[str, Sequence[Any]] | None = None,
    goal: Callable[[Scores], float] | None = None,
    context_size: float | None = None,
    by: str = "random",
    level: float = 0.9,
    seed: int | None = 0,
    executor: Executor | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Choose λ, β, the hyper-prior's scale, and the kernel or likelihood on held-out tasks.

    The first trial has the defaults, the next ones change one setting each, one makes all the
    changes that helped, and Optuna proposes the rest. This needs the extra `tune`.

    Args:
        held_out: other tasks to score on. Without them each trial is cross-validated in `folds`.
        space: the values to try, default first, by the name of an option of `fit` or of a field
            of the model, as in `{"lam": [math.inf, 50], "kernel": [...]}`.
        goal: the figure to maximise. By default it is the log density, less 0.05 for each
            percentage point by which the coverage misses `level` beyond its standard error.
        options: those of `fit` that stay fixed. The rest is as in `cross_validate`.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> len(tune(pacoh.Linear(), tasks, trials=2, folds=2, steps=10, progress=False).trials)
    2
    """
    check_count("trials", trials)
    check_level(level)
    check_training_tasks(tasks)
    fixed, seed = checked({"model": model, **options}), chosen_seed(seed)
    if space is None and isinstance(model, Learner):
        raise InputError(f"{model!r} chooses its own settings. Fit it, or give tune a space=.")
    if space is None:
        values = {n: each for n, each in default_space(model, tasks).items() if n not in options}
    else:
        values = _checked_space(space, fixed)
    parts = _thinned(splits(tasks, held_out, folds, context_size, by, seed))
    goal = goal or partial(calibrated_density, level=level)
    outcomes: list[tuple[Choice, Scores | FitError]] = []

    def run(choices: list[Choice]) -> list[float]:
        settings = [_options(fixed, values, choice) for choice in choices]
        jobs = [[(fit_and_score, each, split, level) for split in parts] for each in settings]
        label = f"trials {len(outcomes) + 1} to {len(outcomes) + len(choices)}"
        scored = score_all(jobs, executor, label if progress else None)
        outcomes.extend(zip(choices, scored, strict=True))
        return [goal(each) if isinstance(each, Scores) else -math.inf for each in scored]

    reached = _search(values, run, trials, child_seed(seed))
    choice, scores = outcomes[int(np.argmax(reached))]
    if isinstance(scores, FitError):
        raise scores
    best = _options(fixed, values, choice)
    posterior = fit_quietly(best, tasks, child_seed(seed, 0))
    training = replace(posterior.training, is_tuned=True)
    if isinstance(held_out, Episodes):  # they chose the fit, so they cannot certify it
        training = training.having_seen("validate", Episodes(*map(posterior.conformed, held_out)))
    elif held_out is not None:
        training = training.having_seen("validate", posterior.conformed(held_out))
    posterior = replace(posterior, training=training)
    return Tuning(public(posterior), best, _table(values, outcomes, reached))


def _thinned(parts: list[Split]) -> list[Split]:
    """A task's errors are correlated, so scoring all of a long query buys little."""
    count = sum(len(split.test.query) for split in parts)
    most = max(_MIN_QUERY_SIZE, _POINTS_TO_SCORE // max(1, count))
    return [
        Split(train, Episodes(context, query.split_points(most, seed=seed).context), seed)
        for train, (context, query), seed in parts
    ]


def calibrated_density(scores: Scores, level: float) -> float:
    """The log density alone would accept intervals that cover too much or too little."""
    if "coverage" not in scores:
        return scores.goodness
    miss = abs(scores["pooled_coverage"] - level) - np.nan_to_num(scores.per_task["coverage"].sem())
    return scores.goodness - _COST_OF_MISCOVERAGE * max(0.0, miss)


def _search(
    space: Space, run: Callable[[list[Choice]], list[float]], trials: int, seed: int
) -> list[float]:
    """Hand `run` rounds of new choices, and return the value of each, in their order."""
    trials = min(trials, math.prod(len(values) for values in space.values()))
    defaults = dict.fromkeys(space, 0)
    first = [defaults] + [defaults | {name: 1} for name in space if len(space[name]) > 1]
    known: dict[tuple[int, ...], float] = {}
    with _optuna() as optuna:
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, n_ei_candidates=4, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        ranges = {
            name: optuna.distributions.CategoricalDistribution(range(len(values)))
            for name, values in space.items()
        }
        for choice in first[:trials]:
            study.enqueue_trial(choice)
        while len(known) < trials:
            wanted = min(trials - len(known), _ROUND if known else len(first))
            asked: dict[tuple[int, ...], Any] = {}
            for _ in range(wanted * _PROPOSALS_FOR_A_NEW_CHOICE):
                trial = study.ask(ranges)
                key = tuple(trial.params[name] for name in space)
                if key in known:  # a repeat has nothing to teach
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                elif asked.setdefault(key, trial) is trial and len(asked) == wanted:
                    break
            if not asked:
                break
            reached = run([dict(zip(space, key, strict=True)) for key in asked])
            for (key, trial), value in zip(asked.items(), reached, strict=True):
                known[key] = -math.inf if math.isnan(value) else value
                study.tell(trial, known[key])
            if len(known) == len(first):
                gains = zip(first, known.values(), strict=True)
                helped = [choice for choice, value in gains if value > reached[0]]
                study.enqueue_trial({n: int(any(choice[n] for choice in helped)) for n in space})
    return list(known.values())


@contextmanager
def _optuna() -> Iterator[Any]:
    """Optuna without its log of each trial; the user's own verbosity is put back."""
    optuna = require("optuna", "tune")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)


def _checked_space(space: Mapping[str, Sequence[Any]], fixed: Options) -> Space:
    if not isinstance(space, Mapping) or not space:
        raise InputError('space must give values by name, as in {"lam": [math.inf, 50]}.')
    for name, values in space.items():
        if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
            raise InputError(f"space[{name!r}] must be a list of values to try, not {values!r}.")
        if name in fixed and name != "model":
            raise InputError(f"{name} is both fixed and in the space. Leave it out of one.")
    return {name: list(values) for name, values in space.items()}


def _options(fixed: Options, space: Space, choice: Choice) -> Options:
    options = {**fixed, **{name: space[name][i] for name, i in choice.items()}}
    model = options["model"]
    own = [field.name for field in fields(model)] if is_dataclass(model) else []
    if changes := {name: options.pop(name) for name in own if name in space}:
        options["model"] = replace(model, **changes)
    return checked(options)


def _change(name: str, default: Any, value: Any) -> str:
    """A setting in few words: of a part like the default, only the fields that differ."""
    if not is_dataclass(value) or type(value) is not type(default):
        return f"{name}={value!r}"
    pairs = ((f.name, getattr(default, f.name), getattr(value, f.name)) for f in fields(value))
    changed = [f"{name}.{field}={new!r}" for field, old, new in pairs if new != old]
    return ", ".join(changed) or f"{name}={value!r}"


def _table(
    space: Space, outcomes: list[tuple[Choice, Scores | FitError]], reached: list[float]
) -> pd.DataFrame:
    rows = []
    for (choice, scores), value in zip(outcomes, reached, strict=True):
        changes = ", ".join(_change(n, space[n][0], space[n][i]) for n, i in choice.items() if i)
        row: dict[str, Any] = {"goal": value}
        if isinstance(scores, Scores):
            row |= {n: scores[n] for n in ("log_density", "rmse", "accuracy") if n in scores}
            row |= {"coverage": scores["pooled_coverage"]} if "coverage" in scores else {}
        else:
            changes += f" (failed: {scores})"
        rows.append(row | {"changes": changes or "none"})
    table = pd.DataFrame(rows).rename_axis("trial")
    return table.sort_values("goal", ascending=False, kind="stable")
