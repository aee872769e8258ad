"""PAC-Bayesian bounds and certificates: as plain functions, and for a fitted posterior."""

import lazy_loader

# Lazy, since every fit uses `fingerprints` and few need the rest.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
