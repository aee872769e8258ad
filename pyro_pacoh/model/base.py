"""What every model is: a hyper-prior, a prior and a likelihood, as Pyro code."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from operator import length_hint
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError, ModelError, warn
from ..inference.svgd import SVGD
from ..likelihoods import Categorical
from ..runtime.devices import check_computes, holds_values
from ..runtime.isolation import isolated
from ..runtime.tracing import PyroModel, Sites
from ..settings import Settings, check_dtype, checked_device
from ..tasks import Batch, Scaling, Schema, Tasks
from .data import DataSpec
from .defaults import Defaults
from .gaussian.exact import Conjugate
from .gaussian.last_layer import LastLayer
from .gaussian.program import GaussianProgram
from .gaussian.variational import Variational
from .hypotheses import Hypotheses
from .objectives import PACOH, Objective, objective_named
from .proposal import MOST_FOR_EIGEN
from .sampling import ImportanceSampling, PriorSampling
from .solver import ClosedForm, Exact, Optimised, TaskSolver
from .temperatures import Temperatures
from .views import MetaTarget, generative_model, gibbs_model


class Phi(dict[str, Tensor]):
    """One draw of a fitted φ. Its values are in the units of `model`, which it keeps with it."""

    def __init__(self, values: Sites, model: "Model") -> None:
        super().__init__(values)
        self.model = model


class Model(Settings, ABC):
    """The base of `GP`, `Linear`, `BNN`, `MetaModel` and every other model.

    A model is a family of priors over hypotheses, with a hyper-prior over the family. Its sizes
    come from the data: `bind` returns a copy that has them, as a posterior's `model` does. `phi`
    maps the hyper-prior's site names to values.
    """

    # A family fills in `hyper_prior`, `prior` and `likelihood` for one φ and one task. It finds its
    # sizes in `self.data`.

    _data: DataSpec | None = None
    # Whether a new task's context updates φ, by weighing the priors by their evidence.
    weighs_priors = False
    # Whether φ and the tasks' latents are mostly weights, which mean nothing one by one.
    is_opaque = False

    @abstractmethod
    def hyper_prior(self) -> Sites:
        """Draw φ with `pyro.sample`, and return every latent site's value by its name."""

    @abstractmethod
    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Any:
        """Draw a hypothesis for the task with inputs x, of shape (m, *x_shape)."""

    @abstractmethod
    def likelihood(
        self, hypothesis: Any, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Any:
        """Observe y, of shape (m, *y_shape), or draw it."""

    # The Pyro models that the three functions make.

    def meta(
        self,
        tasks: Tasks,
        *,
        lam: float | str | None = None,
        beta: float | None = None,
        objective: str | Objective | None = None,
        context_size: int | None = None,
        batch_size: int | None = None,
    ) -> PyroModel:
        """The hyper-posterior 𝒫(φ) exp(Σ w_i ln Z_i(φ)), as a Pyro model with no arguments.

        With a `batch_size` the tasks are subsampled. Without one, an estimator uses the same
        random numbers at each call, so that the density is deterministic, as NUTS needs.
        """
        model = self if self._data else self.bind(tasks)
        tasks = tasks.conform(model.data.schema)
        with isolated(0):
            lam = model.defaults(tasks).lam if lam is None else lam
            objective = model.default_objective() if objective is None else objective
            objective = objective_named(objective).complete(model, tasks, context_size)
        temperatures = Temperatures.of(tasks.sizes, lam, beta)
        return MetaTarget(model, tasks, objective, temperatures, batch_size, batch_size is None)

    def gibbs(
        self,
        phi: Mapping[str, Any],
        x: Any,
        y: Any,
        *,
        beta: float | None = None,
        covariates: Any = None,
    ) -> PyroModel:
        """One task's Gibbs posterior P_φ(h) exp(−β L̂(h)), as a Pyro model with no arguments.

        β is the number of points by default. A ready model scales the data as the fit did, if it
        is a posterior's `model` or if φ comes from `posterior.guide()`. Otherwise a model that is
        not bound takes its sizes from x and y, which must then have a point.
        """
        model: Model = self
        if not self._data and isinstance(phi, Phi) and type(phi.model) is type(self):
            model = self.attach(phi.model.data)
        elif not self._data:
            if x is None or not length_hint(x, 1):
                raise InputError(
                    f"This {type(self).__name__} is not bound to data, and an empty context cannot "
                    "give it its sizes. Use posterior.model.gibbs or model.bind(tasks).gibbs."
                )
            described = None if covariates is None else [covariates]
            task = Tasks.from_arrays([(x, y)], covariates=described)
            unscaled = Scaling.identity(task.schema)
            model = self.bind(task, scaling=unscaled)
            if model.learn_scaling(task).to_json() != unscaled.to_json():
                warn(
                    f"This {type(self).__name__} is not bound to data, so it takes x and y as they "
                    "are. For a fitted φ, whose units are standardised, use posterior.model.gibbs."
                )
        batch = model.data.batch(Tasks.one(model.data.schema, x, y, covariates))
        return gibbs_model(model, phi, batch, beta)

    def generative(self, tasks: Tasks, *, observed: bool = False) -> PyroModel:
        """The process φ → h → y at the tasks' inputs, as a Pyro model with no arguments.

        Task i's sites are named "task{i}/…", and "y" holds all targets in the data's units. With
        `observed` it is the full hierarchical model of the tasks' own targets.
        """
        model = self if self._data else self.bind(tasks)
        return generative_model(model, tasks.conform(model.data.schema), observed)

    # Sizes, scaling and number format.

    def bind(
        self,
        tasks: Tasks,
        *,
        scaling: Scaling | Tasks | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """A copy of this model for data like `tasks`, checked against them, as `fit` makes."""
        check_training_tasks(tasks)
        self._check_takes(tasks.schema)
        with isolated(0):
            dtype = dtype or self.default_dtype()
            check_dtype(dtype)
            source = tasks
            if isinstance(scaling, Tasks):
                check_training_tasks(scaling)
                source, scaling = scaling.conform(tasks.schema), None
            scaling = scaling or self.learn_scaling(source)
            data = DataSpec(tasks.schema, scaling, dtype, checked_device(device))
            model = self.attach(self._inspected(data, source))
        model.check_targets(tasks)
        return model

    def _inspected(self, data: DataSpec, tasks: Tasks) -> DataSpec:
        """The device "meta" has no values to inspect, so for it the CPU does that."""
        if holds_values(data.device):
            check_computes(data.device)
            return self.attach(data).inspect(tasks)
        found = self.attach(replace(data, device=torch.device("cpu"))).inspect(tasks)
        return replace(found, device=data.device)

    @property
    def takes(self) -> Collection[str]:
        """The options of `Tasks.from_frame` that the model honours, such as "weights"."""
        return ()

    def _check_takes(self, schema: Schema) -> None:
        used = [role for role, _ in schema.measures]
        used += ["pooled"] * bool(schema.pooled) + ["keep_missing"] * schema.keep_missing
        if ignored := [option for option in used if option not in self.takes]:
            raise ModelError(
                f"These tasks were made with {ignored[0]}=, which {self!r} would ignore. "
                + self.refusal(ignored[0])
            )

    def refusal(self, option: str) -> str:
        """The cure for an option that the model does not take."""
        return "Leave that out, or choose a model that takes it."

    def attach(self, data: DataSpec) -> Self:
        """A copy of this model for data that are only described, as in a saved prior."""
        model = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(model)[name]
        object.__setattr__(model, "_data", data)
        return model

    @property
    def data(self) -> DataSpec:
        """What the model knows of its data."""
        if self._data is None:
            raise ModelError(
                f"{type(self).__name__} takes its sizes from the data. Call model.bind(tasks), or "
                "use a fitted posterior's .model."
            )
        return self._data

    def default_dtype(self) -> torch.dtype:
        """The precision used when `fit` is not given one."""
        return torch.float64

    def learn_scaling(self, tasks: Tasks) -> Scaling:
        """The units in which the model wants its data."""
        return Scaling.learn(tasks)

    def inspect(self, tasks: Tasks) -> DataSpec:
        """Refuse tasks that do not suit the model, and return `data` with what it must remember."""
        return self.data

    def check_targets(self, tasks: Tasks) -> None:
        """Refuse targets, of training tasks or of contexts, that the likelihood cannot produce."""

    # What a family may know better than the generic path does.

    def defaults(self, tasks: Tasks) -> Defaults:
        """The settings of a fit that asks for none."""
        return Defaults()

    def default_objective(self) -> Objective:
        """What a task says about φ, unless the fit asks otherwise."""
        return PACOH()

    @property
    def needs_only_moments(self) -> bool:
        """Whether ln Z depends on a task's rows (x, y) only through their mean and covariance."""
        return False

    def for_tasks(self, phi: Sites, positions: Tensor) -> Sites:
        """φ as the training tasks at `positions` see it, for a model that keeps a part for each."""
        return phi

    @property
    def family(self) -> "Model":
        """The model whose prior and likelihood these are: itself, unless it wraps another."""
        return self

    def alternatives(self) -> dict[str, list[Any]]:
        """For some of the model's fields, the other values that `tune` tries."""
        return {}

    @property
    def hypotheses(self) -> Hypotheses:
        """The prior and the likelihood, batched over tasks and hypotheses."""
        return Hypotheses(self)

    @property
    def gaussian(self) -> GaussianProgram | None:
        """The prior and the likelihood as a latent Gaussian model, if they are one."""
        return None

    @property
    def closed_form(self) -> ClosedForm | None:
        """The way to ln Z and the Gibbs posterior that has no error, if there is one."""
        program = self.gaussian
        return Conjugate(program) if program and program.structure.is_exact else None

    @property
    def is_exact(self) -> bool:
        """Whether there is a `closed_form`."""
        return self.closed_form is not None

    def default_solver(self) -> TaskSolver:
        """The solver that suits what the Pyro code is."""
        if self.is_exact:
            return Exact()
        if (structure := self.gaussian and self.gaussian.structure) and structure.is_smooth:
            is_softmax = isinstance(structure.likelihood, Categorical)
            if structure.has_outer or (is_softmax and structure.has_head):
                return LastLayer()
            return Variational(rounds=4, coupled=True) if is_softmax else Variational()
        small = self.hypotheses.size() <= MOST_FOR_EIGEN
        return ImportanceSampling() if small else PriorSampling()

    def default_adaptation(self) -> TaskSolver:
        """The way to a new task's Gibbs posterior that suits the model."""
        evidence = self.default_solver()
        return evidence if evidence.serves_to_predict else Optimised(SVGD())

    def adaptation_candidates(self, tasks: Tasks) -> list[TaskSolver]:
        """Solvers with ever higher likelihood powers. A fit keeps the one that predicts best."""
        return []

    def extrapolating(self, phis: Sites, rows: Tensor, edges: Tensor) -> Self:
        """The model to predict with, which allows for what these fitted priors cannot know.

        Args:
            rows: some training inputs, each followed by its covariates, in the model's units.
            edges: their lowest and highest values, (2, d + c); infinite for categories.
        """
        return self

    def common_covariance(self, phi: Sites, a: Batch, b: Batch) -> Tensor | None:
        """The part of f's prior covariance, (B, n, m), that rows of different tasks have too."""
        return None

    def common_gain(self, phi: Sites, rows: Batch) -> Tensor | None:
        """A factor on that part at each row, (B, n), if the code rescales it."""
        return None

    def readable(self, phi: Sites) -> Sites:
        """The quantities of one prior that a person would look at, by name."""
        return phi


def check_tasks(tasks: Tasks) -> None:
    """Refuse anything but `Tasks`."""
    if not isinstance(tasks, Tasks):
        raise InputError(
            f"Expected Tasks, not {type(tasks).__name__}. Make them with Tasks.from_frame, "
            "Tasks.read or Tasks.from_arrays."
        )


def check_training_tasks(tasks: Tasks) -> None:
    """Refuse anything but tasks that each have a point."""
    check_tasks(tasks)
    if not len(tasks):
        raise InputError("There are no tasks to learn from. Give at least one.")
    if not tasks.sizes.all():
        label = tasks[int(tasks.sizes.argmin())].label
        raise InputError(f"Task {label!r} has no points. Use tasks[tasks.sizes > 0].")
