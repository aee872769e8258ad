"""The curvature of a latent Gaussian model's objective in φ, at a tenth of a Hessian's cost.

It is the Gauss-Newton matrix JᵀJ of whitened residuals, which mixed models know as the average
information (Gilmour, Thompson and Cullis, 1995). J comes from differences, a part of the model at a
time. A mean's many coefficients then never touch the covariance, and nothing is factorised twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inference.approximation import constrain
from ..model.gaussian.exact import NormalTargets
from ..model.gaussian.program import GaussianProgram, TaskPrior
from ..model.gaussian.variational import pseudo_observations, targets_of
from ..runtime.tracing import PyroModel, RunAt, Sites
from ..tasks import Batch

_STEP = 1e-6  # of the hyper-prior's spread
_ROUNDS = 4  # towards the pseudo-observations


class Jacobian(NamedTuple):
    """The `values`, (tasks, ..., columns), of those `columns` of J that are not zero."""

    columns: Tensor
    values: Tensor

    def __add__(self, other: Any) -> "Jacobian":
        columns, places = torch.cat([self.columns, other.columns]).unique(return_inverse=True)
        values = self.values.new_zeros(len(columns), *self.values.shape[:-1])
        for own, part in zip(places.tensor_split([len(self.columns)]), (self, other), strict=True):
            values.index_add_(0, own, part.values.movedim(-1, 0))
        return Jacobian(columns, values.movedim(0, -1))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Jacobian":
        """After a linear function of each column."""
        return self._replace(values=function(self.values))


@dataclass(frozen=True)
class Differences:
    """A φ and, for each part of the model, its coordinates and the sites that move with each."""

    phi: Sites
    parts: list[tuple[Tensor, Sites]]

    @classmethod
    def at(cls, hyper_prior: PyroModel, z: Tensor, spread: Tensor, only: str = "") -> "Differences":
        """Around z, in steps that are measured in `spread`, both (1, D); or `only` in one part."""
        run = RunAt(z[0])
        run.call(hyper_prior)
        moved = constrain(
            hyper_prior, z + _STEP * spread * torch.eye(z.numel() + 1, z.numel()).to(z)
        )
        parts, stop = [], 0
        sites = zip(run.latent, run.sizes, strict=True)
        for part, own in groupby(sites, lambda site: site[0].rpartition(".")[0]):
            start, stop = stop, stop + sum(size for _, size in own)
            changed = {n: v[start:stop] for n, v in moved.items() if (v[start:stop] != v[-1]).any()}
            if only in ("", part):
                parts.append((torch.arange(start, stop, device=z.device), changed))
        return cls({name: values[-1] for name, values in moved.items()}, parts)

    def jacobians(self, function: Callable[[Sites], tuple[Tensor, ...]]) -> Iterator[Jacobian]:
        """That of each tensor that `function(phi)` returns."""
        here = function(self.phi)
        moved = torch.func.vmap(lambda own: function(self.phi | own))
        there = [(columns, moved(sites)) for columns, sites in self.parts]
        for i, before in enumerate(here):
            # vmap merely repeats a result that does not depend on a part.
            changed = [(c, after[i]) for c, after in there if after[i].stride(0) or len(c) == 1]
            columns = torch.cat([there[0][0][:0], *(own for own, _ in changed)])
            values = torch.cat([before[None][:0], *(after for _, after in changed)])
            yield Jacobian(columns, values.sub_(before).div_(_STEP).movedim(0, -1))


@torch.no_grad()
def evidence_jacobians(
    program: GaussianProgram, around: Differences, batch: Batch, power: Tensor, weights: Tensor
) -> list[Jacobian]:
    """The rows of each task's J, for its ln Z times its weight, in units of the spread.

    Without Gaussian noise it is that of the pseudo-observations, and so 0 for the likelihood's
    own hyper-parameters, as it is for the degrees of freedom of a task's scale.
    """
    prior, powers, pseudo = program.read(around.phi, batch), batch.powers(power), None
    layout = prior.functions.layout
    if not prior.is_conjugate:
        pseudo = pseudo_observations(prior.functions, targets_of(prior, batch, power), _ROUNDS)

    def observed(prior: TaskPrior) -> tuple[Tensor, Tensor, Tensor]:
        """The values, their precisions, and ln g′(y) up to a constant."""
        if pseudo is not None:
            return *pseudo, torch.zeros_like(pseudo[0])
        y, noise, log_constant = NormalTargets.of(prior, batch)
        return y, powers / noise.square(), (log_constant + noise.log()).expand_as(y)

    root, whitened, scales, quadratic, _ = prior.functions.update(*observed(prior)[:2])
    solved = torch.linalg.solve_triangular(root.mT, whitened, upper=True)
    alpha = scales * solved  # V⁻¹ r, for the residuals r and their covariance V

    def parts(phi: Sites) -> tuple[Tensor, Tensor, Tensor]:
        """What changes as r, as V α and as ln g′(y) do."""
        prior = program.read(phi, batch)
        functions, (y, precision, log_slope) = prior.functions, observed(prior)
        log_precision = layout.inward(functions.without_nugget(precision).clamp(min=1e-30).log())
        product = (functions.process.covariance * alpha.mT).sum(-1)
        return (
            scales[..., 0] * layout.inward(y - functions.mean),
            solved[..., 0] * log_precision - scales[..., 0] * product,
            whitened[..., 0] * layout.inward(log_slope),
        )

    def whiten(values: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(root, values, upper=False)

    residual, covariance, slope = around.jacobians(parts)
    spreads = covariance.mapped(lambda values: whiten(values) / 2)
    rows = [residual.mapped(whiten) + spreads, slope + spreads]
    weights = weights.view(-1, *[1] * (quadratic.dim() - 1))
    if prior.df is not None:  # a task's own scale takes up a common change
        weights = weights * (prior.df + layout.total(powers)) / (prior.df + quadratic)
        share = (1 - (prior.df / (prior.df + quadratic)).sqrt()) / quadratic.clamp(min=1e-12)
        along = share[..., None, None] * whitened
        rows = [
            each.mapped(lambda values: values - along * (whitened.mT @ values)) for each in rows
        ]
    return [each.mapped(weights.sqrt()[..., None, None].mul) for each in rows]
