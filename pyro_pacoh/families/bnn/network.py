"""Any `torch.nn.Module` as a function of two flat vectors: shared weights, and a task's own.

The module is cut into three stages, of which any may be empty:

    x ── trunk ── middle ── head ── outputs

Nothing in the trunk adapts, so its features are computed once for all hypotheses. The head is a
last linear layer that adapts, which can be integrated out. The middle is what remains.
"""

import copy
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from ...errors import ModelError
from ...model.checks import blaming
from ...tasks.names import listing
from .architectures import Scales

# The natural size of a bias, or of a normalisation's gain.
_UNIT_OF_A_VECTOR = 0.25


class Block(NamedTuple):
    """Parameters that lie end to end in one vector. Each tensor has an entry for each weight."""

    shapes: dict[str, torch.Size]
    start: Tensor
    unit: Tensor
    hyper_scale: Tensor  # the hyper-prior's sd about `start`
    group: Tensor
    group_names: list[str]

    @classmethod
    def of(
        cls, values: Mapping[str, Tensor], scales: Mapping[str, Scales], like: Tensor
    ) -> "Block":
        """The block of these parameters, which start at these values."""
        columns: list[list[Tensor]] = [[like.new_zeros(0)] for _ in range(4)]
        names: list[str] = []
        for name, value in values.items():
            unit = value[0].numel() ** -0.5 if value.dim() > 1 else _UNIT_OF_A_VECTOR
            own = scales.get(name, Scales(unit))
            groups, group = torch.as_tensor(own.group).unique(return_inverse=True)
            parts = value.detach(), own.unit, own.hyper_scale, len(names) + group
            for column, part in zip(columns, parts, strict=True):
                column.append(torch.as_tensor(part, dtype=like.dtype).expand_as(value).flatten())
            names += [name] if len(groups) == 1 else [f"{name}[{i}]" for i in groups.tolist()]
        start, unit, hyper_scale, group = (
            torch.cat([x.to(like) for x in each]) for each in columns
        )
        shapes = {name: value.shape for name, value in values.items()}
        return cls(shapes, start, unit, unit * hyper_scale, group.long(), names)

    def named(self, vector: Any) -> dict[str, Any]:
        """The parameters in a tensor or array of shape (..., size), by name."""
        sizes = [shape.numel() for shape in self.shapes.values()] or [0]
        if isinstance(vector, Tensor):
            parts: Any = vector.split(sizes, -1)
        else:
            parts = np.split(vector, np.cumsum(sizes)[:-1], -1)
        return {
            name: part.reshape((*part.shape[:-1], *shape))
            for (name, shape), part in zip(self.shapes.items(), parts, strict=False)
        }


class Network:
    """A module in evaluation mode, whose weights are passed in.

    Args:
        module: a copy that is the network's to keep.
        example: a few inputs, in the dtype and on the device to be used.
        adapt: "head", "all", or names of parameters and submodules, with * as a wildcard.

    Attributes:
        shared, own: the layouts of the two vectors. Frozen parameters are in neither.
        lower_size: how many of a task's own weights come before the head's.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        outputs: int,
        adapt: str | Sequence[str],
        scales: Mapping[str, Scales],
    ) -> None:
        module.eval()
        self.outputs = outputs
        _check(module, example, outputs)
        head = _find_head(module, example, outputs)
        free = {name: value for name, value in module.named_parameters() if value.requires_grad}
        in_head = [name for name in free if head is not None and _is_within(name, head)]
        own = _chosen(adapt, list(free), in_head)
        module.requires_grad_(False)

        layer = None if head is None else module.get_submodule(head)
        whole = layer is not None and len(list(layer.parameters())) == len(in_head)
        self.head_names = in_head if whole and set(in_head) <= set(own) else []
        lower = [name for name in own if name not in self.head_names]
        self.lower_size = sum(free[name].numel() for name in lower)
        self.own = Block.of({n: free[n] for n in lower + self.head_names}, scales, example)
        self.shared = Block.of({n: v for n, v in free.items() if n not in own}, scales, example)
        body = _without(module, str(head)) if self.head_names else module
        self._trunk, self._middle = _cut(body, lower)

    def features(self, shared: Tensor, x: Tensor) -> Tensor:
        """The trunk's output for x of shape (m, ...)."""
        return self._trunk(self.shared.named(shared), x)

    def last_features(self, shared: Tensor, own: Tensor, features: Tensor) -> Tensor:
        """What the head sees, (m, F). Only the first `lower_size` entries of `own` are read."""
        if self.lower_size:
            own = nn.functional.pad(own, (0, len(self.own.start) - len(own)))
            features = self._middle(self.shared.named(shared) | self.own.named(own), features)
        return features.flatten(1) if features.dim() > 1 else features[:, None]

    def head(self, own: Tensor) -> Tensor:
        """The head's weights in `own`, (..., size), as (..., C, F); a bias is the last column."""
        weights = own[..., self.lower_size :]
        if len(self.head_names) == 1:
            return weights.unflatten(-1, (self.outputs, -1))
        matrix, bias = weights[..., : -self.outputs], weights[..., -self.outputs :, None]
        return torch.cat([matrix.unflatten(-1, (self.outputs, -1)), bias], -1)

    @cached_property
    def head_entries(self) -> Tensor:
        """The positions of `head` among a task's own weights."""
        with torch.inference_mode(False):
            return self.head(torch.arange(len(self.own.start)))

    def with_bias(self, last: Tensor) -> Tensor:
        """The last features, (..., F), with a 1 for the head's bias if it has one."""
        return nn.functional.pad(last, (0, len(self.head_names) - 1), value=1.0)


