"""A pretrained network that turns images into features."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...datasets.pixels import as_floats, square
from ...errors import InputError, ModelError, require
from ...model.checks import blaming
from ...runtime.isolation import isolated
from ...settings import check_count

_IMAGES_AT_ONCE = 16
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
# From squares of pixels, (images, size, size, 3), to a network's inputs.
_Prepare = Callable[[np.ndarray], Tensor]


class ImageEncoder:
    """Turns images into the inputs of an `ImageClassifier`. A name needs the extra `images`.

    An image's features are the state of the class token, if the network has one, and otherwise the
    mean of its last states over the image.

    Args:
        model: a name on the Hugging Face Hub, a folder, or a `torch.nn.Module` that takes
            (images, 3, size, size). A module's copy runs in evaluation mode.
        size: each image is cut to its central square, and scaled to so many pixels a side. The
            time grows with the square of it.
        mean, std: of the red, green and blue values, from 0 to 1, by which the network wants its
            inputs standardised. By default as its own processor does; for a module, ImageNet's.
    """

    def __init__(
        self,
        model: Any = "facebook/dinov2-small",
        *,
        size: int = 224,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        check_count("size", size)
        is_module = isinstance(model, nn.Module)
        self.name, self.size = type(model).__name__ if is_module else str(model), size
        given = {"mean": mean, "std": std}
        colours = {f"image_{k}": _by_colour(k, v) for k, v in given.items() if v is not None}
        if min(colours.get("image_std", [1])) <= 0:
            raise InputError(f"std must be positive, not {std!r}.")
        self._prepare: _Prepare = partial(_standardised, _IMAGENET | colours)
        with isolated(0):
            if is_module:
                network = copy.deepcopy(model)
            else:
                network, self._prepare = _loaded(model, colours)
        network = getattr(network, "base_model", network)  # without a head for its old classes
        if hasattr(getattr(network, "config", None), "mask_ratio"):
            network.config.mask_ratio = 0.0  # a masked autoencoder would see a random quarter
        self._network = network.float().eval().requires_grad_(False)
        with blaming("The encoder", f"It was given images of shape (1, 3, {size}, {size})."):
            self.width = self._encode(np.zeros((1, size, size, 3), np.uint8)).shape[1]

    def features(self, images: Iterable[Any]) -> np.ndarray:
        """The features of each image, (images, width).

        An image is a file's path, a PIL image, or an array or tensor with 1, 3 or 4 channels, first
        or last, of floats from 0 to 1 or integers from 0 to 255. Files are read a few at a time.
        """
        shape: tuple[int, ...] = getattr(images, "shape", ())
        is_one = len(shape) == 2 or (len(shape) == 3 and 3 in (shape[0], shape[-1]))
        if is_one or isinstance(images, str | os.PathLike | Image.Image):
            raise InputError(
                "images must be a list of images. Put a single one in brackets, and read a folder "
                "with datasets.image_folder."
            )
        squares = (square(image, self.size) for image in images)
        found = [torch.zeros(0, self.width)]
        while some := list(islice(squares, _IMAGES_AT_ONCE)):
            found.append(self._encode(np.stack(some)))
        return torch.cat(found).numpy()

    def _encode(self, pixels: np.ndarray) -> Tensor:
        network, x = self._network, self._prepare(pixels)
        weights = dict(network.named_parameters())
        option = "interpolate_pos_encoding"  # without which some transformers take only one size
        options = {option: True} if option in inspect.signature(network.forward).parameters else {}
        with isolated(0), torch.no_grad():
            output = network(x.to(next(iter(weights.values()), x)), **options)
        states = getattr(output, "last_hidden_state", output)
        if not isinstance(states, Tensor) or states.dim() not in (2, 3, 4):
            raise ModelError(
                "The encoder must return a tensor of shape (images, width), (images, tokens, "
                "width) or (images, width, rows, columns). Pass the network without its head."
            )
        if states.dim() == 3:
            has_token = any(name.endswith(("cls_token", "class_embedding")) for name in weights)
            states = states[:, 0] if has_token else states.mean(1)
        return (states.mean((2, 3)) if states.dim() == 4 else states).float().cpu()

    def __repr__(self) -> str:
        return f"ImageEncoder({self.name!r}, size={self.size})"


def _loaded(name: Any, colours: dict[str, list[float]]) -> tuple[nn.Module, _Prepare]:
    """The network, and the processor that it was published with."""
    transformers = require("transformers", "images", ModelError)
    options = colours | ({"do_normalize": True} if colours else {})
    try:
        network = transformers.AutoModel.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **options)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"The image encoder {name!r} could not be loaded. Check its name and the connection, "
            f"or name a folder that holds it. transformers said: {error}"
        ) from None
    network = getattr(network, "vision_model", network)  # of a model of both images and texts
    return network, partial(_processed, processor)


def _processed(processor: Any, pixels: np.ndarray) -> Tensor:
    images = list(map(Image.fromarray, pixels))  # which have their size already
    found = processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")
    return found["pixel_values"]


def _standardised(colours: dict[str, Any], pixels: np.ndarray) -> Tensor:
    mean, std = (
        torch.tensor(colours[name], dtype=torch.float32)[:, None, None] for name in _IMAGENET
    )
    return (torch.from_numpy(as_floats(pixels)) - mean) / std


def _by_colour(what: str, values: Any) -> list[float]:
    try:
        return torch.tensor(values, dtype=torch.float64).expand(3).tolist()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{what} must be three numbers, for red, green and blue, not {values!r}."
        ) from None
