"""Runs code written for one value over many: by `vmap` where it can, else by a loop."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map

from .isolation import seeded

Randomness = Literal["same", "different"]

# One batched tensor from each enclosing `vmap`.
_BATCHED: ContextVar[tuple[Tensor, ...]] = ContextVar("batched", default=())
_ALLOCATORS = {
    *(torch.zeros, torch.ones, torch.empty, torch.full, torch.eye, Tensor.clone),
    *(torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full),
}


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
    is_flat = all(isinstance(argument, Tensor) for argument in arguments)
    leaves, layout = (list(arguments), None) if is_flat else tree_flatten(arguments)
    rows = len(leaves[0])

    def on_row(*row: Tensor) -> Any:  # vmap is slow to take nested arguments apart
        token = _BATCHED.set((*_BATCHED.get(), row[0]))
        try:
            return function(*(row if layout is None else layout.unflatten(row)))
        finally:
            _BATCHED.reset(token)

    if vectorize and rows > 1:
        return torch.func.vmap(on_row, randomness=randomness)(*leaves)
    return tree_map(lambda *parts: torch.stack(parts), *each_row(function, arguments, randomness))


def each_row(function: Callable[..., Any], arguments: Any, randomness: Randomness) -> list[Any]:
    """The results of `over_rows` by a loop, before they are stacked."""
    leaves, layout = tree_flatten(arguments)
    rows = [layout.unflatten([leaf[row] for leaf in leaves]) for row in range(len(leaves[0]))]
    if randomness == "different":
        return [function(*row) for row in rows]
    results = []
    for row in rows[:-1]:
        with seeded(None):
            results.append(function(*row))
    return [*results, function(*rows[-1])]


class BatchedBuffers(TorchFunctionMode):
    """Lets code that fills a new tensor in place, as `OrderedLogistic` does, run under `vmap`.

    `vmap` cannot write a batched value into a plain tensor, so here new tensors start out batched.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func is Tensor.__setitem__:
            target, index, value = args
            is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
            if is_mask and index.shape == target.shape and isinstance(value, int | float):
                return target.masked_fill_(index, value)
        result = func(*args, **(kwargs or {}))
        is_buffer = func in _ALLOCATORS and result.is_floating_point()
        return batched(result) if is_buffer else result


def is_batching() -> bool:
    """Whether this code runs under the `vmap` of `over_rows`."""
    return bool(_BATCHED.get())


def batched(tensor: Tensor) -> Tensor:
    """`tensor`, with a copy of its own for each row of every enclosing `vmap`."""
    for row in _BATCHED.get():
        tensor = tensor + row.new_zeros(()).to(tensor)
    return tensor


def outside_vmap(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> list[Tensor]:
    """Call code that `vmap` cannot take (loops until convergence, autograd, SciPy) from inside it.

    `function` gets each tensor with one more leading axis, which holds the rows of all enclosing
    `vmap`s, and returns tensors with that axis. No gradient flows through the call.
    """
    token = _BATCHED.set(())
    try:
        results = _OutsideVmap.apply(function, *(tensor.detach()[None] for tensor in tensors))
    finally:
        _BATCHED.reset(token)
    return [result[0] for result in results]


class _OutsideVmap(torch.autograd.Function):
    """Its rule for `vmap` folds that level's rows into the leading axis."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Any:
        with torch.enable_grad():
            return tuple(result.detach() for result in function(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, *tensors: Tensor) -> Any:
        rows = info.batch_size
        stacked = [
            (tensor.expand(rows, *tensor.shape) if at is None else tensor.movedim(at, 0))
            for tensor, at in zip(tensors, in_dims[1:], strict=True)
        ]
        results = _OutsideVmap.apply(function, *(tensor.flatten(0, 1) for tensor in stacked))
        return tuple(result.unflatten(0, (rows, -1)) for result in results), (0,) * len(results)
