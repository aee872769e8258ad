"""The last step of reading: gaps are filled in, and times are counted from each task's start.

Both depend on more than one cell, so tasks are read, joined and paired *unfilled*: with NaN in
their gaps, and times as they were. Models see only filled tasks.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .columns import spans
from .imputation import Imputer
from .levels import UNKNOWN
from .names import show
from .schema import Schema

if TYPE_CHECKING:
    from .collection import Tasks


def filled(tasks: "Tasks") -> "Tasks":
    """Unfilled tasks as a model needs them."""
    schema = tasks.schema
    if schema.pooled:
        tasks = _with_levels(tasks)
    if timed_features(schema):
        tasks = _from_start(tasks)
    if schema.imputer:
        return _imputed(tasks, schema.imputer)
    for task, feature in tasks.covariates.isnan().nonzero()[:1].tolist():
        name = next(c.name for c, span in spans(schema.covariates) if feature < span.stop)
        raise _lacking(tasks, task, f"the covariate {name!r}")
    return tasks


def unfilled(tasks: "Tasks") -> "Tasks":
    """The inverse of `filled`."""
    if not tasks.extras and not tasks.task_extras:
        return tasks
    tasks = _with_gaps(tasks)
    if "starts" in tasks.task_extras:
        return replace(tasks, x=shifted(tasks, tasks.task_extras["starts"]))
    return tasks


def imputed_anew(tasks: "Tasks", imputer: Imputer | None = None) -> "Tasks":
    """Filled tasks with their gaps filled by `imputer`, or by one that they alone teach."""
    tasks, schema, is_own = _with_gaps(tasks), tasks.schema, imputer is None
    if imputer is None:
        table = np.column_stack([tasks.covariates.numpy()[tasks.owners], tasks.x.numpy()])
        imputer = Imputer.learn((*schema.covariates, *schema.inputs), table, tasks.y.numpy())
    tasks = replace(tasks, schema=replace(schema, imputer=imputer), own_imputer=is_own)
    return _imputed(tasks, imputer)


def learned(tasks: "Tasks") -> "Tasks":
    """`filled` for tasks that no fit has taught how."""
    if not tasks.schema.keep_missing:
        return filled(tasks)
    tasks = _with_levels(tasks) if tasks.schema.pooled else tasks
    return imputed_anew(_from_start(tasks) if timed_features(tasks.schema) else tasks)


def _with_gaps(tasks: "Tasks") -> "Tasks":
    x, y, covariates = tasks.x, tasks.y, tasks.covariates
    extras, task_extras = dict(tasks.extras), dict(tasks.task_extras)
    if "gaps" in extras:
        x = x.masked_fill(extras.pop("gaps") > 0, torch.nan)
        y = y.masked_fill(~extras.pop("observed"), torch.nan)
        del extras["covariate_gaps"]
    if "covariate_gaps" in task_extras:
        covariates = covariates.masked_fill(task_extras.pop("covariate_gaps") > 0, torch.nan)
    return replace(
        tasks,
        x=x,
        y=y,
        covariates=covariates,
        extras=extras,
        task_extras=task_extras,
        own_imputer=False,
    )


def timed_features(schema: Schema) -> list[int]:
    """The positions in x of the inputs that count from each task's start."""
    return [span.start for c, span in spans(schema.inputs) if c.since_start]


def starts_of(tasks: "Tasks") -> Tensor:
    """Each unfilled task's start in those inputs: as recorded, or else its earliest value."""
    times = tasks.x.numpy()[:, timed_features(tasks.schema)]
    earliest = np.full((len(tasks), times.shape[1]), np.nan)
    np.fmin.at(earliest, tasks.owners, times)
    starts = tasks.task_extras.get("starts", torch.from_numpy(earliest))
    return starts.where(~starts.isnan(), torch.from_numpy(earliest))


def own_levels(tasks: "Tasks") -> Tensor:
    """Each task's level of the pooled columns that describe whole tasks, (n, P), or `UNKNOWN`."""
    per_task = torch.from_numpy(np.array([c.per_task for c in tasks.schema.pooled], bool))
    unknown = torch.from_numpy(np.full((len(tasks), len(per_task)), UNKNOWN))
    return tasks.task_extras.get("levels", unknown).where(per_task, unknown)


def _from_start(tasks: "Tasks") -> "Tasks":
    starts = starts_of(tasks)
    x = shifted(tasks, -starts)
    return replace(tasks, x=x, task_extras={**tasks.task_extras, "starts": starts})


def shifted(tasks: "Tasks", by: Tensor) -> Tensor:
    """x, with each task's `by` added to the inputs that count from its start."""
    x = tasks.x.clone()
    x[:, timed_features(tasks.schema)] += by[tasks.owners]
    return x


def _with_levels(tasks: "Tasks") -> "Tasks":
    """A row that gives no level has its task's, if there is one."""
    pooled, levels = tasks.schema.pooled, tasks.extras["levels"]
    levels = levels.where(levels != UNKNOWN, own_levels(tasks)[tasks.owners])
    if not tasks.schema.keep_missing:
        for point, i in (levels == UNKNOWN).nonzero()[:1].tolist():
            raise _lacking(tasks, tasks.owners[point], f"the pooled column {pooled[i].name!r}")
    return replace(tasks, extras={**tasks.extras, "levels": levels})


def _imputed(tasks: "Tasks", imputer: Imputer) -> "Tasks":
    schema, owners, given = tasks.schema, tasks.owners, tasks.covariates.numpy()
    # From the other covariates alone, so that a task has the same ones whatever its rows.
    covariates, covariate_gaps = map(torch.from_numpy, imputer(schema.covariates, given))
    table = np.column_stack([given[owners], tasks.x.numpy()])
    x, gaps = (
        torch.from_numpy(part[:, schema.n_covariates :].copy())
        for part in imputer((*schema.covariates, *schema.inputs), table)
    )
    observed = ~tasks.y.isnan()
    fillers = tasks.y.new_tensor(imputer.fillers).reshape(schema.y_shape)
    if "trials" in tasks.extras:
        fillers = fillers.minimum(tasks.extras["trials"].reshape(-1, *[1] * fillers.dim()))
    extras = {"observed": observed, "gaps": gaps, "covariate_gaps": covariate_gaps[owners]}
    return replace(
        tasks,
        x=x,
        y=tasks.y.where(observed, fillers),
        covariates=covariates,
        extras={**tasks.extras, **extras},
        task_extras={**tasks.task_extras, "covariate_gaps": covariate_gaps},
    )


def _lacking(tasks: "Tasks", task: int, what: str) -> InputError:
    who = f"Task {show(tasks.labels[task])}" if tasks.labelled else "The task"
    return InputError(
        f"{who} has a missing (NaN) value in {what}. Give it, or fit to tasks made with "
        "keep_missing=True."
    )
