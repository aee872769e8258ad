"""A predictive distribution at some points, in the data's units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError, ModelError
from ..model.data import DataSpec
from ..runtime.isolation import chosen_seed, isolated
from ..settings import check_count, check_level
from .calibration import Calibration, Intervals, class_scores
from .mixture import BatchMixture

_MOST_DRAWN = 200_000_000


def _kept(compute: Callable[[Any], np.ndarray]) -> Callable[[Any], np.ndarray]:
    """Work a result out once and hand it out as copies, which a caller may change."""
    key = f"_kept_{compute.__name__}"

    @wraps(compute)
    def get(self: Any) -> np.ndarray:
        if key not in vars(self):
            vars(self)[key] = compute(self)
        return vars(self)[key].copy()

    return get


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The mixture, over all learned priors, of their Gibbs posteriors' predictive distributions.

    Every result is a NumPy array with one entry a point, and a further axis if there are several
    target columns. The points of several tasks lie end to end.
    """

    _batches: Sequence[BatchMixture]
    _data: DataSpec  # of the leading member
    _count: int
    _whole_tasks: Sequence[BatchMixture] | None = None  # for draws, if the batches cut tasks apart
    _bounds: np.ndarray | None = None  # (2, points, *y_shape)
    _calibration: Calibration | None = None

    def __len__(self) -> int:
        return self._count

    @property
    @_kept
    def mean(self) -> np.ndarray:
        """The predictive mean; for classes, that of the class index."""
        return self._gather(lambda batch: batch.mean)

    @property
    def stddev(self) -> np.ndarray:
        """The whole spread: the root of `noise_stddev`² + `function_stddev`²."""
        return np.hypot(self._stddevs[..., 0], self._stddevs[..., 1])

    @property
    def noise_stddev(self) -> np.ndarray:
        """The spread that would remain if the task's function were known."""
        return self._stddevs[..., 0].copy()

    @property
    def function_stddev(self) -> np.ndarray:
        """The uncertainty about the function, which more context points would reduce."""
        return self._stddevs[..., 1].copy()

    @cached_property
    def _stddevs(self) -> np.ndarray:
        shape = (*self._data.schema.y_shape, 2)
        return self._gather(lambda batch: torch.stack(batch.stddevs, -1), shape)

    def cdf(self, y: Any) -> np.ndarray:
        """P(Y ≤ y) at each point. One number stands for all points."""
        self._need_distribution("a CDF")
        return self._cdf(self._targets(y)).clip(0, 1)

    def log_prob(self, y: Any) -> np.ndarray:
        """The log density, or log probability, of each point; joint over its target columns.

        A query row that is marked as censored gets the probability of the tail beyond its y.
        """
        self._need_distribution("a density")
        targets = torch.from_numpy(self._targets(y, gaps=self._data.schema.keep_missing))
        return self._gather(lambda batch: batch.log_prob(batch.padded(targets)), ())

    def quantile(self, level: ArrayLike) -> np.ndarray:
        """The smallest y whose CDF reaches `level`.

        Several levels give a row for each, as in NumPy, and cost far less than a call for each.
        """
        self._need_distribution("quantiles or an interval")
        levels = np.asarray(level, dtype=object)
        for each in levels.flat:
            check_level(each)
        shape = (*levels.shape, len(self), *self._data.schema.y_shape)
        if 0 in shape:
            return np.empty(shape)
        return self._quantiles(levels.astype(float).ravel()).reshape(shape)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper end of the central interval that holds `level` of the probability.

        After `calibrate` it is as wide as it must be to cover at that level.
        """
        check_level(level)
        if self._calibration is None or not len(self):
            lower, upper = self.quantile([(1 - level) / 2, (1 + level) / 2])
            return lower, upper
        if self.kind == "classes":
            inside = self.label_sets(level)
            return inside.argmax(-1) * 1.0, inside.shape[-1] - 1.0 - inside[..., ::-1].argmax(-1)
        limit = self._calibration.limit(level)
        if self.kind == "point":
            return self.mean - limit * self._scale, self.mean + limit * self._scale
        lower, upper = self._intervals.at(limit)
        if self._bounds is not None:
            lower, upper = np.clip([lower, upper], *self._bounds)
        return lower, upper

    def label_sets(self, level: float = 0.9) -> np.ndarray:
        """Which of `classes` are plausible at each point: a mask shaped like `probabilities`.

        These are the fewest that have `level` of the probability. After `calibrate` they are
        those that are probable enough for the set to hold the true class at that level.
        """
        check_level(level)
        shares = self.probabilities
        if self._calibration is not None:
            return class_scores(shares) <= self._calibration.limit(level)[:, None]
        falling = -np.sort(-shares)
        last = (falling.cumsum(-1) < level).sum(-1, keepdims=True).clip(max=shares.shape[-1] - 1)
        return shares >= np.take_along_axis(falling, last, -1)

    def nonconformity(self, y: Any) -> np.ndarray:
        """How far the model's interval or set must grow to hold y: what `calibrate` ranks."""
        targets = self._targets(y)
        if self.kind == "point":
            return np.abs(targets - self.mean) / self._scale
        if self.kind == "classes":
            scores = class_scores(self.probabilities)
            return np.take_along_axis(scores, targets.astype(int)[..., None], -1)[..., 0]
        # The least step that survives rounding, in the data's units and then in the model's.
        offsets = np.abs(targets - self._data.scaling.y_shift.numpy())
        step = self._precision * (2 * offsets + self._precision * self._scale)
        step += 2 * np.finfo(float).eps * np.abs(targets)
        return self._intervals.scores(targets, targets - (1 if self.kind == "counts" else step))

    @property
    def calibration(self) -> Calibration | None:
        """What guarantees `interval` and `label_sets`, if the posterior was calibrated."""
        return self._calibration

    @cached_property
    def _intervals(self) -> Intervals:
        return Intervals(self._quantile, self._cdf, self._scale, self.kind == "counts")

    @property
    def limits(self) -> np.ndarray:
        """The least and the greatest that each target can be, along a first axis."""
        shape = (*self._data.schema.y_shape, 2)
        return np.moveaxis(self._gather(lambda batch: batch.limits, shape), -1, 0)

    def sample(self, count: int = 1, seed: int | None = None, *, noise: bool = True) -> np.ndarray:
        """Joint draws of shape (count, points); without `noise`, of the targets' expectations.

        Each has one function for all of a task's rows, and for all tasks one prior and one value
        of whatever else they share, such as the effect of a new date or of a new pooled level.
        """
        check_count("count", count)
        if count * len(self) > _MOST_DRAWN:
            raise InputError(
                f"{count:,} draws at {len(self):,} points are more than the limit of "
                f"{_MOST_DRAWN:,} values. Draw fewer at a time, or use quantile."
            )
        seed, shape = chosen_seed(seed), (count, *self._data.schema.y_shape)

        def draw(batch: BatchMixture) -> Tensor:
            return batch.sample(count, seed, noise).movedim(0, 2)

        return np.moveaxis(self._gather(draw, shape, seed, self._whole_tasks), 1, 0)

    def draws_to_frame(self, count: int, seed: int | None) -> pd.DataFrame:
        """`sample` with a row for each point, and with classes as their labels."""
        drawn, schema = np.moveaxis(self.sample(count, seed), 0, -1), self._data.schema
        if self.kind == "classes" and not schema.y_shape:
            drawn = pd.Index(self.classes).to_numpy()[drawn.astype(int)]
        columns = pd.RangeIndex(count, name="draw")
        if schema.y_shape:
            columns = pd.MultiIndex.from_product([pd.Index(schema.y_columns), columns])
        return pd.DataFrame(drawn.reshape(len(self), len(columns)), columns=columns)

    @property
    @_kept
    def probabilities(self) -> np.ndarray:
        """The probability of each of `classes`, of shape (points, classes)."""
        if self._batches and self.kind != "classes":
            raise ModelError(
                "Only a Bernoulli or categorical likelihood gives class probabilities. For this "
                "one use cdf or log_prob."
            )
        return self._gather(BatchMixture.probabilities, (len(self._data.schema.classes or ()),))

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels that the columns of `probabilities` stand for."""
        count = self.probabilities.shape[-1]
        named = self._data.schema.classes or ()
        return (*named, *range(len(named), count))

    @property
    def labels(self) -> np.ndarray:
        """The most probable class of each point."""
        return pd.Index(self.classes).to_numpy()[self.probabilities.argmax(-1)]

    @cached_property
    def kind(self) -> str:
        """What is predicted: "continuous", "counts", "classes", or a "point" with no spread."""
        with isolated(0), torch.no_grad():
            return self._batches[0].kind if self._batches else "continuous"

    @property
    def outcomes(self) -> str:
        """`kind` in words, with any atoms. Only the like mix: a density is no probability."""
        if self.kind != "continuous":
            return self.kind
        return "real numbers" + " and exact zeros" * bool(self._batches[0].atoms)

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """One row a point: the mean, spread and interval, or the class probabilities.

        After `calibrate`, classes also have `labels`: a tuple of those in `label_sets`.
        """
        if self.kind == "classes" and not self._data.schema.y_shape:
            shares = {f"p({c})": p for c, p in zip(self.classes, self.probabilities.T, strict=True)}
            named: dict[str, Any] = {"label": self.labels}
            if self._calibration is not None:
                classes = self.classes
                named["labels"] = [tuple(compress(classes, row)) for row in self.label_sets(level)]
            return pd.DataFrame(named | shares)
        columns = {"mean": self.mean}
        if self.kind != "point":
            columns["stddev"] = self.stddev
        if self.kind != "point" or self._calibration is not None:
            columns["lower"], columns["upper"] = self.interval(level)
        if not self._data.schema.y_shape:
            return pd.DataFrame(columns)
        targets = list(enumerate(self._data.schema.y_columns))
        return pd.DataFrame(
            {f"{name}_{key}": part[:, i] for i, name in targets for key, part in columns.items()}
        )

    def __repr__(self) -> str:
        title = f"Prediction of {', '.join(self._data.schema.y_columns)} at {len(self):,} points"
        if not 0 < len(self) <= 1000:
            return title
        try:
            table = self.to_frame().to_string(max_rows=12, float_format="{:.4g}".format)
        except ModelError:  # as for a Cauchy likelihood, which has quantiles but no mean
            return title
        return f"{title}{', with 90% intervals' * ('lower' in table)}\n{table}"

    def _cdf(self, y: np.ndarray) -> np.ndarray:
        targets = torch.from_numpy(np.asarray(y, float))[..., None]
        return self._gather(lambda batch: batch.cdfs(batch.padded(targets))[..., 0])

    def _quantile(self, level: float) -> np.ndarray:
        return self._quantiles(np.array([level]))[0]

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        shape = (*self._data.schema.y_shape, len(levels))
        return np.moveaxis(self._gather(lambda batch: batch.quantiles(levels), shape), -1, 0)

    @property
    def _precision(self) -> float:
        return torch.finfo(self._data.dtype).eps

    def _gather(
        self,
        compute: Callable[[BatchMixture], Tensor],
        shape: tuple[int, ...] | None = None,
        seed: int | None = 0,
        batches: Sequence[BatchMixture] | None = None,
    ) -> np.ndarray:
        """Collect each batch's (B, Q, ...) results by point. `shape` is that of no points."""
        with isolated(seed), torch.no_grad():
            found = [(b.rows, compute(b)[b.mask].numpy()) for b in batches or self._batches]
        if not found:
            return np.empty((0, *(self._data.schema.y_shape if shape is None else shape)))
        result = np.empty((len(self), *found[0][1].shape[1:]))
        for rows, values in found:
            result[rows] = values
        if np.isnan(result).any():
            point = np.argwhere(np.isnan(result))[0, 0]
            raise ModelError(
                f"The prediction at point {point} is not a number. Check that the input lies in "
                "the range that the model can take, and that its likelihood has this statistic."
            )
        return result

    @property
    def _scale(self) -> np.ndarray:
        return self._data.scaling.y_scale.numpy()

    def _targets(self, y: Any, gaps: bool = False) -> np.ndarray:
        """y as numbers; with `gaps`, NaN where it is missing."""
        schema = self._data.schema
        if np.ndim(y) == 0 and not isinstance(y, dict):
            y = np.full((len(self), *schema.y_shape), y)
        targets = schema.encode_y(y, gaps=gaps)
        if len(targets) != len(self):
            raise InputError(
                f"There are {len(targets)} targets for {len(self)} points. Give one each."
            )
        return targets.numpy()

    def _need_distribution(self, wanted: str) -> None:
        if self.kind == "point":
            raise ModelError(
                f"This model predicts a point, so it cannot give {wanted}. Use .mean, or fit a "
                "model with a likelihood by a probabilistic objective such as PACOH."
            )
