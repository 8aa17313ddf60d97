"""Work that is recorded once and launched many times."""

from collections.abc import Callable
from typing import Protocol

from headrace.device.stream import Stream
from headrace.drivers.protocol import Handle


class GraphPool(Protocol):
    """Working memory that several graphs use in turn."""

    size: int


class Graph(Protocol):
    """A recorded graph, whichever library recorded it."""

    handle: Handle
    """The driver's graph. A native batch launches this, and does not call `launch`."""
    pool: GraphPool | None

    def launch(self, stream: Stream) -> None:
        """On any stream of its device. Two launches of one graph must be ordered."""

    def close(self) -> None:
        """Its last launch must be done."""


class DriverGraph:
    """What `record` queues on the stream, captured by the driver.

    A failure can change `stream.handle`, so an engine reads that at each call. The old handle then refuses work.
    """

    pool: GraphPool | None = None

    def __init__(self, record: Callable[[], object], stream: Stream) -> None:
        self._device, driver = stream.device, stream.device.driver
        try:
            self.handle = driver.capture(record, stream.handle)
        except BaseException:
            stream.handle = stream.device.ledger.add_stream(driver.recover(stream.handle))
            raise

    def launch(self, stream: Stream) -> None:
        self._device.driver.launch(self.handle, stream.handle)

    def close(self) -> None:
        self._device.driver.destroy_graph(self.handle)
