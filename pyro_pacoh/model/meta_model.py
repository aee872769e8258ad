"""A model from the user's own Pyro code."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import pyro
import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map

from ..errors import InputError
from ..runtime.batching import BatchedBuffers
from ..runtime.isolation import validation
from ..runtime.recentred import Recentring
from ..runtime.tracing import RunTypical, Sites, is_deterministic
from ..tasks import Batch, Scaling, Tasks
from .base import Model
from .capabilities import Capabilities
from .checks import blaming
from .data import DataSpec
from .defaults import Defaults
from .enumeration import Enumeration
from .gaussian.declared import Declared as DeclaredProgram
from .gaussian.probed import Probed
from .gaussian.program import GaussianProgram
from .sampling import ImportanceSampling, PriorSampling
from .solver import ClosedForm, TaskSolver
from .user import guarantees
from .user.code import Code, ThreeFunctions
from .user.data_checks import check_precision, check_sizes, check_support
from .user.estimators import gaussian_reading, sampled_reading, tasks_per_step, work_of
from .user.hierarchical import Hierarchical
from .user.latents import Given, LatentsOnly, Recorded, Unmasked, sum_out
from .user.layout import what_it_predicts
from .user.mistakes import Trial, check_module, checked_trial
from .user.parameters import Declared, Parameters
from .user.prediction import PredictingHypotheses
from .user.rows import how_rows_relate, mixes_rows
from .user.signatures import OPTIONS
from .user.survey import survey
from .user.terms import AsFactors, Observed, weighted_terms
from .user.vectorising import how_it_batches

# The per-row data that the library applies itself, unless the user's code asks for them.
_APPLIED = ("weights", "observed")


class _Drawn(NamedTuple):
    """A hypothesis, with what a likelihood needs that has latents or parameters of its own."""

    value: Any
    parameters: Parameters | None
    latents: Sites

    @classmethod
    def of(cls, hypothesis: Any) -> "_Drawn":
        """For a plain likelihood, `prior` returns the user's own value."""
        return hypothesis if isinstance(hypothesis, cls) else cls(hypothesis, None, {})


