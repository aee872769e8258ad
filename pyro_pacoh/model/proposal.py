"""The proposal of importance sampling: a Gaussian at the mode of each Gibbs posterior."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..inference.laplace import Gaussian
from ..inference.newton import Derivatives, Newton, by_autograd, log_normal
from ..inference.target import Target
from ..inference.vi import mirrored_noise
from ..runtime.tracing import Sites
from ..tasks import Batch
from .cubature import cubature
from .solver import TaskModel, tempered
from .sparsity import Sparsity

# Up to this many latents, a search can afford a Hessian at each step.
MOST_FOR_EIGEN = 32
_STEPS_A_HESSIAN, _MOST_STEPS = 4, 50
_TOLERANCE = 0.02  # nats left to gain; importance weights correct what remains
_LEAST_DRAWS_FOR_A_CHOICE = 16
_HESSIAN_ENTRIES_AT_ONCE = 4_000_000
_LEAST_ENTRIES_FOR_SPARSITY = 200_000
_PAIRS_FOR_THE_MEAN = 4


def near_the_mode(
    model: TaskModel,
    phis: Sites,
    batch: Batch,
    power: Tensor,
    count: int,
    shared: bool,
    quadrature: bool,
) -> tuple[Tensor, Tensor]:
    """Draws z, (K, B, L, D), and ln q(z). Priors share their noise, unless tasks do.

    Each of the C combinations of a task's discrete latents has a Gaussian of its own.
    """
    hypotheses = model.hypotheses
    with torch.no_grad():
        centre, spread = hypotheses.over(lambda phi: hypotheses.typical_by_choice(phi, batch), phis)
    priors, tasks, choices, size = centre.shape
    if choices > 1:
        count = max(count // choices, min(count, _LEAST_DRAWS_FOR_A_CHOICE))
    shape = (priors, 1, count, size) if shared else (1, tasks, count, size)
    noise, log_shares = cubature(shape, power) if quadrature else (mirrored_noise(shape, power), 0)
    noise = noise.expand(-1, tasks, -1, -1)
    entries = priors * choices * size * max(size, batch.x.shape[1])

    def target_of(rows: slice, some: slice) -> Target:
        own = {name: value[rows] for name, value in phis.items()}
        log_joint = tempered(model, own, batch.take(some), power[some])
        return _relaxed(log_joint, centre[rows, some, :, None], spread[rows, some, :, None])

    sparsity, largest = None, int(batch.sizes.argmax())
    if size > MOST_FOR_EIGEN and tasks * entries > _LEAST_ENTRIES_FOR_SPARSITY:
        sparsity = Sparsity.of(target_of(slice(1), slice(largest, largest + 1)))

    derivatives = sparsity.derivatives if sparsity else by_autograd

    def drawn(some: slice) -> tuple[Tensor, Tensor]:
        target, own = target_of(slice(None), some), noise[:, some, None]
        found = at_the_mode(target, torch.zeros_like(target.centre), derivatives)
        if size > MOST_FOR_EIGEN or model.data.capabilities.grows:
            found = _towards_the_mean(target, found)
        log_volume = found.log_volume + target.spread.log().sum(-1)
        return target.unstandardise(found.at(own)), log_normal(own).sum(-1) - log_volume

    step = max(1, _HESSIAN_ENTRIES_AT_ONCE // entries)
    parts = [drawn(slice(start, start + step)) for start in range(0, tasks, step)]
    z, log_proposal = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    is_discrete = spread[..., None, :] == 0
    log_proposal = log_proposal - log_normal(z).where(is_discrete, 0).sum(-1) - math.log(choices)
    z = z.where(~is_discrete, centre[..., None, :])
    return z.flatten(2, 3), (log_proposal - log_shares).flatten(2, 3)


def at_the_mode(
    target: Target, u: Tensor, derivatives: Derivatives = by_autograd, radius: float = math.inf
) -> Gaussian:
    """The Laplace approximations of a batch of targets, by searches that start at u."""
    every = 1 if target.size <= MOST_FOR_EIGEN else _STEPS_A_HESSIAN
    newton = Newton(derivatives, every, _TOLERANCE, radius)
    return Gaussian(*newton.find(target, u, steps=_MOST_STEPS))


def _towards_the_mean(target: Target, found: Gaussian) -> Gaussian:
    """One natural-gradient step of variational inference, which is zero for a Gaussian.

    The gap between mode and mean is small for each latent, but adds up over hundreds. Signs serve
    as noise, since their squares are exact.
    """
    signs = torch.randn(_PAIRS_FOR_THE_MEAN, target.size).sign().to(found.mode)
    score = target.at(found.at(torch.cat([signs, -signs]))).score.mean(-2, keepdim=True)
    return found._replace(mode=found.at((score @ found.root.mT).clamp(-1, 1)))


def _relaxed(log_joint: Callable[[Tensor], Tensor], centre: Tensor, spread: Tensor) -> Target:
    """A target of batch shape (K, B, C), with a standard normal in place of each discrete entry."""
    free = spread > 0

    def relaxed(z: Tensor) -> Tensor:
        found = log_joint(z.where(free, centre).flatten(2, 3)).reshape(z.shape[:-1])
        return found + log_normal(z).where(~free, 0).sum(-1)

    def plain(z: Tensor) -> Tensor:
        return log_joint(z[:, :, 0])[:, :, None]

    return Target(plain if free.all() else relaxed, centre.where(free, 0), spread.where(free, 1))
