"""Choosing how confidently a fitted classifier adapts to a new task."""

import math
from dataclasses import replace
from typing import cast

import pandas as pd

from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..posterior.scores import evaluate
from ..runtime.isolation import isolated
from ..tasks import Episodes, Tasks
from ..tasks.splitting import spaced

_MOST_POINTS, _MOST_OF_A_CLASS = 1000, 6


def with_best_adaptation(fit: Fit, validation: Tasks | Episodes | None) -> Fit:
    """Try the model's or the objective's other adaptations, while the log probability rises.

    They are scored on the validation episodes, or else on some of the training tasks.
    """
    model, best = fit.model, replace(fit, chosen_adaptation=None)
    tasks = cast(Tasks, fit.tasks)
    with isolated(0):
        candidates = fit.objective.adaptation_candidates()
        if best.adaptation(None) == model.default_adaptation():
            candidates = model.adaptation_candidates(tasks)
    if not candidates:
        return best
    episodes = cast(Episodes, validation or _halved(tasks))
    if not fit.is_finished or not episodes.query.sizes.any():
        return best
    score = evaluate(Posterior.of(best), episodes).goodness
    for adaptation in candidates:
        trial = replace(fit, chosen_adaptation=adaptation)
        previous, score = score, evaluate(Posterior.of(trial), episodes).goodness
        if not score > previous:
            break
        best = trial
    return best


def _halved(tasks: Tasks) -> Episodes:
    """Some tasks, with a few points of each class dealt out in turn to context and query."""
    size = min(tasks.sizes.mean(), _MOST_OF_A_CLASS * len(tasks.schema.classes or ()))
    tasks = tasks[spaced(len(tasks), math.ceil(_MOST_POINTS / size))]
    points = pd.DataFrame({"task": tasks.owners, "class": tasks.y.numpy()})
    ranks = points.groupby(["task", "class"]).cumcount().to_numpy()
    parts = ((ranks < _MOST_OF_A_CLASS) & (ranks % 2 == turn) for turn in (0, 1))
    return Episodes(*map(tasks.select_points, parts))
