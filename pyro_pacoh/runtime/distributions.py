"""Questions about a torch distribution, answered in ways that work under `vmap`."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import scipy.special
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution, Transform, constraints
from torch.overrides import TorchFunctionMode

from ..errors import ModelError
from .batching import batched, is_batching, outside_vmap
from .student import student_cdf

# The samplers that `vmap` cannot take, and the arguments that build each distribution anew.
_UNBATCHED_SAMPLERS: dict[type, tuple[str, ...]] = {
    dist.Beta: ("concentration1", "concentration0"),
    dist.BetaBinomial: ("concentration1", "concentration0", "total_count"),
    dist.Dirichlet: ("concentration",),
    dist.DirichletMultinomial: ("concentration", "total_count"),
    dist.LKJCholesky: ("dim", "concentration"),
    dist.Multinomial: ("total_count", "probs"),
    dist.VonMises: ("loc", "concentration"),
}

# In unconstrained space, each has its `loc` and its `scale`.
LOCATED = (td.Normal, td.LogNormal, td.StudentT, td.Cauchy, td.Laplace)


def shape(fn: Distribution) -> torch.Size:
    """The shape of one draw."""
    return torch.Size(fn.batch_shape + fn.event_shape)  # ImproperUniform keeps plain tuples


def base(fn: Distribution) -> Distribution:
    """`fn` without the wrappers that only regroup, repeat or mask its elements."""
    while isinstance(fn, td.Independent | dist.MaskedDistribution | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def ungrouped(fn: Distribution) -> Distribution:
    """`fn` before `to_event` grouped its elements."""
    while isinstance(fn, td.Independent):
        fn = fn.base_dist
    return fn


def support(fn: Distribution) -> Any:
    """The constraint on one element."""
    found: Any = fn.support
    while (inner := getattr(found, "base_constraint", None)) is not None:
        found = inner
    return found


def bounds(fn: Distribution) -> tuple[Any, Any]:
    """The lower and the upper end of one element's support; None where there is none."""
    found = support(fn)
    if found is constraints.boolean:
        return 0, 1
    return getattr(found, "lower_bound", None), getattr(found, "upper_bound", None)


def inside_support(fn: Distribution, y: Tensor, keep: Tensor) -> Tensor:
    """y, with a feasible value wherever not `keep`. A masked NaN would still spoil a gradient."""
    lower, upper = bounds(fn)
    if lower is None:
        feasible = 0 if upper is None else upper - 1
    elif support(fn).is_discrete:
        feasible = lower
    else:
        feasible = lower + 1 if upper is None else (lower + upper) / 2
    return torch.where(keep, y, feasible).to(y.dtype)


def is_enumerable(fn: Distribution) -> bool:
    """Whether each element has one of a finite number of values."""
    return base(fn).has_enumerate_support


def from_index(fn: Distribution, index: Tensor) -> Tensor:
    """The value of an enumerable distribution that a float index, shaped like its batch, means."""
    inner = base(fn)
    if inner.event_shape:  # one-hot
        return (index[..., None] == torch.arange(inner.event_shape[0]).to(index)).to(index)
    return index.long() if isinstance(inner, td.Categorical) else index


def to_index(fn: Distribution, value: Tensor) -> Tensor:
    """The inverse of `from_index`."""
    return value.argmax(-1) if base(fn).event_shape else value


def element_shape(fn: Distribution) -> torch.Size:
    """The leading axes of a draw, along which its elements are independent."""
    whole = shape(fn)
    return whole[: len(whole) - len(base(fn).event_shape)]


def reshaped(fn: Distribution, batch_shape: torch.Size) -> Distribution:
    """`fn` with its elements laid out anew, as torch's distributions can only `expand`."""
    twin, old = copy.copy(fn.expand(fn.batch_shape)), fn.batch_shape
    for name, part in vars(twin).items():
        if isinstance(part, Tensor) and part.shape[: len(old)] == old:
            vars(twin)[name] = part.reshape(batch_shape + part.shape[len(old) :])
        elif isinstance(part, Distribution) and part.batch_shape[: len(old)] == old:
            vars(twin)[name] = reshaped(part, batch_shape + part.batch_shape[len(old) :])
    Distribution.__init__(twin, batch_shape, fn.event_shape, validate_args=False)
    return twin


