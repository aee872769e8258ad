"""What a model knows of its training data, without the data themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..tasks import Batch, Scaling, Schema, Tasks
from .capabilities import Capabilities


@dataclass(frozen=True, eq=False)
class DataSpec:
    """The columns, the scaling and the number format in which a model sees tasks.

    Attributes:
        facts: what `Model.inspect` found. Plain values and tensors, saved with the prior.
    """

    schema: Schema
    scaling: Scaling
    dtype: torch.dtype
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    facts: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def capabilities(self) -> Capabilities:
        """What the model's code allows."""
        return Capabilities.from_facts(self.facts)

    @property
    def like(self) -> dict[str, Any]:
        """Keyword arguments for new tensors, as in `torch.zeros(3, **data.like)`."""
        return {"dtype": self.dtype, "device": self.device}

    @cached_property
    def example(self) -> Batch:
        """One made-up task, for code that must run when there is none: by default a row of ones."""
        schema = self.schema
        x = self.facts.get("example_x", torch.ones(1, *schema.x_shape)).to(**self.like)[None]
        extras = {}
        if schema.options:
            rows = torch.ones(x.shape[1:], dtype=torch.float64)
            extras = self.batch(Tasks.at(rows, schema, torch.ones(schema.n_covariates))).extras
            if "levels" in extras:
                extras["levels"] = torch.zeros_like(extras["levels"])
        y = torch.ones(*x.shape[:2], *schema.y_shape, **self.like)
        mask = torch.ones(x.shape[:2], dtype=torch.bool, device=self.device)
        return Batch(x, y, mask, torch.ones(1, schema.n_covariates, **self.like), extras)

    def batch(self, tasks: Tasks, indices: Any = None) -> Batch:
        """Tasks that follow `schema`, padded and in the model's units."""
        return self.scaling.apply(tasks.batch(indices)).to(self.dtype, self.device)
