"""A Pyro guide as a pure function of one vector of parameters, so that it can be batched."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution, constraints, transform_to

from ..errors import ModelError, PacohError
from ..runtime import distributions
from ..runtime.batching import over_rows
from ..runtime.modules import Replacing
from ..runtime.tracing import Message, Run, Site, Sites, is_deterministic, to_support, total
from .target import Latents, can_vectorize


class GuideProgram:
    """Its parameters are those of `pyro.param`, unconstrained, and then its modules' weights."""

    def __init__(self, call: Callable[[dict[str, Any]], Any], owner: Any, latents: Latents) -> None:
        self.call, self.latents, known = call, latents, latents.first
        run = _RunGuide({})
        try:
            with pyro.poutine.block(), pyro.get_param_store().scope():
                call(known)  # an autoguide makes its parameters on first use
            with pyro.get_param_store().scope(), run:
                call(known)
        except PacohError:
            raise
        except Exception as error:
            cure = (
                "An autoguide that is already made runs its own model, here without data. Pass its "
                "class, or a function of model that makes it."
                if isinstance(owner, AutoGuide | AutoMessenger)
                else "It can see phi, x, y and covariates in adapt, and no data in fit. Give each "
                "pyro.param its first value."
            )
            message = f"The guide failed ({type(error).__name__}: {error}). {cure}"
            raise ModelError(message) from error
        weights = [*(owner.parameters() if isinstance(owner, nn.Module) else ()), *run.weights]
        self._weights = list({id(each): each for each in weights if each.requires_grad}.values())
        self._declared = dict(run.free)
        self._sizes = [each.numel() for each in (*run.free.values(), *self._weights)]
        self.size = sum(self._sizes)
        self._check(run, known)
        start = self.start(known)

        def batched() -> Any:
            rows = start.expand(2, -1)
            return over_rows(lambda row: self.draw(known, row), rows, randomness="different")

        self.vectorize = latents.vectorize and can_vectorize(batched, "guide")

    def start(self, known: dict[str, Any]) -> Tensor:
        """The parameters' first values, which may depend on the prior and the task."""
        run = _RunGuide({})
        with pyro.get_param_store().scope(), run:
            self.call(known)
        parts = (*(run.free[name] for name in self._declared), *self._weights)
        return torch.cat([part.detach().reshape(-1).to(self.latents.centre) for part in parts])

    def draw(self, known: dict[str, Any], parameters: Tensor) -> tuple[Tensor, Tensor]:
        """One z, and its log density under the guide."""
        likes = (*self._declared.values(), *self._weights)
        parts = zip(parameters.split(self._sizes), likes, strict=True)
        values = [part.reshape(like.shape).to(like.dtype) for part, like in parts]
        run = _RunGuide(dict(zip(self._declared, values, strict=False)))
        weights = dict(zip(map(id, self._weights), values[len(self._declared) :], strict=True))
        with (
            pyro.get_param_store().scope(),
            Replacing(lambda each: weights.get(id(each), each)) if weights else nullcontext(),
        ):
            with run:
                self.call(known)
            terms = [run.sites[name].log_prob(_density) for name in self._counted]
            drawn = {name: 1 * run.sites[name].value for name in self._counted}
        model = _RunDrawn(drawn, parameters)
        model.call(self.latents.model, **known)
        return torch.cat(model.free), total([*terms, *model.log_jacobians]).to(parameters)

    def _check(self, run: "_RunGuide", known: dict[str, Any]) -> None:
        drawn = {name: site.value.detach() for name, site in run.sites.items()}
        model = _RunDrawn(drawn, self.latents.centre)
        model.call(self.latents.model, **known)
        self._counted = [*model.latent, *run.auxiliary]
        random = 0
        for name in self._counted:
            fn = run.sites[name].fn
            if isinstance(distributions.base(fn), dist.Delta):
                continue
            if not fn.has_rsample:
                raise ModelError(
                    f"The guide draws {name!r} from a {type(distributions.base(fn)).__name__}, "
                    "which has no rsample and so no gradient. Choose a distribution that has."
                )
            own = model.latent.get(name)
            if own and distributions.is_real(fn) and not distributions.is_real(own.fn):
                raise ModelError(
                    f"The guide draws {name!r} on the whole real line, but the model's support is "
                    f"{own.fn.support}. Choose a distribution with that support."
                )
            random += to_support(name, fn).inv(drawn[name]).numel()
        if random < (size := self.latents.centre.shape[-1]):
            raise ModelError(
                f"The guide draws a single point for {size - random} of the {size} unknowns, so it "
                'has no density. Give each a distribution, or use method="map".'
            )
        if not self.size:
            raise ModelError("The guide has nothing to train. Declare parameters with pyro.param.")


def _density(fn: Distribution, value: Tensor) -> Tensor:
    """An autoguide's Delta carries a Jacobian."""
    inner = distributions.base(fn)
    return inner.log_density if isinstance(inner, dist.Delta) else fn.log_prob(value)


class _RunGuide(Messenger):
    """A run with the unconstrained parameters `free`. It adds any that are missing."""

    def __init__(self, free: Sites) -> None:
        super().__init__()
        self.free = free
        self.sites: dict[str, Site] = {}
        self.auxiliary: list[str] = []
        self.weights: list[Tensor] = []
        self._values: Sites = {}

    def _process_message(self, message: Message) -> None:
        message["stop"] = True
        if message["type"] == "param":
            message["value"] = self._parameter(message)
        elif message["type"] == "sample" and not site_is_subsample(message):
            if message["is_observed"]:
                return
            fn = message["fn"]
            message["value"] = fn() if is_deterministic(message) else distributions.rsample(fn)
            self.sites[message["name"]] = Site.of(message)
            if message["infer"].get("is_auxiliary"):
                self.auxiliary.append(message["name"])

    def _parameter(self, message: Message) -> Tensor:
        name, start = message["name"], next(iter(message["args"][1:]), None)
        if isinstance(start, nn.Parameter):
            self.weights.append(start)
            return start
        if name in self._values:
            return self._values[name]
        if start is None:  # a module's PyroParam
            value = message["fn"](name)
            self.weights.append(value.unconstrained())
            return value
        constrained = transform_to(message["kwargs"].get("constraint", constraints.real))
        if name not in self.free:
            self.free[name] = constrained.inv(start() if callable(start) else start).detach()
        self._values[name] = constrained(self.free[name])
        return self._values[name]


class _RunDrawn(Run):
    """A run of the model at a guide's draws, which maps them to the real line."""

    def __init__(self, drawn: Sites, like: Tensor) -> None:
        super().__init__()
        self.drawn, self.like = drawn, like
        self.free: list[Tensor] = []
        self.log_jacobians: list[Tensor] = []

    def choose(self, name: str, fn: Distribution) -> Tensor:
        shape = distributions.shape(fn)
        if name == "standardised" and name not in self.drawn:
            raise ModelError(
                "AutoVI hides the sites' names. For a guide that needs them use Guide."
            )
        if name not in self.drawn or self.drawn[name].numel() != shape.numel():
            found = {name: tuple(value.shape) for name, value in self.drawn.items()}
            raise ModelError(
                f"The guide must draw the site {name!r}, of shape {tuple(shape)}, but it draws "
                f"{found}. Add or reshape that site."
            )
        value, transform = self.drawn[name].reshape(shape).to(self.like), to_support(name, fn)
        free = transform.inv(value)
        self.free.append(free.reshape(-1))
        self.log_jacobians.append(transform.log_abs_det_jacobian(free, value))
        return value
