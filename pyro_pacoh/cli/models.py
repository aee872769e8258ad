"""Choosing a model and its likelihood by name."""

import argparse
from typing import Any

from ..errors import InputError
from .arguments import count_or_fraction

MODELS = {"auto": "Auto", "gp": "GP", "linear": "Linear", "bnn": "BNN"}
# The classes of each likelihood, from the outside in.
LIKELIHOODS: dict[str, tuple[str, ...]] = {
    "gaussian": ("Gaussian",),
    "student-t": ("StudentT",),
    "lognormal": ("LogNormal",),
    "gamma": ("Gamma",),
    "beta": ("Beta",),
    "poisson": ("Poisson",),
    "negative-binomial": ("NegativeBinomial",),
    "binomial": ("Binomial",),
    "overdispersed-binomial": ("Binomial",),
    "bernoulli": ("Bernoulli",),
    "categorical": ("Categorical",),
    "ordinal": ("Ordinal",),
}
LIKELIHOODS |= {
    f"zero-inflated-{base}": ("ZeroInflated", *LIKELIHOODS[base])
    for base in ("poisson", "negative-binomial", "binomial")
}
LIKELIHOODS |= {
    f"hurdle-{base}": ("Hurdle", *LIKELIHOODS[base])
    for base in ("poisson", "negative-binomial", "gamma", "lognormal")
}
_SETTINGS = {
    "binomial": {"overdispersed": False},
    "overdispersed-binomial": {"overdispersed": True},
}
_OF_AUTO = ("target", "context_size", "bounds", "log", "time", "period", "members", "seconds")
# These describe the fit of one model, so without --model they ask for a GP.
_OF_ONE = ("likelihood", "method", "lam", "beta")
OPTIONS = ("model", "likelihood", "varying", *_OF_AUTO)


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add(
        "--model",
        type=str.lower,
        choices=MODELS,
        help="(default: auto; gp with --likelihood, --method, --lam or --beta)",
    )
    add(
        "--likelihood",
        metavar="NAME",
        type=_likelihood_name,
        choices=LIKELIHOODS,
        help=f"{', '.join(LIKELIHOODS)} (default: the one that suits the table)",
    )
    add(
        "--varying",
        metavar="COLUMN",
        nargs="*",
        help="for a linear model, the inputs whose slopes vary between tasks (default: all)",
    )

    add = parser.add_argument_group("to overrule a decision of auto").add_argument
    add(
        "--target",
        metavar="KIND",
        help="real, positive, proportion, count, binary, ordinal or classes",
    )
    add("--context-size", metavar="SIZE", type=count_or_fraction, help="known points of a new task")
    add("--bounds", metavar=("LOW", "HIGH"), nargs=2, type=_bound, help="of the target; or none")
    add("--log", metavar="COLUMN", nargs="*", help="the columns of which to take logarithms")
    add("--time", metavar="COLUMN", type=_column_or_none, help="the input that is time, or none")
    add("--period", type=_period, help="of a cycle in time, or none")
    add("--members", metavar="NAME", nargs="+", help="by the names that a result prints")
    add("--seconds", type=float, help="a time budget")


def build_model(args: argparse.Namespace) -> Any:
    import pyro_pacoh as pacoh

    options = {name: value for name in _OF_AUTO if (value := getattr(args, name)) is not None}
    family = args.model or ("auto" if options else _implied_family(args))
    if family == "auto":
        if args.likelihood:
            raise InputError("Auto chooses its likelihoods. Pass --target, or another --model.")
        options["by"] = args.by
    elif options:
        flag = next(iter(options)).replace("_", "-")
        raise InputError(f"--{flag} overrules a decision of auto. Leave out it or --model.")
    if args.varying is not None:
        if family != "linear":
            raise InputError("Only a linear model has slopes. Pass --model linear with --varying.")
        options["varying"] = tuple(args.varying)
    if args.likelihood:
        parts: list[Any] = []
        for name in reversed(LIKELIHOODS[args.likelihood]):
            parts = [vars(pacoh.likelihoods)[name](*parts, **_SETTINGS.get(args.likelihood, {}))]
        options["likelihood"] = parts[0]
    return getattr(pacoh, MODELS[family])(**options)


def _implied_family(args: argparse.Namespace) -> str:
    if args.varying is not None:
        return "linear"
    return "auto" if all(getattr(args, name) is None for name in _OF_ONE) else "gp"


def _bound(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


def _period(text: str) -> float | bool:
    return text.lower() != "none" and float(text)


def _column_or_none(text: str) -> str | bool:
    return text.lower() != "none" and text


def _likelihood_name(text: str) -> str:
    """So that NegativeBinomial and negative_binomial are negative-binomial."""
    spellings = {name.replace("-", ""): name for name in LIKELIHOODS}
    return spellings.get(text.lower().replace("-", "").replace("_", ""), text)
