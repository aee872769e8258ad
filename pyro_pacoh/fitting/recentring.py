"""Coordinates with neither a funnel nor a ridge, for a user's sites whose scale is learned."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..inference.newton import Newton, by_differences
from ..inference.target import Target, frame_of
from ..model.base import Model
from ..model.meta_model import MetaModel
from ..posterior.fit import Fit
from ..runtime import distributions
from ..runtime.recentred import unit
from ..runtime.tracing import Run, RunAt, RunGiven, Site
from .quality import whole_target

_STEPS, _MOST_COORDINATES = 40, 1000
_UNCHANGED = 0.01  # as a share of the change that a scale makes by itself


def recentred(fit: Fit) -> Model:
    """The fit's model, told what the tasks say of each site whose scale is learned.

    In non-centred form the mode has wide scales, so its sites lie near where the tasks alone would
    put them. The slope and the curvature there give a Gaussian factor for each element.
    """
    model = fit.model
    if not isinstance(model, MetaModel) or model.data.statistics.recentred:
        return model
    target = _target(fit)
    if target.size > _MOST_COORDINATES:
        return model
    steps = torch.linspace(0.1, 0.6, target.size).to(target.centre)
    here, there = (_run_at(model, target.unstandardise(u)[0]) for u in (steps, -steps))
    multipliers = _multipliers(model, target, here)
    evidence = {
        name: torch.zeros(2, *site.value.shape, **model.data.like)
        for name, site in here.latent.items()
        if name in multipliers or _scale_differs(site, there.latent[name])
    }
    if not evidence:
        return model
    model = model.attach(model.data.with_statistics(recentred=evidence, multipliers=multipliers))
    target = _target(replace(fit, model=model))
    u, root = Newton().find(target, torch.zeros_like(target.centre), steps=_STEPS)
    at, hessian = by_differences(target, u, root)
    run = _run_at(model, z := target.unstandardise(u)[0])
    columns = torch.stack([z, at.score[0], hessian.diagonal().to(z)]).split(run.sizes, -1)
    factors = {
        name: _factor(site, unit(run.values, multipliers, name), column)
        for (name, site), column in zip(run.latent.items(), columns, strict=True)
        if name in evidence
    }
    return model.attach(model.data.with_statistics(recentred=factors))


def _factor(site: Site, unit: Any, column: Tensor) -> Tensor:
    """λ and h, from a site's standard coordinates and the log density's derivatives in them."""
    fn: Any = distributions.ungrouped(site.fn)
    (own, slope, curvature), scale = column.view(3, *site.value.shape), fn.fn.scale * unit
    precision = (-curvature - 1).clamp(min=0) / scale.square()
    shift = precision * fn.coordinates(own) * unit + (slope + own) / scale
    return torch.stack([precision, shift * (precision > 0)]).nan_to_num(0.0, 0.0, 0.0)


def _multipliers(model: Model, target: Target, run: Run) -> dict[str, tuple[str, ...]]:
    """For each site z, the earlier positive sites τ of which the tasks see only τz."""
    pairs, runs = [], [run]
    for (first, scale), (second, site) in combinations(run.latent.items(), 2):
        lower = distributions.bounds(scale.fn)[0]
        is_pair = lower is not None and (torch.as_tensor(lower) == 0).all() and _is_located(site)
        if is_pair and distributions.is_real(site.fn) and site.value.numel() > 1:
            factor = torch.linspace(0.5, 0.8, scale.value.numel()).view_as(scale.value)
            with suppress(RuntimeError):  # their shapes may not match
                shrunk = run.values | {first: scale.value * factor.to(scale.value)}
                grown = {second: site.value / factor.to(site.value).expand_as(site.value)}
                runs += [_ran(RunGiven(given), model) for given in (shrunk, shrunk | grown)]
                pairs.append((first, second))
    if not pairs:
        return {}
    u = (torch.stack([each.unconstrained() for each in runs]) - target.centre) / target.spread
    prior = Target.of(model.hyper_prior, (target.centre, target.spread), vectorize=False)
    evidence = target.log_densities(u) - prior.log_densities(u)
    found = defaultdict(list)
    for (first, second), (alone, both) in zip(
        pairs, (evidence[1:] - evidence[0]).abs().view(-1, 2), strict=True
    ):
        if both < _UNCHANGED * alone and alone.isfinite() and alone > _UNCHANGED:
            found[second].append(first)
    return {name: tuple(earlier) for name, earlier in found.items()}


def _is_located(site: Site) -> bool:
    return site.is_plain and isinstance(distributions.ungrouped(site.fn), distributions.LOCATED)


def _scale_differs(site: Site, other: Site) -> bool:
    first: Any = distributions.ungrouped(site.fn)
    second: Any = distributions.ungrouped(other.fn)
    return _is_located(site) and not first.scale.equal(second.scale)


def _target(fit: Fit) -> Target:
    centre, spread = (each.to(**fit.model.data.like) for each in frame_of(fit.model.hyper_prior))
    return whole_target(fit, (centre, spread))


def _run_at(model: Model, z: Tensor) -> RunAt:
    return _ran(RunAt(z), model)


def _ran(run: Any, model: Model) -> Any:
    with torch.no_grad():
        run.call(model.hyper_prior)
    return run
