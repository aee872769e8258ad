"""Known tasks, joint draws, and one distribution behind all of a prediction's statistics."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import pyro_pacoh as pacoh
from pyro_pacoh import kernels, likelihoods, means
from pyro_pacoh.cli import main
from pyro_pacoh.families.unseen import Future

QUICK = {"steps": 20, "seed": 0, "progress": False}
ROLES = {"task": "shop", "x": "week", "y": "sales"}
COUNT = 4000


def shops(count=10, weeks=8, seed=0):
    rng, (shop, week) = np.random.default_rng(seed), np.divmod(np.arange(count * weeks), weeks)
    sales = 10.0 * (shop + 1) + 0.5 * week + rng.normal(size=len(shop))
    return pd.DataFrame({"shop": [f"s{i}" for i in shop], "week": week, "sales": sales})


def fitted(model, frame=None, method="map", **roles):
    tasks = pacoh.Tasks.from_frame(shops() if frame is None else frame, **ROLES | roles)
    return pacoh.fit(model, tasks, method, **QUICK)


@pytest.fixture(scope="module")
def line():
    return fitted(pacoh.Linear(), method="svgd")


FUTURE = pd.DataFrame({"shop": ["s9", "new", "s0", "s9"], "week": [8, 8, 9, 9]}, list("dcba"))


def test_a_known_task_without_context_has_its_training_rows(line):
    found, own = line.predict(FUTURE), shops().query("shop in ['s0', 's9']")
    pd.testing.assert_frame_equal(found, line.predict(FUTURE, own, cold_start=True))
    assert found["mean"]["d"] > 90
    cold = line.predict(FUTURE, cold_start=True)
    np.testing.assert_allclose([cold.loc["d"], cold.loc["c"]], [found.loc["c"]] * 2)
    given = line.predict(FUTURE, own[:2])  # a context that is given is the whole context
    np.testing.assert_allclose(
        given.loc["b"], line.predict(FUTURE, own[:2], cold_start=True).loc["b"]
    )
    np.testing.assert_allclose(given.loc["d"], found.loc["d"])


def test_a_known_task_keeps_its_start_and_must_have_its_covariates():
    frame = shops().assign(week=lambda f: f.week + 100 * f.shop.str[1].astype(int))
    frame["size"] = frame["shop"].str[1].astype(float)
    posterior = fitted(pacoh.Linear(), frame, since_start="week", covariates="size")
    asked = pd.DataFrame({"shop": ["s3", "s4"], "week": [308, 408], "size": [3.0, 4.0]})
    pd.testing.assert_frame_equal(posterior.predict(asked), posterior.predict(asked, frame))
    changed = asked.assign(size=[3.0, 5.0])
    with pytest.warns(pacoh.PacohWarning, match="'s4' had other covariates"):
        found = posterior.predict(changed)
    expected = posterior.predict(changed, frame[frame["shop"] == "s3"], cold_start=True)
    pd.testing.assert_frame_equal(found, expected)


def test_a_loaded_prior_says_once_that_it_needs_the_context(line, tmp_path):
    line.save(tmp_path / "prior")
    loaded = pacoh.load(tmp_path / "prior")
    with warnings.catch_warnings(action="error", category=pacoh.PacohWarning):
        cold = loaded.predict(FUTURE, cold_start=True)
        pd.testing.assert_frame_equal(loaded.predict(FUTURE, shops()[:0]), cold)
        known = FUTURE.drop("c")
        pd.testing.assert_frame_equal(loaded.predict(known, shops()), line.predict(known))
        with pytest.warns(pacoh.PacohWarning, match="context="):
            pd.testing.assert_frame_equal(loaded.predict(FUTURE), cold)
        loaded.predict(FUTURE)


def test_draws_stand_on_the_rows_of_the_prediction(line, tmp_path, monkeypatch):
    drawn, table = line.draws(FUTURE, count=COUNT), line.predict(FUTURE)
    assert drawn.index.equals(FUTURE.index)
    assert (np.abs(drawn.mean(axis=1) - table["mean"]) < 4 * table["stddev"] / COUNT**0.5).all()
    pd.testing.assert_frame_equal(drawn, line.draws(FUTURE, count=COUNT))
    assert line.draws(FUTURE[:0], count=3).shape == (0, 3)

    monkeypatch.chdir(tmp_path)
    line.save("prior")
    FUTURE.to_csv("asked.csv", index=False)
    shops().to_csv("known.csv", index=False)
    command = "predict prior asked.csv --context known.csv --draws 5 --seed 2 --out out.csv"
    assert main(command.split()) == 0
    expected = line.draws(FUTURE, shops(), count=5, seed=2)
    np.testing.assert_allclose(pd.read_csv("out.csv").filter(like="draw_"), expected, rtol=1e-5)


def test_draws_of_classes_are_labels_and_several_targets_have_their_names():
    frame = shops().assign(sold=lambda f: np.where(f.sales > 50, "much", "little"))
    frame["twice"] = 2 * frame["sales"] + frame["week"] % 2
    drawn = fitted(pacoh.Linear(), frame, y="sold").draws(FUTURE, count=50)
    assert set(drawn.to_numpy().ravel()) == {"much", "little"}
    both = fitted(pacoh.Linear(), frame, y=["sales", "twice"])
    drawn, table = both.draws(FUTURE, count=COUNT), both.predict(FUTURE)
    error = drawn["twice"].mean(axis=1) - table["twice_mean"]
    assert (error.abs() < 4 * table["twice_stddev"] / COUNT**0.5).all()


def assert_covariance(drawn, expected):
    spread = np.sqrt(np.diag(expected))
    error = np.sqrt((np.outer(spread, spread) ** 2 + expected**2) / drawn.shape[1])
    assert (np.abs(np.cov(drawn) - expected) < 4.5 * error).all()


def test_the_shared_future_is_drawn_once_in_batches_of_any_size():
    """Each task's error is linear in the shared walk, its own level and its noise."""
    frame, walk = shops(), 0.7
    tasks = pacoh.Tasks.from_frame(frame, **ROLES)
    kernel = kernels.Constant(1.0, spread=0) + Future(0, last=7.0, step=1.0, walk=walk)
    model = pacoh.GP.plain(means.Constant(), kernel, likelihood=likelihoods.Gaussian(0.5, spread=0))
    posterior = pacoh.fit(
        model, tasks, "map", scaling=pacoh.Scaling.identity(tasks.schema), **QUICK
    )
    known = {"a": [], "b": [8, 9], "c": np.linspace(5, 10, 40).round()}
    context = pd.DataFrame([(n, t, 1.0) for n in known for t in known[n]], columns=frame.columns)
    asked = pd.DataFrame([(n, t) for n in known for t in (11, 12)], columns=["shop", "week"])

    rows = pd.concat([context, asked], ignore_index=True)
    time, is_same = (rows["week"] - 7).clip(0).to_numpy(), np.equal.outer(*[list(rows.shop)] * 2)
    whole = walk**2 * np.minimum.outer(time, time) + is_same + 0.25 * np.eye(len(rows))
    own, n = whole * is_same, len(context)
    errors = np.c_[-np.linalg.solve(own[:n, :n], own[:n, n:]).T, np.eye(len(asked))]
    assert_covariance(posterior.draws(asked, context, count=COUNT), errors @ whole @ errors.T)


