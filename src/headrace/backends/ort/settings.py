"""Creating ONNX Runtime sessions from a user's `options`."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import onnxruntime as ort

from headrace.backends.ort.inherited import Inherited
from headrace.backends.ort.releases import cuda_major
from headrace.device.stream import Stream, no_capture
from headrace.drivers.versions import describe_gpu
from headrace.errors import DeviceError, InputError

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
MIGRAPHX, ROCM = AMD = "MIGraphXExecutionProvider", "ROCMExecutionProvider"
_OURS = {"device_id", "user_compute_stream", "has_user_compute_stream", "enable_cuda_graph", "optimized_model_filepath"}
_OURS |= {"gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache", "do_copy_in_default_stream"}
_OLDEST_GPU_OF_CUDA_13 = (7, 5)
FATAL_ONLY = 4  # its errors reach the caller as exceptions


@cache
def load_cuda() -> None:
    if CUDA not in ort.get_available_providers():
        raise DeviceError(
            f"onnxruntime {ort.__version__} has no CUDA provider; uninstall onnxruntime and onnxruntime-gpu, then "
            "install Headrace with its `cuda` extra, or install PyTorch's build for the GPU and leave out `engine`, "
            "or pass device='cpu'"
        )
    ort.preload_dlls()


def require_cuda(session: Any) -> None:
    if CUDA not in session.get_providers():
        major = cuda_major() or 13
        raise DeviceError(
            "ONNX Runtime could not load its CUDA provider, which needs cuBLAS, cuRAND and cuFFT of CUDA "
            f"{major} and cuDNN 9; install Headrace with its `{'cuda12' if major == 12 else 'cuda'}` extra, or pass "
            "device='cpu'"
        )


def require_supported_gpu(index: int) -> None:
    """A build without code for the GPU loads all the same, and then fails in its first kernel."""
    if (major := cuda_major()) is None or major < 13:
        return
    name, capability = describe_gpu(index)
    if capability < _OLDEST_GPU_OF_CUDA_13:
        raise DeviceError(
            "cuda:{} ({}, compute capability {}.{}) is too old for onnxruntime {}, whose CUDA 13 needs {}.{}; "
            "install Headrace with its `cuda12` extra, or pass device='cpu'".format(
                index, name, *capability, ort.__version__, *_OLDEST_GPU_OF_CUDA_13
            )
        )


def _switch(options: dict[str, Any], key: str) -> bool:
    """Takes out an option that is Headrace's own."""
    if not isinstance(value := options.pop(key, False), int) or value not in (0, 1):
        raise InputError(f"options[{key!r}] is {value!r}; use True or False")
    return bool(value)


class Settings:
    """A user's `options`, sorted by where ONNX Runtime takes them.

    An attribute of `SessionOptions` is set there, a dotted key is a config entry, and the rest is the provider's.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        if taken := sorted(_OURS.intersection(options)):
            raise InputError(f"options cannot set {taken[0]!r}: Headrace sets it; see Session's `device` and `graphs`")
        options = dict(options)
        is_inherited = isinstance(options.get("inherited"), Inherited)
        self.inherited: Inherited | None = options.pop("inherited") if is_inherited else None
        options = {**((self.inherited and self.inherited.cuda) or {}), **options}
        self.tensorrt = self.inherited.tensorrt if self.inherited else None
        self.fixed_dimensions, self.fp16 = (_switch(options, key) for key in ("fixed_dimensions", "fp16"))
        self._attributes = {key: value for key, value in options.items() if hasattr(ort.SessionOptions, key)}
        self._entries = {key: str(value) for key, value in options.items() if "." in key}
        self._provider = {k: v for k, v in options.items() if k not in self._attributes and k not in self._entries}

    @property
    def uses_tf32(self) -> bool:
        return str(self._provider.get("use_tf32", 1)).lower() not in ("0", "false")

    def sets(self, key: str) -> bool:
        """Whether the user chose this option of the provider."""
        return key in self._provider

    def session_options(self) -> Any:
        options = self.inherited.session_options() if self.inherited else ort.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        for key, value in self._attributes.items():
            try:
                setattr(options, key, value)
            except TypeError as error:
                raise InputError(f"options[{key!r}] cannot be {value!r}; see onnxruntime.SessionOptions") from error
        for key, value in self._entries.items():
            options.add_session_config_entry(key, value)
        return options

    def create(self, model: str | bytes, options: Any, stream: Stream | None, **defaults: str) -> Any:
        """A session that works on `stream`, or on the CPU if there is none."""
        session_class = ort.capi.onnxruntime_inference_collection.InferenceSession
        if stream is None or stream.device.driver.is_host:
            return self._opened(model, session_class(model, options, [CPU], enable_fallback=False))
        load_cuda()
        require_supported_gpu(stream.device.driver.index)
        place = {"user_compute_stream": str(stream.handle)}
        if index := stream.device.driver.index:  # naming even the default makes it warn about plugins
            place["device_id"] = str(index)
        providers = [(CUDA, {**defaults, **self._provider, **place})]
        if self.tensorrt is not None:
            providers.insert(0, (TENSORRT, {**self.tensorrt, **place}))
        with no_capture:  # creating the provider waits for the whole device
            session = session_class(model, options, providers, enable_fallback=False)
        require_cuda(session)
        if self.tensorrt is not None and TENSORRT not in session.get_providers():
            raise DeviceError("ONNX Runtime could not load its TensorRT provider on a stream of ours")
        return self._opened(model, session)

    def _opened(self, model: str | bytes, session: Any) -> Any:
        session._enable_fallback = False  # 1.22 ignores the keyword
        if self.inherited is not None:
            self.inherited.on_session(model, session)
        return session
