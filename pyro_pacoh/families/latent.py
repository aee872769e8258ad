"""What `GP` and `Linear` share: the closed forms of a Gaussian prior, and how they meet a table.

The closed forms are shortcuts. They give what integrating the family's Pyro code would, and
tests/families/test_closed_forms.py holds them to that.
"""

import math
from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..errors import ModelError, PacohError
from ..likelihoods import Categorical, Smooth
from ..model.evidence import Evidence, Exact, ImportanceSampling
from ..model.predictive import Adapted
from ..parts import describe, leaves
from ..runtime import distributions
from ..runtime.tracing import RunTypical, Sites
from ..tasks import Batch, Tasks
from .conditioned import Conditioned
from .estimators import Variational
from .pooling import survey_tasks
from .priors import GaussianPrior, TaskPrior
from .processes import Update

_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_UNREADABLE = ("weights", "loadings", "sources", ".effects")
# If no more of the training rows repeat the inputs of another in their task, inputs name a row.
_MOST_REPEATS = 0.01


class LatentGaussian(GaussianPrior):
    """A `GaussianPrior` with its closed forms."""

    def log_evidence(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor:
        return self._updated(phi, batch, power)[2]

    def expected_log_likelihoods(
        self, phi: Sites, context: Batch, power: Tensor, rows: Batch
    ) -> tuple[Tensor, Tensor]:
        """ln Z of the context, and under its Gibbs posterior E ln p(y | f) at each of `rows`."""
        here, update, log_evidence = self._updated(phi, context, power)
        there = self.prior_of(phi, rows, context)
        mean, variance = here.functions.posterior(update, there.functions)
        y, log_slope, noise = self._gaussian(there, rows)
        if there.functions.row_features is not None:  # a new row's shared noise is still noise
            noise = noise.hypot(there.functions.row_features.norm(dim=-1))
        misfit, terms = (y - mean).square(), log_slope - _HALF_LOG_2PI - noise.log()
        if (df := self.scale_df(phi)) is not None:  # 1/s ~ Gamma(shape, rate) under Q
            shape = (df + self.layout.total(context.powers(power)))[:, None] / 2
            rate = (df + update.quadratic)[:, None] / 2
            misfit, terms = misfit * shape / rate, terms + (shape.digamma() - rate.log()) / 2
        terms = terms - (misfit + variance) / (2 * noise.square())
        return log_evidence, self.summed(rows.extras.get("observed", 1) * terms)

    def _updated(self, phi: Sites, batch: Batch, power: Tensor) -> tuple[TaskPrior, Update, Tensor]:
        """The prior at the rows, what their targets say, and ln Z."""
        prior, powers, total = self.prior_of(phi, batch), batch.powers(power), self.layout.total
        y, log_slope, noise = self._gaussian(prior, batch)
        update = prior.functions.update(y, powers / noise.square())
        shared = total(powers * (log_slope - _HALF_LOG_2PI - noise.log())) - update.log_det / 2
        if (df := self.scale_df(phi)) is None:
            return prior, update, self.summed(shared - update.quadratic / 2)
        before, after = df / 2, (df + total(powers)) / 2
        gained = after.lgamma() - after * (before + update.quadratic / 2).log()
        lost = before.lgamma() - before * before.log()
        return prior, update, self.summed(shared + gained - lost)

    def condition(self, phis: Sites, context: Batch, power: Tensor) -> Adapted:
        return Conditioned.of(self, phis, context, power, LatentGaussian._observed)

    def _observed(self, prior: TaskPrior, context: Batch, power: Tensor) -> tuple[Tensor, Tensor]:
        y, _, noise = self._gaussian(prior, context)
        return y, context.powers(power) / noise.square()

    def _gaussian(self, prior: TaskPrior, rows: Batch) -> tuple[Tensor, Tensor | float, Tensor]:
        """g(y), ln g′(y), and the sd of g(y) given f."""
        y = rows.y
        if "observed" in rows.extras:
            y = y.where(rows.extras["observed"], self.likelihood.filler)
        return *self.likelihood.from_targets(prior.values, y), self.noise_scale(prior.values)

    def default_evidence(self) -> Evidence:
        if self.is_exact:
            return Exact()
        if "softmax_bound" in self.data.facts:  # priors saved without it use importance sampling
            return Variational(rounds=4)
        return Variational() if isinstance(self.likelihood, Smooth) else ImportanceSampling()

    # The data.

    def inspect(self, tasks: Tasks) -> dict[str, Any]:
        if tasks.schema.image_shape:
            raise ModelError(
                f"{type(self).__name__} takes rows of numbers, not inputs of shape "
                f"{tasks.schema.x_shape}. Flatten them, or use BNN."
            )
        self.check_targets(tasks)
        if not self.declared and not self.is_linear:
            raise ModelError("All hyper-parameters are fixed. Give a part a spread above 0.")
        facts = {"level": self.likelihood.level(tasks), "largest": int(tasks.sizes.max())}
        if isinstance(self.likelihood, Categorical):
            facts["softmax_bound"] = True
        if self.n_noise_factors:
            rows = np.unique(np.column_stack([tasks.owners, tasks.x]), axis=0)
            facts["inputs_name_a_row"] = len(rows) >= (1 - _MOST_REPEATS) * len(tasks.x)
        return facts | survey_tasks(tasks, self.data, self.likelihood, self.is_linear)

    # The hyper-parameters.

    def readable(self, phi: Sites) -> Sites:
        """φ without weights and level effects; for linked targets, with their correlations.

        Correlations are listed from below the diagonal, row by row. Those of the targets are
        between the tasks' functions at the average input.
        """
        found = {name: value for name, value in phi.items() if not name.endswith(_UNREADABLE)}
        if self.n_factors:
            schema, like = self.data.schema, self.data.like
            x, covariates = torch.zeros(1, *schema.x_shape), torch.zeros(schema.n_covariates)
            row = Batch.of_inputs(x, covariates).to(**like)
            covariance = self.prior_of(phi, row).functions.own.covariance[0]
            spread = covariance.diagonal().sqrt()
            found["target_correlation"] = below_diagonal(covariance / spread / spread[:, None])
        if self.n_noise_factors:
            _, loadings = self.noise_shares(phi)
            found["noise_correlation"] = below_diagonal(loadings @ loadings.T)
        return found

    def __repr__(self) -> str:
        default = {field.name: field.default for field in fields(self)}  # type: ignore[arg-type]
        changed = (
            f"{name}={getattr(self, name)!r}"
            for name in default
            if getattr(self, name) != default[name]
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __str__(self) -> str:
        """The parts and every hyper-prior, in standardised units."""
        model, heading = self, "Hyper-prior"
        if self._data is None:
            with suppress(PacohError):  # some parts need other data
                model = self.bind(Tasks.from_arrays([([0.0], [1.0])]))
                heading += ", for one input"
        names = [field.name for field in fields(self)]  # type: ignore[arg-type]
        lines = [type(self).__name__, *(f"  {n:<12} {getattr(self, n)!r}" for n in names)]
        if model._data is not None:
            run = RunTypical()
            run.call(model.hyper_prior)
            every = dict(leaves(model.tree)) | {name: site.fn for name, site in run.latent.items()}
            found = [(name, leaf) for name, leaf in every.items() if not _is_empty(leaf)]
            width = max(len(name) for name, _ in found)
            lines += [heading, *(f"  {n:<{width}}  {describe(v)}" for n, v in found)]
        return "\n".join(lines)


def below_diagonal(matrix: Tensor) -> Tensor:
    """The entries below the diagonal of the last two axes, row by row."""
    rows, columns = torch.tril_indices(matrix.shape[-2], matrix.shape[-1], -1)
    return matrix[..., rows, columns]


def _is_empty(leaf: Distribution | Tensor) -> bool:
    return not (leaf.shape if isinstance(leaf, Tensor) else distributions.shape(leaf)).numel()
