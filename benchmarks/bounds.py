"""Validity and tightness of the bounds.

python -m benchmarks.bounds                    # all studies
python -m benchmarks.bounds sizes --figure sizes.png
"""

import argparse
import math
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.special import log_expit, rel_entr, softmax

import pyro_pacoh as pacoh
from pyro_pacoh import bounds

# The published bound of PACOH on Logistic, and its true error, by the number of tasks.
PUBLISHED = {64: (0.829, 0.161), 256: (0.603, 0.143), 1024: (0.477, 0.133)}


def logistic_model():
    """The published one: hyper-prior N(0, 20²I), prior N(φ, 10²I)."""

    def hyper_prior():
        return pyro.sample("center", dist.Normal(0.0, 20.0).expand([2]).to_event(1))

    def prior(center):
        return pyro.sample("w", dist.Normal(center, 10.0).to_event(1))

    def likelihood(w, x, y=None):
        with pyro.plate("points", len(x)):
            return pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    return pacoh.MetaModel(hyper_prior, prior, likelihood)


def fit_logistic(tasks, seed, steps=300, **options):
    objective = pacoh.PACOH(pacoh.PriorSampling(32))
    settings = {"objective": objective, "steps": steps, "seed": seed, "progress": False}
    return pacoh.fit(logistic_model(), tasks, pacoh.VI(samples=4), **settings, **options)


def simulate(centers, rng, size, samples, tasks):
    """New Logistic tasks in plain NumPy: each hypothesis's margins on the context and the query."""
    x, y = pacoh.datasets.Logistic().draw(rng, tasks, size + 8, True)
    w = rng.normal(rng.choice(centers, tasks)[:, None], 10, (tasks, samples, 2))
    return np.split((w @ x.swapaxes(1, 2)) * (2 * y[:, None] - 1), [size], -1)


def gibbs_error(centers, rng, size, samples, power=None, beta=None, tasks=4000):
    """The true error of one hypothesis, weighed by its likelihood to a power or by its errors."""
    known, new = simulate(centers, rng, size, samples, tasks)
    logits = power * log_expit(known).sum(-1) if power else -beta * (known < 0).mean(-1)
    return (softmax(logits, -1) * (new < 0).mean(-1)).sum(-1).mean()


def predictor_error(certificate, rng, tasks):
    """The true error of the most probable class, given 4 points."""
    centers = np.concatenate([each.phis["center"].numpy() for each in certificate.predictors])
    known, new = simulate(centers, rng, 4, 128, tasks)
    weights = softmax(certificate.predictors[0].power * log_expit(known).sum(-1), -1)
    return np.mean((weights[..., None] * np.tanh(new / 2)).sum(1) < 0)


def logistic(options):
    """The papers' bound and the kl certificate, from one fit at the papers' temperatures."""
    for n, (published, error) in PUBLISHED.items():
        rows = []
        for seed in range(options.seeds):
            tasks, rng = pacoh.datasets.Logistic().tasks(n, 5, seed), np.random.default_rng(seed)
            posterior = fit_logistic(tasks, seed, lam="sqrt(n)", beta=math.sqrt(5))
            shared = {"loss": bounds.zero_one(), "delta": 0.1, "seed": seed}
            papers = posterior.bound(as_published=True, samples=128, **shared)
            certificate = posterior.certify(context_size=4, method=pacoh.PriorSampling(), **shared)
            centers = posterior.sample(seed=seed)["center"]
            rows.append(
                {
                    "papers' bound": papers.bound,
                    **papers.terms,
                    "true": gibbs_error(centers, rng, 5, 128, posterior.power),
                    "certificate": certificate.bound,
                    "its true": predictor_error(certificate, rng, 4000),
                }
            )
        means = pd.DataFrame(rows).mean().round(3).to_dict()
        print(f"n = {n}, published {published} for {error}:", means, flush=True)


