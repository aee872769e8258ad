"""A model's prior and likelihood, written for one hypothesis, run on many for many tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from ..runtime import distributions
from ..runtime.batching import Randomness, over_rows
from ..runtime.tracing import Run, RunAt, RunTypical, Sites, total
from ..tasks import Batch
from .predictive import Mixture, Sampled, Statistic
from .program import Program


@dataclass(frozen=True)
class Hypotheses:
    """The task level of a model for one φ, B tasks and L hypotheses each.

    A hypothesis is z: the prior's latent sites as one unconstrained vector of size D. This class
    runs the model's own Pyro code. A family may subclass it with quicker arithmetic.
    """

    model: Program

    @property
    def can_pad(self) -> bool:
        """Whether masked points leave the density of the others alone."""
        return self.model.data.capabilities.can_pad

    @property
    def can_pad_evidence(self) -> bool:
        """Whether masked points at a task's end leave its ln Z alone."""
        return self.can_pad or self.model.data.capabilities.can_pad_evidence

    @property
    def can_vectorize(self) -> bool:
        """Whether the model runs under `vmap`."""
        return self.model.data.capabilities.can_vectorize

    @property
    def can_reparameterise(self) -> bool:
        """Whether gradients flow through `draw`."""
        return self.model.data.capabilities.can_reparameterise

    @property
    def descends(self) -> Tensor | bool:
        """Which entries of z gradient descent moves, as in MAML; by default all."""
        return True

    def over(
        self, function: Callable[..., Any], *arguments: Any, randomness: Randomness = "same"
    ) -> Any:
        """`over_rows`, in the way that this model allows."""
        return over_rows(function, *arguments, vectorize=self.can_vectorize, randomness=randomness)

    def over_tasks(
        self, function: Callable[..., Any], *arguments: Any, randomness: Randomness = "same"
    ) -> Any:
        """`over`, where the rows are tasks."""
        return self.over(function, *arguments, randomness=randomness)

    def independently(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`over`, with random numbers of its own for each row, from any sampler."""
        try:
            return self.over(function, *arguments, randomness="different")
        except RuntimeError:  # a sampler, such as a rejection sampler, that vmap cannot take
            return over_rows(function, *arguments, vectorize=False, randomness="different")

    def size(self) -> int:
        """D, for a task of one point."""
        data = self.model.data
        x = torch.zeros(1, *data.schema.x_shape, **data.like)
        covariates = torch.zeros(data.schema.n_covariates, **data.like)
        run = RunTypical()
        run.call(self.model.prior, RunTypical().call(self.model.hyper_prior), x, covariates)
        return len(run.centre_and_spread()[0])

    def typical(self, phi: Sites, batch: Batch) -> tuple[Tensor, Tensor]:
        """The centre and the spread of z under the prior, each (B, D)."""

        def one(task: Batch) -> tuple[Tensor, Tensor]:
            run = RunTypical()
            run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
            centre, spread = run.centre_and_spread()
            return centre.to(task.y), spread.to(task.y)

        return self.over(one, batch)

    @property
    def choices(self) -> Tensor:
        """Every combination of values of the discrete entries of z: one row, if there are none."""
        return torch.zeros(1, 0, **self.model.data.like)

    def typical_by_choice(self, phi: Sites, batch: Batch) -> tuple[Tensor, Tensor]:
        """`typical` for each of the C `choices`, (B, C, D). A discrete entry has the spread 0."""
        centre, spread = self.typical(phi, batch)
        return centre[:, None], spread[:, None]

    def draw(self, phi: Sites, batch: Batch, count: int) -> Tensor:
        """Independent draws of z from the prior, (B, count, D)."""

        def one(task: Batch) -> Tensor:
            run = Run()
            run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
            return run.unconstrained().to(task.y)

        def several(task: Batch) -> Tensor:
            return self.over(lambda _: one(task), torch.arange(count), randomness="different")

        return self.over(several, batch, randomness="different")

    def score(self, phi: Sites, z: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The log prior and the summed log likelihood, each (B, L), of z of shape (B, L, D)."""

        def one(row: Tensor, task: Batch) -> tuple[Tensor, Tensor]:
            prior, likelihood = RunAt(row), Run()
            hypothesis = prior.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
            log_prior = prior.log_prior()
            if not len(task.x):
                return log_prior, torch.zeros_like(log_prior)
            likelihood.call(self.model.likelihood, hypothesis, task.x, task.y, **task.extras)
            terms = [site.log_prob() for site in likelihood.observed.values()]
            if self.can_pad:
                terms = [
                    term.reshape(len(task.x), -1).where(task.mask[:, None], 0) for term in terms
                ]
            return log_prior, total(terms)

        return self.over(lambda rows, task: self.over(lambda row: one(row, task), rows), z, batch)

    def differentiable_scorer(
        self, phi: Sites, batch: Batch
    ) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """`score` as a function of z alone. A family may prepare, but keeps the gradient in φ."""
        return lambda z: self.score(phi, z, batch)

    def log_likelihood(self, phi: Sites, z: Tensor, batch: Batch) -> Tensor:
        """The second part of `score`."""
        return self.score(phi, z, batch)[1]

    def scorer(self, phis: Sites, batch: Batch) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """`score` for K priors and z of shape (K, B, L, D). A family may prepare for many calls."""
        return lambda z: self.over(lambda phi, rows: self.score(phi, rows, batch), phis, z)

    def values(self, phi: Sites, z: Tensor, task: Batch) -> Sites:
        """The prior's named sites at one z, for a task without its batch axis."""
        run = RunAt(z)
        run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
        return run.values

    def check_query(self, context: Batch, query: Batch) -> None:
        """Refuse a query that the model cannot answer."""

    def predict(self, adapted: Sampled, query: Batch) -> Mixture:
        """The likelihood of each hypothesis at the query points."""
        return LikelihoodMixture(self, adapted, query)

    def outputs(self, hypothesis: Any, task: Batch) -> list[Distribution]:
        """The distribution of the targets, or of each target column. `task.y` gives the shape."""
        run = _RunUnobserved(task.y)
        run.call(self.model.likelihood, hypothesis, task.x, None, **task.extras)
        shape = task.y.shape if len(run.latent) == 1 else task.y.shape[:1]
        return [expanded(site.fn, shape) for site in run.latent.values()]

    def row_log_likelihood(self, hypothesis: Any, task: Batch) -> Tensor:
        """Each row's term, (M,), for a task without its batch axis. NaN if rows have none."""
        run = Run()
        run.call(self.model.likelihood, hypothesis, task.x, task.y, **task.extras)
        terms = [site.log_prob().reshape(len(task.y), -1) for site in run.observed.values()]
        return torch.cat(terms, -1).sum(-1)

    def each_draw(
        self, function: Callable[..., Tensor], adapted: Sampled, batch: Batch, components: Tensor
    ) -> Tensor:
        """A random `function(task, phi, z)` of each of the (S, B) chosen components."""

        def several(task: Batch, phis: Sites, z: Tensor) -> Tensor:
            return self.independently(partial(function, task), phis, z)

        rows = (batch, adapted.priors_of(components.T), adapted.draw(components).transpose(0, 1))
        return self.independently(several, *rows).transpose(0, 1)

    def simulate(self, hypothesis: Any, task: Batch) -> Tensor:
        """Draw the targets through the likelihood's own sites, which outer handlers see."""
        with pyro.poutine.trace() as tracer:
            self.model.likelihood(hypothesis, task.x, None, **task.extras)
        sites = [s for _, s in tracer.trace.iter_stochastic_nodes() if not site_is_subsample(s)]
        return as_columns([site["value"].to(task.y).squeeze() for site in sites]).expand_as(task.y)


class _RunUnobserved(Run):
    """A run of the likelihood that asks only for its distributions."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like = like

    def choose(self, name: str, fn: Distribution) -> Tensor:
        return self.like.new_ones(distributions.shape(fn))


def as_columns(parts: list[Tensor]) -> Tensor:
    """The results of one site, or of a site for each target column, shaped like y."""
    return parts[0] if len(parts) == 1 else torch.stack(parts, -1)


def over_columns(statistic: Statistic, outputs: list[Distribution], y: Tensor) -> Tensor:
    """A statistic of one site's distribution, or of each column's, shaped like y."""
    targets = [y] if len(outputs) == 1 else y.unbind(-1)
    return as_columns([statistic(*pair) for pair in zip(outputs, targets, strict=True)])


def expanded(fn: Distribution, shape: torch.Size) -> Distribution:
    """`fn` without its wrappers, with draws of this shape."""
    fn = distributions.base(fn)
    batch_shape = shape[: len(shape) - len(fn.event_shape)]
    if len(fn.batch_shape) > len(batch_shape):  # it observes y as a row or a column
        sizes = [size for size in fn.batch_shape if size > 1]
        fn = distributions.reshaped(fn, torch.Size(sizes))
    return fn if fn.batch_shape == batch_shape else fn.expand(batch_shape)


@dataclass(frozen=True)
class LikelihoodMixture(Mixture):
    """Runs the likelihood anew for each question, so any distribution will do."""

    hypotheses: Hypotheses
    adapted: Sampled
    query: Batch

    def hypothesis(self, phi: Sites, z: Tensor, task: Batch) -> Any:
        """What the prior returns at z."""
        prior = self.hypotheses.model.prior
        return RunAt(z).call(prior, phi, task.x, task.covariates, **task.extras)

    def each(self, function: Callable[[Sites, Tensor, Batch], Tensor], query: Batch) -> Tensor:
        """`function(phi, z, task)` of every component and task, (C, B, ...)."""
        over, over_tasks = self.hypotheses.over, self.hypotheses.over_tasks

        def one_prior(phi: Sites, z: Tensor) -> Tensor:
            return over_tasks(
                lambda rows, task: over(lambda row: function(phi, row, task), rows), z, query
            )

        return over(one_prior, self.adapted.phis, self.adapted.z).transpose(1, 2).flatten(0, 1)

    def _outputs(self, phi: Sites, z: Tensor, task: Batch) -> list[Distribution]:
        return self.hypotheses.outputs(self.hypothesis(phi, z, task), task)

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        def one(phi: Sites, z: Tensor, task: Batch) -> Tensor:
            return over_columns(statistic, self._outputs(phi, z, task), task.y)

        return self.each(one, self.query if y is None else self.query._replace(y=y))

    def draw(self, components: Tensor) -> Tensor:
        def one(task: Batch, phi: Sites, z: Tensor) -> Tensor:
            drawn = [distributions.draw(fn).to(task.y) for fn in self._outputs(phi, z, task)]
            return as_columns(drawn)

        return self.hypotheses.each_draw(one, self.adapted, self.query, components)
