"""A step whose bucket has a graph: states are copied straight into the lane's arena, and what is new straight back.

The arena keeps its inputs after a replay. So if nothing else has used the lane since a state's last step, only what
that step changed is copied in.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from headrace.buckets.plan import Plan
from headrace.buckets.scheduler import CROWDED
from headrace.device.batch import Batch
from headrace.device.memory import Memory
from headrace.device.pool import Pools
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import InputError
from headrace.runtime.outputs import OnDevice
from headrace.runtime.placement import Placement, cut
from headrace.runtime.program import GraphProgram, Replay
from headrace.runtime.request import Request, Want
from headrace.runtime.route import Route
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.forms import Change, Form, Places, Table, replaces_any
from headrace.runtime.state.stack import Stack
from headrace.serving.router import Router
from headrace.serving.state.copies import follow, loading, storing
from headrace.serving.state.store import Fed, Held, Home, Stepping
from headrace.shapes.flow import Update
from headrace.shapes.layout import Place, shape_key
from headrace.shapes.specs import Array, Shape

_MOST_BINDINGS, _MOST_PLACES = 4096, 256


class _Unread:
    """A carried value as planning sees it. A build that wants it for a sample gets a copy, and so advances nothing."""

    __slots__ = ("_index", "_read", "shape")

    def __init__(self, shape: Shape, index: int, read: Callable[[], list[Array]]) -> None:
        self.shape, self._index, self._read = shape, index, read

    def copy(self) -> Array:
        return self._read()[self._index]


class _Reading:
    """Downloads the carried values when one is first asked for."""

    __slots__ = ("_arrays", "_read")

    def __init__(self, read: Callable[[], list[Array]]) -> None:
        self._read = read
        self._arrays: list[Array] = []

    def __call__(self) -> list[Array]:
        self._arrays = self._arrays or self._read()
        return self._arrays


class _Binding(NamedTuple):
    """Where a plan's graph has the carried inputs and outputs, and what a step changes."""

    targets: Places
    sources: Places
    changes: tuple[Change, ...]


class _StepReplay(Replay):
    """A program's replay, with one table of copies before its steps and one after them."""

    def __init__(
        self, replay: Replay, carry: Carry, homes: list[Home], loads: Table, stores: Table, clears: bool
    ) -> None:
        super().__init__(replay.lanes, replay.inputs, replay.steps, replay.outputs)
        self._carry, self._homes, self._loads, self._stores, self._clears = carry, homes, loads, stores, clears

    def _load(
        self, values: list[Any], request: Request, placement: Placement, batch: Batch, pools: Pools
    ) -> list[Memory]:
        used = follow(self._homes, batch)
        if self._clears:
            batch.fill(self.inputs, b"\0", placement.packing.size)
        used += batch.copy_table(self._loads, pools.pinned)
        return used + placement.packing.load_around(values, self._carry.positions, self.inputs, batch, pools)

    def _unload(
        self, request: Request, placement: Placement, held: list[Memory], batch: Batch, pools: Pools, waits: bool
    ) -> OnDevice:
        held += batch.copy_table(self._stores, pools.pinned)
        return super()._unload(request, placement, held, batch, pools, waits)


