"""A base learner whose loss and KL divergence can be computed for every model.

It draws L hypotheses from the prior and picks one, with a probability in proportion to a weight.
With Gibbs weights it tends to the Gibbs posterior as L grows. Its draws are independent between
tasks, so they count as part of a task's random sample: a bound on it holds exactly at any L, with
the uniform distribution over the draws as the prior, and has no Monte Carlo error.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import entr, softmax
from torch import Tensor

from ..errors import ModelError
from ..model.base import Model
from ..model.predictive import Sampled
from ..posterior.mixture import BatchMixture, Components
from ..posterior.prediction import Prediction
from ..runtime.tracing import Sites
from ..settings import check_choice, check_count
from ..tasks import Batch, Tasks, group_by_size
from .losses import Loss, guessing_loss, point_losses

# Points times hypotheses in one batched call, and numbers in the hypotheses themselves.
_POINTS_AT_ONCE = 2**17
_NUMBERS_AT_ONCE = 2**23
_HYPOTHESES_TO_JUDGE = 32


class Scored(NamedTuple):
    """For each of n tasks and L hypotheses, (n, L): how it does on the context and on the rest."""

    log_likelihood: np.ndarray
    context_loss: np.ndarray
    loss: np.ndarray


@dataclass(frozen=True)
class Resampler:
    """Weighs draws by their likelihood to the `power`, or by exp(−β L̂) if `learner` is "loss"."""

    model: Model
    loss: Loss
    limits: tuple[float, float]
    learner: str
    power: float
    samples: int

    def __post_init__(self) -> None:
        check_choice("learner", self.learner, ("likelihood", "loss"))
        check_count("samples", self.samples)
        if self.model.data.capabilities.predicts_after_context:
            raise ModelError(
                "This model's points depend on one another, or its prior on a task's inputs. The "
                "bounds need a fixed prior and a loss for each point, so they do not hold for it."
            )

    def score(self, phi: Sites, tasks: Tasks, *spans: tuple[int | None, int]) -> list[Scored]:
        """Draw hypotheses for each task, and score the same draws for each of the `spans`.

        A span (c, s) learns from a task's first c points, or all, and is scored from point s on.
        """
        results = np.zeros((len(spans), 3, len(tasks), self.samples))
        hypotheses = self.model.hypotheses
        limit = min(
            _POINTS_AT_ONCE, _NUMBERS_AT_ONCE // max(hypotheses.size(), int(tasks.sizes.max()))
        )
        for group in group_by_size(tasks.sizes, pad=False, max_points=limit // self.samples):
            batch = self.model.data.batch(tasks, group)
            z = hypotheses.draw(phi, batch, self.samples)
            losses = self._losses(phi, z, tasks[np.repeat(group, self.samples)])
            for result, (context_size, start) in zip(results, spans, strict=True):
                if self.learner == "likelihood":
                    result[0, group] = self._log_likelihood(phi, z, batch, context_size)
                result[1, group] = losses[..., :context_size].mean(-1)
                result[2, group] = losses[..., start:].mean(-1)
        return [Scored(*result) for result in results]

    def terms(self, scored: Scored, beta: float) -> tuple[np.ndarray, np.ndarray]:
        """Each task's expected loss and KL divergence from the prior, each of shape (n,)."""
        by_loss = self.learner == "loss"
        logits = -beta * scored.context_loss if by_loss else self.power * scored.log_likelihood
        # If the likelihood rules out every draw, they stay equally likely.
        weights = softmax(np.nan_to_num(logits, nan=-1e300, neginf=-1e300), -1)
        kl = np.maximum(math.log(self.samples) - entr(weights).sum(-1), 0.0)
        return (weights * scored.loss).sum(-1), kl

    def guessing_loss(self, phi: Sites, tasks: Tasks) -> float:
        """See `losses.guessing_loss`. It is judged on a few hypotheses for the largest task."""
        largest, count = [int(tasks.sizes.argmax())], min(self.samples, _HYPOTHESES_TO_JUDGE)
        z = self.model.hypotheses.draw(phi, self.model.data.batch(tasks, np.array(largest)), count)
        copies = tasks[largest * count]
        return guessing_loss(self.loss, self._predict(phi, z, copies), copies)

    def _losses(self, phi: Sites, z: Tensor, copies: Tasks) -> np.ndarray:
        """The loss of each hypothesis at each point, (B, L, m), by giving each a task's copy."""
        losses = point_losses(self.loss, self._predict(phi, z, copies), copies, self.limits)
        return losses.mean(-1).reshape(*z.shape[:2], -1)

    def _predict(self, phi: Sites, z: Tensor, copies: Tasks) -> Prediction:
        data = self.model.data
        batch, certain = data.batch(copies), z.new_zeros(1, len(copies))
        phis = {name: value[None] for name, value in phi.items()}
        alone = Sampled(self.model, phis, batch, certain[..., None], z.flatten(0, 1)[None, :, None])
        member = Components(alone.predict(batch), data, certain[None].cpu().double())
        mixture = BatchMixture([member], batch.mask.cpu(), np.arange(len(copies.x)))
        return Prediction([mixture], data, len(copies.x))

    def _log_likelihood(self, phi: Sites, z: Tensor, batch: Batch, size: int | None) -> np.ndarray:
        hypotheses = self.model.hypotheses
        if size is not None and hypotheses.can_pad:  # z may have an entry for every point
            batch = batch._replace(
                mask=batch.mask
                & (torch.arange(batch.mask.shape[1], device=batch.mask.device) < size)
            )
        elif size is not None:
            batch = batch.take(points=slice(size))
        return hypotheses.score(phi, z, batch)[1].cpu().numpy()
