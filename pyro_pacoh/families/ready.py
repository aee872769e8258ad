"""Models that come with the library, and that a subclass may change."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..model.base import Model
from ..model.capabilities import Capabilities
from ..model.data import DataSpec
from ..model.gaussian.program import GaussianProgram
from ..model.gaussian.verification import is_close, small_batch, some_prior
from ..model.hypotheses import Hypotheses
from ..model.meta_model import MetaModel
from ..model.statistics import Statistics
from ..model.subclass import Subclass
from ..runtime.tracing import Sites
from ..settings import is_ours
from ..tasks import Batch, Tasks


class _Looped(Hypotheses):
    """Runs the Pyro code once for each task, since a module in it may not allow `vmap`."""

    can_vectorize = False


class ReadyModel(Model):
    """Its three functions define it, like any other model's.

    They are written so that quick solvers apply, and `bind` holds those to the functions' density.
    A subclass with functions of its own is run, and checked, as a `MetaModel` is.
    """

    @abstractmethod
    def statistics(self, tasks: Tasks) -> dict[str, Any]:
        """Refuse tasks that do not suit the model, and return the `Statistics` that it needs."""

    @property
    def own_hypotheses(self) -> Hypotheses:
        """A quicker equal of `Hypotheses`, if the family has one."""
        return Hypotheses(self)

    @property
    def own_program(self) -> GaussianProgram | None:
        """The reading that the family's code is written for."""
        return None

    def runs_as_written(self, phi: Sites, batch: Batch) -> bool:
        """Whether `own_hypotheses` and `own_program` are true to the Pyro code, on this batch."""
        quick, plain = self.own_hypotheses, _Looped(self)
        (centre, spread), own = plain.typical(phi, batch), quick.typical(phi, batch)
        if centre.shape != own[0].shape:
            return False
        z = (centre + spread * torch.randn_like(centre))[:, None]
        scores = plain.score(phi, z, batch), quick.score(phi, z, batch)
        pairs = zip((centre, spread, *scores[0]), (*own, *scores[1]), strict=True)
        return all(is_close(*pair, self.data.dtype) for pair in pairs)

    def inspect(self, tasks: Tasks) -> DataSpec:
        model = self.attach(self.surveyed(tasks))
        if not (is_ours(type(self).prior) and is_ours(type(self).likelihood)):
            return model._as_user_code.inspect(tasks)
        try:
            with torch.no_grad():
                if model.runs_as_written(some_prior(model), small_batch(model, tasks)):
                    return model.data
        except Exception:  # a `MetaModel`'s checked run says what is wrong, if anything is
            pass
        return model._as_user_code.inspect(tasks)

    def surveyed(self, tasks: Tasks) -> DataSpec:
        """The data with these tasks' statistics, and with nothing known of the code."""
        found = Statistics(**self.statistics(tasks))
        return replace(self.data, statistics=found, capabilities=Capabilities())

    @property
    def hypotheses(self) -> Hypotheses:
        return self._as_user_code.hypotheses if self.is_changed else self.own_hypotheses

    @cached_property
    def gaussian(self) -> GaussianProgram | None:
        return self._as_user_code.gaussian if self.is_changed else self.own_program

    @property
    def is_changed(self) -> bool:
        """Whether it is run as a user's code."""
        return self.data.capabilities.evidence is not None

    @property
    def keeps_its_form(self) -> bool:
        """Whether f is what the family's primitives make, but for a shift."""
        return self.data.capabilities.evidence in (None, "declared")

    @cached_property
    def _as_user_code(self) -> MetaModel:
        return Subclass(self).attach(self.data)
