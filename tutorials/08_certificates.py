# %% [markdown]
# # 8. Certificates, and what a shift does to them
#
# **Can we promise how often a prediction will be badly wrong, on a task that nobody has seen?**
#
# A predictive interval is only as good as its model. A *certificate* needs no trust in the model.
# It counts the failures on some tasks, and adds a margin for having seen only so many. It does
# assume that later tasks come from the same population.
#
# First settle what a failure is, before looking at any result. Here it is an error above 0.4, on a
# task of which 5 points are known.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_pacoh as pacoh

world = pacoh.datasets.Sinusoid()
train = world.tasks(n=30, m=10)
posterior = pacoh.fit(pacoh.GP(), train, steps=200, seed=0)

promise = {"loss": pacoh.bounds.error_beyond(0.4), "context_size": 5, "delta": 0.05}
fresh = world.tasks(n=500, m=20, seed=1)
certificate = posterior.certify(fresh, **promise)
print(certificate)

# %% [markdown]
# The tasks must be fresh, since a fit flatters the tasks that it has seen. The library checks that.

# %%
try:
    posterior.certify(train, **promise)
except pacoh.PacohError as error:
    print(error)
else:
    raise AssertionError("The training tasks passed as fresh.")

# %% [markdown]
# ## What more tasks buy
#
# We can simulate, so we can also measure the true rate of failure on many further tasks.


# %%
def failure_rate(episodes):
    prediction = posterior.adapt_many(episodes.context).predict(episodes.query)
    return np.mean(abs(prediction.mean - episodes.query.y.numpy()) > 0.4)


truth = failure_rate(world.episodes(2000, context_size=5, query_size=10, seed=2))
bounds = pd.Series({n: posterior.certify(fresh[:n], **promise).bound for n in [20, 50, 150, 500]})

axes = bounds.plot(marker="o", xlim=0, ylim=0, figsize=(7, 3), label="certificate")
axes.axhline(truth, color="grey", linestyle=":", label="true rate")
axes.set(xlabel="fresh tasks", ylabel="rate of failure")
axes.legend(frameon=False)
plt.show()

# %% [markdown]
# **What to notice.** The certificate lies above the truth, and closes in as tasks are added. It is
# tasks that count and not points, since the errors within a task go together.

# %%
assert bounds.is_monotonic_decreasing
assert truth < certificate.bound < truth + 0.04

# %% [markdown]
# ## A shift
#
# Now the world changes: a clock runs late, so that every new task's inputs are off by some delay.
# `check_shift` asks whether a new task's context is unusual among reference tasks, and needs no
# further labels. At its default level it flags 5% of ordinary tasks.

# %%
watchful, rows = posterior.with_reference(fresh), {}
later = world.tasks(n=300, m=20, seed=3)
for delay in [0.0, 0.1, 0.2, 0.3, 0.5, 0.8]:
    episodes = pacoh.Tasks.from_arrays([(x + delay, y) for x, y in later]).split_points(5, seed=0)
    rows[delay] = {
        "rate of failure": failure_rate(episodes),
        "tasks flagged": watchful.check_shift(episodes.context)["shifted"].mean(),
    }
shifts = pd.DataFrame(rows).T.rename_axis("delay")
print(shifts.round(2))

axes = shifts.plot(marker="o", ylim=(0, 1), figsize=(7, 3))
axes.axhline(certificate.bound, color="black", linestyle="--", label="certificate")
axes.legend(frameon=False)
plt.show()

# %% [markdown]
# **What to notice.** With no delay the promise holds. A delay of 0.2, a twentieth of the wave's
# period, already breaks it, and the certificate cannot know. At that delay most single tasks still
# pass the check, but far more than 5% are flagged. So watch the *share* of flagged tasks, and when
# it rises, fit and certify again on recent ones.

# %%
assert shifts.loc[0.0, "rate of failure"] < certificate.bound < shifts.loc[0.2, "rate of failure"]
assert shifts.loc[0.0, "tasks flagged"] < 0.1
assert 0.15 < shifts.loc[0.2, "tasks flagged"] < 0.5

# %% [markdown]
# ## Try
#
# - Certify the intervals instead: `loss=pacoh.bounds.interval_miss(0.9)`.
# - Ask for `delta=0.001`. How much does fifty times less risk cost?
# - With no tasks to spare, a PAC-Bayesian certificate can use the training tasks themselves, and
#   pays KL(𝒬 ‖ 𝒫) for it. The [logistic entry](../models/logistic_certificate/README.md) does so,
#   and [Bounds](../docs/bounds.md) gives the conditions.
