"""`BNN`: its hyper-prior, its prior and its defaults."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from ...errors import InputError, ModelError
from ...inference.map import MAP
from ...inference.svgd import SVGD
from ...inference.vi import VI
from ...likelihoods import Categorical, Gaussian, Hypothesis, Likelihood
from ...model.base import Defaults
from ...model.data import DataSpec
from ...model.gaussian.last_layer import HeadMode, LastLayer, only_head_adapts
from ...model.gaussian.primitives import linear, noise_level
from ...model.gaussian.program import GaussianProgram
from ...model.sampling import PriorSampling
from ...model.solver import Optimised, TaskSolver
from ...model.statistics import Statistics
from ...parts import Sizes, around, check_part, leaves
from ...runtime.isolation import isolated, validation
from ...runtime.tracing import Sites
from ...settings import check_positive
from ...tasks import Batch, Schema, Tasks
from ...tasks.few_shot import is_few_shot
from ..latent import LatentFunction
from ..pooling import Pooling, Typical, survey_tasks
from ..ready import ReadyModel
from .architectures import MLP, Architecture, ConvNet, Scales
from .hypotheses import NetworkHypotheses
from .network import Network
from .response import Response
from .trend import Trend, first_look

# Where the prior's standard deviations start, in units of each weight's natural size.
_LOWER_SPREAD, _HEAD_SPREAD, _LOGIT_SPREAD = 0.08, 0.22, 2.0
# The hyper-prior's sd of their logarithms: of a group's common term, and of each weight's own.
_GROUP_SD, _WEIGHT_SD = 1.5, 0.3

_LARGE_NETWORK = 50_000
_POINTS_A_STEP, _IMAGES_A_STEP = 160, 60
_MODE_POWERS = tuple(2.0**exponent for exponent in range(10))
_NUMBERS_AT_ONCE = 200_000  # of the inputs in one pass of a prediction, which bounds its memory


@dataclass(frozen=True, repr=False)
class BNN(LatentFunction):
    """PACOH-NN: each task draws weights and noise from a diagonal Gaussian, which is learned.

        φ = (shared weights, μ, ln s),    a task's own weights ~ N(μ, diag s²)

    Weights that do not adapt are hyper-parameters, which all tasks share. The hyper-prior of μ and
    of the shared weights is centred on the network's initial values.

    Args:
        network: `MLP()`, `ConvNet()`, or a `torch.nn.Module` that maps x, (m, ...), to one output
            for each target or class. A copy runs in evaluation mode. By default it is `ConvNet()`
            for images and `MLP()` for all else. A task's covariates are appended to x.
        likelihood: one of `likelihoods`. The default follows classes, trials and exposure.
        adapt: "head" for the last linear layer, "all", or names of parameters and submodules.
        weight_scale: widens or narrows the hyper-prior of the weights, and the steps with it.
        varying_noise: let the noise depend on x, in a way that all tasks share.
        fixed_spread: keep s where it starts, as Ding et al. do, and learn only the means.

    >>> import pyro_pacoh as pacoh
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> posterior = pacoh.fit(BNN(), tasks, steps=20, seed=0, progress=False)
    >>> posterior.adapt([0.0], [5.0]).predict([1.0, 2.0]).mean.shape
    (2,)
    """

    network: Architecture | nn.Module | None = None
    likelihood: Likelihood = Gaussian()  # noqa: RUF009
    adapt: str | tuple[str, ...] = "head"
    weight_scale: float = 1.0
    varying_noise: bool = True
    fixed_spread: bool = False

    is_opaque = True

    # The Pyro model. Its third function is the field `likelihood`: y ~ likelihood(f).

    def hyper_prior(self) -> Sites:
        """The shared weights, the mean and the log sd of a task's own, and the likelihood's."""
        return self.with_response({name: pyro.sample(name, fn) for name, fn in self._sites.items()})

    def prior(
        self, phi: Sites, x: Tensor, covariates: Tensor | None = None, **extras: Any
    ) -> Hypothesis:
        """f(x) = network(x) at weights ~ N(μ, diag s²), and the noise is log-normal."""
        net, response = self.net, self.response
        weights = pyro.sample("weights", normal(phi["loc"], self.weight_stddev(phi)))
        f = self.last_features(phi, weights, x, covariates)
        if net.head_names:
            entries = net.head_entries if self.latent_shape else net.head_entries[0]
            f = linear(net.with_bias(f), weights[entries], self.latent_shape, entries)
        else:
            f = response.squeezed(f)
        if (spread := self.further_slopes) is not None:  # after a fit, beyond its inputs' range
            slopes = pyro.sample("slopes", dist.Normal(0 * spread, spread).to_event())
            f = f + linear(
                self.overshoot(x, self.described(x, covariates)), slopes, self.latent_shape
            )
        if self.has_remainder:  # from pooled levels and missing inputs
            f = f + self.sample_remainder(
                self.remainder(phi, x, self.described(x, covariates), **extras)
            )
        level = weights[:0]
        if response.noise_size:
            log_noise = pyro.sample("log_noise", normal(*response.noise_prior(phi)))
            level = noise_level(log_noise, response.floor)
        return Hypothesis(f, tree_map(response.squeezed, response.values(phi, level, x)))

    # Settings.

    def __post_init__(self) -> None:
        if self.network is not None and not isinstance(self.network, nn.Module):
            check_part("network", self.network, Architecture, "MLP(), or a torch.nn.Module")
        super().__post_init__()
        check_positive("weight_scale", self.weight_scale)
        if isinstance(self.adapt, list):
            object.__setattr__(self, "adapt", tuple(self.adapt))
        names = self.adapt if isinstance(self.adapt, tuple) else (self.adapt,)
        if not names or not all(isinstance(name, str) and name for name in names):
            raise InputError(
                f"adapt must be 'head', 'all', or names of layers, not {self.adapt!r}."
            )

    @staticmethod
    def essay(scale: float = 1.0) -> "BNN":
        """PACOH-NN as published (Algorithms 4 and 5), with λ = n and β = m.

        All weights of a 4 × 32 ReLU network adapt, and μ and ln s have a spherical hyper-prior of
        this `scale`. Three particles take 20,000 steps on 5 draws from each prior, and a new task
        is learned by SVGD with 5 particles for each prior.
        """
        network = MLP((32,) * 4, waves=0, activation="relu", skip=False)
        return EssayBNN(network, adapt="all", weight_scale=scale, varying_noise=False)

    # The parts of the Pyro model.

    @cached_property
    def _sites(self) -> dict[str, Distribution]:
        shared, own, scale, sites = self.net.shared, self.net.own, self.weight_scale, {}
        with validation(False), torch.inference_mode(False):
            if len(shared.start):
                sites["shared"] = normal(shared.start, scale * shared.hyper_scale)
            sites["loc"] = normal(own.start, scale * own.hyper_scale)
            if self.fixed_spread:
                return sites
            return sites | {
                "log_scale": normal(self._spread.log(), _WEIGHT_SD),
                "group_log_scale": normal(own.start.new_zeros(len(own.group_names)), _GROUP_SD),
            }

    @cached_property
    def net(self) -> Network:
        """The network as a function of the shared weights and a task's own."""
        statistics, shape = self.data.statistics, self._input_shape
        with isolated(0):
            module, scales = self._build(Trend.among(statistics))
            try:
                module.to(**self.data.like).load_state_dict(statistics.network_state)
            except RuntimeError as error:
                raise ModelError(f"Pass the network that was fitted. {error}") from None
            example = torch.rand(3, *shape, **self.data.like)
            return Network(module, example, self.response.outputs, self.adapt, scales)

    @cached_property
    def response(self) -> Response:
        """The way from the network's outputs to the targets."""
        return Response(self.observation, self.data, self.varying_noise)

    @cached_property
    def _pooled_spreads(self) -> dict[str, Distribution]:
        declared = leaves(Pooling.declare(self.data.schema, Sizes(0, 0, self.data.like)), "pooled.")
        return {name: fn.expand(self.latent_shape).to_event() for name, fn in declared}

    def with_response(self, phi: Sites) -> Sites:
        """The weights' hyper-parameters, and draws of the likelihood's and the pooled levels'."""
        phi = phi | self.response.hyper_prior()
        phi |= {name: pyro.sample(name, fn) for name, fn in self._pooled_spreads.items()}
        return phi | self.sample_levels(phi)

    def shared(self, phi: Sites) -> Tensor:
        """The weights that all tasks share."""
        return phi.get("shared", self.net.shared.start)

    def weight_stddev(self, phi: Sites) -> Tensor:
        """s, the prior's standard deviation of a task's own weights. Their mean is phi["loc"]."""
        if self.fixed_spread:
            return self._spread
        return (phi["log_scale"] + phi["group_log_scale"][self.net.own.group]).exp()

    def features(self, phi: Sites, x: Tensor, covariates: Tensor | None) -> Tensor:
        """The trunk's output at x, (..., m, *x_shape), to which it appends the covariates."""
        if covariates is not None and covariates.shape[-1]:
            x = torch.cat([x, covariates[..., None, :].expand(*x.shape[:-1], -1)], -1)
        shape = x.shape[: x.dim() - len(self._input_shape)]
        x, shared = x.flatten(0, len(shape) - 1), self.shared(phi)
        if not len(x):  # not every module takes an empty batch
            return self.net.features(shared, x.new_zeros(1, *x.shape[1:]))[:0].unflatten(0, shape)
        rows = len(x) if torch.is_grad_enabled() else max(1, _NUMBERS_AT_ONCE // x[0].numel())
        parts = [self.net.features(shared, part) for part in x.split(rows)]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).unflatten(0, shape)

    def last_features(
        self, phi: Sites, weights: Tensor, x: Tensor, covariates: Tensor | None
    ) -> Tensor:
        """What the head sees, (..., m, F); or the outputs, if there is no head."""
        shape = x.shape[: x.dim() - len(self._input_shape)]
        features = self.features(phi, x, covariates).flatten(0, len(shape) - 1)
        some = features if len(features) else features.new_zeros(1, *features.shape[1:])
        last = self.net.last_features(self.shared(phi), weights, some)
        return last[: len(features)].unflatten(0, shape)

    def function_moments(self, phi: Sites, x: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """With the layers below the head at their mean."""
        net, last = self.net, self.last_features(phi, phi["loc"], x, covariates)
        if not net.head_names:
            return self.response.squeezed(last), self.response.squeezed(
                0 * last[:, None] * last[:, :, None]
            )
        last, variances = net.with_bias(last), net.head(self.weight_stddev(phi)) ** 2
        covariance = torch.einsum("gif,gjf,cf->gijc", last, last, variances)
        return self.function_mean(phi, x, covariates), self.response.squeezed(covariance)

    def function_mean(self, phi: Sites, x: Tensor, covariates: Tensor) -> Tensor:
        net, last = self.net, self.last_features(phi, phi["loc"], x, covariates)
        outputs = net.with_bias(last) @ net.head(phi["loc"]).T if net.head_names else last
        return self.response.squeezed(outputs)

    def typical(self, phi: Sites, x: Tensor, covariates: Tensor) -> Typical:
        between = self.function_moments(phi, x[:, None], covariates)[1][:, 0, 0]
        within = torch.ones_like(between)
        if self.response.noise_size:
            noise = self.response.squeezed(self.response.noise_prior(phi)[0].exp())
            within = within * (noise.square() + self.data.statistics.stderr**2)
        return Typical(torch.zeros_like(between).t(), between.t(), within.t())

    def named_weights(self, weights: Any) -> dict[str, Any]:
        """Draws of the site "weights", or of "loc", (..., size), by their parameters' names."""
        return self.net.own.named(weights)

    # Inference.

    @property
    def own_hypotheses(self) -> NetworkHypotheses:
        return NetworkHypotheses(self)

    @property
    def own_program(self) -> GaussianProgram | None:
        return super().own_program if self.net.head_names else None

    @property
    def guesses_beyond(self) -> bool:
        return bool(self.net.head_names) and not self.is_changed

    def runs_as_written(self, phi: Sites, batch: Batch) -> bool:
        return ReadyModel.runs_as_written(self, phi, batch) and super().runs_as_written(phi, batch)

    def default_adaptation(self) -> TaskSolver:
        evidence = self.default_solver()
        if not evidence.serves_to_predict:
            return Optimised(SVGD(particles=5, per_coordinate=False))
        return evidence

    def adaptation_candidates(self, tasks: Tasks) -> list[TaskSolver]:
        # Such classes are clusters of features, which the prior over the head does not know.
        if (
            not (is_few_shot(tasks) and only_head_adapts(self))
            or self.default_solver() != LastLayer()
        ):
            return []
        return [HeadMode(power) for power in _MODE_POWERS]

    def defaults(self, tasks: Tasks) -> Defaults:
        hidden = ("shared",) * bool(len(self.net.shared.start)) + ("loc",) * bool(
            self.net.lower_size
        )
        svgd, vi = SVGD(particles=4, per_coordinate=False), VI(4, 0.003, hidden, 0.02)
        size = tasks.sizes.mean()
        weights = len(self.net.shared.start) + len(self.net.own.start)
        if self.data.schema.image_shape or weights > _LARGE_NETWORK:
            batch_size = max(2, round(_IMAGES_A_STEP / size))
            return Defaults((MAP(), svgd, vi), 800, 0.04, batch_size, jitter=0.01, priors=4)
        batch_size = max(2, round(_POINTS_A_STEP / size))
        return Defaults((svgd, vi), 500, 0.08, batch_size, jitter=0.3, priors=8, span=(1.0, 8.0))

    def alternatives(self) -> dict[str, list[Any]]:
        scales = around(self.weight_scale)
        return {"weight_scale": scales, "likelihood": self.observation.alternatives()}

    def readable(self, phi: Sites) -> Sites:
        own, stddev = self.net.own, self.weight_stddev(phi)
        totals = own.start.new_zeros(len(own.group_names)).index_add(0, own.group, stddev.square())
        spreads = (totals / own.group.bincount()).sqrt()
        found = {f"sd of {name}": spreads[i] for i, name in enumerate(own.group_names)}
        pooled = {name: phi[name] for name in self._pooled_spreads}
        return self.response.readable(phi) | pooled | found

    # Sizes from the data.

    def default_dtype(self) -> torch.dtype:
        return torch.float32

    def class_likelihood(self, schema: Schema) -> Likelihood:
        # A network has an output for each class, even for two; a user's module has no others.
        if schema.targets[0].ordered and not isinstance(self.network, nn.Module):
            return super().class_likelihood(schema)
        return Categorical()

    def attach(self, data: DataSpec) -> Self:
        model = super().attach(data)
        if data.statistics.intercept is not None:  # now, as under vmap nothing could be drawn
            _ = model._spread, model.response.sites
        return model

    def statistics(self, tasks: Tasks) -> dict[str, Any]:
        self.check_targets(tasks)
        if tasks.schema.image_shape and tasks.schema.n_covariates:
            raise ModelError("BNN cannot append covariates to images. Add them as channels.")
        if not self._input_shape[0]:
            raise ModelError("BNN needs an input or a covariate that is not pooled. Use Linear.")
        found: dict[str, Any] = survey_tasks(tasks, self.data, self.observation)
        found |= first_look(self.response, tasks)
        network, _ = self._build(Trend.among(Statistics(**found)))
        return found | {"network_state": network.to(**self.data.like).state_dict()}

    @property
    def _input_shape(self) -> tuple[int, ...]:
        schema = self.data.schema
        return schema.image_shape or (schema.x_shape[0] + schema.n_covariates,)

    def _build(self, trend: Trend) -> tuple[nn.Module, dict[str, Scales]]:
        if isinstance(self.network, nn.Module):
            return copy.deepcopy(self.network), {}
        shape = self._input_shape
        is_image = len(shape) == 3 and min(shape[1:]) >= 16
        return (self.network or (ConvNet() if is_image else MLP())).build(shape, trend)

    @cached_property
    def _spread(self) -> Tensor:
        """The hyper-prior's median of s."""
        unit, lower = self.net.own.unit, self.net.lower_size
        head = _LOGIT_SPREAD if self.observation.takes_classes else _HEAD_SPREAD
        return torch.cat([unit[:lower] * _LOWER_SPREAD, unit[lower:] * head])


def normal(loc: Tensor, scale: Tensor | float) -> Distribution:
    """A vector of independent normal variables."""
    return dist.Normal(loc, scale).to_event(1)


class EssayBNN(BNN):
    """See `BNN.essay`."""

    guesses_beyond = False

    def hyper_prior(self) -> Sites:
        zeros = torch.zeros_like(self.net.own.start)
        loc = pyro.sample("loc", normal(zeros, self.weight_scale))
        log_scale = pyro.sample("log_scale", normal(zeros - 3, self.weight_scale))
        return self.with_response({"loc": loc, "log_scale": log_scale})

    def weight_stddev(self, phi: Sites) -> Tensor:
        return phi["log_scale"].exp()

    def defaults(self, tasks: Tasks) -> Defaults:
        methods = SVGD(particles=3, per_coordinate=False), VI(samples=4, initial_scale=0.01)
        rate, jitter = 1.5e-3 / self.weight_scale, 0.2 / self.weight_scale
        return replace(
            super().defaults(tasks),
            methods=methods,
            steps=20_000,
            learning_rate=rate,
            jitter=jitter,
            lam="n",
            span=(1.0, 1.0),
        )

    def default_solver(self) -> TaskSolver:
        return PriorSampling(samples=5)
