"""What a mean that was learned from past tasks may do where they had no rows.

The data say nothing of it, so these kernels have no hyper-parameters. They are zero within the
training range, and widen the forecasts outside it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.gaussian.semiseparable import Generators
from ..parts import Points, Tree
from .kernels import Featured, Kernel, both

_FADING = 20.0  # so that the shocks of two dates are all but independent
_KNOTS = 9  # across an input's range
_SHARE_OF_THE_LINE = 0.25
_MARGIN = 1.5  # about the best in log density on curves of many shapes


@dataclass(frozen=True)
class Future(Kernel):
    """The course after the time `last` of the terms `Walk`, `Trend` and `Shocks`, at these scales.

    Args:
        step: the usual time between two dates.
        memory: that of the trend.
    """

    position: int
    last: float
    step: float
    walk: float = 0.0
    trend: float = 0.0
    memory: float = 1.0
    shocks: float = 0.0

    is_common = True

    def __call__(self, values: Tree, a: Points, b: Points) -> Tensor:
        s, t = both(lambda points: (points.x[..., self.position, None] - self.last).relu(), a, b)
        t = t.mT
        earlier, gap = torch.minimum(s, t), (s - t).abs()
        # The integral, over the slope's steps up to the earlier time, of their effects at both.
        near, faded = (gap / -self.memory).exp(), -(earlier / -self.memory).expm1()
        trend = earlier - self.memory * faded * (1 + near * faded / 2)
        shocks = (gap * (-_FADING / self.step)).exp() * (s / self.step).clamp(max=1)
        return (
            self.walk**2 * earlier
            + (self.trend * self.memory) ** 2 * trend
            + self.shocks**2 * shocks * (t / self.step).clamp(max=1)
        )

    def generators(self, values: Tree, points: Points) -> Generators | None:
        time = points.x[..., self.position]
        since, one = (time - self.last).relu(), torch.ones_like(time)
        faded, size = -(since / -self.memory).expm1(), (self.trend * self.memory) ** 2
        shocks = self.shocks * (since / self.step).clamp(max=1)
        lasting = self.walk**2 * since + size * (since - self.memory * faded)
        earlier = torch.stack([faded.square() * (size * self.memory / -2), shocks, lasting], -1)
        rates = torch.tensor(
            [1 / self.memory, _FADING / self.step], dtype=time.dtype, device=time.device
        )
        return Generators(torch.stack([one, shocks, one], -1), earlier, rates, time, self.position)


@dataclass(frozen=True)
class Beyond(Featured):
    """Below `lows` and above `highs`, the inputs at `positions` have further, unknown slopes.

    Args:
        slopes: their standard deviations.
    """

    positions: tuple[int, ...]
    lows: tuple[float, ...]
    highs: tuple[float, ...]
    slopes: tuple[float, ...]

    is_common = True

    def features(self, values: Tree, points: Points) -> Tensor:
        x = points.x[..., list(self.positions)]
        lows, highs, slopes = torch.tensor(
            (self.lows, self.highs, self.slopes), dtype=x.dtype, device=x.device
        )
        return overshoot(x, lows, highs) * slopes.repeat(2)


def overshoot(x: Tensor, lows: Tensor, highs: Tensor) -> Tensor:
    """How far each of the d inputs lies below its range, and then above it, (..., 2d)."""
    return torch.cat([lows - x, x - highs], -1).relu()


def further_slopes(mean: Callable[[Tensor], Tensor], rows: Tensor, edges: Tensor) -> Tensor:
    """By how much a learned function's slopes may be off beyond the `edges`, (d, *outputs).

    It follows how much they vary between the edges, and a share of their average.

    Args:
        mean: maps inputs (n, knots, d) to the function's values, (n, knots, *outputs).
        rows: n typical inputs. Each input in turn sweeps its range, while the others stay.
        edges: the lowest and the highest inputs, (2, d); infinite for one that is not swept.

    >>> edges = torch.tensor([[-1.0], [1.0]])
    >>> further_slopes(lambda x: 3 * x[..., 0].abs(), torch.zeros(1, 1), edges)
    tensor([4.5000])
    """
    found, fractions = [], torch.linspace(0, 1, _KNOTS).to(rows)
    blank = torch.zeros_like(mean(rows[:1, None])[0, 0])
    for position, (low, high) in enumerate(edges.T):
        if not (high - low).isfinite() or high == low:
            found.append(blank)
            continue
        x = rows[:, None].repeat(1, _KNOTS, 1)
        x[..., position] = low + (high - low) * fractions
        slopes = mean(x).diff(dim=1) * (_KNOTS - 1) / (high - low)
        variance, line = torch.var_mean(slopes, 1, correction=0)
        found.append((variance + (_SHARE_OF_THE_LINE * line).square()).mean(0).sqrt())
    return _MARGIN * torch.stack(found)
