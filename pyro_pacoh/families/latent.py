"""What `Linear`, `GP` and `BNN` share: a latent function f, observed through a `Likelihood`.

A table may add a remainder to f: the effects of pooled levels, of imputed inputs, and of single
rows. The default likelihood gives way to the one that the table calls for.
"""

import copy
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import fields, replace
from functools import cached_property, partial
from inspect import ismethod
from typing import Any, ClassVar, Self, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..likelihoods import (
    Bernoulli,
    Binomial,
    Categorical,
    Likelihood,
    NegativeBinomial,
    Ordinal,
)
from ..model.base import check_training_tasks
from ..model.data import DataSpec
from ..model.gaussian.declared import Declared
from ..model.gaussian.functions import Addition, Layout, Remainder
from ..model.gaussian.primitives import remainder
from ..model.gaussian.program import GaussianProgram
from ..model.gaussian.verification import holds, ignores_padding
from ..model.hypotheses import Hypotheses
from ..parts import check_part
from ..runtime import distributions
from ..runtime.isolation import isolated
from ..runtime.tracing import RunTypical, Sites
from ..tasks import Batch, Scaling, Schema, Tasks
from ..tasks.batch import MEASURES
from ..tasks.splitting import spaced
from .gaps import Gaps
from .pooling import Pooling, Typical
from .ready import ReadyModel
from .unseen import further_slopes, overshoot

_PRIORS_TO_SWEEP = 4
_LEAST_SLOPE = 1e-6  # since it is the scale of a site


class _LikelihoodField:
    """Lets a subclass's method `likelihood` reach the field of that name, through `super()`."""

    def __init__(self, default: Likelihood) -> None:
        self.default = default

    def __get__(self, model: Any, owner: type) -> Likelihood:
        return self.default if model is None else model.observation


