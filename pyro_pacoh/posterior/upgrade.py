"""Turning the contents of an older file into those of the current format.

No other code knows what older files looked like.
"""

import json
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from ..model.capabilities import Capabilities
from .archive import VERSION, under, within
from .training import quantiles_of

Manifest = dict[str, Any]
Arrays = dict[str, np.ndarray]


def upgrade(manifest: Manifest, arrays: Arrays) -> tuple[Manifest, Arrays]:
    """The manifest and the arrays that this release would have written for the same prior."""
    if manifest["version"] == VERSION:
        return manifest, arrays
    manifest = json.loads(
        json.dumps(manifest).replace('"type": "Adaptation.', '"type": "TaskSolver.')
    )
    records = under("records", arrays)
    if "members" in manifest:
        entries = manifest["members"]
        own = [under(f"members/{i}", arrays) for i in range(len(entries))]
        current, upgraded = _stack(manifest, arrays)
    else:
        entries, own = [manifest], [arrays]
        manifest["name"] = manifest["model_name"].partition("(")[0]
        current = {"stretch": 1.0, "stacking": None}
        upgraded = {"weights": np.ones(1), "limits": np.array([-np.inf, np.inf, -np.inf])}
    count = manifest.get("tasks", entries[0]["temperatures"]["fields"]["tasks"])
    for i, (entry, held) in enumerate(zip(entries, own, strict=True)):
        for step in _STEPS:
            step(entry, held)
        upgraded |= within(f"members/{i}", held)
    current |= {
        "members": entries,
        "training": _training(records, count),
        "support": {"whole": False, "bounds_density": False},
        "calibration": None,
        "reference": None,
    }
    upgraded |= within("extents", under("extent", records))
    upgraded |= within("effects", under("effects", records))
    if calibration := under("calibration", records):
        about = current["calibration"] = json.loads(calibration.pop("about").tobytes())
        del about["columns"]
        # One note listed the labels of overlapping tasks.
        labels = re.compile(r"(?<=of a series do) \(.*\)(?=\. Those count)", re.DOTALL)
        about["assumptions"] = [labels.sub("", note) for note in about["assumptions"]]
        upgraded |= within("calibration", calibration)
    if "shift_scores" in records:
        current["reference"] = {"by": records["shift_by"].tobytes().decode()}
        counts, quantiles = quantiles_of(records["shift_scores"])
        reference = {"sizes": records["shift_sizes"], "counts": counts, "quantiles": quantiles}
        upgraded |= within("reference", reference)
    return current, upgraded


def _stack(manifest: Manifest, arrays: Arrays) -> tuple[Manifest, Arrays]:
    weights, scores = arrays["mixture"].reshape(2, -1)
    # Notes on members repeated their warnings and errors, which may name a task and a value.
    quoted = re.compile(r"^(The member '.*?' (?:warns|is left out))(?::|\. \w+:) .*(?:task|row) .*")
    stacking = {
        "learner": manifest["learner"],
        "extra": [entry["name"] for entry in manifest["members"] if entry["is_extra"]],
        "choices": manifest.get("choices", {}),
        "decisions": [quoted.sub(r"\1.", each) for each in manifest["decisions"]],
        "is_complete": "records/members_cut_short" not in arrays,
    }
    upgraded = {"weights": weights, "stacking/scores": scores, "limits": arrays["limits"]}
    return {"stretch": manifest["stretch"], "stacking": stacking}, upgraded


def _training(records: Arrays, count: int) -> Manifest:
    """The hashes of points and labels are dropped. Their folders were named by a checksum."""
    sets = {
        name.removesuffix("/sizes"): sizes
        for name, sizes in under("seen", records).items()
        if name.endswith("/sizes")
    }
    alike = [name for name in sets if len(sets[name]) == count and "/" not in name]
    is_scaled = bool(records["fixed_facts"].item())
    # They stand in the order of their use: for the scale or an earlier fit, to train, to validate.
    own = alike[-1 if is_scaled or "fresh_schedule" in records else 0] if alike else None
    others = [name for name in sets if name != own]
    uses = ["calibrate" if "/" in name else "validate, scale or start" for name in others]
    points = {name: records[f"seen/{name}/prints"] for name in sets if "/" not in name}
    is_apart = own is not None and not any(
        np.isin(each, points[own]).any() for name, each in points.items() if name != own
    )
    return {
        "count": count,
        "sizes": records["size_range"].tolist(),
        "digest": records["digest"].tobytes().hex(),
        "seen": [
            ["train", own],
            *([u, n.split("/")[-1]] for u, n in zip(uses, others, strict=True)),
        ],
        "has_separate_scale": is_scaled and len(points) > 1 and is_apart,
        "is_tuned": "tuned" in records,
    }


