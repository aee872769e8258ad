"""Gaps, measures and pooled levels, in everything that reads a fit."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.stats import norm

import pyro_pacoh as pacoh
from pyro_pacoh import plots
from pyro_pacoh.posterior.overlaps import seen_before

pytestmark = pytest.mark.filterwarnings("error::pyro_pacoh.ReliabilityWarning")


def table(seed=0):
    random, group = np.random.default_rng(seed), np.repeat(np.arange(12), 6)
    frame = pd.DataFrame({"id": group + 100 * seed, "x": random.uniform(0, 10, 72)})
    frame["y"] = 100 + 10 * random.normal(size=12)[group] + 3 * frame.x + random.normal(size=72)
    frame["age"], frame["school"] = random.uniform(6, 9, 12)[group], np.repeat(list("abc"), 24)
    frame["z"], frame["gappy"] = frame.y.where(group % 3 > 0), frame.x.mask(frame.index % 7 == 0)
    frame["size"], frame["w"] = random.integers(5, 50, 72), random.uniform(0.5, 2, 72)
    frame["hits"] = random.binomial(frame["size"], 0.3)
    frame["limit"], frame["capped"] = np.where(frame.y > 125, "right", "none"), frame.y.clip(0, 125)
    frame["when"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(400 * group + frame.x, "D")
    return frame


KINDS = {
    "gaps": {"x": "gappy", "y": ["z", "y"], "covariates": "age", "keep_missing": True},
    "exposure": {"x": "x", "y": "hits", "exposure": "size"},
    "trials": {"x": "x", "y": "hits", "trials": "size"},
    "censored": {"x": "x", "y": "capped", "censored": "limit", "weights": "w"},
    "pooled": {"x": "x", "y": "y", "pooled": "school", "stderr": "w"},
    "since start": {"x": "when", "y": "y", "since_start": "when"},
}


def fitted(kind, method=None):
    tasks = pacoh.Tasks.from_frame(table(), task="id", **KINDS[kind])
    return pacoh.fit(pacoh.Linear(), tasks, method, steps=30, seed=0, progress=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:The spread")
def test_plots_and_exports_show_only_what_was_measured(kind, tmp_path):
    posterior = fitted(kind)
    tasks, frame = posterior.tasks, table()
    x, y = (np.ravel(KINDS[kind][role])[0] for role in "xy")
    expected = frame[y][frame[x].notna()].dropna()
    if kind in ("exposure", "trials"):
        expected = expected * frame["size"].quantile(0.5, "lower") / frame["size"]
    axes = plots.prior(posterior, ax=Figure())
    (points,) = (line for line in axes.lines if line.get_label() == "training points")
    np.testing.assert_allclose(points.get_ydata(), expected)
    assert ("at least" in axes.get_legend_handles_labels()[1]) == (kind == "censored")

    axes = plots.prediction(posterior.adapt_many(tasks)[4], ax=Figure())
    curve, seen = (line.get_xydata() for line in axes.lines[:2])
    assert np.abs(np.interp(seen[:, 0], *curve.T) - seen[:, 1]).mean() < 5
    for plot in (plots.shrinkage, plots.effects):
        first = np.ravel(plot(posterior, ax=Figure()))[0]
        assert all(np.isfinite(line.get_xydata()).all() for line in first.lines)
    new = pacoh.Tasks.from_frame(table(1), task="id", **KINDS[kind])
    assert np.isfinite(plots.calibration(posterior, new, ax=Figure()).lines[1].get_ydata()).all()

    data = posterior.to_arviz(draws=3)
    np.testing.assert_allclose(data.observed_data[y], frame[y])
    assert data.posterior["w"].sizes["task"] == 12
    data.to_netcdf(str(tmp_path / "fit.nc"))
    part = pacoh.Tasks.from_frame(frame[:30], task="id", **KINDS[kind])
    assert seen_before(posterior.training.seen, posterior.conformed(part)).all()
    assert not seen_before(posterior.training.seen, posterior.conformed(new)).any()


def test_an_adapted_tasks_log_likelihood_has_its_weights_and_tails():
    posterior, frame = fitted("censored", method="map"), table()
    rows = frame[frame.id == frame.id[frame.limit.eq("right").idxmax()]]
    data, scaling = posterior.adapt(rows).to_arviz(draws=2), posterior.model.data.scaling
    intercept, slope = data.posterior["w"].values[0, 0]
    line = intercept + slope * (rows.x - scaling.x_shift.item()) / scaling.x_scale.item()
    unit, noise = scaling.y_scale.item(), posterior.sample()["likelihood.noise"].item()
    fn = norm(scaling.y_shift.item() + unit * line, unit * noise)
    terms = np.where(rows.limit == "right", fn.logsf(rows.capped), fn.logpdf(rows.capped))
    np.testing.assert_allclose(
        data.log_likelihood["capped"].values[0, 0], rows.w * terms, atol=1e-6
    )


def test_other_weights_are_other_tasks():
    other = pacoh.Tasks.from_frame(table().assign(w=1.0), task="id", **KINDS["censored"])
    with pytest.raises(pacoh.InputError, match="not the tasks"):
        fitted("censored", method="map").to_arviz(other)


@pytest.mark.slow
def test_the_report_draws_every_picture(tmp_path):
    kind = "gaps"
    new = pacoh.Tasks.from_frame(table(1), task="id", **KINDS[kind])
    diagnosis = pacoh.report(fitted(kind, "map"), tmp_path / "page", held_out=new, progress=False)
    page = (tmp_path / "page").read_text("utf-8")
    assert page.count("<img") == page.count("<figure") == 11
    assert "<th>stddev</th>" in page
    assert np.isfinite([diagnosis[name].value for name in ("hyper_prior", "coverage")]).all()
