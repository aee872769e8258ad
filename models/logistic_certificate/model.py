"""A guarantee: at most how often will a classifier err on a task that nobody has seen?"""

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


def read_tasks(count=64):
    return pacoh.datasets.Logistic().tasks(count)


def run(counts=(64, 256, 1024), steps=150):
    episodes = pacoh.datasets.Logistic().episodes(500, context_size=4, query_size=20)
    loss, rows = pacoh.bounds.zero_one(), {}
    for n in counts:
        # A certificate on the training tasks needs the hyper-posterior's density, which VI has.
        posterior = pacoh.fit(model, read_tasks(n), "vi", steps=steps, seed=0)
        certificate = posterior.certify(loss=loss, context_size=4, delta=0.1, seed=0)
        rows[n] = {
            "papers' bound": posterior.bound(loss=loss, delta=0.1, seed=0).bound,
            "certificate": certificate.bound,
            "error on new tasks": 1 - posterior.evaluate(episodes).accuracy,
        }
    table = pd.DataFrame(rows).T.rename_axis("training tasks")
    print(table.round(3), certificate.sentence, sep="\n\n")

    _, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    table.plot(marker="o", logx=True, ylim=0, ylabel="error rate", ax=axes)
    return posterior, table


if __name__ == "__main__":
    run()
    plt.show()