def validity(options):
    """Fit and bound on many draws of the training tasks, and count the bounds that are too low."""
    world, loss, n, samples = pacoh.datasets.Logistic(), bounds.zero_one(), 128, 8
    temperatures, rows, gap = {"lam": 30.0, "beta": 5.0}, [], None
    for seed in range(options.runs):
        rng = np.random.default_rng(seed)
        posterior = fit_logistic(world.tasks(n, 8, seed), seed, steps=15, learning_rate=0.2)
        centers, shared = posterior.sample(seed=seed)["center"], {"loss": loss, "delta": 0.1}
        learner = {"samples": samples, **temperatures}
        gap = gap or bounds.size_gap(
            posterior, world, loss=loss, training_size=8, context_size=2, **learner
        )
        forms = {
            "meta": ({}, {"size": 8, "power": 1.0}),
            "Gibbs": ({"learner": "loss"}, {"size": 8, "beta": 5.0}),
            "larger tasks": ({"size_gap": gap.estimate}, {"size": 2, "power": 1.0}),
            "subsets": ({"context_size": 2}, {"size": 2, "power": 1.0}),
        }
        for name, (form, later) in forms.items():
            bound = posterior.bound(draws=1, seed=seed, **shared, **learner, **form)
            rows.append((name, bound, gibbs_error(centers, rng, samples=samples, **later)))
        shared |= {"context_size": 4, "method": pacoh.PriorSampling(), "draws": 1, "seed": seed}
        one_prior = posterior.certify(**shared)
        others = world.tasks(n, 8, 10**6 + seed)
        fresh = one_prior.predictors[0].certify(others, inequality="kl", **shared)
        truth = predictor_error(one_prior, rng, 1000)
        rows += [("certificate, training", one_prior, truth), ("certificate, fresh", fresh, truth)]
        if (seed + 1) % 50 == 0 or seed + 1 == options.runs:
            print(f"{seed + 1} runs at δ = 0.1", failures(rows), sep="\n", flush=True)


def failures(rows):
    """For each form: the mean bound and truth, and the shares of runs that fail."""
    table = pd.DataFrame(
        {
            "form": name,
            "bound": bound.bound,
            "true": truth,
            "fails": bound.bound < truth,
            "empirical term fails": bound.terms["empirical loss"] < truth,
        }
        for name, bound, truth in rows
    )
    return table.groupby("form", sort=False).mean()


def wave_model(largest):
    """A line and a wave, whose 'likelihood' is the clipped squared error that is bounded."""

    def hyper_prior():
        return pyro.sample("center", dist.Normal(torch.tensor([5.0, 0, 0, 0]), 1.0).to_event(1))

    def prior(center):
        return pyro.sample("w", dist.Normal(center, 0.5).to_event(1))

    def likelihood(w, x, y=None):
        f = torch.cat([torch.ones_like(x), x / 3, (1.5 * x).sin(), (1.5 * x).cos()], -1) @ w
        with pyro.plate("points", len(x)):
            pyro.factor("loss", -((f - y) / largest).square().clamp(max=1))
        return f

    return pacoh.MetaModel(hyper_prior, prior, likelihood)


