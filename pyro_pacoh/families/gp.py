"""Gaussian processes whose mean and kernel are learned from past tasks: PACOH-GP."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..inference.svgd import SVGD
from ..inference.vi import VI
from ..likelihoods import Gaussian, Hypothesis, Likelihood, Skew
from ..model.base import Defaults
from ..model.blocks import Blocks
from ..model.gaussian.function_values import FunctionValues
from ..model.gaussian.primitives import gaussian_process
from ..model.gaussian.processes import Dense, Process
from ..model.hypotheses import Hypotheses
from ..model.solver import TaskSolver
from ..parts import Points, Sizes, Tree, check_part
from ..runtime.tracing import Sites
from ..settings import check_positive
from ..tasks import Batch, Tasks
from . import kernels, means
from .networks import NeedsNetworkError, Network
from .priors import GaussianPrior, Prior

_LARGEST_WHOLE_TASK = 128
_POINTS_A_STEP = 160
_MIXING = ("loadings", "sources")

_MEAN = means.Linear() + means.Learned()
_KERNEL = (
    kernels.Modulated(kernels.Warped(kernels.SquaredExponential()))
    + kernels.Linear()
    + kernels.Learned(kernels.Linear(amplitude=1.0, spread=0, intercept=False), scale=0.4)
)


@dataclass(frozen=True, repr=False)
class GP(GaussianPrior):
    """Each task's function is a draw from a Gaussian process, whose parts all tasks share.

    The default suits tables of any kind: a straight line plus a network for the mean, a smooth
    kernel whose length and amplitude vary with x, a random intercept and slopes, noise that varies
    with x, a learned skew, and a scale for each task. `print(GP())` lists every hyper-prior.

    Args:
        mean: a sum of `means`. It sees x, then the task's covariates.
        kernel: sums and products of `kernels`.
        likelihood: one of `likelihoods`. Targets that are classes get a link by themselves.
        network: the hidden layers that the learned parts share, unless they bring their own.
        log_noise: a sum of `means` that is added to the logarithm of the noise, or None.
        task_scale: let tasks differ in the size of their Gaussian noise and of f − mean.
        rank: of what several targets share; 0 makes them independent. By default they are linked
            if the tasks were made with `keep_missing=True`.

    >>> import pyro_pacoh as pacoh
    >>> model = GP(kernel=pacoh.kernels.Matern(0.5) + pacoh.kernels.Linear())
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(model, tasks, steps=20, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).mean.shape
    (2,)
    """

    mean: means.Mean = _MEAN
    kernel: kernels.Kernel = _KERNEL
    likelihood: Likelihood = Gaussian(warp=Skew())  # noqa: RUF009
    network: Network | None = Network()  # noqa: RUF009
    log_noise: means.Mean | None = means.Learned(scale=0.5)  # noqa: RUF009
    task_scale: bool = True
    rank: int | None = None

    is_opaque = True
    gap_nodes = 5

    # The Pyro model. Its third function is the field `likelihood`, which observes y given f.

    def hyper_prior(self) -> Sites:
        """The sites of `declare`, such as "network.weights", and those of the likelihood."""
        phi = {name: pyro.sample(name, fn) for name, fn in self.declared.items()}
        return phi | self.sample_levels(phi)

    def prior(
        self, phi: Sites, x: Tensor, covariates: Tensor | None = None, **extras: Tensor
    ) -> Hypothesis:
        """f(x) = mean(x) + L u, where L Lᵀ = kernel(x, x) and u ~ N(0, s·I)."""
        process, values = self.functions(phi, Batch.of_inputs(x, self.described(x, covariates)))
        scale = self.sample_scale(phi)
        zeros = torch.zeros(process.mean.shape[x.dim() - 2 :], **self.data.like)
        whitened = pyro.sample("whitened", dist.Normal(zeros, scale[..., None]).to_event())
        f = gaussian_process(process, whitened, self.layout)
        return self.hypothesis(phi, Hypothesis(f, values), scale, x, covariates, **extras)

    # Its parts.

    def declare(self, sizes: Sizes) -> Tree:
        described = sizes.with_inputs(sizes.inputs + self.data.schema.n_covariates)

        def parts(features: int) -> Tree:
            seen = replace(described, features=features)
            tree: Tree = {
                "mean": self.mean.hyper_prior(seen),
                "kernel": self.kernel.hyper_prior(seen.with_inputs(sizes.inputs)),
            }
            if self.log_noise and "noise" in self.observation.hyper_prior(sizes):
                tree["log_noise"] = self.log_noise.hyper_prior(seen)
            if self.n_factors:
                tree |= {name: sizes.normal(0.0, 0.6, self.n_factors) for name in _MIXING}
            return tree

        try:
            return parts(0)
        except NeedsNetworkError:
            if self.network is None:
                raise
        network = {"weights": self.network.hyper_prior(described)}
        return {"network": network} | parts(self.network.hidden[-1])

    def process(self, values: Tree, x: Tensor, covariates: Tensor) -> tuple[Process, Tensor | None]:
        inputs = x
        if covariates.shape[-1]:
            inputs = torch.cat([x, covariates[..., None, :].expand(*x.shape[:-1], -1)], -1)
        features = inputs[..., :0]
        if self.network and "network" in values:
            features = self.network(values["network"]["weights"], inputs)
        points, factor = Points(inputs, features), None
        if self.log_noise and "log_noise" in values:
            factor = self.log_noise(values["log_noise"], points).exp()
        mean, kernel = self.mean(values["mean"], points), partial(self.kernel, values["kernel"])
        generators = partial(self.kernel.generators, values["kernel"])
        return Dense(mean, Points(x, features), kernel, generators=generators), factor

    def functions(self, phi: Sites, rows: Batch) -> Prior:
        """All functions as one process in `layout`, and the likelihood's values."""
        process, values = self._within_range(phi, rows)
        if (slopes := self.further_slopes) is not None:
            distances = self.overshoot(rows.x, rows.covariates)
            each = distances[..., None] * slopes.T if self.latent_shape else distances * slopes
            process = process.plus(self.layout.features(each))
        return Prior(process, values)

    def _within_range(self, phi: Sites, rows: Batch) -> Prior:
        """Linked targets are mixtures B g of the functions g, with B ∝ I + loadings·sourcesᵀ."""
        if not self.latent_shape:
            return self.prior_at(self.values(phi), rows)

        def one_function(values: Tree) -> tuple[Tensor, Points, Tree]:
            process, own = self.prior_at(values, rows)
            return process.mean, cast(Dense, process).points, own

        def kernel(a: Points, b: Points) -> Tensor:
            def one(values: Tree, *parts: Tensor) -> Tensor:
                first = Points(*parts[:2])
                return self.kernel(values["kernel"], first, first if b is a else Points(*parts[2:]))

            each = self.per_function(one, phi, *(part.movedim(0, -1) for part in (*a, *b)))
            if not self.n_factors:
                return each.movedim(-1, -3)
            loadings, sources = (phi[name] for name in _MIXING)
            mixing = normalize(torch.eye(len(sources), **self.data.like) + loadings @ sources.T)
            blocks = (each @ (mixing[:, None] * mixing).flatten(0, 1).T).unflatten(-1, mixing.shape)
            return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., None, :, :]

        mean, points, values = self.per_function(one_function, phi)
        points = Points(*(part.movedim(-1, 0) for part in points))
        return Prior(Dense(self.layout.inward(mean), points, kernel, stacked=True), values)

    def common_covariance(self, phi: Sites, a: Batch, b: Batch) -> Tensor | None:
        values, levels = self.values(phi), super().common_covariance(phi, a, b)
        if not (terms := self.kernel.common_terms(values["kernel"])):
            return levels
        points = [cast(Dense, self.prior_at(values, rows).process).points for rows in (a, b)]
        found = torch.stack([kernel(own, *points) for kernel, own in terms]).sum(0)
        return found if levels is None else found + levels

    # The settings.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_part("mean", self.mean, means.Mean, "means.Linear()")
        check_part("kernel", self.kernel, kernels.Kernel, "kernels.Matern()")
        if self.network is not None:
            check_part("network", self.network, Network, "kernels.Network((32, 32))")
        if self.log_noise is not None:
            check_part("log_noise", self.log_noise, means.Mean, "means.Linear(), or None")

    @staticmethod
    def plain(mean: means.Mean, kernel: kernels.Kernel, **options: Any) -> "GP":
        """The textbook GP of these parts: one Gaussian noise level, no warp and no task scale."""
        return GP(mean, kernel, **(_PLAIN | options))

    @staticmethod
    def essay(scale: float = 3.0) -> "GP":
        """PACOH-GP as published, with λ = n and β = m.

        The mean and the features ψ are two 4 × 32 tanh networks, k = ½ exp(−‖ψ(x) − ψ(x′)‖²), and
        all weights, biases and the log noise have the hyper-prior N(0, scale²). The paper tunes
        the scale. At λ = n the tasks weigh little, so a narrower hyper-prior underfits.
        """
        check_positive("scale", scale)
        network, half = Network((32,) * 4, spherical=scale), math.sqrt(0.5)
        smooth = kernels.SquaredExponential(lengthscale=half, amplitude=half, spread=0)
        options: dict[str, Any] = _PLAIN | {"likelihood": Gaussian(noise=1.0, spread=scale)}
        return EssayGP(
            means.Learned(network=network), kernels.Learned(smooth, network=network), **options
        )

    @staticmethod
    def vanilla() -> "GP":
        """A GP with no meta-learning, which takes only its units from the training tasks.

        It has a level and a squared exponential kernel. Their sizes and the noise are inferred
        from each new context alone, by weighing draws from the hyper-prior.
        """
        smooth = kernels.SquaredExponential(amplitude=0.7, per_input=False)
        return VanillaGP(means.Zero(), smooth + kernels.Constant(0.7, spread=0), **_PLAIN)

    def defaults(self, tasks: Tasks) -> Defaults:
        points = min(tasks.sizes.mean(), _LARGEST_WHOLE_TASK)
        return Defaults(
            methods=(SVGD(particles=12), VI(2, 0.003, self._network_sites, 0.02)),
            steps=500,
            learning_rate=0.05,
            batch_size=max(2, round(_POINTS_A_STEP / points / self.layout.points_a_row**0.5)),
            jitter=1.0,
            span=(0.4, 8.0),
        )

    @property
    def _network_sites(self) -> tuple[str, ...]:
        """The sites that hold hidden layers: the shared network, or else the parts' own."""
        weights = tuple(name for name in self.declared if name.endswith("weights"))
        return ("network.weights",) if "network.weights" in weights else weights

    @property
    def guesses_beyond(self) -> bool:
        return bool(self._network_sites) and self.keeps_its_form

    def alternatives(self) -> dict[str, list[Any]]:
        return {
            "network": self.network.alternatives() if self.network else [],
            "kernel": [kernels.Matern(0.5) + kernels.Linear()],
            "likelihood": self.observation.alternatives(),
        }

    def default_solver(self) -> TaskSolver:
        whole = super().default_solver()
        size = max(16, min(64, _LARGEST_WHOLE_TASK // self.layout.points_a_row))
        return Blocks(size, evidence=whole) if self.data.statistics.largest > 2 * size else whole

    @property
    def own_hypotheses(self) -> Hypotheses:
        return FunctionValues(self)


_PLAIN: dict[str, Any] = {"likelihood": Gaussian(), "log_noise": None, "task_scale": False}


class EssayGP(GP):
    """See `GP.essay`."""

    guesses_beyond = False

    def defaults(self, tasks: Tasks) -> Defaults:
        spread = self.observation.spread  # type: ignore[attr-defined]
        return replace(
            super().defaults(tasks),
            methods=(SVGD(particles=5, per_coordinate=False), VI(samples=4, initial_scale=0.01)),
            steps=1500,
            learning_rate=0.005 / spread,
            jitter=0.2 / spread,
            lam="n",
            span=(1.0, 1.0),
        )


class VanillaGP(GP):
    """See `GP.vanilla`. At so small a λ the tasks have no weight, and 𝒬 stays the hyper-prior."""

    weighs_priors = True

    def defaults(self, tasks: Tasks) -> Defaults:
        return Defaults((SVGD(particles=64),), steps=1, batch_size=1, jitter=1.0, lam=1e-12)
