"""Hypotheses as offsets from the prior, so that they move with it when φ changes."""

import torch
from torch import Tensor

from ..errors import ModelError
from ..model.base import Model
from ..runtime.batching import is_batching
from ..runtime.tracing import RunTypical, Sites
from ..tasks import Batch, Tasks


class Offsets:
    """Scores z = centre(φ) + spread(φ) · u on one batch, for offsets u of shape (B, L, D).

    A derivative in φ at fixed u is the same whether a model writes its prior as N(p, σ²) or as
    p + σ N(0, 1). What all hypotheses share, such as a network's lower layers, is computed once.
    """

    def __init__(self, model: Model, phi: Sites, batch: Batch) -> None:
        hypotheses = model.hypotheses
        self.batch, self._hypotheses = batch, hypotheses
        self.centre, self.spread = (part[:, None] for part in hypotheses.typical(phi, batch))
        self._score = hypotheses.differentiable_scorer(phi, batch)

    def of(self, z: Tensor) -> Tensor:
        """The offsets of the hypotheses z, held fixed."""
        return (z - self.centre.detach()) / self.spread.detach()

    def log_joint(self, u: Tensor, power: Tensor) -> Tensor:
        """The log prior of u plus the log likelihood to the `power`, (B, L)."""
        log_prior, log_likelihood = self._score(torch.addcmul(self.centre, self.spread, u))
        return log_prior + self.spread.log().sum(-1) + power[:, None] * log_likelihood

    def fit(self, u: Tensor) -> Tensor:
        """−L̂, the mean log likelihood, (B, L), as a descent sees it: at a constant spread."""
        spread = self.spread.detach() * self._hypotheses.descends
        _, log_likelihood = self._score(torch.addcmul(self.centre, spread, u))
        return log_likelihood / self.batch.sizes.clamp(min=1)[:, None]

    def slope(self, u: Tensor) -> Tensor:
        """The gradient of `fit` in u, itself differentiable in u and φ."""
        if is_batching():  # plain autograd is quicker, but does not run under vmap
            return torch.func.grad(lambda u: self.fit(u).sum())(u)
        with torch.enable_grad():
            u = u if u.requires_grad else u.detach().requires_grad_()
            value = self.fit(u).sum() + 0 * u.sum()  # there may be no points
            return torch.autograd.grad(value, u, create_graph=True)[0]


def check_has_weights(model: Model, tasks: Tasks, user: str) -> None:
    """Refuse a model whose hypothesis is its values at the points, and so cannot move to others."""
    task = model.data.batch(tasks, [0])
    phi = RunTypical().call(model.hyper_prior)
    twice = task.joined(task)
    sizes = {model.hypotheses.typical(phi, batch)[0].shape for batch in (task, twice)}
    if len(sizes) > 1 and (tasks.schema.pooled or tasks.schema.keep_missing):
        raise ModelError(
            f"{user} adapts a task's weights, but with pooled= or keep_missing= this model has "
            'unknowns for each row. Leave that option out, or use objective="pacoh".'
        )
    if len(sizes) > 1:
        raise ModelError(
            f"{user} adapts a task's weights, and a {type(model).__name__} has none if its latents "
            "are a function's values at the points. Fit it by the default objective, or use a "
            "model with weights, such as BNN() or Linear(). A GP() has the closed form that "
            'objective="pacmaml" needs only under Gaussian noise with no censored rows.'
        )
