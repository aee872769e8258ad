"""ANIL: MAML in which only the last layer adapts, on photographs of unseen classes."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import pyro_pacoh as pacoh

model = pacoh.BNN(pacoh.ConvNet((32, 32, 32, 32)), adapt="head")  # adapt="all" is plain MAML
anil = pacoh.MAML(pacoh.Descent(steps=5), disjoint=True)


def run(steps=500, test_tasks=100):
    tasks = pacoh.few_shot_tasks(*pacoh.datasets.cifar_fs("train"), ways=5, shots=8, count=2000)
    episodes = pacoh.few_shot_episodes(
        *pacoh.datasets.cifar_fs("test"), ways=5, shots=5, queries=5, count=test_tasks, seed=1
    )
    options = {"objective": anil, "context_size": 25, "steps": steps, "seed": 0}
    fits = {
        "untrained features": pacoh.fit(model, tasks, stop_after=1, **options),
        "ANIL": pacoh.fit(model, tasks, **options),
    }
    pacoh.plots.learning_curve(fits, episodes, sizes=[5, 10, 25])
    return pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()}).T


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
