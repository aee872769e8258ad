"""What must be true of a fit before a bound on it means anything."""

from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import InputError, ModelError, warn
from ..model.base import Model
from ..model.data import DataSpec
from ..posterior.fit import Fit
from ..posterior.overlaps import classes_of, classes_seen_before, copies, overlapping, seen_before
from ..posterior.posterior import Posterior
from ..runtime.isolation import child_seed, isolated
from ..runtime.tracing import RunAt, RunTypical, Site
from ..settings import check_count
from ..tasks import Scaling, Schema, Tasks
from ..tasks.names import listing
from .clusters import clusters_of, named_before

# The size of the largest task only chooses an estimator, and is no part of a hyper-prior.
_FRESH_WAY_OUT = "certify on fresh tasks: hold some out with tasks.split(), and pass them."

_FIXED_WAY_OUT = f"Set a few tasks aside and fit with scaling=those_tasks, or {_FRESH_WAY_OUT}"


class PriorDraws(NamedTuple):
    """K independent draws z from 𝒬, (K, D), and their mean of ln 𝒬(z)/𝒫(z).

    Where a bound for E_𝒬 has KL(𝒬 ‖ 𝒫), the same bound for these K priors has this mean, and its
    δ covers the drawing too: Markov's inequality applies to data and draws together. So no
    average over 𝒬 is estimated, and no Monte Carlo error arises.
    """

    z: Tensor
    kl: float


def draw_priors(fit: Fit, count: int, seed: int) -> PriorDraws:
    """Draws from the chains in turn, each judged by the density of its own chain."""
    check_count("draws", count)
    chains, rows, ratios = fit.chains, [], []
    with isolated(child_seed(seed, count)), torch.no_grad():
        for k in range(count):
            (z,), (log_density,) = chains[k % len(chains)].draw(1)
            run = RunAt(z)
            run.call(fit.model.hyper_prior)
            rows.append(z)
            ratios.append(float(log_density - run.log_prior()))
    return PriorDraws(torch.stack(rows), max(0.0, float(np.mean(ratios))))


def check_fresh(posterior: Posterior, tasks: Tasks) -> list[str]:
    """Refuse tasks that the fit has seen. The result notes what could not be checked."""
    fit, earlier = posterior.leading_fit, posterior.training.seen
    seen = seen_before(earlier, tasks)
    if seen.any():
        raise InputError(
            f"{seen.sum():,} of these {len(tasks):,} tasks are not fresh: the fit has seen their "
            "points, to train, validate, scale or calibrate "
            f"({listing(tasks.labels[seen].tolist(), 5)}). Leave them out; certify also takes the "
            'training tasks, with on="training". If equal values are a coincidence, pass '
            "assume_fresh=True."
        )
    if fit.tasks is None:
        raise InputError(
            "A saved prior holds nothing of its training tasks, so these cannot be checked against "
            "them. Pass those too, with training=, or if you know that these are new, pass "
            "assume_fresh=True."
        )
    _check_sources(posterior, tasks)
    if tasks.schema.task_column:
        _check_labels(tasks.labels[named_before(earlier, tasks.labels)].tolist())
    if not tasks.labelled:
        _check_rest(fit.tasks, tasks)
    if fit.scaled_by != "training tasks":
        sources = tasks, Tasks.concatenate([fit.tasks, tasks])
        if any(_is_scaled_by(fit.model, source) for source in sources):
            raise InputError(
                "These tasks are not fresh: the fit's scaling was learned from them. Fit with a "
                "scaling from other tasks, or leave scaling= out."
            )
    if not (uses := dict.fromkeys(each.use for each in earlier if each.tasks is None)):
        return []
    note = (
        f"None of these tasks served to {' or '.join(uses)} the fit. A saved prior does not hold "
        "those that did, so only that these are not the very same set was checked."
    )
    warn(note)
    return [note]


def _check_sources(posterior: Posterior, tasks: Tasks) -> None:
    """New tasks that were made from the classes or the series of seen ones are not fresh either."""
    earlier, seen, source = posterior.training.seen, np.zeros(len(tasks), bool), "series"
    if (classes := classes_of(tasks)) is not None:
        seen[tasks.owners[classes_seen_before(earlier, tasks, classes)]] = True
        source = "classes"
    elif not tasks.schema.classes:
        chains = overlapping(
            Tasks.concatenate([*(e.tasks for e in earlier if e.tasks is not None), tasks])
        )
        seen = np.isin(chains[-len(tasks) :], chains[: -len(tasks)])
    if seen.any():
        raise InputError(
            f"{seen.sum():,} of these {len(tasks):,} tasks are not fresh: they come from {source} "
            f"that the fit has seen ({listing(tasks.labels[seen].tolist(), 5)}). Set whole "
            f"{source} aside before making tasks. If this is a coincidence, pass assume_fresh=True."
        )


