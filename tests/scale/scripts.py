"""What the tests run in other processes: python -m tests.scale.scripts FUNCTION PATH."""

import sys

import torch

import pyro_pacoh as pacoh
from pyro_pacoh.fitting import target_of
from pyro_pacoh.runtime.isolation import isolated
from tests import conjugate

TASKS = conjugate.tasks([3, 40, 5, 6, 7, 8, 2])


def long_fit(path):
    options = {"steps": 300, "batch_size": 3, "seed": 0, "progress": False}
    return pacoh.fit(pacoh.Linear(), TASKS, "vi", checkpoint=path, **options)


def results(distributed):
    """Odd batches give the two processes unequal shares."""
    found = {}
    for method, batch_size in (("svgd", 7), ("vi", 3)):
        options = {"steps": 5, "batch_size": batch_size, "seed": 0, "progress": False}
        posterior = pacoh.fit(pacoh.GP(), TASKS, method, distributed=distributed, **options)
        chain = posterior.chains[0]
        with isolated(0):
            target = target_of(
                posterior.leading_fit, chain.method, (chain.centre, chain.spread), distributed
            )
            found[method] = (posterior.priors, *target.score(target.start(2)))
    return found


def sharded(folder):
    torch.distributed.init_process_group("gloo")
    found = results(distributed=True)
    unseeded = pacoh.fit(conjugate.model(), TASKS, steps=3, progress=False, distributed=True)
    torch.save(found | {"unseeded": unseeded.priors}, f"{folder}/{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]](sys.argv[2])
