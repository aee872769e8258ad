"""The density that a method approximates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..errors import warn
from ..runtime.batching import over_rows
from ..runtime.tracing import PyroModel, RunAt, RunTypical

# Points of data, counted once for each u: the most in one call, and what a call's Python is worth.
_POINTS_AT_ONCE, _POINTS_FOR_A_CALL = 2**16, 6000
_POINTS_FOR_A_HESSIAN = 4_000_000


class Points(NamedTuple):
    """Positions u and their scores, (..., D), and their log densities, (..., 1)."""

    u: Tensor
    score: Tensor
    value: Tensor

    @classmethod
    def finite(cls, u: Tensor, value: Tensor, score: Tensor) -> "Points":
        """A point where the model breaks down has no density."""
        value, score = value[..., None].to(u), score.to(u)
        is_finite = (value + score.sum(-1, keepdim=True)).isfinite()
        return cls(u, score.where(is_finite, 0), value.where(is_finite, -torch.inf))

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Points":
        """The inverse of `packed`."""
        return cls(*packed.split(packed.shape[-1] // 2, -1))

    @property
    def packed(self) -> Tensor:
        """All in one tensor, (..., 2D + 1)."""
        return torch.cat(self, -1)


@dataclass(frozen=True)
class Target:
    """An unnormalised density over unconstrained vectors, or a batch of independent ones.

    Methods work on u, where z = centre + spread · u, so that one learning rate suits sites of any
    units. A tensor of P points has shape (*batch, P, D).

    Attributes:
        log_joint: maps z of shape (*batch, P, D) to log densities of shape (*batch, P).
        centre, spread: those of the model's prior, of shape (*batch, 1, D).
        jitter: how far from the centre a search starts, in units of the spread.
        vectorize: whether the model behind it runs under `vmap`.
        points: about how many points of data one evaluation reads.
        on_a_sample: gives `log_joint` as estimated from about so many fixed points, if it can be.
    """

    log_joint: Callable[[Tensor], Tensor]
    centre: Tensor
    spread: Tensor
    jitter: float = 0.1
    vectorize: bool = True
    points: int = 500
    on_a_sample: Callable[[int], Callable[[Tensor], Tensor] | None] | None = None

    @classmethod
    def of(
        cls,
        model: PyroModel,
        frame: tuple[Tensor, Tensor] | None = None,
        jitter: float = 0.1,
        vectorize: bool | None = None,
    ) -> "Target":
        """The posterior of a Pyro model.

        `frame` is the centre and spread, by default those of the model's prior. With
        `vectorize=None`, `vmap` is tried before a loop.
        """
        centre, spread = frame or frame_of(model)
        sizes: list[int] = []

        def log_joint(z: Tensor) -> Tensor:
            run = RunAt(z, sizes)
            run.call(model)
            sizes[:] = run.sizes
            return run.log_joint()

        if vectorize is None:
            vectorize = can_vectorize(lambda: over_rows(log_joint, centre.expand(2, -1)))
        batched = partial(over_rows, log_joint, vectorize=vectorize)
        return cls(batched, centre, spread, jitter, vectorize)

    @property
    def size(self) -> int:
        """D, the number of coordinates."""
        return self.centre.shape[-1]

    def unstandardise(self, u: Tensor) -> Tensor:
        """The z of a standardised u."""
        return torch.addcmul(self.centre, self.spread, u)

    def log_density(self, u: Tensor) -> Tensor:
        """The log density at u, up to a constant."""
        return self.log_joint(self.unstandardise(u))

    def score(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The log density at u and its gradient, both detached."""
        with torch.enable_grad():
            u = u.detach().requires_grad_()
            value = self.log_density(u)
            (gradient,) = torch.autograd.grad(value.sum(), u)
        return value.detach(), gradient

    def at(self, u: Tensor) -> Points:
        """`score` at any number of rows, also where the model breaks down."""

        def packed(rows: Tensor) -> Tensor:
            return Points.finite(rows, *self.score(rows)).packed

        nothing = Points(u, torch.zeros_like(u), torch.full_like(u[..., :1], -torch.inf))
        return Points.unpacked(self._in_parts(packed, u, nothing.packed))

    def log_densities(self, u: Tensor) -> Tensor:
        """`log_density` at many rows, without a graph. It is −∞ where the model breaks down."""
        nothing = torch.full_like(u[..., :1], -torch.inf)
        with torch.no_grad():
            values = self._in_parts(lambda rows: self.log_density(rows)[..., None], u, nothing)
        return values[..., 0].to(u).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _in_parts(self, function: Callable[[Tensor], Tensor], u: Tensor, failed: Tensor) -> Tensor:
        """Halve the rows until they fit in memory, or one that has no Cholesky factor is alone."""
        count = u.shape[-2]
        if count == 1 or count * self.points <= _POINTS_AT_ONCE:
            try:
                return function(u)
            except torch.linalg.LinAlgError:
                if count == 1:
                    return failed
        halves = zip(u.chunk(2, -2), failed.chunk(2, -2), strict=True)
        return torch.cat([self._in_parts(function, *half) for half in halves], -2)

    def cost_of(self, count: int) -> int:
        """About how many evaluations of one row take the time of one of `count` more."""
        share = self.points / (self.points + _POINTS_FOR_A_CALL) if self.vectorize else 1
        return 1 + int(count * share)

    def for_curvature(self, count: int) -> "Target":
        """Itself, or if `count` evaluations would take long, an estimate fit for a Hessian."""
        points = _POINTS_FOR_A_HESSIAN // max(1, count)
        log_joint = self.on_a_sample and points < self.points and self.on_a_sample(points)
        return replace(self, log_joint=log_joint, points=points) if log_joint else self

    def is_noisy(self) -> bool:
        """Whether the density differs from call to call."""
        once, again = (self.score(torch.zeros_like(self.centre))[0] for _ in range(2))
        return not torch.allclose(once, again, equal_nan=True)

    def start(self, count: int) -> Tensor:
        """Starting points. A batch shares them, so no result depends on its neighbours."""
        noise = torch.randn(count, self.size, dtype=self.centre.dtype, device=self.centre.device)
        return self.jitter * noise.expand(*self.centre.shape[:-2], -1, -1)


