"""One fit and its scores, kept on disk so that it is never run twice."""

import json
import re
import time
import warnings
from functools import wraps
from pathlib import Path

import torch

import pyro_pacoh as pacoh

SEEDS = range(3)
FOLDER = Path(__file__).parents[2] / "build" / "papers"


def work(job):
    """Run a job in a worker process."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", pacoh.PacohWarning)  # the papers' estimators starve, and say so
    job()


def kept(function):
    """Keep the result, a dict of numbers, in a file named after the arguments."""

    @wraps(function)
    def run(*arguments):
        name = re.sub(r"[^\w.()=+-]+", " ", " ".join(map(str, arguments)))
        path = FOLDER / function.__name__ / f"{name}.json"
        if not path.exists():
            result = function(*arguments)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(json.dumps(result), "utf-8")
            path.with_suffix(".part").replace(path)
            print(name, *(f"{key} {value:.4g}" for key, value in result.items()), flush=True)
        return json.loads(path.read_text("utf-8"))

    return run


def timed_fit(tasks, seed, **options):
    """The posterior, and the CPU seconds that it took."""
    start = time.process_time()
    posterior = pacoh.fit(tasks=tasks, seed=seed, progress=False, **options)
    return posterior, time.process_time() - start


def scored(posterior, episodes, **options):
    """The scores as plain numbers, with the RMSE's standard error over the tasks."""
    scores = posterior.evaluate(episodes, **options)
    return dict(scores) | {"rmse_error": float(scores.standard_errors["rmse"])}
