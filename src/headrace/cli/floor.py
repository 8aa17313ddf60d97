"""The least that a request can take: a pinned upload, the engine's graph and a pinned download, with no host work."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from headrace.backends.protocol import Backend
from headrace.buckets.capture import record, warm
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.device import Device, copy
from headrace.device.stream import Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.errors import HeadraceError
from headrace.runtime.steps import Launch
from headrace.shapes.compare import poison
from headrace.shapes.layout import Layout
from headrace.shapes.specs import Array


class _Block:
    """Arrays laid end to end in pinned memory, and again on the device."""

    def __init__(self, device: Device, like: Mapping[str, Array]) -> None:
        layout = Layout([array.shape for array in like.values()], [array.dtype for array in like.values()])
        self.size = max(1, layout.size)
        self.pinned, on_device = device.pinned(self.size, np.uint8), device.empty(self.size, np.uint8)
        self.host_address, self.device_address = self.pinned.ctypes.data, on_device.address
        places = dict(zip(like, layout.places, strict=True))
        self.views = {name: np.ndarray(p.shape, p.dtype, self.pinned, p.offset) for name, p in places.items()}
        self.tensors = {n: Tensor(device, on_device.memory, p.shape, p.dtype, p.offset) for n, p in places.items()}


class Floor:
    """The copies are queued around the graph and not inside it, since a driver's graphs never touch host memory."""

    def __init__(self, stream: Stream, feed: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        self._stream, self._device = stream, stream.device
        self._inputs, self._outputs = _Block(Device(stream.device), feed), _Block(Device(stream.device), results)
        for name, array in results.items():
            self._outputs.views[name][...] = array
        self._done = self._device.driver.create_event()
        self._launch: Launch | None = None

    def capture(self, engine: Backend, feed: Mapping[str, Array]) -> None:
        instance = engine.instance(self._stream)
        read, written = (Span(block.device_address, block.size) for block in (self._inputs, self._outputs))
        self._launch = launch = Launch(instance.bind(self._inputs.tensors, self._outputs.tensors), [read], [written])
        self._fill(feed)
        inputs, stream = self._inputs, self._stream
        self._device.driver.copy(inputs.device_address, inputs.host_address, inputs.size, stream.handle)
        warm(launch, stream)
        steps = record(launch, instance, launch.call)
        with no_capture:
            next(steps, None)
        next(steps, None)  # raises if the capture failed

    def launch(self, _feed: object = None) -> None:
        """What is timed. The input stays as it was."""
        driver, stream, inputs, outputs = self._device.driver, self._stream.handle, self._inputs, self._outputs
        driver.copy(inputs.device_address, inputs.host_address, inputs.size, stream)
        assert self._launch is not None and self._launch.graph is not None
        if watch.observers:
            self._launch.add_to(Batch(self._stream))
        else:
            self._launch.graph.launch(self._stream)  # two calls fewer
        driver.copy(outputs.host_address, outputs.device_address, outputs.size, stream)
        driver.record(self._done, stream)
        driver.synchronize(self._done)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """What is checked: the same launch, on this input and with the last output poisoned."""
        self._fill(feed)
        for name, tensor in self._outputs.tensors.items():
            copy(tensor, poison(self._outputs.views[name]), stream=self._stream)
        self.launch()
        declare.host_access("reading of results", reads=[self._outputs.pinned])
        return {name: view.copy() for name, view in self._outputs.views.items()}

    def _fill(self, feed: Mapping[str, Array]) -> None:
        declare.host_access("gathering of inputs", writes=[self._inputs.pinned])
        for name, view in self._inputs.views.items():
            view[...] = feed[name]

    def close(self) -> None:
        with no_capture, suppress(HeadraceError):  # after a fatal error nothing can be freed
            self._stream.synchronize()
            if self._launch is not None:
                self._launch.close()
            self._device.driver.destroy_event(self._done)
