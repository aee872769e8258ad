"""Targets and predictions as columns of numbers, whatever their kind."""

from typing import NamedTuple

import numpy as np

from ..posterior.posterior import Posterior
from ..posterior.prediction import Prediction
from ..tasks import Schema, Tasks

_MOST_COPIES = 10


class Measured(NamedTuple):
    """Targets, (points, outputs), and which of them tell anything."""

    values: np.ndarray
    counts: np.ndarray


def output_names(schema: Schema) -> list[str]:
    """The targets; for classes without an order, their probabilities."""
    target, classes = schema.y_columns[0], schema.classes or ()
    if _is_nominal(schema):
        return [f"P({target}={each})" for each in classes]
    return [f"P({target}={classes[1]})"] if len(classes) == 2 else list(schema.y_columns)


def before_context(posterior: Posterior, tasks: Tasks) -> np.ndarray:
    """The expected outputs at the tasks' rows, were none of their targets known."""
    empty = tasks.select_points(np.zeros(len(tasks.x), bool))
    return expected(posterior.condition(empty).predict(tasks), tasks.schema)


def expected(prediction: Prediction, schema: Schema) -> np.ndarray:
    return prediction.probabilities if _is_nominal(schema) else _columns(prediction.mean)


def noise_variance(prediction: Prediction, schema: Schema) -> np.ndarray:
    if _is_nominal(schema):
        return prediction.probabilities * (1 - prediction.probabilities)
    return _columns(prediction.noise_stddev) ** 2


def measured(posterior: Posterior, tasks: Tasks) -> Measured:
    """The tasks' targets. A censored one is a draw beyond its limit, given the task's rows."""
    y, extras = _columns(tasks.y.numpy()), {k: v.numpy() for k, v in tasks.extras.items()}
    counts = _columns(extras["observed"]) if "observed" in extras else np.ones(y.shape, bool)
    if "weights" in extras:
        counts = counts & (extras["weights"] > 0)[:, None]
    if "censored" in extras and extras["censored"].any():
        drawn = posterior.knowing(tasks.labels).condition(tasks).predict(tasks).sample(64, seed=0)
        drawn = drawn.reshape(-1, *y.shape)
        is_beyond = extras["censored"][:, None] * (drawn - y) > 0
        first = np.take_along_axis(drawn, is_beyond.argmax(0)[None], 0)[0]
        y = np.where(is_beyond.any(0), first, y)
    if _is_nominal(tasks.schema):
        y = (y == np.arange(len(tasks.schema.classes or ()))).astype(float)
    return Measured(y, np.broadcast_to(counts, y.shape))


def row_weights(tasks: Tasks) -> np.ndarray:
    """How many rows each row stands for."""
    return tasks.extras["weights"].numpy() if "weights" in tasks.extras else np.ones(len(tasks.x))


def typical_rows(tasks: Tasks) -> np.ndarray:
    """The positions of rows, each as often as its weight says."""
    if "weights" not in tasks.extras:
        return np.arange(len(tasks.x))
    ends = np.cumsum(row_weights(tasks))
    count = int(np.clip(ends[-1].round(), len(ends), _MOST_COPIES * len(ends)))
    return np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count)


def thinned(tasks: Tasks, most_tasks: int, most_points: int) -> Tasks:
    """A random sample of the tasks, and of the points of each."""
    if len(tasks) > most_tasks:
        tasks = tasks[np.sort(np.random.default_rng(0).choice(len(tasks), most_tasks, False))]
    return tasks.split_points(most_points).context if tasks.sizes.max() > most_points else tasks


def _is_nominal(schema: Schema) -> bool:
    return len(schema.classes or ()) > 2 and not schema.targets[0].ordered


def _columns(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)
