"""The methods on any Pyro model."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..errors import ApproximationWarning, warn
from ..inference import approximation, quality
from ..inference.laplace import is_vague, near_the_mode
from ..inference.method import Schedule
from ..inference.names import MethodLike, method_named
from ..inference.target import Target
from ..inference.training import Watch, begin, train
from ..posterior.summary import summarise
from ..runtime.isolation import chosen_seed, isolated
from ..runtime.tracing import PyroModel


@dataclass(frozen=True)
class Approximation(approximation.Approximation):
    """An approximate posterior: particles, a chain of draws, or a fitted density. Made by `infer`.

    Attributes:
        history: for each figure that the method reports, one value a step.
        caveat: what `infer` warned of, if anything.
    """

    caveat: str | None = None

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """The mean, standard deviation and central interval of each site."""
        draws = {name: each.cpu().numpy() for name, each in self.sample(4000, seed=0).items()}
        return summarise(draws, level, self.caveat)

    def to_arviz(self, *, draws: int = 1000, seed: int | None = 0) -> Any:
        """The sites as ArviZ data, in one chain of up to `draws`; particles are never repeated."""
        from ..posterior.arviz.approximation import approximation_to_arviz

        return approximation_to_arviz(self, draws, seed, self.caveat)


def infer(
    model: PyroModel,
    method: MethodLike = "svgd",
    *,
    steps: int = 1000,
    learning_rate: float = 0.05,
    seed: int | None = None,
    progress: bool = True,
) -> Approximation:
    """Approximate the posterior of any Pyro model that has continuous latents and no arguments.

    `method` is as in `fit`. A poor or unconverged result comes with an `ApproximationWarning`.

    >>> import pyro, pyro.distributions as dist, torch
    >>> def model():
    ...     mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    ...     pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(3.0))
    >>> mode = infer(model, "map", steps=300, seed=0, progress=False)
    >>> round(mode.sample()["mean"].item(), 2)
    1.5
    """
    method, seed = method_named(method), chosen_seed(seed)
    schedule = Schedule(steps, learning_rate)
    with isolated(seed):
        target = Target.of(model)
        start = begin(model, target, method, seed)
        is_small = target.size <= quality.MOST_TO_WEIGH
        if method.is_movable and is_small and is_vague(target.spread) and not target.is_noisy():
            start = near_the_mode(start, target, is_restart=False)
        result = train(start, target, schedule, seed, Watch(method.name if progress else None))
        caveat = quality.caveat([result], schedule, lambda: _compared(result, target))
    if caveat:
        warn(caveat, ApproximationWarning)
    return Approximation(**vars(result), caveat=caveat)


def _compared(result: approximation.Approximation, target: Target) -> str | None:
    if target.size > quality.MOST_TO_COMPARE or target.is_noisy():
        return quality.still_climbing(result, by_history=True)
    return quality.inaccurate([result], target, weigh=target.size <= quality.MOST_TO_WEIGH)
