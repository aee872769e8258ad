"""Four learners side by side, on waves that must be predicted beyond the training inputs."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import pyro_pacoh as pacoh


def run(steps=300, test_tasks=30):
    environment = pacoh.datasets.NoisySinusoids()
    tasks, episodes = environment.tasks(), environment.episodes(test_tasks, query_size=50)
    options = {"steps": steps, "seed": 0}
    fits = {
        "vanilla BNN": pacoh.fit(pacoh.baselines.vanilla_bnn(), tasks, seed=0),
        "MAML": pacoh.fit(pacoh.BNN(), tasks, objective="maml", context_size=3, **options),
        "PACOH-GP": pacoh.fit(pacoh.GP(), tasks, **options),
        "PACOH-NN": pacoh.fit(pacoh.BNN(), tasks, **options),
    }

    tallest = max(range(test_tasks), key=lambda i: episodes.query[i].y.std())
    context, query = episodes.context[tallest], episodes.query[[tallest]]
    _, panels = plt.subplots(2, 2, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
    for axes, (name, posterior) in zip(panels.flat, fits.items(), strict=True):
        pacoh.plots.prediction(posterior.adapt(*context), query, ax=axes).get_legend().remove()
        axes.plot(query.x, query.y, ".", color="grey", markersize=3)
        axes.set_title(name)

    return pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()}).T


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
