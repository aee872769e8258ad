"""What a missing input or covariate is likely to be, given the rest of its row and task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .columns import Column, spans
from .splitting import spaced

# A wider category is imputed from its frequencies alone, which keeps the matrix small.
_WIDEST_LINKED = 30
_MOST_ROWS = 20_000
_MOST_ROUNDS = 50
_TOLERANCE = 1e-4
_ENTRIES_AT_ONCE = 2_000_000
_LEAST_SHARE = 1e-3
_STANDARD_ERRORS = 3  # by which a correlation within tasks must exceed 0


@dataclass(frozen=True, repr=False)
class Imputer:
    """A multivariate normal over the encoded covariates and inputs, in this order.

    Attributes:
        linked: the features that `correlation` is among. The others are independent.
        fillers: a possible value of each target, which an unmeasured one holds.
        within_tasks: for each feature, the correlation between two rows of a task in what their
            other features leave unexplained; or nothing, if all are 0.
    """

    mean: tuple[float, ...]
    stddev: tuple[float, ...]
    linked: tuple[int, ...]
    correlation: tuple[tuple[float, ...], ...]
    fillers: tuple[float, ...]
    within_tasks: tuple[float, ...] = ()

    @classmethod
    def learn(cls, columns: Sequence[Column], table: np.ndarray, y: np.ndarray) -> "Imputer":
        """Fit by EM to rows with NaN in their gaps. A column with no value is taken for 0."""
        table, y = _with_a_value(table, 0.0), _with_a_value(np.column_stack([y]), 1.0)
        mean, stddev = np.nanmean(table, 0), np.nanstd(table, 0)
        narrow = np.array(
            [c.width <= _WIDEST_LINKED for c in columns for _ in range(c.width)], bool
        )
        varies = stddev > 1e-14 * np.abs(mean)
        linked = np.flatnonzero(narrow & varies)
        rows = table[spaced(len(table), _MOST_ROWS)]
        centre, covariance = _em(((rows - mean) / np.where(varies, stddev, 1))[:, linked])
        spread = np.sqrt(np.diag(covariance))
        mean[linked] += stddev[linked] * centre
        stddev[linked] *= spread
        # A gap is marked by a positive spread, so a constant column needs one too.
        stddev = np.where(varies, stddev, 1e-6 * np.maximum(np.abs(mean), 1))
        correlation = covariance / np.outer(spread, spread)
        return cls(
            tuple(mean.tolist()),
            tuple(stddev.tolist()),
            tuple(linked.tolist()),
            tuple(map(tuple, correlation.tolist())),
            tuple(_filler(values[~np.isnan(values)]) for values in y.T),
        )

    def with_tasks(self, table: np.ndarray, owners: np.ndarray, first: int) -> "Imputer":
        """The same, having learned how alike a task's rows are in the features from `first` on."""
        residuals, found = self._residuals(table), np.zeros(table.shape[1])
        for feature in (i for i in self.linked if i >= first):
            is_known = ~np.isnan(residuals[:, feature])
            values, own = residuals[is_known, feature], owners[is_known]
            counts = np.bincount(own)
            if pairs := (counts * (counts - 1)).sum() / 2:
                means = np.bincount(own, values) / counts.clip(1)
                within = np.square(values - means[own]).sum() / (counts - 1).clip(0).sum()
                share = 1 - max(within / max(values.var(), _TOLERANCE**2), _TOLERANCE)
                found[feature] = share * (share > _STANDARD_ERRORS / pairs**0.5)
        return replace(self, within_tasks=tuple(found.tolist()) * bool(found.any()))

    def _residuals(self, table: np.ndarray) -> np.ndarray:
        """Each value less what the rest of its row suggests, in standard deviations of that."""
        linked, residuals = list(self.linked), np.zeros_like(table)
        if linked:
            z = ((table - self.mean) / self.stddev)[:, linked]
            precision = np.linalg.inv(self.correlation)
            filled = _conditional(z, np.array(self.correlation))[0]
            residuals[:, linked] = filled @ precision / np.sqrt(np.diag(precision))
        return np.where(np.isnan(table), np.nan, residuals)

    def _told_by_tasks(
        self, owners: np.ndarray, rows: np.ndarray, their_owners: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of a further residual, given those of its task's `rows`."""
        residuals, shares = self._residuals(rows), np.array(self.within_tasks)
        tasks = max(owners.max(), their_owners.max(initial=0)) + 1
        totals, counts = np.zeros((2, tasks, len(shares)))
        np.add.at(totals, their_owners, np.nan_to_num(residuals))
        np.add.at(counts, their_owners, ~np.isnan(residuals))
        gain = shares / (1 + (counts - 1) * shares)
        return (gain * totals)[owners], (1 - gain * counts * shares)[owners]

    def __call__(
        self,
        columns: Sequence[Column],
        table: np.ndarray,
        by_task: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first features with their gaps filled in, and each value's standard deviation.

        Args:
            by_task: each row's task; then the rows that inform the tasks, and each one's task.
        """
        width, missing = table.shape[1], np.isnan(table)
        if not missing.any():
            return table, np.zeros_like(table)
        mean, stddev = np.array(self.mean[:width]), np.array(self.stddev[:width])
        linked = [i for i in self.linked if i < width]
        z, variance = (table - mean) / stddev, missing.astype(float)
        if linked:
            correlation = np.array(self.correlation)[: len(linked), : len(linked)]
            z[:, linked], variance[:, linked], _ = _conditional(z[:, linked], correlation)
        if by_task and self.within_tasks:
            shift, left = self._told_by_tasks(*by_task)
            z, variance = z + shift * np.sqrt(variance), variance * left
        values, gaps = mean + stddev * np.nan_to_num(z), stddev * np.sqrt(variance)
        for c, span in spans(columns):
            if c.kind in ("category", "boolean"):  # indicators get probabilities
                shares = values[:, span].clip(_LEAST_SHARE / c.width, 1 - _LEAST_SHARE)
                if c.width > 1:
                    shares /= shares.sum(1, keepdims=True)
                values[:, span], gaps[:, span] = shares, np.sqrt(shares * (1 - shares))
        return np.where(missing, values, table), np.where(missing, gaps, 0.0)

    @classmethod
    def from_json(cls, data: Mapping[str, Any], width: int, targets: int) -> "Imputer":
        """From the plain data of `dataclasses.asdict`. Raises ValueError if they are damaged."""
        mean, stddev, fillers = (tuple(map(float, data[k])) for k in ("mean", "stddev", "fillers"))
        linked = tuple(map(int, data["linked"]))
        correlation = tuple(tuple(map(float, row)) for row in data["correlation"])
        within = tuple(map(float, data.get("within_tasks", ())))
        matrix = np.reshape(correlation, (len(linked), len(linked)))
        if (
            (len(mean), len(stddev), len(fillers)) != (width, width, targets)
            or not np.isfinite([*mean, *stddev, *fillers, *matrix.flat]).all()
            or len(within) not in (0, width)
            or not all(0 <= share < 1 for share in within)
            or min(stddev, default=1) <= 0
            or list(linked) != sorted(set(linked) & set(range(width)))
        ):
            raise ValueError("the imputation")
        np.linalg.cholesky(matrix)
        return cls(mean, stddev, linked, correlation, fillers, within)

    def __repr__(self) -> str:
        return f"Imputer({len(self.mean)} features)"


def _with_a_value(table: np.ndarray, value: float) -> np.ndarray:
    """`table`, with `value` in the columns that have none, as in a part of some tasks."""
    if not len(table):
        return np.full((1, table.shape[1]), value)
    return np.where(np.isnan(table).all(0), value, table)


def _filler(values: np.ndarray) -> float:
    """The median, rounded as far as the quartiles allow if it is one row's own: it is saved."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75], method="lower").tolist()
    if np.count_nonzero(values == median) > 1:
        return median
    rounded = (float(f"{median:.{digits}g}") for digits in range(1, 18))
    return next(value for value in rounded if low <= value <= high)


def _em(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of standardised rows with gaps."""
    count, width = z.shape
    centre, covariance = np.zeros(width), np.eye(width)
    # Imagined rows without correlation: they keep the indicators of a category invertible, and
    # many columns from explaining each other by chance.
    imagined = max(1.0, width**2 / count)
    for _ in range(_MOST_ROUNDS if width else 0):
        filled, _, doubt = _conditional(z - centre, covariance)
        step = filled.mean(0)
        scatter = (filled - step).T @ (filled - step) + doubt + imagined * np.eye(width)
        before, covariance, centre = covariance, scatter / (count + imagined), centre + step
        if max(np.abs(covariance - before).max(), np.abs(step).max()) < _TOLERANCE:
            break
    return centre, covariance


def _conditional(z: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, ...]:
    """For centred rows: the gaps' conditional means, variances, and summed covariance."""
    missing, precision = np.isnan(z), np.linalg.inv(covariance)
    filled, variance, total = np.nan_to_num(z), np.zeros_like(z), np.zeros_like(covariance)
    pull = filled @ precision
    for rows, gaps in _by_count(missing):
        block = gaps[:, :, None], gaps[:, None, :]
        inner = np.linalg.inv(precision[block])
        filled[rows, gaps] = -np.einsum("rij,rj->ri", inner, pull[rows, gaps])
        variance[rows, gaps] = np.einsum("rii->ri", inner)
        np.add.at(total, block, inner)
    return filled, variance, total


def _by_count(missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows that have equally many gaps, (r, 1), and the places of those, (r, k)."""
    counts = missing.sum(1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, 1 + len(alike) * count**2 // _ENTRIES_AT_ONCE):
            yield rows[:, None], np.nonzero(missing[rows])[1].reshape(len(rows), count)
