"""`posterior.predict`, and that every way in takes the same forms with the same guards."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import InputError, PacohWarning, Tasks

pytestmark = pytest.mark.filterwarnings(
    "error::pyro_pacoh.PacohWarning",
    "ignore::pyro_pacoh.ApproximationWarning",
    "ignore:The fit has seen",
)

GROUP, DAY = np.repeat(np.arange(6), 6), np.tile(np.arange(6.0), 6)
FRAME = pd.DataFrame(
    {
        "id": GROUP,
        "day": DAY,
        "site": np.where(GROUP % 2, "north", "south"),
        "y": 3 * GROUP + DAY + np.random.default_rng(0).normal(0, 0.3, 36),
    }
)
KNOWN, ASKED = FRAME[(DAY < 3) & (GROUP < 5)], FRAME[DAY >= 3].drop(columns="y")
ROLES = {"task": "id", "x": "day", "y": "y", "covariates": "site"}


def fit(frame=FRAME, **roles):
    """The training table lacks the last task, which so has no context."""
    tasks = Tasks.from_frame(frame, **ROLES | roles)
    tasks = tasks[:-1] if len(tasks) == 6 else tasks
    return pacoh.fit(pacoh.Linear(), tasks, "map", steps=5, seed=0, progress=False)


@pytest.fixture(scope="module")
def posterior():
    return fit()


@pytest.fixture(scope="module")
def right(posterior):
    """The prediction of `ASKED`, made from plain arrays one task at a time."""
    parts = []
    for label, rows in ASKED.groupby("id"):
        known = KNOWN[KNOWN["id"] == label]
        x, y, site = known["day"].to_numpy(), known["y"].to_numpy(), rows["site"].iloc[0]
        adapted = posterior.adapt(x, y, covariates=[site])
        parts.append(adapted.predict(rows["day"].to_numpy()).to_frame().set_axis(rows.index))
    return pd.concat(parts)


def test_one_frame_in_any_order_on_its_own_index(posterior, right):
    frame = pd.concat([KNOWN, ASKED]).sample(frac=1, random_state=0)
    expected = right.loc[frame.index[frame["y"].isna()]]
    pd.testing.assert_frame_equal(posterior.predict(frame), expected)
    repeated = posterior.predict(frame.set_axis(["same"] * len(frame)))
    pd.testing.assert_frame_equal(repeated, expected.set_axis(["same"] * len(expected)))


FORMS = {
    "index": lambda frame: frame.set_index(["id", "day", "site"]),
    "upper case": lambda frame: frame.rename(columns=str.upper),
    "text ids": lambda frame: frame.astype({"id": str}),
    "float ids": lambda frame: frame.astype({"id": float}),
    "nullable": lambda frame: frame.convert_dtypes(),
    "categorical": lambda frame: frame.astype("category"),
    "sparse": lambda frame: frame.astype({"day": pd.SparseDtype(float, 0.0)}),
    "objects": lambda frame: frame.astype(object),
    "arrow dtypes": lambda frame: pa.table(frame.astype({"site": "category"})).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "arrow table": pa.table,
    "dict": lambda frame: frame.to_dict("list"),
    "dicts": lambda frame: frame.to_dict("records"),
    "named tuples": lambda frame: list(frame.itertuples()),
    "records": lambda frame: frame.to_records(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_call_takes_every_form(posterior, right, form):
    np.testing.assert_allclose(posterior.predict(form(ASKED), context=KNOWN), right)
    np.testing.assert_allclose(posterior.predict(ASKED, context=form(KNOWN[::-1])), right)
    np.testing.assert_allclose(posterior.predict_table(form(KNOWN), form(ASKED)), right)
    adapted = posterior.adapt(form(KNOWN[:2])).add(form(KNOWN[2:3]))
    np.testing.assert_allclose(adapted.predict(form(ASKED[:3])).mean, right["mean"][:3])
    many = posterior.adapt_many(form(KNOWN)).predict(form(ASKED))
    np.testing.assert_allclose(many.mean, right["mean"])
    with pytest.raises(InputError, match="2 values of 'id'"):
        posterior.adapt(form(KNOWN[:6]))
    if form is not FORMS["categorical"]:  # which declares the numbers to be classes
        assert Tasks.from_frame(form(FRAME), **ROLES).schema == posterior.schema


def test_a_row_a_series_and_a_task_are_taken_too(posterior, right):
    tasks, mean = Tasks.from_frame(KNOWN, **ROLES), right["mean"].to_numpy()
    series = FRAME.set_index(["id", "site", "day"])["y"]
    for adapted in (
        posterior.adapt(tasks[0]),
        posterior.adapt(tasks[:1]),
        posterior.adapt(series[:3]),
        posterior.adapt(KNOWN.iloc[0]).add(next(KNOWN[1:].itertuples())).add(KNOWN.iloc[2]),
        posterior.adapt(covariates={"site": "south"}).add(tasks[0]),
    ):
        np.testing.assert_allclose(adapted.predict(ASKED.iloc[0]).mean, mean[:1])
    query = Tasks.from_frame(FRAME[DAY >= 3], **ROLES)
    np.testing.assert_allclose(adapted.predict(query[0]).mean, mean[:3])
    np.testing.assert_allclose(posterior.predict(query[::-1], context=tasks), right)
    assert dict(posterior.evaluate(FRAME[GROUP < 5])) == dict(posterior.evaluate(posterior.tasks))


def test_inputs_by_label_meet_their_own_context(posterior, right):
    adapted = posterior.adapt_many(list(Tasks.from_frame(KNOWN[::-1], **ROLES)))
    for queries in ({0: [3, 4, 5], "1": [3, 4, 5]}, ASKED[:15].groupby("id")["day"].apply(list)):
        np.testing.assert_allclose(adapted.predict(queries).mean[:6], right["mean"][:6])


def test_a_row_of_numbered_columns_is_not_taken_for_a_column():
    frame = FRAME.drop(columns="site").set_axis([0, 1, 2], axis=1)
    adapted = fit(frame, task=0, x=1, y=2, covariates=()).adapt(frame[:3])
    np.testing.assert_allclose(adapted.predict(frame.iloc[4]).mean, adapted.predict([4.0]).mean)
    assert len(adapted.predict(frame[1][:6])) == 6
    with pytest.warns(PacohWarning, match="could be row 1"):
        adapted.predict(frame.iloc[1])


@pytest.mark.filterwarnings("ignore::pyro_pacoh.PacohWarning")  # of the few steps
def test_gaps_levels_and_measures_take_every_way_in():
    frame = FRAME.assign(
        dose=np.where(DAY % 4 == 1, np.nan, DAY**2 + GROUP),
        age=np.where(GROUP == 0, np.nan, 30 + GROUP),
        rater=list("pq") * 18,
        se=0.1 + DAY / 10,
    )
    options = {"x": ["day", "dose"], "covariates": "age", "pooled": ["site", "rater"]}
    posterior = fit(frame, **options, stderr="se", keep_missing=True)
    new = frame[:6].assign(site="west", rater=list("pqrrsq"))
    known, asked = new[:3], new[3:]
    expected = posterior.predict(asked, known)
    bare = asked.drop(columns=["id", "site", "age", "y"])
    for adapted in (
        posterior.adapt(known),
        posterior.adapt(known[:1]).add(known[1:].drop(columns=["site", "age"])),
        posterior.adapt(covariates={"age": None, "site": "west"}).add(known.drop(columns="site")),
        posterior.adapt(posterior.conformed(known)[0]),
    ):
        np.testing.assert_allclose(adapted.predict(bare).to_frame(), expected, rtol=1e-6)
    exact = posterior.predict(asked.drop(columns="se"), known)
    np.testing.assert_allclose(
        expected["stddev"] ** 2 - exact["stddev"] ** 2, asked["se"] ** 2, 1e-4
    )
    with pytest.raises(InputError, match="no column 'rater'"):
        adapted.predict(bare.drop(columns="rater"))


def test_covariates_may_stand_in_either_frame(posterior, right):
    for asked, known in ((ASKED.drop(columns="site"), KNOWN), (ASKED, KNOWN.drop(columns="site"))):
        np.testing.assert_allclose(posterior.predict(asked[:15], context=known), right[:15])


def test_no_context_and_no_queries(posterior, right):
    np.testing.assert_allclose(posterior.predict(ASKED[-3:]), right[-3:])
    np.testing.assert_allclose(posterior.predict(ASKED[-3:], context=KNOWN[:0]), right[-3:])
    pd.testing.assert_frame_equal(posterior.predict(ASKED[:0], context=KNOWN), right[:0])


@pytest.mark.parametrize("task", [["shop", "item"], "pair"])
def test_a_key_of_several_columns(right, task, tmp_path):
    def keyed(frame):
        frame = frame.assign(shop=frame["id"] // 2, item=(frame["id"] % 2).map("ab".__getitem__))
        return frame.assign(pair=list(zip(frame["shop"], frame["item"], strict=True)))

    posterior = fit(keyed(FRAME), task=task)
    assert posterior.tasks.labels[:3].tolist() == [(0, "a"), (0, "b"), (1, "a")]
    assert len(posterior.evaluate(posterior.tasks).per_task) == 5
    posterior.save(tmp_path / "prior")
    predicted = pacoh.load(tmp_path / "prior").predict(
        keyed(ASKED), context=keyed(KNOWN)[::-1], cold_start=True
    )
    np.testing.assert_allclose(predicted, right)
    with pytest.raises(InputError, match="2 values"):
        posterior.adapt(keyed(KNOWN)[:6].assign(site="north"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict(FRAME), "none is left to predict"),
        (lambda p: p.predict(ASKED.drop(columns="id")), "no column 'id'.*task="),
        (lambda p: p.predict(ASKED.drop(columns="site")), "no column 'site'"),
        (lambda p: p.predict(ASKED.drop(columns="site"), KNOWN), "Task 5.*'site'"),
        (lambda p: p.predict(ASKED.assign(site="north"), KNOWN), "'site' of task 0 is 'south'"),
        (lambda p: p.predict(ASKED.assign(day=np.nan)), "task 0, row 3.*keep_missing=True"),
        (lambda p: p.predict(ASKED, KNOWN.assign(y=np.nan)), "'y'.*keep_missing=True"),
        (lambda p: p.predict(ASKED.assign(y=[np.inf] + [np.nan] * 17)), "infinite"),
        (lambda p: p.predict(DAY), "Expected a DataFrame"),
        (lambda p: p.adapt(KNOWN[:2]).add(KNOWN[6:7]), "of task 2, but the context is of task 0"),
        (lambda p: p.adapt(KNOWN[:2]).add(KNOWN[2:3].assign(site="north")), "rows say 'north'"),
        (lambda p: p.adapt(*(FRAME.set_index("id")[c] for c in ("day", "y"))), "6 values of 'id'"),
        (lambda p: p.adapt(KNOWN[:3], KNOWN[6:9]), "x and y differ in 'id'"),
        (lambda p: p.adapt(p.tasks[0], [1.0]), "Pass it alone"),
        (lambda p: p.adapt_many(KNOWN).predict(ASKED.sort_values("day")), "interleaved"),
    ],
)
def test_what_cannot_be_meant_is_refused(posterior, call, message):
    with pytest.raises(InputError, match=message):
        call(posterior)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.adapt(KNOWN[:3]).predict(ASKED[6:9]), "of task 2, but the context"),
        (lambda p: p.adapt(KNOWN[:3]).predict(ASKED[:9].drop(columns="site")), "several values"),
        (lambda p: p.adapt(covariates=["south"]).predict(ASKED[3:6]), "rows say 'north'"),
        (lambda p: p.adapt(KNOWN[:3], covariates=["north"]), "differ in 'site'"),
        (lambda p: p.adapt(covariates={"site": "north", "age": 3}), "no covariate 'age'"),
        (lambda p: p.predict(ASKED.assign(id=ASKED["id"] + 10), KNOWN), "No context has the label"),
        (lambda p: p.predict(ASKED.astype({"id": str}).replace("3", "03"), KNOWN), "'03'.* 3"),
        (lambda p: p.predict(FRAME.rename(columns={"y": "y_mm"})), "'y_mm' is the target"),
        (
            lambda p: p.evaluate(
                Tasks.from_frame(FRAME.assign(w=1), **ROLES | {"x": ["day", "w"]})
            ),
            "no column 'w'",
        ),
    ],
)
def test_nothing_is_ignored_in_silence(posterior, call, message):
    with pytest.warns(PacohWarning, match=message):
        call(posterior)


def test_a_warning_names_the_callers_own_row(posterior):
    frame = pd.concat([KNOWN, ASKED]).rename("r{}".format)
    frame.loc["r10", "day"] = 5000
    with pytest.warns(PacohWarning, match="task 1, row 'r10'"):
        posterior.predict(frame)


def test_a_query_without_a_context_gets_the_prior_and_not_a_neighbours(posterior, right):
    contexts = Tasks.from_frame(KNOWN[:9], **ROLES)
    queries = Tasks.from_frame(FRAME[(DAY >= 3) & np.isin(GROUP, [0, 1, 5])], **ROLES)
    np.testing.assert_allclose(posterior.predict_table(contexts, queries)[6:], right[-3:])


def test_a_later_cohort_is_predicted_alike_if_time_counts_from_each_start(right):
    def dated(frame, year):
        days = pd.to_timedelta(frame["day"] + 50 * frame["id"], "D")
        return frame.assign(day=pd.Timestamp(year, 1, 1) + days)

    posterior = fit(dated(FRAME, 2020), since_start="day")
    known, asked = dated(KNOWN, 2024), dated(ASKED, 2024)
    np.testing.assert_allclose(posterior.predict(asked, known)[:15], right[:15])
    adapted = posterior.adapt(known[4:6]).add(known[3:4])  # the earliest row comes last
    for query in (asked[3:6], [3.0, 4, 5], Tasks.at([3.0, 4, 5], posterior.schema)):
        np.testing.assert_allclose(adapted.predict(query).mean, right["mean"][3:6])
    days, curve = pacoh.plots.prediction(adapted).lines[0].get_data()
    np.testing.assert_allclose(curve, adapted.predict(days).mean)


@pytest.mark.parametrize("model", [pacoh.Linear(), pacoh.GP()])
def test_a_pooled_column_may_be_the_only_input(model):
    tasks = Tasks.from_frame(FRAME, task="id", x="day", y="y", pooled="day")
    posterior = pacoh.fit(model, tasks, "map", steps=20, seed=0, progress=False)
    means = posterior.predict(FRAME[:6].assign(id=9), context=FRAME[:0])["mean"]
    assert means[5] > means[0]


@pytest.mark.parametrize(
    "convert",
    [
        lambda times: times.dt.time,
        lambda times: times.dt.strftime("%H:%M"),
        lambda times: times.dt.strftime("%I:%M %p"),
        lambda times: times.dt.time.astype(pd.ArrowDtype(pa.time64("us"))),
        lambda times: (times - times.dt.normalize()).astype(pd.ArrowDtype(pa.duration("s"))),
    ],
)
def test_clock_times_become_days(convert):
    times = pd.Series(pd.Timestamp("2024-03-01") + pd.to_timedelta(4 * DAY, "h"))
    tasks = Tasks.from_frame(FRAME.assign(day=convert(times)), **ROLES)
    np.testing.assert_allclose(tasks.x[:, 0], DAY / 6)
    assert tasks.schema.encode_x([datetime.time(6)]).item() == 0.25


def test_times_with_and_without_a_zone_are_not_confused():
    naive = pd.Series(pd.Timestamp("2024-03-01") + pd.to_timedelta(DAY, "h"))
    zoned = naive.dt.tz_localize("Asia/Tokyo")
    local, plain = (Tasks.from_frame(FRAME.assign(day=day), **ROLES) for day in (zoned, naive))
    np.testing.assert_allclose(local.schema.encode_x(zoned.dt.tz_convert("UTC"))[:, 0], DAY / 24)
    with pytest.warns(PacohWarning, match="read in Asia/Tokyo"):
        np.testing.assert_allclose(local.schema.encode_x(naive)[:, 0], DAY / 24)
    with pytest.warns(PacohWarning, match="read in Asia/Tokyo"):
        np.testing.assert_allclose(plain.conform(local.schema).x, local.x)
    with pytest.warns(PacohWarning, match="the training data had none"):
        plain.schema.encode_x(zoned)
    with pytest.raises(InputError, match="all times a zone, or none"):
        local.schema.encode_x(["2024-03-01 01:00", "2024-03-01 01:00+09:00"])
