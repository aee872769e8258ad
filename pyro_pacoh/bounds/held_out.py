"""Tasks at hand, split and adapted to as later ones will be, with the words that say how."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, warn
from ..model.solver import SolverLike
from ..posterior.overlaps import measured, repeats
from ..posterior.posterior import Posterior
from ..posterior.prediction import Prediction
from ..posterior.scores import as_episodes, predictions
from ..tasks import Episodes, Tasks
from ..tasks.episodes import paired
from ..tasks.names import listing
from .clusters import Clusters, clusters_of
from .conditions import check_distinct, check_fresh
from .series import Series, find_series, is_forecast, is_scattered, rejoined


@dataclass(frozen=True, eq=False)
class HeldOutEpisodes:
    """What a certificate or a calibration rests on.

    Attributes:
        tasks: the whole tasks, in the fit's encoding.
        given: their parts, if they came already split.
        by: how they are split; None for given parts that show no order.
    """

    posterior: Posterior
    tasks: Tasks
    given: Episodes | None
    context_size: Any
    by: str | None
    method: SolverLike
    clusters: Clusters
    cautions: tuple[str, ...]

    @classmethod
    def of(
        cls,
        posterior: Posterior,
        data: Tasks | Episodes | pd.DataFrame,
        *,
        context_size: Any,
        by: str | None,
        cluster: Any,
        method: SolverLike,
        check_unseen: bool,
    ) -> "HeldOutEpisodes":
        """Refuse tasks that would mislead, and warn of those that may."""
        given = None
        if isinstance(data, Episodes):
            if context_size is not None:
                raise InputError("Episodes are already split. Leave out context_size.")
            given = paired(*map(posterior.conformed, data))
            tasks = rejoined(given)
        else:
            tasks = posterior.conformed(data)
            if posterior.stacking:  # Auto may have been told how it will be used
                by = by or posterior.stacking.learner.by
                if context_size is None:
                    context_size = posterior.stacking.learner.context_size
        if not len(tasks.x):
            raise InputError("There are no tasks to judge by. Give at least one, with some points.")
        cautions = [] if given is None else _check_repeats(given, is_given=True)
        check_distinct(tasks)
        if check_unseen:
            cautions += check_fresh(posterior, tasks)
        clusters = clusters_of(
            tasks, cluster, data, posterior.training.seen if check_unseen else ()
        )
        if given is None:
            if by is None and np.any(context_size != 0):
                _warn_of_order(tasks)
            by = by or "random"
            cautions += _check_repeats(tasks.split_points(0.5, by), is_given=False)
        else:
            by = _seen_split(given, tasks, by)
        return cls(posterior, tasks, given, context_size, by, method, clusters, tuple(cautions))

    def episodes(self, seed: int) -> Episodes:
        """One split. A query keeps only rows whose target is known: measured, and not censored."""
        context, query = self.given or as_episodes(
            self.tasks, self.context_size, str(self.by), seed
        )
        if not query.sizes.any():
            largest = int(context.sizes.max())
            raise InputError(
                f"No task has a point left to predict. With {largest} points a task, the largest "
                f"context that leaves one is context_size={largest - 1}."
            )
        query = measured(query)
        if "censored" in query.extras:
            query = query.select_points(query.extras["censored"].numpy() == 0)
        if "weights" in query.extras:
            query = query.select_points(query.extras["weights"].numpy() > 0)
        if not query.sizes.any():
            raise InputError("Every point to predict is missing or censored. Give other tasks.")
        return Episodes(context, query)

    def predictions(
        self, predictor: Posterior, episodes: Episodes, seed: int, progress: bool
    ) -> Iterator[tuple[Prediction, Tasks]]:
        """Predictions with their queries, for the tasks that have one."""
        return predictions(predictor, episodes, self.method, seed, progress)

    def new_task(self, episodes: Episodes) -> str:
        """The task of which a result speaks, as in "a new task with 5 known points, its first"."""
        sizes = episodes.context.sizes[episodes.query.sizes > 0]
        low, high = int(sizes.min()), int(sizes.max())
        known = f"{low if low == high else f'{low} to {high}'} known point{'s' * (high != 1)}"
        if self.given is None and low != high and np.ndim(self.context_size) == 0:
            size = self.context_size
            known += f" ({0.5 if size is None else size:.0%} of its points)"
        known += f", {self._split[0]}" * (high > 0)
        return f"a new task{self.clusters.origin} with {known}, after {self._adaptation}"

    def notes(self, episodes: Episodes) -> list[str]:
        """The assumptions that the split, the adaptation and the table bring."""
        ways = [f"{name}{way!r}" for name, way in self._ways.items()]
        notes = [
            f"A new task's context is taken {self._split[1]}.",
            f"The prior adapts by the same method: {'; '.join(ways)}.",
            *self.clusters.notes,
            *self.cautions,
        ]
        schema = self.posterior.schema
        if crossed := [c.name for c in schema.pooled if not c.per_task]:
            notes.append(f"Later rows have the same levels of {listing(crossed)} as these.")
        if schema.keep_missing:
            notes.append(
                "Gaps are filled by a rule learned from the table of the training tasks. That "
                "table did not hold these tasks, or their share in the rule is negligible."
            )
        if "censored" in schema.options:
            notes.append("Only predictions of rows that are not censored count.")
        if skipped := int((episodes.query.sizes == 0).sum()):
            notes.append(
                f"A new task is large enough to have a point to predict. Of those given, "
                f"{skipped:,} had none and were left out."
            )
        return notes

    @property
    def _split(self) -> tuple[str, str]:
        """The split in the sentence, and among the assumptions."""
        no_forecast = "This says nothing of a forecast from its first points"
        if self.by is None:
            return "split as these episodes are", "as in these episodes"
        if self.by == "random" and self.given is not None:
            words = "scattered among those to predict, as in these episodes"
            return words, f"as in these episodes. {no_forecast}"
        if self.by == "random":
            return "picked at random", f'at random from all its points (by="random"). {no_forecast}'
        words, note = f"its earliest by {self.by}", f"where {self.by} is least (by={self.by!r})"
        if self.by == "order":
            words, note = "its first", 'from its first rows (by="order")'
        as_given = ", as in these episodes" * (self.given is not None)
        return words + as_given, note + as_given

    @property
    def _ways(self) -> dict[str, Any]:
        """The adaptation of each model that predicts, by a prefix that names it."""
        posterior = self.posterior
        return {
            f"{name!r} (weight {weight:.2f}) by " * bool(posterior.stacking): (
                posterior.fits[name].adaptation(self.method)
            )
            for name, weight in posterior.used.items()
        }

    @property
    def _adaptation(self) -> str:
        words = " and ".join(dict.fromkeys(way.words for way in self._ways.values()))
        of_auto = " of Auto's mixture" * bool(self.posterior.stacking)
        return f"adaptation{of_auto} by {words}"


def _check_repeats(episodes: Episodes, is_given: bool) -> list[str]:
    """Refuse contexts that hold their queries. Repeats all over the data only bring a caution."""
    if (found := repeats(episodes)) is None:
        return []
    labels = listing(episodes.query.labels[found.tasks].tolist(), 5)
    if is_given and not found.are_everywhere:
        raise InputError(
            f"In {len(found.tasks):,} of these {len(episodes.query):,} episodes, points of the "
            f"query also stand in the context ({labels}), which gives them away. Split with "
            "tasks.split_points, or take them out of the context."
        )
    warn(
        f"Some tasks hold the same point more than once ({labels}), so a context can give its "
        "query away. Drop duplicated rows, unless later tasks will have them too."
    )
    return ["Later tasks repeat their points as often as these do."]


def _warn_of_order(tasks: Tasks) -> None:
    if series := find_series(tasks):
        warn(
            f"{series.sign}, but the known points are picked at random, which is far easier than "
            f"to forecast from the first. For a forecast pass by={series.by!r}; if not, "
            'by="random".'
        )


def _seen_split(episodes: Episodes, tasks: Tasks, by: str | None) -> str | None:
    """The `by` that describes episodes, if one is seen to. Warn where a forecast may be meant."""
    if by not in (None, "random"):
        series: Series | None = Series(f"by={by!r} does not split episodes anew", str(by))
    else:
        series = find_series(tasks)
    if series is None:
        return None
    for key in (series.by,) if by == series.by else (series.by, "order"):
        if is_forecast(episodes, key):
            return key
    if not is_scattered(episodes, series.by):
        return None
    if by != "random":
        warn(
            f"{series.sign}, but the episodes' known points lie among those to predict, which is "
            "far easier than to forecast from the first. For a forecast split the tasks with "
            f'by={series.by!r}; if not, pass by="random".'
        )
    return "random"