def is_real(fn: Distribution) -> bool:
    """Whether every element ranges over the whole real line."""
    return support(fn) is constraints.real


def typical(fn: Distribution, to_support: Transform) -> tuple[Tensor, Tensor]:
    """A centre and a spread of `fn` on the real line. They initialise and scale an optimiser.

    They are read from the parameters, not estimated from draws, so they are the same every time.
    """
    inner: Any = base(fn)
    centre, spread = None, getattr(inner, "reach", None)
    if isinstance(inner, LOCATED):
        centre, spread = inner.loc, inner.scale
    elif isinstance(inner, td.HalfCauchy):
        centre = inner.scale.log()
    else:
        with suppress(NotImplementedError):
            centre = to_support.inv(mean(inner).expand(shape(fn))).nan_to_num(0.0, 0.0, 0.0)
            spread = inner.stddev.nan_to_num(1.0, 1.0) if is_real(fn) else None
    centre = torch.zeros(()) if centre is None else centre
    spread = torch.ones_like(centre) if spread is None else spread
    free_shape = to_support.inverse_shape(shape(fn))
    return centre.expand(free_shape), spread.expand(free_shape)


def draw(fn: Distribution) -> Tensor:
    """One draw, reparameterised if possible. A flat density has none, and gives a unit spread."""
    if isinstance(base(fn), dist.ImproperUniform):
        to_support = td.biject_to(fn.support)
        return to_support(torch.randn(to_support.inverse_shape(shape(fn))))
    if type(base(fn)) in _UNBATCHED_SAMPLERS and is_batching():
        return _draw_outside_vmap(base(fn).expand(element_shape(fn)))
    try:
        with _OutOfPlaceNoise():
            return fn.rsample() if fn.has_rsample else fn.sample()
    except NotImplementedError:
        raise ModelError(
            f"{type(base(fn)).__name__} has no sampler, so it gives densities but no draws, nor "
            "intervals that rest on draws. Subclass it with a method sample."
        ) from None


def rsample(fn: Distribution) -> Tensor:
    """`draw` with a gradient under `vmap`, also for all that is made of Gamma draws."""
    with _ImplicitGamma():
        if type(base(fn)) not in (dist.Beta, dist.Dirichlet):
            return draw(fn)
        inner: Any = base(fn).expand(element_shape(fn))
        if isinstance(inner, dist.Beta):
            return _dirichlet(torch.stack([inner.concentration1, inner.concentration0], -1))[..., 0]
        return _dirichlet(inner.concentration)


def _dirichlet(concentration: Tensor) -> Tensor:
    gammas = draw(dist.Gamma(concentration.double(), 1.0, validate_args=False))
    shares, limits = gammas / gammas.sum(-1, keepdim=True), torch.finfo(concentration.dtype)
    return shares.to(concentration).clamp(limits.tiny, 1 - limits.eps)


