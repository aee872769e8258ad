"""Predictions from hypotheses that fix a function at the context only."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...runtime.tracing import RunAt, Sites
from ...tasks import Batch
from ..hypotheses import Hypotheses
from ..predictive import Mixture, Sampled
from .conditioned import Conditioned
from .observations import RunObservation
from .processes import jitter


class FunctionValues(Hypotheses):
    """Elsewhere the Gaussian prior fills f in."""

    def predict(self, adapted: Sampled, query: Batch) -> Mixture:
        model, context, program = self.model, adapted.context, self.model.gaussian
        layout = program.structure.layout

        def one(phi: Sites, z: Tensor, task: Batch) -> tuple[Tensor, Tensor]:
            run, observing = RunAt(z), RunObservation()
            drawn = run.call(model.prior, phi, task.x, task.covariates, **task.extras)
            observing.call(model.likelihood, drawn, task.x, None, **task.extras)
            f = observing.observation(task.y, False).f
            return f, 1 / run.values.get("precision", torch.ones_like(layout.total(f)))

        def one_prior(phi: Sites, z: Tensor) -> Any:
            f, s = self.over(partial(one, phi), z, context)
            variance = layout.outward(program.read(phi, context).functions.process.variance)
            mask = context.mask[..., None] if layout.latent_shape else context.mask
            return f.to(variance), mask / jitter(variance), s.to(variance)

        count = adapted.z.shape[2]
        phis = {name: value.repeat_interleave(count, 0) for name, value in adapted.phis.items()}
        z = adapted.z.transpose(1, 2).flatten(0, 1)
        known, log_weights = self.over(one_prior, phis, z), z.new_zeros(*z.shape[:2], 1)
        return Conditioned(model, phis, context, log_weights, program, *known).predict(query)