def _check_labels(known: list[Any]) -> None:
    """Later rows of a training task share no point with it, and yet are no new task."""
    message = (
        f"{len(known):,} of these tasks have the label of one that the fit has seen "
        f"({listing(known, 5)}), and further rows of a seen task certify nothing about new ones. "
        "Leave them out; if they are different tasks, pass assume_fresh=True."
    )
    if not all(str(label).isdigit() for label in known):
        raise InputError(message)
    if known:  # two tables may well both number their tasks from 1
        warn(message)


def _check_rest(seen: Tasks, tasks: Tasks) -> None:
    """Without labels, the two parts of a split task show in rows that fit together."""

    def extents(part: Tasks) -> pd.DataFrame:
        return pd.Series(part.rows).groupby(part.labels[part.owners]).agg(["min", "max", "size"])

    if seen.labelled:
        return
    old, new = extents(seen).align(extents(tasks), "inner", axis=0)
    spans = np.maximum(old["max"], new["max"]) - np.minimum(old["min"], new["min"]) + 1
    if (count := (spans == old["size"] + new["size"]).sum()) > max(2, len(new) / 2):
        warn(
            f"{count:,} of these tasks look like the other rows of training tasks, as split_points "
            "gives them, and those certify nothing about new ones. Hold out whole tasks with "
            "tasks.split(); if they are different tasks, pass assume_fresh=True."
        )


def training_tasks(posterior: Posterior, tasks: Tasks | None) -> Tasks:
    """The training tasks, if the fit allows a bound on them."""
    fit, training = posterior.leading_fit, posterior.training
    if posterior.stacking:
        raise ModelError(
            "Auto chose its members and their weights by looking at the training tasks, so those "
            f"bound nothing. Fit one model, or {_FRESH_WAY_OUT}"
        )
    if posterior.calibration:
        raise ModelError(
            "A calibration is for the mixture of the priors, and the training tasks bound one "
            f"prior at a time. Use the posterior from before calibrate, or {_FRESH_WAY_OUT}"
        )
    _check_encoding(posterior.schema)
    if not fit.method.has_density:
        raise ModelError(
            f"{fit.method!r} gives point masses, whose KL divergence from the hyper-prior is "
            f'infinite, so the training tasks bound nothing. Fit with method="vi", or '
            f"{_FRESH_WAY_OUT}"
        )
    if training.is_tuned:
        raise ModelError(
            "tune chose this fit's settings by looking at the training tasks, so its hyper-prior "
            f"was not fixed before they were seen. Tune on other tasks, or {_FRESH_WAY_OUT}"
        )
    tasks = posterior.tasks if tasks is None else posterior.conformed(tasks)
    if tasks is None:
        raise InputError("A saved prior holds no training data. Pass the training tasks.")
    if not training.is_of(tasks, in_any_order=True):
        raise InputError(
            f"These are not the {training.count:,} tasks that the fit was trained "
            f"on. Pass all of those, or {_FRESH_WAY_OUT}"
        )
    check_distinct(tasks)
    with isolated(0):
        _check_proper(fit.model)
        _check_scaling(fit, tasks)
        _check_statistics(posterior, tasks)
    return tasks


def _check_encoding(schema: Schema) -> None:
    """Refuse the options of a table that tie its rows to one another."""
    timed = [c.name for c in schema.inputs if c.since_start]
    causes = {
        "pooled": schema.pooled
        and f"tasks that share a level of {listing(c.name for c in schema.pooled)} are not "
        "independent, and the table's levels shape the hyper-prior",
        "keep_missing": schema.keep_missing
        and "gaps are filled by a rule that was learned from the training table",
        "since_start": timed
        and f"each row's {listing(timed)} depends on the other rows of its task",
    }
    for option, cause in causes.items():
        if cause:
            raise ModelError(
                f"With the option {option}, {cause}, so the training tasks bound nothing. Build "
                f"the tasks without it, or {_FRESH_WAY_OUT}"
            )


def check_distinct(tasks: Tasks) -> None:
    """Refuse tasks that are copies of one another."""
    if (repeated := copies(tasks)).any():
        raise InputError(
            f"{repeated.sum():,} of these {len(tasks):,} tasks are copies of others "
            f"({listing(tasks.labels[repeated].tolist(), 5)}), and would count as independent "
            "evidence. Give each task once; certify's draws= averages over several splits."
        )


