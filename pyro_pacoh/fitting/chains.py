"""Running a fit's chains from where they stand, and pooling them."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, warn
from ..inference.approximation import Approximation, History
from ..inference.method import Method, State
from ..inference.target import Target
from ..inference.training import Interrupted, Watch, train
from ..model.sampling import LEAST_SAMPLE_SIZE
from ..model.views import MetaTarget
from ..posterior import storage
from ..posterior.archive import check_folder
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..posterior.scores import as_episodes, evaluate
from ..posterior.training import Training
from ..runtime.isolation import child_seed, isolated
from ..runtime.jobs import finished
from ..tasks import Episodes, Tasks
from .confidence import with_best_adaptation
from .extrapolation import as_trained, extrapolating
from .sharding import averaged, own_shard
from .units import warn_of_units

_TASKS_TO_CHECK, _FEWEST_TASKS = 64, 100

# Saves the fit so far.
Checkpoint = Callable[[Fit], None] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `fit` that say where a run happens and when it stops."""

    progress: bool = True
    stop_after: int | None = None
    validation: Tasks | Episodes | None = None
    patience: int = 5
    checkpoint: str | os.PathLike[str] | None = None
    executor: Executor | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        if self.checkpoint is not None:
            check_folder(Path(self.checkpoint))
        if self.executor is not None and (self.checkpoint is not None or self.distributed):
            raise InputError(
                "Chains on an executor can neither write one checkpoint nor share a process "
                "group. Leave out executor=, or checkpoint= and distributed=."
            )


class _Reached(NamedTuple):
    state: State
    history: History
    is_cut: bool  # by Ctrl-C


def run(start: Fit, training: Training, options: Options) -> Posterior:
    """The posterior of one model, whose chains go on from `start`."""
    if options.validation is not None:
        episodes = as_episodes(options.validation, None, "random", 0)
        conformed = Episodes(*map(Posterior.of(start).conformed, episodes))
        training = training.having_seen("validate", conformed)

    def posterior(fit: Fit) -> Posterior:
        return Posterior.of(extrapolating(fit, training.extents), training=training)

    def checkpoint(fit: Fit) -> None:
        storage.checkpoint(posterior(fit), cast(str, options.checkpoint))

    keep = None if options.checkpoint is None else checkpoint
    return posterior(advance(as_trained(start), options, keep))


def advance(fit: Fit, options: Options, checkpoint: Checkpoint = None) -> Fit:
    """Train each chain of a fit that has its tasks."""
    if fit.method.is_sampler and options.validation is not None:
        raise InputError("NUTS has no best step to stop at. Leave out validation=.")
    if options.validation is not None:
        options = replace(options, validation=as_episodes(options.validation, None, "random", 0))
    if options.distributed and own_shard(fit.batch_size).rank:
        options, checkpoint = replace(options, progress=False), None
    fit = replace(fit, is_cut=False)
    try:
        for position, (state, history, is_cut) in _trained(fit, options, checkpoint):
            fit = _with_chain(fit, position, state, history)
            if is_cut:
                return _interrupted(fit, state.step)
    except KeyboardInterrupt:  # while waiting for other processes
        if not fit.chains[0].state.step:
            raise
        return _interrupted(fit, fit.steps)
    if all(fit.method.has_converged(chain.state) for chain in fit.chains):
        fit = replace(fit, schedule=replace(fit.schedule, steps=fit.steps))
    fit = _checked(with_best_adaptation(fit, options.validation))
    if checkpoint:  # early stopping may have gone back to an earlier state
        checkpoint(fit)
    return fit


def target_of(
    fit: Fit,
    method: Method,
    frame: tuple[Tensor, Tensor],
    distributed: bool = False,
) -> Target:
    """The density that `method` works on, for a posterior that has its tasks."""
    objective, model = fit.objective, fit.model
    capabilities = model.data.capabilities
    # A few draws miss a skewed fit's tail, and over many tasks that bias moves φ.
    if capabilities.evidence and not capabilities.grows and model.hypotheses.size() == 1:
        objective = objective.for_fixed_noise()
    meta = MetaTarget(
        model,
        cast(Tasks, fit.tasks),
        objective,
        fit.temperatures,
        fit.batch_size,
        fixed_noise=method.needs_fixed_target,
        shard=own_shard(fit.batch_size) if distributed else None,
    )
    target = Target.of(meta, frame, vectorize=model.hypotheses.can_vectorize)
    target = replace(target, points=meta.points)
    if distributed:
        return averaged(target)

    def on_a_sample(points: int) -> Callable[[Tensor], Tensor] | None:
        count = max(_FEWEST_TASKS, int(points / meta.tasks.sizes.mean()))
        if count >= len(meta.tasks) or fit.schema.pooled:  # most levels would have no rows
            return None
        some = np.random.default_rng(0).choice(len(meta.tasks), count, replace=False)
        return Target.of(partial(meta, some), frame, vectorize=target.vectorize).log_joint

    return replace(target, on_a_sample=on_a_sample)


