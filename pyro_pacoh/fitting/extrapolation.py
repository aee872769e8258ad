"""Telling a fitted model where its training inputs ended, so that it is less sure beyond."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch

from ..posterior.fit import Fit
from ..posterior.guards import Extents
from ..runtime.isolation import isolated
from ..tasks import Tasks
from ..tasks.few_shot import is_few_shot
from ..tasks.splitting import spaced

_ROWS_TO_SWEEP, _FEWEST_ROWS, _MOST_ROWS = 512, 4, 32  # over all inputs; and for each one


def extrapolating(fit: Fit, extents: Extents) -> Fit:
    """The fit with the model that predicts. It is the same within the `extents`.

    A model whose units were fixed beforehand stays fixed, as a certificate on its training tasks
    needs. So does one that another objective adapts in its own way.
    """
    model, tasks, schema = fit.model, cast(Tasks, fit.tasks), fit.schema
    if fit.scaled_by != "training tasks" or schema.image_shape or is_few_shot(tasks):
        return fit
    keys = [f"x{i}" for i in range(schema.x_shape[0])]
    keys += [f"c{i}" for i in range(schema.n_covariates)]
    ends = np.array([extents.get(key, [np.nan] * 2)[:2] for key in keys]).reshape(-1, 2)
    if np.isnan(ends).all():
        return fit
    count = int(np.clip(_ROWS_TO_SWEEP // len(keys), _FEWEST_ROWS, _MOST_ROWS))
    counted = np.flatnonzero(tasks.extras.get("weights", np.ones(len(tasks.x))))
    points, units = counted[spaced(len(counted), count)], model.data.scaling
    rows = torch.cat([tasks.x[points], tasks.covariates[tasks.owners[points]]], -1)
    edges = torch.from_numpy(np.where(np.isnan(ends), [-np.inf, np.inf], ends).T)
    shift = torch.cat([units.x_shift, units.covariate_shift])
    scale = torch.cat([units.x_scale, units.covariate_scale])
    rows, edges = (((each - shift) / scale).to(**model.data.like) for each in (rows, edges))
    with isolated(0), torch.no_grad():
        model = model.extrapolating(fit.phis, rows, edges.contiguous())
        if model is fit.model or fit.objective.adaptation(model) != model.default_adaptation():
            return fit
    return replace(fit, model=model)


def as_trained(fit: Fit) -> Fit:
    """The inverse of `extrapolating`."""
    if (data := fit.model.data).statistics.edges is None:
        return fit
    return replace(
        fit, model=fit.model.attach(data.with_statistics(edges=None, further_slopes=None))
    )
