"""What `Linear` and `GP` share: hyper-parameters in a tree of parts, and a scale for each task.

A family writes `declare` and `process` for one function. Several targets or classes get a copy of
every hyper-parameter, along a first axis of each site.
"""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.provenance import get_provenance, track_provenance
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from .. import likelihoods
from ..errors import ModelError, PacohError
from ..likelihoods import Hypothesis
from ..model.gaussian.functions import Layout
from ..model.gaussian.processes import Process
from ..parts import Sizes, Tree, describe, filled, leaves
from ..runtime import distributions
from ..runtime.isolation import validation
from ..runtime.tracing import RunTypical, Sites
from ..settings import check_count
from ..tasks import Batch, Tasks
from .latent import LatentFunction
from .pooling import Pooling, Typical, survey_tasks

# Noise below this share of the targets' spread would be lost in the rounding of a kernel matrix.
_LEAST_NOISE = {torch.float64: 1e-4, torch.float32: 5e-3}
_UNREADABLE = ("weights", "loadings", "sources", ".effects")
# If no more of the training rows repeat the inputs of another in their task, inputs name a row.
_MOST_REPEATS = 0.01


class Prior(NamedTuple):
    """One function's own prior at some rows, and the likelihood's values there."""

    process: Process
    values: Tree


class GaussianPrior(LatentFunction):
    """f ~ N(mean, s·K) and y ~ likelihood(f), where Gaussian noise has the variance s·σ².

    s is 1, or with `task_scale` each task's own: 1/s ~ Gamma(ν/2, ν/2). That makes a Student-t
    process, whose evidence is still exact.
    """

    task_scale: bool
    rank: int | None
    is_linear: ClassVar[bool] = False  # in x and in the covariates

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank is not None:
            check_count("rank", self.rank, least=0)

    @abstractmethod
    def declare(self, sizes: Sizes) -> Tree:
        """One function's hyper-priors, and the values of hyper-parameters that are not sites."""

    @abstractmethod
    def process(self, values: Tree, x: Tensor, covariates: Tensor) -> tuple[Process, Tensor | None]:
        """One function at x (..., m, d), given `covariates` (..., c), and the noise's factor."""

    # Pyro code for the families' own functions.

    def sample_scale(self, phi: Sites) -> Tensor:
        """√s, for each group of correlated functions."""
        if not self.has_task_scale:
            return torch.ones(self.layout.groups, **self.data.like)
        excess = phi["task_scale.df_above_2"]
        half = 1 + (excess.mean(-1, keepdim=True) if self.n_factors else excess) / 2
        return pyro.sample("precision", dist.Gamma(half, half).to_event()).rsqrt()

    def hypothesis(
        self, phi: Sites, own: Hypothesis, scale: Tensor, x: Tensor, covariates: Any, **extras: Any
    ) -> Hypothesis:
        """The family's `own` function and values, with any remainder, and the noise at `scale`."""
        f, values = own
        if self.has_remainder:
            added = self.remainder(phi, x, self.described(x, covariates), **extras)
            if self.n_noise_factors:
                share, loadings = self.noise_shares(phi)
                row_features = values["noise"].expand_as(added.mean)[..., None] * loadings
                is_named = self.data.statistics.inputs_name_a_row
                added = replace(added, row_features=row_features, inputs_name_a_row=is_named)
                values = values | {"noise": values["noise"] * share}
            f = f + self.sample_remainder(added, scale)
        if self.has_task_scale:
            values = values | {"noise": values["noise"] * scale}
        return Hypothesis(f, values)

    # One function's prior.

    def prior_at(self, values: Tree, rows: Batch) -> Prior:
        """The family's own part of one function's prior, given the `values` from `per_function`."""
        process, factor = self.process(values, rows.x, rows.covariates)
        if self._has_level:
            process = replace(process, mean=process.mean + values["level"])
        return Prior(process, self.likelihood_values(values, factor))

    def likelihood_values(self, values: Tree, factor: Tensor | None = None) -> Tree:
        """The likelihood's part of `values`, with the noise times `factor`."""
        own = values["likelihood"]
        if "noise" not in own:
            return own
        noise = own["noise"] if factor is None else own["noise"] * factor
        return own | {"noise": noise.clamp(min=_LEAST_NOISE[self.data.dtype])}

    def values(self, phi: Sites) -> Tree:
        """`tree` at φ. Its sites have a first axis for the functions, if there are several."""
        return filled(self.tree, phi) | {"level": self._level}

    def per_function(self, function: Callable[..., Any], phi: Sites, *columns: Tensor) -> Any:
        """Call `function(values, *columns)` for each latent function, along the last axis."""
        if not self.latent_shape:
            return function(self.values(phi), *columns)

        def one(sites: Sites, level: Tensor, *column: Tensor) -> Any:
            return function(self.values(sites) | {"level": level}, *column)

        sites = {name: phi[name] for name, _ in leaves(self.tree) if name in phi}
        batched = torch.func.vmap(one, (0, 0, *[-1] * len(columns)), randomness="different")
        # out_dims=-1 would give a garbage shape to a result that is the same for all functions.
        found = tree_map(lambda part: part.movedim(0, -1), batched(sites, self._level, *columns))
        # vmap drops the marks from which `pyro.render_model` draws its arrows.
        parents = get_provenance(sites)
        return track_provenance(found, parents) if parents else found

    def function_mean(self, phi: Sites, x: Tensor, covariates: Tensor) -> Tensor:
        return self.per_function(lambda values: self.process(values, x, covariates)[0].mean, phi)

    def function_moments(self, phi: Sites, x: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        def one(values: Tree) -> tuple[Tensor, Tensor]:
            process, _ = self.process(values, x, covariates)
            return process.mean, process.covariance

        return self.per_function(one, phi)

    def typical(self, phi: Sites, x: Tensor, covariates: Tensor) -> Typical:
        def one(values: Tree) -> tuple[Tensor, ...]:
            process, own = self.prior_at(values, Batch.of_inputs(x[:, None], covariates))
            within = torch.ones_like(process.mean)
            if "noise" in own:
                within = within * own["noise"].square() + self.data.statistics.stderr**2
            return process.mean * self.is_linear, process.variance, within

        return Typical(*(part[:, 0].t() for part in self.per_function(one, phi)))

    def noise_shares(self, phi: Sites) -> tuple[Tensor, Tensor]:
        """A target's own share of its noise, (k,), and its loadings; their squares add up to 1."""
        loadings = phi["noise_loadings"].sinh()
        own = (1 + loadings.square().sum(-1)).rsqrt()
        return own, own[:, None] * loadings

    # What the model and the table make of each other.

    def statistics(self, tasks: Tasks) -> dict[str, Any]:
        if tasks.schema.image_shape:
            raise ModelError(
                f"{type(self).__name__} takes rows of numbers, not inputs of shape "
                f"{tasks.schema.x_shape}. Flatten them, or use BNN."
            )
        self.check_targets(tasks)
        if not self.declared and not self.is_linear:
            raise ModelError("All hyper-parameters are fixed. Give a part a spread above 0.")
        found = {"level": self.observation.level(tasks), "largest": int(tasks.sizes.max())}
        if self.n_noise_factors:
            rows = np.unique(np.column_stack([tasks.owners, tasks.x]), axis=0)
            found["inputs_name_a_row"] = len(rows) >= (1 - _MOST_REPEATS) * len(tasks.x)
        return found | survey_tasks(tasks, self.data, self.observation, self.is_linear)

    def runs_as_written(self, phi: Sites, batch: Batch) -> bool:
        # A further site is integrated out, if it can be, only as a user's code.
        has_outer = self.gaussian and self.gaussian.structure.has_outer
        return not has_outer and super().runs_as_written(phi, batch)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.latent_shape, bool(self.n_factors))

    @cached_property
    def has_task_scale(self) -> bool:
        """Whether each task has its own s.

        Under a Log warp that would leave no finite mean, and a known stderr must not be scaled.
        """
        has_mean = not isinstance(self.observation.warp, likelihoods.Log)
        has_stderr = "stderr" in dict(self.data.schema.measures)
        return self.task_scale and self._has_normal_noise and has_mean and not has_stderr

    @cached_property
    def n_factors(self) -> int:
        """The rank of what the targets' functions share; 0 if they are independent."""
        schema = self.data.schema
        if self.rank and not schema.y_shape:
            raise ModelError(f"rank={self.rank} links several targets, but there is one. Drop it.")
        if self.rank is not None:
            return self.rank
        return self.default_rank(*schema.y_shape) if schema.keep_missing and schema.y_shape else 0

    def default_rank(self, targets: int) -> int:
        """`n_factors` for so many targets, unless `rank` is given."""
        return min(targets, 3)

    @cached_property
    def n_noise_factors(self) -> int:
        """The rank of the noise that a row's targets share."""
        most = min(len(self.data.schema.targets) - 1, 3) * self._has_normal_noise
        return min(self.n_factors, most)

    @property
    def has_remainder(self) -> bool:
        return super().has_remainder or bool(self.n_noise_factors)

    @property
    def _has_normal_noise(self) -> bool:
        is_censored = "censored" in dict(self.data.schema.measures)
        return isinstance(self.observation, likelihoods.Gaussian) and not is_censored

    # The hyper-parameters.

    @cached_property
    def tree(self) -> Tree:
        """All that is declared for one function: hyper-priors and fixed values, nested by part."""
        schema = self.data.schema
        sizes = Sizes(schema.x_shape[0], 0, self.data.like)
        with validation(False), torch.inference_mode(False):
            tree = self.declare(sizes) | {"likelihood": self.observation.hyper_prior(sizes)}
            if self.has_task_scale:
                tree["task_scale"] = {"df_above_2": sizes.positive(7.0, 1.0)}
            if self.n_noise_factors:
                tree["noise_loadings"] = sizes.normal(0.0, 0.7, self.n_noise_factors)
            if schema.pooled:
                tree["pooled"] = Pooling.declare(schema, sizes)
        return tree

    @cached_property
    def declared(self) -> dict[str, Distribution]:
        """The hyper-priors in `tree` by dotted name, with a first axis for several functions."""
        with validation(False), torch.inference_mode(False):
            return {
                name: fn.expand(self.latent_shape + fn.batch_shape).to_event()
                for name, fn in leaves(self.tree)
                if isinstance(fn, Distribution)
            }

    @cached_property
    def _level(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.as_tensor(self.data.statistics.level, **self.data.like).clone()

    @cached_property
    def _has_level(self) -> bool:
        return self._level.is_meta or bool(self._level.any())

    def readable(self, phi: Sites) -> Sites:
        """φ without weights and level effects; for linked targets, with their correlations.

        Correlations are listed from below the diagonal, row by row. Those of the targets are
        between the tasks' functions at the average input.
        """
        found = {name: value for name, value in phi.items() if not name.endswith(_UNREADABLE)}
        if self.n_factors and self.keeps_its_form:
            row = self.data.example
            row = row._replace(x=0 * row.x, covariates=0 * row.covariates)
            covariance = self.gaussian.read(phi, row).functions.own.covariance[0, 0].to(row.y)  # type: ignore[union-attr]
            spread = covariance.diagonal().sqrt()
            found["target_correlation"] = below_diagonal(covariance / spread / spread[:, None])
        if self.n_noise_factors:
            _, loadings = self.noise_shares(phi)
            found["noise_correlation"] = below_diagonal(loadings @ loadings.T)
        return found

    def __str__(self) -> str:
        """The parts and every hyper-prior, in standardised units."""
        model, heading = self, "Hyper-prior"
        if self._data is None:
            with suppress(PacohError):  # some parts need other data
                model = self.bind(Tasks.from_arrays([([0.0], [1.0])]))
                heading += ", for one input"
        lines = [type(self).__name__, *(f"  {n:<12} {v!r}" for n, v in self.field_values.items())]
        if model._data is not None:
            run = RunTypical()
            run.call(model.hyper_prior)
            every = dict(leaves(model.tree)) | {name: site.fn for name, site in run.latent.items()}
            found = [(name, leaf) for name, leaf in every.items() if not _is_empty(leaf)]
            width = max(len(name) for name, _ in found)
            lines += [heading, *(f"  {n:<{width}}  {describe(v)}" for n, v in found)]
        return "\n".join(lines)


def below_diagonal(matrix: Tensor) -> Tensor:
    """The entries below the diagonal of the last two axes, row by row."""
    rows, columns = torch.tril_indices(matrix.shape[-2], matrix.shape[-1], -1)
    return matrix[..., rows, columns]


def _is_empty(leaf: Distribution | Tensor) -> bool:
    return not (leaf.shape if isinstance(leaf, Tensor) else distributions.shape(leaf)).numel()
