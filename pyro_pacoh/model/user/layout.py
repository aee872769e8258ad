"""Whether a user's likelihood can predict, and how its sites hold the targets."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...errors import ModelError
from ...runtime import distributions
from ...runtime.joint import Elliptical
from ...runtime.tracing import Run
from ..hypotheses import Hypotheses
from .code import rows_of
from .data_checks import support_of
from .mistakes import Trial
from .rows import close, continued, keeps_terms, row_terms


def what_it_predicts(trial: Trial) -> dict[str, Any]:
    """Whether the observed sites are the targets', and in which layout."""
    model, task = trial.hypotheses.model, trial.task
    sites = {name: site for name, site in trial.observed.items() if not site.is_factor}
    try:
        drawn = Hypotheses(model).outputs(trial.hypothesis, task) if not sites else []
    except (TypeError, AttributeError, RuntimeError):  # a loss needs its targets
        drawn = []
    if not sites and not drawn:
        extras = model.unweighted(task.extras)
        returned = Run().call(model.likelihood, trial.hypothesis, task.x, task.y, **extras)
        if isinstance(returned, Tensor) and returned.shape == task.y.shape:
            return {"predicts": "point"}
        return {"cannot_predict": "Let likelihood return its prediction, shaped like y."}
    found = _layout(trial, sites) if sites else {}
    if not found.get("cannot_predict") and (reason := _cannot_draw(trial, "predicts" in found)):
        return {"cannot_predict": reason}
    return found


def _layout(trial: Trial, sites: dict[str, Any]) -> dict[str, Any]:
    y, site_per_point = trial.task.y, trial.hypotheses.capabilities.site_per_point
    (name, first), *others = sites.items()
    fn = distributions.base(first.fn)
    spans_rows = bool(fn.event_shape) and distributions.element_shape(first.fn).numel() == 1
    is_y = not others and torch.equal(first.value.flatten().to(y), y.flatten())
    if is_y and spans_rows and len(y) > 1:
        if Elliptical.describes(fn) or isinstance(first.fn, dist.DiscreteHMM):
            return {"predicts": "joint"}
        return {
            "cannot_predict": f"Site {name!r} is a {type(fn).__name__} over all points, which has "
            "no formula for some points given the others. MultivariateNormal, its low-rank form, "
            "MultivariateStudentT, GaussianHMM and DiscreteHMM do; or draw a latent for each point."
        }
    targets = y.unbind(0) if site_per_point else [y] if not others or y.dim() == 1 else y.unbind(-1)
    if not others and _observes_part(trial, first):
        return {}
    if len(sites) != len(targets) or not all(
        torch.equal(site.value.to(y).squeeze(), part.squeeze())
        and (site_per_point or len(distributions.base(site.fn).event_shape) < part.dim())
        for site, part in zip(sites.values(), targets, strict=True)
    ):
        return {
            "cannot_predict": f"The sites {list(sites)[:6]} must observe y itself and nothing "
            "else: all of it, its columns in order, or its rows in order. In place of obs=y.log(), "
            "for example, use dist.LogNormal; and make any other column that is observed a target."
        }
    if not site_per_point and (reader := _reading_y(trial, sites)):
        return {
            "cannot_predict": f"The distribution of site {reader!r} depends on y, which a "
            "prediction does not have. Make the earlier target an input, observe the points one by "
            "one in a loop, or observe several columns with one multivariate distribution."
        }
    return (
        {}
        if (others and not site_per_point) or first.is_masked
        else {"support": support_of(name, first)}
    )


def _reading_y(trial: Trial, sites: dict[str, Any]) -> str | None:
    """A site whose distribution changes with the targets, as that of an autoregression does."""
    try:
        blank = trial.again(trial.task._replace(y=torch.ones_like(trial.task.y))).observed
    except ModelError:
        return None
    for name, site in sites.items():
        if name in blank and blank[name].value.shape == site.value.shape:
            densities = (
                distributions.log_prob(distributions.base(each.fn), site.value).nan_to_num()
                for each in (site, blank[name])
            )
            if not close(*densities):
                return name
    return None


def _observes_part(trial: Trial, site: Any) -> bool:
    """Whether the site takes some of the targets, and leaves the others to a factor."""
    value = (
        site.value[site.mask.expand(site.fn.batch_shape)]
        if isinstance(site.mask, Tensor)
        else site.value
    )
    has_factor = any(each.is_factor for each in trial.observed.values())
    is_elementwise = not distributions.base(site.fn).event_shape
    return (
        has_factor
        and is_elementwise
        and bool(torch.isin(value.to(trial.task.y), trial.task.y).all())
    )


def _cannot_draw(trial: Trial, is_joint: bool) -> str | None:
    hypotheses, task = trial.hypotheses, trial.task
    try:
        if not is_joint:
            hypotheses.outputs(trial.hypothesis, task)
    except (TypeError, AttributeError) as error:
        return f"likelihood must also run with y=None, but: {error}"
    capabilities = hypotheses.capabilities
    is_continued = capabilities.grows or capabilities.site_per_point
    # In a balanced table x.mean() is the same for every task, but not for a context or a query.
    if not is_continued and capabilities.task_axes is None:
        return None
    try:
        half = rows_of(task, slice(max(1, len(task.x) // 2)))
        shorter = Trial.on(hypotheses, trial.hyper_z, trial.phi, half)
        longer = continued(shorter, task)
    except ModelError as error:
        return str(error) if is_continued else None  # it may be written for one size
    if row_terms(shorter) is None or keeps_terms(shorter, longer):
        return None
    return (
        "Adding points to a task changes the density of its earlier ones, so a context cannot be "
        "carried on to a query. Replace any statistic of all points, such as x.mean() or "
        "len(x), by a constant, and let the latents of new points come last."
    )
