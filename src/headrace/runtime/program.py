"""Programs: how a bucket's requests run on a lane.

A program owns an engine instance and the steps that use it. It borrows its lane, whose lock and last event put its
requests in order with those of every other program there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from headrace.backends.protocol import Instance
from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device.batch import Batch
from headrace.device.graph import GraphPool
from headrace.device.memory import Memory
from headrace.device.native_batch import open_batch
from headrace.device.pool import Pools
from headrace.device.stream import Stream, no_capture
from headrace.errors import HeadraceError
from headrace.runtime.lane import Arena, Lane
from headrace.runtime.outputs import OnDevice
from headrace.runtime.placement import Placement
from headrace.runtime.request import Request
from headrace.runtime.steps import Launch, Step

Mark = Callable[[Stream], None]
"""A program calls it four times: before the inputs, after them, after the compute and after the outputs."""


class Program(ABC):
    """What every way of running on a lane has: one entry, and an end that waits for the last request."""

    arena: Arena | None = None
    pool: GraphPool | None = None

    def __init__(self, lane: Lane, instance: Instance, working_memory: Span) -> None:
        """The span stands for the instance's own memory, for the checker."""
        self.lane, self.working_memory = lane, working_memory
        self.instance: Instance | None = instance
        """None once it is closed."""
        self.nbytes = 0
        """The device memory that it shares with no other."""

    @abstractmethod
    def run(self, request: Request, placement: Placement, pools: Pools, mark: Mark | None = None) -> OnDevice | None:
        """Queue the request. None, with nothing queued, if the program was closed meanwhile."""

    def close(self) -> None:
        """Wait for the request in flight, then free everything."""
        with self.lane.lock:
            instance, self.instance = self.instance, None
            last, on = self.lane.last, self.lane.on
        if instance is None:
            return
        with suppress(HeadraceError):  # the request reports it
            (last or on.record()).synchronize()
        with no_capture, suppress(HeadraceError):
            if watch.observers:
                watch.touch(Work("closing of a program", writes=[self.working_memory]))
            self._free()
            del instance
            on.device.sweep()

    def _free(self) -> None:
        self.arena = self.pool = None


class Replay:
    """Upload, steps, download. The steps hold only compute, so they run on whichever stream the request is on."""

    def __init__(self, lanes: Sequence[Lane], inputs: int, steps: Sequence[Step], outputs: int) -> None:
        """`inputs` and `outputs` are the addresses that the steps read first and write last."""
        self.lanes, self.inputs, self.steps, self.outputs = lanes, inputs, steps, outputs

    def queue(
        self, request: Request, placement: Placement, pools: Pools, mark: Mark | None, stream: Stream, waits: bool
    ) -> OnDevice:
        """The caller holds each lane's lock. If it `waits` next, a native batch may begin that wait."""
        batch = Batch(stream) if mark else open_batch(stream)
        before = [(lane, lane.on, lane.last) for lane in self.lanes]
        try:
            for lane in self.lanes:
                lane.move_to(stream, batch)
            if mark:
                mark(stream)
            values = request.values + placement.sizes if placement.sizes else request.values
            held = self._load(values, request, placement, batch, pools)
            if mark:
                mark(stream)
            for step in self.steps:
                step.add_to(batch)
            if mark:
                mark(stream)
            pending = self._unload(request, placement, held, batch, pools, waits)
            if mark:
                mark(stream)
        except BaseException:
            if batch.is_behind():  # each lane's next request must still follow the one before this
                for lane, on, last in before:
                    lane.on, lane.last = on, last
            raise
        for lane in self.lanes:
            lane.last = pending.done
        return pending

    def _load(
        self, values: list[Any], request: Request, placement: Placement, batch: Batch, pools: Pools
    ) -> list[Memory]:
        return placement.packing.load(values, request.on_device, request.blocks, self.inputs, batch, pools)

    def _unload(
        self, request: Request, placement: Placement, held: list[Memory], batch: Batch, pools: Pools, waits: bool
    ) -> OnDevice:
        return placement[request.want].start(self.outputs, held, batch, pools, waits)

    def is_free(self) -> bool:
        return True


class GraphProgram(Program):
    """A bucket's graph on one of the session's lanes, bound to that lane's arena."""

    def __init__(
        self, lane: Lane, instance: Instance, working_memory: Span, arena: Arena, launch: Launch, outputs: int
    ) -> None:
        """The inputs lie at the start of the arena, and the outputs at the address `outputs`."""
        super().__init__(lane, instance, working_memory)
        self.arena, self.launches, self.pool = arena, [launch], launch.graph.pool if launch.graph else None
        self.replay = Replay([lane], arena.block.address, [launch], outputs)
        self.mapped: Replay | None = None
        """A second graph, over pinned memory, for requests from host to host."""

    def run(self, request: Request, placement: Placement, pools: Pools, mark: Mark | None = None) -> OnDevice | None:
        lane, stream = self.lane, request.caller_stream
        # Waiting for the device inside the lock saves a release of the GIL, but would hold up others who want the lane.
        is_idle = (last := lane.last) is not None and last.finished and not lane.lock.locked()
        waits = is_idle and request.blocks and (stream is None or bool(request.want.host))
        with lane.lock:
            if self.instance is None:
                return None
            if (replay := self.mapped) is None or not (request.is_host_to_host and replay.is_free()):
                replay = self.replay
            return replay.queue(request, placement, pools, mark, stream or lane.stream, waits)

    def _free(self) -> None:
        self.mapped = None  # results that are yet to be collected keep its block
        while self.launches:
            self.launches.pop().close()
        super()._free()
