"""A rough first look at all tasks together, which tells a network where to start."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...likelihoods import Log
from ...model.statistics import Statistics
from ...tasks import Batch, Tasks
from ...tasks.splitting import spaced
from .response import Response

_LEAST_RESIDUAL = 1e-3
_MOST_NUMBERS = 2_000_000  # of the inputs that are looked at
_MOST_INPUTS_TO_WHITEN = 256
_USUAL = 0.95  # the share of rows whose values show the step; others may be averages of those


class Trend(NamedTuple):
    """The pooled line of C outputs on d inputs. For images, d is 0."""

    intercept: Tensor  # (C,)
    slopes: Tensor  # (C, d)
    residual: Tensor  # (C,), the size of what the line leaves unexplained

    @classmethod
    def among(cls, statistics: Statistics) -> "Trend":
        """The trend that `first_look` found."""
        return cls(*(getattr(statistics, name).cpu() for name in cls._fields))

    @classmethod
    def flat(cls, intercept: Tensor) -> "Trend":
        """No slopes, and residuals of size 1."""
        return cls(intercept, intercept.new_zeros(len(intercept), 0), torch.ones_like(intercept))

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> "Trend":
        """Ridge regression of y, (N, C), on x, (N, d), tuned by generalised cross-validation.

        >>> x = torch.linspace(-1, 1, 50)[:, None]
        >>> Trend.of(x, 2 * x + 1).slopes.round(decimals=2)
        tensor([[2.]])
        """
        x_mean, y_mean = x.mean(0), y.mean(0)
        left, values, right = torch.linalg.svd(x - x_mean, full_matrices=False)
        along = left.T @ (y - y_mean)
        across = (y - y_mean - left @ along).square().sum(0)
        ridges = torch.logspace(-4, 6, 21).to(x)[:, None]
        kept = values.square() / (values.square() + ridges)
        squares = across + (1 - kept).square() @ along.square()
        freedom = (len(x) - 1 - kept.sum(-1, keepdim=True)).clamp(min=0)
        # With few points left over, the line's error on new ones cannot be told from these.
        errors, best = (len(x) * squares / freedom.square()).where(freedom >= 5, torch.inf).min(0)
        if not errors.isfinite().all():
            return cls.flat(y_mean)
        slopes = (values / (values.square() + ridges[best]) * along.T) @ right
        return cls(y_mean - slopes @ x_mean, slopes, errors.sqrt().clamp(min=_LEAST_RESIDUAL))


def first_look(response: Response, tasks: Tasks) -> dict[str, Tensor]:
    """The fields of a `Trend`, the inputs' whitening and the targets' rounding."""
    likelihood, like = response.likelihood, response.data.like
    trend, white = Trend.flat(likelihood.level(tasks).reshape(-1)), torch.zeros(0, 0)
    found = {}
    if response.noise_size and not tasks.schema.image_shape:
        most = math.ceil(_MOST_NUMBERS / max(1, tasks.schema.x_shape[0]))
        points = spaced(len(tasks.y), most)
        if "weights" in tasks.extras:  # a row is looked at about as often as it counts, up to once
            say = tasks.extras["weights"].numpy().clip(max=1).cumsum()
            points = np.unique(say.searchsorted((points + 0.5) * say[-1] / len(say)))
        owners = np.searchsorted(tasks.offsets, points, side="right") - 1
        x, y = tasks.x[points][:, None], tasks.y[points][:, None]
        x, y, _, covariates, _ = response.data.scaling.apply(
            Batch(x, y, y, tasks.covariates[owners], {})
        )
        y = y.log() if isinstance(likelihood.warp, Log) else y
        measured = torch.ones_like(y, dtype=torch.bool)
        if "observed" in tasks.extras:
            measured = tasks.extras["observed"][points][:, None]
            y = y.where(measured, y.where(measured, torch.nan).nanmean(0).nan_to_num(0.0))
        trend = Trend.of(torch.cat([x[:, 0], covariates], -1), y.reshape(len(y), -1))
        columns = zip(*(each.reshape(len(y), -1).T for each in (y, measured)), strict=True)
        found["rounding"] = torch.stack([step(v[known]) for v, known in columns]) / math.sqrt(12)
        if x.shape[-1] <= _MOST_INPUTS_TO_WHITEN:
            white = whitening(x[:, 0])
    found |= trend._asdict() | {"whitening": white}
    return {name: value.to(**like).contiguous() for name, value in found.items()}


def step(values: Tensor) -> Tensor:
    """The usual distance between neighbouring values, if most are repeats of another; else 0.

    >>> step(torch.tensor([3.0, 5.0, 7.0, 11.0] * 10 + [5.5]))
    tensor(2.)
    """
    distinct, counts = values.unique(return_counts=True)
    order = counts.argsort(descending=True, stable=True)
    usual = distinct[order[counts[order].cumsum(0) - counts[order] < _USUAL * len(values)]]
    if len(usual) < 2 or 2 * len(distinct) > len(values):
        return values.new_zeros(())
    return usual.sort().values.diff().median()


def whitening(x: Tensor) -> Tensor:
    """W such that xW has about unit covariance, as far as N rows of centred x can tell."""
    count, size = x.shape
    variances, axes = torch.linalg.eigh(x.T @ x / count)
    is_constant = variances < 1e-10  # as a category's indicators are, summed
    return axes * (variances.where(~is_constant, 1.0) + (size / count) ** 2).rsqrt()
