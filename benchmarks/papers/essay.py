"""The four experiments of Flöge's essay, and its sweeps of PACOH-NN on Cauchy."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

import pyro_pacoh as pacoh
from benchmarks.papers import page, published
from benchmarks.papers.methods import NETWORKS
from benchmarks.papers.runs import kept, scored, timed_fit
from pyro_pacoh import baselines

SEEDS = range(2)
NEW_TASKS = 20  # as in the essay

EXPERIMENTS = {
    "NoisySinusoids": "1. Noisy sinusoids",
    "Sinc": "2. Sinc",
    "Cauchy": "3. Cauchy",
    "ShiftedSinusoids": "4. Shifted sinusoids",
}
LEARNERS = {
    "vanilla BNN": {"model": baselines.vanilla_bnn(noise=0.1)},
    "MAML": {
        "model": NETWORKS["plain"],
        "objective": pacoh.MAML(pacoh.Descent(3, 1.0)),
        "batch_size": 10,
    },
    "`GP.essay(1)`, MAP": {"model": pacoh.GP.essay(1), "method": "map"},
    "`BNN.essay()`": {"model": pacoh.BNN.essay()},
    "`GP()`": {"model": pacoh.GP(), "steps": 500},
    "`BNN()`": {"model": pacoh.BNN()},
}


class Setting(NamedTuple):
    """The essay's PACOH-NN, with a tenth of its steps."""

    particles: int = 3
    scale: float = 1.0
    network: str = "4 × 32"
    steps: int = 2000
    points: int = 20


SWEEPS = {
    "particles": ("K, particles of the hyper-posterior", (1, 3, 10)),
    "scale": ("scale of the hyper-prior", (0.12, 0.35, 1.0, 3.0)),
    "steps": ("steps", (200, 1000, 2000, 20_000)),
    "points": ("points a task, and in a context", (1, 2, 5, 20, 40)),
}
TASK_PARTICLES = (1, 2, 5, 10)


@kept
def experiment(name, learner, seed):
    environment = getattr(pacoh.datasets, name)()
    posterior, seconds = timed_fit(environment.tasks(seed=seed), seed, **LEARNERS[learner])
    return scored(posterior, environment.episodes(NEW_TASKS, seed=seed)) | {"seconds": seconds}


@kept
def sweep(setting, seed):
    """The scores of one fit; for the central setting, also with each L."""
    cauchy, model = pacoh.datasets.Cauchy(), pacoh.BNN.essay(setting.scale)
    depth, width = map(int, setting.network.split("×"))
    posterior, _ = timed_fit(
        cauchy.tasks(m=setting.points, seed=seed),
        seed,
        model=replace(model, network=replace(model.network, hidden=(width,) * depth)),
        method=pacoh.SVGD(setting.particles, per_coordinate=False),
        steps=setting.steps,
    )
    episodes = cauchy.episodes(NEW_TASKS, setting.points, seed=seed)
    result = scored(posterior, episodes)
    for count in TASK_PARTICLES if setting == Setting() else ():
        method = pacoh.Optimised(pacoh.SVGD(count, per_coordinate=False))
        scores = scored(posterior, episodes, method=method)
        result |= {f"{name}, L = {count}": value for name, value in scores.items()}
    return result


def swept(field, values):
    settings = {value: Setting(**{field: value}) for value in values}
    return {value: [sweep(each, seed) for seed in SEEDS] for value, each in settings.items()}


def jobs():
    values = {field: each for field, (_, each) in SWEEPS.items()} | {"network": published.NETWORKS}
    settings = dict.fromkeys(Setting(**{field: v}) for field in values for v in values[field])
    return [
        *(partial(sweep, setting, seed) for setting in settings for seed in SEEDS),
        *(
            partial(experiment, name, learner, seed)
            for name in EXPERIMENTS
            for learner in LEARNERS
            for seed in SEEDS
        ),
    ]


def results():
    rows = [
        [learner, *(_pair([experiment(n, learner, seed) for seed in SEEDS]) for n in EXPERIMENTS)]
        for learner in LEARNERS
    ]
    theirs = (published.EXPERIMENTS.get(name) for name in EXPERIMENTS)
    rows.append(["*the essay's PACOH-NN*", *(f"*{each}*" if each else "" for each in theirs)])
    networks = [
        [name, _pair(runs), f"*{published.NETWORKS[name]}*"]
        for name, runs in swept("network", published.NETWORKS).items()
    ]
    return {
        "experiments": page.table(["", *EXPERIMENTS.values()], rows),
        "networks": page.table(["Hidden layers", "Here", "The essay's"], networks),
        "sweeps": _draw_sweeps(),
    }


def _pair(runs):
    cells = page.cell(runs, "rmse"), page.cell(runs, "calibration_error", error=False)
    return " / ".join(filter(None, cells))


def _draw_sweeps():
    scores = {"rmse": "RMSE", "calibration_error": "calibration error"}
    curves = {label: swept(field, values) for field, (label, values) in SWEEPS.items()}
    central = [sweep(Setting(), seed) for seed in SEEDS]
    curves["L, particles of a task's posterior"] = {
        count: [{score: run[f"{score}, L = {count}"] for score in scores} for run in central]
        for count in TASK_PARTICLES
    }
    figure = Figure((13, 4.6), layout="constrained")
    grid = figure.subplots(len(scores), len(curves), sharex="col", sharey="row")
    for column, (label, runs) in zip(grid.T, curves.items(), strict=True):
        for position, score in enumerate(scores):
            page.curve(column[position], position, None, runs, score)
            grid[position, 0].set_ylabel(scores[score])
        page.logarithmic(column[-1], [value for value in runs if value != 1000])  # no room
        column[-1].set_xlabel(label)
    return figure
