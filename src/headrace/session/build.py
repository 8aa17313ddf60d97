"""Making one lane: an engine instance of its own, warmed, captured and checked."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter

import numpy as np

from headrace.check.spans import Span
from headrace.device.batch import Batch
from headrace.device.pool import Pools
from headrace.device.tensor import Tensor
from headrace.engines.protocol import Engine, Instance
from headrace.errors import CaptureError, CaptureInterruptedError, EngineError, HeadraceError
from headrace.session import routes
from headrace.session.builder import CAPTURE
from headrace.session.compute import Compute
from headrace.session.futures import Results
from headrace.session.intake import Want
from headrace.session.lanes import Bucket, Lane
from headrace.session.mapped import Mapped
from headrace.session.options import Options
from headrace.session.packing import Packing
from headrace.session.plan import Plan
from headrace.session.spares import Spare, Spares
from headrace.shapes.compare import OTHER_KERNELS, agree, poison, variant
from headrace.shapes.layout import Layout
from headrace.shapes.padding import Fill
from headrace.shapes.specs import Array

_WARM_RUNS = 3
log = logging.getLogger("headrace")


class Build:
    def __init__(
        self,
        engine: Engine,
        pools: Pools,
        bucket: Bucket,
        packing: Packing,
        sample: list[Array],
        options: Options,
    ) -> None:
        """The sample has the packing's shapes."""
        self._maps = options.staging == "mapped"
        self._engine, self._pools, self._bucket, self._packing, self._sample = engine, pools, bucket, packing, sample
        self._device = pools.device.device
        self._want = Want(names := engine.traits.output_names, names, ())
        self._nbytes = 0
        self.expected: Results = {}

    def steps(self, spares: Spares, *, captures: bool, is_first: bool) -> Generator[bool | None, None, Lane]:
        """The first of a session is also compared with the engine's plain result."""
        plain = self._run_plain() if is_first else None
        yield None
        lane = self._new_lane(spares.take())
        try:
            yield None
            with self._measuring():
                self.expected = self._run_eagerly(lane)
            if plain is not None:
                _check(self.expected, plain, OTHER_KERNELS, "a second instance of the engine")
            if captures:
                yield from self._capture(lane)
            if captures and self._maps:
                yield from self._map(lane)
        except BaseException:
            lane.retire()
            raise
        lane.nbytes = max(self._nbytes, sum(buffer.block.size for buffer in lane.buffers))
        lane.nbytes += lane.mapped.block.block.size if lane.mapped else 0
        return lane

    def _new_lane(self, spare: Spare | None) -> Lane:
        with self._measuring():
            lane = Lane(spare.instance if spare else self._engine.instance(self._device.stream()))
        lane.instance_bytes = self._nbytes = spare.nbytes if spare else self._nbytes
        return lane

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """An engine does not say what it allocates, so this is the device's count, with whatever others add to it."""
        before = self._device.driver.memory()[0]
        yield
        self._pools.device.trim(wait=True)
        self._nbytes += max(0, self._device.driver.memory()[0] - before)

    def _run_plain(self) -> Results:
        names = [spec.name for spec in self._engine.traits.inputs if spec.required]
        run = opaque.rehearse if (opaque := self._engine.traits.opaque) else self._engine.run
        outputs = run(dict(zip(names, self._sample, strict=True)), self._want.names)
        return dict(zip(self._want.names, outputs, strict=True))

    def _run_eagerly(self, lane: Lane) -> Results:
        traits = self._engine.traits
        flight = routes.eager(lane, self._packing, {}, self._sample, (), self._want, None, False, self._pools, traits)
        assert flight is not None
        return flight.finish()

    def _capture(self, lane: Lane) -> Generator[bool | None, None, None]:
        assert lane.instance is not None
        stream, bucket = lane.stream, self._bucket
        layout = Layout([a.shape for a in self.expected.values()], [a.dtype for a in self.expected.values()])
        bucket.packing, bucket.outputs = self._packing, dict(zip(self.expected, layout.places, strict=True))
        lane.last = None
        with self._measuring():
            lane.buffers = [self._pools.device.take(size, stream) for size in (self._packing.size, layout.size)]
            lane.inputs, lane.outputs = (buffer.address for buffer in lane.buffers)
            read, written = (Span(buffer.address, buffer.block.size) for buffer in lane.buffers)
            lane.reads, lane.writes = [read], [written, lane.working_memory]
            outputs = {
                n: Tensor(self._device, lane.buffers[1], p.shape, p.dtype, p.offset) for n, p in bucket.outputs.items()
            }
            inputs = routes.engine_inputs(self._engine.traits, self._packing.tensors(lane.buffers[0], stream))
            lane.binding = run = lane.instance.bind(inputs, outputs)
            other_values = [np.require(variant(array), None, "C") for array in self._sample]
            self._packing.load(other_values, (), False, lane.inputs, Batch(stream), self._pools)
            bucket.launch_seconds = warm(lane)
        yield CAPTURE
        yield from record(lane, lane.instance, run)
        yield None
        with self._measuring():
            poisoned = list(map(poison, self.expected.values()))
            packing = Packing([a.shape for a in poisoned], [a.dtype for a in poisoned], [Fill()] * len(poisoned))
            packing.load(poisoned, (), False, lane.outputs, Batch(stream), self._pools)
            self._check_replay(lane)
        if not bucket.lanes:
            bucket.device_seconds = self._time_replay(lane)

    def replay(self, lane: Lane, values: list[Array]) -> Results:
        plan = Plan(tuple(array.shape for array in values), 0, self._bucket)
        flight = routes.replay(lane, plan, values, (), self._want, None, False, self._pools)
        assert flight is not None
        return flight.finish()

    def _check_replay(self, lane: Lane) -> None:
        slack = OTHER_KERNELS if self._engine.traits.compiles else 1
        _check(self.replay(lane, self._sample), self.expected, slack, "its graph")

    def _map(self, lane: Lane) -> Generator[bool | None, None, None]:
        """The shape is the same, so the instance's first graph stays valid. If this one fails, the lane copies."""
        assert lane.instance is not None
        lane.mapped = mapped = Mapped(
            self._packing, self._bucket.outputs, self._pools, lane.stream, lane.working_memory
        )

        def run() -> None:
            lane.last = None
            mapped.load(self._sample)
            mapped.launch(lane.stream)
            mapped.depart(Plan((), 0, self._bucket).readout(self._want), Batch(lane.stream), self._pools).finish()

        try:
            tensors, outputs = mapped.tensors()
            mapped.binding = lane.instance.bind(routes.engine_inputs(self._engine.traits, tensors), outputs)
            run()
            # A driver takes a copy from pinned memory for a constant table. The check must see an input frozen so.
            mapped.load(list(map(poison, self._sample)))
            yield CAPTURE
            yield from record(mapped, lane.instance, run)
            yield None
            for name, view in mapped.outputs.items():
                view[...] = poison(self.expected[name])
            assert mapped.is_free()  # or the check would take the other graph
            with self._measuring():
                self._check_replay(lane)
        except CaptureInterruptedError:
            raise
        except (CaptureError, EngineError) as error:
            lane.unmap()
            log.warning('staging="mapped" does not suit this model, so its requests are copied: %s', str(error))

    def _time_replay(self, lane: Lane) -> float:
        driver, stream = self._device.driver, lane.stream.handle
        start, end = driver.create_event(timed=True), driver.create_event(timed=True)
        try:
            lane.last = None
            driver.record(start, stream)
            lane.launch(lane.stream)
            driver.record(end, stream)
            lane.last = lane.stream.record()
            lane.last.synchronize()
            return driver.elapsed(start, end)
        finally:
            driver.destroy_event(start)
            driver.destroy_event(end)


def warm(compute: Compute) -> float:
    """Run until the engine has chosen its kernels and grown its arena. Returns the seconds of the last launch."""
    for _ in range(_WARM_RUNS):
        started = perf_counter()
        compute.launch(compute.stream)
        seconds = perf_counter() - started
        compute.stream.synchronize()
    return seconds


def record(compute: Compute, instance: Instance, rerun: Callable[[], None]) -> Iterator[None]:
    """Give it its graph. Only a failure yields, to let the held caller go."""
    assert compute.binding is not None
    try:
        compute.graph = instance.capture(compute.binding)
    except HeadraceError as error:
        yield None
        with suppress(HeadraceError):
            rerun()  # the engine's next run on this thread reports the failure once more
        if isinstance(error, EngineError):  # the same call has just worked outside a capture
            raise CaptureError(f"the engine refused a capture: {error}") from error
        raise


def _check(actual: Results, expected: Results, slack: float, what: str) -> None:
    for name, array in expected.items():
        if not agree(actual[name], array, slack):
            raise CaptureError(f"{what} gave another result for {name!r}")
