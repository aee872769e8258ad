"""What a model is given does not depend on the order of rows or columns, on labels, or on units."""

import numpy as np
import pandas as pd
import pytest

from pyro_pacoh import Tasks
from pyro_pacoh.tasks import Scaling

ROLES = {"task": "id", "y": "y", "covariates": "age", "pooled": "site", "weights": "w"}
INPUTS = ["a", "b", "day", "arm"]


def table(rng, count=120):
    ids, a = rng.integers(15, size=count), rng.normal(size=count)
    frame = pd.DataFrame({"id": ids, "a": a, "b": a + rng.normal(size=count), "site": ids % 4})
    frame["day"] = pd.Timestamp("2021-03-04") + pd.to_timedelta(rng.permutation(count), "D")
    frame["arm"], frame["age"] = rng.choice(list("uvw"), count), rng.normal(50, 9, 15)[ids]
    frame["w"], frame["y"] = rng.uniform(0.2, 2, count), rng.normal(size=count)
    gaps = {name: frame[name].mask(rng.random(count) < 0.15) for name in ("b", "arm", "y")}
    return frame.assign(**gaps)


def given(frame, inputs, since_start):
    """The numbers that a model gets for each row of the table, by name."""
    tasks = Tasks.from_frame(frame, x=inputs, since_start=since_start, keep_missing=True, **ROLES)
    batch, names = Scaling.learn(tasks).apply(tasks.batch()), tasks.schema.feature_names
    x, gaps, y = (part[batch.mask].numpy() for part in (batch.x, batch.extras["gaps"], batch.y))
    found = pd.DataFrame(np.hstack([x, gaps]), columns=[*names, *(f"± {n}" for n in names)])
    found["y"] = np.where(tasks.extras["observed"], y, np.nan)
    found["age"] = batch.covariates[tasks.owners, 0].numpy()
    found["is_context"] = np.isin(tasks.rows, tasks.split_points(3, by="day").context.rows)
    return found.set_axis(frame.index[tasks.rows]).sort_index()


@pytest.mark.parametrize("since_start", [(), "day"])
@pytest.mark.parametrize("seed", range(3))
def test_orders_labels_units_and_origins_change_nothing(seed, since_start):
    rng = np.random.default_rng(seed)
    frame = table(rng)
    other = frame.sample(frac=1, random_state=seed).iloc[:, ::-1]
    other = other.assign(
        id=other["id"].map(lambda i: f"p{14 - i}"),
        site=-other["site"],
        arm=other["arm"].map({"u": "z", "v": "v", "w": "a"}),
        b=1000 * other["b"] + 273,
        age=12 * other["age"],
        day=other["day"] + pd.Timedelta(days=4000),
        y=other["y"] / 1000 - 5,
    )
    one, again = given(frame, INPUTS, since_start), given(other, INPUTS[::-1], since_start)
    again = again.rename(columns=lambda name: name.replace("=z", "=u").replace("=a", "=w"))
    pd.testing.assert_frame_equal(again[one.columns], one, atol=1e-8)


def test_dates_keep_their_calendar_across_summer_time_and_from_each_start():
    days = pd.date_range("2024-03-20", periods=30, tz="Europe/Zurich")
    frame = pd.DataFrame({"id": np.arange(30) // 10, "day": days, "y": 1.0})
    tasks = Tasks.from_frame(frame, task="id", x="day", y="y", since_start="day")
    assert tasks.split_points(2, by="day").query.to_frame()["day"].isin(days).all()
    assert tasks.to_frame()["day"].dt.day_of_week.tolist() == days.day_of_week.tolist()
