"""The container of a saved prior: a zip file of one JSON manifest and plain arrays."""

import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import FormatError
from ..tasks.files import replacing

FORMAT = "pyro-pacoh"
VERSION = 3
_MANIFEST = "manifest.json"
_LARGEST_MANIFEST = 64 * 2**20


def write(path: Path, manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write beside `path` and then rename, so that a failure leaves an earlier file whole."""
    header = {"format": FORMAT, "version": VERSION, "arrays": list(arrays)}
    text = json.dumps({**header, **manifest}, indent=1, allow_nan=False)
    check_folder(path)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, (1, 0), allow_pickle=False)


def check_folder(path: Path) -> None:
    """Refuse a file that could not be written."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder of {str(path)!r} does not exist. Create it first.")


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest and the arrays. No more memory is taken than the file's own size."""
    with path.open("rb") as file:
        if file.read(2) != b"PK" and path.stat().st_size >= 2:
            raise _foreign(path)
        try:
            with zipfile.ZipFile(file) as archive:
                _check_sizes(archive, path)
                manifest = json.loads(archive.read(_MANIFEST))
                _check_version(manifest, path)
                names = manifest["arrays"]
                return manifest, {name: _array(archive.read(f"{name}.npy")) for name in names}
        except FormatError:
            raise
        except Exception as error:  # zipfile and NumPy's header parser raise a dozen kinds
            raise damaged(path, error) from error


def within(folder: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries, moved into a folder."""
    return {f"{folder}/{name}": entry for name, entry in entries.items()}


def under(folder: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a folder, by their names in it."""
    prefix = f"{folder}/"
    return {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}


def damaged(path: Path, cause: Exception) -> FormatError:
    """The error for a file that cannot be read to its end."""
    return FormatError(
        f"{path} is truncated or damaged ({type(cause).__name__}: {cause}). Copy it again from "
        "its source, or save the prior anew."
    )


def _foreign(path: Path) -> FormatError:
    return FormatError(f"{path} is not a saved prior. Make one with posterior.save(path).")


def _check_sizes(archive: zipfile.ZipFile, path: Path) -> None:
    if _MANIFEST not in archive.namelist():
        raise _foreign(path)
    claimed = sum(entry.file_size for entry in archive.infolist())
    if claimed > path.stat().st_size or archive.getinfo(_MANIFEST).file_size > _LARGEST_MANIFEST:
        raise FormatError(
            f"{path} is oversized: it unpacks to {claimed:,} bytes, and a saved prior is neither "
            "compressed nor mostly text. Use the file as posterior.save wrote it."
        )


def _check_version(manifest: Mapping[str, Any], path: Path) -> None:
    if manifest.get("format") != FORMAT:
        raise _foreign(path)
    if manifest["version"] > VERSION:
        raise FormatError(
            f"{path} has the newer format version {manifest['version']}, and this release reads "
            f"up to version {VERSION}. Upgrade pyro-pacoh."
        )


def _array(content: bytes) -> np.ndarray:
    """NumPy's own reader would allocate whatever size the header claims."""
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in "biuf":
        raise ValueError(f"an array holds {dtype}, not numbers")
    flat = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
    return flat.reshape(shape, order="F" if by_column else "C").copy()
