"""What makes serving quick gives the results of the plain way."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyro_pacoh as pacoh
from pyro_pacoh.errors import InputError
from pyro_pacoh.posterior.quantiles import Quantiles
from pyro_pacoh.runtime.student import student_cdf

LEVELS = np.r_[1e-6, np.linspace(0.02, 0.98, 41), 1 - 1e-6]
SHIFTS = np.array([-3.0, 0.0, 0.37, 200.0])


def mixed(*parts):
    return lambda y: sum(weight * part.cdf(y) for weight, part in parts)


CDFS = {
    "heavy tails": stats.cauchy.cdf,
    "skewed": stats.lognorm(1.5).cdf,
    "a kink": lambda y: stats.norm.cdf(np.maximum(y, 3 * y)),
    "bounded": stats.uniform.cdf,
    "two modes": mixed((0.33, stats.norm(-4, 0.5)), (0.67, stats.norm(3, 0.5))),
    "a hidden spike": mixed((0.999, stats.norm()), (0.001, stats.norm(0.3, 1e-7))),
    "an unknown atom": mixed((0.81, stats.norm()), (0.19, stats.bernoulli(0))),
}


def bisected(cdf, levels):
    lower, upper = np.full_like(levels, -1e7), np.full_like(levels, 1e7)
    for _ in range(100):
        middle = (lower + upper) / 2
        is_below = cdf(middle) < levels
        lower, upper = np.where(is_below, middle, lower), np.where(is_below, upper, middle)
    return upper


@pytest.mark.parametrize("name", CDFS)
def test_levels_alone_or_together_are_where_bisection_finds_them(name):
    cdf = CDFS[name]
    search = Quantiles(lambda y: cdf(y - SHIFTS[:, None]), 0.9 * SHIFTS, np.ones(4), False)
    truth = np.tile(bisected(cdf, LEVELS), (4, 1))
    alone = np.concatenate([search(np.array([level])) for level in LEVELS], -1)
    for found in (search(LEVELS), alone):
        np.testing.assert_allclose(found - SHIFTS[:, None], truth, rtol=1e-8, atol=1e-8)


def test_the_quantiles_of_counts_are_exact():
    means = np.array([0.01, 0.7, 12.0, 3e4])
    fn = stats.nbinom(2, 2 / (2 + means[:, None]))
    np.testing.assert_array_equal(Quantiles(fn.cdf, means, means, True)(LEVELS), fn.ppf(LEVELS))


@pytest.mark.parametrize("is_discrete", [False, True])
def test_a_distribution_without_a_cdf_spoils_no_other(is_discrete):
    centres, fn = np.array([np.nan, 5.0]), stats.poisson if is_discrete else stats.norm
    found = Quantiles(fn(centres[:, None]).cdf, centres, np.ones(2), is_discrete)(LEVELS)
    np.testing.assert_allclose(found, fn(centres[:, None]).ppf(LEVELS), atol=1e-8)


def test_a_search_of_counts_starts_from_what_earlier_ones_found():
    counts = []

    def cdf(y):
        counts.append(y.shape[-1])
        return stats.poisson(3).cdf(y)

    search, levels = Quantiles(cdf, np.full(1, 3.0), np.ones(1), True), LEVELS[1:-1]
    found = [search(np.array([level])).item() for level in levels]
    assert found == stats.poisson(3).ppf(levels).tolist()
    assert len(counts) < len(levels) / 4
    counts.clear()
    assert search(levels).tolist() == [found]
    assert not counts


@pytest.mark.parametrize("shape", [(), (7, 1), (1, 3000), (2, 7, 1)])
def test_students_cdf_by_polynomials_is_scipys(shape):
    rng = np.random.default_rng(0)
    df = rng.choice([2.0, 2.3, 7.0, 31.0, 800.0, 5e5], shape)
    t = rng.standard_cauchy((2, 7, 3000))
    t[0, 0, :6] = 0, np.inf, -np.inf, np.nan, -1e40, 1e-200
    found, truth = student_cdf(np.asarray(df), t), stats.t(df).cdf(t)
    np.testing.assert_allclose(found, truth, rtol=1e-12, atol=1e-250)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 3)), columns=["x", "y", "z"])
    return frame.assign(
        task=np.arange(60) // 10, count=rng.poisson(3, 60), kind=rng.choice(list("abc"), 60)
    )


def fitted(table, model=None, method=None, **columns):
    tasks = pacoh.Tasks.from_frame(table, task="task", **{"x": "x", "y": "y"} | columns)
    return pacoh.fit(model or pacoh.GP(), tasks, method, steps=2, seed=0, progress=False)


CASES = {
    "plain": {},
    "linear": {"model": pacoh.Linear()},
    "two targets": {"y": ["y", "z"]},
    "linked targets": {"y": ["y", "z"], "keep_missing": True},
    "pooled": {"pooled": "kind"},
    "counts": {"model": pacoh.GP(likelihood=pacoh.likelihoods.Poisson()), "y": "count"},
}


def assert_alike(found, wanted, rows=slice(None)):
    for name in ("mean", "stddev"):
        np.testing.assert_allclose(getattr(found, name)[rows], getattr(wanted, name), 1e-6)


@pytest.mark.parametrize("case", CASES)
def test_a_task_is_predicted_alike_alone_among_others_and_picked_from_them(table, case):
    posterior, context, query = fitted(table, **CASES[case]), table[:7], table[7:10]
    alone = posterior.adapt(context).predict(query)
    two = posterior.adapt_many(pd.concat([context, table[10:17]]))
    assert_alike(two[0].predict(query), alone)
    assert_alike(two.predict(pd.concat([query, table[17:20]])), alone, slice(3))
    levels = [0.9, 0.1, 0.5]
    np.testing.assert_allclose(alone.quantile(levels), [alone.quantile(p) for p in levels], 1e-6)


@pytest.mark.parametrize("case", ["plain", "linear", "two targets"])
def test_a_long_query_of_a_long_context_gives_what_its_rows_do(table, case):
    """Such sizes are worked through in blocks."""
    rng = np.random.default_rng(1)
    rows = pd.DataFrame(rng.normal(size=(1600, 3)), columns=["x", "y", "z"]).assign(task=0)
    adapted, query = fitted(table, method="map", **CASES[case]).adapt(rows[:600]), rows[600:]
    assert_alike(adapted.predict(query), adapted.predict(query[::333]), slice(None, None, 333))


@pytest.mark.parametrize("family", [pacoh.GP, pacoh.Linear])
@pytest.mark.parametrize("columns", [{"y": "kind"}, {"y": "count", "pooled": "kind"}])
def test_the_bound_under_all_priors_is_that_under_each(table, family, columns):
    options = {"likelihood": pacoh.likelihoods.NegativeBinomial()} if "pooled" in columns else {}
    posterior = fitted(table, family(**options), method=pacoh.SVGD(2), **columns)
    fit, tasks = posterior.leading_fit, posterior.tasks
    each = [fit.evidence(tasks, fit.constrain(z[None])).log_evidence[0] for z in fit.priors]
    np.testing.assert_allclose(fit.evidence(tasks).log_evidence, each, 1e-4)


def test_levels_give_the_first_axes_and_are_checked(table):
    adapted = fitted(table).adapt(table[:7])
    prediction = adapted.predict([0.0, 1.0, 2.0])
    assert prediction.quantile(0.5).shape == (3,)
    assert prediction.quantile(torch.tensor([[0.1], [0.2]])).shape == (2, 1, 3)
    assert prediction.quantile([]).shape == (0, 3)
    assert adapted.predict([]).quantile([0.1, 0.2]).shape == (2, 0)
    for levels in ([0.5, 90], [0.5, np.nan], ["low"], "0.5", None):
        with pytest.raises(InputError, match="between 0 and 1"):
            prediction.quantile(levels)


@pytest.mark.parametrize("container", [np.array, torch.tensor])
def test_a_list_of_arrays_is_read_as_they_are_one_by_one(table, container):
    adapted = fitted(table.assign(z=table["task"]), covariates="z").adapt_many(
        table[:30].assign(z=table["task"])
    )
    queries = [[0.5, 1.0], [], [-1.0, 0.0, 0.25]]
    together = adapted.predict([container(each) for each in queries])
    np.testing.assert_array_equal(together.mean, adapted.predict(queries).mean)
    queries[2][1] = np.nan
    with pytest.raises(InputError, match="row 1"):
        adapted.predict([container(each) for each in queries])
