"""Which of the quick checks a finished fit can afford, and the warning that follows."""

import math
from dataclasses import replace
from typing import cast

from torch import Tensor

from ..errors import ApproximationWarning, warn
from ..inference import quality
from ..inference.nuts import NUTS
from ..inference.target import Target
from ..model.objectives import PACOH, Objective
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..runtime.isolation import isolated
from ..tasks import Tasks
from .chains import target_of

_POINTS_TO_WEIGH, _POINTS_TO_COMPARE = 5_000, 20_000
_MISFIT_TO_PREDICT = 10.0
_SHORT = 0.25  # of the distance that the model's own schedule can cover


def has_smooth_density(objective: Objective) -> bool:
    """Whether the hyper-posterior's density is exact, or nearly so under fixed random numbers."""
    evidence = objective.estimator_of_evidence if isinstance(objective, PACOH) else None
    return evidence is not None and evidence.is_smooth


def whole_target(posterior: Fit, frame: tuple[Tensor, Tensor]) -> Target:
    """The density on all tasks and with fixed random numbers, whatever the fit's own method."""
    return target_of(replace(posterior, batch_size=posterior.temperatures.tasks), NUTS(), frame)


def needs_a_sampler(fit: Fit) -> bool:
    """Whether φ is there to be read, its Gaussian does not match, and NUTS can take its place."""
    if fit.interrupted or not quality.not_gaussian(fit.chains[0]):
        return False
    with isolated(0):
        usual = fit.model.defaults(cast(Tasks, fit.tasks))
    return usual.is_interpreted and usual.affords_a_sampler


def warn_if_poor(posterior: Posterior) -> Posterior:
    """The posterior, after a warning if a run is complete but its approximation is not good."""
    stacking = posterior.stacking
    # Held-out tasks vouch for a learner's own settings, but not for those that the user chose.
    if stacking and not stacking.choices.keys() & {"method", "steps", "learning_rate"}:
        return posterior
    for name in posterior.used:
        fit = posterior.fits[name]
        if fit.steps < fit.schedule.steps or "validation" in fit.chains[0].history:
            continue
        try:
            found = caveat(fit, cast(Tasks, fit.tasks))
        except KeyboardInterrupt:  # the fit itself is whole, and must not be lost
            return replace(posterior, interrupted=True)
        if found:
            warn(f"Of the member {name!r}: " * bool(stacking) + found, ApproximationWarning)
            break
    return posterior


def caveat(fit: Fit, tasks: Tasks) -> str | None:
    """What is wrong with a finished fit to these tasks, as far as a quick check can tell."""
    with isolated(0):
        chain = fit.chains[0]
        # A ready model's φ is there to predict, for which a rough Gaussian does as well as NUTS.
        is_usable = chain.history.get("misfit", [math.inf])[-1] < _MISFIT_TO_PREDICT
        is_done = is_usable and chain.method.has_converged(chain.state)
        if is_done and not fit.model.defaults(tasks).is_interpreted:
            return None
        return quality.caveat(
            fit.chains, fit.schedule, lambda: _compared(replace(fit, tasks=tasks), tasks)
        )


def _compared(posterior: Fit, tasks: Tasks) -> str | None:
    chain, schedule, model = posterior.chains[0], posterior.schedule, posterior.model
    usual, size = posterior.objective.adjust(model.defaults(tasks)), chain.centre.shape[-1]
    share = schedule.steps * schedule.learning_rate / (usual.steps * usual.learning_rate)
    can_compare = (
        has_smooth_density(posterior.objective)
        and model.hypotheses.can_vectorize
        and not model.data.capabilities.has_flexible_prior  # it would take many times the fit
        and size <= quality.MOST_TO_WEIGH
        and len(tasks.x) <= _POINTS_TO_COMPARE
    )
    is_short = not chain.method.stops_itself and min(share, schedule.steps / usual.steps) < _SHORT
    if is_short and (found := quality.still_climbing(chain, by_history=not can_compare)):
        return found
    # A ready model's particles are there to predict; `effects` has its intervals.
    is_read = usual.is_interpreted or (chain.method.has_density and not chain.method.stops_itself)
    if not can_compare or not (is_read or (round(share, 6) < 1 and not chain.method.stops_itself)):
        return None
    target = whole_target(posterior, (chain.centre, chain.spread))
    weigh = len(tasks.x) <= _POINTS_TO_WEIGH
    return quality.inaccurate(posterior.chains, target, weigh=weigh, means_only=not is_read)
