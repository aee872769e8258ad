"""Laplace's approximation for an additive model whose terms take the scales that the data support.

A mode cannot learn such scales, since it has no Occam factor. They maximise the approximate
evidence, by MacKay's fixed point, in turns with Newton steps towards the mode. That switches off
the curves, interactions and inputs that the data do not ask for.

All vectors are in the coordinates u, in which each site's hyper-prior has unit spread.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inference.newton import Newton, by_differences, root_of_inverse
from ..inference.target import Target
from ..model.base import Model
from ..model.objectives import Objective
from ..model.temperatures import Temperatures
from ..objectives.forecast import Forecast
from ..runtime.tracing import RunAt
from ..tasks import Batch, Tasks, group_by_size
from .information import Differences, Jacobian, evidence_jacobians

_POINTS_AT_ONCE = 4096
_ROUNDS, _STEPS_A_ROUND, _FIXED_POINT_STEPS = 6, 9, 20
_SETTLED, _TOLERANCE = 4.0, 0.1  # nats gained in a round; nats that a step promises
# Terms of one kind share a typical precision, towards which each is pulled as by this many values.
_SHARING = 1.0
_MOST_PRECISION, _SCALES_TOLERANCE = 1e6, 0.01
_LONGEST_STEP, _DAMPINGS, _STEPS_IF_LARGE = 0.7, 5, 3
_DIFFERENCE = 1e-3


class Groups(NamedTuple):
    """Each coordinate's term, or −1 if its scale is fixed; each term's kind and least precision."""

    terms: np.ndarray
    kinds: np.ndarray
    least: np.ndarray


@dataclass(frozen=True, eq=False)
class Likelihood:
    """What some tasks say of the φ of a bound, latent Gaussian model.

    Attributes:
        prior: its hyper-prior.
        folds: that of each task, from 0 up.
        usual: a row's curvature in all but the mean, if a sample has shown it already.
    """

    model: Model
    prior: Target
    tasks: Tasks
    folds: np.ndarray
    objective: Objective
    temperatures: Temperatures
    usual: Tensor | None = None
    _known: list[tuple[Tensor, Any]] = field(default_factory=list, init=False)

    def select(self, points: np.ndarray) -> "Likelihood":
        """That of the points where a mask is true, as one fold."""
        tasks = self.tasks.select_points(points)
        tasks = tasks[tasks.sizes > 0]
        return replace(self, tasks=tasks, folds=np.zeros(len(tasks), int))

    def score(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The log likelihood at u, (1, D), and its gradient."""
        for before, found in self._known:  # each round of a search starts where the last one ended
            if torch.equal(before, u):
                return found
        value, gradient = u.new_zeros(1), torch.zeros_like(u)
        for _, batch in self._batches:  # so that only one batch has its graph in memory
            own = replace(self.prior, log_joint=lambda z: self._at(z, batch)).score(u)  # noqa: B023
            value, gradient = value + own[0], gradient + own[1]
        self._known[:] = [(u, (value, gradient)), *self._known[:_STEPS_A_ROUND]]
        return value, gradient

    def _at(self, z: Tensor, batch: Batch) -> Tensor:
        phi = RunAt(z[0]).call(self.model.hyper_prior)
        terms = self.objective(self.model, phi, batch, self.temperatures)
        return (self.temperatures.weights(batch.sizes) * terms).sum(0, keepdim=True)

    def beyond(self, sample: "Likelihood", found: "Estimate") -> "Likelihood":
        """The same, with the `usual` curvature of a sample."""
        usual = found.information.sum(0) / len(sample.tasks.x)
        return replace(self, usual=usual * ~self.is_mean * ~self.is_mean[:, None])

    def information(self, u: Tensor, only_mean: bool = False) -> Tensor:
        """Each fold's curvature at u, (folds, D, D)."""
        prior, only = self.prior, "mean" * (only_mean or self.usual is not None)
        around = Differences.at(self.model.hyper_prior, prior.unstandardise(u), prior.spread, only)
        found = u.new_zeros(self.folds.max(initial=0) + 1, prior.size, prior.size)
        for folds, batch in self._batches:
            for columns, values in self._jacobians(around, batch):
                for fold in np.unique(folds):
                    rows = values[slice(*np.searchsorted(folds, [fold, fold + 1]))].flatten(0, -2)
                    found[fold].index_put_((columns[:, None], columns), rows.T @ rows, True)
        if only_mean:
            return found
        rows = torch.from_numpy(np.bincount(self.folds, self.tasks.sizes)).to(u)[:, None, None]
        if self.usual is not None:
            return found + rows * self.usual
        return found + rows / rows.sum() * self._missing_information(u, found.sum(0))

    @torch.no_grad()
    def _jacobians(self, around: Differences, batch: Batch) -> Iterator[Jacobian]:
        program, forecast = self.model.gaussian, self.objective
        assert program
        power = self.temperatures.powers(batch.sizes)
        weights = self.temperatures.weights(batch.sizes)
        if isinstance(forecast, Forecast):
            batch, query, shares = forecast.episodes(batch)
            later = around.jacobians(
                lambda phi: forecast.errors(program, phi, batch, power, query)[:2]
            )
            yield from (
                each.mapped((weights[:, None] * shares).sqrt()[..., None].mul) for each in later
            )
            weights = forecast.context_weight * weights
        yield from evidence_jacobians(program, around, batch, power, weights)

    def _missing_information(self, u: Tensor, found: Tensor) -> Tensor:
        """The curvature along the likelihood's own coordinates, where J has none."""
        missing = torch.zeros_like(found)
        is_missing = self._is_in("likelihood.", "task_scale.") & (found.diagonal() == 0)
        for at in is_missing.nonzero()[:, 0].tolist():
            step = _DIFFERENCE * (torch.arange(u.numel()) == at).to(u)
            change = self.score(u)[1] - self.score(u + step)[1]
            missing[at] = missing[:, at] = change[0] / _DIFFERENCE
        return missing.nan_to_num(0.0, 0.0, 0.0)

    @cached_property
    def is_mean(self) -> Tensor:
        """A mask of the mean's coordinates, in which the log likelihood is all but quadratic."""
        return self._is_in("mean.")

    def _is_in(self, *parts: str) -> Tensor:
        run = RunAt(self.prior.centre[0])
        run.call(self.model.hyper_prior)
        is_in = np.repeat([name.startswith(parts) for name in run.latent], run.sizes)
        return torch.tensor(is_in, device=self.prior.centre.device)

    @cached_property
    def _batches(self) -> list[tuple[np.ndarray, Batch]]:
        """Each with its tasks' folds, which ascend."""
        groups = group_by_size(self.tasks.sizes, pad=True, max_points=_POINTS_AT_ONCE)
        groups = [each[np.argsort(self.folds[each], kind="stable")] for each in groups]
        return [(self.folds[each], self.model.data.batch(self.tasks, each)) for each in groups]


