"""The options of the commands that fit: the columns of the table, and the settings of a fit."""

import argparse
from typing import Any

from .arguments import reader_options

SETTINGS = ("method", "steps", "lam", "beta", "seed")
_MEASURES = {
    "exposure": "the time or size over which a count was made",
    "trials": "the number of which the target counts the successes",
    "weights": "multiplies a row's log likelihood",
    "stderr": "the target's known standard error",
    "censored": "left, none or right; a censored target holds the limit",
}
_COLUMNS = ("task", "x", "y", "covariates", "pooled", "since_start", *_MEASURES)
_TABLE_OPTIONS = (*_COLUMNS, "ordered", "drop_missing", "keep_missing")


def add_columns(parser: argparse.ArgumentParser) -> None:
    several: dict[str, Any] = {"metavar": "COLUMN", "nargs": "+", "action": "extend"}
    add = parser.add_argument
    add(
        "--task",
        metavar="COLUMN",
        required=True,
        action="append",
        help="the column that says whose row it is, or several",
    )
    add("--x", help="the inputs, if there are any", **several)
    add("--y", required=True, help="the targets", **several)
    add("--covariates", default=[], help="columns that describe a whole task", **several)

    add = parser.add_argument_group("what else the table holds").add_argument
    add("--keep-missing", action="store_true", help="model the gaps, and drop no measured value")
    add("--pooled", default=[], help="categories whose levels share a spread", **several)
    add("--since-start", default=[], help="inputs to count from each task's earliest", **several)
    add("--ordered", metavar="CLASS", nargs="+", help="the target's classes, from the lowest up")
    for name, meaning in _MEASURES.items():
        add(f"--{name}", metavar="COLUMN", help=meaning)


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Tasks.read`."""
    return {name: getattr(args, name) for name in _TABLE_OPTIONS} | reader_options(args)


def add_settings(parser: argparse.ArgumentParser) -> Any:
    """Returns their group, which a command may add to."""
    group = parser.add_argument_group("the fit (each has a default that suits the model)")
    add = group.add_argument
    add("--method", type=str.lower, choices=("map", "laplace", "vi", "svgd", "nuts"))
    add("--steps", type=int, help="the length of the schedule")
    add("--lam", type=temperature, help="lambda: a number, inf, n or 'sqrt(n)'")
    add("--beta", type=float, help="beta (default: each task's size)")
    add("--seed", type=int, help="the same seed gives the same fit")
    add("--quiet", action="store_true", help="show no progress bar")
    return group


def fit_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `fit` that were given."""
    return {name: getattr(args, name) for name in SETTINGS if getattr(args, name) is not None}


def temperature(text: str) -> float | str:
    return text if text in ("n", "sqrt(n)") else float(text)
