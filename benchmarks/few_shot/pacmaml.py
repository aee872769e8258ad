"""PACMAML against MAML on Omniglot at equal processor time, and what its lead is due to.

python -m benchmarks.few_shot.pacmaml [--seeds 0 1 2] [--factor 5]
python -m benchmarks.few_shot.pacmaml --ablation --seeds 0

Finished runs are kept. The ablation scores validation classes, on which the settings were chosen.
"""

import argparse
import time

import pandas as pd

import pyro_pacoh as pacoh
from benchmarks.few_shot.images import NETWORK, POINTS_A_STEP, WAYS, classes, episodes
from benchmarks.few_shot.study import mean_and_error
from benchmarks.papers.runs import kept
from pyro_pacoh import MAML, PACMAML, Descent, HeadMode

MODE = Descent(3, proximal=True)
OBJECTIVES = {
    "MAML": MAML(Descent(3, 10.0), disjoint=True),
    "PACMAML": PACMAML(),
    "first order": PACMAML(MODE),
    "exact gradient": PACMAML(HeadMode(1)),
    "power 64": PACMAML(HeadMode(64)),
}
# So many steps take both methods about the same time.
STEPS = {"MAML": {10: 700, 40: 850, 80: 900}, "PACMAML": {10: 850, 40: 800, 80: 800}}
DIGITS = {"accuracy": 1, "calibration_error": 3, "log_probability": 3, "seconds": 0}


@kept
def omniglot(part, name, size, seed, steps):
    tasks = pacoh.few_shot_tasks(
        **classes("omniglot", "train"),
        ways=WAYS,
        shots=size // WAYS,
        count=NETWORK.points // size,
        seed=seed,
    )
    start = time.process_time()
    posterior = pacoh.fit(
        NETWORK.model,
        tasks,
        "map",
        objective=OBJECTIVES[name],
        context_size=WAYS,
        steps=steps,
        batch_size=POINTS_A_STEP // size,
        learning_rate=NETWORK.learning_rate,
        seed=seed,
        progress=False,
    )
    seconds, scores = time.process_time() - start, posterior.evaluate(episodes("omniglot", part))
    return {
        "accuracy": 100 * scores.accuracy,
        "calibration_error": scores.pooled_calibration_error,
        "log_probability": scores.log_density,
        "seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--factor", type=int, default=1, help="multiplies the steps")
    parser.add_argument("--ablation", action="store_true")
    options = parser.parse_args()
    cases = [("test", name, m, STEPS[name][m]) for m in STEPS["MAML"] for name in STEPS]
    if options.ablation:
        cases = [("val", name, 40, 400) for name in OBJECTIVES]
    table = {}
    for part, name, size, steps in cases:
        runs = [omniglot(part, name, size, seed, options.factor * steps) for seed in options.seeds]
        table[size, name] = {
            key: mean_and_error([run[key] for run in runs], digits)
            for key, digits in DIGITS.items()
        }
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main()
