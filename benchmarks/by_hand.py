"""The log targets of three models, batched by hand in torch: no Pyro and no `vmap`.

Each function takes a fitted posterior and returns a function from z, (K, D), and a batch of tasks
to the log target, (K,). `benchmarks.speed` checks them against the library and times both.
"""

import math

import torch
from pyro_pacoh.families.bnn.gaussian import GaussianProblem

from pyro_pacoh.families.bnn.response import NOISE_FLOOR
from pyro_pacoh.inference.target import Target
from pyro_pacoh.inference.vi import mirrored_noise
from pyro_pacoh.model.proposal import at_the_mode
from tests.conjugate import SPREAD

LOG_2PI = math.log(2 * math.pi)


def _normal(value, loc, scale):
    return -((value - loc) / scale).square() / 2 - math.log(scale) - LOG_2PI / 2


def _with_hyper_prior(posterior, log_evidence):
    """All three hyper-priors are Gaussian in unconstrained space."""
    centre, spread = posterior.chains[0].centre, posterior.chains[0].spread
    constant = spread.log().sum() + centre.numel() * LOG_2PI / 2
    sizes = {name: value[0].numel() for name, value in posterior.phis.items()}
    count = posterior.temperatures.tasks

    def log_target(z, batch):
        sites = dict(zip(sizes, z.split(list(sizes.values()), -1), strict=True))
        log_prior = -((z - centre) / spread).square().sum(-1) / 2 - constant
        return log_prior + count * log_evidence(sites, batch).mean(-1)

    return log_target


def gp(posterior):
    """The default `GP`."""
    hidden, limit = posterior.model.network.hidden, posterior.model.likelihood.warp.limit

    def log_evidence(sites, batch):
        tasks, points, inputs = batch.x.shape
        x, y, mask = batch.x.reshape(1, -1, inputs), batch.y.reshape(1, -1), batch.mask.flatten()
        shapes = list(zip((inputs, *hidden), hidden, strict=False))
        pieces = sites["network.weights"].split([n for a, b in shapes for n in (a * b, b)], -1)
        features = x
        for shape, weight, bias in zip(shapes, pieces[::2], pieces[1::2], strict=True):
            features = (features @ weight.view(-1, *shape) + bias[:, None]).tanh()

        def head(name):
            return features @ sites[name].view(len(features), hidden[-1], -1)

        def by_task(values):
            return values.unflatten(1, (tasks, points))

        ones_and_x = torch.nn.functional.pad(x, (1, 0), value=1.0)
        line = ones_and_x @ sites["mean.linear.coefficients"][..., None]
        mean = (line + head("mean.learned.weights"))[..., 0]
        noise = (sites["likelihood.noise"] + head("log_noise.weights")[..., 0]).exp()
        warped = x + head("kernel.se.warp_weights")
        u = by_task(warped / sites["kernel.se.lengthscale"].exp()[:, None])
        norms = u.square().sum(-1, keepdim=True)
        size = head("kernel.se.amplitude_weights") + sites["kernel.se.amplitude"][:, None]
        size = by_task(size.exp())
        slopes = by_task(ones_and_x * sites["kernel.linear.amplitude"].exp()[:, None])
        learned = by_task(head("kernel.linear2.feature_weights")) / math.sqrt(2)
        smooth = size * size.mT * (u @ u.mT - (norms + norms.mT) / 2).exp()
        covariance = smooth + slopes @ slopes.mT + learned @ learned.mT

        slant = (limit * (sites["likelihood.skew"] / limit).tanh()).tanh()
        centre, width = sites["likelihood.skew_centre"], sites["likelihood.skew_width"].exp()
        high, low = (slant * (end - centre).hypot(width) for end in (1, -1))
        gain, offset = 1 + (low - high) / 2, y - centre
        radius = offset.hypot(width)
        bent = (offset - slant * radius + centre + (low + high) / 2) / gain
        constants = ((1 - slant * offset / radius) / gain / noise).log() - LOG_2PI / 2

        weights = by_task(mask / noise)[..., None]
        root = torch.linalg.cholesky(weights * weights.mT * covariance + torch.eye(points))
        residual = weights * by_task(bent - mean)[..., None]
        misfit = torch.linalg.solve_triangular(root, residual, upper=False).square().sum((-2, -1))
        before = 1 + sites["task_scale.df_above_2"].exp() / 2
        after = before + batch.sizes / 2
        return (
            by_task(mask * constants).sum(-1)
            - root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
            + (after.lgamma() - after * (before + misfit / 2).log())
            - (before.lgamma() - before * before.log())
        )

    return _with_hyper_prior(posterior, log_evidence)


