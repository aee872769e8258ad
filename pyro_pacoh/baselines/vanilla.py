"""Learners with a fixed prior, which use the training tasks only to standardise."""

from dataclasses import dataclass
from typing import Any

import pyro
import torch
from torch import Tensor

from ..families.bnn import BNN, MLP
from ..families.bnn.model import normal
from ..families.gp import GP
from ..inference.map import MAP
from ..inference.svgd import SVGD
from ..likelihoods import Gaussian
from ..model.base import Defaults, Model
from ..model.objectives import Objective
from ..model.solver import Optimised, TaskSolver
from ..model.temperatures import Temperatures
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks


def vanilla_gp() -> GP:
    """A GP whose kernel and noise are inferred from each new context alone: `GP.vanilla()`.

    >>> vanilla_gp() == GP.vanilla()
    True
    """
    return GP.vanilla()


def vanilla_bnn(scale: float = 1.0, noise: float = 0.2, network: Any = None) -> BNN:
    """A network whose weights have the prior N(0, scale²/fan-in), adapted by SVGD.

    Args:
        noise: the prior's median of the noise, as a fraction of the targets' sd.
        network: as in `BNN`; by default the papers' 4 × 32 ReLU network.

    >>> import pyro_pacoh as pacoh
    >>> posterior = pacoh.fit(vanilla_bnn(), pacoh.datasets.Sinusoid().tasks(), progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).mean.shape
    (2,)
    """
    if network is None:
        network = MLP((32,) * 4, waves=0, activation="relu", skip=False)
    return VanillaBNN(network, Gaussian(noise), "all", scale, varying_noise=False)


class VanillaBNN(BNN):
    """See `vanilla_bnn`."""

    guesses_beyond = False

    def statistics(self, tasks: Tasks) -> dict[str, Any]:
        found = super().statistics(tasks)
        return found | {"residual": torch.ones_like(found["residual"])}

    def hyper_prior(self) -> Sites:
        unit = self.net.own.unit
        loc = pyro.sample("loc", normal(0 * unit, 1.0))
        log_scale = pyro.sample("log_scale", normal((self.weight_scale * unit).log(), 1.0))
        return self.with_response({"loc": loc, "log_scale": log_scale})

    def weight_stddev(self, phi: Sites) -> Tensor:
        return phi["log_scale"].exp()

    def defaults(self, tasks: Tasks) -> Defaults:
        return Defaults((MAP(),), steps=1, batch_size=1, jitter=0.0, priors=1)

    def default_objective(self) -> Objective:
        return NoMetaLearning()

    def default_adaptation(self) -> TaskSolver:
        return Optimised(SVGD(particles=10, per_coordinate=False), steps=100, learning_rate=0.1)


@dataclass(frozen=True)
class NoMetaLearning(Objective):
    """A task says nothing about φ, which stays at the mode of the hyper-prior."""

    name = "none"
    fidelity = "surrogate"

    def __call__(
        self, model: Model, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        return torch.zeros_like(batch.sizes)
