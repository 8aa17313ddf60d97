"""Opening a Headrace session that gives the same answers as a client's session."""

from dataclasses import replace

from headrace.backends.ort.inherited import Inherited
from headrace.backends.ort.settings import CPU, CUDA, TENSORRT
from headrace.dropin.choice import Providers, Wishes, carried
from headrace.errors import InputError
from headrace.fingerprints import changed_since, stamp
from headrace.models.onnx.load import read
from headrace.session.session import Session


def open_twin(
    model: str | bytes, loaded: object, loaded_ns: int, providers: Providers, inherited: Inherited, wishes: Wishes
) -> Session:
    """`loaded` is the model's stamp at `loaded_ns`, when the client loaded it to run on `providers`."""
    if stamp(model) != loaded or (isinstance(model, str) and changed_since(read(model)[0].weight_files, loaded_ns)):
        raise InputError("its file has changed or gone since it was loaded")
    first, cuda, keywords = next(iter(providers)), providers.get(CUDA, {}), dict(wishes.keywords)
    device = wishes.device or ("cpu" if first == CPU else f"cuda:{providers[first].get('device_id', 0)}")
    if 0 < (limit := int(cuda.get("gpu_mem_limit", 0))) < 1 << 62:
        keywords.setdefault("memory_limit", limit)
    tensorrt = carried(providers[TENSORRT]) if TENSORRT in providers else None
    if tensorrt is not None:  # it has one instance, and perhaps a precision or a compiled graph that the CPU lacks
        keywords |= {"buckets": None, "lanes": 1, "cold": "device"}
    options = {**carried(cuda), "inherited": replace(inherited, tensorrt=tensorrt)}
    session = Session(model, device, engine="onnxruntime", options=options, **keywords)
    traits = session.router.traits
    if traits.plain_reason is not None or traits.is_random:
        session.close()
        raise InputError(traits.plain_reason or "it draws random numbers, which two sessions would repeat")
    return session
