"""The linear mixed model, as a meta-learner."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import InputError
from ..inference.svgd import SVGD
from ..likelihoods import Gaussian, Hypothesis, Likelihood
from ..model.base import Defaults
from ..model.hypotheses import Hypotheses
from ..parts import Sizes, Tree, around, check_scales
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks
from ..tasks.names import listing
from .conditioned import FunctionValues
from .latent import LatentGaussian, below_diagonal
from .processes import LowRank, Process

_POINTS_A_STEP = 4096


@dataclass(frozen=True, repr=False)
class Linear(LatentGaussian):
    """f(x) = w·(1, x), where each task has its own w ~ N(center + effects·covariates, Σ).

    This is a mixed model with a random intercept and random slopes. Σ = diag(scale) R diag(scale)
    for a correlation matrix R. All is in standardised units, and the cost is linear in the points.

    Args:
        likelihood: one of `likelihoods`. Targets that are classes get a link by themselves.
        center_scale: the hyper-prior's sd of `center` and of `effects`.
        scale, spread: the median of each coefficient's sd between tasks, and the sd of its
            logarithm. A spread of 0 fixes Σ at scale²·I.
        correlated: learn R; otherwise it is the identity.
        intercept: put the 1 before x.
        task_scale: let tasks differ in the size of their noise and of w − center.
        varying: the columns of x whose slopes vary between tasks and with the covariates; by
            default all. With `varying=[]` only the intercept does. w holds only those that vary.
        rank: how many factors the w of several targets share; 0 makes the targets independent.
            By default they are linked if the tasks were made with `keep_missing=True`.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(Linear(), tasks, steps=20, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).sample(10)["w"].shape
    (10, 2)
    """

    likelihood: Likelihood = Gaussian(noise=0.5, spread=1.5)  # noqa: RUF009
    center_scale: float = 2.0
    scale: float = 0.3
    spread: float = 1.5
    correlated: bool = True
    intercept: bool = True
    task_scale: bool = False
    varying: Sequence[str] | bool | None = True
    rank: int | None = None

    is_linear = True

    # The Pyro model. Its third function is the field `likelihood`, which observes y given f.

    def hyper_prior(self) -> Sites:
        """Each site has a first axis for the functions, if there are several."""
        zeros, phi = self._zeros, {}

        def sample(name: str, fn: Any) -> None:
            if fn.batch_shape.numel():
                phi[name] = pyro.sample(name, fn.to_event())

        sample("center", dist.Normal(zeros["center"], self.center_scale))
        sample("effects", dist.Normal(zeros["effects"], self.center_scale))
        if self.spread:
            sample("scale", dist.LogNormal(zeros["scale"] + math.log(self.scale), self.spread))
            sample("coupling", dist.Normal(zeros["coupling"], 3 / self._width))
        sample("loadings", dist.Normal(zeros["loadings"], 0.7))
        for name, fn in self.declared.items():  # such as "likelihood.noise"
            sample(name, fn)
        return phi | self.sample_levels(phi)

    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Hypothesis:
        """f(x) = w·(1, x), where w ~ N(center + effects·covariates, s·Σ)."""
        scale = self.sample_scale(phi)
        center, root = self._coefficients(phi, covariates)
        loc = center
        if self.n_factors:  # part of each target's Σ comes from factors that all targets share
            own, shared = self._shares(phi)
            fn = dist.Normal(torch.zeros(self.n_factors, **self.data.like), scale)
            loc, root = loc + root @ shared @ pyro.sample("factors", fn.to_event()), root @ own
        fn = dist.MultivariateNormal(loc, scale_tril=root * scale[..., None, None])
        w = pyro.sample("w", fn.to_event())
        departure = self._varying(self._design(x)) @ (w - center).t()
        prior = self.prior_of(phi, Batch.of_inputs(x, covariates, **extras), static=True)
        return self.sample_hypothesis(prior, self.layout.inward(departure), scale)

    # The same prior as a Gaussian process, for the closed forms.

    def process(self, values: Tree, x: Tensor, covariates: Tensor) -> tuple[Process, None]:
        design = self._design(x)
        mean, own = design @ values["center"], self._varying(design)
        if covariates.shape[-1]:
            mean = mean + (own @ (covariates @ values["effects"])[..., None]).squeeze(-1)
        return LowRank(mean, own @ self._root(values)), None

    def stacked(self, phi: Sites, mean: Tensor, inputs: Tensor) -> Process:
        if not self.n_factors:
            return LowRank(mean, self.layout.features(inputs))
        features = torch.einsum("...wk,kwr->...kr", inputs, self._mixing(phi))
        return LowRank(mean, features.flatten(-3, -2)[..., None, :, :])

    def sites_of(self, phi: Sites, whitened: Tensor, covariates: Tensor) -> Tensor:
        center, root = self._coefficients(phi, covariates)
        factors = whitened.flatten(1)[:, center.numel() :]
        root = root @ self._mixing(phi) if self.n_factors else root
        return torch.cat([factors, (center + (root @ whitened[..., None])[..., 0]).flatten(1)], 1)

    # The settings.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(self, "center_scale", "scale")
        names = [self.varying] if isinstance(self.varying, str) else self.varying
        if names is not True:
            names = () if names is None or names is False else names
            if not isinstance(names, Iterable) or not all(isinstance(n, str) for n in names):
                raise InputError(f'varying must list column names, such as ["day"], not {names!r}.')
            object.__setattr__(self, "varying", tuple(names))
        if not self.varying and not self.intercept:
            raise InputError("With intercept=False, some slope must vary. Name it in varying=.")

    def declare(self, sizes: Sizes) -> Tree:
        """Only shapes and fixed values, since `hyper_prior` has the sites."""
        width = self._width
        pairs = width * (width - 1) // 2 if self.correlated and self.spread else 0
        return {
            "center": sizes.normal(0.0, 0.0, self.intercept + sizes.inputs),
            "effects": sizes.normal(0.0, 0.0, self.data.schema.n_covariates, width),
            "scale": sizes.positive(self.scale, 0.0, width),
            "coupling": sizes.normal(0.0, 0.0, pairs),
            "loadings": sizes.normal(0.0, 0.0, width, self.n_factors),
        }

    def default_rank(self, targets: int) -> int:
        return min(max(targets, self._width), 6)

    def defaults(self, tasks: Tasks) -> Defaults:
        # Without a closed form, a point and a task cost some twenty times as much.
        points, most = _POINTS_A_STEP // min(self.points_a_row**3, 24), 128
        if not self.is_exact:
            points, most = (128, 16) if self.latent_shape else (256, 128)
        batch_size = min(most, max(4, round(points / tasks.sizes.mean())))
        work = len(tasks.x) * self.points_a_row**2 * (self._width + (0 if self.is_exact else 20))
        return Defaults((SVGD(particles=16),), 500, 0.05, batch_size, work=work, span=(0.4, 8.0))

    @property
    def hypotheses(self) -> Hypotheses:
        return FunctionValues(self) if self.has_remainder else Hypotheses(self)

    def alternatives(self) -> dict[str, list[Any]]:
        scales = around(self.center_scale)
        return {"center_scale": scales, "likelihood": self.likelihood.alternatives()}

    def readable(self, phi: Sites) -> Sites:
        """As φ, with the correlations below R's diagonal, row by row, in place of the coupling."""
        found = super().readable(phi)
        if found.pop("coupling", None) is None:
            return found

        def correlations(values: Tree) -> Tensor:
            root = self._root(values) / values["scale"][:, None]
            return below_diagonal(root @ root.T)

        return found | {"correlation": self.per_function(correlations, phi).t()}

    def _design(self, x: Tensor) -> Tensor:
        return pad(x, (int(self.intercept), 0), value=1.0)

    def _varying(self, coefficients: Tensor) -> Tensor:
        return coefficients if self.varying is True else coefficients[..., self.varying_positions]

    def _coefficients(self, phi: Sites, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of w, and the Cholesky factor of Σ."""

        def one(values: Tree) -> tuple[Tensor, Tensor]:
            center = self._varying(values["center"]) + covariates @ values["effects"]
            return center, self._root(values)

        center, root = self.per_function(one, phi)
        return (center.t(), root.movedim(-1, 0)) if self.latent_shape else (center, root)

    def _shares(self, phi: Sites) -> tuple[Tensor, Tensor]:
        """Each target's triangle A and loadings B, with A Aᵀ + B Bᵀ = I so that Σ stays whole."""
        loadings, identity = phi["loadings"].sinh(), torch.eye(self._width, **self.data.like)
        root = torch.linalg.cholesky(identity + loadings @ loadings.mT)
        own = torch.linalg.solve_triangular(root, identity, upper=False)
        return own, own @ loadings

    def _mixing(self, phi: Sites) -> Tensor:
        """From all targets' own standard normal variables and the factors to each whitened w."""
        own, shared = self._shares(phi)
        apart = torch.eye(len(own), **self.data.like)[:, None, :, None] * own[:, :, None]
        return torch.cat([apart.flatten(-2), shared], -1)

    def _root(self, values: Tree) -> Tensor:
        """The Cholesky factor of Σ. R's is a unit triangle of couplings, with rows of length 1."""
        scale, coupling = values["scale"], values["coupling"]
        if not len(coupling):
            return torch.diag_embed(scale)
        triangle = pad(pad(coupling, (1, 0), value=1.0), (1, 0))[self._places]
        return triangle * (scale / triangle.norm(dim=-1))[:, None]

    @cached_property
    def varying_positions(self) -> list[int]:
        """Where in `center` the coefficients stand that w, `effects` and `scale` describe."""
        schema = self.data.schema
        names = self.varying if isinstance(self.varying, tuple) else schema.x_columns
        if unknown := [name for name in names if name not in schema.x_columns]:
            raise InputError(
                f"varying names {listing(unknown)}, but the inputs with a slope are "
                f"{listing(schema.x_columns)}. Choose among them."
            )
        varies = [c.name in names for c in schema.inputs for _ in c.feature_names]
        return [i for i, chosen in enumerate([True] * self.intercept + varies) if chosen]

    @property
    def _width(self) -> int:
        return len(self.varying_positions)

    @cached_property
    def _zeros(self) -> Sites:
        with torch.inference_mode(False):
            return {
                name: leaf.new_zeros(self.latent_shape + leaf.shape)
                for name, leaf in self.tree.items()
                if isinstance(leaf, Tensor)
            }

    @cached_property
    def _places(self) -> Tensor:
        """Where each entry of the triangle stands in the vector (0, 1, *coupling)."""
        with torch.inference_mode(False):
            places = torch.eye(self._width, dtype=torch.long)
            rows, columns = torch.tril_indices(self._width, self._width, -1)
            places[rows, columns] = 2 + torch.arange(len(rows))
            return places
