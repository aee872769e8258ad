"""What the target can be: its kind, its range and the likelihood that suits them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .. import likelihoods
from ..errors import InputError
from ..likelihoods import Likelihood
from ..likelihoods.warps import Positive, Skew
from ..tasks import Tasks

KINDS = ("real", "positive", "proportion", "count", "binary", "ordinal", "classes")

Bounds = tuple[float | None, float | None]

_MOST_SCORES = 10
_SMALL_COUNT = 2
_PILE = 0.05  # the share of rows at an extreme value that marks the end of a scale
_MANY_ZEROS = 0.2
_SKEWED = 0.4
_WORDS = {
    "real": "a real number, with a learned skew",
    "positive": "a positive amount, on a learned scale between its logarithm and itself",
    "proportion": "a proportion",
    "count": "a count",
    "binary": "one of two classes",
    "ordinal": "an ordered score",
    "classes": "one of several classes",
}


@dataclass(frozen=True)
class TargetReading:
    """The kind of the target and its likelihood.

    Attributes:
        limits: (3, *y_shape). Forecasts stay between the first two rows; values of a context are
            raised to the third, below which the likelihood has no density.
    """

    kind: str
    likelihood: Likelihood
    limits: np.ndarray
    decisions: tuple[str, ...]

    @property
    def multiplicative(self) -> Likelihood:
        """`likelihood`, but for an amount one that stays nearer to its plain logarithm."""
        if not isinstance(warp := self.likelihood.warp, Positive):
            return self.likelihood
        far = 3 * warp.high * (warp.high / warp.low) ** 0.75  # 2.5 sd up, and then some
        return replace(self.likelihood, warp=replace(warp, knee=far, spread=0.15))  # type: ignore[type-var]


def read_target(tasks: Tasks, kind: str | None, bounds: Bounds | None) -> TargetReading:
    """Decide what the user has left open."""
    y = tasks.y.where(tasks.extras.get("observed", True) | tasks.y.isnan(), math.nan).numpy()
    names = ", ".join(tasks.schema.y_columns)
    given, kind = kind, kind or _kind(tasks, y[~np.isnan(y)], bounds is not None)
    if tasks.schema.classes and kind not in ("binary", "ordinal", "classes"):
        raise InputError(
            f"target={kind!r} needs numbers, but {names} holds classes. Leave out target=."
        )
    limits = np.multiply.outer([-np.inf, np.inf, -np.inf], np.ones(tasks.schema.y_shape))
    decisions = []
    if kind in ("real", "positive"):
        limits[:2] = _range(y, tasks) if bounds is None else _checked_range(y, bounds, names)
        if kind == "positive":
            limits[0] = np.maximum(limits[0], _checked_range(y, (0, None), names)[0])
        elif (limits[0] >= 0).all() and _suits_a_logarithm(y):
            kind = "positive"
        if np.isfinite(limits[:2]).any():
            decisions.append(f"Forecasts {_range_in_words(limits)}. To overrule: bounds=.")
    elif bounds is not None:
        raise InputError(
            f"bounds= is for real targets, and {names} is {_WORDS[kind]}. Leave out bounds=."
        )
    elif kind == "ordinal" and not tasks.schema.classes:
        limits[:2] = np.nanmin(y, 0), np.nanmax(y, 0)
        decisions.append(f"Forecasts {_range_in_words(limits)}. To overrule: target=.")
    likelihood = _likelihood(tasks, kind, y)
    if isinstance(likelihood.warp, Positive):
        limits[2] = 0 if likelihood.warp.offset else np.nanmin(y, 0) / 2
    words = _WORDS[kind] if likelihood.warp else f"{_WORDS[kind].split(',')[0]}: {likelihood!r}"
    first = f"{names} is {words}."
    if kind == "positive" and given != kind:  # target="real" leaves the scale to the range
        first += " To overrule: target=, or for any real number bounds=(None, None)."
    elif given is None:
        first += " To overrule: target=."
    return TargetReading(kind, likelihood, limits, (first, *decisions))


def _kind(tasks: Tasks, y: np.ndarray, has_bounds: bool) -> str:
    schema, measures = tasks.schema, dict(tasks.schema.measures)
    if schema.classes:
        many = "ordinal" if schema.targets[0].ordered else "classes"
        return "binary" if len(schema.classes) <= 2 else many
    if measures.keys() & {"trials", "exposure"}:
        return "count"
    values = np.unique(y)
    if has_bounds or "stderr" in measures or len(values) < 2 or (values != values.round()).any():
        return "real"
    if values.tolist() == [0, 1] and "censored" not in measures:
        return "binary"
    # A count that starts at zero thins out towards its top; a scale need not.
    is_scale = np.ptp(values) < _MOST_SCORES and len(y) >= 5 * len(values) and not schema.y_shape
    is_scale &= "censored" not in measures
    if is_scale and (values[0] != 0 or np.mean(y == values[-1]) >= _PILE):
        return "ordinal"
    return "count" if 0 <= values[0] <= _SMALL_COUNT and not _piles(y, values[-1]) else "real"


def _suits_a_logarithm(y: np.ndarray) -> bool:
    """Whether values press against zero or are far from it, and not positive by mere chance."""
    low, spread = np.nanmin(y, 0), np.nanstd(y, 0)
    if not spread.all():
        return False
    skewness = np.nanmean(((y - np.nanmean(y, 0)) / spread) ** 3, 0)
    return bool(((low == 0) | (low > 2 * spread) | (skewness > _SKEWED)).all())


def _piles(y: np.ndarray, value: np.ndarray) -> np.ndarray:
    count = (y == value).sum(0)
    return (count >= max(10, _PILE * len(y))) & (count < (~np.isnan(y)).sum(0))


def _range(y: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Zero if no value is negative, 1 or 100 for shares, and an extreme at which values pile up."""
    low, high = np.nanmin(y, 0), np.nanmax(y, 0)
    lower = np.where(_piles(y, low), low, np.where(low >= 0, 0, -np.inf))
    is_share = (low >= 0) & np.isin(high, (1, 100)) | (low >= 0) & (high > 0.95) & (high < 1)
    upper = np.where(_piles(y, high), high, np.where(is_share, np.ceil(high), np.inf))
    # Censored rows pile up at their limit too, but say that the target goes beyond it.
    censored = np.asarray(tasks.extras.get("censored", 0))
    if (censored < 0).any():
        lower = np.where(low > 0, 0, -np.inf)
    if (censored > 0).any():
        upper = np.full_like(upper, np.inf)
    return np.stack([lower, upper])