def _type_records(manifest: Manifest, arrays: Arrays) -> None:
    records = {name: arrays.pop(f"records/{name}") for name in under("records", arrays)}
    source = "user" if records["fixed_scaling"].item() else "training tasks"
    sizes, schedule = records.get("sample_size"), records.get("fresh_schedule")
    manifest["scaled_by"] = "other tasks" if records["fixed_facts"].item() else source
    manifest["is_cut"] = "unfinished" in records
    manifest["sample_size"] = None if sizes is None else float(np.median(sizes))
    manifest["fresh_schedule"] = None if schedule is None else schedule.tolist()
    arrays |= within("own_method", under("own_method", records))


def _fill_settings(manifest: Manifest, arrays: Arrays) -> None:
    manifest.setdefault("model_settings", {})
    manifest.setdefault("chosen_adaptation", None)
    evidence = manifest["objective"]["fields"].get("evidence") or {"fields": {}}
    if evidence["fields"].get("starts") and manifest["model"] is None:  # `adapt` did not take them
        sampling = {"type": evidence["type"], "fields": {}}
        manifest["chosen_adaptation"] = manifest["chosen_adaptation"] or sampling
    manifest["weighs_priors"] = manifest["model_name"].startswith("VanillaGP")


def _fill_schema(manifest: Manifest, arrays: Arrays) -> None:
    plain = {"measures": [], "pooled": [], "keep_missing": False, "imputer": None}
    schema = manifest["schema"] = plain | {"key_columns": []} | manifest["schema"]
    flags = {"ordered": False, "since_start": False, "per_task": False, "zone": None}
    for role in ("inputs", "targets", "covariates", "pooled"):
        schema[role] = [flags | column for column in schema[role]]


def _type_facts(manifest: Manifest, arrays: Arrays) -> None:
    """One bag held the statistics, the capabilities and a mark of the softmax's solver."""
    facts = manifest.pop("facts")["dict"]
    has_bound, is_ready = facts.pop("softmax_bound", False), manifest["model"] is not None
    is_softmax = is_ready and "Likelihood.Categorical" in json.dumps(manifest["model"])
    if is_softmax and not has_bound and manifest["model"]["type"] in ("Model.GP", "Model.Linear"):
        sampling = {"type": "TaskSolver.ImportanceSampling", "fields": {}}
        manifest["chosen_adaptation"] = manifest["chosen_adaptation"] or sampling

    def renamed(name: str) -> str:
        name = re.sub(r"^state\.", "network_state/", re.sub("^pooled/", "pooled_levels/", name))
        return re.sub(r"^(bmaml|fpacoh|mlap)\.", "", name)

    if not is_ready and "evidence" not in facts:  # format 1 learned LocScaleReparam's centring
        facts["learned_centring"] = [n for n, _ in manifest["sites"] if n.endswith("_centered")]
    flags = {each.name for each in fields(Capabilities)}
    manifest["capabilities"] = {"dict": {k: v for k, v in facts.items() if k in flags}}
    manifest["statistics"] = {"dict": {renamed(k): v for k, v in facts.items() if k not in flags}}
    for name in under("facts", arrays):
        arrays[f"statistics/{renamed(name)}"] = arrays.pop(f"facts/{name}")


# Each changes one model's manifest and arrays of format 1 or 2 in place.
_STEPS: list[Callable[[Manifest, Arrays], None]] = [
    _type_records,
    _fill_settings,
    _fill_schema,
    _type_facts,
]