def _trained(fit: Fit, options: Options, checkpoint: Checkpoint) -> Iterator[tuple[int, _Reached]]:
    """Each chain's position and what it reached, as they come."""
    positions = range(len(fit.chains))
    if checkpoint or options.distributed:
        for position in positions:  # in turn, since each checkpoint holds the earlier chains
            reached = _train(fit, position, options, checkpoint)
            fit = _with_chain(fit, position, reached.state, reached.history)
            yield position, reached
        return
    is_remote = options.executor is not None
    own = replace(options, progress=options.progress and not is_remote, executor=None)
    jobs = [(fit, position, own) for position in positions]
    label = "chains" if options.progress and is_remote else None
    yield from finished(_train, jobs, options.executor, label)


def _interrupted(fit: Fit, step: int) -> Fit:
    caveat = "any warm-up is no posterior, and " * fit.method.is_sampler
    warn(
        f"The fit was interrupted at step {step} of {fit.schedule.steps}. This is the result "
        f"so far; {caveat}resume() goes on."
    )
    return replace(fit, is_cut=True, interrupted=True)


def _train(fit: Fit, position: int, options: Options, checkpoint: Checkpoint = None) -> _Reached:
    start, count = fit.chains[position], len(fit.chains)
    episodes = options.validation

    def validate(chain: Approximation) -> float:
        alone = _with_priors(replace(fit, chains=(chain,)))
        return evaluate(Posterior.of(alone), cast(Episodes, episodes)).goodness

    def save(chain: Approximation) -> None:
        so_far = _with_chain(fit, position, chain.state, chain.history)
        assert checkpoint
        checkpoint(replace(so_far, is_cut=True))

    label = start.method.name + f" {position + 1}/{count}" * (count > 1)
    watch = Watch(
        label if options.progress else None,
        options.stop_after,
        None if episodes is None else validate,
        options.patience,
        save if checkpoint else None,
    )
    seed = child_seed(fit.seed, position)
    with isolated(seed):
        frame = start.centre, start.spread
        target = target_of(fit, start.method, frame, options.distributed)
        try:
            reached, is_cut = train(start, target, fit.schedule, seed, watch), False
        except Interrupted as interruption:
            reached, is_cut = interruption.approximation, True
    return _Reached(reached.state, reached.history, is_cut)


def _with_chain(fit: Fit, position: int, state: State, history: History) -> Fit:
    chains = list(fit.chains)
    chains[position] = replace(chains[position], state=state, history=history)
    return _with_priors(replace(fit, chains=tuple(chains), interrupted=False))


def _with_priors(fit: Fit) -> Fit:
    """Fix the priors that predictions will mix. No particle is left out."""
    begun = tuple(chain for chain in fit.chains if chain.state.step) or fit.chains
    particles = fit.method.particles * len(begun)
    with isolated(fit.seed):
        usual = fit.model.defaults(cast(Tasks, fit.tasks)).priors
        count = max(usual, particles)
        priors = [chain.representatives(-(-count // len(begun))) for chain in begun]
    return replace(fit, priors=torch.cat(priors)[:count])


def _checked(fit: Fit) -> Fit:
    """Record the estimator's effective sample size, and warn if it is too low to trust."""
    evidence, tasks = fit.objective.estimator_of_evidence, cast(Tasks, fit.tasks)
    if fit.is_finished:
        warn_of_units(fit, tasks)
    if evidence is None or evidence.is_exact:
        return fit
    chosen = np.unique(np.linspace(0, len(tasks) - 1, _TASKS_TO_CHECK).astype(int))
    sample_size = float(np.median(np.median(fit.evidence(tasks[chosen]).sample_size, 0)))
    if sample_size < LEAST_SAMPLE_SIZE:
        warn(
            f"The evidence rests on about {sample_size:.1f} effective draws a task, so "
            f"it is too low and the prior may be off. {evidence.advice}"
        )
    return replace(fit, sample_size=sample_size)
