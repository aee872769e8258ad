"""The quickest way to batch a user's model, found by trying each."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pyro.distributions import transforms
from torch.distributions import Distribution, Transform
from torch.utils._pytree import tree_map

from ...errors import warn
from ...runtime import distributions
from ...runtime.batching import over_rows
from ...runtime.tracing import RunAt, Sites
from .hypotheses import UserHypotheses
from .mistakes import Trial

_FIXED_MAPS = (
    *(transforms.AffineTransform, transforms.LowerCholeskyAffine, transforms.OrderedTransform),
    *(transforms.ExpTransform, transforms.SoftplusTransform, transforms.SigmoidTransform),
    *(transforms.StickBreakingTransform, transforms.TanhTransform),
    *(transforms.DiscreteCosineTransform, transforms.HaarTransform),
)


def how_it_batches(trial: Trial, with_flags: Callable[..., UserHypotheses]) -> dict[str, Any]:
    """Try the generic path as a fit will run it: two priors, two tasks, two hypotheses."""
    batch = tree_map(lambda part: torch.stack([part, part]), trial.task)

    def for_two_priors(hypotheses: UserHypotheses, function: Callable[[Sites], Any]) -> Any:
        return over_rows(
            lambda row: function(RunAt(row).call(hypotheses.model.hyper_prior)),
            trial.hyper_z.expand(2, -1),
        )

    def failure(**flags: bool) -> Exception | None:
        hypotheses = with_flags(**flags)

        def score(phi: Sites) -> Any:
            centre, _ = hypotheses.typical_by_choice(phi, batch)
            return hypotheses.score(phi, centre[:, :1].expand(-1, 2, -1), batch)

        try:
            for_two_priors(hypotheses, score)
        except (RuntimeError, ValueError, TypeError) as error:
            return error
        return None

    flags, cause = _quickest(failure)
    if cause is not None:
        _warn_of_loop(cause, flags.get("can_vectorize", True))
    latent = trial.prior.latent.values()
    reparameterises = all(distributions.has_batched_rsample(site.fn) for site in latent)
    if reparameterises and flags.get("can_vectorize", True):
        hypotheses = with_flags(**flags)
        try:
            for_two_priors(hypotheses, lambda phi: hypotheses.draw(phi, batch, 2))
        except RuntimeError:  # Gamma and its kin cannot share their noise between priors
            reparameterises = False
    is_mixed = bool(trial.hypotheses.capabilities.summed_sites)
    if not flags.get("can_vectorize_tasks", True):  # what it does with other data is unknown
        flags |= {"can_pad": False, "can_pad_evidence": False}
    return flags | {
        "can_reparameterise": reparameterises,
        "has_flexible_prior": is_mixed or any(_is_flexible(site.fn) for site in latent),
    }


def _is_flexible(fn: Distribution) -> bool:
    """Whether it is a mixture or a flow. A fixed map, such as a sigmoid, adds no mode."""
    inner: Any = distributions.base(fn)
    if "Transformed" not in type(inner).__name__:
        return "Mixture" in type(inner).__name__
    return _is_flexible(inner.base_dist) or not all(map(_is_fixed, inner.transforms))


def _is_fixed(transform: Transform) -> bool:
    for each in (transform, transform.inv):
        if isinstance(each, transforms.ComposeTransform):
            return all(map(_is_fixed, each.parts))
        if isinstance(each, transforms.IndependentTransform):
            return _is_fixed(each.base_transform)
    return isinstance(transform, _FIXED_MAPS) or isinstance(transform.inv, _FIXED_MAPS)


def _quickest(failure: Callable[..., Exception | None]) -> tuple[dict[str, Any], Exception | None]:
    """The capabilities of the quickest way that works, and why a loop is needed, if one is."""
    cause = None
    for loop in ({}, {"can_vectorize_tasks": False}):
        for buffers in ({}, {"fills_in_place": True}):
            if (error := failure(**loop, **buffers)) is None:
                return loop | buffers, cause
        cause = error
    return {"can_vectorize": False}, cause


def _warn_of_loop(error: Exception, only_tasks: bool) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(frame for frame in reversed(frames) if frame.name != "__torch_function__")
    what = "its tasks run in a loop, which is" if only_tasks else "it runs in a loop, which is far"
    is_library = {"torch", "pyro"} & set(Path(frame.filename).parts[-4:-1])
    advice = (
        "That line is part of torch or Pyro; the density may batch if written another way."
        if is_library
        else "The usual causes are an `if` on a tensor (use torch.where), indexing by a boolean "
        "mask (use poutine.mask), .item() and NumPy calls."
    )
    warn(
        f"The model cannot be batched, so {what} slower. torch.func.vmap stopped at "
        f"{Path(frame.filename).name}:{frame.lineno}, `{frame.line}`: "
        f"{str(error).splitlines()[0]} {advice}"
    )
