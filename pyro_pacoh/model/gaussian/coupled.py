"""ln Z under a softmax, by draws from a Gaussian in which the classes' functions are correlated.

Targets tell only the differences between the functions. A posterior that takes these to be
independent must narrow their common level too, and its bound prefers tasks that differ too little.
"""

import torch
from torch import Tensor

from ...likelihoods import Categorical
from ..cubature import cubature
from ..solver import Estimate
from .functions import Functions
from .processes import Dense, LowRank
from .program import TaskPrior
from .targets import Targets, tilt_of

_MOST_LATENTS, _LEAST_DRAWS = 64, 16


def can_couple(prior: TaskPrior) -> bool:
    """Whether there are classes, whose functions have few enough latents together."""
    process = prior.functions.process
    return (
        isinstance(prior.likelihood, Categorical)
        and isinstance(process, LowRank)
        and prior.functions.nugget is None
        and prior.functions.layout.groups[0] * process.features.shape[-1] <= _MOST_LATENTS
    )


def coupled_estimate(
    functions: Functions, targets: Targets, mean: Tensor, variance: Tensor, like: Tensor
) -> Estimate:
    """From the moments of f, (B, m, k), about which the likelihood is taken to be Gaussian."""
    features = functions.process.factored().features  # (B, k, m, r)
    classes, rank = features.shape[-3], features.shape[-1]
    shares, powers = tilt_of(mean, variance, rounds=2)[1].mT, targets.powers.mT

    # Each row's curvature is diag(shares) − shares sharesᵀ, times its power.
    weighted = (powers * shares)[..., None] * features
    joined = (powers.sqrt() * shares)[..., None] * features
    joined = joined.transpose(-3, -2).flatten(-2)
    blocks = (weighted.mT @ features)[..., None, :] * torch.eye(classes).to(mean)[:, None, :, None]
    precision = blocks.flatten(-2).flatten(-3, -2) - joined.mT @ joined
    root = torch.linalg.cholesky(precision + torch.eye(classes * rank).to(mean))
    gap = (mean - functions.mean).mT
    pull = powers * (targets.y.mT - shares + shares * (gap - (shares * gap).sum(-2, keepdim=True)))
    pull = (pull[..., None] * features).sum(-2).flatten(-2)[..., None]

    noise, log_shares = cubature((len(mean), _LEAST_DRAWS, classes * rank), mean)
    whitened = torch.linalg.solve_triangular(root, pull, upper=False) + noise.mT
    latents = torch.linalg.solve_triangular(root.mT, whitened, upper=True)  # (B, k·r, draws)
    f = functions.mean.mT[..., None] + features @ latents.unflatten(-2, (classes, rank))
    log_likelihood = ((powers * targets.y.mT)[..., None] * f.log_softmax(-3)).sum((-3, -2))
    log_ratio = (noise.square().sum(-1) - latents.square().sum(-2)) / 2
    log_volume = root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    return Estimate.from_weights((log_likelihood + log_ratio - log_volume + log_shares).to(like))


def coupling_gain(prior: TaskPrior, targets: Targets, mean: Tensor, variance: Tensor) -> Tensor:
    """What a GP's bound loses, to second order, because q takes the classes to be independent.

    A row's curvature is W = diag(π) − ππᵀ, of which q keeps the diagonal W′. The loss is half of
    ln |I + K W′| − ln |I + K W|. The second takes one matrix for each class, as in Rasmussen and
    Williams (2006), section 3.5.
    """
    process = prior.functions.process
    is_softmax = isinstance(prior.likelihood, Categorical) and prior.functions.nugget is None
    if not (is_softmax and isinstance(process, Dense)):
        return torch.zeros_like(mean.flatten(1).sum(-1))
    shares = tilt_of(mean, variance, rounds=2)[1]
    diagonal, whole = (
        prior.functions.update(mean, targets.powers * each)
        for each in (shares * (1 - shares), shares)
    )
    halves = process.whiten(whole, torch.diag_embed(shares.mT.sqrt()))
    shared = torch.linalg.cholesky((halves.mT @ halves).sum(-3)).diagonal(dim1=-2, dim2=-1)
    return (diagonal.log_det - whole.log_det).sum(-1) / 2 - shared.log().sum(-1)
