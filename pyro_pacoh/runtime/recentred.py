"""Latent sites whose unconstrained coordinates follow their posterior.

Effects b ~ N(μ, τ²) make a funnel with τ, whose density rises without end as τ falls. Written as
b = μ + τz they make a curved ridge instead, once the data pin b down. Measured from its rough
posterior given μ and τ, b has neither. That changes the coordinates, and no distribution.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import pyro.distributions as dist
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch import distributions as td
from torch.distributions import AffineTransform, Transform, biject_to, constraints, transform_to

from . import distributions


class Recentred(dist.TorchDistribution):
    """`fn`, whose unconstrained value is `centre + spread · coordinate`.

    A fit starts at the coordinates' origin, and takes `reach` for their prior's spread.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(
        self, fn: td.Distribution, centre: Tensor, spread: Tensor, reach: Tensor | None = None
    ) -> None:
        self.fn, self.coordinates, self.reach = fn, AffineTransform(centre, spread), reach
        super().__init__(fn.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return _Through(self.fn.support, self.coordinates)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.fn.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.fn.log_prob(value)


class Recentring(Messenger):
    """Recentres the sites in `evidence`.

    Args:
        evidence: for each site, the precision λ and the shift h of a factor exp(h b − λ b²/2) that
            resembles what the data say of b. That is its unconstrained value, times its `unit`.
        multipliers: for a site in non-centred form, the earlier sites by which it is multiplied.
    """

    def __init__(
        self, evidence: Mapping[str, Tensor], multipliers: Mapping[str, Sequence[str]]
    ) -> None:
        super().__init__()
        self.evidence, self.multipliers = evidence, multipliers
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if (name := message["name"]) in self.evidence:
            fn: Any = distributions.ungrouped(message["fn"])
            own, (precision, shift) = unit(self.values, self.multipliers, name), self.evidence[name]
            precision, shift, prior = precision * own**2, shift * own, fn.scale.square()
            gain = 1 + prior * precision
            centre = fn.loc + prior / gain * (shift - precision * fn.loc)
            recentred = Recentred(fn, centre, fn.scale * gain.rsqrt(), gain.sqrt())
            message["fn"] = recentred.to_event(message["fn"].event_dim)

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        self.values[message["name"]] = message["value"]


def unit(values: Mapping[str, Tensor], multipliers: Mapping[str, Sequence[str]], site: str) -> Any:
    """The product of a site's multipliers."""
    return math.prod(values[name] for name in multipliers.get(site, ()))


class _Through(constraints.Constraint):
    """A `support` that unconstrained coordinates reach through `transform` first."""

    def __init__(self, support: Any, transform: AffineTransform) -> None:
        self.support, self.transform = support, transform

    def check(self, value: Tensor) -> Tensor:
        return self.support.check(value)


@biject_to.register(_Through)
@transform_to.register(_Through)
def _transform_of(through: _Through) -> Transform:
    if through.support is constraints.real:
        return through.transform
    return td.ComposeTransform([through.transform, biject_to(through.support)])
