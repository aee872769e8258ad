"""What a model needs beyond the observations: no gaps, and times from each task's start."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .columns import spans
from .imputation import Imputer
from .levels import UNKNOWN
from .observations import Observations, shifted


class Completed(NamedTuple):
    """The arrays of `Tasks`."""

    x: np.ndarray
    y: np.ndarray
    covariates: np.ndarray
    extras: dict[str, np.ndarray]
    task_extras: dict[str, np.ndarray]


def complete(observed: Observations, context: Observations | None = None) -> Completed:
    """Impute the gaps, or refuse them if the schema keeps none.

    A task's other rows inform a gap. Those of a `context` do so in their place, which keeps one
    query's prediction independent of the others.
    """
    schema, y, covariates = observed.schema, observed.y, observed.covariates
    x, extras, task_extras = _since_start(observed), dict(observed.measures), dict(observed.sources)
    if schema.since_start:
        task_extras["starts"] = observed.starts
    if schema.pooled:
        extras["levels"], task_extras["levels"] = _levels(observed), observed.task_levels
    if schema.imputer is None:
        for task, feature in np.argwhere(np.isnan(covariates))[:1]:
            name = next(c.name for c, span in spans(schema.covariates) if feature < span.stop)
            raise _lacking(observed, task, f"the covariate {name!r}")
        return Completed(x, y, covariates, extras, task_extras)

    table = _features(observed, x)
    by_task = observed.owners, table, observed.owners
    if context is not None:
        by_task = observed.owners, _features(context, _since_start(context)), context.owners
    imputed = schema.imputer((*schema.covariates, *schema.inputs), table, by_task)
    x, extras["gaps"] = (np.ascontiguousarray(part[:, schema.n_covariates :]) for part in imputed)
    # From the other covariates alone, so that a task has the same ones whatever its rows.
    covariates, task_extras["covariate_gaps"] = schema.imputer(schema.covariates, covariates)
    extras["covariate_gaps"] = task_extras["covariate_gaps"][observed.owners]
    extras["observed"] = ~np.isnan(y)
    fillers = np.reshape(schema.imputer.fillers, schema.y_shape)
    if "trials" in extras:
        fillers = np.minimum(fillers, extras["trials"].reshape(-1, *[1] * fillers.ndim))
    return Completed(x, np.where(extras["observed"], y, fillers), covariates, extras, task_extras)


def with_own_imputer(observed: Observations) -> Observations:
    """The same, with an imputer that is learned from them alone, if the schema keeps gaps."""
    schema = observed.schema
    if not schema.keep_missing:
        return observed
    features = _features(observed, _since_start(observed))
    imputer = Imputer.learn((*schema.covariates, *schema.inputs), features, observed.y)
    imputer = imputer.with_tasks(features, observed.owners, schema.n_covariates)
    return replace(observed, schema=replace(schema, imputer=imputer))


def _features(observed: Observations, x: np.ndarray) -> np.ndarray:
    return np.column_stack([observed.covariates[observed.owners], x])


def _since_start(observed: Observations) -> np.ndarray:
    return shifted(observed.schema, observed.x, -observed.starts[observed.owners])


def _levels(observed: Observations) -> np.ndarray:
    """A row that gives no level has its task's, if there is one."""
    schema, given = observed.schema, observed.levels
    levels = np.where(given != UNKNOWN, given, observed.task_levels[observed.owners])
    if not schema.keep_missing:
        for point, i in np.argwhere(levels == UNKNOWN)[:1]:
            name = schema.pooled[i].name
            raise _lacking(observed, observed.owners[point], f"the pooled column {name!r}")
    return levels


def _lacking(observed: Observations, task: int, what: str) -> InputError:
    who = observed.name_task(task)
    return InputError(
        f"{who[0].upper()}{who[1:]} has a missing (NaN) value in {what}. Give it, or fit to tasks "
        "made with keep_missing=True."
    )
