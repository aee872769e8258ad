"""The coefficients and variance components of a linear mixed model, in the data's units."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from .. import likelihoods
from ..families.linear import Linear
from ..model.gaussian.program import GaussianProgram, TaskPrior
from ..parts import Tree
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch
from .draws import hyper_posterior_draws
from .explanation import Estimate, Explanation, add_row, contrasts, notes_on_columns
from .links import function_units, notes_on_scale, own_values, ratio_of, thresholds

_LINKS = {"target_correlation": "between groups", "noise_correlation": "in noise"}
_MOST_CORRELATED = 8
_NUMBERS_AT_ONCE = 2**22
# In standard deviations of a row. A converged fit lies within one.
_FARTHEST_FIT = 3.0


def has_coefficients(posterior: Posterior) -> bool:
    """Whether this is a `Linear` with a density, on a scale that was not itself learned.

    A subclass's own Pyro code counts, and must be linear too.
    """
    fit = posterior.leading_fit
    return (
        posterior.stacking is None
        and isinstance(fit.model, Linear)
        and not isinstance(fit.model.observation.warp, likelihoods.Skew)
        and fit.objective.fidelity != "surrogate"
        and fit.model.keeps_its_form
        and (type(fit.model) is Linear or _is_linear(fit))
    )


def coefficients(posterior: Fit) -> Explanation:
    """Fixed effects, their spreads and correlations between tasks, and the likelihood's values."""
    z, notes = hyper_posterior_draws(posterior)
    rows: dict[str, Estimate] = {}
    astray, changes = [], []
    for name, draws, is_change in _quantities(posterior, torch.cat([posterior.priors, z])):
        fitted, estimate = draws[: -len(z)].mean(), Estimate.of_draws(draws[-len(z) :])
        if (gap := abs(fitted - estimate.mean)) > _FARTHEST_FIT * estimate.stddev > 1e-9 * gap:
            astray.append(f"{name} to be {fitted:.4g}")
        changes += [add_row(rows, name, estimate)] * is_change
    if astray:
        notes.append(
            f"The fit has not converged: its predictions take {astray[0]}. Fit with more steps, or "
            "a larger batch_size."
        )
    likelihood, schema = cast(Linear, posterior.model).observation, posterior.schema
    notes += [*notes_on_scale(likelihood, schema), *notes_on_columns(schema)]
    ratios = {name: rows[name] for name in changes if ratio_of(likelihood)}
    return Explanation(rows, notes, ratios=ratios)


class _Row(NamedTuple):
    name: str
    values: np.ndarray
    is_change: bool = False  # in f, for a step of a column


class _Standardised(NamedTuple):
    """S priors of k functions, in the model's units: as tensors at first, and then as arrays.

    Attributes:
        means: the coefficients of (1, covariates) × (1, x), (S, 1 + c, 1 + d, k).
        roots: a root of those of (1, x)'s covariance between tasks, (S, 1 + d, rank, k).
        spreads: that of each pooled column's levels, by name, (S, k).
        values: the likelihood's, each (S, k).
    """

    means: Any
    roots: Any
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


def _quantities(posterior: Fit, z: Tensor) -> Iterator[_Row]:
    """Each row's name, and its value under each z."""
    model, schema = cast(Linear, posterior.model), posterior.schema
    with isolated(0), torch.no_grad():
        size = (1 + schema.x_shape[0]) ** 2 * (1 + schema.n_covariates) + 32 * z.shape[1]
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
            rows = _of_function(model, found.function(k), k)
            yield from (row._replace(name=f"{target}: {row.name}") for row in rows)
    else:
        for k, level in list(enumerate(schema.classes or ()))[1:]:
            rows = _of_function(model, found.against_first(k), 0)
            yield from (row._replace(name=f"{level}: {row.name}") for row in rows)
    pairs = [(a, b) for k, b in enumerate(schema.y_columns) for a in schema.y_columns[:k]]
    for where, values in correlations.items():
        for (first, second), value in zip(pairs, values.T, strict=True):
            yield _Row(f"corr({first}, {second}) {where}", value)


