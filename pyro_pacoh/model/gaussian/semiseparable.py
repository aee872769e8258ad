"""Covariances that a few numbers carry from the past to the future, factorised in linear time.

Markov processes and sums of features are of this kind (Foreman-Mackey et al., 2017). The Cholesky
factorisation goes through time a block of rows at a time, and is a Kalman filter on those blocks.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

_ROWS_IN_A_BLOCK = 48


class Generators(NamedTuple):
    """k(i, j) = Σ later[i] · earlier[j] · exp(−rates · (time[i] − time[j])), if i is not before j.

    Attributes:
        later, earlier: (..., m, rank).
        rates: those of the first terms. The others do not fade.
        time: (..., m), or None if the order of the rows does not matter.
        position: that of the input which `time` is, but for a shift; if it is one.
    """

    later: Tensor
    earlier: Tensor
    rates: Tensor
    time: Tensor | None = None
    position: int | None = None

    @classmethod
    def of_features(cls, features: Tensor) -> Self:
        """Those of ΦΦᵀ."""
        return cls(features, features, features.new_zeros(0))

    @classmethod
    def of_matern(cls, time: Tensor, rate: Tensor, is_smooth: bool) -> Self:
        """Those of exp(−r), or if it `is_smooth` of (1 + r) exp(−r), where r = rate · lag."""
        one, scaled = torch.ones_like(time * rate)[..., None], (time * rate)[..., None]
        if not is_smooth:
            return cls(one, one, rate.reshape(1), time)
        later, earlier = torch.cat([1 + scaled, one], -1), torch.cat([one, -scaled], -1)
        return cls(later, earlier, rate.reshape(1).expand(2), time)

    @classmethod
    def of_walk(cls, time: Tensor) -> Self:
        """Those of a Brownian motion that leaves 0 at time 0, in both directions."""
        one = torch.ones_like(time)
        later, earlier = torch.stack([one, (-time).relu()], -1), torch.stack([time.relu(), one], -1)
        return cls(later, earlier, time.new_zeros(0), time)

    @classmethod
    def of_sum(cls, terms: Sequence["Generators | None"]) -> Self | None:
        """None unless all terms have generators, and those that need a time have the same one."""
        known = [term for term in terms if term is not None]
        timed = [term for term in known if term.time is not None]
        time, position = (timed[0].time, timed[0].position) if timed else (None, None)
        is_one_input = position is not None and all(term.position == position for term in timed)
        if len(known) < len(terms) or not (is_one_input or all(t.time is time for t in timed)):
            return None
        shape = torch.broadcast_shapes(*(term.later.shape[:-1] for term in known))

        def joined(parts: list[Tensor]) -> Tensor:
            pairs = zip(parts, known, strict=True)
            split = [part.expand(*shape, -1).tensor_split([len(t.rates)], -1) for part, t in pairs]
            return torch.cat([fading for fading, _ in split] + [rest for _, rest in split], -1)

        later, earlier = joined([t.later for t in known]), joined([t.earlier for t in known])
        return cls(later, earlier, torch.cat([t.rates for t in known]), time, position)

    def scaled(self, amplitude: Tensor) -> Self:
        """Those of the function times an `amplitude`, which may differ between rows, (..., m)."""
        factor = amplitude[..., None]
        return self._replace(later=factor * self.later, earlier=factor * self.earlier)

    def whiten(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """L⁻¹ `columns` and ln |LLᵀ|, where LLᵀ = I + K. The result's rows are in time order."""
        time = torch.zeros_like(self.later[..., 0]) if self.time is None else self.time
        parts = time[..., None], self.later, self.earlier, columns
        shape = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
        order = time.expand(shape).argsort(-1)[..., None]
        time, later, earlier, right = (
            part.expand(*shape, -1).take_along_dim(order, -2).double() for part in parts
        )
        rank, rates = later.shape[-1], self.rates.double()
        all_rates = pad(rates, (0, rank - len(rates)))

        # What the rows up to the time `last` explain of the generators, and of the columns.
        last, whitened, diagonals = time[..., :1, :], [], []
        variance, mean = later.new_zeros(rank, rank), later.new_zeros(rank, right.shape[-1])
        blocks = (part.split(_ROWS_IN_A_BLOCK, -2) for part in (time, later, earlier, right))
        for now, u, v, own in zip(*blocks, strict=True):
            end = now[..., -1:, :]
            back, fading = u * (all_rates * (last - now)).exp(), (all_rates * (last - end)).exp()
            known = back @ variance
            root = torch.linalg.cholesky(_above_identity(now, u, v, rates) - known @ back.mT)
            news = [v * (all_rates * (now - end)).exp() - known * fading, own - back @ mean]
            solved = torch.linalg.solve_triangular(root, torch.cat(news, -1), upper=False)
            gain, innovation = solved.tensor_split([rank], -1)
            variance = fading.mT * variance * fading + gain.mT @ gain
            mean, last = fading.mT * mean + gain.mT @ innovation, end
            whitened.append(innovation)
            diagonals.append(root.diagonal(dim1=-2, dim2=-1))
        log_det = 2 * torch.cat(diagonals, -1).log().sum(-1)
        return torch.cat(whitened, -2).to(columns), log_det.to(columns)


def _above_identity(time: Tensor, later: Tensor, earlier: Tensor, rates: Tensor) -> Tensor:
    """I + K for some rows in time order."""
    count = len(rates)
    decay = (-rates * (time - time.mT).relu()[..., None]).exp()
    fading = (later[..., :, None, :count] * earlier[..., None, :, :count] * decay).sum(-1)
    lower = fading + later[..., count:] @ earlier[..., count:].mT
    identity = torch.eye(time.shape[-2], dtype=time.dtype, device=time.device)
    return lower.tril() + lower.tril(-1).mT + identity
