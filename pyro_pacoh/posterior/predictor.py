"""What every posterior offers for new tasks, given only its way to adapt."""

from abc import ABC, abstractmethod
from concurrent.futures import Executor
from typing import Any, Self

import pandas as pd

from ..model.adaptation import AdaptationLike
from ..settings import check_level
from ..tasks import Episodes, Schema, Tasks
from ..tasks.filling import filled
from ..tasks.forms import as_task, as_tasks, episodes_of
from ..tasks.names import Names
from ..tasks.pairing import aligned
from .bulk import predict_table
from .guards import Records, warn_of_context
from .scores import Scores, as_episodes, evaluate
from .task import Adapted, TaskPosterior, TaskPosteriors


class Predictor(ABC):
    """Adapts to new tasks, predicts for them and scores the predictions."""

    records: Records  # what the fit remembers of its training tasks

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """The columns of the training tasks."""

    @abstractmethod
    def condition(
        self, contexts: Tasks, method: AdaptationLike, weighted: bool, seed: int | None
    ) -> Adapted:
        """Adapt to contexts that follow `schema`."""

    @abstractmethod
    def without_tasks(self) -> Self:
        """A copy that predicts alike, and is small enough to send to a worker."""

    def predict(
        self,
        frame: Any,
        context: Any = None,
        *,
        level: float = 0.9,
        task: Names = None,
        method: AdaptationLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """Predict for a long table of new tasks, in any order of rows.

        Args:
            frame: rows with a target are context for their task, and the others are predicted.
            context: the rows with a target, given apart and matched by label. Then all rows of
                `frame` are predicted, and need no target column.
            level: the probability of the interval.
            task: the column or columns of labels, if not those of the training table.
            method, seed: as in `adapt`.

        Returns:
            `Prediction.to_frame` on the predicted rows' own index: mean, stddev, lower and upper,
            or class probabilities. A task without context is predicted by the prior alone.
        """
        check_level(level)
        episodes, index = episodes_of(self.schema, frame, context, task)
        if not len(index):
            nothing = self.adapt_many(episodes.context).predict(episodes.query)
            return nothing.to_frame(level).set_axis(index)
        table = predict_table(self, episodes, level, method, seed, executor, progress)
        return table.set_axis(index)

    def adapt(
        self,
        x: Any = None,
        y: Any = None,
        *,
        covariates: Any = None,
        method: AdaptationLike = None,
        weighted: bool = False,
        seed: int | None = 0,
    ) -> TaskPosterior:
        """The Gibbs posterior of a new task, given its context points, of which there may be none.

        Args:
            x, y: arrays, or tables with the training columns; a table `x` may hold all of them,
                and so does a `Task`.
            covariates: the values that describe the whole task, if the training tasks had any.
            method: "exact", "importance", "svgd", "vi", "map", "nuts", a Pyro guide, or a settings
                object. The default suits the model.
            weighted: weigh each prior by its evidence on the context, not all equally.
            seed: for methods that draw; with the default, the result is the same every time.
        """
        context = filled(as_task(self.schema, x, y, covariates))
        return self.adapt_many(context, method=method, weighted=weighted, seed=seed)[0]

    def adapt_many(
        self,
        contexts: Tasks | pd.DataFrame,
        *,
        method: AdaptationLike = None,
        weighted: bool = False,
        seed: int | None = 0,
    ) -> TaskPosteriors:
        """`adapt` for many new tasks in one batched call."""
        contexts = self.conformed(contexts)
        warn_of_context(self.records, contexts)
        adapted = self.condition(contexts, method, weighted, seed)
        return TaskPosteriors(self, contexts, adapted, method, weighted, seed)

    def predict_table(
        self,
        contexts: Tasks | pd.DataFrame,
        queries: Tasks | pd.DataFrame,
        *,
        level: float = 0.9,
        method: AdaptationLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = False,
    ) -> pd.DataFrame:
        """`Prediction.to_frame` for any number of tasks, in bounded memory.

        The rows are in the order of the queries' source table, and indexed by their positions in
        it, `queries.rows`. `predict` keeps the table's own index, and so is the one to join.
        """
        known, asked = as_tasks(self.schema, contexts), as_tasks(self.schema, queries, query=True)
        episodes = Episodes(*map(filled, aligned(known, asked)))
        return predict_table(self, episodes, level, method, seed, executor, progress)

    def evaluate(
        self,
        tasks: Tasks | Episodes | pd.DataFrame,
        *,
        context_size: float | None = None,
        by: str = "random",
        level: float = 0.9,
        method: AdaptationLike = None,
        seed: int | None = 0,
        executor: Executor | None = None,
        progress: bool = False,
    ) -> Scores:
        """Adapt to some points of each task, and score the predictions of the others.

        `Tasks` are split as by `Tasks.split_points`, in half unless `context_size` says
        otherwise. `Episodes` are already split. `level` is that of the interval whose coverage
        is reported.
        """
        if not isinstance(tasks, Tasks | Episodes):
            tasks = self.conformed(tasks)
        episodes = as_episodes(tasks, context_size, by, seed)
        return evaluate(self, episodes, level, method, seed, executor, progress)

    def conformed(self, tasks: Any) -> Tasks:
        """`Tasks`, a `Task` or a long table, in the encoding of the training tasks."""
        if isinstance(tasks, Tasks) and tasks.schema == self.schema:
            return tasks.conform(self.schema)
        return filled(as_tasks(self.schema, tasks))
