"""The few calls in which ArviZ 0.23 and 1.x differ."""

import math
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

# Log ratios this close together need no smoothing, and have no tail to fit.
_FLAT = 1e-6


def arviz() -> ModuleType:
    """ArviZ, imported on first use since that is slow."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0
        import arviz

    return arviz


def _is_legacy() -> bool:
    return arviz().__version__.startswith("0.")


def container(groups: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """Named xarray data sets as `InferenceData` on 0.23, and as a `DataTree` on 1.x."""
    if _is_legacy():
        return arviz().InferenceData(attrs=dict(attrs), **groups)
    import xarray

    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **groups})


def highest_k(draws: float) -> float:
    """The Pareto k up to which so many draws can be trusted (Vehtari et al. 2024), as in ArviZ."""
    return min(1 - 1 / math.log10(draws), 0.7)


def pareto_smooth(log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised, Pareto-smoothed log weights for log importance ratios (S,), and the shape k.

    The ratios have a finite variance if k < 0.5, and estimates can be trusted up to about 0.7.
    """
    if np.ptp(log_ratios) < _FLAT:
        return np.full(len(log_ratios), -math.log(len(log_ratios))), 0.0
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if _is_legacy():
            log_weights, k = arviz().psislw(log_ratios.copy())
        else:
            from arviz_stats.base import array_stats

            log_weights, k = array_stats.psislw(-log_ratios)  # 1.x takes a log likelihood
    if np.isnan(log_weights).any() or np.isnan(k):  # one draw holds all the weight
        return log_ratios - np.logaddexp.reduce(log_ratios), math.inf
    return np.asarray(log_weights), float(k)
