"""Roughly what the training rows say about each level, found once before a fit.

These figures only choose the coordinates in which the effects are searched for. Errors in them
slow a fit down, and leave the posterior as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ...model.data import DataSpec
from ...model.statistics import Statistics

# Levels that never span tasks are integrated out exactly, at a cost cubic in those of one task.
_MOST_WITHIN_A_TASK = 32
_NEARLY_NESTED = 0.8  # the share of rows that are in the commonest parent of their level
_FIXED_SCALE = 10.0
_ROUNDS = 5
_TINY = 1e-12
_ROWS = ("inputs", "covariates")  # the fields of `Levels` that have a row for each level

# From f, or None at first, to Gaussian observations of it and their weights, each (N, k).
Working = Callable[[Tensor | None], tuple[Tensor, Tensor]]


class Typical(NamedTuple):
    """A model at some rows, each (*latent_shape, rows), leaving the pooled columns aside."""

    mean: Tensor  # of f; 0 unless the survey was `linear`
    between: Tensor  # the variance of f between tasks
    within: Tensor  # the variance of the noise, or 1 if the likelihood has none


class Levels(NamedTuple):
    """One column. With n the weight of a task's rows and n_l of those in level l, sums over tasks.

    The first four are (*latent_shape, levels).
    """

    weight: Tensor  # Σ n_l
    confounded: Tensor  # Σ n_l²/n: the part of the weight that the tasks' own levels could explain
    task_weight: Tensor  # a typical n
    average: Tensor  # the level's f, less the effects of tasks and of crossed columns
    inputs: Tensor  # the mean row of each level, or just one of all rows
    covariates: Tensor
    seen: Tensor
    parents: Tensor  # each level's level in the column `parent`, in which this one is nested
    parent: int  # −1 if there is none

    @property
    def rows(self) -> tuple[Tensor, Tensor]:
        return self.inputs, self.covariates

    @property
    def spans_tasks(self) -> Tensor:
        """Whether several tasks have each level, in any target. For one, Σ n_l²/n is (Σ n_l)²/n."""
        is_spread = self.weight.square() > 1.001 * self.confounded * self.task_weight
        return self.seen & is_spread.reshape(-1, len(self.seen)).any(0)

    @property
    def relative_task_weight(self) -> Tensor:
        tasks = (self.weight / self.task_weight)[..., self.seen].sum(-1, keepdim=True)
        return self.task_weight * tasks / self.weight.sum(-1, keepdim=True)


class Evidence(NamedTuple):
    """A Gaussian likelihood of each level's effect, and its precision if all levels move as one."""

    estimate: Tensor
    precision: Tensor
    precision_together: Tensor


def approximate_evidence(
    columns: Mapping[int, Levels], scales: Mapping[int, Tensor], typical: Mapping[int, Typical]
) -> dict[int, Evidence]:
    """With the tasks' effects and those of nested columns integrated out. Exact if balanced."""
    found: dict[int, Evidence] = {}
    for i, column in reversed(list(columns.items())):
        if i not in found:
            mean, between, within = typical[i]
            of_a_task = 1 / (within + column.task_weight * between)
            apart = (column.weight - column.confounded) / within + column.confounded * of_a_task
            found[i] = Evidence(column.average - mean, apart, column.weight * of_a_task)
        if column.parent >= 0:
            estimate, *precisions = found[i]
            apart, together = (p / (1 + p * scales[i].square()) for p in precisions)
            blank = torch.zeros_like(columns[column.parent].weight)
            total, apart, together = (
                blank.index_add(-1, column.parents, terms) + _TINY
                for terms in (apart * estimate, apart, together)
            )
            found[column.parent] = Evidence(total / apart, apart, together)
    return found


def is_known(levels: Tensor, seen: Tensor | None) -> Tensor:
    """Whether each of these levels has a site, and training rows to inform it."""
    if seen is None:
        return torch.zeros_like(levels, dtype=torch.bool)
    return (levels >= 0) & (levels < len(seen)) & seen[levels.clamp(0, len(seen) - 1)]


