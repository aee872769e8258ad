"""Work that leaves the process: executors, a Dask cluster, torchrun, and a kill -9."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.posterior import bulk
from tests import conjugate
from tests.scale import scripts

fit = partial(pacoh.fit, steps=10, seed=0, progress=False)
TASKS = conjugate.tasks([3, 4, 5, 6, 7, 8] * 2)
ROOT = Path(__file__).parents[2]


def everything(executor):
    """Restarts, bulk predictions, scores, folds and tuning trials."""
    posterior = fit(pacoh.GP(), TASKS, chains=3, batch_size=4, executor=executor)
    episodes, quick = TASKS.split_points(2), {"steps": 5, "progress": False, "executor": executor}
    return [
        pd.DataFrame(posterior.priors.numpy()),
        posterior.history,
        posterior.predict_table(*episodes, executor=executor),
        posterior.evaluate(episodes, executor=executor).per_task,
        pacoh.cross_validate(pacoh.Linear(), TASKS, folds=3, **quick).per_task,
        pacoh.tune(pacoh.Linear(), TASKS, trials=3, folds=2, **quick).trials,
    ]


@pytest.fixture
def in_one_process(monkeypatch):
    monkeypatch.setattr(bulk, "TASKS_AT_ONCE", 5)
    return everything(None)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        # Pickling changes a table's layout in memory, and so the rounding of a sum over it.
        pd.testing.assert_frame_equal(one, other, rtol=1e-13, atol=0)


def test_threads(in_one_process):
    with ThreadPoolExecutor(2) as pool:
        assert_same(everything(pool), in_one_process)


def _dying_once(marker, function, *arguments):
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments)


class Unlucky(Executor):
    """The worker that takes the first job is killed."""

    def __init__(self, executor, marker):
        self.executor, self.marker = executor, marker

    def submit(self, function, /, *arguments):
        return self.executor.submit(_dying_once, self.marker, function, *arguments)


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker(in_one_process, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        found = everything(Unlucky(client.get_executor(pure=False), tmp_path / "killed"))
    assert (tmp_path / "killed").exists()
    assert_same(found, in_one_process)


@pytest.mark.slow
def test_two_gloo_processes_have_the_gradient_and_the_fit_of_one(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "tests.scale.scripts", "sharded", tmp_path]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(command, cwd=ROOT, env=os.environ | interface, check=True, timeout=300)
    expected = scripts.results(distributed=False)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name, values in expected.items():
        torch.testing.assert_close(first[name], values, rtol=1e-7, atol=1e-7)


def test_sharding_needs_a_process_group():
    with pytest.raises(pacoh.InputError, match="torchrun"):
        fit(pacoh.Linear(), TASKS, distributed=True)


@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "checkpoint.pacoh"
    command = [sys.executable, "-m", "tests.scale.scripts", "long_fit", path]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    saved = pacoh.load(path)
    assert saved.steps < saved.schedule.steps
    resumed = saved.resume(scripts.TASKS, progress=False)
    np.testing.assert_array_equal(resumed.priors, scripts.long_fit(None).priors)
