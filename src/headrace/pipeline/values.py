"""Copies of the values that pass between a pipeline's caller, its functions and its sessions."""

from copy import deepcopy
from typing import Any

from headrace.device.device import Device
from headrace.device.dlpack import HOST_DEVICES
from headrace.device.foreign import is_foreign
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor


def is_on_a_device(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return isinstance(value, Tensor) or value.__dlpack_device__()[0] not in HOST_DEVICES
    return is_foreign(value)


def own_copy(value: Any, device: Device, stream: Stream | None = None) -> Any:
    """One that nobody else can write to."""
    if is_on_a_device(value):
        home = value.device if isinstance(value, Tensor) else device
        return home.upload(value, stream if stream is not None and stream.device is home else None)
    return host_copy(value)


def host_copy(value: Any) -> Any:
    """What cannot be copied, such as an open file or a tensor in a list, is shared."""
    if type(value) in (list, tuple):
        return type(value)(map(host_copy, value))
    if type(value) is dict:
        return {key: host_copy(item) for key, item in value.items()}
    try:
        return value if is_on_a_device(value) else deepcopy(value)
    except Exception:  # each class refuses with an error of its own choice
        return value
