"""How targets scatter about a function's value f: noise, counts, classes, amounts, proportions.

>>> import pyro_pacoh as pacoh
>>> counts = pacoh.Linear(Poisson())
>>> robust = pacoh.GP(likelihood=StudentT(warp=Skew()))
>>> spending = pacoh.BNN(likelihood=Hurdle(Gamma()))
"""

from .amounts import Beta, Gamma, LogNormal
from .base import Hypothesis as Hypothesis
from .base import Likelihood
from .base import Smooth as Smooth
from .classes import Bernoulli, Categorical
from .counts import Binomial, NegativeBinomial, Poisson
from .noise import Gaussian, StudentT
from .ordinal import Ordinal
from .warps import Log, Skew
from .zeros import Hurdle, ZeroInflated

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Gamma",
    "Gaussian",
    "Hurdle",
    "Hypothesis",
    "Likelihood",
    "Log",
    "LogNormal",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Skew",
    "StudentT",
    "ZeroInflated",
]
