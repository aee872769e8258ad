"""A fit as ArviZ data, on ArviZ 0.23 and 1.x."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..runtime.isolation import isolated

if TYPE_CHECKING:
    from ..posterior.hyper import HyperPosterior


def to_arviz(posterior: "HyperPosterior") -> Any:
    """See `HyperPosterior.to_arviz`."""
    import arviz

    model = posterior.model
    with isolated(0), torch.no_grad():
        phis = [posterior.constrain(chain.draw(500)[0]) for chain in posterior.chains]
        chains = [phi | model.hypotheses.over(model.readable, phi) for phi in phis]
    groups = {"posterior": {n: np.stack([c[n].cpu().numpy() for c in chains]) for n in chains[0]}}
    return arviz.from_dict(**groups) if arviz.__version__ < "1" else arviz.from_dict(groups)
