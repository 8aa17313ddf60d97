"""A contiguous tensor in a device's memory."""

from __future__ import annotations

from math import prod
from typing import Any

from headrace.device import dlpack
from headrace.device.base import BaseDevice
from headrace.device.memory import Memory
from headrace.device.stream import Event, as_stream
from headrace.shapes.specs import Array, DType, Shape, format_shape


class Tensor:
    """It remembers the work that produces it, so a later use on any stream is ordered after that work."""

    __slots__ = ("address", "device", "dtype", "memory", "ready", "shape")

    def __init__(
        self,
        device: BaseDevice,
        memory: Memory,
        shape: Shape,
        dtype: DType,
        offset: int = 0,
        ready: Event | None = None,
    ) -> None:
        self.device, self.memory, self.shape, self.dtype, self.ready = device, memory, shape, dtype, ready
        self.address = memory.address + offset

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        """A copy on the host, the caller's to keep."""
        return self.device.download(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.driver.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a Tensor is exported only in place; use headrace.copy() or numpy() for a copy")
        if self.device.driver.is_host:
            self._wait()
        elif stream != -1:
            as_stream(self.device, stream or 0).wait(self.ready)
        self.memory.uses[None] = None
        return dlpack.export(self.address, self.shape, self.dtype, self.__dlpack_device__(), self, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.driver.kind != "cuda":
            raise AttributeError("__cuda_array_interface__")
        self._wait()  # this interface can name a stream, but not every consumer reads it
        self.memory.uses[None] = None
        address = self.address if self.nbytes else 0
        return {"data": (address, False), "shape": self.shape, "typestr": self.dtype.str, "version": 3, "stream": None}

    def _wait(self) -> None:
        if self.ready is not None:
            self.ready.synchronize()

    def __repr__(self) -> str:
        return f"Tensor({self.dtype} {format_shape(self.shape)} on {self.device.name})"
