"""Scores of predictions on held-out points."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch

from ..errors import InputError
from ..model.solver import SolverLike
from ..runtime.jobs import progress_bar
from ..settings import check_level
from ..tasks import Episodes, Tasks
from .bulk import chunks, over_chunks
from .mixture import just_below
from .prediction import Prediction
from .task import Adapter

LEVELS = np.linspace(0.05, 0.95, 20)
_CONFIDENCE_BINS = 20
_TRUE = torch.tensor(True)


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Mapping[str, float]):
    """Scores by name, as `scores["rmse"]` or `scores.rmse`, in the data's units.

    Regression has `rmse`, `log_density`, `calibration_error` and `coverage`; classification has
    `accuracy`, `log_density` and `calibration_error`. Each is computed for every task and then
    averaged. A task's errors are correlated, so even a perfect predictor has a calibration error
    above 0; `pooled_calibration_error` and `pooled_coverage` take all points together.

    Rows count by their `weights`, and targets that were not measured are left out. A censored row
    has its tail's probability for a density, counts towards coverage by a random rank in that tail,
    and is left out of the RMSE.

    After `calibrate`, `coverage` is that of the calibrated intervals or sets of labels, without
    censored rows, and classes have a mean `set_size`. The other scores remain the model's.

    Attributes:
        per_task: one row for each task, by label.
        points: how many points of each task were scored.
        seen: how many of the tasks the fit had seen, so that their scores are too good.
    """

    per_task: pd.DataFrame
    points: np.ndarray
    gaps: np.ndarray  # the signed terms of the calibration error, summed over all points
    weights: np.ndarray  # of each task's scored targets together
    seen: int = 0

    @cached_property
    def pooled(self) -> Mapping[str, float]:
        """The scores that take all points together."""
        table, pooled = self.per_task, {}
        if "calibration_error" in table:
            pooled["pooled_calibration_error"] = float(np.abs(self.gaps / self.weights.sum()).sum())
        if "coverage" in table:
            coverage = np.ma.masked_invalid(table["coverage"].to_numpy())
            pooled["pooled_coverage"] = float(np.ma.average(coverage, weights=self.weights))
        return pooled

    @property
    def standard_errors(self) -> pd.Series:
        """The standard error of each average over tasks."""
        return self.per_task.sem()

    @property
    def goodness(self) -> float:
        """One figure to maximise: the log density, or minus the RMSE of a point predictor."""
        return self["log_density"] if "log_density" in self else -self["rmse"]

    def __getitem__(self, name: str) -> float:
        return self.pooled[name] if name in self.pooled else float(self.per_task[name].mean())

    def __getattr__(self, name: str) -> float:
        if name.startswith("_") or name in ("per_task", "pooled") or name not in self:
            raise AttributeError(f"There is no score named {name!r}.")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.per_task, *self.pooled])

    def __len__(self) -> int:
        return self.per_task.shape[1] + len(self.pooled)

    def __repr__(self) -> str:
        errors = self.standard_errors.dropna().map(" ± {:.2g}".format)
        lines = [f"  {name:<25}{value:>9.4g}{errors.get(name, '')}" for name, value in self.items()]
        title = f"Scores on {len(self.per_task):,} tasks"
        title += f", not held out: the fit has seen {self.seen:,} of them" * bool(self.seen)
        return "\n".join([title, *lines])


def as_episodes(
    tasks: Tasks | Episodes, context_size: float | None, by: str, seed: int | None
) -> Episodes:
    """Episodes as they are, and tasks split into context and query: in half by default."""
    if isinstance(tasks, Tasks):
        return tasks.split_points(0.5 if context_size is None else context_size, by, seed)
    if not isinstance(tasks, Episodes):
        raise InputError(
            f"Expected Tasks or Episodes, not {type(tasks).__name__}. Make tasks with "
            "Tasks.from_frame, Tasks.read or Tasks.from_arrays."
        )
    if context_size is not None:
        raise InputError("Episodes are already split. Leave out context_size.")
    return tasks


def predictions(
    posterior: Adapter,
    episodes: Episodes,
    adaptation: SolverLike = None,
    seed: int | None = 0,
    progress: bool = False,
) -> Iterator[tuple[Prediction, Tasks]]:
    """Predictions with their queries, some tasks at a time. Tasks with no query are left out."""
    parts = chunks(posterior, episodes)
    with progress_bar("scoring" if progress else None, len(parts), is_brief=True) as bar:
        for context, query in parts:
            yield posterior.adapt_many(context, method=adaptation, seed=seed).predict(query), query
            bar.update()


def evaluate(
    posterior: Adapter,
    episodes: Episodes,
    level: float = 0.9,
    adaptation: SolverLike = None,
    seed: int | None = 0,
    executor: Executor | None = None,
    progress: bool = False,
) -> Scores:
    """`HyperPosterior.evaluate`, whether or not the fit has seen the episodes."""
    check_level(level)
    score = partial(_scores, level=level, adaptation=adaptation, seed=seed)
    return joined(
        over_chunks(score, posterior, episodes, executor, "scoring" if progress else None)
    )


def _scores(
    posterior: Adapter,
    episodes: Episodes,
    level: float,
    adaptation: SolverLike,
    seed: int | None,
) -> Scores:
    context, query = episodes
    prediction = posterior.adapt_many(context, method=adaptation, seed=seed).predict(query)
    if prediction.kind == "classes":
        columns, gap = _classification(prediction, query)
    else:
        columns, gap = _regression(prediction, query, level, np.random.default_rng(seed))
    if prediction.calibration is not None:
        is_exact = np.asarray(query.extras.get("censored", 0)) == 0
        inside = prediction.nonconformity(query.y) <= prediction.calibration.limit(level)
        columns["coverage"] = task_means(inside, query, is_exact)
        if prediction.kind == "classes":
            columns["set_size"] = task_means(prediction.label_sets(level).sum(-1), query)
    table = pd.DataFrame(columns, pd.Index(query.labels, name="task"))
    weights = target_weights(query)
    points, totals = _task_sums(weights.max(-1) > 0, query), _task_sums(weights.mean(-1), query)
    scored = points > 0
    return Scores(table[scored], points[scored], totals[scored] @ gap[scored], totals[scored])


def joined(parts: Sequence[Scores]) -> Scores:
    """The scores of several sets of tasks, as if they had been scored together."""
    table, points = pd.concat(p.per_task for p in parts), np.concatenate([p.points for p in parts])
    weights, seen = np.concatenate([p.weights for p in parts]), sum(p.seen for p in parts)
    return Scores(table, points, np.sum([p.gaps for p in parts], 0), weights, seen)


def ranks(prediction: Prediction, query: Tasks, stream: np.random.Generator) -> np.ndarray:
    """The CDF at each true target, spread over its jump or censored tail: uniform if calibrated."""
    y = query.y
    lower = upper = prediction.cdf(y)
    if prediction.kind != "continuous":
        lower = prediction.cdf(y - 1)
    elif (at_an_end := torch.from_numpy(_may_jump(prediction, y.numpy()))).any():
        lower = prediction.cdf(just_below(y, False).where(at_an_end, y))
    if np.any(side := _censoring(prediction, query)):
        lower, upper = (
            np.select([side < 0, side > 0], [0, upper], lower),
            np.where(side > 0, 1, upper),
        )
    return upper if lower is upper else upper - stream.random(upper.shape) * (upper - lower)


def _may_jump(prediction: Prediction, y: np.ndarray) -> np.ndarray:
    """Where a continuous CDF may jump: at the ends of amounts and proportions, and at bounds."""
    ends = (0, 1, *(() if prediction._bounds is None else prediction._bounds))
    return np.any([y == end for end in ends], 0)


def _censoring(prediction: Prediction, query: Tasks) -> np.ndarray:
    """Each row's side. A user's own factor censors a row if it gives a tail's probability."""
    if "censored" in query.extras:
        return query.extras["censored"].numpy()
    if (
        not prediction._data.capabilities.has_factors
        or prediction.kind != "continuous"
        or query.y.dim() > 1
    ):
        return np.zeros(())
    share, below = np.exp(log_densities(prediction, query)), prediction.cdf(query.y)
    return np.select([np.isclose(share, tail, 1e-4, 0) for tail in (below, 1 - below)], [-1, 1])