def sizes(options):
    """Δ_λ and the three bounds on Sinusoid, for later tasks of 5 points, with α = β = m_i."""
    world, n, lam, rows = pacoh.datasets.Sinusoid(), 200, 100.0, []
    learner = {"loss": bounds.clipped_squared_error(2.0), "learner": "loss", "samples": 64}
    estimator = pacoh.PriorSampling(32)
    for m in (5, 10, 30, 50, 100):
        tasks, shared = world.tasks(n, m), {"lam": lam, "beta": float(m)}
        whole, part = (
            pacoh.fit(
                wave_model(2.0),
                tasks,
                pacoh.VI(samples=2),
                objective=objective,
                steps=200,
                batch_size=16,
                seed=0,
                progress=False,
                **shared,
            )
            for objective in (pacoh.PACOH(estimator), pacoh.PACMAML(estimator, pacoh.Subsets(5), m))
        )
        gap = bounds.size_gap(
            whole, world, training_size=m, context_size=5, draws=100, tasks=32, **shared, **learner
        )
        shared |= {"draws": 4, **learner}
        rows.append(
            {
                "m_i": m,
                "Δ_λ": gap.estimate,
                "equal sizes": whole.bound(**shared).bound,
                "larger tasks": whole.bound(size_gap=gap.estimate, **shared).bound,
                "subsets": part.bound(context_size=5, alpha=m, **shared).bound,
            }
        )
        print({name: round(value, 3) for name, value in rows[-1].items()}, flush=True)
    if options.figure:
        groups = [("Δ_λ",), ("equal sizes", "larger tasks", "subsets")]
        table = pd.DataFrame(rows).set_index("m_i")
        left, right = table.plot(subplots=groups, layout=(1, 2), figsize=(8, 3), marker="o")[0]
        right.set_title("bound on the clipped squared error")
        left.figure.savefig(options.figure, dpi=90, bbox_inches="tight")


def quadrature(options):
    """The papers' logistic bound with exact posteriors, on a grid of weights and of priors."""
    axis, centres, beta = np.linspace(-105, 105, 84), np.linspace(-65, 65, 41), math.sqrt(5)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    prior = softmax(-((centres[:, None] - axis) ** 2) / 200, 1)
    hyper_prior = softmax(-(centres[:, None] ** 2 + centres**2) / 800)
    x, y = pacoh.datasets.Logistic().draw(np.random.default_rng(0), 1024, 25, False)
    learners, terms = ("as published", "likelihood to the power 0.2", "0-1 loss"), []
    for points in x * (2 * y[..., None] - 1):
        known, new = np.split(grid @ points.T, [5], -1)
        fit, errors = log_expit(known).sum(-1), (known < 0).mean(-1)
        logs = np.stack([beta / 5 * fit, 0.2 * fit, -beta * errors])
        z, *means = (
            prior @ (np.exp(logs) * each) @ prior.T
            for each in (1, errors, logs, (new < 0).mean(-1))
        )
        terms.append([np.log(z), means[0] / z, means[1] / z - np.log(z), means[2] / z])
    terms, rows = np.float32(terms), []
    for n, (k, learner) in product(PUBLISHED, enumerate(learners)):
        xi, truth = 1 / math.sqrt(n) + 1 / (n * beta), terms[:, 3, k].mean(0)
        for log_z, loss, kl, _ in terms[:, :, k].reshape(-1, n, 4, 41, 41).mean(1):
            found = []
            for gain in (log_z / beta, -loss - kl / beta):  # PACOH, and the bound's own minimiser
                q = softmax(np.log(hyper_prior) + gain / xi)
                parts = (q * loss).sum(), rel_entr(q, hyper_prior).sum(), (q * kl).sum(), [5] * n
                found.append((bounds.meta_bound(*parts, delta=0.1, as_published=True).bound, q))
            rows.append((n, learner, found[0][0], found[1][0], (found[0][1] * truth).sum()))
    table = pd.DataFrame(rows, columns=["n", "learner", "bound", "least", "true"])
    by_case = table.groupby(["n", "learner"], sort=False)
    print(by_case.mean().assign(sd=by_case["bound"].std()).round(3))


def physionet(options):
    """Haematocrit after hour 24 from the values before: certify on 1,000 stays."""
    train, first, second = pacoh.datasets.physionet("HCT")
    posterior = pacoh.fit(pacoh.GP(), train, seed=0, progress=False)
    fresh = pacoh.Episodes(first.context + second.context, first.query + second.query)
    for loss in (bounds.error_beyond(3), bounds.error_beyond(5), bounds.interval_miss(0.9)):
        betting, kl = (posterior.certify(fresh, loss=loss, inequality=i) for i in (None, "kl"))
        print(betting.sentence, f"Measured {betting.risk:.3f}; by kl {kl.bound:.3f}.", flush=True)


