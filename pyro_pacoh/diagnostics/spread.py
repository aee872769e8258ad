"""Whether the spread of a fit's draws can be read as its uncertainty."""

from contextlib import suppress

from ..families.bnn import BNN
from ..families.gp import GP
from ..families.linear import Linear
from ..posterior.fit import Fit
from ..posterior.posterior import Posterior
from .checks.examination import CannotCheckError, Examination
from .checks.inference import LEAST_SPREAD, has_spread
from .checks.stein import spread_ratio

_MOST_TO_MEASURE = 10_000  # unknowns


def spread_caveat(posterior: Fit) -> str | None:
    """What to say beside the draws, if `diagnose` would find them far too narrow."""
    exam = Examination(Posterior.of(posterior), None, False, 0)
    if not has_spread(exam) or posterior.method.stops_itself:  # its spread is the curvature's
        return None
    ratio = None
    if exam.size <= _MOST_TO_MEASURE:
        with suppress(CannotCheckError):
            ratio = spread_ratio(*exam.scored_draws)
    if ratio is None and exam.is_large:
        seen = f"With {exam.size:,} unknowns, the spread of these draws is usually far too small"
    elif ratio is not None and ratio < LEAST_SPREAD:
        share = f"about {ratio:.0%}" if ratio >= 0.01 else "under 1%"
        seen = f"The spread of these draws is {share} of what the hyper-posterior calls for"
    else:
        return None
    is_ready = isinstance(posterior.model.family, BNN | GP | Linear)
    cure = "For honest intervals use effects()" if is_ready else 'Try more steps, or method="nuts"'
    return f"{seen}, so it understates the uncertainty. {cure}."
