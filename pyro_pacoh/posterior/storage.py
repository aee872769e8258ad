"""Saving a hyper-posterior, and loading it without running any code from the file."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import FormatError, InputError, ModelError, PacohError
from ..inference.approximation import Approximation
from ..inference.draws import Draws
from ..inference.method import Method, State
from ..inference.names import MethodLike, method_named
from ..inference.target import Latents
from ..model.base import Model
from ..model.data import DataSpec
from ..runtime.devices import check_computes
from ..runtime.isolation import isolated
from ..runtime.tracing import RunTypical
from ..settings import NotSavableError, check_dtype, checked_device, decode, encode, plain_settings
from ..tasks import Scaling, Schema
from . import archive
from .archive import under, within
from .fingerprints import prints_of
from .fit import Fit
from .guards import warn_if_unfinished
from .stack import Stack
from .upgrade import upgrade

_SETTINGS = ("objective", "temperatures", "schedule", "batch_size", "seed", "chosen_adaptation")
_STATE = ("parameters", "momentum", "power")
_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_DRAWS_OF_A_GUIDE = 1000
_OWN_STATE = "own_method"  # among the records: the state of a method that is saved as draws

# The manifest, and the arrays by name.
Parts = tuple[dict[str, Any], dict[str, Any]]


def save(posterior: Fit, path: str | os.PathLike[str]) -> None:
    """See `HyperPosterior.save`."""
    manifest, arrays = (
        _stack_parts(posterior) if isinstance(posterior, Stack) else _parts(posterior)
    )
    archive.write(Path(path), manifest, {name: _array(each) for name, each in arrays.items()})


def _stack_parts(stack: Stack) -> Parts:
    """The members lie in numbered folders. The stack alone holds the tasks' fingerprints."""
    arrays = {"mixture": stack.mixture, "limits": stack.limits} | within("records", stack.records)
    members = []
    for i, (name, member) in enumerate(stack.members.items()):
        manifest, own = _parts(member.without_tasks())
        members.append(manifest | {"name": name, "is_extra": name in stack.learner.own_models})
        arrays |= within(f"members/{i}", own)
    return {
        "learner": encode(stack.learner.with_own_models({})),
        "members": members,
        "stretch": stack.stretch,
        "decisions": stack.decisions,
        "tasks": stack.temperatures.tasks,
        "choices": {
            name: saved
            for name, each in stack.choices.items()
            if name not in ("dtype", "device") and (saved := _encoded_or_none(each)) is not None
        },
    }, arrays


def _parts(posterior: Fit) -> Parts:
    model, data = posterior.model, posterior.model.data
    chains = [_savable(chain) for chain in posterior.chains]
    tensors = {name: fact for name, fact in data.facts.items() if isinstance(fact, Tensor)}
    try:
        settings = {name: encode(getattr(posterior, name)) for name in _SETTINGS}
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
        "facts": encode({name: fact for name, fact in data.facts.items() if name not in tensors}),
        "method": encode(chains[0].method),
        "steps": [chain.state.step for chain in chains],
    }
    arrays = {"priors": posterior.priors, "centre": chains[0].centre, "spread": chains[0].spread}
    arrays |= within("facts", tensors) | within("records", posterior.records)
    for i, chain in enumerate(chains):
        arrays |= within(f"chains/{i}", {name: getattr(chain.state, name) for name in _STATE})
        arrays |= within(f"history/{i}", chain.history)
        if chain.state.tuning is not None:
            arrays[f"chains/{i}/tuning"] = chain.state.tuning
        if chain is not posterior.chains[i]:
            own = {name: getattr(posterior.chains[i].state, name) for name in _STATE}
            arrays |= within(f"records/{_OWN_STATE}/{i}", own)
    return manifest, arrays


def load(
    path: str | os.PathLike[str],
    model: Any,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    method: MethodLike | None = None,
) -> Fit:
    """See `pyro_pacoh.load`."""
    path = Path(path)
    manifest, arrays = archive.read(path)
    try:
        manifest, arrays = upgrade(manifest, arrays)
        with isolated(0):
            posterior = (_stack if "members" in manifest else _fit)(
                manifest, arrays, model, dtype, checked_device(device)
            )
    except PacohError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise archive.damaged(path, error) from error
    if method is not None:
        with isolated(0):
            posterior = _with_method(posterior, method_named(method, [posterior.method]))
    warn_if_unfinished(posterior, path)
    return posterior


