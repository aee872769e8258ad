"""Starting a fit: the model, the objective and the method, put together with their defaults."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import torch

from ..errors import InputError, ModelError
from ..inference.laplace import is_vague, near_the_mode
from ..inference.method import Method, Schedule
from ..inference.names import MethodLike, method_named
from ..inference.target import frame_of
from ..inference.training import begin
from ..model.base import Model
from ..model.defaults import is_small
from ..model.fallback import is_solved_on_tasks, sampled
from ..model.objectives import Objective, objective_named
from ..model.temperatures import Temperatures
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..posterior.training import Training, digest
from ..runtime.devices import check_computes
from ..runtime.isolation import child_seed, chosen_seed, isolated
from ..settings import Settings, check_count
from ..tasks import Scaling, Tasks
from ..tasks.names import listing
from .chains import Options, run, target_of
from .quality import has_smooth_density, needs_a_sampler, warn_if_poor, whole_target
from .recentring import recentred
from .sharding import agreed_seed


@dataclass(frozen=True)
class Choices:
    """The arguments of `fit` that decide its result."""

    method: MethodLike | None = None
    objective: str | Objective | None = None
    context_size: int | None = None
    lam: float | str | None = None
    beta: float | None = None
    steps: int | None = None
    learning_rate: float | None = None
    decay: str = "cosine"
    batch_size: int | None = None
    chains: int | None = None
    scaling: Scaling | Tasks | None = None
    dtype: torch.dtype | None = None
    device: torch.device | str | None = None
    seed: int | None = None


class Learner(Settings, ABC):
    """What `fit` takes in place of a model: it chooses and fits models of its own."""

    @abstractmethod
    def fit(self, tasks: Tasks, choices: Choices, options: Options) -> Posterior:
        """The mixture of the models that it chose."""

    @property
    @abstractmethod
    def own_models(self) -> Mapping[str, Model]:
        """The models that the user gave it, by name."""

    @abstractmethod
    def with_own_models(self, models: Mapping[str, Model]) -> "Learner":
        """The same settings with these in their place."""


def fit(model: Model | Learner, tasks: Tasks, choices: Choices, options: Options) -> Posterior:
    """Start the chains and run them."""
    if isinstance(model, Learner):
        return model.fit(tasks, choices, options)
    start = prepare(model, tasks, choices, options)
    tasks = cast(Tasks, start.tasks)
    training = Training.of(tasks, choices.scaling)
    found = run(start, training, options)
    if not is_solved_on_tasks(start.model, found.leading_fit.phis, tasks):
        start = prepare_bound(
            sampled(start.model), tasks, replace(choices, seed=start.seed), options
        )
        found = run(start, training, options)
    if choices.method is None and needs_a_sampler(found.leading_fit):
        choices = replace(choices, method="nuts", seed=start.seed)
        return run(prepare_bound(start.model, tasks, choices, options), training, options)
    return found


def prepare(model: Model, tasks: Tasks, choices: Choices, options: Options) -> Fit:
    """The fit before its first step."""
    if not isinstance(model, Model):
        hint = f"Write {model.__name__}() with brackets." if isinstance(model, type) else ""
        raise InputError(
            f"model must be a model such as Auto() or MetaModel(...), not {type(model).__name__}. "
            + (hint or "The call is fit(model, tasks).")
        )
    model = model.bind(tasks, scaling=choices.scaling, dtype=choices.dtype, device=choices.device)
    return prepare_bound(model, tasks, choices, options)


def prepare_bound(model: Model, tasks: Tasks, choices: Choices, options: Options) -> Fit:
    """`prepare` for a model that is bound already. It fills in the model's defaults."""
    scaling, seed = choices.scaling, chosen_seed(choices.seed)
    source: Any = "training tasks" if scaling is None else "user"
    check_computes(model.data.device)
    if options.distributed:
        seed = agreed_seed(seed, digest(tasks))
    with isolated(seed):
        defaults = model.defaults(tasks)
        objective = model.default_objective() if choices.objective is None else choices.objective
        objective = objective_named(objective).complete(model, tasks, choices.context_size)
        defaults = objective.adjust(defaults)
        if not has_smooth_density(objective):
            defaults = replace(defaults, work=math.inf)
        centre, spread = (vector.to(**model.data.like) for vector in frame_of(model.hyper_prior))
        size = centre.numel()
        usual = defaults.method(size) if _is_open(choices, options) else defaults.methods[0]
        method = method_named(_given(choices.method, usual), defaults.methods)
        chains = _given(choices.chains, method.chains)
        check_count("chains", chains)
        batch = _batch_size(choices.batch_size, defaults.batch_size, len(tasks), method, objective)
        if choices.steps is None:
            defaults = defaults.for_tasks(len(tasks), batch, method)
        posterior = Fit(
            model,
            objective,
            Temperatures.of(tasks.sizes, _given(choices.lam, defaults.lam), choices.beta),
            Schedule(
                _given(choices.steps, defaults.steps),
                _given(choices.learning_rate, defaults.learning_rate),
                choices.decay,
            ),
            batch,
            seed,
            chains=(),
            priors=torch.empty(0),
            tasks=tasks,
            weighs_priors=model.weighs_priors,
            scaled_by="other tasks" if isinstance(scaling, Tasks) else source,
        )
        if method.needs_fixed_target and (model := recentred(posterior)) is not posterior.model:
            posterior = replace(posterior, model=model)
            centre, spread = (each.to(**model.data.like) for each in frame_of(model.hyper_prior))
        target = replace(target_of(posterior, method, (centre, spread)), jitter=defaults.jitter)
        seeds = (child_seed(seed, chain) for chain in range(chains))
        starts = tuple(begin(model.hyper_prior, target, method, each) for each in seeds)
        if method.is_movable and is_small(size, defaults.work) and is_vague(spread):
            whole = whole_target(posterior, (centre, spread))
            starts = tuple(near_the_mode(each, whole, i > 0) for i, each in enumerate(starts))
    return replace(posterior, chains=starts)


