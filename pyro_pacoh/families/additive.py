"""The parts of an additive mixed model: fixed terms, varying terms and serial correlation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.gaussian.semiseparable import Generators
from ..parts import Points, Sizes, Tree
from .kernels import Featured, Kernel, _Wrapper, both
from .means import Mean
from .terms import Term, design, scales


@dataclass(frozen=True, repr=False)
class Additive(Mean):
    """A sum of terms, whose coefficients have normal hyper-priors of the terms' scales."""

    terms: tuple[Term, ...]

    def hyper_prior(self, sizes: Sizes) -> Tree:
        sds = torch.tensor(scales(self.terms), **sizes.like)
        return {"coefficients": sizes.normal(0.0, sds, len(sds))}

    def __call__(self, values: Tree, points: Points) -> Tensor:
        return design(self.terms, points.x) @ values["coefficients"]

    def __repr__(self) -> str:
        return f"Additive({_formula(self.terms)})"


@dataclass(frozen=True, repr=False)
class Varying(Featured):
    """Each task has its own coefficients for these terms, independent and of learned spreads.

    If `tied`, the coefficients of one term, such as a category's levels, have one spread.
    """

    terms: tuple[Term, ...]
    tied: bool = False

    def hyper_prior(self, sizes: Sizes) -> Tree:
        medians = [term.scale for term in self.terms] if self.tied else scales(self.terms)
        return {"amplitude": sizes.positive(medians, 1.5, len(medians))}

    def features(self, values: Tree, points: Points) -> Tensor:
        spread = values["amplitude"]
        if self.tied:
            spread = spread[[i for i, term in enumerate(self.terms) for _ in range(term.size)]]
        return design(self.terms, points.x) * spread

    def __repr__(self) -> str:
        return f"Varying({_formula(self.terms)})"


@dataclass(frozen=True)
class Factor(Featured):
    """ψ(x) ψ(x′): each task has its own multiple of one learned `shape`."""

    shape: Mean

    def hyper_prior(self, sizes: Sizes) -> Tree:
        return self.shape.hyper_prior(sizes)

    def features(self, values: Tree, points: Points) -> Tensor:
        return self.shape(values, points)[..., None]


@dataclass(frozen=True)
class Serial(Kernel):
    """A task's departures along one input: rough ones, smooth ones and a random walk.

    Args:
        position: of that input.
        start: where the walk begins.
        clock: added to the input, so that things can change faster at some times than at others.
        local_trend: the smooth departures are Matérn 3/2, whose slope drifts and fades as in a
            damped trend. Otherwise they are squared exponential.
    """

    position: int
    start: float
    clock: Mean | None = None
    local_trend: bool = False

    def hyper_prior(self, sizes: Sizes) -> Tree:
        tree = {
            "amplitude": sizes.positive([0.15, 0.1, 0.1], 1.5, 3),
            "lengthscale": sizes.positive([1.0, 1.0], 1.0, 2),
        }
        return tree | ({"clock": self.clock.hyper_prior(sizes)} if self.clock else {})

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        s, t = both(lambda points: self._elapsed(values, points)[..., None], a, b)
        gap = (s - t.mT).abs()
        rough, smooth, walk = values["amplitude"].square().unbind()
        rate, smooth_rate = values["lengthscale"].reciprocal().unbind()
        if self.local_trend:
            lag = gap * -smooth_rate
            correlation = (1 - lag) * lag.exp()
        else:
            correlation = (gap.square() * (smooth_rate.square() / -2)).exp()
        walked = s.abs() + t.mT.abs() - gap
        return rough * (gap * -rate).exp() + smooth * correlation + walk / 2 * walked

    def generators(self, values: Tree, points: Points) -> Generators | None:
        if not self.local_trend:
            return None
        time, (rough, smooth, walk) = self._elapsed(values, points), values["amplitude"].unbind()
        rate, smooth_rate = values["lengthscale"].reciprocal().unbind()
        parts = [
            Generators.of_matern(time, rate, is_smooth=False).scaled(rough),
            Generators.of_matern(time, smooth_rate, is_smooth=True).scaled(smooth),
            Generators.of_walk(time).scaled(walk),
        ]
        found = Generators.of_sum(parts)
        return found if self.clock else found and found._replace(position=self.position)

    def _elapsed(self, values: Tree, points: Points) -> Tensor:
        time = points.x[..., self.position] - self.start
        return time + self.clock(values["clock"], points) if self.clock else time


@dataclass(frozen=True)
class Scaled(_Wrapper):
    """exp ψ(x) · `kernel` · exp ψ(x′), where ψ is `log_amplitude`."""

    log_amplitude: Mean

    @property
    def name(self) -> str:
        return "scaled"

    def hyper_prior(self, sizes: Sizes) -> Tree:
        own = {"log_amplitude": self.log_amplitude.hyper_prior(sizes)}
        return self.kernel.hyper_prior(sizes) | own

    def amplitude(self, values: Tree, points: Points) -> Tensor:
        return self.log_amplitude(values["log_amplitude"], points).exp()


def _formula(terms: tuple[Term, ...]) -> str:
    return " + ".join(f"{term.name} [{term.scale:.2g}]" for term in terms)
