"""The bound with a point mass q for each task's posterior: MAML, Reptile and their kin.

Under the prior N(p, σ²), task i's term is −β_i L̂(q_i, S_i) − ‖p − q_i‖²/(2σ²). The algorithms
differ in how q_i depends on p. Without a proximal descent σ → ∞, and the second part vanishes.
Here q = p + σu.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..inference.map import MAP
from ..model.base import Defaults, Model
from ..model.objectives import Fidelity, Objective
from ..model.solver import TaskSolver
from ..model.temperatures import Temperatures
from ..runtime.batching import outside_vmap
from ..runtime.tracing import Sites
from ..settings import check_count, check_part
from ..tasks import Batch, Tasks
from .conjugate_gradients import newton_step
from .descent import Descent
from .offsets import Offsets, check_has_weights
from .subsets import Subsets


@dataclass(frozen=True)
class InnerLoop:
    """B tasks under one φ, which descend on their support and are scored on their query."""

    descent: Descent
    model: Model
    phi: Sites
    support: Batch
    query: Batch
    power: Tensor
    beta: Tensor

    def search(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """`function` of the descent's target and `tensors`, for all priors at once; no graph."""

        def run(*values: Tensor) -> tuple[Tensor, ...]:
            phis = dict(zip(self.phi, values[len(tensors) :], strict=True))
            target = self.descent.target(self.model, phis, self.support, self.power)
            found = function(target, *values[: len(tensors)])
            return found if isinstance(found, tuple) else (found,)

        results = outside_vmap(run, *tensors, *self.phi.values())
        return results if len(results) > 1 else results[0]

    def slope(self, u: Tensor) -> Tensor:
        """The direction of the descent at u, differentiable in u and φ."""
        slope = self.on_support.slope(u)
        if not self.descent.proximal:
            return slope
        return slope - self.descent.penalty(self.support, self.power) * u

    @cached_property
    def on_support(self) -> Offsets:
        return Offsets(self.model, self.phi, self.support)

    @cached_property
    def on_query(self) -> Offsets:
        return Offsets(self.model, self.phi, self.query)


