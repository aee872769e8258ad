"""The proposal of importance sampling: a Gaussian at the mode of each Gibbs posterior."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..inference.target import Target
from ..inference.vi import mirrored_noise
from ..runtime.tracing import Sites
from ..tasks import Batch
from .adaptation import TaskModel, tempered
from .cubature import cubature
from .high_dimensions import draw_near_mode
from .laplace import laplace
from .sparsity import Sparsity

# Up to this many latents, Newton's method can afford an eigendecomposition at each step.
MOST_FOR_EIGEN = 32
_LEAST_DRAWS_FOR_A_CHOICE = 16
_HESSIAN_ENTRIES_AT_ONCE = 4_000_000
_LEAST_ENTRIES_FOR_SPARSITY = 200_000


def near_the_mode(
    model: TaskModel,
    phis: Sites,
    batch: Batch,
    power: Tensor,
    count: int,
    shared: bool,
    quadrature: bool,
) -> tuple[Tensor, Tensor]:
    """Draws z, (K, B, L, D), and ln q(z). Priors share their noise, unless tasks do."""
    hypotheses, capabilities = model.hypotheses, model.data.capabilities
    with torch.no_grad():
        centre, spread = hypotheses.over(lambda phi: hypotheses.typical_by_choice(phi, batch), phis)
    priors, tasks, choices, size = centre.shape
    if choices > 1:
        count = max(count // choices, min(count, _LEAST_DRAWS_FOR_A_CHOICE))
    shape = (priors, 1, count, size) if shared else (1, tasks, count, size)
    noise, log_shares = cubature(shape, power) if quadrature else (mirrored_noise(shape, power), 0)
    if size <= MOST_FOR_EIGEN and not (capabilities.discrete or capabilities.grows):
        target = Target(tempered(model, phis, batch, power), centre, spread)
        mode, root, log_volume = laplace(target)
        return mode + noise @ root, _log_normal(noise).sum(-1) - log_volume - log_shares
    entries = priors * choices * size * max(size, batch.x.shape[1])

    def target_of(rows: slice, some: slice) -> Target:
        own = {name: value[rows] for name, value in phis.items()}
        log_joint = tempered(model, own, batch.take(some), power[some])
        return _relaxed(log_joint, centre[rows, some, :, None], spread[rows, some, :, None])

    sparsity, largest = None, int(batch.sizes.argmax())
    if size > MOST_FOR_EIGEN and tasks * entries > _LEAST_ENTRIES_FOR_SPARSITY:
        sparsity = Sparsity.of(target_of(slice(1), slice(largest, largest + 1)))
    step, noise = max(1, _HESSIAN_ENTRIES_AT_ONCE // entries), noise.expand(-1, tasks, -1, -1)
    parts = [
        draw_near_mode(target_of(slice(None), some), noise[:, some, None], sparsity)
        for some in (slice(start, start + step) for start in range(0, tasks, step))
    ]
    z, log_proposal = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    is_discrete = spread[..., None, :] == 0
    log_proposal = log_proposal - _log_normal(z).where(is_discrete, 0).sum(-1) - math.log(choices)
    return z.where(~is_discrete, centre[..., None, :]).flatten(2, 3), (
        log_proposal - log_shares
    ).flatten(2, 3)


def _relaxed(log_joint: Callable[[Tensor], Tensor], centre: Tensor, spread: Tensor) -> Target:
    """A target of batch shape (K, B, C), with a standard normal in place of each discrete entry."""
    free = spread > 0

    def relaxed(z: Tensor) -> Tensor:
        found = log_joint(z.where(free, centre).flatten(2, 3)).reshape(z.shape[:-1])
        return found + _log_normal(z).where(~free, 0).sum(-1)

    def plain(z: Tensor) -> Tensor:
        return log_joint(z[:, :, 0])[:, :, None]

    return Target(plain if free.all() else relaxed, centre.where(free, 0), spread.where(free, 1))


def _log_normal(noise: Tensor) -> Tensor:
    return -(noise.square() + math.log(2 * math.pi)) / 2
