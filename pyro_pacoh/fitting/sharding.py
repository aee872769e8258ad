"""One fit over the processes of `torch.distributed`.

All processes draw the same batch and hold the same particles. Each works out its share of the
tasks, scaled so that the average over the processes is the whole target.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as group
from torch import Tensor

from ..errors import InputError
from ..inference.target import Target
from ..model.views import Shard


def own_shard(batch_size: int) -> Shard:
    """This process's place in the group."""
    _check_group()
    shard = Shard(group.get_rank(), group.get_world_size())
    if batch_size < shard.count:
        raise InputError(
            f"A batch of {batch_size} tasks cannot be shared among {shard.count} processes. Raise "
            "batch_size, or start fewer processes."
        )
    return shard


def agreed_seed(seed: int, digest: str) -> int:
    """The first process's seed, once it is clear that all have the same tasks."""
    _check_group()
    found: list[Any] = [None] * group.get_world_size()
    group.all_gather_object(found, (seed, digest))
    if len({theirs for _, theirs in found}) > 1:
        raise InputError(
            "The processes were given different tasks. Give each all of them; the fit shares out "
            "the work."
        )
    return found[0][0]


def averaged(target: Target) -> Target:
    """The target whose value and gradient are the means of every process's."""

    def log_joint(z: Tensor) -> Tensor:
        z = _MeanOfGradients.apply(z)
        try:
            value = target.log_joint(z)
        except torch.linalg.LinAlgError:  # the others would wait for this process for ever
            value = z.sum(-1) * torch.nan
        return _mean(value) + (value - value.detach())

    return replace(target, log_joint=log_joint)


class _MeanOfGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        return z.view_as(z)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _mean(gradients[0])


def _mean(tensor: Tensor) -> Tensor:
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    group.all_reduce(total)
    return total / group.get_world_size()


def _check_group() -> None:
    if not (group.is_available() and group.is_initialized()):
        raise InputError(
            "distributed=True needs a process group. Start the script with torchrun, and call "
            'torch.distributed.init_process_group("gloo") before the fit.'
        )