def survey(
    data: DataSpec,
    x: Tensor,
    covariates: Tensor,
    task: Tensor,
    levels: Tensor,
    working: Working,
    latent_shape: tuple[int, ...],
    linear: bool,
) -> dict[str, Any]:
    """The `Statistics` that `Pooling` needs, from N training rows in the model's units.

    Args:
        covariates, task, levels: those of each row.
        linear: whether the model's mean at a level's mean row is about its mean over the rows.
    """
    members = {
        i: _indicators(levels[:, i].numpy(), len(column.levels))
        for i, column in enumerate(data.schema.pooled)
    }
    tasks = _indicators(task.numpy(), int(task.max()) + 1)
    cells = {i: tasks.T @ each for i, each in members.items()}
    order = [i for i, each in cells.items() if _needs_sites(each)]
    order.sort(key=lambda i: np.count_nonzero(members[i].sum(0)))
    found: dict[str, Any] = {
        "of_whole_tasks": tuple(bool((each > 0).sum(1).max() <= 1) for each in cells.values()),
        "concentration": tuple(
            float((each.power(2).sum(1) / tasks.sum(0)).sum() / len(x)) for each in cells.values()
        ),
    }
    if not order:
        return found
    table = torch.cat([torch.ones(len(x), 1), x, covariates], 1).numpy()
    weights, (fixed, _, *effects) = _pilot(table, [tasks, *(members[i] for i in order)], working)
    task_weights = tasks.T @ weights
    shares = (weights / (1 + tasks @ task_weights)).mean(1) + _TINY

    def shaped(columns: np.ndarray) -> Tensor:
        return torch.from_numpy(columns.T.copy()).reshape(*latent_shape, -1)

    columns, fitted = {}, {}
    for place, i in enumerate(order):
        groups = members[i] if linear else sparse.csr_array(np.ones((len(x), 1)))
        rows = (groups.T @ (shares[:, None] * table)) / (groups.T @ shares + _TINY)[:, None]
        fitted[i] = shaped(rows @ fixed) * linear
        counts = map(shaped, _counts(tasks, members[i], weights))
        inputs, described = torch.from_numpy(rows[:, 1:].copy()).tensor_split([x.shape[1]], 1)
        parents, parent = _nesting(members[i], {j: members[j] for j in order[:place]})
        seen = torch.from_numpy(members[i].sum(0) > 0)
        columns[i] = Levels._make(
            [*counts, shaped(effects[place]), inputs, described, seen, parents, parent]
        )

    # The pilot's effects are shrunk, and those of a nested column lack their parents'.
    one = torch.ones((), dtype=torch.float64)
    pilot = approximate_evidence(
        columns, dict.fromkeys(order, one), dict.fromkeys(order, Typical(one, one, one))
    )
    saved: dict[str, Tensor] = {}
    inherited: dict[int, Tensor] = {}
    for i, column in columns.items():
        above = inherited[column.parent][..., column.parents] if column.parent >= 0 else 0
        inherited[i] = above + column.average
        average = inherited[i] + column.average / pilot[i].precision + fitted[i]
        parts = column._replace(average=average)._asdict()
        saved |= {f"{i}/{name}": parts[name].contiguous() for name in Levels._fields[:-1]}
    return found | {"pooled": tuple((i, columns[i].parent) for i in order), "pooled_levels": saved}


def saved_levels(statistics: Statistics) -> dict[int, Levels]:
    """The inverse of `survey`."""
    saved = statistics.pooled_levels
    return {
        i: Levels._make([*(saved[f"{i}/{name}"] for name in Levels._fields[:-1]), parent])
        for i, parent in statistics.pooled
    }


