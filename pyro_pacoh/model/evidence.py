"""Until the last importers have moved."""

from .sampling import LEAST_SAMPLE_SIZE
from .solver import TaskSolver as Evidence
from .solver import closed_form_of

__all__ = ["LEAST_SAMPLE_SIZE", "Evidence", "closed_form_of"]
