"""Priors over classifiers of encoded texts and images, which hold for any number of classes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from ...errors import InputError, ModelError
from ...inference.map import MAP
from ...inference.svgd import SVGD
from ...inference.vi import VI
from ...model.base import Defaults
from ...model.objectives import Objective, objective_named
from ...model.solver import Optimised, TaskSolver
from ...runtime.tracing import Sites
from ...settings import check_count, check_positive
from ...tasks import Scaling, Tasks
from ...tasks.names import plain
from ..ready import ReadyModel
from .hypotheses import ClassifierHypotheses
from .text_encoder import TextEncoder


class _Posterior(Protocol):
    """What `with_classes` needs of a posterior."""

    @property
    def leading_fit(self) -> Any: ...

    def without_tasks(self) -> Self: ...

    def with_fits(self, **changes: Any) -> Self: ...


Fitted = TypeVar("Fitted", bound=_Posterior)

# The length of a point's features, and so the standard deviation of a logit under the prior.
_LENGTH = 4.0


class _Classifier(NamedTuple):
    phi: Sites
    layers: Tensor | None
    head: Tensor  # (classes, width + 1)


class EncodedClassifier(ReadyModel):
    """Softmax regression on a learned map of an encoder's output. See `TextClassifier`."""

    hidden: int

    def hyper_prior(self) -> Sites:
        width, zero = self.width, torch.zeros((), **self.data.like)
        normals = {
            "log_gain": (zero, 0.5),
            "feature_log_gain": (zero.expand(width), 0.2),
            "down": (zero.expand(width, self.hidden), 1.0),
            "up": (zero.expand(self.hidden, width), (width * self.hidden) ** -0.5),
        }
        return {
            name: pyro.sample(name, dist.Normal(*pair).to_event()) for name, pair in normals.items()
        }

    def prior(
        self, phi: Sites, x: Tensor, covariates: Tensor | None = None, **extras: Tensor
    ) -> _Classifier:
        layers = None
        if self.layer_size:
            layers = pyro.sample("layers", dist.Normal(*self.layer_prior(phi)).to_event())
        head = pyro.sample("head", dist.Normal(x.new_zeros(self.head_shape), 1.0).to_event())
        return _Classifier(phi, layers, head)

    def likelihood(
        self, hypothesis: _Classifier, x: Tensor, y: Tensor | None = None, **extras: Tensor
    ) -> Tensor:
        phi, layers, head = hypothesis
        logits = self.features(phi, layers, x) @ head.T
        with pyro.plate("points", len(x)):
            fn = dist.Categorical(logits=logits)
            return pyro.sample("y", fn, obs=None if y is None else y.long())

    def features(self, phi: Sites, layers: Tensor | None, x: Tensor) -> Tensor:
        """What the head sees, with a 1 for its bias."""
        x = torch.nn.functional.normalize(x, dim=-1)
        gain = _LENGTH * (phi["log_gain"] + phi["feature_log_gain"]).exp()
        features = gain * (x + (x @ phi["down"]).tanh() @ phi["up"])
        return torch.nn.functional.pad(features, (0, 1), value=1.0)

    @staticmethod
    def with_classes(posterior: Fitted, classes: Iterable[Any]) -> Fitted:
        """The same learned prior, for new tasks whose labels are `classes`."""
        if not isinstance(model := posterior.leading_fit.model, EncodedClassifier):
            raise ModelError(
                "Only the prior of a TextClassifier or an ImageClassifier holds for other classes."
            )
        levels = () if isinstance(classes, str) else tuple(dict.fromkeys(map(plain, classes)))
        if len(levels) < 2:
            raise InputError(f"classes must list two labels or more, not {classes!r}.")
        data = model.data
        schema = replace(data.schema, targets=(replace(data.schema.targets[0], levels=levels),))
        return posterior.without_tasks().with_fits(model=model.attach(replace(data, schema=schema)))

    # Sizes.

    @property
    def width(self) -> int:
        """The size of the encoder's output."""
        return self.data.schema.x_shape[0]

    @property
    def head_shape(self) -> tuple[int, int]:
        """A row for each class."""
        return len(self.data.schema.classes or ()), self.width + 1

    @property
    def layer_size(self) -> int:
        """How many of the encoder's weights adapt."""
        return 0

    def layer_prior(self, phi: Sites) -> tuple[Tensor, float]:
        """The mean and the standard deviation of those weights."""
        return torch.zeros(0, **self.data.like), 1.0

    @property
    def own_hypotheses(self) -> ClassifierHypotheses:
        return ClassifierHypotheses(self)

    # Defaults.

    def default_dtype(self) -> torch.dtype:
        return torch.float32

    def learn_scaling(self, tasks: Tasks) -> Scaling:
        return Scaling.identity(tasks.schema)

    def statistics(self, tasks: Tasks) -> dict[str, Any]:
        name, shape = type(self).__name__, tasks.schema.x_shape
        if tasks.schema.classes is None:
            raise ModelError(
                f"{name} needs targets that are classes. Give the labels as text, or make the "
                "tasks with few_shot_tasks."
            )
        if shape[1:] != ((self.width + 1,) if self.layer_size else ()):
            raise ModelError(
                f"A point has shape {shape}, which does not suit this {name}. Make x with "
                "encoder.features(...); if some of its layers adapt, pass that same encoder to "
                "the model."
            )
        return {}

    def defaults(self, tasks: Tasks) -> Defaults:
        methods = MAP(), SVGD(particles=4, per_coordinate=False), VI(2, initial_scale=0.01)
        return Defaults(methods, 300, 0.05, 1 if self.layer_size else 8, priors=4)

    def default_adaptation(self) -> TaskSolver:
        return Optimised(SVGD(particles=4, per_coordinate=False), steps=100)

    def readable(self, phi: Sites) -> Sites:
        return {"gain": _LENGTH * phi["log_gain"].exp()}


