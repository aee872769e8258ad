"""Ding et al.'s ANIL table: 5-way 1-shot accuracy, against the size of the training tasks.

python -m benchmarks.few_shot_images [--mini-imagenet FOLDER] [--channels 32 32 32 32 --steps 60000]
"""

import argparse
import time
from functools import partial

import pandas as pd

import pyro_pacoh as pacoh
from pyro_pacoh import SGLD, Descent, Optimised
from pyro_pacoh.baselines import BMAML

WAYS = 5


def learners(network, options):
    """Each has 6 inner steps on the head, and adapts to a new task as it did in training."""
    descent = Descent(6, options.inner_rate)
    sampler = Optimised(SGLD(temperature=options.temperature), 6, options.sampler_rate)
    subsets = {"context_size": WAYS}
    return {
        "FOMAML": (network, subsets | {"objective": pacoh.FOMAML(descent)}, None),
        "MAML": (network, subsets | {"objective": pacoh.MAML(descent)}, None),
        "BMAML": (BMAML(network, 3, descent), subsets, None),
        "PACOH": (network, {"objective": pacoh.FirstOrderPACOH(sampler)}, sampler),
        "PACMAML": (network, subsets | {"objective": pacoh.PACMAML(sampler)}, sampler),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mini-imagenet", metavar="FOLDER", help="in place of CIFAR-FS")
    parser.add_argument("--part", choices=["val", "test"], default="test")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 20, 40, 80])
    parser.add_argument("--only", nargs="+", help="some of the learners")
    parser.add_argument("--channels", type=int, nargs="+", default=[8, 16, 32, 32])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=0.04)
    parser.add_argument("--inner-rate", type=float, default=1.0)
    parser.add_argument("--sampler-rate", type=float, default=0.2)
    parser.add_argument("--temperature", type=float, default=0.01)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    read = pacoh.datasets.cifar_fs
    if options.mini_imagenet:
        read = partial(pacoh.datasets.mini_imagenet, folder=options.mini_imagenet)
    train = read("train")
    test = pacoh.few_shot_episodes(
        *read(options.part), ways=WAYS, shots=1, queries=4, count=options.episodes
    )
    network, table = pacoh.BNN(pacoh.ConvNet(tuple(options.channels)), adapt="head"), {}
    for size in options.sizes:
        count = min(options.steps * options.batch_size, 20_000)
        tasks = pacoh.few_shot_tasks(*train, ways=WAYS, shots=size // WAYS, count=count)
        for name, (model, settings, adaptation) in learners(network, options).items():
            if options.only and name not in options.only:
                continue
            start = time.process_time()
            posterior = pacoh.fit(
                model,
                tasks,
                "map",
                steps=options.steps,
                batch_size=options.batch_size,
                learning_rate=options.learning_rate,
                seed=options.seed,
                device=options.device,
                progress=False,
                **settings,
            )
            seconds = time.process_time() - start
            scores = posterior.evaluate(test, method=adaptation)
            cell = f"{100 * scores.accuracy:.1f} ± {100 * scores.standard_errors['accuracy']:.1f}"
            table.setdefault(name, {})[size] = cell
            print(f"m = {size}, {name}: {cell}, {seconds:.0f} s", flush=True)
    print(pd.DataFrame(table))


if __name__ == "__main__":
    main()
