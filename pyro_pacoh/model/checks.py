"""Errors in a user's code, reported as mistakes in a part of the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import ModelError, PacohError

NOT_DEFINITE = (
    "A covariance matrix is not positive definite. A kernel must be symmetric, and give no "
    "weighted sum of points a negative variance: build it from sums and products of valid kernels. "
    "If only rounding is to blame, add 1e-6 to the diagonal or fit with dtype=torch.float64."
)


@contextmanager
def blaming(culprit: str, advice: str = "") -> Iterator[None]:
    """Report an error in the user's code as a mistake in that part of the model."""
    try:
        yield
    except PacohError:
        raise
    except Exception as error:
        if "positive-definite" in str(error) and isinstance(error, torch.linalg.LinAlgError):
            raise ModelError(f"{culprit} failed. {NOT_DEFINITE}") from error
        raise ModelError(f"{culprit} failed: {type(error).__name__}: {error} {advice}") from error
