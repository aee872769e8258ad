"""The linear mixed model, as a meta-learner."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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
from ..model.gaussian.function_values import FunctionValues
from ..model.gaussian.primitives import linear
from ..model.gaussian.processes import LowRank, Process
from ..model.hypotheses import Hypotheses
from ..model.moments import rows_needed
from ..parts import Sizes, Tree, around, check_scales
from ..runtime.tracing import Sites
from ..tasks import Tasks
from ..tasks.names import listing
from .priors import GaussianPrior, below_diagonal

_POINTS_A_STEP = 4096


@dataclass(frozen=True, repr=False)
class Linear(GaussianPrior):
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

    def prior(
        self, phi: Sites, x: Tensor, covariates: Tensor | None = None, **extras: Tensor
    ) -> Hypothesis:
        """f(x) = w·(1, x), where w ~ N(center + effects·covariates, s·Σ)."""
        values, scale, shape = self.values(phi), self.sample_scale(phi), self.latent_shape
        center, root = self._center(values, self.described(x, covariates)), self._root(values)
        if self.n_factors:  # the coefficients of linked targets are drawn together
            fn = dist.MultivariateNormal(
                center.flatten(-2), scale_tril=scale * self._linked(values)
            )
            w = pyro.deterministic("w", pyro.sample("coefficients", fn).unflatten(-1, (*shape, -1)))
        else:
            fn = dist.MultivariateNormal(center, scale_tril=scale[..., None, None] * root)
            w = pyro.sample("w", fn.to_event(len(shape)))
        f = self._shared(values, x) + linear(self._varying(self._design(x)), w, shape)
        own = Hypothesis(f, self.likelihood_values(values))
        return self.hypothesis(phi, own, scale, x, covariates, **extras)

    # Its parts.

    def _design(self, x: Tensor) -> Tensor:
        return pad(x, (int(self.intercept), 0), value=1.0)

    def _varying(self, coefficients: Tensor) -> Tensor:
        return coefficients if self.varying is True else coefficients[..., self.varying_positions]

    def _shared(self, values: Tree, x: Tensor) -> Tensor:
        """What all tasks have: the likelihood's typical f, and the slopes that do not vary."""
        if self.varying is True:
            return values["level"]
        is_shared = [i not in self.varying_positions for i in range(values["center"].shape[-1])]
        shared = values["center"] * torch.tensor(is_shared, dtype=x.dtype, device=x.device)
        return values["level"] + self._design(x) @ shared.t()

    def _center(self, values: Tree, covariates: Tensor) -> Tensor:
        """The mean of w."""
        center = self._varying(values["center"])
        if not covariates.shape[-1]:
            return center
        return center + torch.tensordot(covariates, values["effects"].movedim(-2, 0), 1)

    def _root(self, values: Tree) -> Tensor:
        """The Cholesky factor of Σ. R's is a unit triangle of couplings, with rows of length 1."""
        scale, coupling = values["scale"], values["coupling"]
        if not coupling.shape[-1]:
            return torch.diag_embed(scale)
        triangle = pad(pad(coupling, (1, 0), value=1.0), (1, 0))[..., self._places]
        return triangle * (scale / triangle.norm(dim=-1))[..., None]

    def _linked(self, values: Tree) -> Tensor:
        """That of all targets' w together. Part of each one's Σ comes from shared factors."""
        loadings, identity = values["loadings"].sinh(), torch.eye(self._width, **self.data.like)
        whole = torch.linalg.cholesky(identity + loadings @ loadings.mT)
        own = torch.linalg.solve_triangular(whole, self._root(values), upper=False, left=False)
        apart = torch.eye(len(own), **self.data.like)[:, None, :, None] * own[:, :, None]
        mixing = torch.cat([apart.flatten(-2), own @ loadings], -1).flatten(0, 1)
        return torch.linalg.cholesky(mixing @ mixing.T)

    def process(self, values: Tree, x: Tensor, covariates: Tensor) -> tuple[Process, None]:
        design = self._varying(self._design(x))
        own = (design @ self._center(values, covariates)[..., None])[..., 0]
        mean = self._shared(values | {"level": 0}, x) + own
        return LowRank(mean, design @ self._root(values)), None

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
        points, most = _POINTS_A_STEP // min(self.layout.points_a_row**3, 24), 128
        if not self.is_exact:
            points, most = (128, 16) if self.latent_shape else (256, 128)
        batch_size = min(most, max(4, round(points / tasks.sizes.mean())))
        rows = rows_needed(tasks) if self.needs_only_moments else len(tasks.x)
        points = rows * math.prod(self.latent_shape) * self.layout.points_a_row
        work = points * (self._width + (0 if self.is_exact else 20))
        usual = Defaults((SVGD(particles=16),), 500, 0.05, batch_size, span=(0.4, 8.0))
        return replace(usual, work=work, levels=self._pooling.sizes)

    @property
    def needs_only_moments(self) -> bool:
        """Not so for a subclass, which may have bent the line."""
        noise = self.observation
        is_normal = type(noise) is Gaussian and noise.warp is None
        return type(self) is Linear and is_normal and not self.has_remainder

    @property
    def own_hypotheses(self) -> Hypotheses:
        return FunctionValues(self) if self.has_remainder else Hypotheses(self)

    def alternatives(self) -> dict[str, list[Any]]:
        scales = around(self.center_scale)
        return {"center_scale": scales, "likelihood": self.observation.alternatives()}

    def readable(self, phi: Sites) -> Sites:
        """As φ, with the correlations below R's diagonal, row by row, in place of the coupling."""
        found = super().readable(phi)
        if found.pop("coupling", None) is None:
            return found

        def correlations(values: Tree) -> Tensor:
            root = self._root(values) / values["scale"][:, None]
            return below_diagonal(root @ root.T)

        return found | {"correlation": self.per_function(correlations, phi).t()}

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
