"""Four learners side by side, on waves that must be predicted beyond the training inputs."""

import matplotlib.pyplot as plt
import pandas as pd

import pyro_pacoh as pacoh

ENVIRONMENT = pacoh.datasets.NoisySinusoids()
model = pacoh.BNN()


def read_tasks():
    return ENVIRONMENT.tasks()


def run(environment=ENVIRONMENT, test_tasks=30, steps=300):
    tasks, episodes = environment.tasks(), environment.episodes(test_tasks, query_size=50)
    fits = {
        "vanilla BNN": pacoh.fit(pacoh.baselines.vanilla_bnn(), tasks, seed=0),
        "MAML": pacoh.fit(model, tasks, objective="maml", context_size=3, steps=steps, seed=0),
        "PACOH-GP": pacoh.fit(pacoh.GP(), tasks, steps=steps, seed=0),
        "PACOH-NN": pacoh.fit(model, tasks, steps=steps, seed=0),
    }
    table = pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()})
    print(table.round(2))

    tallest = max(range(test_tasks), key=lambda i: episodes.query[i].y.std())
    context, query = episodes.context[tallest], episodes.query[[tallest]]
    _, panels = plt.subplots(2, 2, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
    for axes, (name, posterior) in zip(panels.flat, fits.items(), strict=True):
        pacoh.plots.prediction(posterior.adapt(*context), query, ax=axes).get_legend().remove()
        axes.plot(query.x, query.y, ".", color="grey", markersize=3)
        axes.set_title(name)
    return table


if __name__ == "__main__":
    run()
    plt.show()
