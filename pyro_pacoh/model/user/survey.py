"""A first look at a user's code: which sites it has, and how they change with a task's size."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...errors import ModelError, PacohError
from ...runtime import distributions
from ...runtime.tracing import RunTypical, Site
from ...tasks import Batch, Tasks
from ..checks import blaming
from ..data import DataSpec
from .code import Code, rows_of
from .parameters import Parameters

_MOST_COMBINATIONS = 256


@dataclass(frozen=True)
class _Trace:
    """The three functions, run on one task at the centre of every site."""

    rows: int
    shared: dict[str, Any]  # the shapes of hyper-parameters
    prior: RunTypical
    likelihood: RunTypical
    likelihood_has_parameters: bool

    @property
    def latent(self) -> dict[str, Site]:
        return self.prior.latent | self.likelihood.latent


def _trace(code: Code, task: Batch) -> _Trace:
    hyper, found = RunTypical(), Parameters({}, task.y.dtype)
    prior, likelihood = (RunTypical.at_first_values(task.y) for _ in range(2))
    with blaming("hyper_prior"), hyper, found.answering():
        code.hyper_prior()
    with blaming("prior"), prior, found.answering():
        hypothesis = code.prior(
            tree_map(found.cast, hyper.values), task.x, task.covariates, **task.extras
        )
    if hypothesis is None:
        raise ModelError("prior returned None. Return what the likelihood needs of its draws.")
    uses = found.uses
    shapes = f"It was given x of shape {tuple(task.x.shape)} and y of shape {tuple(task.y.shape)}."
    with blaming("likelihood", shapes), likelihood, found.answering():
        code.likelihood(hypothesis, task.x, task.y, **task.extras)
    shared = {name: site.value.shape for name, site in hyper.latent.items()}
    shared |= {name: declared.start.shape for name, declared in found.unknown.items()}
    return _Trace(len(task.x), shared, prior, likelihood, found.uses > uses)


def _trace_if_possible(code: Code, task: Batch) -> _Trace | None:
    try:
        return _trace(code, task)
    except PacohError:  # it may be written for one size, or for the data's range
        return None


def survey(code: Code, data: DataSpec, tasks: Tasks) -> DataSpec:
    """`data` with the capabilities that `MetaModel` needs in order to run at all."""
    task = richest_task(data, tasks)
    code.bound(data).check_arguments(task)
    data = code.divide(data, task)
    data = _with_example(code, data, tasks, task)
    code, size = code.bound(data), len(task.x)
    whole = _trace(code, task)
    sizes = ([*range(size), size - 1], slice(max(1, size // 2)))
    others = [rows_of(task, rows) for rows in sizes]
    others.append(task_at(data, tasks, int(tasks.sizes.argmin())))
    traces = [whole, *filter(None, (_trace_if_possible(code, each) for each in others))]
    _check_sites(whole)
    varying = _varying([{n: s.value for n, s in each.latent.items()} for each in traces])
    summed, discrete = _discrete_sites(traces, varying)
    grows = bool(varying - summed.keys())
    hidden = _varying([each.likelihood.deterministic for each in traces])
    hidden = set() if grows else hidden
    if whole.likelihood.deterministic and (
        blank := _trace_if_possible(code, task._replace(y=0 * task.y + 1))
    ):
        found = blank.likelihood.deterministic  # the prior has no y, so it cannot give these
        hidden |= {
            name
            for name, value in whole.likelihood.deterministic.items()
            if not torch.equal(value, found.get(name, value))
        }
    observed = [each.likelihood.observed.values() for each in traces]
    site_per_point = len({each.rows for each in traces}) > 1 and all(
        sum(not site.is_factor for site in sites) == each.rows
        for each, sites in zip(traces, observed, strict=True)
    )
    latent = [site for name, site in whole.latent.items() if name not in summed]
    return data.with_capabilities(
        evidence="importance",
        can_pad=False,
        likelihood_has_latents=bool(whole.likelihood.latent.keys() - summed.keys()),
        likelihood_has_parameters=whole.likelihood_has_parameters,
        hidden_sites=tuple(sorted({*summed, *hidden})),
        summed_sites=summed or None,
        discrete=discrete,
        has_continuous_latents=not all(distributions.is_enumerable(s.fn) for s in latent),
        grows=grows,
        prior_reads_rows=grows or code.prior_reads_rows,
        site_per_point=site_per_point,
        factor_sites=_factor_sites(traces, _trace_if_possible(code, task._replace(y=task.y + 1))),
    )


def _factor_sites(traces: list[_Trace], shifted: _Trace | None) -> tuple[str, ...]:
    """Sites that observe no target, but say that a row is censored or measure the whole task.

    One that measures each row's inputs is not among them, as it is no part of a target's density.
    """
    sites = {n: site for n, site in traces[0].likelihood.observed.items() if not site.is_factor}
    others = shifted.likelihood.observed if shifted else {}
    by_row = _varying([{n: s.value for n, s in t.likelihood.observed.items()} for t in traces])
    found = []
    for name, site in sites.items():
        if name in others and torch.isin(others[name].value, site.value).all():
            with blaming(f"Site {name!r}"):
                reads_y = not torch.equal(site.log_prob(), others[name].log_prob())
            found += [name] * (site.is_masked or reads_y or name not in by_row)
    return tuple(found) if len(found) < len(sites) else ()


def _varying(runs: list[dict[str, Tensor]]) -> set[str]:
    """The sites whose shape, or existence, differs between the runs."""
    shapes = [{name: value.shape for name, value in run.items()} for run in runs]
    return {
        name for each in shapes for name in each if any(s.get(name) != each[name] for s in shapes)
    }


def _check_sites(trace: _Trace) -> None:
    for name in trace.prior.observed:
        raise ModelError(
            f"prior has the observed site or factor {name!r}, so it is not a distribution that "
            "can be drawn from. Move the term to likelihood."
        )
    if not trace.likelihood.observed:
        forgotten = "".join(
            f" If {n!r} is the target, it needs obs=y." for n in list(trace.likelihood.latent)[-1:]
        )
        raise ModelError(
            "The model has no observed site. Add pyro.sample(..., obs=y), or give a loss with "
            f"pyro.factor.{forgotten}"
        )
    for name, site in (trace.latent | trace.likelihood.observed).items():
        if name in trace.latent and isinstance(distributions.base(site.fn), dist.ImproperUniform):
            raise ModelError(
                f"A task's latent {name!r} is ImproperUniform, so a task has no evidence and a new "
                "one no prior. Give it a proper distribution; only shared sites may be improper."
            )
        for frame in (frame for frame in site.plates if frame.size != frame.full_size):
            raise ModelError(
                f"The plate {frame.name!r} is subsampled, which would make the density random. "
                "Leave out subsample_size; fit(batch_size=...) subsamples the tasks."
            )


def _discrete_sites(
    traces: list[_Trace], varying: set[str]
) -> tuple[dict[str, int], tuple[int, ...]]:
    """How many values each point's own sites have, and each entry of the task's."""
    summed, entries = {}, []
    for name, site in traces[0].latent.items():
        if not distributions.is_enumerable(site.fn):
            continue
        with blaming(f"Enumerating site {name!r}"):
            count = len(distributions.base(site.fn).enumerate_support(expand=False))
        if name not in varying:
            entries += [count] * distributions.element_shape(site.fn).numel()
            continue
        if name in traces[0].prior.latent or not all(
            name in each.latent and each.latent[name].fn.batch_shape == (each.rows,)
            for each in traces
        ):
            raise ModelError(
                f"The discrete latent {name!r} grows with the points. It can be summed out if it "
                "is one site of likelihood, with one independent value a point, in the plate of "
                "points. For a Markov chain of states, observe y with dist.DiscreteHMM."
            )
        summed[name] = count
    for counts in (entries, summed.values()):
        if math.prod(counts) > _MOST_COMBINATIONS:
            raise ModelError(
                f"The discrete latents have {math.prod(counts):,} combinations of values, and at "
                f"most {_MOST_COMBINATIONS} are enumerated. Sum some out with "
                "dist.MixtureSameFamily or dist.DiscreteHMM, or make them continuous."
            )
    return summed, tuple(entries)


def _with_example(code: Code, data: DataSpec, tasks: Tasks, task: Batch) -> DataSpec:
    """If one row of ones will not do for code that runs without data, the inputs' range does."""
    x = tasks.x if not data.schema.image_shape else task.x
    extremes = torch.stack([x.amin(0), *[x.amax(0)] * max(1, len(task.x) - 1)])[-len(task.x) :]
    candidates = (data, data.with_statistics(example_x=extremes))
    plain, ranged = (_trace_if_possible(code.bound(d), d.example.take(0)) for d in candidates)
    if ranged is None or (plain is not None and plain.shared == ranged.shared):
        return data
    runs_without_data = ranged.likelihood.latent or ranged.likelihood_has_parameters
    is_needed = (
        runs_without_data or code.bound(data).prior_reads_rows or data.capabilities.shared_sites
    )
    return candidates[1] if is_needed else data


def task_at(data: DataSpec, tasks: Tasks, position: int) -> Batch:
    """One task, with measured values in place of its unmeasured targets."""
    task = data.batch(tasks, [position]).take(0)
    if (known := task.extras.get("observed")) is None:
        return task
    measured = tasks.y.where(tasks.extras["observed"], math.inf).amin(0).to(task.y)
    if "trials" in task.extras:
        measured = measured.minimum(task.extras["trials"].reshape(-1, *[1] * measured.dim()))
    return task._replace(y=task.y.where(known, measured))


def richest_task(data: DataSpec, tasks: Tasks) -> Batch:
    """A large task whose inputs and targets vary, on which most mistakes show."""
    largest = np.argsort(-tasks.sizes, kind="stable")[:100].tolist()
    found = (task_at(data, tasks, position) for position in largest)
    best = next((task for task in found if varies(task.x) and varies(task.y)), None)
    return best or task_at(data, tasks, largest[0])


def varies(values: Tensor) -> bool:
    """Whether copies of the first row would move the mean, if there are any columns."""
    return not values.shape[1:].numel() or not torch.allclose(values.mean(0), values[0])
