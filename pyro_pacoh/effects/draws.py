"""Draws from the hyper-posterior, whichever method made the fit.

A few particles, or a mean-field guide, predict well but understate the spread of correlated
parameters. So the default method goes on from where they are.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..diagnostics.known_tasks import training_tasks
from ..fitting.quality import whole_target
from ..fitting.transfer import site_places
from ..inference import quality
from ..inference.approximation import Approximation
from ..inference.corrected import CorrectedLaplace
from ..inference.laplace import Gaussian, balanced_noise
from ..inference.method import Method, Schedule
from ..inference.newton import Newton, by_differences
from ..inference.nuts import NUTS
from ..inference.target import Points, Target
from ..inference.training import Watch, begin, train
from ..posterior.fit import Fit
from ..runtime.isolation import isolated, seeded

_DRAWS = 1000
_MOST_KEPT, _MOST_ROUNDS, _NUDGE = 200, 8, 1e-3
_POINTS_FOR_A_HESSIAN, _FEWEST_TASKS = 4_000_000, 100
_ROUGH = "They rest on a normal approximation, which is rough for a spread near zero."
_UNMIXED = 'The sampler behind them mixed poorly, so they may be wrong. Use method="nuts".'


class Draws(NamedTuple):
    """Vectors z, and what a reader should know of how they were made."""

    z: Tensor
    notes: list[str]


def hyper_posterior_draws(posterior: Fit) -> Draws:
    """The fit's own draws if they are good; else those of a Gaussian, or of NUTS behind it."""
    chain, count = posterior.chains[0], -(-_DRAWS // len(posterior.chains))
    with isolated(0):
        own = torch.cat([each.representatives(count) for each in posterior.chains])
        is_corrected = "misfit" in chain.history and chain.method.has_converged(chain.state)
        if chain.method.is_sampler or (is_corrected and not quality.not_gaussian(chain)):
            return Draws(own, [])

        posterior = replace(posterior, tasks=(tasks := training_tasks(posterior)))
        usual = posterior.model.defaults(tasks)
        target = whole_target(posterior, (own.mean(0, keepdim=True), chain.spread))
        if not usual.affords_a_gaussian(target.size):
            return _of_the_smaller_sites(posterior, target)

        def run(method: Method) -> Approximation:
            start = begin(chain.model, replace(target, jitter=0.0), method, 0)
            return train(start, target, Schedule(_DRAWS, 1.0), 0, Watch())

        found = chain if is_corrected else run(CorrectedLaplace())
        notes = [_ROUGH] if quality.not_gaussian(found) else []
        if notes and usual.affords_a_sampler:
            found = run(NUTS())
            notes = [_UNMIXED] if quality.unmixed([found], Schedule(_DRAWS, 1.0)) else []
        return Draws(found.representatives(_DRAWS), notes)


def _of_the_smaller_sites(posterior: Fit, target: Target) -> Draws:
    """Laplace's approximation where the whole Hessian is too dear, as with thousands of levels.

    It is made in the span of the smaller sites' coordinates, of the ways in which the others
    respond to them, and of the others' score.
    """
    axes, u = _smaller_sites(posterior, target.centre), torch.zeros_like(target.centre)
    sample = _on_a_sample(posterior, target, len(axes))
    notes = [_ROUGH]
    for _ in range(_MOST_ROUNDS):
        here = target.at(u)
        scores = sample.at(torch.cat([u, u + _NUDGE * axes])).score if len(axes) < u.numel() else u
        others = torch.cat([here.score, (scores[1:] - scores[:1]) / _NUDGE]) * (1 - axes.sum(0))
        _, sizes, directions = torch.linalg.svd(others, full_matrices=False)
        basis = torch.cat([axes, directions[sizes > 1e-3]])
        mode, root = _mode_within(target, sample, u, basis)
        u = u + mode @ basis
        # Less than lies between the mode and a typical draw.
        if len(axes) == target.size or target.at(u).value - here.value < 1 + target.size / 20:
            break
    else:
        notes.append("Its mode was not reached, so they may be wrong. Fit with more steps.")
    noise = balanced_noise(_DRAWS, len(basis), u)
    return Draws(target.unstandardise(Gaussian(u, root @ basis).at(noise)), notes)


def _smaller_sites(posterior: Fit, like: Tensor) -> Tensor:
    """A unit vector for each coordinate of as many sites as are affordable."""
    sites = sorted(site_places(posterior.model).values(), key=np.size)
    count = max(1, int((np.cumsum([site.size for site in sites]) <= _MOST_KEPT).sum()))
    kept = torch.from_numpy(np.concatenate([site.ravel() for site in sites[:count]]))
    return torch.nn.functional.one_hot(kept, like.numel()).to(like)


def _on_a_sample(posterior: Fit, target: Target, rows: int) -> Target:
    """The target from one random batch of tasks, which is enough for `rows` of its Hessian."""
    tasks = training_tasks(posterior)
    count = max(_FEWEST_TASKS, int(_POINTS_FOR_A_HESSIAN / (rows * tasks.sizes.mean())))
    if count >= len(tasks) or tasks.schema.pooled:  # most levels would have no rows
        return target
    random = whole_target(posterior, (target.centre, target.spread), count)

    def log_joint(z: Tensor) -> Tensor:
        with seeded(0):
            return random.log_joint(z)

    return replace(random, log_joint=log_joint)


def _mode_within(target: Target, sample: Target, u: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """`Newton.find` for the v of u + v·basis, with the Hessians of `sample`."""
    origin = u.new_zeros(1, len(basis))

    def within(whole: Target) -> Target:
        def log_joint(v: Tensor) -> Tensor:
            return whole.log_density(u + v @ basis)

        return replace(whole, log_joint=log_joint, centre=origin, spread=origin + 1)

    def derivatives(restricted: Target, v: Tensor, root: Tensor) -> tuple[Points, Tensor]:
        return restricted.at(v), by_differences(within(sample), v, root)[1]

    return Newton(derivatives).find(within(target), origin)
