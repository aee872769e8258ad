"""`fit`: from a model and tasks to a hyper-posterior, in one process or in many."""

from .chains import Options, target_of
from .quality import warn_if_poor
from .refitting import refit
from .start import Choices, fit, resume

__all__ = ["Choices", "Options", "fit", "refit", "resume", "target_of", "warn_if_poor"]
