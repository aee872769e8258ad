from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_pacoh import InputError, PacohWarning, Tasks


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "id": ["b", "a", "b", "c", "a"],
            "dose": [1.0, 2.0, 3.0, 4.0, 5.0],
            "arm": ["v", "u", "v", "w", "u"],
            "fasted": [True, False, False, True, True],
            "day": pd.to_datetime(["2024-03-01", "2024-02-28", "2024-03-02"] + ["2024-03-09"] * 2),
            "y": [10, 20, 30, 40, 50],
        },
        index=[11, 12, 13, 14, 15],
    )


def build(frame, x="dose", y="y", **options):
    return Tasks.from_frame(frame, task="id", x=x, y=y, **options)


def test_shuffled_rows_are_gathered_under_their_labels(frame):
    tasks = build(frame)
    assert [(t.label, t.y.tolist()) for t in tasks] == [
        ("b", [10, 30]),
        ("a", [20, 50]),
        ("c", [40]),
    ]
    assert tasks.rows.tolist() == [0, 2, 1, 4, 3]
    assert tasks.x.dtype == tasks.y.dtype == torch.float64


def test_text_booleans_and_dates_are_encoded(frame):
    tasks = build(frame, x=["arm", "fasted", "day"])
    assert tasks.schema.feature_names == ("arm=u", "arm=v", "arm=w", "fasted", "day")
    assert tasks[0].x.tolist() == [[0, 1, 0, 1, 2], [0, 1, 0, 0, 3]]  # 2024 is a leap year


@pytest.mark.parametrize(
    "convert",
    [
        lambda day: day.dt.strftime("%Y-%m-%d"),
        lambda day: day.dt.date,
        lambda day: day.dt.to_period("D"),
        lambda day: day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        lambda day: day - day.min(),
    ],
)
def test_every_kind_of_date_becomes_days(frame, convert):
    assert build(frame.assign(day=convert(frame.day)), x="day").x[:, 0].tolist() == [
        2,
        3,
        0,
        10,
        10,
    ]


def test_to_frame_gives_the_table_back(frame):
    back = build(frame, x=["dose", "fasted", "day"], covariates="arm").to_frame().sort_index()
    assert back[frame.columns].to_dict("list") == frame.to_dict("list")


def test_nullable_dtypes_an_index_and_other_letter_case(frame):
    other = frame.convert_dtypes().rename(columns={"dose": " DOSE "}).set_index("id")
    x = ["dose", "arm", "fasted"]
    assert torch.equal(build(other, x).x, build(frame, x).x)


def test_tasks_do_not_share_memory_with_the_input():
    x, y = np.ones((3, 1)), torch.ones(3, dtype=torch.float64, requires_grad=True)
    tasks = Tasks.from_arrays([(x, y)])
    tasks.x.zero_(), tasks.y.zero_()
    assert x.sum() == y.sum() == 3


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_is_named_or_dropped(frame, bad):
    frame.loc[14, "dose"] = bad
    with pytest.raises(InputError, match=r"'dose'.*task 'c', row 14.*drop_missing=True"):
        build(frame)
    with pytest.warns(PacohWarning, match=r"1 of 5 rows.*'c'"):
        tasks = build(frame, x=["dose", "arm"], drop_missing=True)
    assert tasks.rows.tolist() == [0, 2, 1, 4]
    assert tasks.schema.feature_names == ("dose", "arm=u", "arm=v")


