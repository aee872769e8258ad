"""The library's errors and its warning. Every message names a cause and a cure."""

import sys
import warnings
from pathlib import Path
from types import FrameType


class PacohError(Exception):
    """The base of every error that the library raises on purpose."""


class InputError(PacohError, ValueError):
    """The data or an argument cannot be used."""


class ModelError(PacohError, ValueError):
    """A model has a mistake, or cannot be combined with the chosen method or objective."""


class FitError(PacohError, RuntimeError):
    """A fit broke down numerically."""


class FormatError(PacohError, ValueError):
    """A saved prior is damaged, or is not one that this release can open."""


class PacohWarning(UserWarning):
    """The result can be used, but something about it deserves a look."""


def warn(message: str) -> None:
    """Issue a `PacohWarning` that points at the caller's line, not at the library's."""
    package = str(Path(__file__).parent)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PacohWarning, stacklevel=level)