@dataclass(frozen=True)
class TextClassifier(EncodedClassifier):
    """Softmax regression on what a `TextEncoder` gives, whose upper layers may adapt too.

        e = the encoder's output, of length 1;   f = gain · (e + B tanh(A e));   logits = W (f, 1)

    All tasks share A, B and the gain of each feature. A task draws W ~ N(0, 1), and its upper
    layers around a learned mean that starts at the pretrained weights. No part of φ belongs to a
    class, so `with_classes` carries a learned prior to tasks with other labels.

    Args:
        encoder: needed only if some of its layers adapt. Tasks hold its `features` as x.
        hidden: the rank of A and B.
        layer_scale: the standard deviation of the upper layers' weights, between tasks and under
            the hyper-prior.

    >>> import numpy as np, pyro_pacoh as pacoh
    >>> x, labels = np.eye(8), list("aabbccdd")
    >>> tasks = pacoh.few_shot_tasks(x, labels, ways=2, shots=2, count=10)
    >>> posterior = pacoh.fit(TextClassifier(), tasks, objective="maml", steps=2, progress=False)
    >>> posterior = TextClassifier.with_classes(posterior, ["low", "fair", "high"])
    >>> posterior.adapt(x[:3], ["low", "fair", "high"]).predict(x[2:3]).labels.tolist()
    ['high']
    """

    encoder: TextEncoder | None = None
    hidden: int = 64
    layer_scale: float = 0.01

    def __post_init__(self) -> None:
        if not isinstance(self.encoder, TextEncoder | None):
            raise InputError(f"encoder must be a TextEncoder, not {self.encoder!r}.")
        if self.encoder is not None and not self.encoder.upper.layers:
            object.__setattr__(self, "encoder", None)  # so that a saved prior opens without it
        check_count("hidden", self.hidden)
        check_positive("layer_scale", self.layer_scale)

    def hyper_prior(self) -> Sites:
        phi = super().hyper_prior()
        if self.encoder:
            fn = dist.Normal(self._pretrained, self.layer_scale)
            phi["layer_mean"] = pyro.sample("layer_mean", fn.to_event())
        return phi

    def features(self, phi: Sites, layers: Tensor | None, x: Tensor) -> Tensor:
        if self.encoder and layers is not None:
            shapes = {name: value.shape for name, value in self.encoder.upper.named_parameters()}
            parts = layers.split([shape.numel() for shape in shapes.values()])
            named = zip(shapes, parts, strict=True)
            x = functional_call(self.encoder.upper, {n: v.view(shapes[n]) for n, v in named}, x)
        return super().features(phi, layers, x)

    @property
    def width(self) -> int:
        return self.encoder.width if self.encoder else super().width

    @property
    def layer_size(self) -> int:
        return len(self._pretrained) if self.encoder else 0

    def layer_prior(self, phi: Sites) -> tuple[Tensor, float]:
        return (phi["layer_mean"], self.layer_scale) if self.encoder else super().layer_prior(phi)

    @cached_property
    def _pretrained(self) -> Tensor:
        assert self.encoder
        return parameters_to_vector(self.encoder.upper.parameters()).to(**self.data.like)


@dataclass(frozen=True)
class ImageClassifier(EncodedClassifier):
    """Softmax regression on what an `ImageEncoder` gives. Tasks hold its `features` as x.

        e = the encoder's output, of length 1;   f = gain · (e + B tanh(A e));   logits = W (f, 1)

    All tasks share A, B and the gain of each feature, and a task draws W ~ N(0, 1). No part of φ
    belongs to a class, so `with_classes` carries a learned prior to tasks with other labels.

    Args:
        hidden: the rank of A and B.

    >>> import numpy as np, pyro_pacoh as pacoh
    >>> x, labels = np.eye(4).repeat(4, 0), np.repeat(["ant", "bee", "cat", "dog"], 4)
    >>> tasks = pacoh.few_shot_tasks(x, labels, ways=2, shots=4, count=10)
    >>> posterior = pacoh.fit(ImageClassifier(), tasks, steps=2, progress=False)
    >>> posterior = ImageClassifier.with_classes(posterior, labels)
    >>> posterior.adapt(x[::4], labels[::4]).predict(x[-1:]).labels.tolist()
    ['dog']
    """

    hidden: int = 64

    def __post_init__(self) -> None:
        check_count("hidden", self.hidden)

    def default_objective(self) -> Objective:
        return objective_named("maml")
