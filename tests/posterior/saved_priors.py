"""Small saved priors that between them use every class that a file may name.

`python -m tests.posterior.saved_priors` adds a file for each case that has none.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal

import pyro_pacoh as pacoh
from pyro_pacoh import BNN, GP, MLP, Descent, Linear, baselines, kernels, likelihoods, means
from pyro_pacoh.families import terms
from pyro_pacoh.families.additive import Additive
from pyro_pacoh.families.jumps import Jumps
from pyro_pacoh.families.scores import BoundedOrdinal
from pyro_pacoh.families.softplus import SoftplusNegativeBinomial
from pyro_pacoh.families.unseen import Beyond, Future
from pyro_pacoh.inference.low_rank import LowRankLaplace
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
    """`adaptation` replaces a random one, since a seed's numbers may change."""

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
CLUSTERS = pacoh.Tasks.from_arrays(
    [(np.eye(3).repeat(2, 0)[:, None, None] * size, list("aabbcc")) for size in (1, 2, 3)]
)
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
    "encoded-images": Case(pacoh.ImageClassifier(hidden=2), {}, tasks(labels)),
    "head-mode": Case(BNN(MLP((3,), waves=0)), MAP, CLUSTERS),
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


def table(groups=6):
    """Eight visits to each group, with a column of every kind; from formulas, like `tasks`."""
    group, visit = np.divmod(np.arange(8 * groups), 8)
    noise = np.cos(np.arange(8.0 * groups) ** 2)
    signal = np.sin(group**1.5) / 2 + np.sin(visit * np.pi / 2) / 2 + visit / 8 + noise / 4
    dose = np.exp(3 * np.sin(np.arange(8.0 * groups) ** 1.5))
    grade = pd.cut(signal, [-np.inf, 0.3, 0.9, np.inf], labels=["low", "mid", "high"])
    columns = {
        "id": group,
        "ward": group % 2,
        "bed": group // 2,
        "school": np.array(list("abc"))[group % 3],
        "rater": np.array(list("pq"))[visit % 2],
        "age": np.where(group == 2, np.nan, 30 + group**1.5),
        "visit": visit,
        "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(40 * group + 7 * visit, "D"),
        "dose": dose,
        "gappy": np.where(noise > 0.9, np.nan, np.log(dose)),
        "size": 5 + visit % 3,
        "limit": np.where(noise > 0.8, "right", "none"),
        "y": signal,
        "other": np.where(noise < -0.9, np.nan, signal**2 - noise),
        "amount": np.exp(signal) * dose**0.2,
        "spent": np.exp(signal) * (noise > -0.5),
        "share": 1 / (1 + np.exp(-signal)),
        "count": (2 * signal + noise).round().clip(0, 5),
        "grade": grade,
        "price": np.sin(group + (visit + group) // 4).round(1),
    }
    return pd.DataFrame(columns)


class TableCase(NamedTuple):
    """A fit to `table`, whose columns have these `roles`."""

    model: object
    roles: dict
    options: dict = MAP
    adaptation: object = None
    is_calibrated: bool = False

    def read(self, frame):
        return pacoh.Tasks.from_frame(frame, **{"task": "id", "x": "visit", "y": "y"} | self.roles)

    @property
    def tasks(self):
        return self.read(table())


def hierarchical(x, task, n_tasks, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", n_tasks):
        level = pyro.sample("level", dist.Normal(mean, 1.0))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(level[task] + 0.1 * x[:, 0], 0.5), obs=y)


@pacoh.register
def saved_guide():
    loc = pyro.param("loc", torch.zeros(()))
    pyro.sample("mean", dist.Normal(loc, 0.1))


def small_linear(likelihood=likelihoods.Gaussian()):  # noqa: B008
    return Linear(likelihood, correlated=False)


FROM_MODEL = pacoh.MetaModel.from_model(hierarchical, plate="groups")
SEASONAL = pacoh.Auto(by="visit", period=4, members=["periodic", "additive"])
GAPS = {"x": ["visit", "gappy"], "covariates": "age", "keep_missing": True}
POOLED = {"pooled": ["school", "rater"]}
DATED = {"task": ["ward", "bed"], "x": "date", "since_start": "date"}
TRIALS = {"y": "count", "trials": "size"}
DOSED = {"x": ["visit", "dose"], "y": "amount"}
KNOTS = (-1.0, 0.0, 1.0)
BASES = (
    *(terms.Walk(0, KNOTS), terms.Trend(0, KNOTS, 2.0), terms.Shocks(0, KNOTS)),
    *(terms.Months(0, 100.0, 60.0), terms.Exponential(0, 0.5, -1.0, 1.0, 2.0)),
)
IN_TIME = GP.plain(
    Additive(tuple(terms.Term(type(basis).__name__, (basis,), 0.3) for basis in BASES)),
    kernels.Constant() + Future(0, 0.5, 0.4, 0.3, 0.2, 2.0, 0.1) + Beyond((0,), (-1,), (1,), (1,)),
    likelihood=SoftplusNegativeBinomial(knee=3.0),
)
TABLE_CASES = {
    "gamma": TableCase(small_linear(likelihoods.Gamma()), {"y": "amount", "weights": "size"}),
    "beta": TableCase(small_linear(likelihoods.Beta()), {"y": "share"}),
    "binomial": TableCase(small_linear(likelihoods.Binomial()), TRIALS),
    "row-effects": TableCase(small_linear(likelihoods.Binomial(overdispersed=True)), TRIALS),
    "ordinal": TableCase(Linear(), {"y": "grade"}),
    "inflated": TableCase(
        small_linear(likelihoods.ZeroInflated()), {"y": "count", "exposure": "size"}
    ),
    "hurdle": TableCase(small_linear(likelihoods.Hurdle(likelihoods.LogNormal())), {"y": "spent"}),
    "censored": TableCase(small_linear(), {"stderr": "share", "censored": "limit"}),
    "linked": TableCase(Linear(), GAPS | POOLED | {"y": ["y", "other"]}),
    "gp-table": TableCase(GP(network=TINY), GAPS | POOLED),
    "bnn-table": TableCase(NETWORK, GAPS | POOLED),
    "dated": TableCase(Linear(varying=()), DATED, {"method": "vi"}),
    "calibrated": TableCase(small_linear(), {}, is_calibrated=True),
    "walkers": TableCase(small_linear(), {}, {"method": pacoh.NUTS(walkers=2), "chains": 1}),
    "guide-class": TableCase(small_linear(), {}, {"method": AutoNormal}),
    "from-model": TableCase(FROM_MODEL, {}, {"method": saved_guide}, Descent()),
    "jumps": TableCase(Jumps(centres=3), {"y": "price"}),
    "auto": TableCase(SEASONAL, DOSED, {}),
    "auto-network": TableCase(pacoh.Auto(members=["network"]), DOSED),
    "default-method": TableCase(Linear(), {}, {"steps": None}, is_calibrated=True),
    "many-levels": TableCase(
        small_linear(), POOLED, {"method": LowRankLaplace(sites=("pooled.rater.effects",))}
    ),
    "private-levels": TableCase(
        small_linear(), {"task": ["ward", "bed"], "pooled": ["bed", "rater"]}
    ),
    "guessed-scale": TableCase(small_linear(BoundedOrdinal()), {"y": "count"}),
    "in-time": TableCase(IN_TIME, {"y": "count"}),
    "updated": TableCase(FROM_MODEL, {}, {"method": pacoh.SVGD(4)}),
    "beyond": TableCase(NETWORK, {"x": ["gappy", "age"], "y": "count", "keep_missing": True}),
    "auto-readings": TableCase(pacoh.Auto(members=["mixed"]), {"x": "date", "y": "count"}, {}),
}


def prediction(file):
    """What the saved prior predicts for some points of a task, given others."""
    name = Path(file).stem.split("-", 1)[1]
    case = (CASES | TABLE_CASES)[name]
    is_own = isinstance(case.model, pacoh.MetaModel)
    posterior = pacoh.load(FOLDER / file, model=case.model if is_own else None)
    if name in CASES:
        found = posterior.adapt(*case.tasks[0], method=case.adaptation).predict(case.tasks[1].x)
        return found.probabilities if case.tasks.schema.classes else found.mean
    new = table(7).iloc[-8:].assign(school="new")
    new.loc[new.index[-1], "gappy"] = np.nan
    found = posterior.predict(new.iloc[5:], context=new.iloc[:5], method=case.adaptation)
    numbers = found[["mean"]] if case.adaptation else found.select_dtypes("number")
    return numbers.to_numpy()


def fitted(case):
    posterior = pacoh.fit(case.model, case.tasks, **{"steps": 8, "seed": 0} | case.options)
    if isinstance(case, TableCase) and case.is_calibrated:
        return posterior.calibrate(case.read(table(40))[10:], context_size=5, by="order")
    return posterior


if __name__ == "__main__":
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name, case in (CASES | TABLE_CASES).items():
        if not any(FOLDER.glob(f"v?-{name}.pacoh")):
            file = f"v{VERSION}-{name}.pacoh"
            fitted(case).save(FOLDER / file)
            expected[file] = prediction(file).astype(float).round(6).tolist()
    lines = (f"  {json.dumps(file)}: {json.dumps(values)}" for file, values in expected.items())
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
