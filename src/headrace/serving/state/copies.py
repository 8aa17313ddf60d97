"""The copies between states' blocks and an engine's inputs and outputs, as one table for each direction."""

from collections.abc import Callable, Sequence

import numpy as np

from headrace.device.batch import Batch
from headrace.device.memory import Memory
from headrace.runtime.state.forms import SOURCE, TARGET, Change, Places, Table, between, joined
from headrace.runtime.state.stack import Stack
from headrace.serving.state.store import Held, Home
from headrace.shapes.specs import Array


def follow(helds: Sequence[Held], batch: Batch) -> list[Memory]:
    """Order the batch after the earlier work on these states, and return their blocks, marked as used by it."""
    blocks: list[Memory] = [home.block for _, home in helds]
    stream = batch.stream
    for on, event in {use for block in blocks for use in block.uses.items()}:
        if on is not None and on is not stream and not (event and event.done()):
            batch.wait(event or on.record())
    for block in blocks:
        block.uses[stream] = None
    return blocks


def loading(
    helds: Sequence[Held], stack: Stack | None, targets: Places, address: int, since: tuple[Change, ...] | None = None
) -> Table:
    if stack is None:
        form, home = helds[0]
        return between(form.loads(targets, since), address, home.block.address)
    forms, homes = zip(*helds, *[helds[-1]] * (stack.count - len(helds)), strict=True)
    tables = {form: form.loads(targets) for form in set(forms)}
    blocks = [home.block.address for home in homes]
    return joined([*map(tables.__getitem__, forms)], SOURCE, blocks, stack.starts(targets, address))


def storing(
    helds: Sequence[Held],
    stack: Stack | None,
    changes: tuple[Change, ...],
    sources: Places,
    addresses: Array | int,
    new_home: Callable[[int, Home], Home],
    anew: bool = False,
) -> tuple[list[Held], Table, list[Held]]:
    """The states after the changes, the copies that make them so, and those among them that have a new block.

    `addresses` has that of the sources' block, or one for each value.
    """
    changes = stack.changes(changes) if stack else changes
    moves = {form: form.move(changes, sources, anew) for form in {form for form, _ in helds}}
    after, stores, kept, moved = [], [], [], []
    for form, home in helds:
        form, is_in_place, stored, from_old = moves[form]
        if not is_in_place:
            old, home = home, new_home(form.size, home)
            kept.append(between(from_old, home.block.address, old.block.address))
            moved.append((form, home))
        after.append((form, home))
        stores.append(stored)
    if stack is None and isinstance(addresses, int):
        table = between(stores[0], after[0][1].block.address, addresses)
    else:
        starts = stack.starts(sources, addresses) if stack else np.atleast_2d(addresses)
        table = joined(stores, TARGET, [home.block.address for _, home in after], starts)
    return after, np.concatenate([table, *kept]) if kept else table, moved
