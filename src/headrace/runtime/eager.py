"""A program with no graph: the same staging, around a call of the engine."""

from collections.abc import Sequence
from typing import Any

from headrace.backends.protocol import Instance
from headrace.check.observer import Work
from headrace.check.spans import Span, private_span
from headrace.check.watch import watch
from headrace.device import declare
from headrace.device.batch import Batch
from headrace.device.pool import Pools
from headrace.runtime.lane import Lane
from headrace.runtime.outputs import OnDevice, Readout
from headrace.runtime.placement import Placement, cut
from headrace.runtime.program import Mark, Program
from headrace.runtime.request import Request, on_host
from headrace.shapes.layout import Place


class EagerProgram(Program):
    """It has a lane to itself: the engine works only on its own stream, and a call can take seconds to plan.

    Only the graphs of a model that keeps a cache join it there, since all its requests must follow each other.
    """

    def __init__(self, instance: Instance, names: Sequence[str]) -> None:
        """`names` are those of the instance's inputs, in the order of a packing."""
        super().__init__(Lane(instance.stream), instance, private_span())
        self._names = names

    def run(self, request: Request, placement: Placement, pools: Pools, mark: Mark | None = None) -> OnDevice | None:
        lane, packing, want, caller_stream = self.lane, placement.packing, request.want, request.caller_stream
        batch, values = Batch(stream := lane.stream), request.values + placement.sizes
        with lane.lock:
            if (instance := self.instance) is None:
                return None
            lane.move_to(stream, batch)
            if caller_stream is not None:
                stream.wait(caller_stream.record())
            block = pools.device.take(packing.size, stream)
            if mark:
                mark(stream)
            held = [block, *packing.load(values, request.on_device, request.blocks, block.address, batch, pools)]
            if mark:
                mark(stream)
            inputs: dict[str, Any] = dict(zip(self._names, packing.tensors(block, stream), strict=True))
            for index, name in enumerate(self._names if instance.host_inputs else ()):
                if name in instance.host_inputs:
                    inputs[name] = packing.padded(index, on_host(values[index]))
            if watch.observers:
                work = Work("engine run", [Span(block.address, packing.size)], [self.working_memory])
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
            pending = Readout(cut(places, placement.cuts), want, one_block=False).start(0, held, batch, pools)
            if mark:
                mark(stream)
            lane.last = pending.done
        if caller_stream is not None:
            caller_stream.wait(pending.done)
        return pending
