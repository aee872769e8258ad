"""The standings, as tables and a picture."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gmean

from benchmarks.papers.page import table
from pyro_pacoh.plots.canvas import COLOURS, GREY, INK

from .problems import PROBLEMS

NAMES = {"auto": "`Auto`", "mixed": "The best mixed model", "trees": "The best LightGBM"}
RIVALS = ["mixed", "trees"]


def standing(scores):
    """One table's result. A method stands for its best model, picked by these very scores."""
    means = scores.groupby(["method", "model"])[["crps", "coverage", "seconds"]].mean()
    best = means.loc[means.groupby("method")["crps"].idxmin()].reset_index("model")
    rival = best.loc[RIVALS].sort_values("crps").iloc[0]
    crps = scores.pivot(index="group", columns="model", values="crps")
    lower, upper = ratio_interval(crps["Auto"].to_numpy(), crps[rival["model"]].to_numpy())
    row = {"rival": rival["model"], "rival crps": rival["crps"], "lower": lower, "upper": upper}
    for method, each in best.iterrows():
        row[method] = each["crps"] / rival["crps"]
        row[f"{method} coverage"], row[f"{method} seconds"] = each["coverage"], each["seconds"]
    return pd.Series(row)


def ratio_interval(ours, theirs):
    """A 90% bootstrap interval for the ratio of two means over the same groups."""
    drawn = np.random.default_rng(0).integers(len(ours), size=(4000, len(ours)))
    return np.quantile(ours[drawn].mean(1) / theirs[drawn].mean(1), [0.05, 0.95])


def results(scores):
    """What `page.write` takes, from the scores of all methods."""
    standings = scores.groupby("table", sort=False)[scores.columns].apply(standing)
    return {
        "summary": summary(standings),
        "results": by_table(standings),
        "problems": problems(standings.index),
        "tables": picture(standings),
    }


def summary(standings):
    rows = []
    for method, name in NAMES.items():
        ratios, coverage = standings[method], standings[f"{method} coverage"]
        wins = (standings[list(NAMES)].idxmin(axis=1) == method).sum()
        covers = f"{coverage.mean():.2f} ({coverage.min():.2f} to {coverage.max():.2f})"
        rows.append([name, f"{gmean(ratios):.3f}", f"{ratios.max():.2f}", wins, covers])
    header = ["", "Ratio, geometric mean", "Worst ratio", "Tables won", "Coverage: mean (range)"]
    return table(header, rows)


def by_table(standings):
    header = ["Table", "Best rival", "Its CRPS", "`Auto`'s ratio", "Interval", "Coverage", "CPU s"]
    rows = [
        [
            name,
            row["rival"],
            f"{row['rival crps']:.4g}",
            f"{row['auto']:.2f}",
            f"{row['lower']:.2f} to {row['upper']:.2f}",
            "" if np.isnan(row["auto coverage"]) else f"{row['auto coverage']:.2f}",
            f"{row['auto seconds']:.0f}",
        ]
        for name, row in standings.sort_values("auto").iterrows()
    ]
    return table(header, rows)


def problems(names):
    rows = [
        [
            f"`{each.source}`",
            each.about,
            each.kind,
            each.frame()["task"].nunique(),
            ", ".join(f"{each.x} {each.covariates}".split()),
            f"the first {each.size}" if each.cut == "first" else f"{each.size} at random",
        ]
        for each in map(PROBLEMS.get, names)
    ]
    return table(["Table", "Target", "Kind", "Groups", "Inputs", "Rows shown"], rows)


def picture(standings):
    standings = standings.sort_values("auto", ascending=False)
    figure = Figure(figsize=(9.5, 5.8), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(standings))
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.hlines(places, standings["lower"], standings["upper"], color=COLOURS[0], alpha=0.5)
    axes.plot(
        standings["auto"], places, "o", color=COLOURS[0], zorder=3, label="Auto, 90% interval"
    )
    for method, marker, colour in (("mixed", "s", GREY), ("trees", "^", COLOURS[1])):
        label = NAMES[method].removeprefix("The ")
        axes.plot(standings[method], places, marker, color=colour, fillstyle="none", label=label)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [
        each for each in (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3) if low < each < high
    ]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(places, [f"{PROBLEMS[name].about} ({name})" for name in standings.index])
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color="0.93")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("CRPS on new groups, as a ratio to the best rival's (lower is better)")
    ahead, mean = (standings["auto"] < 1).sum(), gmean(standings["auto"])
    figure.suptitle(
        f"Auto beats the best rival on {ahead} of {len(standings)} real tables; "
        f"the geometric mean ratio is {mean:.2f}"
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
