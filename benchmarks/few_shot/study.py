"""What the few-shot studies share: Ding et al.'s five methods, and fits that can be taken up again.

Results are kept in build/papers and fits in build/few_shot, so a study runs only what is missing.
"""

import hashlib
import math
from pathlib import Path

import numpy as np

import pyro_pacoh as pacoh
from pyro_pacoh import Descent
from pyro_pacoh.baselines import BMAML

METHODS = ("FOMAML", "MAML", "BMAML", "PACOH", "PACMAML-1", "PACMAML")  # "-1" is first-order
FITS = Path(__file__).parents[2] / "build" / "few_shot"


def learner(method, model, sizes, steps, rate, power=1, particles=3):
    """The arguments of `fit`, and the adaptation: on a new task each does as it did in training.

    `sizes` are m′ and m. The first-order methods have the likelihood to this `power`.
    """
    descent, mode = Descent(steps, rate), Descent(steps, rate, proximal=True)
    subsets, (alpha, beta) = {"model": model, "context_size": sizes[0]}, (power * m for m in sizes)
    return {
        "FOMAML": (subsets | {"objective": pacoh.FOMAML(descent)}, None),
        "MAML": (subsets | {"objective": pacoh.MAML(descent)}, None),
        "BMAML": (subsets | {"model": BMAML(model, particles, descent)}, None),
        "PACOH": ({"model": model, "objective": pacoh.FirstOrderPACOH(mode), "beta": beta}, mode),
        "PACMAML": (subsets | {"objective": "pacmaml"}, None),
        "PACMAML-1": (
            subsets | {"objective": pacoh.PACMAML(mode, alpha=alpha), "beta": beta},
            mode,
        ),
    }[method]


def fitted(name, tasks, **options):
    """The fit, which goes on from its checkpoint if there is one."""
    key = hashlib.sha256(f"{name}{tasks}{options}".encode()).hexdigest()
    path = FITS / f"{key[:24]}.pacoh"
    FITS.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return pacoh.fit(tasks=tasks, checkpoint=path, progress=False, **options)
    return pacoh.load(path, model=options["model"]).resume(tasks, checkpoint=path, progress=False)


def mean_and_error(values, digits=1):
    """The mean, with its standard error if there is more than one value."""
    values = np.asarray(values)
    text = f"{values.mean():.{digits}f}"
    if len(values) == 1:
        return text
    return f"{text} ± {values.std(ddof=1) / math.sqrt(len(values)):.{digits}f}"
