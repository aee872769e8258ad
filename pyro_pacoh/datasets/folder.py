"""Finding the user's copy of a public data set."""

import os
from pathlib import Path

from ..errors import InputError

Folder = str | os.PathLike[str] | None


def locate(folder: Folder, *names: str, source: str) -> Path:
    """The first of `names` that exists in the data folder, or directly in `folder`."""
    root = folder or os.environ.get("PYRO_PACOH_DATA")
    for name in names if root else ():
        for relative in (name, Path(name).name):
            if (path := Path(str(root), relative).expanduser()).exists():
                return path
    problem = f"{Path(root, names[0])} does not exist" if root else "No data folder is set"
    raise InputError(
        f"{problem}. Get the data from {source}, save them as {names[0]} in a folder, and name "
        "that with folder= or the environment variable PYRO_PACOH_DATA."
    )
