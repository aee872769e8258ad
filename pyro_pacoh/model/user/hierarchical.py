"""An ordinary hierarchical model over a long table, divided at its plate of tasks."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from ...errors import ModelError
from ...runtime import distributions
from ...runtime.tracing import Message, Run, RunTypical, Site, Sites, is_deterministic, to_support
from ...tasks import Batch, Tasks
from ..checks import blaming
from ..data import DataSpec
from .code import Code
from .latents import Given
from .parameters import Parameters
from .signatures import OPTIONS, UserFunction

_TASKS_TO_COMPARE = 3


class Hierarchical(Code):
    """The arguments of `MetaModel.from_model`.

    The hyper-prior runs the model up to its last shared site. The likelihood runs all of it for
    one task, so the sites in the plate are latents of the likelihood, as `latents.py` handles them.
    """

    data: DataSpec
    _example: Batch

    def __init__(self, model: Callable[..., Any], plate: str) -> None:
        self._model = UserFunction("model", model, 3, "(x, task, n_tasks, y=None)")
        self._model.check_required([*OPTIONS, "covariates", self._model.target()])
        if not isinstance(plate, str):
            raise ModelError(
                f"plate must be the name of the model's plate of tasks, not {plate!r}."
            )
        self.plate = plate

    def bound(self, data: DataSpec) -> Self:
        code = copy.copy(self)
        code.data, code._example = data, data.example.take(0)
        return code

    def hyper_prior(self) -> None:
        with suppress(_AllDrawn), _SharedOnly(self.data.capabilities.shared_sites, self._example.y):
            self._run([self._example])

    def prior(self, phi: Sites, x: Tensor, covariates: Tensor, **extras: Tensor) -> Any:
        return phi, covariates

    def likelihood(self, hypothesis: Any, x: Tensor, y: Tensor | None, **extras: Tensor) -> Any:
        (phi, covariates), shared = hypothesis, self.data.capabilities.shared_sites
        task = torch.zeros(len(x), dtype=torch.long, device=x.device)
        with Given(phi, lambda message: message["name"] in shared):
            return self._call(x, task, 1, y, covariates[None], extras)

    @property
    def asks(self) -> set[str]:
        return self._model.asks(self._model.target())

    def check_arguments(self, task: Batch) -> None:
        covariates = ["covariates"] * bool(len(task.covariates))
        self._model.check_required([*task.extras, *covariates, self._model.target()])
        if covariates and "covariates" not in self._model.names:
            raise ModelError(
                "These tasks were made with covariates=, which the model would ignore. Give it the "
                "argument covariates, which has a row for each task, or leave that option out."
            )

    def divide(self, data: DataSpec, task: Batch) -> DataSpec:
        """A site is shared if it is the same for one task and for two."""
        one, two = self._survey([task]), self._survey([task, task])
        self._check_plate(one, two)
        counts = [_count_by_pattern(run.order) for run in (one, two)]
        shared, axes = [], {}
        for name, site in one.order.items():
            other = two.order.get(name, site)
            pairs = list(zip(site.value.shape, other.value.shape, strict=False))
            is_in_plate = any(frame.name == self.plate for frame in site.plates)
            if (1, 2) in pairs and (len(task.x) > 1 or is_in_plate):
                axes[name] = pairs.index((1, 2))
            is_single = counts[0][_pattern(name)] == counts[1][_pattern(name)]
            if is_in_plate or not is_single or site.value.shape != other.value.shape:
                continue
            if name in one.latent or name in one.before_plate or _is_constant(site, other):
                shared.append(name)
        if not set(shared) & set(one.latent) and not one.parameters.unknown:
            raise ModelError(
                f"The model has no latent site outside the plate {self.plate!r}, so its tasks have "
                "nothing to learn from one another. Draw what they share before the plate."
            )
        return data.with_capabilities(shared_sites=tuple(shared), task_axes=axes)

    def _check_plate(self, one: "_Survey", two: "_Survey") -> None:
        if self.plate not in one.plates:
            raise ModelError(
                f"The model has no plate {self.plate!r}; its plates are {list(one.plates)}. Name "
                "the one over tasks."
            )
        if (one.plates[self.plate], two.plates[self.plate]) != (1, 2):
            raise ModelError(
                f"The size of the plate {self.plate!r} must be n_tasks, the model's third "
                f"argument, but for two tasks it is {two.plates[self.plate]}."
            )

    def check_division(self, phi: Sites, tasks: Tasks) -> None:
        """Hold the whole model on some tasks against the hyper-prior and each task on its own."""
        positions = np.unique(np.linspace(0, len(tasks) - 1, _TASKS_TO_COMPARE).astype(int))
        chosen = [self.data.batch(tasks, [i]).take(0) for i in positions]
        offsets = torch.tensor([0.3, -0.2, 0.5][: len(chosen)], **self.data.like)
        shared = self.data.capabilities.shared_sites
        whole = self._at(phi, offsets, lambda: self._run(chosen)).terms()
        parts = self._at(phi, offsets, self.hyper_prior).terms()
        for task, offset in zip(chosen, offsets.split(1), strict=True):
            run = self._at(phi, offset, lambda task=task: self._run([task]))  # type: ignore[misc]
            for pattern, terms in run.terms(without=shared).items():
                parts[pattern] += terms
        for pattern, terms in whole.items():
            together, apart = (torch.cat([terms[0][:0], *each]) for each in (terms, parts[pattern]))
            if (together.sum() - apart.sum()).abs() > 1e-4 * (1 + together.abs().sum()):
                raise ModelError(_coupled(pattern, pattern in map(_pattern, shared), self.plate))

    def _at(self, phi: Sites, offsets: Tensor, function: Callable[[], Any]) -> "_RunOffset":
        run = _RunOffset(phi, offsets, self.data.capabilities.task_axes or {})
        with blaming("model"), run, Parameters(phi, offsets.dtype).answering():
            function()
        return run

    def _survey(self, tasks: list[Batch]) -> "_Survey":
        x = torch.cat([task.x for task in tasks])
        run = _Survey(self.plate, 0.1 * len(tasks), x.dtype)
        given = (
            f"It was run for {len(tasks)} of the tasks, with x of shape {tuple(x.shape)}. It must "
            "work for any number of tasks and rows, so squeeze() needs an axis, and take all data "
            "from its arguments."
        )
        with blaming("model", given), run, run.parameters.answering():
            self._run(tasks)
        return run

    def _run(self, tasks: list[Batch]) -> Any:
        x, y, _, _, extras = tree_map(lambda *parts: torch.cat(parts), *tasks)
        owners = [torch.full((len(task.x),), i, device=x.device) for i, task in enumerate(tasks)]
        covariates = torch.stack([task.covariates for task in tasks])
        return self._call(x, torch.cat(owners), len(tasks), y, covariates, extras)

    def _call(
        self, x: Tensor, task: Tensor, count: int, y: Any, covariates: Tensor, extras: Sites
    ) -> Any:
        described = {"covariates": covariates} if covariates.shape[1] else {}
        return self._model.observe(y, x, task, count, **described, **extras)

    def __repr__(self) -> str:
        return f"MetaModel.from_model({self._model!r}, plate={self.plate!r})"


def _is_constant(site: Site, other: Site) -> bool:
    """Whether a derived value or a factor is the same in two runs, and so concerns no task."""
    if site.is_factor:  # a sum over censored rows is 0 in both if there are none
        return torch.equal(site.log_prob(), other.log_prob()) and bool(site.log_prob().any())
    return is_deterministic({"fn": site.fn}) and torch.equal(site.value, other.value)


def _coupled(site: str, is_shared: bool, plate: str) -> str:
    if is_shared:
        return (
            f"Site {site!r} is shared by all tasks, but its distribution depends on the data or on "
            f"a task's latents. A hyper-prior cannot: use constants, or move it into {plate!r}."
        )
    return (
        f"The density of site {site!r} for several tasks is not the product of each one's, so a "
        "new task cannot be treated on its own. The usual causes are a statistic of the whole "
        "table, such as x.mean() (work it out beforehand), a constraint across tasks, such as "
        f"summing to zero, and data on shared sites alone after {plate!r} (move them before)."
    )


def _pattern(name: str) -> str:
    """What the names of the sites in a loop have in common."""
    return re.sub(r"\d+", "…", name)


def _count_by_pattern(names: Any) -> dict[str, int]:
    counts: dict[str, int] = defaultdict(int)
    for name in names:
        counts[_pattern(name)] += 1
    return counts


class _AllDrawn(Exception):
    """Ends a run of the model at its last shared site."""


class _SharedOnly(Messenger):
    """Shows outer handlers the shared sites, and puts all others at their centres."""

    def __init__(self, shared: tuple[str, ...], like: Tensor) -> None:
        super().__init__()
        self.shared, self.like = shared, like
        self._others = RunTypical.at_first_values(like)

    def _pyro_sample(self, message: Message) -> None:
        if message["name"] not in self.shared:
            message["stop"] = True
            if message["value"] is None and not site_is_subsample(message):
                value = self._others.choose(message["name"], message["fn"])
                message["value"] = value.to(self.like) if value.is_floating_point() else value

    def _pyro_post_sample(self, message: Message) -> None:
        if message["name"] in self.shared[-1:]:
            raise _AllDrawn


class _RunOffset(Run):
    """A run at φ, with each task's latents some way from their centres, whatever their layout."""

    def __init__(self, phi: Sites, offsets: Tensor, axes: Any) -> None:
        super().__init__()
        self.phi, self.offsets, self.axes = phi, offsets, axes

    def choose(self, name: str, fn: Distribution) -> Tensor:
        if name in self.phi:
            return self.phi[name]
        if distributions.is_enumerable(fn):
            index = self.offsets.new_zeros(distributions.element_shape(fn))
            return distributions.from_index(fn, index)
        transform = to_support(name, fn)
        centre, spread = distributions.typical(fn, transform)
        return transform(centre + spread.clamp(max=1) * self._offset(name, centre.dim()))

    def _offset(self, name: str, dims: int) -> Tensor | float:
        if name not in self.axes:
            return 0.1
        return self.offsets.view(-1, *[1] * (dims - self.axes[name] - 1))

    def terms(self, without: tuple[str, ...] = ()) -> dict[str, list[Tensor]]:
        """The terms of the log density, by the pattern of their sites' names."""
        found = defaultdict(list)
        for name, site in (self.latent | self.observed).items():
            if name not in without:
                found[_pattern(name)].append(site.log_prob().double().flatten())
        return found


class _Survey(_RunOffset):
    """Notes the order of all sites, and the plates. Latents from the plate on are at `offset`."""

    def __init__(self, plate: str, offset: float, dtype: torch.dtype) -> None:
        super().__init__({}, torch.zeros(1), {})
        self.plate, self.offset, self.parameters = plate, offset, Parameters({}, dtype)
        self.order: dict[str, Site] = {}
        self.plates: dict[str, int] = {}
        self.before_plate: set[str] = set()
        self._is_in_plate = False

    def _offset(self, name: str, dims: int) -> float:
        return self.offset if self._is_in_plate else 0.05

    def _process_message(self, message: Message) -> None:
        frames = message.get("cond_indep_stack", ())
        self._is_in_plate = bool(frames) and any(f.name == self.plate for f in frames)
        super()._process_message(message)
        if message["type"] != "sample":
            return
        if site_is_subsample(message):
            self.plates[message["name"]] = message["fn"].size
            return
        self.order[message["name"]] = Site.of(message)
        if self.plate not in self.plates and not is_deterministic(message):
            self.before_plate.add(message["name"])
