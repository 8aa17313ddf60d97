"""The behaviours of a driver that Headrace relies on, tried on a device with no engine. Each says what it saw."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from headrace.device.device import Device, copy
from headrace.device.graph import DriverGraph
from headrace.device.stream import Event, Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.drivers import devices
from headrace.errors import DeviceError
from headrace.shapes.specs import Array

_SIDE = 2048
_SIZE = _SIDE * _SIDE  # large enough to take a copy engine
_BUSY_COPIES = 32


def _noise(size: int = _SIZE) -> Array:
    return np.random.default_rng().integers(0, 256, size, np.uint8)


def _expect(actual: Array, expected: Array, what: str) -> None:
    if wrong := np.count_nonzero(actual != expected):
        raise DeviceError(f"{what} left {wrong} of {actual.size} bytes wrong")


def copies(device: Device) -> str:
    driver, stream = device.driver, device.stream()
    for size in (3, 70_000, _SIZE):
        values = _noise(size)
        source = device.upload(values, stream)
        target = device.upload(source, stream)
        _expect(device.download(target, stream), values, "a copy to, within and from the device")
    driver.fill(target.address, b"\1\2\3\4", _SIZE // 4, stream.handle)
    driver.copy_rows(target.address + 3, _SIDE, source.address, _SIDE, 13, _SIDE, stream.handle)
    expected = np.tile(np.arange(1, 5, dtype=np.uint8), (_SIDE, _SIDE // 4))
    expected[:, 3:16] = values.reshape(_SIDE, _SIDE)[:, :13]
    _expect(device.download(target, stream), expected.ravel(), "a fill and a copy of rows")
    return "to, within and from the device; fills and rows"


def _written_late(device: Device, writer: Stream, values: Array) -> Tensor:
    """A tensor that does not know of its last write, which is queued behind other copies."""
    source, target, scratch = (device.upload(array, writer) for array in (values, ~values, values))
    ballast = device.pinned(_SIZE, np.uint8)
    for _ in range(_BUSY_COPIES):
        copy(scratch, ballast, stream=writer)
    device.driver.copy(target.address, source.address, _SIZE, writer.handle)
    source.memory.uses[writer] = target.memory.uses[writer] = None
    return target


def ordering(device: Device) -> str:
    writer, reader, values = device.stream(), device.stream(), _noise()
    landing = device.pinned(_SIZE, np.uint8)  # first, since an allocation can wait for the device
    tensor = _written_late(device, writer, values)
    reader.wait(writer.record())
    copy(landing, tensor, stream=reader).synchronize()
    _expect(landing, values, "a read that waited for another stream's event")
    tensor = _written_late(device, writer, ~values)
    with no_capture:
        everything = Event(device, None)
    everything.synchronize()
    copy(landing, tensor, stream=reader).synchronize()
    _expect(landing, ~values, "a read after a wait for every stream")
    return "an event orders two streams, and a wait for every stream holds"


def graphs(device: Device) -> str:
    stream, values = device.stream(), _noise()
    source, target = device.upload(values, stream), device.upload(~values, stream)
    with no_capture:
        with suppress(DeviceError):
            DriverGraph(stream.synchronize, stream).close()  # meant to fail
        graph = DriverGraph(lambda: device.driver.copy(target.address, source.address, _SIZE, stream.handle), stream)
    _expect(device.download(target, stream), ~values, "a capture, which should run nothing,")
    for values in (_noise(), _noise()):
        copy(source, values, stream=stream)
        graph.launch(stream)
        _expect(device.download(target, stream), values, "a replay")
    graph.close()
    return "captured and replayed, after a failed capture on the same stream"


def peers(device: Device) -> str:
    others = [Device(name) for name in devices() if name.startswith(device.driver.kind) and name != device.name]
    for other in others:
        values = _noise()
        _expect(device.upload(other.upload(device.upload(values))).numpy(), values, f"a copy to {other.name} and back")
    return "; ".join(f"to {other.name}: {device.route_to(other)}" for other in others) or "there is no second GPU"


CHECKS: tuple[Callable[[Device], str], ...] = (copies, ordering, graphs, peers)
