"""F-PACOH against PACOH where the training tasks had no points.

python -m benchmarks.far_from_data
"""

import numpy as np
import torch

import pyro_pacoh as pacoh

SINUSOID = pacoh.datasets.Sinusoid()
MODELS = {
    "GP": pacoh.GP(),
    "GP.essay": pacoh.GP.essay(1),
    "MLL-GP": pacoh.baselines.MLL(),
    "F-PACOH": pacoh.FPACOH(domain=(-5, 5)),
}


def region(tasks, inside):
    return tasks.select_points((tasks.x[:, 0].abs() < 2.5).numpy() == inside)


def measure(model, seed):
    """Train on the points with |x| < 2.5. From a context there, score inside and then outside."""
    train = region(SINUSOID.tasks(20, 16, seed), True)
    posterior = pacoh.fit(model, train, "map", seed=seed, progress=False)
    context, query = SINUSOID.episodes(context_size=10, query_size=40, seed=seed)
    parts = (pacoh.Episodes(region(context, True), region(query, each)) for each in (True, False))
    scores = map(posterior.evaluate, parts)
    return [each[key] for each in scores for key in ("rmse", "pooled_coverage", "log_density")]


if __name__ == "__main__":
    torch.set_num_threads(1)
    text = "inside: RMSE {:.2f} coverage {:.2f} log density {:.2f}  outside: {:.2f} {:.2f} {:.2f}"
    for name, model in MODELS.items():
        means = np.mean([measure(model, seed) for seed in range(3)], 0)
        print(f"{name:<15}", text.format(*means), flush=True)
