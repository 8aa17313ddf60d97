"""What ONNX Runtime's releases since 1.22 do differently. What an older one lacks costs only time or memory."""

from collections.abc import Iterable, Mapping
from typing import Any

import onnxruntime as ort

from headrace.shapes.specs import Array

OLDEST = (1, 22)
_TOO_LARGE = [1 << 62]


def from_dlpack(tensor: Any) -> Any:
    """An OrtValue that shares the tensor's memory and keeps it alive. The public method came in 1.26."""
    return ort.OrtValue(ort.capi._pybind_state.OrtValue.from_dlpack(tensor.__dlpack__()))


def lend_file(options: Any, name: str, file: Array, weights: Mapping[str, tuple[Array, int]]) -> None:
    """Give a session its external weights, each a view of this file in memory with its ONNX type."""
    if hasattr(options, "add_external_initializers_from_files_in_memory"):
        options.add_external_initializers_from_files_in_memory([name], [file], [file.size])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    else:  # each session then copies them while it loads
        values = [ort.OrtValue.ortvalue_from_numpy_with_onnx_type(*weight) for weight in weights.values()]
        options.add_external_initializers(list(weights), values)


def host_inputs(session: Any, names: Iterable[str], kind: str, index: int) -> set[str]:
    """Those that a session on this GPU reads on the host, found without `get_input_memory_infos`.

    Binding such an input copies it to the host at once, while any other is not looked at until the run. So each is
    bound with more bytes than a size can hold, which fails before anything is allocated or read.
    """
    found, binding = set(), session.io_binding()
    for name in names:
        try:
            binding.bind_input(name, kind, index, "float64", _TOO_LARGE, 1)
        except Exception:  # its exceptions share no base class
            found.add(name)
    return found


def cuda_major() -> int | None:
    """The CUDA that this build needs, if any."""
    from onnxruntime.capi import build_and_package_info

    version = getattr(build_and_package_info, "cuda_version", None)
    return int(version.split(".")[0]) if version else None
