"""Data that tasks have in common beyond coincidence: with seen ones, each other, or a context.

Points are compared by a hash of their inputs and target, so labels and the order of rows do not
matter, and a part of a task still matches. On discrete data unrelated tasks share points too, so
an overlap counts only if it is far less likely than those between tasks known to be different.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse, special

from ..tasks import Episodes, Tasks
from ..tasks.splitting import ragged_arange, spaced

_NUMBERS_AT_ONCE = 2**20
_MOST_COMPARISONS = 4_000_000
_CONTROL_TASKS = 1000
# Log odds, beyond the number of pairs searched, at which one overlap is no coincidence.
_MARGIN = 7.0
_CHANCE = 1e-6
# This many pairs of identical tasks are slips in the data; more are the nature of the data.
_STRAY_TWINS = 2
_DISTINCT_SHARE = 0.99
_EXAMPLES_A_CLASS = 20
_PROJECTIONS = 4
_BASE = 0x9E3779B97F4A7C15
_FEWEST_SHARED = 5
_NEARLY_ALL = 0.9
_MANY_FEATURES = 8
_MOST_DECIMALS, _ROWS_FOR_DECIMALS, _MOST_COLUMNS = 6, 1000, 256


@dataclass(frozen=True, eq=False)
class Seen:
    """A set of tasks that took part in a fit. A file keeps only its `use` and its `checksum`.

    Attributes:
        use: "train", "validate", "scale", "calibrate" or "start".
        checksum: one number for the whole set, in any order of tasks and rows.
    """

    use: str
    checksum: str | None
    tasks: Tasks | None = None

    @classmethod
    def of(cls, use: str, tasks: Tasks) -> "Seen":
        hashes = point_hashes(tasks)
        seen = cls(use, f"{mixed(_sums(hashes, tasks.sizes)).sum():016x}", tasks)
        vars(seen)["hashes"] = hashes
        return seen

    @cached_property
    def hashes(self) -> np.ndarray:
        return np.empty(0, np.uint32) if self.tasks is None else point_hashes(self.tasks)

    @property
    def sizes(self) -> np.ndarray:
        return np.empty(0, int) if self.tasks is None else self.tasks.sizes


# New tasks against seen ones.


def seen_before(seen: Sequence[Seen], tasks: Tasks) -> np.ndarray:
    """A mask over `tasks`, true where one shares more with a seen task than chance allows.

    If a column has fewer decimals on one side, both are also compared at that many.
    """
    found = _seen_exactly(seen, tasks)
    for each in (each.tasks for each in seen if each.tasks is not None):
        if rounded := _rounded_alike(each, tasks):
            found = found | _seen_exactly([Seen.of("", rounded[0])], rounded[1])
    return found


def _rounded_alike(*both: Tasks) -> list[Tasks]:
    """Both with each column at the fewer of their decimals; nothing if they have the same."""
    if any(t.schema.image_shape or not len(t.y) or t.x.shape[1] > _MOST_COLUMNS for t in both):
        return []
    parts: list[dict[str, torch.Tensor]] = [{}, {}]
    for name in ("x", "y"):
        tables = [getattr(each, name).reshape(len(each.y), -1).double().numpy() for each in both]
        if tables[0].shape[1] != tables[1].shape[1]:
            return []
        first, second = map(_decimals, tables)
        if (differ := first != second).any():
            unit = 10.0 ** np.minimum(first, second)
            for own, each, table in zip(parts, both, tables, strict=True):
                rounded = np.where(differ, np.round(table * unit) / unit, table)
                own[name] = torch.from_numpy(rounded).view_as(getattr(each, name))
    return [replace(each, **own) for each, own in zip(both, parts, strict=True) if own]  # type: ignore[arg-type]


def _decimals(table: np.ndarray) -> np.ndarray:
    """How many each column needs; one more than `_MOST_DECIMALS` for any larger number."""
    table = table[spaced(len(table), _ROWS_FOR_DECIMALS)]
    fits = [np.isclose(table.round(k), table, 1e-7, 0).all(0) for k in range(_MOST_DECIMALS + 1)]
    return np.argmax([*fits, np.ones_like(fits[0])], 0)


def _seen_exactly(seen: Sequence[Seen], tasks: Tasks) -> np.ndarray:
    asked = Seen.of("", tasks)
    if len(tasks) > 1 and any(each.checksum == asked.checksum for each in seen):
        return np.ones(len(tasks), bool)
    if not any(np.isin(asked.hashes, each.hashes).any() for each in seen):
        return np.zeros(len(tasks), bool)
    hashes = np.concatenate([each.hashes for each in (*seen, asked)])
    sizes = np.concatenate([each.sizes for each in (*seen, asked)])
    old, new, surprise = _tables(hashes, sizes, len(sizes) - len(tasks))
    odds = _closest(new, old, surprise).odds
    among_old, among_new = (_closest(t[:_CONTROL_TASKS], t, surprise, True) for t in (old, new))

    chance_level = max(among_old.highest_by_chance(), among_new.highest_by_chance())
    certain = odds > max(math.log(old.shape[0] * len(tasks)) + _MARGIN, 2 * chance_level)
    # Overlaps that prove nothing one by one may still be far too many.
    likely = odds > math.log(old.shape[0])
    too_many = _exceeds(likely, among_old.odds > math.log(old.shape[0])) and _exceeds(
        likely, among_new.odds > math.log(len(tasks))
    )
    return certain | (likely & too_many)


def classes_seen_before(earlier: Sequence[Seen], tasks: Tasks, classes: np.ndarray) -> np.ndarray:
    """A mask over the points of N-way tasks, true where the fit has seen their class in the pool.

    It has if it knows examples of the class, under any number, or others of that name and place.
    """
    known = np.unique(np.concatenate([each.hashes for each in earlier]))
    examples = pd.DataFrame({"hash": point_hashes(tasks, y=False), "class": classes})
    is_first = ~examples.duplicated().to_numpy()
    examples, distinct = examples[is_first], tasks.select_points(is_first)
    seen = np.isin(classes, _classes_named_before(earlier, tasks))
    if examples["hash"].duplicated().mean() > 1 - _DISTINCT_SHARE:
        return seen  # on discrete inputs different classes share examples too
    ways = len(tasks.schema.classes or ())
    renumbered = (replace(distinct, y=0 * distinct.y + number) for number in range(ways))
    hits = np.any([np.isin(point_hashes(each), known) for each in renumbered], 0)
    counts = pd.Series(hits).groupby(examples["class"].to_numpy()).agg(["sum", "size"])
    collisions = counts["size"] * ways * len(known) / 2**32
    chance = special.pdtrc((counts["sum"] - 1).clip(0), collisions).where(counts["sum"] > 0, 1.0)
    return seen | np.isin(classes, counts.index[chance * len(counts) < math.exp(-_MARGIN)])


def _classes_named_before(seen: Sequence[Seen], tasks: Tasks) -> np.ndarray:
    """Two pools may both number their classes from 0, so namesakes must also lie together."""
    if "classes" not in tasks.task_extras:
        return np.empty(0, np.int64)
    names, centres = _class_centres(tasks)
    found = [names[:0]]
    for each in seen:
        if each.tasks is None or "classes" not in each.tasks.task_extras or not len(each.tasks.y):
            continue
        old_names, old = _class_centres(each.tasks)
        common, i, j = np.intersect1d(names, old_names, return_indices=True)
        if len(common) > 2:
            spread = centres[i].var(0, ddof=1) + old[j].var(0, ddof=1)
            ratio = np.square(centres[i] - old[j]).mean(0).sum() / max(spread.sum(), 1e-300)
            # For unrelated classes the ratio is near 1, with one degree of freedom each or more.
            if special.fdtr(len(common), 2 * len(common) - 2, ratio) < math.exp(-_MARGIN):
                found.append(common)
    return np.concatenate(found)


def _class_centres(tasks: Tasks) -> tuple[np.ndarray, np.ndarray]:
    """The classes that `few_shot_tasks` recorded, and the mean of a few projections of each."""
    classes = tasks.task_extras["classes"].numpy()[tasks.owners, tasks.y.long().numpy()]
    points = np.unique(tasks.rows, return_index=True)[1]
    points = points[pd.Series(points).groupby(classes[points]).cumcount() < _EXAMPLES_A_CLASS]
    x = tasks.x[points].reshape(len(points), -1).double().numpy()
    directions = mixed(np.arange(x.shape[1] * _PROJECTIONS, dtype=np.uint64)) / 2**64 - 0.5
    means = pd.DataFrame(x @ directions.reshape(-1, _PROJECTIONS)).groupby(classes[points]).mean()
    return means.index.to_numpy(), means.to_numpy()


class _Matches(NamedTuple):
    """For each task, the log odds that its closest match is a copy, and whether it equals one."""

    odds: np.ndarray
    is_twin: np.ndarray

    def highest_by_chance(self) -> float:
        strays = self.is_twin & (self.is_twin.sum() <= 2 * _STRAY_TWINS)
        return float(self.odds[~strays].max(initial=0.0))


def _tables(
    hashes: np.ndarray, sizes: np.ndarray, earlier: int
) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
    """Which earlier and which new task holds which point, and −ln P(a task holds that point)."""
    columns = np.unique(hashes, return_inverse=True)[1]
    table = sparse.csr_array((np.ones(len(hashes), bool), (_owners(sizes), columns)))
    table.resize(len(sizes), table.shape[1])
    old, new = table[:earlier], table[earlier:]
    holders = np.stack([part.sum(0) for part in (old, new)])
    # Good and Turing's estimate of how often a point that was met once comes again.
    again = min(1.0, (2 * (holders == 2).sum() + 1) / ((holders == 1).sum() + 1))
    others = np.maximum(holders.sum(0) - 2, 0)
    surprise = -np.log(np.minimum((others + again) / max(len(sizes) - 2, 1), 1.0))
    # The commonest points cost the most to compare, and say the least.
    controls = np.stack([part[:_CONTROL_TASKS].sum(0) for part in (old, new)])
    work = holders.prod(0) + (holders * (controls * (holders > 1))).sum(0)
    order = np.argsort(others, kind="stable")
    kept = np.sort(order[work[order].cumsum() <= _MOST_COMPARISONS + len(hashes)])
    return old[:, kept], new[:, kept], surprise[kept]


def _closest(
    asked: sparse.csr_array, among: sparse.csr_array, surprise: np.ndarray, itself: bool = False
) -> _Matches:
    """Compare each task `asked` with all `among` others, or with all but `itself`."""
    pairs = sparse.coo_array(among.astype(float) @ asked.T)
    keep = (pairs.row != pairs.col) | (not itself)
    others, rows, shared = pairs.row[keep], pairs.col[keep], pairs.data[keep]
    if not len(rows):
        return _Matches(np.zeros(asked.shape[0]), np.zeros(asked.shape[0], bool))

    def over_shared(weights: np.ndarray) -> np.ndarray:
        return sparse.csr_array(among @ asked.multiply(weights).T)[others, rows]

    sizes = np.stack([np.diff(asked.indptr)[rows], np.diff(among.indptr)[others]])
    smaller = sizes.min(0)
    # Like tasks share many common points. So unless one task holds the whole of the other, only
    # the rarest points count, in a likelihood ratio for a copy that keeps some `share` of them.
    share = shared / smaller
    partly = over_shared(surprise * (surprise == surprise.max()))
    partly -= smaller * (special.entr(share) + special.entr(1 - share))
    ratio = np.where(shared == smaller, over_shared(surprise), partly)
    odds, is_twin = np.zeros(asked.shape[0]), np.zeros(asked.shape[0], bool)
    np.maximum.at(odds, rows, ratio)
    is_twin[rows[shared == sizes.max(0)]] = True
    return _Matches(odds, is_twin)


def _exceeds(events: np.ndarray, control: np.ndarray) -> bool:
    """Whether `events` are commoner than in the `control` beyond doubt, by Fisher's exact test."""
    if events.mean() <= control.mean():
        return False
    from scipy.stats import fisher_exact  # which takes half a second

    table = [[mask.sum(), (~mask).sum()] for mask in (events, control)]
    return bool(fisher_exact(table, alternative="greater").pvalue < _CHANCE)


