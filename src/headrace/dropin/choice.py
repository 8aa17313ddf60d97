"""Which providers a client's session gets, and whether a Headrace session can stand beside it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import onnx.parser
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as OrtSession

from headrace.backends.ort.inherited import is_on
from headrace.backends.ort.settings import (
    AMD,
    CPU,
    CUDA,
    MIGRAPHX,
    TENSORRT,
    load_cuda,
    require_cuda,
    require_supported_gpu,
)
from headrace.device.device import Device
from headrace.device.stream import no_capture
from headrace.drivers import devices
from headrace.dropin.wishes import Wishes, only_torch_has_cuda, provider_of
from headrace.errors import DeviceError

Providers = dict[str, dict[str, str]]
"""Each provider's options, in order of precedence."""

AZURE = "AzureExecutionProvider"
"""It takes no operator of ONNX's, and comes first in the list of a build for the CPU."""
_PROVIDER_OBSTACLES = {
    "enable_cuda_graph": "captures its own graphs",
    "trt_cuda_graph_enable": "captures its own graphs",
    "user_compute_stream": "orders its work on its own stream",
    "gpu_external_alloc": "has its own allocator",
    "migraphx_int8_enable": "has MIGraphX quantise the model",
    "migraphx_fp8_enable": "has MIGraphX quantise the model",
    "enable_hip_graph": "captures its own graphs",
    "trt_dump_ep_context_model": "writes a compiled model",
}
_ENTRY_OBSTACLES = {
    "session.use_env_allocators": "shares an allocator, which would hand out memory that a graph still uses",
    "session.model_external_initializers_file_folder_path": "keeps the weights in another folder",
    "ep.context_enable": "writes a compiled model",
}
_MIGRAPHX_OPTIONS = {
    "migraphx_fp16_enable": "fp16",
    "migraphx_bf16_enable": "bf16",
    "migraphx_exhaustive_tune": "exhaustive_tune",
}
_SET_BY_US = {"device_id", "has_user_compute_stream", "do_copy_in_default_stream", *_PROVIDER_OBSTACLES}
_SET_BY_US |= {"gpu_external_free", "gpu_external_empty_cache"}


@dataclass(frozen=True)
class Choice:
    """The providers that a client's session gets."""

    providers: Providers
    asked: Sequence[str]
    """Those that the client, or the user's `device`, wanted."""
    is_host_first: bool
    """Whether the GPU is Headrace's idea. Clients put their tensors where the first provider is, and a program that has
    only ever seen the CPU there may not be able to move them."""


def choose(named: Providers, options: Any, device: Device | None, may_fall_back: bool) -> Choice:
    working = dict(named)
    if TENSORRT in named and may_fall_back and not _tensorrt_loads():
        del working[TENSORRT]
    inert = {AZURE: working.pop(AZURE)} if AZURE in working else {}
    if (replaced := replacement(working, options, device)) is None:
        kept = {name: given for name, given in named.items() if name in working or name in inert}
        return Choice(kept, list(named), is_host_first=False)
    saw_gpu = not named or (next(iter(working), CPU) != CPU and next(iter(named)) != AZURE)
    return Choice(replaced, list(replaced), is_host_first=CUDA in replaced and not saw_gpu)


def gpu_without_provider(named: Providers, options: Any) -> Device | None:
    """Where only our other engines can use a GPU: for a client that names one of AMD's, or leaves the choice open."""
    available = ort.get_available_providers()
    for name in takewhile(lambda name: name not in available, (name for name in named if name != AZURE)):
        if name in AMD and (gpu := f"hip:{named[name].get('device_id', 0)}") in devices():
            return Device(gpu)
    is_open = named.keys() <= {AZURE} and not _has_providers(options)
    return Device("cuda:0") if is_open and only_torch_has_cuda() and "cuda:0" in devices() else None


