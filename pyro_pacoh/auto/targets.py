"""What the target may be: the readings that compete for it, and the bounds that hold for all."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .. import likelihoods
from ..errors import InputError
from ..families.scores import BoundedOrdinal
from ..families.softplus import SoftplusNegativeBinomial
from ..likelihoods import Likelihood
from ..likelihoods.warps import Positive, Skew
from ..posterior.support import Support
from ..tasks import Tasks

KINDS = ("real", "positive", "proportion", "count", "binary", "ordinal", "classes")
DISCRETE = ("count", "binary", "ordinal", "classes")

Bounds = tuple[float | None, float | None]

_LEAST_BEND = 0.2
_LARGE_COUNT = 100  # beyond it a rounded amount does as well, and predicts many times as fast
_MOST_SCORES = 12  # each costs a hyper-parameter
_COUNTS_ROOM, _AMOUNTS_ROOM = 30.0, 3.0  # how far above the data a link stays a logarithm
_STANDARD_ERRORS, _FEWEST_TASKS_IN_A_PILE = 3.0, 3
_WORDS = {
    "real": "a real number, with a learned skew",
    "positive": "a positive amount, on a learned scale between its logarithm and itself",
    "hurdle": "zero or else a positive amount",
    "proportion": "a proportion",
    "count": "a count",
    "binary": "one of two classes",
    "ordinal": "an ordered score",
    "classes": "one of several classes",
}


@dataclass(frozen=True)
class TargetReading:
    """A kind of target, and its likelihood."""

    kind: str
    likelihood: Likelihood

    @property
    def has_ceiling(self) -> bool:
        return self.kind in ("ordinal", "proportion")

    @property
    def multiplicative(self) -> Likelihood:
        """`likelihood`, but for an amount one whose knee lies beyond the training values."""
        if not isinstance(warp := self.likelihood.warp, Positive):
            return self.likelihood
        top = warp.high * (warp.high / warp.low) ** 0.75  # 2.5 sd above the logarithms' mean
        warp = replace(warp, knee=_AMOUNTS_ROOM * top, spread=0.15)
        return replace(self.likelihood, warp=warp)  # type: ignore[type-var]

    def __str__(self) -> str:
        words = _WORDS[self.kind]
        return words if self.likelihood.warp else words.split(",")[0]


class Target(NamedTuple):
    """The readings, from the one that assumes least; and hard `bounds`, (2, *y_shape)."""

    readings: list[TargetReading]
    bounds: np.ndarray
    names: str
    typical: tuple[float, ...]

    def support(self, readings: list[TargetReading]) -> Support:
        """The common scale of these readings: whole numbers, if one of them knows no others."""
        (lower, upper), is_discrete = self.bounds, {each.kind in DISCRETE for each in readings}
        return Support(lower, upper, whole=len(is_discrete) > 1, typical=self.typical)

    def in_words(self, kept: list[TargetReading]) -> list[str]:
        """The decisions, if these readings are `kept`, from the best on."""
        found = [f"{self.names} is {kept[0]}."]
        if rivals := [_WORDS[each.kind].split(",")[0] for each in self.readings if each != kept[0]]:
            found[0] += f" That forecast better than {' or '.join(rivals)}. To overrule: target=."
        if np.isfinite(self.bounds).any():
            found.append(f"Forecasts {_bounds_in_words(self.bounds)}. To overrule: bounds=.")
        return found


def read_target(tasks: Tasks, kind: str | None, bounds: Bounds | None) -> Target:
    """Every reading that the user's words and the values allow."""
    y = tasks.y.where(tasks.extras.get("observed", True) | tasks.y.isnan(), math.nan).numpy()
    names = ", ".join(tasks.schema.y_columns)
    if tasks.schema.classes and kind not in (None, "binary", "ordinal", "classes"):
        raise InputError(
            f"target={kind!r} needs numbers, but {names} holds classes. Leave out target=."
        )
    kinds = _kinds(tasks, y, kind, bounds)
    limits = np.multiply.outer([-np.inf, np.inf], np.ones(tasks.schema.y_shape))
    if kinds[0] in ("real", "positive"):
        limits = _piles(y, tasks) if bounds is None else _checked_range(y, bounds, names)
        if kind == "positive":
            limits[0] = np.maximum(limits[0], _checked_range(y, (0, None), names)[0])
    elif bounds is not None:
        raise InputError(
            f"bounds= is for real targets, and {names} is {_WORDS[kinds[0]]}. Leave out bounds=."
        )
    elif kind == "ordinal" and not tasks.schema.classes:
        limits[:] = np.nanmin(y, 0), np.nanmax(y, 0)
    if "positive" in kinds and (limits[0] == 0).all() and _has_a_hurdle(y, tasks):
        kinds.append("hurdle")
    readings = [TargetReading(each, _likelihood(tasks, each, y, len(kinds) > 1)) for each in kinds]
    return Target(readings, limits, names, typical(tasks))


def typical(tasks: Tasks) -> tuple[float, ...]:
    """Each target's median, to two digits so that it gives no row away."""
    return tuple(float(f"{each:.2g}") for each in np.median(_rates(tasks), 0))


def _rates(tasks: Tasks) -> np.ndarray:
    exposure = np.asarray(tasks.extras.get("exposure", 1)).reshape(-1, 1)
    return tasks.y.numpy().reshape(len(tasks.y), -1) / exposure