def bnn(posterior):
    """The default `BNN`. The integral over its last layer is already plain batched torch."""
    network, facts = posterior.model.net, posterior.model.data.facts
    frequencies = facts["state.frequencies"]

    def log_evidence(sites, batch):
        shape, mask = batch.mask.shape, batch.mask.flatten()
        x, shared = batch.x.flatten(0, 1), network.shared.named(sites["shared"])
        hidden = x
        for layer in ("hidden.0", "hidden.2", "hidden.4"):
            hidden = (
                hidden @ shared[f"{layer}.weight"].mT + shared[f"{layer}.bias"][:, None]
            ).tanh()
        angles = (x * shared["log_frequency"].exp()[:, None]) @ frequencies
        waves = [wave(band) for band in angles.chunk(2, -1) for wave in (torch.sin, torch.cos)]
        direct = torch.nn.functional.pad(x, (0, 1), value=1.0).expand(len(hidden), -1, -1)
        last = torch.cat([hidden, *waves, direct], -1)
        scale = (sites["log_scale"] + sites["group_log_scale"][:, network.own.group]).exp()
        distance = (x @ facts["whitening"]).square().mean(-1, keepdim=True)
        profile = sites["noise.slopes"] @ torch.cat([x.tanh(), ((1 + distance) / 2).log()], -1).T
        weight = (-profile).exp() * mask
        residual = batch.y.flatten() - (last @ sites["loc"][..., None])[..., 0]
        problem = GaussianProblem(
            (last * scale[:, None] * weight[..., None]).unflatten(1, shape),
            (residual * weight).unflatten(1, shape),
            batch.sizes,
            torch.ones(()),
            sites["noise.loc"],
            sites["noise.log_scale"].exp(),
            NOISE_FLOOR**2,
        )
        return problem.log_evidence().float() - (profile * mask).unflatten(1, shape).sum(-1)

    return _with_hyper_prior(posterior, log_evidence)


def _linear_terms(w, center, batch, noise):
    """The log prior and log likelihood of w, (K, B, L, 2)."""
    terms = _normal(batch.y[:, None], w @ batch.x.mT, noise) * batch.mask[:, None]
    return _normal(w, center[:, None, None], SPREAD).sum(-1), terms.sum(-1)


def linear_by_prior_sampling(posterior, noise=0.3):
    """The hand-written linear model, with `PriorSampling`."""
    count = posterior.objective.evidence.samples

    def log_evidence(sites, batch):
        center = sites["center"]
        w = center[:, None, None] + SPREAD * torch.randn(len(batch.x), count, 2)
        return _linear_terms(w, center, batch, noise)[1].logsumexp(-1) - math.log(count)

    return _with_hyper_prior(posterior, log_evidence)


def linear_by_importance_sampling(posterior, noise=0.3):
    """Likewise with `ImportanceSampling`. Only the density is by hand; the search is the same."""
    count = posterior.objective.evidence.samples

    def log_evidence(sites, batch):
        center, fixed = sites["center"], sites["center"].detach()
        start = fixed[:, None, None].expand(-1, len(batch.x), 1, -1)
        gibbs = Target(
            lambda w: sum(_linear_terms(w, fixed, batch, noise)), start, 0 * start + SPREAD
        )
        found = at_the_mode(gibbs, torch.zeros_like(start))
        draws = mirrored_noise((len(batch.x), count, 2), center)
        log_proposal = -(draws.square() + LOG_2PI).sum(-1) / 2 - found.log_volume
        w, log_proposal = gibbs.unstandardise(found.at(draws)), log_proposal - 2 * math.log(SPREAD)
        log_weights = sum(_linear_terms(w, center, batch, noise)) - log_proposal
        return log_weights.logsumexp(-1) - math.log(count)

    return _with_hyper_prior(posterior, log_evidence)
