"""The coefficients and variance components of a linear mixed model, in the data's units."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..families import likelihoods
from ..families.linear import Linear
from ..families.parts import Tree
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch
from .draws import hyper_posterior_draws
from .explanation import Estimate, Explanation, add_row, contrasts, notes_on_columns
from .links import function_units, notes_on_scale, own_values, thresholds

Rows = Iterator[tuple[str, np.ndarray]]

_LINKS = {"target_correlation": "between groups", "noise_correlation": "in noise"}
_MOST_CORRELATED = 8
_NUMBERS_AT_ONCE = 2**22
# In standard deviations of a row. A converged fit lies within one.
_FARTHEST_FIT = 3.0


def has_coefficients(posterior: Posterior) -> bool:
    """Whether this is a `Linear` with a density, on a scale that was not itself learned."""
    fit = posterior.leading_fit
    return (
        posterior.stacking is None
        and isinstance(fit.model, Linear)
        and not isinstance(fit.model.likelihood.warp, likelihoods.Skew)
        and fit.objective.fidelity != "surrogate"
    )


def coefficients(posterior: Fit) -> Explanation:
    """Fixed effects, their spreads and correlations between tasks, and the likelihood's values."""
    z, notes = hyper_posterior_draws(posterior)
    rows: dict[str, Estimate] = {}
    astray = []
    for name, draws in _quantities(posterior, torch.cat([posterior.priors, z])):
        fitted, estimate = draws[: -len(z)].mean(), Estimate.of_draws(draws[-len(z) :])
        if (gap := abs(fitted - estimate.mean)) > _FARTHEST_FIT * estimate.stddev > 1e-9 * gap:
            astray.append(f"{name} to be {fitted:.4g}")
        add_row(rows, name, estimate)
    if astray:
        notes.append(
            f"The fit has not converged: its predictions take {astray[0]}. Fit with more steps, or "
            "a larger batch_size."
        )
    notes += notes_on_scale(cast(Linear, posterior.model).likelihood, posterior.schema)
    return Explanation(rows, [*notes, *notes_on_columns(posterior.schema)])


class _Standardised(NamedTuple):
    """S priors of k functions, in the model's units.

    Attributes:
        means: the coefficients of (1, covariates) × (1, x), (S, 1 + c, 1 + d, k).
        roots: a root of those of (1, x)'s covariance between tasks, (S, 1 + d, rank, k).
        spreads: that of each pooled column's levels, by name, (S, k).
        values: the likelihood's, each (S, k).
    """

    means: np.ndarray
    roots: np.ndarray
    spreads: dict[str, np.ndarray]
    values: dict[str, np.ndarray]

    def function(self, k: int) -> "_Standardised":
        return tree_map(lambda part: part[..., k], self)

    def against_first(self, k: int) -> "_Standardised":
        """The difference between two independent functions."""
        own, first = self.function(k), self.function(0)
        spreads = {name: np.hypot(each, first.spreads[name]) for name, each in own.spreads.items()}
        roots = np.concatenate([own.roots, first.roots], -1)
        return _Standardised(own.means - first.means, roots, spreads, {})


