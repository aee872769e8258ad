"""The scale on which a likelihood takes its function, and its own values in the data's units."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from .. import likelihoods
from ..likelihoods import Likelihood
from ..likelihoods.warps import Positive
from ..tasks import Schema


def function_units(likelihood: Likelihood, shift: float, scale: float) -> tuple[float, float]:
    """The shift and the scale of f, from those of the target."""
    return (math.log(scale), 1.0) if likelihood.is_multiplicative else (shift, scale)


def thresholds(
    likelihood: likelihoods.Ordinal, schema: Schema, values: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each cutpoint, named by the levels on either side of it."""
    for k, (lower, upper) in enumerate(pairwise(schema.classes or likelihood.levels), 1):
        yield f"{lower}|{upper}", values[f"cutpoint {k}"]


def own_values(
    values: Mapping[str, np.ndarray], shift: float, unit: float
) -> Iterator[tuple[str, np.ndarray]]:
    """The likelihood's hyper-parameters but for cutpoints, once f is in the data's units."""
    for name, value in values.items():
        if name == "noise":
            yield name, unit * value
        elif name == "zero_logit":
            yield name, value + shift * values["zero_slope"]
        elif name.endswith("df_above_2"):
            yield name.removesuffix("_above_2"), 2 + value
        elif not name.startswith("cutpoint"):
            yield name, value


def ratio_of(likelihood: Likelihood) -> str | None:
    """What a change in f multiplies, if f is a logarithm."""
    link = likelihood.link or ""
    return "the odds" if "log odds" in link else "the target" if "logarithm" in link else None


def multiplies_target(likelihood: Likelihood) -> bool:
    """Whether f is the target's logarithm, if only below a learned knee."""
    return isinstance(likelihood.warp, Positive) or ratio_of(likelihood) == "the target"


def notes_on_scale(likelihood: Likelihood, schema: Schema) -> list[str]:
    """What the effects are effects on, unless that is the target itself."""
    if likelihood.link is None:
        return []
    target, classes = " or ".join(schema.y_columns), schema.classes or (0, 1)
    per = "".join(
        f" for each unit of {name}" for role, name in schema.measures if role == "exposure"
    )
    link = likelihood.link.format(target=target, per=per, first=classes[0], last=classes[-1])
    what = ratio_of(likelihood)
    return [f"The effects are on {link}." + f" A step multiplies {what} by its ratio." * bool(what)]
