"""Tasks whose Gibbs posterior is the Gaussian prior, conditioned on Gaussian observations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import InputError
from ..likelihoods.compound import compound
from ..likelihoods.quadrature import normal_grid
from ..likelihoods.warps import Warped
from ..model.hypotheses import Hypotheses
from ..model.predictive import Adapted, Mixture, Sampled, Statistic
from ..parts import Tree
from ..runtime import distributions
from ..runtime.batching import over_rows
from ..runtime.tracing import RunAt, Sites
from ..tasks import Batch
from .priors import MOST_POINTS, GaussianPrior, TaskPrior
from .processes import Update, jitter, jittered_root
from .shared_noise import SharedNoise, joint_log_prob


class Observe(Protocol):
    """Makes Gaussian observations of f at the context, and their precisions."""

    def __call__(
        self, model: Any, prior: TaskPrior, context: Batch, power: Tensor, /
    ) -> tuple[Tensor, Tensor]: ...


# The matrix entries worked on at once. Beyond it, priors and query points take turns.
_ENTRIES_AT_ONCE = 2**22
_ENTRIES_TO_KEEP = 2**26  # 12 priors of 2,300 points


class Moments(NamedTuple):
    """f ~ N(mean, s·variance) given a task's s, and the likelihood's values, which broadcast."""

    mean: Tensor
    variance: Tensor
    values: Tree
    between: Tensor  # (..., k, k): the covariances of a row's targets, if they share their noise


@dataclass(frozen=True, eq=False)
class Conditioned(Adapted):
    """The posteriors of B tasks under K priors, which keep their observations.

    Attributes:
        observed, precision: (K, B, M, *latent_shape).
        df, scale: (K, B, groups). A task's s is scale·df/χ²(df), or `scale` if df is None.
        factors: if they are of moderate size, the first four tensors of each prior's `Update` and
            then its `Process.known`. The root is transposed, which is how LAPACK lays it out.
    """

    model: GaussianPrior
    observed: Tensor
    precision: Tensor
    scale: Tensor
    df: Tensor | None = None
    factors: tuple[Tensor, ...] = ()

    @classmethod
    def of(
        cls, model: GaussianPrior, phis: Sites, context: Batch, power: Tensor, observe: Observe
    ) -> "Conditioned":
        """Condition each prior on what `observe` makes of the context."""
        model.check_size(context.mask.shape[1], "A context")
        groups = math.prod(model.latent_shape) // model.points_a_row
        entries = _entries(model, context, phis)
        keeps = groups * entries <= (_ENTRIES_TO_KEEP if len(power) == 1 else _ENTRIES_AT_ONCE)

        def one(phi: Sites) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
            prior, df = model.prior_of(phi, context), model.scale_df(phi)
            observed, precision = observe(model, prior, context, power)
            if keeps or df is not None:
                update = prior.functions.update(observed, precision)
            known = prior.functions.process.known
            factors = (update.root.mT, *update[1:4], *known) if keeps else ()
            if df is None:
                scale = torch.ones_like(model.layout.total(precision))
                return (observed, precision, scale), factors
            after = df + model.layout.total(context.powers(power))
            return (observed, precision, (df + update.quadratic) / after, after), factors

        with torch.no_grad():
            found, factors = _over_priors(one, entries, phis)
        log_weights = power.new_zeros(len(found[0]), len(power), 1)
        return replace(cls(model, phis, context, log_weights, *found), factors=factors)

    def select(self, rows: Tensor) -> "Conditioned":
        return super().select(rows).without_factors()

    @property
    def bytes_of_factors(self) -> int:
        return sum(factor.nbytes for factor in self.factors)

    def without_factors(self) -> "Conditioned":
        return replace(self, factors=())

    def predict(self, query: Batch) -> Mixture:
        return _Predictive(self, query)

    def widened(self, factor: float) -> "Conditioned":
        return replace(self, scale=self.scale * factor**2)

    def moments(self, query: Batch) -> Moments:
        """The function's marginal moments at the query points, each (K, B, Q, *latent_shape)."""
        own = self.phis, self.observed, self.precision, self.factors
        return _moments(self.model, query, self.context, *own)

    def draw(self, components: Tensor) -> Tensor:
        model, points = self.model, self.context.mask.shape[1] * self.model.points_a_row
        if model.has_remainder and points > MOST_POINTS:
            raise InputError(
                f"With gaps, pooled levels or linked targets a task has a parameter for each of "
                f"its {points:,} values, and at most {MOST_POINTS:,} can be drawn. Take a subset "
                "of the context, or use predict, which has no such limit."
            )

        def several(prior: int, row: int, count: int) -> Tensor:
            phi, task = self.prior(prior), self.context.take(row)
            s = self.draw_scales(prior, row, count)
            own, remainder = model.prior_of(phi, task).functions.draw_whitened(
                self.observed[prior, row], self.precision[prior, row], s.sqrt(), model.has_remainder
            )
            sites = [model.sites_of(phi, own, task.covariates), remainder.flatten(1)]
            return torch.cat([-s.reshape(count, -1).log()] * model.has_task_scale + sites, 1)

        return for_each_draw(components, several)

    def prior(self, index: int) -> Sites:
        """One of the K priors."""
        return {name: value[index] for name, value in self.phis.items()}

    def draw_scales(self, prior: int, task: int, count: int) -> Tensor:
        """Draws of a task's s, (count, groups)."""
        s = self.scale[prior, task].expand(count, *self.scale.shape[2:])
        if self.df is None:
            return s
        half = self.df[prior, task] / 2
        return s / dist.Gamma(half, half).sample((count,))


