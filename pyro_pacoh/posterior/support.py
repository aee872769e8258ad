"""The values that a mixture's predictions may take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..errors import ReliabilityWarning, warn
from ..tasks import Tasks


@dataclass(frozen=True, eq=False)
class Support:
    """A common scale for models that read the target in different ways.

    Attributes:
        lower, upper: a number, or one for each target. Probability beyond them moves onto them.
        whole: whether continuous predictions are rounded, which lets them mix with counts.
        least: what a context's target is read as if it is negative, or 0 where this is positive.
        bounds_density: if false, the bounds leave the density and the spread as they were, and
            only clip the mean.
        typical: a rough value of each target. With it, a context's outliers are set aside.
    """

    lower: Any = -np.inf
    upper: Any = np.inf
    whole: bool = False
    least: Any = -np.inf
    bounds_density: bool = True
    typical: Sequence[float] = ()

    @property
    def limits(self) -> np.ndarray:
        """`lower`, `upper` and `least`, along a first axis."""
        return np.array(np.broadcast_arrays(self.lower, self.upper, self.least), float)

    def admit(self, contexts: Tasks) -> tuple[Tasks, np.ndarray | None]:
        """The contexts as models read them, and the bounds (2, tasks, *y_shape) if there are any.

        A task whose context breaks the bounds has none.
        """
        if np.isinf(self.limits).all():
            return contexts, None
        shape, y = contexts.schema.y_shape, contexts.y
        limits = np.stack([np.broadcast_to(each, shape) for each in self.limits])
        lower, upper, least = torch.from_numpy(limits)
        bounds = limits[:2, None].repeat(len(contexts), 1)
        is_impossible = ((y <= 0) & (least > 0)) | ((y < 0) & (least == 0))
        wrong = (is_impossible | (y < lower) | (y > upper)) & contexts.extras.get("observed", True)
        if wrong.any():
            point, *column = place = wrong.nonzero()[0].tolist()
            result = "this task has no bounds (but a score stays on its scale)"
            result = f"it is read as {least[*column]:g}" if is_impossible[*place] else result
            warn(
                f"Column {contexts.schema.y_columns[sum(column)]!r} has {y[*place]:g} at task "
                f"{contexts.label_of_point(point)!r}, row {contexts.rows[point]} of the context. "
                f"Auto had ruled that out, so {result}. If the value is right, fit again with "
                "Auto(bounds=(None, None)).",
                ReliabilityWarning,
            )
            broken = contexts.owners[wrong.nonzero()[:, 0].numpy()]
            bounds[0, broken], bounds[1, broken] = -np.inf, np.inf
        return replace(contexts, y=least.where(is_impossible, y)), bounds
