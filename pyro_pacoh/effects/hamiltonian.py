"""Draws from the hyper-posterior by short runs of Hamiltonian Monte Carlo, started at a fit.

A few particles, or a mean-field guide, predict well but understate the spread of correlated
parameters. The curvature at the fit makes the density nearly a standard normal, so that many
chains in one batch mix within a few steps.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import sparse

from ..diagnostics.density import density
from ..diagnostics.known_tasks import training_tasks
from ..fitting.transfer import site_places
from ..posterior.fit import Fit, draw_from
from ..runtime.isolation import isolated

_DRAWS = 1000
_MOST_CHAINS, _FEWEST_CHAINS = 32, 8
_WARM_UP, _KEPT, _MOST_LEAPS = 4, 24, 5
_ACCEPTANCE, _LEAST_ACCEPTANCE = 0.8, 0.3
# Points times chains in one gradient. An estimated evidence costs far more than a closed form.
_EXACT_WORK, _ESTIMATED_WORK = 40_000, 8_000
_USUAL_STEPS = 400  # a shorter fit gets less of that work
_POINTS_FOR_CURVATURE = 4_000_000
_MOST_DENSE = 200
_NUDGE = 1e-3
_NEWTON_ROUNDS, _NEWTON_STEPS = 8, 5

# The log density and its gradient at rows of u, where z = centre + spread · u.
Score = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Root: TypeAlias = np.ndarray | sparse.csr_array


class Draws(NamedTuple):
    """Vectors z, and what a reader should know of how they were made."""

    z: torch.Tensor
    notes: list[str]


def hyper_posterior_draws(posterior: Fit) -> Draws:
    """The best draws that a small multiple of the fit's own cost can buy."""
    with isolated(0), torch.no_grad():
        fitted = draw_from(posterior.chains, _DRAWS)
    if posterior.method.is_sampler:
        return Draws(fitted, [])
    tasks, chain, random = training_tasks(posterior), posterior.chains[0], np.random.default_rng(0)
    centre, spread = (part.double().cpu().numpy() for part in (chain.centre, chain.spread))
    size, points = centre.shape[-1], len(tasks.x)

    def to_z(u: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(centre + spread * u).to(fitted)

    def score(u: np.ndarray, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        try:
            found = density(posterior, to_z(u), most=most, gradient=True)
        except torch.linalg.LinAlgError:  # a wild proposal, which is then rejected
            return np.full(len(u), -np.inf), np.zeros_like(u)
        return found.log_density, np.nan_to_num(found.score * spread, posinf=0, neginf=0)

    dense = _dense_coordinates(posterior)
    most = max(100, int(_POINTS_FOR_CURVATURE / (len(dense) * tasks.sizes.mean())))

    def root_at(u: np.ndarray) -> Root:
        # A sample of the tasks would leave most pooled levels without rows.
        return _covariance_root(
            partial(score, most=None if tasks.schema.pooled else most), u, dense
        )

    mean = ((fitted.double().cpu().numpy() - centre) / spread).mean(0)
    root = root_at(mean)
    work = _EXACT_WORK if posterior.objective.fidelity == "exact" else _ESTIMATED_WORK
    work = int(work * min(1.0, posterior.steps / _USUAL_STEPS))
    if (chains := min(_MOST_CHAINS, work // points)) < _FEWEST_CHAINS:
        # With many points the hyper-posterior is nearly normal.
        notes = ["They rest on a normal approximation, which is rough for a spread near zero."]
        for _ in range(_NEWTON_ROUNDS):
            mean, gain = _towards_mode(score, mean, root)
            if gain < 1 + size / 20:  # less than lies between the mode and a typical draw
                break
            root = root_at(mean)
        else:
            notes.append("Its mode was not reached, so they may be wrong. Fit with more steps.")
        half = random.standard_normal((_DRAWS // 2, size)) @ root.T
        return Draws(to_z(mean + np.concatenate([half, -half])), notes)

    u = mean + 0.5 * random.standard_normal((chains, size)) @ root.T
    u = _run(score, u, root, _WARM_UP, random)[0][-1]
    kept = _KEPT * (2 if work == _EXACT_WORK and chains <= _MOST_CHAINS // 2 else 1)
    u, slopes, acceptance = _run(score, u, root_at(u.mean(0)), _WARM_UP + kept, random)
    u, slopes = (part[_WARM_UP:].reshape(-1, size) for part in (u, slopes))
    if len(u) > 10 * size:
        # The gradient averages to zero, so its own average reveals most of the sampling error.
        u = u - slopes.mean(0) @ np.linalg.lstsq(slopes - slopes.mean(0), u - u.mean(0))[0]
    stuck = 'The sampler behind them hardly moved, so they may be wrong. Use method="nuts".'
    return Draws(to_z(u), [stuck] * (acceptance < _LEAST_ACCEPTANCE))


def _dense_coordinates(posterior: Fit) -> np.ndarray:
    """Those of the smaller sites, whose correlations are worked out."""
    with isolated(0):
        sites = sorted(site_places(posterior.model).values(), key=np.size)
    count = max(1, int((np.cumsum([site.size for site in sites]) <= _MOST_DENSE).sum()))
    return np.sort(np.concatenate([site.ravel() for site in sites[:count]]))


def _covariance_root(score: Score, u: np.ndarray, dense: np.ndarray) -> Root:
    """R such that R Rᵀ is the inverse curvature at u, and no wider than the hyper-prior.

    The coordinates that are not `dense`, such as many levels' effects, share one curvature.
    """
    rest = np.setdiff1d(np.arange(len(u)), dense)
    nudges = np.zeros((len(dense) + 2, len(u)))
    nudges[np.arange(len(dense)), dense] = 1
    nudges[-2, rest] = np.random.default_rng(0).choice([-1, 1], len(rest))
    slopes = score(u + _NUDGE * nudges)[1]
    rows = (slopes[-1] - slopes[:-1]) / _NUDGE
    shared = max(1.0, rows[-1] @ nudges[-2] / max(1, len(rest)))
    block, across = rows[:-1, dense], rows[:-1, rest]
    curvatures, directions = np.linalg.eigh((block + block.T) / 2 - across @ across.T / shared)
    root = directions / np.sqrt(np.abs(curvatures).clip(min=1.0))
    if not len(rest):
        return root
    others = sparse.eye_array(len(rest)) / math.sqrt(shared)
    whole = sparse.block_array([[root, None], [-across.T @ root / shared, others]], format="csr")
    return whole[np.argsort(np.r_[dense, rest])]


def _towards_mode(score: Score, u: np.ndarray, root: Root) -> tuple[np.ndarray, float]:
    """Newton's steps, which remove the noise of the fit's mini-batches, and what they gain."""
    value, slope = score(u[None])
    length, first = 1.0, value[0]
    for _ in range(_NEWTON_STEPS):
        whitened = slope[0] @ root
        if whitened @ whitened < 0.01:
            break
        trial = u + length * (root @ whitened)
        new_value, new_slope = score(trial[None])
        if new_value > value:
            u, value, slope = trial, new_value, new_slope
        else:
            length /= 4
    return u, value[0] - first


def _run(
    score: Score, u: np.ndarray, root: Root, count: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """`count` states of each chain, their gradients, and the share accepted after the warm-up."""
    step, (value, slope) = min(0.6, 1.2 * u.shape[1] ** -0.25), score(u)
    states, slopes, shares = [], [], []
    for iteration in range(count):
        # Lengths differ between chains, so that none is stuck where the density is sharp.
        length = step * random.uniform(0.5, 1.3, (len(u), 1))
        momentum = random.standard_normal(u.shape)
        energy = np.square(momentum).sum(1) / 2 - value
        trial, trial_slope = u, slope
        for _ in range(min(_MOST_LEAPS, math.ceil(math.pi / 2 / step))):  # a quarter of an orbit
            momentum = momentum + length / 2 * (trial_slope @ root)
            trial = trial + length * (momentum @ root.T)
            trial_value, trial_slope = score(trial)
            momentum = momentum + length / 2 * (trial_slope @ root)
        with np.errstate(over="ignore", invalid="ignore"):
            gain = energy - (np.square(momentum).sum(1) / 2 - trial_value)
        accepted = -random.exponential(size=len(u)) < gain
        value = np.where(accepted, trial_value, value)
        u = np.where(accepted[:, None], trial, u)
        slope = np.where(accepted[:, None], trial_slope, slope)
        if iteration < _WARM_UP:
            step *= math.exp(accepted.mean() - _ACCEPTANCE)
        states.append(u)
        slopes.append(slope)
        shares.append(accepted.mean())
    return np.stack(states), np.stack(slopes), float(np.mean(shares[_WARM_UP:] or shares))
