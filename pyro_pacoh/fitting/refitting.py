"""A fit that starts from an earlier one."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from ..errors import InputError
from ..inference.corrected import CorrectedLaplace
from ..inference.low_rank import LowRankLaplace
from ..model.base import check_training_tasks
from ..model.objectives import PACOH
from ..posterior.fit import Fit
from ..posterior.guards import warn_of_outliers
from ..posterior.posterior import Posterior
from ..posterior.training import Training
from ..runtime.isolation import isolated
from ..tasks import Tasks
from ..tasks.names import listing
from .chains import Options, run
from .folds import options_of, split_options
from .quality import warn_if_poor
from .start import Choices, fit, prepare_bound
from .transfer import (
    carried_chain,
    carried_places,
    carried_scaling,
    check_columns,
    with_earlier_statistics,
)

# Shares of the steps if the earlier fit carries over whole, and if in part.
_WHOLE, _IN_PART, _LEAST_STEPS = 0.2, 0.5, 60
_GENTLE = 0.3  # of the usual learning rate; longer steps would undo a good start
_KEPT = ("method", "scaling")


def refit(posterior: Posterior, tasks: Tasks, given: Mapping[str, Any]) -> Posterior:
    """See `HyperPosterior.refit`."""
    earlier = posterior.leading_fit
    if stacking := posterior.stacking:  # a learner reads the table anew, and so starts afresh
        repeated = split_options({**stacking.choices, "seed": earlier.seed, **given})
        return warn_if_poor(fit(stacking.learner, tasks, *repeated))
    steering = [field.name for field in fields(Options)]
    known = [field.name for field in fields(Choices) if field.name not in _KEPT] + steering
    if unknown := [name for name in given if name not in known]:
        raise InputError(
            f"refit cannot set {listing(unknown)}. For that, call fit. The options here are "
            f"{', '.join(known)}."
        )
    check_training_tasks(tasks)
    check_columns(earlier.schema, tasks.schema)
    warn_of_outliers(tasks)
    options = Options(**{name: each for name, each in given.items() if name in steering})
    chosen = _repeated(earlier, len(tasks)) | {n: v for n, v in given.items() if n not in steering}
    like = {"dtype": chosen["dtype"], "device": chosen["device"]}
    scaling, has_same_units = carried_scaling(earlier, earlier.model.bind(tasks, **like))
    model = earlier.model.bind(tasks, scaling=scaling, **like)
    model = with_earlier_statistics(model, earlier.model) if has_same_units else model
    start = prepare_bound(model, tasks, Choices(**chosen), options)

    with isolated(0):
        places = carried_places(earlier.model, start.model)
    carried = [
        carried_chain(earlier.chains[i % len(earlier.chains)], chain, places)
        for i, chain in enumerate(start.chains)
    ]
    chains = tuple(new or fresh for new, fresh in zip(carried, start.chains, strict=True))
    # Shares are taken of a fresh fit's schedule, so that one refit after another does not dwindle.
    steps, rate = earlier.fresh_schedule or (
        max(start.schedule.steps, earlier.schedule.steps),
        earlier.schedule.learning_rate,
    )
    own_steps, own_rate = float(steps), rate
    if all(carried) and not start.method.needs_fixed_target:
        is_whole = has_same_units and earlier.is_finished and (places >= 0).float().mean() > 0.9
        own_steps = max((_WHOLE if is_whole else _IN_PART) * steps, min(steps, _LEAST_STEPS))
        if is_whole:
            with isolated(0):
                own_rate = _GENTLE * min(rate, start.model.defaults(tasks).learning_rate)
    schedule = replace(
        start.schedule,
        steps=given.get("steps") or round(own_steps),
        learning_rate=given.get("learning_rate") or float(own_rate),
    )
    # The earlier tasks chose the units, unless the user did.
    was_given = earlier.scaled_by == "user" and tasks.schema == earlier.schema
    start = replace(start, chains=chains, schedule=schedule, fresh_schedule=(steps, rate))
    start = replace(start, scaled_by="user" if was_given else "training tasks")
    return run(start, Training.of(tasks).after(posterior.training), options)


def _repeated(earlier: Fit, count: int) -> dict[str, Any]:
    """The earlier choices, but for those that the model had made to suit the earlier tasks."""
    chosen = options_of(Posterior.of(earlier), count) | {
        "chains": len(earlier.chains),
        "steps": None,
    }
    del chosen["model"], chosen["stop_after"]
    if earlier.batch_size == earlier.temperatures.tasks:
        chosen["batch_size"] = None
    if isinstance(earlier.method, CorrectedLaplace | LowRankLaplace):  # more levels may outgrow it
        chosen |= {"method": None, "learning_rate": None}
    with isolated(0):
        if earlier.objective == PACOH(earlier.model.default_solver()):
            chosen["objective"] = PACOH()
    return chosen
