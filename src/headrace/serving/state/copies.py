"""The copies between states' blocks and an engine's inputs and outputs, as one table for each direction."""

from collections.abc import Callable, Sequence

import numpy as np

from headrace.device.batch import Batch
from headrace.device.memory import Memory
from headrace.runtime.state.forms import SOURCE, TARGET, Change, Form, Places, Table, between, joined, replaces_any
from headrace.runtime.state.stack import Stack
from headrace.serving.state.store import Held, Home
from headrace.shapes.specs import Array


def follow(homes: Sequence[Home], batch: Batch) -> list[Memory]:
    """Order the batch after the earlier work on these states, and return their blocks, marked as used by it."""
    blocks: list[Memory] = [home.block for home in homes]
    stream = batch.stream
    if not all(event and event.finished for event in {event for block in blocks for event in block.uses.values()}):
        for on, event in {use for block in blocks for use in block.uses.items()}:
            if on is not None and on is not stream and not (event and event.done()):
                batch.wait(event or on.record())
    for block in blocks:
        block.uses[stream] = None
    return blocks


def loading(
    held: Held, stack: Stack | None, targets: Places, address: int, since: tuple[Change, ...] | None = None
) -> Table:
    if stack is None:
        return between(held.forms[0].loads(targets, since), address, held.homes[0].block.address)
    forms, blocks = stack.filled(held.forms), stack.filled([home.block.address for home in held.homes])
    tables = {form: form.loads(targets) for form in set(forms)}
    return joined(tables, forms, SOURCE, blocks, stack.starts(targets, address))


def storing(
    held: Held,
    stack: Stack | None,
    changes: tuple[Change, ...],
    sources: Places,
    addresses: Array | int,
    new_home: Callable[[Form, Home], Home],
    anew: bool = False,
) -> tuple[Held, Table, list[Home]]:
    """The states after the changes, the copies that make them so, and the new homes among theirs.

    `addresses` has that of the sources' block, or one for each value.
    """
    forms, homes = held.forms, list(held.homes)
    if stack is None or not replaces_any(changes):
        moves = {form: form.move(changes, sources, anew) for form in set(forms)}
    else:
        moves = {form: form.move(stack.changes(changes, forms.index(form)), sources, anew) for form in set(forms)}
    kept, moved = [], []
    for index, old in enumerate(() if all(move.is_in_place for move in moves.values()) else held.homes):
        if not (move := moves[forms[index]]).is_in_place:
            homes[index] = home = new_home(move.form, old)
            kept.append(between(move.kept, home.block.address, old.block.address))
            moved.append(home)
    blocks = [home.block.address for home in homes]
    if stack is None and isinstance(addresses, int):
        table = between(moves[forms[0]].stores, blocks[0], addresses)
    else:
        starts = stack.starts(sources, addresses) if stack else np.atleast_2d(addresses)
        table = joined({form: move.stores for form, move in moves.items()}, forms, TARGET, blocks, starts)
    return Held([moves[form].form for form in forms], homes), np.concatenate([table, *kept]) if kept else table, moved
