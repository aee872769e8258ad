"""Learn a prior on built-in tasks, and show what it gains over a GP without one.

The tasks are sinusoids on a slope, of five points each. The prior learns from 20 of them, and is
scored on 100 others.
"""

import argparse
import sys
from typing import TYPE_CHECKING

from ..errors import InputError
from .arguments import check_output, path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ..api.hyper import HyperPosterior
    from ..tasks import Episodes

_TASKS_SHOWN = 3
_SCORES = {"rmse": "RMSE", "log_density": "log density", "coverage": "90% coverage"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", type=path, default="pacoh-demo.png", help="(default: %(default)s)")
    add("--steps", type=int, help="of the fit (default: the model's)")
    add("--seed", type=int, default=0, help="of the tasks and the fit (default: 0)")


def run(args: argparse.Namespace) -> None:
    check_output(args.out, "picture")
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError("The picture's name must end in .png, .pdf or .svg. Give another --out.")
    print("Learning a prior from 20 sinusoids of 5 points each.", flush=True)

    import pandas as pd

    import pyro_pacoh as pacoh

    from ..tasks.files import replacing

    environment = pacoh.datasets.Sinusoid()
    tasks, episodes = environment.tasks(seed=args.seed), environment.episodes(seed=args.seed)
    posteriors = {
        "GP without meta-learning": pacoh.fit(
            pacoh.GP.vanilla(), tasks, seed=args.seed, progress=False
        ),
        "GP with the learned prior": pacoh.fit(
            pacoh.GP(), tasks, steps=args.steps, seed=args.seed, progress=sys.stderr.isatty()
        ),
    }
    scores = {name: dict(posterior.evaluate(episodes)) for name, posterior in posteriors.items()}
    table = pd.DataFrame(scores).T[list(_SCORES)].rename(columns=_SCORES)
    print("\nOn 100 new tasks, each predicted from 5 of its points:\n")
    print(table.to_string(float_format="{:.3f}".format, col_space=14))
    with replacing(args.out) as file:
        _picture(posteriors, episodes).savefig(file, format=args.out.suffix[1:].lower(), dpi=130)
    print(f"\nSaved a picture of {_TASKS_SHOWN} of them to {args.out}.")


def _picture(posteriors: "dict[str, HyperPosterior]", episodes: "Episodes") -> "Figure":
    """One row for each model, and one column for each of the first new tasks."""
    import numpy as np
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5.6), layout="constrained")
    rows = figure.subplots(len(posteriors), _TASKS_SHOWN, sharex=True, sharey=True)
    grid = np.linspace(-5, 5, 200)
    for row, (name, posterior), color in zip(rows, posteriors.items(), ("C1", "C0"), strict=True):
        row[0].set_ylabel(name, color=color, weight="bold")
        for axes, context, query in zip(row, *episodes, strict=False):
            prediction = posterior.adapt(context.x, context.y).predict(grid)
            lower, upper = prediction.interval(0.9)
            axes.plot(context.x, context.y, "ko", ms=5, zorder=3, label="the 5 points seen")
            axes.plot(query.x, query.y, ".", color="0.55", ms=2.5, label="points not seen")
            axes.plot(grid, prediction.mean, color=color, label="predictive mean")
            axes.fill_between(
                grid, lower, upper, color=color, alpha=0.2, lw=0, label="90% interval"
            )
            axes.spines[["top", "right"]].set_visible(False)
    for number, (top, bottom) in enumerate(zip(rows[0], rows[-1], strict=True), 1):
        top.set_title(f"New task {number}")
        bottom.set_xlabel("x")
    handles = rows[-1, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=4, frameon=False)
    return figure
