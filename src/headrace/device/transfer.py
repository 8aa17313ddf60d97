"""The route of a copy between each pair of ordinary, pinned and device memory."""

from __future__ import annotations

import os
from collections import deque
from functools import partial

import numpy as np

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import declare, staging
from headrace.device.base import BaseDevice
from headrace.device.memory import Borrowed, Memory, forget_finished, last_uses
from headrace.device.pool import BYTE, Lease, pinned_lease
from headrace.device.stream import Event, Stream
from headrace.device.tensor import Tensor
from headrace.errors import InputError
from headrace.shapes.specs import Array, format_shape

DIRECT = "direct"
READ_ONLY = "copy() writes to a tensor or a writable array, and this target is read-only"
_UPLOAD_BLOCK = 32 << 20
_DOWNLOADS_AHEAD = 3


def copy(target: Array | Tensor, source: Array | Tensor, given: Stream | None, device: BaseDevice) -> Event:
    _check(target, source, given)
    stream = given or device.own_stream
    if isinstance(target, Tensor) and isinstance(source, Tensor):
        route(source.device, target.device)  # its first-use test locks a stream of each device, so hold none yet
    if watch.observers:
        declare.taken_in([source, target])
    # Memory that is read waits for its writer; memory that is written waits for every use.
    read, written = _memory_of(source), _memory_of(target)
    before = [end.ready for end in (source, target) if isinstance(end, Tensor)]
    before += last_uses(written.uses) if written else []
    before += last_uses(read.uses) if read and not isinstance(source, Tensor) else []
    with stream.lock:
        for event in before:
            stream.wait(event)
        used = [memory for memory in (read, written) if memory is not None]
        for memory in used:
            forget_finished(memory.uses)
            memory.uses[stream] = None
        on_host_later = _enqueue(target, source, stream)
        done = stream.record()
        for memory in used:
            memory.uses[stream] = done
        if isinstance(target, Tensor):
            target.ready = done
    if on_host_later and given is None:
        stream.device.own.wait(done)
        if watch.observers and not isinstance(target, Tensor):
            declare.host_access("return of the array", reads=[target])
    return done


def _check(target: Array | Tensor, source: Array | Tensor, stream: Stream | None) -> None:
    if not isinstance(target, Tensor | np.ndarray):
        raise InputError(f"copy() writes to a tensor or a writable array, not to this {type(target).__name__}")
    if _is_read_only(target):
        raise InputError(READ_ONLY)
    if target.shape != source.shape or target.dtype.newbyteorder("=") != source.dtype.newbyteorder("="):
        came, wanted = (f"{end.dtype} {format_shape(end.shape)}" for end in (source, target))
        raise InputError(f"copy() cannot put {came} into {wanted}; it neither casts nor broadcasts")
    devices = [end.device for end in (target, source) if isinstance(end, Tensor)]
    if stream is not None and devices and stream.device not in devices:
        raise InputError(f"copy() got a stream of {stream.device.name} for a tensor on {devices[0].name}")


def _is_read_only(end: Array | Tensor) -> bool:
    if isinstance(end, Tensor):
        return isinstance(end.memory, Borrowed) and end.memory.read_only
    return not end.flags.writeable


def _memory_of(end: Array | Tensor) -> Memory | None:
    return end.memory if isinstance(end, Tensor) else pinned_lease(end)


def _is_plain(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.dtype.isnative)


def _is_direct(array: Array, device: BaseDevice) -> bool:
    lease = pinned_lease(array)
    return lease is not None and lease.pool.device.driver.kind == device.driver.kind and _is_plain(array)


def _enqueue(target: Array | Tensor, source: Array | Tensor, stream: Stream) -> bool:
    """Returns whether the stream will touch one of the caller's arrays later."""
    device, size = stream.device, target.nbytes
    if not size:
        return False
    if isinstance(target, Tensor) and isinstance(source, Tensor):
        if source.device is target.device or route(source.device, target.device) == DIRECT:
            device.driver.copy(target.address, source.address, size, stream.handle)
        else:
            _through_host(target, source, stream)
    elif isinstance(target, Tensor):
        assert not isinstance(source, Tensor)
        if _is_direct(source, device):
            _send(stream, target.address, source.ctypes.data, 0, size)
            return True
        if pinned_lease(source) is not None:
            device.own.wait(stream.record())  # the stream may still be writing what we are about to read
            if watch.observers:
                declare.host_access("staging copy", reads=[source])
        _upload(target.address, np.ascontiguousarray(source, target.dtype), stream)
    elif isinstance(source, Tensor):
        if _is_direct(target, device):
            device.own.traffic.downloads += 1
            device.driver.copy(target.ctypes.data, source.address, size, stream.handle)
            return True
        landing = target if _is_plain(target) else np.empty(target.shape, source.dtype)
        _download(landing.ctypes.data, source, stream)
        if watch.observers:
            declare.host_access("copy", writes=[target])
        if landing is not target:
            target[...] = landing
    else:
        device.own.wait(stream.record())
        if watch.observers:
            declare.host_access("copy", reads=[source], writes=[target])
        target[...] = source
    return False