def _of_function(model: Linear, found: _Standardised, target: int) -> Iterator[_Row]:
    schema, scaling, likelihood = model.data.schema, model.data.scaling, model.observation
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
            yield _Row(name, cutpoint - fixed[:, 0, 0])
        fixed[:, 0, 0] = 0
    for (i, j), name in _fixed_names(terms, described):
        if fixed[:, i, j].any():
            yield _Row(name, fixed[:, i, j], bool(i or j))

    root = unit * by_input @ found.roots
    spreads = np.linalg.norm(root, axis=-1)
    varying = np.flatnonzero(spreads.any(0)).tolist()
    yield from (_Row(f"sd({terms[j]})", spreads[:, j]) for j in varying)
    for i, j in combinations(varying if len(varying) <= _MOST_CORRELATED else (), 2):
        correlation = (root[:, i] * root[:, j]).sum(-1) / (spreads[:, i] * spreads[:, j])
        if np.abs(correlation).max() > 1e-9:
            yield _Row(f"corr({terms[i]}, {terms[j]})", correlation)
    yield from (_Row(f"sd({name})", unit * spread) for name, spread in found.spreads.items())
    yield from (_Row(*each) for each in own_values(found.values, shift, unit))


def _read(model: Linear, phi: Sites) -> tuple[_Standardised, Sites]:
    """One prior, from its values at 0 and a step along each feature; and the targets' links."""
    schema = model.data.schema
    x, covariates = (
        torch.eye(1 + width, **model.data.like)[:, 1:]
        for width in (schema.x_shape[0], schema.n_covariates)
    )
    prior = _prior_at(model, phi, x, covariates)
    functions = prior.functions

    def steps(values: Tensor, axis: int) -> Tensor:
        origin, others = values.tensor_split([1], axis)
        return torch.cat([origin, others - origin], axis)

    def readable_values(values: Tree) -> Tree:
        found = dict(model.observation.readable(values["likelihood"]))
        if model.has_task_scale:
            found["task scale df_above_2"] = values["task_scale"]["df_above_2"]
        return found

    values = model.per_function(readable_values, phi)
    if "noise" in values:
        noise = prior.values["noise"].expand_as(functions.mean)
        if functions.row_features is not None:
            noise = noise.hypot(functions.row_features.norm(dim=-1))
        values["noise"] = noise[0, 0]
    features = functions.layout.outward(functions.own.factored().features[0].movedim(-1, 0))
    means, roots = steps(steps(functions.mean, 0), 1), steps(features.transpose(0, 1), 0)
    spreads: Tree = {column.name: phi[f"pooled.{column.name}.scale"] for column in schema.pooled}
    readable = model.readable(phi) if schema.y_shape else {}
    correlations = {where: readable[name] for name, where in _LINKS.items() if name in readable}
    return _Standardised(means, roots, spreads, values), correlations


def _prior_at(model: Linear, phi: Sites, x: Tensor, covariates: Tensor) -> TaskPrior:
    """What the Pyro code says at the rows x of a task for each of `covariates`, in no level."""
    rows = model.data.example.take([0] * len(covariates)).take(points=[0] * len(x))
    extras = {name: value for name, value in rows.extras.items() if name != "levels"}
    rows = Batch(x.expand(len(covariates), -1, -1), rows.y, rows.mask, covariates, extras)
    return cast(GaussianProgram, model.gaussian).read(phi, rows)


def _is_linear(fit: Fit) -> bool:
    """Whether the coefficients give f's moments and the noise at random rows, too."""
    model, phi = cast(Linear, fit.model), {name: each[0] for name, each in fit.phis.items()}
    with isolated(0), torch.no_grad():
        x, covariates = (
            torch.randn(3, width, **model.data.like)
            for width in (fit.schema.x_shape[0], fit.schema.n_covariates)
        )
        found, prior = _read(model, phi)[0], _prior_at(model, phi, x, covariates)
    rows, tasks = (pad(each, (1, 0), value=1.0).double() for each in (x, covariates))
    mean = torch.einsum("bc,md,cd...->bm...", tasks, rows, found.means)
    variance = torch.tensordot(rows, found.roots, 1).square().sum(1)
    functions, noise = prior.functions, prior.values.get("noise", mean.new_zeros(()))
    noise = noise.expand_as(mean)
    pairs = (mean, functions.mean), (variance, functions.layout.outward(functions.own.variance))
    return all(a.allclose(b, 1e-3, 1e-4) for a, b in (*pairs, (noise, noise[0, 0])))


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
