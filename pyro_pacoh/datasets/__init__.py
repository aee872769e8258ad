"""Synthetic environments, and readers of the public data sets that the papers use."""

from .characters import omniglot
from .environment import Environment
from .grouped import GROUPED_TABLES, grouped_table
from .public import Benchmark, berkeley, physionet
from .synthetic import Cauchy, Logistic, NoisySinusoids, ShiftedSinusoids, Sinc, Sinusoid

__all__ = [
    "GROUPED_TABLES",
    "Benchmark",
    "Cauchy",
    "Environment",
    "Logistic",
    "NoisySinusoids",
    "ShiftedSinusoids",
    "Sinc",
    "Sinusoid",
    "berkeley",
    "grouped_table",
    "omniglot",
    "physionet",
]
