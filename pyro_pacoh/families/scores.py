"""Scores on a scale that was guessed, and that a context may prove wrong."""

from dataclasses import dataclass

from ..likelihoods import Ordinal
from ..tasks import Tasks


@dataclass(frozen=True)
class BoundedOrdinal(Ordinal):
    """It refuses a context beyond its scores, which in a mixture then goes to the other members."""

    def check_targets(self, tasks: Tasks) -> None:
        super().check_targets(tasks)
        if self.scores:
            low, high = self.scores[0], self.scores[-1]
            self._refuse(tasks, (tasks.y < low) | (tasks.y > high), f"scores from {low} to {high}")
