"""Text: a prior learned on GLUE, carried to tasks with other labels and four examples of each."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_pacoh as pacoh

SOURCES = ("sst2", "cola", "mrpc", "rte")
TARGETS = ("airline", "disaster", "rating_books")


def features(encoder, table):
    return encoder.features(table["text"], table.get("pair"))


def accuracies(fits, encoder, target, rows, samples):
    contexts, query = pacoh.datasets.leopard(target)
    query = query.sample(rows, random_state=0)
    x_query, found = features(encoder, query), []
    for _, context in contexts.query(f"k == 4 and sample < {samples}").groupby("sample"):
        x, y, scores = features(encoder, context), context["label"].to_numpy(), {}
        for name, fit in fits.items():
            adapted = pacoh.TextClassifier.with_classes(fit, y).adapt(x, y)
            scores[name] = np.mean(adapted.predict(x_query).labels == query["label"])
        found.append(scores)
    return pd.DataFrame(found).mean()


def run(steps=200, rows=300, samples=5, targets=TARGETS):
    encoder = pacoh.TextEncoder(max_tokens=64)
    tables = [pacoh.datasets.glue(name).sample(rows, random_state=0) for name in SOURCES]
    tasks = pacoh.few_shot_tasks(
        np.concatenate([features(encoder, table) for table in tables]),
        pd.concat(tables)["label"],
        groups=np.repeat(SOURCES, rows),
        ways=2,
        shots=12,
        count=1000,
    )
    options = {"objective": "pacmaml", "context_size": 8, "steps": steps, "seed": 0}
    fits = {
        "no meta-learning": pacoh.fit(pacoh.TextClassifier(), tasks, stop_after=1, **options),
        "PACMAML": pacoh.fit(pacoh.TextClassifier(), tasks, **options),
    }
    table = pd.DataFrame({name: accuracies(fits, encoder, name, rows, samples) for name in targets})
    table.T.plot.bar(rot=0, ylabel="accuracy", figsize=(6.4, 3.2))
    return table


if __name__ == "__main__":
    print(run().round(3).to_string())
    plt.savefig(Path(__file__).with_name("picture.png"), dpi=80)
