"""Where a formula's terms lie among its model's coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..families.terms import Term
from ..inference.target import Latents, Target, frame_of
from ..model.base import Model
from .empirical_bayes import Estimate, Groups
from .formulas import SITES, Formula

_LEAST_PRECISION = 0.01
_LEAST_FACTOR = 0.7  # at the start, in spreads of its hyper-prior

# Each coordinate's unconstrained value and its precision, under a name that like models share.
Start = Mapping[tuple[str, str, int], tuple[float, float]]


@dataclass(frozen=True, eq=False)
class Scales:
    """A formula, and its `model` within the range, bound to the data."""

    formula: Formula
    model: Model

    @cached_property
    def prior(self) -> Target:
        """The hyper-prior before any scale is learned."""
        return Target.of(self.model.hyper_prior, frame_of(self.model.hyper_prior), vectorize=True)

    @cached_property
    def sites(self) -> dict[str, slice]:
        """The coordinates of each."""
        return Latents(self.model.hyper_prior, self.prior.centre, self.prior.spread).places()

    @cached_property
    def groups(self) -> Groups:
        """Terms are of one kind if they are in one part, and made of like functions."""
        terms = np.full(self.prior.size, -1)
        learned = {key: place for key, place in self._places.items() if key[1].bases}
        for i, place in enumerate(learned.values()):
            terms[place] = i
        kinds = [f"{part} {_kind(term)}" for part, term in learned]
        # Tied values would draw the noise to zero, so only the mean's scales may grow.
        least = [_LEAST_PRECISION if part == "mean" else 1.0 for part, _ in learned]
        return Groups(terms, np.unique(kinds, return_inverse=True)[1].astype(int), np.array(least))

    def learned(self, precision: Tensor) -> Formula:
        """The formula in which each coordinate's hyper-prior has this many times the precision."""
        terms: dict[str, Any] = {}
        for (part, term), place in self._places.items():
            scale = term.scale * precision[place[0]].item() ** -0.5
            terms[part] = (*terms.get(part, ()), replace(term, scale=scale))
        return replace(self.formula, **terms)

    def named(self, found: Estimate) -> Start:
        """An estimate, as a start for other formulas."""
        z, precision = self.prior.unstandardise(found.mode)[0], found.precision
        return dict(zip(self._names, zip(z.tolist(), precision.tolist(), strict=True), strict=True))

    def start(self, known: Start) -> tuple[Tensor, Tensor]:
        """A mode and precisions, which are the hyper-prior's where nothing is `known`.

        The factor's constant keeps away from 0, where its square has no slope and it would stay.
        """
        centre, spread = self.prior.centre, self.prior.spread
        pairs = zip(self._names, centre[0].tolist(), strict=True)
        z, precision = torch.tensor(
            [known.get(n, (c, 1.0)) for n, c in pairs], dtype=centre.dtype
        ).T.to(centre)
        u = (z - centre) / spread
        for (part, term), place in self._places.items():
            if part == "factor" and not term.bases:
                u[:, place] = u[:, place].abs().clamp(min=_LEAST_FACTOR).copysign(u[:, place])
        return u, precision

    @cached_property
    def _names(self) -> list[tuple[str, str, int]]:
        names = [
            (site, "", i) for site, at in self.sites.items() for i in range(at.stop - at.start)
        ]
        places = dict(self._places)
        places |= self._split(
            "varying", "kernel.varying.amplitude", [1] * len(self.formula.varying)
        )
        for (part, term), place in places.items():
            for i, at in enumerate(place):
                names[at] = part, term.name, i
        return names

    @cached_property
    def _places(self) -> dict[tuple[str, Term], np.ndarray]:
        """The coordinates of each term's coefficients, for all of the latent functions."""
        places: dict[tuple[str, Term], np.ndarray] = {}
        for part, site in SITES.items():
            places |= self._split(part, site, [term.size for term in getattr(self.formula, part)])
        return places

    def _split(self, part: str, site: str, sizes: list[int]) -> dict[tuple[str, Term], np.ndarray]:
        if site not in self.sites:
            return {}
        own = np.r_[self.sites[site]].reshape(-1, sum(sizes))
        columns = np.split(own, np.cumsum(sizes)[:-1], axis=1)
        terms = getattr(self.formula, part)
        return {(part, term): each.ravel() for term, each in zip(terms, columns, strict=True)}


def _kind(term: Term) -> list[str]:
    return sorted(f"{type(basis).__name__} {getattr(basis, 'first', '')}" for basis in term.bases)