# Tasks against one another.


def copies(tasks: Tasks) -> np.ndarray:
    """A mask over `tasks`, true where one repeats an earlier one, and not by chance."""
    tasks, mask = tasks[filled := tasks.sizes > 0], np.zeros(len(tasks), bool)
    hashes = point_hashes(tasks)
    sums = pd.DataFrame(
        {"sum": _sums(mixed(hashes.astype(np.uint64)), tasks.sizes), "label": tasks.labels}
    )
    equal = sums.duplicated("sum").to_numpy()
    others = hashes[np.repeat(~equal, tasks.sizes)]
    # Where points hardly ever repeat, whole tasks do not either. Elsewhere the label must tell.
    are_distinct = len(np.unique(others)) >= _DISTINCT_SHARE * len(others)
    mask[filled] = equal & (tasks.sizes > 1) if are_distinct else sums.duplicated()
    return mask


def joined(count: int, owners: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """A number for each of `count` owners, the same for all that a chain of equal keys links."""
    from scipy.sparse.csgraph import connected_components

    nodes = count + np.unique(keys, return_inverse=True)[1]
    size = nodes.max(initial=count - 1) + 1
    graph = sparse.coo_array((np.ones(len(nodes), bool), (owners, nodes)), (size, size))
    return pd.factorize(connected_components(graph, directed=False)[1][:count])[0]


def overlapping(tasks: Tasks) -> np.ndarray:
    """A number for each task, the same for those that were cut from common data."""
    tasks = measured(tasks)
    if tasks.schema.classes or not len(tasks.y):
        return np.arange(len(tasks))
    y = _first_target(tasks)
    links = _windows(tasks, y), _shared_points(tasks, y)
    return joined(len(tasks), *map(np.concatenate, zip(*links, strict=True)))


def measured(tasks: Tasks) -> Tasks:
    """The tasks without the rows that have no target."""
    if "observed" not in tasks.extras or not len(tasks.y):
        return tasks
    return tasks.select_points(tasks.extras["observed"].reshape(len(tasks.y), -1).any(1).numpy())


def sliding(tasks: Tasks, codes: np.ndarray) -> np.ndarray:
    """`codes`, joined where tasks begin as the one before ends, far more often than the reverse.

    Only rises and falls are compared. So this finds windows of classes, of small counts and of
    rescaled values, in which no single overlap proves anything.
    """
    tasks, earlier = measured(tasks), np.flatnonzero(np.diff(codes))
    sizes = (tasks.sizes - 1).clip(0)
    if not len(earlier) or not sizes.any():
        return codes
    moves = np.sign(np.diff(_first_target(tasks)))[np.diff(tasks.owners) == 0]
    heads, tails = _heads_and_tails(moves, sizes)
    ends, counts = sizes.cumsum(), np.minimum(sizes[earlier], sizes[earlier + 1])
    pairs, places = np.arange(len(counts)).repeat(counts), ragged_arange(counts)

    def longest(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        equal = (
            tails[ends[first][pairs] - 1 - places] == heads[(ends - sizes)[second][pairs] + places]
        )
        lengths = np.zeros(len(counts), int)
        np.maximum.at(lengths, pairs[equal], places[equal] + 1)
        return lengths

    along, against = longest(earlier, earlier + 1), longest(earlier + 1, earlier)
    if (along < against).sum() > (along > against).sum():  # the latest window may stand first
        along, against = against, along
    if (
        special.bdtr((along < against).sum(), (along != against).sum(), 0.5) > _CHANCE
    ):  # the sign test
        return codes
    linked = earlier[(along > np.quantile(against, 0.99)) | (along >= max(np.median(along), 1))]
    owners = np.concatenate([np.arange(len(codes)), linked + 1])
    return joined(len(codes), owners, np.concatenate([codes, codes[linked]]))


def _heads_and_tails(values: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Polynomial hashes, modulo 2⁶⁴, of a task's values up to each one, and from it on."""

    def powers(base: int) -> np.ndarray:
        return np.full(sizes.max(), base, np.uint64).cumprod()[ragged_arange(sizes)]

    terms = mixed(pd.factorize(values)[0].astype(np.uint64)) * powers(_BASE)
    heads = _running(terms, sizes)
    rest = heads[sizes.cumsum().repeat(sizes) - 1] - heads + terms
    return heads, rest * powers(pow(_BASE, -1, 2**64)) * np.uint64(_BASE)


def _windows(tasks: Tasks, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs of targets that end one task and begin another, whatever their inputs: owners, keys."""
    owners, places = tasks.owners, ragged_arange(tasks.sizes)
    heads, tails = _heads_and_tails(y, tasks.sizes)
    telling = _evidence(tasks, y) > math.log(len(y) * len(tasks)) + _MARGIN
    is_part = places < tasks.sizes[owners] - 1  # equal whole tasks are copies, or chance
    common = np.union1d(
        np.intersect1d(heads[telling], tails[places > 0]),
        np.intersect1d(heads[telling & is_part], tails),
    )
    keys = np.concatenate([heads, tails])
    found = np.isin(keys, common)
    return np.tile(owners, 2)[found], keys[found]


def _evidence(tasks: Tasks, y: np.ndarray) -> np.ndarray:
    """For each point, the log odds against meeting its task's targets up to there by chance.

    A value surprises only if neither it nor the step to it is common, or was met in its task.
    """
    steps = np.round(np.diff(y, prepend=y[0]) / max(float(np.abs(y).max()), 1e-30), 6)
    of_steps = np.where(ragged_arange(tasks.sizes), _surprise(steps, tasks.owners), np.inf)
    surprise = np.minimum(_surprise(y, tasks.owners), of_steps)
    # Frequencies cannot show how rare a value is that was measured to many digits.
    return _running(surprise, tasks.sizes) * (2 if _is_fine_grained(y) else 1)


def _running(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    totals = values.cumsum()
    return totals - (totals - values)[(sizes.cumsum() - sizes).repeat(sizes)]


def _first_target(tasks: Tasks) -> np.ndarray:
    return tasks.y.reshape(len(tasks.y), -1)[:, 0].float().numpy()


def _surprise(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
    codes = pd.factorize(values)[0]
    again = pd.Index(owners * len(values) + codes).duplicated()
    return np.where(again, 0.0, np.log(len(values) / np.bincount(codes)[codes]))


def _shared_points(tasks: Tasks, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points that several tasks hold, in any order: owners, keys.

    Targets that are equal by chance mostly differ in their inputs. If they do not, as wages that
    are round sums over a year's prices, two tasks still share only a point here and there.
    """
    points = pd.DataFrame({"y": y, "point": point_hashes(tasks), "owner": tasks.owners})
    points = points[points["y"].duplicated(keep=False)]
    counts = points.groupby("y").nunique()
    counts = counts[(counts["owner"] > 1) & (counts["owner"] <= max(2, _NEARLY_ALL * len(tasks)))]
    shared = counts.index[counts["point"] == 1]
    is_real = len(shared) >= max(_FEWEST_SHARED, _NEARLY_ALL * len(counts)) and _is_fine_grained(y)
    points = points[points["y"].isin(shared) & is_real].drop_duplicates()
    pairs = points.assign(other=points.groupby("y")["owner"].shift()).dropna()
    if pairs.duplicated(["owner", "other"], keep=False).mean() < 0.5:
        points = points[:0]
    return points["owner"].to_numpy(), points["point"].to_numpy(np.uint64)


def _is_fine_grained(values: np.ndarray) -> bool:
    """Whether the distinct values lie at all distances, and not on a grid that they fill."""
    gaps = np.diff(np.unique(values))
    return len(gaps) > 1 and bool(10 * np.quantile(gaps, 0.02) < np.median(gaps))


def classes_of(tasks: Tasks) -> np.ndarray | None:
    """Each point's class in the pool from which N-way tasks were drawn; None if they were not.

    `few_shot_tasks` records them. Otherwise they show in examples that recur, always in the
    same company, under whatever number a task gives their class.
    """
    if not tasks.schema.classes or not len(tasks.y):
        return None
    owners, y, ways = tasks.owners, tasks.y.long().numpy(), len(tasks.schema.classes)
    if "classes" in tasks.task_extras:
        return tasks.task_extras["classes"].numpy()[owners, y]
    examples = point_hashes(tasks, y=False)
    held = pd.DataFrame({"example": examples, "owner": owners}).drop_duplicates()
    if held["example"].duplicated().mean() < 0.1:
        return None
    if math.prod(tasks.x.shape[1:]) < _MANY_FEATURES and not any(
        map(_is_fine_grained, tasks.x.reshape(len(y), -1).float().numpy().T)
    ):
        return None
    classes = joined(len(tasks) * ways, owners * ways + y, examples)[owners * ways + y]
    counts = pd.DataFrame({"y": y, "class": classes}).groupby(owners).nunique().query("y > 1")
    return classes if (counts["class"] == counts["y"]).mean() >= _NEARLY_ALL else None


# A context against its query.


class Repeats(NamedTuple):
    """Query points that stand in their own context, and not by chance.

    Attributes:
        are_everywhere: contexts and queries repeat their own points about as often.
    """

    tasks: np.ndarray
    are_everywhere: bool


def repeats(episodes: Episodes) -> Repeats | None:
    """Find a context that gives its query away. Replicates may agree, but only so often."""
    context, query = parts = [measured(part) for part in episodes]
    if not len(context.y) or not len(query.y):
        return None

    def keys(*columns: np.ndarray) -> list[np.ndarray]:
        pairs = zip(parts, columns, strict=True)
        return [mixed(mixed(c.astype(np.uint64)) + p.owners.astype(np.uint64)) for p, c in pairs]

    points = keys(*map(point_hashes, parts))
    equal, equal_within = _pairs(*points)
    if not equal:
        return None
    same_input, _ = _pairs(*keys(*(point_hashes(part, y=False) for part in parts)))
    _, same_target = _pairs(*keys(*(point_hashes(part, x=False) for part in parts)))
    across, within = _pairs(context.owners, query.owners)
    chance = (same_target + 1) / (within + 2)  # that two of a task's targets agree

    def all_agree(agreeing: int, count: int) -> bool:
        return agreeing >= 0.98 * count and agreeing * math.log(chance) < -_MARGIN

    rows = keys(context.rows, query.rows)
    same_row, _ = _pairs(*(row + point for row, point in zip(rows, points, strict=True)))
    are_one_row = all_agree(same_row, _pairs(*rows)[0])
    are_too_many = chance < 1e-3 and equal > 100 * chance * same_input + _FEWEST_SHARED
    if not (are_one_row or are_too_many or all_agree(equal, same_input)):
        return None
    holders = np.unique(query.owners[np.isin(points[1], points[0])])
    return Repeats(holders, not are_one_row and 5 * equal_within * across > equal * within)


def _pairs(first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
    """How many pairs of equal keys there are across two arrays, and within them."""
    distinct, codes = np.unique(np.concatenate([first, second]), return_inverse=True)
    a, b = (np.bincount(part, minlength=len(distinct)) for part in np.split(codes, [len(first)]))
    return int(a @ b), int(a @ (a - 1) + b @ (b - 1)) // 2


# Hashes, which stay in memory.


def point_hashes(tasks: Tasks, *, x: bool = True, y: bool = True) -> np.ndarray:
    """32 bits for each point, taken in single precision so that a change of format keeps them.

    Without `x` or `y` they are those of the targets or of the inputs alone.
    """
    widths = [math.prod(part.shape[1:]) for part in (tasks.x, tasks.y)]
    factors = np.split(mixed(np.arange(sum(widths), dtype=np.uint64)) | np.uint64(1), widths[:1])
    hashes, extras = np.empty(len(tasks.x), np.uint32), tasks.extras
    # What fills a gap depends on the other rows, so gaps count as zeros.
    inputs = tasks.x.masked_fill(extras["gaps"] > 0, 0) if "gaps" in extras else tasks.x
    targets = tasks.y * extras["observed"] if "observed" in extras else tasks.y
    parts = [(inputs, factors[0])] * x + [(targets, factors[1])] * y
    step = max(1, _NUMBERS_AT_ONCE // sum(widths))
    for start in range(0, len(hashes), step):
        rows = slice(start, start + step)
        total = np.zeros(len(hashes[rows]), np.uint64)
        for part, factor in parts:
            single = part[rows].float().numpy() + np.float32(0)  # adding 0 turns −0 into 0
            total += (
                single.view(np.uint32).reshape(len(total), len(factor)).astype(np.uint64) @ factor
            )
        hashes[rows] = mixed(total) >> np.uint64(32)
    return hashes


def _sums(hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The sum of the hashes of each task that has any."""
    return np.add.reduceat(hashes, (np.cumsum(sizes) - sizes)[sizes > 0], dtype=np.uint64)


def mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64, in which every bit of a number affects every bit of the result."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


def _owners(sizes: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(sizes)), sizes)