@pytest.mark.parametrize("shape", [(3, 2), (3, 2, 2)])
def test_a_bad_value_in_arrays_is_named_or_dropped(shape):
    x = np.ones(shape)
    x[2, 1] = np.nan
    pairs = {"p": (np.ones(shape), [1, 2, 3]), "q": (x, [4, 5, 6])}
    with pytest.raises(InputError, match=r"task 'q', row 2.*drop_missing=True"):
        Tasks.from_arrays(pairs)
    with pytest.warns(PacohWarning, match="1 of 6"):
        assert Tasks.from_arrays(pairs, drop_missing=True).y.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"id": ["b", None, "b", "c", "a"]}, {}, r"'id'.*missing.*row 12"),
        ({"id": ["b", " ", "b", "c", "a"]}, {}, r"'id'.*missing.*row 12"),
        ({"dose": [1, 2, "high", 4, 5]}, {}, r"'high'.*row 13"),
        ({"dose": ["1.5", "2", "oops", "4", "5"]}, {}, r"looks like numbers.*'oops'"),
        ({"dose": ["3/1/2024"] * 5}, {}, "to_datetime"),
        ({"dose": [[1, 2]] * 5}, {}, "lists or arrays"),
        ({"dose": [1j] * 5}, {}, "real numbers"),
        ({}, {"x": "doze"}, "Did you mean 'dose'"),
        ({}, {"x": ["dose", "Y"]}, "named twice"),
        ({}, {"x": []}, "one or more"),
        ({}, {"y": "day"}, "holds dates"),
        ({}, {"y": ["y", "arm"]}, "only target"),
        ({}, {"covariates": "fasted"}, r"'fasted' changes.*task 'b', row 13"),
    ],
)
def test_a_bad_table_is_refused(frame, change, options, message):
    with pytest.raises(InputError, match=message):
        build(frame.assign(**change), **options)


def test_a_column_of_identifiers_is_not_one_hot_encoded():
    frame = pd.DataFrame({"id": 0, "dose": [f"n{i}" for i in range(1001)], "y": 1.0})
    with pytest.raises(InputError, match="1,001 different values"):
        build(frame)


@pytest.mark.parametrize(
    ("y", "classes", "indices"),
    [
        (list("qpqrp"), ("p", "q", "r"), [1, 1, 0, 0, 2]),
        ([True, False, True, True, False], (False, True), [1, 1, 0, 0, 1]),
        (pd.Categorical([7, 3, 7, 7, 3], [7, 3]), (7, 3), [0, 0, 1, 1, 0]),
    ],
)
def test_classes_become_indices(frame, y, classes, indices):
    tasks = build(frame.assign(y=y))
    assert (tasks.schema.classes, tasks.y.tolist()) == (classes, indices)


def test_shapes_of_arrays():
    flat = Tasks.from_arrays([(np.arange(7), np.arange(7))])
    tall = Tasks.from_arrays([(torch.arange(7)[:, None], torch.arange(7)[:, None])])
    assert flat.schema == tall.schema
    assert flat.x.shape == tall.x.shape == (7, 1)
    assert flat.y.tolist() == tall.y.tolist() == list(range(7))
    images = Tasks.from_arrays([(np.ones((3, 1, 4, 4), np.uint8), np.ones((3, 2)))])
    assert (images.x.dtype, images.schema.x_shape) == (torch.float32, (1, 4, 4))
    assert images.schema.y_shape == (2,)


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([(np.ones(7), np.ones((1, 7)))], {}, r"7 rows.*\(1, 7\)"),
        ([(np.ones(7), np.ones(6))], {}, r"7 rows.*\(6,\)"),
        ([(np.ones((2, 3)), [1, 2]), (np.ones((2, 4)), [1, 2])], {}, r"\(4,\) in task 1"),
        ([([1], [1]), ([], [])], {}, "Task 1 is empty"),
        ([([[1, 2], [3]], [1, 2])], {}, "differ in length"),
        ([(np.ma.array([1, 2], mask=[0, 1]), [1, 2])], {}, "missing"),
        ([], {}, "no tasks"),
        ((np.ones(2), np.ones(2)), {}, r"not an \(x, y\) pair"),
        ([([1], [1])] * 2, {"labels": ["a"]}, "1 labels for 2"),
        ([([1], [1])] * 2, {"labels": ["a", "a"]}, "label 'a'"),
        ([([1], [1])] * 2, {"covariates": [1, 2, 3]}, "each of the 2 tasks"),
        ([([1], [1])] * 2, {"covariates": [1, np.nan]}, "task 1"),
    ],
)
def test_bad_arrays_are_refused(pairs, options, message):
    with pytest.raises(InputError, match=message):
        Tasks.from_arrays(pairs, **options)


def test_the_example_in_the_manual():
    manual = Path(__file__).parents[2] / "docs" / "data.md"
    names = {}
    exec(manual.read_text("utf-8").split("```python")[1].split("```")[0], names)
    assert names["context"].x.item() < names["query"].x.item()
