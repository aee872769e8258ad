"""What imputed inputs and covariates add to the uncertainty about f.

The true value is the imputed one plus Gaussian error. Its effect on f is replaced by a Gaussian of
the same mean and variance under the prior: one for each row for inputs, and one that all of a
task's rows share for covariates. The errors of different columns are taken to be independent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..model.data import DataSpec
from ..model.gaussian.functions import Addition
from ..tasks import Batch
from ..tasks.columns import Column

# From x, (G, n, d), and covariates, (G, c), to the prior's mean (G, n, *latent_shape), or to that
# and its covariance (G, n, n, *latent_shape).
MeanAt = Callable[[Tensor, Tensor], Tensor]
MomentsAt = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True, eq=False)
class _Encoding:
    """Which entries of an encoded row are indicators of one category, and their scaling."""

    together: Tensor  # (d, d)
    shift: Tensor
    scale: Tensor

    @classmethod
    def of(cls, columns: tuple[Column, ...], shift: Tensor, scale: Tensor, data: DataSpec) -> Self:
        owner = np.array([i for i, column in enumerate(columns) for _ in range(column.width)], int)
        is_category = np.array([columns[i].kind == "category" for i in owner], bool)
        together = torch.from_numpy((owner[:, None] == owner) & is_category)
        return cls(*(part.to(**data.like) for part in (together, shift, scale)))

    def directions(self, values: Tensor, gaps: Tensor, entry: Tensor) -> Tensor:
        """For rows (G, d), a vector v of one `entry` each, such that Σ v vᵀ is their covariance.

        Indicators with the probabilities p have the covariance Σ p_j (e_j − p)(e_j − p)ᵀ.
        """
        unit = torch.eye(len(self.together)).to(values)[entry]
        together, shares = self.together[entry], (self.shift + self.scale * values).clamp(min=0)
        of_category = (unit * shares).sum(-1, keepdim=True).sqrt() * (unit - shares) / self.scale
        is_missing = (unit * gaps).sum(-1, keepdim=True) > 0
        return torch.where(together > 0, of_category * is_missing, unit * gaps)


@dataclass(frozen=True, eq=False)
class Gaps:
    """The effect of a table's gaps, by Gauss-Hermite quadrature along each missing value."""

    inputs: _Encoding
    covariates: _Encoding
    nodes: Tensor
    weights: Tensor

    @classmethod
    def of(cls, data: DataSpec, nodes: int) -> Self:
        """`nodes` is odd, so that the middle one is the imputed value."""
        schema, scaling = data.schema, data.scaling
        places, weights = np.polynomial.hermite_e.hermegauss(nodes)
        return cls(
            _Encoding.of(schema.inputs, scaling.x_shift, scaling.x_scale, data),
            _Encoding.of(schema.covariates, scaling.covariate_shift, scaling.covariate_scale, data),
            torch.tensor(places, **data.like),
            torch.tensor(weights / weights.sum(), **data.like),
        )

    def in_inputs(self, moments_at: MomentsAt, rows: Batch, static: bool) -> Addition:
        """With `static` no shape depends on the data, as `vmap` over tasks needs."""
        if "gaps" not in rows.extras or not rows.x.numel():
            return Addition()
        gaps, x = rows.extras["gaps"].flatten(0, -2), rows.x.flatten(0, -2)
        row, entry = _entries(gaps, static)
        if not len(row):
            return Addition()
        steps = self.nodes[:, None] * self.inputs.directions(x[row], gaps[row], entry)[:, None]
        covariates = torch.atleast_2d(rows.covariates)[row // rows.x.shape[-2]]
        mean, covariance = moments_at(x[row, None] + steps, covariates)

        centring = torch.diag(self.weights) - torch.outer(self.weights, self.weights)
        offsets = mean - mean[:, len(self.nodes) // 2, None]
        second = covariance + offsets[:, :, None] * offsets[:, None]
        shift = torch.einsum("gi...,i->g...", offsets, self.weights)
        variance = torch.einsum("gij...,ij->g...", second, centring).clamp(min=0)

        def by_row(terms: Tensor) -> Tensor:
            blank = torch.zeros(len(x), *terms.shape[1:], dtype=x.dtype, device=x.device)
            return blank.index_add(0, row, terms).unflatten(0, rows.mask.shape)

        return Addition(mean=by_row(shift), nugget=by_row(variance))

    def in_covariates(self, mean_at: MeanAt, rows: Batch, context: Batch, static: bool) -> Addition:
        """The gaps are those of the `context`, so that its rows and these share their features."""
        source = context if context.mask.shape[-1] else rows
        if "covariate_gaps" not in source.extras or not source.mask.numel():
            return Addition()
        gaps = torch.atleast_2d(source.extras["covariate_gaps"][..., 0, :])
        task, entry = _entries(gaps, static)
        if not len(task):
            return Addition()
        covariates = torch.atleast_2d(rows.covariates)[task]
        step = self.covariates.directions(covariates, gaps[task], entry)
        x = rows.x.reshape(len(gaps), *rows.x.shape[-2:])[task]
        ends = mean_at(torch.cat([x, x]), torch.cat([covariates + step, covariates - step]))
        slopes = (ends[: len(x)] - ends[len(x) :]) / 2

        # A task's gaps take the first of its features, so their number is that of the worst task.
        slot = torch.arange(len(task), device=task.device) - torch.searchsorted(task, task)
        rank = int(slot.max()) + 1
        blank = torch.zeros(len(gaps) * rank, *slopes.shape[1:], dtype=x.dtype, device=x.device)
        features = blank.index_add(0, task * rank + slot, slopes).unflatten(0, (len(gaps), rank))
        features = features.transpose(1, 2).reshape(*rows.mask.shape, rank, *slopes.shape[2:])
        if source is context:
            return Addition(features=features)
        return Addition(nugget=features.square().sum(rows.mask.dim()))


def _entries(gaps: Tensor, static: bool) -> tuple[Tensor, ...]:
    chosen = torch.ones(gaps.shape, device=gaps.device) if static else gaps
    return chosen.nonzero(as_tuple=True)
