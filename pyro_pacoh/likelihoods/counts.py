"""Counts: of events in some exposure, and of successes in some trials."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import softplus

from ..errors import ModelError
from ..parts import Sizes, Tree, check_scales
from ..tasks import Schema, Tasks
from .base import MOST_LOG, Likelihood, Smooth, column_means, measures_of


class Counts(Smooth):
    """Whole numbers from 0 up."""

    filler = 0.0
    is_log_concave = True
    link = "the logarithm of the mean {target}{per}"

    @property
    def measures(self) -> Collection[str]:
        return "exposure", "censored"

    def check_targets(self, tasks: Tasks) -> None:
        super().check_targets(tasks)
        self._refuse(tasks, (tasks.y < 0) | (tasks.y != tasks.y.round()), "whole numbers from 0 up")

    def level(self, tasks: Tasks) -> Tensor:
        if (exposure := measures_of(tasks).get("exposure")) is None:
            return column_means(tasks, (tasks.y + 0.5).log())
        return _pooled_rate(tasks, exposure).log()


def _pooled_rate(tasks: Tasks, size: Tensor) -> Tensor:
    """Counts over sizes, in all rows together. Single rows say little of rare events."""
    counts = column_means(tasks, tasks.y).clamp(min=0.5 / len(tasks.y))
    return counts / size.mean()


def log_exposure(values: Tree) -> Tensor | float:
    """What is added to f to give the logarithm of a row's mean count."""
    return values["exposure"].log() if "exposure" in values else 0.0


def _log_mean(values: Tree, f: Tensor) -> Tensor:
    return f + values["exposure"].log() if "exposure" in values else f


def _rate(values: Tree, f: Tensor) -> Tensor:
    return _log_mean(values, f).clamp(-MOST_LOG, MOST_LOG).exp()


# torch's own classes work out a density's constant anew at each of a quadrature's nodes.


class _Poisson(dist.Poisson):
    def log_prob(self, y: Tensor) -> Tensor:
        return y * self.rate.log() - self.rate - (y + 1).lgamma()


class _NegativeBinomial(dist.NegativeBinomial):
    def log_prob(self, y: Tensor) -> Tensor:
        count = self.total_count
        count = count[tuple(slice(None if stride else 1) for stride in count.stride())]
        constant = (y + count).lgamma() - count.lgamma() - (y + 1).lgamma()
        return y * self.logits - (y + count) * softplus(self.logits, threshold=MOST_LOG) + constant


class _Binomial(dist.Binomial):
    def log_prob(self, y: Tensor) -> Tensor:
        count = self.total_count
        count = count[tuple(slice(None if stride else 1) for stride in count.stride())]
        constant = (count + 1).lgamma() - (y + 1).lgamma() - (count - y + 1).lgamma()
        return y * self.logits - count * softplus(self.logits, threshold=MOST_LOG) + constant


@dataclass(frozen=True)
class Poisson(Counts):
    """Counts with the mean exposure · exp f."""

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return _Poisson(_rate(values, f))

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        return (y + 0.5).log() - log_exposure(values), y + 0.5

    def alternatives(self) -> list[Likelihood]:
        return [NegativeBinomial()]


@dataclass(frozen=True)
class NegativeBinomial(Counts):
    """Counts with the mean μ = exposure · exp f and the variance μ + μ²/concentration.

    Args:
        concentration: the median of its log-normal hyper-prior.
        spread: the sd of its logarithm; 0 fixes it.
    """

    concentration: float = 10.0
    spread: float = 1.5

    def __post_init__(self) -> None:
        check_scales(self, "concentration")

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"concentration": sizes.positive(self.concentration, self.spread)}

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        count, log_mean = values["concentration"], _log_mean(values, f).clamp(max=MOST_LOG)
        return _NegativeBinomial(count, logits=log_mean - count.log())

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        precision = 1 / (1 / (y + 0.5) + 1 / values["concentration"])
        return (y + 0.5).log() - log_exposure(values), precision


@dataclass(frozen=True)
class Binomial(Counts):
    """Successes out of each row's `trials`, with the log odds f.

    A prediction is of the successes out of the query row's trials.

    Args:
        overdispersed: add a normal error to each row's log odds, whose sd is learned as
            `overdispersion`. That is a mixed model's observation-level random effect. By default
            a ready model has it, unless rows have weights, or are all single trials.
    """

    overdispersed: bool | None = None

    link = "the log odds that a trial counts towards {target}"

    @property
    def has_row_effects(self) -> bool:
        return bool(self.overdispersed)

    def sized(self, tasks: Tasks) -> Self:
        if self.overdispersed is not None:
            return self
        # A row of weight 2 stands for two rows, but would have only one error.
        can_tell = "weights" not in tasks.extras and (measures_of(tasks)["trials"] > 1).any()
        return replace(self, overdispersed=bool(can_tell))

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return {"overdispersion": sizes.positive(0.25, 1.0)} if self.overdispersed else {}

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return _Binomial(values["trials"], logits=f)

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        successes, failures = y + 0.5, (values["trials"] - y).clamp(min=0) + 0.5
        return (successes / failures).log(), 1 / (1 / successes + 1 / failures)

    @property
    def measures(self) -> Collection[str]:
        return "trials", "censored"

    def level(self, tasks: Tasks) -> Tensor:
        return _pooled_rate(tasks, measures_of(tasks)["trials"]).clamp(max=0.999).logit()

    def check_measures(self, schema: Schema) -> None:
        super().check_measures(schema)
        if "trials" not in dict(schema.measures):
            raise ModelError(
                "Binomial needs each row's number of trials. Name that column with trials= when "
                "making the tasks; for single trials use Bernoulli()."
            )

    def check_targets(self, tasks: Tasks) -> None:
        super().check_targets(tasks)
        if "censored" in (measures := measures_of(tasks)):
            impossible = (measures["censored"] > 0) & (tasks.y == measures["trials"])
            wanted = "no more successes than trials"
            self._refuse(tasks, impossible, wanted, "do not mark it as right-censored")
