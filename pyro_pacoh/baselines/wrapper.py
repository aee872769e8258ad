"""Models that change another's hyper-prior or objective, and keep its prior and likelihood."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar, Self

import pyro
import pyro.distributions as dist
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..errors import ModelError
from ..model.base import Model
from ..model.data import DataSpec
from ..runtime.isolation import isolated
from ..settings import check_part
from ..tasks import Tasks


def _of_base(*names: str) -> list[Any]:
    return [property(attrgetter(f"base.{name}")) for name in names]


@dataclass(frozen=True)
class Wrapper(Model):
    """The model `base`, under another hyper-prior or objective. Its own parts are in `family`."""

    base: Model

    hyper_prior, prior, likelihood = _of_base("hyper_prior", "prior", "likelihood")
    family, hypotheses, defaults = _of_base("family", "hypotheses", "defaults")
    gaussian, closed_form = _of_base("gaussian", "closed_form")
    default_solver, default_adaptation = _of_base("default_solver", "default_adaptation")
    learn_scaling, check_targets, readable = _of_base("learn_scaling", "check_targets", "readable")

    # Without their hyper-prior, pooled levels would not be pooled.
    refuses: ClassVar[tuple[str, ...]] = ("pooled",)

    def __post_init__(self) -> None:
        check_part("base", self.base, Model, "BNN(), or a MetaModel")

    @property
    def takes(self) -> Collection[str]:
        return [option for option in self.base.takes if option not in self.refuses]

    def own_statistics(self, base: Model, tasks: Tasks) -> dict[str, Any]:
        """Refuse a bound `base` that does not suit, and return the further `Statistics`."""
        return {}

    def bind(self, tasks: Tasks, **options: Any) -> Self:
        base = self.base.bind(tasks, **options)
        model = replace(self, base=base)
        model._check_takes(tasks.schema)
        with isolated(0):
            return model.attach(base.data.with_statistics(**self.own_statistics(base, tasks)))

    def attach(self, data: DataSpec) -> Self:
        model = super().attach(data)
        object.__setattr__(model, "base", self.base.attach(data))
        return model

    def inspect(self, tasks: Tasks) -> DataSpec:
        return self.base.inspect(tasks).with_statistics(**self.own_statistics(self.base, tasks))


def check_model(model: object, kind: type, user: str) -> None:
    """Refuse a model other than the one whose objective this is."""
    if not isinstance(model, kind):
        raise ModelError(f"{user} belongs to baselines.{kind.__name__}(). Fit that model.")


def flat_site(name: str, start: Tensor, step_scale: float = 1.0) -> Tensor:
    """A site with a flat hyper-prior, initialised at `start`; `step_scale` scales the step size."""
    return pyro.sample(name, dist.Normal(start, step_scale).to_event().mask(False))


class Flattened(Messenger):
    """Masks the density of the `chosen` sites, which still sets their start and step size."""

    def __init__(self, chosen: Callable[[str], bool] = lambda name: True) -> None:
        super().__init__()
        self.chosen = chosen

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        is_latent = not message["is_observed"] and not site_is_subsample(message)
        if is_latent and self.chosen(message["name"]):
            message["fn"] = message["fn"].mask(False)