def _stack(
    manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray], given: Any, *where: Any
) -> Stack:
    learner, records = decode(manifest["learner"]), under("records", arrays)
    if given is not None and type(given) is not type(learner):
        raise ModelError(
            f"This prior is of {learner!r}. Leave out model=, or if it has members of your own, "
            "pass that Auto(extra=...) again."
        )
    own, members = {} if given is None else given.own_models, {}
    for i, entry in enumerate(manifest["members"]):
        name = entry["name"]
        if entry["model"] is None and name not in own:
            raise ModelError(
                f"The member {name!r} is your own code, which a file cannot hold. Pass it again: "
                f"load(path, model=Auto(extra={{{name!r}: ...}}))."
            )
        try:
            fit = _fit(entry, under(f"members/{i}", arrays), own.get(name), *where)
        except ModelError as error:
            raise ModelError(f"The member {name!r} does not match. {error}") from error
        members[name] = replace(fit, records={**fit.records, **prints_of(records)})
    extra = [entry["name"] for entry in manifest["members"] if entry["is_extra"]]
    stack = Stack.of_members(
        members,
        arrays["mixture"].reshape(2, len(members)),
        stretch=float(manifest["stretch"]),
        limits=arrays["limits"],
        decisions=tuple(manifest["decisions"]),
        learner=learner.with_own_models({n: own.get(n, members[n].model) for n in extra}),
        choices={name: decode(each) for name, each in manifest["choices"].items()},
        records=records,
    )
    count = manifest["tasks"]  # a member may have seen fewer
    return replace(stack, temperatures=replace(stack.temperatures, tasks=count))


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
    data = _data(manifest, arrays, dtype, device)
    return _posterior(manifest, arrays, _model(manifest, given, data))


def _data(
    manifest: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    dtype: torch.dtype,
    device: torch.device,
) -> DataSpec:
    tensors = {name: torch.from_numpy(array) for name, array in under("facts", arrays).items()}
    facts = decode(manifest["facts"]) | {
        name: tensor.to(device, dtype if tensor.is_floating_point() else None)
        for name, tensor in tensors.items()
    }
    schema, scaling = Schema.from_json(manifest["schema"]), Scaling.from_json(manifest["scaling"])
    return DataSpec(schema, scaling, dtype, device, facts)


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
    except (PacohError, KeyError):  # the facts are another model's
        return False


def _posterior(manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray], model: Model) -> Fit:
    def tensor(name: str) -> Tensor:
        if not np.isfinite(arrays[name]).all():
            raise FormatError(f"The saved prior is damaged: {name} is not finite. Save it anew.")
        return torch.from_numpy(arrays[name]).to(**model.data.like)

    def state(folder: str, step: int) -> State:
        tuning = tensor(f"{folder}/tuning") if f"{folder}/tuning" in arrays else None
        return State(
            **{name: tensor(f"{folder}/{name}") for name in _STATE}, step=step, tuning=tuning
        )

    vectorize = model.hypotheses.can_vectorize
    latents = Latents(model.hyper_prior, tensor("centre"), tensor("spread"), {}, vectorize)
    chains = tuple(
        Approximation(
            model.hyper_prior,
            decode(manifest["method"]).bind(latents),
            state(f"chains/{i}", step),
            tensor("centre"),
            tensor("spread"),
            {name: column.tolist() for name, column in under(f"history/{i}", arrays).items()},
            vectorize,
        )
        for i, step in enumerate(manifest["steps"])
    )
    if arrays["priors"].shape[1:] != arrays["centre"].shape[1:] or not chains:
        raise ValueError("the arrays do not fit together")
    settings = {name: decode(manifest[name]) for name in _SETTINGS}
    records = under("records", arrays)
    return Fit(model, chains=chains, priors=tensor("priors"), records=records, **settings)


def _with_method(posterior: Fit, method: Method) -> Fit:
    """Give a fit that was saved as draws its own method and state again."""
    saved, own = posterior.method, under(_OWN_STATE, posterior.records)
    if repr(method) == repr(saved):
        return posterior
    if not isinstance(saved, Draws) or not own:
        raise InputError(f"This prior is of {saved!r}, as far as its file goes. Leave out method=.")
    if saved.source != repr(method):
        raise InputError(f"This prior was fitted by {saved.source}, not {method!r}. Pass that.")
    chains = []
    for i, chain in enumerate(posterior.chains):
        parts: dict[str, Any] = {
            name: torch.from_numpy(own[f"{i}/{name}"]).to(chain.centre) for name in _STATE
        }
        bound = method.bind(Latents(chain.model, chain.centre, chain.spread, {}, chain.vectorize))
        chains.append(replace(chain, method=bound, state=chain.state._replace(**parts)))
        chains[-1].draw(1)  # a guide checks that the parameters are its own
    records = {k: v for k, v in posterior.records.items() if not k.startswith(f"{_OWN_STATE}/")}
    return replace(posterior, chains=tuple(chains), records=records)


def _savable(chain: Approximation) -> Approximation:
    """A method that holds code which is not registered is saved as draws from its result."""
    if _encoded_or_none(chain.method) is not None:
        return chain
    with isolated(0):
        u, _ = chain.method.draw(chain.state.parameters, chain.centre.shape[-1], _DRAWS_OF_A_GUIDE)
    state = State.at(u)._replace(step=chain.state.step)
    return replace(chain, method=Draws(repr(chain.method)), state=state)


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
