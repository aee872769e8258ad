"""`LastLayer` and `HeadMode`: solvers for a program that is linear in only some of its latents."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ...errors import ModelError
from ...inference.vi import mirrored_noise
from ...likelihoods import Categorical
from ...likelihoods.quadrature import normal_grid
from ...runtime.batching import over_rows
from ...runtime.tracing import Sites
from ...settings import check_count, check_positive
from ...tasks import Batch
from ..predictive import Adapted, Sampled
from ..solver import Estimate, TaskModel, TaskSolver
from . import exact
from .conditioned import draw_standardised, with_linear_entries
from .declared import Declared
from .layer import VariationalLayer, expected_log_softmax, fit_layer
from .natural_gradient import ROUNDS_TO_PREDICT
from .program import TaskPrior

# To predict: draws of the outer latents for each prior, and of whole hypotheses over all priors.
_OUTER_DRAWS, _DRAWS = 32, 512
_DRAWS_AT_ONCE = 4
# A posterior to this power is as good as its mode.
_COLD = 1e3


@dataclass(frozen=True)
class LastLayer(TaskSolver):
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

    def check(self, model: TaskModel) -> None:
        if not _has_head(model):
            raise ModelError(
                "LastLayer needs a BNN whose network ends in an nn.Linear that adapts whole. "
                "Leave the choice to the model, or use PriorSampling()."
            )

    def estimate(self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor) -> Estimate:
        program: Declared = model.gaussian

        def given(outer: Tensor | None) -> Tensor:
            prior = program.read(phi, batch, outer=outer)
            if program.structure.is_conjugate:
                return exact.log_evidence(prior, batch, power).to(power)
            return _fit_layer(prior, batch, power, self.rounds).bound.to(power)

        if not program.structure.has_outer:
            return Estimate(given(None), torch.full_like(power, math.inf))
        is_outer = program.outer_entries(phi, batch)
        outer = is_outer * torch.randn(self.samples, len(is_outer), **model.data.like)
        return Estimate.from_weights(over_rows(given, outer).T)

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        program: Declared = model.gaussian
        if program.structure.is_exact:
            return exact.Conjugate(program).condition(phis, context, power)
        outers = max(self.samples, _OUTER_DRAWS) if program.structure.has_outer else 1
        count = 2 * math.ceil(_DRAWS / (2 * outers * len(next(iter(phis.values())))))

        def one_prior(phi: Sites) -> tuple[Tensor, Tensor]:
            is_outer = program.outer_entries(phi, context)

            def given(outer: Tensor) -> tuple[Tensor, Tensor]:
                prior = program.read(phi, context, outer=outer)
                standard, log_evidence = self._draw(prior, context, power, count)
                return outer.where(is_outer, standard.to(outer)), log_evidence.expand(count, -1)

            outer = is_outer * mirrored_noise((outers, len(is_outer)), power)
            found = [
                over_rows(given, o, randomness="different") for o in outer.split(_DRAWS_AT_ONCE)
            ]
            standard, log_evidence = (
                torch.cat(parts).flatten(0, 1).transpose(0, 1) for parts in zip(*found, strict=True)
            )
            return _hypotheses(model, phi, standard, context), log_evidence.to(power).log_softmax(
                -1
            )

        with torch.no_grad():
            z, log_weights = over_rows(one_prior, phis, vectorize=False, randomness="different")
        return Sampled(model, phis, context, log_weights, z)

    def _draw(
        self, prior: TaskPrior, context: Batch, power: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Posterior draws of ε, (count, B, D), and ln Z, both given the outer latents."""
        groups, like = prior.functions.layout.groups, prior.functions.own.mean
        if prior.is_conjugate:
            observed = exact.observe(prior, context, power, torch.rand(*groups, 1).to(like))
            if observed.noise is not None:
                observed = observed._replace(noise=observed.noise[:, 0])
            s = like.new_ones(count, len(power), *groups)
            standard = draw_standardised(prior, observed, s, noise=mirrored_noise)
            return standard, exact.log_evidence(prior, context, power)
        layer = _fit_layer(prior, context, power, max(self.rounds, ROUNDS_TO_PREDICT))
        u = layer.draw(mirrored_noise((math.prod(groups), count, layer.basis.shape[-2]), like))
        return with_linear_entries(prior, u.movedim(-2, 0)), layer.bound


