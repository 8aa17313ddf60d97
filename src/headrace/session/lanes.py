"""A bucket is one set of input shapes. Its lanes run requests of those shapes side by side."""

import threading
from contextlib import suppress
from itertools import count
from operator import attrgetter

from headrace.check.observer import Work
from headrace.check.spans import private_span
from headrace.check.watch import watch
from headrace.device.batch import Batch
from headrace.device.pool import Lease
from headrace.device.stream import Event, Stream, no_capture
from headrace.engines.protocol import Instance, Reusable
from headrace.errors import HeadraceError
from headrace.session.compute import Compute
from headrace.session.mapped import Mapped
from headrace.session.packing import Packing
from headrace.session.readout import Timing
from headrace.session.spares import Spare, Spares
from headrace.shapes.layout import Place
from headrace.shapes.specs import Shape

_turns = count(1)  # 0 is a lane that has had none
_turn_of = attrgetter("turn")


class Lane(Compute):
    """An engine instance on a stream of its own, and its graph and buffers if it has been captured."""

    def __init__(self, instance: Instance) -> None:
        super().__init__(instance.stream)
        self.instance: Instance | None = instance
        self.on = instance.stream
        self.last: Event | None = None
        """After the latest request, which ran on the stream `on`. None until that request is wholly queued."""
        self.caller: Stream | None = None
        """The caller's stream that picked this lane last. Its requests follow each other, so they need no other."""
        self.lock = threading.Lock()
        self.mapped: Mapped | None = None
        self.buffers: list[Lease] = []
        self.inputs = self.outputs = self.nbytes = self.instance_bytes = self.turn = 0
        self.working_memory = private_span()

    def move_to(self, stream: Stream, batch: Batch | None = None) -> None:
        """Start a request on `stream`, after the lane's last one. The caller holds the lock, and then sets `last`."""
        if self.on is not stream:
            (batch or stream).wait(self.last or self.on.record())
        self.on, self.last = stream, None

    def unmap(self) -> None:
        mapped, self.mapped = self.mapped, None
        if mapped is not None:
            mapped.unbind()  # results that are yet to be collected keep its block

    def retire(self, spares: Spares | None = None) -> None:
        """Wait for the request in flight, then free everything. A request that has picked this lane picks again."""
        with self.lock:
            instance, self.instance = self.instance, None
        if instance is None:
            return
        with suppress(HeadraceError):  # the request reports it
            (self.last or self.on.record()).synchronize()
        with no_capture, suppress(HeadraceError):
            if watch.observers:
                watch.touch(Work("retirement of a lane", writes=[self.working_memory]))
            self.unmap()
            self.unbind()
            if spares is not None and self.buffers and isinstance(instance, Reusable):
                with suppress(HeadraceError):
                    instance.vacate()
                    spares.keep(Spare(instance, self.instance_bytes))
            self.buffers = []
            del instance
            self.stream.device.sweep()


class Bucket:
    def __init__(self, shapes: tuple[Shape, ...] | None) -> None:
        self.shapes = shapes
        """None for the bucket that takes any shape, whose lanes are never captured."""
        self.lanes: tuple[Lane, ...] = ()
        self.packing: Packing | None = None
        self.outputs: dict[str, Place] = {}
        self.output_shapes: dict[str, Shape] = {}
        """Known once it has had a lane, with a graph or without."""
        self.uses = 0
        """Recent requests. It decays."""
        self.requests = 0
        self.due = 2
        """The count of requests from which a build may start."""
        self.crowding = 0
        self.setbacks = self.failures = 0
        """Builds that came to nothing, and those among them that nothing outside spoiled."""
        self.lane_bytes = 0
        self.building = False
        self.reason: str | None = None
        """Why the last build did not happen or did not serve."""
        self.refusal: str | None = None
        """Why it has no graph, and runs eagerly."""
        self.device_seconds = self.launch_seconds = 0.0
        self.timings: tuple[Timing, ...] = ()
        self.next_timing = 0

    def pick(self, given: Stream | None) -> Lane | None:
        """The first lane if it is free, so that one caller stays on warm memory; else the one that rested longest."""
        if not (lanes := self.lanes):
            return None
        lane = lanes[0]
        if (last := lane.last) is not None and last.finished:
            lane.turn, lane.caller = next(_turns), given
            return lane
        if given is not None:
            for lane in lanes:
                if lane.caller is given:
                    return lane
        lane = min(lanes, key=_turn_of)
        lane.turn, lane.caller = next(_turns), given
        if (last := lane.last) is None or not last.done():
            self.crowding += 1
        return lane
