"""Many small data sets: how they are read, encoded, stored, split, scaled and batched."""

import lazy_loader

# Lazy, so that a table can be read, and refused, before torch has loaded.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
