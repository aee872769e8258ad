"""The settings of a fit that asks for none."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..inference.corrected import CorrectedLaplace
from ..inference.low_rank import MOST_SMALL, LowRankLaplace
from ..inference.method import Method
from ..inference.nuts import NUTS
from ..inference.svgd import SVGD

# For so many batches of tasks, a model's own number of steps is about right.
_USUAL_BATCHES = 16
# Hyper-parameters, and work: for NUTS at once, and for a Gaussian with NUTS behind it.
_FEW, _LITTLE_WORK = 30, 40_000
_MANY, _WORK_TO_SAMPLE, _WORK_FOR_A_HESSIAN = 400, 60_000, 2e8
# A model whose φ is there to predict gets these shares of the two.
_SHARE_TO_SAMPLE, _SHARE_FOR_A_HESSIAN = 1 / 30, 1 / 10
# Levels that make a site large, and the work for a Hessian above which such sites are summarised.
_MANY_LEVELS, _QUICK_HESSIAN = 30, 2e6


@dataclass(frozen=True)
class Defaults:
    """How a model is best fitted. Each can be overridden in `fit`.

    Attributes:
        methods: what the names "svgd", "vi" and so on mean for this model. The first is used
            when none is asked for.
        steps: for a middling amount of data.
        learning_rate: in units of the hyper-prior's spread.
        span: the least and the greatest multiple of `steps` that the amount of data may call for.
        jitter: how far from the hyper-prior's centre a fit starts, in the same units.
        priors: how many draws of φ a prediction mixes, at most.
        is_interpreted: whether people read φ itself, so that its means and spreads must be right.
        work: what the density on all tasks costs, in units of about 0.2 µs. It is infinite unless
            that density is smooth and has one mode. See `method`.
        levels: the size of each site that holds the effects of pooled levels.
    """

    methods: tuple[Method, ...] = (SVGD(),)
    steps: int = 600
    learning_rate: float = 0.1
    batch_size: int = 32
    jitter: float = 0.1
    lam: float | str = math.inf
    priors: int = 32
    is_interpreted: bool = False
    work: float = math.inf
    span: tuple[float, float] = (1.0, 1.0)
    levels: Mapping[str, int] = field(default_factory=dict)

    def method(self, size: int) -> Method:
        """The method for `size` hyper-parameters, if a call asks for none and sets no schedule."""
        if self.is_interpreted and is_small(size, self.work):
            return NUTS()
        large = {name: count for name, count in self.levels.items() if count > _MANY_LEVELS}
        small, is_slow = size - sum(large.values()), size * self.work > _QUICK_HESSIAN
        is_affordable = small <= MOST_SMALL and 2 * small * self.work <= _WORK_FOR_A_HESSIAN
        if large and is_affordable and (is_slow or size > _MANY):
            return LowRankLaplace(sites=tuple(large))
        return CorrectedLaplace() if self.affords_a_gaussian(size) else self.methods[0]

    def affords_a_gaussian(self, size: int) -> bool:
        """Whether a few Hessians on all tasks are worth their time."""
        share = 1 if self.is_interpreted else _SHARE_FOR_A_HESSIAN
        return size <= _MANY and size * self.work <= share * _WORK_FOR_A_HESSIAN

    @property
    def affords_a_sampler(self) -> bool:
        """Whether NUTS is worth its time, where a Gaussian will not do."""
        return self.work <= _WORK_TO_SAMPLE * (1 if self.is_interpreted else _SHARE_TO_SAMPLE)

    def for_tasks(self, count: int, batch_size: int, method: Method) -> "Defaults":
        """The schedule for `count` tasks, whose steps grow with the root of the number of batches.

        A model whose schedule may be shorter takes longer steps, so that even its shortest covers
        the usual distance. A guide's gradient has noise of its own, so it is never shortened.
        """
        if method.needs_fixed_target:  # its steps are draws, or a limit
            return self
        least, most = 1.0 if method.has_density else self.span[0], self.span[1]
        factor = min(max(math.sqrt(count / batch_size / _USUAL_BATCHES), least), most)
        steps, rate = round(factor * self.steps), self.learning_rate / least
        return replace(self, steps=steps, learning_rate=rate)


def is_small(size: int, work: float) -> bool:
    """Whether NUTS on `size` hyper-parameters costs little more than an optimiser."""
    return size <= _FEW and work <= _LITTLE_WORK
