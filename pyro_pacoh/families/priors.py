"""A Gaussian prior over a task's latent functions: its hyper-parameters, and its value at rows.

A family writes `declare` and `process` for one function. Several targets or classes get a copy of
every hyper-parameter, along a first axis of each site. This class adds what the table calls for:
pooled levels, gaps, and noise that a row's targets share.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from .. import likelihoods
from ..errors import ModelError
from ..likelihoods import Hypothesis, Likelihood
from ..parts import Sizes, Tree, check_part, filled, leaves
from ..runtime.isolation import validation
from ..runtime.tracing import Sites
from ..settings import check_count
from ..tasks import Batch
from ..tasks.batch import MEASURES
from .choice import LikelihoodModel
from .functions import Addition, Functions, Layout
from .gaps import Gaps
from .pooling import Pooling, Typical
from .processes import Process

# Noise below this share of the targets' spread would be lost in the rounding of a kernel matrix.
_LEAST_NOISE = {torch.float64: 1e-4, torch.float32: 5e-3}
MOST_POINTS = 5000


class Prior(NamedTuple):
    """One function's own prior at some rows, and the likelihood's values there."""

    process: Process
    values: Tree


class TaskPrior(NamedTuple):
    """The whole prior at some rows, and the likelihood's values, broadcastable against f."""

    functions: Functions
    values: Tree


