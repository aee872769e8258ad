"""Saving a hyper-posterior, and loading it without running any code from the file."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import FormatError, InputError, ModelError, PacohError, ReliabilityWarning, warn
from ..inference.approximation import Approximation
from ..inference.draws import Draws
from ..inference.map import MAP
from ..inference.method import Method, State
from ..inference.names import MethodLike, method_named
from ..inference.svgd import SVGD
from ..inference.target import Latents, frame_of
from ..inference.vi import VI
from ..model.base import Model
from ..model.capabilities import Capabilities
from ..model.data import DataSpec
from ..model.statistics import Statistics
from ..runtime.devices import check_computes
from ..runtime.isolation import isolated
from ..runtime.tracing import RunTypical
from ..settings import NotSavableError, check_dtype, checked_device, decode, encode, plain_settings
from ..tasks import Scaling, Schema
from . import archive
from .archive import under, within
from .calibration import Calibration
from .fit import Fit
from .overlaps import Seen
from .posterior import Posterior, Reference, Stacking
from .privacy import are_surveyed, public_levels, restricted, unlabelled
from .support import Support
from .training import Training, digest
from .upgrade import upgrade

_SETTINGS = (
    *("objective", "temperatures", "schedule", "batch_size", "seed", "chosen_adaptation"),
    *("weighs_priors", "scaled_by", "is_cut", "sample_size", "fresh_schedule"),
)
_STATE = ("parameters", "momentum", "power")
_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_DRAWS_OF_A_GUIDE = 1000

# The manifest, and the arrays by name.
Parts = tuple[dict[str, Any], dict[str, Any]]


def save(posterior: Posterior, path: str | os.PathLike[str]) -> None:
    """See `HyperPosterior.save`."""
    members: list[dict[str, Any]] = []
    arrays = {"weights": posterior.shares, "limits": posterior.support.limits}
    fits, training = list(posterior.fits.values()), posterior.training
    masks, can_drop = public_levels(fits, training), are_surveyed(fits)
    for i, (name, fit) in enumerate(posterior.fits.items()):
        member, own = _parts(fit, masks if can_drop else [])
        if not can_drop:
            member["schema"] = unlabelled(fit.schema, masks).to_json()
        members.append({"name": name} | member)
        arrays |= within(f"members/{i}", own)
    if can_drop and not all(mask.all() for mask in masks):
        schema, tasks = Schema.from_json(members[0]["schema"]), posterior.tasks
        # The digest counts on the levels' numbers.
        training = replace(
            training, digest=None if tasks is None else digest(tasks.conform(schema))
        )
    arrays |= within("extents", training.extents) | within("effects", posterior.saved_effects)
    manifest = {
        "members": members,
        "training": _besides(training, "extents", "seen", "shared_levels")
        | {"seen": [[each.use, each.checksum] for each in training.seen]},
        "support": _besides(posterior.support, "lower", "upper", "least"),
        "stretch": posterior.stretch,
        "is_finished": posterior.is_finished,
        **dict.fromkeys(("stacking", "calibration", "reference")),
    }
    if stacking := posterior.stacking:
        choices = {name: _encoded_or_none(each) for name, each in stacking.choices.items()}
        arrays["stacking/scores"] = stacking.scores
        manifest["stacking"] = {
            "learner": encode(stacking.learner.with_own_models({})),
            "extra": [name for name in posterior.fits if name in stacking.learner.own_models],
            "choices": {n: v for n, v in choices.items() if v is not None and n != "device"},
            "decisions": stacking.decisions,
            "is_complete": stacking.is_complete,
        }
    if calibration := posterior.calibration:
        manifest["calibration"] = _besides(calibration, "tables")
        arrays |= {f"calibration/{i}": t for i, t in enumerate(calibration.summarised().tables)}
    if posterior.reference:
        reference = posterior.reference._asdict()
        manifest["reference"] = {"by": reference.pop("by")}
        arrays |= within("reference", reference)
    archive.write(Path(path), manifest, {name: _array(each) for name, each in arrays.items()})


def checkpoint(posterior: Posterior, path: str | os.PathLike[str]) -> None:
    """Save the fit so far. Only a finished one takes the place of a finished prior."""
    path, partial = Path(path), partial_path(Path(path))
    if posterior.is_finished:
        save(posterior, path)
        if partial != path:
            partial.unlink(missing_ok=True)
        return
    if partial != path and not partial.exists():
        warn(f"{path} stays as it is until this fit has finished. Checkpoints go to {partial}.")
    save(posterior, partial)


def partial_path(path: Path) -> Path:
    """Where an unfinished fit goes: to `path` or beside it, but never over anything finished."""
    numbers = ("" if number == 1 else number for number in count(1))
    beside = (path.with_name(f"{path.stem}.partial{each}{path.suffix}") for each in numbers)
    return path if _is_free(path) else next(filter(_is_free, beside))


def _is_free(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return not path.is_dir()
    try:
        return not archive.read(path)[0].get("is_finished", True)
    except (PacohError, OSError):
        return False


def _besides(record: Any, *names: str) -> dict[str, Any]:
    return {
        each.name: getattr(record, each.name) for each in fields(record) if each.name not in names
    }


def _parts(fit: Fit, masks: list[np.ndarray]) -> Parts:
    size, (fit, kept) = fit.priors.shape[-1], restricted(fit, masks)
    kept, model, data = kept[: _shared_size(fit)], fit.model, fit.model.data
    chains = [_savable(chain, len(kept) < size) for chain in fit.chains]
    statistics = data.statistics.flattened()
    tensors = {name: each for name, each in statistics.items() if isinstance(each, Tensor)}
    try:
        settings = {name: encode(getattr(fit, name)) for name in _SETTINGS}
    except NotSavableError as error:
        raise InputError(
            f"Your own {error} cannot be saved. Call register({error}) first."
        ) from None
    manifest = settings | {
        "model": _encoded_or_none(model),
        "model_name": repr(model),
        "model_settings": {} if _encoded_or_none(model) else plain_settings(model),
        "sites": _site_shapes(model),
        "schema": data.schema.to_json(),
        "scaling": data.scaling.to_json(),
        "dtype": str(data.dtype).removeprefix("torch."),
        "statistics": encode({k: v for k, v in statistics.items() if k not in tensors}),
        "capabilities": encode(_besides(data.capabilities)),
        "method": encode(chains[0].method),
        "steps": [chain.state.step for chain in chains],
    }
    vectors = {"centre": chains[0].centre, "spread": chains[0].spread}
    arrays = within("statistics", tensors)
    for i, (chain, own) in enumerate(zip(chains, fit.chains, strict=True)):
        vectors |= within(f"chains/{i}", _state(chain))
        arrays |= within(f"history/{i}", chain.history)
        if chain.state.tuning is not None:
            arrays[f"chains/{i}/tuning"] = chain.state.tuning
        if len(kept) == size and (chain is not own or fit.own_states):
            arrays |= within(f"own_method/{i}", fit.own_states[i] if chain is own else _state(own))
    if len(kept) < size:
        vectors = {name: each[..., kept] for name, each in vectors.items()}
    return manifest, arrays | vectors | {"priors": fit.priors[:, : len(kept)]}


def _state(chain: Approximation) -> dict[str, Tensor]:
    return {name: getattr(chain.state, name) for name in _STATE}


def _shared_size(fit: Fit) -> int:
    """The first coordinates of φ, which are saved. A model may keep further ones for each task."""
    phi = {name: values[0] for name, values in fit.phis.items()}
    shared = fit.model.for_tasks(phi, torch.zeros(0, dtype=torch.long))
    return fit.priors.shape[-1] - sum(phi[name].numel() - shared[name].numel() for name in phi)


def load(
    path: str | os.PathLike[str],
    model: Any = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    method: MethodLike | None = None,
) -> Posterior:
    """See `pyro_pacoh.load`."""
    path = Path(path)
    manifest, arrays = archive.read(path)
    try:
        with isolated(0):
            posterior = _posterior(*upgrade(manifest, arrays), model, dtype, checked_device(device))
    except PacohError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise archive.damaged(path, error) from error
    name, fit = posterior.leading_name, posterior.leading_fit
    if method is not None:
        with isolated(0):
            fit = _with_method(fit, method_named(method, [fit.method]))
        posterior = replace(posterior, fits={**posterior.fits, name: fit})
    if not posterior.is_finished:
        where = f"at step {fit.steps:,} of {fit.schedule.steps:,}"
        where = "before all members were tried" if posterior.stacking else where
        warn(
            f"{path} holds a fit that never finished: it stopped {where}, so its predictions may "
            "be poor. Finish it with load(path).resume(tasks).",
            ReliabilityWarning,
        )
    return posterior


def _posterior(
    manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray], given: Any, *where: Any
) -> Posterior:
    stacking, calibration, reference = None, None, None
    if manifest["stacking"] is None:
        (entry,) = manifest["members"]
        fits = {entry["name"]: _fit(entry, under("members/0", arrays), given, *where)}
    else:
        fits, stacking = _members(manifest, arrays, given, *where)
    if manifest["calibration"] is not None:
        targets = next(iter(fits.values())).schema.targets
        tables = [arrays[f"calibration/{i}"].reshape(2, -1) for i in range(len(targets))]
        calibration = Calibration(tables, **manifest["calibration"])
    if manifest["reference"] is not None:
        reference = Reference(**manifest["reference"], **under("reference", arrays))
    training = manifest["training"] | {
        "sizes": tuple(manifest["training"]["sizes"]),
        "seen": tuple(Seen(*each) for each in manifest["training"]["seen"]),
        "extents": under("extents", arrays),
    }
    lower, upper, least = arrays["limits"]
    return Posterior(
        fits,
        arrays["weights"].reshape(len(fits)),
        Training(**training),
        Support(lower, upper, least=least, **manifest["support"]),
        float(manifest["stretch"]),
        stacking,
        calibration,
        reference,
        under("effects", arrays),
    )


def _members(
    manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray], given: Any, *where: Any
) -> tuple[dict[str, Fit], Stacking]:
    saved = manifest["stacking"]
    learner = decode(saved["learner"])
    if given is not None and type(given) is not type(learner):
        raise ModelError(
            f"This prior is of {learner!r}. Leave out model=, or if it has members of your own, "
            "pass that Auto(extra=...) again."
        )
    own, fits = {} if given is None else given.own_models, {}
    for i, entry in enumerate(manifest["members"]):
        name = entry["name"]
        if entry["model"] is None and name not in own:
            raise ModelError(
                f"The member {name!r} is your own code, which a file cannot hold. Pass it again: "
                f"load(path, model=Auto(extra={{{name!r}: ...}}))."
            )
        try:
            fits[name] = _fit(entry, under(f"members/{i}", arrays), own.get(name), *where)
        except ModelError as error:
            raise ModelError(f"The member {name!r} does not match. {error}") from error
    return fits, Stacking(
        learner.with_own_models({n: fits[n].model for n in saved["extra"]} | dict(own)),
        {name: decode(each) for name, each in saved["choices"].items()},
        tuple(saved["decisions"]),
        arrays["stacking/scores"].reshape(len(fits)),
        bool(saved["is_complete"]),
    )


def _fit(
    manifest: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    given: Model | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> Fit:
    dtype = dtype or _DTYPES[manifest["dtype"]]
    check_dtype(dtype)
    check_computes(device)
    model = _model(manifest, given, _data(manifest, arrays, dtype, device))
    start, unit = (each.to(**model.data.like) for each in frame_of(model.hyper_prior))
    shared = arrays["centre"].shape[-1]

    def tensor(name: str) -> Tensor:
        if not np.isfinite(arrays[name]).all():
            raise FormatError(f"The saved prior is damaged: {name} is not finite. Save it anew.")
        return torch.from_numpy(arrays[name]).to(**model.data.like)

    def vector(name: str, rest: Tensor) -> Tensor:
        """With the coordinates of single tasks as they were before the fit."""
        saved, rest = tensor(name), rest.flatten()[shared:]
        return torch.cat([saved, rest.expand(*saved.shape[:-1], -1)], -1) if len(rest) else saved

    def state(folder: str, step: int) -> State:
        tuning = tensor(f"{folder}/tuning") if f"{folder}/tuning" in arrays else None
        parts = {name: vector(f"{folder}/{name}", 0 * start) for name in _STATE}
        return State(**parts, step=step, tuning=tuning)

    centre, spread = vector("centre", start), vector("spread", unit)
    vectorize = model.hypotheses.can_vectorize
    latents = Latents(model.hyper_prior, centre, spread, {}, vectorize)
    chains = tuple(
        Approximation(
            model.hyper_prior,
            decode(manifest["method"]).bind(latents),
            state(f"chains/{i}", step),
            centre,
            spread,
            {name: column.tolist() for name, column in under(f"history/{i}", arrays).items()},
            vectorize,
        )
        for i, step in enumerate(manifest["steps"])
    )
    if arrays["priors"].shape[1:] != arrays["centre"].shape[1:] or not chains:
        raise ValueError("the arrays do not fit together")
    own_states = tuple(
        {name: tensor(f"own_method/{i}/{name}") for name in _STATE}
        for i in range(len(chains) if under("own_method", arrays) else 0)
    )
    settings = {name: decode(manifest[name]) for name in _SETTINGS}
    priors = vector("priors", start)
    return Fit(model, chains=chains, priors=priors, own_states=own_states, **settings)


def _data(
    manifest: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    dtype: torch.dtype,
    device: torch.device,
) -> DataSpec:
    tensors = {k: torch.from_numpy(array) for k, array in under("statistics", arrays).items()}
    statistics = Statistics.unflatten(decode(manifest["statistics"]) | tensors)
    capabilities = Capabilities(**decode(manifest["capabilities"]))
    schema, scaling = Schema.from_json(manifest["schema"]), Scaling.from_json(manifest["scaling"])
    return DataSpec(schema, scaling, dtype, device, statistics, capabilities)


def _model(manifest: Mapping[str, Any], given: Model | None, data: DataSpec) -> Model:
    saved = manifest["model"]
    if given is None and saved is None:
        raise ModelError(
            f"This prior was fitted with your own code, {manifest['model_name']}, which a file "
            "cannot hold. Pass that model again: load(path, model=...)."
        )
    if given is not None and not isinstance(given, Model):
        raise InputError(f"model must be the model that was fitted, not {given!r}.")
    if given is not None and saved is not None and not _is_same(given, decode(saved), data):
        raise ModelError(f"This prior is of {manifest['model_name']}. Leave out model=.")
    model = (given or decode(saved)).attach(data)
    if _site_shapes(model) != manifest["sites"]:
        raise ModelError(
            f"The saved prior has the sites {manifest['sites']}, but this model has "
            f"{_site_shapes(model)}. Pass the model that was fitted."
        )
    before, now = manifest["model_settings"], plain_settings(model)
    if changed := [name for name in before if now.get(name, before[name]) != before[name]]:
        raise ModelError(
            f"The saved prior was fitted with {changed[0]} = {before[changed[0]]}, but this model "
            f"has {now[changed[0]]}. Pass the model that was fitted."
        )
    return model


def _is_same(given: Model, saved: Model, data: DataSpec) -> bool:
    """Whether both agree once they have taken their likelihood from the data."""
    if _encoded_or_none(given) is None:
        return False
    try:
        return bool(encode(given.attach(data)) == encode(saved.attach(data)))
    except (PacohError, KeyError):  # the statistics are another model's
        return False


def _with_method(fit: Fit, method: Method) -> Fit:
    """Give a fit that was saved as draws its own method and state again."""
    saved = fit.method
    if repr(method) == repr(saved):
        return fit
    if not isinstance(saved, Draws) or not fit.own_states:
        raise InputError(f"This prior is of {saved!r}, as far as its file goes. Leave out method=.")
    if saved.source != repr(method):
        raise InputError(f"This prior was fitted by {saved.source}, not {method!r}. Pass that.")
    chains = []
    for chain, own in zip(fit.chains, fit.own_states, strict=True):
        parts: dict[str, Any] = dict(own)
        bound = method.bind(Latents(chain.model, chain.centre, chain.spread, {}, chain.vectorize))
        chains.append(replace(chain, method=bound, state=chain.state._replace(**parts)))
        chains[-1].draw(1)  # a guide checks that the parameters are its own
    return replace(fit, chains=tuple(chains), own_states=())


def _savable(chain: Approximation, is_cut: bool) -> Approximation:
    """The chain, or else draws from its result.

    A file cannot hold a method's code, nor, if φ `is_cut`, a state that links coordinates.
    """
    state = chain.state
    lines_up = state.tuning is None and isinstance(chain.method, MAP | SVGD | VI)
    if _encoded_or_none(chain.method) is not None and (lines_up or not is_cut):
        return chain
    with isolated(0):
        u, _ = chain.method.draw(state.parameters, chain.centre.shape[-1], _DRAWS_OF_A_GUIDE)
    return replace(
        chain, method=Draws(repr(chain.method)), state=State.at(u)._replace(step=state.step)
    )


def _encoded_or_none(settings: Any) -> Any:
    try:
        return encode(settings)
    except NotSavableError:
        return None


def _site_shapes(model: Model) -> list[list[Any]]:
    with isolated(0):
        run = RunTypical()
        run.call(model.hyper_prior)
    return [[name, list(site.value.shape)] for name, site in run.latent.items()]


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