def with_levels(data: DataSpec, masks: Sequence[np.ndarray]) -> DataSpec:
    """The same data with only some levels of each pooled column."""
    columns = tuple(
        replace(column, levels=tuple(compress(column.levels, mask)))
        for column, mask in zip(data.schema.pooled, masks, strict=True)
    )
    saved: dict[str, Tensor] = {}
    pooled = []
    for i, column in saved_levels(data.statistics).items():
        if not masks[i].any():
            continue
        mask, parent = torch.from_numpy(masks[i]), column.parent
        parts = {
            name: (part[mask] if len(part) > 1 else part) if name in _ROWS else part[..., mask]
            for name, part in zip(Levels._fields, column[:-2], strict=False)
        }
        above = torch.from_numpy(masks[parent]).to(column.parents.device)
        if parent >= 0 and above[column.parents[mask]].all():
            parts["parents"] = (above.cumsum(0) - 1)[column.parents[mask]]
        else:
            parts["parents"], parent = column.parents[:0], -1
        saved |= {f"{i}/{name}": part for name, part in parts.items()}
        pooled.append((i, parent))
    data = replace(data, schema=replace(data.schema, pooled=columns))
    return data.with_statistics(pooled=tuple(pooled), pooled_levels=saved)


def _indicators(levels: np.ndarray, count: int) -> sparse.csr_array:
    (rows,) = np.nonzero((levels >= 0) & (levels < count))
    return sparse.csr_array((np.ones(len(rows)), (rows, levels[rows])), (len(levels), count))


def _needs_sites(cells: sparse.csr_array) -> bool:
    """From the number of rows of each task in each level."""
    present = cells > 0
    return bool(
        present.nnz and (present.sum(0).max() > 1 or present.sum(1).max() > _MOST_WITHIN_A_TASK)
    )


def _pilot(
    table: np.ndarray, groups: list[sparse.csr_array], working: Working
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A linear mixed model whose variances are all 1, by reweighted least squares.

    Returns the rows' weights, then the coefficients of `table` and the effects of each grouping.
    """
    blocks = [sparse.csr_array(_FIXED_SCALE * table), *groups]
    design, f, earlier = sparse.hstack(blocks, format="csr"), None, np.empty(0)
    for _ in range(_ROUNDS):
        observed, weights = (part.numpy() for part in working(f))
        if np.array_equal(earlier, observed):
            break
        earlier = observed
        solved = [
            sparse.linalg.lsqr(design.multiply(root[:, None]).tocsr(), root * y, damp=1.0)[0]
            for y, root in zip(observed.T, np.sqrt(weights.T), strict=True)
        ]
        solution = np.stack(solved, 1)
        reached = torch.from_numpy(design @ solution)
        f = reached if f is None else f.lerp(reached, 0.7)
    fixed, *effects = np.split(solution, np.cumsum([block.shape[1] for block in blocks[:-1]]))
    return weights, [_FIXED_SCALE * fixed, *effects]


def _counts(tasks: sparse.csr_array, members: sparse.csr_array, weights: np.ndarray) -> np.ndarray:
    """The first three fields of `Levels`, (3, levels, k)."""
    found = []
    for weight in weights.T:
        cells = sparse.csr_array(tasks.T @ members.multiply(weight[:, None]))
        inverse, squares = 1 / (tasks.T @ weight + _TINY), cells.multiply(cells).T
        confounded = squares @ inverse + _TINY
        total = np.maximum(cells.sum(0), confounded)
        found.append([total, confounded, confounded / (squares @ inverse**2 + _TINY)])
    return np.stack(found, -1)


def _nesting(
    members: sparse.csr_array, coarser: Mapping[int, sparse.csr_array]
) -> tuple[Tensor, int]:
    """The finest of the coarser columns in which this one is nested."""
    for position, theirs in reversed(list(coarser.items())):
        meets = members.T @ theirs
        if meets.max(1).sum() > _NEARLY_NESTED * meets.sum():
            return torch.from_numpy(np.ravel(meets.argmax(1))).long(), position
    return torch.zeros(0, dtype=torch.long), -1
