"""`fit`: a model, an objective and a method, put together and run on tasks."""

import hashlib
import os
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from .bounds.fingerprints import remember
from .diagnostics.metrics import as_episodes
from .errors import InputError, ModelError, warn
from .inference.approximation import Approximation
from .inference.infer import method_named
from .inference.method import Method, Schedule
from .inference.target import Target, frame_of
from .inference.training import Interrupted, Watch, begin, train
from .model.base import Model
from .model.objectives import Objective, objective_named
from .model.temperatures import Temperatures
from .model.views import MetaTarget
from .posterior.hyper import HyperPosterior, draw_from
from .runtime.isolation import child_seed, chosen_seed, isolated
from .settings import check_count
from .tasks import Episodes, Scaling, Tasks

_TASKS_TO_CHECK = 64
_LEAST_SAMPLE_SIZE = 2.0


def fit(
    model: Model,
    tasks: Tasks,
    method: str | Method | None = None,
    *,
    objective: str | Objective = "pacoh",
    context_size: int | None = None,
    lam: float | str | None = None,
    beta: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    decay: str = "cosine",
    batch_size: int | None = None,
    chains: int | None = None,
    scaling: Scaling | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int | None = None,
    progress: bool = True,
    stop_after: int | None = None,
    validation: Tasks | Episodes | None = None,
    patience: int = 5,
    checkpoint: str | os.PathLike[str] | None = None,
) -> HyperPosterior:
    """Learn a distribution over priors: 𝒬(φ) ∝ 𝒫(φ) exp(Σ w_i ln Z_i(φ)), w_i = λ/(nβ_i + λ).

    A setting left at None takes the value that suits the model. Ctrl-C ends the fit early and
    returns the steps so far, with a warning.

    Args:
        model: `GP()`, `Linear()`, `BNN()`, or a `MetaModel` of your own Pyro functions.
        method: "map", "vi", "svgd", "nuts", or a settings object such as `SVGD(particles=20)`.
        objective: what a task says about φ, by name or as a settings object.
        context_size: the size of the subsets, for an objective that takes them.
        lam: λ; a number, `math.inf`, "n" or "sqrt(n)".
        beta: β; by default each task's own size.
        steps, learning_rate, decay: the schedule. The rate is in units of the hyper-prior's
            spread, and `decay` is "cosine" or "constant".
        batch_size: tasks in one step. The target does not depend on it.
        chains: independent runs, whose priors are pooled.
        scaling: units for the model that are fixed beforehand, not learned from `tasks`.
        seed: the same seed gives the same fit. The one used is `posterior.seed`.
        stop_after: pause after this step; `posterior.resume()` goes on.
        validation: other tasks, scored 20 times in the schedule. The best state is kept, and the
            fit stops after `patience` scores without a better one.
        checkpoint: a file to which the fit so far is saved, 20 times in the schedule.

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
    model, seed = model.bind(tasks, scaling=scaling, dtype=dtype, device=device), chosen_seed(seed)
    with isolated(seed):
        defaults = model.defaults(tasks)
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
                "digest": _digest(tasks),
                "fixed_scaling": np.array([scaling is not None]),
            },
            tasks=tasks,
        )
        frame = tuple(vector.to(**model.data.like) for vector in frame_of(model.hyper_prior))
        target = replace(_target(posterior, tasks, method, frame), jitter=defaults.jitter)
        seeds = (child_seed(seed, chain) for chain in range(chains))
        starts = tuple(begin(model.hyper_prior, target, method, each) for each in seeds)
    return _advance(
        remember(replace(posterior, chains=starts), tasks),
        tasks,
        progress,
        stop_after,
        validation,
        patience,
        checkpoint,
    )


def resume(
    posterior: HyperPosterior,
    tasks: Tasks | None = None,
    *,
    progress: bool = True,
    stop_after: int | None = None,
    validation: Tasks | Episodes | None = None,
    patience: int = 5,
    checkpoint: str | os.PathLike[str] | None = None,
) -> HyperPosterior:
    """See `HyperPosterior.resume`."""
    if posterior.steps >= posterior.schedule.steps:
        return posterior
    if posterior.method.is_sampler:
        raise InputError("A chain of NUTS cannot be resumed, as its tuning is not kept. Fit again.")
    tasks = posterior.tasks if tasks is None else posterior.conformed(tasks)
    if tasks is None:
        raise InputError("A saved prior holds no training data. Pass the tasks: resume(tasks).")
    if not np.array_equal(_digest(tasks), posterior.records["digest"]):
        raise InputError(
            "These are not the tasks that the fit began with. Pass those, in the same order, or "
            "start a new fit."
        )
    posterior = replace(posterior, tasks=tasks)
    return _advance(posterior, tasks, progress, stop_after, validation, patience, checkpoint)


def _advance(
    posterior: HyperPosterior,
    tasks: Tasks,
    progress: bool,
    stop_after: int | None,
    validation: Tasks | Episodes | None,
    patience: int,
    checkpoint: str | os.PathLike[str] | None,
) -> HyperPosterior:
    """Train each chain from where it stands."""
    chains, method = list(posterior.chains), posterior.method
    if validation is not None and method.is_sampler:
        raise InputError("NUTS does not stop early. Leave out validation=.")
    episodes = None if validation is None else as_episodes(validation, None, "random", 0)
    posterior = remember(posterior, *(episodes or ()))

    def validate(chain: Approximation) -> float:
        return _with_chains(posterior, tasks, [chain]).evaluate(episodes).goodness  # type: ignore[arg-type]

    def save(position: int, chain: Approximation) -> None:
        so_far = [*chains[:position], chain, *chains[position + 1 :]]
        _with_chains(posterior, tasks, so_far).save(checkpoint)  # type: ignore[arg-type]

    with isolated(posterior.seed):
        target = _target(posterior, tasks, method, (chains[0].centre, chains[0].spread))
    for position, start in enumerate(chains):
        label = method.name + f" {position + 1}/{len(chains)}" * (len(chains) > 1)
        watch = Watch(
            label if progress else None,
            stop_after,
            validate if episodes else None,
            patience,
            partial(save, position) if checkpoint else None,
        )
        seed = child_seed(posterior.seed, position)
        try:
            with isolated(seed):
                chains[position] = train(start, target, posterior.schedule, seed, watch)
        except Interrupted as interruption:
            chains[position] = interruption.approximation
            warn(
                f"The fit was interrupted at step {chains[position].state.step} of "
                f"{posterior.schedule.steps}. This is the result so far; resume() goes on."
            )
            return replace(_with_chains(posterior, tasks, chains), interrupted=True)
    return _checked(_with_chains(posterior, tasks, chains), tasks)


def _target(posterior: HyperPosterior, tasks: Tasks, method: Method, frame: tuple) -> Target:
    model = posterior.model
    meta = MetaTarget(
        model,
        tasks,
        posterior.objective,
        posterior.temperatures,
        posterior.batch_size,
        fixed_noise=method.is_sampler,
    )
    return Target.of(meta, frame, vectorize=model.hypotheses.can_vectorize)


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


def _with_chains(
    posterior: HyperPosterior, tasks: Tasks, chains: list[Approximation]
) -> HyperPosterior:
    """The posterior of these chains, with the priors that its predictions will mix."""
    begun = tuple(chain for chain in chains if chain.state.step) or tuple(chains)
    with isolated(posterior.seed):
        count = max(
            posterior.model.defaults(tasks).priors,
            getattr(posterior.method, "particles", 1) * len(begun),
        )
        priors = draw_from(begun, count)
    return replace(posterior, chains=tuple(chains), priors=priors, interrupted=False)


def _checked(posterior: HyperPosterior, tasks: Tasks) -> HyperPosterior:
    """Record the estimator's effective sample size, and warn if it is too low to trust."""
    evidence = getattr(posterior.objective, "evidence", None)
    if evidence is None or evidence.is_exact:
        return posterior
    chosen = np.unique(np.linspace(0, len(tasks) - 1, _TASKS_TO_CHECK).astype(int))
    sample_size = np.median(posterior.evidence(tasks[chosen]).sample_size, 0)
    if np.median(sample_size) < _LEAST_SAMPLE_SIZE:
        warn(
            f"The evidence rests on about {np.median(sample_size):.1f} effective draws a task, so "
            f"it is too low and the prior may be off. In place of {evidence!r}, try "
            "objective=PACOH(ImportanceSampling()), or more samples."
        )
    return replace(posterior, records={**posterior.records, "sample_size": sample_size})


def _digest(tasks: Tasks) -> np.ndarray:
    digest = hashlib.sha256()
    for part in (tasks.offsets, tasks.x, tasks.y, tasks.covariates):
        for start in range(0, len(part), 4096):  # few-shot tasks gather their images on demand
            digest.update(np.ascontiguousarray(part[start : start + 4096]).ravel())
    return np.frombuffer(digest.digest(), np.uint8)
