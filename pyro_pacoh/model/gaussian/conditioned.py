"""Tasks whose Gibbs posterior is the Gaussian prior, conditioned on Gaussian observations of f."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves, tree_map

from ...errors import InputError
from ...likelihoods.compound import compound
from ...likelihoods.quadrature import normal_grid
from ...likelihoods.warps import Warped
from ...parts import Tree
from ...runtime import distributions
from ...runtime.batching import Randomness, over_rows
from ...runtime.tracing import Sites
from ...tasks import Batch
from ..predictive import Adapted, Mixture, Statistic
from .common import Common
from .processes import MOST_POINTS_UNFILTERED, Update, jittered_root
from .program import MOST_POINTS, GaussianProgram, TaskPrior
from .shared_noise import SharedNoise, joint_log_prob

# The matrix entries worked on at once. Beyond it, priors and query points take turns.
_ENTRIES_AT_ONCE = 2**22
_ENTRIES_TO_KEEP = 2**26  # 12 priors of 2,300 points
_ROWS_FOR_A_FILTER = 32  # it takes about as much memory as so many rows of the matrix


class Observed(NamedTuple):
    """Values of f and their precisions, each (B, M, *latent_shape).

    Attributes:
        noise: L equally likely values of ε for each task's noise level, (B, L, *groups).
    """

    y: Tensor
    precision: Tensor
    noise: Tensor | None = None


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
        observed, precision, noise: those of `Observed`, after an axis for the priors.
        df, scale: (K, B, *groups). A task's s is scale·df/χ²(df), or `scale` if df is None.
        factors: if they are of moderate size, the first four tensors of each prior's `Update` and
            then its `Process.known`. The root is transposed, which is how LAPACK lays it out.
    """

    program: GaussianProgram
    observed: Tensor
    precision: Tensor
    scale: Tensor
    df: Tensor | None = None
    noise: Tensor | None = None
    factors: tuple[Tensor, ...] = ()

    @classmethod
    def of(
        cls,
        program: GaussianProgram,
        phis: Sites,
        context: Batch,
        power: Tensor,
        observe: Callable[[TaskPrior], Observed],
    ) -> "Conditioned":
        """Condition each prior on what `observe` makes of the context."""
        program.check_size(context.mask.shape[1], "A context")
        structure, entries = program.structure, _entries(program, context, phis)
        room = _ENTRIES_TO_KEEP if len(power) == 1 else _ENTRIES_AT_ONCE
        keeps = math.prod(structure.layout.groups) * entries <= room and not (
            structure.has_noise_level or structure.shares_noise or program.continues_context
        )

        def one(phi: Sites) -> tuple[Sites, tuple[Tensor, ...]]:
            prior = program.read(phi, context)
            (y, precision, noise), total = observe(prior), structure.layout.total
            found = {"observed": y, "precision": precision, "scale": total(precision) * 0 + 1}
            found["misfit"] = (precision * (y - prior.functions.mean)).flatten(1).sum(-1)
            if keeps or prior.df is not None:
                update = prior.functions.update(y, precision)
            if prior.df is not None:
                found["df"] = prior.df + total(context.powers(power))
                found["scale"] = (prior.df + update.quadratic) / found["df"]
            if noise is not None:
                found["noise"] = noise
            known = prior.functions.process.known
            return found, (update.root.mT, *update[1:4], *known) if keeps else ()

        with torch.no_grad():
            found, factors = _over_priors(program, one, entries, phis)
        count = found["noise"].shape[2] if "noise" in found else 1
        is_finite = found.pop("misfit").isfinite()[..., None].expand(-1, -1, count)
        log_weights = power.new_full(is_finite.shape, -math.log(count)).where(is_finite, math.nan)
        return cls(program.model, phis, context, log_weights, program, factors=factors, **found)

    def select(self, rows: Tensor) -> "Conditioned":
        return super().select(rows).without_factors()

    @property
    def bytes_of_factors(self) -> int:
        return sum(factor.nbytes for factor in self.factors)

    def without_factors(self) -> "Conditioned":
        return replace(self, factors=())

    def predict(self, query: Batch) -> Mixture:
        self.model.hypotheses.check_query(self.context, query)
        return _Predictive(self, query)

    def widened(self, factor: float) -> "Conditioned":
        return replace(self, scale=self.scale * factor**2)

    def moments(self, query: Batch) -> Moments:
        """The function's marginal moments at the query points, each (K·L, B, Q, *latent_shape)."""
        program, context, levels = self.program, self.context, self.log_weights.shape[-1]
        width = max(64, context.mask.shape[1]) * len(context.mask) * levels
        width *= program.structure.layout.points_a_row**2
        step, count = max(1, _ENTRIES_AT_ONCE // (8 * width)), query.mask.shape[1]
        chunks = [query]
        if count > step and not program.continues_context:
            chunks = [query.take(points=slice(at, at + step)) for at in range(0, count, step)]
        entries = _entries(program, context, self.phis) * levels
        if program.continues_context:
            entries = _entries(program, context.joined(query), self.phis)
        elif self.factors:  # then no square matrix is made, only those between context and query
            entries = min(entries, len(self.scale) * width * chunks[0].mask.shape[1])

        def one(phi: Sites, own: Sites, factors: tuple[Tensor, ...]) -> Moments:
            return _moments(program, phi, context, chunks, Observed(**own), factors)

        own = {"y": self.observed, "precision": self.precision}
        own |= {} if self.noise is None else {"noise": self.noise}
        found = _over_priors(program, one, entries, self.phis, own, self.factors)
        if self.noise is not None:
            found = tree_map(lambda p: p.expand(-1, levels, *p.shape[2:]).flatten(0, 1), found)
        return tree_map(lambda part: part.to(query.y.dtype), found)

    def _check_can_draw(self) -> None:
        points = self.context.mask.shape[1] * self.program.structure.layout.points_a_row
        if self.program.structure.has_remainder and points > MOST_POINTS:
            raise InputError(
                f"With gaps, pooled levels or linked targets a task has a parameter for each of "
                f"its {points:,} values, and at most {MOST_POINTS:,} can be drawn. Take a subset "
                "of the context, or use predict, which has no such limit."
            )

    def draw_under_each_prior(self) -> Tensor:
        """All priors in one batch, where `draw` would take them in turn."""
        self._check_can_draw()
        program, context, s = self.program, self.context, self.scale
        if self.df is not None:
            s = s / dist.Gamma(self.df / 2, self.df / 2).sample()
        own = {"y": self.observed, "precision": self.precision}
        if self.noise is not None:
            priors, tasks, levels = self.log_weights.shape
            chosen = torch.arange(priors)[:, None], torch.arange(tasks)
            own["noise"] = self.noise[*chosen, torch.randint(levels, (priors, tasks))]

        def one(phi: Sites, own: Sites, s: Tensor) -> Tensor:
            standard = draw_standardised(program.read(phi, context), Observed(**own), s[None])
            return program.unconstrained(phi, standard.transpose(0, 1), context)[:, 0]

        return self.model.hypotheses.independently(one, self.phis, own, s)

    def draw(self, components: Tensor) -> Tensor:
        self._check_can_draw()
        program = self.program
        read = lru_cache(1)(lambda index: program.read(self.prior(index), self.context))

        def several(index: int, level: int, count: int) -> Tensor:
            prior = read(index)
            observed, s = self.observations(index, level), self.draw_scales(index, count)
            standard = draw_standardised(prior, observed, s).transpose(0, 1)
            return program.unconstrained(self.prior(index), standard, self.context).transpose(0, 1)

        return self.by_component(components, several)

    def by_component(self, components: Tensor, draw: Callable[[int, int, int], Tensor]) -> Tensor:
        """The (S, B) chosen, from `draw(prior, noise level, count)`, which draws for all tasks."""
        result = None
        for component in components.unique().tolist():
            chosen = components == component
            places, tasks = (chosen.cumsum(0) - 1)[chosen], chosen.nonzero()[:, 1]
            index, level = divmod(component, self.log_weights.shape[-1])
            drawn = draw(index, level, int(places.max()) + 1)
            if result is None:
                result = drawn.new_empty(*components.shape, *drawn.shape[2:])
            result[chosen] = drawn[places, tasks]
        assert result is not None
        return result

    def prior(self, index: int) -> Sites:
        """One of the K priors."""
        return {name: value[index] for name, value in self.phis.items()}

    def observations(self, index: int, level: int) -> Observed:
        """Those under one prior, with one noise level, (B, *groups), if there are any."""
        noise = None if self.noise is None else self.noise[index, :, level]
        return Observed(self.observed[index], self.precision[index], noise)

    def draw_scales(self, index: int | Tensor, count: int) -> Tensor:
        """Draws of each task's s under one prior, (count, B, *groups), or under several."""
        s = self.scale[index].expand(count, *self.scale[index].shape)
        if self.df is None:
            return s
        half = self.df[index] / 2
        return s / dist.Gamma(half, half).sample((count,))


def draw_standardised(prior: TaskPrior, observed: Observed, s: Tensor, **options: Any) -> Tensor:
    """Posterior draws of ε, (S, B, D), for draws of s, (S, B, *groups), and one noise level."""
    coordinates, inward = prior.coordinates, prior.functions.layout.inward
    precision = observed.precision / _noise_variance(prior, observed.noise)
    whole = prior.functions.factored()
    u = whole.draw_weights(inward(observed.y), inward(precision), None, s.sqrt(), **options)
    standard = with_linear_entries(prior, u if prior.df is None else u / s.sqrt()[..., None])
    if prior.df is not None:
        standard[..., coordinates.scale] = -s.log().reshape(*s.shape[:2], -1)
    if observed.noise is not None:
        standard[..., coordinates.noise] = observed.noise.reshape(s.shape[1], -1)
    return standard


def with_linear_entries(prior: TaskPrior, u: Tensor) -> Tensor:
    """ε, (S, B, D), from u of `Functions.factored`. Other entries are drawn from the prior."""
    columns = prior.coordinates.columns[..., : u.shape[-1]].flatten().to(u.device)
    free = torch.randn(*u.shape[:2], prior.coordinates.size).to(u)
    return free.index_copy(-1, columns, u.flatten(2))


def _noise_variance(prior: TaskPrior, standard: Tensor | None) -> Any:
    """The factor of the noise's variance at these noise levels, broadcastable against f."""
    if prior.noise is None or standard is None:
        return 1.0
    return prior.functions.layout.at_rows(prior.noise.variance(standard))


def _moments(
    program: GaussianProgram,
    phi: Sites,
    context: Batch,
    chunks: list[Batch],
    observed: Observed,
    factors: tuple[Tensor, ...],
) -> Moments:
    """Those under one prior, (B, Q, ...), after an axis for any noise levels."""
    (y, precision, noise), parts = observed, []
    if factors:
        there = program.read(phi, chunks[0], context)
        source = there.functions.process.moved_to(factors[4:])
        update = Update(factors[0].mT, *factors[1:4])
    else:
        here, there = program.pair(phi, context, chunks[0])
        level = _noise_variance(here, None if noise is None else noise.transpose(0, 1))
        precision = precision / level
        source, update = here.functions.process, here.functions.update(y, precision)
    for rows in chunks:
        there = there if rows is chunks[0] else program.read(phi, rows, context)
        functions, values = there.functions, there.values
        if program.structure.shares_noise:
            known = context, y, here.functions.without_nugget(precision)
            shared = SharedNoise.of(functions, rows, *known)
            mean, variance, between = shared.moments(*functions.posterior_by_row(source, update))
            variance = variance if functions.nugget is None else variance + functions.nugget
            values = values | {"noise": values["noise"].hypot(shared.stddev)}
        else:
            mean, variance = functions.posterior(source, update)
            between = mean[..., None][..., :0]
        if noise is not None:
            values = values | {"noise": values["noise"] * level.sqrt()}
        if len(chunks) == 1:  # most values are the same for all points, and stay single
            values = {name: v[(None,) * (mean.dim() - v.dim())] for name, v in values.items()}
            return Moments(mean, variance, values, between)
        values = {name: value.expand_as(mean) for name, value in values.items()}
        parts.append(Moments(mean, variance, values, between))
    return tree_map(lambda *pieces: torch.cat(pieces, 1 + (noise is not None)), *parts)


def _earlier_equals(values: Tensor) -> Tensor:
    """For each entry of a matrix, how many above it in its column are equal to it."""
    ascending, order = values.T.contiguous().sort(stable=True)
    counts = torch.arange(len(values)).to(order) - torch.searchsorted(ascending, ascending)
    return torch.empty_like(order).scatter_(1, order, counts).T


def _over_priors(
    program: GaussianProgram,
    function: Callable[..., Any],
    entries: int,
    phis: Sites,
    *more: Any,
    randomness: Randomness = "same",
) -> Any:
    """`over_rows`; with many matrix `entries`, by a loop that never holds a result twice."""
    if entries <= _ENTRIES_AT_ONCE and not program.model.data.schema.image_shape:
        vectorize = program.model.hypotheses.can_vectorize
        return over_rows(function, phis, *more, vectorize=vectorize, randomness=randomness)
    count, results = len(next(iter(phis.values()))), None
    for row in range(count):
        found = function(*tree_map(itemgetter(row), (phis, *more)))
        results = results or tree_map(lambda part: part.new_empty(count, *part.shape), found)
        for result, part in zip(tree_leaves(results), tree_leaves(found), strict=True):
            result[row] = part
    return results


def _entries(program: GaussianProgram, rows: Batch, phis: Sites) -> int:
    """Those of one covariance matrix for each prior and task."""
    tasks, points = rows.mask.shape
    side = points * program.structure.layout.points_a_row
    width = (
        _ROWS_FOR_A_FILTER
        if program.structure.is_filtered and side > MOST_POINTS_UNFILTERED
        else side
    )
    return len(next(iter(phis.values()))) * tasks * side * width


@dataclass(frozen=True, eq=False)
class _Predictive(Mixture):
    """The likelihood, averaged over each component's posterior of the function."""

    adapted: Conditioned
    query: Batch
    common: Common | None = None

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return statistic(self._distribution, y)

    @property
    def broadcasts(self) -> bool:
        return self.adapted.program.structure.is_conjugate  # quadrature uses the first axis itself

    def log_prob(self, y: Tensor) -> Tensor:
        structure = self.adapted.program.structure
        if not structure.shares_noise:
            return super().log_prob(y)
        (mean, variance, values, between), (scale, df) = self._moments, self._scale
        covariance = between + torch.diag_embed(variance + values["noise"].square())
        measured = ~y.isnan()
        possible = self._distribution.support.check(y)  # type: ignore[union-attr]
        y = y.where(measured & possible, structure.likelihood.filler)
        warped, log_slope = structure.likelihood.from_targets(values, y.expand_as(mean))
        joint = joint_log_prob(warped - mean, scale[..., None, None] * covariance, measured, df)
        joint = joint + (log_slope * measured).sum(-1)
        return joint.where((possible | ~measured).all(-1), -math.inf)

    def rough_moments(self) -> tuple[Tensor, Tensor] | None:
        fn: Any = self._distribution
        if not (self.adapted.program.structure.is_conjugate and isinstance(fn, Warped)):
            return None
        loc, scale = fn.base_dist.loc, fn.base_dist.scale
        lower, upper = fn.transforms[0](torch.stack([loc - scale, loc + scale]))
        return (lower + upper) / 2, ((upper - lower) / 2).square()

    def noise_variance(self) -> Tensor:
        likelihood, (mean, variance, values, _) = self._likelihood, self._moments
        if mean.dim() > self.query.y.dim() + 1:  # classes, whose functions are taken together
            return distributions.variance(self._distribution)
        if "noise" not in values:
            nodes, weights = normal_grid(mean, variance)
            return (weights * distributions.variance(likelihood.unwarped(values, nodes))).sum(0)
        # The task's scale stretches noise and function alike, and to first order so does a warp.
        noise = distributions.variance(likelihood.unwarped(values, mean))
        return distributions.variance(self._distribution) * noise / (noise + variance)

    def sharing(self, common: Common) -> "_Predictive":
        return replace(self, common=common)

    def draw(self, components: Tensor) -> Tensor:
        return self._given_a_function(components).sample().to(self.query.y.dtype)

    def draw_means(self, components: Tensor) -> Tensor:
        return distributions.mean(self._given_a_function(components)).to(self.query.y.dtype)

    def _given_a_function(self, components: Tensor) -> Distribution:
        """The likelihood at a draw of f from each of the (S, B) components, all in one run."""
        adapted, query, program = self.adapted, self.query, self.adapted.program
        context, common = adapted.context, self.common
        rows = context.joined(query)
        program.check_size(query.mask.shape[1], "A joint draw")
        used, slots = components.unique(return_inverse=True)
        index, level = used // adapted.log_weights.shape[-1], used % adapted.log_weights.shape[-1]
        at = slots, _earlier_equals(slots), torch.arange(slots.shape[1], device=slots.device)
        count = int(at[1].max()) + 1
        own = {"y": adapted.observed[index], "precision": adapted.precision[index]}
        own["spread"] = adapted.draw_scales(index, count).sqrt().transpose(0, 1)
        if adapted.noise is not None:
            own["noise"] = adapted.noise[index, :, level]
        if common:
            own["draws"] = slots.new_zeros(len(used), count, slots.shape[1])
            own["draws"][at] = torch.arange(len(slots), device=slots.device)[:, None]

        def one(phi: Sites, own: Sites) -> tuple[Tensor, Tree]:
            here, there = program.pair(phi, context, query, True)
            functions, values, spread = there.functions, there.values, own["spread"]
            variance = _noise_variance(here, own.get("noise"))
            observed = own["y"], own["precision"] / variance
            if common:
                chosen = common._replace(noise=common.noise[own["draws"]])
                f = chosen.draw(program, phi, rows, here.functions, observed, spread)
            else:
                f = here.functions.draw(*observed, functions, spread)
            spread = functions.layout.at_rows(spread)
            if program.structure.shares_noise:
                known = context, own["y"], here.functions.without_nugget(own["precision"])
                shared = SharedNoise.of(functions, query, *known)
                errors = jittered_root(shared.covariance) @ torch.randn_like(f)[..., None]
                f = shared.mean_given(f) + spread * errors[..., 0]
            if functions.nugget is not None:
                f = f + spread * functions.nugget.sqrt() * torch.randn_like(f)
            if program.structure.is_conjugate:
                values = values | {"noise": values["noise"] * spread * variance**0.5}
            return f, {name: value.expand_as(f) for name, value in values.items()}

        phis = {name: value[index] for name, value in adapted.phis.items()}
        entries = _entries(program, rows, phis) + len(used) * count * query.y.numel()
        found = _over_priors(program, one, entries, phis, own, randomness="different")
        f, values = tree_map(itemgetter(at), found)
        return self._likelihood.distribution(values, f)

    @property
    def _likelihood(self) -> Any:
        return self.adapted.program.structure.likelihood

    @cached_property
    def _moments(self) -> Moments:
        return self.adapted.moments(self.query)

    @cached_property
    def _scale(self) -> tuple[Tensor, Tensor | None]:
        """Each component's `scale` and `df`, (K·L, B, *groups)."""
        adapted, dtype = self.adapted, self.query.y.dtype
        scale = adapted.scale.repeat_interleave(adapted.log_weights.shape[-1], 0).to(dtype)
        return scale, None if adapted.df is None else adapted.df.to(dtype)

    @cached_property
    def _distribution(self) -> Distribution:
        likelihood, (mean, variance, values, _) = self._likelihood, self._moments
        scale, df = self._scale
        if not self.adapted.program.structure.is_conjugate:
            variance = scale[:, :, None] * variance
            return likelihood.to_targets(values, compound(likelihood, values, mean, variance))
        noise = likelihood.unwarped(values, mean).variance
        stddev = (scale[:, :, None] * (variance + noise)).sqrt()
        if df is None:
            return likelihood.to_targets(values, dist.Normal(mean, stddev))
        if df.shape[1] > 1 and df.is_cpu and (df == df[:, :1]).all():  # as for tasks of one size
            df = df[:, :1]
        return likelihood.to_targets(values, dist.StudentT(df[:, :, None], mean, stddev))