class Latents(NamedTuple):
    """The named sites behind a target's coordinates.

    Attributes:
        model: has the latent sites, and takes one row of `known` by keyword.
        known: what tells the targets of a batch apart. Its tensors begin with the batch's axes.
    """

    model: Callable[..., Any]
    centre: Tensor
    spread: Tensor
    known: dict[str, Any] = {}  # noqa: RUF012
    vectorize: bool = True

    @property
    def first(self) -> dict[str, Any]:
        """What is known of the first target."""
        return tree_map(lambda rows: rows[(0,) * (self.centre.dim() - 2)], self.known)

    def places(self) -> dict[str, slice]:
        """Each site's coordinates."""
        run = RunAt(self.centre.flatten(0, -2)[0])
        run.call(self.model, **self.first)
        ends = accumulate(run.sizes, initial=0)
        return {name: slice(*pair) for name, pair in zip(run.latent, pairwise(ends), strict=True)}


def frame_of(model: PyroModel) -> tuple[Tensor, Tensor]:
    """The centre and the spread of a model's latent sites, each of shape (1, D)."""
    run = RunTypical()
    run.call(model)
    centre, spread = run.centre_and_spread()
    return centre.detach()[None], spread.detach()[None]


def can_vectorize(trial: Callable[[], object], what: str = "model") -> bool:
    """Try a batched run of code that is known to run unbatched, and say so if it fails."""
    try:
        trial()
    except (RuntimeError, ValueError, TypeError) as error:
        warn(
            f"The {what} cannot be batched, so it runs in a loop, which is far slower. The usual "
            "causes are an `if` on a tensor (use torch.where), .item() and NumPy calls. "
            f"torch said: {str(error).splitlines()[0]}"
        )
        return False
    return True
