"""Posterior means and standard deviations of the classic models, found without the library.

Seven have a marginal likelihood in closed form or by Gauss-Hermite quadrature, and their
hyper-parameters are integrated over 2^15 Sobol points. Pharmacokinetics takes Pyro's NUTS.
"""

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_median
from scipy import optimize, special, stats

from benchmarks.classic_models import CLASSICS

POINTS, WARM_UP, DRAWS = 2**15, 300, 2000


def positive(free, prior):
    """A positive parameter, and the log density of its logarithm."""
    return np.exp(free), prior.logpdf(np.exp(free)) + free


def share(free, prior):
    """A parameter between 0 and 1, and the log density of its logit."""
    value = special.expit(free)
    return value, prior.logpdf(value) + special.log_expit(free) + special.log_expit(-free)


def one_way(residuals, spread, noise):
    """The density of a group's residuals (S, m) that share one normal level."""
    size, mean = residuals.shape[1], residuals.mean(1)
    within = ((residuals - mean[:, None]) ** 2).sum(1) / noise**2
    between = stats.norm.logpdf(mean, 0, np.sqrt(spread**2 + noise**2 / size))
    return between - (within + (size - 1) * np.log(2 * np.pi * noise**2) + np.log(size)) / 2


def columns(tasks):
    return [(np.asarray(x, float)[:, 0], np.asarray(y, float)) for x, y in tasks]


# Each takes the tasks and S unconstrained values of each parameter. It returns the log density,
# and the parameters by name.


def eight_schools(tasks, mu, log_tau):
    tau, total = positive(log_tau, stats.halfcauchy(scale=5))
    for x, y in columns(tasks):
        total = total + stats.norm.logpdf(y[0], mu, np.hypot(tau, x[0]))
    return total + stats.norm.logpdf(mu, 0, 5), {"mu": mu, "tau": tau}


def radon(tasks, level, uranium, floor, *free):
    (spread, noise), priors = positive(np.array(free), stats.halfnorm)
    total = priors.sum(0) + stats.norm.logpdf([level, uranium, floor], 0, 10).sum(0)
    for (x, y), soil in zip(columns(tasks), tasks.covariates.numpy()[:, 0], strict=True):
        residuals = y - (level + uranium * soil)[:, None] - floor[:, None] * x
        total = total + one_way(residuals, spread, noise)
    named = {"level": level, "uranium": uranium, "floor": floor, "spread": spread, "noise": noise}
    return total, named


def rats(tasks, mu_alpha, mu_beta, *free):
    """The centred days are orthogonal to the intercept, so a rat's data fall into three parts."""
    (alpha, beta, noise), priors = positive(np.array(free), stats.gamma(0.001, scale=1000))
    total = priors.sum(0) + stats.norm.logpdf([mu_alpha, mu_beta], 0, 1000).sum(0)
    for x, y in columns(tasks):
        days = x - 22
        slope = days @ y / (days @ days)
        total = total + stats.norm.logpdf(y.mean(), mu_alpha, np.sqrt(1 / alpha + 1 / (5 * noise)))
        total += stats.norm.logpdf(slope, mu_beta, np.sqrt(1 / beta + 1 / (days @ days * noise)))
        total += 1.5 * np.log(noise) - noise * ((y - y.mean() - slope * days) ** 2).sum() / 2
    precisions = {"tau_alpha": alpha, "tau_beta": beta, "tau_y": noise}
    return total, {"mu_alpha": mu_alpha, "mu_beta": mu_beta} | precisions


def rat_tumours(tasks, logit, log_excess):
    """The posterior of `count` has no finite mean, so its logarithm is compared."""
    mean, total = share(logit, stats.uniform)
    count = 1 + np.exp(log_excess.clip(max=20))
    total = total + stats.pareto.logpdf(1 + np.exp(log_excess), 0.5) + log_excess
    a, b = mean * count, (1 - mean) * count
    for x, y in columns(tasks):
        total = total + special.betaln(a + y[0], b + x[0] - y[0]) - special.betaln(a, b)
    return total, {"mean": mean, "log count": np.log(count)}


def mixture(tasks, logit, low, log_gap, *free):
    (spread, noise), priors = positive(np.array(free), stats.halfnorm)
    (high, first), (gap, second) = (
        share(logit, stats.beta(2, 2)),
        positive(log_gap, stats.lognorm(1, scale=np.e)),
    )
    total = priors.sum(0) + first + second + stats.norm.logpdf(low, 0, 5)
    for _, y in columns(tasks):
        below, above = (one_way(y - mean[:, None], spread, noise) for mean in (low, low + gap))
        total = total + np.logaddexp(np.log1p(-high) + below, np.log(high) + above)
    return total, {"share": high, "low": low, "gap": gap, "spread": spread, "noise": noise}