def resume(posterior: Posterior, tasks: Tasks | None, given: Mapping[str, Any]) -> Posterior:
    """See `HyperPosterior.resume`."""
    known, start = [field.name for field in fields(Options)], posterior.leading_fit
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"resume cannot set {listing(unknown)}, since a fit keeps the settings and the "
            f"schedule of {start.schedule.steps:,} steps that it began with. For others, call "
            f"fit again. The options here are {', '.join(known)}."
        )
    options, stacking = Options(**given), posterior.stacking
    labelled = posterior.with_labels_of(tasks)
    if tasks is not None and not posterior.training.is_of(labelled.conformed(tasks)):
        raise InputError(
            "These are not the tasks that the fit began with. Pass those, in the same order; to "
            "learn from other tasks, use refit."
        )
    if stacking.is_complete if stacking else start.steps >= start.schedule.steps:
        return posterior
    posterior = posterior.with_tasks(tasks)
    if posterior.tasks is None:
        raise InputError("A saved prior holds no training data. Pass the tasks: resume(tasks).")
    if stacking:
        choices = Choices(**stacking.choices, seed=start.seed)
        return warn_if_poor(stacking.learner.fit(posterior.tasks, choices, options))
    if start.method.is_sampler and start.chains[0].state.tuning is None:
        raise InputError("This file does not hold the sampler's tuning. Fit again.")
    training = posterior.training.forgetting("calibrate")
    return warn_if_poor(run(posterior.leading_fit, training, options))


def _is_open(choices: Choices, options: Options) -> bool:
    """Whether the call says nothing that is meant for an optimiser."""
    schedule = (choices.steps, choices.learning_rate, choices.batch_size)
    pauses = (options.stop_after, options.validation)
    is_plain = choices.decay == "cosine" and not options.distributed
    return is_plain and all(each is None for each in (*schedule, *pauses))


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _batch_size(
    asked: int | None, default: int, count: int, method: Method, objective: Objective
) -> int:
    if asked is not None:
        check_count("batch_size", asked)
    if not method.needs_fixed_target:
        return min(asked or default, count)
    name = type(method).__name__
    if objective.fidelity == "surrogate":
        raise ModelError(
            f"{name} needs a density, and {objective.name} gives only a gradient. Use method="
            '"map", "vi" or "svgd".'
        )
    if (asked or count) < count:
        raise ModelError(f'{name} needs all tasks in a step. Leave out batch_size, or use "svgd".')
    return count
