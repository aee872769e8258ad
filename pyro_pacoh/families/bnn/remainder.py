"""What pooled levels, missing inputs and overdispersion add to a network's outputs.

Known levels shift the outputs. Unseen levels and gaps add Gaussian variables, which a hypothesis
holds as one standard normal e for each output and row of its task.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import pyro
import torch
from torch import Tensor

from ...parts import Sizes, leaves
from ...runtime.tracing import Sites
from ...tasks import Batch
from ..functions import Addition
from ..gaps import Gaps
from ..pooling import Pooling, Typical
from ..processes import jittered_root

if TYPE_CHECKING:
    from .model import BNN

_JITTER = 1e-9


class Extension(NamedTuple):
    """The remainder at Q new rows given e: mean + design·e + shared·u + own·v, for new u and v."""

    mean: Tensor  # (B, Q, C)
    design: Tensor  # (B, C, Q, width)
    shared: Tensor  # (B, C, Q, rank)
    own: Tensor  # (B, C, Q)

    @property
    def variance(self) -> Tensor:
        """What e leaves open, (B, C, Q)."""
        return self.shared.square().sum(-1) + self.own.square()

    def draw(self, whitened: Tensor) -> Tensor:
        """One joint draw, (B, L, Q, C), for each e of `whitened`, (B, L, C, M)."""
        given = whitened[..., : self.design.shape[-1]]
        u, v = (
            torch.randn(*given.shape[:3], each.shape[-1]).to(given)
            for each in (self.shared, self.own)
        )
        loadings = torch.cat([self.design, self.shared], -1)
        drawn = torch.einsum("bcqr,blcr->blcq", loadings, torch.cat([given, u], -1))
        return self.mean[:, None] + (drawn + self.own[:, None] * v).mT


@dataclass(frozen=True, eq=False)
class Remainder:
    """N(mean, features·featuresᵀ + diag nugget) at M rows, independently for each output."""

    mean: Tensor  # (..., M, C)
    features: Tensor  # (..., C, M, rank)
    nugget: Tensor | None  # (..., C, M)

    @cached_property
    def root(self) -> Tensor:
        """R, (..., C, M, M), such that the remainder is mean + Re; no columns if that is 0."""
        if self.nugget is None and not self.features.shape[-1]:
            return self.features
        return self._root.to(self.mean)

    def at(self, whitened: Tensor) -> Tensor:
        """The remainder, (..., L, M, C), for e of shape (..., L, C, M)."""
        used = whitened[..., : self.root.shape[-1]]
        return self.mean[..., None, :, :] + torch.einsum("...cmr,...lcr->...lmc", self.root, used)

    def extended(self, query: "Remainder") -> Extension:
        """To rows whose features are those of these rows."""
        own = torch.zeros_like(query.mean.mT) if query.nugget is None else query.nugget.sqrt()
        if not (rank := self.features.shape[-1]):
            design = own.new_zeros(*own.shape, self.root.shape[-1])
            return Extension(query.mean, design, query.features, own)
        seen = torch.linalg.solve_triangular(self._root, self.features.double(), upper=False)
        left = torch.linalg.cholesky((1 + _JITTER) * torch.eye(rank).to(seen) - seen.mT @ seen)
        design, shared = (query.features @ each.to(own) for each in (seen.mT, left))
        return Extension(query.mean, design, shared, own)

    @cached_property
    def _root(self) -> Tensor:
        features = self.features.double()
        own = 0 if self.nugget is None else torch.diag_embed(self.nugget.double())
        return jittered_root(features @ features.mT + own)


class Additions:
    """The pooled columns and the gaps of a bound `BNN`."""

    def __init__(self, model: "BNN") -> None:
        self.model, self.schema = model, model.data.schema
        self.shape = model.likelihood.latent_shape(self.schema)
        self.pooling = Pooling.of(model.data)
        self.gaps = Gaps.of(model.data, nodes=3) if self.schema.keep_missing else None
        declared = Pooling.declare(self.schema, Sizes(0, 0, model.data.like))
        self.spreads = {
            name: fn.expand(self.shape).to_event() for name, fn in leaves(declared, "pooled.")
        }

    def hyper_prior(self, phi: Sites) -> Sites:
        """Draw each pooled column's spread, and the effects of its training levels."""
        spreads = {name: pyro.sample(name, fn) for name, fn in self.spreads.items()}
        return spreads | self.pooling.sample(spreads, partial(self._typical, phi))

    def at(
        self, phi: Sites, rows: Batch, context: Batch | None = None, *, static: bool = False
    ) -> Remainder:
        """The remainder at `rows`, in terms that it shares with the `context`'s.

        With `static` no shape depends on the data, as `vmap` over tasks needs.
        """
        context = rows if context is None else context
        added = self.pooling.at(phi, rows, context, static)
        if self.model.likelihood.has_row_effects:
            stddev = phi["likelihood.overdispersion"]
            added.append(Addition.of_rows(stddev, rows.mask.shape, self.shape))
        if self.gaps:
            moments = partial(self._moments, phi)
            added += [
                self.gaps.in_inputs(moments, rows, static),
                self.gaps.in_covariates(lambda *row: moments(*row)[0], rows, context, static),
            ]
        means, features, nuggets = (
            [part if self.shape else part[..., None] for part in parts if part is not None]
            for parts in zip(*added, strict=True)
        )
        zero = torch.zeros(*rows.mask.shape, self.model.net.outputs, **self.model.data.like)
        joined = torch.cat([zero[..., None, :][..., :0, :], *features], -2).movedim(-1, -3)
        return Remainder(sum(means, zero), joined, sum(nuggets, zero).mT if nuggets else None)

    def extension(self, phi: Sites, context: Batch, query: Batch) -> Extension:
        """The remainder at the `query`, given that at the `context`."""
        return self.at(phi, context).extended(self.at(phi, query, context))

    def _moments(self, phi: Sites, x: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """The prior's mean and covariance of the outputs, with the lower layers at their mean."""
        model, rows = self.model, Batch.of_inputs(x, covariates)
        network, loc = model.net, phi["loc"].expand(len(x), 1, -1)
        last = model.hypotheses.last_features(phi, loc, model.hypotheses.features(phi, rows))[:, 0]
        if network.head_names:
            last, variances = network.with_bias(last), network.head(model.weight_stddev(phi)) ** 2
            mean = last @ network.head(phi["loc"]).T
            covariance = (last[:, :, None] * last[:, None]) @ variances.T
        else:
            mean, covariance = last, last[:, None] * last[:, :, None] * 0
        return model.response.squeezed(mean), model.response.squeezed(covariance)

    def _typical(self, phi: Sites, x: Tensor, covariates: Tensor) -> Typical:
        between = self._moments(phi, x[:, None], covariates)[1][:, 0, 0]
        within = torch.ones_like(between)
        if self.model.response.noise_size:
            noise = self.model.response.squeezed(self.model.response.noise_prior(phi)[0].exp())
            within = within * (noise.square() + self.model.data.facts["stderr"] ** 2)
        return Typical(torch.zeros_like(between).t(), between.t(), within.t())
