"""Putting tables and figures into a page of the docs, around which its text stays as it is."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem

from pyro_pacoh.plots.canvas import COLOURS, MARKERS

PAGE = Path(__file__).with_name("README.md")


def write(results, path=None):
    """Save each figure, and put each table between the two comments that bear its name."""
    path = path or PAGE
    text = path.read_text("utf-8")
    for name, result in results.items():
        if isinstance(result, Figure):
            result.savefig(path.parent / "images" / f"{name}.png", dpi=90)
        else:
            before, _, after = re.split(f"<!-- /?{name} -->", text)
            text = f"{before}<!-- {name} -->\n\n{result}\n\n<!-- /{name} -->{after}"
    path.write_text(text, "utf-8")


def table(header, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def cell(runs, score, digits=3, error=True):
    """A score's mean over the runs, with its standard error; empty if the runs lack the score."""
    values = [run[score] for run in runs if score in run]
    if not values:
        return ""
    spread = f" ± {sem(values):.{digits}f}" if error and len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}".replace("-", "−")


def curve(axes, position, label, runs, score, **style):
    """A score's mean and standard error, for runs listed by the value on the x axis."""
    values = np.array([[run[score] for run in each] for each in runs.values()])
    errors = sem(values, 1) if values.shape[1] > 1 else None
    style = {"color": COLOURS[position], "marker": MARKERS[position], "markersize": 4} | style
    axes.errorbar(list(runs), values.mean(1), errors, label=label, capsize=2, **style)
    axes.spines[["top", "right"]].set_visible(False)


def logarithmic(axes, ticks):
    axes.set_xscale("log")
    axes.set_xticks(list(ticks), [f"{tick:,g}" for tick in ticks])
    axes.minorticks_off()
