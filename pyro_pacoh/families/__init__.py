"""The ready models, and the means and kernels that they are made of."""

from . import kernels, means

__all__ = ["kernels", "means"]
