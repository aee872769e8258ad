"""Writing a file whole or not at all, and telling what kind of file would be replaced."""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_SIGNATURES = {
    "prior": rb"PK\x03\x04.{26}manifest\.json",
    "report": rb"(?i)\s*<!doctype html",
    "picture": rb"\x89PNG|%PDF|(<\?xml.{0,300})?<svg",
    "table": rb"PAR1|PK\x03\x04.{26}(xl/|docProps/|_rels/|\[Content_Types])",
}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place and the permissions of `path` once it is whole.

    An `OSError` names `path`.
    """
    target = path.resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
            with path.open("wb") as file:
                yield file
            return
        mode = 0o600 if target.exists() else 0o666  # never more open than what it replaces
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if target.exists():
                _copy_permissions(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):  # there is none, or its folder is at fault
            draft.unlink()


def _copy_permissions(source: Path, draft: Path) -> None:
    """The owner and group as far as we may give them, the mode, and any access control list."""
    earlier = source.stat()
    if hasattr(os, "chown"):
        for owner in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, *owner)
    with suppress(PermissionError):  # a file system that has no permissions
        shutil.copystat(source, draft)
        os.utime(draft)
        if draft.stat().st_gid != earlier.st_gid:  # what one group might do, another may not
            draft.chmod(stat.S_IMODE(earlier.st_mode) & ~stat.S_IRWXG)


def kind_of(path: Path) -> str | None:
    """Whether a file is a "prior", "report", "picture" or "table"; None if it is none of them."""
    with path.open("rb") as file:
        start = file.read(2**16)
    if path.suffix.lower() in (".docx", ".pptx"):  # which start as a workbook does
        return None
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return kind
    return "table" if path.suffix.lower() in (".csv", ".tsv") else None  # text has no signature
