"""A user's Pyro code in the shape of a hyper-prior, a prior and a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ...errors import warn
from ...runtime.modules import realised
from ...runtime.tracing import Run, Sites
from ...tasks import Batch, Tasks
from ..base import Model
from ..checks import blaming
from ..data import DataSpec
from .latents import Given
from .parameters import Parameters
from .signatures import OPTIONS, UserFunction


class Code(ABC):
    """The user's functions, each for one task. Calls take a `Batch` without its task axis."""

    @abstractmethod
    def bound(self, data: DataSpec) -> Self:
        """A copy for these data, whose `capabilities` may be provisional."""

    @abstractmethod
    def hyper_prior(self) -> None:
        """Draw the sites that all tasks share."""

    @abstractmethod
    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Any:
        """Draw what `likelihood` needs."""

    @abstractmethod
    def likelihood(self, hypothesis: Any, x: Tensor, y: Tensor | None, **extras: Tensor) -> Any:
        """Observe y, or draw it. It may have latent sites of its own."""

    @property
    @abstractmethod
    def asks(self) -> set[str]:
        """The per-row data that the functions take by name."""

    @property
    def prior_reads_rows(self) -> bool:
        """Whether `prior` takes x or per-row data."""
        return False

    @abstractmethod
    def check_arguments(self, task: Batch) -> None:
        """Refuse arguments that the data cannot fill."""

    @property
    def ready_model(self) -> Model | None:
        """The model from which one of the functions was taken."""
        return None

    def default_dtype(self) -> torch.dtype:
        """The precision of the user's own tensors, as far as it shows without data."""
        return torch.get_default_dtype()

    def divide(self, data: DataSpec, task: Batch) -> DataSpec:
        """The data, with the capabilities that say which sites belong to which level."""
        return data

    def check_division(self, phi: Sites, tasks: Tasks) -> None:  # noqa: B027
        """Refuse code whose density is not that of its three parts."""


class ThreeFunctions(Code):
    """The arguments of `MetaModel`."""

    def __init__(self, *functions: Callable[..., Any]) -> None:
        hyper_prior, prior, likelihood = functions
        self._hyper_prior = UserFunction("hyper_prior", hyper_prior, 0, "()")
        self._prior = UserFunction("prior", prior, 1, "(phi), (phi, covariates) or (phi, x)")
        self._likelihood = UserFunction("likelihood", likelihood, 2, "(hypothesis, x, y=None)")
        self._covariates: str | None = None
        self._hyper_prior.check_required(())
        self._prior.check_required([*OPTIONS, "x", "covariates", *self._prior.names[:1]])
        self._likelihood.check_required([*OPTIONS, self._likelihood.target()])

    def bound(self, data: DataSpec) -> Self:
        code = type(self)(*(each.function for each in self._functions))
        if self._prior.is_ready:
            code._covariates = "covariates"
            return code
        second = next(
            (name for name in self._prior.names[:1] if name in self._prior.required), None
        )
        if "covariates" in self._prior.names:
            code._covariates = "covariates"
        elif second not in OPTIONS and (second != "x" or data.schema.n_covariates):
            code._covariates = second  # whatever its name, as in prior(phi, dose)
        if code._covariates and not data.schema.n_covariates:
            raise self._prior.lacks("covariates", "covariates")
        return code

    def hyper_prior(self) -> Any:
        return realised(realised(self._hyper_prior.function, draw=False)())

    def shared(self, phi: Sites) -> Any:
        """What `hyper_prior` returns if its sites have these values."""
        with Given(phi, lambda message: True):
            return self.hyper_prior()

    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Any:
        shared = self.shared(phi)
        offered = {"x": x, **extras} | ({self._covariates: covariates} if self._covariates else {})
        return realised(
            self._prior.calling(realised(self._prior.function, False))(shared, **offered)
        )

    def likelihood(self, hypothesis: Any, x: Tensor, y: Tensor | None, **extras: Tensor) -> Any:
        return self._likelihood.observe(y, hypothesis, x, **extras)

    @property
    def asks(self) -> set[str]:
        return self._prior.asks() | self._likelihood.asks(self._likelihood.target())

    @property
    def prior_reads_rows(self) -> bool:
        return bool(self._prior.asks()) or ("x" in self._prior.names and self._covariates != "x")

    def check_arguments(self, task: Batch) -> None:
        self._prior.check_required([*task.extras, "x", self._covariates])
        self._likelihood.check_required([*task.extras, self._likelihood.target()])
        if self._covariates == "x":
            warn(
                "prior(phi, x) gets the tasks' covariates as x. For the inputs, write "
                "prior(phi, covariates, x); for the covariates, name the argument covariates."
            )
        elif len(task.covariates) and not self._covariates:
            warn(
                "The tasks have covariates, which the model ignores. To use them, write "
                "prior(phi, covariates)."
            )

    @property
    def ready_model(self) -> Model | None:
        owners = (getattr(each.function, "__self__", None) for each in self._functions)
        return next((owner for owner in owners if isinstance(owner, Model)), None)

    def default_dtype(self) -> torch.dtype:
        if self.ready_model:
            return self.ready_model.data.dtype
        run = Run()
        with blaming("hyper_prior"), run, Parameters({}, None).answering():
            self.hyper_prior()
        is_double = any(value.dtype == torch.float64 for value in run.values.values())
        return torch.float64 if is_double else torch.get_default_dtype()

    @property
    def _functions(self) -> tuple[UserFunction, ...]:
        return self._hyper_prior, self._prior, self._likelihood

    def __repr__(self) -> str:
        return f"MetaModel({', '.join(map(repr, self._functions))})"


def rows_of(task: Batch, rows: Any) -> Batch:
    """Some rows of a task that has no task axis."""
    taken = tree_map(lambda part: part[rows], task._replace(covariates=task.mask))
    return taken._replace(covariates=task.covariates)
