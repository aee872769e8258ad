"""F-PACOH (Rothfuss et al. 2021): a GP prior that is regularised in function space."""

from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, ModelError
from ..families.gp import GP
from ..model.base import Model
from ..model.objectives import PACOH, Objective, Trainable
from ..model.temperatures import Temperatures
from ..objectives.subsets import Subsets
from ..parts import Tree
from ..runtime.tracing import Sites
from ..settings import check_count, check_positive
from ..tasks import Batch, Tasks
from .mll import MLL
from .wrapper import Flattened, check_model

_PARTS_OF_THE_FUNCTION = ("network", "mean", "kernel")
# Added to both covariances. Without it, rounding dominates the KL between smooth processes.
_NUGGET = 0.01
_MARGIN = 0.25


@dataclass(frozen=True)
class FPACOH(MLL):
    """A GP that falls back on a plain one, and so stays uncertain, away from the training data.

    The mean and the kernel have no hyper-prior on their weights. Instead each step draws
    measurement points X, half from the task and half uniform over the domain, and maximises

        ln Z_i / m_i − strength · (1/√n + 1/(n m_i)) · KL(learned prior at X ‖ plain GP at X).

    Args:
        base: the `GP` whose parts are learned.
        domain: (lowest, highest) of the inputs, in the data's units: numbers, or one for each
            encoded input. By default the training range, widened by a quarter on each side.
        lengthscale, amplitude: of the plain GP's squared-exponential kernel, in standard
            deviations of the inputs and the targets. Its mean is the targets' average.
        points: the size of X.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(FPACOH(domain=(-10, 10)), tasks, steps=5, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 9.0]).stddev.shape
    (2,)
    """

    base: Model = field(default_factory=GP)
    domain: Any = None
    lengthscale: float = 0.5
    amplitude: float = 1.0
    strength: float = 1.0
    points: int = 20

    def __post_init__(self) -> None:
        if not isinstance(self.base, GP):
            raise ModelError(f"F-PACOH regularises a GP, not {self.base!r}. Pass base=GP(...).")
        for name in ("lengthscale", "amplitude", "strength"):
            check_positive(name, getattr(self, name))
        check_count("points", self.points, least=2)
        if self.domain is not None:
            object.__setattr__(self, "domain", _checked(self.domain))

    def own_statistics(self, base: Model, tasks: Tasks) -> dict[str, Any]:
        if self.domain is None:
            low, high = tasks.x.aminmax(dim=0)
            ends = torch.stack([low - _MARGIN * (high - low), high + _MARGIN * (high - low)])
        else:
            ends = torch.tensor(self.domain, dtype=torch.float64)
            if ends.shape[1] not in (1, tasks.x.shape[1]):
                raise InputError(
                    f"The domain has {ends.shape[1]} inputs, and the tasks have "
                    f"{tasks.x.shape[1]}. Give one lowest and one highest value for each."
                )
        scaling = base.data.scaling
        return {"domain": ((ends - scaling.x_shift) / scaling.x_scale).to(**base.data.like)}

    def hyper_prior(self) -> Sites:
        with Flattened(lambda name: name.split(".")[0] in _PARTS_OF_THE_FUNCTION):
            return self.base.hyper_prior()

    def default_objective(self) -> Objective:
        return FunctionalPACOH()

    def measurement_points(self, batch: Batch) -> Tensor:
        """X for each task, (B, points, d). The domain fills in for a small task."""
        assert self.data.statistics.domain is not None
        low, high = self.data.statistics.domain
        own = Subsets(self.points // 2).draw(batch)[0]
        uniform = low + (high - low) * torch.rand(len(own.x), self.points, len(low)).to(low)
        first, rest = uniform.split([own.x.shape[1], self.points - own.x.shape[1]], 1)
        return torch.cat([own.x.where(own.mask[..., None], first), rest], 1)

    def divergence(self, phi: Sites, x: Tensor, covariates: Tensor) -> Tensor:
        """KL(learned prior ‖ plain GP) of the function's values at x, (B, points, d); (B,)."""
        gp = cast(GP, self.base)
        nugget = _NUGGET * self.amplitude**2 * torch.eye(x.shape[1]).to(x)
        squares = ((x[:, :, None] - x[:, None]) / self.lengthscale).square().sum(-1)
        plain = torch.linalg.cholesky(self.amplitude**2 * (-squares / 2).exp() + nugget)

        def one(values: Tree) -> Tensor:
            process = gp.prior_at(values, Batch.of_inputs(x, covariates)).process
            root = torch.linalg.cholesky(process.covariance + nugget)
            both = torch.cat([root, (process.mean - values["level"])[..., None]], -1)
            whitened = torch.linalg.solve_triangular(plain, both, upper=False)
            log_ratio = whitened.diagonal(dim1=-2, dim2=-1).log().sum(-1)
            return (whitened.square().sum((-2, -1)) - x.shape[1]) / 2 - log_ratio

        return gp.layout.summed(gp.per_function(one, phi))


@dataclass(frozen=True)
class FunctionalPACOH(PACOH):
    """The objective of `FPACOH`, times the mean size of a task."""

    name = "fpacoh"
    fidelity = "noisy"

    def complete(self, model: Trainable, tasks: Tasks, context_size: int | None) -> Self:
        check_model(model, FPACOH, "This objective")
        return super().complete(model, tasks, context_size)

    def __call__(self, model: Any, phi: Sites, batch: Batch, temperatures: Temperatures) -> Tensor:
        n, sizes = temperatures.tasks, batch.sizes
        per_point = super().__call__(model, phi, batch, temperatures) / sizes
        kl = model.divergence(phi, model.measurement_points(batch), batch.covariates)
        weight = model.strength * (n**-0.5 + 1 / (n * sizes))
        return temperatures.mean_size * (per_point - weight * kl)


def _checked(domain: Any) -> tuple[tuple[float, ...], ...]:
    try:
        low, high = np.broadcast_arrays(*(np.array(end, float, ndmin=1) for end in domain))
        is_box = low.ndim == 1 and (np.isfinite(high - low) & (low <= high)).all()
    except (TypeError, ValueError):
        is_box = False
    if not is_box:
        raise InputError(f"domain must be (lowest, highest), such as (-5, 5), not {domain!r}.")
    return tuple(low.tolist()), tuple(high.tolist())
