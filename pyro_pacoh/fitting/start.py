"""Starting a fit: the model, the objective and the method, put together with their defaults."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from ..bounds.fingerprints import remember
from ..errors import InputError, ModelError
from ..inference.infer import method_named
from ..inference.method import Method, Schedule
from ..inference.target import frame_of
from ..inference.training import begin
from ..model.base import Model
from ..model.objectives import Objective, objective_named
from ..model.temperatures import Temperatures
from ..posterior.hyper import HyperPosterior
from ..runtime.isolation import child_seed, chosen_seed, isolated
from ..settings import check_count
from ..tasks import Episodes, Scaling, Tasks
from ..tasks.names import listing
from .chains import Options, advance, target_of
from .sharding import agreed_seed


def fit(
    model: Model,
    tasks: Tasks,
    method: str | Method | None = None,
    *,
    objective: str | Objective | None = None,
    context_size: int | None = None,
    lam: float | str | None = None,
    beta: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    decay: str = "cosine",
    batch_size: int | None = None,
    chains: int | None = None,
    scaling: Scaling | Tasks | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int | None = None,
    progress: bool = True,
    stop_after: int | None = None,
    validation: Tasks | Episodes | None = None,
    patience: int = 5,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    distributed: bool = False,
) -> HyperPosterior:
    """Learn a distribution over priors: 𝒬(φ) ∝ 𝒫(φ) exp(Σ w_i ln Z_i(φ)), w_i = λ/(nβ_i + λ).

    A setting left at None takes the value that suits the model. Ctrl-C ends the fit early and
    returns the steps so far, with a warning.

    Args:
        model: `GP()`, `Linear()`, `BNN()`, or a `MetaModel` of your own Pyro functions.
        method: "map", "vi", "svgd", "nuts", or a settings object such as `SVGD(particles=20)`.
        objective: what a task says about φ, by name or as a settings object; by default "pacoh".
        context_size: the size of the subsets, for an objective that takes them.
        lam: λ; a number, `math.inf`, "n" or "sqrt(n)".
        beta: β; by default each task's own size.
        steps, learning_rate, decay: the schedule. The rate is in units of the hyper-prior's
            spread, and `decay` is "cosine" or "constant".
        batch_size: tasks in one step. The target does not depend on it.
        chains: independent runs, whose priors are pooled.
        scaling: units for the model that are fixed beforehand, not learned from `tasks`; or other
            tasks, from which the model takes its units and all else that it reads off the data.
        seed: the same seed gives the same fit. The one used is `posterior.seed`.
        stop_after: pause after this step; `posterior.resume()` goes on.
        validation: other tasks, scored 20 times in the schedule. The best state is kept, and the
            fit stops after `patience` scores without a better one.
        checkpoint: a file to which the fit so far is saved, 20 times in the schedule.
        executor: a `concurrent.futures` executor that runs the chains.
        distributed: share each step's tasks among the processes of `torch.distributed`, which
            must all make this same call.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(pacoh.Linear(), tasks, steps=50, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).mean.shape
    (2,)
    """
    if not isinstance(model, Model):
        hint = f"Write {model.__name__}() with brackets." if isinstance(model, type) else ""
        raise InputError(
            f"model must be a model such as GP() or MetaModel(...), not {type(model).__name__}. "
            + (hint or "The call is fit(model, tasks).")
        )
    options = Options(progress, stop_after, validation, patience, checkpoint, executor, distributed)
    model, seed = model.bind(tasks, scaling=scaling, dtype=dtype, device=device), chosen_seed(seed)
    if distributed:
        seed = agreed_seed(seed, digest(tasks))
    with isolated(seed):
        defaults = model.defaults(tasks)
        objective = model.default_objective() if objective is None else objective
        objective = objective_named(objective).complete(model, tasks, context_size)
        defaults = objective.adjust(defaults)
        method = method_named(defaults.methods[0] if method is None else method, defaults.methods)
        chains = method.chains if chains is None else chains
        check_count("chains", chains)
        posterior = HyperPosterior(
            model,
            objective,
            Temperatures.of(tasks.sizes, defaults.lam if lam is None else lam, beta),
            Schedule(
                defaults.steps if steps is None else steps,
                defaults.learning_rate if learning_rate is None else learning_rate,
                decay,
            ),
            _batch_size(batch_size, defaults.batch_size, len(tasks), method, objective),
            seed,
            chains=(),
            priors=torch.empty(0),
            records={
                "size_range": np.array([tasks.sizes.min(), tasks.sizes.max()]),
                "digest": digest(tasks),
                "fixed_scaling": np.array([scaling is not None]),
                "fixed_facts": np.array([isinstance(scaling, Tasks)]),
            },
            tasks=tasks,
        )
        centre, spread = (vector.to(**model.data.like) for vector in frame_of(model.hyper_prior))
        target = replace(target_of(posterior, method, (centre, spread)), jitter=defaults.jitter)
        seeds = (child_seed(seed, chain) for chain in range(chains))
        starts = tuple(begin(model.hyper_prior, target, method, each) for each in seeds)
    if isinstance(scaling, Tasks):
        posterior = remember(posterior, scaling)
    return advance(remember(replace(posterior, chains=starts), tasks), options)


def resume(
    posterior: HyperPosterior, tasks: Tasks | None, given: Mapping[str, Any]
) -> HyperPosterior:
    """See `HyperPosterior.resume`."""
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"resume cannot set {listing(unknown)}, since a fit keeps the settings and the "
            f"schedule of {posterior.schedule.steps:,} steps that it began with. For others, call "
            f"fit again. The options here are {', '.join(known)}."
        )
    options = Options(**given)
    if posterior.steps >= posterior.schedule.steps:
        return posterior
    if posterior.method.is_sampler:
        raise InputError("A chain of NUTS cannot be resumed, as its tuning is not kept. Fit again.")
    tasks = posterior.tasks if tasks is None else posterior.conformed(tasks)
    if tasks is None:
        raise InputError("A saved prior holds no training data. Pass the tasks: resume(tasks).")
    if not np.array_equal(digest(tasks), posterior.records["digest"]):
        raise InputError(
            "These are not the tasks that the fit began with. Pass those, in the same order, or "
            "start a new fit."
        )
    return advance(replace(posterior, tasks=tasks), options)


def _batch_size(
    asked: int | None, default: int, count: int, method: Method, objective: Objective
) -> int:
    if asked is not None:
        check_count("batch_size", asked)
    if not method.is_sampler:
        return min(asked or default, count)
    if objective.fidelity == "surrogate":
        raise ModelError(
            f"NUTS needs a density, and {objective.name} gives only a gradient. Use method="
            '"map", "vi" or "svgd".'
        )
    if (asked or count) < count:
        raise ModelError('NUTS needs all tasks in every step. Leave out batch_size, or use "svgd".')
    return count


def digest(tasks: Tasks) -> np.ndarray:
    """A hash by which a fit knows its training tasks again."""
    digest = hashlib.sha256()
    for part in (tasks.offsets, tasks.x, tasks.y, tasks.covariates):
        for start in range(0, len(part), 4096):  # few-shot tasks gather their images on demand
            digest.update(np.ascontiguousarray(part[start : start + 4096]).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
