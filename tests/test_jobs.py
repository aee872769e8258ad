"""Jobs in other processes: the same results, and the user's code left as it was."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import loky
import pyro
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import settings
from pyro_pacoh.auto.members import Member, Trainer
from pyro_pacoh.auto.running import Contest
from pyro_pacoh.fitting.chains import Options
from pyro_pacoh.runtime import jobs, pickling
from pyro_pacoh.runtime.jobs import finished, run_jobs
from tests import conjugate

FACTOR = 2


class Box:
    def factor(self):
        return FACTOR


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # or each test would start its own worker
    monkeypatch.setattr(jobs, "_cores", lambda: 2)
    monkeypatch.setattr(jobs, "_SECONDS_BEFORE_STARTING", 0)


@pytest.fixture
def all_but_the_first_elsewhere(two_cores, monkeypatch):
    """This process waits for the worker, however long that needs to start. Gives its futures."""
    on_workers, sent = jobs._on_workers, []

    @contextmanager
    def patient(*arguments):
        with on_workers(*arguments) as futures:
            sent.extend(futures.values())
            wait(sent, timeout=300)
            yield futures

    monkeypatch.setattr(jobs, "_on_workers", patient)
    return sent


def test_the_users_module_travels_as_it_is_now_and_comes_back_itself(
    all_but_the_first_elsewhere, monkeypatch
):
    monkeypatch.setitem(globals(), "FACTOR", 5)
    method = Box.factor
    _, (process, factor, box, returned) = run_jobs(
        lambda box: (os.getpid(), box.factor(), box, type(box).factor), [(Box(),)] * 2
    )
    assert process != os.getpid()
    assert factor == 5
    assert type(box) is Box
    assert returned is method is Box.factor


def test_a_worker_does_jobs_and_passes_on_their_warnings(all_but_the_first_elsewhere):
    def job(number):
        if number:
            warnings.warn("from afar", pacoh.ReliabilityWarning, stacklevel=1)
        return os.getpid(), torch.get_default_dtype()

    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(pacoh.ReliabilityWarning, match="from afar"):
            here, there = run_jobs(job, [(0,), (1,)])
    finally:
        torch.set_default_dtype(torch.float32)
    assert here[0] == os.getpid() != there[0]
    assert there[1] == torch.float64
    assert torch.get_num_threads() == 1


def _fits():
    options = {"seed": 0, "progress": False}
    tasks = pacoh.datasets.Sinusoid().tasks(6)
    with warnings.catch_warnings(action="ignore", category=pacoh.ApproximationWarning):
        chains = pacoh.fit(conjugate.model(), conjugate.tasks([3, 4]), steps=3, chains=3, **options)
    stack = pacoh.fit(pacoh.Auto(members=["mixed", "scaled"]), tasks, **options)
    folds = pacoh.cross_validate(pacoh.Linear(), tasks, folds=2, steps=3, **options)
    return chains.priors, stack.adapt([0.0], [5.0]).predict([1.0]).mean, folds.rmse


def test_chains_members_and_folds_give_the_results_of_one_process(request):
    alone = _fits()
    sent = request.getfixturevalue("all_but_the_first_elsewhere")
    for found, wanted in zip(_fits(), alone, strict=True):
        assert found == pytest.approx(wanted, rel=1e-9)
    assert {future.exception() for future in sent} == {None}  # none fell back on this process


def test_what_cannot_be_sent_or_fails_elsewhere_runs_here(all_but_the_first_elsewhere):
    home = os.getpid()

    def job(_):
        if os.getpid() != home:
            raise RuntimeError
        return "done"

    assert run_jobs(job, [(0,), (threading.Lock(),), (2,)]) == ["done"] * 3
    with pytest.raises(ZeroDivisionError):
        run_jobs(divmod, [(1, 1), (1, 0)])


def test_one_thread_for_torch_means_one_core():
    assert torch.get_num_threads() == jobs._cores() == 1


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it looks at a process by a signal")
def test_leaving_early_ends_the_workers_job(two_cores, tmp_path):
    def job(path, is_endless):
        if is_endless:
            path.with_suffix(".new").write_text(str(os.getpid()))
            path.with_suffix(".new").rename(path)
        while is_endless or not path.exists():
            time.sleep(0.05)

    path = tmp_path / "pid"
    for _ in finished(job, [(path, False), (path, True)]):
        break

    def signal_for_a_minute():
        for _ in range(1200):
            os.kill(int(path.read_text()), signal.SIGCONT)
            time.sleep(0.05)

    with pytest.raises(ProcessLookupError):
        signal_for_a_minute()


@pytest.mark.slow
@pytest.mark.skipif(loky.cpu_count() < 2, reason="there is one core")
def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, pathlib, time, torch\n"
        "from pyro_pacoh.runtime.jobs import run_jobs\n"
        "torch.set_num_threads(2)\n"
        "print('started')\n"
        "flag = pathlib.Path(__file__).with_name('flag')\n"
        "def job(is_last):\n"
        "    if is_last: run_jobs(flag.touch, [()])\n"  # this makes a progress bar there
        "    while not flag.exists(): time.sleep(0.05)\n"
        "    return os.getpid()\n"
        "print(len(set(run_jobs(job, [(False,), (True,)]))))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(pacoh.__file__).parents[1])}
    ran = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, timeout=300, env=environment
    )
    assert (ran.stdout.split(), ran.stderr) == (["started", "2"], "")


def test_a_job_that_exits_in_a_worker_exits_here(all_but_the_first_elsewhere):
    with pytest.raises(SystemExit):
        run_jobs(lambda code: code and sys.exit(code), [(0,), (1,)])


def test_a_waiting_worker_follows_the_callers_folder_and_environment(
    all_but_the_first_elsewhere, monkeypatch, tmp_path
):
    def job():
        return os.getpid(), Path.cwd(), os.environ.get("SURVEY")

    run_jobs(job, [(), ()])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SURVEY", "second")
    here, there = run_jobs(job, [(), ()])
    assert here[0] != there[0]
    assert here[1:] == there[1:]


def test_a_worker_never_reads_the_users_module_from_its_file(
    all_but_the_first_elsewhere, monkeypatch, tmp_path
):
    def job():
        import own_constants

        return own_constants.SCALE

    (tmp_path / "own_constants.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "own_constants", None)  # so that it is gone afterwards
    del sys.modules["own_constants"]
    assert run_jobs(job, [(), ()]) == [1, 1]
    sys.modules["own_constants"].SCALE = 2
    assert run_jobs(job, [(), ()]) == [2, 2]


@pytest.mark.parametrize(
    ("path", "is_own"),
    [
        (f"{Path(pacoh.__file__).parent}_study/model.py", True),
        (pacoh.__file__, False),
        ("/overlay/site-packages/gpytorch/__init__.py", False),
        (torch.ops.__file__, False),
    ],
)
def test_whose_module_it_is(path, is_own):
    module = ModuleType("some")
    module.__file__ = path
    assert pickling._is_the_users(module) == is_own


def test_a_member_that_fails_only_in_a_worker_is_not_lost(all_but_the_first_elsewhere):
    home = os.getpid()

    def plan(name, _):
        if os.getpid() != home:
            raise pacoh.InputError("Only the caller has registered that method.")
        yield Member(name, None, None)

    plans = {name: partial(plan, name) for name in "ab"}
    contest = Contest(Trainer(*[None] * 6), Options(progress=False))
    contest.run(plans, "members")
    assert ([each.name for each in contest.members], contest.notes) == (["a", "b"], [])


def test_what_workers_have_finished_comes_before_a_job_that_ends_later(two_cores, tmp_path):
    """So it is kept when Ctrl-C cuts that job short."""

    def job(position):
        (tmp_path / str(position)).touch()
        while not position and not (tmp_path / "1").exists():
            time.sleep(0.02)

    order = [position for position, _ in finished(job, [(0,), (1,), (2,)])]
    assert order.index(2) < order.index(0)


def test_a_job_is_not_queued_behind_those_of_another_call(two_cores, tmp_path):
    def wait_for(name):
        end = time.monotonic() + 60
        while not (tmp_path / name).exists():
            assert time.monotonic() < end
            time.sleep(0.02)

    def job(begun, awaited):
        (tmp_path / begun).touch()
        wait_for(awaited)

    def inner(is_first):
        if is_first:  # the worker moves on to its second job, and has time to be offered another
            job("go on", "second")
            time.sleep(0.2)

    outer = finished(job, [("own", "first"), ("second", "end"), ("first", "go on")])
    assert next(outer)[0] == 0
    run_jobs(inner, [(True,), (False,)])
    (tmp_path / "end").touch()
    assert sorted(position for position, _ in outer) == [1, 2]


def test_copies_of_the_data_are_limited(all_but_the_first_elsewhere, monkeypatch):
    monkeypatch.setattr(jobs, "_MOST_BYTES", 10**6)
    for size, processes in ((600_000, 2), (1_200_000, 1)):
        assert len(set(run_jobs(lambda _: os.getpid(), [(bytes(size),)] * 3))) == processes


def test_short_jobs_start_no_worker(monkeypatch):
    monkeypatch.setattr(jobs, "_cores", lambda: 2)
    monkeypatch.setattr(jobs, "_SECONDS_BEFORE_STARTING", 300)
    assert run_jobs(os.getpid, [()] * 3) == [os.getpid()] * 3


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix" or loky.cpu_count() < 2, reason="no signal, or one core")
def test_a_worker_does_not_outlive_a_killed_caller():
    script = (
        "import os, time, torch\n"
        "from pyro_pacoh.runtime.jobs import run_jobs\n"
        "torch.set_num_threads(2)\n"
        "def job(caller):\n"
        "    if os.getpid() != caller: os.kill(caller, 9)\n"
        "    time.sleep(200)\n"
        "run_jobs(job, [(os.getpid(),)] * 2)\n"
    )
    # The output ends only when every process that shares it has.
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=150)
    assert ran.returncode == -9


def test_an_executors_worker_has_the_callers_settings_for_the_job_only(monkeypatch):
    @dataclass(frozen=True)
    class Mine(pacoh.MAP):
        name = "mine"

    def state():
        jitter = pyro.settings.get("cholesky_relative_jitter")
        return torch.get_default_dtype(), jitter, settings.registered_classes(pacoh.MAP)

    def job():
        warnings.warn("from afar", pacoh.ReliabilityWarning, stacklevel=1)
        return state()

    with loky.ProcessPoolExecutor(1) as pool, pyro.settings.context(cholesky_relative_jitter=9.0):
        monkeypatch.setitem(settings.registry, "Mine", Mine)
        torch.set_default_dtype(torch.float64)
        try:
            with pytest.warns(pacoh.ReliabilityWarning, match="from afar"):
                assert run_jobs(job, [()], pool) == [(torch.float64, 9.0, [Mine])]
        finally:
            torch.set_default_dtype(torch.float32)
        assert pool.submit(state).result() == (torch.float32, 4.0, [])


def test_what_an_executor_cannot_be_sent_is_named():
    with ProcessPoolExecutor(1) as pool, pytest.raises(pacoh.InputError, match=r"sent.*lock"):
        run_jobs(id, [(threading.Lock(),)], pool)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_does_not_wait_for_its_parents_threads():
    def job():
        return float(torch.ones(10**6).exp().log().sum())

    class Impatient(Executor):
        def submit(self, function, /, *arguments):
            future = Future()
            future.set_result(pool.apply_async(function, arguments).get(timeout=60))
            return future

    with jobs._threads(2):
        job()  # starts the threads
        with multiprocessing.get_context("fork").Pool(1) as pool:  # which is killed on leaving
            assert run_jobs(job, [()], Impatient()) == [pytest.approx(10**6)]


@pytest.mark.parametrize("is_bare", [True, False])
def test_dask_is_sent_shared_data_once(is_bare, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    sizes = []

    class Measuring(distributed.Client):
        def submit(self, function, *arguments, **options):
            sizes.extend(len(each) for each in arguments if isinstance(each, bytes))
            return super().submit(function, *arguments, **options)

    data = torch.ones(250_000)
    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, local_directory=tmp_path, **local
        ) as cluster,
        Measuring(cluster, set_as_default=False) as client,
    ):
        executor = client if is_bare else client.get_executor(pure=False)
        found = run_jobs(torch.Tensor.sum, [(data,)] * 4, executor)
    assert found == [250_000] * 4
    assert data.nbytes < sum(sizes) < 1.1 * data.nbytes


@contextmanager
def _coarse_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "mode",
    [
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        torch.autograd.detect_anomaly,
        _coarse_products,
    ],
)
def test_a_callers_modes_of_torch_change_no_result(mode):
    def results():
        tasks = pacoh.datasets.Sinusoid().tasks(4)
        posterior = pacoh.fit(pacoh.BNN(), tasks, steps=2, seed=0, progress=False)
        return posterior.priors, posterior.adapt(*tasks[0], seed=0).predict(tasks[1].x).mean

    with mode():
        inside = results()
    torch.testing.assert_close(inside, results(), rtol=0, atol=0)


def test_predictions_show_a_bar_only_once_they_prove_long(monkeypatch, capsys):
    tasks = pacoh.datasets.Sinusoid().tasks()
    posterior = pacoh.fit(pacoh.Linear(), tasks[:10], "map", steps=2, progress=False)
    monkeypatch.setattr("pyro_pacoh.posterior.bulk.TASKS_AT_ONCE", 5)
    for patience, options, is_shown in ((1e6, {}, 0), (0, {"progress": False}, 0), (0, {}, 1)):
        monkeypatch.setattr("pyro_pacoh.runtime.jobs._BRIEF_SECONDS", patience)
        posterior.evaluate(tasks[10:], **options)
        assert ("scoring" in capsys.readouterr().err) == is_shown
