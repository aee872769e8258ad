"""Draws from the hyper-posterior, whichever method made the fit.

A few particles, or a mean-field guide, predict well but understate the spread of correlated
parameters. So the default method goes on from where they are.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..diagnostics.known_tasks import training_tasks
from ..fitting.quality import has_smooth_density, whole_target
from ..inference import quality
from ..inference.approximation import Approximation
from ..inference.corrected import CorrectedLaplace
from ..inference.low_rank import LowRankLaplace
from ..inference.method import Method, Schedule
from ..inference.nuts import NUTS
from ..inference.training import Watch, begin, train
from ..posterior.fit import Fit, draw_from
from ..runtime.isolation import isolated

_DRAWS = 1000
_UNREACHED = "Its mode was not reached, so they may be wrong. Fit with more steps."
_ROUGH = "They rest on a normal approximation, which is rough for a spread near zero."
_UNMIXED = 'The sampler behind them mixed poorly, so they may be wrong. Use method="nuts".'


class Draws(NamedTuple):
    """Vectors z, and what a reader should know of how they were made."""

    z: Tensor
    notes: list[str]


def draws_to_summarise(fit: Fit) -> Draws:
    """The method's own, unless it is the default Gaussian and knows that it does not match."""
    is_rough = fit.is_finished and quality.not_gaussian(fit.chains[0]) is not None
    if is_rough and fit.tasks is not None:
        return hyper_posterior_draws(fit)
    with isolated(0), torch.no_grad():
        return Draws(draw_from(fit.chains, _DRAWS), [_ROUGH] * is_rough)


def hyper_posterior_draws(posterior: Fit) -> Draws:
    """The fit's own draws if they are good; else those of a Gaussian, or of NUTS behind it."""
    chain, count = posterior.chains[0], -(-_DRAWS // len(posterior.chains))
    schedule = Schedule(_DRAWS, 1.0)
    with isolated(0):
        own = torch.cat([each.representatives(count) for each in posterior.chains])
        is_whole = isinstance(chain.method, CorrectedLaplace | LowRankLaplace)
        is_done = is_whole and chain.method.has_converged(chain.state)
        if chain.method.is_sampler or (is_done and not quality.not_gaussian(chain)):
            return Draws(own, [_ROUGH] * isinstance(chain.method, LowRankLaplace))

        posterior = replace(posterior, tasks=(tasks := training_tasks(posterior)))
        usual = posterior.model.defaults(tasks)
        target = whole_target(posterior, (own.mean(0, keepdim=True), chain.spread))

        def run(method: Method) -> Approximation:
            start = begin(chain.model, replace(target, jitter=0.0), method, 0)
            return train(start, target, schedule, 0, Watch())

        method = usual.method(target.size)
        found = chain if is_done else run(method if method.stops_itself else LowRankLaplace())
        # `save` comes here too, so a sampler must be quick.
        is_quick = posterior.model.is_exact and has_smooth_density(posterior.objective)
        if quality.not_gaussian(found) and is_quick and usual.affords_a_sampler:
            found = run(NUTS())
            notes = [_UNMIXED] * bool(quality.unmixed([found], schedule))
        else:
            is_rough = "misfit" not in found.history or quality.not_gaussian(found)
            notes = [_ROUGH] * bool(is_rough)
            notes += [_UNREACHED] * (not found.method.has_converged(found.state))
        return Draws(found.representatives(_DRAWS), notes)
