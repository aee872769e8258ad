"""What all tasks have in common that the fit could not learn, such as the shared course of time.

Each task integrates it out by itself, which gives every prediction its right spread. But its error
is the same for all tasks, and a total over tasks must not average it away. So joint draws write it
as Φu, with features Φ and one standard normal u for all tasks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor
from torch.utils._pytree import tree_map

from ...runtime.tracing import Sites
from ...tasks import Batch
from .functions import Functions
from .processes import jittered_root
from .program import GaussianProgram

_MOST_CANDIDATES = 512
_TOLERANCE = 1e-4  # of the largest variance; what the features miss stays each task's own


class Common(NamedTuple):
    """Rows whose values stand for all others, as one task of R points, and the draws u, (S, R)."""

    landmarks: Batch
    noise: Tensor

    def draw(
        self,
        program: GaussianProgram,
        phi: Sites,
        rows: Batch,
        here: Functions,
        observed: tuple[Tensor, Tensor],
        spread: Tensor,
    ) -> Tensor:
        """`Functions.draw` at the `rows` that follow the context's. `noise` is now (S, B, R).

        A task's error is Gu plus a part of its own, where G is what its context leaves of Φ.
        """
        model, (y, precision), known = program.model, observed, observed[0].shape[-1]
        update, whole = here.update(y, precision), program.read(phi, rows, rows).functions.process
        mean, covariance = here.process.posterior(update, whole, joint=True)
        root = jittered_root(model.common_covariance(phi, self.landmarks, self.landmarks))
        cross = model.common_covariance(phi, rows, self.landmarks)
        features = torch.linalg.solve_triangular(root.mT, cross, upper=True, left=False).to(mean)
        if (gain := model.common_gain(phi, rows)) is not None:
            features = gain[..., None] * features
        smoother = covariance[:, known:, :known] * here.without_nugget(precision)[:, None]
        loadings = features[:, known:] - smoother @ features[:, :known]
        own = covariance[:, known:, known:] - loadings @ loadings.mT
        own = jittered_root(own, whole.covariance[:, known:, known:])
        free = torch.randn(*own.shape[:2], len(spread), dtype=own.dtype, device=own.device)
        errors = own @ free + loadings @ self.noise.movedim(0, -1).to(own)
        return mean[:, known:] + spread[..., None] * errors.movedim(-1, 0)


def landmarks(program: GaussianProgram, phi: Sites, batches: Sequence[Batch]) -> Batch | None:
    """A few rows that span the common part, by pivoting; None if no two tasks share any of it."""
    covariance = program.model.common_covariance
    if program.structure.layout.latent_shape or program.model.data.schema.image_shape:
        return None
    rows = tree_map(lambda *parts: torch.cat(parts), *map(_singly, batches))
    if (variances := covariance(phi, rows, rows)) is None or not variances.any():
        return None
    owners = torch.repeat_interleave(torch.cat([b.mask.sum(1) for b in batches])).cpu().numpy()
    chosen = np.flatnonzero(variances.flatten().cpu().numpy())
    chosen = np.random.default_rng(0).permutation(chosen)[:_MOST_CANDIDATES]
    candidates = _as_one_task(rows.take(chosen))
    matrix = covariance(phi, candidates, candidates)[0].double().cpu().numpy()
    shared = np.flatnonzero(((matrix != 0) & (owners[chosen, None] != owners[chosen])).any(1))
    if not len(shared):
        return None
    matrix = matrix[np.ix_(shared, shared)]
    _, pivots, rank, _ = dpstrf(matrix, tol=_TOLERANCE * matrix.max())
    return _as_one_task(rows.take(chosen[shared[pivots[:rank] - 1]]))


def _singly(batch: Batch) -> Batch:
    """Each real point as a task of its own, with its pooled levels."""
    mask = batch.mask
    levels = {name: each[mask][:, None] for name, each in batch.extras.items() if name == "levels"}
    return Batch.of_inputs(batch.x[mask][:, None], batch.covariates[mask.nonzero()[:, 0]], **levels)


def _as_one_task(rows: Batch) -> Batch:
    turned = tree_map(lambda part: part.transpose(0, 1), rows)
    return turned._replace(covariates=rows.covariates[:1])
