"""The two ways to run a request on a lane. Each returns None if the lane was retired meanwhile."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.check.observer import Work
from headrace.check.spans import Span
from headrace.check.watch import watch
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.engines.protocol import Traits
from headrace.session.intake import Intake, Want
from headrace.session.lanes import Lane
from headrace.session.packing import Packing
from headrace.session.plan import Cuts, Plan, cut
from headrace.session.readout import Flight, Readout
from headrace.session.stopwatch import Mark
from headrace.shapes.layout import Place


def replay(
    lane: Lane,
    plan: Plan,
    values: list[Any],
    on_device: Sequence[int],
    want: Want,
    given: Stream | None,
    waits: bool,
    pools: Pools,
    mark: Mark | None = None,
) -> Flight | None:
    """The graph holds only the compute, so it runs on whichever stream the request is on."""
    stream, packing = given or lane.stream, plan.bucket.packing
    # Waiting for the device inside the lock saves a release of the GIL, but would hold up others who want the lane.
    is_idle = (last := lane.last) is not None and last.finished and not lane.lock.locked()
    blocks = is_idle and waits and (given is None or bool(want.host))
    with lane.lock:
        if lane.instance is None or packing is None:
            return None
        readout, mapped = plan.readouts.get(want) or plan.readout(want), lane.mapped
        if mapped is not None and (on_device or given or want.device or not mapped.is_free()):
            mapped = None
        compute, before = mapped or lane, (lane.on, lane.last)
        batch = Batch(stream) if mark else compute.batch(stream)
        try:
            lane.move_to(stream, batch)
            if mark:
                mark(stream)
            if mapped:
                mapped.load(values, batch)
            else:
                held = packing.load(values, on_device, waits, lane.inputs, batch, pools)
            if mark:
                mark(stream)
            compute.add_to(batch)
            if mark:
                mark(stream)
            if mapped:
                if mark:
                    mark(stream)
                flight = mapped.depart(readout, batch, pools, blocks)
            else:
                flight = readout.start(lane.outputs, held, batch, pools, blocks)
                if mark:
                    mark(stream)
        except BaseException:
            if batch.is_behind():  # the next request must still follow the one before this
                lane.on, lane.last = before
            raise
        lane.last = flight.done
    return flight


def eager(
    lane: Lane,
    packing: Packing,
    cuts: Cuts,
    values: list[Any],
    on_device: Sequence[int],
    want: Want,
    given: Stream | None,
    waits: bool,
    pools: Pools,
    traits: Traits,
    mark: Mark | None = None,
) -> Flight | None:
    batch = Batch(stream := lane.stream)
    with lane.lock:
        if (instance := lane.instance) is None:
            return None
        lane.last = None
        if given is not None:
            stream.wait(given.record())
        block = pools.device.take(packing.size, stream)
        if mark:
            mark(stream)
        held = [block, *packing.load(values, on_device, waits, block.address, batch, pools)]
        if mark:
            mark(stream)
        inputs = engine_inputs(traits, packing.tensors(block, stream))
        for index, name in enumerate(inputs if traits.host_inputs else ()):
            if name in traits.host_inputs:
                inputs[name] = packing.padded(index, on_host(values[index]))
        if watch.observers:
            work = Work("engine run", [Span(block.address, packing.size)], [lane.working_memory])
            with declare.on_stream(stream, work):
                results = instance.run(inputs, want.names)
                work.made = declare.spans(results)
        else:
            results = instance.run(inputs, want.names)
        if mark:
            mark(stream)
        places = {}
        for name, result in zip(want.names, results, strict=True):
            result.memory.uses[stream] = None
            held.append(result.memory)
            places[name] = Place(result.address, result.shape, result.dtype)
        flight = Readout(cut(places, cuts), want, one_block=False).start(0, held, batch, pools)
        if mark:
            mark(stream)
        lane.last = flight.done
    if given is not None:
        given.wait(flight.done)
    return flight


def engine_inputs(traits: Traits, tensors: list[Tensor]) -> dict[str, Any]:
    return dict(zip([spec.name for spec in traits.inputs if spec.required], tensors, strict=True))


def on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def host_feed(intake: Intake, feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: on_host(value) for name, value in intake.convert(feed, None)[0].items()}


def snapshot(values: list[Any]) -> list[Any]:
    """The caller may overwrite its arrays as soon as we return. A tensor is read later, once."""
    return [value if isinstance(value, Tensor) else value.copy() for value in values]
