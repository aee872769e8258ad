"""Until the last importers have moved."""

from ..likelihoods import *  # noqa: F403
