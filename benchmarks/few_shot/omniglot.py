"""`BNN()` on Omniglot, 5-way within unseen alphabets.

python -m benchmarks.few_shot.omniglot                # tasks from all background characters
python -m benchmarks.few_shot.omniglot --one-task     # the published protocol: one task an alphabet
"""

import argparse
import time

import numpy as np
import torch

import pyro_pacoh as pacoh
from pyro_pacoh.datasets import omniglot

WAYS, SHOTS, QUERIES = 5, (2, 5), 10


def alphabets(validation):
    """The characters to learn from and those to score, as keywords of `few_shot_tasks`."""
    parts = [omniglot("background")]
    if validation:
        held_out = np.unique(parts[0].alphabets, return_inverse=True)[1] % 6 == 0
        parts = [[column[rows] for column in parts[0]] for rows in (~held_out, held_out)]
    else:
        parts.append(omniglot("evaluation"))
    return [dict(zip(("x", "labels", "groups"), part, strict=True)) for part in parts]


def one_task_each(characters, shots):
    """One fixed task for each alphabet: five of its characters, `shots` drawings of each."""
    pairs = []
    for seed, name in enumerate(np.unique(characters["groups"])):
        own = {key: column[characters["groups"] == name] for key, column in characters.items()}
        task = pacoh.few_shot_tasks(**own, ways=WAYS, shots=shots, count=1, seed=seed)
        pairs.append(task)
    x, y = (torch.cat([getattr(task[0], part) for task in pairs]) for part in "xy")
    return pacoh.Tasks.from_flat(x, y, [WAYS * shots] * len(pairs), pairs[0].schema)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--one-task", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--chains", type=int, default=1)
    parser.add_argument("--channels", type=int, nargs="+", default=pacoh.ConvNet().channels)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--powers", type=float, nargs="+", default=[], help="of HeadMode, to add")
    parser.add_argument("--mode-only", action="store_true", help="skip the full posterior")
    parser.add_argument("--validation", action="store_true", help="score 5 background alphabets")
    parser.add_argument("--save", help="a file for the prior")
    parser.add_argument("--load", help="score this prior, in place of a fit")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train, test = alphabets(arguments.validation)

    if arguments.load:
        posterior = pacoh.load(arguments.load)
    else:
        if arguments.one_task:
            tasks, steps = one_task_each(train, shots=5), arguments.steps or 300
        else:
            tasks = pacoh.few_shot_tasks(**train, ways=WAYS, shots=4, count=20_000)
            steps = arguments.steps
        model, start = pacoh.BNN(pacoh.ConvNet(tuple(arguments.channels))), time.process_time()
        posterior = pacoh.fit(
            model, tasks, steps=steps, chains=arguments.chains, seed=0, progress=False
        )
        print(f"fit: {time.process_time() - start:.0f} CPU seconds", flush=True)
    if arguments.save:
        posterior.save(arguments.save)

    for shots in SHOTS if arguments.episodes else ():
        episodes = pacoh.few_shot_episodes(
            **test, ways=WAYS, shots=shots, queries=QUERIES, count=arguments.episodes
        )
        full = () if arguments.mode_only else (pacoh.LastLayer(),)
        for method in (
            posterior.leading_fit.adaptation(None),
            *map(pacoh.HeadMode, arguments.powers),
            *full,
        ):
            scores = posterior.evaluate(episodes, method=method)
            print(
                f"{shots} shots, {method}: accuracy {scores.accuracy:.3f} ± "
                f"{scores.standard_errors['accuracy']:.3f}, calibration error "
                f"{scores.pooled_calibration_error:.3f} pooled and {scores.calibration_error:.3f} "
                f"a task, log probability {scores.log_density:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
