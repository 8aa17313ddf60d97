"""Running a lane's engine between guard bytes, to see whether it writes outside its buffers."""

from typing import Any

import numpy as np

from headrace.buckets.plan import Plan
from headrace.device.batch import Batch
from headrace.device.device import copy
from headrace.device.scratch import Scratch
from headrace.device.tensor import Tensor
from headrace.serving.router import Router
from headrace.shapes.layout import ALIGNMENT
from headrace.shapes.specs import Array

_GUARD = 16 * ALIGNMENT


def overrun(router: Router, plan: Plan, values: list[Any], scratch: Scratch) -> str | None:
    """The buffer whose guards changed. The plan's bucket is captured and idle, and the values have its shapes."""
    compiled, placement, device = plan.compiled, plan.placement, router.device
    assert compiled is not None and placement is not None
    program, packing = compiled.programs[0], placement.packing
    assert program.instance is not None
    lane, stream = program.lane, program.instance.stream
    names = [*router.intake.names, *(compiled.rewritten.size_inputs if compiled.rewritten else ())]
    pattern = np.random.default_rng(0).integers(256, size=_GUARD, dtype=np.uint8)
    guards: list[tuple[str, Tensor]] = []

    def guarded(what: str, size: int) -> Tensor:
        block = scratch.empty(size + 2 * _GUARD, np.uint8)
        for offset in (0, _GUARD + size):
            guards.append((what, guard := Tensor(device, block.memory, pattern.shape, pattern.dtype, offset)))
            copy(guard, pattern, stream=stream)
        return block

    block = guarded("the inputs", packing.size)
    inputs = [Tensor(device, block.memory, p.shape, p.dtype, _GUARD + p.offset) for p in packing.places]
    outputs = {
        name: Tensor(device, guarded(f"output {name!r}", place.nbytes).memory, place.shape, place.dtype, _GUARD)
        for name, place in compiled.outputs.items()
    }
    with lane.lock:
        lane.move_to(stream, batch := Batch(stream))
        held = packing.load(values + placement.sizes, (), False, block.address + _GUARD, batch, router.pools)
        run = program.instance.bind(dict(zip(names, inputs, strict=True)), outputs)
        run()
        lane.last = stream.record()
    found: list[tuple[str, Array]] = [(what, device.download(guard, stream)) for what, guard in guards]
    del held
    return next((what for what, bytes_now in found if not np.array_equal(bytes_now, pattern)), None)
