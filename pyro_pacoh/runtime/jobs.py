"""Independent jobs, run here or on any `concurrent.futures` executor."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, as_completed
from typing import Any, Protocol, TypeVar

from tqdm.auto import tqdm

from ..errors import InputError


class _Interruptible(Protocol):
    @property
    def interrupted(self) -> bool: ...


Result = TypeVar("Result")
Fit = TypeVar("Fit", bound=_Interruptible)


def run_jobs(
    function: Callable[..., Result],
    arguments: Iterable[tuple[Any, ...]],
    executor: Executor | None = None,
    progress: str | None = None,
) -> list[Result]:
    """`function(*each)` for each of `arguments`, in their order. `progress` labels a bar.

    For a pool of processes, `function` must be defined at the top of a module. Give each job its
    own seed, so that the results do not depend on where they run. The first error, or Ctrl-C,
    cancels the jobs that have not started.

    >>> run_jobs(pow, [(2, 3), (3, 2)])
    [8, 9]
    """
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(
            f"executor must be a concurrent.futures executor, such as ProcessPoolExecutor(4), or "
            f"None, not {executor!r}."
        )
    jobs = list(arguments)
    with tqdm(desc=progress, total=len(jobs), disable=not progress) as bar:
        if executor is None:
            results = []
            for job in jobs:
                results.append(function(*job))
                bar.update()
            return results
        futures = [executor.submit(function, *job) for job in jobs]
        try:
            for future in as_completed(futures):
                future.result()
                bar.update()
        finally:
            for future in futures:
                future.cancel()
    return [future.result() for future in futures]


def uninterrupted(fit: Fit) -> Fit:
    """The fit, unless Ctrl-C cut it short: in a loop of fits, that must end the loop."""
    if fit.interrupted:
        raise KeyboardInterrupt
    return fit
