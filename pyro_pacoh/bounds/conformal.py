"""Hierarchical conformal prediction (Lee, Barber and Willett 2023): intervals that do cover."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ..errors import warn
from ..model.solver import SolverLike
from ..posterior.calibration import Calibration
from ..posterior.posterior import Posterior
from ..posterior.scores import target_weights
from ..runtime.isolation import child_seed, chosen_seed
from ..settings import check_count
from ..tasks import Episodes, Tasks
from ..tasks.names import counted
from .held_out import HeldOutEpisodes

Fitted = TypeVar("Fitted", bound=Posterior)

_USUAL_LEVEL = 0.9
_ASSUMPTIONS = (
    "These tasks and later ones are exchangeable, as draws from one population are. Nothing is "
    "guaranteed under a shift between them.",
    "The average is over new tasks, their points to predict, and the draw of these tasks. One "
    "task, or one region of the inputs, may be covered less.",
    "The model was chosen without looking at these tasks. It need not be right.",
)


def calibrate(
    posterior: Fitted,
    tasks: Tasks | Episodes | pd.DataFrame,
    *,
    context_size: Any = None,
    by: str | None = None,
    cluster: Any = None,
    draws: int = 1,
    method: SolverLike = None,
    training: Tasks | pd.DataFrame | None = None,
    assume_fresh: bool = False,
    seed: int | None = 0,
    progress: bool = True,
) -> Fitted:
    """See `HyperPosterior.calibrate`."""
    check_count("draws", draws)
    known = posterior.training.forgetting("calibrate")
    posterior, seed = replace(posterior, calibration=None, training=known), chosen_seed(seed)
    posterior = posterior.with_tasks(training, in_any_order=True)
    use = {"context_size": context_size, "by": by, "cluster": cluster, "method": method}
    held_out = HeldOutEpisodes.of(posterior, tasks, check_unseen=not assume_fresh, **use)

    parts, places = [], []
    for k in range(draws):
        episodes = held_out.episodes(child_seed(seed, k))
        for prediction, query in held_out.predictions(posterior, episodes, seed, progress):
            weights = target_weights(query)
            parts.append((prediction.nonconformity(query.y).reshape(weights.shape), weights))
        places.append(episodes.query.owners)
    scores, weights = map(np.concatenate, zip(*parts, strict=True))
    owners = np.concatenate(places)

    is_used = np.bincount(owners, minlength=len(held_out.tasks)) > 0
    notes = [*_ASSUMPTIONS, *held_out.notes(episodes)]
    if not (apart := held_out.clusters[is_used].apart()).all():
        notes.append(f"Only {apart.sum():,} tasks with no class in common were used.")
    is_used[is_used] = apart
    notes += ["The fit has not seen these tasks, which was not checked."] * assume_fresh
    codes, sizes = held_out.clusters.codes, episodes.context.sizes[episodes.query.sizes > 0]
    masses = [_masses(own * is_used[owners], owners, codes) for own in weights.T]
    calibration = Calibration.of_scores(
        scores,
        np.stack(masses, -1),
        count=len(np.unique(codes[is_used])),
        new_task=held_out.new_task(episodes),
        assumptions=notes,
        sizes=[int(sizes.min()), int(sizes.max())],
        adaptation=repr(posterior.leading_fit.adaptation(method)),
        is_random=held_out.by == "random",
    )
    if calibration.highest_level < _USUAL_LEVEL - 1e-9:
        warn(
            f"With {counted(calibration.count, 'independent task')}, intervals are infinite above "
            f"the level {calibration.highest_level:.2f}. A 90% interval needs 9; a hundred make it "
            "steady."
        )
    known = posterior.training.having_seen("calibrate", held_out.tasks)
    return replace(posterior, calibration=calibration, training=known)


def _masses(weights: np.ndarray, owners: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Each of n clusters gets 1/(n + 1), for its tasks to share, and those with their points."""
    totals = np.bincount(owners, weights, len(clusters))
    members = np.bincount(clusters, totals > 0)
    shares = (totals * members[clusters] * (np.count_nonzero(members) + 1))[owners]
    return np.divide(weights, shares, out=np.zeros(len(weights)), where=shares > 0)