def _send(stream: Stream, target: int, source: int, offset: int, size: int) -> None:
    stream.device.own.traffic.uploads += 1
    stream.device.driver.copy(target + offset, source + offset, size, stream.handle)


def _upload(target: int, source: Array, stream: Stream) -> None:
    for start in range(0, source.nbytes, _UPLOAD_BLOCK):
        size = min(_UPLOAD_BLOCK, source.nbytes - start)
        staged = stream.device.own.pinned.take(size)
        staged.uses[stream] = None
        send = partial(_send, stream, target + start, staged.address)
        if watch.observers:
            watch.touch(Work("staging copy", declare.spans([source]), [Span(staged.address, size)]))
        staging.copy(staged.address, source.ctypes.data + start, size, staging.THREADS, send)
        staged.uses[stream] = stream.record()


def _chunks(size: int) -> list[tuple[int, int]]:
    """More chunks would overlap more, but each costs driver calls and a start of the copying threads."""
    step = max(1 << 20, min(size // 4, 8 << 20))
    return [(start, min(step, size - start)) for start in range(0, size, step)]


def _fetch(source: int, size: int, stream: Stream) -> tuple[Lease, Event]:
    staged = stream.device.own.pinned.take(size)
    staged.uses[stream] = None
    stream.device.own.traffic.downloads += 1
    stream.device.driver.copy(staged.address, source, size, stream.handle)
    staged.uses[stream] = arrived = stream.record()
    return staged, arrived


def _download(target: int, source: Tensor, stream: Stream) -> None:
    chunks = _chunks(source.nbytes)
    coming = deque(_fetch(source.address + start, size, stream) for start, size in chunks[:_DOWNLOADS_AHEAD])
    for index, (start, size) in enumerate(chunks):
        staged, arrived = coming.popleft()
        for ahead, ahead_size in chunks[index + _DOWNLOADS_AHEAD :][:1]:
            coming.append(_fetch(source.address + ahead, ahead_size, stream))
        stream.device.own.wait(arrived)
        if watch.observers:
            watch.touch(Work("staging copy", [Span(staged.address, size)]))
        staging.copy(target + start, staged.address, size, staging.THREADS, None)


def _through_host(target: Tensor, source: Tensor, stream: Stream) -> None:
    """Each chunk's upload overlaps the next one's download."""
    down, up = (stream if end.device is stream.device else end.device.stream() for end in (source, target))
    down.wait(stream.record())
    source.memory.uses[down] = target.memory.uses[up] = None
    for start, size in _chunks(source.nbytes):
        staged, arrived = _fetch(source.address + start, size, down)
        up.wait(arrived)
        if down.device.driver.kind != up.device.driver.kind:  # one driver's pinned memory is ordinary to another
            _upload(target.address + start, staged.view(size), up)
            continue
        staged.uses[up] = None
        _send(up, target.address + start, staged.address, 0, size)
        staged.uses[up] = up.record()
    source.memory.uses[down] = target.memory.uses[up] = arrived = up.record()
    stream.wait(arrived)


def route(source: BaseDevice, target: BaseDevice) -> str:
    if source is target:
        return "within the device"
    if target not in source.routes:
        source.routes[target] = _test_route(source, target)
    return source.routes[target]


def _test_route(source: BaseDevice, target: BaseDevice) -> str:
    if not (source.driver.enable_peer(target.driver) and target.driver.enable_peer(source.driver)):
        return "through pinned memory, because the devices have no peer access"
    # Some machines report success for a peer copy and deliver nothing.
    pattern = np.frombuffer(os.urandom(1 << 16), BYTE)
    for issuer in (source, target):
        sent, received, stream = source.upload(pattern), target.upload(~pattern), issuer.stream()
        stream.wait(sent.ready)
        stream.wait(received.ready)
        sent.memory.uses[stream] = received.memory.uses[stream] = None
        issuer.driver.copy(received.address, sent.address, pattern.size, stream.handle)
        received.ready = stream.record()
        if not np.array_equal(received.numpy(), pattern):
            return "through pinned memory, because a direct copy lost data in a test"
    return DIRECT
