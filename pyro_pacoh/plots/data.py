"""The tasks themselves."""

import numpy as np
from matplotlib.axes import Axes

from ..diagnostics.density import evenly
from ..model.base import check_training_tasks
from ..settings import check_count
from ..tasks import Tasks
from .canvas import (
    COLOURS,
    GREY,
    MARKERS,
    Input,
    Output,
    Place,
    legend,
    mark_limits,
    panels,
    points_of,
    text,
)

_NAMED_TASKS = 4
_MOST_POINTS = 5000


def tasks(
    tasks: Tasks,
    *,
    x: str | None = None,
    y: str | None = None,
    most: int = 60,
    names: bool = True,
    ax: Place = None,
) -> Axes:
    """The points of up to `most` tasks against the input `x`; a few tasks are picked out.

    `names` says whether a legend gives their labels.

    >>> import pyro_pacoh as pacoh
    >>> tasks(pacoh.datasets.Sinusoid().tasks()).get_xlabel()
    'x'
    """
    check_count("most", most)
    check_training_tasks(tasks[tasks.sizes > 0] if isinstance(tasks, Tasks) else tasks)
    schema, shown = tasks.schema, evenly(tasks, most)
    along, output = Input.named(schema, x), Output.named(schema, y, tasks)
    (axes,) = panels(ax)
    is_curve = len(schema.inputs) == 1 and along.is_continuous and not schema.classes
    for i, task in enumerate(shown):
        places, values, sides = points_of(shown[[i]], along, output)
        order = np.argsort(places, kind="stable")
        style: dict = {"color": GREY, "alpha": 0.45, "marker": ".", "markersize": 3}
        if i < _NAMED_TASKS:
            label = f"{text(schema.task_column or 'task')} {text(task.label)}"
            style = {"color": COLOURS[i], "marker": MARKERS[i], "markersize": 4, "zorder": 3}
            style |= {"label": label} if names else {}
        width = (1.2 if i < _NAMED_TASKS else 0.6) * is_curve
        axes.plot(places[order], values[order], linewidth=width, **style)
        mark_limits(axes, places, values, sides, style["color"])
    along.label(axes.xaxis)
    axes.set_ylabel(output.name)
    if schema.classes:
        axes.set_yticks(range(len(schema.classes)), list(map(text, schema.classes)))
    legend([axes])
    return axes


def scatter_all(axes: Axes, tasks: Tasks, along: Input, output: Output) -> None:
    """The points of all tasks, as a grey backdrop."""
    step = max(1, len(tasks.x) // _MOST_POINTS)
    x, y, sides = (part[::step] for part in points_of(tasks, along, output))
    mark_limits(axes, x, y, sides, GREY)
    axes.plot(x, y, ".", color=GREY, markersize=4, alpha=0.7, label="training points", zorder=1)
