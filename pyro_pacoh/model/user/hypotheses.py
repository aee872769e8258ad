"""The task level of a user's model, whose latents may be discrete, or as many as its points."""

import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from ...errors import ModelError
from ...runtime.batching import Randomness, each_row, over_rows
from ...runtime.joint import WholeTask
from ...runtime.tracing import Run, RunAt, RunTypical, Sites, total
from ...tasks import Batch
from ..capabilities import Capabilities
from ..hypotheses import Hypotheses, expanded
from ..program import Program
from .terms import by_row, weighted_terms


class UserProgram(Program, Protocol):
    """What a `MetaModel` has beyond the three functions. It documents the members."""

    @property
    def example(self) -> Batch: ...

    def context(self) -> AbstractContextManager[Any]: ...

    def unweighted(self, extras: Mapping[str, Tensor]) -> Sites: ...

    def joint(self, phi: Sites, task: Batch) -> None: ...

    def check_gaps(self, extras: Mapping[str, Tensor]) -> None: ...


@dataclass(frozen=True)
class UserHypotheses(Hypotheses):
    """The tasks of a batch may differ in their number of latents; z is then padded at its end."""

    model: UserProgram

    @property
    def capabilities(self) -> Capabilities:
        """What the model's code allows."""
        return self.model.data.capabilities

    @property
    def choices(self) -> Tensor:
        values = itertools.product(*map(range, self.capabilities.discrete))
        return torch.tensor(list(values), **self.model.data.like)

    def over_tasks(
        self, function: Callable[..., Any], *arguments: Any, randomness: Randomness = "same"
    ) -> Any:
        if self.can_vectorize and self.capabilities.can_vectorize_tasks:
            return over_rows(function, *arguments, randomness=randomness)
        return tree_map(_stacked, *each_row(function, arguments, randomness))

    def size(self, task: Batch | None = None) -> int:
        """D, for `task` or else for a task of one point."""
        phi = RunTypical().call(self.model.hyper_prior)
        return len(self.typical_of(phi, task or self.model.example)[0])

    def typical_of(
        self, phi: Sites, task: Batch, choice: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`typical` for one task; by default with every discrete site at its first value."""
        run = RunTypical(self.choices[0] if choice is None else choice)
        run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
        centre, spread = run.centre_and_spread()
        return centre.to(task.y), spread.to(task.y)

    def typical(self, phi: Sites, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.capabilities.discrete:
            raise ModelError(
                "A task of this model has a discrete latent, which no gradient can move. Leave out "
                'objective= and method=, or use PACOH() and method="importance": they enumerate it.'
            )
        return self.over_tasks(lambda task: self.typical_of(phi, task), batch)

    def typical_by_choice(self, phi: Sites, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.capabilities.discrete:
            return super().typical_by_choice(phi, batch)

        def each_choice(task: Batch) -> Any:
            found = self.over(lambda choice: self.typical_of(phi, task, choice), self.choices)
            return tree_map(lambda part: part.T, found)

        return tree_map(lambda part: part.mT, self.over_tasks(each_choice, batch))

    def draw(self, phi: Sites, batch: Batch, count: int) -> Tensor:
        def one(task: Batch) -> Tensor:
            run = Run()
            run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
            return run.unconstrained().to(task.y)

        def several(task: Batch) -> Tensor:
            return self.independently(lambda _: one(task), torch.arange(count)).T

        try:
            return self.over_tasks(several, batch, randomness="different").mT.contiguous()
        except RuntimeError:  # as in `independently`; a module made in the prior draws in place
            return tree_map(_stacked, *each_row(several, (batch,), "different")).mT

    def score(self, phi: Sites, z: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._scores(phi, z, batch, RunAt.log_prior)

    def log_likelihood(self, phi: Sites, z: Tensor, batch: Batch) -> Tensor:
        return self._scores(phi, z, batch, lambda run: batch.y.new_zeros(()))[1]

    def _scores(
        self, phi: Sites, z: Tensor, batch: Batch, prior_of: Callable[[RunAt], Tensor]
    ) -> tuple[Tensor, Tensor]:
        capabilities = self.capabilities
        may_be_padded = capabilities.can_pad or capabilities.can_pad_evidence

        def one(row: Tensor, task: Batch) -> tuple[Tensor, Tensor]:
            run = RunAt(row)
            run.call(self.model.joint, phi, task)
            with self.model.context():
                log_prior = prior_of(run)
                terms = [site.log_prob() for site in run.observed.values()]
            if (used := sum(run.sizes)) < len(row):
                log_prior = log_prior + _unit_normal(row[used:] - 1).sum()
            if not terms:
                return log_prior, torch.zeros_like(log_prior)
            if may_be_padded:
                site_per_point = capabilities.site_per_point and len(terms) > 1
                terms = [by_row(terms, len(task.x), site_per_point).where(task.mask, 0)]
            return log_prior, total(terms)

        return self.over_tasks(
            lambda rows, task: self.over(lambda row: one(row, task), rows), z, batch
        )

    def values(self, phi: Sites, z: Tensor, task: Batch) -> Sites:
        axes = self.capabilities.task_axes or {}
        found = super().values(phi, z, task)
        return {name: v.squeeze(axes[name]) if name in axes else v for name, v in found.items()}

    def observed(self, hypothesis: Any, task: Batch) -> Run:
        """The likelihood's own sites, before weights and unmeasured targets are allowed for."""
        run, extras = Run(), self.model.unweighted(task.extras)
        run.call(self.model.likelihood, hypothesis, task.x, task.y, **extras)
        return run

    def log_densities(self, hypothesis: Any, task: Batch, known: Tensor) -> Tensor:
        """Each row's density of its `known` targets, with the likelihood's factors and masks."""
        sites = [
            site._replace(scale=1.0) for site in self.observed(hypothesis, task).observed.values()
        ]
        capabilities = self.capabilities
        if not any(site.is_factor for site in sites):
            capabilities = Capabilities(site_per_point=capabilities.site_per_point)
        with self.model.context():
            return weighted_terms(sites, len(task.x), {"observed": known}, capabilities)

    def row_log_likelihood(self, hypothesis: Any, task: Batch) -> Tensor:
        if self.capabilities.predicts != "distribution":
            return torch.full_like(task.mask, math.nan, dtype=task.y.dtype)
        known = task.extras.get("observed", torch.ones_like(task.y, dtype=torch.bool))
        found = self.log_densities(hypothesis, task, known) * task.extras.get("weights", 1)
        has_rows = self.capabilities.has_row_terms or not self.capabilities.has_factors
        return (
            found
            if has_rows and found.dim()
            else torch.full_like(task.mask, math.nan, dtype=found.dtype)
        )

    def outputs(self, hypothesis: Any, task: Batch) -> list[Distribution]:
        self.check_predicts()
        capabilities = self.capabilities
        if capabilities.predicts == "point":
            extras = self.model.unweighted(task.extras)
            return [
                dist.Delta(Run().call(self.model.likelihood, hypothesis, task.x, task.y, **extras))
            ]
        if capabilities.predicts == "joint":
            (site,) = (
                s for s in self.observed(hypothesis, task).observed.values() if not s.is_factor
            )
            return [WholeTask(site.fn, task.y)]
        if capabilities.site_per_point and len(task.x) > 1:  # each may depend on those before it
            run = Run()
            run.call(self.model.likelihood, hypothesis, task.x, None, **task.extras)
            return [expanded(site.fn, task.y.shape[1:]) for site in run.latent.values()]
        return super().outputs(hypothesis, task)

    def simulate(self, hypothesis: Any, task: Batch) -> Tensor:
        self.check_predicts()
        if self.capabilities.predicts == "point":
            return self.outputs(hypothesis, task)[0].mean
        if self.capabilities.predicts == "joint":
            return self.outputs(hypothesis, task)[0].sample()
        return super().simulate(hypothesis, task)

    def check_predicts(self) -> None:
        """Refuse a model that can only be fitted and adapted."""
        if reason := self.capabilities.cannot_predict:
            raise ModelError(f"This model can be fitted and adapted, but cannot predict. {reason}")


def _unit_normal(values: Tensor) -> Tensor:
    return -(values.square() + math.log(2 * math.pi)) / 2


def _stacked(*parts: Tensor) -> Tensor:
    """Pads a first axis with ones: the centre and the spread of an entry that no site reads."""
    if all(part.shape == parts[0].shape for part in parts):
        return torch.stack(parts)
    size = max(len(part) for part in parts)
    return torch.stack([torch.cat([p, p.new_ones(size - len(p), *p.shape[1:])]) for p in parts])
