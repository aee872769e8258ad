"""Turning the contents of an older file into those of the current format.

No other code knows what older files looked like.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .archive import VERSION, under, within

Manifest, Arrays = dict[str, Any], dict[str, np.ndarray]


def upgrade(manifest: Manifest, arrays: Arrays) -> tuple[Manifest, Arrays]:
    """The manifest and the arrays that this release would have written for the same prior."""
    if manifest["version"] == VERSION:
        return manifest, arrays
    if "members" not in manifest:
        return _fit(manifest, arrays)
    upgraded = {name: each for name, each in arrays.items() if not name.startswith("members/")}
    for i, member in enumerate(manifest["members"]):
        upgraded |= within(f"members/{i}", _fit(member, under(f"members/{i}", arrays))[1])
    defaults = {"choices": {}, "tasks": manifest["members"][0]["temperatures"]["fields"]["tasks"]}
    return defaults | manifest, upgraded


def _fit(manifest: Manifest, arrays: Arrays) -> tuple[Manifest, Arrays]:
    for step in _STEPS:
        step(manifest, arrays)
    return manifest, arrays


def _fill_settings(manifest: Manifest, arrays: Arrays) -> None:
    manifest.setdefault("model_settings", {})
    manifest.setdefault("chosen_adaptation", None)


def _fill_schema(manifest: Manifest, arrays: Arrays) -> None:
    plain = {"measures": [], "pooled": [], "keep_missing": False, "imputer": None}
    schema = manifest["schema"] = plain | {"key_columns": []} | manifest["schema"]
    flags = {"ordered": False, "since_start": False, "per_task": False, "zone": None}
    for role in ("inputs", "targets", "covariates", "pooled"):
        schema[role] = [flags | column for column in schema[role]]


# Each changes one model's manifest and arrays of format 1 or 2 in place.
_STEPS: list[Callable[[Manifest, Arrays], None]] = [
    _fill_settings,
    _fill_schema,
]
