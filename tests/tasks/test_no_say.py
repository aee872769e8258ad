"""Rows without information, and held-out tasks, have no say. Codes must agree with the values."""

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, Tasks
from pyro_pacoh.tasks import Scaling
from pyro_pacoh.tasks.imputation import Imputer

QUICK = {"steps": 5, "seed": 0, "progress": False, "method": "map"}
DAYS = pd.Timedelta(days=40)
pytestmark = pytest.mark.filterwarnings("ignore::pyro_pacoh.errors.ApproximationWarning")


def table(tasks=12, size=5, seed=0):
    rng, count = np.random.default_rng(seed), tasks * size
    frame = pd.DataFrame({"id": np.arange(count) // size, "a": rng.normal(size=count)})
    return frame.assign(
        b=frame["a"] + rng.normal(0, 0.3, count),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(50, size=count), "D"),
        arm=rng.choice(["u", "v"], count),
        age=rng.normal(40, 5, tasks)[frame["id"]],
        site=frame["id"] % 3,
        n=rng.integers(5, 9, count),
        y=rng.integers(0, 5, count).astype(float),
    )


def with_junk(frame, y):
    """Before all others, rows with n = 0: of old tasks and of a new one, and wrong everywhere."""
    junk = frame[::7].assign(a=np.inf, b=np.nan, arm="broken", age=-1.0, site=99, n=0, y=y)
    junk = junk.assign(day=pd.Timestamp("1970-01-01"), id=junk["id"].where(junk.index > 0, 500))
    return pd.concat([junk.set_axis(junk.index + 1000), frame])


def assert_same(one, other):
    assert one.schema == other.schema
    assert one.labels.tolist() == other.labels.tolist()
    torch.testing.assert_close(one.batch(), other.batch(), rtol=0, atol=0)


ROLES = {"task": "id", "x": ["a", "b", "day", "arm"], "y": "y", "covariates": "age"}
ROLES |= {"pooled": "site", "since_start": "day"}
VOID = [("weights", -999.0), ("weights", np.nan), ("trials", 0.0), ("exposure", 0.0)]


@pytest.mark.parametrize(("role", "y"), VOID)
def test_rows_without_information_leave_no_trace_in_tasks_contexts_or_scores(role, y):
    clean, dirty = table(), with_junk(table(), y)
    right, got = (Tasks.from_frame(rows, **ROLES, **{role: "n"}) for rows in (clean, dirty))
    assert_same(got, right)
    assert dirty.index[got.rows].tolist() == right.rows.tolist()

    posterior = pacoh.fit(pacoh.Linear(), got, **QUICK)
    asked = clean[clean["id"] == 1]

    def answers(rows):
        own = rows[rows["id"] == 1]
        yield posterior.predict(asked, context=rows)["mean"]
        yield posterior.adapt(own).predict(asked).mean
        yield posterior.adapt(own.drop(columns="y"), own["y"]).predict(asked).mean
        yield posterior.adapt(asked[:1]).add(own).predict(asked).mean
        yield posterior.evaluate(rows).per_task

    for one, other in zip(answers(dirty), answers(clean), strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_row_of_weight_zero_is_still_predicted_and_a_context_of_them_is_empty():
    frame = table()
    tasks = Tasks.from_frame(frame, task="id", x="a", y="y", covariates="age", weights="n")
    posterior, off = pacoh.fit(pacoh.Linear(), tasks, **QUICK), frame[:5].assign(n=0)
    cold = posterior.adapt(covariates=off["age"][:1]).predict(off).mean
    np.testing.assert_allclose(posterior.adapt(off).predict(off).mean, cold)
    np.testing.assert_allclose(posterior.predict(off, context=off, cold_start=True)["mean"], cold)


def test_a_rows_say_in_the_scaling_fades_with_its_weight():
    clean = table().assign(n=1.0)
    junk = clean[:9].assign(id=99, a=300.0, age=-500.0, y=-999.0, n=1e-15)
    roles = {"task": "id", "x": "a", "y": "y", "covariates": "age", "weights": "n"}
    found = Scaling.learn(Tasks.from_frame(pd.concat([junk, clean]), **roles))
    scales = [found.x_scale.item(), found.y_scale.item(), found.covariate_scale.item()]
    assert scales == pytest.approx(clean[["a", "y", "age"]].std(ddof=0).tolist())
    assert found.y_shift.item() == pytest.approx(clean["y"].mean())


def test_a_class_that_only_rows_of_weight_zero_have_is_none(tmp_path):
    with_junk(table(), 0).to_csv(tmp_path / "table.csv")
    for ordered in (None, ["u", "v"]):
        tasks = Tasks.read(tmp_path / "table.csv", task="id", y="arm", weights="n", ordered=ordered)
        assert tasks.schema.classes == ("u", "v")


@pytest.mark.parametrize(
    ("role", "change", "message"),
    [
        ("trials", {"n": 0, "y": 2}, "2 successes in 0 trials"),
        ("exposure", {"n": 0, "y": 2}, "above 0"),
        ("weights", {"n": 0}, "nothing to learn from"),
    ],
)
def test_events_in_no_time_and_a_table_without_information_are_refused(role, change, message):
    with pytest.raises(InputError, match=message):
        Tasks.from_frame(table().assign(**change), task="id", y="y", **{role: "n"})


def gappy(frame):
    frame = frame.assign(
        b=frame["b"].mask(frame.index % 3 == 0), y=frame["y"].mask(frame.index == 1)
    )
    return Tasks.from_frame(frame, task="id", x=["a", "b"], y="y", keep_missing=True)


PARTS = {
    "split": lambda tasks: tasks.split(4)[0],
    "slice": lambda tasks: tasks[:8],
    "positions": lambda tasks: tasks[[1, 4, 5]],
    "mask": lambda tasks: tasks[tasks.labels % 2 == 0],
    "earliest points": lambda tasks: tasks.split_points(3, by="order").context,
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_a_part_of_some_tasks_is_imputed_as_if_its_rows_were_the_whole_table(part):
    frame = table()
    some = part(gappy(frame))
    assert_same(some, gappy(frame.iloc[some.rows]))


def test_joined_tasks_are_imputed_as_one_table():
    tasks = gappy(table())
    assert_same(tasks[:4] + tasks[4:], tasks)


def test_held_out_tasks_are_imputed_by_the_rest_and_a_fit_learns_from_its_own():
    tasks = gappy(table())
    train, test = tasks.split(4)
    assert test.schema == test[:2].schema == train.schema != tasks.schema
    assert train.conform(tasks.schema).for_training().schema == train.schema


def test_a_part_that_never_measured_a_column_keeps_its_gaps():
    tasks = gappy(table())
    for part in (tasks.select_points(tasks.rows % 3 == 0), tasks[:0]):
        assert part.x.isfinite().all()
        assert part.to_frame()["b"].isna().all()


USES = {
    "cross_validate": lambda tasks: pacoh.cross_validate(pacoh.Linear(), tasks, folds=2, **QUICK),
    "compare": lambda tasks: pacoh.compare(pacoh.Linear(), tasks, folds=2, **QUICK),
    "tune": lambda tasks: pacoh.tune(pacoh.Linear(), tasks, trials=2, folds=2, **QUICK),
    "Auto": lambda tasks: pacoh.fit(pacoh.Auto(members="mixed"), tasks, seed=0, progress=False),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_in_folds_each_task_is_imputed_by_a_rule_that_never_saw_it(use, monkeypatch):
    frame, taught, unseen = table(), {}, set()
    learn, impute = Imputer.learn.__func__, Imputer.__call__

    def learning(cls, columns, rows, y):
        imputer = learn(cls, columns, rows, y)
        taught[imputer] = set(rows[:, 0])
        return imputer

    def imputing(self, columns, rows, *by_task):
        unseen.update(set(rows[:, :1].flat) - taught[self])
        return impute(self, columns, rows, *by_task)

    monkeypatch.setattr(Imputer, "learn", classmethod(learning))
    monkeypatch.setattr(Imputer, "__call__", imputing)
    use(gappy(frame))
    assert frame["id"][frame["a"].isin(unseen)].nunique() == 12


def decays(seed=1):
    rng, time = np.random.default_rng(seed), np.tile(np.arange(6.0), 30)
    owners = np.arange(180) // 6
    return owners, 5 + rng.normal(0, 0.5, 30)[owners] - time + rng.normal(0, 0.3, 180), rng


def censored(owners, y, sides):
    frame = pd.DataFrame({"id": owners, "y": y, "cens": np.asarray(sides, int)})
    return Tasks.from_frame(frame, task="id", y="y", censored="cens")


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("limits", ["one", "two assays", "each task's", "rounded", "written as 0"])
def test_a_limit_on_the_wrong_side_is_refused_and_on_the_right_side_taken(limits, side):
    owners, y, rng = decays()
    limit = rng.choice([1.0, 1.5], 180) if limits == "two assays" else np.full(180, 1.5)
    if limits == "each task's":
        y, limit = y + owners, limit + owners // 2 * 2 + 1
    y = y.round(1) if limits == "rounded" else y
    written = side * np.where(y < limit, 0 if limits == "written as 0" else limit, y)
    assert censored(owners, written, -side * (y < limit)).extras["censored"].any()
    with pytest.raises(InputError, match=f"'cens' marks .* write '.*' or {-side}"):
        censored(owners, written, side * (y < limit))


def test_a_column_that_marks_the_events_is_refused():
    owners, y, _ = decays()
    with pytest.raises(InputError, match="swap 'none' and 'right'"):
        censored(owners, y.clip(max=4), y < 4)


@pytest.mark.parametrize("count", [15, 60, 600])
@pytest.mark.parametrize("unit", [1e-6, 0.1, 1.0])
def test_survival_tables_with_dropouts_are_taken(count, unit):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        event, dropout = rng.weibull(1 + seed % 2, count), rng.exponential(1 + seed, count)
        dropout[: seed % 3] = 0  # lost at once
        time = np.ceil(np.minimum(event, dropout.clip(max=2)) / unit)
        sides = event > dropout.clip(max=2)
        assert censored(np.arange(count) // 3, time, sides).extras["censored"].sum() == sides.sum()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("coding", ["many limits", "readings kept", "events, with dropouts"])
def test_other_tables_with_foreign_codes_are_refused_and_recoded_taken(coding, seed):
    rng, owners = np.random.default_rng(seed), np.arange(300) // 5
    value = rng.lognormal(size=300)
    if coding == "events, with dropouts":
        end = rng.exponential(8, 300).clip(max=2)
        y, foreign, right = np.minimum(value, end).round(2), value < end, value >= end
    else:
        limit = rng.choice([0.2, 0.3, 0.4, 0.5, 0.6, 0.8], 300) if coding == "many limits" else 0.5
        y = np.maximum(value, limit) if coding == "many limits" else value
        foreign, right = value < limit, -1 * (value < limit)
    assert censored(owners, y, right).extras["censored"].any()
    with pytest.raises(InputError, match="'cens' marks"):
        censored(owners, y, foreign)


def test_true_zeros_may_lie_below_a_limit_of_detection():
    owners, y, _ = decays()
    y[::6] = 0
    is_low = (y != 0) & (y < 1.5)
    assert censored(owners, np.where(is_low, 1.5, y), -1 * is_low).extras["censored"].any()


def test_a_schema_holds_no_tasks_date_and_no_rows_target():
    frame = table().assign(y=lambda rows: 60 + 9 * rows["a"], day=lambda rows: rows["day"] + DAYS)
    frame["born"] = pd.Timestamp("1933-06-11") + frame["id"] * DAYS
    roles = {"task": "id", "x": "day", "y": "y", "covariates": "born", "since_start": "day"}
    tasks = Tasks.from_frame(frame, **roles, keep_missing=True)
    dates = (*tasks.schema.inputs, *tasks.schema.covariates)
    assert [c.origin[:10] for c in dates] == ["2020-01-01", "1933-01-01"]
    assert tasks.schema.imputer.fillers == (60,)
    assert (tasks.to_frame()[["born", "day"]] == frame[["born", "day"]]).all(axis=None)


def test_sides_in_words_are_taken_with_a_warning():
    """A shop that has sold out early looks just like an assay whose codes are the other way."""
    demand, is_out = np.random.default_rng(0).poisson(20, 200), np.arange(200) % 7 == 0
    frame = pd.DataFrame({"id": np.arange(200) // 5, "y": demand * ~is_out})
    with pytest.raises(InputError, match="write them as 'left' or 'right'"):
        censored(frame["id"], frame["y"], is_out)
    frame["cens"] = np.where(is_out, "right", "none")
    with pytest.warns(pacoh.ReliabilityWarning, match="'cens' marks 29 rows"):
        tasks = Tasks.from_frame(frame, task="id", y="y", censored="cens")
    assert tasks.extras["censored"].tolist() == is_out.tolist()
