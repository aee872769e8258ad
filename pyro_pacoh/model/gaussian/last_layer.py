"""`LastLayer` and `HeadMode`: solvers for a program that is linear in only some of its latents."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ...errors import ModelError
from ...inference.vi import mirrored_noise
from ...likelihoods import Categorical, Likelihood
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
from .layer import VariationalLayer, expected_log_softmax, find_mode, fit_layer
from .natural_gradient import ROUNDS_TO_PREDICT
from .program import TaskPrior
from .propagation import censored_draws
from .variational import pseudo_observations, targets_of

# To predict: draws of the outer latents for each prior, and of whole hypotheses over all priors.
_OUTER_DRAWS, _DRAWS = 32, 512
_DRAWS_AT_ONCE = 4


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
            return _Head.of(prior, batch, power).fit(self.rounds).bound.to(power)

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
        layer = _Head.of(prior, context, power).fit(max(self.rounds, ROUNDS_TO_PREDICT))
        if "censored" in prior.values:  # where the best Gaussian is far too narrow
            targets = targets_of(prior, context, power)
            y, precision = pseudo_observations(prior.functions, targets, self.rounds, True)
            u = censored_draws(prior.functions.factored(), targets, y, precision, count)
            return with_linear_entries(prior, u), layer.bound
        u = layer.draw(mirrored_noise((math.prod(groups), count, layer.basis.shape[-2]), like))
        return with_linear_entries(prior, u.movedim(-2, 0)), layer.bound


@runtime_checkable
class _FindsItsMode(Protocol):
    """The hypotheses of a model that is no `BNN`, but has a head."""

    @property
    def is_head(self) -> bool: ...

    def head_mode(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor: ...

    def head_design(self, phi: Sites, batch: Batch) -> Tensor: ...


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
        if not (isinstance(model.hypotheses, _FindsItsMode) or only_head_adapts(model)):
            raise ModelError(
                "HeadMode needs a BNN for classes or counts in which only the head adapts. Use "
                'method="map".'
            )

    def adapt(self, model: TaskModel, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        def one_prior(phi: Sites) -> Tensor:
            if isinstance(model.hypotheses, _FindsItsMode):
                return model.hypotheses.head_mode(phi, context, self.power * power)
            prior = model.gaussian.read(phi, context)
            u = _Head.of(prior, context, self.power * power).mode()[None]
            return _hypotheses(model, phi, with_linear_entries(prior, u).transpose(0, 1), context)

        with torch.no_grad():
            z = over_rows(one_prior, phis, vectorize=False)
        return Sampled(model, phis, context, z.new_zeros(z.shape[:-1]), z)

    def after_subsets(
        self, model: TaskModel, phi: Sites, batch: Batch, power: Tensor, rows: Tensor, own: Tensor
    ) -> Tensor:
        """power·ln p(S | u) − ‖u‖²/(2·self.power) at the mode u of each of R subsets, (B, R).

        The subsets' `rows`, (B, R, m′), have the powers `own`. The lower layers run once for all.
        """
        if isinstance(model.hypotheses, _FindsItsMode):
            head = _Head.of_softmax(model.hypotheses.head_design(phi, batch), batch)
        else:
            head = _Head.of(model.gaussian.read(phi, batch), batch, torch.ones_like(power))
        u = head.take(rows, self.power * own).mode()
        whole = head.take(
            torch.arange(batch.mask.shape[1]).to(rows)[None, None], power[:, None, None]
        )
        return (whole.log_likelihood(u) - u.square().sum((-2, -1)) / (2 * self.power)).to(power)


def only_head_adapts(model: TaskModel) -> bool:
    """Whether all of a task's unknowns are a last layer, which has no closed form."""
    if isinstance(model.hypotheses, _FindsItsMode):
        return model.hypotheses.is_head
    structure = _has_head(model) and model.gaussian.structure
    return bool(structure and not structure.has_outer and not structure.is_conjugate)


def _has_head(model: TaskModel) -> bool:
    return isinstance(model.gaussian, Declared) and model.gaussian.structure.has_head


def _hypotheses(model: TaskModel, phi: Sites, standard: Tensor, batch: Batch) -> Tensor:
    """z at ε, (B, L, D). The sites are independent, so this spares L runs of the network."""
    centre, spread = model.hypotheses.typical(phi, batch)
    return centre[:, None] + spread[:, None] * standard.to(centre)


