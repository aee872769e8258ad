"""The papers' bounds for a fitted posterior. They speak of one hypothesis drawn for each task."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from ..datasets.environment import Environment
from ..errors import InputError
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..posterior.task import TaskPosterior
from ..runtime.isolation import child_seed, chosen_seed, isolated
from ..runtime.tracing import Run, Sites
from ..settings import check_count, check_positive
from ..tasks import Tasks
from ..tasks.splitting import generator
from .conditions import check_fresh, check_independent, draw_priors, training_tasks
from .kl import kl_inverse
from .losses import Loss, LossFunction, as_loss
from .resampling import Resampler, Scored
from .result import Bound, check_delta
from .tails import Tails, check_tails
from .theorems import MONTE_CARLO_SHARE, UNIT, MetaLevel, SizeGap, single_task_bound

Grid = float | Sequence[float] | None


def posterior_bound(
    posterior: Posterior,
    tasks: Tasks | None = None,
    *,
    loss: Loss | LossFunction,
    learner: str = "likelihood",
    context_size: int | None = None,
    alpha: float | None = None,
    lam: Grid = None,
    beta: Grid = None,
    delta: float = 0.05,
    tails: Tails | None = None,
    size_gap: float | SizeGap | None = None,
    as_published: bool = False,
    draws: int = 8,
    samples: int = 256,
    seed: int | None = 0,
) -> Bound:
    """See `HyperPosterior.bound`."""
    fit, seed = posterior.leading_fit, chosen_seed(seed)
    resampler = _resampler(fit, loss, learner, samples, tails)
    tasks = training_tasks(posterior, tasks)
    check_independent(tasks)
    grid = list(product(_values("lam", lam), _values("beta", beta)))
    _check_sizes(tasks, context_size, alpha, learner, size_gap, len(grid))
    shared = partial(MetaLevel.of, tasks.sizes, delta=delta, tails=tails or UNIT, size_gap=size_gap)
    levels = [shared(lam=a, beta=b, searched=len(grid), as_published=as_published) for a, b in grid]

    priors, parts = draw_priors(fit, draws, seed), []
    with isolated(seed), torch.no_grad():
        for k, phi in enumerate(_rows(fit.constrain(priors.z))):
            shuffled = _shuffled(tasks, child_seed(seed, k))
            parts += resampler.score(phi, shuffled, (context_size, 0))
        guess = resampler.guessing_loss(phi, tasks)
    scored = Scored(*np.concatenate(parts, 1))
    title = "Subset bound" if context_size else "Gibbs bound" if learner == "loss" else "Meta bound"

    def at(level: MetaLevel) -> Bound:
        share = (context_size or level.sizes.mean()) / level.sizes.mean()
        temperature = alpha or share * level.beta
        losses, kls = resampler.terms(scored, temperature)
        result = level.from_means(title, losses, priors.kl, kls, subsets=bool(context_size))
        note = _learner_note(resampler, temperature, f"one of {draws} priors drawn from 𝒬")
        notes = (*result.assumptions, note)
        return replace(result, assumptions=notes, trivial=min(result.trivial, guess))

    return min(map(at, levels), key=float)


def adapted_bound(
    task: TaskPosterior,
    *,
    loss: Loss | LossFunction,
    learner: str = "likelihood",
    beta: Grid = None,
    delta: float = 0.05,
    samples: int = 128,
    repeats: int = 1000,
    training: Tasks | None = None,
    assume_fresh: bool = False,
    seed: int | None = 0,
) -> Bound:
    """The single-task bound for a new task, on its own context, with the learned priors as P.

    The task was not seen in the fit, so any method will do, MAP and SVGD too. The loss lies in
    [0, 1]; `learner`, `beta` and `samples` are as in `HyperPosterior.bound`. The learner is run
    `repeats` times, and a tenth of δ pays for that average (Maurer and Pontil 2009, Theorem 11).
    A loaded prior needs `training` or `assume_fresh`, as in `certify`.

    >>> import pyro_pacoh as pacoh
    >>> world = pacoh.datasets.Sinusoid()
    >>> fitted = pacoh.fit(pacoh.Linear(), world.tasks(), "map", steps=50, seed=0, progress=False)
    >>> task = fitted.adapt(*world.tasks(1, 100, seed=1)[0])
    >>> adapted_bound(task, loss=pacoh.bounds.error_beyond(2), samples=16, repeats=200).is_vacuous
    False
    """
    posterior, context = task.posterior.with_tasks(training, in_any_order=True), task.context
    fit = posterior.leading_fit
    resampler = _resampler(fit, loss, learner, samples)
    check_delta(delta)
    check_count("repeats", repeats, least=2)
    if not (size := len(context.x)):
        raise InputError("The task has no points to bound its loss with. Adapt to some.")
    if not assume_fresh:
        check_fresh(posterior, context)
    copies = context[[0] * -(-repeats // len(fit.priors))]
    with isolated(seed), torch.no_grad():
        parts = [resampler.score(phi, copies, (None, 0))[0] for phi in _rows(fit.phis)]
        guess = resampler.guessing_loss(next(_rows(fit.phis)), context)
    scored, betas = Scored(*np.concatenate(parts, 1)), _values("beta", beta)

    def at(beta: float | None) -> Bound:
        beta = math.sqrt(size) if beta is None else beta
        check_positive("beta", beta)
        losses, kls = resampler.terms(scored, beta)
        spent = MONTE_CARLO_SHARE * delta
        result = single_task_bound(
            losses, kls.mean(), size, beta=beta, delta=delta - spent, searched=len(betas)
        )
        error = _bernstein(losses + kls / beta, 1 + math.log(samples) / beta, spent / len(betas))
        note = _learner_note(resampler, beta, "one of the learned priors")
        return replace(
            result,
            terms={**result.terms, "Monte Carlo": error},
            settings={**result.settings, "δ": delta},
            assumptions=(*result.assumptions, note),
            trivial=min(result.trivial, guess),
        )

    return min(map(at, betas), key=float)


def size_gap(
    posterior: Posterior,
    environment: Environment,
    *,
    loss: Loss | LossFunction,
    training_size: int,
    context_size: int,
    lam: float,
    learner: str = "likelihood",
    beta: float | None = None,
    delta: float = 0.005,
    draws: int = 200,
    tasks: int = 16,
    samples: int = 256,
    query_size: int = 20,
    seed: int | None = 0,
) -> SizeGap:
    """Δ_λ = (1/λ) ln E_𝒫 exp λ(R(P; context_size) − R(P; training_size)), by simulation.

    It is the price of training on larger tasks than come later, and needs the true environment.
    Only the posterior's model and likelihood power are used. Give the same `loss`, `learner`,
    `beta` and `samples` to `posterior.bound(size_gap=...)`.

    Args:
        draws, tasks, query_size: priors drawn from 𝒫, tasks for each, and points that measure R.
        delta: the chance that the `limit` is too low, which the bound takes out of its own δ.

    >>> import pyro_pacoh as pacoh
    >>> world, loss = pacoh.datasets.Sinusoid(), pacoh.bounds.clipped_squared_error(2)
    >>> posterior = pacoh.fit(pacoh.Linear(), world.tasks(), steps=5, seed=0, progress=False)
    >>> size_gap(posterior, world, loss=loss, training_size=5, context_size=5, lam=4).limit
    0.0
    """
    fit = posterior.leading_fit
    resampler = _resampler(fit, loss, learner, samples)
    counts = {"training_size": training_size, "context_size": context_size, "draws": draws}
    for name, count in (counts | {"tasks": tasks, "query_size": query_size}).items():
        check_count(name, count)
    check_positive("lam", lam)
    check_delta(delta)
    if training_size == context_size:
        return SizeGap(0.0, 0.0, lam, 0.0)
    beta = math.sqrt(training_size) if beta is None else beta
    check_positive("beta", beta)
    seed, start, gaps = chosen_seed(seed), max(training_size, context_size), []
    with isolated(seed), torch.no_grad():
        for k in range(draws):
            phi = Run().call(fit.model.hyper_prior)
            phi = {name: value.to(**fit.model.data.like) for name, value in phi.items()}
            drawn = environment.tasks(tasks, start + query_size, child_seed(seed, k))
            spans = (context_size, start), (training_size, start)
            scored = resampler.score(phi, posterior.conformed(drawn), *spans)
            later, training = (resampler.terms(each, beta)[0].mean() for each in scored)
            gaps.append(later - training)
    # Noise in a gap only raises the mean of its exponential, which is the safe side.
    shortfalls = lam * (np.array(gaps) - 1)
    estimate = 1 + (float(np.logaddexp.reduce(shortfalls)) - math.log(draws)) / lam
    limit = kl_inverse(np.exp(shortfalls).mean(), -math.log(delta) / draws)
    return SizeGap(estimate, 1 + math.log(limit) / lam, lam, delta)


def _resampler(
    fit: Fit, loss: Loss | LossFunction, learner: str, samples: int, tails: Tails | None = None
) -> Resampler:
    loss = as_loss(loss)
    if tails is None and not loss.is_bounded:
        raise InputError(
            f"The {loss.words or 'loss'} is unbounded, so it has no bound without constants for "
            "its tails. Clip it, as bounds.clipped_log_loss does, or give posterior.bound "
            "tails=SubGaussian(...) or SubGamma(...)."
        )
    check_tails(tails := tails or UNIT)
    return Resampler(fit.model, loss, tails.range, learner, fit.power, samples)


def _check_sizes(
    tasks: Tasks, context_size: int | None, alpha: float | None, learner: str, gap: Any, grid: int
) -> None:
    if gap is not None and grid > 1:
        raise InputError("Δ_λ holds for one λ and one learner. Give a single lam and beta.")
    if alpha is not None:
        check_positive("alpha", alpha)
        if context_size is None or learner != "loss":
            raise InputError('alpha needs a context_size and learner="loss". Leave it out.')
    if context_size is not None:
        check_count("context_size", context_size)
        if gap is not None:
            raise InputError("The subset bound has no Δ_λ. Leave out size_gap or context_size.")
        if context_size > tasks.sizes.min():
            raise InputError(
                f"A task has only {tasks.sizes.min()} points, so it has no subset of "
                f"{context_size}. Choose a smaller context_size."
            )


def _learner_note(resampler: Resampler, temperature: float, prior: str) -> str:
    weight = f"its likelihood to the power {resampler.power:.3g}"
    if resampler.learner == "loss":
        weight = f"exp(−{temperature:.3g} × its mean loss)"
    return (
        f"A new task takes {prior}, draws {resampler.samples} hypotheses from it, and predicts "
        f"with one, picked in proportion to {weight}. δ covers all these draws."
    )


def _bernstein(values: np.ndarray, width: float, delta: float) -> float:
    """How far the expectation of independent values in a range may lie above their mean."""
    count, surprise = len(values), math.log(2 / delta)
    spread = math.sqrt(2 * values.var(ddof=1) * surprise / count)
    return spread + 7 * width * surprise / (3 * (count - 1))


def _values(name: str, grid: Grid) -> list[Any]:
    values = [None] if grid is None else np.ravel(grid).tolist()
    if not values:
        raise InputError(f"{name} is an empty list. Give a number, or several to search.")
    return values


def _rows(phis: Sites) -> Iterator[Sites]:
    return (dict(zip(phis, row, strict=True)) for row in zip(*phis.values(), strict=True))


def _shuffled(tasks: Tasks, seed: int) -> Tasks:
    """The same tasks with their points in a random order, so that the first few are a subset."""
    owners = np.repeat(np.arange(len(tasks)), tasks.sizes)
    order = np.lexsort((generator(seed).random(len(owners)), owners))
    return tasks.take(order, tasks.sizes, np.arange(len(tasks)))
