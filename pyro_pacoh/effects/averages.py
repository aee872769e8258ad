"""Each column's average effect on the predictions of any model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..families.latent import LatentFunction
from ..posterior.posterior import Posterior
from ..tasks import Tasks
from ..tasks.columns import Column, spans
from ..tasks.names import listing
from .explanation import Curve, Estimate, Explanation, add_row, notes_on_columns
from .links import multiplies_target
from .outputs import before_context, measured, output_names, row_weights, thinned, typical_rows
from .sandwich import trend_errors
from .shares import variance_shares

_MOST_ROWS, _MOST_POINTS_A_TASK = 20_000, 200
_PREDICTIONS, _BACKGROUND = 8000, (24, 120)
_QUANTILES, _KNOTS, _MOST_LEVELS = 20, 5, 40


def average_effects(posterior: Posterior, tasks: Tasks) -> Explanation:
    """Partial dependence curves, their slopes or contrasts, and the shares of variance."""
    schema = tasks.schema
    if schema.image_shape:
        raise InputError("Images have no columns whose effects could be named. Use summary().")
    most = int(_MOST_ROWS / min(tasks.sizes.mean(), _MOST_POINTS_A_TASK))
    sample = thinned(tasks, most, _MOST_POINTS_A_TASK)
    typical, weights = typical_rows(sample), row_weights(sample)
    every = _terms(sample, typical)
    terms = [term for term in every if len(term.grid) > 1 and term.column.width <= _MOST_LEVELS]
    count = int(np.clip(_PREDICTIONS // max(1, sum(len(t.grid) for t in terms)), *_BACKGROUND))
    points = np.random.default_rng(0).permutation(typical)[:count]
    surfaces = [_partial_dependence(posterior, sample, points, term) for term in terms]

    y, counts = measured(posterior, sample)
    expected = before_context(posterior, _with_unseen_levels(sample))
    groupings = [sample.owners, *(sample.extras["levels"].numpy().T if schema.pooled else ())]
    has_ratios = _is_multiplicative(posterior) and all((m > 0).all() for m in (expected, *surfaces))

    def errors(
        k: int, residuals: np.ndarray, bases: list[np.ndarray], wanted: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The standard errors of contrasts among the first coefficients, and their df."""
        own, design = counts[:, k], np.column_stack([*bases, np.ones(len(y))])
        wanted = np.pad(wanted, ((0, 0), (0, design.shape[1] - wanted.shape[1])))
        clusters = [grouping[own] for grouping in groupings]
        found = trend_errors(design[own], residuals[own], weights[own], clusters, wanted)
        return np.sqrt(found.variance), found.df

    def estimates(k: int, residuals: np.ndarray, term: _Term, curve: np.ndarray) -> list[Estimate]:
        lines = [term.line, *(other.line for other in terms if other is not term)]
        stddevs, dfs = errors(k, residuals, lines, np.eye(len(term.names)) / term.unit)
        return list(map(Estimate.of_error, term.effects(curve), stddevs, dfs))

    rows: dict[str, Estimate] = {}
    ratios: dict[str, Estimate] = {}
    pictured, outputs = [], output_names(schema)
    for k, (output, shares) in enumerate(
        zip(outputs, variance_shares(posterior, tasks), strict=True)
    ):
        prefix, residuals = f"{output}: " * (len(outputs) > 1), y[:, k] - expected[:, k]
        for term, surface in zip(terms, surfaces, strict=True):
            curve = surface[..., k].mean(0)
            found = zip(term.names, estimates(k, residuals, term, curve), strict=True)
            names = [add_row(rows, prefix + name, estimate) for name, estimate in found]
            if has_ratios:
                relative, logs = _relative(y[:, k] / expected[:, k]), np.log(surface[..., k])
                ratios |= dict(zip(names, estimates(k, relative, term, logs.mean(0)), strict=True))
            bases = [term.bends(term.values), *(other.line for other in terms if other is not term)]
            bends = term.bends(term.grid)
            band, _ = errors(k, residuals, bases, bends - term.weights @ bends)
            columns = (part.tolist() for part in (term.places, curve, band))
            pictured.append(Curve(term.column.name, output, *columns))
        for name, share in shares.items():
            add_row(rows, prefix + name, share)

    notes = [
        f"An effect is the average change in {', '.join(outputs[:3])}{', …' * (len(outputs) > 3)} "
        "for one unit more, over the training rows.",
        *["Its ratio is the typical factor by which that step multiplies it."] * has_ratios,
        *notes_on_columns(schema),
    ]
    if len(schema.classes or ()) > 2 and schema.targets[0].ordered:
        notes.append(f"{outputs[0]} counts its levels from 0.")
    if left_out := [term.column.name for term in every if term not in terms]:
        notes.append(
            f"Left out, as constant or of over {_MOST_LEVELS} levels: {listing(left_out)}."
        )
    if len(sample.x) < len(tasks.x):
        notes.append(f"The errors are those of a sample of {len(sample.x):,} rows, so too wide.")
    if any(np.isnan(row.stddev) for row in rows.values()):
        notes.append("An interval is missing where there are too few tasks, or rows in each.")
    return Explanation(rows, notes, pictured, ratios)


