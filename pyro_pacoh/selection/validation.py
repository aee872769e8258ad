"""Cross-validation over tasks, or over time."""

from concurrent.futures import Executor
from typing import Any

from ..errors import InputError
from ..fitting.folds import checked, fit_and_score, splits
from ..fitting.start import Learner
from ..model.base import Model, check_training_tasks
from ..posterior.guards import warn_of_outliers
from ..posterior.scores import Scores, joined
from ..runtime.isolation import chosen_seed
from ..runtime.jobs import run_jobs
from ..settings import check_level
from ..tasks import Tasks
from .backtest import Backtest, Horizon, fit_and_forecast, rolling_splits


def cross_validate(
    model: Model | Learner,
    tasks: Tasks,
    *,
    folds: int = 5,
    context_size: float | None = None,
    by: str = "random",
    time: str | None = None,
    horizon: Horizon = None,
    level: float = 0.9,
    seed: int | None = 0,
    executor: Executor | None = None,
    progress: bool = True,
    **options: Any,
) -> Scores:
    """Score every task with a prior that was learned from the tasks of the other folds.

    With `time` this is a backtest. At each of `folds` origins the model is fitted to the rows up to
    then, and forecasts each task's next rows from its earlier ones. The scores then include those
    of the naive forecast, which repeats a task's last value, and have a table `per_origin`.

    Args:
        folds: how many fits to make; with as many as there are tasks, each is left out alone.
        context_size, by, level: how a held-out task is split and scored, as in `evaluate`.
        time: the input that is time.
        horizon: how far each fit forecasts: a number of the table's different times, or for dates
            a length such as "28D". By default the forecasts cover the later half of the times.
        executor: a `concurrent.futures` executor for the folds. The result is the same.
        options: those of `fit`. An objective's own context size goes in its settings object.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> scores = cross_validate(pacoh.Linear(), tasks, folds=2, steps=20, progress=False)
    >>> len(scores.per_task)
    20
    """
    check_level(level)
    settings = checked({"model": model, **options})
    if time is None:
        if horizon is not None:
            raise InputError("A horizon needs a time. Name that input with time=.")
        parts = splits(tasks, None, folds, context_size, by, chosen_seed(seed))
        jobs = [(settings, split, level) for split in parts]
        return joined(run_jobs(fit_and_score, jobs, executor, "folds" if progress else None))
    if context_size is not None or by != "random":
        raise InputError("In a backtest the context is the past. Leave out context_size and by.")
    check_training_tasks(tasks)
    origins = rolling_splits(tasks, time, horizon, folds, chosen_seed(seed))
    warn_of_outliers(tasks)
    forecasts = [(settings, split, level, time) for split in origins.values()]
    scores = run_jobs(fit_and_forecast, forecasts, executor, "origins" if progress else None)
    return Backtest.of(scores, list(origins))