class _ImplicitGamma(TorchFunctionMode):
    """Rows cannot share a rejection sampler's noise, so it runs outside `vmap`, with its slope."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "_standard_gamma" or not is_batching():
            return func(*args, **(kwargs or {}))

        def with_slope(concentration: Tensor) -> tuple[Tensor, Tensor]:
            value = func(concentration := concentration.detach().requires_grad_())
            return value, torch.autograd.grad(value.sum(), concentration)[0]

        value, slope = outside_vmap(with_slope, batched(args[0]))
        return value + slope * (args[0] - args[0].detach())


def has_batched_rsample(fn: Distribution) -> bool:
    """Whether gradients flow through `draw` under `vmap`."""
    return fn.has_rsample and type(base(fn)) not in _UNBATCHED_SAMPLERS


def _draw_outside_vmap(fn: Distribution) -> Tensor:
    kind: Any = type(fn)
    arguments = {name: getattr(fn, name) for name in _UNBATCHED_SAMPLERS[type(fn)]}
    tensors = {name: batched(v) for name, v in arguments.items() if isinstance(v, Tensor)}

    def sample(*values: Tensor) -> tuple[Tensor]:
        return (kind(**arguments | dict(zip(tensors, values, strict=True))).sample(),)

    return outside_vmap(sample, *tensors.values())[0]


class _OutOfPlaceNoise(TorchFunctionMode):
    """torch's samplers fill an unbatched tensor in place, which cannot differ between rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "clamp_" and list(kwargs or ()) == ["min"]:  # vmap would warn, and loop
            return args[0].clamp_min_(kwargs["min"])
        if name == "binomial":  # vmap would warn if only the probabilities are batched
            return func(args[0] + torch.zeros_like(args[1]), args[1])
        if kwargs or name not in ("normal_", "uniform_", "exponential_", "cauchy_"):
            return func(*args, **(kwargs or {}))
        blank, *parameters = args
        like = {"dtype": blank.dtype, "device": blank.device}
        if name == "uniform_":
            low, high = parameters or (0.0, 1.0)
            return low + (high - low) * torch.rand(blank.shape, **like)
        if parameters:
            return func(*args)
        if name == "normal_":
            return torch.randn(blank.shape, **like)
        uniform = torch.rand(blank.shape, **like)
        return -(-uniform).log1p() if name == "exponential_" else (math.pi * (uniform - 0.5)).tan()


def mean(fn: Distribution) -> Tensor:
    """The mean; of the class index for a categorical distribution."""
    if isinstance(fn, td.StudentT):  # torch's own assigns through a mask, which vmap cannot
        return fn.loc.where(fn.df > 1, math.nan)
    if isinstance(fn, dist.MaskedMixture):
        return _by_mask(mean, fn)
    return _class_moment(fn, 1) if isinstance(fn, td.Categorical) else fn.mean


def variance(fn: Distribution) -> Tensor:
    """The variance; of the class index for a categorical distribution."""
    if isinstance(fn, td.Categorical):
        return _class_moment(fn, 2) - _class_moment(fn, 1) ** 2
    if isinstance(fn, td.StudentT):
        return (fn.scale.square() * fn.df / (fn.df - 2)).where(fn.df > 2, math.inf)
    return _by_mask(variance, fn) if isinstance(fn, dist.MaskedMixture) else fn.variance


def _by_mask(statistic: Callable[[Any], Tensor], fn: dist.MaskedMixture) -> Tensor:
    mask = fn.mask[(..., *[None] * fn.event_dim)]
    return statistic(fn.component1).where(mask, statistic(fn.component0))


def _class_moment(fn: td.Categorical, order: int) -> Tensor:
    return (fn.probs * torch.arange(fn.probs.shape[-1]).to(fn.probs) ** order).sum(-1)


def probabilities(fn: Distribution) -> Tensor:
    """Class probabilities along a new last axis, for a Bernoulli or categorical distribution."""
    probs = fn.probs  # type: ignore[attr-defined]
    return probs if isinstance(fn, td.Categorical) else torch.stack([1 - probs, probs], -1)


def density(fn: Distribution, y: Tensor) -> Tensor:
    """`fn.log_prob(y)`, in a form that has a gradient and runs under `vmap`."""
    if isinstance(fn, td.Poisson):  # a switch may make the rate 0, where torch's gradient is 0/0
        is_off = fn.rate == 0
        terms = y.xlogy(fn.rate + is_off) - fn.rate - (y + 1).lgamma()
        return terms.where(~is_off | (y == 0), -math.inf)
    if not isinstance(fn, dist.DiscreteHMM):  # whose own logarithm `vmap` cannot take
        return fn.log_prob(y)
    emitted = fn.observation_dist.log_prob(y.unsqueeze(-1 - fn.observation_dist.event_dim))
    steps = fn.transition_logits + emitted[..., None, :]
    while (count := steps.shape[-3]) > 1:  # multiply neighbouring steps' matrices, in log space
        first, second = steps[..., : count - 1 : 2, :, :], steps[..., 1::2, :, :]
        pairs = (first[..., None] + second[..., None, :, :]).logsumexp(-2)
        steps = torch.cat([pairs, steps[..., count - count % 2 :, :, :]], -3)
    return (fn.initial_logits + steps[..., 0, :, :].logsumexp(-1)).logsumexp(-1)


