"""The predictions of a user's model.

If a point's distribution depends on the hypothesis and the point alone, the model runs on the
query. Otherwise it runs on the context followed by the query, as one longer task.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ...errors import ModelError, warn
from ...runtime import distributions
from ...runtime.batching import over_rows
from ...runtime.joint import Elliptical, HiddenChain, WholeTask
from ...runtime.tracing import RunAt, Sites
from ...tasks import Batch
from ..hypotheses import LikelihoodMixture, as_columns, expanded, over_columns
from ..predictive import Mixture, Sampled, Statistic
from .code import rows_of
from .continuation import RunContinued, RunTargets
from .hypotheses import UserHypotheses

MIXES_ROWS = (
    "This model's rows depend on a statistic of all their inputs, such as x.mean() or len(x). A "
    "query has another than its context, on which the task was learned, so the prediction would "
    "be wrong. Use a constant, or work the statistic out beforehand and pass it as a covariate."
)


@dataclass(frozen=True)
class PredictingHypotheses(UserHypotheses):
    """All of the task level of a user's model."""

    def check_query(self, context: Batch, query: Batch) -> None:
        self.check_predicts()
        self.model.check_gaps(query.extras)
        if self.capabilities.mixes_rows and context.x.shape[1] and not context.x.equal(query.x):
            raise ModelError(MIXES_ROWS)
        if self.capabilities.predicts_after_context:
            _warn_of_order(self, context, query)

    def predict(self, adapted: Sampled, query: Batch) -> Mixture:
        self.check_query(adapted.context, query)
        if not self.capabilities.predicts_after_context:
            return _Pointwise(self, adapted, query)
        forecast = _Forecast(self, adapted, query)
        if self.capabilities.predicts == "joint" and forecast.is_elliptical():
            return _Conditional(forecast, forecast.conditional_marginals())
        forecast.paths  # noqa: B018  (drawn now, from the caller's random stream)
        return forecast


def _warn_of_order(hypotheses: UserHypotheses, context: Batch, query: Batch) -> None:
    column = hypotheses.capabilities.ordered_by
    if column is None or not context.x.shape[1]:
        return
    times = torch.cat([context.x[..., column].amax(1, keepdim=True), query.x[..., column]], 1)
    if (times.diff(dim=1) < 0).any():
        name = hypotheses.model.data.schema.feature_names[column]
        warn(
            f"This model takes a task's rows as a sequence, and a query as the rows after its "
            f"context. The training rows were in order of {name!r}, but these are not. Predict "
            'later rows, in order; to score a model like this, split with by="order".'
        )


@dataclass(frozen=True)
class _Pointwise(LikelihoodMixture):
    hypotheses: UserHypotheses

    def log_prob(self, y: Tensor) -> Tensor:
        """From the likelihood as it runs in a fit, so its factors and masks count."""
        hypotheses = self.hypotheses

        def one(phi: Sites, z: Tensor, task: Batch) -> Tensor:
            hypothesis = self.hypothesis(phi, z, task)

            def density(part: Batch) -> Tensor:
                filled = part._replace(y=part.y.nan_to_num(0.0))
                return hypotheses.log_densities(hypothesis, filled, ~part.y.isnan())

            def of_row(pair: Batch) -> Tensor:  # what a row adds; a constant factor drops out
                once = density(rows_of(pair, slice(1)))
                return (density(pair) - once).where(once.isfinite(), once)

            if (found := density(task)).dim():
                return found
            twice = torch.arange(len(task.x), device=task.x.device)[:, None].expand(-1, 2)
            pairs = rows_of(task, twice)._replace(covariates=task.covariates.expand(len(twice), -1))
            return hypotheses.over_tasks(of_row, pairs)

        return self.each(one, self.query._replace(y=y))