def state_space(tasks, logit, *free):
    """By the Kalman filter."""
    (sigma, noise), priors = positive(np.array(free), stats.halfnorm)
    rho, total = share(logit, stats.uniform)
    mean, variance = 0.0, sigma**2 / (1 - rho**2)
    for y in np.array([y for _, y in columns(tasks)]).T[..., None]:
        total = total + stats.norm.logpdf(y, mean, np.sqrt(variance + noise**2)).sum(0)
        gain = variance / (variance + noise**2)
        mean, variance = rho * (mean + gain * (y - mean)), rho**2 * (1 - gain) * variance + sigma**2
    return total + priors.sum(0), {"rho": rho, "sigma": sigma, "noise": noise}


def item_response(tasks, log_spread, *difficulty):
    spread, total = positive(log_spread, stats.halfnorm(scale=2))
    total = total + stats.norm.logpdf(difficulty, 0, 3).sum(0)
    nodes, weights = np.polynomial.hermite_e.hermegauss(25)
    logits = (spread[:, None] * nodes)[..., None] - np.transpose(difficulty)[:, None]
    wrong = special.log_expit(-logits).sum(-1)
    answers = [y[x.argsort()] for x, y in columns(tasks)]
    for pattern, count in zip(*np.unique(answers, axis=0, return_counts=True), strict=True):
        total = total + count * np.log(np.exp(wrong + logits @ pattern) @ weights)
    return total, {"spread": spread} | {f"difficulty[{i}]": d for i, d in enumerate(difficulty)}


MARGINALS = {
    "eight schools": (eight_schools, [0, 1]),
    "radon": (radon, [1, 0, 0, -1, 0]),
    "rats": (rats, [240, 6, -5, 1, -3]),
    "rat tumours": (rat_tumours, [-2, 2]),
    "mixture": (mixture, [0, -1, 1, -1, -1]),
    "state space": (state_space, [1, -1, -1]),
    "item response": (item_response, [0, -2, -1, 0, -1, -2]),
}


def by_quadrature(marginal, start, tasks):
    """Sobol points under a t distribution, which is moved to the posterior in rounds."""
    found = optimize.minimize(lambda free: -marginal(tasks, *free[:, None])[0][0], start)
    centre, covariance = found.x, found.hess_inv
    for count in [POINTS // 16] * 7 + [POINTS]:
        noise = stats.t.ppf(stats.qmc.Sobol(len(start), seed=0).random(count), 4)
        free = centre + noise @ np.linalg.cholesky(covariance).T
        with np.errstate(all="ignore"):
            log_density, named = marginal(tasks, *free.T)
        ratios = np.nan_to_num(log_density, nan=-np.inf) - stats.t.logpdf(noise, 4).sum(1)
        weights = special.softmax(ratios)
        centre, covariance = weights @ free, np.cov(free.T, aweights=weights)
    values = pd.DataFrame(named)[weights > 0]
    weights = weights[weights > 0]
    mean = weights @ values
    spread = np.sqrt(weights @ (values - mean) ** 2)
    return pd.DataFrame({"mean": mean, "sd": spread, "effective": 1 / (weights @ weights)})


def by_nuts(classic, sites):
    pyro.set_rng_seed(0)
    kernel = NUTS(
        classic._replace(non_centred=()).joint(),
        init_strategy=init_to_median,
        jit_compile=True,
        ignore_jit_warnings=True,
    )
    sampler = MCMC(kernel, DRAWS, WARM_UP, disable_progbar=True)
    sampler.run()
    draws = table({name: sampler.get_samples()[name].numpy() for name in sites})
    effective = pyro.ops.stats.effective_sample_size(torch.tensor(draws.to_numpy())[None])
    return pd.DataFrame({"mean": draws.mean(), "sd": draws.std(), "effective": effective.numpy()})


def table(draws):
    """A column for each element of each site."""
    found = {}
    for name, values in draws.items():
        each = {f"{name}[{i}]": column for i, column in enumerate(values.T) if values.ndim > 1}
        found |= each or {name: values}
    if "count" in found:
        found["log count"] = np.log(found.pop("count"))
    return pd.DataFrame(found, dtype=float)


def reference(name, cache):
    """The mean, sd and effective draws of each hyper-parameter, kept in the folder `cache`."""
    path, classic = cache / f"{name}.csv", CLASSICS[name]
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        if name in MARGINALS:
            by_quadrature(*MARGINALS[name], classic.tasks()).to_csv(path)
        else:
            by_nuts(classic, ("mean", "spread", "noise")).to_csv(path)
    return pd.read_csv(path, index_col=0)
