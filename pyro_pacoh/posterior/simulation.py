"""What a prior says before it sees a point of the task: functions, and targets."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

from ..errors import InputError, ModelError
from ..likelihoods import Hurdle
from ..model.base import Model
from ..model.hypotheses import as_columns
from ..runtime import distributions
from ..runtime.batching import over_rows
from ..runtime.isolation import seeded
from ..runtime.tracing import Run, Sites
from ..tasks import Batch, Schema, Tasks
from ..tasks.columns import spans
from ..tasks.levels import UNKNOWN
from ..tasks.names import find

# Hypotheses drawn to estimate a prior's moments: many if they are small, else few.
_MANY, _FEW, _SMALL = 1024, 64, 32


def targets_of(model: Model, hypothesis: Any, task: Batch) -> Tensor:
    """One draw of the targets at a task's inputs, in the model's units."""
    outputs = model.hypotheses.outputs(hypothesis, task)
    return as_columns([distributions.draw(fn).to(task.y) for fn in outputs]).expand_as(task.y)


def draw_hyper_prior(model: Model, count: int) -> Sites:
    """φ as it might be before any task is seen, along a first axis."""
    drawn = [Run().call(model.hyper_prior) for _ in range(count)]
    return {n: torch.stack([phi[n] for phi in drawn]).to(**model.data.like) for n in drawn[0]}


def draw_targets(model: Model, phis: Sites, batch: Batch) -> Tensor:
    """For each φ and task, a fresh hypothesis and then its targets: (K, B, M, *y_shape)."""

    def one(phi: Sites, task: Batch) -> Tensor:
        return targets_of(
            model, Run().call(model.prior, phi, task.x, task.covariates, **task.extras), task
        )

    def one_prior(phi: Sites) -> Tensor:
        return model.hypotheses.independently(lambda task: one(phi, task), batch)

    return model.hypotheses.independently(one_prior, phis)


def draw_functions(model: Model, phis: Sites, task: Batch) -> Tensor:
    """For each φ, the expected targets under one fresh hypothesis: (K, M, *y_shape).

    For classes these are the probabilities, along a further axis.
    """
    return model.hypotheses.independently(
        lambda phi: _expected(_outputs(model, phi, task), task), phis
    )


def function_moments(model: Model, phis: Sites, batch: Batch) -> tuple[Tensor, ...]:
    """Under each prior, at one task's inputs: the function's mean and sd, and the noise's sd."""
    if closed_form := model.closed_form:
        empty = batch.take(points=slice(0))
        adapted = closed_form.condition(phis, empty, batch.y.new_ones(1))
        mixture, weights = adapted.predict(batch), adapted.log_weights[:, 0].exp()

        def average(values: Tensor) -> Tensor:
            by_prior = values[:, 0].unflatten(0, weights.shape)
            return torch.einsum("kl,kl...->k...", weights.to(values), by_prior)

        means = mixture.apply(lambda fn, y: distributions.mean(fn))
        noise = mixture.noise_variance()
        within = mixture.apply(lambda fn, y: distributions.variance(fn)) - noise
        mean = average(means)
        between = means - mean.repeat_interleave(weights.shape[1], 0)[:, None]
        return mean, average(within + between.square()).clamp(min=0).sqrt(), average(noise).sqrt()

    rows = torch.arange(_MANY if model.hypotheses.size() <= _SMALL else _FEW)

    def moments(phi: Sites) -> tuple[Tensor, ...]:
        def one(_: Tensor) -> tuple[Tensor, Tensor]:
            task = batch.take(0)
            outputs = _outputs(model, phi, task)
            return _expected(outputs, task), _noise_variance(outputs, task)

        drawn, noise = model.hypotheses.independently(one, rows)
        return drawn.mean(0), drawn.std(0), noise.mean(0).sqrt()

    # The same random numbers for every φ, so that the results differ only as the priors do.
    with seeded(0):
        try:
            return model.hypotheses.over(moments, phis)
        except RuntimeError:
            return over_rows(moments, phis, vectorize=False)


def in_data_units(model: Model, values: Tensor) -> np.ndarray:
    """Targets, or their expectations, in the data's units."""
    scaling = model.data.scaling
    return (scaling.y_shift + scaling.y_scale * values.detach().double().cpu()).numpy()


def input_position(schema: Schema, name: str | None) -> int:
    """The position of an input among the columns; by default the first that has an order."""
    if schema.image_shape:
        raise InputError("Images cannot be laid out along an axis. This needs columns of inputs.")
    if not schema.inputs:
        raise InputError("The only inputs are pooled, so there is no axis to lay them out along.")
    if name is not None:
        return find(name, schema.x_columns)
    return next((i for i, column in enumerate(schema.inputs) if column.width == 1), 0)


def features_of(schema: Schema, position: int) -> slice:
    """Where the input column at `position` lies in an encoded x."""
    return list(spans(schema.inputs))[position][1]


