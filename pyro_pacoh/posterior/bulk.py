"""Very many tasks, a few thousand at a time: here, or on an executor."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd

from ..errors import InputError
from ..model.solver import SolverLike
from ..runtime.jobs import run_jobs
from ..tasks import Episodes
from ..tasks.episodes import paired
from .task import Adapter

Result = TypeVar("Result")

# The same wherever the chunks run, so that the results are too.
TASKS_AT_ONCE = 2000


def chunks(posterior: Adapter, episodes: Episodes) -> list[Episodes]:
    """The episodes that have a query, in chunks and in the posterior's encoding."""
    context, query = paired(
        posterior.conformed(episodes.context), posterior.conformed(episodes.query)
    )
    asking = np.flatnonzero(query.sizes)
    if not len(asking):
        raise InputError("No task has a point left to predict. Choose a smaller context_size.")
    if len(asking) == len(query) <= TASKS_AT_ONCE:
        return [Episodes(context, query)]
    parts = np.split(asking, range(TASKS_AT_ONCE, len(asking), TASKS_AT_ONCE))
    return [Episodes(context[part], query[part]) for part in parts]


def over_chunks(
    function: Callable[[Adapter, Episodes], Result],
    posterior: Adapter,
    episodes: Episodes,
    executor: Executor | None,
    progress: str | None,
) -> list[Result]:
    """`function` of each chunk. An executor gets the posterior without its training tasks."""
    light = posterior if executor is None else posterior.without_tasks()
    jobs = [(light, chunk) for chunk in chunks(posterior, episodes)]
    return run_jobs(function, jobs, executor, progress, is_local=True)  # copies would double memory


def predict_table(
    posterior: Adapter,
    episodes: Episodes,
    level: float,
    adaptation: SolverLike,
    seed: int | None,
    executor: Executor | None,
    progress: bool,
) -> pd.DataFrame:
    """See `Posterior.predict_table`."""
    table = partial(_table, level=level, adaptation=adaptation, seed=seed)
    parts = over_chunks(table, posterior, episodes, executor, "predicting" if progress else None)
    return pd.concat(parts).sort_index(kind="stable")


def _table(
    posterior: Adapter,
    episodes: Episodes,
    level: float,
    adaptation: SolverLike,
    seed: int | None,
) -> pd.DataFrame:
    adapted = posterior.adapt_many(episodes.context, method=adaptation, seed=seed)
    return adapted.predict(episodes.query).to_frame(level).set_axis(episodes.query.rows)
