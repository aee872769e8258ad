"""The result of `infer` as ArviZ data."""

from importlib.metadata import version
from typing import Any

from ...inference.approximation import Approximation
from .layout import draws_dataset, sampler_statistics, site_variables, with_attributes


def approximation_to_arviz(
    result: Approximation, draws: int, seed: int | None, caveat: str | None
) -> Any:
    """See `Approximation.to_arviz`."""
    sites = result.sample(draws, seed)
    count = len(next(iter(sites.values())))
    groups = {"posterior": draws_dataset(site_variables(sites, (1, count)))}
    if statistics := sampler_statistics([result], count):
        groups["sample_stats"] = draws_dataset(statistics)
    attributes = {
        "inference_library": "pyro_pacoh",
        "inference_library_version": version("pyro-pacoh"),
        "method": repr(result.method),
        "steps": result.state.step,
    }
    return with_attributes(groups, attributes | ({"caveat": caveat} if caveat else {}))
