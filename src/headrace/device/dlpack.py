"""Reading and writing DLPack capsules."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from headrace.device.host import host_array
from headrace.errors import InputError
from headrace.shapes.specs import DType, Shape

HOST_DEVICES = (1, 3, 11)  # ordinary memory, and CUDA's and ROCm's pinned memory
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    """DLTensor of dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned of dlpack.h."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Foreign(NamedTuple):
    """Another library's tensor, and the object that keeps its memory alive."""

    address: int
    shape: Shape
    dtype: DType
    strides: Shape | None
    """In bytes."""
    owner: object
    read_only: bool


@cache
def _dtypes() -> dict[tuple[int, int], DType]:
    import ml_dtypes

    kinds = {0: "int", 1: "uint", 2: "float"}
    known = {(code, bits): f"{kind}{bits}" for code, kind in kinds.items() for bits in (8, 16, 32, 64)}
    del known[2, 8]
    others = {(4, 16): ml_dtypes.bfloat16, (5, 64): "complex64", (5, 128): "complex128", (6, 8): "bool"}
    return {key: np.dtype(kind) for key, kind in {**known, **others}.items()}


def _open(capsule: object) -> _Tensor:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name))
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise InputError(f"DLPack {managed.major} is not supported; DLPack 1 is")
    tensor: _Tensor = managed.tensor
    return tensor


def read(producer: Any, stream: int | None) -> Foreign:
    """The producer orders `stream` after its own work. The capsule is left unconsumed, so it frees the tensor."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = producer.__dlpack__(stream=stream)
    tensor = _open(capsule)
    dtype = _dtypes().get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"DLPack type {tensor.code} of {tensor.bits} bits is not supported")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    name = _name_of(capsule)
    flags = 0 if name == b"dltensor" else _Versioned.from_address(_pointer_of(capsule, name)).flags
    return Foreign((tensor.data or 0) + tensor.byte_offset, shape, dtype, strides, capsule, bool(flags & _READ_ONLY))


def export(
    address: int, shape: Shape, dtype: DType, device: tuple[int, int], owner: object, version: tuple[int, int] | None
) -> object:
    """NumPy makes the capsule without reading the memory, and its deleter is safe on any thread and at exit."""
    code = next((code for (code, _), known in _dtypes().items() if known == dtype), None)
    if code is None:
        raise BufferError(f"{dtype} cannot be exported by DLPack")
    stand_in = np.dtype(f"u{dtype.itemsize}") if code == 4 else dtype
    capsule = host_array(address, shape, stand_in, owner).__dlpack__(max_version=version)
    tensor = _open(capsule)
    tensor.data, (tensor.device_type, tensor.device_id), tensor.code = address, device, code
    return capsule
