"""One adapted task as ArviZ data."""

from typing import Any

import torch
import xarray as xr
from torch import Tensor

from ...model.base import Model
from ...model.predictive import Sampled
from ...runtime.isolation import chosen_seed, isolated
from ...runtime.tracing import RunAt, Sites
from ...settings import check_count
from ...tasks import Batch, Tasks
from .. import simulation
from ..gibbs import Gibbs, StackedGibbs
from .layout import (
    DRAW,
    can_predict,
    data_groups,
    draws_dataset,
    fit_attributes,
    point_coords,
    site_variables,
    target_draws,
    variable_name,
    with_attributes,
)
from .mixture import Groups, mixed_groups, mixture_attributes


def task_to_arviz(
    adapted: StackedGibbs, context: Tasks, draws: int, seed: int | None, is_mixture: bool
) -> Any:
    """See `TaskPosterior.to_arviz`."""
    check_count("draws", draws)
    fit, shares = adapted.leading.fit, adapted.shares[:, 0].tolist()
    if not is_mixture:
        groups = _groups(adapted.leading, context, draws, seed)
        return with_attributes(groups, fit_attributes(fit) | {"power": fit.power})
    weights = {name: w for name, w in zip(adapted.members, shares, strict=True) if w > 0}
    members = {name: _groups(adapted.members[name], context, draws, seed) for name in weights}
    groups = mixed_groups(members, weights, chosen_seed(seed))
    return with_attributes(groups, mixture_attributes(fit, weights))


def replicate(model: Model, phi: Sites, z: Tensor, task: Batch) -> tuple[Tensor, Tensor]:
    """Under one hypothesis: a draw of the task's targets, and each row's log likelihood."""
    hypothesis = RunAt(z).call(model.prior, phi, task.x, task.covariates, **task.extras)
    log_likelihood = model.hypotheses.row_log_likelihood(hypothesis, task)
    return simulation.targets_of(model, hypothesis, task), log_likelihood


def _groups(adapted: Gibbs, context: Tasks, draws: int, seed: int | None) -> Groups:
    posterior, model = adapted.fit, adapted.fit.model
    hypotheses, (_, gibbs, log_weights) = model.hypotheses, adapted.groups[0]
    task = gibbs.context.take(0)

    def sites(z: Tensor) -> xr.Dataset:
        values = hypotheses.over(lambda phi, row: hypotheses.values(phi, row, task), phis, z)
        return draws_dataset(site_variables(values, (1, len(z))))

    def replicates(z: Tensor) -> tuple[xr.Dataset, Tensor]:
        drawn, log_likelihood = hypotheses.independently(
            lambda phi, row: replicate(model, phi, row, task), phis, z
        )
        return target_draws(simulation.in_data_units(model, drawn)[None], context), log_likelihood

    with isolated(seed), torch.no_grad():
        components = _components(log_weights[:, 0].exp(), draws, isinstance(gibbs, Sampled))
        phis, z = gibbs.priors_of(components), gibbs.draw(components[:, None])[:, 0]
        before = hypotheses.independently(
            lambda phi: hypotheses.draw(phi, gibbs.context, 1)[0, 0], phis
        )
        groups = {"posterior": sites(z), "prior": sites(before)}
        if len(context.x):
            groups |= data_groups(context)
        if len(context.x) and can_predict(posterior):
            groups["posterior_predictive"], log_likelihood = replicates(z)
            groups["prior_predictive"], _ = replicates(before)
            if log_likelihood.isfinite().any():  # a point predictor has no density
                terms = log_likelihood.cpu().numpy() + simulation.log_jacobians(model, context)
                name = variable_name("_".join(context.schema.y_columns))
                variables = {name: ((*DRAW, "point"), terms[None])}
                groups["log_likelihood"] = draws_dataset(variables, point_coords(context))
    return groups


def _components(weights: Tensor, count: int, are_points: bool) -> Tensor:
    """Systematic resampling; of points, so few that none is taken twice."""
    if are_points:
        count = min(count, int(1 / weights.max().item() + 1e-3))
    levels = (torch.arange(count).to(weights) + 0.5) / count
    chosen = torch.searchsorted(weights.cumsum(0), levels).clamp(max=len(weights) - 1)
    return chosen[torch.randperm(count)]
