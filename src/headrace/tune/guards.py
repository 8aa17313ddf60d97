"""Running a lane's engine between guard bytes, to see whether it writes outside its buffers."""

from typing import Any

import numpy as np

from headrace.device.batch import Batch
from headrace.device.device import copy
from headrace.device.scratch import Scratch
from headrace.device.tensor import Tensor
from headrace.session.lanes import Bucket
from headrace.session.router import Router
from headrace.session.routes import engine_inputs
from headrace.shapes.layout import ALIGNMENT
from headrace.shapes.specs import Array

_GUARD = 16 * ALIGNMENT


def overrun(router: Router, bucket: Bucket, values: list[Any], scratch: Scratch) -> str | None:
    """The buffer whose guards changed. The bucket is captured and idle, and its shape is the only one that is run."""
    lane, packing, device = bucket.lanes[0], bucket.packing, router.device
    assert lane.instance is not None and packing is not None
    pattern = np.random.default_rng(0).integers(256, size=_GUARD, dtype=np.uint8)
    guards: list[tuple[str, Tensor]] = []

    def guarded(what: str, size: int) -> Tensor:
        block = scratch.empty(size + 2 * _GUARD, np.uint8)
        for offset in (0, _GUARD + size):
            guards.append((what, guard := Tensor(device, block.memory, pattern.shape, pattern.dtype, offset)))
            copy(guard, pattern, stream=lane.stream)
        return block

    block = guarded("the inputs", packing.size)
    inputs = [Tensor(device, block.memory, p.shape, p.dtype, _GUARD + p.offset) for p in packing.places]
    outputs = {
        name: Tensor(device, guarded(f"output {name!r}", place.nbytes).memory, place.shape, place.dtype, _GUARD)
        for name, place in bucket.outputs.items()
    }
    with lane.lock:
        lane.move_to(lane.stream)
        held = packing.load(values, (), False, block.address + _GUARD, Batch(lane.stream), router.pools)
        run = lane.instance.bind(engine_inputs(router.traits, inputs), outputs)
        run()
        lane.last = lane.stream.record()
    found: list[tuple[str, Array]] = [(what, device.download(guard, lane.stream)) for what, guard in guards]
    del held
    return next((what for what, bytes_now in found if not np.array_equal(bytes_now, pattern)), None)
