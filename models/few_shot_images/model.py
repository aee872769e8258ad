"""Images: five characters of an unseen alphabet, from a few drawings of each."""

import matplotlib.pyplot as plt
import pandas as pd

import pyro_pacoh as pacoh

model = pacoh.BNN(pacoh.ConvNet((32, 32, 32, 32)), adapt="head")  # adapt="all" for plain MAML
anil = pacoh.MAML(pacoh.Descent(steps=5), disjoint=True)


def read_tasks():
    images, labels, alphabets = pacoh.datasets.omniglot("background")
    return pacoh.few_shot_tasks(images, labels, groups=alphabets, ways=5, shots=8, count=1000)


def read_episodes(count):
    images, labels, alphabets = pacoh.datasets.omniglot("evaluation")
    return pacoh.few_shot_episodes(
        images, labels, groups=alphabets, ways=5, shots=5, queries=5, count=count, seed=1
    )


def run(steps=300, test_tasks=100):
    tasks, episodes = read_tasks(), read_episodes(test_tasks)
    fits = {
        "PACOH-NN": pacoh.fit(model, tasks, steps=steps, seed=0),
        "ANIL": pacoh.fit(model, tasks, objective=anil, context_size=25, steps=steps, seed=0),
    }
    table = pd.DataFrame({name: dict(fit.evaluate(episodes)) for name, fit in fits.items()})
    print(table.round(3))

    pacoh.plots.learning_curve(fits, episodes, sizes=[5, 10, 25])
    return table


if __name__ == "__main__":
    run()
    plt.show()
