"""The noise that a row's targets share, as a prediction needs it.

A query at the inputs of a context row asks for that row's unmeasured targets, so the measured ones
tell their noise as well as their function.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...tasks import Batch
from .functions import Functions


@dataclass(frozen=True, eq=False)
class SharedNoise:
    """Given a row's f, (..., Q, k), its shared noise is N(gain·(measured − f), covariance)."""

    gain: Tensor
    measured: Tensor
    covariance: Tensor

    @classmethod
    def of(
        cls,
        there: Functions,
        query: Batch,
        context: Batch,
        observed: Tensor,
        precision: Tensor,
    ) -> Self:
        """At the `query`, given what was `observed` at the context and with what `precision`."""
        assert there.remainder is not None
        assert there.row_features is not None
        prior = there.row_features @ there.row_features.mT
        same = _same_rows(query, context) & there.remainder.inputs_name_a_row
        match = (same & (same.sum(-1, keepdim=True) == 1)).to(prior.dtype)
        weights = (match @ precision).sqrt()[..., None]
        identity = torch.eye(prior.shape[-1], dtype=prior.dtype, device=prior.device)
        solved = torch.linalg.solve(identity + weights * weights.mT * prior, weights * prior)
        # A target that was measured there is predicted as a new measurement.
        is_open = weights == 0
        gain = is_open * (weights * solved).mT
        return cls(gain, match @ observed, (prior - gain @ prior) * (is_open == is_open.mT))

    @property
    def stddev(self) -> Tensor:
        """For each target."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0).sqrt()

    def mean_given(self, f: Tensor) -> Tensor:
        """The mean of f plus the noise."""
        return f + (self.gain @ (self.measured - f)[..., None])[..., 0]

    def moments(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From f's moments: those of `mean_given`, and all that the targets have in common."""
        identity = torch.eye(mean.shape[-1], dtype=mean.dtype, device=mean.device)
        covariance = (identity - self.gain) @ covariance @ (identity - self.gain).mT
        variance = covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0)
        return self.mean_given(mean), variance, (covariance + self.covariance) * (1 - identity)


def joint_log_prob(
    residual: Tensor, covariance: Tensor, measured: Tensor, df: Tensor | None
) -> Tensor:
    """The density of each row's `measured` targets: normal, or Student-t with this scale matrix."""
    identity = torch.eye(residual.shape[-1], dtype=residual.dtype, device=residual.device)
    both = measured[..., None] & measured[..., None, :]
    root = torch.linalg.cholesky(covariance.where(both, identity))
    whitened = torch.linalg.solve_triangular(root, (residual * measured)[..., None], upper=False)
    squares, count = whitened.square().sum((-2, -1)), measured.sum(-1).to(root)
    log_volume = root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    if df is None:
        return -(squares + count * math.log(2 * math.pi)) / 2 - log_volume
    normaliser = ((df + count) / 2).lgamma() - (df / 2).lgamma() - count / 2 * (math.pi * df).log()
    return normaliser - (df + count) / 2 * (squares / df).log1p() - log_volume


def _same_rows(query: Batch, context: Batch) -> Tensor:
    same = context.mask[..., None, :]
    pairs = [(query.x, context.x)]
    if "levels" in query.extras and "levels" in context.extras:
        pairs.append((query.extras["levels"], context.extras["levels"]))
    for asked, known in pairs:
        same = same & (asked[..., None, :] == known[..., None, :, :]).all(-1)
    return same
