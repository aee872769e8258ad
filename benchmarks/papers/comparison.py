"""Every method on Cauchy, Sinusoid, GCS, HCT and Berkeley."""

from functools import cache, partial

import numpy as np

from benchmarks import problems
from benchmarks.papers import page, published
from benchmarks.papers.methods import BEST, PROBLEMS, methods
from benchmarks.papers.runs import SEEDS, kept, scored, timed_fit

LAST = "repeat the last value"
TARGETS = {"Cauchy": 0.188, "Sinusoid": 0.2, "GCS": 1.3, "HCT": 2.27, "Berkeley": 0.043}


@cache
def data(problem, seed):
    """The trial, and validation episodes for the same training tasks."""
    count = seed + 1 if problem in problems.SYNTHETIC else 1
    trial, other = (problems.trials(problem, count, each)[-1] for each in (False, True))
    return trial, other.episodes


def candidates(problem, method):
    return methods(problem, data(problem, 0)[0].train)[method]


@kept
def run(problem, method, setting, seed):
    trial, validation = data(problem, seed)
    settings = candidates(problem, method)
    posterior, seconds = timed_fit(trial.train, seed, **settings[setting])
    result = scored(posterior, trial.episodes) | {"seconds": seconds}
    if len(settings) > 1 and seed in tuning_seeds(problem, method):
        result["validation"] = posterior.evaluate(validation).rmse
    return result


def seeds(problem, method):
    """Real data are the same for each seed, which then moves only a fit's start and batches."""
    if problem in problems.SYNTHETIC:
        return SEEDS
    return SEEDS[:1] if method == "vanilla BNN" else SEEDS[:2]


def tuning_seeds(problem, method):
    """A synthetic seed also draws the training tasks, so the closest choice looks at them all."""
    return SEEDS if method == BEST and problem in problems.SYNTHETIC else SEEDS[:1]


def tuned(problem, method):
    """The setting with the least validation RMSE, and its run for each seed."""

    def error(setting):
        runs = (run(problem, method, setting, seed) for seed in tuning_seeds(problem, method))
        return np.mean([each.get("validation", 0) for each in runs])

    setting = min(candidates(problem, method), key=error)
    return setting, [run(problem, method, setting, seed) for seed in seeds(problem, method)]


def last_value(problem):
    """The RMSE of the last reading, for the problems that are time series."""
    if problem in problems.SYNTHETIC:
        return []
    context, query = data(problem, 0)[0].episodes
    if problem == "Berkeley":
        last = query.x[:, query.schema.feature_names.index("lag1")].numpy()
    else:
        last = context.y.numpy()[context.offsets[1:] - 1].repeat(query.sizes)
    return [{"rmse": problems.rmse(last, query)}]


def oracle(problem):
    known = problem in problems.SYNTHETIC
    return [{"rmse": data(problem, seed)[0].oracle} for seed in SEEDS if known]


def names():
    return list(methods("Cauchy", data("Cauchy", 0)[0].train))


def jobs():
    return [partial(tuned, problem, method) for problem in PROBLEMS for method in names()]


def results():
    found = {name: {problem: tuned(problem, name) for problem in PROBLEMS} for name in names()}
    runs = {name: {problem: row[problem][1] for problem in row} for name, row in found.items()}
    plain = {
        name: {problem: function(problem) for problem in PROBLEMS}
        for name, function in ((LAST, last_value), ("oracle", oracle))
    }
    settings = [
        [name, *(setting for setting, _ in row.values())]
        for name, row in found.items()
        if name != BEST and len(candidates("Cauchy", name)) > 1
    ]
    return {
        "best": _best(found[BEST]),
        "rmse": _scores(runs | plain, "rmse", 0, _digits),
        "calibration": _scores(runs, "calibration_error", 1, lambda problem: 3),
        "coverage": _scores(runs, "pooled_coverage", None, lambda problem: 2, error=False),
        "seconds": _scores(runs, "seconds", None, lambda problem: 0, error=False),
        "settings": page.table(["", *PROBLEMS], settings),
    }


def _digits(problem):
    return {"GCS": 2, "HCT": 2, "Berkeley": 4}.get(problem, 3)


def _scores(runs, score, place, digits, error=True):
    """A row for each method. `place` is that of the score among the published ones."""
    rows = []
    for name, row in runs.items():
        cells = [page.cell(row[problem], score, digits(problem), error) for problem in PROBLEMS]
        for column, theirs in enumerate(published.COMPARISON.get(name, ())):
            if place is not None and place < len(theirs):
                cells[column] += f" *({theirs[place]})*"
        if any(cells):
            rows.append([name, *cells])
    return page.table(["", *PROBLEMS], rows)


def _best(row):
    rows = []
    for column, (problem, (setting, runs)) in enumerate(row.items()):
        theirs = [each[column][0] for each in published.COMPARISON.values() if each[column]]
        ours = np.mean([each["rmse"] for each in runs])
        rows.append(
            [
                problem,
                setting,
                page.cell(runs, "rmse", _digits(problem) + (problem in ("Cauchy", "HCT"))),
                page.cell(runs, "rmse_error", _digits(problem), error=False),
                min(theirs, key=float),
                f"{TARGETS[problem]:g}, {'met' if ours <= TARGETS[problem] else '**missed**'}",
            ]
        )
    header = ["", "Chosen", "RMSE", "Its error over tasks", "Best published", "Our aim"]
    return page.table(header, rows)
