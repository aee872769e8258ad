"""Adapted tasks: one in detail, or the training tasks side by side."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..diagnostics.density import evenly
from ..diagnostics.known_tasks import training_tasks
from ..errors import InputError
from ..posterior import simulation
from ..posterior.posterior import Posterior
from ..posterior.prediction import Prediction
from ..posterior.task import TaskPosterior, check_adapted
from ..settings import check_count, check_level
from ..tasks import Tasks
from ..tasks.episodes import with_queries
from ..tasks.levels import keys, labels_of
from ..tasks.names import holds
from ..tasks.splitting import spaced
from .canvas import (
    BLUE,
    COLOURS,
    DASHES,
    GREY,
    INK,
    MARKERS,
    ORANGE,
    Input,
    Output,
    Place,
    legend,
    mark_limits,
    panels,
    points_of,
    returned,
    text,
)

_GRID, _SURFACE_GRID = 120, 36
_MOST_SLICES = 6


def prediction(
    adapted: TaskPosterior,
    tasks: Any = None,
    *,
    x: str | None = None,
    y: str | None = None,
    level: float = 0.9,
    ax: Place = None,
) -> Axes | np.ndarray:
    """An adapted task's prediction with its context points.

    Given rows to predict, as a table or an array, it shows those, along `x` or else along the input
    in which they go beyond the context. Of a table of many tasks it takes this task's rows.

    Otherwise one input gives a curve with bands. Two give surfaces of the mean and the spread. More
    give a slice along each of the first six, through the context's medians; `x` asks for one slice.
    The inputs range over those of the context and of the `Tasks`, by default the training tasks.
    """
    check_adapted(adapted)
    check_level(level)
    posterior, context, schema = adapted.posterior, adapted.context, adapted.context.schema
    first, output = Input.named(schema, x), Output.named(schema, y, context)
    if tasks is not None and not isinstance(tasks, Tasks):
        return _asked_rows(adapted, tasks, first if x else None, output, level, ax)
    tasks = posterior.tasks if tasks is None else posterior.conformed(tasks)
    known = simulation.known_inputs(adapted.gibbs.fit.model, tasks)
    span = np.concatenate([context.x.numpy(), *([known[0]] if known else [])])
    if not len(span):
        raise InputError("Neither the prior nor the context gives a range of inputs. Pass tasks.")
    inputs = (
        [first] if x else [Input.at(schema, i) for i in range(len(schema.inputs))][:_MOST_SLICES]
    )
    if len(inputs) == 2 and all(each.is_continuous for each in inputs) and np.ptp(span, 0).all():
        return _surfaces(adapted, span, inputs, output, ax)
    all_axes = panels(ax, len(inputs))
    for axes, along in zip(all_axes, inputs, strict=True):
        grid = _slice(span, context, along)
        _curve(axes, _predict(adapted, grid, output), grid, context, along, output, level)
    legend(all_axes)
    return returned(all_axes)


def _asked_rows(
    adapted: TaskPosterior, rows: Any, along: Input | None, output: Output, level: float, ax: Place
) -> Axes:
    context, key = adapted.context, adapted.context.schema.task_columns
    if isinstance(rows, pd.DataFrame) and key and context.labelled and holds(rows, key):
        is_own = keys(labels_of(rows, key).to_numpy()).isin(keys(context.labels))
        rows = rows[is_own] if is_own.any() else rows
    context, asked = with_queries(context, [rows])
    if not len(asked.x):
        raise InputError("There are no rows to show. Give some, or leave the argument out.")
    along = along or _leading_input(context, asked)
    asked = asked.take(np.argsort(along.of(asked.x), kind="stable"), asked.sizes, np.zeros(1, int))
    (axes,) = panels(ax)
    predicted = adapted.predict(asked)
    _curve(axes, predicted, asked.x.numpy(), context, along, output, level, asked)
    legend([axes])
    return axes


def _leading_input(context: Tasks, asked: Tasks) -> Input:
    """The one in which most of the asked rows lie beyond the context; then, in which they vary."""

    def rank(each: Input) -> tuple[bool, float, bool, int]:
        own, known = (part.x.numpy()[:, each.features.start] for part in (asked, context))
        is_beyond = (own > known.max(initial=-np.inf)) | (own < known.min(initial=np.inf))
        return each.is_continuous, is_beyond.mean(), each.column.kind == "date", len(set(own))

    schema = context.schema
    return max((Input.at(schema, i) for i in range(len(schema.inputs))), key=rank)


def task_posteriors(
    posterior: Posterior,
    tasks: Tasks | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    most: int = 9,
    level: float = 0.9,
    names: bool = True,
    ax: Place = None,
) -> Axes | np.ndarray:
    """For each of `most` training tasks, its posterior between its points and the prior.

    `names` says whether the tasks' labels are shown.
    """
    check_count("most", most)
    check_level(level)
    tasks = training_tasks(posterior) if tasks is None else posterior.conformed(tasks)
    shown, schema = evenly(tasks, most), tasks.schema
    along, output = Input.named(schema, x), Output.named(schema, y, shown)
    posterior = posterior.knowing(shown.labels)
    own, unadapted = posterior.adapt_many(shown), posterior.adapt_many(_emptied(shown))
    all_axes = panels(ax, len(shown))
    for i, axes in enumerate(all_axes):
        grid = _slice(tasks.x.numpy(), shown[[i]], along)
        predicted = _predict(own[i], grid, output)
        _curve(axes, predicted, grid, shown[[i]], along, output, level)
        if predicted.kind != "classes" or len(predicted.classes) == 2:
            mean = output.of(_predict(unadapted[i], grid, output).mean)
            axes.plot(along.of(grid), mean, "--", color=ORANGE, label="the prior's mean")
        if names:
            title = f"{text(schema.task_column or 'task')} {text(shown[i].label)}"
            axes.set_title(title, size="medium")
        if i:
            axes.sharey(all_axes[0])
    all_axes[0].autoscale()
    legend(all_axes)
    return returned(all_axes)


def shrinkage(
    posterior: Posterior,
    tasks: Tasks | None = None,
    *,
    y: str | None = None,
    most: int = 24,
    names: bool = True,
    ax: Place = None,
) -> Axes:
    """How far each training task's points lie from the prior, and how far its posterior follows.

    `names` says whether the tasks' labels are shown.
    """
    check_count("most", most)
    tasks = training_tasks(posterior) if tasks is None else posterior.conformed(tasks)
    output = Output.named(tasks.schema, y, tasks)
    measured = tasks.select_points(~np.isnan(output.measured(tasks)))
    positions = np.flatnonzero(measured.sizes)
    positions = positions[spaced(len(positions), most)]
    whole, shown = tasks[positions], measured[positions]
    if len(tasks.schema.classes or ()) > 2 and not tasks.schema.targets[0].ordered:
        raise InputError("Several classes have no mean to shrink. Use plots.task_posteriors.")

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(shown.owners, output.scaled(values, shown)) / shown.sizes

    before, after = (
        means(posterior.knowing(whole.labels).adapt_many(contexts).predict(shown).mean)
        for contexts in (_emptied(whole), whole)
    )
    seen = means(shown.y.numpy()) - before
    order, rows = np.argsort(seen), np.arange(len(shown))
    seen, fitted = seen[order], (after - before)[order]
    (axes,) = panels(ax)
    axes.axvline(0, color=ORANGE, linestyle="--", label="the prior")
    axes.hlines(rows, seen, fitted, GREY)
    axes.plot(seen, rows, "o", color=INK, markerfacecolor="white", label="the task's points")
    axes.plot(fitted, rows, "o", color=BLUE, markersize=4, label="its posterior")
    labels = zip(shown.labels[order], shown.sizes[order], strict=True)
    ticks = [f"{text(label)} " * names + f"({size})" for label, size in labels]
    axes.set_yticks(rows, ticks, size="x-small")
    axes.set_xlabel(f"mean {output.name}, less the prior's mean at the same inputs")
    axes.set_ylabel(f"{text(tasks.schema.task_column or 'task')} (points)")
    legend([axes])
    return axes


def _emptied(tasks: Tasks) -> Tasks:
    return tasks.select_points(np.zeros(len(tasks.x), bool))


def _predict(adapted: TaskPosterior, grid: np.ndarray, output: Output) -> Prediction:
    context = adapted.context
    rows = simulation.task_at(context.schema, grid, context.covariates, output.sizes)
    return adapted.predict(rows)


def _slice(span: np.ndarray, context: Tasks, along: Input) -> np.ndarray:
    """A sweep of one input over `span`, with the others typical of the context."""
    schema, own = context.schema, simulation.features_of(context.schema, along.position)
    grid = simulation.sweep(schema, span, along.position, _GRID)
    if len(context.x):
        swept = grid[:, own].copy()
        grid[:] = simulation.typical_input(schema, context.x.numpy())
        grid[:, own] = swept
    return grid


def _curve(
    axes: Axes,
    predicted: Prediction,
    grid: np.ndarray,
    context: Tasks,
    along: Input,
    output: Output,
    level: float,
    asked: Tasks | None = None,
) -> None:
    """`grid` is a slice, or the inputs of the `asked` rows."""
    places, (seen, y, sides) = along.of(grid), points_of(context, along, output)
    column = output.of if asked is None else partial(output.scaled, tasks=asked)
    is_curve = along.is_continuous and len(places) > 1
    along.label(axes.xaxis)
    axes.set_ylabel(output.name)
    if predicted.kind == "classes" and len(predicted.classes) > 2:
        for i, shares in enumerate(output.of(predicted.probabilities).T):
            colour, label = COLOURS[i % len(COLOURS)], output.probability_of(i)
            axes.plot(places, shares, DASHES[i % len(DASHES)], color=colour, label=label)
            axes.plot(seen[y == i], np.ones((y == i).sum()), MARKERS[i % len(MARKERS)], c=colour)
        axes.set(ylabel="probability", ylim=(-0.04, 1.04))
        return
    if predicted.kind == "classes":
        axes.set(ylabel=output.probability_of(1), ylim=(-0.04, 1.04))
    style = ("-" if asked is None else ".-") if is_curve else "D"
    axes.plot(places, column(predicted.mean), style, color=BLUE, label="mean")
    if predicted.kind in ("continuous", "counts"):
        for share, alpha in ((level, 0.18), (0.5, 0.3))[: 1 + (level > 0.5)]:
            lower, upper = map(column, np.clip(predicted.interval(share), *predicted.limits))
            band: dict = {"color": BLUE, "alpha": alpha, "label": f"{100 * share:g}% interval"}
            if is_curve:
                axes.fill_between(places, lower, upper, linewidth=0, **band)
            else:
                axes.vlines(places, lower, upper, linewidth=10, **band)
    # Off the slice a point need not lie near the curve, so it is drawn faintly.
    faint = len(context.schema.inputs) > 1 and asked is None
    if len(y):
        label = "context, projected" if faint else "context"
        size, alpha = (3, 0.45) if faint else (4.5, 1.0)
        axes.plot(seen, y, "o", color=INK, markersize=size, alpha=alpha, label=label)
        mark_limits(axes, seen, y, sides, INK)


def _surfaces(
    adapted: TaskPosterior, span: np.ndarray, inputs: list[Input], output: Output, ax: Place
) -> Axes | np.ndarray:
    context, shape = adapted.context, (_SURFACE_GRID, _SURFACE_GRID)
    sides = np.linspace(span.min(0), span.max(0), _SURFACE_GRID).T
    grid = np.stack(np.meshgrid(*sides), -1).reshape(-1, 2)
    predicted = _predict(adapted, grid, output)
    if predicted.kind == "classes":
        shares = output.of(predicted.probabilities).T
        chosen = [1] if len(shares) == 2 else range(min(len(shares), _MOST_SLICES))
        fields = {output.probability_of(i): (shares[i], "viridis") for i in chosen}
    else:
        fields = {f"mean of {output.name}": (output.of(predicted.mean), "viridis")}
        if predicted.kind != "point":
            fields[f"standard deviation of {output.name}"] = (
                output.of(predicted.stddev),
                "cividis",
            )
    all_axes = panels(ax, len(fields))
    places, seen = ([each.of(x) for each in inputs] for x in (grid, context.x))
    for axes, (name, (values, colours)) in zip(all_axes, fields.items(), strict=True):
        surface = np.ma.masked_invalid(values).reshape(shape)
        drawn = axes.contourf(*(p.reshape(shape) for p in places), surface, 12, cmap=colours)
        axes.figure.colorbar(drawn, ax=axes, label=name)
        y = output.measured(context)
        if "gaps" in context.extras:
            y = np.where(context.extras["gaps"].any(1), np.nan, y)
        groups = {"context": ~np.isnan(y)}
        if predicted.kind == "classes":
            groups = {f"class {text(c)}": y == i for i, c in enumerate(predicted.classes)}
        for i, (label, own) in enumerate(groups.items()):
            marker, face = MARKERS[i % len(MARKERS)], ("white", ORANGE, INK)[i % 3]
            axes.plot(seen[0][own], seen[1][own], marker, c=INK, mfc=face, ms=5, label=label)
        inputs[0].label(axes.xaxis)
        inputs[1].label(axes.yaxis)
    legend(all_axes)
    return returned(all_axes)
