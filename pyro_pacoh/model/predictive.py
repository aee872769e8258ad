"""The batched results of adaptation, in the model's units.

K priors each give L hypotheses (or one exact posterior) for each of B tasks. A prediction at Q
points mixes these C = K·L components; component c belongs to prior c // L.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..runtime import distributions
from ..runtime.tracing import Sites
from ..tasks import Batch
from .program import Program

# Takes the distribution of the targets and values of them, which it may ignore.
Statistic = Callable[[Distribution, Any], Tensor]


class Mixture(ABC):
    """Each component's distribution of the targets at (B, Q) points.

    A component that is a `Delta` predicts a point, with no noise and no density.
    """

    @abstractmethod
    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        """A statistic of every component, (C, B, Q, ...), given y of shape (B, Q, *y_shape)."""

    @abstractmethod
    def draw(self, components: Tensor) -> Tensor:
        """One joint draw, (S, B, Q, *y_shape), from each of the (S, B) chosen components."""

    def draw_means(self, components: Tensor) -> Tensor:
        """`draw` without the noise: the expected targets under one function."""
        means = self.apply(lambda fn, y: distributions.mean(fn))
        return means[components, torch.arange(components.shape[1], device=components.device)]

    def sharing(self, common: Any) -> Self:
        """The same mixture, whose draws take what tasks have in `Common` from the given noise."""
        return self

    @property
    def broadcasts(self) -> bool:
        """Whether `apply` takes several y at once, (n, 1, B, Q, *y_shape), and then keeps n."""
        return False

    def log_prob(self, y: Tensor) -> Tensor:
        """Each component's joint density of a point's targets, (C, B, Q). NaNs are left out."""
        terms = self.apply(distributions.log_prob, y.nan_to_num(0.0))
        terms = terms.where(~y.isnan(), 0.0) if terms.dim() > y.dim() else terms
        return terms.reshape(*terms.shape[:3], -1).sum(-1)

    def rough_moments(self) -> tuple[Tensor, Tensor] | None:
        """A centre and a variance of each component, if they are much quicker than its moments."""
        return None

    def noise_variance(self) -> Tensor:
        """The part of each component's variance that would remain if the function were known."""
        return self.apply(lambda fn, y: distributions.variance(fn))


@dataclass(frozen=True, eq=False)
class Adapted(ABC):
    """The Gibbs posteriors of B tasks under K priors.

    Attributes:
        phis: the priors, along a first axis.
        log_weights: (K, B, L), normalised over L.
    """

    model: Program
    phis: Sites
    context: Batch
    log_weights: Tensor

    @abstractmethod
    def predict(self, query: Batch) -> Mixture:
        """The predictive distribution at each task's `query.x`."""

    @abstractmethod
    def draw(self, components: Tensor) -> Tensor:
        """A hypothesis z, (S, B, D), from each of the (S, B) chosen components."""

    def component_of_each_prior(self) -> Tensor:
        """One component drawn for each prior and task, (K, B)."""
        priors, _, count = self.log_weights.shape
        chosen = torch.distributions.Categorical(logits=self.log_weights).sample()
        return chosen + count * torch.arange(priors).to(chosen)[:, None]

    def draw_under_each_prior(self) -> Tensor:
        """One hypothesis z for each prior and task, (K, B, D)."""
        return self.draw(self.component_of_each_prior())

    def select(self, rows: Tensor) -> Self:
        """Some of the tasks. A subclass's own tensors must have the axes (K, B, ...)."""
        own = {name: v[:, rows] for name, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, context=self.context.take(rows), **own)  # type: ignore[arg-type]

    @property
    def bytes_of_factors(self) -> int:
        """The memory that `without_factors` would free."""
        return 0

    def without_factors(self) -> Self:
        """A copy that predicts alike, without what is kept only to make that quicker."""
        return self

    def widened(self, factor: float) -> Self:
        """These posteriors with `factor` times the spread, where a closed form allows it."""
        return self

    def priors_of(self, components: Tensor) -> Sites:
        """The φ of each chosen component."""
        chosen = components // self.log_weights.shape[-1]
        return {name: value[chosen] for name, value in self.phis.items()}


@dataclass(frozen=True, eq=False)
class Sampled(Adapted):
    """Gibbs posteriors given by weighted hypotheses z, of shape (K, B, L, D)."""

    z: Tensor

    def predict(self, query: Batch) -> Mixture:
        return self.model.hypotheses.predict(self, query)

    def draw(self, components: Tensor) -> Tensor:
        _, tasks, count, _ = self.z.shape
        return self.z[components // count, torch.arange(tasks), components % count]