def betting(options):
    """How often each inequality fails at δ = 0.05, and how far it lies above the true risk."""
    rng = np.random.default_rng(0)
    worlds = {
        "1 point": lambda n: 1.0 * (rng.random(n) < 0.25),
        "4 points, unlike tasks": lambda n: rng.binomial(4, rng.beta(1, 3, n)) / 4,
        "20 points, like tasks": lambda n: rng.binomial(20, 0.25, n) / 20,
        "rare disasters": lambda n: np.where(rng.random(n) < 1 / 16, 1.0, 0.2),
    }
    for (name, draw), n in product(worlds.items(), (50, 1000)):
        both = bounds.betting_bound, bounds.fresh_tasks_bound
        found = np.array([[f(risks).bound for f in both] for risks in map(draw, [n] * 500)]) - 0.25
        print(f"{name}, n = {n}: fails {(found < 0).mean(0)}, above by {found.mean(0).round(3)}")


def wrong_model(options):
    """A line for heavy-tailed random walks: true coverage of 90% over many calibrations."""
    rng, use = np.random.default_rng(0), {"context_size": 5, "by": "order"}

    def walks(count):
        steps = rng.standard_t(3, (count, 15)) * rng.lognormal(0, 0.5, (count, 1))
        return pacoh.Tasks.from_arrays([(np.arange(15.0), each.cumsum()) for each in steps])

    posterior = pacoh.fit(pacoh.Linear(), walks(100), seed=0, progress=False)
    context, query = walks(10_000).split_points(**use)
    print(f"own: {posterior.evaluate(pacoh.Episodes(context, query)).coverage:.3f}")
    scores = posterior.adapt_many(context).predict(query).nonconformity(query.y)
    for n in (20, 100, 500):
        limits = [posterior.calibrate(walks(n), **use).calibration.limit(0.9) for _ in range(100)]
        found = (scores <= np.array(limits)).mean(1)
        print(f"n = {n}: {found.mean():.3f}, with a standard deviation of {found.std():.3f}")


def calibration(options):
    """The coma score after hour 24: calibrate on 500 stays, and measure on 500 others."""
    train, fresh, test = pacoh.datasets.physionet("GCS")
    for model in (pacoh.GP(), pacoh.BNN()):
        posterior = pacoh.fit(model, train, seed=0, progress=False)
        for name, each in (("own", posterior), ("calibrated", posterior.calibrate(fresh))):
            lower, upper = each.adapt_many(test.context).predict(test.query).interval(0.9)
            y = test.query.y.numpy()
            points = pd.DataFrame({"covers": (lower <= y) & (y <= upper), "width": upper - lower})
            stays = points.groupby(test.query.owners).mean()
            print(type(model).__name__, name, stays.agg(["mean", "sem"]).round(3).to_dict())
            print(f"  covers {points['covers'].mean():.3f} of all points", flush=True)


def main():
    every = logistic, quadrature, sizes, physionet, betting, wrong_model, calibration, validity
    studies = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"some of: {' '.join(studies)}")
    parser.add_argument("--seeds", type=int, default=3, help="of logistic")
    parser.add_argument("--runs", type=int, default=200, help="of validity")
    parser.add_argument("--figure", help="a file for the picture of sizes")
    options = parser.parse_args()
    if unknown := set(options.studies) - set(studies):
        parser.error(f"there is no study {min(unknown)!r}")
    torch.set_num_threads(1)
    # The bounds are about these learners as they are, however few of their draws count.
    warnings.filterwarnings("ignore", "The evidence rests on", pacoh.PacohWarning)
    for name in options.studies or studies:
        try:
            studies[name](options)
        except pacoh.InputError as error:
            print(f"{name} skipped: {error}")


if __name__ == "__main__":
    main()
