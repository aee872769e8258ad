"""A ready model's subclass, run and checked as a user's code."""

from typing import Any, Self

from torch import Tensor

from ..errors import ModelError
from ..runtime.tracing import Sites
from ..tasks import Batch
from .base import Model
from .data import DataSpec
from .meta_model import MetaModel
from .user.code import ThreeFunctions


class _Returned(ThreeFunctions):
    def shared(self, phi: Sites) -> Any:
        return phi


class Subclass(MetaModel):
    """Its φ is what its `hyper_prior` returns, not its sites."""

    def __init__(self, model: Model) -> None:
        self._code = _Returned(model.hyper_prior, model.prior, model.likelihood)
        self._original = model

    def hyper_prior(self) -> Sites:
        return self._code.hyper_prior()  # type: ignore[return-value]

    def common_covariance(self, phi: Sites, a: Batch, b: Batch) -> Tensor | None:
        return self._original.common_covariance(phi, a, b)

    def common_gain(self, phi: Sites, rows: Batch) -> Tensor | None:
        return self._original.common_gain(phi, rows)

    def attach(self, data: DataSpec) -> Self:
        model = super().attach(data)
        for name in model.parameters:
            raise ModelError(
                f"{type(self._original).__name__} uses pyro.param({name!r}), which only a "
                "MetaModel learns. Draw it with pyro.sample in hyper_prior, and return it with the "
                "other sites."
            )
        return model
