"""Calibrated intervals cover, though the model is wrong."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import ndtr, ndtri

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, PacohWarning, Tasks
from pyro_pacoh.cli import main
from tests import conjugate

QUICK = {"steps": 3, "seed": 0, "progress": False}
USE = {"context_size": 2, "by": "order"}


def fit(model, tasks, **options):
    return pacoh.fit(model, tasks, **QUICK | options)


@pytest.fixture(scope="module")
def line():
    return fit(pacoh.Linear(), conjugate.tasks([6] * 20))


def test_the_interval_is_the_quantile_of_the_weighted_scores(line):
    fresh = conjugate.tasks([3, 4, 9] * 10, seed=1)
    context, query = fresh.split_points(2, "order")
    plain = line.adapt_many(context).predict(query)
    reach, masses = np.abs(plain.cdf(query.y) - 0.5), 1 / (31 * query.sizes[query.owners])
    order = reach.argsort()
    calibrated = line.calibrate(fresh, **USE).adapt_many(context).predict(query)
    for level in (0.5, 0.8):
        needed = 2 * reach[order][np.argmax(masses[order].cumsum().round(9) >= level)]
        # A calibration rounds its scores up, by 1/64 at most, so that it gives no row away.
        (low, high), score = calibrated.interval(level), ndtri(0.5 + needed / 2)
        inner, outer = plain.interval(needed), plain.interval(2 * ndtr(score * 65 / 64) - 1)
        assert ((outer[0] <= low) & (low <= inner[0])).all()
        assert ((inner[1] <= high) & (high <= outer[1])).all()
    assert np.array_equal(calibrated.mean, plain.mean)
    assert line.calibration is None
    with pytest.warns(PacohWarning, match="needs 99 independent tasks"):
        assert np.isinf(calibrated.interval(0.99)).all()


def wild(count, seed):
    """Unlike the training tasks: heavy tails, and ten times the noise in the small tasks."""
    rng, pairs = np.random.default_rng(seed), []
    for size in rng.choice([3, 12], count):
        noise = rng.standard_t(2, size) * (10 if size == 3 else 1)
        pairs.append((rng.normal(size=(size, 2)), noise))
    return Tasks.from_arrays(pairs)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning")
def test_coverage_holds_on_average_over_small_calibrations(line):
    context, query = wild(1500, 0).split_points(2, "order")
    plain = line.adapt_many(context).predict(query)
    scores, found = plain.nonconformity(query.y), []
    for seed in range(1, 61):
        calibration = line.calibrate(wild(20, seed), **USE, assume_fresh=True).calibration
        inside = scores <= calibration.limit(0.8)
        found.append(pd.Series(inside).groupby(query.owners).mean().mean())
    error = 3 * np.hypot(stats.sem(found), 0.4 / np.sqrt(1500))
    assert 0.8 - error < np.mean(found) < 0.8 + 2 / 21 + error
    assert line.evaluate(pacoh.Episodes(context, query), level=0.8).coverage < 0.6


def table(kind, count, seed):
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(count), 5)
    x = rng.normal(size=len(task))
    f = x + rng.normal(size=count)[task] + rng.standard_t(3, len(x)) * (0.3 if not seed else 1.5)
    y = {
        "counts": rng.poisson(np.exp(1 + f.clip(-3, 3))),
        "classes": np.array(list("abcd"))[np.digitize(f, [-1, 0, 1])],
        "bounded": f.clip(-1, 2),
    }.get(kind, f)
    frame = pd.DataFrame({"id": task + 10_000 * seed, "x": x, "y": y})
    return frame.assign(z=np.where(rng.random(len(x)) < 0.2, np.nan, 50 * f**2))


COUNTS = pytest.param("counts", marks=pytest.mark.slow)
CASES = {
    "real": lambda: (pacoh.Linear(), {}),
    "counts": lambda: (pacoh.Linear(likelihood=pacoh.likelihoods.Poisson()), {}),
    "classes": lambda: (pacoh.Linear(), {}),
    "bounded": lambda: (pacoh.Auto(members=["mixed"], bounds=(-1, 2)), {}),
    "point": lambda: (pacoh.BNN(pacoh.MLP((4,))), {"objective": "maml"}),
}


@pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning")
@pytest.mark.parametrize("kind", ["real", "classes", "bounded", "point", COUNTS])
def test_every_kind_of_prediction_covers_after_saving(kind, tmp_path):
    (model, options), test = CASES[kind](), table(kind, 300, 2)
    train = Tasks.from_frame(table(kind, 15, 0), task="id", x="x", y="y")
    fit(model, train, **options).calibrate(table(kind, 300, 1), **USE).save(tmp_path / "prior")
    loaded, asked = pacoh.load(tmp_path / "prior"), test[test.index % 5 >= 2]
    found = loaded.predict(asked, context=test.drop(asked.index), level=0.8)
    if kind == "classes":
        inside = np.mean([y in each for y, each in zip(asked["y"], found["labels"], strict=True)])
    else:
        inside = asked["y"].between(found["lower"], found["upper"]).mean()
    assert inside == pytest.approx(0.8, abs=0.07)  # three standard errors
    assert loaded.evaluate(test, level=0.8, **USE).coverage == pytest.approx(inside, abs=0.003)
    missed = loaded.certify(
        test, loss=pacoh.bounds.interval_miss(0.8), assume_fresh=True, **USE
    ).risk
    assert missed == pytest.approx(1 - inside, abs=0.003)
    assert "calibrated" in repr(loaded)


@pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ReliabilityWarning")
def test_each_target_column_gets_its_own_width():
    roles = {"task": "id", "x": "x", "y": ["y", "z"], "keep_missing": True}
    posterior = fit(pacoh.Linear(), Tasks.from_frame(table("real", 15, 0), **roles))
    test = table("real", 300, 2)
    asked = test[test.index % 5 >= 2]
    calibrated = posterior.calibrate(table("real", 300, 1), **USE)
    found = calibrated.predict(asked, context=test.drop(asked.index), level=0.8)
    for name in "yz":
        inside = asked[name].between(found[f"{name}_lower"], found[f"{name}_upper"])
        assert inside[asked[name].notna()].mean() == pytest.approx(0.8, abs=0.07)


def test_targets_far_from_zero_are_covered_in_single_precision():
    train, fresh = (table("real", 30, seed).assign(y=lambda t: t["y"] + 1e7) for seed in range(2))
    tasks = Tasks.from_frame(train, task="id", x="x", y="y")
    calibrated = fit(pacoh.Linear(), tasks, dtype=torch.float32).calibrate(fresh, **USE)
    asked = fresh[fresh.index % 5 >= 2]
    found = calibrated.predict(asked, context=fresh.drop(asked.index), level=0.8)
    # On the calibration tasks themselves the share is 0.8 (n + 1)/n, rounded up to whole points.
    assert asked["y"].between(found["lower"], found["upper"]).sum() == 75


def test_the_plot_of_coverage_shows_the_calibrated_intervals(line):
    calibrated = line.calibrate(conjugate.tasks([5] * 30, seed=1), **USE)
    test = conjugate.tasks([5] * 30, seed=2)
    levels, shares = pacoh.plots.calibration(calibrated, test, **USE).lines[-1].get_data()
    middle = len(levels) // 2
    scores = calibrated.evaluate(test, level=float(levels[middle]), **USE)
    assert shares[middle] == pytest.approx(scores.pooled_coverage)


def test_uses_that_void_the_guarantee(line):
    fresh = conjugate.tasks([5] * 30, seed=1)
    calibrated, (x, y) = line.calibrate(fresh, **USE), conjugate.tasks([5], seed=2)[0]
    with pytest.warns(PacohWarning, match="contexts of 2 points, not 4"):
        calibrated.adapt(x[:4], y[:4]).predict(x).interval()
    with pytest.warns(PacohWarning, match="adaptation by Exact"):
        calibrated.adapt(x[:2], y[:2], weighted=True).predict(x).interval()
    for call, tasks in ((line.calibrate, line.tasks), (calibrated.certify, fresh)):
        with pytest.raises(InputError, match="not fresh"):
            call(tasks, **USE)
    assert calibrated.calibrate(fresh, context_size=3).calibration.sizes == [3, 3]
    with pytest.warns(PacohWarning, match="With 3 independent tasks"):
        line.calibrate(fresh, cluster=np.arange(30) % 3, **USE)
    assert calibrated.refit(line.tasks, steps=1, progress=False).calibration is None
    paused = fit(pacoh.Linear(), line.tasks, stop_after=1).calibrate(fresh, **USE)
    assert paused.resume(progress=False).calibration is None


def test_the_command_line_gives_sets_of_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = Tasks.from_frame(table("classes", 15, 0), task="id", x="x", y="y")
    posterior, fresh = fit(pacoh.Linear(), train), table("classes", 30, 1)
    new = table("classes", 3, 2).assign(y=lambda rows: rows["y"].where(rows.index % 5 < 2))
    posterior.save("prior.pacoh")
    fresh.to_csv("fresh.csv", index=False)
    new.to_csv("new.csv", index=False)
    train.to_frame().to_csv("train.csv", index=False)
    command = ["calibrate", "prior.pacoh", "fresh.csv", "--context-size=2", "--by=order"]
    assert main(command) != 0
    assert "--training" in capsys.readouterr().err
    assert main([*command, "--training", "train.csv"]) == 0
    assert "exchangeable" in capsys.readouterr().out
    assert main(["predict", "calibrated.pacoh", "new.csv", "--out", "sets.csv"]) == 0
    expected = posterior.calibrate(fresh, **USE).predict(new)["labels"].map("|".join)
    assert pd.read_csv("sets.csv")["labels"].tolist() == expected.tolist()


def test_a_forecast_after_a_calibration_on_random_contexts_warns():
    world = pacoh.datasets.Sinusoid()
    calibrated = fit(pacoh.Linear(), world.tasks(20, 20)).calibrate(
        world.tasks(30, 20, seed=1), context_size=5, by="random"
    )

    def caveat(tasks, by, seed=0):
        context, query = tasks.split_points(5, by, seed=seed)
        return calibrated.adapt_many(context).predict(query).calibration.caveat

    many = world.tasks(200, 6, seed=2)  # by chance, a sixth of their one-point queries come last
    assert "not the earliest by x" in caveat(many, "x")
    assert not any(caveat(many, "random", seed) for seed in range(5))
    # One task has 1,287 ways to split 13 points so, and 792 for 12.
    assert caveat(world.tasks(1, 13, seed=3), "x")
    assert not caveat(world.tasks(1, 12, seed=3), "x")
    with pytest.warns(pacoh.ReliabilityWarning, match="picked at random"):
        calibrated.evaluate(many, context_size=5, by="x")


def test_a_level_is_refused_with_its_place(line):
    with pytest.raises(InputError, match="serves every level"):
        line.calibrate(conjugate.tasks([6] * 20, seed=1), level=0.8, **USE)
