"""Each baseline on Cauchy after a small tuning, and F-PACOH far from its data.

python -m benchmarks.baselines                 # all of it; docs/baselines.md has the results
python -m benchmarks.baselines MLAP --seeds 1
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import pyro_pacoh as pacoh
from benchmarks import problems
from pyro_pacoh import baselines

_VALIDATION_EPISODES = 30
_SQUARED_ERROR = pacoh.likelihoods.Gaussian(noise=0.4, spread=0)
_PLAIN = pacoh.MLP(waves=0, skip=False)
# The papers' kind of network, all of whose weights adapt, and the library's default one.
NETWORKS = {"plain": pacoh.BNN(_PLAIN, adapt="all", varying_noise=False), "default": pacoh.BNN()}

# Each baseline's published RMSE, and at most four candidates, as options of `fit`.
BASELINES = {
    "vanilla GP": (0.275, {"default": {"model": baselines.vanilla_gp()}}),
    "vanilla BNN": (
        0.327,
        {
            f"scale {scale}, noise {noise}": {"model": baselines.vanilla_bnn(scale, noise)}
            for scale, noise in [(1.0, 0.1), (1.0, 0.3)]
        },
    ),
    "MLL-GP": (
        0.216,
        {
            f"{steps} steps": {"model": baselines.MLL(), "steps": steps}
            for steps in (200, 500, 1500)
        },
    ),
    "MLAP": (
        0.219,
        {
            f"{name} network": {"model": baselines.MLAP(network, steps=100), "steps": 600}
            for name, network in NETWORKS.items()
        },
    ),
    "MAML": (
        0.219,
        {
            f"{name} network, rate {rate}": {
                "model": replace(network, likelihood=_SQUARED_ERROR, varying_noise=False),
                "objective": pacoh.MAML(pacoh.Descent(3, rate), disjoint=True),
                "steps": 300,
            }
            for name, network in NETWORKS.items()
            for rate in (0.3, 1.0)
        },
    ),
    "BMAML": (
        0.225,
        {
            f"{name} network": {
                "model": baselines.BMAML(network, descent=pacoh.Descent(2, 2.0)),
                "steps": 200,
            }
            for name, network in NETWORKS.items()
        },
    ),
    "neural process": (
        0.224,
        {
            f"{steps} steps, latent {latent}": {
                "model": baselines.NeuralProcess(latent),
                "steps": steps,
            }
            for steps in (500, 1500)
            for latent in (4, 16)
        },
    ),
    "F-PACOH": (
        None,
        {
            f"strength {strength}": {"model": pacoh.FPACOH(strength=strength)}
            for strength in (0.1, 1.0, 3.0)
        },
    ),
}


def score(options, train, episodes, seed):
    """The scores of one fit, and the seconds that fitting and scoring took."""
    start = time.process_time()
    posterior = pacoh.fit(tasks=train, seed=seed, progress=False, **options)
    fitted = time.process_time()
    return posterior.evaluate(episodes), fitted - start, time.process_time() - fitted


def tuned(candidates):
    """The name of the candidate with the least RMSE on validation tasks."""
    if len(candidates) == 1:
        return next(iter(candidates))
    (trial,) = problems.trials("Cauchy", seeds=1, validation=True)
    episodes = pacoh.Episodes(*(part[:_VALIDATION_EPISODES] for part in trial.episodes))
    errors = {}
    for name, options in candidates.items():
        scores, *seconds = score(options, trial.train, episodes, 0)
        errors[name] = scores.rmse
        print(f"    {name:<34} validation RMSE {scores.rmse:.3f}  {sum(seconds):.1f} s", flush=True)
    return min(errors, key=errors.get)


def cauchy(name, seeds):
    """Tune one baseline, and print its row."""
    published, candidates = BASELINES[name]
    best = tuned(candidates)
    trials = enumerate(problems.trials("Cauchy", seeds))
    scores, *seconds = zip(
        *(score(candidates[best], *t[:2], seed) for seed, t in trials), strict=True
    )
    mean = pd.concat(each.per_task for each in scores).mean()
    ratio = f"{mean['rmse'] / published:.2f} × published" if published else ""
    print(
        f"{name:<15} RMSE {mean['rmse']:.3f} {ratio}  calibration error "
        f"{mean.get('calibration_error', np.nan):.3f}  fit {np.median(seconds[0]):.1f} s  "
        f"100 new tasks {np.median(seconds[1]):.1f} s  ({best})",
        flush=True,
    )


def far_from_the_data(seeds):
    """Train on Sinusoid's points with |x| < 2.5, and predict those beyond from a context within."""
    world = pacoh.datasets.Sinusoid()
    models = {
        "GP": pacoh.GP(),
        "GP.essay": pacoh.GP.essay(),
        "MLL-GP": baselines.MLL(),
        "F-PACOH": pacoh.FPACOH(domain=(-5, 5)),
    }

    def region(tasks, inside):
        return tasks.select_points((tasks.x[:, 0].abs() < 2.5).numpy() == inside)

    for name, model in models.items():
        rows = []
        for seed in range(seeds):
            train = region(world.tasks(20, 16, seed), True)
            posterior = pacoh.fit(model, train, "map", seed=seed, progress=False)
            context, query = world.episodes(context_size=10, query_size=40, seed=seed)
            parts = (pacoh.Episodes(region(context, True), region(query, each)) for each in (1, 0))
            scores = [posterior.evaluate(part) for part in parts]
            rows.append(
                [s[key] for s in scores for key in ("rmse", "pooled_coverage", "log_density")]
            )
        text = (
            "inside: RMSE {:.2f} coverage {:.2f} log density {:.2f}  outside: {:.2f} {:.2f} {:.2f}"
        )
        print(f"{name:<15}", text.format(*np.mean(rows, 0)), flush=True)


def main():
    known = [*BASELINES, "far"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no baseline {min(unknown)!r}")
    torch.set_num_threads(1)
    for name in options.names or known:
        if name == "far":
            far_from_the_data(options.seeds)
        else:
            cauchy(name, options.seeds)


if __name__ == "__main__":
    main()
