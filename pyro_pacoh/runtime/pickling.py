"""A job as bytes for another process, where it runs as it would here, and its result's way back.

The user's code comes back by reference, so a result holds their very functions and classes.
"""

import io
import os
import pickle
import site
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import pyro
import torch

from ..errors import warn
from ..settings import registry
from .isolation import survive_fork

_LIBRARY_FOLDERS = tuple(
    f"{folder}{os.sep}"
    for folder in (
        Path(__file__).parents[1],
        *pyro.__path__,  # a copy would have a handler stack of its own
        *torch.__path__,
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
_PICKLING = threading.Lock()  # cloudpickle has one list of the modules that travel by value
_RUNNING = threading.RLock()  # a worker's threads share the settings and the warning filters


class Pickled(NamedTuple):
    """A value's bytes, and the functions, classes and modules in it."""

    data: bytes
    code: list[Any]


class JobPickler:
    """Pickles the jobs of one call. An argument that several of them share is pickled once.

    Args:
        by_value: modules to send as they are now, since their files may say something else.
    """

    def __init__(self, function: Callable[..., Any], by_value: Sequence[ModuleType] = ()) -> None:
        self._head = (torch.get_default_dtype(), pyro.settings.get(), dict(registry), function)
        self._by_value = by_value
        self._known: dict[int, Pickled] = {}

    def __call__(self, arguments: tuple[Any, ...]) -> list[Pickled]:
        """The parts whose `data` make a job for `run_pickled`."""
        with _PICKLING, ExitStack() as undo:
            registered = cloudpickle.list_registry_pickle_by_value()
            for module in self._by_value:
                if module.__name__ not in registered:
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
            for value in (self._head, *arguments):
                if id(value) not in self._known:
                    self._known[id(value)] = _pickled(value)
        return [self._known[id(value)] for value in (self._head, *arguments)]


def run_pickled(*parts: bytes) -> bytes:
    """Run a job with its caller's settings, and pickle its result and its warnings."""
    survive_fork()
    with _RUNNING:
        readers = [pickle.Unpickler(io.BytesIO(part)) for part in parts]
        (*settings, function), *arguments = (reader.load() for reader in readers)
        code = [each for reader in readers for each in reader.load()]
        with _callers(*settings), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)  # the caller's filters decide
            result = function(*arguments)
    file = io.BytesIO()
    _ResultPickler(file, code).dump((result, [(str(w.message), w.category) for w in caught]))
    return file.getvalue()


def result_of(job: list[Pickled], reply: bytes) -> Any:
    """The result in the reply of `run_pickled`. The job's warnings are issued here."""
    code = [each for part in job for each in part.code]
    result, caught = _ResultUnpickler(reply, code).load()
    for message, category in caught:
        warn(message, category)
    return result


def users_modules() -> dict[str, ModuleType]:
    """The imported modules that are not installed, but for `__main__` and generated code."""
    modules = sys.modules.copy().items()
    return {name: module for name, module in modules if name[0] != "_" and _is_the_users(module)}


def _is_the_users(module: object) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    path = object.__getattribute__(module, "__dict__").get("__file__")  # a lazy one stays unloaded
    if not isinstance(path, str) or path.startswith(_LIBRARY_FOLDERS):
        return False
    return os.path.isabs(path) and f"{os.sep}site-packages{os.sep}" not in path


@contextmanager
def _callers(dtype: torch.dtype, settings: dict[str, Any], names: dict[str, Any]) -> Iterator[None]:
    """Take on the caller's default dtype, Pyro's settings and registered names for a while."""
    own_dtype, own_names = torch.get_default_dtype(), dict(registry)
    known = {name: settings[name] for name in pyro.settings.get() if name in settings}
    torch.set_default_dtype(dtype)
    registry.update(names)
    try:
        with pyro.settings.context(**known):
            yield
    finally:
        torch.set_default_dtype(own_dtype)
        registry.update(own_names)
        for name in names.keys() - own_names.keys():
            del registry[name]


def _pickled(value: Any) -> Pickled:
    file = io.BytesIO()
    pickler = _CodeNotingPickler(file)
    pickler.dump(value)
    code = list(pickler.code)
    pickler.dump(code)  # as references into the first pickle
    return Pickled(file.getvalue(), code)


class _CodeNotingPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.code: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType | type | ModuleType):
            self.code.append(obj)
        return super().reducer_override(obj)


class _ResultPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, code: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(each): place for place, each in enumerate(code)}

    def persistent_id(self, obj: Any) -> int | None:
        return self._places.get(id(obj))


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, reply: bytes, code: list[Any]) -> None:
        super().__init__(io.BytesIO(reply))
        self._code = code

    def persistent_load(self, place: int) -> Any:
        return self._code[place]
