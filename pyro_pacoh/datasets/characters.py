"""Omniglot's handwritten characters, read from the user's copy of the publisher's archives."""

import io
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

import numpy as np

from ..errors import InputError
from ..settings import check_choice, check_count
from .folder import Folder, locate


class Characters(NamedTuple):
    """Drawings of characters. Pass them to `few_shot_tasks` as x, labels and groups.

    Attributes:
        images: (drawings, 1, size, size), float32; ink is 1 and paper 0.
        labels: "alphabet/character".
    """

    images: np.ndarray
    labels: np.ndarray
    alphabets: np.ndarray


def omniglot(
    part: Literal["background", "evaluation"], folder: Folder = None, size: int = 28
) -> Characters:
    """The 30 background or the 20 evaluation alphabets (Lake et al. 2015), shrunk to `size`."""
    from PIL import Image  # comes with Matplotlib

    check_choice("part", part, ("background", "evaluation"))
    check_count("size", size)
    names = f"omniglot/images_{part}.zip", f"omniglot/images_{part}"
    path = locate(folder, *names, source="https://github.com/brendenlake/omniglot")

    def ink(file: bytes) -> np.ndarray:
        grey = Image.open(io.BytesIO(file), formats=["PNG"]).convert("L")
        return 1 - np.asarray(grey.resize((size, size), Image.Resampling.BILINEAR), "f4") / 255

    try:
        files = _drawings(path)
        images = np.stack([ink(file) for file in files.values()])
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError) as error:
        raise InputError(f"{path} is not Omniglot ({error}). Download it again.") from None
    labels = np.array(["/".join(name.parts[-3:-1]) for name in files])
    return Characters(images[:, None], labels, np.array([name.parts[-3] for name in files]))


def _drawings(path: Path) -> dict[PurePath, bytes]:
    """The files alphabet/character/drawing.png, from the archive or its unpacked folder."""
    pattern = "*/*/[!.]*.png"
    if path.is_dir():
        return {file: file.read_bytes() for file in sorted(path.glob(pattern))}
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if PurePath(name).match(pattern))
        return {PurePath(name): archive.read(name) for name in names}
