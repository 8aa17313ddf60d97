"""Which providers a client's session gets, and whether a Headrace session can stand beside it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from headrace.backends.ort.inherited import is_on
from headrace.backends.ort.settings import CPU, CUDA, MIGRAPHX, TENSORRT, load_cuda, require_cuda, require_migraphx
from headrace.device.device import Device
from headrace.drivers import devices
from headrace.errors import InputError
from headrace.runtime.options import check_options
from headrace.stored.cache import open_cache
from headrace.stored.keywords import PLANNED

Providers = dict[str, dict[str, str]]
"""Each provider's options, in order of precedence."""

_KEYWORDS = {key: default for key, default in PLANNED.items() if key not in ("engine", "options")}
_PROVIDER_OBSTACLES = {
    "enable_cuda_graph": "captures its own graphs",
    "trt_cuda_graph_enable": "captures its own graphs",
    "user_compute_stream": "orders its work on its own stream",
    "gpu_external_alloc": "has its own allocator",
    "trt_dump_ep_context_model": "writes a compiled model",
}
_ENTRY_OBSTACLES = {
    "session.use_env_allocators": "shares an allocator, which would hand out memory that a graph still uses",
    "session.model_external_initializers_file_folder_path": "keeps the weights in another folder",
    "ep.context_enable": "writes a compiled model",
}
_SET_BY_US = {"device_id", "has_user_compute_stream", "do_copy_in_default_stream", *_PROVIDER_OBSTACLES}
_SET_BY_US |= {"gpu_external_free", "gpu_external_empty_cache"}


@dataclass(frozen=True)
class Wishes:
    """What the user, as opposed to the client library, asked for."""

    device: Device | None
    keywords: Mapping[str, Any]


def check_wishes(device: str | Device | None = None, **keywords: Any) -> Wishes:
    if unknown := sorted(keywords.keys() - {*_KEYWORDS, "cache_dir"}):
        raise InputError(f"there is no keyword {unknown[0]!r}; use device, {', '.join(_KEYWORDS)}, cache_dir")
    check_options(**{key: keywords.get(key, default) for key, default in _KEYWORDS.items()})
    open_cache(keywords.get("cache_dir", False))
    opened = None if device is None else Device(device)
    if _provider(opened) == CUDA:
        load_cuda()
    elif _provider(opened) == MIGRAPHX:
        require_migraphx(ort.get_available_providers())
    return Wishes(opened, keywords)


def _provider(device: Device | None) -> str:
    return CPU if device is None else {"cpu": CPU, "cuda": CUDA, "hip": MIGRAPHX}[device.driver.kind]


def require_device(session: Any, device: Device | None) -> None:
    if _provider(device) == CUDA:
        require_cuda(session)
    elif _provider(device) == MIGRAPHX:
        require_migraphx(session.get_providers())


def fallback(active: Sequence[str], asked: Iterable[str]) -> str | None:
    """Why a session is on the CPU, if that is not the first of the providers that were `asked` for."""
    first = next(iter(asked), CPU)
    if active[0] != CPU or first == CPU:
        return None
    if first not in ort.get_available_providers():
        return f"it fell back to the CPU, because this onnxruntime has no {first}; install a build that does"
    return f"it fell back to the CPU, because {first} failed; check that its libraries are installed and load"


def named_providers(providers: Any, provider_options: Any) -> Providers | None:
    """None if the arguments are malformed, which is for ONNX Runtime to say."""
    named: Providers = {}
    if providers is None:
        return named
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        return None
    try:
        for entry in providers if provider_options is None else zip(providers, provider_options, strict=True):
            name, options = (entry, {}) if isinstance(entry, str) else entry
            named.setdefault(name, {str(key): str(value) for key, value in options.items()})
    except (TypeError, ValueError, AttributeError):
        return None
    return named


def replacement(named: Providers, options: Any, device: Device | None) -> Providers | None:
    """The providers to use instead of the client's, if any."""
    if device is None:
        has_chosen = named or getattr(options, "has_providers", bool)()
        if has_chosen or CUDA not in ort.get_available_providers() or "cuda:0" not in devices():
            return None
        load_cuda()
        return {CUDA: {}, CPU: {}}
    if device.driver.is_host:
        return {CPU: named.get(CPU, {})}
    gpu = _provider(device)
    kept = {key: value for key, value in named.get(gpu, {}).items() if key != "device_id"}
    return {gpu: kept | ({"device_id": str(device.driver.index)} if device.driver.index else {}), CPU: {}}


def obstacle(active: Sequence[str], named: Providers, options: Any, wishes: Wishes) -> str | None:
    """Why every request must go to the client's session, which runs on the `active` providers."""
    if active[0] == CPU:
        if wishes.keywords.get("graphs") is not True or len(active) > 1:
            return "it runs on the CPU, where there are no copies or launches to save"
    elif list(active) not in ([CUDA, CPU], [TENSORRT, CUDA, CPU]):
        return f"Headrace cannot put {', '.join(name for name in active if name != CPU)} on a stream of its own"
    elif active[0] not in named:
        return "its provider was chosen in its SessionOptions, where the provider's options cannot be read"
    for key, deed in _PROVIDER_OBSTACLES.items():
        if any(is_on(named.get(name, {}).get(key)) for name in active):
            return f"the program {deed} ({key})"
    for key, deed in _ENTRY_OBSTACLES.items():
        if is_on(config_entry(options.get_session_config_entry, key)):
            return f"the program {deed} ({key})"
    if options.enable_profiling:
        return "the program profiles its runs"
    if options.use_deterministic_compute:
        return "the program asks for deterministic results, and routes can differ by rounding"
    return None


def config_entry(get: Callable[[str], str], key: str) -> str | None:
    with suppress(RuntimeError):
        return get(key)
    return None


def carried(options: Mapping[str, str]) -> dict[str, str]:
    """The client's provider options that hold for our sessions too."""
    return {key: value for key, value in options.items() if key not in _SET_BY_US}
