"""ONNX Runtime's values and addresses as our arrays and tensors, and back, without a copy."""

from typing import Any

import numpy as np
import onnxruntime as ort

from headrace.backends.ort.releases import from_dlpack
from headrace.device.device import Device, copy
from headrace.device.host import host_array
from headrace.device.memory import Lent
from headrace.device.tensor import Tensor
from headrace.models.onnx.load import DTYPES, ELEMENT_TYPES
from headrace.shapes.specs import Array, DType, Shape

Value = Array | Tensor


def is_on(device: Device, kind: object, index: object) -> bool:
    """Whether ONNX Runtime's name for a place means the device's memory. For the CPU driver that is the host's."""
    driver = device.driver
    return kind == driver.kind and (driver.is_host or index == driver.index)


def at_address(
    device: Device, kind: str, index: int, dtype: DType, shape: Shape, address: int, owner: object = None
) -> Value | None:
    """None if the memory is neither the device's nor the host's."""
    if is_on(device, kind, index):
        return Tensor(device, Lent(address, owner), shape, dtype)
    return host_array(address, shape, dtype, owner) if kind == "cpu" else None


def from_ort_value(device: Device, value: Any) -> Value | None:
    """None for all but a dense tensor of numbers on the device or the host."""
    if not isinstance(value, ort.OrtValue):
        return None
    native = value._ortvalue
    if not (native.has_value() and native.is_tensor()) or (dtype := DTYPES.get(native.element_type())) is None:
        return None
    kind, shape = native.device_name().lower(), tuple(native.shape())
    index = native.__dlpack_device__()[1] if kind == "cuda" else 0
    return at_address(device, kind, index, dtype, shape, 0 if 0 in shape else native.data_ptr(), value)


def to_ort_value(device: Device, value: Value) -> Any:
    """One that owns the value, or a copy of it."""
    if value.nbytes and value.dtype.kind in "fiu":
        return from_dlpack(value)
    # The engine's DLPack import lacks the other types.
    place = (device.driver.kind, device.driver.index) if isinstance(value, Tensor) else ("cpu", 0)
    made = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), ELEMENT_TYPES[value.dtype], *place)
    if value.nbytes:
        copy(from_ort_value(device, made), value).synchronize()
    return made


def as_feed(device: Device, feed: dict[str, Any]) -> dict[str, Any] | None:
    """What ONNX Runtime's `run` makes of these values. None if one is of a kind that only it takes, or refuses."""
    converted = {}
    for name, value in feed.items():
        if value is None:  # it stands for an optional input that is left out
            continue
        if not isinstance(value, np.ndarray | list) and (value := from_ort_value(device, value)) is None:
            return None
        converted[name] = value
    return converted
