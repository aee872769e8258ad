"""The closed form of a latent Gaussian model whose observation is normal."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...runtime.tracing import Sites
from ...tasks import Batch
from .conditioned import Conditioned, Observed
from .noise import NoiseIntegral
from .processes import Update
from .program import GaussianProgram, TaskPrior

_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_NOISE_LEVELS = 24  # that a prediction mixes for each prior


class NormalTargets(NamedTuple):
    """g(y) ~ N(f, noise²) for a warp g. `log_constant` holds ln g′(y) and the normaliser."""

    y: Tensor
    noise: Tensor
    log_constant: Tensor

    @classmethod
    def of(cls, prior: TaskPrior, rows: Batch) -> Self:
        """At the targets of `rows`."""
        likelihood, mean = prior.likelihood, prior.functions.mean
        y = rows.y.to(mean.dtype)
        if "observed" in rows.extras:
            y = y.where(rows.extras["observed"], likelihood.filler)
        y, log_slope = likelihood.from_targets(prior.values, y)
        noise = likelihood.unwarped(prior.values, mean.new_zeros(())).stddev
        return cls(y, noise, log_slope - _HALF_LOG_2PI - noise.log())


@dataclass(frozen=True, eq=False)
class Conjugate:
    """ln Z and the Gibbs posterior of a program, with each task's likelihood to any power."""

    program: GaussianProgram

    def log_evidence(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor:
        """For one φ and B tasks."""
        return log_evidence(self.program.read(phi, batch), batch, power).to(power)

    def condition(self, phis: Sites, context: Batch, power: Tensor) -> Conditioned:
        """For K priors along the first axis of `phis`."""
        ranks = torch.arange(_NOISE_LEVELS)
        if groups := self.program.structure.layout.groups:
            ranks = torch.rand(*groups, _NOISE_LEVELS).argsort(-1)
        levels = (ranks.to(power) + 0.5) / _NOISE_LEVELS
        return Conditioned.of(
            self.program, phis, context, power, lambda prior: observe(prior, context, power, levels)
        )

    def expected_log_likelihoods(
        self, phi: Sites, context: Batch, power: Tensor, rows: Batch
    ) -> tuple[Tensor, Tensor]:
        """ln Z of the context, and under its Gibbs posterior E ln p(y | f) at each of `rows`."""
        here, there = self.program.pair(phi, context, rows)
        layout, (update, found) = here.functions.layout, _updated(here, context, power)
        mean, variance = there.functions.posterior(here.functions.process, update)
        y, noise, terms = NormalTargets.of(there, rows)
        if (shared := there.functions.row_features) is not None:  # in a new row, that is noise too
            whole = noise.hypot(shared.norm(dim=-1))
            noise, terms = whole, terms - (whole / noise).log()
        misfit = (y - mean).square()
        if here.df is not None:  # 1/s ~ Gamma(shape, rate) under Q
            shape = layout.at_rows(here.df + layout.total(context.powers(power))) / 2
            rate = layout.at_rows(here.df + update.quadratic) / 2
            misfit, terms = misfit * shape / rate, terms + (shape.digamma() - rate.log()) / 2
        terms = terms - (misfit + variance) / (2 * noise.square())
        return found.to(power), layout.summed(rows.extras.get("observed", 1) * terms).to(power)


def log_evidence(prior: TaskPrior, batch: Batch, power: Tensor) -> Tensor:
    """ln Z of each task."""
    if prior.noise is None:
        return _updated(prior, batch, power)[1]
    layout, targets, powers = (
        prior.functions.layout,
        NormalTargets.of(prior, batch),
        batch.powers(power),
    )
    integral = _noise_integral(prior, targets, powers)
    return layout.summed(layout.total(powers * targets.log_constant) + integral.log_evidence())


def observe(prior: TaskPrior, context: Batch, power: Tensor, levels: Tensor) -> Observed:
    """The targets as observations of f; with any noise level at these of its quantiles."""
    targets, powers = NormalTargets.of(prior, context), context.powers(power)
    observed = Observed(targets.y, powers / targets.noise.square())
    if prior.noise is None:
        return observed
    noise = _noise_integral(prior, targets, powers).quantiles(levels)
    return observed._replace(noise=noise.movedim(-1, 1))


def _updated(prior: TaskPrior, batch: Batch, power: Tensor) -> tuple[Update, Tensor]:
    """What the targets say, and ln Z."""
    layout, powers = prior.functions.layout, batch.powers(power)
    y, noise, log_constant = NormalTargets.of(prior, batch)
    update = prior.functions.update(y, powers / noise.square())
    shared = layout.total(powers * log_constant) - update.log_det / 2
    if prior.df is None:
        return update, layout.summed(shared - update.quadratic / 2)
    before, after = prior.df / 2, (prior.df + layout.total(powers)) / 2
    gained = after.lgamma() - after * (before + update.quadratic / 2).log()
    lost = before.lgamma() - before * before.log()
    return update, layout.summed(shared + gained - lost)


def _noise_integral(prior: TaskPrior, targets: NormalTargets, powers: Tensor) -> NoiseIntegral:
    assert prior.noise is not None
    layout, whole = prior.functions.layout, prior.functions.factored()
    weight = layout.inward(powers.to(whole.mean).sqrt() / targets.noise)
    residual = weight * (layout.inward(targets.y) - whole.mean)
    return NoiseIntegral(
        weight[..., None] * whole.features, residual, layout.total(powers), prior.noise
    )
