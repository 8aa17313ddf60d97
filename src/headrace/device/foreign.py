"""Taking in the arrays and tensors of other libraries, without a copy."""

from __future__ import annotations

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from headrace.device import dlpack
from headrace.device.base import BaseDevice
from headrace.device.stream import Stream, as_stream
from headrace.device.tensor import Tensor
from headrace.errors import InputError
from headrace.shapes.specs import Array

_CUDA_MEMORY, _CUDA_MANAGED_MEMORY = 2, 13


def is_foreign(value: object) -> bool:
    if isinstance(value, np.ndarray | Tensor):
        return False
    return hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")


def says_read_only(value: Any) -> bool:
    """By any interface but DLPack, whose older capsules have no flag for it. JAX exports those."""
    for name in ("__cuda_array_interface__", "__array_interface__"):
        with suppress(Exception):  # libraries raise all kinds of errors for an interface that a tensor lacks
            return bool(getattr(value, name)["data"][1])
    with suppress(TypeError, ValueError, BufferError):
        return memoryview(value).readonly
    return False


def take_in(value: Any, device: BaseDevice, stream: Stream | None) -> tuple[Array | Tensor, Stream | None]:
    """A view of the value, and its producer's stream if that must wait until we have read it.

    Call this on the caller's thread: a producer orders its tensor after that thread's current stream.
    """
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if not hasattr(value, "__dlpack_device__"):
        return _from_interface(value, device)
    kind, index = map(int, value.__dlpack_device__())
    if kind in dlpack.HOST_DEVICES:
        return _host_view(dlpack.read(value, None)), None
    here = device.driver.dlpack_device
    if (kind, index) != here and (kind, here[0]) != (_CUDA_MANAGED_MEMORY, _CUDA_MEMORY):
        raise InputError(f"the tensor is on GPU {index}, not on {device.name}; move it there first")
    consumer = stream or device.idle_stream()
    tensor = _tensor(dlpack.read(value, consumer.handle), device)
    tensor.ready = consumer.record()
    return tensor, None


def _from_interface(value: Any, device: BaseDevice) -> tuple[Tensor, Stream | None]:
    interface = value.__cuda_array_interface__
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    if interface.get("mask") is not None or (address and not device.driver.owns(address)):
        raise InputError(f"the tensor is masked or is not on {device.name}; move it there first")
    foreign = dlpack.Foreign(address, shape, np.dtype(interface["typestr"]), interface.get("strides"), value, read_only)
    tensor = _tensor(foreign, device)
    if interface.get("stream") is None:
        return tensor, None
    producer = as_stream(device, interface["stream"])
    tensor.ready = producer.record()
    return tensor, producer


def _tensor(foreign: dlpack.Foreign, device: BaseDevice) -> Tensor:
    if foreign.strides is not None and 0 not in foreign.shape:
        expected = foreign.dtype.itemsize
        for size, stride in zip(foreign.shape[::-1], foreign.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                raise InputError("the device tensor is not contiguous; pass a contiguous copy, as from .contiguous()")
            expected *= size
    memory = device.borrow(foreign.address, foreign.owner)
    memory.read_only = foreign.read_only
    return Tensor(device, memory, foreign.shape, foreign.dtype)


def _host_view(foreign: dlpack.Foreign) -> Array:
    if 0 in foreign.shape:
        return np.empty(foreign.shape, foreign.dtype)
    interface = {
        "data": (foreign.address, foreign.read_only),
        "shape": foreign.shape,
        "strides": foreign.strides or None,
        "typestr": f"|V{foreign.dtype.itemsize}",  # the interface has no name for bfloat16
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=foreign.owner)).view(foreign.dtype)
