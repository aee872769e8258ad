"""An adapted `GP` or `Linear` as a model for BoTorch's acquisition functions."""

from functools import partial
from typing import Any, cast

import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import InputError, ModelError, warn
from ..families.conditioned import Conditioned
from ..families.processes import jitter
from ..posterior.task import TaskPosterior, check_adapted
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch
from ..tasks.names import listing

try:
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior, Posterior
    from gpytorch.distributions import MultivariateNormal
except ImportError as error:
    raise ImportError("This needs BoTorch: pip install 'pyro-pacoh[botorch]'.") from error


class BoTorchModel(Model):
    """The Gaussian with the mean and covariance of an adapted task's function, in the data's units.

    The task's own posterior is a mixture over members and priors, perhaps skewed and heavy-tailed.
    Its means and variances are kept exactly; under a warp, correlations are those before the warp.
    The result is differentiable in the inputs, so `optimize_acqf` works. After new observations,
    wrap `adapted.add(x, y)`. Acquisition functions that fantasise are not supported.

    >>> import pyro_pacoh as pacoh
    >>> from botorch.acquisition import UpperConfidenceBound
    >>> tasks = pacoh.datasets.Sinusoid().tasks()
    >>> adapted = pacoh.fit(pacoh.GP(), tasks, steps=5, progress=False).adapt([0.0], [5.0])
    >>> candidates = torch.linspace(-5, 5, 7, dtype=torch.float64).view(7, 1, 1)
    >>> UpperConfidenceBound(BoTorchModel(adapted), beta=4.0)(candidates).shape
    torch.Size([7])
    """

    def __init__(self, adapted: TaskPosterior) -> None:
        super().__init__()
        check_adapted(adapted)
        self._members: list[tuple[Conditioned, Tensor]] = []
        obstacles, mixture = {}, adapted.adapted
        for (name, gibbs), share in zip(mixture.members.items(), mixture.shares[:, 0], strict=True):
            _, task, log_weights = gibbs.groups[0]
            if share and (obstacle := _obstacle(task)):
                obstacles[name] = obstacle
            elif share:
                self._members.append((cast(Conditioned, task), share * log_weights[:, 0].exp()))
        if not self._members:
            raise ModelError(next(iter(obstacles.values())))
        if obstacles:
            warn(f"The members {listing(obstacles)} have no Gaussian form, and are left out.")

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Posterior:
        """The joint distribution at X, (..., q, d), whose categories are given as indicators."""
        data = self._members[0][0].model.data
        if X.dim() < 2 or X.shape[-1:] != data.schema.x_shape:
            raise InputError(
                f"X has shape {tuple(X.shape)}, but must be (..., points, "
                f"{data.schema.x_shape[0]}), with the columns {data.schema.feature_names}."
            )
        if not isinstance(observation_noise, bool) or output_indices not in (None, [0]):
            raise InputError(
                "The model has one output and knows its own noise. Leave out output_indices, and "
                "give True or False as observation_noise."
            )
        wants_gradient = torch.is_grad_enabled()
        with isolated(0), torch.set_grad_enabled(wants_gradient):
            parts = [_moments(task, X, observation_noise) for task, _ in self._members]
        means, covariances = map(torch.cat, zip(*parts, strict=True))
        shares = torch.cat([shares.to(X) for _, shares in self._members])
        shares = shares / shares.sum()
        # The law of total covariance.
        mean = torch.tensordot(shares, means, 1)
        between = (means - mean)[..., None] * (means - mean)[..., None, :]
        normal = MultivariateNormal(mean, torch.tensordot(shares, covariances + between, 1))
        posterior = GPyTorchPosterior(normal)
        return posterior if posterior_transform is None else posterior_transform(posterior)


def _obstacle(task: Any) -> str | None:
    if not isinstance(task, Conditioned) or not task.model.is_exact or task.model.latent_shape:
        return (
            "BoTorchModel needs a GP or Linear with Gaussian noise and one target, adapted "
            "exactly. For other models, choose by predict(x).quantile or .sample."
        )
    if task.model.has_remainder:
        return (
            "BoTorchModel takes inputs alone, with no pooled levels or gaps. Make the tasks "
            "without pooled= and keep_missing=, or choose by predict(x).quantile or .sample."
        )
    return None


def _moments(task: Conditioned, X: Tensor, noisy: bool) -> tuple[Tensor, Tensor]:
    """The mean and the covariance under each of one member's priors, in the data's units."""
    data, scaling = task.model.data, task.model.data.scaling
    x = ((X - scaling.x_shift.to(X.device)) / scaling.x_scale.to(X.device)).to(**data.like)
    own = [task.observed, task.precision, task.scale, *([] if task.df is None else [task.df])]
    one_prior = partial(_moments_under_a_prior, task, x, noisy)
    means, covariances = task.model.hypotheses.over(one_prior, task.phis, *own)
    shift, scale = float(scaling.y_shift), float(scaling.y_scale)
    return shift + scale * means.to(X), scale**2 * covariances.to(X)


def _moments_under_a_prior(
    task: Conditioned, x: Tensor, noisy: bool, phi: Sites, *own: Tensor
) -> tuple[Tensor, Tensor]:
    model, context = task.model, task.context.take(0)
    observed, precision, task_scale, *df = (part[0] for part in own)
    values = model.per_function(lambda values: values, phi)
    process = model.prior_at(values, context).process
    there, likelihood = model.prior_at(values, Batch.of_inputs(x, context.covariates))
    mean, covariance = process.posterior(process.update(observed, precision), there, joint=True)
    extra = jitter(there.covariance.diagonal(dim1=-2, dim2=-1))
    covariance = covariance + torch.diag_embed(extra + noisy * likelihood["noise"].square())

    spread = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    scale = task_scale.sqrt() * spread
    marginal = dist.StudentT(df[0], mean, scale) if df else dist.Normal(mean, scale)
    targets = model.likelihood.to_targets(likelihood, marginal)
    stretch = targets.stddev / spread
    return targets.mean, stretch[..., None] * covariance * stretch[..., None, :]
