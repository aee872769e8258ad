"""Colours, panels and labelled axes, shared by all plots. No global style is changed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateFormatter, AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from ..errors import InputError
from ..posterior.simulation import features_of, input_position, typical_sizes
from ..tasks import Schema, Tasks
from ..tasks.columns import Column
from ..tasks.names import find

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BLUE, ORANGE = "#0072B2", "#D55E00"
COLOURS = (BLUE, ORANGE, "#009E73", "#CC79A7", "#56B4E9", "#E69F00")
GREY, INK = "#8C8C8C", "#222222"
MARKERS = "os^Dv<>P"
DASHES = ("-", "--", "-.", ":")

# None for a new figure; else an axes, several, or an empty figure.
Place = Any

_ONE_PANEL, _EACH_PANEL = (6.4, 4.0), (3.1, 2.6)
_LONGEST_LABEL = 40


def panels(ax: Place, count: int = 1, columns: int = 3) -> list[Axes]:
    """`count` axes in the place that the user gave."""
    columns = 2 if count == 4 else min(columns, count)
    rows = math.ceil(count / columns)
    if ax is None or isinstance(ax, Figure):
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure()
        size = (max(_EACH_PANEL[0] * columns, 8.0), max(_EACH_PANEL[1] * rows, 3.4))
        ax.set_size_inches(_ONE_PANEL if count == 1 else size)
        ax.set_layout_engine("constrained")
        axes = [ax.add_subplot(rows, columns, i + 1) for i in range(count)]
    elif isinstance(ax, Axes) and count > 1 and (place := ax.get_subplotspec()):
        figure, grid = ax.figure, place.subgridspec(rows, columns)
        ax.remove()
        axes = [figure.add_subplot(grid[i]) for i in range(count)]
    else:
        axes = list(np.ravel(ax))
        if len(axes) < count or not all(isinstance(each, Axes) for each in axes):
            raise InputError(f"ax must hold {count} Matplotlib axes for this picture, or be None.")
    for each in axes[:count]:
        each.spines[["top", "right"]].set_visible(False)
    return axes[:count]


def returned(axes: list[Axes]) -> Any:
    """One axes as itself and several as an array, as `pyplot.subplots` does."""
    return axes[0] if len(axes) == 1 else np.array(axes, dtype=object)


def text(label: Any) -> str:
    """A user's label, which Matplotlib must not read as mathematics."""
    label = str(label)
    short = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
    return short.replace("$", r"\$")


def legend(axes: list[Axes]) -> None:
    """One legend for all panels, where it hides no data."""
    handles, labels = axes[0].get_legend_handles_labels()
    if not handles:
        return
    options: dict[str, Any] = {"frameon": False, "fontsize": "small"}
    figure = axes[0].figure
    if len(axes) > 1 and figure.axes == axes and figure.get_constrained_layout():
        figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), **options)
    else:
        columns = min(len(labels), 4 if len(axes) == 1 else 2)
        axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, **options)


@dataclass(frozen=True)
class Input:
    """One column as an axis of a plot, and where it lies in the encoding."""

    column: Column
    features: slice
    position: int = 0

    @classmethod
    def named(cls, schema: Schema, name: str | None) -> "Input":
        return cls.at(schema, input_position(schema, name))

    @classmethod
    def at(cls, schema: Schema, position: int) -> "Input":
        return cls(schema.inputs[position], features_of(schema, position), position)

    @property
    def is_date(self) -> bool:
        return self.column.kind == "date" and not self.column.since_start

    @property
    def is_continuous(self) -> bool:
        return self.column.kind not in ("category", "boolean")

    def of(self, x: Any) -> np.ndarray:
        """Where encoded inputs lie on the axis."""
        own = np.asarray(x)[:, self.features]
        if self.column.kind == "category":
            return own.argmax(1)
        return self.column.decode(own) if self.is_date else own[:, 0]

    def label(self, axis: Any) -> None:
        """Name a Matplotlib axis, and mark its categories or dates."""
        in_days = self.column.kind in ("date", "duration") and not self.is_date
        unit = " ".join(["days"] * in_days + ["since start"] * self.column.since_start)
        axis.set_label_text(text(self.column.name) + f" ({unit})" * bool(unit))
        if not self.is_continuous:
            levels = self.column.levels or (False, True)
            axis.set_ticks(range(len(levels)), list(map(text, levels)))
            axis.axes.set_xlim(-0.5, len(levels) - 0.5)
        elif self.is_date:
            axis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            # The concise format puts the year above a vertical axis, where the legend is.
            formatter = ConciseDateFormatter if axis.axis_name == "x" else AutoDateFormatter
            axis.set_major_formatter(formatter(locator))


@dataclass(frozen=True)
class Output:
    """One target column as the vertical axis."""

    schema: Schema
    position: int
    sizes: Mapping[str, float]  # the exposure or trials to which all rows are scaled

    @classmethod
    def named(cls, schema: Schema, name: str | None, tasks: Tasks | None = None) -> "Output":
        position = 0 if name is None else find(name, schema.y_columns)
        return cls(schema, position, typical_sizes(tasks))

    @property
    def name(self) -> str:
        per = "".join(
            f" per {self.sizes.get(role, 1):.3g} {text(column)}"
            for role, column in self.schema.measures
            if role in ("exposure", "trials")
        )
        return text(self.schema.y_columns[self.position]) + per

    def scaled(self, values: Any, tasks: Tasks) -> np.ndarray:
        """This column of values at the tasks' rows, as if all had the same exposure or trials."""
        values = self.of(values)
        for role in {"exposure", "trials"} & tasks.extras.keys():
            own = tasks.extras[role].numpy()
            values = values * self.sizes.get(role, 1) / np.where(own > 0, own, np.nan)
        return values

    def measured(self, tasks: Tasks) -> np.ndarray:
        """The tasks' `scaled` targets, with NaN where there is none."""
        y = self.scaled(tasks.y, tasks)
        if "observed" not in tasks.extras:
            return y
        return np.where(self.of(tasks.extras["observed"]), y, np.nan)

    def of(self, values: Any, axis: int = 1) -> np.ndarray:
        """This column of values that have the target columns, if several, on `axis`."""
        values = np.asarray(values)
        return values.take(self.position, axis) if self.schema.y_shape else values

    def probability_of(self, index: int) -> str:
        """The label of the probability of one class."""
        classes = self.schema.classes or ()
        return f"P({self.name} = {text(classes[index]) if index < len(classes) else index})"


def points_of(tasks: Tasks, along: Input, output: Output) -> tuple[np.ndarray, ...]:
    """The places, targets and censoring of the rows that have both coordinates."""
    y = output.measured(tasks)
    shown = ~np.isnan(y)
    if "gaps" in tasks.extras:
        shown &= ~tasks.extras["gaps"][:, along.features].numpy().any(1)
    sides = np.asarray(tasks.extras.get("censored", np.zeros(len(y))))
    return along.of(tasks.x)[shown], y[shown], sides[shown]


def mark_limits(axes: Axes, x: np.ndarray, y: np.ndarray, sides: np.ndarray, colour: str) -> None:
    """A censored point gets a triangle that points to where its value lies."""
    for side, marker, word in ((-1, "v", "at most"), (1, "^", "at least")):
        if (own := sides == side).any():
            is_named = word in axes.get_legend_handles_labels()[1]
            label = None if is_named else word
            axes.plot(
                x[own], y[own], marker, color=colour, mfc="white", ms=5, zorder=4, label=label
            )
