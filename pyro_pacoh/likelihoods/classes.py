"""Classes that have no order."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..errors import InputError
from ..parts import Tree
from ..tasks import Schema, Tasks
from .base import Likelihood, Smooth


@dataclass(frozen=True)
class Bernoulli(Smooth):
    """Two classes, or zeros and ones, with the log odds f."""

    takes_classes = is_log_concave = True
    link = "the log odds that {target} is {last}"

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return dist.Bernoulli(logits=f)

    def check_targets(self, tasks: Tasks) -> None:
        if len(classes := tasks.schema.classes or ()) > 2:
            raise InputError(f"Bernoulli takes two classes, not {len(classes)}. Use Categorical().")
        self._refuse(tasks, (tasks.y != 0) & (tasks.y != 1), "only 0 and 1")

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        return 4 * y - 2, torch.full_like(y, 0.25)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """Several classes, with the probabilities softmax f."""

    takes_classes = True
    filler = 0.0
    link = "each class's log odds against {first}"

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        return dist.Categorical(logits=f)

    def latent_shape(self, schema: Schema) -> tuple[int, ...]:
        if not schema.classes:
            raise InputError(
                f"Categorical takes classes, but {schema.y_columns[0]!r} holds numbers. Make the "
                'column text, or give it the dtype "category".'
            )
        return (len(schema.classes),)
