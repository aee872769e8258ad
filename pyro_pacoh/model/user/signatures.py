"""A user's function, called with the data that its arguments name."""

import copy
import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamHandler

from ...errors import ModelError
from ...likelihoods import Likelihood
from ...tasks.batch import MEASURES
from ..base import Model

# The per-row data that a function can ask for, and the option of `Tasks.from_frame` behind each.
OPTIONS = {
    **{name: name for name in (*MEASURES, "weights")},
    **dict.fromkeys(("observed", "gaps", "covariate_gaps"), "keep_missing"),
    "levels": "pooled",
}
# What a ready model's functions take: the first of these by position, and the others by name.
_IN_ORDER = ("x", "covariates", "y")
_READY = {
    "prior": {"gaps", "covariate_gaps", "levels"},
    "likelihood": {*MEASURES, "weights", "observed"},
}


class UserFunction:
    """A function with `leading` positional arguments, and further ones that are filled by name.

    Attributes:
        names: the further arguments.
        required: those of them without a default.
        is_ready: whether it is a model's own function, which takes all of a task's data.
    """

    def __init__(self, role: str, function: Callable[..., Any], leading: int, wanted: str) -> None:
        self.role, self.function, self._wanted = role, function, wanted
        try:
            signature = inspect.signature(_unwrapped(function))
            signature.bind_partial(*range(leading))
        except TypeError:
            raise self.mismatch() from None
        further = list(signature.parameters.values())[leading:]
        named = [p for p in further if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named)
        self.required = tuple(p.name for p in named if p.default is p.empty)
        self._next = next((p.name for p in named if p.kind <= p.POSITIONAL_OR_KEYWORD), None)
        owner = getattr(function, "__self__", function)
        self.is_ready = isinstance(owner, Model | Likelihood)
        self._is_variadic = any(p.kind == p.VAR_POSITIONAL for p in signature.parameters.values())

    def __call__(self, *leading: Any, **offered: Any) -> Any:
        given = {name: v for name, v in offered.items() if name in self.names or self.is_ready}
        if self.is_ready:  # a subclass may take *args, and so names nothing
            return self.function(
                *leading, *[given.pop(n) for n in _IN_ORDER if n in given], **given
            )
        if self._next in given:
            leading = (*leading, given.pop(self._next))
        return self.function(*leading, **given)

    def calling(self, function: Callable[..., Any]) -> "UserFunction":
        """The same arguments, passed to a copy of the function."""
        if function is self.function:
            return self
        twin = copy.copy(self)
        twin.function = function
        return twin

    def observe(self, y: Any, *leading: Any, **offered: Any) -> Any:
        """Call a function that takes the targets: as y, or else as its next argument."""
        target = self.target()
        return self(*leading, **offered | {target: y}) if target else self(*leading, y, **offered)

    def target(self) -> str | None:
        """The argument that takes the targets; None if that is `*args`."""
        if self.is_ready:
            return "y"
        if not (self._next or self._is_variadic or "y" in self.names):
            raise self.mismatch()
        return "y" if "y" in self.names else self._next

    def asks(self, *besides: str | None) -> set[str]:
        """The per-row data that it takes, apart from arguments with another meaning."""
        if self.is_ready:
            return _READY[self.role]
        return set(self.names) & OPTIONS.keys() - set(besides)

    def check_required(self, available: Collection[str | None]) -> None:
        """Refuse an argument that nothing can fill."""
        for name in (n for n in self.required if n not in available and not self.is_ready):
            if option := (OPTIONS | {"covariates": "covariates"}).get(name):
                raise self.lacks(name, option)
            raise self.mismatch()

    def lacks(self, name: str, option: str) -> ModelError:
        """The error for an argument whose data the tasks do not have."""
        return ModelError(
            f"{self.role} takes {name}, but the tasks have none. Build them with {option}=."
        )

    def mismatch(self) -> ModelError:
        """The error for a function with the wrong arguments."""
        return ModelError(
            f"{self.role} must be a function of {self._wanted}, not {self.function!r}."
        )

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def _unwrapped(function: Any) -> Any:
    """The function under any of Pyro's handlers, which hide its signature."""
    if isinstance(function, ReparamHandler):
        return _unwrapped(function.fn)
    if isinstance(function, partial) and isinstance(inner := function.func, partial):
        is_handled = len(inner.args) == 2 and isinstance(inner.args[0], Messenger)
        return _unwrapped(inner.args[1]) if is_handled else function
    return function.forward if isinstance(function, torch.nn.Module) else function