def typical_input(schema: Schema, x: np.ndarray) -> np.ndarray:
    """The median of each input, and the most common level of a category."""
    point = np.quantile(x, 0.5, axis=0, method="lower") if x.size else x[0]
    for position, column in enumerate(schema.inputs):
        if column.kind == "category":
            own = features_of(schema, position)
            point[own] = np.eye(column.width)[x[:, own].sum(0).argmax()]
        elif column.kind == "boolean":  # an imputed one lies between
            point[features_of(schema, position)] = point[features_of(schema, position)].round()
    return point


def sweep(schema: Schema, x: np.ndarray, position: int, count: int) -> np.ndarray:
    """Encoded inputs in which one column runs over its range in `x`, and the rest are typical."""
    column, own = schema.inputs[position], features_of(schema, position)
    if column.kind == "category":
        values = np.eye(column.width)
    else:
        count = 2 if column.kind == "boolean" else count
        values = np.unique(np.linspace(x[:, own].min(), x[:, own].max(), count))[:, None]
    grid = np.tile(typical_input(schema, x), (len(values), 1))
    grid[:, own] = values
    return grid


def task_at(
    schema: Schema, x: np.ndarray, covariates: Tensor, sizes: Mapping[str, float] | None = None
) -> Tasks:
    """One new task at the encoded inputs x, with the mean of the rows of `covariates`.

    `sizes` are its rows' exposure or trials, which are 1 otherwise.
    """
    task = Tasks.at(torch.from_numpy(x), schema, covariates.mean(0))
    sized = {name: torch.full_like(task.extras[name], size) for name, size in (sizes or {}).items()}
    return replace(task, extras={**task.extras, **sized})


def typical_sizes(tasks: Tasks | None) -> dict[str, float]:
    """The median exposure or trials, for tasks that have them."""
    if tasks is None or not len(tasks.x):
        return {}
    names = [name for name in ("exposure", "trials") if name in tasks.extras]
    return {name: tasks.extras[name].median().item() for name in names}


def described_as(rows: Tasks, tasks: Tasks) -> Tasks:
    """`rows` as further rows of `tasks`: with their covariates and own pooled levels."""
    extras = dict(rows.extras)
    if "covariate_gaps" in extras:
        extras["covariate_gaps"] = tasks.task_extras["covariate_gaps"][rows.owners]
    if "levels" in extras:
        own = tasks.task_extras["levels"][rows.owners]
        extras["levels"] = own.where(own != UNKNOWN, extras["levels"])
    # The rows' times already count from their task's start.
    described = {n: (rows if n == "starts" else tasks).task_extras[n] for n in tasks.task_extras}
    return replace(rows, covariates=tasks.covariates, extras=extras, task_extras=described)


def log_jacobians(model: Model, tasks: Tasks) -> np.ndarray:
    """What turns each point's log likelihood from the model's units into the data's."""
    y, extras = tasks.y.reshape(len(tasks.y), len(tasks.schema.targets)), tasks.extras
    has_density = extras.get("observed", torch.ones_like(y, dtype=torch.bool)).reshape(y.shape)
    if "censored" in extras:
        has_density = has_density & (extras["censored"] == 0)[:, None]
    if isinstance(model.likelihood, Hurdle):
        has_density = has_density & (y != 0)
    terms = (has_density * model.data.scaling.y_scale.log()).sum(-1)
    return -(terms * extras.get("weights", 1)).numpy()


def known_inputs(model: Model, tasks: Tasks | None) -> tuple[np.ndarray, Tensor] | None:
    """Inputs and covariates that span the data. Without tasks, the scaling gives a range."""
    if tasks is not None:
        return tasks.x.numpy(), tasks.covariates
    scaling = model.data.scaling
    if not scaling.x_shift.any() and (scaling.x_scale == 1).all():
        return None
    # A uniform input lies within √3 standard deviations of its mean.
    x = scaling.x_shift.numpy() + np.sqrt(3) * np.array([[-1], [0], [1]]) * scaling.x_scale.numpy()
    for position, column in enumerate(model.data.schema.inputs):
        if column.kind == "boolean":
            own = features_of(model.data.schema, position)
            x[:, own] = [[0.0], [round(scaling.x_shift[own].item())], [1.0]]
    return x, scaling.covariate_shift[None]


def _outputs(model: Model, phi: Sites, task: Batch) -> list[Distribution]:
    hypothesis = Run().call(model.prior, phi, task.x, task.covariates, **task.extras)
    return model.hypotheses.outputs(hypothesis, task)


def _noise_variance(outputs: list[Distribution], task: Batch) -> Tensor:
    try:
        return as_columns([distributions.variance(fn) for fn in outputs]).expand_as(task.y)
    except NotImplementedError:
        return torch.full_like(task.y, torch.nan)


def _expected(outputs: list[Distribution], task: Batch) -> Tensor:
    if not task.y.shape[1:] and isinstance(outputs[0], Bernoulli | Categorical):
        return distributions.probabilities(outputs[0])
    try:
        return as_columns([distributions.mean(fn) for fn in outputs]).expand_as(task.y)
    except NotImplementedError:
        raise ModelError(
            f"{type(outputs[0]).__name__} has no formula for its mean, so a task's function cannot "
            "be shown. Use the draws of a prediction."
        ) from None
