"""What a model remembers of its training table. None of it describes one row or one task."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Statistics:
    """A model fills in those that it needs, in its own units. A saved prior holds them by name.

    Attributes:
        level: the typical value of f, on which the mean's hyper-prior is centred.
        largest: the most rows that a task has.
        inputs_name_a_row: whether a task's rows nearly always differ in their inputs.
        stderr: the median of the targets' stated standard errors.
        ordinal_scores: the values that an ordinal target takes.
        example_x: inputs on which code may run when there is no task, if ones will not do.
        recentred, multipliers: what `Recentring` needs for the shared sites whose scale is learned.
        edges, further_slopes: the rounded training range of each input and covariate, and the sd of
            the slope that a network's fitted mean may lack beyond it.
        intercept, slopes, residual: the line through all tasks, from which a network starts.
        rounding: the sd of the error that each target has from being recorded in steps.
        whitening: a matrix that gives the inputs unit covariance.
        network_state: a network's frozen layers and buffers, which are not in φ.
        pooled: for each pooled column whose levels have sites, its position and its parent's.
        pooled_levels: the fields of those columns' `Levels`, as "position/field".
        of_whole_tasks: for each pooled column, whether all of a task's rows have one level.
        concentration: for each pooled column, the share of a task's rows that one level has.
        centres, origin, noise, rate: of a series that jumps, the values at which it stays, the
            first time, the least noise, and how often it changes.
        particles: where BMAML's particles start.
        domain: the lowest and highest inputs at which F-PACOH compares priors.
        posteriors: the shape of MLAP's table of task posteriors.
    """

    level: Any = 0.0
    largest: int = 0
    inputs_name_a_row: bool = False
    stderr: float = 0.0
    ordinal_scores: tuple[int, ...] | None = None
    example_x: Tensor | None = None
    recentred: Mapping[str, Tensor] = field(default_factory=dict)
    multipliers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    edges: Tensor | None = None
    further_slopes: Tensor | None = None

    intercept: Tensor | None = None
    slopes: Tensor | None = None
    residual: Tensor | None = None
    rounding: Tensor | None = None
    whitening: Tensor | None = None
    network_state: Mapping[str, Tensor] = field(default_factory=dict)

    pooled: tuple[tuple[int, int], ...] = ()
    pooled_levels: Mapping[str, Tensor] = field(default_factory=dict)
    of_whole_tasks: tuple[bool, ...] = ()
    concentration: tuple[float, ...] = ()

    centres: tuple[float, ...] = ()
    origin: float = 0.0
    noise: float = 0.0
    rate: float = 0.0

    particles: Tensor | None = None
    domain: Tensor | None = None
    posteriors: tuple[int, ...] = ()

    def flattened(self) -> dict[str, Any]:
        """Those that are filled in, with the entries of a mapping as "field/key"."""
        found: dict[str, Any] = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(value, Mapping):
                found |= {f"{each.name}/{key}": entry for key, entry in value.items()}
            elif isinstance(value, Tensor) or value != each.default:
                found[each.name] = value
        return found

    @classmethod
    def unflatten(cls, flat: Mapping[str, Any]) -> Self:
        """The inverse of `flattened`."""
        found: dict[str, Any] = {}
        for path, value in flat.items():
            name, _, key = path.partition("/")
            found[name] = found.get(name, {}) | {key: value} if key else value
        return cls(**found)

    def to(self, **like: Any) -> Self:
        """On another device, with the real numbers in another precision."""

        def moved(value: Tensor) -> Tensor:
            return value.to(**like) if value.is_floating_point() else value.to(like["device"])

        flat = self.flattened().items()
        return self.unflatten({k: moved(v) if isinstance(v, Tensor) else v for k, v in flat})
