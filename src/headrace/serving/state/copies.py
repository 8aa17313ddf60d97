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
    if not all(event and event.finished for event in {event for block in blocks for event in block.uses.values()}):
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
    helds = stack.filled(helds)
    forms, blocks = [form for form, _ in helds], [home.block.address for _, home in helds]
    tables = {form: form.loads(targets) for form in set(forms)}
    return joined(tables, forms, SOURCE, blocks, stack.starts(targets, address))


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
    forms = [form for form, _ in helds]
    steps = dict(zip(forms, range(len(forms)), strict=True))
    moves = {
        form: form.move(stack.changes(changes, at) if stack else changes, sources, anew) for form, at in steps.items()
    }
    after, kept, moved = [(moves[form].form, home) for form, home in helds], [], []
    for index, (form, old) in enumerate(() if all(move.is_in_place for move in moves.values()) else helds):
        if not (move := moves[form]).is_in_place:
            after[index] = move.form, (home := new_home(move.form.size, old))
            kept.append(between(move.kept, home.block.address, old.block.address))
            moved.append(after[index])
    blocks = [home.block.address for _, home in after]
    if stack is None and isinstance(addresses, int):
        table = between(moves[forms[0]].stores, blocks[0], addresses)
    else:
        starts = stack.starts(sources, addresses) if stack else np.atleast_2d(addresses)
        table = joined({form: move.stores for form, move in moves.items()}, forms, TARGET, blocks, starts)
    return after, np.concatenate([table, *kept]) if kept else table, moved
