"""How far draws are from a density of which only the gradient, the score s, is known."""

import numpy as np


def spread_ratio(z: np.ndarray, score: np.ndarray) -> float:
    """The draws' spread as a share of the density's own, in the median coordinate.

    Under any density E[−(z − mean)·s] = 1. For a Gaussian it is the ratio of the variances.
    """
    products = -((z - z.mean(0)) * score).sum(0) / (len(z) - 1)
    return float(np.sqrt(max(0.0, np.median(products))))


def stein_kernel(z: np.ndarray, score: np.ndarray, bandwidth: float) -> np.ndarray:
    """The Stein kernel of k = (1 + d²/bandwidth)^(−1/2) at all pairs of draws, (S, S).

    Its mean over pairs is the squared kernel Stein discrepancy (Gorham and Mackey 2017).
    """
    inner, cross = z @ z.T, score @ z.T
    squares = (np.diag(inner)[:, None] + np.diag(inner) - 2 * inner).clip(min=0)
    along = np.diag(cross)[:, None] + np.diag(cross) - cross - cross.T  # (s − s′)·(z − z′)
    q = 1 + squares / bandwidth
    return (
        score @ score.T * q**-0.5
        + (along + z.shape[1]) / bandwidth * q**-1.5
        - 3 * squares / bandwidth**2 * q**-2.5
    )


def relative_discrepancy(z: np.ndarray, score: np.ndarray) -> float:
    """The squared discrepancy over its largest value: 0 for exact draws, 1 for a single point.

    The coordinates are standardised first, so the result has no units.
    """
    spread = z.std(0, ddof=1)
    spread = np.where(spread > 0, spread, 1.0)
    kernel = stein_kernel((z - z.mean(0)) / spread, score * spread, 2.0 * z.shape[1])
    pairs = (kernel.sum() - kernel.trace()) / (len(z) * (len(z) - 1))
    return float(max(0.0, pairs / np.diag(kernel).mean()))
