"""Splits over tasks, and the job that fits on one side of a split and scores on the other."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..model.base import check_training_tasks
from ..posterior.guards import warn_of_outliers
from ..posterior.posterior import Posterior
from ..posterior.scores import Scores, as_episodes, evaluate
from ..runtime.isolation import child_seed
from ..runtime.jobs import uninterrupted
from ..settings import check_count
from ..tasks import Episodes, Tasks
from ..tasks.names import listing
from ..tasks.splitting import generator
from . import chains
from .start import Choices, fit

# The arguments of `fit` by name, with the model among them and without the tasks.
Options = Mapping[str, Any]

_STOPPING = ("stop_after", "validation", "patience")


class Split(NamedTuple):
    """Tasks to fit to, episodes to score on, and the seed of both."""

    train: Tasks
    test: Episodes
    seed: int


def fold_of_each(count: int, folds: int, seed: int | None) -> np.ndarray:
    """A random fold for each of `count` tasks, with no fold empty."""
    check_count("folds", folds, least=2)
    if count < 2:
        raise InputError("One task cannot be held out from itself. Give two tasks or more.")
    return generator(seed).permutation(count) % folds


def splits(
    tasks: Tasks,
    held_out: Tasks | Episodes | None,
    folds: int,
    context_size: float | None,
    by: str,
    seed: int,
) -> list[Split]:
    """The one split that `held_out` gives, or else `folds` of them."""
    check_training_tasks(tasks)
    warn_of_outliers(tasks)
    if held_out is not None:
        return [Split(tasks, as_episodes(held_out, context_size, by, seed), child_seed(seed, 0))]
    context, query = as_episodes(tasks, context_size, by, seed)
    fold = fold_of_each(len(tasks), folds, seed)
    scored = np.unique(fold[query.sizes > 0]).tolist()
    if not scored:
        raise InputError("No task has a point left to predict. Choose a smaller context_size.")
    return [
        Split(tasks[fold != k], Episodes(context[fold == k], query[fold == k]), child_seed(seed, k))
        for k in scored
    ]


def checked(options: Options) -> Options:
    """Refuse a name that `fit` does not take, before any fit has run."""
    known = ["model", *(field.name for field in fields(Choices)), *_STOPPING]
    if unknown := [name for name in options if name not in known]:
        raise InputError(
            f"{listing(unknown)} cannot be set here. The options are {', '.join(known)}."
        )
    return options


def fit_quietly(options: Options, tasks: Tasks, seed: int) -> Posterior:
    """One fit of a loop of fits. A seed among the options takes precedence."""
    given = {"seed": seed, "progress": False, **options}
    model = given.pop("model")
    return uninterrupted(fit(model, tasks, *split_options(given)))


def split_options(given: Options) -> tuple[Choices, chains.Options]:
    """The arguments of `fit` by name, as it takes them inside."""
    steering = {field.name for field in fields(chains.Options)}
    checked({name: each for name, each in given.items() if name not in steering})
    return (
        Choices(**{name: each for name, each in given.items() if name not in steering}),
        chains.Options(**{name: each for name, each in given.items() if name in steering}),
    )


def fit_and_score(options: Options, split: Split, level: float) -> Scores:
    """The job of one fold."""
    posterior = fit_quietly(options, split.train, split.seed)
    return evaluate(posterior, split.test, level, seed=split.seed)


def options_of(posterior: Posterior, count: int) -> dict[str, Any]:
    """The options that repeat a fit, as one chain, on `count` tasks of the same weight."""
    if stacking := posterior.stacking:
        return {**stacking.choices, "model": stacking.learner, "chains": None}
    earlier = posterior.leading_fit
    temperatures, schedule, data = earlier.temperatures, earlier.schedule, earlier.model.data
    method = earlier.method
    return {
        "model": earlier.model,
        "method": "vi" if method.name == "draws" else method,  # a saved autoguide
        "objective": earlier.objective,
        "lam": temperatures.lam * count / temperatures.tasks,
        "beta": temperatures.beta,
        "steps": None if method.stops_itself else schedule.steps,
        "stop_after": None
        if method.needs_fixed_target
        else max(1, *(c.state.step for c in earlier.chains)),
        "learning_rate": schedule.learning_rate,
        "decay": schedule.decay,
        "batch_size": None if method.needs_fixed_target else earlier.batch_size,
        "chains": 1,
        "dtype": data.dtype,
        "device": data.device,
    }
