"""The neural process (Garnelo et al. 2018): an encoder gives a task's posterior in one pass."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence
from torch.nn.functional import one_hot, softplus

from ..errors import InputError, ModelError
from ..families.networks import Network
from ..inference.map import MAP
from ..inference.vi import mirrored_noise
from ..model.base import Defaults, Model
from ..model.data import DataSpec
from ..model.objectives import Objective
from ..model.predictive import Adapted, Sampled
from ..model.solver import TaskSolver
from ..model.temperatures import Temperatures
from ..parts import Sizes
from ..runtime.tracing import Sites
from ..settings import check_count, check_part
from ..tasks import Batch, Tasks
from .wrapper import Flattened, check_model

# Floors on the sd of z and of the standardised targets.
_MIN_LATENT_SD, _MIN_NOISE_SD = 0.05, 0.01
_POINTS_PER_STEP = 160


@dataclass(frozen=True)
class NeuralProcess(Model):
    """z ~ q(z | context) and y ~ decoder(x, z), where q reads the context's mean code.

    The prior is q of an empty context. Each step splits off a random context C of a task S, of any
    size or of `fit`'s `context_size`, and maximises

        E_q(z | S) ln p(y_S | x_S, z) − KL(q(z | S) ‖ q(z | C)).

    Args:
        latent: the size of z.
        network: the hidden layers of the encoder, and those of the decoder.
        regularised: keep the weights' hyper-prior, which the paper does not have.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(NeuralProcess(), tasks, steps=5, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).stddev.shape
    (2,)
    """

    latent: int = 16
    network: Network = Network((32, 32, 32), sharpness=2.5)  # noqa: RUF009
    regularised: bool = False

    def __post_init__(self) -> None:
        check_count("latent", self.latent)
        check_part("network", self.network, Network, "kernels.Network((64, 64))")

    def hyper_prior(self) -> Sites:
        with Flattened(lambda name: not self.regularised):
            return {name: pyro.sample(name, fn) for name, fn in self._sites.items()}

    def prior(
        self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor
    ) -> tuple[Tensor, Tensor]:
        z = pyro.sample("z", self._latent(phi, x.new_zeros(self.network.hidden[-1])).to_event(1))
        return phi["decoder"], torch.cat([covariates, z])

    def likelihood(
        self, hypothesis: Any, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Tensor:
        weights, code = hypothesis
        # Otherwise a long z would dominate the few inputs.
        code = (code / math.sqrt(self.latent)).expand(len(x), -1)
        outputs = self.network(weights, torch.cat([x, code], -1), self._outputs)
        with pyro.plate("points", len(x)):
            return pyro.sample("y", self._targets(outputs), obs=y)

    def encode(self, phi: Sites, batch: Batch) -> dist.Normal:
        """q(z | each task's points), of batch shape (B, latent)."""
        classes = self.data.schema.classes
        y = one_hot(batch.y.long(), len(classes)).to(batch.x) if classes else batch.y
        covariates = batch.covariates[:, None].expand(-1, batch.x.shape[1], -1)
        points = torch.cat([batch.x, covariates, y if y.dim() == 3 else y[..., None]], -1)
        codes = self.network(phi["encoder"], points) * batch.mask[..., None]
        return self._latent(phi, codes.sum(1) / batch.sizes.clamp(min=1)[:, None])

    def default_dtype(self) -> torch.dtype:
        return torch.float32

    def inspect(self, tasks: Tasks) -> DataSpec:
        if tasks.schema.image_shape:
            raise ModelError("NeuralProcess takes rows of numbers. Flatten the images, or use BNN.")
        return self.data

    def defaults(self, tasks: Tasks) -> Defaults:
        batch_size = max(2, round(_POINTS_PER_STEP / tasks.sizes.mean()))
        return Defaults((MAP(),), 2000, 0.03, batch_size, jitter=0.7, priors=4)

    def default_objective(self) -> Objective:
        return AmortisedELBO()

    def default_adaptation(self) -> TaskSolver:
        return Encoded()

    def _latent(self, phi: Sites, code: Tensor) -> dist.Normal:
        loc, raw = (code @ phi["latent"][1:] + phi["latent"][0]).chunk(2, -1)
        return dist.Normal(loc, _MIN_LATENT_SD + (1 - _MIN_LATENT_SD) * raw.sigmoid())

    def _targets(self, outputs: Tensor) -> Distribution:
        if self.data.schema.classes:
            return dist.Categorical(logits=outputs)
        shape = self.data.schema.y_shape
        loc, raw = (part.reshape(len(outputs), *shape) for part in outputs.chunk(2, -1))
        return dist.Normal(loc, _MIN_NOISE_SD + softplus(raw)).to_event(len(shape))

    @property
    def _outputs(self) -> int:
        schema = self.data.schema
        return len(schema.classes) if schema.classes else 2 * math.prod(schema.y_shape)

    @cached_property
    def _sites(self) -> dict[str, Distribution]:
        schema, width = self.data.schema, self.network.hidden[-1]
        inputs = schema.x_shape[0] + schema.n_covariates
        targets = self._outputs if schema.classes else self._outputs // 2
        sizes = Sizes(inputs + targets, 0, self.data.like)
        decoded = sizes.with_inputs(inputs + self.latent)
        sites: dict[str, Any] = {
            "encoder": self.network.hyper_prior(sizes),
            "latent": sizes.normal(0.0, width**-0.5, 1 + width, 2 * self.latent),
            "decoder": self.network.hyper_prior(decoded, self._outputs),
        }
        return {name: fn.to_event() for name, fn in sites.items()}


@dataclass(frozen=True)
class AmortisedELBO(Objective):
    """The objective of `NeuralProcess`, with contexts of one size, or of all sizes from 0 to m."""

    context_size: int | None = None

    name = "neural-process"
    fidelity = "noisy"

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        check_model(model, NeuralProcess, "This objective")
        if context_size is None:
            return self
        check_count("context_size", context_size)
        if context_size >= tasks.sizes.max():
            raise InputError(
                f"The largest task has {tasks.sizes.max()} points, so a context of {context_size} "
                "leaves nothing to predict. Lower context_size."
            )
        return type(self)(context_size)

    def __call__(self, model: Any, phi: Sites, batch: Batch, temperatures: Temperatures) -> Tensor:
        keys = torch.rand(batch.mask.shape).to(batch.y).where(batch.mask, math.inf)
        size = self.context_size or (torch.rand_like(keys[:, :1]) * (batch.sizes[:, None] + 1)) // 1
        context = batch._replace(mask=batch.mask & (keys.argsort(-1).argsort(-1) < size))
        whole, part = model.encode(phi, batch), model.encode(phi, context)
        z = whole.loc + whole.scale * torch.randn(whole.loc.shape).to(whole.loc)
        log_likelihood = model.hypotheses.score(phi, z[:, None], batch)[1][:, 0]
        kl = kl_divergence(whole, part).sum(-1)
        return temperatures.powers(batch.sizes) * log_likelihood - kl


@dataclass(frozen=True)
class Encoded(TaskSolver):
    """`draws` values of z from the encoder's q(z | context)."""

    draws: int = 32

    def check(self, model: Model) -> None:
        check_model(model, NeuralProcess, "Encoded")

    def adapt(self, model: Any, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        noise = mirrored_noise((self.draws, model.latent), power)

        def draw(phi: Sites) -> Tensor:
            q = model.encode(phi, context)
            return q.loc[:, None] + q.scale[:, None] * noise

        with torch.no_grad():
            z = model.hypotheses.over(draw, phis)
        return Sampled(model, phis, context, z.new_full(z.shape[:-1], -math.log(self.draws)), z)
