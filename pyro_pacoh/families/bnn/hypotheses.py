"""The task level of a `BNN` in plain tensor arithmetic.

z is a task's weights, then any further slopes, any `remainder` at its rows, and its ln σ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...model.gaussian.functions import Remainder
from ...model.gaussian.primitives import noise_level
from ...model.hypotheses import Hypotheses
from ...model.predictive import Mixture, Sampled, Statistic
from ...model.program import Program
from ...runtime.batching import over_rows
from ...runtime.tracing import Sites
from ...tasks import Batch
from ...tasks.batch import MEASURES
from .network import Network
from .response import Response

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

_HYPOTHESES_AT_ONCE = 16  # a bound on the memory of a prediction


class NetworkProgram(Program, Protocol):
    """The parts of a `BNN` that its hypotheses use. It documents them."""

    @property
    def net(self) -> Network: ...

    @property
    def response(self) -> Response: ...

    @property
    def has_remainder(self) -> bool: ...

    @property
    def further_slopes(self) -> Tensor | None: ...

    def overshoot(self, x: Tensor, covariates: Tensor) -> Tensor: ...

    def shared(self, phi: Sites) -> Tensor: ...

    def weight_stddev(self, phi: Sites) -> Tensor: ...

    def features(self, phi: Sites, x: Tensor, covariates: Tensor | None) -> Tensor: ...

    def remainder(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Any) -> Remainder: ...


@dataclass(frozen=True)
class NetworkHypotheses(Hypotheses):
    """Runs the shared layers once for all hypotheses, and the others under `vmap`."""

    model: NetworkProgram

    def size(self) -> int:
        model = self.model
        remainder = model.net.outputs if model.has_remainder else 0
        return self._slopes.stop + remainder + model.response.noise_size

    @property
    def _slopes(self) -> slice:
        start, spread = len(self.model.net.own.start), self.model.further_slopes
        return slice(start, start + (0 if spread is None else spread.numel()))

    @property
    def descends(self) -> Tensor:
        """Only the weights: free noise would grow to cover the errors, which then stay."""
        places = torch.arange(self.size(), device=self.model.data.device)
        return places < len(self.model.net.own.start)

    def typical(self, phi: Sites, batch: Batch) -> tuple[Tensor, Tensor]:
        loc, scale = self._moments(phi, batch.mask.shape[1])
        return loc.expand(len(batch.x), -1), scale.expand(len(batch.x), -1)

    def draw(self, phi: Sites, batch: Batch, count: int) -> Tensor:
        loc, scale = self._moments(phi, batch.mask.shape[1])
        return loc + scale * torch.randn(len(batch.x), count, len(loc), **self.model.data.like)

    def _moments(self, phi: Sites, rows: int) -> tuple[Tensor, Tensor]:
        model = self.model
        loc, scale = model.response.noise_prior(phi)
        e = torch.zeros(model.net.outputs * rows * model.has_remainder, **model.data.like)
        slopes = e[:0] if model.further_slopes is None else model.further_slopes.flatten()
        centres = phi["loc"], 0 * slopes, e, loc
        return torch.cat(centres), torch.cat([model.weight_stddev(phi), slopes, e + 1, scale])

    def features(self, phi: Sites, batch: Batch) -> Tensor:
        """The trunk's output at every point, (B, M, ...)."""
        return self.model.features(phi, batch.x, batch.covariates)

    def remainder(self, phi: Sites, z: Tensor, rows: Batch, query: Batch | None = None) -> Tensor:
        """Its value at `rows`, (B, L, M, C); or at a `query`, with what z leaves open drawn."""
        model, start = self.model, self._slopes.stop
        added = model.remainder(phi, rows.x, rows.covariates, **rows.extras)
        whitened = z[..., start : z.shape[-1] - model.response.noise_size].transpose(0, 1)
        whitened = whitened.unflatten(-1, (*added.layout.groups, rows.mask.shape[1]))
        if query is None:
            found = added.at(whitened)
        else:
            there = model.remainder(phi, query.x, query.covariates, context=rows, **query.extras)
            found = added.continued(whitened, there)
        return (found if added.layout.latent_shape else found[..., None]).transpose(0, 1)

    def last_features(self, phi: Sites, lower: Tensor, features: Tensor) -> Tensor:
        """What the head sees, (B, L, M, F), for the weights below it, (B, L, ...).

        If nothing below the head adapts, the axis L has size 1.
        """
        network, shared = self.model.net, self.model.shared(phi)
        if not features.shape[1]:
            one = features.new_zeros(len(features), 1, *features.shape[2:])
            return self.last_features(phi, lower, one)[:, :, :0]
        if not network.lower_size:
            last = network.last_features(shared, lower, features.flatten(0, 1))
            return last.unflatten(0, features.shape[:2])[:, None]

        def one_task(rows: Tensor, points: Tensor) -> Tensor:
            return self.over(lambda row: network.last_features(shared, row, points), rows)

        return self.over(one_task, lower[..., : network.lower_size], features)

    def outputs_at(self, phi: Sites, z: Tensor, features: Tensor) -> Tensor:
        """The network's outputs, (B, L, M, C), for z of shape (B, L, D)."""
        network = self.model.net
        last = self.last_features(phi, z, features)
        if not network.head_names:
            return last
        head = network.head(z[..., : len(network.own.start)])
        return torch.einsum("blmf,blcf->blmc", network.with_bias(last), head)

    def with_slopes(self, outputs: Tensor, z: Tensor, rows: Batch) -> Tensor:
        """The outputs at `rows`, and what z's further slopes add beyond the training range."""
        if self.model.further_slopes is None:
            return outputs
        slopes = z[..., self._slopes].unflatten(-1, (self.model.net.outputs, -1))
        return outputs + self.model.overshoot(rows.x, rows.covariates)[:, None] @ slopes.mT

    def outputs_for(self, phi: Sites, z: Tensor, context: Batch, query: Batch) -> Tensor:
        """The outputs at new rows, (B, L, Q, C). What z leaves open of their remainder is drawn."""
        features = self.features(phi, query)
        parts = z.split(_HYPOTHESES_AT_ONCE, 1) if self.model.net.lower_size else [z]
        outputs = torch.cat([self.outputs_at(phi, part, features) for part in parts], 1)
        outputs = self.with_slopes(outputs, z, query)
        if self.model.has_remainder:
            outputs = outputs + self.remainder(phi, z, context, query)
        return outputs

    def likelihood_values(self, phi: Sites, z: Tensor, batch: Batch) -> Sites:
        """The likelihood's values, each (B, L, M, C). Only the noise at the end of z is read."""
        response = self.model.response
        level = noise_level(z[..., z.shape[-1] - response.noise_size :], response.floor)
        values = response.values(phi, level, batch.x[:, None])
        values |= {n: v[:, None, :, None] for n, v in batch.extras.items() if n in MEASURES}
        shape = *z.shape[:2], batch.mask.shape[1], response.outputs
        return {name: value.expand(shape) for name, value in values.items()}

    def score(self, phi: Sites, z: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.score_from(phi, z, batch, self.features(phi, batch))

    def score_from(
        self, phi: Sites, z: Tensor, batch: Batch, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`score`, given the trunk's `features`."""
        loc, scale = self._moments(phi, batch.mask.shape[1])
        log_prior = -((z - loc) / scale).square().sum(-1) / 2 - (scale.log() + _HALF_LOG_2PI).sum()
        if not batch.mask.shape[1]:
            return log_prior, torch.zeros_like(log_prior)
        outputs, values = self.outputs_at(phi, z, features), self.likelihood_values(phi, z, batch)
        outputs = self.with_slopes(outputs, z, batch)
        if self.model.has_remainder:
            outputs = outputs + self.remainder(phi, z, batch)
        y, powers = batch.y[:, None], batch.powers(batch.y.new_ones(len(batch.y)))[:, None]
        return log_prior, self.model.response.log_prob(outputs, values, y, powers).sum(-1)

    def differentiable_scorer(
        self, phi: Sites, batch: Batch
    ) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        features = self.features(phi, batch)
        return lambda z: self.score_from(phi, z, batch, features)

    def scorer(self, phis: Sites, batch: Batch) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        with torch.no_grad():
            features = over_rows(lambda phi: self.features(phi, batch), phis, vectorize=False)
        return lambda z: self.over(
            lambda phi, rows, own: self.score_from(phi, rows, batch, own), phis, z, features
        )

    def predict(self, adapted: Sampled, query: Batch) -> Mixture:
        def one_prior(phi: Sites, z: Tensor) -> tuple[Tensor, Sites]:
            outputs = self.outputs_for(phi, z, adapted.context, query)
            return outputs, self.likelihood_values(phi, z, query)

        found = over_rows(
            one_prior, adapted.phis, adapted.z, vectorize=False, randomness="different"
        )
        return Outputs(self.model.response, *by_component(found))


def by_component(tensors: Any) -> Any:
    """Each of the tensors, from the axes (K, B, L, ...) to (K·L, B, ...)."""
    return tree_map(lambda each: each.transpose(1, 2).flatten(0, 1), tensors)


@dataclass(frozen=True)
class Outputs(Mixture):
    """The likelihood at known outputs and values, each (K·L, B, Q, C)."""

    response: Response
    outputs: Tensor
    values: Sites

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return statistic(self.response.distribution(self.outputs, self.values), y)

    def draw(self, components: Tensor) -> Tensor:
        outputs = _chosen(self.outputs, components)
        values = {name: _chosen(value, components) for name, value in self.values.items()}
        return self.response.distribution(outputs, values).sample().to(outputs)


def _chosen(values: Tensor, components: Tensor) -> Tensor:
    return values[components, torch.arange(components.shape[1], device=components.device)]
