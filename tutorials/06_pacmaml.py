# %% [markdown]
# # 6. PACMAML: training for the size that you will meet
#
# **Past tasks have 40 points each, but new ones will have 4. Is the prior that best explains the
# former also the best for the latter?**
#
# If the model is right, yes: the true prior is best at every size. But models are rarely right. Our
# tasks are a slow drift plus quick ripples, measured almost without noise.

# %% Two tasks: a slow drift with quick ripples
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh


def kernel(x, length):
    return torch.exp(-(((x - x.T) / length) ** 2) / 2) + 1e-4 * torch.eye(len(x))


def simulate(count, points):
    pairs = []
    for x in 10 * torch.rand(count, points, 1):
        drift, ripples = kernel(x, 4.0), 0.5**2 * kernel(x, 0.4)
        covariance = drift + ripples + 0.05**2 * torch.eye(points)
        pairs.append((x, dist.MultivariateNormal(torch.zeros(points), covariance).sample()))
    return pacoh.Tasks.from_arrays(pairs)


pyro.set_rng_seed(0)
tasks, new_tasks = simulate(30, 40), simulate(200, 80)

_, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
for x, y in tasks[:2]:
    order = x[:, 0].argsort()
    axes.plot(x[order], y[order], "o-", markersize=4)
axes.set(xlabel="x", ylabel="y")
plt.show()

# %% [markdown]
# The model is a Gaussian process with a *single* length scale. It can follow the drift or the
# ripples, but not both, so the objective must choose. We write it as a sum of waves, whose weights
# fall off with the frequency $\omega$ as the squared exponential kernel's spectrum does:
#
# $$f(x) = \sum_k s_k (u_k \cos \omega_k x + v_k \sin \omega_k x), \qquad
# s_k^2 \propto \exp(-\ell^2 \omega_k^2 / 2).$$

# %%
FREQUENCIES = 0.3 * (torch.arange(24) + 0.5)


def hyper_prior():
    return {
        "length": pyro.sample("length", dist.LogNormal(0.0, 1.0)),
        "amplitude": pyro.sample("amplitude", dist.LogNormal(0.0, 1.0)),
        "noise": pyro.sample("noise", dist.LogNormal(-1.0, 1.0)),
    }


def prior(phi):
    spectrum = torch.log_softmax(-((phi["length"] * FREQUENCIES) ** 2) / 2, 0)
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([2, 24]).to_event(2))
    return phi["amplitude"] * (spectrum / 2).exp() * weights, phi["noise"]


def likelihood(h, x, y=None):
    (u, v), noise = h
    f = torch.cos(x * FREQUENCIES) @ u + torch.sin(x * FREQUENCIES) @ v
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(f, noise), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)

# %% [markdown]
# ## Two objectives
#
# PACOH scores a prior by the evidence of the whole task. By the chain rule that is a sum of
# forecasts, from contexts of every size up to 39:
#
# $$\ln Z(S) = \sum_{j=1}^{m} \ln p(y_j \mid y_1, \dots, y_{j-1}).$$
#
# Only a few of these terms are about small contexts. PACMAML rehearses the case that we care about.
# It forms the Gibbs posterior $Q$ of a random subset $S'$ of $m'$ points, at a temperature
# $\alpha$, and scores that on all of $S$. In place of $\ln Z(S)$ a task contributes
#
# $$\ln Z_\alpha(S') + \alpha \hat L(Q, S') - \beta \hat L(Q, S).$$
#
# The first two terms are $-\mathrm{KL}(Q \Vert P)$, so this rewards a prior from which a small step
# fits the whole task. With $Q$ shrunk to a point, found by gradient steps, it becomes MAML.

# %%
settings = {"steps": 300, "learning_rate": 0.05, "seed": 0}
fits = {
    "PACOH": pacoh.fit(model, tasks, "map", **settings),
    "PACMAML": pacoh.fit(model, tasks, "map", objective="pacmaml", context_size=4, **settings),
}
learned = pd.DataFrame({name: fit.summary()["mean"] for name, fit in fits.items()})
print(learned.round(2))

# %% [markdown]
# They disagree. PACOH follows the ripples, since with 40 points those are what is left to predict.
# PACMAML follows the drift, and writes the ripples off as noise. See what each makes of four
# points.

# %% From four points, PACOH's forecast falls back to zero, and PACMAML's follows the drift
(x, y), grid = new_tasks[0], np.linspace(0, 10, 200)
_, panels = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
for axes, (name, fit) in zip(panels, fits.items(), strict=True):
    prediction = fit.adapt(x[:4], y[:4]).predict(grid)
    axes.fill_between(grid, *prediction.interval(0.9), alpha=0.25)
    axes.plot(grid, prediction.mean)
    axes.plot(x[4:], y[4:], ".", color="grey")
    axes.plot(x[:4], y[:4], "ko")
    axes.set(title=name, xlabel="x")
plt.show()

# %% [markdown]
# With its short length scale, PACOH forgets a point as soon as it has left it. That is one task;
# here are 200, at several sizes of the context.

# %% PACMAML has the lower error on small contexts, and PACOH on large ones
sizes = [1, 2, 4, 8, 16, 24, 40]
episodes = {size: new_tasks.split_points(size, by="order") for size in sizes}
errors = pd.DataFrame(
    {name: [fit.evaluate(episodes[size]).rmse for size in sizes] for name, fit in fits.items()},
    sizes,
)
axes = errors.plot(marker="o", figsize=(6.5, 3), xlabel="points in the context", ylabel="RMSE")
axes.set_ylim(0)
plt.show()
print(errors.loc[[4, 40]].round(2))

# %% [markdown]
# The curves cross. Each objective wins at the size that it was trained for. So use PACMAML when new
# tasks are much smaller than past ones, *and* the model is too simple to serve both sizes. The
# price is a noisier objective, and a prior that does not improve as far when more points come.
#
# [Lesson 7](07_bring_your_model.md) starts from a model that you already have.

# %% tags=["check"]
assert learned.loc["length", "PACOH"] < 1 < 2 < learned.loc["length", "PACMAML"]
assert learned.loc["noise", "PACOH"] < 0.15 < 0.4 < learned.loc["noise", "PACMAML"]
assert errors.loc[4, "PACMAML"] < 0.9 * errors.loc[4, "PACOH"]
assert errors.loc[40, "PACOH"] < 0.9 * errors.loc[40, "PACMAML"]

# %% [markdown]
# ## Exercises
#
# 1. Give the model a sum of two kernels, so that it is right. Is anything left of PACMAML's lead?
# 2. Train with `context_size=30`. Where does the length scale go?
# 3. Cut each past task into ten tasks of four points, and fit those by PACOH. How close does that
#    come? What does it lose if there are only three past tasks?
# 4. $\hat L(Q, S)$ counts all of $Q$'s variance as error, which inflates the learned noise. Compare
#    the `coverage` of both fits at four points.
#
# ## References
#
# - N. Ding, X. Chen, T. Levinboim, S. Goodman and R. Soricut (2021), *Bridging the Gap Between
#   Practice and PAC-Bayes Theory in Few-Shot Meta-Learning*.
# - K. Flöge (2023), *Meta-Learning: A PAC-Bayesian Perspective*, section 2.3: the bound for
#   subsets, and MAML and Reptile as its special cases.
# - [Few-shot objectives](../docs/few-shot.md) has those too, and networks for images and text.