def _quantities(posterior: Fit, z: Tensor) -> Rows:
    """Each row's name, and its value under each z."""
    model, schema = cast(Linear, posterior.model), posterior.schema
    with isolated(0), torch.no_grad():
        size = (1 + schema.x_shape[0]) ** 2 * (1 + schema.n_covariates)
        parts = [
            model.hypotheses.over(partial(_read, model), posterior.constrain(rows))
            for rows in z.split(max(1, _NUMBERS_AT_ONCE // size))
        ]
    found, correlations = tree_map(lambda *each: torch.cat(each).double().cpu().numpy(), *parts)
    for part in found[:2]:  # what the model lacks must not be left as rounding errors
        part *= np.abs(part).max(0) > 30 * torch.finfo(z.dtype).eps * np.abs(part).max()

    if not model.latent_shape:
        yield from _of_function(model, found, 0)
    elif schema.y_shape:
        for k, target in enumerate(schema.y_columns):
            yield from ((f"{target}: {n}", v) for n, v in _of_function(model, found.function(k), k))
    else:
        for k, level in list(enumerate(schema.classes or ()))[1:]:
            rows = _of_function(model, found.against_first(k), 0)
            yield from ((f"{level}: {name}", value) for name, value in rows)
    pairs = [(a, b) for k, b in enumerate(schema.y_columns) for a in schema.y_columns[:k]]
    for where, values in correlations.items():
        for (first, second), value in zip(pairs, values.T, strict=True):
            yield f"corr({first}, {second}) {where}", value


def _of_function(model: Linear, found: _Standardised, target: int) -> Rows:
    schema, scaling, likelihood = model.data.schema, model.data.scaling, model.likelihood
    terms, by_input = _design(schema.inputs, scaling.x_shift, scaling.x_scale)
    described, by_covariate = _design(
        schema.covariates, scaling.covariate_shift, scaling.covariate_scale
    )
    units = (part.reshape(-1)[target].item() for part in (scaling.y_shift, scaling.y_scale))
    shift, unit = function_units(likelihood, *units)
    fixed = unit * by_covariate @ found.means @ by_input.T
    fixed[:, 0, 0] += shift
    if isinstance(likelihood, likelihoods.Ordinal):  # thresholds take the intercept's place
        for name, cutpoint in thresholds(likelihood, schema, found.values):
            yield name, cutpoint - fixed[:, 0, 0]
        fixed[:, 0, 0] = 0
    for (i, j), name in _fixed_names(terms, described):
        if fixed[:, i, j].any():
            yield name, fixed[:, i, j]

    root = unit * by_input @ found.roots
    spreads = np.linalg.norm(root, axis=-1)
    varying = np.flatnonzero(spreads.any(0)).tolist()
    yield from ((f"sd({terms[j]})", spreads[:, j]) for j in varying)
    for i, j in combinations(varying if len(varying) <= _MOST_CORRELATED else (), 2):
        correlation = (root[:, i] * root[:, j]).sum(-1) / (spreads[:, i] * spreads[:, j])
        if np.abs(correlation).max() > 1e-9:
            yield f"corr({terms[i]}, {terms[j]})", correlation
    yield from ((f"sd({name})", unit * spread) for name, spread in found.spreads.items())
    yield from own_values(found.values, shift, unit)


def _read(model: Linear, phi: Sites) -> tuple[_Standardised, Sites]:
    """One prior, from its values at 0 and a step along each feature; and the targets' links."""
    schema = model.data.schema
    x, covariates = (
        torch.eye(1 + width, **model.data.like)[:, 1:]
        for width in (schema.x_shape[0], schema.n_covariates)
    )
    probes = Batch.of_inputs(x.expand(len(covariates), -1, -1), covariates)

    def steps(values: Tensor, axis: int) -> Tensor:
        origin, others = values.tensor_split([1], axis)
        return torch.cat([origin, others - origin], axis)

    def one(values: Tree) -> tuple[Tensor, Tensor, Tree]:
        process = model.prior_at(values, probes).process.factored()
        others = dict(model.likelihood.readable(values["likelihood"]))
        if model.has_task_scale:
            others["task scale df_above_2"] = values["task_scale"]["df_above_2"]
        return steps(steps(process.mean, 0), 1), steps(process.features[0], 0), others

    means, roots, values = model.per_function(one, phi)
    spreads: Tree = {column.name: phi[f"pooled.{column.name}.scale"] for column in schema.pooled}
    readable = model.readable(phi) if schema.y_shape else {}
    correlations = {where: readable[name] for name, where in _LINKS.items() if name in readable}
    return _Standardised(means, roots, spreads, values), correlations


def _design(columns: tuple, shift: Tensor, scale: Tensor) -> tuple[list[str], np.ndarray]:
    """The terms' names, and the matrix that turns standardised coefficients into theirs."""
    names, origin, steps = contrasts(columns)
    matrix = np.zeros((1 + len(names), 1 + len(origin)))
    matrix[0, 0] = 1.0
    matrix[:, 1:] = np.vstack([origin - shift.numpy(), steps]) / scale.numpy()
    return ["intercept", *names], matrix


def _fixed_names(terms: list[str], described: list[str]) -> Iterator[tuple[tuple[int, int], str]]:
    """The inputs, then the covariates, then their products, as in R's `x * covariates`."""
    yield from (((0, j), term) for j, term in enumerate(terms))
    for j, term in enumerate(terms):
        for i, covariate in enumerate(described[1:], 1):
            yield (i, j), f"{term}:{covariate}" if j else covariate