def _moments(model: GaussianPrior, query: Batch, context: Batch, phis: Sites, *own: Any) -> Moments:
    """See `Conditioned.moments`; `own` are its observations, their precisions and its factors."""
    width = max(64, context.mask.shape[1]) * len(context.mask) * model.points_a_row**2
    step, count = max(1, _ENTRIES_AT_ONCE // (8 * width)), query.mask.shape[1]
    chunks = [query]
    if count > step:
        chunks = [query.take(points=slice(at, at + step)) for at in range(0, count, step)]

    def one(phi: Sites, observed: Tensor, precision: Tensor, factors: Any) -> Moments:
        is_known, parts = factors and not model.n_noise_factors, []
        if not is_known:
            here = model.prior_of(phi, context).functions
        update = (
            Update(factors[0].mT, *factors[1:4]) if factors else here.update(observed, precision)
        )
        for rows in chunks:
            there, values = model.prior_of(phi, rows, context)
            if model.n_noise_factors:
                known = context, observed, here.without_nugget(precision)
                shared = SharedNoise.of(model, there, rows, *known)
                mean, variance, between = shared.moments(*here.posterior_by_row(update, there))
                variance = variance if there.nugget is None else variance + there.nugget
                values = values | {"noise": values["noise"].hypot(shared.stddev)}
            else:
                source = there.moved_to(factors[4:]) if is_known else here
                mean, variance = source.posterior(update, there)
                between = mean[..., None][..., :0]
            if len(chunks) == 1:  # most values are the same for all points, and stay single
                values = {name: v[(None,) * (mean.dim() - v.dim())] for name, v in values.items()}
                return Moments(mean, variance, values, between)
            values = {name: value.expand_as(mean) for name, value in values.items()}
            parts.append(Moments(mean, variance, values, between))
        return tree_map(lambda *pieces: torch.cat(pieces, 1), *parts)

    entries = _entries(model, context, phis)
    if own[-1]:  # then no square matrix is made, only those between context and query
        entries = min(entries, len(own[0]) * width * chunks[0].mask.shape[1])
    return _over_priors(one, entries, phis, *own)


def for_each_draw(components: Tensor, function: Callable[[int, int, int], Tensor]) -> Tensor:
    """Collect `function(prior, task, count)`, which makes `count` draws, into (S, B, ...)."""
    result = None
    for task, chosen in enumerate(components.T):
        for prior in chosen.unique().tolist():
            rows = chosen == prior
            drawn = function(prior, task, int(rows.sum()))
            if result is None:
                result = drawn.new_empty(*components.shape, *drawn.shape[1:])
            result[rows, task] = drawn
    assert result is not None
    return result


def _over_priors(function: Callable[..., Any], entries: int, phis: Sites, *more: Any) -> Any:
    """`over_rows`; with many matrix `entries`, by a loop that never holds a result twice."""
    if entries <= _ENTRIES_AT_ONCE:
        return over_rows(function, phis, *more)
    count, results = len(next(iter(phis.values()))), None
    for row in range(count):
        found = function(*tree_map(itemgetter(row), (phis, *more)))
        results = results or tree_map(lambda part: part.new_empty(count, *part.shape), found)
        for result, part in zip(tree_leaves(results), tree_leaves(found), strict=True):
            result[row] = part
    return results


def _entries(model: GaussianPrior, context: Batch, phis: Sites) -> int:
    """Those of one covariance matrix for each prior and task."""
    tasks, points = context.mask.shape
    return len(next(iter(phis.values()))) * tasks * (points * model.points_a_row) ** 2


@dataclass(frozen=True, eq=False)
class _Predictive(Mixture):
    """The likelihood, averaged over each component's posterior of the function."""

    adapted: Conditioned
    query: Batch

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return statistic(self._distribution, y)

    @property
    def broadcasts(self) -> bool:
        return self.adapted.model.is_exact  # quadrature uses the first axis itself

    def log_prob(self, y: Tensor) -> Tensor:
        adapted, model = self.adapted, self.adapted.model
        if not model.n_noise_factors:
            return super().log_prob(y)
        mean, variance, values, between = self._moments
        covariance = between + torch.diag_embed(variance + values["noise"].square())
        measured = ~y.isnan()
        possible = self._distribution.support.check(y)  # type: ignore[union-attr]
        y = y.where(measured & possible, model.likelihood.filler)
        warped, log_slope = model.likelihood.from_targets(values, y.expand_as(mean))
        covariance = adapted.scale[..., None, None] * covariance
        joint = joint_log_prob(warped - mean, covariance, measured, adapted.df)
        joint = joint + (log_slope * measured).sum(-1)
        return joint.where((possible | ~measured).all(-1), -math.inf)

    def rough_moments(self) -> tuple[Tensor, Tensor] | None:
        fn: Any = self._distribution
        if not (self.adapted.model.is_exact and isinstance(fn, Warped)):
            return None
        loc, scale = fn.base_dist.loc, fn.base_dist.scale
        lower, upper = fn.transforms[0](torch.stack([loc - scale, loc + scale]))
        return (lower + upper) / 2, ((upper - lower) / 2).square()

    def noise_variance(self) -> Tensor:
        likelihood, (mean, variance, values, _) = self.adapted.model.likelihood, self._moments
        if mean.dim() > self.query.y.dim() + 1:  # classes, whose functions are taken together
            return distributions.variance(self._distribution)
        if "noise" not in values:
            nodes, weights = normal_grid(mean, variance)
            return (weights * distributions.variance(likelihood.unwarped(values, nodes))).sum(0)
        # The task's scale stretches noise and function alike, and to first order so does a warp.
        noise = likelihood.unwarped(values, mean).variance
        return self._distribution.variance * noise / (noise + variance)

    def draw(self, components: Tensor) -> Tensor:
        adapted, model = self.adapted, self.adapted.model
        model.check_size(self.query.mask.shape[1], "A joint draw")

        def several(prior: int, row: int, count: int) -> Tensor:
            context, query = adapted.context.take([row]), self.query.take([row])
            both = context.joined(query).take(0) if model.has_remainder else None
            phi, context, query = adapted.prior(prior), context.take(0), query.take(0)
            here, _ = model.prior_of(phi, context, both)
            there, values = model.prior_of(phi, query, both)
            observed, precision = adapted.observed[prior, row], adapted.precision[prior, row]
            spread = adapted.draw_scales(prior, row, count).sqrt()
            f, spread = here.draw(here.update(observed, precision), there, spread), spread[:, None]
            if model.n_noise_factors:
                known = context, observed, here.without_nugget(precision)
                shared = SharedNoise.of(model, there, query, *known)
                noise = jittered_root(shared.covariance) @ torch.randn_like(f)[..., None]
                f = shared.mean_given(f) + spread * noise[..., 0]
            if there.nugget is not None:
                f = f + spread * there.nugget.sqrt() * torch.randn_like(f)
            if model.has_task_scale:
                values = values | {"noise": values["noise"] * spread}
            values = {name: value.expand_as(f) for name, value in values.items()}
            return model.likelihood.distribution(values, f).sample()

        return for_each_draw(components, several)

    @cached_property
    def _moments(self) -> Moments:
        return self.adapted.moments(self.query)

    @cached_property
    def _distribution(self) -> Distribution:
        adapted, model = self.adapted, self.adapted.model
        likelihood, (mean, variance, values, _) = model.likelihood, self._moments
        if not model.is_exact:
            variance = adapted.scale[:, :, None] * variance
            return likelihood.to_targets(values, compound(likelihood, values, mean, variance))
        scale = (adapted.scale[:, :, None] * (variance + model.noise_scale(values).square())).sqrt()
        if adapted.df is None:
            return likelihood.to_targets(values, dist.Normal(mean, scale))
        df = adapted.df
        if df.shape[1] > 1 and df.is_cpu and (df == df[:, :1]).all():  # as for tasks of one size
            df = df[:, :1]
        return likelihood.to_targets(values, dist.StudentT(df[:, :, None], mean, scale))


class FunctionValues(Hypotheses):
    """A hypothesis fixes f at the context only; elsewhere the prior fills it in."""

    model: GaussianPrior

    def predict(self, adapted: Sampled, query: Batch) -> Mixture:
        model, context = self.model, adapted.context

        def one(phi: Sites, z: Tensor, task: Batch) -> tuple[Tensor, Tensor, Tensor]:
            run = RunAt(z)
            f = run.call(model.prior, phi, task.x, task.covariates, **task.extras).f
            process = model.prior_of(phi, task, static=True).functions.process
            variance = model.layout.outward(process.variance)
            precision = task.mask.reshape(-1, *[1] * len(model.latent_shape)) / jitter(variance)
            ones = torch.ones_like(model.layout.total(f))
            return f, precision, 1 / run.values.get("precision", ones)

        count = adapted.z.shape[2]
        phis = {name: value.repeat_interleave(count, 0) for name, value in adapted.phis.items()}
        z = adapted.z.transpose(1, 2).flatten(0, 1)
        known = self.over(lambda phi, rows: self.over(partial(one, phi), rows, context), phis, z)
        conditioned = Conditioned(model, phis, context, z.new_zeros(*z.shape[:2], 1), *known)
        return conditioned.predict(query)