@dataclass(frozen=True)
class _Forecast(Mixture):
    """Each hypothesis is continued to the query by one draw of the new latents."""

    hypotheses: UserHypotheses
    adapted: Sampled
    query: Batch

    @property
    def start(self) -> int:
        """The position of the query's first row in the longer task."""
        return self.adapted.context.x.shape[1]

    def joined(self, y: Tensor | None = None) -> Batch:
        """The longer tasks, with y as the query's targets."""
        return self.adapted.context.joined(self.query if y is None else self.query._replace(y=y))

    def continued(self, phi: Sites, z: Tensor, task: Batch) -> tuple[Any, RunContinued]:
        """The hypothesis for the longer task, and the run that drew it."""
        model, past = self.hypotheses.model, RunAt(z)
        if self.start or not self.hypotheses.capabilities.prior_reads_rows:
            context = rows_of(task, slice(self.start))
            past.call(model.prior, phi, context.x, context.covariates, **context.extras)
        run = RunContinued(past.latent)
        return run.call(model.prior, phi, task.x, task.covariates, **task.extras), run

    def each(self, function: Callable[..., Any], batch: Batch, *rows: Tensor, draws: bool) -> Any:
        """`function(phi, task, *row)` of `rows`, which are (K, B, L, ...), as (K, B, ..., L)."""
        over = self.hypotheses.independently if draws else self.hypotheses.over

        def one_task(phi: Sites, task: Batch, *own: Tensor) -> tuple[Tensor, ...]:
            found = over(partial(function, phi, task), *own)
            return tuple(part.movedim(0, -1) for part in found)

        def one_prior(phi: Sites, *own: Tensor) -> Any:
            randomness: Any = "different" if draws else "same"
            tasks = partial(self.hypotheses.over_tasks, randomness=randomness)
            return tasks(partial(one_task, phi), batch, *own)

        return [part.movedim(-1, 2) for part in over(one_prior, self.adapted.phis, *rows)]

    @cached_property
    def paths(self) -> list[Tensor]:
        """The continued z, and the targets on which later ones may depend."""

        def one(phi: Sites, task: Batch, z: Tensor) -> tuple[Tensor, Tensor]:
            hypothesis, run = self.continued(phi, z, task)
            is_needed = self.hypotheses.capabilities.site_per_point
            y = self._by_point(hypothesis, task, task.y[: self.start])[1] if is_needed else z[:0]
            return run.unconstrained().to(z), y

        return self.each(one, self.joined(), self.adapted.z, draws=True)

    def _by_point(self, hypothesis: Any, task: Batch, known: Tensor) -> tuple[list[Any], Tensor]:
        run = RunTargets(known)
        run.call(self.hypotheses.model.likelihood, hypothesis, task.x, None, **task.extras)
        sites, shape = run.latent.values(), task.y.shape[1:]
        values = [site.value.to(known).reshape(shape) for site in sites]
        return [expanded(site.fn, shape) for site in sites], torch.stack(values)

    def _outputs(self, hypothesis: Any, task: Batch) -> list[Distribution]:
        found = self.hypotheses.outputs(hypothesis, task)
        return [self._chain(found[0], task).marginals()] if self._is_joint else found

    def _chain(self, whole: Any, task: Batch) -> HiddenChain:
        return HiddenChain(whole.fn, task.y, self.start)

    @property
    def _is_joint(self) -> bool:
        return self.hypotheses.capabilities.predicts == "joint"

    def _each_path(self, function: Callable[..., Tensor], y: Tensor | None) -> Tensor:
        def one(phi: Sites, task: Batch, z: Tensor, drawn: Tensor) -> tuple[Tensor]:
            prior = self.hypotheses.model.prior
            hypothesis = RunAt(z).call(prior, phi, task.x, task.covariates, **task.extras)
            return (function(hypothesis, task, drawn)[self.start :],)

        (found,) = self.each(one, self.joined(y), *self.paths, draws=False)
        return found.transpose(1, 2).flatten(0, 1)

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        def one(hypothesis: Any, task: Batch, drawn: Tensor) -> Tensor:
            if not self.hypotheses.capabilities.site_per_point:
                return over_columns(statistic, self._outputs(hypothesis, task), task.y)
            outputs = self._by_point(hypothesis, task, drawn)[0]
            return torch.stack([statistic(*pair) for pair in zip(outputs, task.y, strict=True)])

        return self._each_path(one, y)

    def log_prob(self, y: Tensor) -> Tensor:
        capabilities = self.hypotheses.capabilities
        if not capabilities.has_factors:
            return super().log_prob(y)
        if capabilities.site_per_point or not capabilities.has_row_terms:
            raise no_density()

        def one(hypothesis: Any, task: Batch, drawn: Tensor) -> Tensor:
            filled = task._replace(y=task.y.nan_to_num(0.0))
            return self.hypotheses.log_densities(hypothesis, filled, ~task.y.isnan())

        return self._each_path(one, y)

    def draw(self, components: Tensor) -> Tensor:
        def one(task: Batch, phi: Sites, z: Tensor) -> Tensor:
            hypothesis, _ = self.continued(phi, z, task)
            if self.hypotheses.capabilities.site_per_point:
                return self._by_point(hypothesis, task, task.y[: self.start])[1][self.start :]
            outputs: Any = self.hypotheses.outputs(hypothesis, task)
            if not self._is_joint:
                return as_columns([distributions.draw(fn).to(z) for fn in outputs])[self.start :]
            if Elliptical.describes(outputs[0].fn):
                return self._conditional(outputs[0], task).draw().view(-1, *task.y.shape[1:])
            return self._chain(outputs[0], task).draw().to(z)

        return self.hypotheses.each_draw(one, self.adapted, self.joined(), components)

    # For a Gaussian or Student's t over all points.

    def is_elliptical(self) -> bool:
        """Whether the joint distribution is one; otherwise it is a `DiscreteHMM`."""
        phi = {name: value[0] for name, value in self.adapted.phis.items()}
        task = self.joined().take(0)
        hypothesis, _ = self.continued(phi, self.adapted.z[0, 0, 0], task)
        whole: Any = self.hypotheses.outputs(hypothesis, task)[0]
        return not isinstance(whole.fn, dist.DiscreteHMM)

    def _conditional(self, whole: WholeTask, task: Batch) -> Elliptical:
        known = task.extras.get("observed", torch.ones_like(task.y, dtype=torch.bool))
        past, known = (part[: self.start].flatten() for part in (task.y, known))
        return Elliptical.of(whole.fn, whole.like).given(past, known)

    def conditional_marginals(self) -> Elliptical:
        """Each query row's distribution given the context, with the batch axes (C, B, Q)."""
        width, rows, over = self.query.y[0, 0].numel(), self.query.y.shape[1], self.hypotheses

        def one(task: Batch, phi: Sites, z: Tensor) -> dict[str, Tensor]:
            whole: Any = self.hypotheses.outputs(self.continued(phi, z, task)[0], task)[0]
            loc, covariance, df = self._conditional(whole, task).by_row(width)
            found = {
                "loc": loc.reshape(rows, -1),
                "covariance": covariance.reshape(rows, width, -1),
            }
            return found if df is None else found | {"df": df.reshape(1)}

        def one_task(task: Batch, z: Tensor) -> Any:
            def one_prior(phi: Sites, own: Tensor) -> Any:
                return over.independently(partial(one, task, phi), own)

            return over.independently(one_prior, self.adapted.phis, z)

        # A task at a time, since each component holds the covariance of all its points.
        found = over_rows(one_task, self.joined(), self.adapted.z.transpose(0, 1), vectorize=False)
        return Elliptical(**{key: v.flatten(1, 2).transpose(0, 1) for key, v in found.items()})


@dataclass(frozen=True)
class _Conditional(Mixture):
    """A forecast whose marginals were worked out once."""

    forecast: _Forecast
    rows: Elliptical

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        y = self.forecast.query.y if y is None else y
        found = statistic(self.rows.elementwise(), y.reshape(*y.shape[:2], -1))
        return found if y.dim() > 2 else found[..., 0]

    def log_prob(self, y: Tensor) -> Tensor:
        if self.forecast.hypotheses.capabilities.has_factors:
            raise no_density()
        y = y.reshape(*y.shape[:2], -1)
        return self.rows.log_prob(y.nan_to_num(0.0), ~y.isnan())

    def draw(self, components: Tensor) -> Tensor:
        return self.forecast.draw(components)


def no_density() -> ModelError:
    """The error for a point whose density cannot be told from that of the others."""
    return ModelError(
        "The points of this model depend on one another, and its likelihood has a factor or a mask "
        "that is not one vector with a term for each point, so a single point has no density. "
        "Write the factor that way, or use the mean, intervals and draws, which do not need it."
    )