def migraphx_options(named: Providers) -> dict[str, bool]:
    given = named.get(MIGRAPHX, {})
    return {ours: True for theirs, ours in _MIGRAPHX_OPTIONS.items() if is_on(given.get(theirs))}


def _tensorrt_loads() -> bool:
    """Every GPU build lists that provider, and few machines have its libraries."""
    if TENSORRT not in ort.get_available_providers():
        return False
    nothing = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] x) {}')
    with no_capture, suppress(Exception):  # its exceptions share no base class
        probe = OrtSession(nothing.SerializeToString(), providers=[TENSORRT], enable_fallback=False)
        return TENSORRT in probe.get_providers()
    return False


def expected(named: Providers, options: Any) -> list[str]:
    """The providers of a session in which all that this build has will load. Empty if that cannot be told."""
    if not isinstance(options, ort.SessionOptions) or (not named and _has_providers(options)):
        return []
    available = ort.get_available_providers()
    return list(dict.fromkeys([*(name for name in named if name in available), CPU]))


def _has_providers(options: Any) -> bool:
    return hasattr(options, "has_providers") and bool(options.has_providers())


def require_device(session: Any, device: Device | None) -> None:
    if provider_of(device) == CUDA:
        require_cuda(session)
    elif (provider := provider_of(device)) in AMD and provider not in session.get_providers():
        raise DeviceError(f"onnxruntime could not load its {provider}; check that ROCm's libraries are installed")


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
        if named or _has_providers(options) or CUDA not in ort.get_available_providers() or "cuda:0" not in devices():
            return None
        try:
            require_supported_gpu(0)
        except DeviceError as error:
            logging.getLogger("headrace").warning("The model stays on the CPU: %s.", error)
            return None
        load_cuda()
        return {CUDA: {}, CPU: {}}
    if provider_of(device) == CPU:
        return {CPU: named.get(CPU, {})}
    gpu = provider_of(device)
    kept = {key: value for key, value in named.get(gpu, {}).items() if key != "device_id"}
    return {gpu: kept | ({"device_id": str(device.driver.index)} if device.driver.index else {}), CPU: {}}


def obstacle(active: Sequence[str], named: Providers, options: Any, wishes: Wishes) -> str | None:
    """Why every request must go to the client's session, which runs on the `active` providers."""
    active = [name for name in active if name != AZURE]
    if active[0] == CPU:
        if not is_wanted(active, wishes) or len(active) > 1:
            return "it runs on the CPU, where there are no copies or launches to save"
    elif list(active) not in ([CUDA, CPU], [TENSORRT, CUDA, CPU]) and not {*active} <= {*AMD, CPU}:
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


def is_wanted(active: Sequence[str], wishes: Wishes) -> bool:
    """Whether the user would expect Headrace to serve a session on these providers."""
    has_gpu = wishes.device is not None and not wishes.device.driver.is_host
    return has_gpu or first_working(active) != CPU or wishes.keywords.get("graphs") is True


def first_working(active: Sequence[str]) -> str:
    return next(name for name in active if name != AZURE)


def config_entry(get: Callable[[str], str], key: str) -> str | None:
    with suppress(RuntimeError):
        return get(key)
    return None


def carried(options: Mapping[str, str]) -> dict[str, str]:
    """The client's provider options that hold for our sessions too."""
    return {key: value for key, value in options.items() if key not in _SET_BY_US}


def shown_options(ours: Mapping[str, Mapping[str, str]], providers: Providers) -> Providers:
    """What `get_provider_options` would give the client, from what it gives for a session on a stream of ours."""
    shown = {name: dict(ours.get(name, {})) for name in providers}
    if (cuda := shown.get(CUDA)) is not None:
        cuda |= {key: "0" for key in ("user_compute_stream", "has_user_compute_stream") if key in cuda}
        cuda["do_copy_in_default_stream"] = str(int(is_on(providers[CUDA].get("do_copy_in_default_stream", 1))))
    return {name: shown[name] for name in (*ours, *shown) if name in shown}
