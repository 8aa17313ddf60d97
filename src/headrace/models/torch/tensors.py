"""Moving between our arrays, tensors and streams and PyTorch's."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import torch

from headrace.device import dlpack
from headrace.device.base import BaseDevice
from headrace.device.device import Device
from headrace.device.pool import BYTE
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import DeviceError, EngineError, HeadraceError, OutOfMemoryError
from headrace.shapes.specs import Array, DType

Named = dict[str, Any]
"""PyTorch tensors by name."""

CPU = torch.device("cpu")
_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
DTYPES: dict[Any, DType] = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
DTYPES[torch.bfloat16] = np.dtype(ml_dtypes.bfloat16)
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def torch_device(device: Device) -> Any:
    """A ROCm build of PyTorch also calls its GPUs "cuda"."""
    driver = device.driver
    if driver.is_host:
        return CPU
    if not getattr(torch.version, driver.kind) or driver.index >= torch.cuda.device_count():
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use {device.name}; install a build for that GPU, or use device='cpu'"
        )
    return torch.device("cuda", driver.index)


@contextmanager
def running_on(where: Any, stream: Stream) -> Iterator[None]:
    """The same modes on every thread, since a graph cannot follow those of its caller. Errors become ours."""
    try:
        with ExitStack() as stack:
            if where != CPU:
                stack.enter_context(torch.cuda.device(where))
                stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, where)))
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(where.type, enabled=False):
                yield
    except HeadraceError:
        raise
    except Exception as error:
        kind = OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else EngineError
        raise kind(f"PyTorch failed: {type(error).__name__}: {error}") from error


def from_array(array: Array, where: Any) -> Any:
    """A copy, since a model may change or keep its inputs."""
    bits = np.array(array, order="C").view(_BITS[array.itemsize])
    return torch.from_numpy(bits).view(TORCH_DTYPES[array.dtype]).to(where)


def to_array(tensor: Any) -> Array:
    """A copy, since an output may be a view of a weight, an input or another output."""
    array = np.empty(tuple(tensor.shape), DTYPES[tensor.dtype])
    torch.from_numpy(array.view(_BITS[array.itemsize])).view(tensor.dtype).copy_(tensor)
    return array


def copies(tensors: Mapping[str, Tensor | Array], where: Any) -> Named:
    """Of tensors that lie in one block, as a packing leaves them, with one launch for all."""
    ours = [tensor for tensor in tensors.values() if isinstance(tensor, Tensor)]
    start = min(tensor.address for tensor in ours)
    block = _bytes(ours[0], start, max(tensor.address + tensor.nbytes for tensor in ours) - start, where).clone()
    return {
        name: _typed(block[tensor.address - start :][: tensor.nbytes], tensor)
        for name, tensor in zip(tensors, ours, strict=True)
    }


def view(tensor: Tensor, where: Any) -> Any:
    """In place. Unlike `Tensor.__dlpack__` it orders nothing, since all uses are on streams that we order."""
    return _typed(_bytes(tensor, tensor.address, tensor.nbytes, where), tensor).detach()


def _bytes(owner: Tensor, address: int, size: int, where: Any) -> Any:
    if not size:
        return torch.empty(0, dtype=torch.uint8, device=where)
    place = owner.device.driver.dlpack_device
    return torch.from_dlpack(dlpack.export(address, (size,), BYTE, place, owner.memory, None))


def _typed(data: Any, like: Tensor) -> Any:
    dtype = TORCH_DTYPES[like.dtype]
    return data.view(dtype).view(like.shape) if like.nbytes else data.new_empty(like.shape, dtype=dtype)


def lend(tensor: Any, device: BaseDevice, where: Any) -> Tensor:
    """A contiguous copy that no later run can change, which PyTorch gets back only after our last use of it."""
    own = torch.empty(tensor.shape, dtype=tensor.dtype, device=where).copy_(tensor)
    return Tensor(device, device.borrow(own.data_ptr(), own), tuple(own.shape), DTYPES[own.dtype])
