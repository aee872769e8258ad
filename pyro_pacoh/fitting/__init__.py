"""`fit`: from a model and tasks to a hyper-posterior, in one process or in many."""

from .chains import target_of
from .start import digest, fit, resume

__all__ = ["digest", "fit", "resume", "target_of"]
