"""Running a fit's chains from where they stand, and pooling them."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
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
from ..model.evidence import LEAST_SAMPLE_SIZE
from ..model.views import MetaTarget
from ..posterior import storage
from ..posterior.archive import check_folder
from ..posterior.fingerprints import remember
from ..posterior.fit import Fit
from ..posterior.guards import UNFINISHED, is_finished
from ..posterior.scores import as_episodes
from ..runtime.isolation import child_seed, isolated
from ..runtime.jobs import finished
from ..tasks import Episodes, Tasks
from .confidence import with_best_adaptation
from .dispersion import warn_of_dispersion
from .sharding import averaged, own_shard
from .units import warn_of_units

_TASKS_TO_CHECK = 64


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


def advance(posterior: Fit, options: Options) -> Fit:
    """Train each chain of a posterior that has its tasks."""
    if posterior.method.is_sampler and options.validation is not None:
        raise InputError("NUTS has no best step to stop at. Leave out validation=.")
    if options.validation is not None:
        episodes = as_episodes(options.validation, None, "random", 0)
        posterior, options = remember(posterior, *episodes), replace(options, validation=episodes)
    if options.distributed and own_shard(posterior.batch_size).rank:
        options = replace(options, progress=False, checkpoint=None)
    posterior = _marked(posterior, is_cut=False)
    try:
        for position, (state, history, is_cut) in _trained(posterior, options):
            posterior = _with_chain(posterior, position, state, history)
            if is_cut:
                return _interrupted(posterior, state.step)
    except KeyboardInterrupt:  # while waiting for other processes
        if not posterior.chains[0].state.step:
            raise
        return _interrupted(posterior, posterior.steps)
    if all(posterior.method.has_converged(chain.state) for chain in posterior.chains):
        posterior = replace(posterior, schedule=replace(posterior.schedule, steps=posterior.steps))
    posterior = _checked(with_best_adaptation(posterior, options.validation))
    if options.checkpoint is not None:  # early stopping may have gone back to an earlier state
        storage.save(posterior, options.checkpoint)
    return posterior


def target_of(
    posterior: Fit,
    method: Method,
    frame: tuple[Tensor, Tensor],
    distributed: bool = False,
) -> Target:
    """The density that `method` works on, for a posterior that has its tasks."""
    objective, model = posterior.objective, posterior.model
    capabilities = model.data.capabilities
    # A few draws miss a skewed posterior's tail, and over many tasks that bias moves φ.
    if capabilities.evidence and not capabilities.grows and model.hypotheses.size() == 1:
        objective = objective.for_fixed_noise()
    meta = MetaTarget(
        model,
        cast(Tasks, posterior.tasks),
        objective,
        posterior.temperatures,
        posterior.batch_size,
        fixed_noise=method.needs_fixed_target,
        shard=own_shard(posterior.batch_size) if distributed else None,
    )
    target = Target.of(meta, frame, vectorize=model.hypotheses.can_vectorize)
    target = replace(target, points=len(meta.tasks.x))
    return averaged(target) if distributed else target


def _trained(posterior: Fit, options: Options) -> Iterator[tuple[int, _Reached]]:
    """Each chain's position and what it reached, as they come."""
    positions = range(len(posterior.chains))
    if options.checkpoint is not None or options.distributed:
        for position in positions:  # in turn, since each checkpoint holds the earlier chains
            reached = _train(posterior, position, options)
            posterior = _with_chain(posterior, position, reached.state, reached.history)
            yield position, reached
        return
    is_remote = options.executor is not None
    own = replace(options, progress=options.progress and not is_remote, executor=None)
    jobs = [(posterior, position, own) for position in positions]
    label = "chains" if options.progress and is_remote else None
    yield from finished(_train, jobs, options.executor, label)


def _interrupted(posterior: Fit, step: int) -> Fit:
    caveat = "any warm-up is no posterior, and " * posterior.method.is_sampler
    warn(
        f"The fit was interrupted at step {step} of {posterior.schedule.steps}. This is the result "
        f"so far; {caveat}resume() goes on."
    )
    return replace(_marked(posterior, is_cut=True), interrupted=True)


def _train(posterior: Fit, position: int, options: Options) -> _Reached:
    start, count = posterior.chains[position], len(posterior.chains)
    episodes, path = options.validation, options.checkpoint

    def validate(chain: Approximation) -> float:
        alone = _with_priors(replace(posterior, chains=(chain,)))
        return alone.evaluate(cast(Episodes, episodes)).goodness

    def save(chain: Approximation) -> None:
        so_far = _with_chain(posterior, position, chain.state, chain.history)
        storage.save(_marked(so_far, is_cut=True), cast(str, path))

    label = start.method.name + f" {position + 1}/{count}" * (count > 1)
    watch = Watch(
        label if options.progress else None,
        options.stop_after,
        None if episodes is None else validate,
        options.patience,
        None if path is None else save,
    )
    seed = child_seed(posterior.seed, position)
    with isolated(seed):
        frame = start.centre, start.spread
        target = target_of(posterior, start.method, frame, options.distributed)
        try:
            reached, is_cut = train(start, target, posterior.schedule, seed, watch), False
        except Interrupted as interruption:
            reached, is_cut = interruption.approximation, True
    return _Reached(reached.state, reached.history, is_cut)


def _with_chain(posterior: Fit, position: int, state: State, history: History) -> Fit:
    chains = list(posterior.chains)
    chains[position] = replace(chains[position], state=state, history=history)
    return _with_priors(replace(posterior, chains=tuple(chains), interrupted=False))


def _marked(posterior: Fit, is_cut: bool) -> Fit:
    """Record a run that was cut short, which its steps alone do not tell from an early stop."""
    stale = (UNFINISHED, "effects/", "calibration/")
    records = {name: each for name, each in posterior.records.items() if not name.startswith(stale)}
    return replace(posterior, records=records | ({UNFINISHED: np.ones(1, bool)} if is_cut else {}))


def _with_priors(posterior: Fit) -> Fit:
    """Fix the priors that predictions will mix. No particle is left out."""
    begun = tuple(chain for chain in posterior.chains if chain.state.step) or posterior.chains
    particles = posterior.method.particles * len(begun)
    with isolated(posterior.seed):
        usual = posterior.model.defaults(cast(Tasks, posterior.tasks)).priors
        count = max(usual, particles)
        priors = [chain.representatives(-(-count // len(begun))) for chain in begun]
    return replace(posterior, priors=torch.cat(priors)[:count])


def _checked(posterior: Fit) -> Fit:
    """Record the estimator's effective sample size, and warn if it is too low to trust."""
    evidence, tasks = posterior.objective.estimator_of_evidence, cast(Tasks, posterior.tasks)
    if is_finished(posterior):
        warn_of_units(posterior, tasks)
        warn_of_dispersion(posterior, tasks)
    if evidence is None or evidence.is_exact:
        return posterior
    chosen = np.unique(np.linspace(0, len(tasks) - 1, _TASKS_TO_CHECK).astype(int))
    sample_size = np.median(posterior.evidence(tasks[chosen]).sample_size, 0)
    if np.median(sample_size) < LEAST_SAMPLE_SIZE:
        warn(
            f"The evidence rests on about {np.median(sample_size):.1f} effective draws a task, so "
            f"it is too low and the prior may be off. {evidence.advice}"
        )
    return replace(posterior, records={**posterior.records, "sample_size": sample_size})
