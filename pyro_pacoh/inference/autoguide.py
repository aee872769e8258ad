"""Variational inference with one of Pyro's autoguides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from pyro.infer.autoguide import AutoDelta, AutoLaplaceApproximation
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..errors import InputError, ModelError
from ..runtime.isolation import seeded
from ..runtime.tracing import PyroModel
from ..settings import check_count
from .method import Ascent, GradientMethod
from .target import Target


@dataclass(frozen=True)
class AutoVI(GradientMethod):
    """VI with a Pyro autoguide, which can capture correlations and shapes that `VI` cannot.

    The guide is built over one site: all unknowns as an unconstrained, standardised vector.

    Args:
        guide: makes the guide from a model: a class such as `AutoMultivariateNormal`, or
            `functools.partial(AutoLowRankMultivariateNormal, rank=2)`.
        samples: draws from the guide in each step.
    """

    guide: Callable[[PyroModel], Any]
    samples: int = 8

    name = "autoguide"
    has_density = True

    def __post_init__(self) -> None:
        check_count("samples", self.samples)
        if isinstance(self.guide, torch.nn.Module) or not callable(self.guide):
            raise InputError(
                "guide must make an autoguide from a model. Pass the class, as in "
                "AutoVI(AutoMultivariateNormal), or a functools.partial of it."
            )

    def start(self, target: Target) -> Tensor:
        if target.centre.dim() > 2:
            raise ModelError('An autoguide cannot be batched over tasks. Adapt with method="vi".')
        return parameters_to_vector(self._build(target.size, target.centre).parameters()).detach()

    def ascent(self, target: Target) -> Ascent:
        guide = self._build(target.size, target.centre)
        log_spread = target.spread.log().sum()

        def elbo(parameters: Tensor) -> tuple[Tensor, Tensor]:
            u, log_density = _draw(guide, parameters, self.samples)
            value = (target.log_density(u) - log_density).mean() + log_spread
            slopes = torch.autograd.grad(value, list(guide.parameters()), materialize_grads=True)
            return value.detach(), torch.cat([slope.reshape(-1) for slope in slopes])

        return elbo

    def draw(self, parameters: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
        u, log_density = _draw(self._build(size, parameters), parameters, count)
        return u.detach(), log_density.detach()

    def _build(self, size: int, like: Tensor) -> Any:
        def model() -> None:
            pyro.sample("u", dist.Normal(like.new_zeros(size), 0.1).to_event(1))

        # The seed fixes what is not a parameter, such as the permutations of a flow.
        with seeded(0), pyro.poutine.block(), pyro.settings.context(module_local_params=True):
            guide = self.guide(model)
            if isinstance(guide, AutoDelta | AutoLaplaceApproximation):
                raise InputError(f'{type(guide).__name__} draws a single point. Use method="map".')
            guide._setup_prototype()
            if hasattr(guide, "get_transform"):
                guide.get_posterior()  # a flow makes its parameters on first use
        return guide.to(like)


def _draw(guide: Any, parameters: Tensor, count: int) -> tuple[Tensor, Tensor]:
    vector_to_parameters(parameters, guide.parameters())
    with (
        pyro.poutine.block(),
        pyro.settings.context(module_local_params=True),
        pyro.poutine.trace() as tracer,
        pyro.plate("draws", count, dim=-1),
    ):
        guide()
    trace = tracer.trace
    trace.compute_log_prob()
    sites = [site for name, site in trace.iter_stochastic_nodes() if name != "draws"]
    log_density = torch.stack([sum_rightmost(site["log_prob"], -1) for site in sites]).sum(0)
    return trace.nodes["u"]["value"], log_density