def check_independent(tasks: Tasks) -> None:
    """Refuse tasks that share data or classes, for a bound that counts each in full."""
    if not (clusters := clusters_of(tasks)).are_single:
        raise InputError(
            f"This bound needs independent tasks, and these are not. {' '.join(clusters.notes)} "
            "Use certify, which allows for that."
        )


def _check_proper(model: Model) -> None:
    run = RunTypical()
    run.call(model.hyper_prior)
    if flat := [name for name, site in run.latent.items() if not _is_normalised(site)]:
        raise ModelError(
            f"The hyper-prior of {listing(flat, 5)} is flat, masked or scaled, as that of a "
            "pyro.param is, so there is no KL divergence from it. Draw it with pyro.sample from a "
            f"proper distribution, or {_FRESH_WAY_OUT}"
        )


def _is_normalised(site: Site) -> bool:
    fn: Any = site.fn
    while fn is not None:
        if isinstance(fn, dist.MaskedDistribution | dist.ImproperUniform):
            return False
        fn = getattr(fn, "base_dist", None)
    return site.mask is None and bool(torch.as_tensor(site.scale == 1).all())


def _is_scaled_by(model: Model, tasks: Tasks) -> bool:
    """Whether the model's scaling came from these tasks. A fixed design does not count."""
    used = _parts(model.data.scaling)
    for learn in (model.learn_scaling, Scaling.learn):
        whole, half = (_parts(learn(part)) for part in (tasks, _halves(tasks)[0]))
        matches = [
            _same(u, w) for u, w, h in zip(used, whole, half, strict=True) if not _same(w, h)
        ]
        # One equal figure, such as the mean of a column of zeros and ones, may be chance.
        if sum(matches) >= min(2, len(matches)) > 0:
            return True
    return False


def _check_scaling(fit: Fit, tasks: Tasks) -> None:
    """A scaling is part of the hyper-prior, since it decides what each φ means."""
    model, identity = fit.model, _parts(Scaling.identity(tasks.schema))
    is_identity = all(map(_same, _parts(model.data.scaling), identity))
    if not is_identity and (fit.scaled_by == "training tasks" or _is_scaled_by(model, tasks)):
        raise ModelError(
            "The scaling was learned from the training tasks, so the hyper-prior was not fixed "
            f"before they were seen. {_FIXED_WAY_OUT}"
        )


def _check_statistics(posterior: Posterior, tasks: Tasks) -> None:
    """What differs between two halves of the tasks was learned from them."""
    fit = posterior.leading_fit
    is_fixed = fit.scaled_by == "other tasks"
    if is_fixed and not posterior.training.has_separate_scale:
        raise ModelError(
            "The tasks given as scaling= cannot be told apart from the training tasks, so the "
            f"hyper-prior may not have been fixed before those were seen. {_FIXED_WAY_OUT}"
        )
    found = []
    for half in _halves(tasks):
        with isolated(0):
            found.append(
                _date_origins(half) | ({} if is_fixed else _learned(fit.model.inspect(half)))
            )
    first, second = found
    if learned := [k for k in first | second if not _same(first.get(k), second.get(k))]:
        raise ModelError(
            f"The model took {listing(learned, 5)} from the training tasks, so its hyper-prior was "
            f"not fixed before they were seen. {_FIXED_WAY_OUT}"
        )


def _learned(data: DataSpec) -> dict[str, Any]:
    """The tasks' sizes are taken as given."""
    return data.with_statistics(largest=0).statistics.flattened() | vars(data.capabilities)


def _date_origins(tasks: Tasks) -> dict[str, bool]:
    """Whether these tasks hold the day from which a column of dates is counted."""
    origins = {}
    for columns, values in (
        (tasks.schema.inputs, tasks.x),
        (tasks.schema.covariates, tasks.covariates),
    ):
        for column, end in zip(columns, np.cumsum([c.width for c in columns]), strict=True):
            if column.kind == "date":
                origins[f"the origin of {column.name}"] = bool(values[:, end - 1].min() == 0)
    return origins


def _halves(tasks: Tasks) -> tuple[Tasks, Tasks]:
    return tasks[::2], tasks[1::2] if len(tasks) > 1 else tasks


def _parts(scaling: Scaling) -> list[Tensor]:
    return [getattr(scaling, field.name) for field in fields(scaling)]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.allclose(first, second, 1e-9, 1e-12)
    return type(first) is type(second) and bool(first == second)
