"""The arithmetic of one weighted mixture over members, their priors and their hypotheses.

It works on a padded batch of (B, Q) points, in the data's units and in double precision.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, cast

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, constraints

from ..likelihoods.inflated import WithAtoms
from ..likelihoods.tails import log_tail
from ..model.data import DataSpec
from ..model.gaussian.common import Common
from ..model.predictive import Mixture
from ..runtime import distributions
from ..runtime.isolation import seeded
from ..tasks import Batch
from .quantiles import Quantiles
from .support import Support

# For a Monte Carlo estimate of a mean or a CDF that the likelihood's distribution lacks.
_DRAWS = 4000
_ENTRIES_AT_ONCE = 2**17
_NO_FORMULA = (NotImplementedError, RuntimeError)  # torch has none, or none that vmap can take
_NEGLIGIBLE = 1e-6
_NO_LIMITS = (-math.inf, math.inf)
# Moments from the CDF take so many values on each side, out to so many standard deviations.
_NODES, _REACH = 24, 300.0
_NARROW = 3.0  # a standard deviation for which `_NODES` whole numbers hold all the probability
_THIN_CELL = 1e-3  # as a step in the log CDF; below it the density is the more accurate


@dataclass(frozen=True, eq=False)
class Components:
    """One member's share of a mixture: L hypotheses under each of K priors.

    Attributes:
        log_weights: (K, L, B), which sum to the member's weight.
        whole: see `Support`.
        landmarks: gives those of what the tasks of all batches have in `Common`, if anything.
    """

    mixture: Mixture
    data: DataSpec
    log_weights: Tensor
    whole: bool = False
    landmarks: Callable[[], Batch | None] = lambda: None

    @cached_property
    def kind(self) -> str:
        """What the member itself predicts; see `Prediction.kind`."""
        seen = self._distributions
        if isinstance(seen[0], dist.Delta):
            return "point"
        if all(isinstance(fn, Bernoulli | Categorical) for fn in seen):
            return "classes"
        is_discrete = all(distributions.support(fn).is_discrete for fn in seen)
        return "counts" if is_discrete else "continuous"

    @property
    def is_rounded(self) -> bool:
        return self.whole and self.kind == "continuous"

    @cached_property
    def atoms(self) -> tuple[float, ...]:
        """The values at which a continuous distribution has a probability, and no density."""
        support = distributions.support(self._distributions[0])
        return support.atoms if isinstance(support, WithAtoms) else ()

    @property
    def limits(self) -> Tensor:
        """The ends of the support, (2, *y_shape), where they are the same for all rows."""
        support = distributions.support(self._distributions[0])
        support = constraints.unit_interval if support is constraints.boolean else support
        ends = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
        ends = [e if isinstance(e, Real) else i for e, i in zip(ends, _NO_LIMITS, strict=True)]
        return torch.stack([self.in_data_units(torch.tensor(end)) for end in ends])

    @cached_property
    def _distributions(self) -> list[Distribution]:
        """Those of the components, for their types and supports alone."""
        seen = []

        def note(fn: Distribution, y: Any) -> Tensor:
            seen.append(fn)
            return torch.zeros(distributions.shape(fn))

        self.mixture.apply(note)
        return seen

    # Each of these is (K·L, B, Q, ...). Moments are those before any rounding.

    @cached_property
    def means(self) -> Tensor:
        return self.in_data_units(self.mixture.apply(lambda fn, y: distributions.mean(fn)))

    def variances(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The whole variance and that of the noise, in squares of `unit`."""
        whole = self.mixture.apply(lambda fn, y: distributions.variance(fn))
        noise = self.mixture.noise_variance()
        return self.in_squares_of(unit, whole), self.in_squares_of(unit, noise)

    def probabilities(self) -> Tensor:
        return _double(self.mixture.apply(lambda fn, y: distributions.probabilities(fn)))

    def cdfs(self, ys: Tensor) -> Tensor:
        """The CDF at several values for each point, along a last axis."""
        ys = self._in_model_units((ys.floor() + 0.5 if self.is_rounded else ys).movedim(-1, 0))
        if not self.mixture.broadcasts:
            return _double(torch.stack([self.mixture.apply(distributions.cdf, y) for y in ys], -1))
        found = self.mixture.apply(distributions.cdf, ys[:, None].contiguous())
        return _double(found.movedim(0, -1))

    def log_densities(self, y: Tensor) -> Tensor:
        """Joint over a point's targets, of which NaNs are left out."""
        if not self.is_rounded:
            own = self._in_model_units(y)
            has_density = ~(y.isnan() | torch.isin(own, torch.tensor(self.atoms).to(own)).cpu())
            log_units = has_density * self.data.scaling.y_scale.log()
            return _double(self.mixture.log_prob(own)) - _over_targets(log_units, 2)
        known = y.nan_to_num(0.0)
        terms = self._log_cells(known).where(known == known.round(), -math.inf)
        return _over_targets(terms.where(~y.isnan(), 0.0), 3)

    def log_tails(self, y: Tensor, above: bool) -> Tensor:
        """ln P(Y > y) or ln P(Y ≤ y), for each target."""
        own = self._in_model_units(y.floor() + 0.5 if self.is_rounded else y)
        return _double(self.mixture.apply(partial(_log_tail, above=above), own))

    def _log_cells(self, y: Tensor) -> Tensor:
        """ln P(Y = y) after rounding, as a difference within the nearer tail."""
        below, above = ([self.log_tails(at, side) for at in (y - 1, y)] for side in (False, True))
        is_low = below[1] < above[0]
        outer, inner = below[1].where(is_low, above[0]), below[0].where(is_low, above[1])
        density = self.mixture.apply(distributions.log_prob, self._in_model_units(y))
        density = _double(density) - self.data.scaling.y_scale.log()
        step = outer - inner
        return (outer + (-(-step).expm1()).log()).where(step > _THIN_CELL, density)

    def choose(self, priors: Tensor) -> Tensor:
        """A random component under each of the (S, B) priors."""
        count, size, tasks = self.log_weights.shape
        if size == 1:
            return priors
        # Each prior's hypotheses share out one unit of a rising scale.
        shares = self.log_weights.softmax(1).nan_to_num(1 / size).cumsum(1)
        scale = (torch.arange(count)[:, None, None] + shares).flatten(0, 1).T.contiguous()
        places = priors.T + torch.rand(tasks, len(priors), dtype=torch.float64)
        chosen = torch.searchsorted(scale, places.contiguous(), right=True).T
        return chosen.clamp(priors * size, priors * size + size - 1)

    def draw(self, components: Tensor, noise: bool = True) -> Tensor:
        """A joint draw, (S, B, Q, ...), from each of the (S, B) components."""
        draw = self.mixture.draw if noise else self.mixture.draw_means
        drawn = self.in_data_units(draw(components.to(self.data.device)))
        return drawn.round() if self.is_rounded and noise else drawn

    def sharing(self, seed: int, needed: Tensor) -> "Components":
        """With the noise of the `needed` draws, which is the same in all batches of one seed."""
        if (landmarks := self.landmarks()) is None:
            return self
        noise = np.random.default_rng([seed, 1]).normal(size=(len(needed), landmarks.x.shape[1]))
        common = Common(landmarks, torch.from_numpy(noise)[needed].to(**self.data.like))
        return replace(self, mixture=self.mixture.sharing(common))

    def total(self, values: Tensor) -> Tensor:
        """The weighted sum of one value a component."""
        weights, all_count = self._weights
        weights = weights.view(*weights.shape, *[1] * (values.dim() - 2))
        terms = weights * values
        return (terms if all_count else terms.where(weights != 0, 0)).sum(0)

    def log_total(self, log_values: Tensor) -> Tensor:
        log_weights = self.log_weights.flatten(0, 1)[..., None]
        return (log_values + log_weights).where(log_weights > -math.inf, -math.inf).logsumexp(0)

    @cached_property
    def _weights(self) -> tuple[Tensor, bool]:
        weights = self.log_weights.flatten(0, 1).exp()
        return weights, bool(weights.all())

    def in_data_units(self, values: Tensor) -> Tensor:
        return self.data.scaling.y_shift + self.data.scaling.y_scale * _double(values)

    def in_squares_of(self, unit: Tensor, variances: Tensor) -> Tensor:
        return (self.data.scaling.y_scale / unit).square() * _double(variances)

    def _in_model_units(self, y: Tensor) -> Tensor:
        scaling = self.data.scaling
        return ((y - scaling.y_shift) / scaling.y_scale).to(**self.data.like)