class _Head(NamedTuple):
    """A linear layer, f = offset + design·ε with ε ~ N(0, I), and the targets that observe it."""

    likelihood: Likelihood
    design: Tensor  # (..., C, m, F)
    offset: Tensor  # (..., m, C)
    y: Tensor
    powers: Tensor  # like y
    values: Sites  # the likelihood's, each like f
    is_single: bool = False  # whether the likelihood takes f without its last axis

    @classmethod
    def of(cls, prior: TaskPrior, batch: Batch, power: Tensor) -> "_Head":
        likelihood, functions = prior.likelihood, prior.functions
        is_single, design = not functions.layout.latent_shape, functions.factored().features
        offset, powers = functions.mean, batch.powers(power).double()
        y = batch.y.double().where(powers > 0, likelihood.filler)
        values = {name: value.expand_as(offset) for name, value in prior.values.items()}
        if is_single:
            design, offset = design[:, None], offset[..., None]
        return cls(likelihood, design.double(), offset.double(), y, powers, values, is_single)

    @classmethod
    def of_softmax(cls, design: Tensor, batch: Batch) -> "_Head":
        design, powers = design.double(), batch.powers(torch.ones_like(batch.sizes)).double()
        return cls(Categorical(), design, torch.zeros_like(design[..., 0].mT), batch.y, powers, {})

    def take(self, rows: Tensor, power: Tensor) -> "_Head":
        """R heads for each of B tasks, which see its `rows`, (B, R, m), each to a `power`."""
        tasks = torch.arange(len(self.y), device=rows.device)[:, None, None]
        powers = self.powers[tasks, rows]
        return self._replace(
            design=self.design[tasks, :, rows].transpose(-3, -2),
            offset=self.offset[tasks, rows],
            y=self.y[tasks, rows],
            powers=powers * (power if powers.dim() == 3 else power[..., None]),
            values={name: value[tasks, rows] for name, value in self.values.items()},
        )

    def fit(self, rounds: int) -> VariationalLayer:
        return fit_layer(self.design, self.offset, rounds, self._expectation, *self._known)

    def mode(self) -> Tensor:
        return find_mode(self.design, self.offset, self._derivatives, *self._known)

    def log_likelihood(self, u: Tensor) -> Tensor:
        """The tempered one at ε = u."""
        f = self.offset + torch.einsum("...cmf,...cf->...mc", self.design, u)
        return self._terms(f, *self._known).flatten(u.dim() - 2).sum(-1)

    @property
    def _known(self) -> tuple[Tensor, ...]:
        return self.y, self.powers, *self.values.values()

    def _terms(self, f: Tensor, y: Tensor, powers: Tensor, *given: Tensor) -> Tensor:
        values = dict(zip(self.values, given, strict=True))
        terms = self.likelihood.log_prob(values, f[..., 0] if self.is_single else f, y)
        return (powers * terms).where(powers > 0, 0)

    def _derivatives(
        self, f: Tensor, y: Tensor, powers: Tensor, *given: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if isinstance(self.likelihood, Categorical):
            logs, powers = f.log_softmax(-1), powers[..., None]
            wanted, chances = powers * (y[..., None] == torch.arange(f.shape[-1]).to(y)), logs.exp()
            found = powers * chances
            curvature = torch.diag_embed(found) - found[..., None] * chances[..., None, :]
            return (wanted * logs).sum((-2, -1)), wanted - found, curvature

        def total(f: Tensor) -> tuple[Tensor, Tensor]:
            value = self._terms(f, y, powers, *given).flatten(f.dim() - 2).sum(-1)
            return value.sum(), value

        slope, pull_back, value = torch.func.vjp(  # type: ignore[misc]
            torch.func.grad(total, has_aux=True), f, has_aux=True
        )
        (curvature,) = pull_back(-torch.ones_like(f))  # each output has a target to itself
        return value, slope, torch.diag_embed(curvature.clamp(min=0))

    def _expectation(
        self, centre: Tensor, spread: Tensor, y: Tensor, powers: Tensor, *given: Tensor
    ) -> Tensor:
        if isinstance(self.likelihood, Categorical):
            terms = expected_log_softmax(centre, spread).gather(-1, y.long()[..., None])[..., 0]
            return (powers * terms).sum(-1)
        nodes, shares = normal_grid(centre, spread.diagonal(dim1=-2, dim2=-1))
        terms = self._terms(nodes, y, powers, *given)
        return (shares * (terms[..., None] if self.is_single else terms)).sum((0, -2, -1))
