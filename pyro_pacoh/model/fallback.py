"""Sampling takes over wherever a user's code turns out not to be Gaussian after all.

`bind` can try only some priors and some rows. A ceiling, or a rule for unusual rows, may show
later: at the fitted prior, in a context or in a query. So each of those is tried in its turn.
"""

from collections.abc import Iterator

import torch

from ..inference.svgd import SVGD
from ..runtime.devices import holds_values
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks, group_by_size
from .base import Model
from .gaussian.verification import holds
from .sampling import MOST_FOR_IMPORTANCE, ImportanceSampling
from .solver import Optimised, TaskSolver

_ROWS_OF_A_TASK, _ROWS_AT_ONCE = 128, 20_000


def is_in_doubt(model: Model) -> bool:
    """Whether a Gaussian solver runs on code that is not the library's own."""
    is_read = model.data.capabilities.evidence in ("declared", "probed")
    return is_read and holds_values(model.data.device)


def is_solved_on(model: Model, phis: Sites, batch: Batch) -> bool:
    """Whether the model's own solver is true to its code on these rows, under the first prior."""
    if not is_in_doubt(model) or not (program := model.gaussian) or not batch.mask.numel():
        return True
    whole = batch._replace(mask=torch.ones_like(batch.mask))
    parts = [whole] if program.continues_context else list(_in_parts(whole))
    with isolated(0):
        return holds(program, {name: values[0] for name, values in phis.items()}, parts)


def is_solved_on_tasks(model: Model, phis: Sites, tasks: Tasks) -> bool:
    """`is_solved_on` for each batch."""
    if not is_in_doubt(model):
        return True
    can_pad = model.hypotheses.can_pad_evidence
    groups = group_by_size(tasks.sizes, pad=can_pad, max_points=_ROWS_AT_ONCE)
    return all(is_solved_on(model, phis, model.data.batch(tasks, group)) for group in groups)


def sampler(model: Model) -> TaskSolver:
    """The way to a Gibbs posterior that assumes nothing of the code."""
    is_small = model.hypotheses.size() <= MOST_FOR_IMPORTANCE
    return ImportanceSampling() if is_small else Optimised(SVGD())


def sampled(model: Model) -> Model:
    """The model without its Gaussian reading."""
    evidence = "importance" if sampler(model).gives_evidence else "prior"
    return model.attach(model.data.with_capabilities(evidence=evidence, can_pad_evidence=False))


def _in_parts(batch: Batch) -> Iterator[Batch]:
    """A traced run of a Gaussian process is cubic in its rows."""
    for start in range(0, batch.mask.shape[1], _ROWS_OF_A_TASK):
        yield batch.take(points=slice(start, start + _ROWS_OF_A_TASK))
