"""What is left of a method that cannot be saved."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ..errors import InputError
from .method import Method, Schedule, State, Statistics
from .target import Target


@dataclass(frozen=True)
class Draws(Method):
    """Independent draws from the result of the method that `source` describes."""

    source: str

    name = "draws"

    def start(self, target: Target) -> Tensor:
        raise self._refusal()

    def iterate(
        self, target: Target, schedule: Schedule, state: State, seed: int | None = None
    ) -> Iterator[tuple[State, Statistics]]:
        raise self._refusal()

    def _refusal(self) -> InputError:
        return InputError(
            f"The file holds only draws from {self.source}. If that is your own code, pass it "
            "again: load(path, method=...). If its state described single tasks, fit again."
        )
