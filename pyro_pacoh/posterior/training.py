"""What a posterior knows of the tasks that it has seen. Nothing that is saved grows with them."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..tasks import Episodes, Tasks
from ..tasks.episodes import paired
from .guards import Extents, extents
from .overlaps import Seen, point_hashes, seen_before

# The levels at which a distribution of scores is kept, in place of one score a point or a task.
LEVELS = np.unique(np.r_[1:10, 10:1000:10, 25, 975, 991:1000]) / 1000


@dataclass(frozen=True, eq=False)
class Training:
    """A summary of the training tasks.

    Attributes:
        sizes: those of the smallest and the largest task.
        digest: one hash of the whole table, in its order.
        seen: the training tasks first, then all others that had a say in the posterior.
        has_separate_scale: whether the tasks given as `scaling=` share no data with these.
        is_tuned: whether the settings were chosen by looking at the training tasks.
        shared_levels: for each pooled column, a mask of the levels that several tasks have. It is
            not saved.
    """

    count: int = 0
    sizes: tuple[int, int] = (0, 0)
    extents: Extents = field(default_factory=dict)
    digest: str | None = None
    seen: tuple[Seen, ...] = (Seen("train", None),)
    has_separate_scale: bool = False
    is_tuned: bool = False
    shared_levels: tuple[np.ndarray, ...] = ()

    @classmethod
    def of(cls, tasks: Tasks, scaling: object = None) -> "Training":
        """Of the tasks of a fit, and its argument `scaling`."""
        sizes = int(tasks.sizes.min()), int(tasks.sizes.max())
        training = cls(len(tasks), sizes, extents(tasks), digest(tasks)).with_tasks(tasks)
        if not isinstance(scaling, Tasks):
            return training
        training = training.having_seen("scale", scaling.conform(tasks.schema))
        is_separate = not seen_before(training.seen[1:], tasks).any()
        return replace(training, has_separate_scale=is_separate)

    def is_of(self, tasks: Tasks, in_any_order: bool = False) -> bool:
        """Whether these are the training tasks, in their encoding."""
        if self.digest is not None and digest(tasks) == self.digest:
            return True
        is_enough = in_any_order or self.digest is None
        return is_enough and Seen.of("train", tasks).checksum == self.seen[0].checksum

    def knows_set(self, tasks: Tasks) -> bool:
        """Whether exactly these tasks were seen together."""
        return Seen.of("", tasks).checksum in [each.checksum for each in self.seen]

    def with_tasks(self, tasks: Tasks) -> "Training":
        seen = Seen.of("train", tasks), *self.seen[1:]
        return replace(self, seen=seen, shared_levels=shared_levels(tasks))

    def without_tasks(self) -> "Training":
        return replace(self, seen=tuple(Seen(each.use, each.checksum) for each in self.seen))

    def having_seen(self, use: str, tasks: Tasks | Episodes) -> "Training":
        """With further tasks, in the training tasks' encoding."""
        seen = Seen.of(
            use, tasks if isinstance(tasks, Tasks) else Tasks.with_points(*paired(*tasks))
        )
        is_new = (use, seen.checksum) not in [(each.use, each.checksum) for each in self.seen]
        return replace(self, seen=self.seen + (seen,) * is_new)

    def forgetting(self, use: str) -> "Training":
        return replace(self, seen=tuple(each for each in self.seen if each.use != use))

    def after(self, earlier: "Training") -> "Training":
        """For a refit: the earlier tasks chose its start, so they are not fresh either."""
        own, others = self.seen[0], []
        assert own.tasks is not None
        for each in earlier.forgetting("calibrate").seen:
            rest = None
            # Only what the new tasks lack is kept, or one refit after another would pile up copies.
            with suppress(InputError):  # they may have categories that are gone
                if each.tasks is not None:
                    rest = each.tasks.conform(own.tasks.schema)
                    rest = rest.select_points(~np.isin(point_hashes(rest), own.hashes))
                    rest = rest[rest.sizes > 0]
            if rest is None or len(rest):
                others.append(Seen("start", each.checksum, rest))
        is_tuned = self.is_tuned or earlier.is_tuned
        return replace(self, seen=(*self.seen, *others), is_tuned=is_tuned)


def shared_levels(tasks: Tasks) -> tuple[np.ndarray, ...]:
    """See `Training`."""
    masks = []
    for i, column in enumerate(tasks.schema.pooled):
        cells = pd.DataFrame({"level": tasks.extras["levels"][:, i].numpy(), "task": tasks.owners})
        counts = cells.drop_duplicates()["level"].value_counts()
        masks.append(counts.reindex(range(len(column.levels))).to_numpy() > 1)
    return tuple(masks)


def ranks_among(count: int) -> np.ndarray:
    """The ranks, from 1, at which `LEVELS` lie among `count` scores and a further one."""
    return np.floor(LEVELS * (count + 1) + 1e-9).clip(1, max(count, 1)).astype(int)


def quantiles_of(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, how many scores are not NaN, and those at `ranks_among` them."""
    counts, ascending = (~np.isnan(scores)).sum(0), np.sort(scores, 0)
    return counts, np.stack([ascending[ranks_among(n) - 1, j] for j, n in enumerate(counts)])


def digest(tasks: Tasks) -> str:
    """One hash of all the tasks, by which a fit knows them again."""
    digest = hashlib.sha256()
    parts: list[Any] = [tasks.offsets, tasks.x, tasks.y, tasks.covariates]
    for part in parts + [tasks.extras[name] for name in sorted(tasks.extras)]:
        for start in range(0, len(part), 4096):  # few-shot tasks gather their images on demand
            digest.update(np.ascontiguousarray(part[start : start + 4096]).tobytes())
    return digest.hexdigest()
