"""Adaptation by a few gradient steps, which gives one hypothesis and so predicts a point."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from ..inference.target import Target
from ..model.base import Model
from ..model.predictive import Adapted, Mixture, Sampled, Statistic
from ..model.solver import TaskSolver
from ..runtime import distributions
from ..runtime.tracing import Sites
from ..settings import check_count, check_positive
from ..tasks import Batch

_ARMIJO = 0.1  # a step that gains less than this share of its linear prediction has overshot
_MAX_RETRIES = 20
_SHRINK = 3


@dataclass(frozen=True)
class Descent(TaskSolver):
    """Gradient descent on the mean loss from the prior's mean: u ← u − η ∇L̂(u).

    The offset u is in units of the prior's sd σ, so on the weights themselves the rate is ησ².
    If a step overshoots, that task's rate is cut until it does not, so a descent cannot diverge.

    Args:
        learning_rate: η.
        proximal: descend on L̂(u) + ‖u‖²/(2α) instead, whose minimiser is the point mass that
            minimises the bound. α is the number of points times the likelihood's power.
    """

    steps: int = 5
    learning_rate: float = 3.0
    proximal: bool = False

    def __post_init__(self) -> None:
        check_count("steps", self.steps, least=0)
        check_positive("learning_rate", self.learning_rate)

    def penalty(self, batch: Batch, power: Tensor) -> Tensor:
        """The weight 1/α of ‖u‖²/2, or 0 if there is no such term, of shape (B, 1, 1)."""
        return (float(self.proximal) / (power * batch.sizes.clamp(min=1)))[:, None, None]

    def target(self, model: Model, phis: Sites, batch: Batch, power: Tensor) -> Target:
        """The negative loss, for all priors and tasks."""
        hypotheses, penalty = model.hypotheses, self.penalty(batch, power)
        score, sizes = hypotheses.scorer(phis, batch), batch.sizes.clamp(min=1)[:, None]
        frame = hypotheses.over(lambda phi: hypotheses.typical(phi, batch), phis)
        centre, spread = (part.detach()[:, :, None] for part in frame)
        penalty = penalty / spread.square()

        def log_joint(z: Tensor) -> Tensor:
            fit = score(z)[1] / sizes
            if not self.proximal and batch.mask.shape[1]:  # without points, `fit` has no gradient
                return fit
            return fit - (penalty * (z - centre).square()).sum(-1) / 2

        return Target(log_joint, centre, spread * hypotheses.descends)

    def iterate(self, target: Target) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rates, (K, B, 1), of each step, and the offsets, (K, B, 1, D), after it."""
        u = torch.zeros_like(target.centre)
        value, slope = target.score(u)
        rate = torch.full_like(value, self.learning_rate)
        for _ in range(self.steps):
            rounding = 32 * torch.finfo(u.dtype).eps * (1 + value.abs())
            predicted = slope.square().sum(-1)
            for retry in range(1, _MAX_RETRIES + 2):
                reached, next_slope = target.score(u + rate[..., None] * slope)
                overshot = ~(reached - value >= _ARMIJO * rate * predicted - rounding)
                if not overshot.any():
                    break
                rate = rate.where(~overshot, rate / _SHRINK * (retry < _MAX_RETRIES))
            u, value, slope = u + rate[..., None] * slope, reached, next_slope
            yield rate, u

    def solve(self, target: Target) -> Tensor:
        """The offsets after the last step."""
        u = torch.zeros_like(target.centre)
        for _, reached in self.iterate(target):
            u = reached
        return u

    def path(self, target: Target) -> tuple[Tensor, Tensor]:
        """The rate of each step, (K, B, steps), and where it starts, (K, B, steps, D)."""
        rates, points = [target.centre[..., :0, 0]], [torch.zeros_like(target.centre)]
        for rate, u in self.iterate(target):
            rates.append(rate)
            points.append(u)
        return torch.cat(rates, -1), torch.cat(points, -2)[..., :-1, :]

    def step(self, rate: Tensor, slope: Tensor) -> Tensor:
        """A step at the `rate`, (B,), that the search chose, to be differentiated through.

        Where the rate was cut, a steeper slope would only cut it further, so the step's length
        counts as fixed. Otherwise a fit would steepen the loss without end.
        """
        rate, length = rate[:, None, None], slope.square().sum(-1, keepdim=True) + 1e-12
        held = (length.detach() / length).sqrt()
        return rate * slope * held.where(rate < self.learning_rate * (1 - 1e-3), 1.0)

    def adapt(self, model: Model, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        target = self.target(model, phis, context, power)
        z = target.unstandardise(self.solve(target))
        return _Descended(model, phis, context, z.new_zeros(z.shape[:-1]), z)


class _Descended(Sampled):
    def predict(self, query: Batch) -> Mixture:
        return _PointMixture(super().predict(query))


@dataclass(frozen=True)
class _PointMixture(Mixture):
    """The means of a mixture's components. Class probabilities stay as they are."""

    whole: Mixture

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return self.whole.apply(lambda fn, y: statistic(_as_point(fn), y), y)

    def draw(self, components: Tensor) -> Tensor:
        kept = []

        def mean(fn: Distribution, y: Any) -> Tensor:
            kept.append(_as_point(fn) is fn)
            return distributions.mean(fn)

        means = self.whole.apply(mean)
        if all(kept):
            return self.whole.draw(components)
        return means[components, torch.arange(components.shape[1])]


def _as_point(fn: Distribution) -> Distribution:
    return fn if isinstance(fn, Bernoulli | Categorical) else dist.Delta(distributions.mean(fn))
