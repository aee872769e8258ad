"""Classes or scores that have an order, but no distances."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid, pad

from ..errors import InputError, ModelError
from ..parts import Sizes, Tree, check_scales
from ..settings import check_count
from ..tasks import Schema, Tasks
from .base import Smooth, column_means

_MOST_LEVELS = 101
# Beyond the outer cutpoints, so far out that a logistic variable never gets there.
_OUTSIDE = 1e4


@dataclass(frozen=True)
class Ordinal(Smooth):
    """Ordered levels, by the cumulative logit P(y ≤ level k) = sigmoid(cutpoint k − f).

    The middle cutpoint is 0, since f has an intercept, and the gaps between cutpoints are learned.
    For an ordered category a prediction has `probabilities`; for whole-number scores it has means,
    quantiles and intervals in those scores.

    Args:
        scores: the possible numbers, rising; by default those in the training tasks. Any other has
            probability 0, and in a context counts as either of its neighbours.
        classes: the number of an ordered category's classes, which is read from the tasks.
        spread: the hyper-prior's sd of each gap's logarithm. The medians make all levels about
            equally likely at f = 0.
    """

    scores: tuple[int, ...] | None = None
    classes: int | None = None
    spread: float = 1.0

    takes_classes = is_log_concave = True
    link = "the log odds that {target} lies above each threshold a|b"

    def __post_init__(self) -> None:
        check_scales(self)
        if self.classes is not None:
            check_count("classes", self.classes, 2)
        if self.scores is not None:
            given: Any = self.scores
            scores = tuple(given) if isinstance(given, range | list | tuple) else ()
            whole = all(isinstance(each, Real) and float(each).is_integer() for each in scores)
            if len(scores) < 2 or not whole or not _rise(scores):
                raise InputError(f"scores must be two or more rising whole numbers, not {given!r}.")
            object.__setattr__(self, "scores", tuple(map(int, scores)))

    @property
    def levels(self) -> tuple[int, ...]:
        """The values that y can take: the scores, or the classes' indices."""
        if not (self.scores or self.classes):
            raise ModelError("Ordinal takes its levels from the data. Call model.bind(tasks).")
        return self.scores or tuple(range(self.classes or 0))

    def hyper_prior(self, sizes: Sizes) -> Tree:
        count = len(self.levels)
        even = [math.log(k / (count - k)) for k in range(1, count)]
        gaps = [upper - lower for lower, upper in pairwise(even)]
        return {f"gap_{k}": sizes.positive(gap, self.spread) for k, gap in enumerate(gaps, 1)}

    def cutpoints(self, values: Tree) -> Tensor:
        """The cutpoints in rising order, along a new last axis."""
        gaps = [values[f"gap_{k}"] for k in range(1, len(self.levels) - 1)]
        if not gaps:
            return torch.zeros(1)
        sums = pad(torch.stack(gaps, -1), (1, 0)).cumsum(-1)
        return sums - sums[..., self._middle, None]

    def unwarped(self, values: Tree, f: Tensor) -> Distribution:
        edges = self._edges(values, f)
        return self.of_logits(_log_between(edges[..., :-1], edges[..., 1:], f[..., None]))

    def of_logits(self, logits: Tensor) -> Distribution:
        """The distribution whose levels have these log probabilities, up to a constant."""
        index = dist.Categorical(logits=logits)
        return _Scored(index, torch.tensor(self.scores).to(logits)) if self.scores else index

    def warped_log_prob(self, values: Tree, f: Tensor, warped: Tensor) -> Tensor:
        return _log_between(*self._around(values, warped), f)

    def peak(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = self._around(values, y)
        centre = (lower.maximum(upper - 4) + upper.minimum(lower + 4)) / 2
        centre = centre.where(lower > -_OUTSIDE, upper - 2).where(upper < _OUTSIDE, lower + 2)
        return centre, torch.full_like(centre, 0.25)

    def readable(self, values: Tree) -> Tree:
        return {f"cutpoint {k}": cut for k, cut in enumerate(self.cutpoints(values).unbind(-1), 1)}

    def sized(self, tasks: Tasks) -> Self:
        if classes := tasks.schema.classes:
            return replace(self, scores=None, classes=max(2, len(classes)))
        if self.scores:
            known = torch.isin(tasks.y, torch.tensor(self.scores).to(tasks.y))
            self._refuse(tasks, ~known, f"the scores {self.scores}", "add the score")
            return self
        self.check_targets(tasks)
        seen = tasks.y[tasks.extras.get("observed", ...)].unique().tolist()
        if not 2 <= len(seen) <= _MOST_LEVELS:
            raise InputError(
                f"Ordinal takes 2 to {_MOST_LEVELS} distinct scores, and "
                f"{tasks.schema.y_columns[0]!r} has {len(seen)}. Choose another likelihood."
            )
        return replace(self, scores=tuple(seen), classes=None)

    def statistics(self) -> dict[str, Any]:
        return {"ordinal_scores": self.scores} if self.scores else {}

    def attach(self, schema: Schema, scores: tuple[int, ...] | None) -> Self:
        if classes := schema.classes:
            return replace(self, scores=None, classes=max(2, len(classes)))
        return replace(self, scores=scores, classes=None) if scores and not self.scores else self

    def level(self, tasks: Tasks) -> Tensor:
        return column_means(tasks, (tasks.y > self.levels[self._middle]).double()).logit(eps=0.01)

    def check_targets(self, tasks: Tasks) -> None:
        column, classes = tasks.schema.targets[0], tasks.schema.classes
        if not classes:
            cure = "make the column an ordered category"
            self._refuse(tasks, tasks.y != tasks.y.round(), "whole-number scores", cure)
        elif not (column.ordered or len(classes) <= 2 or _rise(classes)):
            raise InputError(
                f"The classes of {column.name!r} have no order. Give them one with "
                "pd.Categorical(column, categories=[lowest, …, highest], ordered=True)."
            )

    @property
    def _middle(self) -> int:
        return (len(self.levels) - 2) // 2

    def _edges(self, values: Tree, like: Tensor) -> Tensor:
        cutpoints = self.cutpoints(values).to(like)
        return pad(pad(cutpoints, (1, 0), value=-_OUTSIDE), (0, 1), value=_OUTSIDE)

    def _around(self, values: Tree, y: Tensor) -> tuple[Tensor, Tensor]:
        """The cutpoints below and above each target."""
        cutpoints, levels = self.cutpoints(values).to(y), torch.tensor(self.levels).to(y)
        lower = cutpoints.where(y[..., None] >= levels[1:], -_OUTSIDE).amax(-1)
        return lower, cutpoints.where(y[..., None] <= levels[:-1], _OUTSIDE).amin(-1)


class _Scored(dist.TorchDistribution):
    """The score at a random index."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, index: Any, scores: Tensor) -> None:
        super().__init__(index.batch_shape, validate_args=False)
        self.index, self.scores = index, scores

    @property
    def support(self) -> Any:
        return constraints.integer_interval(self.scores[0], self.scores[-1])

    @property
    def mean(self) -> Tensor:
        return self.index.probs @ self.scores

    @property
    def variance(self) -> Tensor:
        return (self.index.probs * (self.scores - self.mean[..., None]).square()).sum(-1)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.index.logits.where(y[..., None] == self.scores, -math.inf).amax(-1)

    def cdf(self, y: Tensor) -> Tensor:
        return (self.index.probs * (self.scores <= y[..., None])).sum(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.scores[self.index.sample(sample_shape)]


def _log_between(lower: Tensor, upper: Tensor, f: Tensor) -> Tensor:
    """ln(sigmoid(upper − f) − sigmoid(lower − f)), without cancellation."""
    width = (upper - lower).clamp(min=torch.finfo(f.dtype).eps)
    return logsigmoid(upper - f) + logsigmoid(f - lower) + (-(-width).expm1()).log()


def _rise(labels: tuple[Any, ...]) -> bool:
    return all(isinstance(each, Real) for each in labels) and all(
        a < b for a, b in pairwise(labels)
    )
