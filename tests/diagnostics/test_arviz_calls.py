"""Every cell of the manual's table of ArviZ calls, on 0.23 and, through .ci/arviz1, on 1.x."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import pyro_pacoh as pacoh
from pyro_pacoh.posterior.arviz.compat import arviz

az = arviz()
pytestmark = pytest.mark.filterwarnings("ignore")


def cells():
    manual = "".join(
        p.read_text("utf-8") for p in (Path(__file__).parents[2] / "docs").glob("*.md")
    )
    table = manual[manual.index("| ArviZ 0.23 |") :].split("\n\n")[0].replace("`", "")
    head, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines())
    for old, new, *answers in rows:
        call = old if az.__version__ < "1" else new or old
        for method, answer in zip(head[2:], answers, strict=True):
            yield call, method.lower(), answer


@cache
def exported(method, chains=None):
    rng = np.random.default_rng(0)
    pairs = [(rng.normal(size=4), rng.normal(rng.normal(0, 2), 0.5, 4)) for _ in range(8)]
    model, options = pacoh.Linear(varying=[]), {"method": method, "steps": 40, "chains": chains}
    if method == "auto":
        model, options = pacoh.Auto(members=["mixed", "scaled"]), {}
    tasks = pacoh.Tasks.from_arrays(pairs)
    posterior = pacoh.fit(model, tasks, seed=0, progress=False, **options)
    data = posterior.to_arviz(draws=40)
    # A few points of the grid make for quick plots.
    return data.isel(grid=[0, 1]), posterior.leading_name


def numbers(call, data):
    result = eval(call, {"az": az, "data": data})
    if call.startswith("az.plot"):
        return np.zeros(1)
    if call.startswith(("az.summary", "az.compare")):
        return result["mean" if "summary" in call else "weight"].to_numpy(float)
    if call.startswith("az.loo("):
        return np.asarray(result.pareto_k)
    if isinstance(result, np.ndarray | xr.DataArray):
        return np.asarray(result)
    return np.concatenate([each.values.ravel() for each in result.data_vars.values()])


def works(call, data):
    try:
        return np.isfinite(numbers(call, data)).all()
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        return False


@pytest.mark.parametrize(("call", "method", "answer"), list(cells()))
def test_a_cell_of_the_table(call, method, answer):
    data, member = exported(method)
    if answer in ("no", "chains=", "by member"):
        assert not works(call, data)
    if answer == "by member":
        call = call.replace("prior_mean", f"{member}.prior_mean")
    elif answer == "chains=":
        data, _ = exported(method, chains=2)
    elif answer == "30 particles":
        data, _ = exported(pacoh.SVGD(30))
    if answer != "no":
        assert np.isfinite(numbers(call, data)).all()