@dataclass(frozen=True)
class PointMass(Objective):
    """What the point-mass objectives share. They predict a point, and default to `MAP`."""

    descent: Descent = field(default_factory=Descent)
    subsets: Subsets | None = field(default_factory=Subsets)
    disjoint: bool = False

    def __post_init__(self) -> None:
        check_part("descent", self.descent, Descent, "Descent(steps=5, learning_rate=1.0)")
        if self.subsets is not None:
            check_part("subsets", self.subsets, Subsets, "Subsets(5)")

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        check_has_weights(model, tasks, type(self).__name__)
        if self.subsets is None and context_size is None and not self.disjoint:
            return self
        subsets = (self.subsets or Subsets()).complete(tasks, context_size, int(self.disjoint))
        return replace(self, subsets=subsets)

    @property
    def fidelity(self) -> Fidelity:
        return "surrogate"

    def adjust(self, defaults: Defaults) -> Defaults:
        return replace(defaults, methods=(MAP(), *defaults.methods))

    def adaptation(self, model: Model) -> TaskSolver:
        return self.descent

    def __call__(
        self, model: Model, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        support, others = batch, batch
        if self.subsets is not None:
            support, others = self.subsets.draw(batch, int(self.disjoint))
        query = others if self.disjoint else batch
        power, beta = temperatures.powers(batch.sizes), temperatures.betas(batch.sizes)
        inner = InnerLoop(self.descent, model, phi, support, query, power, beta)
        return beta * self._minus_loss(inner)

    @abstractmethod
    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        """−W of each task, with this algorithm's derivative in φ."""

    def _score(self, u: Tensor, points: Offsets, beta: Tensor) -> Tensor:
        fit = points.fit(u)[:, 0]
        return fit - u.square().sum((1, 2)) / (2 * beta) if self._has_distance else fit

    @property
    def _has_distance(self) -> bool:
        return self.descent.proximal and not self.disjoint


@dataclass(frozen=True)
class MAML(PointMass):
    """q is a few gradient steps from p on a subset S′, differentiated through (Finn et al. 2017).

    Args:
        descent: the inner loop, on training tasks and on new ones.
        subsets: how S′ is drawn. `fit`'s `context_size` gives its size.
        disjoint: score a task on its other points only, as the textbook algorithm does, and with
            no distance from the prior. The bound scores it on all its points.

    >>> MAML(Descent(steps=1), disjoint=True).fidelity
    'noisy'
    """

    name = "maml"
    is_chosen_by_name = True
    fidelity = "noisy"

    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        u = torch.zeros_like(inner.on_query.centre)
        # The search for safe rates loops on values, which `vmap` forbids, so it comes first.
        for rate in inner.search(self.descent.path)[0].unbind(-1):
            u = u + self.descent.step(rate, inner.slope(u))
        return self._score(u, inner.on_query, inner.beta)


@dataclass(frozen=True)
class FOMAML(PointMass):
    """`MAML` without its second derivatives: the gradient is ∇L̂(q, S). The settings are MAML's."""

    name = "fomaml"
    is_chosen_by_name = True

    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        return self._score(inner.search(self.descent.solve), inner.on_query, inner.beta)


@dataclass(frozen=True)
class ImplicitMAML(PointMass):
    """q minimises L̂(q, S′) + ‖p − q‖²/(2ασ²), and is differentiated implicitly.

    The gradient needs one linear solve, so its memory does not depend on the number of steps
    (Rajeswaran et al. 2019). The other settings are those of `MAML`.

    Args:
        descent: it must be proximal, and long enough to come near the minimum.
        solver_steps: the most steps of conjugate gradients.
    """

    descent: Descent = field(default_factory=lambda: Descent(steps=20, proximal=True))
    solver_steps: int = 5

    name = "imaml"
    is_chosen_by_name = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("solver_steps", self.solver_steps)
        if not self.descent.proximal:
            raise InputError("Implicit MAML needs a minimum: use Descent(..., proximal=True).")

    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        u = inner.search(self.descent.solve)
        outer = (
            inner.on_query.slope(u).detach() - self._has_distance * u / inner.beta[:, None, None]
        )
        step = inner.search(partial(newton_step, steps=self.solver_steps), u, outer)
        # The slope stays zero as φ moves, so du/dφ is the inverse curvature times d(slope)/dφ.
        moved = (step * inner.slope(u)).sum((1, 2))
        return self._score(u, inner.on_query, inner.beta) + moved - moved.detach()


@dataclass(frozen=True)
class Reptile(PointMass):
    """p moves towards q, which is found on the task's own points: dW/dp = (p − q)/(βσ²).

    By default q is k gradient steps from p (Nichol et al. 2018), and kη takes the place of β. Since
    p − q is the sum of the gradients on the way, parameters that do not adapt learn from that
    sum too. With a proximal descent q is the bound's minimiser.

    Args:
        descent: the inner loop, on training tasks and on new ones.
        subsets: by default the descent is on all of a task's points.
    """

    descent: Descent = field(default_factory=lambda: Descent(learning_rate=10.0))
    subsets: Subsets | None = None
    disjoint: bool = field(default=False, init=False, repr=False)

    name = "reptile"
    is_chosen_by_name = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("Reptile's steps", self.descent.steps)

    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        if self.descent.proximal:
            alpha = inner.power * inner.support.sizes
            return self._score(inner.search(self.descent.solve), inner.on_support, alpha)
        rates, u = inner.search(self.descent.path)
        return (rates * inner.on_support.fit(u)).sum(-1) / rates.sum(-1).clamp(min=1e-30)


@dataclass(frozen=True)
class Pretraining(PointMass):
    """q = p: one set of weights for all tasks, which only a new task fine-tunes.

    Args:
        descent: the fine-tuning.
    """

    subsets: Subsets | None = field(default=None, init=False, repr=False)
    disjoint: bool = field(default=False, init=False, repr=False)

    name = "pretraining"
    is_chosen_by_name = True
    fidelity = "exact"

    def complete(self, model: Model, tasks: Tasks, context_size: int | None) -> Self:
        Objective.complete(self, model, tasks, context_size)
        if "classes" in tasks.task_extras:
            raise InputError(
                "Pretraining learns one set of weights for all tasks, but few_shot_tasks numbers "
                'the classes at random, so it would stay at chance. Use "pacmaml" or "maml".'
            )
        return super().complete(model, tasks, None)

    def _minus_loss(self, inner: InnerLoop) -> Tensor:
        return inner.on_query.fit(torch.zeros_like(inner.on_query.centre))[:, 0]
