"""Reads a latent Gaussian model from what its `primitives` declare."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from ...runtime.tracing import Message, Sites
from ...tasks import Batch
from .functions import Functions, Layout, Remainder
from .noise import NoiseLevel
from .observations import NotGaussianError, RunObservation
from .primitives import NOISE_FLOOR
from .processes import LowRank, Process
from .program import Coordinates, GaussianProgram, RunStandardised, TaskPrior, in_double_precision


@dataclass(frozen=True, eq=False)
class Declared(GaussianProgram):
    """Code that takes a leading axis of tasks and uses the `primitives`, so one run will do."""

    _outer: dict[int, Tensor] = field(default_factory=dict)

    def read(
        self, phi: Sites, rows: Batch, context: Batch | None = None, outer: Tensor | None = None
    ) -> TaskPrior:
        """`outer` is an ε that is 0 but for its outer entries."""
        run, observing, extras = _RunDeclared(outer), RunObservation(), dict(rows.extras)
        is_needed = context is not None and self.structure.has_remainder
        terms: Any = {"context": context} if is_needed else {}
        drawn = run.call(self.model.prior, phi, rows.x, rows.covariates, **extras, **terms)
        observing.call(self.model.likelihood, drawn, rows.x, None, **extras)
        if run.own is None or observing.declared is None:
            raise NotGaussianError
        (likelihood, f, values), layout = observing.declared, run.layout
        f = f.expand(*rows.mask.shape, *layout.latent_shape)
        own, added = replace(run.own, mean=layout.inward(f)), run.remainder
        if isinstance(own, LowRank):
            own = replace(own, features=own.features.expand(*own.mean.shape, -1))
        coordinates = Coordinates(run.size, run.linear, run.scale, has_head=run.has_head)
        prior = TaskPrior(Functions(layout, own, added), likelihood, values, coordinates, run.df)
        if run.noise and "stderr" not in values and prior.is_conjugate:
            place, *parts = run.noise
            noise = NoiseLevel(*(each.reshape(layout.groups).double() for each in parts))
            prior = prior._replace(coordinates=coordinates._replace(noise=place), noise=noise)
        return in_double_precision(prior)

    def outer_entries(self, phi: Sites, rows: Batch) -> Tensor:
        """`Coordinates.outer` for tasks of this size."""
        if (size := rows.mask.shape[1]) not in self._outer:
            with torch.no_grad():
                self._outer[size] = self.read(phi, rows.take([0])).coordinates.outer
        return self._outer[size].to(rows.y.device)


class _RunDeclared(RunStandardised):
    """Notes what each primitive says of the site before it, and skips the costly ones."""

    def __init__(self, standard: Tensor | None) -> None:
        super().__init__(standard)
        self.own: Process | None = None
        self.layout = Layout((), False)
        self.remainder: Remainder | None = None
        self.noise: tuple[slice, Tensor, Tensor, Tensor] | None = None
        self.linear: list[tuple[int, Any]] = []
        self.has_head = False

    def site_shape(self, fn: td.Distribution) -> torch.Size:
        return fn.event_shape

    def _process_message(self, message: Message) -> None:
        super()._process_message(message)
        if note := _NOTES.get(message["type"]):
            message["value"] = note(self, *message["args"], **message["kwargs"])

    def _note_linear(
        self, design: Tensor, weights: Tensor, shape: Any = (), entries: Tensor | None = None
    ) -> None:
        (start, fn), rank = self.last, design.shape[-1]
        is_diagonal = isinstance(fn, td.Normal)
        self.has_head |= entries is not None
        self.layout = Layout(shape, bool(shape) and not is_diagonal and fn.event_shape[0] > rank)
        if self.layout.correlated:
            root = fn.scale_tril.unflatten(-2, (*shape, rank))
            features = (design[..., None, :, :] @ root).transpose(-3, -2).flatten(-3, -2)
            features, entries = features[..., None, :, :], torch.arange(fn.event_shape[0])[None]
        else:
            design = design[..., None, :, :] if shape else design
            if is_diagonal:
                scale = fn.scale if entries is None else fn.scale[..., entries]
                features = design * scale[..., None, :]
            else:
                features = design @ fn.scale_tril
        self.own = LowRank(weights, features) if self.own is None else self.own.plus(features)
        self.linear.append((start, (*shape, rank) if entries is None else entries))

    def _note_process(self, process: Process, whitened: Tensor, layout: Layout) -> Tensor:
        self.own, self.layout = process, layout
        self.linear.append((self.last[0], tuple(whitened.shape)))
        return layout.outward(process.mean)

    def _note_remainder(self, added: Remainder, whitened: Tensor) -> Tensor:
        self.remainder = added
        self.linear.append((self.last[0], tuple(whitened.shape)))
        return added.mean

    def _note_noise(self, log_noise: Tensor, floor: Tensor | float = NOISE_FLOOR) -> None:
        start, fn = self.last
        self.noise = slice(start, self.size), fn.loc, fn.scale, floor * torch.ones_like(fn.loc)


_NOTES: dict[str, Any] = {
    "linear": _RunDeclared._note_linear,
    "gaussian_process": _RunDeclared._note_process,
    "remainder": _RunDeclared._note_remainder,
    "noise_level": _RunDeclared._note_noise,
}