class Tripled(pacoh.Linear):
    def prior(self, *given, **extras):
        hypothesis = super().prior(*given, **extras)
        return hypothesis._replace(f=3 * hypothesis.f)


class Raised(pacoh.Linear):
    def prior(self, *given, **extras):
        hypothesis = super().prior(*given, **extras)
        return hypothesis._replace(f=hypothesis.f + 1)


@pytest.mark.parametrize(
    ("model", "gain"), [(pacoh.Linear(), 1), (Raised(varying=[]), 1), (Tripled(varying=[]), 3)]
)
def test_a_new_level_is_drawn_once_for_the_tasks_that_name_it(model, gain):
    frame = shops(12).assign(town=lambda f: "t" + (f.index // 24).astype(str))
    tasks = pacoh.Tasks.from_frame(frame, **ROLES, pooled="town")
    posterior = pacoh.fit(model, tasks, "laplace", seed=0, progress=False)
    posterior = posterior.with_fits(priors=posterior.priors[:1])
    asked = pd.DataFrame({"shop": list("abcd"), "week": 3, "town": ["x", "x", "y", "t0"]})
    town = posterior.phis["pooled.town.scale"].item() * posterior.model.data.scaling.y_scale.item()
    town *= gain
    expected = np.diag(posterior.predict(asked)["stddev"] ** 2)
    expected[0, 1] = expected[1, 0] = town**2
    assert town**2 > 0.2 * expected[0, 0]
    assert_covariance(posterior.draws(asked, count=COUNT), expected)


def of_kind(kind):
    frame = shops(8)
    signal = frame["sales"] / 40 + np.cos(np.arange(len(frame)) ** 2) / 2
    values = {
        "counts": signal.pow(2).round(),
        "amounts": np.exp(signal),
        "bounded": signal.clip(0.5, 2),
    }
    return frame.assign(sales=values.get(kind, signal))


MODELS = {
    "real": pacoh.GP(network=kernels.Network((2,))),
    "network": pacoh.BNN(pacoh.MLP((3,))),
    "amounts": pacoh.Linear(likelihoods.Gamma()),
    "counts": pacoh.Auto(members=["mixed"]),
    "bounded": pacoh.Auto(members=["mixed"], bounds=(0.5, 2)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_moments_quantiles_density_and_draws_describe_one_distribution(kind):
    frame = of_kind(kind)
    posterior = fitted(
        MODELS[kind], frame, None if isinstance(MODELS[kind], pacoh.Auto) else "svgd"
    )
    adapted, count = posterior.adapt(frame[48:51]), 20_000
    prediction = adapted.predict([5.0])
    drawn = prediction.sample(count, 0)[:, 0]
    assert abs(drawn.mean() - prediction.mean) < 4.5 * drawn.std() / count**0.5
    squares = (drawn - drawn.mean()) ** 2
    assert abs(squares.mean() - prediction.stddev**2) < 4.5 * squares.std() / count**0.5
    assert prediction.limits[0] <= drawn.min() <= drawn.max() <= prediction.limits[1]
    for level in (0.05, 0.3, 0.7, 0.95):
        value, slack = prediction.quantile(level), 4.5 * (level * (1 - level) / count) ** 0.5
        assert (drawn < value).mean() - slack <= level <= (drawn <= value).mean() + slack
        assert abs(prediction.cdf(value) - (drawn <= value).mean()) < 4.5 * 0.5 / count**0.5
    value = prediction.quantile(0.3)
    step = 1 if prediction.kind == "counts" else 1e-3 * prediction.stddev
    mass = prediction.cdf(value) - prediction.cdf(value - step)
    np.testing.assert_allclose(np.exp(prediction.log_prob(value)) * step, mass, rtol=0.02)


def test_a_summary_names_the_level_and_the_slope(line):
    rows = shops().query("shop == 's4'")
    for posterior in (line, fitted(pacoh.GP.plain(means.Linear(), kernels.Linear()))):
        adapted = posterior.adapt(rows)
        summary, prediction = adapted.summary(), adapted.predict([3.0, 4.0])
        level, slope = summary.loc["level"], summary.loc["slope(week)"]
        assert not summary.index.str.contains("whitened").any()
        assert level["mean"] == pytest.approx(prediction.mean[0], abs=4 * level["sd"] / COUNT**0.5)
        assert level["sd"] == pytest.approx(prediction.function_stddev[0], rel=0.06)
        rise = prediction.mean[1] - prediction.mean[0]
        assert slope["mean"] == pytest.approx(rise, abs=4 * slope["sd"] / COUNT**0.5)


def hierarchical(x, task, n_tasks, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("groups", n_tasks):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(level[task] + slope * x[:, 0], 0.5), obs=y)


def test_a_hierarchical_model_predicts_as_a_refit_would():
    rng = np.random.default_rng(0)

    def rows(name, size):
        x = rng.uniform(-1, 1, size)
        return pd.DataFrame({"shop": name, "week": x, "sales": rng.normal(rng.normal() + x, 0.5)})

    past = pd.concat([rows(name, 3) for name in "abcd"])
    model = pacoh.MetaModel.from_model(hierarchical, plate="groups")
    posterior = pacoh.fit(model, pacoh.Tasks.from_frame(past, **ROLES), seed=0, progress=False)
    context = pd.concat([rows("few", 2), rows("many", 400)])
    asked = pd.DataFrame({"shop": ["a", "few", "many"], "week": 3.0})
    found = posterior.predict(asked, context)
    for name, (_, row) in zip(asked["shop"], found.iterrows(), strict=True):
        table = pd.concat([past, context[context["shop"] == name]])
        groups = pd.get_dummies(table["shop"])
        design = np.c_[table["week"], groups]
        covariance = np.linalg.inv(
            design.T @ design / 0.25 + np.diag([0.25] + [1] * groups.shape[1])
        )
        at = np.r_[3.0, groups.columns == name]
        spread = np.sqrt(at @ covariance @ at)
        assert row["mean"] == pytest.approx(
            at @ covariance @ design.T @ table["sales"] / 0.25, abs=0.25 * spread
        )
        assert np.sqrt(row["stddev"] ** 2 - 0.25) == pytest.approx(spread, rel=0.2)


def test_a_known_task_has_its_training_covariates():
    frame = shops().assign(size=lambda f: f["shop"].str[1].astype(float))
    posterior = fitted(pacoh.Linear(), frame, covariates="size")
    asked = pd.DataFrame({"shop": ["s9", "s2"], "week": 8})
    expected = posterior.predict(asked, context=frame)
    pd.testing.assert_frame_equal(posterior.predict(asked), expected)
    with pytest.raises(pacoh.InputError, match="no column 'size'"):
        posterior.predict(FUTURE)
