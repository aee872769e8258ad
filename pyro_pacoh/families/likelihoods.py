"""Until the last importers have moved."""

from ..likelihoods import Binomial

__all__ = ["Binomial"]
