"""Recording an instance's run as a graph on a lane, and checking that graph.

Requests go on using the lane meanwhile. So the engine is warmed on private memory, and bound to the lane's arena only
for the capture, which runs nothing.
"""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from headrace.backends.protocol import CacheKeeper, Instance
from headrace.buckets.bucket import Compiled
from headrace.buckets.builder import CAPTURE
from headrace.buckets.verify import first_difference
from headrace.check.spans import Span
from headrace.device.batch import Batch
from headrace.device.pool import Lease, Pools
from headrace.device.stream import Stream, no_capture
from headrace.device.tensor import Tensor
from headrace.drivers.protocol import Handle
from headrace.errors import CaptureError, CaptureInterruptedError, EngineError, HeadraceError
from headrace.runtime.eager import EagerProgram
from headrace.runtime.inputs import Packing
from headrace.runtime.lane import Lane
from headrace.runtime.mapped import Mapped
from headrace.runtime.pending import Results
from headrace.runtime.placement import Placement
from headrace.runtime.program import GraphProgram, Mark, Replay
from headrace.runtime.request import Request, Want
from headrace.runtime.steps import Launch, Step
from headrace.shapes.compare import OTHER_KERNELS, difference, poison, variant
from headrace.shapes.layout import ALIGNMENT
from headrace.shapes.padding import Fill, pad

_WARM_RUNS = _TIMED_RUNS = 3
log = logging.getLogger("headrace")


