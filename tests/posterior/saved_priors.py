"""Small saved priors that between them use every class that a file may name.

`python -m tests.posterior.saved_priors` adds those that the current format version lacks.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyro.infer.autoguide import AutoNormal

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, GP, MLP, Descent, Linear, baselines, kernels, likelihoods, means
from pyro_pacoh.posterior.archive import VERSION
from tests import conjugate

FOLDER = Path(__file__).parent / "formats"
EXPECTED = FOLDER / "expected.json"


def tasks(target=lambda signal: signal, shape=(2,)):
    """Three tasks of six points from a formula, which no change of a random generator can alter."""
    x = np.sin(np.arange(18 * np.prod(shape)) ** 1.5).reshape(3, 6, *shape)
    signal = np.cos(np.arange(18.0) ** 2).reshape(3, 6)
    return pacoh.Tasks.from_arrays(list(zip(x, target(signal), strict=True)))


class Case(NamedTuple):
    """`adaptation` stands in for a random one, since a seed's numbers may change."""

    model: pacoh.Model
    options: dict = {}  # noqa: RUF012
    tasks: pacoh.Tasks = tasks()
    adaptation: object = None


def labels(signal):
    return np.array(["a", "b", "c"])[np.digitize(signal, [-0.5, 0.5])]


def small_gp(likelihood):
    return GP.plain(means.Zero(), kernels.SquaredExponential(), likelihood=likelihood)


NETWORK, TINY = BNN(MLP((3,), waves=2)), kernels.Network((2,))
MAP, COUNTS = {"method": "map"}, tasks(lambda signal: (3 * signal + 3).round())
PARTS = GP(
    means.Constant() + means.Learned(network=TINY),
    kernels.Periodic() * kernels.Matern() + kernels.Columns(kernels.Constant(), [0]),
    network=TINY,
)
SAMPLER = pacoh.Optimised(pacoh.SGLD(), steps=2)
CASES = {
    "linear": Case(Linear(), {"method": "vi"}),
    "gp": Case(GP(network=TINY), {"method": pacoh.SVGD(2)}),
    "bnn": Case(NETWORK, MAP),
    "user": Case(conjugate.model(), adaptation=Descent()),
    "parts": Case(PARTS, MAP | {"objective": pacoh.PACOH(pacoh.Blocks())}),
    "positive": Case(small_gp(likelihoods.Gaussian(warp=likelihoods.Log())), MAP, tasks(np.exp)),
    "student": Case(small_gp(likelihoods.StudentT()), MAP),
    "poisson": Case(small_gp(likelihoods.Poisson()), MAP, COUNTS),
    "overdispersed": Case(small_gp(likelihoods.NegativeBinomial()), MAP, COUNTS),
    "binary": Case(small_gp(likelihoods.Bernoulli()), MAP, tasks(lambda signal: 1 * (signal > 0))),
    "images": Case(BNN(pacoh.ConvNet((2, 2, 3))), MAP, tasks(labels, (1, 16, 16)), Descent()),
    "text": Case(pacoh.TextClassifier(hidden=2), {"objective": "fomaml"}, tasks(labels)),
    "nuts": Case(small_gp(likelihoods.Gaussian()), {"method": pacoh.NUTS(), "chains": 1}),
    "autoguide": Case(small_gp(likelihoods.Gaussian()), {"method": pacoh.AutoVI(AutoNormal)}),
    "pacmaml": Case(Linear(), MAP | {"objective": "pacmaml"}),
    "first-order": Case(NETWORK, MAP | {"objective": pacoh.FirstOrderPACOH(SAMPLER)}),
    **{name: Case(NETWORK, {"objective": name}) for name in ("maml", "imaml", "reptile")},
    "pretraining": Case(NETWORK, {"objective": "pretraining"}),
    "essay-gp": Case(replace(GP.essay(), mean=means.Zero(), kernel=kernels.Linear()), MAP),
    "essay-bnn": Case(replace(BNN.essay(), network=NETWORK.network), MAP, adaptation=Descent()),
    "vanilla-gp": Case(baselines.vanilla_gp()),
    "vanilla-bnn": Case(baselines.vanilla_bnn(network=NETWORK.network), adaptation=Descent()),
    "mll": Case(baselines.MLL(Linear())),
    "mlap": Case(baselines.MLAP(NETWORK), adaptation=Descent()),
    "bmaml": Case(baselines.BMAML(NETWORK, 2)),
    "neural-process": Case(baselines.NeuralProcess(2, TINY), adaptation=Descent()),
    "fpacoh": Case(pacoh.FPACOH(GP(network=TINY)), MAP),
}


def prediction(file):
    """What the saved prior predicts for one task's inputs, given another task's points."""
    name = Path(file).stem.split("-", 1)[1]
    case = CASES[name]
    posterior = pacoh.load(FOLDER / file, model=case.model if name == "user" else None)
    found = posterior.adapt(*case.tasks[0], method=case.adaptation).predict(case.tasks[1].x)
    return found.probabilities if case.tasks.schema.classes else found.mean


if __name__ == "__main__":
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name, case in CASES.items():
        if (file := f"v{VERSION}-{name}.pacoh") not in expected:
            posterior = pacoh.fit(case.model, case.tasks, steps=8, seed=0, **case.options)
            posterior.save(FOLDER / file)
            expected[file] = prediction(file).astype(float).round(6).tolist()
    lines = (f"  {json.dumps(file)}: {json.dumps(values)}" for file, values in expected.items())
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
