"""Reads a latent Gaussian model off a model's `prior` and `likelihood`.

Such a model draws Gaussian sites, makes a function f that is linear in them, and observes each
target given its own entry of f. Every evidence and every prediction runs those two functions anew.

Throughout, ε is a hypothesis z in standard units: a Gaussian site is its mean plus its Cholesky
factor times its part of ε, and a Gamma site is its mean times exp ε.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

from ...errors import InputError
from ...likelihoods import Categorical, Likelihood, Smooth
from ...parts import Tree
from ...runtime import distributions
from ...runtime.isolation import validation
from ...runtime.tracing import Message, Run, RunTypical, Sites
from ...tasks import Batch
from ..program import Program
from .functions import Functions, Layout
from .noise import NoiseLevel
from .observations import NotGaussianError
from .processes import Dense, LowRank

MOST_POINTS = 5000


class Coordinates(NamedTuple):
    """Where in ε each kind of entry is. Those of no kind are outer: f is not linear in them."""

    size: int
    linear: list[tuple[int, Tensor | tuple[int, ...]]]  # a site's start; its shape, or some entries
    scale: slice = slice(0)
    noise: slice = slice(0)
    has_head: bool = False

    @property
    def columns(self) -> Tensor:
        """The entries behind the features of `Functions.factored`, (*groups, rank)."""
        parts = [
            start + (own if isinstance(own, Tensor) else torch.arange(math.prod(own)).view(own))
            for start, own in self.linear
        ]
        return torch.cat(parts, -1)

    @property
    def outer(self) -> Tensor:
        """Whether each entry is outer."""
        found = torch.ones(self.size, dtype=torch.bool)
        found[self.columns] = found[self.scale] = found[self.noise] = False
        return found


class TaskPrior(NamedTuple):
    """What the program says of B tasks at their rows: f ~ N(mean, s·K), and y ~ likelihood(f).

    Attributes:
        values: the likelihood's, broadcastable against f.
        df: s is 1, or each task's own with 1/s ~ Gamma(df/2, df/2). It scales the noise too.
        noise: a further factor of each task's noise, if it has one.
    """

    functions: Functions
    likelihood: Likelihood
    values: Tree
    coordinates: Coordinates
    df: Tensor | None = None
    noise: NoiseLevel | None = None

    @property
    def is_conjugate(self) -> bool:
        """Whether the observation is normal about f, perhaps after a warp of the targets."""
        fn = self.likelihood.unwarped(self.values, self.functions.mean)
        return isinstance(fn, td.Normal) and "censored" not in self.values


class Structure(NamedTuple):
    """What a program is, whatever φ and the rows are."""

    likelihood: Likelihood
    layout: Layout
    is_conjugate: bool
    is_dense: bool
    is_filtered: bool  # a long task is conditioned without its covariance matrix
    has_head: bool  # f is linear in part of a site of independent weights
    has_outer: bool
    has_scale: bool
    has_noise_level: bool
    has_remainder: bool
    shares_noise: bool

    @property
    def is_exact(self) -> bool:
        """Whether every site can be integrated out."""
        return self.is_conjugate and not self.has_outer

    @property
    def is_smooth(self) -> bool:
        """Whether a Gaussian posterior is a close one."""
        return isinstance(self.likelihood, Smooth | Categorical)


class RunStandardised(Run):
    """A run of a prior at ε, or at 0."""

    def __init__(self, standard: Tensor | None) -> None:
        super().__init__()
        self.standard, self.size = standard, 0
        self.scale = slice(0)
        self.df: Tensor | None = None
        self.last: tuple[int, Any] = (0, None)

    def _process_message(self, message: Message) -> None:
        if message["type"] == "param" and message["value"] is None:  # nobody would learn it
            raise NotGaussianError
        super()._process_message(message)

    def site_shape(self, fn: td.Distribution) -> torch.Size:
        """That of one task's value."""
        return distributions.shape(fn)

    def choose(self, name: str, fn: td.Distribution) -> Tensor:
        inner: Any = distributions.base(fn)
        shape, start = self.site_shape(fn), self.size
        self.size, self.last = start + shape.numel(), (start, inner)
        if not isinstance(inner, _KINDS) or not type(inner).__module__.startswith(
            ("pyro", "torch")
        ):
            raise NotGaussianError
        if isinstance(inner, td.Gamma):
            if self.df is not None:
                raise NotGaussianError
            self.scale, self.df = slice(start, self.size), 2 * inner.concentration.expand(shape)
        if self.standard is None:
            return inner.mean.expand(distributions.shape(fn))
        standard = self.standard[start : self.size].reshape(shape).to(inner.mean.dtype)
        if isinstance(inner, td.Gamma):
            return inner.mean * standard.exp()
        if isinstance(inner, td.Normal):
            return inner.loc + inner.scale * standard
        if standard.dim() == 1:  # under vmap, a matrix product would copy the root for each ε
            return inner.loc + torch.mv(inner.scale_tril, standard)
        return inner.loc + (inner.scale_tril @ standard[..., None])[..., 0]


