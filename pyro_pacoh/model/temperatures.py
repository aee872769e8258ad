"""The inverse temperatures λ and β, and all that follows from them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..settings import Settings, check_choice, check_positive


@dataclass(frozen=True)
class Temperatures(Settings):
    """How much the data count: β within a task, and λ across tasks.

    Attributes:
        lam: λ. At infinity every task has weight 1, which is hierarchical Bayes.
        beta: β, or None for each task's own size, which leaves the likelihood as it is.
        tasks: n, the number of training tasks.
        mean_size: the harmonic mean of their sizes.

    >>> Temperatures.of([4, 9], lam="n").weights(torch.tensor([4.0, 9.0]))
    tensor([0.2000, 0.1000])
    """

    lam: float
    beta: float | None
    tasks: int
    mean_size: float

    def __post_init__(self) -> None:
        check_positive("lam", self.lam, infinite=True)
        if self.beta is not None:
            check_positive("beta", self.beta)

    @classmethod
    def of(cls, sizes: np.ndarray, lam: float | str, beta: float | None = None) -> "Temperatures":
        """The temperatures for tasks of these sizes. λ may be "n" or "sqrt(n)"."""
        count = len(sizes)
        if isinstance(lam, str):
            named = {"n": float(count), "sqrt(n)": math.sqrt(count), "inf": math.inf}
            check_choice("lam, if it is not a number,", lam, named)
            lam = named[lam]
        return cls(lam, beta, count, float(1 / np.mean(1 / np.asarray(sizes))))

    def betas(self, sizes: Tensor) -> Tensor:
        """β_i for tasks of these sizes."""
        return sizes if self.beta is None else torch.full_like(sizes, self.beta)

    def powers(self, sizes: Tensor) -> Tensor:
        """t_i = β_i/m_i, the power of task i's likelihood."""
        return self.betas(sizes) / sizes

    def weights(self, sizes: Tensor) -> Tensor:
        """w_i = λ/(nβ_i + λ), the weight of task i's log evidence."""
        return 1 / (1 + self.tasks * self.betas(sizes) / self.lam)

    @property
    def power(self) -> float:
        """The likelihood's power on a new task: the mean of the training tasks' powers."""
        return 1.0 if self.beta is None else self.beta / self.mean_size

    def __str__(self) -> str:
        lam = "∞" if math.isinf(self.lam) else f"{self.lam:g}"
        return f"λ = {lam}, β = {'task size' if self.beta is None else format(self.beta, 'g')}"
