"""The subsets S′ on which a training task is adapted."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..settings import Settings, check_count
from ..tasks import Batch, Tasks
from ..tasks.splitting import ordering_feature


@dataclass(frozen=True)
class Subsets(Settings):
    """How S′ is chosen: by default at random, afresh at each step.

    Args:
        size: m′; by default half the median task. A smaller task gives all its points.
        balanced: take equally many points of each class. By default this is done for random subsets
            if every training task is itself balanced, as N-way k-shot tasks are.
        by: as in `Tasks.split_points`: "random", "order" for a task's first rows, or an input's
            name for the rows where it is smallest. Choose the way that contexts will be cut in use.
        position: that of `by` among the encoded inputs. The fit fills it in.
    """

    size: int | None = None
    balanced: bool | None = None
    by: str = "random"
    position: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.size is not None:
            check_count("context_size", self.size)
        if not isinstance(self.by, str):
            raise InputError(f"by must be 'random', 'order' or an input's name, not {self.by!r}.")
        if self.balanced and self.by != "random":
            raise InputError("Only random subsets can be balanced. Leave out balanced= or by=.")

    def complete(self, tasks: Tasks, size: int | None, spare: int = 0) -> "Subsets":
        """Fill in what was left open, given `fit`'s context_size. See `draw` for `spare`."""
        if None not in (size, self.size) and size != self.size:
            raise InputError(
                f"context_size is {size}, but the objective has {self}. Give one size."
            )
        size = Subsets(size).size or self.size or max(1, int(np.median(tasks.sizes)) // 2)
        if size + spare > tasks.sizes.max():
            raise InputError(
                f"The largest task has {tasks.sizes.max()} points, too few for a subset of {size}"
                f"{' and a separate query' * spare}. Lower context_size, or give larger tasks."
            )
        has_classes = tasks.schema.classes is not None
        if self.balanced and not has_classes:
            raise InputError("Only tasks with classes have balanced subsets. Leave out balanced=.")
        if self.by != "random":
            position = (
                None if self.by == "order" else ordering_feature(tasks.schema.inputs, self.by)
            )
            return Subsets(int(size), False, self.by, position)
        balanced = has_classes and _are_balanced(tasks) if self.balanced is None else self.balanced
        return Subsets(int(size), balanced)

    def draw(self, batch: Batch, spare: int = 0) -> tuple[Batch, Batch]:
        """A subset of each task, which leaves at least `spare` points out, and those left out."""
        order, sizes = self._order(batch), batch.mask.sum(-1)
        taken = (sizes - spare).clamp(max=self.size)
        return _between(batch, order, 0 * taken, taken), _between(batch, order, taken, sizes)

    def several(self, batch: Batch, most: int) -> tuple[Tensor, Tensor]:
        """The positions, (B, R, m′), of at `most` disjoint subsets of each task, and their mask.

        Each is distributed as that of `draw`. Beyond the first, one that cannot be filled is empty.
        """
        points = batch.mask.shape[1]
        size = min(self.size or points, points)
        count = min(most, points // size) if self.by == "random" else 1
        rows = self._order(batch)[:, : count * size]
        mask = batch.mask.gather(1, rows).unflatten(1, (count, size))
        mask = torch.cat([mask[:, :1], mask[:, 1:] & mask[:, 1:, -1:]], 1)
        return rows.unflatten(1, (count, size)), mask

    def _order(self, batch: Batch) -> Tensor:
        """Each task's positions in the order in which they are taken; padding comes last."""
        keys = self._keys(batch).where(batch.mask, torch.inf)
        if self.balanced:
            # Every class's first point, in a random order of classes; then the second points.
            ranks = _ranks_in_class(batch.y, keys)
            shuffled = torch.rand(len(keys), int(batch.y.max()) + 1).to(keys)
            keys = (ranks + shuffled.gather(1, batch.y.long())).where(batch.mask, torch.inf)
        return keys.argsort(dim=-1, stable=True)

    def _keys(self, batch: Batch) -> Tensor:
        """The points with the smallest are taken; of equal ones, the first."""
        if self.by == "random":
            return torch.rand(batch.mask.shape, dtype=torch.float64, device=batch.mask.device)
        if self.by == "order":
            return torch.zeros_like(batch.mask, dtype=batch.x.dtype)
        return batch.x[..., self.position]


def _between(batch: Batch, order: Tensor, start: Tensor, stop: Tensor) -> Batch:
    """Each task's points from `start` to `stop` in the given order."""
    places = start[:, None] + torch.arange(int((stop - start).max()), device=order.device)
    mask = places < stop[:, None]
    return batch.take(points=order.gather(1, places.where(mask, 0)))._replace(mask=mask)


def _ranks_in_class(y: Tensor, keys: Tensor) -> Tensor:
    """How many points of its class come before each point, in the order of the keys."""
    order = keys.argsort(-1)
    members = torch.nn.functional.one_hot(y.long().gather(1, order))
    return ((members.cumsum(1) - 1) * members).sum(-1).gather(1, order.argsort(-1))


def _are_balanced(tasks: Tasks) -> bool:
    counts = np.zeros((len(tasks), len(tasks.schema.classes or ())))
    np.add.at(counts, (np.arange(len(tasks)).repeat(tasks.sizes), tasks.y.long().numpy()), 1)
    return bool(((counts == 0) | (counts == counts.max(-1, keepdims=True))).all())
