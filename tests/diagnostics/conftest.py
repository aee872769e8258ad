import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import pyro_pacoh as pacoh
from tests import conjugate
from tests.diagnostics import support


@pytest.fixture(scope="session")
def tasks():
    return conjugate.tasks(support.SIZES)


@pytest.fixture(scope="session")
def by_vi(tasks):
    return support.fit(tasks, "vi", steps=300)


@pytest.fixture(scope="session")
def by_svgd(tasks):
    return support.fit(tasks)


@pytest.fixture(scope="session")
def table():
    """Named columns of several kinds, in large units, with labels that are not plain words."""
    rng = np.random.default_rng(0)
    labels = ["007", "<b>", "=1+1", "$x^$", "NA", "</td><script>alert(1)</script>"]
    frame = pd.DataFrame(
        {
            "who": np.repeat(labels, 5),
            "dose ($)": rng.uniform(0, 10, 30),
            "day": np.tile(pd.date_range("2024-01-01", periods=5), 6),
            "arm": rng.choice(["a", "<i>b"], 30),
            "age": np.repeat(rng.uniform(20, 60, 6), 5),
        }
    )
    frame["level <mg/l>"] = 20 * frame["dose ($)"] + rng.normal(np.repeat(range(0, 120, 20), 5), 9)
    frame["other"] = rng.normal(size=30)
    frame["high"] = frame["level <mg/l>"] > 150
    frame["grade"] = np.array(list("xyz"))[np.digitize(frame["level <mg/l>"], [110, 190])]
    return frame


@pytest.fixture(scope="session")
def named(table):
    tasks = pacoh.Tasks.from_frame(table, task="who", x="dose ($)", y="level <mg/l>")
    return support.fit(tasks, "vi", pacoh.Linear(), steps=200)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")
