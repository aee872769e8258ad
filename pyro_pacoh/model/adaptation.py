"""Until the last importers have moved."""

from .solver import TaskModel, gibbs_target, tempered

__all__ = ["TaskModel", "gibbs_target", "tempered"]
