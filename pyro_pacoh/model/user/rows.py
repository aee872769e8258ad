"""Whether the rows of a user's model have terms of their own, and can be padded."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution

from ...errors import PacohError
from ...runtime import distributions
from ...runtime.joint import Elliptical
from ...runtime.tracing import RunGiven, Sites, total
from ...tasks import Batch, Tasks
from ..hypotheses import over_columns
from .code import rows_of
from .continuation import RunContinued
from .mistakes import Trial
from .survey import varies
from .terms import are_by_row, by_row

_PADDING = 3
_CANNOT_RUN = (PacohError, RuntimeError, ValueError, IndexError)


def close(first: Tensor, second: Tensor) -> bool:
    """Whether two log densities are equal but for rounding."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def row_terms(trial: Trial) -> Tensor | None:
    """Each row's log likelihood, if the sites have a term for each."""
    terms, rows = trial.terms(), len(trial.task.x)
    if trial.hypotheses.capabilities.site_per_point:
        return None if len(terms) % rows else by_row(terms, rows, True)
    return by_row(terms, rows) if are_by_row(terms, rows) else None


def continued(trial: Trial, task: Batch) -> Trial:
    """The trial on a task that begins with its own."""
    run = RunContinued(trial.prior.latent)
    run.call(trial.hypotheses.model.prior, trial.phi, task.x, task.covariates, **task.extras)
    return trial.again(task, run.unconstrained().to(trial.z))


def how_rows_relate(trial: Trial, tasks: Tasks) -> dict[str, Any]:
    """Whether each point has its own term, and whether that depends on the other points."""
    capabilities, task, size = trial.hypotheses.capabilities, trial.task, len(trial.task.x)
    reads_rows = capabilities.prior_reads_rows or _prior_reads_rows(trial)
    padded, terms = None, row_terms(trial)
    with suppress(*_CANNOT_RUN):  # it may be written for one size
        padded = continued(trial, rows_of(task, [*range(size), *[0] * _PADDING]))
    is_pointwise = terms is not None and (padded is None or row_terms(padded) is not None)
    # Without variation, copies would not move a mean or a spread, and a trial would prove nothing.
    can_pad = is_pointwise and varies(task.x) and varies(task.y) and keeps_terms(trial, padded)
    is_alone = not reads_rows and not capabilities.site_per_point
    stands_alone = can_pad and is_alone and _stands_alone(trial)
    # In a long table a query's rows are further rows of its task. Three functions get it alone.
    follows = can_pad and is_alone and not stands_alone and capabilities.task_axes is not None
    return {
        "follows_context": follows,
        "prior_reads_rows": reads_rows,
        "is_pointwise": is_pointwise,
        "can_pad": stands_alone,
        "can_pad_evidence": can_pad and not stands_alone and _pads_safely(trial, padded),
        "has_factors": any(site.is_factor or site.is_masked for site in trial.observed.values()),
        "ordered_by": _sorted_column(tasks) if follows or _is_sequence(trial) else None,
    }


def mixes_rows(trial: Trial) -> bool:
    """Whether further rows change what is predicted of the earlier ones, as `x.mean()` does."""
    hypotheses, size = trial.hypotheses, len(trial.task.x)
    known = hypotheses.capabilities
    if known.can_pad or known.predicts_after_context or known.cannot_predict or size < 2:
        return False
    rows, found = rows_of(trial.task, slice(size - 1)), []
    with suppress(*_CANNOT_RUN):  # it may be written for one size
        for task in (trial.task, rows):
            outputs = hypotheses.outputs(trial.again(task).hypothesis, task)
            found.append(over_columns(_mean_or_density, outputs, task.y)[: size - 1])
        return not close(*found)
    return False


def _mean_or_density(fn: Distribution, y: Any) -> Tensor:
    return fn.mean if isinstance(fn, Delta) else distributions.log_prob(fn, y)


def _prior_reads_rows(trial: Trial) -> bool:
    """Whether a latent of the likelihood has a distribution that depends on the inputs."""
    if not trial.hypotheses.capabilities.likelihood_has_latents:
        return False
    try:
        other = trial.again(
            trial.hypotheses.model.example._replace(covariates=trial.task.covariates)
        )
    except PacohError:
        return True
    return not close(other.prior.log_prior(), trial.prior.log_prior())


def keeps_terms(trial: Trial, longer: Trial | None) -> bool:
    """Whether further rows leave the terms of the earlier ones unchanged."""
    before, after = row_terms(trial), longer and row_terms(longer)
    if longer is None or before is None or not isinstance(after, Tensor):
        return False
    for name, site in trial.prior.latent.items():
        own, later = site.log_prob(), longer.prior.latent[name].log_prob()
        is_elementwise = not distributions.base(site.fn).event_shape
        if is_elementwise and not close(own, later[tuple(map(slice, own.shape))]):
            return False
    return close(before, after[: len(before)])


def _stands_alone(trial: Trial) -> bool:
    terms: Any = row_terms(trial)
    try:
        alone: Any = [row_terms(trial.again(rows_of(trial.task, [row]))) for row in (0, -1)]
    except PacohError:
        return False
    return all(each is not None for each in alone) and close(torch.cat(alone), terms[[0, -1]])


def _pads_safely(trial: Trial, padded: Any) -> bool:
    """Whether the latents of padded rows are proper, so that they integrate to one."""
    for name, site in trial.prior.latent.items():
        longer = padded.prior.latent[name]
        if Elliptical.describes(site.fn) and site.value.shape != longer.value.shape:
            return False  # copies of a point would make a covariance singular
    return bool(total([padded.prior.log_prior(), *padded.terms()]).isfinite())


def _is_sequence(trial: Trial) -> bool:
    """Whether the density changes with the order of the rows."""
    capabilities, task, size = trial.hypotheses.capabilities, trial.task, len(trial.task.x)
    is_joint = row_terms(trial) is None
    if not (capabilities.grows or capabilities.site_per_point or is_joint):
        return False
    order = torch.cat([torch.arange(1, size, 2), torch.arange(0, size, 2)]).to(task.x.device)
    values = {name: site.value for name, site in trial.prior.latent.items()}
    moved = {
        name: v.index_select(v.shape.index(size), order) if size in v.shape else v
        for name, v in values.items()
    }

    def log_joint(given: Sites, rows: Batch) -> Tensor:
        run = RunGiven(given)
        run.call(trial.hypotheses.model.joint, trial.phi, rows)
        return total([site.log_prob() for site in (run.latent | run.observed).values()])

    with suppress(*_CANNOT_RUN):
        before = log_joint(values, task)
        return not any(close(before, log_joint(v, rows_of(task, order))) for v in (values, moved))
    return True


def _sorted_column(tasks: Tasks) -> int | None:
    if tasks.schema.image_shape:
        return None
    steps = np.diff(tasks.x.numpy(), axis=0)[np.diff(tasks.owners) == 0]
    return next(iter(np.flatnonzero((steps >= 0).all(0) & steps.any(0)).tolist()), None)