def _kinds(tasks: Tasks, y: np.ndarray, given: str | None, bounds: Bounds | None) -> list[str]:
    schema, measures = tasks.schema, dict(tasks.schema.measures)
    if given not in (None, "real"):
        return [given]
    if schema.classes:
        many = "ordinal" if schema.targets[0].ordered else "classes"
        return ["binary" if len(schema.classes) <= 2 else many]
    if given is None and measures.keys() & {"trials", "exposure"}:
        return ["count"]
    values = np.unique(y[~np.isnan(y)])
    if "stderr" in measures or not np.nanstd(y, 0).all():
        return ["real"]
    is_open, is_censored = given is None and bounds is None, "censored" in measures
    if is_open and values.tolist() == [0, 1] and not is_censored:
        return ["binary"]
    is_whole = is_open and (values == values.round()).all()
    may_be_negative = bounds is not None and (bounds[0] is None or bounds[0] < 0)
    possible = {
        "real": True,
        "positive": values[0] >= 0 and not may_be_negative,
        "proportion": is_open and values[0] >= 0 and values[-1] <= 1,
        "count": is_whole and values[0] >= 0 and np.nanmedian(y) <= _LARGE_COUNT,
        "ordinal": is_whole and len(values) <= _MOST_SCORES and not (schema.y_shape or is_censored),
    }
    return [kind for kind, is_possible in possible.items() if is_possible]


def _has_a_hurdle(y: np.ndarray, tasks: Tasks) -> bool:
    """Whether exact zeros stand apart from amounts that are not just counts."""
    has_fractions = (y != y.round())[~np.isnan(y)].any() or np.nanmin(y[y > 0]) > 1
    return bool(has_fractions and (y == 0).any(0).all()) and "censored" not in tasks.extras


def _piles(y: np.ndarray, tasks: Tasks) -> np.ndarray:
    """Each column's extremes, where several tasks' values pile up on them; otherwise ±∞."""
    # Censored rows pile up at their limit too, but say that the target goes beyond it.
    censored = np.asarray(tasks.extras.get("censored", 0))
    found = [
        [_pile(side * column, tasks.owners) * side for column in y.reshape(len(y), -1).T]
        if not (censored == side).any()
        else [side * np.inf] * y[0].size
        for side in (-1, 1)
    ]
    return np.reshape(found, (2, *y.shape[1:])) + 0.0


def _pile(values: np.ndarray, owners: np.ndarray) -> float:
    """The greatest value, if it is clearly commoner than the next three, or is a common zero."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(levels) < 2 or len(np.unique(owners[values == levels[-1]])) < _FEWEST_TASKS_IN_A_PILE:
        return np.inf
    rival = counts[-4:-1].max() if levels[-1] else 0
    is_clear = counts[-1] - rival >= _STANDARD_ERRORS * math.sqrt(counts[-1] + rival)
    return levels[-1] if is_clear else np.inf


def _checked_range(y: np.ndarray, bounds: Bounds, names: str) -> np.ndarray:
    lower = -np.inf if bounds[0] is None else bounds[0]
    upper = np.inf if bounds[1] is None else bounds[1]
    if np.nanmin(y) < lower or np.nanmax(y) > upper:
        raise InputError(
            f"{names} runs from {np.nanmin(y):g} to {np.nanmax(y):g}, which is not within "
            f"{lower:g} to {upper:g}. Mend those rows, or change target= or bounds=."
        )
    return np.multiply.outer([lower, upper], np.ones(y.shape[1:]))


def _bounds_in_words(bounds: np.ndarray) -> str:
    """Such as "do not go below 0 or above 15"."""

    def listed(values: np.ndarray) -> str:
        return ", ".join(dict.fromkeys(f"{value:g}" for value in np.ravel(values)))

    sides = zip(("below", "above"), bounds, strict=True)
    return "do not go " + " or ".join(f"{s} {listed(v)}" for s, v in sides if np.isfinite(v).any())


def _likelihood(tasks: Tasks, kind: str, y: np.ndarray, is_guess: bool) -> Likelihood:
    measures = dict(tasks.schema.measures)
    if kind == "count":
        knee = _room_above(max(_rates(tasks).max(), 1e-300), _COUNTS_ROOM)
        return (
            likelihoods.Binomial() if "trials" in measures else SoftplusNegativeBinomial(knee=knee)
        )
    if kind == "hurdle":
        return likelihoods.Hurdle(likelihoods.LogNormal())
    others = {
        "proportion": likelihoods.Beta,
        "binary": likelihoods.Bernoulli,
        "ordinal": BoundedOrdinal if is_guess else likelihoods.Ordinal,
        "classes": likelihoods.Categorical,
    }
    if kind in others:
        return others[kind]().sized(tasks)
    if "stderr" in measures:  # which is in the units of y, so no warp can be learned
        return likelihoods.Gaussian(spread=1.5)
    if kind == "real":
        return likelihoods.Gaussian(spread=1.5, warp=Skew(least_width=_LEAST_BEND))
    relative = y / np.exp(np.nanmean(np.log(np.where(y > 0, y, np.nan)), 0))
    relative = relative[~np.isnan(relative)]
    offset = 0.0 if relative.min() > 0 else float(np.quantile(relative[relative > 0], 0.05))
    logs = np.log(relative + offset)
    low, high = np.exp(logs.mean() + max(logs.std(), 0.01) * np.array([-1, 1])).tolist()
    warp = Positive(low=low, high=high, offset=offset, knee=high, least_width=_LEAST_BEND)
    return likelihoods.Gaussian(spread=1.5, warp=warp)


def _room_above(value: float, factor: float) -> float:
    return float(f"{factor * value:.1g}")
