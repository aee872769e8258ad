"""Pooled levels, against lme4 and in simulation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh.runtime.isolation import isolated, validation
from pyro_pacoh.runtime.tracing import RunAt

INTERCEPT = pacoh.Linear(varying=[])


def fit(model, tasks, method=None, **options):
    return pacoh.fit(model, tasks, method, **({"seed": 0, "progress": False} | options))


def nested():
    """One to five pupils in each of one to three classes of 40 schools."""
    rng, rows, pupil, room = np.random.default_rng(0), [], 0, 0
    for school in range(40):
        of_school, sector = rng.normal(0, 0.6), rng.normal()
        for _ in range(rng.integers(1, 4)):
            of_room, room = rng.normal(0, 0.4), room + 1
            for _ in range(rng.integers(1, 6)):
                of_pupil, pupil = rng.normal(0, 0.8), pupil + 1
                for t in range(rng.integers(2, 5)):
                    y = of_school + of_room + of_pupil + 0.5 * t + 0.3 * sector + rng.normal(0, 0.7)
                    rows.append((pupil, f"s{school}", f"c{room}", sector, t, y))
    return pd.DataFrame(rows, columns=["pupil", "school", "room", "sector", "t", "y"])


def crossed():
    """1,500 answers of 150 pupils to 300 items, marked by 12 raters."""
    rng, n = np.random.default_rng(0), 1500
    pupil, item, rater = (rng.integers(count, size=n) for count in (150, 300, 12))
    t = rng.normal(size=n)
    f = rng.normal(0, 0.8, 150)[pupil] + rng.normal(0, 0.4, 300)[item]
    f = f + rng.normal(0, 0.5, 12)[rater] + 0.5 * t
    y, passed = f + rng.normal(size=n), rng.random(n) < 1 / (1 + np.exp(1 - 1.5 * f))
    table = {"pupil": pupil, "item": item, "rater": rater, "t": t, "y": y, "passed": 1 * passed}
    return pd.DataFrame(table)


def spreads(posterior):
    """Each spread's draws in the data's units."""
    unit, drawn = posterior.model.data.scaling.y_scale.item(), posterior.sample()
    names = {"scale": "task", "likelihood.noise": "noise"}
    return {
        names.get(name) or name.split(".")[1]: unit * draws.ravel()
        for name, draws in drawn.items()
        if name.endswith(("scale", "noise"))
    }


# lme4 with REML = FALSE: y ~ t + sector + (1 | pupil) + (1 | room) + (1 | school), and
# y ~ t + (1 | pupil) + (1 | item) + (1 | rater), which for `passed` is a binomial glmer.
NESTED = {"school": 0.63820, "room": 0.45994, "pupil": 0.66869, "noise": 0.68060}
CROSSED = {"item": 0.40552, "rater": 0.53996, "pupil": 0.79729, "noise": 0.98904}
BINARY = {"item": 0.61487, "rater": 0.69718, "pupil": 1.13461}


@pytest.mark.parametrize(
    ("table", "task", "roles", "expected"),
    [
        (nested, "pupil", {"pooled": ["room", "school"], "covariates": "sector"}, NESTED),
        (nested, "room", {"pooled": ["pupil", "school"], "covariates": "sector"}, NESTED),
        (crossed, "pupil", {"pooled": ["item", "rater"]}, CROSSED),
    ],
    ids=["nested", "within-and-above-the-task", "crossed"],
)
def test_the_mode_has_lmers_spreads(table, task, roles, expected):
    tasks = pacoh.Tasks.from_frame(table(), task=task, x="t", y="y", **roles)
    found = spreads(fit(INTERCEPT, tasks, "map", steps=300))
    found[task] = found.pop("task")
    # The hyper-prior moves a spread by about one part in the number of its levels.
    assert {name: draws.item() for name, draws in found.items()} == pytest.approx(
        expected, rel=0.04
    )


@pytest.mark.slow
def test_particles_have_lmers_standard_error_of_a_school_level_effect():
    roles = {"covariates": "sector", "pooled": ["school", "room"]}
    tasks = pacoh.Tasks.from_frame(nested(), task="pupil", x="t", y="y", **roles)
    posterior = fit(INTERCEPT, tasks)
    scaling = posterior.model.data.scaling
    effect = posterior.sample()["effects"] * (scaling.y_scale / scaling.covariate_scale).item()
    assert effect.mean() == pytest.approx(0.34084, abs=0.2 * 0.13170)
    assert effect.std() == pytest.approx(0.13170, rel=0.2)


@pytest.mark.slow
def test_a_binary_fit_has_glmers_spreads():
    roles = {"y": "passed", "pooled": ["item", "rater"]}
    tasks = pacoh.Tasks.from_frame(crossed(), task="pupil", x="t", **roles)
    model = replace(INTERCEPT, likelihood=pacoh.likelihoods.Bernoulli())
    found = spreads(fit(model, tasks, "svgd"))
    found["pupil"] = found.pop("task")
    for name, expected in BINARY.items():
        assert found[name].mean() == pytest.approx(expected, abs=0.6 * found[name].std())


def test_the_coordinates_leave_the_hyper_prior_as_it_is():
    tasks = pacoh.Tasks.from_frame(nested()[:60], task="pupil", x="t", y="y", pooled="school")
    model = pacoh.Linear(pacoh.likelihoods.Gaussian(spread=0), varying=[], spread=0).bind(tasks)
    z = torch.linspace(-1, 1, 3 + len(tasks.schema.pooled[0].levels), dtype=torch.float64)

    def values(z):
        phi = RunAt(z).call(model.hyper_prior)
        return torch.cat([value.flatten() for value in phi.values()])

    run, (center, scale, effects) = RunAt(z), np.split(values(z).numpy(), [2, 3])
    run.call(model.hyper_prior)
    expected = (
        stats.norm.logpdf(center, 0, 2).sum()
        + stats.lognorm.logpdf(scale, 1.5, scale=0.3).sum()
        + stats.norm.logpdf(effects, 0, scale).sum()
        + torch.autograd.functional.jacobian(values, z).slogdet().logabsdet.item()
    )
    assert run.log_prior().item() == pytest.approx(expected)


def test_pyros_own_svi_takes_the_effects():
    tasks = pacoh.Tasks.from_frame(nested()[:60], task="pupil", x="t", y="y", pooled="school")
    with isolated(0), validation(True):
        view = INTERCEPT.meta(tasks)
        guide = AutoDelta(view)
        svi = SVI(view, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
        losses = [svi.step() for _ in range(20)]
    assert losses[-1] < losses[0] - 1


def pupils(effects, each, rng, prefix):
    """`each` pupils of four rows in every school."""
    pupil = np.arange(len(effects) * each).repeat(4)
    school, t = pupil // each, rng.normal(size=len(pupil))
    y = effects[school] + rng.normal(0, 0.5, pupil[-1] + 1)[pupil] + np.sin(t)
    names = np.char.add(prefix, school.astype(str))
    return pd.DataFrame({"pupil": pupil, "school": names, "t": t, "y": rng.normal(y, 0.4)})


def as_tasks(frame):
    return pacoh.Tasks.from_frame(frame, task="pupil", x="t", y="y", pooled="school")


@pytest.mark.slow
@pytest.mark.parametrize("model", [INTERCEPT, pacoh.GP()], ids=["Linear", "GP"])
def test_known_levels_help_and_unseen_ones_are_covered(model):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=1200)
    posterior = fit(model, as_tasks(pupils(effects, 3, rng, "old")))
    assert spreads(posterior)["school"].mean() == pytest.approx(effects.std(), rel=0.1)

    known, unseen = (
        posterior.evaluate(as_tasks(frame), context_size=0)
        for frame in (pupils(effects, 1, rng, "old"), pupils(rng.normal(size=1200), 1, rng, "new"))
    )
    assert 0.86 < known.pooled_coverage < 0.94
    assert 0.86 < unseen.pooled_coverage < 0.94
    # The error's variance falls from about 1.4 to 0.5.
    assert known.log_density > unseen.log_density + 0.35


@pytest.mark.parametrize("family", [pacoh.Linear, pacoh.GP])
def test_a_level_without_training_rows_is_an_unseen_one(family):
    frame = pupils(np.arange(4.0), 2, np.random.default_rng(0), "s")
    posterior = fit(family(), as_tasks(frame)[:6], "map", steps=40)
    asked = pd.DataFrame({"pupil": [0, 1, 2], "school": ["s3", "other", "s0"], "t": 0.0})
    left_out, new, known = posterior.predict(asked, context=frame[:0]).to_numpy()
    np.testing.assert_allclose(left_out, new)
    assert known[0] < new[0] - 0.3


@pytest.mark.parametrize("family", [pacoh.Linear, pacoh.GP])
def test_a_pooled_column_may_be_the_only_input(family):
    """When every pupil meets every rater, the effects are the shrunken means."""
    rng, (pupil, rater) = np.random.default_rng(0), np.divmod(np.arange(240), 12)
    y = rng.normal(size=20)[pupil] + rng.normal(size=12)[rater] + 0.5 * rng.normal(size=240)
    frame = pd.DataFrame({"pupil": pupil, "rater": rater, "y": y})
    tasks = pacoh.Tasks.from_frame(frame, task="pupil", x="rater", y="y", pooled="rater")
    asked = pd.DataFrame({"pupil": -1, "rater": range(12)})
    found = fit(family(), tasks, "map", steps=100).predict(asked, context=frame[:0])["mean"]
    means = frame.groupby("rater").y.mean()
    np.testing.assert_allclose(found - found.mean(), means - means.mean(), atol=0.5 / 20**0.5)