_KINDS = (td.Normal, td.MultivariateNormal, td.LowRankMultivariateNormal, td.Gamma)


@dataclass(frozen=True, eq=False)
class GaussianProgram(ABC):
    """A model whose Pyro code is a latent Gaussian model."""

    model: Program

    @abstractmethod
    def read(self, phi: Sites, rows: Batch, context: Batch | None = None) -> TaskPrior:
        """The prior at `rows`, in terms that it shares with the prior at the `context`."""

    @property
    def continues_context(self) -> bool:
        """Whether a query's prior comes only with its context's, as of one longer task."""
        return False

    def pair(
        self, phi: Sites, context: Batch, query: Batch, jointly: bool = False
    ) -> tuple[TaskPrior, TaskPrior]:
        """The prior at both. `jointly` keeps all that the query's rows have in common."""
        terms = context.joined(query) if jointly and self.structure.has_remainder else None
        return self.read(phi, context, terms), self.read(phi, query, terms or context)

    @cached_property
    def structure(self) -> Structure:
        """From one run on a made-up task."""
        with torch.no_grad(), validation(False):
            prior = self.read(RunTypical().call(self.model.hyper_prior), self.model.data.example)
            functions, own = prior.functions, prior.functions.own
            return Structure(
                prior.likelihood,
                functions.layout,
                prior.is_conjugate,
                isinstance(own, Dense) or self.continues_context,
                prior.is_conjugate and isinstance(own, Dense) and own.has_generators,
                prior.coordinates.has_head,
                bool(prior.coordinates.outer.any()),
                prior.df is not None,
                prior.noise is not None,
                functions.remainder is not None,
                functions.row_features is not None,
            )

    def unconstrained(self, phi: Sites, standard: Tensor, batch: Batch) -> Tensor:
        """The hypotheses z at ε, both of shape (B, L, D)."""
        hypotheses = self.model.hypotheses

        def one(row: Tensor, task: Batch) -> Tensor:
            run = RunStandardised(row)
            run.call(self.model.prior, phi, task.x, task.covariates, **task.extras)
            return run.unconstrained().to(task.y)

        return hypotheses.over_tasks(
            lambda rows, task: hypotheses.over(lambda row: one(row, task), rows), standard, batch
        )

    def check_size(self, points: int, what: str) -> None:
        """Refuse to work on so many points of one task at once."""
        most = MOST_POINTS // self.structure.layout.points_a_row
        if self.structure.is_dense and points > most:
            raise InputError(
                f"{what} of {points:,} points is too large for a Gaussian process, whose memory "
                f"grows with their square; the limit is {most:,}. Take a subset, or use Linear or "
                "BNN."
            )


def in_double_precision(prior: TaskPrior) -> TaskPrior:
    """Features in double precision, since conditioning squares them. A kernel keeps its own."""
    functions = prior.functions
    own, added = functions.own, functions.remainder
    tensors = [own.mean, *prior.values.values()]
    if not isinstance(own, LowRank) or all(each.dtype == torch.float64 for each in tensors):
        return prior
    own = LowRank(own.mean.double(), own.features.double())
    return prior._replace(
        functions=Functions(functions.layout, own, added and added.double()),
        values={name: value.double() for name, value in prior.values.items()},
        df=None if prior.df is None else prior.df.double(),
    )
