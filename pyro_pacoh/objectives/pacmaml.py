"""PACMAML, and PACOH by the same first-order estimator (Ding et al. 2021)."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
from torch import Tensor

from ..errors import InputError, ModelError
from ..inference.sgld import SGLD
from ..model.base import Defaults, Model
from ..model.gaussian.declared import Declared
from ..model.gaussian.exact import Conjugate
from ..model.gaussian.last_layer import HeadMode, only_head_adapts
from ..model.objectives import Fidelity, Objective
from ..model.sampling import ImportanceSampling, WeightedDraws, for_all_priors
from ..model.solver import Exact, Optimised, TaskSolver
from ..model.temperatures import Temperatures
from ..runtime.isolation import seeded
from ..runtime.tracing import Sites
from ..settings import check_count, check_part, check_positive
from ..tasks import Batch, Tasks
from ..tasks.few_shot import is_few_shot
from .descent import Descent
from .offsets import Offsets, check_has_weights
from .subsets import Subsets

_SAMPLER = Optimised(SGLD(), steps=20, learning_rate=0.05)
# Few-shot classes need a mode: the noise of samples shrinks the prior before a feature is learned.
# A few points are separable, so the mode's margins grow only with the logarithm of the power.
_MODE, _HEAD_MODE = Descent(proximal=True), HeadMode(16384.0)
# Small subsets add noise, which takes more tasks and steps to average out. In closed form these are
# cheap. Beyond a small size the noise falls, and the cost rises.
_MIN_BATCH, _SMALL_SUBSET = 10, 8
_STEP_FACTOR, _LEAST_FACTOR = 3, 2 / 3
_LARGEST_WHOLE_TASK, _SCORED_ROWS = 128, 48
_MAX_FOR_IMPORTANCE_SAMPLING = 32  # parameters per task, as it needs their Hessian
# Classes times points, over all of a task's subsets. The cost of a mode grows with its cube.
_MOST_LOGITS = 400


@dataclass(frozen=True)
class PACMAML(Objective):
    """Adapt on a subset S′ of a new task's size, and score on the whole task S.

    The term is −βW2 = ln Z_α(S′) − β L̂(Q, S) + α L̂(Q, S′), where Q is the Gibbs posterior of S′ at
    α. It suits training tasks that are larger than the tasks met later.

    Args:
        estimator: `Exact()` for a linear Gaussian model's closed form. `HeadMode(power)` for the
            most probable last layer, with its exact gradient, at α and β times the power.
            `ImportanceSampling()` for up to a few dozen parameters a task. `Optimised(SGLD())` or
            `Optimised(SVGD())` for the paper's first-order gradient on those samples, which is
            biased but needs no memory for its steps; `Descent(proximal=True)` for the same at the
            posteriors' modes. The default is the first that suits the model. Few-shot classes
            always get a mode.
        subsets: how S′ is chosen; `Subsets(by="day")` takes the earliest days, as a forecast
            does. `fit`'s `context_size` gives its size m′.
        alpha: α; by default m′, which leaves the likelihood as it is. `GP` and `Linear` learn their
            noise, and W2 counts Q's whole variance as error, so they predict better at a lower
            temperature: for them α = √(m′ m̄), where m̄ is the harmonic mean of the task sizes.
        scored_rows: how many random rows of a task stand for all in a step of the closed form. The
            term stays unbiased. By default all are scored, or 48 if a task has more than 128.

    >>> PACMAML(Optimised(SGLD(), steps=6)).fidelity
    'surrogate'
    """

    estimator: Exact | HeadMode | WeightedDraws | Optimised | Descent | None = None
    subsets: Subsets = field(default_factory=Subsets)
    alpha: float | None = None
    scored_rows: int | None = None

    name = "pacmaml"
    is_chosen_by_name = True

    def __post_init__(self) -> None:
        if not isinstance(self.estimator, Exact | HeadMode | WeightedDraws | None):
            _check_sampler(
                "estimator", self.estimator, "Exact(), HeadMode(), ImportanceSampling(), "
            )
        check_part("subsets", self.subsets, Subsets, "Subsets(5)")
        if self.alpha is not None:
            check_positive("alpha", self.alpha)
        if self.scored_rows is not None:
            check_count("scored_rows", self.scored_rows, least=3)

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        subsets = self.subsets.complete(tasks, context_size)
        estimator = self.estimator or _suited(model, tasks, subsets)
        estimator.check(model)
        if not estimator.is_exact:
            if self.scored_rows:
                raise InputError("Only PACMAML's closed form samples rows. Leave out scored_rows=.")
            check_has_weights(model, tasks, "PACMAML without a closed form")
        elif not _has_closed_form(model):
            raise ModelError(
                f"PACMAML has no closed form for {type(model).__name__}. Leave out estimator=."
            )
        alpha, size = self.alpha, subsets.size
        if alpha is None and size and estimator.is_exact and isinstance(model.gaussian, Declared):
            alpha = round(math.sqrt(size * max(size, 1 / float((1 / tasks.sizes).mean()))), 2)
        is_large = estimator.is_exact and tasks.sizes.max() > _LARGEST_WHOLE_TASK
        rows = self.scored_rows or (_SCORED_ROWS if is_large else None)
        return replace(self, estimator=estimator, subsets=subsets, alpha=alpha, scored_rows=rows)

    def for_fixed_noise(self) -> Self:
        return replace(self, scored_rows=None)  # the same sample in every step would be biased

    def adjust(self, defaults: Defaults) -> Defaults:
        if not (self.estimator and self.estimator.is_exact):
            return defaults
        noise = min(1, _SMALL_SUBSET / (self.subsets.size or 1))
        factor, (least, most) = max(_LEAST_FACTOR, _STEP_FACTOR * noise), defaults.span
        return replace(
            defaults,
            batch_size=max(defaults.batch_size, round(_MIN_BATCH * noise)),
            steps=round(factor * defaults.steps),
            span=(1.0 if factor > 1 else least, most),  # few tasks do not lessen the subsets' noise
        )

    @property
    def fidelity(self) -> Fidelity:
        return "surrogate" if isinstance(self.estimator, Optimised | Descent) else "noisy"

    def adaptation(self, model: Model) -> TaskSolver:
        return self.estimator if isinstance(self.estimator, HeadMode) else super().adaptation(model)

    def adaptation_candidates(self) -> list[TaskSolver]:
        if not isinstance(self.estimator, HeadMode):
            return []
        # Classes that overlap need less confidence than the features can learn to give.
        return [HeadMode(self.estimator.power / 8**k) for k in range(1, 8)]

    def power(self, temperatures: Temperatures) -> float:
        return self.alpha / self.subsets.size if self.alpha and self.subsets.size else 1.0

    def __call__(
        self, model: Model, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        if isinstance(self.estimator, HeadMode):
            return self._at_modes(self.estimator, model, phi, batch, temperatures)
        subset, rest = self.subsets.draw(batch)
        whole = batch, temperatures.powers(batch.sizes)
        part = subset, torch.full_like(batch.sizes, self.power(temperatures))
        match self.estimator:
            case WeightedDraws():
                return _weighted(self.estimator, model, phi, whole, part)
            case Optimised() | Descent():
                return _first_order(self.estimator, model, phi, whole, part)
        rows, powers = _scored(part, (rest, whole[1]), self.scored_rows)
        log_evidence, terms = cast(Conjugate, model.closed_form).expected_log_likelihoods(
            phi, *part, rows
        )
        return log_evidence + (powers * rows.extras.get("weights", 1) * terms).sum(-1)

    def _at_modes(
        self, mode: HeadMode, model: Model, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        """The mean over several subsets, which share the pass through the lower layers."""
        rows, mask = self.subsets.several(
            batch, max(1, _MOST_LOGITS // _logits(model, self.subsets))
        )
        power, own = temperatures.powers(batch.sizes), self.power(temperatures) * mask
        terms, is_used = mode.after_subsets(model, phi, batch, power, rows, own), mask.any(-1)
        return (terms * is_used).sum(-1) / is_used.sum(-1).clamp(min=1)


@dataclass(frozen=True)
class FirstOrderPACOH(Objective):
    """PACOH by first derivatives alone: dW1/dp = E_{w ~ Q_β(S)} ∂L̂(p + w, S).

    The gradient is as exact as the samples are, and needs no memory for the sampler's steps. The
    value is not ln Z.

    Args:
        sampler: `Optimised(SGLD())` or `Optimised(SVGD())`, with their steps; or
            `Descent(proximal=True)` for the posterior's mode alone. The default is the mode for
            few-shot classes, and else `SGLD`.
    """

    sampler: Optimised | Descent | None = None

    name = "pacoh-first-order"
    is_chosen_by_name = True
    fidelity = "surrogate"

    def __post_init__(self) -> None:
        if self.sampler is not None:
            _check_sampler("sampler", self.sampler)

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        super().complete(model, tasks, context_size)
        return replace(self, sampler=self.sampler or (_MODE if is_few_shot(tasks) else _SAMPLER))

    def __call__(
        self, model: Model, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        power, offsets = temperatures.powers(batch.sizes), Offsets(model, phi, batch)
        u = offsets.of(_samples(self.sampler or _SAMPLER, model, phi, batch, power))
        return offsets.log_joint(u, power).mean(-1)


def _check_sampler(name: str, sampler: object, others: str = "") -> None:
    if not (isinstance(sampler, Optimised) or (isinstance(sampler, Descent) and sampler.proximal)):
        raise InputError(
            f"{name} must be {others}samples such as Optimised(SGLD(), steps=6), or "
            f"Descent(proximal=True), not {sampler!r}."
        )


def _has_closed_form(model: Model) -> bool:
    """Whether a Gibbs posterior is Gaussian, and holds for rows beside its own."""
    program = model.gaussian
    if not program or program.continues_context:
        return False
    return program.structure.is_exact and not program.structure.has_noise_level


def _suited(
    model: Model, tasks: Tasks, subsets: Subsets
) -> Exact | HeadMode | WeightedDraws | Optimised | Descent:
    if _has_closed_form(model):
        return Exact()
    if is_few_shot(tasks):
        is_quick = only_head_adapts(model) and _logits(model, subsets) <= _MOST_LOGITS
        return _HEAD_MODE if is_quick else _MODE
    is_small = model.hypotheses.size() <= _MAX_FOR_IMPORTANCE_SAMPLING
    return ImportanceSampling() if is_small else _SAMPLER


def _logits(model: Model, subsets: Subsets) -> int:
    return len(model.data.schema.classes or [0]) * (subsets.size or 1)


# Some points of each task, and the power of their likelihood.
Tempered = tuple[Batch, Tensor]


def _scored(part: Tempered, others: Tempered, most: int | None) -> tuple[Batch, Tensor]:
    """The rows of −β L̂(Q, S) + α L̂(Q, S′), and each one's factor, given S′ and the rest of S.

    If there are more than `most`, a third of that many are drawn from S′ and the others from the
    rest, with factors that make up for the rows left out.
    """
    (subset, subset_power), (rest, power) = part, others
    rows, split = subset.joined(rest), subset.mask.shape[1]
    inside, outside = (power - subset_power)[:, None] * subset.mask, power[:, None] * rest.mask
    powers = torch.cat([inside, outside], 1)
    if most is None or rows.mask.shape[1] <= most:
        return rows, powers
    keys = torch.rand(powers.shape, device=powers.device) + ~rows.mask  # padding comes last
    few, chosen, factors = min(split, most // 3), [], []
    for start, stop, count in ((0, split, few), (split, None, most - few)):
        chosen.append(start + keys[:, start:stop].argsort(-1)[:, :count])
        present = rows.mask[:, start:stop].sum(-1, keepdim=True).to(powers)
        factors.append((present / count).clamp(min=1).expand_as(chosen[-1]))
    points = torch.cat(chosen, 1)
    return rows.take(points=points), powers.gather(1, points) * torch.cat(factors, 1)


def _weighted(
    estimator: WeightedDraws, model: Model, phi: Sites, whole: Tempered, part: Tempered
) -> Tensor:
    z, log_weights = estimator.weighted(model, phi, *part, estimator.samples, False)
    log_weights = log_weights.nan_to_num(-math.inf, neginf=-math.inf)
    on_whole, on_part = (
        power[:, None] * model.hypotheses.score(phi, z, batch)[1] for batch, power in (whole, part)
    )
    shares = log_weights.softmax(-1)
    gain = (shares * (on_whole - on_part).where(shares > 0, 0)).sum(-1)
    return log_weights.logsumexp(-1) - math.log(estimator.samples) + gain


def _first_order(
    sampler: Optimised | Descent, model: Model, phi: Sites, whole: Tempered, part: Tempered
) -> Tensor:
    """With J the log joint, the gradient is E_α ∇J(S) + (E_β − E_α) ∇J(S′), at fixed offsets.

    The difference approximates the change of Q_α with φ, to first order in Q_β/Q_α.
    """
    on_whole, on_part = Offsets(model, phi, whole[0]), Offsets(model, phi, part[0])
    seed = int(torch.randint(2**62, ()))  # common noise, which cancels in the difference
    with seeded(seed):
        from_part = on_whole.of(_samples(sampler, model, phi, *part))
    with seeded(seed):
        from_whole = on_whole.of(_samples(sampler, model, phi, *whole))
    after, before = (on_part.log_joint(u, part[1]) for u in (from_whole, from_part))
    change = (after - before).mean(-1)
    return on_whole.log_joint(from_part, whole[1]).mean(-1) + change - change.detach()


def _samples(
    sampler: Optimised | Descent, model: Model, phi: Sites, batch: Batch, power: Tensor
) -> Tensor:
    """Hypotheses z, (B, L, D), from the Gibbs posteriors, without a graph."""
    return for_all_priors(lambda phis: (sampler.adapt(model, phis, batch, power).z,), phi)[0]  # type: ignore[attr-defined]
