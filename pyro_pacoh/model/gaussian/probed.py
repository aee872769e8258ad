"""Reads a latent Gaussian model from plain Pyro code, by differentiating it in its latents."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...likelihoods import Likelihood
from ...parts import Tree
from ...runtime.tracing import Sites
from ...tasks import Batch
from .functions import Functions, Layout
from .observations import Observation, RunObservation
from .processes import LowRank
from .program import Coordinates, GaussianProgram, RunStandardised, TaskPrior, in_double_precision

_FEW_STEPS = 32


class _Linearised(NamedTuple):
    """f = mean + slopes·ε at B tasks' rows, (B, M, *latent_shape), and the likelihood's values."""

    mean: Tensor
    slopes: Tensor
    values: Tree


class _Plan(NamedTuple):
    coordinates: Coordinates
    likelihood: Likelihood


@dataclass(frozen=True, eq=False)
class Probed(GaussianProgram):
    """Any code for one task. It runs at ε = 0 for the mean, and is differentiated in ε."""

    _plans: dict[int, _Plan] = field(default_factory=dict)

    @property
    def continues_context(self) -> bool:
        capabilities = self.model.data.capabilities
        return capabilities.grows or capabilities.follows_context

    def read(self, phi: Sites, rows: Batch, context: Batch | None = None) -> TaskPrior:
        return self._prior(*self._linearised(phi, rows), slice(rows.mask.shape[1]))

    def pair(
        self, phi: Sites, context: Batch, query: Batch, jointly: bool = False
    ) -> tuple[TaskPrior, TaskPrior]:
        if not self.continues_context:
            return super().pair(phi, context, query)
        both, start = context.joined(query), context.mask.shape[1]
        self.check_size(both.mask.shape[1], "A context and a query")
        found = self._linearised(phi, both)
        return self._prior(*found, slice(start)), self._prior(*found, slice(start, None))

    def run(self, run: RunStandardised, phi: Sites, task: Batch) -> Observation:
        """What one task's targets are observed by, at the run's ε."""
        drawn = run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
        observing = RunObservation()
        observing.call(self.model.likelihood, drawn, task.x, None, **task.extras)
        return observing.observation(task.y, self.model.data.capabilities.site_per_point)

    def _linearised(self, phi: Sites, rows: Batch) -> tuple[_Plan, _Linearised]:
        hypotheses = self.model.hypotheses
        if not rows.mask.shape[1]:  # Pyro has no empty plates
            example = self.model.data.example.take([0] * len(rows.mask))
            rows = example._replace(covariates=rows.covariates)
        plan = self._plan(phi, rows)
        size, entries = plan.coordinates.size, plan.coordinates.columns.flatten()

        def at(standard: Tensor, task: Batch) -> tuple[Tensor, tuple[Tensor, Tree]]:
            run = RunStandardised(standard)
            _, f, values = self.run(run, phi, task)
            values = {name: torch.as_tensor(v).to(f).expand_as(f) for name, v in values.items()}
            return f, (f, values if run.df is None else values | {"df": run.df.reshape(())})

        def by_steps(task: Batch) -> _Linearised:
            steps = torch.arange(size) == torch.cat([-torch.ones(1), entries])[:, None]
            f, values = hypotheses.over(lambda step: at(step, task)[1], steps.to(task.y))
            slopes = (f[1:].double() - f[0].double()).movedim(0, -1)
            return _Linearised(f[0], slopes, {name: value[0] for name, value in values.items()})

        def by_gradients(task: Batch) -> _Linearised:
            slopes, (f, values) = torch.func.jacrev(at, has_aux=True)(task.y.new_zeros(size), task)
            return _Linearised(f, slopes[..., entries], values)

        # A step is taken for each latent, and a gradient for each target.
        is_wide = size > max(2 * rows.y[0].numel(), _FEW_STEPS)
        return plan, hypotheses.over_tasks(by_gradients if is_wide else by_steps, rows)

    def _plan(self, phi: Sites, rows: Batch) -> _Plan:
        if (points := rows.mask.shape[1] * self.continues_context) not in self._plans:
            run = RunStandardised(None)
            with torch.no_grad():
                likelihood, f, _ = self.run(run, phi, rows.take(0))
            entries = torch.arange(run.size)
            entries = torch.cat([entries[: run.scale.start or 0], entries[run.scale.stop :]])
            linear: Any = [(0, entries[None] if f.dim() > 1 else entries)]
            self._plans[points] = _Plan(Coordinates(run.size, linear, run.scale), likelihood)
        return self._plans[points]

    def _prior(self, plan: _Plan, found: _Linearised, rows: slice) -> TaskPrior:
        mean, slopes = found.mean[:, rows], found.slopes[:, rows]
        # A row that the code cannot take shows in the mean, and not as a failed factorisation.
        is_finite = slopes.isfinite()
        mean, slopes = mean.where(is_finite.all(-1), torch.nan), slopes.where(is_finite, 0.0)
        layout = Layout(tuple(mean.shape[2:]), mean.dim() > 2)
        own = LowRank(
            layout.inward(mean), slopes.flatten(1, 2)[:, None] if layout.correlated else slopes
        )
        df = found.values["df"].reshape(-1, *layout.groups) if "df" in found.values else None
        values = {name: value[:, rows] for name, value in found.values.items() if name != "df"}
        return in_double_precision(
            TaskPrior(Functions(layout, own), plan.likelihood, values, plan.coordinates, df)
        )