@runtime_checkable
class _FindsItsMode(Protocol):
    """The hypotheses of a model that is no `BNN`, but has a head."""

    def head_mode(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class HeadMode(TaskSolver):
    """The most probable last layer, for few-shot classification.

    A Gaussian prior over a linear layer does not know that each class is one cluster of features,
    so the full posterior picks the right class with too little confidence. The mode, with the
    likelihood to a higher power, mends that. It serves a `BNN` in which only the head adapts, an
    `ImageClassifier`, and a `TextClassifier`, whose upper layers then stay at their learned mean.

    Args:
        power: multiplies the likelihood's power. Choose it on validation tasks.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        check_positive("power", self.power)

    def check(self, model: TaskModel) -> None:
        if isinstance(model.hypotheses, _FindsItsMode):
            return
        structure = _has_head(model) and model.gaussian.structure
        if not structure or structure.has_outer or structure.is_conjugate:
            raise ModelError(
                "HeadMode needs a BNN for classes or counts in which only the head adapts. Use "
                'method="map".'
            )

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        def one_prior(phi: Sites) -> Tensor:
            if isinstance(model.hypotheses, _FindsItsMode):
                return model.hypotheses.head_mode(phi, context, self.power * power)
            prior = model.gaussian.read(phi, context)
            layer = _fit_layer(prior, context, self.power * power, ROUNDS_TO_PREDICT, _COLD)
            zeros = layer.mean.new_zeros(layer.basis.shape[-3], 1, layer.basis.shape[-2])
            u = layer.draw(zeros).movedim(-2, 0) / math.sqrt(_COLD)
            return _hypotheses(model, phi, with_linear_entries(prior, u).transpose(0, 1), context)

        with torch.no_grad():
            z = over_rows(one_prior, phis, vectorize=False)
        return Sampled(model, phis, context, z.new_zeros(z.shape[:-1]), z)


def _has_head(model: TaskModel) -> bool:
    return isinstance(model.gaussian, Declared) and model.gaussian.structure.has_head


def _hypotheses(model: TaskModel, phi: Sites, standard: Tensor, batch: Batch) -> Tensor:
    """z at ε, (B, L, D). The sites are independent, so this spares L runs of the network."""
    centre, spread = model.hypotheses.typical(phi, batch)
    return centre[:, None] + spread[:, None] * standard.to(centre)


def _fit_layer(
    prior: TaskPrior, batch: Batch, power: Tensor, rounds: int, cold: float = 1.0
) -> VariationalLayer:
    """With `cold`, the whole posterior is taken to that power."""
    likelihood, functions = prior.likelihood, prior.functions
    is_single, design = not functions.layout.latent_shape, functions.factored().features

    def expectation(
        centre: Tensor, spread: Tensor, y: Tensor, powers: Tensor, *given: Any
    ) -> Tensor:
        if isinstance(likelihood, Categorical):
            terms = expected_log_softmax(centre, spread).gather(-1, y.long()[..., None])[..., 0]
            return (powers * terms).sum(-1)
        nodes, shares = normal_grid(centre, spread.diagonal(dim1=-2, dim2=-1))
        values = dict(zip(prior.values, given, strict=True))
        terms = likelihood.log_prob(values, nodes[..., 0] if is_single else nodes, y)
        terms = (powers * terms).where(powers > 0, 0)
        return (shares * (terms[..., None] if is_single else terms)).sum((0, -2, -1))

    offset, powers = functions.mean, batch.powers(cold * power).double()
    y = batch.y.double().where(powers > 0, likelihood.filler)
    given = [value.expand_as(offset) for value in prior.values.values()]
    if is_single:
        design, offset = design[:, None], offset[..., None]
    return fit_layer(design / math.sqrt(cold), offset, rounds, expectation, y, powers, *given)
