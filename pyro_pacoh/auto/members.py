"""Fitting one member, and scoring it on tasks that its refits have not seen."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..fitting.chains import Options, advance
from ..fitting.start import Choices, prepare, prepare_bound
from ..inference.laplace import Gaussian, Laplace
from ..inference.method import State
from ..inference.svgd import SVGD
from ..inference.target import frame_of
from ..model.base import Model
from ..objectives.forecast import Forecast
from ..posterior.fit import Fit
from ..runtime.isolation import isolated
from ..runtime.jobs import uninterrupted
from ..tasks import Tasks
from ..tasks.splitting import generator
from .formulas import Formula
from .relevance import rescaled
from .stacking import STRETCHES, Trial, scored

# A Hessian's cost grows with the coordinates and the points; these limit the first and the product.
_MOST_COORDINATES, _MOST_WORK = 400, 250_000
_POINTS_A_TASK = (24, 192)  # the range within which large tasks are thinned
_WARM_STEPS = 20
# The share of the tasks that one refit leaves out. A warm start makes refits cheap.
_WARM_SHARE, _COLD_SHARE = 0.2, 1 / 3
_COLD_STEPS, _COLD_PARTICLES = 0.4, 3
# Predictions use draws this far from the mode. At full reach, draws of the variances and the warp
# widen them more than held-out tasks bear out.
_PRIORS_REACH = 0.6
_CLOCK_CHECKS = 24
_QUIET = Options(progress=False)


class Member(NamedTuple):
    """A fit to all tasks, and how its refits `scored` on held-out tasks."""

    name: str
    fit: Fit
    scores: np.ndarray


class OutOfTimeError(Exception):
    """The time budget is spent."""


@dataclass(frozen=True, eq=False)
class Trainer:
    """What all members share: the tasks, the episodes that judge them, and the user's choices."""

    tasks: Tasks
    trial: Trial
    choices: Choices
    deadline: float = math.inf  # by time.time, which the processes of an executor share

    def of_formula(
        self, name: str, formula: Formula, forecast: Forecast | None
    ) -> Iterator[Member]:
        """The additive model with learned scales; then the same, trained to forecast."""
        choices, model = self.choices, formula.model()
        with isolated(0):
            size = frame_of(model.bind(self.tasks).hyper_prior)[0].numel()
        if size > _MOST_COORDINATES:
            yield from self.of_model(name, model, choices.method or "svgd")
            return
        plain = Choices(
            lam=choices.lam, beta=choices.beta, device=choices.device, seed=choices.seed
        )
        plain = replace(plain, steps=None if choices.method else choices.steps)
        kept, some = self._affordable(size)
        first = self._run(self._prepared(model, some, plain))
        formula, start = rescaled(formula, first.model, _gaussian(first), some)
        fit = self._warm(first, start, model=formula.model().attach(first.model.data))
        yield self._finished(name, fit, kept)
        is_whole = some.sizes.max() == self.tasks.sizes[kept].max()  # thinning moves the first rows
        if forecast and fit.model.is_exact and is_whole:
            yield self._finished(f"{name} forecast", self._warm(fit, objective=forecast), kept)

    def of_model(self, name: str, model: Model, method: Any = None) -> Iterator[Member]:
        """Any model. Its refits start afresh, with fewer steps and particles."""
        choices = replace(self.choices, method=method or self.choices.method)
        start = prepare(model, self.tasks, choices, _QUIET)
        steps, rate = math.ceil(_COLD_STEPS * start.schedule.steps), start.schedule.learning_rate
        light = replace(choices, steps=steps, learning_rate=rate, chains=1)
        if isinstance(start.method, SVGD):
            particles = min(start.method.particles, _COLD_PARTICLES)
            light = replace(light, method=replace(start.method, particles=particles))

        def refit(seen: np.ndarray) -> Fit:
            chosen = replace(light, scaling=self.tasks)
            return self._run(prepare(start.model, self.tasks[seen], chosen, _QUIET))

        fit = self._run(start)
        yield Member(name, fit, self._held_out(fit, refit, _COLD_SHARE))

    def _finished(self, name: str, fit: Fit, kept: np.ndarray) -> Member:
        """Laplace's refits speak for the member also when another method makes its final fit."""

        def refit(seen: np.ndarray) -> Fit:
            schedule = replace(fit.schedule, steps=min(fit.schedule.steps, _WARM_STEPS))
            tasks = cast(Tasks, fit.tasks)[seen[kept]].for_training()
            return self._warm(fit, tasks=tasks, schedule=schedule)

        scores, choices = self._held_out(fit, refit, _WARM_SHARE), self.choices
        if choices.method or choices.chains:
            objective = fit.objective if isinstance(fit.objective, Forecast) else None
            chosen = replace(choices, objective=objective)
            tasks = self.tasks if choices.method else cast(Tasks, fit.tasks)
            fit = self._run(self._prepared(fit.model, tasks, chosen))
        elif choices.dtype:
            fit = _cast(fit, choices.dtype)
        return Member(name, fit, scores)

    def _prepared(self, model: Model, some: Tasks, choices: Choices) -> Fit:
        """A fit to `some` points in the units of all, in which a formula has period and knots."""
        units = model.learn_scaling(self.tasks)
        model = model.bind(some, scaling=units, dtype=choices.dtype, device=choices.device)
        return prepare_bound(model, some, choices, _QUIET)

    def _held_out(self, fit: Fit, refit: Callable[[np.ndarray], Fit], share: float) -> np.ndarray:
        (context, query), sources = self.trial
        scores, used = np.zeros((len(STRETCHES) + 1, len(query.y))), np.unique(sources)
        if len(self.tasks) == 1:
            return scored(fit, context, query)
        folds = min(len(used), math.ceil(len(used) / (share * len(self.tasks)) - 1e-9))
        for unseen in np.array_split(generator(self.choices.seed).permutation(used), folds):
            chosen = np.isin(sources, unseen)
            other = refit(~np.isin(np.arange(len(self.tasks)), unseen))
            held_out = (
                part[chosen].conform(cast(Tasks, other.tasks).schema) for part in (context, query)
            )
            scores[:, chosen[query.owners]] = scored(other, *held_out)
        return scores

    def _warm(self, fit: Fit, start: Gaussian | None = None, **changes: Any) -> Fit:
        """A Laplace fit with some `changes`, from a Gaussian that is nearly right."""
        start, fit = start or _gaussian(fit), replace(fit, **changes)
        with isolated(0):
            centre, spread = (each.to(start.mode) for each in frame_of(fit.model.hyper_prior))
        chain = replace(
            fit.chains[0],
            model=fit.model.hyper_prior,
            method=Laplace(hessian=False, narrow="tasks" not in changes),
            state=State.at(start.parameters),
            centre=centre,
            spread=spread,
            history={},
        )
        fit = self._run(replace(fit, chains=(chain,), batch_size=len(cast(Tasks, fit.tasks))))
        mode = centre + spread * _gaussian(fit).mode
        return replace(fit, priors=mode.lerp(fit.priors, _PRIORS_REACH))

    def _run(self, fit: Fit) -> Fit:
        """Take the steps, pausing to look at the clock if there is a budget."""
        steps = fit.schedule.steps
        stops = np.linspace(0, 1, 1 + (_CLOCK_CHECKS if self.deadline < math.inf else 1))[1:]
        for stop in np.ceil(steps * stops**2):  # early steps can be the dearest
            if time.time() > self.deadline:
                raise OutOfTimeError
            if stop > fit.steps:
                options = replace(_QUIET, stop_after=int(stop) if stop < steps else None)
                fit = uninterrupted(advance(fit, options))
        return fit

    def _affordable(self, coordinates: int) -> tuple[np.ndarray, Tasks]:
        """As many random points and tasks as a Laplace fit can take, and the tasks' positions."""
        tasks, most, seed = self.tasks, _MOST_WORK / coordinates, self.choices.seed
        caps = np.arange(_POINTS_A_TASK[0], _POINTS_A_TASK[1] + 1)
        cap = max((cap for cap in caps if tasks.sizes.clip(max=cap).sum() <= most), default=caps[0])
        order = generator(seed).permutation(len(tasks))
        kept = np.sort(order[np.cumsum(tasks.sizes[order].clip(max=cap)) <= most])
        return kept, tasks[kept].split_points(int(cap), seed=seed).context


def _gaussian(fit: Fit) -> Gaussian:
    return Gaussian.of(fit.chains[0].state.parameters)


def _cast(fit: Fit, dtype: torch.dtype) -> Fit:
    """A Hessian from differences needs double precision, but its result does not."""
    data, (chain,) = fit.model.data, fit.chains
    facts, state, centre, spread, priors = tree_map_only(
        Tensor,
        lambda each: each.to(dtype) if each.is_floating_point() else each,
        (dict(data.facts), chain.state, chain.centre, chain.spread, fit.priors),
    )
    model = fit.model.attach(replace(data, dtype=dtype, facts=facts))
    chain = replace(chain, model=model.hyper_prior, state=state, centre=centre, spread=spread)
    return replace(fit, model=model, chains=(chain,), priors=priors)