def log_prob(fn: Distribution, y: Tensor) -> Tensor:
    """The log density at any real y: −∞ outside the support."""
    allowed = fn.support.check(y)  # type: ignore[union-attr]
    if not fn.event_shape:
        y = inside_support(fn, y, allowed)
    return density(fn, y).where(allowed, -math.inf)


def cdf(fn: Distribution, y: Tensor) -> Tensor:
    """P(Y ≤ y) at any real y, also for common distributions whose CDF torch lacks."""
    if isinstance(fn, td.Bernoulli | td.Categorical):
        probs = probabilities(fn)
        return (probs * (torch.arange(probs.shape[-1]).to(y) <= y[..., None])).sum(-1)
    is_discrete, (lower, upper) = support(fn).is_discrete, bounds(fn)
    y = y.floor() if is_discrete else y
    inside = _cdf_inside_support(fn, y)
    if lower is not None:
        inside = torch.where(y < lower if is_discrete else y <= lower, 0.0, inside)
    return inside if upper is None else torch.where(y >= upper, 1.0, inside)


def _cdf_inside_support(fn: Distribution, y: Tensor) -> Tensor:
    if isinstance(fn, td.StudentT):
        return _by_scipy(student_cdf, fn.df, (y - fn.loc) / fn.scale)
    if isinstance(fn, td.Poisson):
        return _by_scipy(scipy.special.pdtr, y, fn.rate)
    if isinstance(fn, td.Binomial):
        return _by_scipy(_beta_of_complement, fn.total_count - y, y + 1, fn.probs)
    if isinstance(fn, td.NegativeBinomial):
        return _by_scipy(_beta_of_complement, fn.total_count, y + 1, fn.probs)
    if isinstance(fn, td.Beta):
        return _by_scipy(scipy.special.betainc, fn.concentration1, fn.concentration0, y)
    if isinstance(fn, dist.GammaPoisson):
        return _by_scipy(scipy.special.betainc, fn.concentration, y + 1, fn.rate / (1 + fn.rate))
    if isinstance(fn, td.Geometric):
        return -((y + 1) * (-fn.probs).log1p()).expm1()
    if isinstance(fn, dist.ZeroInflatedDistribution):
        return fn.gate * (y >= 0) + (1 - fn.gate) * cdf(fn.base_dist, y)
    if isinstance(fn, td.MultivariateNormal | td.LowRankMultivariateNormal):  # of each column
        return torch.special.ndtr((y - fn.mean) / fn.stddev)
    if isinstance(fn, td.MixtureSameFamily) and not fn.event_shape:
        each = cdf(fn.component_distribution, y[..., None])
        return (fn.mixture_distribution.probs * each).sum(-1)
    if isinstance(fn, dist.MaskedMixture):
        return _by_mask(lambda component: cdf(component, y), fn)
    return fn.cdf(y)


def _beta_of_complement(a: Any, b: Any, p: Any) -> Any:
    return scipy.special.betainc(a, b, 1 - p)


def _by_scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    def call(*tensors: Tensor) -> tuple[Tensor]:
        # In single precision SciPy's incomplete beta function gives NaN in some tails.
        result = function(*(tensor.cpu().double().numpy() for tensor in tensors))
        return (torch.as_tensor(result).to(tensors[-1]),)

    if not is_batching():
        return call(*(argument.detach() for argument in arguments))[0]
    return outside_vmap(call, *torch.broadcast_tensors(*arguments))[0]
