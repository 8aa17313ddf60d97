"""Whether an ONNX model gets PyTorch's kernels, ONNX Runtime's, or the choice of both."""

from collections.abc import Mapping
from typing import Any

import onnxruntime as ort

from headrace.backends.lowered import loading
from headrace.backends.lowered.backend import LoweredBackend
from headrace.backends.ort.backend import OrtBackend
from headrace.backends.ort.settings import CUDA
from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.errors import InputError


def open_onnx(
    model: object, device: Device, pools: Pools, options: Mapping[str, Any], engine: str, instances: bool
) -> OrtBackend:
    options, kind = dict(options), device.driver.kind
    compiles = options.pop("compile", None)
    if not isinstance(compiles, bool | None):
        raise InputError(f"options['compile'] is {compiles!r}; use True or False")
    # The drop-in hands on its client's session options, which choose no kernel.
    has_own = bool(options.keys() - {"inherited"})
    if compiles and engine == "onnxruntime":
        raise InputError("options['compile'] needs PyTorch's kernels; use engine='auto' or 'torch'")
    has_provider = device.driver.is_host or (kind == "cuda" and CUDA in ort.get_available_providers())
    is_open = engine == "auto" and (bool(compiles) or not has_own)
    only_torch = engine == "torch" or (engine == "auto" and not has_provider and loading.may_use_a_gpu())
    if only_torch or (is_open and has_provider and (compiles or (instances and may_gain(device)))):
        return LoweredBackend(
            model,
            device,
            pools,
            options,
            instances=instances or bool(compiles),
            only_torch=only_torch,
            has_provider=has_provider,
            compiles=compiles,
        )
    return OrtBackend(model, device, pools, options, instances=instances)


def may_gain(device: Device) -> bool:
    """On the CPU, ONNX Runtime's own call is as quick as any graph."""
    return not device.driver.is_host
