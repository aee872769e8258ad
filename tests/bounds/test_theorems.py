"""The formulas, against exact sums and simulation in a finite world."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import logsumexp, rel_entr, softmax

from pyro_pacoh import InputError, bounds
from tests.bounds import finite_world as world

DELTA, RUNS = 0.1, 200


def kl(q, p):
    return rel_entr(q, p) + rel_entr(1 - q, 1 - p)


def single_task(rng):
    (kind,), points = world.draw(rng, 1, 30)
    posterior, divergence, _ = (part[0, 0] for part in world.gibbs(points, 15.0))
    loss = posterior @ world.empirical(points)[0]
    bound = bounds.single_task_bound(loss, divergence, 30, beta=15.0, delta=DELTA)
    return bound, posterior @ world.TRUE_LOSS[kind]


def meta(rng, later=6, gibbs_form=False, tails=bounds.Bounded()):  # noqa: B008
    n, m, lam, beta = 100, 6, 30.0, 6.0
    points = world.draw(rng, n, m)[1]
    posterior, divergence, log_z = world.gibbs(points, beta)
    hyper = softmax(lam / (n * beta + lam) * log_z.sum(1))
    settings = {"lam": lam, "beta": beta, "delta": DELTA, "tails": tails}
    if later != m:
        gaps = world.risk(later, beta) - world.risk(m, beta)
        settings["size_gap"] = logsumexp(lam * gaps, b=1 / len(gaps)) / lam
    loss = hyper @ (posterior * world.empirical(points)).sum(-1)
    if gibbs_form:
        bound = bounds.gibbs_bound(hyper @ log_z, world.hyper_kl(hyper), [m] * n, **settings)
    else:
        bound = bounds.meta_bound(
            loss, world.hyper_kl(hyper), hyper @ divergence, [m] * n, **settings
        )
    return bound, hyper @ world.risk(later, beta), loss.mean()


def subsets(rng):
    n, m, lam, beta, alpha = 100, 12, 30.0, 12.0, 3.0
    points = world.draw(rng, n, m)[1]
    posterior, divergence, _ = world.gibbs(points[:, :3], alpha)
    loss = (posterior * world.empirical(points)).sum(-1)
    hyper = softmax(-(loss + divergence / beta).mean(1) / (1 / lam + 1 / (n * beta)))
    terms = hyper @ loss, world.hyper_kl(hyper), hyper @ divergence
    return bounds.subset_bound(
        *terms, [m] * n, lam=lam, beta=beta, delta=DELTA
    ), hyper @ world.risk(3, alpha)


def query_risks(rng, n):
    points = world.draw(rng, n, 4)[1]
    return (world.gibbs(points[:, :3], 3.0)[0] * world.empirical(points[:, 3:])).sum(-1)


def fresh(rng):
    return bounds.fresh_tasks_bound(query_risks(rng, 40)[0], delta=DELTA), world.risk(3, 3.0)[0]


def training(rng, draws=None):
    risks = query_risks(rng, 40)
    hyper = softmax(-100 * risks.mean(1))
    used = hyper if draws is None else rng.multinomial(draws, hyper) / draws
    bound = bounds.training_tasks_bound(
        used @ risks, world.hyper_kl(hyper), delta=DELTA, draws=draws
    )
    return bound, hyper @ world.risk(3, 3.0)


CASES = {
    "single task": single_task,
    "meta": meta,
    "Gibbs": lambda rng: meta(rng, gibbs_form=True),
    "sub-Gaussian": lambda rng: meta(rng, tails=bounds.SubGaussian(0.5, 0.15)),
    "sub-gamma": lambda rng: meta(rng, tails=bounds.SubGamma(0.5, 0.15, 0.3, 0.1)),
    "larger tasks": lambda rng: meta(rng, later=2),
    "subsets": subsets,
    "fresh tasks": fresh,
    "training tasks": training,
    "training tasks, sampled": lambda rng: training(rng, draws=200),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bound_fails_no_more_often_than_delta_and_its_empirical_term_does(case):
    failures, naive_failures = 0, 0
    for seed in range(RUNS):
        bound, truth, *loss = CASES[case](np.random.default_rng(seed))
        assert bound.bound < 1
        failures += truth > bound.bound
        naive_failures += truth > (loss[0] if loss else bound.terms["empirical loss"])
    assert failures <= DELTA * RUNS < naive_failures


@pytest.mark.parametrize(("lam", "beta"), [(0.3, 0.3), (1.0, 2.0), (20.0, 1.0), (2.0, 30.0)])
def test_the_constant_covers_the_exact_moment_that_the_proof_bounds(lam, beta):
    """E exp(worst gap/ξ) ≤ exp(Ψ/ξ), summed over all data for 2 tasks of 2 points."""
    samples, chances = world.all_samples(2)
    xi = 1 / lam + 1 / (2 * beta)
    posterior, divergence, _ = world.gibbs(samples, beta)
    promised = (posterior * world.empirical(samples)).sum(-1) + divergence / beta
    moment = 0.0
    for pair in itertools.product(range(len(samples)), repeat=2):
        gaps = world.risk(2, beta) - promised[:, pair].mean(1)
        moment += chances[:, pair].mean(0).prod() * np.exp(gaps / xi).mean()
    constant = bounds.meta_bound(0, 0, 0, [2, 2], lam=lam, beta=beta, delta=0.5).terms["constant"]
    psi = constant - xi * math.log(2)
    assert psi == pytest.approx(beta / 16 + lam / 16)
    assert xi * math.log(moment) <= psi


def test_sub_gamma_constants_cover_a_gamma_loss_and_are_tight_for_small_temperatures():
    shape, scale, tails = 3.0, 0.5, bounds.SubGamma(0.75**0.5, 1.0, 0.5, 0.0)
    for t in (0.01, 0.5, 1.5):
        density = stats.gamma(shape, scale=scale).logpdf
        moment = integrate.quad(lambda x, t=t: np.exp(t * (x - 1.5) + density(x)), 0, np.inf)[0]  # noqa: B023
        assert math.log(moment) / t <= tails.within_tasks(np.array(t))
        assert t > 0.01 or math.log(moment) / t > 0.99 * tails.within_tasks(np.array(t))


def test_a_bounded_loss_is_sub_gaussian_with_half_its_range_even_for_unequal_sizes():
    terms, sizes = (0.3, 2.0, 0.5), [2, 5, 40]
    bounded = bounds.meta_bound(*terms, sizes, tails=bounds.Bounded(-1, 3))
    for tails in (bounds.SubGaussian(2, 2), bounds.SubGamma(2, 2, 0, 0)):
        assert bounds.meta_bound(*terms, sizes, tails=tails).bound == pytest.approx(bounded.bound)
    assert bounded.settings["m"] == pytest.approx(stats.hmean(sizes))


def test_the_gibbs_form_is_the_meta_bound_at_gibbs_posteriors():
    first, second = (meta(np.random.default_rng(0), gibbs_form=each)[0] for each in (True, False))
    assert first.bound == pytest.approx(second.bound)


def test_w2_is_the_loss_on_all_points_plus_the_subset_posteriors_kl():
    points, alpha, beta = world.draw(np.random.default_rng(0), 5, 9)[1], 2.0, 7.0
    posterior, divergence, log_z = world.gibbs(points[:, :3], alpha)
    whole, part = ((posterior * world.empirical(p)).sum(-1) for p in (points, points[:, :3]))
    bound = bounds.subset_bound(whole, 0, divergence, [9] * 5, beta=beta)
    w2 = -log_z / beta + whole - alpha / beta * part
    assert bound.bound - bound.terms["constant"] == pytest.approx(w2.mean())


def test_the_pac_optimal_hyper_posterior_beats_perturbed_ones():
    rng, n, lam, beta = np.random.default_rng(0), 30, 12.0, 2.0
    log_z = world.gibbs(world.draw(rng, n, 4)[1], beta)[2]

    def value(logits):
        hyper = softmax(logits)
        return bounds.gibbs_bound(
            hyper @ log_z, world.hyper_kl(hyper), [4] * n, lam=lam, beta=beta
        ).bound

    optimal = lam / (n * beta + lam) * log_z.sum(1)
    others = [optimal + size * rng.normal(size=12) for size in (0.01, 0.1, 1) for _ in range(30)]
    assert value(optimal) < min(map(value, [*others, 0.95 * optimal, 1.05 * optimal]))


def test_log_sum_exp_errs_on_the_safe_side_and_its_share_of_delta_covers_the_rest():
    rng, n, beta = np.random.default_rng(0), 5, 8.0
    points = world.draw(rng, n, 4)[1]
    exact = bounds.gibbs_bound(world.gibbs(points, beta)[2][0], 0, [4] * n, beta=beta, delta=0.9)
    drawn = rng.choice(5, (1000, n, 4), p=world.PRIORS[0])
    log_z = logsumexp(-beta * world.empirical(points)[np.arange(n)[:, None], drawn], -1, b=1 / 4)
    found = [bounds.gibbs_bound(z, 0, [4] * n, beta=beta, delta=0.9, estimated=True) for z in log_z]
    errors = np.array([each.terms["−ln Z / β"] for each in found]) - exact.terms["−ln Z / β"]
    assert errors.mean() > 3 * stats.sem(errors)
    assert np.mean(errors < 0) > 0.09 >= np.mean(errors + found[0].terms["Monte Carlo"] < 0)
    assert found[0].terms["constant"] > exact.terms["constant"]


@pytest.mark.parametrize("q", [0.0, 0.01, 0.3, 0.97])
@pytest.mark.parametrize("budget", [1e-4, 0.1, 2.0])
def test_kl_inverse_matches_a_grid(q, budget):
    grid = np.linspace(0, 1, 200_001)
    assert bounds.kl_inverse(q, budget) == pytest.approx(
        grid[kl(q, grid) <= budget].max(), abs=6e-6
    )


def test_kl_inverse_at_its_ends():
    assert [bounds.kl_inverse(*pair) for pair in [(1, 1), (0.2, 0), (0.2, math.inf)]] == [1, 0.2, 1]


@pytest.mark.parametrize("n", [8, 50])
def test_both_kl_bounds_hold_exactly_for_coins(n):
    outcomes = [np.arange(n) < k for k in range(n + 1)]
    limits = np.array([bounds.fresh_tasks_bound(each, delta=0.1).bound for each in outcomes])
    worst = max(stats.binom.pmf(range(n + 1), n, p)[limits < p].sum() for p in limits[:-1] + 1e-9)
    assert 0.099 < worst <= 0.1
    shares = np.arange(n + 1) / n
    moment = stats.binom.pmf(range(n + 1), n, 0.3) @ np.exp(n * kl(shares, 0.3))
    budget = n * kl(0.0, bounds.training_tasks_bound(outcomes[0], 0, delta=0.1).bound)
    assert math.sqrt(n) < moment <= 0.1 * math.exp(budget)


def test_a_search_and_a_simulated_gap_take_their_share_of_delta():
    def constant(**settings):
        return bounds.meta_bound(0.1, 1, 1, [5] * 16, **settings).terms["constant"]

    assert constant(delta=0.1, searched=4) == pytest.approx(constant(delta=0.025))
    gap = bounds.SizeGap(0.1, 0.15, lam=4, delta=0.02)
    assert constant(delta=0.1, size_gap=gap) == pytest.approx(constant(delta=0.08))
    with_gap = bounds.meta_bound(0.1, 1, 1, [5] * 16, delta=0.1, size_gap=gap)
    assert with_gap.bound == pytest.approx(
        bounds.meta_bound(0.1, 1, 1, [5] * 16, delta=0.08).bound + 0.15
    )


def test_the_published_constant_is_the_larger_when_xi_is_small():
    ours, theirs = (bounds.meta_bound(0, 0, 0, [5] * 64, lam=64, as_published=p) for p in (0, 1))
    assert theirs.bound == pytest.approx(5**0.5 / 40 + 1 / 8 + math.log(20) / 8)
    assert ours.bound < theirs.bound


def test_the_point_mass_objective_is_the_meta_bound_of_narrow_gaussians_up_to_a_constant():
    rng, width = np.random.default_rng(0), 1e-3

    def divergence(gap, scale):
        return (np.log(scale / width) + (width**2 + gap**2) / (2 * scale**2) - 0.5).sum(-1)

    differences = []
    for _ in range(3):
        p, q = rng.normal(size=3), rng.normal(size=(4, 3))
        full = bounds.meta_bound(
            0.2, divergence(p, 2), divergence(q - p, 0.5), [5] * 4, lam=3, beta=7
        )
        point = bounds.point_mass_objective(
            0.2, p, q, lam=3, beta=7, prior_scale=0.5, hyper_scale=2
        )
        differences.append(full.bound - point.bound)
    assert np.ptp(differences) < 1e-9
    assert "not a guarantee" in str(point)


def test_a_result_prints_and_plots_its_terms_and_says_when_it_is_vacuous():
    bound = bounds.meta_bound(0.1, 50, 0.4, [5] * 10)
    for words in (
        "vacuous",
        "shift",
        "λ = 3.162",
        "β = 2.236",
        "δ = 0.05",
        "KL(𝒬 ‖ 𝒫)",
        "constant",
    ):
        assert words in str(bound)
    assert "vacuous" not in str(bounds.meta_bound(0.1, 1, 0.1, [50] * 1000))
    widths = [bar.get_width() for bar in bound.plot().patches]
    assert widths == pytest.approx([*bound.terms.values(), bound.bound])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bounds.meta_bound(1.2, 1, 1, [5]), "between 0 and 1"),
        (lambda: bounds.meta_bound(0.2, -1, 1, [5]), "hyper_kl"),
        (lambda: bounds.meta_bound(math.nan, 1, 1, [5]), "NaN"),
        (lambda: bounds.meta_bound(0.2, 1, 1, 5), "every task"),
        (lambda: bounds.meta_bound(0.2, 1, 1, [5], lam=math.inf), "finite lam"),
        (lambda: bounds.meta_bound(0.2, 1, 1, [5], delta=95), "such as 0.05"),
        (lambda: bounds.meta_bound(0.2, 1, 1, [5], tails=None), "SubGaussian"),
        (
            lambda: bounds.meta_bound(0.2, 1, 1, [5, 50], tails=bounds.SubGamma(1, 1, 2, 0)),
            "beta below",
        ),
        (lambda: bounds.meta_bound(0.2, 1, 1, [5], tails=bounds.SubGamma(1, 1, 0, 2)), "lam below"),
        (lambda: bounds.meta_bound(0.2, 1, 1, [5], size_gap=bounds.SizeGap(0, 0, 9, 0)), "λ = 9"),
        (lambda: bounds.gibbs_bound(3.0, 1, [5]), "log_evidence"),
        (lambda: bounds.training_tasks_bound([0.1] * 7, 1), "8 or more"),
        (lambda: bounds.fresh_tasks_bound(np.zeros((9, 5))), "one number for each task"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(InputError, match=words):
        call()