class Capture:
    """From an instance that has run eagerly, to a program that has taken the instance over."""

    def __init__(
        self,
        eager: EagerProgram,
        names: Sequence[str],
        compiled: Compiled,
        pools: Pools,
        measuring: Callable[[], AbstractContextManager[None]],
    ) -> None:
        assert compiled.packing is not None
        self._eager, self._names, self._compiled, self._packing = eager, names, compiled, compiled.packing
        self._pools, self._measuring, self._stream = pools, measuring, eager.lane.stream
        places = compiled.outputs.values()
        self._outputs = Packing(
            [p.shape for p in places], [p.dtype for p in places], [Fill()] * len(places), self._packing.threads
        )
        self._start = -(-self._packing.size // ALIGNMENT) * ALIGNMENT
        """Where the outputs begin in a block, after the inputs."""
        self._size = self._start + self._outputs.size

    def steps(
        self, lane: Lane, request: Request, placement: Placement, expected: Results, maps: bool, compiles: bool
    ) -> Generator[bool | None, None, GraphProgram]:
        """`expected` is the request's eager result. If the engine `compiles`, the graph has other kernels than that."""
        self._request, self._placement, self._expected = request, placement, expected
        self._slack = OTHER_KERNELS if compiles else 1
        self._eager.lane.last = None  # closing it must wait for the runs below too
        with self._measuring():
            private = self._bind(block := self._pools.device.take(self._size, self._stream))
            self._compiled.launch_seconds = self._warm(private, block)
            arena = lane.arena(self._size, self._pools)
            launch = self._bind(arena.block)
        yield CAPTURE
        with self._measuring():
            yield from record(launch, self._instance, private.call)
        private.close()
        outputs = arena.block.address + self._start
        program = GraphProgram(lane, self._instance, self._eager.working_memory, arena, launch, outputs)
        try:
            yield None
            with self._measuring():
                self._check(program)
            if not self._compiled.programs:
                self._compiled.device_seconds = time_graph(program, request, placement, self._pools)
            if maps:
                yield from self._map(program)
        except BaseException:
            program.close()  # first, since a replay may still be using the instance
            self._eager.close()
            raise
        self._eager.instance = None
        return program

    @property
    def _instance(self) -> Instance:
        assert self._eager.instance is not None
        return self._eager.instance

    def _bind(self, block: Lease, instance: Instance | None = None) -> Launch:
        inputs = dict(zip(self._names, self._packing.tensors(block, self._stream), strict=True))
        outputs = {
            name: Tensor(self._stream.device, block, place.shape, place.dtype, self._start + place.offset)
            for name, place in self._compiled.outputs.items()
        }
        read, written = Span(block.address, self._packing.size), Span(block.address + self._start, self._outputs.size)
        return Launch((instance or self._instance).bind(inputs, outputs), [read], [written, self._eager.working_memory])

    def _warm(self, launch: Launch, block: Lease) -> float:
        """On other values than the check's if the model takes them, so that the check shows an input that froze."""

        def warm_on(values: list[Any]) -> float:
            self._packing.load(
                values + self._placement.sizes, (), False, block.address, Batch(self._stream), self._pools
            )
            return warm(launch, self._stream)

        with suppress(EngineError):
            return warm_on([np.require(variant(array), None, "C") for array in self._request.values])
        try:
            return warm_on(self._request.values)
        except EngineError as error:  # the same request has just run with outputs that the engine allocated
            raise CaptureError(f"the engine cannot write to our buffers: {error}") from error

    def _check(self, program: GraphProgram) -> None:
        """A launch that fails leaves the last output in place, so that is poisoned first."""
        replay = program.replay
        poisoning = _Upload(self._outputs, list(map(poison, self._expected.values())), replay.outputs, self._pools)
        steps = [poisoning, *replay.steps]
        run = partial(_run_steps, program, steps, self._request, self._placement, self._pools, _no_mark)
        if first_difference(results := run(), self._expected, self._slack) is not None:
            # Some kernels add in another order each time, and TF32 magnifies that from layer to layer.
            again = (run() for _ in range(_TIMED_RUNS))
            if any(other[name].tobytes() != array.tobytes() for other in again for name, array in results.items()):
                self._slack = OTHER_KERNELS
        self._compare(results)

    def _compare(self, results: Results) -> None:
        if (name := first_difference(results, self._expected, self._slack)) is not None:
            apart = difference(results[name], self._expected[name])
            raise CaptureError(f"its graph gave another result for {name!r}, off by {apart:.2g} of its size")

    def _map(self, program: GraphProgram) -> Generator[bool | None, None, None]:
        """The shape is the same, so the instance's first graph stays valid. If this one fails, requests are copied."""
        assert program.instance is not None
        block, packing = self._pools.pinned.take(self._size), self._packing

        def load(values: list[Any]) -> None:
            packing.gather(values, block.address, packing.size, 0, Batch(self._stream), self._pools.traffic)

        def rerun() -> None:
            load(values)
            block.uses[self._stream] = None
            warm(launch, self._stream)
            block.uses.clear()

        values = self._request.values + self._placement.sizes
        try:
            program.launches.append(launch := self._bind(block, program.instance))
            mapped = Mapped(program.lane, block, launch, block.address + self._start, self._compiled.outputs)
            rerun()
            # A driver takes a copy from pinned memory for a constant table. The check must see an input frozen so.
            load(list(map(poison, values)))
            yield CAPTURE
            yield from record(launch, program.instance, rerun)
            yield None
            for name, view in mapped.views.items():
                view[...] = pad(poison(self._expected[name]), view.shape) if self._expected[name].size else 0
            with self._measuring(), program.lane.lock:
                pending = mapped.queue(self._request, self._placement, self._pools, None, program.lane.stream, False)
            self._compare(pending.finish())
        except CaptureInterruptedError:
            raise
        except (CaptureError, EngineError) as error:
            log.warning('staging="mapped" does not suit this model, so its requests are copied: %s', str(error))
        else:
            program.mapped = mapped
            program.nbytes += block.block.size


class _Upload:
    """A step that writes the same arrays on each run."""

    def __init__(self, packing: Packing, arrays: list[Any], target: int, pools: Pools) -> None:
        places = packing.places
        self._packing, self._target, self._pools = packing, target, pools
        self._arrays = [
            np.require(array, None, "C") if array.size or not place.nbytes else np.zeros(place.shape, place.dtype)
            for array, place in zip(arrays, places, strict=True)
        ]

    def add_to(self, batch: Batch) -> None:
        self._packing.load(self._arrays, (), False, self._target, batch, self._pools)


class _Record(NamedTuple):
    """A step that records a timed event."""

    event: Handle

    def add_to(self, batch: Batch) -> None:
        batch.record(self.event)


def _no_mark(stream: Stream) -> None:
    """A marked request reaches the driver call by call, which a second upload in it needs."""


def _run_steps(
    program: GraphProgram,
    steps: Sequence[Step],
    request: Request,
    placement: Placement,
    pools: Pools,
    mark: Mark | None = None,
) -> Results:
    """Run the request on the program's lane and buffers, with these steps in place of its own."""
    lane = program.lane
    replay = Replay([lane], program.replay.inputs, steps, program.replay.outputs)
    with lane.lock:
        pending = replay.queue(request, placement, pools, mark, lane.stream, False)
    return pending.finish()


def time_graph(program: GraphProgram, request: Request, placement: Placement, pools: Pools) -> float:
    """The time decides what else is built, so it must not depend on how busy the process is.

    The events go into the launch's own batch, where no wait for the GIL can fall between them. The best run counts.
    """
    driver, events, steps = program.lane.stream.device.driver, list[Handle](), list[Step]()
    try:
        for _ in range(1 + _TIMED_RUNS):
            steps += program.replay.steps if events else ()
            events.append(driver.create_event(timed=True))
            steps.append(_Record(events[-1]))
        _run_steps(program, steps, Request(request.values, Want((), (), ())), placement, pools)
        return min(driver.elapsed(start, end) for start, end in pairwise(events))
    finally:
        for event in events:
            driver.destroy_event(event)


def warm(launch: Launch, stream: Stream) -> float:
    """Run until the engine has chosen its kernels and grown its arena. Returns the seconds of the last launch."""
    for _ in range(_WARM_RUNS):
        started = perf_counter()
        launch.add_to(Batch(stream))
        seconds = perf_counter() - started
        stream.synchronize()
    return seconds


def record_on_cache(program: GraphProgram) -> Generator[bool | None, None, None]:
    """The graph that passed its check wrote to a stand-in. Record the same call again, over the model's own cache."""
    (launch,), instance = program.launches, program.instance
    assert instance is not None and launch.graph is not None
    checked, launch.graph = launch.graph, None
    try:
        cast(CacheKeeper, instance).use_cache()
        yield CAPTURE
        yield from record(launch, instance, None)
        yield None
    except BaseException:
        program.close()
        raise
    finally:
        with no_capture:
            checked.close()


def record(launch: Launch, instance: Instance, rerun: Callable[[], object] | None) -> Iterator[None]:
    """Record the graph. If that fails, yield first, so that the waiting request can go on."""
    assert launch.call is not None
    try:
        launch.graph = instance.capture(launch.call)
    except HeadraceError as error:
        yield None
        if rerun is not None:
            with suppress(HeadraceError):
                rerun()  # the engine's next run on this thread reports the failure once more
        if isinstance(error, EngineError):  # the same call has just worked outside a capture
            raise CaptureError(f"the engine refused a capture: {error}") from error
        raise
