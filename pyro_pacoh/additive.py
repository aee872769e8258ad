"""The parts of which `Auto` writes its members, for models of your own.

Inputs are named by their position among the encoded columns, and are standardised.

>>> import pyro_pacoh as pacoh
>>> terms = (Term("1", (), 1.0), Term("x", (Line(0),), 0.5))
>>> model = AdditiveGP(Additive(terms), Varying(terms) + Serial(0, start=-2.0), log_noise=None)
>>> model.mean
Additive(1 [1] + x [0.5])
"""

from .families.additive import Additive, Factor, Scaled, Serial, Varying
from .families.jumps import Jumps
from .families.scores import BoundedOrdinal
from .families.softplus import SoftplusNegativeBinomial
from .families.terms import (
    Basis,
    Curve,
    Exponential,
    Line,
    Months,
    Shocks,
    Term,
    Trend,
    Walk,
    Wave,
)
from .families.transformed import AdditiveGP, Logarithm, TransformedGP
from .families.unseen import Beyond, Future
from .objectives.forecast import Forecast

__all__ = [
    "Additive",
    "AdditiveGP",
    "Basis",
    "Beyond",
    "BoundedOrdinal",
    "Curve",
    "Exponential",
    "Factor",
    "Forecast",
    "Future",
    "Jumps",
    "Line",
    "Logarithm",
    "Months",
    "Scaled",
    "Serial",
    "Shocks",
    "SoftplusNegativeBinomial",
    "Term",
    "TransformedGP",
    "Trend",
    "Varying",
    "Walk",
    "Wave",
]
