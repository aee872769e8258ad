"""Irregular time series: a patient's second day in intensive care, from the first."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_pacoh as pacoh
from pyro_pacoh import kernels, means

# Clinical values drift and jump, so the kernel is the rough one of an Ornstein-Uhlenbeck process.
model = pacoh.GP(means.Linear(), kernels.Matern(0.5) + kernels.Constant(), log_noise=None)


def run(variables=("GCS", "HCT"), steps=None):
    scores = {}
    _, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for variable, axes in zip(variables, panels, strict=False):
        train, _, test = pacoh.datasets.physionet(variable)
        posterior = pacoh.fit(model, train, steps=steps, seed=0)
        pacoh.plots.prediction(posterior.adapt(*test.context[0]), ax=axes).get_legend().remove()
        axes.plot(*test.query[0], "x", color="black")

        errors = [(q.y - c.y[-1]).square().mean().sqrt() for c, q in zip(*test, strict=True)]
        scores[f"{variable}, repeat the last value"] = {"rmse": np.mean(errors)}
        scores[f"{variable}, this model"] = dict(posterior.evaluate(test))
    return pd.DataFrame(scores).T


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