class Estimate(NamedTuple):
    """The mode, (1, D), and each coordinate's learned precision.

    Attributes:
        information: that of each fold of the tasks, near the mode.
        rest: the curvature of the hyper-prior, before any scale is learned.
        value: the log posterior, up to a constant.
    """

    mode: Tensor
    precision: Tensor
    information: Tensor
    rest: Tensor
    value: float = 0.0

    @property
    def curvature(self) -> Tensor:
        """That of the log posterior."""
        return self.information.sum(0) + self.rest + (self.precision - 1).diag()


@dataclass(frozen=True, kw_only=True)
class _Posterior(Target):
    """The likelihood times the hyper-prior, whose terms have the learned `precision`."""

    likelihood: Likelihood
    precision: Tensor

    @classmethod
    def under(cls, likelihood: Likelihood, precision: Tensor) -> Target:
        return cls(**vars(likelihood.prior), likelihood=likelihood, precision=precision)

    def score(self, u: Tensor) -> tuple[Tensor, Tensor]:
        (value, score), (prior, pull) = self.likelihood.score(u), super().score(u)
        extra = (self.precision - 1) * u
        return value + prior - (extra * u).sum(-1) / 2, score + pull - extra


def estimate(
    likelihood: Likelihood,
    groups: Groups | None,
    start: tuple[Tensor, Tensor],
    is_warm: bool = True,
    check_time: Callable[[], None] = lambda: None,
) -> Estimate:
    """The mode and the scales of `groups`, from a mode and precisions.

    The start `is_warm` if those are a like model's.
    """
    prior, is_large = likelihood.prior, likelihood.usual is not None
    u, precision = start
    if not is_warm and likelihood.model.is_exact:
        u = _with_least_squares(likelihood, u, precision)
    # In a large table, gains far below the sampling error of the total are not worth their time.
    leeway = max(1.0, len(likelihood.tasks.x) / 1000)
    newton = Newton(derivatives=None, tolerance=_TOLERANCE * leeway, radius=math.inf)
    rounds, steps = (1, _STEPS_IF_LARGE) if is_large else (_ROUNDS, _STEPS_A_ROUND)
    for turn in range(rounds):
        rest = -by_differences(prior, u, torch.eye(prior.size).to(u))[1]
        found = Estimate(u, precision, likelihood.information(u), rest)
        is_near = turn > 0 or is_warm
        if groups is not None and is_near:
            precision = _rescaled(found, likelihood, groups)
            found = found._replace(precision=precision)
        target = _Posterior.under(likelihood, precision)
        root = _damped(found, target.score(u)[1][0], likelihood.is_mean)
        search = newton.begin(target, u, root)
        search = search._replace(radius=search.step[1].abs().amax(-1, True).clamp(min=1))
        while search.age < steps and not newton.has_arrived(search).all():
            check_time()
            search = newton.advance(target, search)
        u, has_arrived = search.at.u, newton.has_arrived(search).all()
        if is_near and search.gained < _SETTLED * leeway:
            break
    return found._replace(mode=search.mode if has_arrived else u, value=search.at.value.item())


