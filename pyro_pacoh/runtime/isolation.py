"""Keeps the library's use of Pyro and torch apart from the caller's."""

import multiprocessing
import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import numpy as np
import pyro
import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR

from ..settings import check_count

# Pyro's handler stack and torch's random stream belong to the process, not to a thread.
_LOCK = threading.RLock()
_VALIDATION_SWITCHES = [name for name in pyro.settings.get() if name.startswith("validate_")]


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """Run with a private param store, handler stack and random stream, and torch's usual modes.

    Without a seed the stream is a fresh one. The caller's own is left as it was either way.
    """
    survive_fork()
    with (
        _LOCK,
        pyro.poutine.block(),
        _no_plates(),
        pyro.get_param_store().scope(),
        validation(False),
        seeded(chosen_seed(seed)),
        _usual_modes(),
    ):
        yield


def survive_fork() -> None:
    """Use one thread in a forked process, where OpenMP would wait for its parent's threads."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method(True) == "fork":
        torch.set_num_threads(1)


@contextmanager
def _usual_modes() -> Iterator[None]:
    """Autograd on; and off, what a caller may have set for their own networks."""
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                modes.enter_context(torch.autocast(device, enabled=False))
        if torch.is_anomaly_enabled():  # it would stop at each NaN that a mask discards
            modes.enter_context(torch.autograd.set_detect_anomaly(False))
        if not torch.empty(0).is_cpu:
            modes.enter_context(torch.device("cpu"))
        with suppress(RuntimeError):  # torch refuses to tell, if it was set backend by backend
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                modes.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Draw from the stream of `seed`, or from the present one; then put the present one back."""
    generators = [torch.default_generator]
    generators += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    states = [generator.get_state() for generator in generators]
    try:
        if seed is not None:
            reseed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def validation(enabled: bool) -> AbstractContextManager[None]:
    """Switch the checks of Pyro and torch, whose branches on values `vmap` cannot take."""
    return pyro.settings.context(**dict.fromkeys(_VALIDATION_SWITCHES, enabled))


@contextmanager
def _no_plates() -> Iterator[None]:
    """`poutine.block` hides a caller's plates, but not the dimensions that they have taken."""
    taken, _DIM_ALLOCATOR._stack = _DIM_ALLOCATOR._stack, []
    try:
        yield
    finally:
        _DIM_ALLOCATOR._stack = taken


def reseed(seed: int) -> None:
    """A quick `torch.manual_seed` that queues nothing for devices that are not in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def chosen_seed(seed: int | None) -> int:
    """The user's seed, checked, or a fresh one."""
    if seed is None:
        return secrets.randbits(32)
    check_count("seed", seed, least=0)
    return int(seed) % 2**64


def child_seed(seed: int, *path: int) -> int:
    """An independent seed for one part of a job, such as a chain or a step."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])
