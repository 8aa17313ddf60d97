"""A bucket is the shapes that one graph serves. Its state changes only here, and only when the scheduler says so."""

from collections.abc import Mapping
from itertools import count
from math import inf
from operator import attrgetter
from typing import NamedTuple

from headrace.backends.protocol import FusedKernels, Kernels, Rewritten
from headrace.device.stream import Stream
from headrace.runtime.inputs import Packing
from headrace.runtime.program import Program
from headrace.runtime.route import State
from headrace.runtime.stopwatch import Timings
from headrace.shapes.layout import Place
from headrace.shapes.specs import Shape

Member = tuple[int, int]
"""An axis of one input, as the input's index and the axis."""
Guards = tuple[tuple[int, bytes], ...]
"""The index and value of each input that decides a branch or a size."""
_COPY_BYTES_PER_SECOND = 20e9
_turns = count(1)  # 0 is a lane that has had none
_turn_of = attrgetter("lane.turn")


class Key(NamedTuple):
    """What tells one bucket from another."""

    shapes: tuple[Shape, ...]
    masked: tuple[Member, ...] = ()
    """The axes on which a request may be shorter."""
    guards: Guards = ()


class Compiled:
    """What a build made of a bucket. A later build makes another, so that no request mixes the two."""

    def __init__(self, packing: Packing | None = None, rewritten: Rewritten | None = None) -> None:
        self.packing, self.rewritten = packing, rewritten
        self.kernels: Kernels | None = None
        """Those that its programs hold, if the backend has several."""
        self.fused: FusedKernels | None = None
        """Those that are, or could be, compiled for it alone."""
        self.outputs: Mapping[str, Place] = {}
        self.programs: tuple[Program, ...] = ()
        """Each on a lane of its own. Empty once the bucket is evicted."""
        self.device_seconds = self.launch_seconds = 0.0
        """Of a replay on the device, and of an eager run on the host."""
        self.crowding = 0
        """Requests that found every lane busy."""

    @property
    def is_fused(self) -> bool:
        return self.kernels is self.fused is not None

    @property
    def is_proven(self) -> bool:
        """Whether this very code has passed its check in an earlier build."""
        return self.fused is not None and self.is_fused and self.fused.has_won

    @property
    def seconds(self) -> float:
        """What a request takes that grows with the bucket's size."""
        return self.device_seconds + (self.packing.size if self.packing else 0) / _COPY_BYTES_PER_SECOND

    @property
    def nbytes(self) -> int:
        """What one of its programs shares with no other."""
        return sum(program.nbytes for program in self.programs[:1])

    def pick(self, caller_stream: Stream | None) -> Program | None:
        """On the first lane if it is free, so that one caller stays on warm memory; else on the longest idle."""
        if not (programs := self.programs):
            return None
        lane = programs[0].lane
        if (last := lane.last) is not None and last.finished:
            lane.turn, lane.caller = next(_turns), caller_stream
            return programs[0]
        if caller_stream is not None:
            for program in programs:
                if program.lane.caller is caller_stream:
                    return program
        lane = (program := min(programs, key=_turn_of)).lane
        lane.turn, lane.caller = next(_turns), caller_stream
        if (last := lane.last) is None or not last.done():
            self.crowding += 1
        return program


class Demand:
    """How much a bucket is wanted. Requests add to it without a lock, since a lost count only delays a build."""

    __slots__ = ("delay", "gain", "lost", "requests", "review_at", "uses")

    def __init__(self) -> None:
        self.requests = self.uses = 0
        """All that it has had, and the recent ones that it had or would have had. The second decays."""
        self.lost = self.gain = 0.0
        """The seconds that all requests, and the recent ones, would have saved if it had been built."""
        self.delay = 2
        """Further requests that must want it before a build may start."""
        self.review_at = inf
        """The count of requests at which other kernels may challenge its own."""


class Bucket:
    """A key, the demand for it, and what has been built for it."""

    def __init__(self, key: Key, nbytes: int) -> None:
        """`nbytes` is the size of its inputs."""
        self.key, self.nbytes = key, nbytes
        self.demand, self.timings = Demand(), Timings()
        self.compiled: Compiled | None = None
        """Without a graph it may still have instances, which spare the engine a change of shape."""
        self.is_building = False
        self.refusal: str | None = None
        """Why it will never have a graph."""
        self.reason: str | None = None
        """Why its last build did not happen or did not serve."""
        self.setbacks = self.failures = 0
        """Builds that came to nothing, and those among them that nothing outside spoiled."""
        self.verdicts: dict[str, str] = {}
        """What came of the kernels that it has tried, by their name."""
        self.rematch_at = inf
        """Its count of requests at which fused kernels that lost are timed again."""
        self.narrowed_at: int | None = None
        """Its count of requests when it last gave up a lane to another bucket."""

    @property
    def state(self) -> State:
        if self.refusal is not None:
            return State.REFUSED
        return State.READY if self.compiled is not None else State.BUILDING if self.is_building else State.COLD

    @property
    def programs(self) -> tuple[Program, ...]:
        return () if (compiled := self.compiled) is None else compiled.programs

    def begin_build(self) -> None:
        self.is_building = True

    def end_build(self) -> None:
        self.is_building = False

    def publish(self, compiled: Compiled, program: Program) -> None:
        compiled.programs, compiled.crowding = (*compiled.programs, program), 0
        self.compiled, self.reason = compiled, None
        self.demand.lost = self.demand.gain = 0

    def swap(self, compiled: Compiled, program: Program) -> tuple[Program, ...]:
        """Returns the programs that it had, for the caller to close."""
        old, programs = self.compiled, self.programs
        assert old is not None
        self.publish(compiled, program)
        old.programs, self.timings = (), Timings()
        return programs

    def narrow(self) -> Program:
        """Returns the last of its several programs, for the caller to close."""
        assert self.compiled is not None
        *kept, last = self.compiled.programs
        self.compiled.programs, self.narrowed_at = tuple(kept), self.demand.requests
        return last

    def refuse(self, reason: str) -> None:
        self.refusal = reason

    def fail(self, reason: str, *, is_own_fault: bool) -> None:
        self.setbacks += 1
        self.failures += is_own_fault
        self.put_off(reason, 2**self.setbacks)

    def put_off(self, reason: str | None, requests: int) -> None:
        self.reason, self.demand.delay = reason, requests

    def evict(self, reason: str | None) -> tuple[Program, ...]:
        """Returns its programs, for the caller to close."""
        programs = self.programs
        if self.compiled is not None:
            self.compiled.programs, self.compiled = (), None
        self.put_off(reason, 8)
        self.verdicts, self.demand.review_at, self.rematch_at = {}, inf, inf
        return programs
