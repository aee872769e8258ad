"""Until the exports have moved."""

from ..model.blocks import Blocks
from ..model.gaussian.variational import Variational

__all__ = ["Blocks", "Variational"]
