"""Runs code written for one value over many: by `vmap` where it can, else by a loop."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

Randomness = Literal["same", "different"]


def over_rows(
    function: Callable[..., Any],
    *arguments: Any,
    vectorize: bool = True,
    randomness: Randomness = "same",
) -> Any:
    """Apply `function` to each row of `arguments`, and stack the results.

    Arguments and results are tensors, or tuples and dicts of them. With the same randomness every
    row sees the same draws, so particles are compared on one batch of tasks.
    """
    leaves, layout = tree_flatten(arguments)
    rows = len(leaves[0])
    if vectorize and rows > 1:
        # vmap is slow to take nested arguments apart.
        flat = torch.func.vmap(lambda *row: function(*layout.unflatten(row)), randomness=randomness)
        return flat(*leaves)
    stream = torch.get_rng_state() if randomness == "same" and rows > 1 else None
    results = []
    for row in range(rows):
        if stream is not None:
            torch.set_rng_state(stream)
        results.append(function(*tree_map(lambda leaf, row=row: leaf[row], arguments)))
    return tree_map(lambda *leaves: torch.stack(leaves), *results)


def outside_vmap(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> list[Tensor]:
    """Call code that `vmap` cannot take (loops until convergence, autograd, SciPy) from inside it.

    `function` gets each tensor with one more leading axis, which holds the rows of all enclosing
    `vmap`s, and returns tensors with that axis. No gradient flows through the call.
    """
    results = _Outside.apply(function, *(tensor.detach()[None] for tensor in tensors))
    return [result[0] for result in results]


class _Outside(torch.autograd.Function):
    @staticmethod
    def forward(function: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            return tuple(result.detach() for result in function(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, *tensors: Tensor) -> Any:
        rows = info.batch_size
        stacked = [
            tensor.expand(rows, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        results = _Outside.apply(function, *(tensor.flatten(0, 1) for tensor in stacked))
        return tuple(result.unflatten(0, (rows, -1)) for result in results), (0,) * len(results)