def _is_multiplicative(posterior: Posterior) -> bool:
    """Whether the leading model acts on the target's logarithm."""
    model = posterior.leading_fit.model
    return isinstance(model, LatentFunction) and multiplies_target(model.observation)


def _relative(factors: np.ndarray) -> np.ndarray:
    """Residuals on the scale of logarithms, from targets over their expected values."""
    residuals = np.log(factors) if (factors > 0).all() else factors
    return residuals - residuals.mean()


@dataclass(frozen=True, eq=False)
class _Term:
    """An input or a covariate, with its encoded `values` at each row, and at `typical` rows."""

    column: Column
    features: slice
    is_covariate: bool
    values: np.ndarray
    typical: np.ndarray

    @property
    def is_category(self) -> bool:
        return self.column.kind == "category"

    @property
    def names(self) -> tuple[str, ...]:
        return self.column.feature_names[self.is_category :]

    @cached_property
    def _spread_out(self) -> tuple[np.ndarray, np.ndarray]:
        if self.is_category:
            return np.eye(self.column.width), self.typical.mean(0)
        distinct, counts = np.unique(self.typical, return_counts=True)
        if len(distinct) > _QUANTILES:  # the ends are for the picture, and have no weight
            middles = np.quantile(self.typical, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
            ends = np.quantile(self.typical, [0.005, 0.995])
            distinct, places = np.unique(np.r_[middles, ends], return_inverse=True)
            weights = np.r_[np.ones(_QUANTILES), np.full(2, 1e-9)]
            counts = np.bincount(places, weights)
        return distinct[:, None], counts / counts.sum()

    @property
    def grid(self) -> np.ndarray:
        """Encoded values that span the data's."""
        return self._spread_out[0]

    @property
    def weights(self) -> np.ndarray:
        """The share of the rows that each value of the grid stands for."""
        return self._spread_out[1]

    @property
    def places(self) -> np.ndarray:
        return np.arange(len(self.grid)) if self.is_category else self.grid[:, 0]

    @property
    def unit(self) -> float:
        return 1.0 if self.is_category else float(self.typical.std())

    @cached_property
    def line(self) -> np.ndarray:
        """A regressor for each of `names`, in steps of `unit`."""
        if self.is_category:
            return self.values[:, 1:]
        return (self.values - self.typical.mean()) / self.unit

    def bends(self, values: np.ndarray) -> np.ndarray:
        """Regressors that span broken lines, or all levels."""
        if self.is_category:
            return values[:, 1:]
        knots = np.unique(np.quantile(self.typical, np.linspace(0, 1, _KNOTS)))
        return np.stack([np.interp(values[:, 0], knots, hat) for hat in np.eye(len(knots))[1:]], 1)

    def effects(self, curve: np.ndarray) -> np.ndarray:
        """Each level less the first, or the slope of the least-squares line through the curve."""
        if self.is_category:
            return curve[1:] - curve[0]
        offsets = self.places - self.weights @ self.places
        return np.atleast_1d((self.weights * offsets) @ curve / (self.weights @ offsets**2))


def _terms(tasks: Tasks, typical: np.ndarray) -> list[_Term]:
    terms, schema = [], tasks.schema
    for columns, table, is_covariate in (
        (schema.inputs, tasks.x.numpy(), False),
        (schema.covariates, tasks.covariates.numpy()[tasks.owners], True),
    ):
        for c, span in spans(columns):
            terms.append(_Term(c, span, is_covariate, table[:, span], table[typical, span]))
    return terms


def _partial_dependence(
    posterior: Posterior, tasks: Tasks, points: np.ndarray, term: _Term
) -> np.ndarray:
    """The expected outputs, (points, grid, outputs), with the term at each value of its grid."""
    size, chosen = len(term.grid), tasks.owners[points]
    if term.is_covariate:
        rows = tasks.take(
            points.repeat(size), np.ones(size * len(points), int), chosen.repeat(size)
        )
    else:
        rows = tasks.take(points.repeat(size), np.full(len(points), size), chosen)

    def filled(table: Tensor, values: np.ndarray | float) -> Tensor:
        table = table.clone()
        table[:, term.features] = torch.as_tensor(values, dtype=table.dtype)
        return table

    values, extras = np.tile(term.grid, (len(points), 1)), dict(rows.extras)
    if (gaps := "covariate_gaps" if term.is_covariate else "gaps") in extras:
        extras[gaps] = filled(extras[gaps], 0.0)
    if term.is_covariate:
        rows = replace(rows, covariates=filled(rows.covariates, values), extras=extras)
    else:
        rows = replace(rows, x=filled(rows.x, values), extras=extras)
    return before_context(posterior, rows).reshape(len(points), size, -1)


def _with_unseen_levels(tasks: Tasks) -> Tasks:
    """The rows as if their pooled levels were new, which leaves the levels in the residuals."""
    if not tasks.schema.pooled:
        return tasks
    known = torch.tensor([len(column.levels) for column in tasks.schema.pooled])
    return replace(tasks, extras={**tasks.extras, "levels": tasks.extras["levels"] + known})