def _with_least_squares(likelihood: Likelihood, u: Tensor, precision: Tensor) -> Tensor:
    """u with the best mean. Without it, the variances would first grow to explain the mean."""
    root = root_of_inverse(likelihood.information(u, only_mean=True).sum(0) + precision.diag())
    return u + (likelihood.score(u)[1] * likelihood.is_mean) @ root.T @ root


def _root(curvature: Tensor, precision: Tensor) -> Tensor:
    """`root_of_inverse`, whose least curvature is meant in units of the prior's precision."""
    spread = precision.rsqrt()
    return root_of_inverse(spread[:, None] * curvature * spread) * spread


def _damped(found: Estimate, score: Tensor, is_free: Tensor) -> Tensor:
    """The root of the inverse, stiffened where a coordinate that is not free would step too far."""
    curvature = found.curvature
    for _ in range(_DAMPINGS):
        root = _root(curvature, found.precision)
        excess = ((root @ score @ root).abs() / _LONGEST_STEP - 1).clamp(min=0) * ~is_free
        if excess.max() < 0.5:
            break
        curvature = curvature + (excess / root.square().sum(0)).diag()
    return root


def without_fold(found: Estimate, likelihood: Likelihood, fold: int) -> Estimate:
    """The mode without one fold of the tasks, by a Newton step."""
    own = likelihood.select((likelihood.folds == fold)[likelihood.tasks.owners])
    score = -own.score(found.mode)[1]
    others = found.information[torch.arange(len(found.information)) != fold]
    root = _damped(found._replace(information=others), score[0], likelihood.is_mean)
    return found._replace(mode=found.mode + score @ root.T @ root)


def moved_to(found: Estimate, likelihood: Likelihood, groups: Groups) -> Estimate:
    """The scales and the mode under another likelihood, such as the past's, by a Newton step."""
    found = found._replace(information=likelihood.information(found.mode))
    found = found._replace(precision=_rescaled(found, likelihood, groups))
    score = _Posterior.under(likelihood, found.precision).score(found.mode)[1]
    root = _damped(found, score[0], likelihood.is_mean)
    return found._replace(mode=found.mode + score @ root.T @ root)


def _rescaled(found: Estimate, likelihood: Likelihood, groups: Groups) -> Tensor:
    """The precisions with the highest evidence, were the likelihood Gaussian."""
    u, precision = found.mode[0], found.precision.clone()
    information = found.curvature - precision.diag()
    pull = (
        _Posterior.under(likelihood, torch.zeros_like(u)).score(found.mode)[1][0] + information @ u
    )
    is_learned = torch.from_numpy(groups.terms >= 0)
    terms, kinds = groups.terms[groups.terms >= 0], groups.kinds

    def totals(values: Tensor) -> np.ndarray:
        return np.bincount(terms, values.cpu()[is_learned].numpy())

    own = totals(precision) / np.bincount(terms)
    step, boost = np.zeros_like(own), np.ones_like(own)
    for _ in range(_FIXED_POINT_STEPS):
        root = _root(information + precision.diag(), precision)
        mean, variance = root @ pull @ root, root.square().sum(0)
        counts, squares = totals((1 - precision * variance).clamp(min=0)), totals(mean.square())
        typical = ((np.bincount(kinds, own) + 1) / (np.bincount(kinds) + 1))[kinds]
        wanted = (counts + _SHARING) / (squares + _SHARING / typical)
        step, before = np.log(wanted.clip(groups.least, _MOST_PRECISION) / own), step
        if np.abs(step).max(initial=0) < _SCALES_TOLERANCE:
            break
        # Where two terms can stand in for each other, plain steps crawl.
        boost = np.where(step * before > 0, 1.5 * boost, 1).clip(max=8)
        longer = np.sign(step) * np.maximum(np.abs(step), np.abs(boost * step).clip(max=0.5))
        own = (own * np.exp(longer)).clip(groups.least, _MOST_PRECISION)
        precision[is_learned] = torch.from_numpy(own[terms]).to(precision)
    return precision
