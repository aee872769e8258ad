"""A task's function in a few numbers: its level, and its slope along each input."""

import numpy as np

from ..tasks import Tasks
from ..tasks.columns import spans
from . import simulation
from .gibbs import StackedGibbs

NOTE = (
    "level is the expected target at the context's median inputs. A slope is that of the best line "
    "along the context's range of one input. Both are in the data's units, and dates count in days."
)
_POINTS_IN_A_SWEEP, _MOST_SLOPES = 7, 32


def level_and_slopes(adapted: StackedGibbs, context: Tasks, count: int) -> dict[str, np.ndarray]:
    """Draws of them for one task, by name. What the context leaves open, the training range gives.

    There are none for images, nor for more than two classes.
    """
    schema, fit = context.schema, adapted.leading.fit
    if schema.image_shape or len(schema.classes or ()) > 2:
        return {}
    known = simulation.known_inputs(fit.model, fit.tasks)
    if not (ranges := [x for x in (context.x.numpy(), *(known or ())[:1]) if len(x)]):
        return {}
    typical = simulation.typical_input(schema, ranges[0])
    designs, weights = [typical[None]], {"level": np.ones(1)}
    for column, at in list(spans(schema.inputs))[:_MOST_SLOPES]:
        values = next((x[:, at] for x in ranges if np.ptp(x[:, at])), None)
        if values is not None and column.kind not in ("category", "boolean"):
            sweep = np.linspace(values.min(), values.max(), _POINTS_IN_A_SWEEP)
            designs.append(np.where(np.arange(len(typical)) == at.start, sweep[:, None], typical))
            weights[f"slope({column.name})"] = (sweep - sweep.mean()) / (len(sweep) * sweep.var())
    rows = simulation.task_at(schema, np.concatenate(designs), context.covariates)
    drawn = adapted.predict(simulation.described_as(rows, context)).sample(count, 0, noise=False)
    parts = np.split(np.atleast_3d(drawn), np.cumsum([len(each) for each in designs])[:-1], 1)
    return {
        f"{target}: " * bool(schema.y_shape) + name: part[..., i] @ own
        for i, target in enumerate(schema.y_columns)
        for (name, own), part in zip(weights.items(), parts, strict=True)
    }
