"""A Gaussian process for irregular series: a patient's second day in intensive care."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist

import pyro_pacoh as pacoh


def hyper_prior():
    return {
        "mean": pyro.sample("mean", dist.Normal(30.0, 10.0)),
        "spread": pyro.sample("spread", dist.LogNormal(1.0, 1.0)),
        "amplitude": pyro.sample("amplitude", dist.LogNormal(1.0, 1.0)),
        "timescale": pyro.sample("timescale", dist.LogNormal(2.5, 1.0)),
        "noise": pyro.sample("noise", dist.LogNormal(0.0, 1.0)),
    }


def prior(phi, x):
    """A patient's own level, plus an Ornstein-Uhlenbeck process: values drift and jump."""
    decay = (-(x - x.T).abs() / phi["timescale"]).exp()
    kernel = phi["spread"] ** 2 + phi["amplitude"] ** 2 * decay
    return pyro.sample("f", dist.MultivariateNormal(phi["mean"].expand(len(x)), kernel)), phi


def likelihood(patient, x, y=None):
    f, phi = patient
    with pyro.plate("hours", len(x)):
        return pyro.sample("haematocrit", dist.Normal(f, phi["noise"]), obs=y)


model = pacoh.MetaModel(hyper_prior, prior, likelihood)


def read_tasks():
    return pacoh.datasets.physionet("HCT")[0]


def run(**options):
    training, _, test = pacoh.datasets.physionet("HCT")
    posterior = pacoh.fit(model, training, seed=0, **options)
    print(posterior.summary().round(2), posterior.evaluate(test), sep="\n\n")
    errors = [(q.y - c.y[-1]).square().mean().sqrt() for c, q in zip(*test, strict=True)]
    print(f"\nRepeating the last value has an RMSE of {np.mean(errors):.2f}.")

    axes = pacoh.plots.prediction(posterior.adapt(*test.context[0]))
    axes.plot(*test.query[0], "x", color="black")
    return posterior


if __name__ == "__main__":
    run()
    plt.show()
