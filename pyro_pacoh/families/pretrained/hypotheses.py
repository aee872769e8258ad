"""The task level of an `EncodedClassifier` in plain tensor arithmetic.

z is the weights of any encoder layers that adapt, and then the head.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy

from ...model.hypotheses import Hypotheses
from ...model.predictive import Mixture, Sampled, Statistic
from ...model.program import Program
from ...runtime.tracing import Sites
from ...tasks import Batch

Scorer = Callable[[Tensor], tuple[Tensor, Tensor]]


class ClassifierProgram(Program, Protocol):
    """The parts of an `EncodedClassifier` that its hypotheses use. It documents them."""

    @property
    def layer_size(self) -> int: ...

    @property
    def head_shape(self) -> tuple[int, int]: ...

    def layer_prior(self, phi: Sites) -> tuple[Tensor, float]: ...

    def features(self, phi: Sites, layers: Tensor | None, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ClassifierHypotheses(Hypotheses):
    """If only the head adapts, its features are computed once for all hypotheses and steps."""

    model: ClassifierProgram

    @property
    def can_vectorize(self) -> bool:
        """Layers that adapt run for one task at a time, so that they can skip its padding."""
        return not self.model.layer_size

    @property
    def is_head(self) -> bool:
        """Whether nothing else adapts."""
        return not self.model.layer_size

    def size(self) -> int:
        return self.model.layer_size + math.prod(self.model.head_shape)

    def typical(self, phi: Sites, batch: Batch) -> tuple[Tensor, Tensor]:
        loc, scale = self.model.layer_prior(phi)
        head = loc.new_zeros(math.prod(self.model.head_shape))
        centre, spread = torch.cat([loc, head]), torch.cat([torch.full_like(loc, scale), head + 1])
        return centre.expand(len(batch.x), -1), spread.expand(len(batch.x), -1)

    def score(self, phi: Sites, z: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._score(phi, z, self._prepared(phi, batch), batch)

    def differentiable_scorer(self, phi: Sites, batch: Batch) -> Scorer:
        prepared = self._prepared(phi, batch)
        return lambda z: self._score(phi, z, prepared, batch)

    def scorer(self, phis: Sites, batch: Batch) -> Scorer:
        with torch.no_grad():
            prepared = self.over(lambda phi: self._prepared(phi, batch), phis)
        return lambda z: self.over(partial(self._score, batch=batch), phis, z, prepared)

    def predict(self, adapted: Sampled, query: Batch) -> Mixture:
        def one_prior(phi: Sites, z: Tensor) -> Tensor:
            return self._logits(phi, *self._parts(z), self._prepared(phi, query))

        return _Logits(self.over(one_prior, adapted.phis, adapted.z).transpose(1, 2).flatten(0, 1))

    def head_mode(self, phi: Sites, batch: Batch, power: Tensor) -> Tensor:
        """z, (B, 1, D), with the layers at their mean, and the head that is then most probable."""
        layers, found = self.model.layer_prior(phi)[0], []
        for x, y, mask, own in zip(batch.x, batch.y, batch.mask, power, strict=True):
            features = self.model.features(phi, layers, x[mask])
            head = _softmax_regression(features, y[mask].long(), self.model.head_shape, own)
            found.append(torch.cat([layers, head.flatten().to(layers)]))
        return torch.stack(found)[:, None]

    def head_design(self, phi: Sites, batch: Batch) -> Tensor:
        """What each class's weights multiply, (B, classes, M, F), with the layers at their mean."""
        layers = self.model.layer_prior(phi)[0]
        features = self.model.features(phi, layers, batch.x.flatten(0, 1))
        return features.unflatten(0, (len(batch.x), 1, -1)).expand(
            -1, self.model.head_shape[0], -1, -1
        )

    def _prepared(self, phi: Sites, batch: Batch) -> Tensor:
        """What no hypothesis changes: the head's features, or the inputs of the upper layers."""
        return batch.x if self.model.layer_size else self.model.features(phi, None, batch.x)

    def _parts(self, z: Tensor) -> tuple[Tensor, Tensor]:
        layers, head = z.split([self.model.layer_size, math.prod(self.model.head_shape)], -1)
        return layers, head.unflatten(-1, self.model.head_shape)

    def _logits(self, phi: Sites, layers: Tensor, head: Tensor, prepared: Tensor) -> Tensor:
        """(B, L, M, classes)."""
        if not self.model.layer_size:
            return prepared[:, None] @ head.mT
        features = [
            torch.stack([self.model.features(phi, row, x) for row in rows.unbind()])
            for rows, x in zip(layers.unbind(), prepared, strict=True)
        ]
        return torch.stack(features) @ head.mT

    def _score(
        self, phi: Sites, z: Tensor, prepared: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        (layers, head), (loc, scale) = self._parts(z), self.model.layer_prior(phi)
        squares = head.square().sum((-2, -1))
        if len(loc):
            squares = squares + (layers - loc).square().sum(-1) / scale**2
        log_prior = -(squares + self.size() * math.log(2 * math.pi)) / 2
        terms = self._logits(phi, layers, head, prepared).log_softmax(-1)
        chosen = batch.y.where(batch.mask, 0).long()[:, None, :, None]
        terms = terms.take_along_dim(chosen, -1)[..., 0].where(batch.mask[:, None], 0)
        return log_prior - len(loc) * math.log(scale), terms.sum(-1)


def _softmax_regression(x: Tensor, y: Tensor, shape: tuple[int, int], power: Tensor) -> Tensor:
    """The mode of the weights under N(0, 1), with the likelihood to the `power`."""
    x = x.double()
    head = x.new_zeros(shape, requires_grad=True)
    search = torch.optim.LBFGS([head], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        value = power * cross_entropy(x @ head.T, y, reduction="sum") + head.square().sum() / 2
        value.backward()
        return value

    search.step(loss)
    return head.detach()


@dataclass(frozen=True)
class _Logits(Mixture):
    logits: Tensor  # (K·L, B, Q, classes)

    def apply(self, statistic: Statistic, y: Tensor | None = None) -> Tensor:
        return statistic(Categorical(logits=self.logits), y)

    def draw(self, components: Tensor) -> Tensor:
        chosen = self.logits[components, torch.arange(components.shape[1])]
        return Categorical(logits=chosen).sample().to(chosen)
