"""The best Gaussian posterior of f under a smooth likelihood, and its bound on ln Z."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import ModelError
from ...runtime.batching import outside_vmap
from ...runtime.tracing import Sites
from ...settings import check_count
from ...tasks import Batch
from ..predictive import Adapted
from ..solver import Estimate, TaskModel, TaskSolver
from .conditioned import Conditioned, Observed
from .coupled import can_couple, coupled_estimate, coupling_gain
from .functions import Functions, Remainder
from .natural_gradient import ROUNDS_TO_PREDICT, Factors, ascend
from .processes import Update
from .program import TaskPrior
from .propagation import propagated
from .targets import Targets

_LEAST_PRECISION = 1e-6


@dataclass(frozen=True)
class Variational(TaskSolver):
    """The bound ln Z ≥ t E_q ln p(y | f) − KL(q ‖ P_φ), for a Gaussian q over a task's function.

    q is the prior conditioned on one Gaussian pseudo-observation per target. Natural-gradient steps
    find these anew for each bound, so it has no noise and keeps no state for a task. Under a
    softmax q takes the classes' functions to be independent.

    Args:
        rounds: the steps taken for each bound.
        coupled: under a softmax, let q correlate the classes, and weigh draws from it. That is
            nearly exact, and is done where a task has up to 64 weights. A GP's bound gets what
            the correlation adds to second order.
    """

    rounds: int = 6
    coupled: bool = False

    is_smooth = True

    def __post_init__(self) -> None:
        check_count("rounds", self.rounds)

    def check(self, model: TaskModel) -> None:
        structure = model.gaussian and model.gaussian.structure
        if (
            not structure
            or not structure.is_smooth
            or structure.is_conjugate
            or structure.has_outer
        ):
            raise ModelError(
                "Variational suits Gaussian latents that enter a smooth likelihood linearly, where "
                "there is no closed form. Leave the choice to the model."
            )

    def estimate(self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        prior = model.gaussian.read(phi, batch)
        targets = targets_of(prior, batch, power)
        # At the best pseudo-observations the bound is flat in them, so they need no gradient.
        observations = pseudo_observations(prior.functions, targets, self.rounds)
        _, mean, variance = fitted = prior.functions.fitted(*observations)
        if self.coupled and can_couple(prior):
            return coupled_estimate(
                prior.functions, targets, mean.detach(), variance.detach(), power
            )
        terms = targets.powers * targets.expected_log_prob(mean, variance)
        bound = _bound(terms, observations, fitted)
        if self.coupled:
            bound = bound + coupling_gain(prior, targets, mean.detach(), variance.detach())
        return Estimate(bound.to(power), torch.full_like(power, math.inf))

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        def observe(prior: TaskPrior) -> Observed:
            targets = targets_of(prior, context, power)
            return Observed(*_to_predict(prior.functions, targets, self.rounds))

        return Conditioned.of(model.gaussian, phis, context, power, observe)


def targets_of(prior: TaskPrior, batch: Batch, power: Tensor) -> Targets:
    """The batch's targets, in the precision of the prior."""
    dtype, shape = prior.functions.own.mean.dtype, prior.functions.layout.latent_shape
    y, powers = batch.y.to(dtype), batch.powers(power).to(dtype)
    return Targets.of(prior.likelihood, prior.values, y, powers, shape)


def pseudo_observations(
    functions: Functions, targets: Targets, rounds: int, to_predict: bool = False
) -> tuple[Tensor, Tensor]:
    """Gaussian observations and their precisions, with which the prior becomes q.

    The search runs outside `vmap`, where all priors' tasks are one batch.
    """
    process, layout = functions.process, functions.layout
    search = _to_predict if to_predict else _ascend
    by_name = targets.values | {"y": targets.y, "powers": targets.powers}
    by_name |= {} if functions.nugget is None else {"nugget": functions.nugget}

    def together(*stacked: Tensor) -> tuple[Tensor, ...]:
        mean, matrix, *parts = (part.flatten(0, 1) for part in stacked)
        values = dict(zip(by_name, parts, strict=True))
        y, powers, nugget = values.pop("y"), values.pop("powers"), values.pop("nugget", None)
        merged = Functions(
            layout, process.of_matrix(mean, matrix), Remainder(layout, y, None, nugget)
        )
        with torch.no_grad():
            found = search(merged, type(targets)(targets.likelihood, values, y, powers), rounds)
        return tuple(part.unflatten(0, stacked[0].shape[:2]) for part in found)

    matrix = process.matrix.expand(*process.mean.shape, -1)
    values = (value.expand_as(functions.mean) for value in by_name.values())
    observed, precision = outside_vmap(together, process.mean, matrix, *values)
    return observed, precision


def _to_predict(functions: Functions, targets: Targets, rounds: int) -> tuple[Tensor, Tensor]:
    """Observations that give q the posterior's width, also where targets are censored."""
    found = _ascend(functions, targets, max(rounds, ROUNDS_TO_PREDICT))
    return propagated(functions, targets, *found) if "censored" in targets.values else found


def _ascend(functions: Functions, targets: Targets, rounds: int) -> tuple[Tensor, Tensor]:
    def observations(factors: Factors) -> tuple[Tensor, Tensor]:
        return factors.shift / factors.precision, targets.powers * factors.precision

    def assess(factors: Factors) -> tuple[Factors, Tensor | None]:
        current = observations(factors)
        _, mean, variance = fitted = functions.fitted(*current)
        expected, slope, curvature = targets.expectation(mean, variance)
        curvature = curvature.clamp(min=_LEAST_PRECISION)
        bound = None if expected is None else _bound(targets.powers * expected, current, fitted)
        return Factors(curvature * mean + slope, curvature), bound

    observed, precision = observations(ascend(assess, targets.start(), rounds))
    return observed.detach(), precision.detach()


def _bound(
    expected: Tensor, observations: tuple[Tensor, Tensor], fitted: tuple[Update, Tensor, Tensor]
) -> Tensor:
    """Each task's sum of `expected`, less KL(q ‖ prior)."""
    (observed, precision), (update, mean, variance) = observations, fitted
    misfit = precision * ((observed - mean).square() + variance)
    normaliser = (update.log_det + update.quadratic).reshape(len(mean), -1).sum(-1)
    return (expected + misfit / 2).flatten(1).sum(-1) - normaliser / 2
