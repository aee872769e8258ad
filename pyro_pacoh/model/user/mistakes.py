"""One careful run of a user's model, before the quick ones that check nothing."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import ModelError, warn
from ...inference.target import frame_of
from ...runtime import distributions
from ...runtime.isolation import validation
from ...runtime.tracing import RunAt, Site, Sites, total
from ...tasks import Batch, Tasks
from ..checks import blaming
from .data_checks import check_support, support_of
from .hypotheses import UserHypotheses
from .parameters import untrained
from .survey import richest_task, task_at


class Trial(NamedTuple):
    """A run near the centres of the hyper-prior and the prior, on one task."""

    hypotheses: UserHypotheses
    hyper_z: Tensor
    phi: Sites
    task: Batch
    z: Tensor
    prior: RunAt
    hypothesis: Any
    observed: dict[str, Site]

    @classmethod
    def on(cls, hypotheses: UserHypotheses, hyper_z: Tensor, phi: Sites, task: Batch) -> "Trial":
        """A run at a random hypothesis, with discrete values that the data allow, if any."""

        def at(choice: Tensor) -> "Trial":
            with blaming("prior"):
                centre, spread = (p.detach() for p in hypotheses.typical_of(phi, task, choice))
            z = centre + 0.5 * spread.clamp(max=1) * torch.randn_like(centre)
            return cls(hypotheses, hyper_z, phi, task, z, RunAt(z), None, {}).again(task)

        choices = hypotheses.choices
        with validation(False):
            allowed = next((each for each in choices[:-1] if at(each)._is_possible()), choices[-1])
        return at(allowed)

    def _is_possible(self) -> bool:
        with blaming("likelihood"):
            return bool(total([self.prior.log_prior(), *self.terms()]).isfinite())

    def again(self, task: Batch, z: Tensor | None = None) -> "Trial":
        """The run on other rows, or at another hypothesis."""
        z, model = self.z if z is None else z, self.hypotheses.model
        prior = RunAt(z)
        with blaming("prior"):
            hypothesis = prior.call(model.prior, self.phi, task.x, task.covariates, **task.extras)
        shapes = (
            f"It was given x of shape {tuple(task.x.shape)} and y of shape {tuple(task.y.shape)}."
        )
        with blaming("likelihood", shapes):
            run = self.hypotheses.observed(hypothesis, task)
        for name in run.latent:
            raise ModelError(
                f"The latent site {name!r} appears only for some values of y, of x or of another "
                "latent. Draw it in every run; torch.where can choose whether it is used."
            )
        return self._replace(
            task=task, z=z, prior=prior, hypothesis=hypothesis, observed=run.observed
        )

    def terms(self) -> list[Tensor]:
        """Those of each observed site."""
        return [site.log_prob() for site in self.observed.values()]


_BATCH_NORMS: tuple[type, ...] = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_BATCH_NORMS += (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_DROPOUTS: tuple[type, ...] = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_DROPOUTS += (nn.AlphaDropout, nn.FeatureAlphaDropout)


def checked_trial(hypotheses: UserHypotheses, tasks: Tasks, parameters: Collection[str]) -> Trial:
    """Refuse a model with a mistake, with all of Pyro's checks on."""
    model, data = hypotheses.model, hypotheses.model.data
    centre, spread = (vector[0].to(**data.like) for vector in frame_of(model.hyper_prior))
    z = (centre + 0.1 * spread.clamp(max=1) * torch.randn_like(centre)).requires_grad_()
    with validation(True):
        with blaming("hyper_prior"):
            phi = RunAt(z).call(model.hyper_prior)
        for task in (task_at(data, tasks, int(tasks.sizes.argmin())), richest_task(data, tasks)):
            trial = Trial.on(hypotheses, z, phi, task)
            for name, site in trial.observed.items():
                _check_site(name, site, task, tasks)
            with blaming("prior"):
                log_joint = total([trial.prior.log_prior(), *trial.terms()])
    _check_trained(log_joint, z, {name: phi[name] for name in parameters})
    return trial._replace(hyper_z=z.detach())


def check_module(module: torch.nn.Module, inputs: Any) -> None:
    """Runs before the module does, so a batch norm's statistics are still the user's."""
    if module.training and isinstance(module, _BATCH_NORMS + _DROPOUTS):
        raise ModelError(
            f"The model runs a {type(module).__name__} in training mode, which would make its "
            "density random or let points see one another. Call .eval() on the network."
        )


def _check_site(name: str, site: Site, task: Batch, tasks: Tasks) -> None:
    expected, got = tuple(distributions.shape(site.fn)), tuple(site.value.shape)
    advice = "Give the distribution one entry a point, for example with .squeeze(-1)."
    with blaming(f"Site {name!r}, of shape {expected} for values of shape {got},", advice):
        joint = torch.broadcast_shapes(expected, got)
    if site.is_factor:
        if got[:2] == (len(task.x),) * 2 != tuple(task.y.shape) and len(task.x) > 1:
            raise ModelError(
                f"Factor {name!r} has shape {got[:-1]}: a term for every pair of points. A column "
                "(m, 1) was probably broadcast against y, (m,). Use .squeeze(-1)."
            )
    elif joint != got:
        raise ModelError(
            f"Site {name!r} has a distribution of shape {expected} for values of shape {got}, so "
            f"each value would be counted several times. {advice}"
        )
    elif torch.equal(site.value, task.y) and not site.is_masked:
        if tasks.schema.classes and not distributions.support(site.fn).is_discrete:
            raise ModelError(
                f"The targets are classes, but site {name!r} is continuous. Use dist.Categorical "
                "or dist.Bernoulli, or turn the targets into numbers."
            )
        check_support(support_of(name, site), tasks)
    with blaming(f"Site {name!r}"):
        is_finite = site.log_prob().isfinite().all()
    if not is_finite:
        raise ModelError(
            f"Site {name!r} has no finite density near the centre of the prior. Check for a log, "
            "a root or a division that the data put out of range."
        )


def _check_trained(log_joint: Tensor, z: Tensor, parameters: Sites) -> None:
    for name, value in parameters.items():
        if not log_joint.requires_grad or (
            torch.autograd.grad(log_joint, value, allow_unused=True, retain_graph=True)[0] is None
        ):
            raise ModelError(
                f"The parameter {name!r} has no effect, so it cannot be learned. Use the value "
                "that pyro.param returns, or call the module that holds it."
            )
    if weights := untrained(log_joint, z):
        shapes = ", ".join(str(tuple(weight.shape)) for weight in weights[:4])
        warn(
            f"The model uses torch parameters that Pyro does not know (of shapes {shapes}), so "
            'they are not trained. To learn a module, call pyro.module("name", module) in the '
            "model; to keep it fixed, call module.requires_grad_(False)."
        )
