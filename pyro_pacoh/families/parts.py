"""Until the last importers have moved."""

from ..parts import Tree

__all__ = ["Tree"]
