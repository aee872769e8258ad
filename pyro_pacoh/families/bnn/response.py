"""From a network's outputs to the targets: the likelihood, and each task's own noise.

    σ(x) = √(exp(2u) + floor²) · exp(a·tanh x + b ln((1 + ‖Wx‖²/d)/2))

u is the task's own; a and b are shared, and W whitens the inputs. The term in b lets unusual
inputs be noisy, which keeps a spike in x from steering a task's weights. The floor is the
error of rounding: without it, tasks that repeat one value would have a noise of nearly 0.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ...likelihoods import Hypothesis, Likelihood
from ...model.data import DataSpec
from ...model.gaussian.primitives import NOISE_FLOOR
from ...parts import Sizes, Tree
from ...runtime.tracing import Sites

# The sd of u between tasks: its median, the sd of its log, and its value if the noise is fixed.
_SPREAD, _SPREAD_SD, _FIXED_SPREAD = 0.22, 0.7, 1e-3
_SLOPE_SD = 0.5


@dataclass(frozen=True, eq=False)
class Response:
    """A likelihood for C outputs. Every tensor here has a last axis of size C, even if C is 1."""

    likelihood: Likelihood
    data: DataSpec
    varying_noise: bool

    @cached_property
    def outputs(self) -> int:
        """C."""
        return math.prod(self.likelihood.latent_shape(self.data.schema))

    @property
    def noise_size(self) -> int:
        """C if the likelihood has noise, else 0."""
        return self.outputs * ("noise" in self._declared)

    def hyper_prior(self) -> Sites:
        """Draw the hyper-parameters of `sites`."""
        return {name: pyro.sample(name, fn) for name, fn in self.sites.items()}

    @cached_property
    def sites(self) -> dict[str, Distribution]:
        """The hyper-priors of the noise, and of whatever else the likelihood learns."""
        learned = {k: fn for k, fn in self._declared.items() if isinstance(fn, Distribution)}
        noise = learned.pop("noise", None)
        sites = {f"likelihood.{name}": fn.expand((self.outputs,)) for name, fn in learned.items()}
        if isinstance(noise, dist.LogNormal):
            centre = noise.loc + cast(Tensor, self.data.statistics.residual).log()
            sites["noise.loc"] = dist.Normal(centre, noise.scale)
            spread = torch.full_like(centre, math.log(_SPREAD))
            sites["noise.log_scale"] = dist.Normal(spread, _SPREAD_SD)
            if self.varying_noise and (size := len(self._whitening)):
                scale = torch.tensor([size**-0.5] * size + [1.0]).to(centre) * _SLOPE_SD
                sites["noise.slopes"] = dist.Normal(centre.new_zeros(self.outputs, 1), scale)
        return {name: fn.to_event() for name, fn in sites.items()}

    def noise_prior(self, phi: Sites) -> tuple[Tensor, Tensor]:
        """The mean and the sd of u, each of size `noise_size`."""
        if "noise.loc" in phi:
            return phi["noise.loc"], phi["noise.log_scale"].exp()
        ones = torch.ones(self.noise_size, **self.data.like)
        return (ones * self._declared.get("noise", 1)).log(), ones * _FIXED_SPREAD

    @property
    def floor(self) -> Tensor | float:
        """The least noise of a task."""
        rounding = self.data.statistics.rounding
        return NOISE_FLOOR if rounding is None else rounding.clamp(min=NOISE_FLOOR)

    def profile(self, phi: Sites, x: Tensor) -> Tensor | None:
        """The logarithm of the noise's factor at x, (..., m, C), if it has one."""
        if "noise.slopes" not in phi:
            return None
        distance = (x @ self._whitening).square().mean(-1, keepdim=True)
        return torch.cat([x.tanh(), ((1 + distance) / 2).log()], -1) @ phi["noise.slopes"].T

    @property
    def _whitening(self) -> Tensor:
        return cast(Tensor, self.data.statistics.whitening)

    def constants(self, phi: Sites) -> Sites:
        """The likelihood's values other than the noise, each of shape (C,)."""
        names = (name for name in self._declared if name != "noise")
        given: dict[str, Any] = {f"likelihood.{k}": v for k, v in self._declared.items()} | phi
        return {name: given[f"likelihood.{name}"].expand(self.outputs) for name in names}

    def values(self, phi: Sites, level: Tensor, x: Tensor) -> Sites:
        """The likelihood's values for a noise level, (..., C), and inputs that broadcast with it.

        Each broadcasts against outputs of shape (..., m, C).
        """
        values = self.constants(phi)
        if self.noise_size:
            noise, profile = level[..., None, :], self.profile(phi, x)
            values["noise"] = noise if profile is None else noise * profile.exp()
        return values

    def hypothesis(self, outputs: Tensor, values: Sites) -> Hypothesis:
        """The outputs and values in the shapes that the likelihood takes."""
        return Hypothesis(self.squeezed(outputs), {k: self.squeezed(v) for k, v in values.items()})

    def distribution(self, outputs: Tensor, values: Sites) -> Distribution:
        """The distribution of the targets."""
        f, values = self.hypothesis(outputs, values)
        return self.likelihood.distribution(values, f)

    def log_prob(self, outputs: Tensor, values: Sites, y: Tensor, powers: Tensor) -> Tensor:
        """Each row's log likelihood, (..., m), with each target's to its power."""
        f, values = self.hypothesis(outputs, values)
        y = y.where(powers > 0, self.likelihood.filler)
        terms = (powers * self.likelihood.log_prob(values, f, y)).where(powers > 0, 0)
        return terms.sum(-1) if self.data.schema.y_shape else terms

    def squeezed(self, values: Tensor) -> Tensor:
        """Without the last axis, if there is one output."""
        return values[..., 0] if self.outputs == 1 else values

    def readable(self, phi: Sites) -> Sites:
        """The typical noise in the targets' units, its spread between tasks, and the rest."""
        found = self.likelihood.readable(self.constants(phi))
        if self.noise_size:
            loc, scale = self.noise_prior(phi)
            units = 1 if self.likelihood.warp else self.data.scaling.y_scale.to(loc)
            found |= {"noise": loc.exp() * units, "sd of log noise": scale}
        return {name: self.squeezed(value) for name, value in found.items()}

    @cached_property
    def _declared(self) -> Tree:
        return self.likelihood.hyper_prior(Sizes(0, 0, self.data.like))