class GaussianPrior(LikelihoodModel):
    """f ~ N(mean, s·K) and y ~ likelihood(f), where Gaussian noise has the variance s·σ².

    s is 1, or with `task_scale` each task's own: 1/s ~ Gamma(ν/2, ν/2). That makes a Student-t
    process, whose evidence is still exact.
    """

    likelihood: Likelihood
    task_scale: bool
    rank: int | None
    is_linear: ClassVar[bool] = False  # in x and in the covariates

    def __post_init__(self) -> None:
        check_part("likelihood", self.likelihood, Likelihood, "likelihoods.StudentT()")
        if self.rank is not None:
            check_count("rank", self.rank, least=0)

    @abstractmethod
    def declare(self, sizes: Sizes) -> Tree:
        """One function's hyper-priors, and the values of hyper-parameters that are not sites."""

    @abstractmethod
    def process(self, values: Tree, x: Tensor, covariates: Tensor) -> tuple[Process, Tensor | None]:
        """The prior at x (..., m, d), given `covariates` (..., c), and the noise's factor."""

    @abstractmethod
    def stacked(self, phi: Sites, mean: Tensor, inputs: Any) -> Process:
        """Several functions as one process in `layout`, from their `Process.inputs`, (..., k)."""

    def sites_of(self, phi: Sites, whitened: Tensor, covariates: Tensor) -> Tensor:
        """The family's sites in `prior`, (S, D), from draws of u in its own f = mean + Φu."""
        return whitened.flatten(1)

    # The Pyro code that all families share.

    def sample_levels(self, phi: Sites) -> Sites:
        """The effect of each training level of a pooled column, ~ N(0, that column's scale²)."""
        return self._pooling.sample(phi, partial(self._typical, phi))

    def sample_scale(self, phi: Sites) -> Tensor:
        """√s, for each group of correlated functions."""
        if (df := self.scale_df(phi)) is None:
            return torch.ones((1,) if self.n_factors else self.latent_shape, **self.data.like)
        return pyro.sample("precision", dist.Gamma(df / 2, df / 2).to_event(df.dim())).rsqrt()

    def sample_hypothesis(self, prior: TaskPrior, departure: Tensor, scale: Tensor) -> Hypothesis:
        """f = mean + `departure` + what unseen levels, gaps and shared noise add."""
        functions, values = prior
        if self.has_remainder:
            fn = dist.Normal(torch.zeros_like(departure), scale[..., None])
            whitened = pyro.sample("remainder", fn.to_event())
            departure = departure + (functions.remainder_root() @ whitened[..., None])[..., 0]
        f = functions.mean + self.layout.outward(departure)
        if self.has_task_scale:
            values = values | {"noise": values["noise"] * scale}
        return Hypothesis(f, {name: value.expand_as(f) for name, value in values.items()})

    # The prior at some rows.

    def prior_of(
        self, phi: Sites, rows: Batch, context: Batch | None = None, *, static: bool = False
    ) -> TaskPrior:
        """The prior of all functions at `rows`, which can be conditioned on those of `context`.

        With `static` no shape depends on the data, as `vmap` over tasks needs.
        """
        added = self._additions(phi, rows, rows if context is None else context, static)
        shifts = [each.mean for each in added if each.mean is not None]
        if self.latent_shape:

            def one(values: Tree) -> tuple[Tensor, Any, Tree]:
                process, own = self.prior_at(values, rows)
                return process.mean, process.inputs, own

            mean, inputs, values = self.per_function(one, phi)
            process = self.stacked(phi, self.layout.inward(sum(shifts, mean)), inputs)
        else:
            process, values = self.per_function(partial(self.prior_at, rows=rows), phi)
            process = replace(process, mean=sum(shifts, process.mean)) if shifts else process
        row_features = None
        if self.n_noise_factors:
            own, loadings = self.noise_shares(phi)
            row_features = values["noise"].expand_as(mean)[..., None] * loadings
            values = values | {"noise": values["noise"] * own}
        return TaskPrior(Functions.of(self.layout, process, added, row_features), values)

    def prior_at(self, values: Tree, rows: Batch) -> Prior:
        """The family's own part of one function's prior, given the `values` from `per_function`."""
        process, factor = self.process(values, rows.x, rows.covariates)
        if self._has_level:
            process = replace(process, mean=process.mean + values["level"])
        own = values["likelihood"] | {n: v for n, v in rows.extras.items() if n in MEASURES}
        if "noise" in own:
            noise = own["noise"] if factor is None else own["noise"] * factor
            own = own | {"noise": noise.clamp(min=_LEAST_NOISE[rows.x.dtype])}
        return Prior(process, own)

    def per_function(self, function: Callable[..., Any], phi: Sites, *columns: Tensor) -> Any:
        """Call `function(values, *columns)` for each latent function, along the last axis."""

        def one(sites: Sites, level: Tensor, *column: Tensor) -> Any:
            return function(filled(self.tree, sites) | {"level": level}, *column)

        sites = {name: phi[name] for name in self._names if name in phi}
        if not self.latent_shape:
            return one(sites, self._level, *columns)
        batched = torch.func.vmap(one, (0, 0, *[-1] * len(columns)), randomness="different")
        # out_dims=-1 would give a garbage shape to a result that is the same for all functions.
        return tree_map(lambda part: part.movedim(0, -1), batched(sites, self._level, *columns))

    def summed(self, terms: Tensor) -> Tensor:
        """Each task's total over the functions, or over their groups."""
        return terms.sum(-1) if self.latent_shape else terms

    def scale_df(self, phi: Sites) -> Tensor | None:
        """ν for each group of correlated functions, or None if all tasks have one scale."""
        if not self.has_task_scale:
            return None
        excess = phi["task_scale.df_above_2"]
        return 2 + (excess.mean(-1, keepdim=True) if self.n_factors else excess)

    def noise_scale(self, values: Tree) -> Tensor:
        """The sd of Gaussian noise, with any stderr."""
        return cast(likelihoods.Gaussian, self.likelihood).scale(values)

    def noise_shares(self, phi: Sites) -> tuple[Tensor, Tensor]:
        """A target's own share of its noise, (k,), and its loadings; their squares add up to 1."""
        loadings = phi["noise_loadings"].sinh()
        own = (1 + loadings.square().sum(-1)).rsqrt()
        return own, own[:, None] * loadings

    def _additions(self, phi: Sites, rows: Batch, context: Batch, static: bool) -> list[Addition]:
        added = self._pooling.at(phi, rows, context, static)
        if self.likelihood.has_row_effects:
            stddev = phi["likelihood.overdispersion"]
            added.append(Addition.of_rows(stddev, rows.mask.shape, self.latent_shape))
        if not self.data.schema.keep_missing:
            return added

        def mean_at(x: Tensor, covariates: Tensor) -> Tensor:
            return self.per_function(lambda v: self.process(v, x, covariates)[0].mean, phi)

        def moments_at(x: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
            def one(values: Tree) -> tuple[Tensor, Tensor]:
                process, _ = self.process(values, x, covariates)
                return process.mean, process.covariance

            return self.per_function(one, phi)

        return [
            *added,
            self._gaps.in_inputs(moments_at, rows, static),
            self._gaps.in_covariates(mean_at, rows, context, static),
        ]

    def _typical(self, phi: Sites, x: Tensor, covariates: Tensor) -> Typical:
        def one(values: Tree) -> tuple[Tensor, ...]:
            process, own = self.prior_at(values, Batch.of_inputs(x[:, None], covariates))
            within = torch.ones_like(process.mean)
            if "noise" in own:
                within = within * own["noise"].square() + self.data.facts["stderr"] ** 2
            return process.mean * self.is_linear, process.variance, within

        return Typical(*(part[:, 0].t() for part in self.per_function(one, phi)))

    # What the model and the table make of each other.

    @property
    def takes(self) -> Collection[str]:
        return *super().takes, "pooled", "keep_missing"

    @property
    def is_exact(self) -> bool:
        return self.likelihood.is_conjugate(self.data.schema)

    @cached_property
    def latent_shape(self) -> tuple[int, ...]:
        """() for one function, (k,) for several."""
        return self.likelihood.latent_shape(self.data.schema)

    @cached_property
    def layout(self) -> Layout:
        """How the functions are arranged for linear algebra."""
        return Layout(self.latent_shape, bool(self.n_factors))

    @cached_property
    def has_task_scale(self) -> bool:
        """Whether each task has its own s.

        Under a Log warp that would leave no finite mean, and a known stderr must not be scaled.
        """
        has_mean = not isinstance(self.likelihood.warp, likelihoods.Log)
        has_stderr = "stderr" in dict(self.data.schema.measures)
        return self.task_scale and self.is_exact and has_mean and not has_stderr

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
        return min(self.n_factors, len(self.data.schema.targets) - 1, 3) if self.is_exact else 0

    @property
    def points_a_row(self) -> int:
        """How many entries of one covariance matrix's side a row takes."""
        return self.latent_shape[0] if self.n_factors else 1

    @property
    def has_remainder(self) -> bool:
        """Whether f has a part beyond the family's own, which takes a latent value for each row."""
        schema = self.data.schema
        by_row = self.n_noise_factors or self.likelihood.has_row_effects
        return bool(schema.pooled or schema.keep_missing or by_row)

    def check_size(self, points: int, what: str) -> None:
        """Refuse to work on so many points of one task at once."""

    # The hyper-parameters.

    @cached_property
    def tree(self) -> Tree:
        """All that is declared for one function: hyper-priors and fixed values, nested by part."""
        schema = self.data.schema
        sizes = Sizes(schema.x_shape[0], 0, self.data.like)
        with validation(False), torch.inference_mode(False):
            tree = self.declare(sizes) | {"likelihood": self.likelihood.hyper_prior(sizes)}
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
    def _names(self) -> list[str]:
        return [name for name, _ in leaves(self.tree)]

    @cached_property
    def _level(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.as_tensor(self.data.facts["level"], **self.data.like).clone()

    @cached_property
    def _has_level(self) -> bool:
        return bool(self._level.any())

    @cached_property
    def _pooling(self) -> Pooling:
        with torch.inference_mode(False):
            return Pooling.of(self.data)

    @cached_property
    def _gaps(self) -> Gaps:
        with torch.inference_mode(False):
            return Gaps.of(self.data, nodes=3 if self.is_linear else 5)
