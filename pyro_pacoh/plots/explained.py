"""What each input does to the prediction."""

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from ..effects.source import explain
from ..errors import InputError
from ..posterior.posterior import Posterior
from ..posterior.simulation import task_at
from ..settings import check_level
from ..tasks import Tasks
from ..tasks.names import find
from .canvas import BLUE, Input, Place, legend, panels, returned, text

_MOST_PANELS = 12


def effects(
    posterior: Posterior,
    tasks: Tasks | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    level: float = 0.9,
    ax: Place = None,
) -> Axes | np.ndarray:
    """The average prediction for a new task as each input or covariate varies, or only `x`.

    The other columns keep their values in the training rows. The band is the uncertainty of the
    curve's shape, not of its height. `y` is a target, or a class.
    """
    check_level(level)
    if not isinstance(posterior, Posterior):
        raise InputError(f"Expected a fitted posterior, not {type(posterior).__name__}.")
    schema, curves = posterior.schema, explain(posterior, tasks, average=True).curves
    if not curves:
        raise InputError("No input or covariate varies, so there is no effect to draw.")
    outputs = list(dict.fromkeys(curve.output for curve in curves))
    if y is not None and schema.classes and len(outputs) > 1:
        y = f"P({schema.y_columns[0]}={y})"
    is_only = schema.classes and len(outputs) == 1
    output = outputs[0 if y is None or is_only else find(y, outputs)]
    curves = [curve for curve in curves if curve.output == output]
    if x is not None:
        curves = [curves[find(x, [curve.column for curve in curves])]]
    curves.sort(key=lambda curve: -np.ptp(curve.means) * (len(curves) > _MOST_PANELS))
    columns = {column.name: column for column in (*schema.covariates, *schema.inputs)}
    limits = _limits(posterior, outputs.index(output))

    all_axes = panels(ax, min(len(curves), _MOST_PANELS))
    for axes, curve in zip(all_axes, curves, strict=False):
        along = Input(columns[curve.column], slice(None))
        places, means = np.array(curve.values), np.array(curve.means)
        places = along.of(places[:, None]) if along.is_continuous else places
        reach = ndtri(0.5 + level / 2) * np.array(curve.stddevs)
        lower, upper = np.clip([means - reach, means + reach], *limits)
        style = "-" if along.is_continuous else "D"
        axes.plot(places, means, style, color=BLUE, label="average prediction")
        band: dict = {"color": BLUE, "alpha": 0.2, "label": f"{100 * level:g}% interval"}
        if along.is_continuous:
            axes.fill_between(places, lower, upper, linewidth=0, **band)
        else:
            axes.vlines(places, lower, upper, linewidth=10, **band)
        along.label(axes.xaxis)
        axes.set_ylabel(text(output))
        if axes is not all_axes[0]:
            axes.sharey(all_axes[0])
    all_axes[0].autoscale(axis="y")
    legend(all_axes)
    return returned(all_axes)


def _limits(posterior: Posterior, output: int) -> tuple[float, float]:
    """The range of an average prediction: that of a probability, or of a target."""
    schema, scaling = posterior.schema, posterior.leading_fit.model.data.scaling
    if schema.classes:
        return 0, len(schema.classes) - 1 if schema.targets[0].ordered else 1
    row = task_at(schema, scaling.x_shift[None].numpy(), scaling.covariate_shift[None])
    prediction = posterior.condition(row.select_points(np.zeros(1, bool))).predict(row)
    lower, upper = prediction.limits.reshape(2, -1)[:, output]
    return lower, upper
