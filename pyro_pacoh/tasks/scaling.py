"""The affine maps between the data's units and a model's, learned once from the training tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import FormatError
from .batch import Batch
from .collection import Tasks
from .columns import Column
from .schema import Schema

# A constant column has no spread, so its scale is a share of its value, which keeps the units
# out of the result: a nearby input stays nearby, and a constant target is predicted closely.
CONSTANT_INPUT_SHARE = 1.0
CONSTANT_TARGET_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Scaling:
    """The units in which a model sees the data: (value − shift) / scale. Give it to `fit`.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> own_units = Scaling.identity(tasks.schema)
    >>> posterior = pacoh.fit(pacoh.Linear(), tasks, scaling=own_units, steps=20, progress=False)
    >>> posterior.sample()["center"].shape  # each prior's intercept and slope, in the data's units
    (16, 2)
    """

    # All are float64, with the shapes `x_shape` (a scalar for images), `y_shape` and (c,).
    x_shift: Tensor
    x_scale: Tensor
    y_shift: Tensor
    y_scale: Tensor
    covariate_shift: Tensor
    covariate_scale: Tensor

    @classmethod
    def learn(cls, tasks: Tasks, x: bool = True, y: bool = True) -> "Scaling":
        """Standardise inputs and covariates if `x`, and targets if `y`, over all tasks.

        Images and classes are left alone. Indicators of categories are centred but not
        stretched, so that a rare category does not become an outlier. Only measured values count,
        and a row of weight below 1 only by that weight.
        """

        def measured(gaps: Tensor | None) -> Tensor | None:
            return None if gaps is None else gaps == 0

        schema, of_rows, of_tasks = tasks.schema, None, None
        if "weights" in tasks.extras:
            of_rows = tasks.extras["weights"].numpy().clip(max=1)
            of_tasks = np.bincount(tasks.owners, of_rows, len(tasks)).clip(max=1)
        inputs, targets, covariates = map(_unchanged, _shapes(schema))
        if x and len(tasks.x):
            known, share = measured(tasks.task_extras.get("covariate_gaps")), CONSTANT_INPUT_SHARE
            covariates = _moments(tasks.covariates, schema.covariates, share, known, of_tasks)
            if not schema.image_shape:
                known = measured(tasks.extras.get("gaps"))
                inputs = _moments(tasks.x, schema.inputs, share, known, of_rows)
        if y and len(tasks.y) and schema.classes is None:
            observed = tasks.extras.get("observed")
            targets = _moments(tasks.y, schema.targets, CONSTANT_TARGET_SHARE, observed, of_rows)
        return cls(*inputs, *targets, *covariates)

    @classmethod
    def identity(cls, schema: Schema) -> "Scaling":
        """The scaling that changes nothing."""
        return cls(*(part for shape in _shapes(schema) for part in _unchanged(shape)))

    def apply(self, batch: Batch) -> Batch:
        """`batch` in the model's units. Cast it to a narrower dtype after this, not before."""

        def scaled(values: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return (values - shift.to(values)) / scale.to(values)

        units = {
            "stderr": self.y_scale,
            "gaps": self.x_scale,
            "covariate_gaps": self.covariate_scale,
        }
        return batch._replace(
            extras={
                name: values / units[name].to(values) if name in units else values
                for name, values in batch.extras.items()
            },
            x=scaled(batch.x, self.x_shift, self.x_scale),
            y=scaled(batch.y, self.y_shift, self.y_scale),
            covariates=scaled(batch.covariates, self.covariate_shift, self.covariate_scale),
        )

    def to_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`, which keeps every bit of a float."""
        return {field.name: getattr(self, field.name).tolist() for field in fields(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Scaling":
        """The inverse of `to_json`."""
        try:
            parts = [np.array(data[field.name], dtype=np.float64) for field in fields(cls)]
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"The stored scaling is damaged: {error!r}.") from None
        for shift, scale in zip(parts[::2], parts[1::2], strict=True):
            if shift.shape != scale.shape or not np.all(np.isfinite([shift, scale]) & (scale > 0)):
                raise FormatError("The stored scaling is damaged: it cannot be inverted.")
        return cls(*map(torch.from_numpy, parts))


def _shapes(schema: Schema) -> list[tuple[int, ...]]:
    return [() if schema.image_shape else schema.x_shape, schema.y_shape, (schema.n_covariates,)]


def _unchanged(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(np.zeros(shape)), torch.from_numpy(np.ones(shape))


def _moments(
    values: Tensor,
    columns: tuple[Column, ...],
    share: float,
    known: Tensor | None,
    weights: np.ndarray | None,
) -> tuple[Tensor, Tensor]:
    table = values.numpy().reshape(len(values), values[0].numel())
    indicator = [c.kind == "category" for c in columns for _ in range(c.width)]
    shift, scale = np.zeros(len(indicator)), np.ones(len(indicator))
    for i, numbers in enumerate(table.T):
        own = weights
        if known is not None and (mask := known.numpy().reshape(table.shape)[:, i]).any():
            numbers, own = numbers[mask], None if weights is None else weights[mask]
        own = own if own is not None and own.any() else None
        # Dividing by a power of two is exact, and keeps the squares from overflowing.
        unit = np.ldexp(1.0, np.frexp(np.abs(numbers).max())[1] - 1)
        numbers = numbers / unit
        mean = np.average(numbers, weights=own)
        spread = np.sqrt(np.average((numbers - mean) ** 2, weights=own))
        if spread <= 1e-14 * abs(mean):  # nothing but rounding
            mean, spread = numbers[0], share * abs(mean)
        shift[i] = mean * unit
        scale[i] = 1.0 if indicator[i] else spread * unit or 1.0
    shape = values.shape[1:]
    return torch.from_numpy(shift.reshape(shape)), torch.from_numpy(scale.reshape(shape))