class Replays:
    """Takes the steps that it can in a router's place, on that router's programs."""

    def __init__(
        self,
        router: Router,
        new_home: Callable[[Form, Home], Home],
        read: Callable[[Held, Stack | None], list[Array]],
    ) -> None:
        self._router, self._new_home, self._read = router, new_home, read
        self._places: dict[tuple[Place, ...], Places] = {}
        self.forget()

    def forget(self) -> None:
        self._epoch = self._router.table.epoch
        self._bindings: dict[object, _Binding | None] = {}

    def start(
        self,
        carry: Carry,
        held: Held,
        stack: Stack | None,
        fed: Fed,
        want: Want,
        stream: Stream | None,
        blocks: bool,
    ) -> Stepping | None:
        """None, with nothing queued, leaves the step to the router."""
        if (bound := self._bound(carry, held, stack, fed)) is None:
            return None
        router, (plan, binding, values) = self._router, bound
        compiled, placement = plan.compiled, plan.placement
        assert compiled is not None and placement is not None
        if not isinstance(program := compiled.pick(stream), GraphProgram):
            return None
        lane, replay, form, home = program.lane, program.replay, held.forms[0], held.homes[0]
        after, stores, moved = storing(held, stack, binding.changes, binding.sources, replay.outputs, self._new_home)
        loads = loading(held, stack, binding.targets, replay.inputs) if stack else None
        is_idle = (last := lane.last) is not None and last.finished and not lane.lock.locked()
        waits, looks_ahead = stream is None or bool(want.host), stack is None and after.forms[0].is_new
        spins = waits and blocks and is_idle and not looks_ahead
        with lane.lock:
            if program.instance is None:
                return None
            if loads is None:
                is_loaded = home.loaded is not None and home.loaded[:3] == (lane.last, program, form)
                loads = loading(held, None, binding.targets, replay.inputs, home.loaded[3] if is_loaded else None)
            step = _StepReplay(replay, carry, held.homes + moved, loads, stores, bool(stack and stack.is_ragged))
            request = Request(values, want, (), stream, blocks)
            pending = step.queue(request, placement, router.pools, None, stream or lane.stream, spins)
        if stack is None:
            after.homes[0].loaded = pending.done, program, after.forms[0], binding.changes
        pending.waits = waits
        router.requests += 1
        router.note(plan, Route.REPLAY, values)
        if compiled.crowding >= CROWDED:
            router.scheduler.widen(plan.bucket, compiled, values)
        if looks_ahead:
            self._look_ahead(carry, form, after, fed, want, binding.changes)
        elif stack is not None and not replaces_any(binding.changes):
            for form in set(after.forms):  # likewise, for the next launch of these states
                form.loads(binding.targets)
                form.move(binding.changes, binding.sources, False)
        return Stepping(pending, lambda _: after)

    def _look_ahead(
        self, carry: Carry, before: Form, held: Held, fed: Fed, want: Want, changes: tuple[Change, ...]
    ) -> None:
        """While the device works, plan a next step like this one. A new length can cost the host as long as a step."""
        form = held.forms[0]
        sizes = zip(chain(*before.shapes), chain(*form.shapes), strict=False)
        past, total = next(((old, new) for old, new in sizes if old != new), (0, 0))
        if not 0 < past < total or fed.key is None:
            return
        values = [
            np.ones((*value.shape[:-1], 2 * total - past), value.dtype) if value.shape[1:][-1:] == (total,) else value
            for value in fed.values
        ]
        with suppress(InputError):  # the guess may be a shape that the model does not take
            fed = Fed(shape_key(value.shape for value in values), values, {})
            if (bound := self._bound(carry, held, None, fed)) is not None:
                plan, binding, _ = bound
                form.loads(binding.targets, changes)
                form.move(binding.changes, binding.sources, False)
                assert plan.placement is not None
                plan.placement[want]

    def _bound(
        self, carry: Carry, held: Held, stack: Stack | None, fed: Fed
    ) -> tuple[Plan, _Binding, list[Any]] | None:
        """For a step that can replay: its plan, its binding, and its inputs in the model's order."""
        router, table = self._router, self._router.table
        if type(router) is not Router or table.limits.obstacle or fed.optional or carry.order is None:
            return None
        shapes, read = stack.shapes if stack else held.forms[0].shapes, _Reading(partial(self._read, held, stack))
        given = fed.values + [_Unread(shape, index, read) for index, shape in enumerate(shapes)]
        values = [given[index] for index in carry.order]
        if any(isinstance(values[index], Tensor | _Unread) for index in table.guards.seen):
            return None
        plan = router.plan_for(values, fed.key and (fed.key, shapes, carry))
        if plan.routes[False] is not Route.REPLAY or plan.masks or plan.split:
            return None
        binding = self._binding(plan, carry, carry.updates(fed.values), shapes)
        return binding and (plan, binding, values)

    def _binding(
        self, plan: Plan, carry: Carry, updates: tuple[Update, ...], shapes: tuple[Shape, ...]
    ) -> _Binding | None:
        if self._epoch != self._router.table.epoch or len(self._bindings) >= _MOST_BINDINGS:
            self.forget()
        bindings, key = self._bindings, (plan, carry, updates)
        if key not in bindings:
            bindings[key] = self._bind(plan, carry, updates, shapes)
        return bindings[key]

    def _bind(
        self, plan: Plan, carry: Carry, updates: tuple[Update, ...], shapes: tuple[Shape, ...]
    ) -> _Binding | None:
        """None if a carried input's padding would have to be written."""
        placement = plan.placement
        assert placement is not None
        packing, targets = placement.packing, [placement.packing.places[index] for index in carry.positions]
        if not all(packing.ignores_padding(*pair) for pair in zip(carry.positions, shapes, strict=True)):
            return None
        outputs = cut(placement.places, placement.cuts)
        sources = [outputs[name].place if name else target for name, target in zip(carry.outputs, targets, strict=True)]
        changes = carry.forms.changes(
            updates, shapes, [outputs[name].shape if name else None for name in carry.outputs]
        )
        return _Binding(self._shared(targets), self._shared(sources), changes)

    def _shared(self, places: Sequence[Place]) -> Places:
        """One object for all the plans of a bucket, so that they share the forms' tables."""
        if len(self._places) >= _MOST_PLACES:
            self._places = {}
        return self._places.setdefault(tuple(places), Places(places))
