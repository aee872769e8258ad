"""A distribution over tasks, from which training tasks and test episodes are drawn."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from ..settings import check_count
from ..tasks import Episodes, Schema, Tasks
from ..tasks.columns import Column
from ..tasks.splitting import generator


class Environment(ABC):
    """A distribution over tasks. Subclass this and write `draw`.

    Attributes:
        n, m: the default numbers of training tasks, and of points in each.
        classes: if the targets are class indices, what they stand for.
    """

    n: ClassVar[int] = 20
    m: ClassVar[int] = 5
    classes: ClassVar[tuple[Any, ...]] = ()

    @abstractmethod
    def draw(
        self, rng: np.random.Generator, n: int, m: int, test: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Inputs (n, m, d) and targets (n, m) of training tasks or, if `test`, of test tasks."""

    def tasks(self, n: int | None = None, m: int | None = None, seed: int | None = 0) -> Tasks:
        """`n` training tasks of `m` points."""
        n = _count("n", self.n if n is None else n, least=1)
        m = _count("m", self.m if m is None else m, least=1)
        return self._tasks(n, m, seed, test=False)

    def episodes(
        self,
        n: int = 100,
        context_size: int | None = None,
        query_size: int = 200,
        seed: int | None = 1,
    ) -> Episodes:
        """`n` test tasks. They are independent of `tasks`, even under the same seed."""
        context = _count("context_size", self.m if context_size is None else context_size, least=0)
        size = context + _count("query_size", query_size, least=1)
        tasks = self._tasks(_count("n", n, least=1), size, seed, test=True)
        return tasks.split_points(context, by="order")

    def _tasks(self, n: int, m: int, seed: int | None, test: bool) -> Tasks:
        x, y = self.draw(generator(seed).spawn(2)[test], n, m, test)
        d = x.shape[-1]
        names = ["x"] if d == 1 else [f"x{i}" for i in range(d)]
        schema = Schema(
            tuple(Column(name, anonymous=True) for name in names),
            (Column("y", "class" if self.classes else "number", self.classes, anonymous=True),),
        )
        x, y = x.reshape(n * m, d).astype(np.float64), y.reshape(n * m).astype(np.float64)
        return Tasks.from_flat(x, y, np.full(n, m), schema)


def _count(name: str, value: int, least: int) -> int:
    check_count(name, value, least)
    return int(value)
