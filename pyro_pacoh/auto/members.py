"""Fitting one member, and scoring it on what its refits have not seen."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..fitting.chains import Options, advance
from ..fitting.extrapolation import extrapolating
from ..fitting.start import Choices, prepare
from ..inference.approximation import Approximation
from ..inference.laplace import MOST_COORDINATES, Gaussian, Laplace, balanced_noise
from ..inference.method import Schedule, State
from ..inference.newton import root_of_inverse
from ..inference.svgd import SVGD
from ..model.base import Model
from ..model.objectives import PACOH
from ..model.temperatures import Temperatures
from ..objectives.forecast import Forecast
from ..posterior.fit import Fit
from ..posterior.guards import extents
from ..posterior.support import Support
from ..runtime.isolation import isolated
from ..runtime.jobs import uninterrupted
from ..tasks import Episodes, Tasks
from .blocks import Blocks
from .empirical_bayes import Estimate, Groups, Likelihood, estimate, moved_to, without_fold
from .formulas import SITES, Formula
from .scales import Scales, Start
from .stacking import scored
from .trial import Round, Trial

_PRIORS, _PRIORS_IN_THE_TRIAL = 8, 2
_COLD_STEPS, _COLD_PARTICLES, _COLD_REFITS = 0.4, 3, 3
_CLOCK_CHECKS = 24
_QUIET = Options(progress=False)


class Member(NamedTuple):
    """A fit, and how its refits `scored` in the trial."""

    name: str
    fit: Fit
    scores: np.ndarray
    start: Start | None = None


class OutOfTimeError(Exception):
    """The time budget is spent."""


@dataclass(frozen=True, eq=False)
class Trainer:
    """What all members share: the tasks, the episodes that judge them, and the user's choices.

    Attributes:
        blocks, sample: of the tasks. A sample of a large table only finds where to start.
    """

    tasks: Tasks
    blocks: Blocks
    sample: Blocks
    trial: Trial
    support: Support
    choices: Choices
    deadline: float = math.inf  # by time.time, which the processes of an executor share

    def of_formula(
        self,
        name: str,
        formula: Formula,
        start: Start | None = None,
        forecast: Forecast | None = None,
        sample: bool = False,
    ) -> Iterator[Member]:
        """The additive model with learned scales; then the same, trained to `forecast`.

        With `sample`, the fit stops short of all rows of a large table.
        """
        with isolated(self.choices.seed):
            model = formula.within_range().bind(self.tasks, device=self.choices.device)
            scales = Scales(formula, model)
        if scales.prior.size > MOST_COORDINATES:
            yield from self.of_model(name, formula.model(), self.choices.method or "svgd")
            return
        stages = [self.sample] + [self.blocks] * (self.blocks is not self.sample and not sample)
        with isolated(self.choices.seed):
            objective, near = PACOH(model.whole_solver()), scales.start(start or {})
            likelihood, found = self._estimated(
                scales, stages, objective, scales.groups, near, is_warm=bool(start)
            )
            member = self._judged(name, scales, likelihood, found)
        yield member
        if forecast and model.is_exact and not model.latent_shape:
            stages = [Blocks(self.tasks[own := np.unique(each.owners)], own) for each in stages]
            with isolated(self.choices.seed):
                likelihood, found = self._estimated(scales, stages, forecast, None, found[:2])
                member = self._judged(f"{name} forecast", scales, likelihood, found)
            yield member

    def of_model(self, name: str, model: Model, method: Any = None) -> Iterator[Member]:
        """Any model. Its refits start afresh, with fewer steps and particles."""
        choices = replace(self.choices, method=method or self.choices.method)
        start = prepare(model, self.tasks, choices, _QUIET)
        steps, rate = math.ceil(_COLD_STEPS * start.schedule.steps), start.schedule.learning_rate
        light = replace(choices, steps=steps, learning_rate=rate, chains=1, scaling=self.tasks)
        if isinstance(start.method, SVGD):
            particles = min(start.method.particles, _COLD_PARTICLES)
            light = replace(light, method=replace(start.method, particles=particles))

        def refit(points: np.ndarray) -> Fit:
            tasks = self.tasks.select_points(points)
            return self._run(prepare(start.model, tasks[tasks.sizes > 0], light, _QUIET))

        fit, scores, refits = self._run(start), [], {}
        rounds, folds = self.trial.rounds, self.trial.folds[self.tasks.owners]
        held = [each.fold for each in rounds if each.fold is not None]
        for each in rounds:
            other = fit
            if each.fold is not None:  # one refit leaves out several folds
                if (key := each.fold % _COLD_REFITS) not in refits:
                    refits[key] = refit(~(np.isin(folds, held) & (folds % _COLD_REFITS == key)))
                other = refits[key]
            elif each.origin:
                other = refit(each.origin.is_past(self.tasks))
            scores.append(self._scored(other, each))
        yield Member(name, extrapolating(fit, extents(self.tasks)), np.hstack(scores))

    def _estimated(
        self,
        scales: Scales,
        stages: list[Blocks],
        objective: PACOH | Forecast,
        groups: Groups | None,
        start: tuple[Tensor, Tensor],
        is_warm: bool = True,
    ) -> tuple[Likelihood, Estimate]:
        """From some blocks; and if those are a sample, then from all."""
        first, *later = (
            Likelihood(
                scales.model,
                scales.prior,
                tasks,
                self.trial.folds[owners],
                objective,
                self._temperatures,
            )
            for tasks, owners in stages
        )
        found = estimate(first, groups, start, is_warm, self._check_time)
        if not later:
            return first, found
        whole = later[0].beyond(first, found)
        return whole, estimate(whole, groups, found[:2], check_time=self._check_time)

    @cached_property
    def _temperatures(self) -> Temperatures:
        return Temperatures.of(self.tasks.sizes, self.choices.lam or math.inf, self.choices.beta)

    def _judged(self, name: str, scales: Scales, likelihood: Likelihood, found: Estimate) -> Member:
        """Newton steps from the whole fit stand in for refits, also if a method makes the last."""
        fit, scores = self._fit(scales, likelihood, found), []
        departures = fit.priors[:_PRIORS_IN_THE_TRIAL] - scales.prior.unstandardise(found.mode)
        for each in self.trial.rounds:
            self._check_time()
            model, moved = fit.model, found
            if each.fold is not None and each.fold in likelihood.folds:
                moved = without_fold(found, likelihood, each.fold)
            elif each.origin and (axis := scales.formula.reading.axis):
                past = likelihood.select(each.origin.is_past(likelihood.tasks))
                moved = moved_to(found, past, scales.groups)
                last = axis.values[each.origin.is_past(self.tasks)].max()
                model = scales.learned(moved.precision).model(float(last)).attach(model.data)
            priors = scales.prior.unstandardise(moved.mode) + departures
            scores.append(self._scored(replace(fit, model=model, priors=priors), each))
        choices = self.choices
        if choices.method or choices.chains:
            objective = fit.objective if isinstance(fit.objective, Forecast) else None
            fit = self._run(
                prepare(fit.model, self.tasks, replace(choices, objective=objective), _QUIET)
            )
        elif choices.dtype:
            fit = _cast(fit, choices.dtype)
        return Member(name, fit, np.hstack(scores), scales.named(found))

    def _scored(self, fit: Fit, round: Round) -> np.ndarray:
        """Gaps in the episodes are filled as the other tasks suggest."""
        episodes = round.episodes
        if round.fold is not None and self.tasks.schema.keep_missing:
            schema = self.tasks[self.trial.folds != round.fold].for_training().schema
            episodes = Episodes(*(part.conform(schema) for part in episodes))
        return scored(fit, self.support, episodes)

    def _fit(self, scales: Scales, likelihood: Likelihood, found: Estimate) -> Fit:
        """The estimate as a finished Laplace fit of the model whose terms have the learned scales.

        Its priors differ in the mean alone: with draws of the variances too, forecasts are wider
        than held-out tasks bear out.
        """
        model = scales.learned(found.precision).model().attach(scales.model.data)
        unit, objective = found.precision.sqrt(), likelihood.objective
        mode, curvature = found.mode * unit, found.curvature / unit / unit[:, None]
        parameters = Gaussian(mode, root_of_inverse(curvature)).parameters
        state = State(parameters, parameters[:0], parameters[:0], 1, tuning=parameters[:0])
        centre, spread = scales.prior.centre, scales.prior.spread / unit
        history = {"objective": [found.value]}
        chain = Approximation(model.hyper_prior, Laplace(), state, centre, spread, history)
        own, u = scales.sites[SITES["mean"]], mode.repeat(_PRIORS, 1)
        root = root_of_inverse(curvature[own, own])
        u[:, own] += balanced_noise(_PRIORS, len(root), u) @ root
        if not isinstance(objective, Forecast):
            objective = PACOH(model.default_solver())
        settings = self._temperatures, Schedule(1, 1.0), len(self.tasks), self.choices.seed or 0
        return Fit(model, objective, *settings, (chain,), centre + spread * u, self.tasks)

    def _run(self, fit: Fit) -> Fit:
        """Take the steps, pausing to look at the clock if there is a budget."""
        steps = fit.schedule.steps
        stops = np.linspace(0, 1, 1 + (_CLOCK_CHECKS if self.deadline < math.inf else 1))[1:]
        for stop in np.ceil(steps * stops**2):  # early steps can be the dearest
            self._check_time()
            if stop > fit.steps and not fit.is_finished:
                options = replace(_QUIET, stop_after=int(stop) if stop < steps else None)
                fit = uninterrupted(advance(fit, options))
        return fit

    def _check_time(self) -> None:
        if time.time() > self.deadline:
            raise OutOfTimeError


def _cast(fit: Fit, dtype: torch.dtype) -> Fit:
    """A curvature from differences needs double precision, but its result does not."""
    data, (chain,) = fit.model.data, fit.chains
    state, centre, spread, priors = tree_map_only(
        Tensor, lambda each: each.to(dtype), (chain.state, chain.centre, chain.spread, fit.priors)
    )
    model = fit.model.attach(replace(data, dtype=dtype))
    chain = replace(chain, model=model.hyper_prior, state=state, centre=centre, spread=spread)
    return replace(fit, model=model, chains=(chain,), priors=priors)
