"""The prior, the hyper-parameters and the run that learned them."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..diagnostics.density import draw_hyper_prior
from ..errors import InputError
from ..model.base import Model
from ..posterior import simulation
from ..posterior.fit import Fit, draw_from
from ..posterior.posterior import Posterior
from ..posterior.summary import element_name
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..settings import check_count
from ..tasks import Tasks
from ..tasks.names import listing
from .canvas import (
    BLUE,
    COLOURS,
    DASHES,
    GREY,
    Input,
    Output,
    Place,
    legend,
    panels,
    returned,
    text,
)
from .data import scatter_all

_GRID = 120
_MOST_PANELS = 9
_DRAWS, _DRAWS_FOR_A_HISTOGRAM = 1000, 50


def prior(
    source: Model | Posterior,
    tasks: Tasks | None = None,
    *,
    x: str | None = None,
    y: str | None = None,
    draws: int = 25,
    seed: int | None = 0,
    ax: Place = None,
) -> Axes:
    """Functions drawn from a prior, over the tasks' points: they should look like such tasks.

    A model gives draws before any fit, a prior predictive check; a posterior gives draws from
    what it learned. Inputs other than `x` are held at their medians.
    """
    check_count("draws", draws)
    if isinstance(source, Posterior):
        tasks = source.tasks if tasks is None else source.conformed(tasks)
        model = source.leading_fit.model
    elif not isinstance(source, Model):
        raise InputError(f"Expected a model or a fitted posterior, not {type(source).__name__}.")
    elif tasks is None:
        raise InputError("A model takes its sizes and units from the data. Pass the tasks too.")
    else:
        model = source.bind(tasks)
    schema = model.data.schema
    along, output = Input.named(schema, x), Output.named(schema, y, tasks)
    if (known := simulation.known_inputs(model, tasks)) is None:
        raise InputError("This prior does not know the range of its inputs. Pass some tasks.")
    grid = simulation.sweep(schema, known[0], along.position, _GRID)
    rows = simulation.task_at(schema, grid, known[1], output.sizes)
    with isolated(seed), torch.no_grad():
        if isinstance(source, Model):
            functions = _functions(model, simulation.draw_hyper_prior(model, draws), rows)
        else:  # each member gets its share of the draws
            counts = np.diff(np.r_[0, draws * source.shares.cumsum()].round()).astype(int)
            functions = np.concatenate(
                [
                    _functions(fit.model, fit.constrain(fit.priors[chosen]), rows)
                    for fit, count in zip(source.fits.values(), counts, strict=True)
                    if len(chosen := torch.arange(count) % len(fit.priors))
                ]
            )

    (axes,) = panels(ax)
    curves, name, classes = output.of(functions, 2), output.name, 2
    if curves.ndim == 3:
        classes = curves.shape[-1]
        curves, name = curves[..., -1], output.probability_of(classes - 1)
    if tasks is not None and classes == 2:
        scatter_all(axes, tasks, along, output)
    lines = axes.plot(along.of(grid), curves.T, color=BLUE, linewidth=0.9, alpha=0.55)
    when = "the learned prior" if isinstance(source, Posterior) else "the prior before a fit"
    others = ", other inputs at their medians" * (len(schema.inputs) > 1)
    lines[0].set_label(f"draws from {when}{others}")
    along.label(axes.xaxis)
    axes.set_ylabel(name)
    legend([axes])
    return axes


def _functions(model: Model, phis: Sites, rows: Tasks) -> np.ndarray:
    task = model.data.batch(rows).take(0)
    return simulation.in_data_units(model, simulation.draw_functions(model, phis, task))


def hyper_posterior(
    posterior: Posterior,
    names: list[str] | None = None,
    *,
    seed: int | None = 0,
    ax: Place = None,
) -> Axes | np.ndarray:
    """Hyper-prior against hyper-posterior, for `names` from `summary()`, or some first ones."""
    after: dict[str, np.ndarray] = {}
    before, first = dict(after), []
    fits = posterior.fits if names else {name: posterior.fits[name] for name in posterior.used}
    for member, fit in fits.items():
        prefix = posterior.prefix(member)
        with isolated(seed), torch.no_grad():
            after |= (own := _readable(fit, draw_from(fit.chains, _DRAWS), prefix))
            before |= _readable(fit, draw_hyper_prior(fit, _DRAWS // 2, seed), prefix)
        first += list(own)[: max(1, _MOST_PANELS // len(fits))]
    wanted = [names] if isinstance(names, str) else names or first
    shown = [each for each in after if each in wanted or each.partition("[")[0] in wanted]
    if missing := [n for n in wanted if not any(n in (s, s.partition("[")[0]) for s in shown)]:
        raise InputError(f"There is no quantity {listing(missing)}. Choose from {listing(after)}.")
    all_axes = panels(ax, len(shown))
    for axes, name in zip(all_axes, shown, strict=True):
        _compare(axes, before[name], after[name])
        axes.set_xlabel(text(name))
    legend(all_axes)
    return returned(all_axes)


def _readable(fit: Fit, z: torch.Tensor, prefix: str) -> dict[str, np.ndarray]:
    """Each element of the readable quantities, the smallest quantities first."""
    sites, columns = fit.readable(z), {}
    for name, value in sorted(sites.items(), key=lambda item: item[1].numel()):
        values = value.double().cpu().numpy()
        for index, _ in zip(np.ndindex(values.shape[1:]), range(64), strict=False):
            columns[element_name(prefix + name, index)] = values[:, *index]
    return columns


def _compare(axes: Axes, before: np.ndarray, after: np.ndarray) -> None:
    """Two histograms of equal height; a positive quantity that spans decades gets a log axis."""
    ends = np.r_[np.quantile(before, [0.01, 0.99]), np.quantile(after, [0.001, 0.999])]
    low, high = ends.min(), ends.max()
    is_log = low > 0 and high > 30 * low
    space = np.geomspace if is_log else np.linspace
    pad = 1e-3 * (abs(low) or 1.0) * (low == high)

    def histogram(values: np.ndarray, edges: np.ndarray, **style: Any) -> None:
        counts, _ = np.histogram(values, edges)
        axes.stairs(counts / max(1, counts.max()), edges, fill=True, **style)

    histogram(before, space(low - pad, high + pad, 25), color=GREY, alpha=0.4, label="hyper-prior")
    if len(after) >= _DRAWS_FOR_A_HISTOGRAM and np.ptp(after) > (high - low) / 100:
        edges = space(after.min(), after.max(), 20)
        histogram(after, edges, color=BLUE, alpha=0.85, label="hyper-posterior")
    else:
        axes.vlines(after[:_DRAWS_FOR_A_HISTOGRAM], 0, 1, BLUE, alpha=0.7, label="hyper-posterior")
    axes.set(xscale="log" if is_log else "linear", yticks=[], ylim=(0, 1.05))
    axes.spines["left"].set_visible(False)


def history(posterior: Posterior, *, ax: Place = None) -> Axes | np.ndarray:
    """The objective at each step, with its running mean; and the validation score, if any."""
    tables = {member: posterior.fits[member].history for member in posterior.used}
    shown = [(m, name) for m in tables for name in ("objective", "validation") if name in tables[m]]
    all_axes = panels(ax, len(shown))
    for axes, (member, name) in zip(all_axes, shown, strict=True):
        table = tables[member]
        for chain, rows in table.dropna(subset=name).groupby("chain"):
            colour, dashes = COLOURS[chain % len(COLOURS)], DASHES[chain % len(DASHES)]
            smooth = rows[name].rolling(1 + len(rows) // 40, min_periods=1, center=True).mean()
            axes.plot(rows["step"], rows[name], color=colour, alpha=0.2, linewidth=0.6)
            axes.plot(rows["step"], smooth, dashes, color=colour, label=f"chain {chain + 1}")
        axes.set(xlabel="step", ylabel=f"{name} (higher is better)")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        if posterior.stacking:
            axes.set_title(text(member), size="medium")
        # The first steps would squeeze all others into a line.
        later = table[name][table["step"] > table["step"].max() // 20]
        if name == "objective" and (reach := np.ptp(later)):
            axes.set_ylim(later.min() - 0.3 * reach, later.max() + 0.1 * reach)
    if len(posterior.leading_fit.chains) > 1:
        legend(all_axes)
    return returned(all_axes)
