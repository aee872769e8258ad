"""Updating the hyper-posterior by a new task's context, as a refit with that task would."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax

from ..errors import ApproximationWarning, warn
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Tasks
from ..tasks.levels import keys
from .fit import Fit, draw_from

_CANDIDATES = 2000
_LEAST_SHARE, _LEAST_SAMPLE_SIZE = 1 / 3, 8


class Priors(NamedTuple):
    """The K priors of the tasks at `positions`, and their log weights, (K, B), if they differ."""

    positions: np.ndarray
    phis: Sites
    log_shares: np.ndarray | None = None


def updated(
    fit: Fit, contexts: Tasks, positions: np.ndarray, may_part: bool, seed: int | None
) -> Iterator[Priors]:
    """The fit's priors, weighted by each task's evidence.

    If that leaves a task few of them and it `may_part` from the others, it gets as many new ones,
    resampled from many more draws.
    """
    tasks, count = contexts[positions], len(fit.priors)
    if not len(tasks.x):
        yield Priors(positions, fit.phis)
        return
    log_shares = _log_shares(fit, tasks, fit.phis, seed)
    is_thin = may_part & (_sample_sizes(log_shares) < _LEAST_SHARE * count)
    if is_thin.any():
        with isolated(seed), torch.no_grad():
            candidates = draw_from(fit.chains, _CANDIDATES)
            phis = fit.constrain(candidates)
        is_thin &= len(candidates) >= 2 * count  # particles are all that there is
    if not is_thin.all():
        yield Priors(positions[~is_thin], fit.phis, log_shares[:, ~is_thin])
    if not is_thin.any():
        return
    log_shares = _log_shares(fit, tasks[is_thin], phis, seed)
    if (least := _sample_sizes(log_shares).min()) < _LEAST_SAMPLE_SIZE:
        warn(
            "A context says far more of the shared parameters than the training tasks did, so its "
            f"prediction rests on about {least:.1f} draws of them. Add it to the tasks, and refit.",
            ApproximationWarning,
        )
    # Systematic resampling along the candidates' widest direction keeps their spread best.
    centred = (candidates - candidates.mean(0)).double().cpu().numpy()
    order = np.argsort(centred @ np.linalg.svd(centred, full_matrices=False)[2][0])
    for position, shares in zip(positions[is_thin], softmax(log_shares[order], 0).T, strict=True):
        chosen = order[np.searchsorted(shares.cumsum(), (np.arange(count) + 0.5) / count)]
        yield Priors(np.array([position]), {name: each[chosen] for name, each in phis.items()})


def _log_shares(fit: Fit, tasks: Tasks, phis: Sites, seed: int | None) -> np.ndarray:
    """ln Z, less the share of it that the fit has counted already."""
    log_evidence = fit.evidence(tasks, phis, seed=seed).log_evidence
    if fit.counted is not None:
        weights = fit.temperatures.weights(torch.from_numpy(tasks.sizes).double()).numpy()
        log_evidence = log_evidence * (1 - weights * keys(tasks.labels).isin(fit.counted))
    return np.where(np.isnan(log_evidence), -np.inf, log_evidence)


def _sample_sizes(log_shares: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a context that no prior allows is refused later
        return 1 / np.square(softmax(log_shares, 0)).sum(0)