def log_densities(prediction: Prediction, query: Tasks) -> np.ndarray:
    """The log density of each point's measured targets."""
    return prediction.log_prob(query.y.where(query.extras.get("observed", _TRUE), torch.nan))


def _regression(
    prediction: Prediction, query: Tasks, level: float, stream: np.random.Generator
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each task's scores, and the signed terms whose sizes add up to its calibration error."""
    is_exact = _censoring(prediction, query) == 0
    squares = (prediction.mean - query.y.numpy()) ** 2
    columns = {"rmse": np.sqrt(task_means(squares, query, is_exact))}
    if prediction.kind == "point":
        return columns, np.zeros((len(query), 0))
    cdf = ranks(prediction, query, stream)
    gap = np.stack([task_means(cdf <= q, query) - q for q in LEVELS], -1) / len(LEVELS)
    return columns | {
        "log_density": task_means(log_densities(prediction, query), query),
        "calibration_error": np.abs(gap).sum(-1),
        "coverage": task_means(np.abs(cdf - 0.5) <= level / 2, query),
    }, gap


def _classification(
    prediction: Prediction, query: Tasks
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Likewise, with the expected calibration error over equal bins of confidence."""
    confidence = prediction.probabilities.max(-1)
    correct = prediction.probabilities.argmax(-1) == query.y.numpy()
    bins = np.minimum((confidence * _CONFIDENCE_BINS).astype(int), _CONFIDENCE_BINS - 1)
    excess = correct - confidence
    gap = np.stack([task_means(excess * (bins == b), query) for b in range(_CONFIDENCE_BINS)], -1)
    return {
        "accuracy": task_means(correct, query),
        "log_density": task_means(log_densities(prediction, query), query),
        "calibration_error": np.abs(gap).sum(-1),
    }, gap


def task_means(values: np.ndarray, tasks: Tasks, among: np.ndarray | bool = True) -> np.ndarray:
    """The weighted mean, over each task's measured targets, of one value a target or a point.

    It is NaN for a task with none `among` its points.
    """
    values = values.reshape(len(values), -1)
    weights = target_weights(tasks) * np.reshape(among, (-1, 1))
    if weights.shape != values.shape:
        weights = np.broadcast_to(weights.max(-1, keepdims=True), values.shape)
    sums = _task_sums((weights * np.where(weights > 0, values, 0)).sum(-1), tasks)
    totals = _task_sums(weights.sum(-1), tasks)
    return sums / np.where(totals > 0, totals, np.nan)


def target_weights(tasks: Tasks) -> np.ndarray:
    """How much each target counts, (points, targets)."""
    observed = tasks.extras.get("observed", _TRUE).expand_as(tasks.y).reshape(len(tasks.y), -1)
    return observed.numpy() * np.reshape(np.asarray(tasks.extras.get("weights", 1.0)), (-1, 1))


def _task_sums(values: np.ndarray, tasks: Tasks) -> np.ndarray:
    return np.add.reduceat(values * 1, tasks.offsets[:-1])
