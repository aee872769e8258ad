"""An adapted task as a model for BoTorch's acquisition functions."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, ModelError
from ..model.gaussian.conditioned import Conditioned
from ..model.gaussian.processes import jitter
from ..model.predictive import Adapted
from ..posterior.mixture import Components
from ..posterior.task import TaskPosterior, check_adapted
from ..runtime.batching import over_rows
from ..runtime.isolation import isolated
from ..runtime.tracing import Sites
from ..tasks import Batch, Tasks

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
        self._context, schema = adapted.context, adapted.posterior.schema
        if schema.y_shape or schema.image_shape or len(schema.classes or ()) > 2:
            raise ModelError(
                "BoTorchModel needs one number as the target, and numbers as the inputs. For other "
                "models, choose by predict(x).quantile or .sample."
            )
        mixture = adapted.adapted
        self._members = [
            (gibbs.groups[0].adapted, share * gibbs.groups[0].log_weights[:, 0].double().softmax(0))
            for gibbs, share in zip(mixture.members.values(), mixture.shares[:, 0], strict=True)
            if share
        ]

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
        schema = self._context.schema
        if X.dim() < 2 or X.shape[-1:] != schema.x_shape:
            raise InputError(
                f"X has shape {tuple(X.shape)}, but must be (..., points, "
                f"{schema.x_shape[0]}), with the columns {schema.feature_names}."
            )
        if not isinstance(observation_noise, bool) or output_indices not in (None, [0]):
            raise InputError(
                "The model has one output and knows its own noise. Leave out output_indices, and "
                "give True or False as observation_noise."
            )
        x, wants_gradient = X.reshape(-1, *X.shape[-2:]).cpu().double(), torch.is_grad_enabled()
        rows = Tasks.at(x.detach().flatten(0, 1), schema, self._context.covariates[0])
        with isolated(0), torch.set_grad_enabled(wants_gradient):
            parts = [_moments(task, rows, x) for task, _ in self._members]
        shares = torch.cat([shares.cpu() for _, shares in self._members])
        means, covariances, noises = (torch.cat(p)[shares > 0] for p in zip(*parts, strict=True))
        shares = shares[shares > 0]
        if observation_noise:
            covariances = covariances + torch.diag_embed(noises)
        # The law of total covariance.
        mean = torch.tensordot(shares, means, 1)
        between = (means - mean)[..., None] * (means - mean)[..., None, :]
        covariance = torch.tensordot(shares, covariances + between, 1).to(X)
        if not covariance.isfinite().all():
            raise ModelError(
                "The prediction has no finite variance at these inputs, so no Gaussian describes "
                "it. Choose by predict(x).quantile or .sample."
            )
        covariance = covariance + torch.diag_embed(jitter(covariance.diagonal(dim1=-2, dim2=-1)))
        shape = X.shape[:-1]
        normal = MultivariateNormal(mean.to(X).view(shape), covariance.view(*shape, -1))
        posterior = GPyTorchPosterior(normal)
        return posterior if posterior_transform is None else posterior_transform(posterior, X=X)


def _moments(task: Adapted, rows: Tasks, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each component's mean, function's covariance and noise at x, (N, q, d), in the data's units.

    A component that is one hypothesis has no covariance: it all lies between the components.
    """
    data, (sets, size, _) = task.model.data, x.shape
    query = data.scaling.apply(rows.batch()._replace(x=x.flatten(0, 1)[None]))
    query = query.to(data.dtype, data.device)._replace(covariates=task.context.covariates)
    components = Components(task.predict(query), data, task.log_weights.mT)
    parts = components.means, *components.variances(torch.ones(()))
    mean, whole, noise = (p.reshape(-1, sets, size) for p in torch.broadcast_tensors(*parts))
    variance = (whole - noise).nan_to_num(0.0).clamp(min=0)  # ∞ − ∞ is noise
    if size == 1 or not isinstance(task, Conditioned):
        return mean, torch.diag_embed(variance), noise
    first = torch.zeros(sets, dtype=torch.long)
    query = query.take(first, torch.arange(sets * size, device=data.device).view(sets, size))
    latent = _covariances(task.select(first), query).cpu().double()
    stretch = (variance / latent.diagonal(dim1=-2, dim2=-1)).clamp(min=1e-300).sqrt()
    return mean, stretch[..., None] * latent * stretch[..., None, :], noise


def _covariances(task: Conditioned, query: Batch) -> Tensor:
    """Those of the latent function within each component, up to a factor: (K·L, B, Q, Q)."""

    def one(phi: Sites, y: Tensor, precision: Tensor, *levels: Tensor) -> Tensor:
        here, there = task.program.pair(phi, task.context, query, jointly=True)
        precision = precision[None]
        if levels and here.noise:
            precision = precision / here.noise.variance(levels[0].T)[..., None]
        source, target = here.functions, there.functions
        _, covariance = source.process.posterior(source.update(y, precision), target.process, True)
        own = jitter(target.process.variance) + (0 if target.nugget is None else target.nugget)
        return covariance + torch.diag_embed(own)

    own = task.observed, task.precision, *([] if task.noise is None else [task.noise])
    vectorize = task.model.hypotheses.can_vectorize
    return over_rows(one, task.phis, *own, vectorize=vectorize).flatten(0, 1)
