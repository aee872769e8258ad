# %% [markdown]
# # 5. PACOH-GP and PACOH-NN
#
# **You know no formula for your tasks. Can the prior learn their shape?**
#
# So far a task was a line or a parabola, and $\phi$ a handful of numbers. Now $\phi$ will be the
# weights of a neural network. The tasks are noisy waves on a slope, of which the model is told
# nothing. Each has only five points, too few to show a wave.

# %% Twenty tasks of five points each
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_pacoh as pacoh

world = pacoh.datasets.Sinusoid()
tasks = world.tasks(n=20, m=5)
new_tasks = world.episodes(50, context_size=3, query_size=30, seed=1)
pacoh.plots.tasks(tasks)
plt.show()

# %% [markdown]
# Both models below need a network as a plain function of a vector of weights. This one has 24
# hidden units, and is scaled so that standard normal weights give curves of the data's size.

# %%
UNITS = 24


def network(weights, x):
    slopes, offsets, heights = weights.view(3, UNITS)
    return torch.tanh(x * slopes + 3 * offsets) @ heights / 2


def standard_normal(name, size):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand([size]).to_event(1))


# %% [markdown]
# ## PACOH-GP
#
# A task's function is a Gaussian process. One network is its mean, and another bends the inputs
# before a squared exponential kernel compares them:
#
# $$f \sim \mathcal{GP}(m_\phi, k_\phi), \qquad
# k_\phi(x, x') = a^2 \exp\left( -\frac{(\psi_\phi(x) - \psi_\phi(x'))^2}{2} \right).$$
#
# A `prior` that takes `x` can draw the function's values at the task's own inputs.


# %%
def gp_hyper_prior():
    return {
        "mean": standard_normal("mean", 3 * UNITS),
        "features": standard_normal("features", 3 * UNITS),
        "amplitude": pyro.sample("amplitude", dist.LogNormal(0.0, 1.0)),
        "noise": pyro.sample("noise", dist.LogNormal(-1.5, 1.0)),
    }


def gp_prior(phi, x):
    psi = network(phi["features"], x) / 4
    kernel = torch.exp(-((psi[:, None] - psi) ** 2) / 2) + 1e-4 * torch.eye(len(x))
    mean = 5 + network(phi["mean"], x)
    f = pyro.sample("f", dist.MultivariateNormal(mean, phi["amplitude"] ** 2 * kernel))
    return f, phi["noise"]


def gp_likelihood(h, x, y=None):
    f, noise = h
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(f, noise), obs=y)


# %% [markdown]
# The library sees Gaussian latents under a Normal observation, and uses the closed form
# $Z_i = N(y_i \mid m_\phi, K_\phi + \sigma^2 I)$. We fit five particles by SVGD.

# %% PACOH-GP's forecast of a new task, without and with three points
gp = pacoh.MetaModel(gp_hyper_prior, gp_prior, gp_likelihood)
settings = {"steps": 500, "learning_rate": 0.05, "seed": 0}
fits = {"PACOH-GP": pacoh.fit(gp, tasks, pacoh.SVGD(5), **settings)}


def show(adapted, title, axes):
    grid = np.linspace(-5, 5, 100)
    prediction = adapted.predict(grid)
    axes.fill_between(grid, *prediction.interval(0.9), alpha=0.25)
    axes.plot(grid, prediction.mean)
    axes.plot(*new_tasks.query[0], ".", color="grey")
    axes.plot(adapted.context.x, adapted.context.y, "ko")
    axes.set(title=title, xlabel="x", ylim=(0, 10))


def two_panels():
    return plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")[1]


context, (left, right) = new_tasks.context[0], two_panels()
show(fits["PACOH-GP"].adapt(), "the learned prior", left)
show(fits["PACOH-GP"].adapt(*context), "after three points", right)
plt.show()

# %% [markdown]
# The prior has found the wave, which no single task shows. The three black points then move it
# to this task. The grey ones are held out.
#
# ## Without the hyper-prior
#
# With `pyro.param` in place of `pyro.sample`, $\phi$ has no hyper-prior, and MAP maximises
# $\sum_i \ln Z_i(\phi)$ alone. That is how the parameters of a GP are usually learned. We run MAP
# both ways, on only eight tasks.


# %% With eight tasks, the fit without a hyper-prior is confidently wrong
def no_hyper_prior():
    start = torch.randn(2, 3 * UNITS, generator=torch.Generator().manual_seed(0))
    positive = dist.constraints.positive
    return {
        "mean": pyro.param("mean", start[0]),
        "features": pyro.param("features", start[1]),
        "amplitude": pyro.param("amplitude", torch.tensor(1.0), constraint=positive),
        "noise": pyro.param("noise", torch.tensor(0.2), constraint=positive),
    }


few, unbridled = tasks[:8], pacoh.MetaModel(no_hyper_prior, gp_prior, gp_likelihood)
on_few = {
    "with the hyper-prior": pacoh.fit(gp, few, "map", **settings),
    "without it": pacoh.fit(unbridled, few, "map", **settings),
}
rows = {}
for axes, (name, fit) in zip(two_panels(), on_few.items(), strict=True):
    show(fit.adapt(*context), name, axes)
    scores = fit.evaluate(new_tasks)
    seen = fit.evidence(few).log_evidence.mean() / 5
    rows[name] = {"ln Z a point, seen": seen, "log density, new": scores.log_density}
    rows[name]["coverage, new"] = scores.coverage
