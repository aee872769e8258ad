"""PAC-Bayesian bounds and certificates: as plain functions, and for a fitted posterior."""

from ..posterior.calibration import Calibration
from .betting import betting_bound
from .certificate import Certificate
from .fitted import adapted_bound, size_gap
from .kl import fresh_tasks_bound, kl_inverse, training_tasks_bound
from .losses import (
    Loss,
    clipped_log_loss,
    clipped_squared_error,
    error_beyond,
    interval_miss,
    log_loss,
    zero_one,
)
from .result import Bound
from .tails import Bounded, SubGamma, SubGaussian
from .theorems import (
    SizeGap,
    gibbs_bound,
    meta_bound,
    point_mass_objective,
    single_task_bound,
    subset_bound,
)

__all__ = [
    "Bound",
    "Bounded",
    "Calibration",
    "Certificate",
    "Loss",
    "SizeGap",
    "SubGamma",
    "SubGaussian",
    "adapted_bound",
    "betting_bound",
    "clipped_log_loss",
    "clipped_squared_error",
    "error_beyond",
    "fresh_tasks_bound",
    "gibbs_bound",
    "interval_miss",
    "kl_inverse",
    "log_loss",
    "meta_bound",
    "point_mass_objective",
    "single_task_bound",
    "size_gap",
    "subset_bound",
    "training_tasks_bound",
    "zero_one",
]