class MetaModel(Model):
    """A meta-learner from three Pyro functions, each written for one φ, hypothesis and task.

    The model sees the data unscaled. A `pyro.param` or `pyro.module` becomes a hyper-parameter
    with a flat hyper-prior. `prior` and `likelihood` get per-row data, such as `exposure` or
    `censored`, if they have an argument of that name.

    Args:
        hyper_prior: `()`; draws φ, and returns whatever `prior` needs of it.
        prior: `(phi)`, and `covariates` or `x` if it needs them; draws a hypothesis, and returns
            whatever `likelihood` needs.
        likelihood: `(hypothesis, x, y=None)`; observes y, with x of shape (m, d). It may draw
            latents, such as one for each point. If it gives only a loss with `pyro.factor`, what
            it returns is its prediction.

    >>> import pyro.distributions as dist
    >>> def hyper_prior():
    ...     return pyro.sample("center", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    >>> def prior(center):
    ...     return pyro.sample("w", dist.Normal(center, 0.5).to_event(1))
    >>> def likelihood(w, x, y=None):
    ...     with pyro.plate("points", len(x)):
    ...         return pyro.sample("y", dist.Normal(x @ w, 0.3), obs=y)
    >>> MetaModel(hyper_prior, prior, likelihood)
    MetaModel(hyper_prior, prior, likelihood)
    """

    _code: Code
    parameters: Mapping[str, Declared] = {}

    def __init__(
        self,
        hyper_prior: Callable[[], Any],
        prior: Callable[..., Any],
        likelihood: Callable[..., Any],
    ) -> None:
        self._code = ThreeFunctions(hyper_prior, prior, likelihood)

    @classmethod
    def from_model(cls, model: Callable[..., Any], plate: str) -> Self:
        """A meta-learner from an ordinary hierarchical Pyro model over a long table.

        The sites that all tasks share are the hyper-prior, those in the plate are the prior, and
        the rest is the likelihood. A model whose tasks depend on one another is refused. A new
        task's rows update the shared sites too, as they would in a refit.

        Args:
            model: `(x, task, n_tasks, y=None)`, with x of shape (rows, d) and `task` each row's
                task from 0. It gets `covariates`, of shape (n_tasks, c), and per-row data such as
                `exposure`, if it has an argument of that name.
            plate: the name of its plate of size `n_tasks`.

        >>> import pyro.distributions as dist
        >>> def schools(x, task, n_tasks, y=None):
        ...     mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        ...     tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        ...     with pyro.plate("schools", n_tasks):
        ...         theta = pyro.sample("theta", dist.Normal(mu, tau))
        ...     with pyro.plate("rows", len(x)):
        ...         return pyro.sample("y", dist.Normal(theta[task], x[:, 0]), obs=y)
        >>> MetaModel.from_model(schools, plate="schools")
        MetaModel.from_model(schools, plate='schools')
        """
        made = cls.__new__(cls)
        made._code, made.weighs_priors = Hierarchical(model, plate), True
        return made

    # The user's code, as the library's three functions.

    def hyper_prior(self) -> Sites:
        phi: Sites = {}
        known = self.data.statistics
        with self.context(), Recorded(phi), Recentring(known.recentred, known.multipliers):
            for name, declared in self.parameters.items():
                declared.site(name, self.data.device)
            with self._answers(phi).answering():
                self._code.hyper_prior()
        return phi

    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Any:
        capabilities = self.data.capabilities
        if not len(x):  # Pyro has no empty plates
            x, extras = self.example.x, self.example.extras
        drawn = self._draw(phi, x, covariates, extras)
        if capabilities.likelihood_has_latents:
            with LatentsOnly(capabilities.hidden_sites) as found, validation(False):
                self._run_likelihood(drawn, x, self._blank(x), extras)
            return drawn._replace(latents=found.values)
        return drawn if capabilities.likelihood_has_parameters else drawn.value

    def likelihood(
        self, hypothesis: Any, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Any:
        drawn = _Drawn.of(hypothesis)
        run = partial(self._run_likelihood, drawn, x, y, extras)
        if summed := self.data.capabilities.summed_sites:
            run = partial(sum_out, run, summed, y, self._blank(x))
        applied = {name: extras[name] for name in self._applied(extras)}
        if y is None or not applied:
            return run()
        with Observed() as observed:
            returned = run()
        with self.context():
            terms = weighted_terms(observed.sites.values(), len(x), applied, self.data.capabilities)
        pyro.factor("weighted_likelihood", terms)
        return returned

    def joint(self, phi: Sites, task: Batch) -> None:
        """`prior` and then `likelihood`, with one run of the user's code where that will do."""
        x, y, _, covariates, extras = task
        if not len(x):
            self.prior(phi, x, covariates, **extras)
        elif self.data.capabilities.summed_sites:
            self.likelihood(self.prior(phi, x, covariates, **extras), x, y, **extras)
        else:
            drawn = self._draw(phi, x, covariates, extras)
            with Unmasked():
                self.likelihood(drawn, x, y, **extras)

    def _draw(self, phi: Sites, x: Tensor, covariates: Tensor, extras: Sites) -> _Drawn:
        parameters = self._answers(phi)
        with self.context(), parameters.answering():
            return _Drawn(self._code.prior(phi, x, covariates, **extras), parameters, {})

    def _run_likelihood(self, drawn: _Drawn, x: Tensor, y: Tensor | None, extras: Sites) -> Any:
        def is_drawn(message: Any) -> bool:
            return message["name"] in drawn.latents or is_deterministic(message)

        factors = self.data.capabilities.factor_sites
        with (
            self.context(),
            AsFactors(factors) if factors else nullcontext(),
            Given(drawn.latents, is_drawn) if drawn.latents else nullcontext(),
            drawn.parameters.answering() if drawn.parameters else nullcontext(),
        ):
            return self._code.likelihood(drawn.value, x, y, **extras)

    def _answers(self, phi: Sites) -> Parameters:
        has_weights = any(each.is_weight for each in self.parameters.values())
        return Parameters(phi, self.data.dtype, has_weights)

    def _blank(self, x: Tensor) -> Tensor:
        return torch.ones(len(x), *self.data.schema.y_shape, **self.data.like)

    def context(self) -> ExitStack:
        """Where the user's code runs: with new tensors on the fit's device, and batched."""
        stack = ExitStack()
        if self.data.device.type != "cpu":
            stack.enter_context(self.data.device)
        if self.data.capabilities.fills_in_place:
            stack.enter_context(BatchedBuffers())
        return stack

    def unweighted(self, extras: Mapping[str, Tensor]) -> Sites:
        """The extras without those that `likelihood` would apply on top of the user's code."""
        applied = self._applied(extras)
        return {name: value for name, value in extras.items() if name not in applied}

    def _applied(self, extras: Collection[str]) -> list[str]:
        return [name for name in _APPLIED if name in extras and name not in self._code.asks]

    @cached_property
    def example(self) -> Batch:
        """A made-up task, for code that must run when there is none."""
        return self.data.example.take(0)

    # Binding and checking.

    @property
    def takes(self) -> Collection[str]:
        return {OPTIONS[name] for name in (*_APPLIED, *self._code.asks)}

    def refusal(self, option: str) -> str:
        name = next(name for name, source in OPTIONS.items() if source == option)
        return (
            f"Give the function that observes y the argument {name}, which has a value for each "
            "row, or leave that option out."
        )

    def default_dtype(self) -> torch.dtype:
        """That of the user's own tensors."""
        return self._code.default_dtype()

    def learn_scaling(self, tasks: Tasks) -> Scaling:
        """A ready model's functions keep its units; all others see the data as they are."""
        ready = self._code.ready_model
        return ready.data.scaling if ready else Scaling.identity(tasks.schema)

    def attach(self, data: DataSpec) -> Self:
        model = super().attach(data)
        model._code = self._code.bound(data)
        model.parameters = model._declared() if data.capabilities != Capabilities() else {}
        return model

    def _declared(self) -> dict[str, Declared]:
        x, y, _, covariates, extras = self.example
        found, hyper = Parameters({}, self.data.dtype), RunTypical()
        own = RunTypical.at_first_values(y)
        with self.context(), validation(False):
            with blaming("hyper_prior"), hyper, found.answering():
                self._code.hyper_prior()
            with blaming("prior"), own, found.answering():
                hypothesis = self._code.prior(
                    tree_map(found.cast, hyper.values), x, covariates, **extras
                )
                if self.data.capabilities.likelihood_has_parameters:
                    self._code.likelihood(hypothesis, x, y, **extras)
        # LocScaleReparam's degree of centring leaves the evidence as it is, so it stays fixed.
        sites = {*hyper.latent, *own.latent}
        fixed = {site.replace("_decentered", "_centered") for site in sites}
        fixed -= set(self.data.capabilities.learned_centring)
        return {name: each for name, each in found.unknown.items() if name not in fixed}

    def inspect(self, tasks: Tasks) -> DataSpec:
        check_precision(tasks, self.data.dtype)
        with register_module_forward_pre_hook(check_module), self.context():
            unknown = replace(
                self.data.with_statistics(example_x=None), capabilities=Capabilities()
            )
            model = self.attach(survey(self._code, unknown, tasks))
            trial = checked_trial(model.hypotheses, tasks, model.parameters)

        with torch.no_grad():
            with self.context():
                model._code.check_division(trial.phi, tasks)
            guarantees.check_latents_ignore_y(trial)
            if model.data.capabilities.summed_sites:
                model._check_summed_out(trial)
            model = model._knowing(**how_rows_relate(trial, tasks), **what_it_predicts(trial))
            trial = trial._replace(hypotheses=model.hypotheses)
            model = model._knowing(mixes_rows=mixes_rows(trial))
            guarantees.check_weighting(trial, model._applied(trial.task.extras))
            batching = how_it_batches(trial, lambda **f: model._knowing(**f).hypotheses)
            model = model._knowing(**batching)
            solver = gaussian_reading(model, tasks, bool(self._code.ready_model))
            model = model._knowing(**solver or sampled_reading(model, trial.phi, tasks))
        return model.data

    def _knowing(self, **capabilities: Any) -> Self:
        return self.attach(self.data.with_capabilities(**capabilities))

    def _check_summed_out(self, trial: Trial) -> None:
        x, y, _, _, extras = trial.task
        drawn = _Drawn.of(trial.hypothesis)
        guarantees.check_summed_out(trial, partial(self._run_likelihood, drawn, x, y, extras))

    def check_targets(self, tasks: Tasks) -> None:
        check_sizes(tasks)
        self.check_gaps({**tasks.extras, **tasks.task_extras})
        if support := self.data.capabilities.support:
            check_support(support, tasks)

    def check_gaps(self, extras: Mapping[str, Tensor]) -> None:
        """Refuse missing inputs, unless the user's code takes the uncertainty of their fillers."""
        for name, part in (("gaps", "an input"), ("covariate_gaps", "a covariate")):
            if name in extras and name not in self._code.asks and extras[name].any():
                raise InputError(
                    f"A row lacks {part}, and {self!r} would take the imputed value as measured. "
                    f"Give the function the argument {name}, the standard deviation of each "
                    "imputed value, and draw a latent error with it; or leave such rows out."
                )

    # Inference at the task level.

    @property
    def hypotheses(self) -> PredictingHypotheses:
        return PredictingHypotheses(self)

    def defaults(self, tasks: Tasks) -> Defaults:
        return Defaults(
            batch_size=tasks_per_step(self.hypotheses, tasks, Defaults.batch_size),
            span=(1.0, 8.0),
            is_interpreted=True,
            # A flat hyper-prior may leave nothing proper to sample.
            work=math.inf if self.parameters else work_of(self.hypotheses, tasks),
        )

    @cached_property
    def gaussian(self) -> GaussianProgram | None:
        reading = self.data.capabilities.evidence
        if reading == "declared":
            return DeclaredProgram(self)
        return Probed(self) if reading == "probed" else None

    @property
    def closed_form(self) -> ClosedForm | None:
        is_discrete = not self.data.capabilities.has_continuous_latents
        return Enumeration(self) if is_discrete else super().closed_form

    def default_solver(self) -> TaskSolver:
        chosen = self.data.capabilities.evidence
        if self.is_exact or chosen not in ("importance", "prior"):
            return super().default_solver()
        return ImportanceSampling() if chosen == "importance" else PriorSampling()

    def default_adaptation(self) -> TaskSolver:
        is_discrete = self.data.capabilities.discrete
        return self.default_solver() if is_discrete else super().default_adaptation()

    def __repr__(self) -> str:
        return repr(self._code)
