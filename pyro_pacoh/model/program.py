"""The least that the code below `Model` needs to know of one."""

from typing import Any, Protocol

from torch import Tensor

from ..runtime.tracing import Sites
from ..tasks import Batch
from .data import DataSpec


class Program(Protocol):
    """Three Pyro functions, bound to data. `Model` documents the members."""

    @property
    def data(self) -> DataSpec: ...

    @property
    def hypotheses(self) -> Any: ...

    @property
    def gaussian(self) -> Any: ...

    def common_covariance(self, phi: Sites, a: Batch, b: Batch) -> Any: ...

    def common_gain(self, phi: Sites, rows: Batch) -> Any: ...

    def hyper_prior(self) -> Sites: ...

    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Any: ...

    def likelihood(
        self, hypothesis: Any, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Any: ...
