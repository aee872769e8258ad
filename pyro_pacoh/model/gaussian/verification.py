"""Holds a reading of a program to the program's own density, numerically."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...inference.target import frame_of
from ...runtime.batching import over_rows
from ...runtime.tracing import Run, RunAt, Sites, total
from ...tasks import Batch, Tasks
from ..program import Program
from .declared import Declared
from .exact import NormalTargets
from .observations import NotGaussianError
from .probed import Probed
from .program import GaussianProgram, RunStandardised, TaskPrior

# Of the hypotheses, in the prior's standard deviations. Far ones show what is only nearly linear.
_DISTANCES = (1.0, -1.0, 8.0)
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3}
_FEW_TASKS, _FEW_ROWS = 2, 7
_MANY_TASKS, _SIZES = 16, 6


def some_prior(model: Program) -> Sites:
    """A φ near the centre of the hyper-prior, where no term vanishes by symmetry."""
    centre, spread = (vector[0].to(**model.data.like) for vector in frame_of(model.hyper_prior))
    z = centre + 0.3 * spread.clamp(max=1) * torch.randn_like(centre)
    return RunAt(z).call(model.hyper_prior)


def small_batch(model: Program, tasks: Tasks) -> Batch:
    """A few rows of a few of the largest tasks, without padding."""
    chosen = np.resize(np.argsort(-tasks.sizes, kind="stable")[:_FEW_TASKS], _FEW_TASKS)
    size = int(tasks.sizes[chosen].min())
    rows = torch.linspace(0, size - 1, min(size, _FEW_ROWS)).long().to(model.data.device)
    parts = [model.data.batch(tasks, [i]).take(points=rows[None]) for i in chosen]
    return tree_map(lambda *each: torch.cat(each), *parts)


def varied_batches(model: Program, tasks: Tasks) -> list[Batch]:
    """Whole tasks of several sizes: a large one first, then those with the extreme inputs."""
    x = tasks.x.flatten(1)[:, :_MANY_TASKS]
    extremes = tasks.owners[torch.cat([x.argmin(0), x.argmax(0)]).numpy()]
    spread = np.linspace(0, len(tasks) - 1, _MANY_TASKS).astype(int)
    chosen = pd.unique(np.concatenate([[tasks.sizes.argmax()], extremes, spread]))[:_MANY_TASKS]
    sizes = tasks.sizes[chosen]
    return [model.data.batch(tasks, chosen[sizes == size]) for size in pd.unique(sizes)[:_SIZES]]


def looks_linear(program: Probed, phi: Sites, batch: Batch) -> bool:
    """A first test, by a few runs, that spares a network all the work of probing it.

    The latents must also keep their meaning on other rows, unless those continue these.
    """
    task, first = batch.take(0), RunStandardised(None)
    try:
        with torch.no_grad():
            centre = program.run(first, phi, task).f
            standard = torch.randn(first.size).to(task.y)
            standard[first.scale] = 0
            runs = [RunStandardised(each) for each in (standard, -2 * standard, standard)]
            near, far = (program.run(run, phi, task).f for run in runs[:2])
            if not program.continues_context and program.model.data.capabilities.prior_reads_rows:
                program.run(runs[2], phi, batch.take(0, slice(1)))
                if not torch.allclose(runs[0].unconstrained(), runs[2].unconstrained()):
                    return False
            return is_close(2 * near + far, 3 * centre, task.y.dtype)
    except Exception:  # as in `holds`
        return False


def holds(program: GaussianProgram, phi: Sites, batches: list[Batch]) -> bool:
    """Whether the reading gives random hypotheses the likelihood that the Pyro code gives them.

    The prior's density needs no test: both take the same ε, which is standard normal.
    """
    try:
        with torch.no_grad():
            structure = program.structure
            if structure.has_scale and (structure.has_outer or not structure.is_conjugate):
                return False
            return all(_holds_on(program, phi, batch) for batch in batches)
    except Exception:  # code that was not written to be run in this way may fail in any way
        return False


def ignores_padding(program: GaussianProgram, phi: Sites, batch: Batch) -> bool:
    """Whether copies of the first row leave the prior of the others as it is."""
    size = batch.mask.shape[1]
    points = torch.arange(2 * size + 8, device=batch.y.device).expand(len(batch.y), -1)
    padded = batch.take(points=points.where(points < size, 0))._replace(mask=points < size)

    def fitted(rows: Batch) -> list[Tensor]:
        prior = program.read(phi, rows)
        functions, precision = prior.functions, torch.ones_like(prior.functions.mean)
        precision[:, size:] = 0
        values = [value.expand_as(precision) for value in prior.values.values()]
        return [part[:, :size] for part in (*functions.fitted(precision, precision)[1:], *values)]

    try:
        with torch.no_grad():
            return _tolerates_copies(program, phi, padded) and all(
                is_close(*pair, batch.y.dtype)
                for pair in zip(fitted(batch), fitted(padded), strict=True)
            )
    except Exception:  # code that was not written to be run in this way may fail in any way
        return False


def _tolerates_copies(program: GaussianProgram, phi: Sites, padded: Batch) -> bool:
    """Whether a covariance over the rows has a jitter that no rounding will outweigh."""
    if not program.continues_context:
        return True
    own = program.read(phi, padded).functions.own.factored()
    least = torch.linalg.svdvals(own.features).amin().square()
    return bool(least > 200 * torch.finfo(padded.y.dtype).eps * own.variance.amax())


def _holds_on(program: GaussianProgram, phi: Sites, batch: Batch) -> bool:
    model, prior = program.model, program.read(phi, batch)
    coordinates, found = prior.coordinates, []
    # A network may not allow `vmap`.
    looped = partial(over_rows, vectorize=False)
    over_tasks = looped if program.structure.has_head else model.hypotheses.over_tasks
    for distance in _DISTANCES:
        standard = torch.randn(coordinates.size).to(batch.y)
        standard[coordinates.columns] *= distance
        if isinstance(program, Declared) and program.structure.has_outer:
            prior = program.read(phi, batch, outer=standard * coordinates.outer.to(standard))
        traced, z = over_tasks(partial(_traced, model, phi, standard), batch)
        found.append((_log_likelihood(prior, standard, batch), traced))
        if program.structure.has_head:  # `LastLayer` takes the sites to be independent
            centre, spread = model.hypotheses.typical(phi, batch)
            found.append((centre + spread * standard, z))
    return bool(found[0][1].isfinite().all()) and all(
        is_close(*pair, batch.y.dtype) for pair in found
    )


def _traced(model: Program, phi: Sites, standard: Tensor, task: Batch) -> tuple[Tensor, Tensor]:
    """The log likelihood at ε, by the Pyro code for one task; and z."""
    prior, likelihood = RunStandardised(standard), Run()
    drawn = prior.call(model.prior, phi, task.x, task.covariates, **task.extras)
    likelihood.call(model.likelihood, drawn, task.x, task.y, **task.extras)
    is_plain = all(site.is_plain for site in prior.latent.values())
    if prior.observed or likelihood.latent or not is_plain or prior.size != len(standard):
        raise NotGaussianError
    terms = total([site.log_prob() for site in likelihood.observed.values()])
    return terms, prior.unconstrained()


def _log_likelihood(prior: TaskPrior, standard: Tensor, batch: Batch) -> Tensor:
    """The same by the reading, as the solvers use it."""
    layout, whole, coordinates = (
        prior.functions.layout,
        prior.functions.factored(),
        prior.coordinates,
    )
    standard = standard.to(whole.mean)
    spread = variance = standard.new_ones(layout.groups)
    if prior.df is not None:
        spread = (-standard[coordinates.scale] / 2).exp().reshape(layout.groups)
    if prior.noise is not None:
        variance = prior.noise.variance(standard[coordinates.noise].reshape(layout.groups))
    u = spread[..., None] * standard[coordinates.columns[..., : whole.features.shape[-1]]]
    f = layout.outward(whole.mean + (whole.features @ u[..., None])[..., 0])
    powers = batch.powers(torch.ones_like(batch.sizes))
    if prior.is_conjugate:
        y, noise, log_constant = NormalTargets.of(prior, batch)
        factor = spread * variance.sqrt()
        terms = log_constant - factor.log() - ((y - f) / (factor * noise)).square() / 2
    else:
        y = batch.y.to(f).where(powers > 0, prior.likelihood.filler)
        terms = prior.likelihood.log_prob(prior.values, f, y)
    return (powers * terms).where(powers > 0, 0).flatten(1).sum(-1)


def is_close(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Beyond the range of a link, where both are vast or not finite, anything passes."""
    first, second, tolerance = first.double(), second.double(), _TOLERANCE[dtype]
    is_near = (first - second).abs() <= tolerance * (10 + second.abs())
    return bool((is_near | ~(second.abs() < 1e12)).all())