class LatentFunction(ReadyModel):
    """A dataclass whose field `likelihood` is also its third Pyro function."""

    likelihood: Likelihood
    _observation: Likelihood
    gap_nodes: ClassVar[int] = 3  # of the quadrature over an imputed value

    # Pyro code for the families' own functions.

    def sample_levels(self, phi: Sites) -> Sites:
        """The effect of each training level of a pooled column, ~ N(0, that column's scale²)."""
        return self._pooling.sample(phi, partial(self.typical, phi))

    def sample_remainder(self, added: Remainder, scale: Tensor | float = 1.0) -> Tensor:
        """A draw of the remainder, each group's `scale` times as wide."""
        rows = added.mean.shape[-1 - len(self.latent_shape)] * self.layout.points_a_row
        zeros = torch.zeros(*self.layout.groups, rows, **self.data.like)
        fn = dist.Normal(zeros, scale[..., None] if isinstance(scale, Tensor) else scale)
        return remainder(added, pyro.sample("remainder", fn.to_event()))

    def remainder(
        self, phi: Sites, x: Tensor, covariates: Tensor, context: Any = None, **extras: Tensor
    ) -> Remainder:
        """The prior of the remainder at x, in terms that it shares with a `context`, a `Batch`."""
        shape = x.shape[: x.dim() - len(self.data.schema.x_shape)]
        zero = torch.zeros(*shape, *self.latent_shape, **self.data.like)
        rows = Batch(
            x, zero, torch.ones(shape, dtype=torch.bool, device=x.device), covariates, extras
        )
        context = rows if context is None else context
        static = len(shape) == 1  # under `vmap` over tasks, no shape may depend on the data
        added = self._pooling.at(phi, rows, context, static)
        if self.observation.has_row_effects:
            stddev = phi["likelihood.overdispersion"].reshape(self.latent_shape)
            added.append(Addition(nugget=zero + stddev.square()))
        if self.data.schema.keep_missing:
            added += [
                self._gaps.in_inputs(partial(self.function_moments, phi), rows, static),
                self._gaps.in_covariates(partial(self.function_mean, phi), rows, context, static),
            ]
        return Remainder.of(self.layout, zero, added)

    def common_covariance(self, phi: Sites, a: Batch, b: Batch) -> Tensor | None:
        levels = self._pooling.common_covariance(phi, a, b)
        if (slopes := self.further_slopes) is None:
            return levels
        u, v = (self.overshoot(rows.x, rows.covariates) * slopes for rows in (a, b))
        return u @ v.mT if levels is None else u @ v.mT + levels

    # Beyond the training range, where a network's mean is a guess.

    @property
    def guesses_beyond(self) -> bool:
        """Whether a network gives f its form, so that `prior` adds slopes beyond the range."""
        return False

    def extrapolating(self, phis: Sites, rows: Tensor, edges: Tensor) -> Self:
        if not self.guesses_beyond:
            return self

        def mean(phi: Sites, inputs: Tensor) -> Tensor:
            x, covariates = inputs.flatten(0, 1).tensor_split(self.data.schema.x_shape, -1)
            return self.function_mean(phi, x[:, None], covariates)[:, 0].unflatten(
                0, inputs.shape[:2]
            )

        count = len(next(iter(phis.values())))
        priors = ({name: v[k] for name, v in phis.items()} for k in spaced(count, _PRIORS_TO_SWEEP))
        each = torch.stack([further_slopes(partial(mean, phi), rows, edges) for phi in priors])
        slopes = each.square().mean(0).sqrt().nan_to_num(0.0, 0.0).clamp(min=_LEAST_SLOPE)
        return self.attach(self.data.with_statistics(edges=edges, further_slopes=slopes))

    @cached_property
    def further_slopes(self) -> Tensor | None:
        """The sd of the weight of each entry of `overshoot`, (*latent_shape, 2(d + c))."""
        slopes = self.data.statistics.further_slopes
        with torch.inference_mode(False):
            return None if slopes is None else torch.cat([slopes, slopes]).t()

    def overshoot(self, x: Tensor, covariates: Tensor) -> Tensor:
        """How far the inputs and covariates lie outside their range, (..., m, 2(d + c))."""
        inputs = torch.cat([x, covariates[..., None, :].expand(*x.shape[:-1], -1)], -1)
        return overshoot(inputs, *cast(Tensor, self.data.statistics.edges))

    def common_gain(self, phi: Sites, rows: Batch) -> Tensor | None:
        """How far a subclass's f moves when the family's moves by 1; 0 if it mixes the rows."""
        if self.keeps_its_form:
            return None

        def gain(rows: Batch) -> Tensor:
            programs = (cast(GaussianProgram, each.gaussian) for each in (self._raised, self))
            return torch.sub(*(each.read(phi, rows).functions.mean for each in programs))

        backwards = torch.arange(rows.mask.shape[1], device=rows.mask.device).flip(0)
        forward, backward = gain(rows), gain(rows.take(points=backwards)).flip(1)
        return forward * ((forward - backward).abs() <= 1e-3 * forward.abs()).all(1, keepdim=True)

    @cached_property
    def _raised(self) -> Self:
        return self.attach(self.data.with_statistics(level=self.data.statistics.level + 1))

    def described(self, x: Tensor, covariates: Tensor | None) -> Tensor:
        """The covariates, which a caller may leave out if there are none."""
        tasks = x.shape[: x.dim() - len(self.data.schema.x_shape) - 1]
        return x.new_zeros(*tasks, 0) if covariates is None else covariates

    @abstractmethod
    def function_moments(self, phi: Sites, x: Tensor, covariates: Tensor) -> tuple[Tensor, Tensor]:
        """f's mean (G, n, *latent_shape) and covariance (G, n, n, ...) without the remainder."""

    @abstractmethod
    def function_mean(self, phi: Sites, x: Tensor, covariates: Tensor) -> Tensor:
        """The first of those."""

    @abstractmethod
    def typical(self, phi: Sites, x: Tensor, covariates: Tensor) -> Typical:
        """The model at single rows, (n, d) and (n, c), from which pooled effects start."""

    @cached_property
    def latent_shape(self) -> tuple[int, ...]:
        """() for one function, (k,) for several."""
        return self.observation.latent_shape(self.data.schema)

    @property
    def layout(self) -> Layout:
        """How the functions are arranged for linear algebra."""
        return Layout(self.latent_shape, False)

    @property
    def has_remainder(self) -> bool:
        """Whether f has one, which takes a latent value for each row."""
        schema = self.data.schema
        return bool(schema.pooled or schema.keep_missing or self.observation.has_row_effects)

    @cached_property
    def _pooling(self) -> Pooling:
        with torch.inference_mode(False):
            return Pooling.of(self.data)

    @cached_property
    def _gaps(self) -> Gaps:
        with torch.inference_mode(False):
            return Gaps.of(self.data, self.gap_nodes)

    # The solver.

    @property
    def own_program(self) -> GaussianProgram | None:
        return Declared(self)

    def runs_as_written(self, phi: Sites, batch: Batch) -> bool:
        program = self.gaussian
        return not program or (
            holds(program, phi, [batch]) and ignores_padding(program, phi, batch)
        )

    # The likelihood.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if isinstance(default := vars(cls).get("likelihood"), Likelihood):
            cls.likelihood = _LikelihoodField(default)  # type: ignore[assignment]

    def __post_init__(self) -> None:
        given = vars(self).pop("likelihood")
        if ismethod(given):  # `dataclasses.replace` has found a subclass's method
            given = getattr(given.__self__, "observation", given)
        check_part("likelihood", given, Likelihood, "likelihoods.StudentT()")
        self._observe_by(given)

    @property
    def observation(self) -> Likelihood:
        """The field `likelihood`, also if a subclass has a method of that name."""
        return self._observation

    def _observe_by(self, likelihood: Likelihood) -> None:
        vars(self)["_observation"] = likelihood
        if isinstance(type(self).likelihood, Likelihood):
            vars(self)["likelihood"] = likelihood

    def natural_likelihood(self, schema: Schema) -> Likelihood:
        """The likelihood that was chosen, or in place of the default the one that suits."""
        if "likelihood" in self._changed_fields:
            return self.observation
        if schema.classes:
            return self.class_likelihood(schema)
        measures = dict(schema.measures)
        if "trials" in measures:
            return Binomial()
        if "exposure" in measures:
            return NegativeBinomial()
        if "stderr" in measures:
            return replace(self.observation, warp=None)  # type: ignore[type-var]
        return self.observation

    def class_likelihood(self, schema: Schema) -> Likelihood:
        """The default for targets that are classes."""
        if (count := len(schema.classes or ())) <= 2:
            return Bernoulli()
        return Ordinal(classes=count) if schema.targets[0].ordered else Categorical()

    def bind(self, tasks: Tasks, **options: Any) -> Self:
        check_training_tasks(tasks)
        likelihood, model = self.natural_likelihood(tasks.schema), copy.copy(self)
        likelihood.check_measures(tasks.schema)
        model._observe_by(likelihood.sized(tasks))
        return super(LatentFunction, model).bind(tasks, **options)

    def attach(self, data: DataSpec) -> Self:
        model, scores = super().attach(data), data.statistics.ordinal_scores
        model._observe_by(self.natural_likelihood(data.schema).attach(data.schema, scores))
        return model

    def surveyed(self, tasks: Tasks) -> DataSpec:
        return super().surveyed(tasks).with_statistics(**self.observation.statistics())

    @property
    def takes(self) -> Collection[str]:
        return *MEASURES, "weights", "pooled", "keep_missing"

    def learn_scaling(self, tasks: Tasks) -> Scaling:
        scaling = self.observation.scaling(tasks)
        if self.likelihood is self.observation or not scaling.y_shift.any():
            return scaling
        return (
            scaling
            if self._observes_real_numbers(tasks, scaling)
            else Scaling.learn(tasks, y=False)
        )

    def _observes_real_numbers(self, tasks: Tasks, scaling: Scaling) -> bool:
        """A subclass's own likelihood may be of counts or amounts, which must not be centred."""
        data = DataSpec(tasks.schema, scaling, self.default_dtype())
        with isolated(0), torch.no_grad():
            model = self.attach(self.attach(data).surveyed(tasks))
            phi, task = RunTypical().call(model.hyper_prior), data.example.take(0)
            try:
                drawn = RunTypical().call(model.prior, phi, task.x, task.covariates, **task.extras)
                return distributions.is_real(Hypotheses(model).outputs(drawn, task)[-1])
            except Exception:  # the checked run will say what is wrong, if anything is
                return True

    def check_targets(self, tasks: Tasks) -> None:
        self.observation.check_targets(tasks)
        if self._data and self.is_changed:
            self._as_user_code.check_targets(tasks)

    # Printing.

    @property
    def field_values(self) -> dict[str, Any]:
        """The arguments that make this model."""
        found = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return found | {"likelihood": self.observation}

    @property
    def _changed_fields(self) -> dict[str, Any]:
        default = {field.name: field.default for field in fields(self)}  # type: ignore[arg-type]
        return {name: v for name, v in self.field_values.items() if v != default[name]}

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in self._changed_fields.items())
        return f"{type(self).__name__}({', '.join(changed)})"
