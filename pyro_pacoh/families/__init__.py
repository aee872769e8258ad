"""The ready models, and the means, kernels and likelihoods that they are made of."""

from . import kernels, likelihoods, means

__all__ = ["kernels", "likelihoods", "means"]
