"""Counts whose mean cannot explode far outside the training range."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import softplus

from ..likelihoods import NegativeBinomial
from ..parts import Tree

_LOGARITHMIC = -30.0  # below it, softplus is the exponential to double precision


@dataclass(frozen=True)
class SoftplusNegativeBinomial(NegativeBinomial):
    """The rate is exp f well below `knee`, and grows only as a straight line in f above it."""

    knee: float = 1e6

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return super().unwarped(values, self._log_rate(f))

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        log_rate, precision = super().peak(values, y)
        share = log_rate.exp() / self.knee
        slope = -(-share).expm1()
        return math.log(self.knee) + share + slope.log(), precision * (slope / share).square()

    def _log_rate(self, f: Tensor) -> Tensor:
        above = (f - math.log(self.knee)).clamp(min=_LOGARITHMIC)
        return f + torch.log(softplus(above)) - above
