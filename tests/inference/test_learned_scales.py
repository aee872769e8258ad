"""Shared sites whose scale is learned, and a shared site with many modes, against grids."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest

import pyro_pacoh as pacoh

ITEMS, PEOPLE, ABILITY = 40, 12, 0.7


def answers(scale, noise):
    rng = np.random.default_rng(1)
    y = rng.normal(0, scale, ITEMS) + rng.normal(0, ABILITY, (PEOPLE, 1))
    return y + rng.normal(0, noise, y.shape)


def crossed(form, noise):
    def model(x, task, n_tasks, y=None):
        tau = pyro.sample("tau", dist.HalfNormal(1.0))
        with pyro.plate("items", ITEMS):
            if form == "centred":
                b = pyro.sample("b", dist.Normal(0.0, tau))
            elif form == "positive":
                b = pyro.deterministic("b", pyro.sample("a", dist.LogNormal(0.0, tau)).log())
            else:
                b = pyro.deterministic("b", tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
        with pyro.plate("people", n_tasks):
            level = pyro.sample("level", dist.Normal(0.0, ABILITY))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", dist.Normal(level[task] + b[x[:, 0].long()], noise), obs=y)

    return pacoh.MetaModel.from_model(model, plate="people")


def by_grid(y, noise):
    """The mean and the sd of τ, of each effect, and of the effects' mean."""
    errors, mean = (noise**2 * np.eye(ITEMS) + ABILITY**2) / PEOPLE, y.mean(0)
    sums, rows = np.vstack([np.eye(ITEMS), np.full(ITEMS, 1 / ITEMS)]), []
    for tau in np.linspace(0.002, 2, 500):
        inverse = np.linalg.inv(errors + tau**2 * np.eye(ITEMS))
        weight = np.exp((np.linalg.slogdet(inverse)[1] - mean @ inverse @ mean - tau**2) / 2)
        centre = np.r_[tau, tau**2 * sums @ inverse @ mean]
        variance = np.r_[0, np.diag(sums @ (tau**2 * np.eye(ITEMS) - tau**4 * inverse) @ sums.T)]
        rows.append((weight, centre, centre**2 + variance))
    weights, *moments = zip(*rows, strict=True)
    first, second = (np.average(each, 0, weights) for each in moments)
    return first, np.sqrt(second - first**2)


@pytest.mark.parametrize(
    ("form", "scale", "noise"),
    [
        ("centred", 0.6, 1.0),
        ("positive", 0.6, 1.0),
        ("non-centred", 0.8, 0.3),
        pytest.param("centred", 0.15, 1.0, marks=pytest.mark.slow),
    ],
)
def test_the_default_has_the_grids_moments_in_any_form(form, scale, noise, tmp_path):
    y, model = answers(scale, noise), crossed(form, noise)
    tasks = pacoh.Tasks.from_arrays([(np.arange(float(ITEMS)), row) for row in y])
    pacoh.fit(model, tasks, seed=0, progress=False).save(tmp_path / "prior.pacoh")
    drawn = pacoh.load(tmp_path / "prior.pacoh", model=model).sample(2000, seed=0)
    effects = drawn["b"].reshape(-1, ITEMS)
    found, (mean, sd) = np.c_[drawn["tau"], effects, effects.mean(1)], by_grid(y, noise)
    assert np.abs((found.mean(0) - mean) / sd).max() < 0.2
    assert found.std(0) / sd == pytest.approx(1, abs=0.2)


def test_a_shared_frequency_is_found_among_its_false_modes():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 12, (15, 6))
    y = rng.normal(1, 0.3, (15, 1)) * np.sin(3.1 * t) + rng.normal(0, 0.3, t.shape)

    def model(x, task, n_tasks, y=None):
        frequency = pyro.sample("frequency", dist.LogNormal(0.5, 0.7))
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.7))
        with pyro.plate("series", n_tasks):
            size = pyro.sample("size", dist.Normal(1.0, 0.3))
        with pyro.plate("rows", len(x)):
            wave = size[task] * (frequency * x[:, 0]).sin()
            return pyro.sample("y", dist.Normal(wave, noise), obs=y)

    model = pacoh.MetaModel.from_model(model, plate="series")
    tasks = pacoh.Tasks.from_arrays(list(zip(t, y, strict=True)))
    drawn = pacoh.fit(model, tasks, seed=0, progress=False).sample(1000, seed=0)
    assert drawn["frequency"] == pytest.approx(3.1, abs=0.05)  # the modes lie 0.5 apart
