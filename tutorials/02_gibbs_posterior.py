# %% [markdown]
# # 2. The Gibbs posterior, and what β and λ do
#
# **How much should a few points count against what we believed before?**
#
# PAC-Bayesian learning answers with one number for each level. β weighs a task's points against
# the prior, and λ weighs the past tasks against the hyper-prior. We use a model so small that both
# can be checked by hand: each farm has one unknown, its gain in yield w for a unit of fertiliser.
#
#     center ~ N(0, 1)          the hyper-prior
#     w ~ N(center, 0.5²)       the prior, for each farm
#     y ~ N(w·x, 1)             the likelihood, for each field

# %%
import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import norm

import pyro_pacoh as pacoh

rng = np.random.default_rng(0)


def farms(count, fields=5):
    w, x = rng.normal(2.0, 0.5, (count, 1)), rng.uniform(0.5, 1.5, (count, fields))
    return pacoh.Tasks.from_arrays(list(zip(x, rng.normal(w * x, 1.0), strict=True)))


tasks = farms(16)
noise = pacoh.likelihoods.Gaussian(1.0, spread=0)  # spread=0 fixes a value
model = pacoh.Linear(noise, center_scale=1.0, scale=0.5, spread=0, intercept=False)
options = {"scaling": pacoh.Scaling.identity(tasks.schema), "seed": 0}

# %% [markdown]
# ## β: one task against its prior
#
# Let L̂(w) be the mean loss on a task's m points, here the negative log likelihood. A PAC-Bayesian
# bound on the future loss has two terms that we can influence: the average of L̂ under our posterior
# Q, and KL(Q ‖ P)/β, the price of leaving the prior P. Their sum is least at the *Gibbs posterior*
#
#     Q(w) ∝ P(w) exp(−β L̂(w))
#
# With one unknown, that takes three lines on a grid. The new farm's five fields suggest w ≈ 3.5.

# %%
x, y = np.array([0.6, 0.8, 1.0, 1.2, 1.4]), np.array([2.6, 2.2, 3.9, 3.8, 5.2])
grid = np.linspace(0, 5, 1001)


def gibbs(center, beta):
    loss = -norm.logpdf(y, grid[:, None] * x, 1.0).mean(1)
    density = norm.pdf(grid, center, 0.5) * np.exp(-beta * loss)
    return density / density.sum()


_, axes = plt.subplots(figsize=(7, 3), layout="constrained")
for beta, label in {0: "β = 0: the prior", 1: "β = 1", 5: "β = m = 5", 50: "β = 50"}.items():
    axes.plot(grid, gibbs(2.0, beta), label=label)
axes.axvline(x @ y / (x @ x), color="grey", linestyle=":", label="least squares")
axes.set(xlabel="w", yticks=[])
axes.legend(frameon=False)
plt.show()

# %% [markdown]
# **What to notice.** As β grows, Q moves from the prior to the best fit, and narrows. At β = m the
# factor exp(−β L̂) is the likelihood itself, so this is Bayes' rule, and it is the default.
#
# `adapt` computes the same Q, with the β of the fit. A MAP fit learns a single center, which we
# can hand to the grid.

# %%
for beta in [1, 50]:
    posterior = pacoh.fit(model, tasks, "map", beta=beta, **options)
    by_hand = grid @ gibbs(posterior.sample()["center"].item(), beta)
    by_library = posterior.adapt(x, y).predict([1.0]).mean.item()  # at x = 1, the mean of w
    print(f"β = {beta:>2}: the mean of w is {by_library:.3f}, and {by_hand:.3f} on the grid")
    assert abs(by_library - by_hand) < 1e-3

# %% [markdown]
# ## λ: all tasks against the hyper-prior
#
# The constant that normalises Q is the task's *evidence* Z. It is large if the prior suits the
# task. Minimising a second bound, across the n tasks, gives the *PAC-optimal hyper-posterior*, or
# PACOH:
#
#     𝒬(center) ∝ 𝒫(center) · (Z₁ Z₂ … Zₙ)^weight        weight = λ / (nβ + λ)
#
# So λ only sets how much a task counts. Here are three common choices.

# %%
lams = {"λ = √n": math.sqrt(len(tasks)), "λ = n": len(tasks), "λ = ∞": math.inf}
fits = {name: pacoh.fit(model, tasks, "vi", lam=lam, **options) for name, lam in lams.items()}
centers = {name: fit.sample(4000, seed=0)["center"].ravel() for name, fit in fits.items()}

_, axes = plt.subplots(figsize=(7, 3), layout="constrained")
span = np.linspace(-2, 3, 200)
axes.fill_between(span, norm.pdf(span), color="lightgrey", label="hyper-prior")
for name, draws in centers.items():
    axes.plot(span, norm.pdf(span, draws.mean(), draws.std()), label=name)
axes.axvline(2.0, color="grey", linestyle=":", label="the true center")
axes.set(xlabel="center", yticks=[])
axes.legend(frameon=False)
plt.show()

# %% [markdown]
# Each farm's least-squares slope measures the center with variance 0.5² + 1/Σx², so 𝒬 is known
# exactly too. We put it beside the fits, and score them on new farms of which one field is known.

# %%
slopes = np.array([(x[:, 0] @ y / x.square().sum()).item() for x, y in tasks])
variances = np.array([0.25 + 1 / x.square().sum().item() for x, _ in tasks])
new_farms, rows = farms(300), {}
for name, lam in lams.items():
    weight = 1 / (len(tasks) * 5 / lam + 1)
    precision = 1 + weight * np.sum(1 / variances)
    rows[name] = {
        "weight": weight,
        "mean": centers[name].mean(),
        "exact mean": weight * np.sum(slopes / variances) / precision,
        "sd": centers[name].std(),
        "exact sd": precision**-0.5,
        "log density": fits[name].evaluate(new_farms, context_size=1).log_density,
    }
table = pd.DataFrame(rows).T
print(table.round(2))

# %% [markdown]
# **What to notice.** A small λ keeps 𝒬 wide and near the hyper-prior. At λ = n, the choice of the
# PACOH papers, a farm counts one sixth. At λ = ∞ it counts in full, which is hierarchical Bayes.
# The model is right here, so that predicts best; it is the default.

# %%
assert np.allclose(table["mean"], table["exact mean"], atol=0.05)
assert np.allclose(table["sd"], table["exact sd"], rtol=0.15)
assert table["sd"].is_monotonic_decreasing
assert table["log density"].idxmax() == "λ = ∞"

# %% [markdown]
# ## Try
#
# - Widen the hyper-prior to `center_scale=10.0`. Does λ = n still pull the center towards 0?
# - Make the model wrong with `Gaussian(0.3, spread=0)`, so that it trusts each field too much.
#   Which β now gives the smallest `rmse` on new farms?
# - Read how [tasks of unequal size and batches](../docs/temperatures.md) are weighed.
#
# Next: [write your own model in Pyro](03_your_own_model.md).