@dataclass(frozen=True, eq=False)
class BatchMixture:
    """The components of all members at (B, Q) points.

    Attributes:
        mask: (B, Q), true at real points.
        rows: the place of each real point in the whole prediction.
        bounds: (2, B, 1, *y_shape), or None.
        censored: (B, Q), −1 or 1 where a target is only a limit; None if none can be.
    """

    members: Sequence[Components]
    mask: Tensor
    rows: np.ndarray
    support: Support = field(default_factory=Support)
    bounds: Tensor | None = None
    censored: Tensor | None = None

    def padded(self, values: Tensor) -> Tensor:
        """This batch's share of values for all points, with the axes (B, Q, ...)."""
        places = self.mask.flatten().cumsum(0).view_as(self.mask) - 1
        return values[torch.from_numpy(self.rows)][places]

    @property
    def kind(self) -> str:
        """See `Prediction.kind`."""
        return "counts" if self.members[0].is_rounded else self.members[0].kind

    @cached_property
    def atoms(self) -> tuple[float, ...]:
        """The values at which a continuous member has a probability, and no density."""
        members = (each for each in self.members if not each.is_rounded)
        return tuple(sorted({atom for each in members for atom in each.atoms}))

    @property
    def limits(self) -> Tensor:
        """The least and the greatest that a target can be, (B, Q, *y_shape, 2)."""
        lower, upper = torch.stack([member.limits for member in self.members], -1)
        ends = lower.amin(-1), upper.amax(-1)
        shape = (*self.mask.shape, *self.members[0].data.schema.y_shape)
        found = torch.stack([end.expand(shape) for end in ends])
        return (found if self.bounds is None else found.clamp(*self.bounds)).movedim(0, -1)

    @cached_property
    def mean(self) -> Tensor:
        mean = self._free_mean if self._moved is None else self._moved[0]
        return mean if self.bounds is None else mean.clamp(*self.bounds)

    @cached_property
    def stddevs(self) -> tuple[Tensor, Tensor]:
        """That of the noise, and that of the function."""
        noise, function = self._free_variances
        if self._moved is not None:
            _, variance, is_moved = self._moved
            share = (noise / (noise + function)).nan_to_num(1.0)
            noise = (share * variance).where(is_moved, noise)
            function = ((1 - share) * variance).where(is_moved, function)
        return self._unit * noise.sqrt(), self._unit * function.sqrt()

    def probabilities(self) -> Tensor:
        return self._average(Components.probabilities)

    def cdfs(self, ys: Tensor) -> Tensor:
        """The CDF at several values for each point, along a last axis."""
        found = self._free_cdfs(ys)
        if self.bounds is None:
            return found
        lower, upper = self.bounds[..., None]
        return found.where(ys >= lower, 0.0).where(ys < upper, 1.0)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density; the log probability of an atom, of a bound or of a censored tail."""
        side, limit = torch.zeros_like(y), y.nan_to_num(0.0)
        is_outside = torch.zeros_like(y, dtype=torch.bool)
        if self.censored is not None:
            side = self.censored.cpu().to(y).view_as(y).where(~y.isnan(), 0.0)
        if self.bounds is not None and self.support.bounds_density:
            (lower, upper), is_exact = self.bounds, side == 0
            is_outside = is_exact & ((y < lower) | (y > upper))
            is_top = is_exact & (y == upper)
            side = side + 1.0 * is_top - 1.0 * (is_exact & (y == lower))
            limit = just_below(limit, self.kind != "continuous").where(is_top, limit)
        sides = side[side != 0].unique().tolist()

        def log_terms(member: Components) -> Tensor:
            terms = member.log_densities(y.where(side == 0, math.nan))
            for each in sides:
                tails = member.log_tails(limit, each > 0).where(side == each, 0.0)
                terms = terms + _over_targets(tails, 3)
            return member.log_total(terms)

        try:
            found = torch.stack([log_terms(each) for each in self.members]).logsumexp(0)
        except _NO_FORMULA:
            if not sides:
                raise
            below = self._free_cdfs(limit[..., None])[..., 0]
            tails = _over_targets(below.where(side < 0, 1 - below).log().where(side != 0, 0.0), 2)
            sides = []
            found = tails + torch.stack([log_terms(each) for each in self.members]).logsumexp(0)
        return found.where(_over_targets(is_outside, 2) == 0, -math.inf)

    def quantiles(self, levels: np.ndarray) -> Tensor:
        """Those of several levels, along a last axis."""
        origin, unit = (each[..., None] for each in self._search_units)
        found = origin + unit * torch.from_numpy(self._search(levels))
        return found if self.bounds is None else found.clamp(*self.bounds[..., None])

    def sample(self, count: int, shared_seed: int, noise: bool = True) -> Tensor:
        """Joint draws, (count, B, Q, ...). See `choose_priors` for the seed."""
        drawn = self._free_draws(count, shared_seed, noise=noise)[0]
        return drawn if self.bounds is None else drawn.clamp(*self.bounds)

    def choose_priors(self, count: int, shared_seed: int) -> Tensor:
        """For each draw and task, (count, B), one of all members' priors.

        By the Gumbel-max trick, with the same noise for all tasks and for all batches of one
        seed. So tasks that weigh the priors alike get the same prior, and the others as often as
        their own weights allow.
        """
        log_weights = torch.cat([each.log_weights.logsumexp(1) for each in self.members])
        noise = np.random.default_rng(shared_seed).gumbel(size=(count, len(log_weights)))
        distinct, places = np.unique(log_weights.numpy().round(9), axis=1, return_inverse=True)
        chosen = np.stack([(noise + each).argmax(1) for each in distinct.T], 1)
        return torch.from_numpy(chosen[:, places.ravel()])

    # The mixture before its probability moves onto the bounds.

    @cached_property
    def _free_mean(self) -> Tensor:
        try:
            return self._average(lambda member: member.means)
        except _NO_FORMULA:
            return self._pairs.mean((0, 1))

    @cached_property
    def _free_variances(self) -> tuple[Tensor, Tensor]:
        """Those of the noise and of the function, in squares of `_unit`."""
        unit = self._unit
        try:
            between = self._average(lambda m: ((m.means - self._free_mean) / unit).square())
            within, noise = self._average(
                lambda member: torch.stack(torch.broadcast_tensors(*member.variances(unit)), -1)
            ).unbind(-1)
        except _NO_FORMULA:
            pairs = (self._pairs - self._free_mean) / unit
            noise = pairs.var(0).mean(0)
            return noise, (pairs.var((0, 1)) - noise).clamp(min=0)
        function = between + (within - noise).nan_to_num(0.0).clamp(min=0)  # ∞ − ∞ is noise
        for member in self.members:
            if member.is_rounded:  # Sheppard's correction
                noise = noise + member.total(torch.ones_like(member.means)) / (12 * unit.square())
        return noise, function

    def _free_cdfs(self, ys: Tensor) -> Tensor:
        count = sum(member.log_weights[..., 0].numel() for member in self.members)
        step = max(1, _ENTRIES_AT_ONCE * ys.shape[-1] // (count * ys.numel()))
        try:
            parts = ys.split(step, -1)
            return torch.cat([self._average(partial(Components.cdfs, ys=y)) for y in parts], -1)
        except _NO_FORMULA:
            return torch.stack([(self._pairs <= y).to(y).mean((0, 1)) for y in ys.unbind(-1)], -1)

    def _free_draws(self, count: int, seed: int, repeats: int = 1, noise: bool = True) -> Tensor:
        """(repeats, S, B, Q, ...), whose repeats share their component."""
        priors, result, start = self.choose_priors(count, seed), None, 0
        for member in self.members:
            own = priors - start
            is_own = (own >= 0) & (own < len(member.log_weights))
            start += len(member.log_weights)
            if (needed := is_own.any(1)).any():
                chosen = member.choose(own.where(is_own, 0)[needed])
                member = member.sharing(seed, needed) if repeats == 1 else member
                drawn = torch.stack([member.draw(chosen, noise) for _ in range(repeats)])
                if result is None:
                    result = drawn.new_empty(repeats, len(priors), *drawn.shape[2:])
                result[:, is_own] = drawn[:, is_own[needed]]
        assert result is not None
        return result

    @cached_property
    def _pairs(self) -> Tensor:
        """Pairs of draws. A pair shares its component, which tells the noise."""
        with seeded(0):
            return self._free_draws(_DRAWS // 2, 0, 2)

    @cached_property
    def _moved(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The mean, the variance, and where bounds or rounding make them differ from the free ones.

        Members that they cannot move, such as counts, keep their formulas: their CDF is dear.
        """
        moving = [member for member in self.members if member.is_rounded or self._cuts(member)]
        if len(moving) in (0, len(self.members)):
            return self._from_the_cdf() if moving else None
        parts = self._part(moving), self._part([m for m in self.members if m not in moving])
        if (moved := parts[0][1]._moved) is None:
            return None
        mean = sum((weight * part.mean).where(weight > 0, 0.0) for weight, part in parts)

        def square(weight: Tensor, part: BatchMixture) -> Tensor:
            gaps = torch.stack([*part.stddevs, part.mean - mean]) / self._unit
            return (weight * gaps.square().sum(0)).where(weight > 0, 0.0)

        return cast(Tensor, mean), square(*parts[0]) + square(*parts[1]), moved[2]

    def _cuts(self, member: Components) -> bool:
        if self.bounds is None or not self.support.bounds_density:
            return False
        (lower, upper), (least, most) = self.bounds, member.limits
        return bool(((lower > least) | (upper < most)).any())

    def _part(self, members: list[Components]) -> tuple[Tensor, "BatchMixture"]:
        """The weight of some members in each task, and their own mixture."""
        log_weight = torch.cat([each.log_weights.flatten(0, 1) for each in members]).logsumexp(0)
        scale = log_weight.nan_to_num(neginf=0.0)
        members = [replace(each, log_weights=each.log_weights - scale) for each in members]
        weight = log_weight.exp().view(-1, 1, *[1] * len(members[0].data.schema.y_shape))
        return weight, replace(self, members=members)

    def _from_the_cdf(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """`_moved`, by quadrature.

        About any centre c they follow from the CDF F: E(Y − c) = ∫ (1 − F) above c less ∫ F below
        it, and E(Y − c)² is the sum of both integrals with the factor 2|y − c|.
        """
        is_bounded = self.bounds is not None and self.support.bounds_density
        is_rounded = any(member.is_rounded for member in self.members)
        if self.kind not in ("continuous", "counts"):
            return None
        mean, is_discrete = self._free_mean, self.kind == "counts"
        ends = torch.tensor([-math.inf, math.inf]).to(mean).expand(*mean.shape, 2)
        is_moved = torch.zeros_like(mean, dtype=torch.bool)
        if is_bounded:
            ends = torch.as_tensor(self.bounds).movedim(0, -1).expand_as(ends)
            limits = torch.stack([just_below(ends[..., 0], is_discrete), ends[..., 1]], -1)
            below = self._free_cdfs(limits.where(ends.isfinite(), 0.0))
            beyond = torch.stack([below[..., 0], 1 - below[..., 1]], -1)
            is_moved = beyond.where(ends.isfinite(), 0.0).sum(-1) > _NEGLIGIBLE
        if not is_rounded and not is_moved.any():
            return None
        spread = self._unit * torch.add(*self._free_variances).sqrt()
        is_narrow = (spread < _NARROW) & is_discrete
        if not (is_moved := is_moved | (is_narrow & is_rounded)).any():
            return None
        centre, spread = self._rough_moments
        centre = (centre.round() if is_discrete else centre).clamp(*ends.unbind(-1))[..., None]
        spread, is_wide, moments = spread.clamp(min=1e-300)[..., None], ~is_narrow[..., None], []
        nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(_NODES))
        for sign, end in ((-1, ends[..., :1]), (1, ends[..., 1:])):
            half = ((end - centre).abs() / spread).clamp(max=_REACH).asinh() / 2
            steps = half * (1 + nodes)
            offsets = (spread * steps.sinh()).where(is_wide, torch.arange(_NODES) + 0.5)
            widths = (spread * steps.cosh() * half * weights).where(is_wide, 1.0)
            below = self.cdfs(centre + sign * offsets)
            terms = widths / self._unit[..., None] * (below if sign < 0 else 1 - below)
            moments.append((sign * terms.sum(-1), (2 * offsets * terms).sum(-1) / self._unit))
        shift, square = (low + high for low, high in zip(*moments, strict=True))
        moved = (centre[..., 0] + self._unit * shift).where(is_moved, mean)
        return moved, (square - shift.square()).clamp(min=0), is_moved

    @cached_property
    def _rough_moments(self) -> tuple[Tensor, Tensor]:
        """A centre and a spread, which a skewed member can give far sooner than its moments."""
        rough, unit = [member.mixture.rough_moments() for member in self.members], self._unit
        if not all(rough):
            return self._free_mean, unit * torch.add(*self._free_variances).sqrt()
        moments = {
            member: (member.in_data_units(each[0]), member.in_squares_of(unit, each[1]))
            for member, each in zip(self.members, rough, strict=True)
            if each
        }
        centre = self._average(lambda member: moments[member][0])
        variance = self._average(lambda m: moments[m][1] + ((moments[m][0] - centre) / unit) ** 2)
        return centre, unit * variance.sqrt()

    @cached_property
    def _search(self) -> Quantiles:
        (centre, spread), (origin, unit) = self._rough_moments, self._search_units

        def cdf(u: np.ndarray) -> np.ndarray:
            ys = origin[..., None] + unit[..., None] * torch.from_numpy(u)
            return self._free_cdfs(ys).numpy()

        moments = ((centre - origin) / unit).numpy(), (spread / unit).numpy()
        atoms = tuple(((atom - origin) / unit).numpy() for atom in self.atoms)
        precision = max(torch.finfo(member.data.dtype).eps for member in self.members)
        return Quantiles(cdf, *moments, self.kind != "continuous", atoms, precision)

    @property
    def _search_units(self) -> tuple[Tensor, Tensor]:
        """An origin and a unit in which the precision of a member's numbers is relative."""
        if self.kind != "continuous":
            return torch.zeros_like(self._unit), torch.ones_like(self._unit)
        return self.members[0].data.scaling.y_shift, self._unit

    @property
    def _unit(self) -> Tensor:
        """A typical spread of the targets, whose square might overflow."""
        return self.members[0].data.scaling.y_scale

    def _average(self, statistic: Callable[[Components], Tensor]) -> Tensor:
        first, *others = (member.total(statistic(member)) for member in self.members)
        return sum(others, first)


def just_below(y: Tensor, is_discrete: bool) -> Tensor:
    """A value whose CDF is P(Y < y), also in single precision."""
    return y.ceil() - 1 if is_discrete else y - (1e-7 * y.abs() + 1e-21)


def _log_tail(fn: Distribution, y: Tensor, above: bool) -> Tensor:
    """`log_tail`, also outside the support."""
    below = distributions.cdf(fn, y)
    inside = log_tail(fn, y, torch.full_like(y, above, dtype=torch.bool))
    return inside.where(distributions.support(fn).check(y), (1 - below if above else below).log())


def _over_targets(values: Tensor, axes: int) -> Tensor:
    """The sum over all but the first `axes`."""
    return values.reshape(*values.shape[:axes], -1).sum(-1)


def _double(values: Tensor) -> Tensor:
    return values.cpu().double()
