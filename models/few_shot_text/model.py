"""Text: a prior learned on GLUE, carried to tasks with other labels and four examples of each."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_pacoh as pacoh

SOURCES = ("sst2", "cola", "mrpc", "rte")
TARGETS = ("airline", "disaster", "rating_books")

encoder, model = pacoh.TextEncoder(max_tokens=64), pacoh.TextClassifier()


def features(table):
    return encoder.features(table["text"], table.get("pair"))


def accuracies(fits, target, rows, samples):
    contexts, query = pacoh.datasets.leopard(target)
    query = query.sample(rows, random_state=0)
    x_query, found = features(query), []
    for _, context in contexts.query(f"k == 4 and sample < {samples}").groupby("sample"):
        x, y, scores = features(context), context["label"].to_numpy(), {}
        for name, fit in fits.items():
            adapted = pacoh.TextClassifier.with_classes(fit, y).adapt(x, y)
            scores[name] = np.mean(adapted.predict(x_query).labels == query["label"])
        found.append(scores)
    return pd.DataFrame(found).mean()


def read_tasks(rows=300):
    tables = [pacoh.datasets.glue(name).sample(rows, random_state=0) for name in SOURCES]
    return pacoh.few_shot_tasks(
        np.concatenate([features(table) for table in tables]),
        pd.concat(tables)["label"],
        groups=np.repeat(SOURCES, rows),
        ways=2,
        shots=12,
        count=1000,
    )


def run(steps=200, rows=300, samples=5, targets=TARGETS):
    tasks = read_tasks(rows)
    options = {"objective": "pacmaml", "context_size": 8, "steps": steps, "seed": 0}
    fits = {
        # Stopped at once, the shared map is still the one that it starts as.
        "no meta-learning": pacoh.fit(model, tasks, stop_after=1, **options),
        "PACMAML": pacoh.fit(model, tasks, **options),
    }
    table = pd.DataFrame({name: accuracies(fits, name, rows, samples) for name in targets})
    print(table.round(3))

    _, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    table.T.plot.bar(ax=axes, rot=0, ylabel="accuracy", ylim=(0, 0.8))
    return table


if __name__ == "__main__":
    run()
    plt.show()
