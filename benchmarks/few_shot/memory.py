"""Peak tensor memory of a fit, against the encoder layers that adapt and the inner steps.

python -m benchmarks.few_shot.memory [--encoder google-bert/bert-base-uncased --layers 0 1 3 6]
"""

import argparse
import time

import numpy as np
import pandas as pd
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

import pyro_pacoh as pacoh
from pyro_pacoh import SGLD, Descent, Optimised
from pyro_pacoh.baselines import BMAML


def peak_megabytes(run):
    """The most that torch's allocator held at once, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        run()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events]).max() / 2**20


def learners(model, steps, particles):
    """PACMAML has one sample, as in the paper. The rates are so low that no step is retried."""
    descent, sampler = Descent(steps, 0.01), Optimised(SGLD(particles=1), steps, 0.01)
    return {
        "MAML": (model, {"objective": pacoh.MAML(descent)}),
        "BMAML": (BMAML(model, particles, descent, disjoint=False), {}),
        "PACMAML": (model, {"objective": pacoh.PACMAML(sampler)}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 1, 3], help="that adapt")
    parser.add_argument("--steps", type=int, nargs="+", default=[6, 1], help="the first is usual")
    parser.add_argument("--particles", type=int, default=2, help="of BMAML")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--size", type=int, default=16, help="texts a task; half are the subset")
    options = parser.parse_args()

    depth = AutoConfig.from_pretrained(options.encoder).num_hidden_layers
    texts, table = pacoh.datasets.glue("sst2").head(4 * options.size), {}
    cases = [(layers, options.steps[0]) for layers in options.layers]
    for layers, steps in cases + [(options.layers[-1], steps) for steps in options.steps[1:]]:
        encoder = pacoh.TextEncoder(
            options.encoder, frozen=depth - layers, max_tokens=options.tokens
        )
        x = encoder.features(texts.text)
        task = pacoh.few_shot_tasks(x, texts.label, ways=2, shots=options.size // 2, count=1)
        found = learners(pacoh.TextClassifier(encoder), steps, options.particles)
        for name, (model, settings) in found.items():

            def one_step(model=model, task=task, settings=settings):
                pacoh.fit(model, task, "map", steps=1, seed=0, progress=False, **settings)

            start = time.process_time()
            table.setdefault(name, {})[layers, steps] = peak = peak_megabytes(one_step)
            seconds = time.process_time() - start
            print(
                f"{layers} layers, {steps} steps, {name}: {peak:.0f} MB, {seconds:.0f} s",
                flush=True,
            )
    print(pd.DataFrame(table).rename_axis(["layers", "steps"]).sort_index().round())


if __name__ == "__main__":
    main()
