"""A `BNN`'s last layer as a linear problem, given the rest of a hypothesis."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...inference.vi import mirrored_noise
from ...likelihoods import Categorical
from ...likelihoods.quadrature import normal_grid
from ...runtime.tracing import Sites
from ...tasks import Batch
from ..natural_gradient import ROUNDS_TO_PREDICT
from .gaussian import GaussianLayer, GaussianProblem
from .response import NOISE_FLOOR
from .variational import VariationalLayer, expected_log_softmax, fit_layer

if TYPE_CHECKING:
    from .model import BNN

# A posterior to this power is as good as its mode.
_COLD = 1e3


class PriorParts(NamedTuple):
    """One moment of the prior over z, in the parts that are treated differently."""

    lower: Tensor
    head: Tensor  # (C, F)
    noise: Tensor

    @classmethod
    def moments(cls, model: "BNN", phi: Sites) -> list["PriorParts"]:
        """The mean and the standard deviation."""
        network = model.net
        size = len(network.own.start)
        return [
            cls(z[..., : network.lower_size], network.head(z[..., :size]), z[..., size:])
            for z in model.prior_moments(phi)
        ]


def head_and_remainder(model: "BNN", phi: Sites, standard: Tensor, rows: Batch) -> Tensor:
    """Their part of z, from values of ε, (..., C, F and the remainder's columns)."""
    loc, scale = PriorParts.moments(model, phi)
    weights, e = standard.to(loc.head).tensor_split([loc.head.shape[-1]], -1)
    if model.additions and not e.shape[-1]:  # it has no effect, and so keeps its prior
        e = torch.randn(*e.shape[:-1], rows.mask.shape[1]).to(e)
    return torch.cat([model.net.head_vector(loc.head + scale.head * weights), e.flatten(-2)], -1)


@dataclass(frozen=True)
class Heads:
    """The linear problems of B tasks, for L draws of the rest each: outputs = offset + design ε."""

    model: "BNN"
    phi: Sites
    batch: Batch
    power: Tensor
    loc: PriorParts
    scale: PriorParts
    lower: Tensor  # (B, L, lower_size)
    noise: Tensor  # (B, L, noise_size); unused if the noise is integrated out
    design: Tensor  # (B, L, C, M, F), with further columns for any remainder
    offset: Tensor  # (B, L, M, C)

    @classmethod
    def of(
        cls, model: "BNN", phi: Sites, batch: Batch, features: Tensor, power: Tensor, rest: Tensor
    ) -> "Heads":
        """`rest`, (B, L, ...), is standard normal noise for what is not integrated out."""
        network, (loc, scale) = model.net, PriorParts.moments(model, phi)
        lower = loc.lower + scale.lower * rest[..., : network.lower_size]
        noise = loc.noise.expand(*rest.shape[:2], -1)
        if not model.response.is_gaussian:
            noise = noise + scale.noise * rest[..., network.lower_size :]
        last = network.with_bias(model.hypotheses.last_features(phi, lower, features))
        last = last.expand(*rest.shape[:2], -1, -1)
        design, offset = last[:, :, None] * scale.head[:, None], last @ loc.head.mT
        if model.additions:
            remainder = model.additions.at(phi, batch)
            design = torch.cat([design, remainder.root[:, None].expand(*design.shape[:-1], -1)], -1)
            offset = offset + remainder.mean[:, None]
        return cls(model, phi, batch, power, loc, scale, lower, noise, design, offset)

    def log_evidence(self, rounds: int) -> Tensor:
        """ln Z given each draw of the rest, (B, L)."""
        if not self.model.response.is_gaussian:
            return self._variational(rounds).bound
        problem, log_jacobian = self._gaussian
        return problem.log_evidence().sum(-1) + (self.power * log_jacobian)[:, None]

    def draw(self, count: int, rounds: int) -> tuple[Tensor, Tensor]:
        """Hypotheses from the posterior, (B, L, count, D), and `log_evidence`."""
        outputs, features = len(self.loc.head), self.design.shape[-1]
        noise, shape = self.noise[:, :, None], (self.offset.shape[1], outputs, count)
        if self.model.response.is_gaussian:
            layer = self._gaussian[0].posterior(torch.rand(shape, device=noise.device))
            log_evidence = self.log_evidence(rounds)
            standard = layer.draw(mirrored_noise((*shape, features), layer.mean))
            noise = self.loc.noise + self.scale.noise * layer.noise.mT.to(noise)
        else:
            fitted = self._variational(rounds)
            standard = fitted.draw(mirrored_noise((*shape, features), fitted.mean))
            log_evidence = fitted.bound
        own = head_and_remainder(self.model, self.phi, standard.transpose(-3, -2), self.batch)
        parts = self.lower[:, :, None], own, noise
        return torch.cat([part.expand(*own.shape[:3], -1) for part in parts], -1), log_evidence

    def mode(self) -> Tensor:
        """The most probable head and remainder, (B, L, size)."""
        cold = replace(self, power=self.power * _COLD, design=self.design / math.sqrt(_COLD))
        fitted = cold._variational(ROUNDS_TO_PREDICT)
        zeros = fitted.mean.new_zeros(len(self.loc.head), 1, self.design.shape[-1])
        centre = fitted.draw(zeros)[..., 0, :] / math.sqrt(_COLD)
        return head_and_remainder(self.model, self.phi, centre, self.batch)

    @cached_property
    def _gaussian(self) -> tuple[GaussianProblem, Tensor]:
        """A problem for each task, draw and output, in units in which the noise is even."""
        response, shape = self.model.response, (*self.batch.mask.shape, len(self.loc.head))
        counts = self.batch.powers(torch.ones_like(self.power)).reshape(shape)
        y = self.batch.y.reshape(shape).where(counts > 0, response.likelihood.filler)
        y, log_slope = response.likelihood.from_targets(response.constants(self.phi), y)
        profile = response.profile(self.phi, self.batch.x)
        profile = torch.zeros_like(y) if profile is None else profile
        weight = ((-profile).exp() * counts.sqrt()).mT[:, None]
        problem = GaussianProblem(
            self.design * weight[..., None],
            (y[:, None] - self.offset).mT * weight,
            counts.sum(1)[:, None],
            self.power[:, None, None],
            self.loc.noise,
            self.scale.noise,
            NOISE_FLOOR**2,
        )
        return problem, ((log_slope - profile) * counts).sum((-2, -1))

    def levels(self, count: int) -> GaussianLayer:
        """The posterior at `count` evenly spread quantiles of each output's noise."""
        ranks = torch.rand(len(self.loc.head), count).argsort(-1).to(self.offset.device)
        return self._gaussian[0].posterior((ranks + 0.5) / count)

    def _variational(self, rounds: int) -> VariationalLayer:
        values = self.model.hypotheses.likelihood_values(self.phi, self.noise, self.batch)

        def expectation(
            centre: Tensor, spread: Tensor, y: Tensor, powers: Tensor, *given: Tensor
        ) -> Tensor:
            response = self.model.response
            if isinstance(response.likelihood, Categorical):
                chosen = y.where(powers > 0, 0).long()[..., None]
                terms = expected_log_softmax(centre, spread).gather(-1, chosen)[..., 0]
                return (powers * terms).sum(-1)
            nodes, shares = normal_grid(centre, spread.diagonal(dim1=-2, dim2=-1))
            terms = response.log_prob(nodes, dict(zip(values, given, strict=True)), y, powers)
            return (shares[..., 0] * terms).sum((0, -1))

        shape = self.offset.shape[:2]
        y, powers = (
            each[:, None].expand(*shape, *each.shape[1:]).double()
            for each in (self.batch.y, self.batch.powers(self.power))
        )
        given = (value.double() for value in values.values())
        return fit_layer(self.design, self.offset, rounds, expectation, y, powers, *given)