class _Stage:
    """A module that takes, of the weights offered, those that it has."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.names = {name for name, _ in module.named_parameters()}
        every = list(module.named_parameters(remove_duplicate=False))
        self.is_tied = len(every) > len(self.names)

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        own = {name: value for name, value in weights.items() if name in self.names}
        try:
            return functional_call(self.module, own, x, tie_weights=self.is_tied)
        except _ReachedHead as reached:
            return reached.args[0]


class _ReachedHead(Exception):
    """Carries the head's input out of a module, past whatever the module does after its head."""


class _Exit(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        raise _ReachedHead(x)


def _cut(body: nn.Module, adapting: list[str]) -> tuple[_Stage, _Stage]:
    """The trunk and the middle. Only a plain sequence can be cut between its ends."""
    if not adapting:
        return _Stage(body), _Stage(nn.Sequential())
    if type(body) is nn.Sequential and not _Stage(body).is_tied:
        first = list(body._modules).index(adapting[0].split(".")[0])
        return _Stage(body[:first]), _Stage(body[first:])
    return _Stage(nn.Sequential()), _Stage(body)


def _check(module: nn.Module, example: Tensor, outputs: int) -> None:
    with blaming("The network", f"It was given x of shape {tuple(example.shape)}."):
        result = module(example)
    wanted = len(example), outputs
    if not isinstance(result, Tensor) or result.shape not in (wanted, wanted[: 1 + (outputs > 1)]):
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
        raise ModelError(
            f"For {len(example)} points the network must return a tensor of shape {wanted}, one "
            f"output for each target or class, but it returned {found}. Change its last layer."
        )
    others = torch.cat([example[:1], 2 * example[1:] + 1])
    if not torch.allclose(module(others)[0], result[0], rtol=1e-4, atol=1e-5, equal_nan=True):
        raise ModelError(
            "The network's output for one point depends on the other points, or on chance, even "
            "in evaluation mode. Use GroupNorm or LayerNorm in place of a batch norm without "
            "running statistics, and nn.Dropout in place of the dropout function."
        )


def _find_head(module: nn.Module, example: Tensor, outputs: int) -> str | None:
    """The name of the linear layer whose output is the module's, if there is one."""
    uses = [id(value) for _, value in module.named_parameters(remove_duplicate=False)]
    for name, layer in reversed(list(module.named_modules())):
        if type(layer) is nn.Linear and layer.out_features == outputs:
            is_plain = "weight" in dict(layer.named_parameters())
            is_tied = any(uses.count(id(value)) > 1 for value in layer.parameters())
            if is_plain and not is_tied and _ends_in(module, name, layer, example):
                return name
    return None


def _ends_in(module: nn.Module, name: str, layer: nn.Linear, example: Tensor) -> bool:
    """Try random weights, and large ones: zeros would hide whatever follows the layer."""
    prefix = f"{name}." if name else ""
    trial = {key: 10 * torch.randn_like(value) for key, value in layer.named_parameters()}
    expected = functional_call(module, {prefix + key: v for key, v in trial.items()}, example)
    try:
        last = _Stage(_without(module, name))({}, example).reshape(len(example), layer.in_features)
    except (RuntimeError, AttributeError):
        return False
    found = functional_call(layer, trial, last)
    return torch.allclose(found.flatten(), expected.flatten(), rtol=1e-4, atol=1e-4)


def _without(module: nn.Module, name: str) -> nn.Module:
    """`module` with an exit in place of a submodule. It shares all others."""
    if not name:
        return _Exit()
    first, _, rest = name.partition(".")
    result = copy.copy(module)
    result._modules = {**module._modules, first: _without(module.get_submodule(first), rest)}
    return result


def _chosen(adapt: str | Sequence[str], free: list[str], in_head: list[str]) -> list[str]:
    if not free:
        raise ModelError("The network has no parameter to learn. Unfreeze at least its last layer.")
    if adapt == "all":
        return free
    if adapt == "head":
        if not in_head:
            raise ModelError(
                "The network does not end in an nn.Linear that is free to learn, so it has no "
                f"head. Pass adapt='all', or name what adapts among {listing(free)}."
            )
        return in_head
    patterns = [adapt] if isinstance(adapt, str) else adapt
    for pattern in patterns:
        if not any(_is_within(name, pattern) for name in free):
            raise ModelError(
                f"adapt names {pattern!r}, which matches no parameter that is free to learn. Give "
                f"'head', 'all', or some of {listing(free)}."
            )
    return [name for name in free if any(_is_within(name, pattern) for pattern in patterns)]


def _is_within(name: str, pattern: str) -> bool:
    return not pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
