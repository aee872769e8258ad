"""A GP that sees some of its inputs as logarithms."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..inference.laplace import Laplace
from ..inference.svgd import SVGD
from ..model.blocks import Blocks
from ..model.defaults import Defaults
from ..model.gaussian.processes import Process
from ..model.solver import TaskSolver
from ..parts import Tree
from ..settings import Settings
from ..tasks import Tasks
from .gp import GP

_LARGEST_WHOLE_TASK = 48


@dataclass(frozen=True)
class Logarithm(Settings):
    """Maps an input v, in the data's units, to (ln(v + offset) − centre)/spread.

    Attributes:
        position: counts the encoded inputs, and then the covariates.
        least, slope: below `least` the logarithm goes on as a straight line of this slope.
    """

    position: int
    offset: float
    least: float
    centre: float
    spread: float
    slope: float = 0.0

    def __call__(self, v: Tensor) -> Tensor:
        above = (v + self.offset).clamp(min=self.least)
        return (above.log() + self.slope * (v + self.offset - above) - self.centre) / self.spread


@dataclass(frozen=True, repr=False)
class TransformedGP(GP):
    """`GP`, after `logarithms` of some inputs and covariates."""

    logarithms: tuple[Logarithm, ...] = ()

    def process(self, values: Tree, x: Tensor, covariates: Tensor) -> tuple[Process, Tensor | None]:
        units = self.data.scaling
        covariates = self._seen(
            covariates, x.shape[-1], units.covariate_shift, units.covariate_scale
        )
        return super().process(values, self._seen(x, 0, units.x_shift, units.x_scale), covariates)

    def defaults(self, tasks: Tasks) -> Defaults:
        # As one member among several it needs fewer particles. It wins on curves with little noise,
        # which gain from the longer schedule.
        usual = super().defaults(tasks)
        methods = SVGD(particles=8), *usual.methods[1:]
        return replace(usual, methods=methods, span=(1.0, usual.span[1]))

    def _seen(self, values: Tensor, start: int, shift: Tensor, scale: Tensor) -> Tensor:
        own = [each for each in self.logarithms if 0 <= each.position - start < values.shape[-1]]
        if not own:
            return values
        columns, raw = list(values.unbind(-1)), shift.to(values) + scale.to(values) * values
        for logarithm in own:
            at = logarithm.position - start
            columns[at] = logarithm(raw[..., at])
        return torch.stack(columns, -1)


class AdditiveGP(TransformedGP):
    """One made of additive parts, whose hyper-parameters are few enough for `Laplace`."""

    def defaults(self, tasks: Tasks) -> Defaults:
        usual = super().defaults(tasks)
        return replace(usual, methods=(Laplace(), *usual.methods), jitter=0.1, priors=8)

    def whole_solver(self) -> TaskSolver:
        """That of a task of any size, taken whole."""
        usual = super().default_solver()
        return usual.evidence if isinstance(usual, Blocks) else usual

    def default_solver(self) -> TaskSolver:
        whole = self.whole_solver()
        return Blocks(24, 8, whole) if self.data.statistics.largest > _LARGEST_WHOLE_TASK else whole
