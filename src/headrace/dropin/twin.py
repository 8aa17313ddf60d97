"""Opening a Headrace session that gives the same answers as a client's session."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from headrace.backends import engine_for
from headrace.backends.ort.inherited import Inherited
from headrace.backends.ort.settings import AMD, CPU, CUDA, TENSORRT
from headrace.device.device import Device
from headrace.dropin.choice import Providers, carried
from headrace.dropin.standby import is_unchanged
from headrace.dropin.wishes import Wishes
from headrace.errors import InputError
from headrace.models.onnx.load import read, signature
from headrace.session.session import Session
from headrace.shapes.specs import format_names


def reopen_twin(
    model: str | bytes, loaded: object, loaded_ns: int, providers: Providers, inherited: Inherited, wishes: Wishes
) -> Session:
    """Some time after the client loaded the model. `loaded` is its stamp at `loaded_ns`."""
    if not is_unchanged(model, loaded, loaded_ns):
        raise InputError("its file has changed or gone since it was loaded")
    return open_twin(model, providers, inherited, wishes)


def open_twin(model: str | bytes, providers: Providers, inherited: Inherited, wishes: Wishes) -> Session:
    first, cuda, keywords = next(iter(providers)), providers.get(CUDA, {}), dict(wishes.keywords)
    kind = "hip" if first in AMD else "cuda"
    device = wishes.device or ("cpu" if first == CPU else f"{kind}:{providers[first].get('device_id', 0)}")
    if not isinstance(device, str) and device.forked:
        device = device.name
    if 0 < (limit := int(cuda.get("gpu_mem_limit", 0))) < 1 << 62:
        keywords.setdefault("memory_limit", limit)
    tensorrt = carried(providers[TENSORRT]) if TENSORRT in providers else None
    if tensorrt is not None:  # it has one instance, and perhaps a precision or a compiled graph that the CPU lacks
        keywords |= {"engine": "onnxruntime", "buckets": None, "lanes": 1, "cold": "device"}
    notes = _drop_foreign_names(model, keywords)
    options: dict[str, Any] = {"inherited": replace(inherited, tensorrt=tensorrt, cuda=carried(cuda))}
    if wishes.migraphx and engine_for(keywords.get("engine", "auto"), model, Device(device), options) == "migraphx":
        options |= wishes.migraphx
    session = Session(model, device, options=options, **keywords)
    traits = session.router.traits
    if traits.plain_reason is not None or traits.is_seeded:
        session.close()
        raise InputError(traits.plain_reason or "it draws random numbers from a seed, which two sessions would repeat")
    session.router.notes += notes
    return session


def _drop_foreign_names(model: str | bytes, keywords: dict[str, Any]) -> list[str]:
    """One `buckets` or `pad` serves all of a program's models. Returns notes on the names that this one lacks."""
    given = {key: names for key in ("buckets", "pad") if isinstance(names := keywords.get(key), Mapping) and names}
    if not given:
        return []
    inputs = [spec for spec in signature(read(model)[1].graph)[0] if spec.required]
    axes = [(spec, at, dim) for spec in inputs for at, dim in enumerate(spec.dims or ()) if not isinstance(dim, int)]
    shared = {dim for spec, _, dim in axes if spec.dims and spec.dims.count(dim) > 1}
    known: dict[str, Set[object]] = {
        "buckets": {name for spec, at, dim in axes for name in (dim, f"{spec.name}:{at}")} - shared,
        "pad": {spec.name for spec in inputs},
    }
    notes = []
    for key, names in given.items():
        if foreign := [name for name in names if name not in known[key]]:
            notes.append(f"`{key}` names {format_names(foreign)}, which this model does not have.")
            keywords[key] = {name: value for name, value in names.items() if name in known[key]}
            if not keywords[key]:
                del keywords[key]
    return notes
