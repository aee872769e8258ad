"""Gaps, pooled levels, measures and starts: what the reader puts in `extras`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_pacoh import FormatError, InputError, PacohWarning, Scaling, Schema, Tasks

NAN = np.nan
FRAME = pd.DataFrame(
    {
        "id": list("abacbc"),
        "day": [10.0, 20, 12, 30, 23, 34],
        "dose": [1.0, NAN, 3, 2, 5, 4],
        "arm": ["u", "v", None, "v", "u", "u"],
        "age": [30, NAN, NAN, 50, NAN, 50],
        "school": [7, 8, 7, 9, 8, 9],
        "years": [0.5, 1, 2, 1, 1, 3],
        "size": [5, 6, 7, 8, 9, 10],
        "w": [1, 2, 3, 1, 1, 0.5],
        "se": [0.1, 0.2, 0.3, 0.4, 0.5, 0],
        "limit": ["left", "none", "Right", "none", "none", "left"],
        "y": [1.0, 2, 3, 4, 5, 6],
        "z": [NAN, 20, 30, NAN, 50, 90],
    }
)
MEASURES = {"exposure": "years", "trials": "size", "weights": "w", "stderr": "se"}
ALL = {"x": ["day", "dose", "arm", "school"], "y": "z", "covariates": "age", "pooled": "school"}
ALL |= MEASURES | {"censored": "limit", "keep_missing": True, "since_start": "day"}
del ALL["trials"]


def build(frame=FRAME, **options):
    return Tasks.from_frame(frame, **{"task": "id", "x": "day", "y": "y"} | options)


def assert_same(one, other):
    torch.testing.assert_close(one.batch(), other.batch(), rtol=1e-12, atol=1e-12)


def test_measures_follow_their_rows_through_indexing_splits_and_batches():
    tasks = build(**MEASURES, censored="limit")
    assert tasks[0].extras["censored"].tolist() == [-1, 1]
    for part in (tasks, tasks[[2, 0]], *tasks.split_points(1), *tasks.split(1)):
        batch = part.batch()
        for role, name in MEASURES.items():
            assert batch.extras[role][batch.mask].tolist() == FRAME[name][part.rows].tolist()


@pytest.mark.parametrize(
    "limit", [[-1, 0, 1], [-1.0, 0.0, 1.0], pd.Categorical(["left", "0", "1"])]
)
def test_censoring_by_number(limit):
    tasks = build(FRAME[:3].assign(limit=limit), censored="limit")
    assert tasks.extras["censored"].tolist() == [-1, 1, 0]


def test_gaps_are_marked_and_no_measured_value_changes():
    tasks = build(x=["dose", "arm"], y=["y", "z"], covariates="age", keep_missing=True)
    rows = FRAME.iloc[tasks.rows]
    gaps = tasks.extras["gaps"].numpy() > 0
    assert (gaps == rows[["dose", "arm", "arm"]].isna()).all(axis=None)
    assert (tasks.extras["observed"].numpy() == rows[["y", "z"]].notna()).all(axis=None)
    assert tasks.x[~gaps[:, 0], 0].tolist() == rows["dose"].dropna().tolist()
    np.testing.assert_allclose(tasks.x[:, 1:].sum(1), 1)
    # Task a gives its age on one row only, and task b on none.
    assert (tasks.extras["covariate_gaps"][:, 0] > 0).tolist() == (rows["id"] == "b").tolist()
    assert tasks.covariates[[0, 2], 0].tolist() == [30, 50]
    assert all(part.isfinite().all() for part in tasks.batch()[:4])
    np.testing.assert_array_equal(tasks[0].y, [[1, NAN], [3, 30]])


def test_imputation_is_the_conditional_normal_also_when_gaps_depend_on_other_columns():
    generator, count = np.random.default_rng(0), 8000
    a = generator.normal(10, 2, count)
    b = 3 * a + generator.normal(0, 1.5, count)
    hidden = (a > 10) & (generator.random(count) < 0.7)
    frame = pd.DataFrame({"id": np.arange(count) // 4, "a": a, "b": np.where(hidden, NAN, b)})
    schema = build(frame.assign(y=1.0), x=["a", "b"], keep_missing=True).schema
    new = Tasks.one(schema, {"a": [12, NAN], "b": [NAN, NAN], "y": [1, 1]})
    np.testing.assert_allclose(new.x, [[12, 36], [10, 30]], atol=0.25)  # 4 standard errors
    np.testing.assert_allclose(new.extras["gaps"], [[0, 1.5], [2, np.hypot(6, 1.5)]], rtol=0.04)


def test_scaling_sees_only_measured_values_and_converts_the_extras():
    tasks = build(x="dose", y="z", covariates="age", stderr="se", keep_missing=True)
    scaling, raw = Scaling.learn(tasks), tasks.batch()
    z, dose = FRAME["z"].std(ddof=0), FRAME["dose"].std(ddof=0)
    assert (scaling.y_shift, scaling.y_scale) == pytest.approx((FRAME["z"].mean(), z))
    extras = scaling.apply(raw).extras
    for name, unit in {"stderr": z, "gaps": dose, "covariate_gaps": 10}.items():
        np.testing.assert_allclose(extras[name] * unit, raw.extras[name])


def test_pooled_levels_are_indices_and_new_ones_agree_between_tables():
    tasks = build(x=["day", "school"], pooled="school")
    assert tasks.schema.feature_names == ("day",)
    assert tasks.extras["levels"][:, 0].tolist() == [0, 0, 1, 1, 2, 2]
    one, other = (
        build(FRAME[:3].assign(id=[1, 2, 3], school=schools), pooled="school").conform(tasks.schema)
        for schools in (["9", "new", "newer"], ["newer", "8", "new"])
    )
    known, new, newer = one.extras["levels"][:, 0].tolist()
    assert known == 2 < min(new, newer)
    assert new != newer
    assert other.extras["levels"][:, 0].tolist() == [newer, 1, new]
    assert one.to_frame()["school"].tolist() == [9, "new", "newer"]


@pytest.mark.parametrize(("known", "typed"), [("Oak", "oak "), (7, "07")])
def test_a_new_level_that_looks_like_a_known_one_gets_a_warning(known, typed):
    schema = build(FRAME.assign(school=known), pooled="school").schema
    with pytest.warns(PacohWarning, match="counts as a new level"):
        Tasks.one(schema, FRAME[:1].assign(school=typed))


def test_a_pooled_column_may_have_very_many_levels():
    frame = pd.DataFrame({"id": np.arange(5000) // 5, "item": np.arange(5000), "day": 1, "y": 1})
    assert len(build(frame, pooled="item").schema.pooled[0].levels) == 5000


def test_times_count_from_each_start_also_after_a_split_and_in_another_calendar():
    dated = FRAME.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(FRAME["day"], "D"))
    tasks = build(dated, since_start="day")
    assert tasks.x[:, 0].tolist() == [0, 2, 0, 3, 0, 4]
    assert tasks.to_frame().sort_index()["day"].tolist() == dated["day"].tolist()
    later = build(dated.assign(day=dated["day"] + pd.Timedelta(days=400)), since_start="day")
    query = later.split_points(1, by="day").query
    assert query.conform(tasks.schema).x[:, 0].tolist() == [2, 3, 4]


def test_an_ordered_target_keeps_its_order():
    grades = pd.Categorical(["low", "high", "mid"] * 2, ["low", "mid", "high"], ordered=True)
    (target,) = build(FRAME.assign(y=grades)).schema.targets
    assert (target.ordered, target.levels) == (True, ("low", "mid", "high"))
    assert not build(FRAME.assign(y=grades.as_unordered())).schema.targets[0].ordered


def test_every_way_in_gives_the_same_batch(tmp_path):
    tasks = build(**ALL)
    FRAME.to_csv(tmp_path / "table.csv", index=False, sep=";", decimal=",")
    read = Tasks.read(tmp_path / "table.csv", task="id", **ALL)
    apart = build(FRAME.iloc[[0, 1, 2, 4]], **ALL)
    whole = tasks.conform(tasks.schema)  # whose parts keep its imputation
    assert_same(read, tasks)
    assert_same(apart.conform(tasks.schema), whole[:2])
    assert_same(build(tasks.to_frame(), **ALL), tasks)
    assert_same(Tasks.one(tasks.schema, FRAME[FRAME["id"] == "b"]), whole[[1]])
    context, query = tasks.split_points(1, by="order")
    assert_same(context.with_points(query), tasks)


def test_the_schema_survives_json_and_damage_is_noticed():
    schema = build(**ALL | {"task": ["school", "id"]}).schema
    data = json.loads(json.dumps(schema.to_json()))
    assert Schema.from_json(data) == schema
    data["imputer"]["stddev"].pop()
    with pytest.raises(FormatError):
        Schema.from_json(data)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"x": "dose"}, r"'dose'.*task 'b', row 1.*keep_missing=True.*drop_missing=True"),
        ({}, {"keep_missing": True, "drop_missing": True}, "only one of"),
        ({"day": [1, 2, 3, -np.inf, 5, 6]}, {"keep_missing": True}, "infinite.*row 3"),
        ({"id": ["a", None] * 3}, {"keep_missing": True}, "'id'.*missing"),
        ({"years": [1, 0] * 3}, {"exposure": "years"}, "row 1.*above 0"),
        ({"years": [1, NAN] * 3}, {"exposure": "years", "keep_missing": True}, "missing.*row 1"),
        ({"size": 6.5}, {"trials": "size"}, "whole number"),
        ({"size": 5}, {"trials": "size"}, "row 5 counts 6 successes in 5 trials"),
        ({"w": -1}, {"weights": "w"}, "from 0 up"),
        ({"se": "big"}, {"stderr": "se"}, "'big'"),
        ({"limit": "interval"}, {"censored": "limit"}, "'left', 'none' or 'right'"),
        ({}, {"stderr": "se", "y": ["y", "w"]}, "one target"),
        ({}, {"weights": [1, 2, 3]}, "name of one column"),
        ({}, {"weights": "Y"}, "named twice"),
        ({}, {"pooled": "id"}, "named twice"),
        ({}, {"since_start": "years"}, "in x= too"),
    ],
)
def test_a_bad_option_or_value_is_refused(change, options, message):
    with pytest.raises(InputError, match=message):
        build(FRAME.assign(**change), **options)


def test_conform_ignores_no_measure_and_no_gap():
    plain = build()
    with pytest.raises(InputError, match="made with weights="):
        build(weights="w").conform(plain.schema)
    with pytest.raises(InputError, match="exposure='years'"):
        plain.conform(build(exposure="years").schema)
    with pytest.warns(PacohWarning, match="none of them counts as censored"):
        plain.conform(build(censored="limit").schema)
    with pytest.raises(InputError, match="keep_missing=True"):
        build(FRAME.assign(y=FRAME["z"]), keep_missing=True).conform(plain.schema)


@pytest.mark.parametrize(
    ("trained", "new"), [(["3.0", "4.0"], [4, 3]), (["3", "4"], ["4.0", "3.0"])]
)
def test_whole_numbers_that_pandas_wrote_with_a_decimal_find_their_level(trained, new):
    def tasks_of(levels):
        frame = pd.DataFrame({"id": list(map(str, levels)), "y": [1, 2]})
        codes = pd.Categorical(levels)
        return build(frame.assign(day=codes, school=codes), pooled="school")

    old, later = tasks_of(trained), tasks_of(new)
    conformed = later.conform(old.schema)
    assert conformed.extras["levels"].tolist() == [[1], [0]]
    assert conformed.x.tolist() == [[0, 1], [1, 0]]
    assert (old + later).schema == old.schema
