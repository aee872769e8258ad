"""How good the predictions on held-out tasks are."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..errors import InputError, ModelError
from ..model.solver import SolverLike
from ..posterior.posterior import Posterior
from ..posterior.prediction import Prediction
from ..posterior.scores import as_episodes, evaluate, predictions, ranks, task_means
from ..settings import check_choice
from ..tasks import Episodes, Tasks
from .canvas import BLUE, COLOURS, DASHES, GREY, MARKERS, Place, legend, panels, text

_LEVELS = np.linspace(0, 1, 21)
_BINS = 10
_SCORE_LABELS = {
    "rmse": "RMSE of {}",
    "log_density": "log density of {}",
    "accuracy": "accuracy on {}",
    "coverage": "coverage of 90% intervals of {}",
    "calibration_error": "calibration error of {}",
}


def calibration(
    posterior: Posterior,
    held_out: Tasks | Episodes,
    *,
    context_size: float | None = None,
    by: str = "random",
    method: SolverLike = None,
    seed: int | None = 0,
    ax: Place = None,
) -> Axes:
    """Coverage against the level of an interval or, for classes, accuracy against confidence.

    A curve below the diagonal is overconfident. The errors allow for points sharing a task.
    `method` is that of `adapt`.
    """
    episodes, stream = as_episodes(held_out, context_size, by, seed), np.random.default_rng(seed)
    parts = list(predictions(posterior, episodes, method, seed))
    kind, name = parts[0][0].kind, text(", ".join(posterior.schema.y_columns))
    if kind == "point":
        raise ModelError("A point predictor has no intervals to check. Use plots.learning_curve.")
    tallies = [_confidence(*p) if kind == "classes" else _coverage(*p, stream) for p in parts]
    counts, claims, hits = np.concatenate(tallies, 1)  # each (tasks, levels)
    filled = counts.sum(0) > 0
    counts, claims, hits = counts[:, filled], claims[:, filled], hits[:, filled]
    claimed, observed = claims.sum(0) / counts.sum(0), hits.sum(0) / counts.sum(0)
    # Between tasks, but no less than for independent points, which a bin of all hits would hide.
    variance = np.square(hits - observed * counts).sum(0)
    error = 2 * np.sqrt(np.maximum(variance, claims.sum(0) * (1 - claimed))) / counts.sum(0)

    (axes,) = panels(ax)
    axes.plot([0, 1], [0, 1], "--", color=GREY, label="calibrated")
    axes.plot(claimed, observed, "o-", color=BLUE, markersize=4, label=f"{len(counts):,} tasks")
    lower, upper = (observed - error).clip(0, 1), (observed + error).clip(0, 1)
    axes.fill_between(
        claimed, lower, upper, color=BLUE, alpha=0.2, lw=0, label="± 2 standard errors"
    )
    if kind == "classes":
        axes.set(xlabel=f"confidence in the predicted {name}", ylabel="accuracy")
    else:
        axes.set(xlabel=f"level of the interval for {name}", ylabel="points inside it")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    legend([axes])
    return axes


def _coverage(predicted: Prediction, query: Tasks, stream: np.random.Generator) -> np.ndarray:
    """For each task and level: the points, those claimed to be inside, and those that are."""
    if predicted.calibration is None:
        reach, limits = 2 * np.abs(ranks(predicted, query, stream) - 0.5), list(_LEVELS)
    else:
        reach = predicted.nonconformity(query.y)
        limit, highest = predicted.calibration.limit, predicted.calibration.highest_level
        limits = [limit(level) if level <= highest else np.inf for level in _LEVELS]
    shares = np.stack([task_means(reach <= each, query) for each in limits], -1)
    return _counts(query) * np.stack(np.broadcast_arrays(1.0, _LEVELS, np.nan_to_num(shares)))


def _confidence(predicted: Prediction, query: Tasks) -> np.ndarray:
    """Likewise for each bin of confidence."""
    confidence = predicted.probabilities.max(-1)
    correct = predicted.probabilities.argmax(-1) == query.y.numpy()
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    shares = [
        np.stack([task_means(values * (bins == b), query) for b in range(_BINS)], -1)
        for values in (1.0, confidence, correct)
    ]
    return _counts(query) * np.nan_to_num(np.stack(shares))


def _counts(query: Tasks) -> np.ndarray:
    """Each task's rows with a measured target, (tasks, 1)."""
    if "observed" not in query.extras:
        return query.sizes[:, None]
    is_measured = query.extras["observed"].reshape(len(query.x), -1).any(1).numpy()
    return np.bincount(query.owners, is_measured, len(query))[:, None]


def learning_curve(
    posteriors: Posterior | Mapping[str, Posterior],
    held_out: Tasks | Episodes,
    *,
    sizes: Sequence[int] | None = None,
    score: str | None = None,
    by: str = "random",
    method: SolverLike = None,
    seed: int | None = 0,
    ax: Place = None,
) -> Axes:
    """A score, by default the RMSE or the accuracy, against the number of context points.

    Every size is scored on the same tasks and query points; the bars are standard errors.
    `method` is that of `adapt`.
    """
    named = posteriors if isinstance(posteriors, Mapping) else {"learned prior": posteriors}
    if isinstance(held_out, Tasks):
        held_out = held_out.split_points(max(sizes) if sizes else 0.7, by, seed)
    context, query = as_episodes(held_out, None, by, seed)
    if sizes is None:
        most = int(np.median(context.sizes[query.sizes > 0])) if query.sizes.any() else 0
        sizes = sorted({0, *np.geomspace(1, max(most, 1), 7).round().clip(max=most).tolist()})
    counts = [int(size) for size in sizes]
    usable = (context.sizes >= max(counts)) & (query.sizes > 0)
    if not usable.any():
        raise InputError(f"No task has more than {max(counts)} points. Choose smaller sizes.")
    contexts = [context[usable].split_points(count, by, seed).context for count in counts]
    results = {
        name: [
            evaluate(posterior, Episodes(each, query[usable]), adaptation=method, seed=seed)
            for each in contexts
        ]
        for name, posterior in named.items()
    }
    shared = [each for each in _SCORE_LABELS if all(each in r[0] for r in results.values())]
    score = score or ("accuracy" if "accuracy" in shared else "rmse")
    check_choice("score", score, shared)

    (axes,) = panels(ax)
    for i, (name, scores) in enumerate(results.items()):
        axes.errorbar(
            counts,
            [each[score] for each in scores],
            [each.standard_errors[score] for each in scores],
            color=COLOURS[i % len(COLOURS)],
            marker=MARKERS[i % len(MARKERS)],
            linestyle=DASHES[i % len(DASHES)],
            capsize=3,
            label=text(name),
        )
    target = text(", ".join(query.schema.y_columns))
    axes.set(xlabel="context points", ylabel=_SCORE_LABELS[score].format(target))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    legend([axes])
    return axes
