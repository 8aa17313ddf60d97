"""Scopes that own temporary device memory."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from numbers import Integral
from typing import NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from headrace.device.asked import checked
from headrace.device.base import BaseDevice
from headrace.device.memory import Memory
from headrace.device.pool import Lease, Pool
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import ClosedError, InputError, OutOfMemoryError
from headrace.shapes.specs import format_bytes


class _Loan(Memory):
    """A scope's block as its tensor sees it. Every use of memory is noted in `uses`, so without that none starts."""

    __slots__ = ("lease",)

    def __init__(self, lease: Lease) -> None:
        self.address, self.uses, self.lease = lease.address, lease.uses, lease

    def __getattr__(self, name: str) -> NoReturn:
        if name == "uses":
            raise ClosedError("this tensor's scratch scope has closed; copy what must outlive it to Device.empty()")
        raise AttributeError(name)


class Scratch:
    """Tensors for work on `stream`, which all end when the scope does. One thread uses a scope at a time."""

    def __init__(self, device: BaseDevice, stream: Stream, limit: int | None, synchronous: bool) -> None:
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 0):
            raise InputError(f"scratch() got limit={limit!r}; use a whole number of bytes, or None")
        if stream.device is not device:
            raise InputError(f"scratch() got a stream of {stream.device.name} for {device.name}; use one of its own")
        self.stream, self.limit, self.nbytes = stream, limit, 0
        self._synchronous, self._closed = synchronous, False
        self._pool = Pool(device, device.own.traffic, 1 << 62, pinned=False) if synchronous else device.own.device
        self._loans: list[_Loan] = []

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        if self._closed:
            raise ClosedError("the scratch scope is closed")
        dims, kind = checked(shape, dtype)
        size = prod(dims) * kind.itemsize
        if self.limit is not None and self.nbytes + size > self.limit:
            raise OutOfMemoryError(
                f"the scratch scope holds {format_bytes(self.nbytes)}, so {format_bytes(size)} more would pass its "
                f"limit of {format_bytes(self.limit)}; raise the limit"
            )
        self._loans.append(loan := _Loan(self._pool.take(size, self.stream)))
        self.nbytes += size
        # The block's last owner may still be at work, earlier on this stream.
        return Tensor(self.stream.device, loan, dims, kind, ready=self.stream.record())

    def close(self) -> None:
        """The blocks go back to the pool behind an event, or if `synchronous` to the driver before this returns."""
        self._closed, self.nbytes = True, 0
        try:
            self._give_back()
        finally:
            if self._synchronous:
                self._pool.close()

    def _give_back(self) -> None:
        """Work that was queued by address is in no block's uses, so the event comes after all of the stream's."""
        done = None
        try:
            done = self.stream.record() if self._loans else None
        finally:
            while self._loans:
                loan = self._loans.pop()
                loan.uses[self.stream] = done
                del loan.uses, loan.lease

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
