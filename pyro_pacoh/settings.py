"""Settings objects: checked when they are made, and saved as JSON by name, never as code."""

import dataclasses
import importlib
import math
import numbers
import pkgutil
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from .errors import FormatError, InputError

_PACKAGES_WITH_SETTINGS = (
    "auto",
    "baselines",
    "families",
    "inference",
    "likelihoods",
    "model",
    "objectives",
)
_MOST_PLAIN = 64

Code = TypeVar("Code")


def is_ours(code: Any) -> bool:
    """Whether a class or a function is the library's, and not a user's."""
    return str(getattr(code, "__module__", "")).startswith(f"{__package__}.")


class Settings:
    """The base of the dataclasses that a saved prior may name.

    A class is saved as "Kind.Name", where Kind is its ancestor just below `Settings`. A class can
    therefore move between files, but its name and fields are part of the file format.
    """

    _saved_classes: ClassVar[dict[str, type["Settings"]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_ours(cls):
            known = cls._saved_classes.setdefault(_saved_name(cls), cls)
            if known.__module__ != cls.__module__:
                raise TypeError(f"{cls} and {known} would be saved under one name.")


registry: dict[str, Any] = {}


def register(code: Code, name: str | None = None) -> Code:
    """Let fits that use your own kernel, mean, likelihood, method or guide be saved whole.

    A file then holds its name and its fields, never its code, so it must also be registered in
    the program that loads the file. Use it as a decorator. A registered method that sets `name`
    can be asked for by that name.

    Args:
        code: a frozen dataclass that subclasses one of the library's parts, or a guide function.
        name: what a file calls it; by default its own name. Registering a name again replaces it.
    """
    is_settings = isinstance(code, type) and issubclass(code, Settings)
    if not (dataclasses.is_dataclass(code) if is_settings else callable(code)):
        raise InputError(
            f"{code!r} cannot be registered. Give a guide, or the class of a kernel, mean, "
            "likelihood or method with @dataclass(frozen=True) applied first."
        )
    name = name or getattr(code, "__name__", "")
    if not name.isidentifier():
        raise InputError(f'{code!r} needs a name. Write register(..., name="my_guide").')
    registry[name] = code
    return code


def registered_classes(kind: type) -> list[Any]:
    """The registered subclasses of `kind`."""
    return [c for c in registry.values() if isinstance(c, type) and issubclass(c, kind)]


class NotSavableError(Exception):
    """A value holds the user's own code, which no file can."""


def _saved_name(cls: type) -> str:
    return f"{cls.__mro__[cls.__mro__.index(Settings) - 1].__name__}.{cls.__name__}"


def encode(value: Any) -> Any:
    """Turn settings, and the plain values in them, into strict JSON."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    if isinstance(value, partial) and not value.args:
        return {"partial": encode(value.func), "keywords": encode(value.keywords)}
    for kind, table in (("registered", registry), ("autoguide", _autoguides())):
        if names := [name for name, each in table.items() if each is value]:
            return {kind: names[-1]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        is_ours = type(value) in Settings._saved_classes.values()
        if is_ours or type(value) in registered_classes(Settings):
            names = [field.name for field in dataclasses.fields(value) if field.init]
            fields = {name: encode(getattr(value, name)) for name in names}
            named = {"type": _saved_name(type(value))} if is_ours else encode(type(value))
            return named | {"fields": fields}
    raise NotSavableError(type(value).__name__)


def _autoguides() -> dict[str, Any]:
    """Pyro's autoguides and their ways to initialise."""
    module = importlib.import_module("pyro.infer.autoguide")
    return {
        name: vars(module)[name] for name in module.__all__ if name.startswith(("Auto", "init_"))
    }


def plain_settings(value: Any, path: str = "model") -> dict[str, str]:
    """The numbers, words and kinds of parts within settings that hold the user's code, by path.

    A file cannot hold that code, but by these it can tell that the code is given other settings.
    """
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return plain_settings(value.tolist(), path) if math.prod(value.shape) <= _MOST_PLAIN else {}
    if value is None or isinstance(value, str):
        return {path: repr(value)}
    if isinstance(value, numbers.Real):
        return {path: f"{float(value):.6g}"}  # the same in single precision
    if isinstance(value, tuple | list | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        found, parts = {f"len({path})": str(len(value))}, {f"{path}[{k!r}]": v for k, v in items}
    elif isinstance(value, Settings):
        found = {f"type({path})": type(value).__name__}
        parts = {f"{path}.{k}": v for k, v in vars(value).items() if _is_setting(value, k)}
    else:
        return {}
    for name, part in parts.items():
        found |= plain_settings(part, name)
    return found


def _is_setting(owner: Any, name: str) -> bool:
    """Whether an attribute was given, and not worked out and cached."""
    return not name.startswith("_") and not isinstance(
        getattr(type(owner), name, None), cached_property
    )


def decode(value: Any) -> Any:
    """The inverse of `encode`; sequences come back as tuples."""
    if isinstance(value, list):
        return tuple(decode(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    if "dict" in value:
        return {key: decode(item) for key, item in value["dict"].items()}
    if "partial" in value:
        return partial(decode(value["partial"]), **decode(value["keywords"]))
    if "autoguide" in value:
        return _autoguides()[value["autoguide"]]
    code = _saved_class(value["type"]) if "type" in value else _registered_code(value["registered"])
    if "fields" not in value:
        return code
    if not (isinstance(code, type) and issubclass(code, Settings)):
        raise FormatError(f"The file takes {code!r} for a class of settings. Register that class.")
    return code(**{name: decode(item) for name, item in value["fields"].items()})


def _registered_code(name: str) -> Any:
    if name not in registry:
        raise FormatError(
            f"The file uses your own {name}, whose code it cannot hold. Before loading, import "
            f"the module that registers it, or call register({name})."
        )
    return registry[name]


def _saved_class(name: str) -> type[Settings]:
    if name not in Settings._saved_classes:
        _import_all_settings()
    if name not in Settings._saved_classes:
        raise FormatError(f"The file uses {name!r}, which this release lacks. Upgrade pyro-pacoh.")
    return Settings._saved_classes[name]


def settings_classes(kind: type) -> list[Any]:
    """The library's own subclasses of `kind`."""
    _import_all_settings()
    return [each for each in Settings._saved_classes.values() if issubclass(each, kind)]


def _import_all_settings() -> None:
    for name in _PACKAGES_WITH_SETTINGS:
        package = importlib.import_module(f"{__package__}.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_positive(name: str, value: Any, *, infinite: bool = False) -> None:
    """Refuse anything but a positive number, which must be finite unless `infinite`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not value > 0 or (math.isinf(value) and not infinite):
        allowed = "a positive number or math.inf" if infinite else "a positive, finite number"
        raise InputError(f"{name} must be {allowed}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_part(name: str, value: Any, kind: type, example: str) -> None:
    """Refuse anything but an instance of `kind`."""
    if not isinstance(value, kind):
        is_class = isinstance(value, type) and issubclass(value, kind)
        cure = f"Write {value.__name__}() with brackets" if is_class else f"Try {example}"
        raise InputError(f"{name} must be a {kind.__name__}, not {value!r}. {cure}.")


def check_dtype(dtype: Any) -> None:
    """Refuse a dtype in which torch cannot factorise a matrix."""
    if dtype not in (torch.float32, torch.float64):
        raise InputError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")


def checked_device(device: torch.device | str | None) -> torch.device:
    """The device, by default the CPU, if torch can use it."""
    try:
        return torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f'torch cannot use device={device!r} ({error}). Try "cpu".') from None


def check_level(level: Any) -> None:
    """Refuse anything but one probability strictly between 0 and 1."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"The level must be a number between 0 and 1, such as 0.9, not {level!r}.")
