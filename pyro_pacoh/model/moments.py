"""Sufficient statistics as rows, so that a model's own Pyro code can run on them.

A normal likelihood about a linear function sees a task only through the weight, mean and covariance
of its rows (x, y). With p numbers a row, p + 1 weighted rows can have the very same.
"""

from collections.abc import Sequence

import scipy.linalg
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..tasks import Batch, Tasks

_LEAST_SAVING = 1.5


def rows_needed(tasks: Tasks) -> int:
    """How many rows stand for all of these tasks: their own, unless `condensed` saves much."""
    corners = len(tasks) * (tasks.x[0].numel() + tasks.y[0].numel() + 1)
    is_plain = not (tasks.extras.keys() - {"weights"} or tasks.task_extras)
    return corners if is_plain and _LEAST_SAVING * corners <= len(tasks.x) else len(tasks.x)


def condensed(batches: Sequence[Batch]) -> Batch:
    """All their tasks in one batch, each as the corners of a simplex with its rows' moments."""
    rows, weights = (torch.cat(each) for each in zip(*map(_simplex, batches), strict=True))
    x, y = rows.tensor_split([batches[0].x.shape[-1]], -1)
    y = y.reshape(*weights.shape, *batches[0].y.shape[2:])
    covariates = torch.cat([batch.covariates for batch in batches])
    mask = torch.ones_like(weights, dtype=torch.bool)
    return Batch(x.contiguous(), y.contiguous(), mask, covariates, {"weights": weights})


def _simplex(batch: Batch) -> tuple[Tensor, Tensor]:
    rows = torch.cat([batch.x, batch.y.reshape(*batch.mask.shape, -1)], -1)
    weights = (batch.mask * batch.extras.get("weights", 1)).to(rows)[..., None]
    total, width = weights.sum(1, keepdim=True), rows.shape[-1]
    shares = weights / total.clamp(min=torch.finfo(rows.dtype).tiny)
    mean = (shares * rows).sum(1, keepdim=True)
    root = torch.linalg.qr(shares.sqrt() * (rows - mean), mode="r").R
    root = pad(root, (0, 0, 0, width - root.shape[1]))
    corners = rows.new_tensor(scipy.linalg.helmert(width + 1).T) * (width + 1) ** 0.5
    return mean + corners @ root, (total[..., 0] / (width + 1)).expand(-1, width + 1)
