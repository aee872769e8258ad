"""The result of any method on any Pyro model."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..runtime.batching import over_rows
from ..runtime.isolation import isolated
from ..runtime.tracing import PyroModel, RunAt, Sites
from ..settings import check_count
from .method import Method, State

History = dict[str, list[float]]


@dataclass(frozen=True)
class Approximation:
    """An approximate posterior: particles, a chain of draws, or a fitted density.

    Attributes:
        history: for each figure that the method reports, one value a step.
    """

    model: PyroModel  # has the latent sites, and need not have the observed ones
    method: Method
    state: State
    centre: Tensor  # z = centre + spread · u for the method's own coordinates u
    spread: Tensor
    history: History
    vectorize: bool = True

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` vectors z and their log density, which is 0 for particles.

        Particles are never repeated to make up the count. This uses the current random stream.
        """
        u, log_density = self.method.draw(self.state.parameters, self.centre.shape[-1], count)
        if self.method.has_density:
            log_density = log_density - self.spread.log().sum()
        return self.centre + self.spread * u, log_density

    def representatives(self, count: int) -> Tensor:
        """Up to `count` vectors z that stand for the whole better than independent draws would."""
        u = self.method.representatives(self.state.parameters, self.centre.shape[-1], count)
        return self.centre + self.spread * u

    def sample(self, count: int = 1000, seed: int | None = None) -> Sites:
        """The sites' values, along a first axis: `count` draws, or all particles if fewer."""
        check_count("count", count)
        with isolated(seed):
            return constrain(self.model, self.draw(count)[0], self.vectorize)

    def draw_one(self) -> tuple[Tensor, Tensor]:
        """One random z and its log density."""
        z, log_density = self.draw(1 if self.method.has_density else len(self.state.parameters))
        chosen = torch.randint(len(z), ())
        return z[chosen], log_density[chosen]

    @property
    def guide(self) -> PyroModel:
        """The approximation as a Pyro guide."""
        return as_guide(self.model, self.draw_one)


def constrain(model: PyroModel, z: Tensor, vectorize: bool = True) -> Sites:
    """The values of a model's latent and deterministic sites for each row of z."""

    def values(row: Tensor) -> Sites:
        run = RunAt(row)
        run.call(model)
        return run.values

    with torch.no_grad():
        return over_rows(values, z, vectorize=vectorize)


def as_guide(model: PyroModel, draw: Callable[[], tuple[Tensor, Tensor]]) -> PyroModel:
    """A Pyro guide for `model` from a function that draws z and its log density.

    It has no parameters, so it never touches the param store. It follows the caller's random
    stream, as any Pyro guide does.
    """

    def guide(*args: object, **kwargs: object) -> Sites:
        with isolated(int(torch.randint(2**31, ()))):
            z, log_density = draw()
            run = RunAt(z)
            run.call(model)
        auxiliary = dist.Delta(z, log_density, event_dim=1)
        pyro.sample("_unconstrained", auxiliary, infer={"is_auxiliary": True})
        frames = {frame.name: frame for site in run.latent.values() for frame in site.plates}
        plates = {name: pyro.plate(name, f.size, dim=f.dim) for name, f in frames.items()}
        for name, site in run.latent.items():
            fn = dist.Delta(site.value, -run.log_jacobian(name), len(site.fn.event_shape))
            with ExitStack() as stack:
                for frame in site.plates:
                    stack.enter_context(plates[frame.name])
                pyro.sample(name, fn)
        return {name: site.value for name, site in run.latent.items()}

    return guide
