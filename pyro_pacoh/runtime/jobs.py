"""Independent jobs, run on this machine's cores or on any `concurrent.futures` executor."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any, Protocol, TypeVar

import loky
import torch
from tqdm.auto import tqdm

from ..errors import InputError
from .pickling import JobPickler, Pickled, result_of, run_pickled, users_modules

_SECONDS_BEFORE_STARTING = 0.3
_IDLE_SECONDS = 120
_BRIEF_SECONDS = 2.0
_MOST_WORKERS = 15  # each holds its own torch, about 400 MB
_MOST_BYTES = 2**31  # of the workers' copies of the data

_POOL_IN_USE = threading.Lock()
_IS_WORKER = threading.Event()

Jobs = list[tuple[Any, ...]]
Results = Iterator[tuple[int, Any]]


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
    *,
    is_local: bool = False,
) -> list[Result]:
    """The results of `finished`, in the order of the `arguments`.

    >>> run_jobs(pow, [(2, 3), (3, 2)])
    [8, 9]
    """
    results = dict(finished(function, arguments, executor, progress, is_local=is_local))
    return [results[position] for position in sorted(results)]


def finished(
    function: Callable[..., Result],
    arguments: Iterable[tuple[Any, ...]],
    executor: Executor | None = None,
    progress: str | None = None,
    *,
    is_local: bool = False,
) -> Iterator[tuple[int, Result]]:
    """The position and the result of `function(*each)` for each of `arguments`, as they come.

    Without an executor the jobs share the machine's cores, or with `is_local` stay in this process.
    Give each job its own seed, so that the results do not depend on where they run. The first
    error, Ctrl-C or leaving the loop cancels the jobs that have not started. `progress` labels a
    bar.
    """
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(
            f"executor must be a concurrent.futures executor, such as ProcessPoolExecutor(4), a "
            f"Dask Client or None, not {executor!r}."
        )
    jobs = list(arguments)
    if executor is not None:
        results = _on_executor(function, jobs, executor)
    elif is_local or len(jobs) < 2 or _cores() < 2:
        results = _in_turn(function, jobs)
    else:
        results = _on_cores(function, jobs)
    with progress_bar(progress, len(jobs), is_brief=is_local) as bar:
        for each in results:
            bar.update()
            yield each


def progress_bar(label: str | None, count: int, is_brief: bool) -> tqdm:
    """A bar for `count` jobs. Work that `is_brief` as a rule has one only once it proves long."""
    is_shown = bool(label) and (count > 1 or not is_brief)
    return tqdm(desc=label, total=count, disable=not is_shown, delay=_BRIEF_SECONDS * is_brief)


def uninterrupted(fit: Fit) -> Fit:
    """The fit, unless Ctrl-C cut it short: in a loop of fits, that must end the loop."""
    if fit.interrupted:
        raise KeyboardInterrupt
    return fit


def is_worker() -> bool:
    """Whether a job that raises an error here will get another try in the calling process."""
    return _IS_WORKER.is_set()


def _in_turn(function: Callable[..., Any], jobs: Jobs) -> Results:
    for position, job in enumerate(jobs):
        yield position, function(*job)


def _on_executor(function: Callable[..., Any], jobs: Jobs, executor: Any) -> Results:
    if isinstance(executor, ThreadPoolExecutor):
        yield from _completed([executor.submit(function, *job) for job in jobs])
        return
    try:
        pickled = list(map(JobPickler(function), jobs))
    except Exception as error:  # a user's objects may refuse in any way
        raise InputError(
            f"The model or the data cannot be sent to the executor ({error}). Keep open files, "
            "locks and the like out of your functions and classes, or leave out executor=."
        ) from error
    # As a task of its own, each part reaches a Dask cluster once, however many jobs share it.
    if hasattr(executor, "get_executor"):  # a Dask Client, whose own futures are of another kind
        client, executor = executor, executor.get_executor(pure=False)
    else:  # Dask's executor has no public way back to its client
        client = getattr(executor, "_client", None) if _is_dasks(executor) else None
    send = cache(partial(client.submit, bytes, pure=False)) if client else bytes
    futures = [executor.submit(run_pickled, *(send(part.data) for part in job)) for job in pickled]
    for position, reply in _completed(futures):
        yield position, result_of(pickled[position], reply)


def _is_dasks(executor: Executor) -> bool:
    return type(executor).__module__.startswith("distributed.")


def _completed(futures: list[Future[Any]]) -> Results:
    positions = {future: position for position, future in enumerate(futures)}
    try:
        yield from ((positions[future], future.result()) for future in as_completed(futures))
    finally:
        for future in futures:
            future.cancel()


def _cores() -> int:
    """How many to use: no more than torch may, and one in a process that is itself a worker."""
    is_frozen = getattr(sys, "frozen", False)  # a worker would start the whole application
    if multiprocessing.parent_process() or torch.cuda.is_initialized() or is_frozen:
        return 1
    return min(torch.get_num_threads(), loky.cpu_count())


def _on_cores(function: Callable[..., Any], jobs: Jobs) -> Results:
    """This process takes jobs from the front, and loky's workers take them from the back.

    A job that cannot be sent, or that fails in a worker, runs here. Errors are thus raised here.
    """
    modules, pickled = users_modules(), {}
    pickler = JobPickler(function, by_value=list(modules.values()))
    for position in reversed(range(1, len(jobs))):
        with suppress(Exception):  # a user's objects may refuse in any way
            pickled[position] = pickler(jobs[position])
    size = max((sum(len(part.data) for part in job) for job in pickled.values()), default=1)
    count = min(len(pickled), _cores() - 1, _MOST_WORKERS, _MOST_BYTES // size)
    threads = _cores() // (count + 1)
    with _on_workers(pickled, count, partial(_work, threads, list(modules))) as futures:
        own_threads = threads if futures else torch.get_num_threads()

        def fetched(position: int) -> tuple[int, Any]:
            future = futures.pop(position, None)
            if future and not future.cancel() and not future.exception():
                return position, result_of(pickled[position], future.result())
            with _threads(own_threads):
                return position, function(*jobs[position])

        left = list(range(len(jobs)))
        while left:
            own = fetched(left.pop(0))
            # This one comes last: if Ctrl-C has cut it short, the caller takes no more.
            for position in [at for at in left if at in futures and _succeeded(futures[at])]:
                left.remove(position)
                yield fetched(position)
            yield own


def _succeeded(future: Future[Any]) -> bool:
    return future.done() and not future.exception()


@contextmanager
def _on_workers(
    jobs: dict[int, list[Pickled]], count: int, work: Callable[..., bytes]
) -> Iterator[dict[int, Future[bytes]]]:
    """Futures that can be cancelled until a worker is ready for them, as loky's own cannot.

    So short jobs never wait for a worker to import torch. There are no futures while another call
    has the workers, or if the system allows no processes.
    """
    pool: Any = None
    is_over = threading.Event()

    def wait_for_a_worker() -> None:
        if not is_over.wait(_SECONDS_BEFORE_STARTING):
            with suppress(RuntimeError, OSError):  # its jobs will fail too, and come back
                pool.submit(_set_up).result()

    def ask(job: list[Pickled]) -> bytes:
        return pool.submit(work, *(part.data for part in job)).result()

    def stop() -> None:
        is_over.set()
        feeders.shutdown(wait=False, cancel_futures=True)
        begun = [future for future in futures.values() if not future.cancelled()]
        if any(not each.done() or isinstance(each.exception(), BrokenExecutor) for each in begun):
            pool.shutdown(wait=False, kill_workers=True)
            _pool.cache_clear()

    futures: dict[int, Future[bytes]] = {}
    with ExitStack() as undo:
        if count and _POOL_IN_USE.acquire(blocking=False):
            undo.callback(_POOL_IN_USE.release)
            with suppress(OSError, NotImplementedError):
                pool = _pool(count, os.getcwd(), tuple(sys.path), tuple(os.environ.items()))
                feeders = ThreadPoolExecutor(count, initializer=wait_for_a_worker)
                undo.callback(stop)
                futures |= {position: feeders.submit(ask, job) for position, job in jobs.items()}
        yield dict(futures)


@lru_cache(maxsize=1)
def _pool(count: int, *inherited: Any) -> Any:
    """Workers that stay for the next call, unless what they have `inherited` has changed.

    loky starts them without importing the main script, which so needs no guard.
    """
    # Ctrl-C is the caller's business, also during the seconds that importing torch takes.
    deaf = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    return loky.ProcessPoolExecutor(count, timeout=_IDLE_SECONDS, **deaf)


def _work(threads: int, modules: list[str], *parts: bytes) -> bytes:
    _set_up()
    torch.set_num_threads(threads)
    # A job that imports one of the user's modules fails: its file may differ from the module.
    sys.modules.update(dict.fromkeys(modules))  # type: ignore[arg-type]
    return run_pickled(*parts)


@cache
def _set_up() -> None:
    _IS_WORKER.set()
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  # progress bars are the caller's business
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _end_with(caller: int) -> None:
    """If the caller is killed, nobody reads the result, and writing it would block for ever."""
    while os.getppid() == caller:
        time.sleep(1)
    os._exit(1)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
