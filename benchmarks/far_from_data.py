"""Intervals where the training tasks had no points.

python -m benchmarks.far_from_data           # each model on Sinusoid
python -m benchmarks.far_from_data shapes    # `GP()` and `BNN()` on curves of seven shapes
"""

import sys

import numpy as np
import torch

import pyro_pacoh as pacoh

SINUSOID = pacoh.datasets.Sinusoid()
MODELS = {
    "GP": pacoh.GP(),
    "BNN": pacoh.BNN(),
    "GP.essay": pacoh.GP.essay(1),
    "MLL-GP": pacoh.baselines.MLL(),
    "F-PACOH": pacoh.FPACOH(domain=(-5, 5)),
}
# A task's curve from its random generator r, and the noise.
SHAPES = {
    "sinusoid": (lambda r, x: r.normal(0.5, 0.2) * x + r.uniform(0.7, 1.3) * np.sin(1.5 * x), 0.1),
    "any phase": (lambda r, x: np.sin(1.2 * x + r.uniform(0, 6.3)), 0.1),
    "level": (lambda r, x: r.normal() + 0 * x, 0.5),
    "line": (lambda r, x: r.normal(1, 0.2) * x + r.normal(0, 0.5), 0.2),
    "parabola": (lambda r, x: r.normal(0.3, 0.05) * x**2 + r.normal(0, 0.5), 0.2),
    "logistic": (lambda r, x: r.normal(3, 0.4) / (1 + np.exp(r.normal(0, 0.45) - 1.5 * x)), 0.1),
    "exponential": (lambda r, x: r.normal(1, 0.15) * np.exp(0.4 * x), 0.1),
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


def on_a_shape(model, curve, noise, seed=0):
    """The coverage and the log density at 2.5 < |x| < 5, after 20 tasks of 8 points within."""
    rng = np.random.default_rng(seed)

    def task(outside):
        far = rng.uniform(2.5, 5, outside) * rng.choice([-1, 1], outside)
        x = np.r_[rng.uniform(-2.5, 2.5, 8), far]
        return x, curve(rng, x) + noise * rng.normal(size=len(x))

    train, new = (pacoh.Tasks.from_arrays([task(m) for _ in range(20)]) for m in (0, 20))
    posterior = pacoh.fit(model, train, seed=seed, progress=False)
    scores = posterior.evaluate(pacoh.Episodes(region(new, True), region(new, False)))
    return f"coverage {scores['pooled_coverage']:.2f} log density {scores['log_density']:6.2f}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["shapes"]:
        for name, shape in SHAPES.items():
            rows = (f"{each} {on_a_shape(MODELS[each], *shape)}" for each in ("GP", "BNN"))
            print(f"{name:<12}", *rows, sep="   ", flush=True)
        sys.exit()
    text = "inside: RMSE {:.2f} coverage {:.2f} log density {:.2f}  outside: {:.2f} {:.2f} {:.2f}"
    for name, model in MODELS.items():
        means = np.mean([measure(model, seed) for seed in range(3)], 0)
        print(f"{name:<15}", text.format(*means), flush=True)