def _checked_range(y: np.ndarray, bounds: Bounds, names: str) -> np.ndarray:
    lower = -np.inf if bounds[0] is None else bounds[0]
    upper = np.inf if bounds[1] is None else bounds[1]
    if np.nanmin(y) < lower or np.nanmax(y) > upper:
        raise InputError(
            f"{names} runs from {np.nanmin(y):g} to {np.nanmax(y):g}, which is not within "
            f"{lower:g} to {upper:g}. Mend those rows, or change target= or bounds=."
        )
    return np.multiply.outer([lower, upper], np.ones(y.shape[1:]))


def _range_in_words(limits: np.ndarray) -> str:
    def listed(values: np.ndarray) -> str:
        return ", ".join(dict.fromkeys(f"{value:g}" for value in np.ravel(values)))

    sides = zip(("below", "above"), limits[:2], strict=True)
    return "do not go " + " or ".join(f"{s} {listed(v)}" for s, v in sides if np.isfinite(v).any())


def _likelihood(tasks: Tasks, kind: str, y: np.ndarray) -> Likelihood:
    measures = dict(tasks.schema.measures)
    if kind == "count":
        return likelihoods.Binomial() if "trials" in measures else likelihoods.NegativeBinomial()
    others = {
        "proportion": likelihoods.Beta,
        "binary": likelihoods.Bernoulli,
        "ordinal": likelihoods.Ordinal,
        "classes": likelihoods.Categorical,
    }
    if kind in others:
        return others[kind]().sized(tasks)
    if "stderr" in measures:  # which is in the units of y, so no warp can be learned
        return likelihoods.Gaussian(spread=1.5)
    if kind == "real":
        return likelihoods.Gaussian(spread=1.5, warp=Skew())
    if "censored" not in measures and ((y == 0).mean(0) > _MANY_ZEROS).all():
        return likelihoods.Hurdle(likelihoods.LogNormal())
    relative = y / np.exp(np.nanmean(np.log(np.where(y > 0, y, np.nan)), 0))
    relative = relative[~np.isnan(relative)]
    offset = 0.0 if relative.min() > 0 else float(np.quantile(relative[relative > 0], 0.05))
    logs = np.log(relative + offset)
    low, high = np.exp(logs.mean() + max(logs.std(), 0.01) * np.array([-1, 1])).tolist()
    warp = Positive(low=low, high=high, offset=offset, knee=high)
    return likelihoods.Gaussian(spread=1.5, warp=warp)
