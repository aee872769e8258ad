"""The result of Auto predicts as the mixture that it claims to be, and is a posterior in full."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate

import pyro_pacoh as pacoh
from pyro_pacoh.auto import learner, members, running
from tests.auto.tables import fit, panel, tasks_of

TASKS, NEW = tasks_of(panel()), panel(1, seed=1)


@pytest.fixture(scope="module")
def posterior():
    return fit(TASKS, ["mixed", "scaled"])


def own_model(hook=lambda: None):
    def hyper_prior():
        hook()
        return pyro.sample("center", dist.Normal(0.0, 3.0))

    def prior(center):
        return pyro.sample("level", dist.Normal(center, 1.0))

    def likelihood(level, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    return pacoh.MetaModel(hyper_prior, prior, likelihood)


def test_moments_quantiles_and_draws_agree_with_the_density(posterior):
    adapted, grid = posterior.adapt(NEW[:2]), np.geomspace(1e-3, 500, 2001)
    density = np.exp(adapted.predict(NEW.iloc[[4] * len(grid)]).log_prob(grid))
    one, draws = adapted.predict(NEW[4:5]), adapted.predict(NEW[4:5]).sample(4000, seed=0)
    mean = integrate.simpson(grid * density, x=grid)
    assert integrate.simpson(density, x=grid) == pytest.approx(1, abs=1e-4)
    assert one.mean[0] == pytest.approx(mean, rel=1e-3)
    assert one.stddev[0] ** 2 == pytest.approx(
        integrate.simpson((grid - mean) ** 2 * density, x=grid), rel=0.02
    )
    cdf = integrate.cumulative_simpson(density, x=grid, initial=0)
    for level in (0.05, 0.5, 0.95):
        assert np.interp(one.quantile(level)[0], grid, cdf) == pytest.approx(level, abs=1e-3)
        assert np.mean(draws <= one.quantile(level)) == pytest.approx(
            level, abs=4 * np.sqrt(level * (1 - level) / 4000)
        )


def test_a_prediction_mixes_the_members_by_their_weights(posterior):
    unstretched = replace(posterior, stretch=1.0).adapt(NEW[:2]).predict(NEW[2:])
    parts = [member.adapt(NEW[:2]).predict(NEW[2:]) for member in posterior.members.values()]
    np.testing.assert_allclose(
        unstretched.cdf(1.5), posterior.weights @ np.array([p.cdf(1.5) for p in parts])
    )
    assert posterior.weights.sum() == pytest.approx(1)


def test_it_nears_the_true_model_and_stays_positive(posterior):
    context, query = tasks_of(panel(400, seed=2)).split_points(3, by="day")
    scores = posterior.evaluate(pacoh.Episodes(context, query))
    # Given three points, ln y has the variance 0.2² + 1/(1/0.7² + 3/0.2²).
    best = -0.5 * np.log(2 * np.pi * np.e * (0.04 + 1 / (1 / 0.49 + 75))) - query.y.log().mean()
    assert scores.log_density > best - 0.15
    assert 0.85 < scores.pooled_coverage < 0.96
    far = posterior.adapt().predict(NEW.assign(day=5, size=0.5))
    assert (far.quantile(0.001) > 0).all()


def test_it_says_what_it_decided(posterior):
    text = " ".join(repr(posterior).split())
    for words in (
        "y is a positive amount",
        "Logarithms are tried of 'size'",
        "'day' is time",
        "scaled",
    ):
        assert words in text


def test_forecasts_stay_within_a_scale_unless_the_context_leaves_it():
    frame = panel().assign(y=lambda rows: np.log(rows["y"]).clip(upper=0.7))
    capped, context = fit(tasks_of(frame)), NEW[:3].assign(y=0.7)
    prediction = capped.adapt(context).predict(NEW[3:].assign(size=NEW["size"][:3].max()))
    assert (prediction.quantile(0.99) == 0.7).all()
    assert prediction.sample(200, seed=0).max() == 0.7
    assert (prediction.cdf(0.7) == 1).all()
    fresh = tasks_of(panel(200, seed=4).assign(y=lambda rows: np.log(rows["y"]).clip(upper=0.7)))
    assert (fresh.y == 0.7).double().mean() > 0.25  # rows on the bound are not misses
    assert capped.evaluate(fresh).pooled_coverage > 0.8
    with pytest.warns(pacoh.ReliabilityWarning, match="has 1.5 .* no bounds"):
        beyond = capped.adapt(context.assign(y=1.5))
    assert (beyond.predict(NEW[3:]).quantile(0.99) > 1).all()


def test_a_zero_where_all_were_positive_goes_to_the_reading_that_allows_it(posterior):
    context = NEW[:1].assign(y=0.0)
    assert posterior.weights["mixed as real"] == 0
    alone = replace(posterior.members["mixed as real"], stretch=posterior.stretch)
    found, expected = (each.adapt(context).predict(NEW[1:]) for each in (posterior, alone))
    np.testing.assert_allclose(found.mean, expected.mean)


def test_it_is_saved_whole(posterior, tmp_path):
    posterior.save(tmp_path / "auto.pacoh")
    for copy in (pacoh.load(tmp_path / "auto.pacoh"), pickle.loads(pickle.dumps(posterior))):
        assert repr(copy) == repr(posterior)
        before, after = (each.adapt(NEW[:2]).predict(NEW[2:]) for each in (posterior, copy))
        pd.testing.assert_frame_equal(after.to_frame(), before.to_frame())
        np.testing.assert_allclose(after.sample(5, seed=0), before.sample(5, seed=0))
        with pytest.raises(pacoh.PacohError, match=r"seen|training"):
            copy.certify(TASKS, context_size=2, by="day")


def test_the_same_seed_gives_the_same_fit_and_leaves_the_streams_alone(posterior):
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    again = fit(TASKS, ["mixed"])
    assert torch.equal(again.members["mixed"].priors, posterior.members["mixed"].priors)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert (np.random.get_state()[1] == state[1]).all()


@pytest.mark.slow
def test_members_have_arviz_data_and_the_whole_is_diagnosed_and_reported(posterior, tmp_path):
    for member in posterior.members.values():
        assert "likelihood.noise" in member.to_arviz(draws=20)["posterior"]
    assert posterior.effects().loc["day", "lower"] > 0
    assert "coverage" in str(posterior.diagnose()).lower()
    assert posterior.with_reference().check_shift(TASKS[:3].split_points(2).context).shape[0] == 3
    pacoh.report(posterior, tmp_path / "report.html")
    assert "positive amount" in (tmp_path / "report.html").read_text("utf-8")


def test_a_wrong_member_is_named_on_loading(tmp_path):
    fit(TASKS[:6], ["mixed"], extra={"line": pacoh.Linear()}).save(tmp_path / "auto.pacoh")
    with pytest.raises(pacoh.ModelError, match=r"member 'line' does not match.* is of Linear"):
        pacoh.load(tmp_path / "auto.pacoh", model=pacoh.Auto(extra={"line": pacoh.GP()}))


@pytest.mark.slow
def test_a_method_reaches_the_members_and_a_users_model_is_one(tmp_path):
    auto = pacoh.Auto(members=["mixed"], extra={"mine": own_model()})
    posterior = pacoh.fit(auto, TASKS, "map", steps=150, seed=0, progress=False)
    assert {member.method.name for member in posterior.members.values()} == {"map"}
    assert posterior.weights["mine"] < 0.3  # it ignores the inputs
    posterior.save(tmp_path / "auto.pacoh")
    with pytest.raises(pacoh.ModelError, match="member 'mine' is your own code"):
        pacoh.load(tmp_path / "auto.pacoh")
    loaded = pacoh.load(tmp_path / "auto.pacoh", model=auto)
    pd.testing.assert_frame_equal(
        loaded.predict(NEW[2:], NEW[:2]), posterior.predict(NEW[2:], NEW[:2])
    )


def test_a_member_that_breaks_is_dropped_with_a_note(posterior):
    with pytest.warns(pacoh.PacohWarning, match="'mine' is left out.*by zero"):
        rest = fit(TASKS, extra={"mine": own_model(lambda: 1 / 0)})
    assert rest.weights.to_dict() == {"mixed": 1, "mixed as real": 0}
    assert "'mine' is left out" in rest.decisions[-1]


def test_a_time_budget_ends_a_member_midway(monkeypatch):
    class Clock:
        time = itertools.count().__next__  # a second passes at each look

    monkeypatch.setattr(learner, "time", Clock)
    monkeypatch.setattr(members, "time", Clock)
    monkeypatch.setattr(running, "time", Clock)
    posterior = fit(TASKS[:6], ["mixed", "network"], seconds=15, bounds=(None, None))
    assert "network" not in posterior.members
    assert posterior.decisions[-1] == "The member 'network' is left out, since the time was up."
    assert Clock.time() <= 22  # and not after the 24 looks of a whole run


def test_ctrl_c_keeps_the_members_so_far():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.warns(pacoh.PacohWarning, match="Ctrl-C"):
        posterior = fit(TASKS[:6], ["mixed", "network"], extra={"mine": own_model(interrupt)})
    assert posterior.interrupted
    assert "network" not in posterior.members


def test_options_for_one_model_are_refused():
    with pytest.raises(pacoh.InputError, match="does not take 'objective'"):
        pacoh.fit(pacoh.Auto(), TASKS, objective="maml")


def variants():
    rng, frame = np.random.default_rng(3), panel(60, 5)
    y, ones = frame["y"], np.ones(len(frame))
    gaps = rng.random(len(frame)) < 0.15
    years, trials = rng.uniform(1, 4, len(frame)), rng.integers(5, 15, len(frame))
    score = np.digitize(np.log(y) + rng.logistic(0, 0.2, len(y)), [-0.5, 0.3, 1.0])
    yield "gaps", frame.assign(size=frame["size"].mask(gaps)), {"keep_missing": True}
    yield (
        "two targets",
        frame.assign(z=(y * years).mask(gaps)),
        {"y": ["y", "z"], "keep_missing": True},
    )
    yield "pooled", frame.assign(site=(frame["id"] % 7).astype(str)), {"pooled": "site"}
    yield "weights", frame.assign(w=ones), {"weights": "w"}
    yield "stderr", frame.assign(y=np.log(y), se=0.1 * years), {"stderr": "se"}
    yield "censored", frame.assign(y=y.clip(upper=3), c=1 * (y > 3)), {"censored": "c"}
    yield "exposure", frame.assign(y=rng.poisson(5 * y * years), t=years), {"exposure": "t"}
    yield "trials", frame.assign(y=rng.binomial(trials, y / (1 + y)), n=trials), {"trials": "n"}
    yield "zeros", frame.assign(y=y * (rng.random(len(y)) < 0.6)), {}
    yield "scores", frame.assign(y=1 + score), {}
    yield "classes", frame.assign(y=np.array(list("abbc"))[score]), {}


@pytest.mark.slow
@pytest.mark.parametrize(("frame", "options"), [pytest.param(*v[1:], id=v[0]) for v in variants()])
def test_every_kind_of_table_is_learned_from(frame, options):
    train, test = tasks_of(frame, **options).split(30, seed=0)
    posterior = fit(train, ["mixed", "scaled"], context_size=3, by="day")
    assert {"mixed", "scaled"} <= set(posterior.members)
    assert "left out" not in " ".join(posterior.decisions)
    context, query = test.split_points(3, by="day")
    nothing = context.split_points(0).context
    adapted, unadapted = (posterior.evaluate(pacoh.Episodes(c, query)) for c in (context, nothing))
    assert adapted.log_density > unadapted.log_density
    assert adapted.get("pooled_coverage", 0.9) > 0.9 - 4 * np.sqrt(0.09 / 60)


def test_a_member_is_an_ordinary_posterior_that_resumes_and_refits(posterior):
    member = posterior.members["mixed"]
    whole = pacoh.fit(member.model, TASKS, seed=0, progress=False)
    paused = pacoh.fit(member.model, TASKS, seed=0, progress=False, stop_after=5)
    assert torch.allclose(paused.resume(progress=False).priors, whole.priors)
    again = member.refit(TASKS, progress=False).predict(NEW[2:], NEW[:2])
    np.testing.assert_allclose(again["mean"], whole.predict(NEW[2:], NEW[:2])["mean"], rtol=0.1)


def test_single_precision_predicts_alike(posterior):
    auto = pacoh.Auto(members=["mixed"])
    single = pacoh.fit(auto, TASKS, seed=0, progress=False, dtype=torch.float32).members["mixed"]
    assert single.priors.dtype == torch.float32
    found, expected = (p.predict(NEW[2:], NEW[:2]) for p in (single, posterior.members["mixed"]))
    np.testing.assert_allclose(found, expected, rtol=1e-2)


@pytest.mark.slow
def test_idle_inputs_cost_little():
    rng = np.random.default_rng(0)
    frame = (
        pd.DataFrame(rng.normal(size=(1200, 60))).add_prefix("x").assign(id=np.arange(1200) // 10)
    )
    level, slope = rng.normal(size=(2, 120))[:, frame["id"]]
    frame["y"] = (
        level + (1 + slope / 2) * frame["x0"] + np.sin(2 * frame["x1"]) + rng.normal(0, 0.3, 1200)
    )
    errors = []
    for width in (2, 60):
        train, test = tasks_of(frame, x=frame.columns[:width]).split(80, seed=0)
        errors.append(fit(train, ["mixed", "additive"]).evaluate(test).rmse)
    assert errors[0] < 0.45
    assert errors[1] < 1.15 * errors[0]
