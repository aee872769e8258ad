"""From training tasks and a likelihood to the statistics that `Pooling` needs."""

from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from ...likelihoods import Categorical, Likelihood, Smooth
from ...model.data import DataSpec
from ...model.gaussian.targets import Targets
from ...parts import Sizes, Tree
from ...runtime.tracing import RunTypical
from ...tasks import Batch, Tasks
from ...tasks.batch import MEASURES
from .survey import survey

# The variance of f over which a likelihood's curvature is averaged, which keeps it from vanishing.
_SMOOTHING = 0.25
_LEAST_CURVATURE = 1e-3


def survey_tasks(
    tasks: Tasks, data: DataSpec, likelihood: Likelihood, linear: bool = False
) -> dict[str, Any]:
    """What a model must add to its `Statistics`; nothing if no column is pooled.

    Args:
        linear: whether the model's mean at a level's mean row is about its mean over the rows.
    """
    if not data.schema.pooled:
        return {}
    task, everything = torch.from_numpy(tasks.owners), torch.ones(len(tasks.y), dtype=torch.bool)
    rows = Batch(tasks.x, tasks.y, everything, tasks.covariates[task], dict(tasks.extras))
    rows, shape = data.scaling.apply(rows), likelihood.latent_shape(data.schema)
    measures = {name: value for name, value in rows.extras.items() if name in MEASURES}
    values = _typical_values(likelihood) | {
        name: value.reshape(-1, *[1] * len(shape)) for name, value in measures.items()
    }
    powers = rows.powers(torch.ones((), dtype=rows.y.dtype))
    working = partial(_working, Targets.of(likelihood, values, rows.y, powers, shape))
    found = survey(
        data, rows.x, rows.covariates, task, rows.extras["levels"], working, shape, linear
    )
    return found | {"stderr": float(measures["stderr"].median()) if "stderr" in measures else 0.0}


def _typical_values(likelihood: Likelihood) -> Tree:
    declared = likelihood.hyper_prior(Sizes(0, 0, {"dtype": torch.float64}))

    def sample() -> Tree:
        return {n: v if isinstance(v, Tensor) else pyro.sample(n, v) for n, v in declared.items()}

    return RunTypical().call(sample)


def _working(targets: Targets, f: Tensor | None) -> tuple[Tensor, Tensor]:
    """See `Working`. The weights leave out any noise, which is a hyper-parameter."""
    likelihood, y = targets.likelihood, targets.y
    if "noise" in targets.values or not isinstance(likelihood, Smooth | Categorical):
        observed, precision = likelihood.from_targets(targets.values, y)[0], torch.ones_like(y)
    elif f is None:
        shift, precision = targets.start()
        observed = shift / precision
    else:
        f = f.reshape(y.shape)
        _, slope, curvature = targets.expectation(f, torch.full_like(f, _SMOOTHING))
        precision = curvature.clamp(min=_LEAST_CURVATURE)
        observed = f + slope / precision
    return observed.reshape(len(y), -1), (targets.powers * precision).reshape(len(y), -1)
