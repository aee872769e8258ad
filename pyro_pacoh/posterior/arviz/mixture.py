"""The ArviZ groups of a mixture, from those of its members.

A draw holds one φ of every member, and picks one member by the weights. There is one chain.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ..fit import Fit
from .layout import DRAW, draws_dataset, fit_attributes

Groups = dict[str, xr.Dataset]
_PARAMETERS = ("posterior", "prior", "log_prior")
_OF_POINTS = ("posterior_predictive", "prior_predictive", "predictions", "log_likelihood")
_OF_THE_DATA = ("task", "point", "grid", "target", "class", "input")


def mixed_groups(members: Mapping[str, Groups], weights: Mapping[str, float], seed: int) -> Groups:
    """Parameters stand under their member's name, and all else comes from each draw's member.

    `weights` are those above 0. Groups that describe one run, such as `sample_stats`, are left out.
    """
    members = {
        name: {key: _one_chain(group) for key, group in groups.items()}
        for name, groups in members.items()
    }
    count = max(groups["posterior"].sizes["draw"] for groups in members.values())
    chosen = np.random.default_rng(seed).choice(len(weights), count, p=list(weights.values()))
    first, mixed = members[next(iter(weights))], {}
    for key, group in first.items():
        own = {name: groups[key] for name, groups in members.items() if key in groups}
        if key in _PARAMETERS:
            size = max(each.sizes["draw"] for each in own.values())
            parts = [_named(each, name, size) for name, each in own.items()]
            mixed[key] = xr.merge(parts, compat="override", join="outer")
        elif key.endswith("_data"):
            mixed[key] = group.drop_vars("task_weight", errors="ignore")
        elif key in _OF_POINTS and weights.keys() <= own.keys():
            source = "prior" if key == "prior_predictive" else "posterior"
            sizes = [(own[n].sizes["draw"], members[n][source].sizes["draw"]) for n in weights]
            size = min([count] + [has for has, all_draws in sizes if has < all_draws])
            parts = [_repeated(own[name], size) for name in weights]
            picked = xr.DataArray(chosen[:size], dims="draw")
            stacked = xr.concat(parts, "member", coords="minimal", compat="override")
            mixed[key] = stacked.isel(member=picked).transpose(*DRAW, ...)
    picks = {f"{name}.chosen": (DRAW, 1.0 * (chosen == i)[None]) for i, name in enumerate(weights)}
    mixed["posterior"] = mixed["posterior"].assign(draws_dataset(picks))
    return mixed


def mixture_attributes(leading: Fit, weights: Mapping[str, float]) -> dict[str, Any]:
    shared = ("inference_library", "inference_library_version", "seed")
    members = ", ".join(f"{name} ({weight:.3g})" for name, weight in weights.items())
    return {k: v for k, v in fit_attributes(leading).items() if k in shared} | {"members": members}


def _one_chain(group: xr.Dataset) -> xr.Dataset:
    if "draw" not in group.dims or group.sizes["chain"] == 1:
        return group
    size = group.sizes["draw"]
    chains = [
        group.isel(chain=[i]).assign_coords(chain=[0], draw=i * size + np.arange(size))
        for i in range(group.sizes["chain"])
    ]
    return xr.concat(chains, "draw", data_vars="minimal", coords="minimal", compat="override")


def _named(group: xr.Dataset, member: str, count: int) -> xr.Dataset:
    """A member with fewer draws has a dimension of its own, since particles are never repeated."""
    own = [name for name in {*group.variables, *group.dims} if name not in (*DRAW, *_OF_THE_DATA)]
    group = group.rename({name: f"{member}.{name}" for name in own})
    if group.sizes["draw"] == count:
        return group
    group = group.isel(chain=0, drop=True).rename(draw=f"{member}.draw")
    return group.set_coords(list(group.data_vars))  # which keeps them out of summaries


def _repeated(group: xr.Dataset, count: int) -> xr.Dataset:
    rows = np.arange(count)
    return group.isel(draw=rows % group.sizes["draw"]).assign_coords(draw=rows)
