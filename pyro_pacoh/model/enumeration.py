"""Tasks without a continuous latent, whose evidence is a sum over their discrete ones, if any."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.tracing import Sites
from ..tasks import Batch
from .predictive import Sampled
from .sampling import DRAWS_TO_PREDICT
from .solver import TaskModel


@dataclass(frozen=True, eq=False)
class Enumeration:
    """The closed form of such a model."""

    model: TaskModel

    def log_evidence(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor:
        """For one φ and B tasks."""
        return self._terms(phi, batch, power)[1].logsumexp(-1)

    def condition(self, phis: Sites, context: Batch, power: Tensor) -> Sampled:
        """For K priors along the first axis of `phis`."""
        model, capabilities = self.model, self.model.data.capabilities
        with torch.no_grad():
            z, log_weights = model.hypotheses.over(lambda p: self._terms(p, context, power), phis)
        if capabilities.site_per_point or capabilities.prior_reads_rows:  # each draws a forecast
            copies = max(1, DRAWS_TO_PREDICT // log_weights[:, 0].numel())
            z, log_weights = z.repeat(1, 1, copies, 1), log_weights.repeat(1, 1, copies)
        return Sampled(model, phis, context, log_weights.log_softmax(-1), z)

    def _terms(self, phi: Sites, batch: Batch, power: Tensor) -> tuple[Tensor, Tensor]:
        """Every hypothesis z, (B, C, D), and its unnormalised log posterior, (B, C)."""
        z = self.model.hypotheses.choices.expand(len(power), -1, -1)
        log_prior, log_likelihood = self.model.hypotheses.score(phi, z, batch)
        return z, log_prior + power[:, None] * log_likelihood
