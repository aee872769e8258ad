"""Bayesian MAML (Yoon et al. 2018): an ensemble of starting points, adapted by SVGD."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ..families.bnn import BNN
from ..inference.svgd import SVGD
from ..inference.target import Target
from ..model.base import Model
from ..model.objectives import Fidelity, Objective
from ..model.predictive import Adapted, Sampled
from ..model.solver import TaskSolver
from ..objectives.descent import Descent
from ..objectives.offsets import check_has_weights
from ..objectives.point_mass import InnerLoop, PointMass
from ..objectives.subsets import Subsets
from ..runtime.tracing import Sites
from ..settings import check_choice, check_count, check_positive
from ..tasks import Batch, Tasks
from .wrapper import Wrapper, check_model, flat_site

_SITE = "bmaml.particles"
_STEIN = SVGD(per_coordinate=False)


@dataclass(frozen=True)
class BMAML(Wrapper):
    """M learned starting points, which take a few steps of SVGD on a task's context.

    The steps are differentiated through. A prediction mixes the M particles' likelihoods. One
    particle is MAML. `fit`'s `context_size` is the size of the support sets.

    Args:
        base: any model with weights. The particles are offsets from its prior's mean.
        descent: the inner steps. The kernel averages over particles, so a step is shorter than
            MAML's at the same rate.
        loss: "ensemble" for ln (1/M) Σ p(query | particle); or "chaser" for the squared distance
            to leaders, which take `descent` once more on the query. The chaser loss teaches
            little to what does not adapt, such as the noise.
        disjoint: keep the support out of the query. The chaser's leaders always see all points.
        spread: the sd of the particles' initial offsets, in the prior's sds. It also scales their
            step size in the fit. A few short inner steps cannot undo a wide start.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(BMAML(), tasks, context_size=3, steps=3, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).stddev.shape
    (2,)
    """

    base: Model = field(default_factory=partial(BNN, adapt="all"))
    particles: int = 5
    descent: Descent = field(default_factory=partial(Descent, 5, 1.0))
    loss: str = "ensemble"
    disjoint: bool = True
    subsets: Subsets = field(default_factory=Subsets)
    spread: float = 0.1

    refuses = ("pooled", "keep_missing")  # they add weights for each row

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("particles", self.particles)
        check_positive("spread", self.spread)
        self.default_objective()

    def own_statistics(self, base: Model, tasks: Tasks) -> dict[str, Any]:
        check_has_weights(base, tasks, "BMAML")
        noise = torch.randn(self.particles, base.hypotheses.size(), **base.data.like)
        return {"particles": self.spread * (noise - noise.mean(0)) * base.hypotheses.descends}

    def hyper_prior(self) -> Sites:
        sites = self.base.hyper_prior()
        start = self.data.statistics.particles
        assert start is not None
        return sites | {_SITE: flat_site(_SITE, start, self.spread)}

    def default_objective(self) -> Objective:
        disjoint = self.disjoint and self.loss != "chaser"
        return EnsembleMAML(self.descent, self.subsets, disjoint, self.loss)


@dataclass(frozen=True)
class SteinDescent(TaskSolver):
    """Steps of SVGD from the learned particles, at rates at which no particle alone overshoots."""

    descent: Descent

    def check(self, model: Model) -> None:
        check_model(model, BMAML, "SteinDescent")

    def rates(self, target: Target, u: Tensor) -> Tensor:
        """The rate of each step, (K, B, steps), for particles u of shape (K, B, M, D)."""
        steps = self.descent.iterate(replace(target, centre=target.unstandardise(u)))
        return torch.cat([u[..., 0, :0], *(rate.amin(-1, keepdim=True) for rate, _ in steps)], -1)

    def follow(
        self, slope: Callable[[Tensor], Tensor], u: Tensor, rates: Tensor, weight: Tensor
    ) -> Tensor:
        """Take the steps. `weight`, (B,), times `slope` is the score of the Gibbs posterior."""
        has_points, weight = (weight > 0)[:, None, None], weight.clamp(min=1e-12)[:, None, None]
        for rate in rates.unbind(-1):
            direction = (_STEIN.direction(u, weight * slope(u)) / weight).where(has_points, 0)
            u = u + self.descent.step(rate.flatten(), direction.flatten(0, -3)).view_as(u)
        return u

    def solve(self, target: Target, u: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The particles after the last step, and the sum of the rates; with no graph."""
        rates = self.rates(target, u)
        return self.follow(lambda at: target.score(at)[1], u, rates, weight), rates.sum(-1)

    def adapt(self, model: Model, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        target = self.descent.target(model, phis, context, power)
        start = phis[_SITE].detach()[:, None].expand(-1, len(power), -1, -1)
        z = target.unstandardise(self.solve(target, start, power * context.sizes)[0])
        return Sampled(model, phis, context, z.new_full(z.shape[:-1], -math.log(z.shape[2])), z)


@dataclass(frozen=True)
class EnsembleMAML(PointMass):
    """The objective of `BMAML`."""

    loss: str = "ensemble"

    name = "bmaml"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("loss", self.loss, ("ensemble", "chaser"))

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        check_model(model, BMAML, "This objective")
        return super().complete(model, tasks, context_size)

    @property
    def fidelity(self) -> Fidelity:
        return "surrogate" if self.loss == "chaser" else "noisy"

    def adaptation(self, model: Model) -> TaskSolver:
        return SteinDescent(self.descent)

    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        stein, start = SteinDescent(self.descent), inner.phi[_SITE].expand(len(inner.beta), -1, -1)
        rates = inner.search(stein.rates, start)
        u = stein.follow(inner.slope, start, rates, inner.power * inner.support.sizes)
        weight = inner.power * inner.query.sizes
        if self.loss == "ensemble":
            joint = (weight[:, None] * inner.on_query.fit(u)).logsumexp(-1) - math.log(u.shape[1])
            return joint / weight.clamp(min=1e-12)
        ahead = replace(inner, support=inner.query)
        leaders, reach = ahead.search(partial(stein.solve, weight=weight), u)
        # The chasers move with the prior's mean, and the leaders do not.
        centre, spread = inner.on_query.centre, inner.on_query.spread.detach()
        gaps = (u + (centre - centre.detach()) / spread - leaders) * inner.model.hypotheses.descends
        return -gaps.square().sum(-1).mean(-1) / (2 * reach.clamp(min=1e-30))
