"""The synthetic environments of Rothfuss et al. (2023) and of Flöge's essay (2023)."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtr, ndtri, softmax

from ..tasks import Episodes
from .environment import Environment

Draw = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Sinusoid(Environment):
    """y = s·x + a·sin(1.5(x − b)) + c + N(0, 0.1²) with x ~ U(−5, 5); 20 tasks of 5 points.

    Each task draws a ~ U(0.7, 1.3), b ~ N(0, 0.1²), c ~ N(5, 0.1²) and s ~ N(0.5, 0.2²).
    `cosine` puts cos in place of sin: a related environment, for studies of shift.

    >>> Sinusoid().tasks()
    Tasks(20 tasks of 5 points; x: 'x'; y: 'y')
    """

    cosine: bool = False

    def draw(self, rng: Generator, n: int, m: int, test: bool) -> Draw:
        a = rng.uniform(0.7, 1.3, (n, 1))
        b, c, s = rng.normal([0.0, 5.0, 0.5], [0.1, 0.1, 0.2], (n, 3)).T[..., None]
        x = rng.uniform(-5, 5, (n, m))
        return x[..., None], rng.normal(s * x + a * self._wave(x - b) + c, 0.1)

    def oracle(self, episodes: Episodes) -> np.ndarray:
        """The Bayes-optimal predictive mean, aligned with `episodes.query.y`.

        Given (a, b) the task is linear-Gaussian, so only those two are integrated on a grid.
        """
        a = np.linspace(0.7, 1.3, 241)[1::2, None]
        b = np.linspace(-0.6, 0.6, 241)
        means = []
        for context, query in zip(*episodes, strict=True):
            x, new = context.x.numpy()[:, 0], query.x.numpy()[:, 0]
            residual, waves = context.y.numpy() - 0.5 * x - 5, self._wave(x - b[:, None])
            precision = np.linalg.inv(_line_kernel(x, x) + 0.1**2 * np.eye(len(x)))
            weighted = waves @ precision
            fit = a * (weighted @ residual) - a**2 / 2 * (weighted * waves).sum(1)
            amplitudes = (a * softmax(fit - (b / 0.1) ** 2 / 2)).sum(0)  # E[a·1(b)] on the grid
            line = _line_kernel(new, x) @ precision @ (residual - amplitudes @ waves)
            means.append(0.5 * new + 5 + line + amplitudes @ self._wave(new - b[:, None]))
        return np.concatenate(means)

    def _wave(self, x: np.ndarray) -> np.ndarray:
        return np.cos(1.5 * x) if self.cosine else np.sin(1.5 * x)


@dataclass(frozen=True)
class Cauchy(Environment):
    """Two fixed bumps in the plane, plus a task's own smooth wiggle; 20 tasks of 20 points.

    y = 1 + 6/(π(1 + ‖x + 1‖²)) + 3/(π(1 + ‖x − 2‖²)) + g(x) + N(0, 0.05²), where
    g ~ GP(0, 0.04·exp(−‖x − x′‖²)) and each coordinate is N(0, 2.5²) truncated to [−7.5, 5].
    """

    m = 20

    def draw(self, rng: Generator, n: int, m: int, test: bool) -> Draw:
        x = 2.5 * ndtri(rng.uniform(ndtr(-3), ndtr(2), (n, m, 2)))
        return x, _bumps(x) + _noisy_wiggles(rng, x)

    def oracle(self, episodes: Episodes) -> np.ndarray:
        """The Bayes-optimal predictive mean, aligned with `episodes.query.y`."""
        means = []
        for context, query in zip(*episodes, strict=True):
            x, new = context.x.numpy(), query.x.numpy()
            weights = np.linalg.solve(_noisy_covariance(x), context.y.numpy() - _bumps(x))
            means.append(_bumps(new) + _wiggle_kernel(new, x) @ weights)
        return np.concatenate(means)


@dataclass(frozen=True)
class NoisySinusoids(Environment):
    """y = A·sin(x − φ) + 5 + N(0, 0.1²), A ~ U(−4, 4), φ ~ U(−2, 2); 200 tasks of 5 points.

    Training tasks have x ~ N(0, 1), and test tasks the wider x ~ U(−4, 4).
    """

    n = 200

    def draw(self, rng: Generator, n: int, m: int, test: bool) -> Draw:
        amplitude, phase = rng.uniform(-4, 4, (n, 1)), rng.uniform(-2, 2, (n, 1))
        x = rng.uniform(-4, 4, (n, m)) if test else rng.normal(0, 1, (n, m))
        return x[..., None], rng.normal(amplitude * np.sin(x - phase) + 5, 0.1)


@dataclass(frozen=True)
class Sinc(Environment):
    """y = sinc‖x‖ + 2·sinc‖x − μ‖ + g(x) + noise in the plane; 20 tasks of 20 points.

    sinc r = sin(r)/r, x ~ N(0, 2.5²I), μ ~ N(0, 3I) for each task; g and noise as in `Cauchy`.
    """

    m = 20

    def draw(self, rng: Generator, n: int, m: int, test: bool) -> Draw:
        center, x = rng.normal(0, np.sqrt(3), (n, 1, 2)), rng.normal(0, 2.5, (n, m, 2))
        fixed, own = (np.sinc(np.linalg.norm(r, axis=-1) / np.pi) for r in (x, x - center))
        return x, fixed + 2 * own + _noisy_wiggles(rng, x)


@dataclass(frozen=True)
class ShiftedSinusoids(Environment):
    """y = A·sin(x − φ) + 5 + (x − φ) + N(0, 0.1²) in training, but cos for sin in test tasks.

    A ~ U(−4, 4), φ ~ U(−2, 2), x ~ U(−4, 4); 20 tasks of 5 points.
    """

    def draw(self, rng: Generator, n: int, m: int, test: bool) -> Draw:
        amplitude, phase = rng.uniform(-4, 4, (n, 1)), rng.uniform(-2, 2, (n, 1))
        x, wave = rng.uniform(-4, 4, (n, m)), np.cos if test else np.sin
        return x[..., None], rng.normal(amplitude * wave(x - phase) + 5 + x - phase, 0.1)


@dataclass(frozen=True)
class Logistic(Environment):
    """y ~ Bernoulli(sigmoid(w·x)), w ~ N(10·1, 3²I), x ~ U(−1, 1)²; 64 tasks of 5 points."""

    n = 64
    classes = (0, 1)

    def draw(self, rng: Generator, n: int, m: int, test: bool) -> Draw:
        w, x = rng.normal(10, 3, (n, 1, 2)), rng.uniform(-1, 1, (n, m, 2))
        return x, rng.random((n, m)) < expit((w * x).sum(-1))


def _line_kernel(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    return 0.2**2 * np.outer(x, other) + 0.1**2


def _bumps(x: np.ndarray) -> np.ndarray:
    return 1 + (6 / (1 + ((x + 1) ** 2).sum(-1)) + 3 / (1 + ((x - 2) ** 2).sum(-1))) / np.pi


def _wiggle_kernel(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    return 0.04 * np.exp(-((x[..., :, None, :] - other[..., None, :, :]) ** 2).sum(-1))


def _noisy_covariance(x: np.ndarray) -> np.ndarray:
    return _wiggle_kernel(x, x) + 0.05**2 * np.eye(x.shape[-2])


def _noisy_wiggles(rng: Generator, x: np.ndarray) -> np.ndarray:
    n, m, _ = x.shape
    draws = rng.standard_normal((n, m, 1))
    step = max(1, 2**20 // m**2)  # tasks at a time, to bound the memory
    for i in range(0, n, step):
        chunk = slice(i, i + step)
        draws[chunk] = np.linalg.cholesky(_noisy_covariance(x[chunk])) @ draws[chunk]
    return draws[..., 0]