plt.show()
overfitting = pd.DataFrame(rows).T
print(overfitting.round(2))

# %% [markdown]
# This is *meta-overfitting*. The free prior explains its eight tasks better, by taking their
# accidents for laws. On new tasks its 90% intervals hold few points. Eight tasks are too few
# for the other fit too, but it fails far more gently. The hyper-prior is the term
# $\mathrm{KL}(\mathcal{Q} \Vert \mathcal{P})$ of the bound, and this is what it is there for.

# %% tags=["check"]
held, free = overfitting.to_numpy()
assert free[0] > held[0]
assert free[1] < held[1] - 1
assert free[2] < 0.3 < 0.6 < held[2] < 0.9

# %% [markdown]
# ## PACOH-NN
#
# Now a task's hypothesis is itself a network, with weights $w$. The prior over them is a Gaussian
# whose means and spreads are learned:
#
# $$w \sim N(\mu, \mathrm{diag}(s^2)), \qquad \phi = (\mu, \ln s).$$


# %%
def nn_hyper_prior():
    loc = standard_normal("loc", 3 * UNITS)
    scale = pyro.sample("scale", dist.LogNormal(-3.0, 0.7).expand([3 * UNITS]).to_event(1))
    return loc, scale, pyro.sample("noise", dist.LogNormal(-1.5, 0.5))


def nn_prior(phi):
    loc, scale, noise = phi
    return pyro.sample("w", dist.Normal(loc, scale).to_event(1)), noise


def nn_likelihood(h, x, y=None):
    w, noise = h
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Normal(5 + network(w, x), noise), obs=y)


# %% [markdown]
# This evidence has no formula. PACOH-NN estimates it from $L$ draws of the prior,
#
# $$\ln \tilde Z_i = \ln \frac{1}{L} \sum_{l=1}^L \exp(-\beta \hat L(w_l, S_i)).$$
#
# The estimate is too low on average, the more so the more a task's points say. Five points say
# little, so it will do here.

# %% PACOH-NN's forecast of the same task
nn = pacoh.MetaModel(nn_hyper_prior, nn_prior, nn_likelihood)
objective = pacoh.PACOH(pacoh.PriorSampling(32))
fits["PACOH-NN"] = pacoh.fit(nn, tasks, pacoh.SVGD(3), objective=objective, **settings)

left, right = two_panels()
show(fits["PACOH-NN"].adapt(), "the learned prior", left)
show(fits["PACOH-NN"].adapt(*context), "after three points", right)
plt.show()

# %% [markdown]
# It has found the wave too, though a flatter one than PACOH-GP did.
#
# ## Change a ready model
#
# You need not write these two yourself: `pacoh.GP()` and `pacoh.BNN()` are sturdier versions, and
# `pacoh.Linear()` is lesson 2's model. Each is the same three Pyro functions, so a subclass can
# change one. Suppose that we do know the wave's frequency. We add it to `Linear`: two more shared
# sites, and a term in each task's function.


# %%
class LineAndWave(pacoh.Linear):
    def hyper_prior(self):
        return super().hyper_prior() | {"wave": standard_normal("wave", 2)}

    def prior(self, phi, x, *args, **kwargs):
        line = super().prior(phi, x, *args, **kwargs)
        angle = 1.5 * x[:, 0]
        return line._replace(f=line.f + phi["wave"][0] * angle.sin() + phi["wave"][1] * angle.cos())


units = pacoh.Scaling.learn(tasks, x=False)  # a ready model would standardise x too
fits["Linear"] = pacoh.fit(pacoh.Linear(), tasks, seed=0)
fits["LineAndWave"] = pacoh.fit(LineAndWave(), tasks, scaling=units, seed=0)

scores = pd.DataFrame({name: dict(fit.evaluate(new_tasks)) for name, fit in fits.items()}).T
print(scores[["rmse", "log_density", "coverage"]].round(2))

# %% [markdown]
# The two networks, which were told nothing, go much of the way from a line to the model that was
# told the frequency. If you know the shape, write it down; if not, the prior can learn it.
# [Lesson 6](06_pacmaml.md) turns to new tasks that are much smaller than the past ones.

# %% tags=["check"]
rmse = scores["rmse"]
assert rmse.idxmin() == "LineAndWave"
assert rmse[["PACOH-GP", "PACOH-NN"]].max() < (rmse["Linear"] + rmse["LineAndWave"]) / 2

# %% [markdown]
# ## Exercises
#
# 1. Repeat the comparison with and without the hyper-prior on 3, 20 and 100 tasks. When does it
#    stop mattering?
# 2. Fit PACOH-GP with `lam="n"`, as in the papers. What happens to the wave?
# 3. Fit PACOH-NN to `world.tasks(n=20, m=50)`, and look at `fit.evidence(tasks).sample_size`. Then
#    try `pacoh.ImportanceSampling()` as the estimator.
# 4. Let `LineAndWave` learn the frequency. Why should you then fit with `chains=4`?
#
# ## References
#
# - J. Rothfuss, V. Fortuin, M. Josifoski and A. Krause (2021), [PACOH: Bayes-Optimal Meta-Learning
#   with PAC-Guarantees](https://arxiv.org/abs/2002.05551), ICML.
# - K. Flöge (2023), *Meta-Learning: A PAC-Bayesian Perspective*, sections 3.2 and 3.3: the two
#   algorithms. `pacoh.GP.essay()` and `pacoh.BNN.essay()` have the sizes used there.
