"""Choosing an engine for a model."""

from collections.abc import Mapping
from typing import Any

from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.engines.protocol import Engine
from headrace.errors import DeviceError, InputError


def open_engine(
    name: str, model: Any, device: Device, pools: Pools, options: Mapping[str, Any], *, instances: bool
) -> Engine:
    """`instances` says whether more than the shared instance may be asked for."""
    if name not in ("auto", "onnxruntime"):
        raise InputError(f"unknown engine {name!r}; use 'auto' or 'onnxruntime'")
    try:
        from headrace.engines.ort.engine import OrtEngine
    except ModuleNotFoundError as error:
        extra = "cpu" if device.driver.is_host else device.driver.kind
        raise DeviceError(f"{error.name} is not installed; install Headrace with its `{extra}` extra") from error
    return OrtEngine(model, device, pools, options, instances=instances)
