"""Laplace's approximation where the whole Hessian is too dear, as with thousands of levels.

The curvature is taken exactly in the span of the small sites' coordinates and of the ways in which
the large sites respond to them. Outside it, one figure serves all directions.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..runtime.isolation import seeded
from ..settings import check_choice
from .laplace import Gaussian, Laplace, balanced_noise
from .method import check_fixed_target
from .newton import DIFFERENCE, FIRST_WIDTH, LowRankRoot, Newton, Search, root_of_inverse
from .target import Latents, Target

MOST_SMALL = 200  # coordinates
_LEAST_STEPS_A_HESSIAN, _TOLERANCE = 20, 0.05


class LowRankGaussian(Gaussian):
    """One whose root is a `LowRankRoot`."""

    @classmethod
    def of(cls, parameters: Tensor) -> Self:
        mode, width, scale, factors = parameters.tensor_split([1, 2, 3])
        return cls(mode, LowRankRoot(scale[:, :1], *factors.tensor_split(2)), width[:, :1])

    @property
    def parameters(self) -> Tensor:
        ones, root = torch.ones_like(self.mode), self.root
        return torch.cat([self.mode, self.width * ones, root.scale * ones, root.left, root.right])

    @property
    def log_volume(self) -> Tensor:
        root, size = self.root, self.mode.shape[-1]
        within = torch.eye(len(root.left)).to(self.mode) + root.right @ root.left.mT / root.scale
        return size * (self.width * root.scale).log()[0] + within.slogdet().logabsdet


@dataclass(frozen=True)
class LowRankLaplace(Laplace):
    """`Laplace` at a cost that is linear in the size of some sites, such as pooled levels' effects.

    The other sites get their whole covariance, with the large ones integrated out. A large site's
    own spreads are right as far as its coordinates are of one width, as pooled levels' are.

    Args:
        sites: the large ones; by default all but the smallest, which have 200 entries together.
    """

    narrow: bool = False
    sites: tuple[str, ...] | None = None

    name = "low_rank_laplace"
    family: ClassVar[type[Gaussian]] = LowRankGaussian

    def __post_init__(self) -> None:
        if self.sites is not None:
            names = (self.sites,) if isinstance(self.sites, str) else tuple(self.sites)
            object.__setattr__(self, "sites", names)

    def bind(self, latents: Latents) -> Self:
        if latents.centre.dim() > 2:
            raise InputError('LowRankLaplace is for a fit. To adapt to a task, use "laplace".')
        places, small = latents.places(), list[int]()
        for name in self.sites or ():
            check_choice("A site in sites", name, places)
        for name, place in sorted(places.items(), key=lambda site: site[1].stop - site[1].start):
            fits = len(small) + place.stop - place.start <= MOST_SMALL
            if fits if self.sites is None else name not in self.sites:
                small += range(place.start, place.stop)
        return self._with(_small=tuple(small))

    def start(self, target: Target) -> Tensor:
        point = torch.zeros_like(target.centre)
        check_fixed_target(self, target, point, target.size)
        root = LowRankRoot(point.new_full((1, 1), FIRST_WIDTH), point[:0], point[:0])
        return LowRankGaussian(point, root).parameters

    def newton(self, target: Target) -> Newton:
        small = vars(self)["_small"]
        every = _LEAST_STEPS_A_HESSIAN + target.cost_of(2 * len(small))
        return _LowRankNewton(every=every, tolerance=_TOLERANCE, small=small)

    def representatives(self, parameters: Tensor, size: int, count: int) -> Tensor:
        """Opposite pairs of draws, whose covariance is exact where the root is not a multiple."""
        gaussian = LowRankGaussian.of(parameters)
        span = torch.linalg.qr(gaussian.root.left.mT).Q
        half = torch.randn((count + 1) // 2, size).to(parameters)
        noise = torch.stack([half, -half], 1).flatten(0, 1)[:count]
        if span.numel():
            noise = noise + (balanced_noise(count, span.shape[1], noise) - noise @ span) @ span.mT
        return gaussian.at(noise)


@dataclass(frozen=True)
class _LowRankNewton(Newton):
    small: tuple[int, ...] = ()

    def begin(self, target: Target, u: Tensor, root: Any = None) -> Search:
        """Far from the mode the large sites' responses are not worth their evaluations."""
        search = self.renewed(target, u, root, is_whole=False)
        return search._replace(gained=search.gained + 1)  # so that a whole one follows

    def renewed(self, target: Target, u: Tensor, root: Any, is_whole: bool = True) -> Search:
        rough, here = target.for_curvature(2 * len(self.small)), target.at(u)
        score = here.score if rough is target else rough.at(u).score

        def times_precision(vectors: Tensor) -> Tensor:
            if not len(vectors):
                return vectors
            lengths = DIFFERENCE * (vectors @ root.mT).norm(dim=-1, keepdim=True)
            return (score - rough.at(u + lengths * vectors).score) / lengths

        axes = u.new_zeros(len(self.small), target.size)
        axes[range(len(axes)), self.small] = 1
        products, is_large = times_precision(axes), axes.sum(0) == 0
        with seeded(0):  # a last direction, outside the span, has the curvature that is typical
            others = torch.cat([products if is_whole else products[:0], torch.randn_like(u)])
        responses = u.new_zeros(min(len(others), int(is_large.sum())), target.size)
        responses[:, is_large] = torch.linalg.qr(others[:, is_large].mT).Q.mT
        basis, products = (
            torch.cat([axes, responses]),
            torch.cat([products, times_precision(responses)]),
        )
        precision = (products @ basis.mT).cpu().double()
        precision = (precision + precision.mT) / 2
        within, scale = (root_of_inverse(each).to(u) for each in (precision, precision[-1:, -1:]))
        return self.at(here, LowRankRoot(scale, basis, within @ basis - scale * basis))
