"""The ready models, and the means and kernels that they are made of."""

import sys

from .. import likelihoods, parts
from . import kernels, means

__all__ = ["kernels", "means"]

# Until the last importers of the old paths have moved.
for _module in (parts, likelihoods, likelihoods.tails, likelihoods.inflated):
    sys.modules[_module.__name__.replace(".", ".families.", 1)] = _module
