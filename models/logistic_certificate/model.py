"""A guarantee: at most how often will a classifier err on a task that nobody has seen?"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist

import pyro_pacoh as pacoh


def hyper_prior():
    return pyro.sample("center", dist.Normal(0.0, 20.0).expand([2]).to_event(1))


def prior(center):
    return pyro.sample("w", dist.Normal(center, 10.0).to_event(1))


def likelihood(w, x, y=None):
    with pyro.plate("points", len(x)):
        return pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


def run(counts=(64, 256, 1024), steps=150, test_tasks=500):
    environment, loss, rows = pacoh.datasets.Logistic(), pacoh.bounds.zero_one(), {}
    episodes = environment.episodes(test_tasks, context_size=4, query_size=20)
    for n in counts:
        # A certificate on the training tasks needs the density of 𝒬, which VI has.
        posterior = pacoh.fit(model, environment.tasks(n), "vi", steps=steps, seed=0)
        certificate = posterior.certify(loss=loss, context_size=4, delta=0.1, seed=0)
        rows[n] = {
            "papers' bound": posterior.bound(loss=loss, delta=0.1, seed=0).bound,
            "certificate": certificate.bound,
            "error on new tasks": 1 - posterior.evaluate(episodes).accuracy,
            "guessing": 0.5,
        }
    print(certificate.sentence)

    table = pd.DataFrame(rows).T.rename_axis("training tasks")
    table.plot(marker="o", logx=True, ylim=0, ylabel="error rate", figsize=(6.4, 3.8))
    plt.tight_layout()
    return table


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
