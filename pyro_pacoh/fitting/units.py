"""Notices a hyper-prior that was written for other units than the data's."""

from contextlib import suppress

import numpy as np
import torch

from ..errors import PacohError, ReliabilityWarning, warn
from ..posterior import simulation
from ..posterior.fit import Fit
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Tasks
from ..tasks.splitting import spaced

_DRAWS, _TASKS, _POINTS = 48, 12, 12
# The learned prior misses if its centre is off by so many of the targets' standard deviations, or
# its spread by this factor.
_MOST_SHIFT, _MOST_FACTOR = 2.0, 10.0
_FAR_LARGER, _FAR_SMALLER = 3.0, 30.0


def warn_of_units(fit: Fit, tasks: Tasks) -> None:
    """Warn if the learned prior misses the targets, and the hyper-prior hardly reaches them.

    The first alone may be a fit of too few steps, and the second a vague hyper-prior.
    """
    model, schema, scaling = fit.model, fit.schema, fit.model.data.scaling
    is_centred = scaling.y_shift.any() or scaling.x_shift.any()
    is_standardised = is_centred and fit.scaled_by == "training tasks"
    if is_standardised or schema.classes or fit.objective.estimator_of_evidence is None:
        return
    some = tasks[spaced(len(tasks), _TASKS)]
    size = _POINTS if model.hypotheses.can_pad else min(_POINTS, int(some.sizes.min()))
    some = some.split_points(size, by="order").context
    batch = model.data.batch(some)

    def simulated(phis: Sites) -> np.ndarray:
        drawn = simulation.draw_targets(model, phis, batch)[:, batch.mask]
        return simulation.in_data_units(model, drawn).reshape(_DRAWS, len(some.y), -1)

    # A model that cannot simulate its targets cannot be checked in this way.
    with suppress(PacohError, RuntimeError, ValueError), isolated(0), torch.no_grad():
        chosen = torch.arange(_DRAWS) % len(fit.priors)
        after = simulated({name: value[chosen] for name, value in fit.phis.items()})
        y = some.y.numpy().reshape(len(some.y), -1)
        observed = some.extras.get("observed", torch.ones(y.shape, dtype=torch.bool)).numpy()
        for k, own in enumerate(observed.reshape(y.shape).T):
            if own.any() and _misses(after[:, own, k], y[own, k]):
                before = simulated(simulation.draw_hyper_prior(model, _DRAWS))[:, own, k]
                if _is_out_of_reach(before, y[own, k]):
                    _warn(schema.y_columns[k], y[own, k], before, after[:, own, k])


def _misses(drawn: np.ndarray, y: np.ndarray) -> bool:
    if not (spread := y.std()):
        return False
    shift = np.median(np.abs(y - np.median(drawn, 0)))
    low, high = np.quantile(drawn, [0.16, 0.84])
    too_narrow = np.ptp(drawn) * _MOST_FACTOR < np.ptp(np.quantile(y, [0.1, 0.9]))
    too_wide = high - low > 2 * _MOST_FACTOR * spread
    return bool(shift > _MOST_SHIFT * spread or too_wide or too_narrow)


def _is_out_of_reach(drawn: np.ndarray, y: np.ndarray) -> bool:
    """Whether y is far larger, or far smaller, than the data that the hyper-prior tends to draw."""
    sizes = [(size(y, -1), np.median(size(drawn, -1))) for size in (_magnitude, np.std)]
    return any(own > _FAR_LARGER * usual or own * _FAR_SMALLER < usual for own, usual in sizes)


def _magnitude(values: np.ndarray, axis: int) -> np.ndarray:
    return np.median(np.abs(values), axis)


def _warn(column: str, y: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    def span(values: np.ndarray) -> str:
        return "{:.3g} to {:.3g}".format(*np.quantile(values, [0.25, 0.75]))

    warn(
        f"The model's priors are far from the units of column {column!r}. Its middle half runs "
        f"from {span(y)}; the model expected {span(before)}, and after the fit still expects "
        f"{span(after)}. Standardise the data with scaling=Scaling.learn(tasks), or write the "
        "priors in the data's units.",
        ReliabilityWarning,
    )
