"""Very many tasks, a few thousand at a time: here, or on an executor."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pandas as pd

from ..errors import InputError
from ..model.adaptation import Adaptation
from ..runtime.jobs import run_jobs
from ..tasks import Episodes, Tasks

if TYPE_CHECKING:
    from .hyper import HyperPosterior

Result = TypeVar("Result")

# The same wherever the chunks run, so that the results are too.
TASKS_AT_ONCE = 2000


def check_paired(contexts: Tasks, queries: Tasks) -> None:
    """Refuse queries that, taken by position, would meet another task's context."""
    if len(contexts) != len(queries):
        raise InputError(
            f"There are {len(contexts)} contexts, but queries for {len(queries)} tasks. Give one "
            "set of inputs for each, in the same order; a set may be empty."
        )
    own, theirs = pd.Index(contexts.labels), pd.Index(queries.labels)
    if not own.equals(theirs) and (astray := (own != theirs) & theirs.isin(own)).any():
        place = int(astray.argmax())
        raise InputError(
            f"At position {place} the context is of task {contexts[place].label!r}, but the query "
            f"is of task {queries[place].label!r}. Sort both tables by task."
        )


def chunks(posterior: "HyperPosterior", episodes: Episodes) -> list[Episodes]:
    """The episodes that have a query, in chunks and in the posterior's encoding."""
    context, query = map(posterior.conformed, episodes)
    check_paired(context, query)
    asking = np.flatnonzero(query.sizes)
    if not len(asking):
        raise InputError("No task has a point left to predict. Choose a smaller context_size.")
    parts = np.split(asking, range(TASKS_AT_ONCE, len(asking), TASKS_AT_ONCE))
    return [Episodes(context[part], query[part]) for part in parts]


def over_chunks(
    function: Callable[["HyperPosterior", Episodes], Result],
    posterior: "HyperPosterior",
    episodes: Episodes,
    executor: Executor | None,
    progress: str | None,
) -> list[Result]:
    """`function` of each chunk. It gets the posterior without what a prediction does not need."""
    light = replace(posterior, tasks=None, records={})
    jobs = [(light, chunk) for chunk in chunks(posterior, episodes)]
    return run_jobs(function, jobs, executor, progress)


def predict_table(
    posterior: "HyperPosterior",
    episodes: Episodes,
    level: float,
    adaptation: Adaptation,
    seed: int | None,
    executor: Executor | None,
    progress: bool,
) -> pd.DataFrame:
    """See `HyperPosterior.predict_table`."""
    table = partial(_table, level=level, adaptation=adaptation, seed=seed)
    parts = over_chunks(table, posterior, episodes, executor, "predicting" if progress else None)
    return pd.concat(parts).sort_index(kind="stable")


def _table(
    posterior: "HyperPosterior",
    episodes: Episodes,
    level: float,
    adaptation: Adaptation,
    seed: int | None,
) -> pd.DataFrame:
    adapted = posterior.adapt_many(episodes.context, method=adaptation, seed=seed)
    return adapted.predict(episodes.query).to_frame(level).set_axis(episodes.query.rows)
