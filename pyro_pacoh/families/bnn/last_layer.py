"""The evidence of a `BNN` with its last layer integrated out, and the posteriors that follow."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from ...errors import ModelError
from ...inference.vi import mirrored_noise
from ...model.adaptation import Adaptation
from ...model.base import Model
from ...model.evidence import Estimate, Evidence
from ...model.predictive import Adapted, Mixture, Sampled, Statistic
from ...runtime.batching import over_rows
from ...runtime.tracing import Sites
from ...settings import check_count, check_positive
from ...tasks import Batch
from ..likelihoods import Categorical
from ..quadrature import normal_grid
from .gaussian import GaussianLayer, GaussianProblem
from .hypotheses import Outputs, by_component
from .response import NOISE_FLOOR
from .variational import VariationalLayer, expected_log_softmax, fit_layer

if TYPE_CHECKING:
    from .model import BNN

# To predict, for each prior: values of the noise, draws of whatever is not integrated out, and
# draws of the head over all priors.
_NOISE_LEVELS = 24
_OUTER_DRAWS = 32
_HEAD_DRAWS = 512
_DRAWS_AT_ONCE = 4
# A fit tolerates a slightly loose bound; a prediction has only one try.
_ROUNDS_TO_PREDICT = 40
# A posterior to this power is as good as its mode.
_COLD = 1e3


@dataclass(frozen=True)
class LastLayer(Evidence):
    """Integrates a `BNN`'s last layer out, and draws only the rest of a hypothesis from the prior.

    Under Gaussian noise the layer and the noise are integrated exactly. Under another likelihood
    the layer gets the best Gaussian posterior of full covariance, and ln Z its lower bound.

    Args:
        samples: the draws of the rest, which is any lower layer that adapts, and the scale of
            noise that is not Gaussian. If there is no such rest, nothing is drawn.
        rounds: the most steps towards the best Gaussian in a fit.
    """

    samples: int = 8
    rounds: int = 20

    def __post_init__(self) -> None:
        check_count("samples", self.samples)
        check_count("rounds", self.rounds)

    def check(self, model: Model) -> None:
        if not getattr(getattr(model, "net", None), "head_names", None):
            raise ModelError(
                "LastLayer needs a BNN whose network ends in an nn.Linear that adapts whole. "
                "Leave the choice to the model, or use PriorSampling()."
            )

    def estimate(self, model: Model, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        bnn = cast("BNN", model)
        count = self.samples if _draws_a_part(bnn) else 1
        rest = torch.randn(len(power), count, _rest_size(bnn), **model.data.like)
        heads = _Heads.of(bnn, phi, batch, bnn.hypotheses.features(phi, batch), power, rest)
        log_weights = heads.log_evidence(self.rounds).to(power)
        if not _draws_a_part(bnn):
            return Estimate(log_weights[:, 0], torch.full_like(power, math.inf))
        sample_size = 1 / log_weights.detach().softmax(-1).square().sum(-1)
        return Estimate(log_weights.logsumexp(-1) - math.log(count), sample_size)

    def adapt(self, model: Model, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        bnn = cast("BNN", model)
        if bnn.is_exact:
            return GaussianHeads.of(bnn, phis, context, power)
        outer = max(self.samples, _OUTER_DRAWS) if _draws_a_part(bnn) else 1
        inner = 2 * math.ceil(_HEAD_DRAWS / (2 * outer * len(phis["loc"])))

        def one_prior(phi: Sites) -> tuple[Tensor, Tensor]:
            features = bnn.hypotheses.features(phi, context)

            found = []
            for rest in mirrored_noise((outer, _rest_size(bnn)), power).split(_DRAWS_AT_ONCE):
                rests = rest.expand(len(power), -1, -1)
                heads = _Heads.of(bnn, phi, context, features, power, rests)
                found.append(heads.draw(inner, max(self.rounds, _ROUNDS_TO_PREDICT)))
            z, log_evidence = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
            z, log_weights = z.flatten(1, 2), log_evidence.to(power).repeat_interleave(inner, 1)
            return z, log_weights.log_softmax(-1)

        with torch.no_grad():
            z, log_weights = over_rows(one_prior, phis, vectorize=False, randomness="different")
        return Sampled(model, phis, context, log_weights, z)


@dataclass(frozen=True)
class HeadMode(Adaptation):
    """The most probable last layer of a `BNN`, by Newton's method, for few-shot classification.

    A Gaussian prior over a linear layer does not know that each class is one cluster of features,
    so the full posterior picks the right class with too little confidence. The mode, with the
    likelihood to a higher power, mends that.

    Args:
        power: multiplies the likelihood's power. Choose it on validation tasks.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        check_positive("power", self.power)

    def check(self, model: Model) -> None:
        bnn = cast("BNN", model)
        if not hasattr(model, "net") or bnn.net.lower_size or bnn.response.noise_size:
            raise ModelError(
                "HeadMode needs a BNN for classes or counts in which only the head adapts. Use "
                'method="map".'
            )

    def adapt(self, model: Model, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        bnn, rest = cast("BNN", model), power.new_zeros(len(power), 1, 0)

        def one_prior(phi: Sites) -> Tensor:
            features = bnn.hypotheses.features(phi, context)
            return _Heads.of(bnn, phi, context, features, self.power * power, rest).mode()

        with torch.no_grad():
            z = over_rows(one_prior, phis, vectorize=False)
        return Sampled(model, phis, context, z.new_zeros(z.shape[:-1]), z)


def _rest_size(model: "BNN") -> int:
    return model.net.lower_size + (0 if model.response.is_gaussian else model.response.noise_size)


def _draws_a_part(model: "BNN") -> bool:
    return _rest_size(model) > 0


class _Prior(NamedTuple):
    """One moment of the prior over z, in the parts that are treated differently."""

    lower: Tensor
    head: Tensor  # (C, F)
    noise: Tensor

    @classmethod
    def moments(cls, model: "BNN", phi: Sites) -> list["_Prior"]:
        """The mean and the standard deviation."""
        network = model.net
        size = len(network.own.start)
        return [
            cls(z[..., : network.lower_size], network.head(z[..., :size]), z[..., size:])
            for z in model.prior_moments(phi)
        ]


@dataclass(frozen=True)
class _Heads:
    """The linear problems of B tasks, for L draws of the rest each: outputs = offset + design ε."""

    model: "BNN"
    phi: Sites
    batch: Batch
    power: Tensor
    loc: _Prior
    scale: _Prior
    lower: Tensor  # (B, L, lower_size)
    noise: Tensor  # (B, L, noise_size); unused if the noise is integrated out
    design: Tensor  # (B, L, C, M, F)
    offset: Tensor  # (B, L, M, C)

    @classmethod
    def of(
        cls, model: "BNN", phi: Sites, batch: Batch, features: Tensor, power: Tensor, rest: Tensor
    ) -> "_Heads":
        """`rest`, (B, L, ...), is standard normal noise for what is not integrated out."""
        network, (loc, scale) = model.net, _Prior.moments(model, phi)
        lower = loc.lower + scale.lower * rest[..., : network.lower_size]
        noise = loc.noise.expand(*rest.shape[:2], -1)
        if not model.response.is_gaussian:
            noise = noise + scale.noise * rest[..., network.lower_size :]
        last = network.with_bias(model.hypotheses.last_features(phi, lower, features))
        last = last.expand(*rest.shape[:2], -1, -1)
        design, offset = last[:, :, None] * scale.head[:, None], last @ loc.head.mT
        return cls(model, phi, batch, power, loc, scale, lower, noise, design, offset)

    def log_evidence(self, rounds: int) -> Tensor:
        """ln Z given each draw of the rest, (B, L)."""
        if not self.model.response.is_gaussian:
            return self._variational(rounds).bound
        problem, log_jacobian = self._gaussian
        return problem.log_evidence().sum(-1) + (self.power * log_jacobian)[:, None]

    def draw(self, count: int, rounds: int) -> tuple[Tensor, Tensor]:
        """Hypotheses from the posterior, (B, L, count, D), and `log_evidence`."""
        outputs, features = self.loc.head.shape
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
        head = self.loc.head + self.scale.head * standard.transpose(-3, -2).to(noise)
        parts = self.lower[:, :, None], self.model.net.head_vector(head), noise
        return torch.cat([part.expand(*head.shape[:3], -1) for part in parts], -1), log_evidence

    def mode(self) -> Tensor:
        """The head's most probable weights, (B, L, size)."""
        cold = replace(self, power=self.power * _COLD, design=self.design / math.sqrt(_COLD))
        fitted = cold._variational(_ROUNDS_TO_PREDICT)
        centre = fitted.draw(torch.zeros_like(self.loc.head[:, None]).double())[..., 0, :]
        step = self.scale.head * centre.to(self.power) / math.sqrt(_COLD)
        return self.model.net.head_vector(self.loc.head + step)

    @cached_property
    def _gaussian(self) -> tuple[GaussianProblem, Tensor]:
        """A problem for each task, draw and output, in units in which the noise is even."""
        response, mask = self.model.response, self.batch.mask[..., None]
        y = self.batch.y.reshape(*self.batch.mask.shape, response.outputs)
        y, log_slope = response.likelihood.from_targets(response.constants(self.phi), y)
        profile = response.profile(self.phi, self.batch.x)
        profile = torch.zeros_like(y) if profile is None else profile
        weight = ((-profile).exp() * mask).mT[:, None]
        problem = GaussianProblem(
            self.design * weight[..., None],
            (y[:, None] - self.offset).mT * weight,
            self.batch.sizes[:, None, None],
            self.power[:, None, None],
            self.loc.noise,
            self.scale.noise,
            NOISE_FLOOR**2,
        )
        return problem, ((log_slope - profile) * mask).sum((-2, -1))

    def levels(self, count: int) -> GaussianLayer:
        """The posterior at `count` evenly spread quantiles of each output's noise."""
        ranks = torch.rand(len(self.loc.head), count).argsort(-1).to(self.offset.device)
        return self._gaussian[0].posterior((ranks + 0.5) / count)

    def _variational(self, rounds: int) -> VariationalLayer:
        values = self.model.hypotheses.likelihood_values(self.phi, self.noise, self.batch)

        def expectation(
            centre: Tensor, spread: Tensor, y: Tensor, weight: Tensor, *given: Tensor
        ) -> Tensor:
            response = self.model.response
            if isinstance(response.likelihood, Categorical):
                terms = expected_log_softmax(centre, spread).gather(-1, y.long()[..., None])
            else:
                nodes, shares = normal_grid(centre, spread.diagonal(dim1=-2, dim2=-1))
                fn = response.distribution(nodes, dict(zip(values, given, strict=True)))
                terms = (shares * fn.log_prob(y).reshape(nodes.shape)).sum(0)
            return (terms.sum(-1) * weight).sum(-1)

        shape = self.offset.shape[:2]
        y, weight = (
            each[:, None].expand(*shape, *each.shape[1:]).double()
            for each in (self.batch.y, self.power[:, None] * self.batch.mask)
        )
        given = (value.double() for value in values.values())
        return fit_layer(self.design, self.offset, rounds, expectation, y, weight, *given)


@dataclass(frozen=True, eq=False)
class GaussianHeads(Adapted):
    """Exact posteriors of the head at L values of the noise: a `GaussianLayer` over (K, B, C)."""

    model: "BNN"
    noise: Tensor
    variance: Tensor
    mean: Tensor
    directions: Tensor
    eigenvalues: Tensor

    @classmethod
    def of(cls, model: "BNN", phis: Sites, context: Batch, power: Tensor) -> "GaussianHeads":
        """Condition K priors on B contexts."""

        def one_prior(phi: Sites) -> tuple[Tensor, ...]:
            features, rest = model.hypotheses.features(phi, context), power[:, None, None][..., :0]
            layer = _Heads.of(model, phi, context, features, power, rest).levels(_NOISE_LEVELS)
            return tuple(part[:, 0] for part in layer)

        with torch.no_grad():
            parts = over_rows(one_prior, phis, vectorize=False, randomness="different")
        log_weights = power.new_full((*parts[0].shape[:2], _NOISE_LEVELS), -math.log(_NOISE_LEVELS))
        return cls(model, phis, context, log_weights, *parts)

    @property
    def layer(self) -> GaussianLayer:
        return GaussianLayer(
            self.noise, self.variance, self.mean, self.directions, self.eigenvalues
        )

    def predict(self, query: Batch) -> Mixture:
        model, hypotheses = self.model, self.model.hypotheses

        def one_prior(phi: Sites, layer: GaussianLayer) -> tuple[Tensor, Tensor, Sites]:
            loc, scale = _Prior.moments(model, phi)
            last = hypotheses.last_features(phi, loc.lower, hypotheses.features(phi, query))
            last = model.net.with_bias(last)
            design = (last * scale.head[:, None]).double()
            mean = last @ loc.head.mT + (layer.mean @ design.mT).movedim(1, -1).to(last)
            variance = layer.variance_along(design).movedim(1, -1).to(last)
            own = loc.noise + scale.noise * layer.noise.mT.to(last)
            return mean, variance, hypotheses.likelihood_values(phi, own, query)

        found = over_rows(one_prior, self.phis, self.layer, vectorize=False)
        mean, variance, values = by_component(found)
        return _Normals(self, query, Outputs(model.response, mean, values), variance)

    def draw(self, components: Tensor) -> Tensor:
        z = self.log_weights.new_empty(*components.shape, self.model.hypotheses.size())
        priors, levels = components // _NOISE_LEVELS, components % _NOISE_LEVELS
        for k in priors.unique().tolist():
            loc, scale = _Prior.moments(self.model, {n: v[k] for n, v in self.phis.items()})
            layer = GaussianLayer(*(part[k] for part in self.layer)).at(levels.T[:, None])
            standard = layer.draw(torch.randn_like(layer.mean)).permute(2, 0, 1, 3).to(z)
            head = self.model.net.head_vector(loc.head + scale.head * standard)
            noise = loc.noise + scale.noise * layer.noise.permute(2, 0, 1).to(z)
            z = torch.cat([head, noise], -1).where((priors == k)[..., None], z)
        return z


@dataclass(frozen=True)
class _Normals(Mixture):
    """Gaussian components, (K·L, B, Q, C), whose points share one uncertain function."""

    adapted: GaussianHeads
    query: Batch
    at_mean: Outputs
    variance: Tensor

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return self._widened.apply(statistic, y)

    def noise_variance(self) -> Tensor:
        return self.at_mean.noise_variance()

    def draw(self, components: Tensor) -> Tensor:
        adapted, hypotheses = self.adapted, self.adapted.model.hypotheses
        z, priors = adapted.draw(components).transpose(0, 1), components // _NOISE_LEVELS
        outputs = z.new_empty(len(components), *self.variance.shape[1:])
        for k in priors.unique().tolist():
            phi = {name: value[k] for name, value in adapted.phis.items()}
            found = hypotheses.outputs_at(phi, z, hypotheses.features(phi, self.query))
            outputs = found.transpose(0, 1).where((priors == k)[..., None, None], outputs)
        return self.at_mean.draw_at(outputs, components)

    @cached_property
    def _widened(self) -> Outputs:
        values = self.at_mean.values
        stddev = (self.variance + values["noise"].square()).sqrt()
        return replace(self.at_mean, values=values | {"noise": stddev})
