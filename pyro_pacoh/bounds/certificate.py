"""A guarantee for a fitted predictor, in a sentence that anyone can quote."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..model.solver import SolverLike
from ..posterior.posterior import Posterior
from ..posterior.prediction import Prediction
from ..posterior.scores import task_means
from ..runtime.isolation import child_seed, chosen_seed
from ..settings import check_choice, check_count
from ..tasks import Episodes, Tasks
from ..tasks.episodes import paired
from .betting import betting_bound
from .conditions import draw_priors, training_tasks
from .held_out import HeldOutEpisodes
from .kl import fresh_tasks_bound, training_tasks_bound
from .losses import (
    Loss,
    LossFunction,
    as_loss,
    guessing_loss,
    interval_miss,
    point_losses,
    zero_one,
)
from .result import Bound, check_delta, wrapped

_DRAWS_ON_TRAINING_TASKS = 8
_INEQUALITIES = {"betting": betting_bound, "kl": fresh_tasks_bound}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Certificate(Bound):
    """A bound on a fitted predictor's expected loss on a new task. Made by `certify`.

    Attributes:
        claim: what is certified, without the confidence.
        predictors: what the certificate is about. On fresh tasks this is the posterior itself. On
            the training tasks there are several, of one prior each: pick one at random for every
            new task.
    """

    claim: str
    predictors: tuple[Posterior, ...]

    @property
    def risk(self) -> float:
        """The mean loss that was measured."""
        return self.terms["empirical loss"]

    @property
    def sentence(self) -> str:
        """The certificate in plain words."""
        text = f"With {100 * (1 - self.settings['δ']):.10g}% confidence, {self.claim}, on average."
        return text + " That is vacuous: guessing does as well." * self.is_vacuous

    def __repr__(self) -> str:
        return f"{wrapped(self.sentence)}\n\n{super().__repr__()}"


def certify(
    posterior: Posterior,
    tasks: Tasks | Episodes | pd.DataFrame | None = None,
    *,
    loss: Loss | LossFunction | None = None,
    context_size: float | None = None,
    delta: float = 0.05,
    by: str | None = None,
    cluster: Any = None,
    inequality: str | None = None,
    on: str | None = None,
    draws: int | None = None,
    method: SolverLike = None,
    training: Tasks | pd.DataFrame | None = None,
    assume_fresh: bool = False,
    seed: int | None = 0,
    progress: bool = True,
) -> Certificate:
    """See `HyperPosterior.certify`."""
    loss, seed = as_loss(_usual_loss(posterior) if loss is None else loss), chosen_seed(seed)
    posterior = posterior.with_tasks(training, in_any_order=True)
    check_delta(delta)
    on = ("training" if tasks is None else "fresh") if on is None else on
    check_choice("on", on, ("fresh", "training"))
    if inequality is not None:
        check_choice("inequality", inequality, list(_INEQUALITIES))
    if not loss.is_bounded:
        raise InputError(
            f"The {loss.words or 'loss'} is unbounded, and a certificate needs a loss in [0, 1]. "
            "Clip it, as bounds.clipped_log_loss does, or use posterior.bound(tails=...)."
        )
    if tasks is None and on == "fresh":
        raise InputError('Pass the fresh tasks, or certify on="training".')
    use = {"context_size": context_size, "by": by, "cluster": cluster, "method": method}
    if on == "training":
        _check_on_training(posterior, tasks, inequality)
        tasks = posterior.tasks if tasks is None else tasks
        count = _DRAWS_ON_TRAINING_TASKS if draws is None else draws
        priors = draw_priors(posterior.leading_fit, count, seed)
        predictors = passes = tuple(posterior.with_fits(priors=z[None]) for z in priors.z)
    else:
        check_count("draws", 1 if draws is None else draws)
        predictors, passes = (posterior,), (posterior,) * (draws or 1)
    is_checked = on == "fresh" and not assume_fresh
    held_out = HeldOutEpisodes.of(posterior, tasks, check_unseen=is_checked, **use)

    risks, is_event = np.full((len(passes), len(held_out.tasks)), np.nan), True
    for k, predictor in enumerate(passes):
        episodes, found = held_out.episodes(child_seed(seed, k)), []
        for prediction, query in held_out.predictions(predictor, episodes, seed, progress):
            values = point_losses(loss, prediction, query)
            is_event &= values.dtype == bool
            found.append(task_means(values, query))
        risks[k, episodes.query.sizes > 0] = np.concatenate(found)

    kept = ~np.isnan(risks).all(0)
    if on == "training":
        kept[kept] = held_out.clusters[kept].apart()
    clusters = held_out.clusters[kept]
    means = clusters.means(np.nanmean(risks[:, kept], 0))
    if on == "training":
        result = training_tasks_bound(means, priors.kl, delta=delta)
    else:
        # One true-or-false outcome a task varies as much as can be, and for that kl is the best.
        is_binary = is_event and len(passes) == 1 and episodes.query.y.numel() == len(means)
        chosen = _INEQUALITIES[inequality or ("kl" if is_binary else "betting")]
        result = chosen(means, delta=delta, weights=clusters.weights())

    notes = _notes(len(predictors) if on == "training" else 0, assume_fresh)
    return Certificate(
        result.title,
        result.terms,
        result.settings,
        (*result.assumptions, *held_out.notes(episodes), *notes),
        min(result.trivial, guessing_loss(loss, prediction, query)),
        claim=f"on {held_out.new_task(episodes)}, {_promise(loss, is_event, result.bound)}",
        predictors=predictors,
    )


def _check_on_training(posterior: Posterior, tasks: Any, inequality: str | None) -> None:
    if inequality == "betting":
        raise InputError("Betting needs fresh tasks. Pass some, or leave out inequality.")
    if isinstance(tasks, Episodes):
        tasks = Tasks.with_points(*paired(*map(posterior.conformed, tasks)))
    training_tasks(posterior, tasks)


def _usual_loss(posterior: Posterior) -> Loss:
    """The one ready loss that needs no figure in the data's units."""
    if posterior.schema.classes:
        return zero_one()

    def misses(prediction: Prediction, y: np.ndarray) -> Any:
        if prediction.kind == "point" and prediction.calibration is None:
            raise InputError(
                "This model predicts a point, so it has no interval to certify. Choose a loss, "
                "such as an error beyond a tolerance."
            )
        return interval_miss()(prediction, y)

    return replace(interval_miss(), function=misses)


def _promise(loss: Loss, is_event: bool, bound: float) -> str:
    rounded_up = min(1.0, math.ceil(1000 * bound) / 1000)
    if is_event:
        return f"at most {rounded_up:.1%} of predictions {loss.words or 'fail the given test'}"
    return f"the {loss.words or 'loss'} is at most {rounded_up:.3f}"


def _notes(priors: int, assume_fresh: bool) -> list[str]:
    if priors:
        return [
            f"Each new task is predicted from one of the {priors} priors in .predictors, picked "
            "at random, not from their mixture. δ covers the drawing of those priors too."
        ]
    return ["The fit has not seen these tasks, which was not checked."] * assume_fresh
