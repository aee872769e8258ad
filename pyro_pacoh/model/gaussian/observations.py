"""Reads off a `likelihood` how each target depends on one number, f."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

from ... import likelihoods
from ...likelihoods import Likelihood
from ...parts import Tree
from ...runtime import distributions
from ...runtime.tracing import Message, Run
from ..hypotheses import expanded


class NotGaussianError(Exception):
    """A program is no latent Gaussian model, at least in the way in which it was read."""


class Observation(NamedTuple):
    """y ~ likelihood(f), with these values."""

    likelihood: Likelihood
    f: Tensor
    values: Tree


class RunObservation(Run):
    """A run without targets, which finds a call of a `Likelihood` or else plain Pyro sites."""

    def __init__(self) -> None:
        super().__init__()
        self.declared: Observation | None = None

    def choose(self, name: str, fn: td.Distribution) -> Tensor:
        return torch.ones(distributions.shape(fn))

    def _process_message(self, message: Message) -> None:
        super()._process_message(message)
        if message["type"] == "observe" and not message["args"][0].is_overridden:
            self.declared = Observation(*message["args"][:3])
            message["value"] = self.declared.f

    def observation(self, y: Tensor, site_per_point: bool) -> Observation:
        """That of one task's targets, which have one site, or one for each column or point."""
        if self.declared:
            return self.declared
        sites = [site.fn for site in self.latent.values()]
        if len(sites) == 1:
            return _as_likelihood(expanded(sites[0], y.shape))
        axis, shape = (0, y.shape[1:]) if site_per_point else (-1, y.shape[:1])
        parts = [_as_likelihood(expanded(fn, shape)) for fn in sites]
        if len({part.likelihood for part in parts}) != 1:
            raise NotGaussianError
        values = {n: torch.stack([p.values[n] for p in parts], axis) for n in parts[0].values}
        return Observation(parts[0].likelihood, torch.stack([p.f for p in parts], axis), values)


def _as_likelihood(fn: Any) -> Observation:
    """One of torch's distributions as the library's likelihood of the same family."""
    found: tuple[Likelihood, Tensor, Tree]
    match fn:
        case td.Normal():
            found = likelihoods.Gaussian(), fn.loc, {"noise": fn.scale}
        case td.LogNormal():
            found = likelihoods.Gaussian(warp=likelihoods.Log()), fn.loc, {"noise": fn.scale}
        case td.StudentT():
            found = likelihoods.StudentT(), fn.loc, {"noise": fn.scale, "df_above_2": fn.df - 2}
        case td.Bernoulli() if "logits" in vars(fn):  # probabilities would round to 0 or 1
            found = likelihoods.Bernoulli(), fn.logits, {}
        case td.Binomial() if "logits" in vars(fn):
            found = likelihoods.Binomial(), fn.logits, {"trials": fn.total_count}
        case td.Poisson():
            found = likelihoods.Poisson(), fn.rate.log(), {}
        case td.NegativeBinomial():
            f = fn.logits + fn.total_count.log()
            found = likelihoods.NegativeBinomial(), f, {"concentration": fn.total_count}
        case td.Gamma():
            found = likelihoods.Gamma(), fn.mean.log(), {"concentration": fn.concentration}
        case _:
            raise NotGaussianError
    return Observation(*found)
