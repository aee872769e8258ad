"""What a model knows of its training data, without the data themselves."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch

from ..tasks import Batch, Scaling, Schema, Tasks
from .capabilities import Capabilities
from .statistics import Statistics


@dataclass(frozen=True, eq=False)
class DataSpec:
    """The columns, the scaling and the number format in which a model sees tasks.

    `Model.inspect` fills in the statistics and the capabilities.
    """

    schema: Schema
    scaling: Scaling
    dtype: torch.dtype
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    statistics: Statistics = field(default_factory=Statistics)
    capabilities: Capabilities = field(default_factory=Capabilities)

    def __post_init__(self) -> None:
        object.__setattr__(self, "statistics", self.statistics.to(**self.like))

    def with_statistics(self, **values: Any) -> Self:
        """A copy that also knows these."""
        return replace(self, statistics=replace(self.statistics, **values))

    def with_capabilities(self, **values: Any) -> Self:
        """A copy that also knows these."""
        return replace(self, capabilities=replace(self.capabilities, **values))

    @property
    def like(self) -> dict[str, Any]:
        """Keyword arguments for new tensors, as in `torch.zeros(3, **data.like)`."""
        return {"dtype": self.dtype, "device": self.device}

    @cached_property
    def example(self) -> Batch:
        """One made-up task, for code that must run when there is none: by default a row of ones."""
        schema, given = self.schema, self.statistics.example_x
        x = torch.ones(1, 1, *schema.x_shape, **self.like) if given is None else given[None]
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
