"""Hessians that are mostly zero, as those of states and per-point latents are, from few products.

Columns that share no row can be found by one product with the sum of their unit vectors.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inference.newton import by_autograd, hessian_products
from ..inference.target import Points, Target

_DENSE_SHARE = 0.25
_LARGEST_ERROR = 1e-3


class Sparsity(NamedTuple):
    """Where a Hessian is not zero, and which of its columns are found together.

    Attributes:
        hubs: the full columns, such as that of a task's own level. Each has a colour to itself.
    """

    pattern: Tensor
    colours: Tensor
    hubs: Tensor

    @classmethod
    def of(cls, target: Target) -> "Sparsity | None":
        """That of a few targets at a random point; None if it would save little."""
        u = 0.1 * torch.randn_like(target.centre)
        _, hessian = hessian_products(target, u, torch.eye(target.size).to(u))
        pattern = (hessian != 0).flatten(0, -3).any(0)
        pattern = pattern | pattern.T
        is_hub = pattern.sum(-1) > _DENSE_SHARE * target.size
        if is_hub.sum() > _DENSE_SHARE * target.size:
            return None
        rest = pattern[~is_hub].float()
        conflicts = ((rest.T @ rest > 0) | is_hub | is_hub[:, None]).cpu().numpy()
        colours = np.zeros(target.size, dtype=int)
        for column in range(1, target.size):
            taken = np.bincount(colours[:column][conflicts[column, :column]], minlength=column + 1)
            colours[column] = taken.argmin()
        if colours.max() > _DENSE_SHARE * target.size:
            return None
        return cls(pattern, torch.from_numpy(colours).to(pattern.device), is_hub.nonzero()[:, 0])

    def derivatives(self, target: Target, u: Tensor, root: Tensor) -> tuple[Points, Tensor]:
        """As `by_autograd`. A random product tells if the pattern misses any entry."""
        probe = torch.randn(1, target.size, dtype=u.dtype, device=u.device)
        sums = torch.nn.functional.one_hot(self.colours).T.to(u)
        at, products = hessian_products(target, u, torch.cat([sums, probe]))
        hessian = products[..., self.colours, :] * self.pattern
        hessian[..., self.hubs] = hessian[..., self.hubs, :].mT
        error = (probe @ hessian - products[..., -1:, :]).norm(dim=-1)
        if (error > _LARGEST_ERROR * products[..., -1:, :].norm(dim=-1)).any():
            return by_autograd(target, u, root)
        return at, hessian
