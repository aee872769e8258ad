"""The two things that meta-learning must beat: each task alone, and all tasks as one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..diagnostics.density import draw_hyper_prior
from ..fitting.folds import Options, Split, fit_quietly
from ..inference.names import method_named
from ..model.objectives import PACOH
from ..posterior.posterior import Posterior
from ..posterior.scores import Scores, evaluate
from ..posterior.task import TaskPosteriors
from ..tasks import Episodes, Tasks

_PRIORS_IF_EXACT = 64
_POOLED_CONTEXT = 64


@dataclass(frozen=True, eq=False, repr=False)
class _Unlearned(Posterior):
    """Priors that no past task has informed, so a new task's own evidence weighs them."""

    def adapt_many(self, contexts: Tasks, **options: Any) -> TaskPosteriors:
        options["weighted"] = isinstance(self.leading_fit.objective, PACOH)
        return super().adapt_many(contexts, **options)


def unlearned(posterior: Posterior, seed: int = 0) -> Posterior:
    """The leading model without meta-learning: its priors come from the hyper-prior.

    Draws from a wide hyper-prior are mostly useless, which would flatter meta-learning. So they
    are shrunk towards its centre by factors from 0 to 1, and the context chooses among them.
    """
    fit = posterior.leading_fit
    count = _PRIORS_IF_EXACT if fit.model.is_exact else max(len(fit.priors), 8)
    centre, drawn = fit.chains[0].centre, draw_hyper_prior(fit, count, seed)
    shares = torch.linspace(0, 1, count).to(drawn)[:, None]
    return _Unlearned.of(replace(fit, priors=centre + shares * (drawn - centre)))


def score_alone(options: Options, split: Split, level: float) -> Scores:
    """Each task learns from its own context only. The training tasks set only the scaling."""
    if options.get("method") and method_named(options["method"]).is_sampler:
        options = {**options, "method": None}
    start = fit_quietly({**options, "stop_after": 1}, split.train, split.seed)
    return evaluate(unlearned(start, split.seed), split.test, level, seed=split.seed)


def score_pooled(options: Options, split: Split, level: float) -> Scores:
    """One function for all tasks, at the cost of an ordinary fit.

    The points are dealt out anew among the tasks, which leaves nothing to tell one from another.
    A new task's context is then a random sample of the training points, in place of its own.
    """
    train, points = split.train, len(split.train.x)
    order = np.random.default_rng(split.seed).permutation(points)
    dealt = train.take(order, train.sizes, np.arange(len(train)))
    posterior = fit_quietly(options, dealt, split.seed)
    query = posterior.conformed(split.test.query)
    size = min(points, max(_POOLED_CONTEXT, int(np.median(train.sizes))))
    sample = order[np.arange(len(query) * size) % points]
    context = train.take(sample, np.full(len(query), size), np.zeros(len(query), int))
    context = replace(
        context, labels=query.labels, covariates=query.covariates, task_extras=query.task_extras
    )
    return evaluate(posterior, Episodes(context, query), level, seed=split.seed)
