"""What a task says about φ."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Literal, Protocol, Self, TypeVar

from torch import Tensor

from ..errors import InputError
from ..runtime.tracing import Sites
from ..settings import Settings, check_choice, check_part, settings_classes
from ..tasks import Batch, Tasks
from .defaults import Defaults
from .sampling import ImportanceSampling
from .solver import TaskModel, TaskSolver
from .temperatures import Temperatures

# A surrogate's gradient is the one wanted, but its value means nothing.
Fidelity = Literal["exact", "noisy", "surrogate"]


class Trainable(TaskModel, Protocol):
    """What an objective needs of a `Model`."""

    @property
    def needs_only_moments(self) -> bool: ...

    def for_tasks(self, phi: Sites, positions: Tensor) -> Sites: ...

    def default_solver(self) -> TaskSolver: ...

    def default_adaptation(self) -> TaskSolver: ...


# The kind of model that an objective trains: a baseline's own may need more than the protocol.
Trained = TypeVar("Trained", bound=Trainable)


class Objective(Settings, ABC, Generic[Trained]):
    """A task's term −β_i W_i in the log hyper-posterior, before its weight w_i."""

    name: ClassVar[str]
    is_chosen_by_name: ClassVar[bool] = False  # false for those that belong to one model

    def complete(self, model: Trained, tasks: Tasks, context_size: int | None) -> Self:
        """Refuse a model that does not suit, and fill in the settings that were left open."""
        if context_size is not None:
            raise InputError(
                f"{type(self).__name__} uses all of a task's points and no subsets, so "
                'context_size has no effect. Leave out context_size, or choose "pacmaml" or "maml".'
            )
        return self

    @property
    @abstractmethod
    def fidelity(self) -> Fidelity:
        """What the value can be used for."""

    @abstractmethod
    def __call__(
        self, model: Trained, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        """The term of each task for one φ, of shape (B,)."""

    @property
    def estimator_of_evidence(self) -> TaskSolver | None:
        """How the objective works out ln Z, if it does."""
        return None

    def for_fixed_noise(self) -> Self:
        """The form to use when every call gets the same random numbers."""
        return self

    def adjust(self, defaults: Defaults) -> Defaults:
        """The model's default settings, changed where this objective needs others."""
        return defaults

    def adaptation(self, model: Trained) -> TaskSolver:
        """How a new task is learned, unless the user asks otherwise."""
        return model.default_adaptation()

    def adaptation_candidates(self) -> list[TaskSolver]:
        """What a finished fit tries in turn, in place of the objective's own `adaptation`."""
        return []

    def power(self, temperatures: Temperatures) -> float:
        """The power of a new task's likelihood."""
        return temperatures.power


@dataclass(frozen=True)
class PACOH(Objective):
    """The log evidence ln Z_β(S, φ) = ln E_{h ~ P_φ} exp(−β L̂(h, S)).

    Args:
        evidence: how ln Z is worked out; by default in the way that suits the model.
    """

    evidence: TaskSolver | None = None

    name = "pacoh"
    is_chosen_by_name = True

    def complete(self, model: Trainable, tasks: Tasks, context_size: int | None) -> Self:
        super().complete(model, tasks, context_size)
        evidence = self.evidence or model.default_solver()
        check_part("evidence", evidence, TaskSolver, "Exact() or ImportanceSampling()")
        if not evidence.gives_evidence:
            raise InputError(
                f"{evidence!r} does not give ln Z. Use Exact() or ImportanceSampling()."
            )
        evidence.check(model)
        return replace(self, evidence=evidence)

    @property
    def fidelity(self) -> Fidelity:
        return "exact" if self.evidence and self.evidence.is_exact else "noisy"

    @property
    def estimator_of_evidence(self) -> TaskSolver | None:
        return self.evidence

    def adaptation(self, model: Trainable) -> TaskSolver:
        """A fit that looked for several modes does so in a new task too."""
        has_starts = isinstance(self.evidence, ImportanceSampling) and self.evidence.starts
        return self.evidence if self.evidence and has_starts else model.default_adaptation()

    def for_fixed_noise(self) -> Self:
        return replace(self, evidence=self.evidence and self.evidence.for_fixed_noise())

    def __call__(
        self, model: Trainable, phi: Sites, batch: Batch, temperatures: Temperatures
    ) -> Tensor:
        evidence = self.evidence or model.default_solver()
        return evidence.estimate(model, phi, batch, temperatures.powers(batch.sizes)).log_evidence


def objective_named(objective: str | Objective) -> Objective:
    """A settings object as it is; a name as that objective with its default settings."""
    if isinstance(objective, Objective):
        return objective
    if objective == PACOH.name:  # spares the import of the others
        return PACOH()
    known: dict[str, Callable[[], Objective]] = {
        each.name: each for each in settings_classes(Objective) if each.is_chosen_by_name
    }
    check_choice("objective", objective, known)
    return known[objective]()
