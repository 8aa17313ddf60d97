"""Random programs with injected faults, each on a seeded schedule, against plain ONNX Runtime.

To repeat one: `python -m tests.stateful.test_schedules SEED`. Threads of the library's own still interleave freely.
"""

import gc
import sys
from collections import Counter
from contextlib import nullcontext

import pytest

import headrace as hr
from tests.stateful.world import World

SEEDS, PARTS, STEPS = 1000, 8, 18


def play(seed):
    try:
        with hr.check() if seed % 5 == 0 else nullcontext():  # it finds races that went well, but takes twice as long
            world = World(seed)
            for _ in range(STEPS):
                world.step()
            world.end()
        for device in world.devices:
            device.trim()
            if device.driver.blocks:
                gc.collect()  # an error holds its request in a cycle
                device.trim()
            assert not device.driver.blocks, "memory was not given back"
    except BaseException as error:
        error.add_note(f"The seed is {seed}.")
        raise
    return {name: getattr(world, name) for name in ("faults", "excused", "checked", "replays", "merged")}


@pytest.mark.parametrize("part", range(PARTS))
def test_every_result_is_the_engines_own_whatever_the_order_and_the_faults(part):
    totals = Counter()
    for seed in range(part, SEEDS, PARTS):
        totals.update(play(seed))
    assert totals.pop("merged") and len(+totals) == 4 and min(totals.values()) > SEEDS / PARTS / 4, totals


if __name__ == "__main__":
    print(play(int(sys.argv[1])))
