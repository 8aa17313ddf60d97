"""States in device memory, and the way to run a step that works on every route: tensors in, and tensors out."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from headrace.device.batch import Batch
from headrace.device.memory import Memory
from headrace.device.native_batch import load_copy_kernel, open_batch
from headrace.device.pool import size_class
from headrace.device.stream import Event, Stream
from headrace.device.tensor import Tensor
from headrace.runtime.pending import Results
from headrace.runtime.request import Want
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.forms import Form, Places
from headrace.runtime.state.stack import Stack
from headrace.serving.router import Router
from headrace.serving.state.copies import follow, loading, storing
from headrace.serving.state.replays import Replays
from headrace.serving.state.store import Account, Fed, Held, Home, Stepping
from headrace.shapes.layout import Layout, Place
from headrace.shapes.specs import Array, DType, Shape


@lru_cache(256)
def _packed(shapes: tuple[Shape, ...], dtypes: tuple[DType, ...]) -> tuple[Places, int]:
    layout = Layout(shapes, dtypes)
    return Places(layout.places), layout.size


@lru_cache(256)
def _apart(shapes: tuple[Shape, ...], dtypes: tuple[DType, ...]) -> Places:
    return Places([Place(0, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)])


class DeviceStore:
    """Each state has a block of the session's pool, whose uses put the work on it in order."""

    def __init__(self, router: Router, account: Account) -> None:
        self._router, self._account, self._pools = router, account, router.pools
        self._stream = router.device.stream()
        self._replays = Replays(router, self._home, self._arrays)
        load_copy_kernel(self._stream)

    def _home(self, form: Form, old: Home | None = None) -> Home:
        home = Home(self._account, form, size_class(form.size), old)
        home.block = self._pools.device.take(form.size)
        return home

    def _submit(self, batch: Batch, used: Sequence[Memory]) -> Event:
        done = batch.submit()
        for memory in used:
            memory.uses[batch.stream] = done
        return done

    def zeros(self, carry: Carry, shapes: tuple[Shape, ...]) -> Home:
        home = self._home(form := carry.forms.of(shapes))
        if form.nbytes:
            home.block.uses[self._stream] = None
            (batch := open_batch(self._stream)).fill(home.block.address, b"\0", form.size)
            self._submit(batch, [home.block])
        return home

    def replaced(self, home: Home, values: Sequence[Any], stream: Stream | None) -> Home:
        upload = self._router.device.upload
        tensors = [upload(value, stream) if isinstance(value, np.ndarray) else value for value in values]
        changes = tuple(None if value is None else value.shape for value in values)
        return self._store(Held.now([home]), None, changes, tensors, stream, anew=True).homes[0]

    def read(self, home: Home) -> list[Array]:
        return self._arrays(Held.now([home]), None)

    def _arrays(self, held: Held, stack: Stack | None) -> list[Array]:
        return [tensor.numpy() for tensor in self._tensors(held, stack, None)]

    def _tensors(self, held: Held, stack: Stack | None, stream: Stream | None) -> list[Tensor]:
        form, batch = held.forms[0], open_batch(stream or self._stream)
        targets, size = _packed(stack.shapes if stack else form.shapes, form.forms.dtypes)
        block = self._pools.device.take(size, batch.stream)
        used = [block, *follow(held.homes, batch)]
        if stack and stack.is_ragged:
            batch.fill(block.address, b"\0", size)
        used += batch.copy_table(loading(held, stack, targets, block.address), self._pools.pinned)
        done, device = self._submit(batch, used), self._router.device
        return [Tensor(device, block, place.shape, place.dtype, place.offset, done) for place in targets.places]

    def _store(
        self,
        held: Held,
        stack: Stack | None,
        changes: tuple[Any, ...],
        tensors: Sequence[Tensor | None],
        stream: Stream | None,
        anew: bool = False,
    ) -> Held:
        batch = open_batch(stream or self._stream)
        sources = _apart(tuple(tensor.shape if tensor else () for tensor in tensors), held.forms[0].forms.dtypes)
        addresses = np.array([tensor.address if tensor else 0 for tensor in tensors])
        after, table, moved = storing(held, stack, changes, sources, addresses, self._home, anew)
        used = follow(held.homes + moved, batch)
        for tensor in filter(None, tensors):
            batch.wait(tensor.ready)
            tensor.memory.uses[batch.stream] = None
            used.append(tensor.memory)
        self._submit(batch, used + batch.copy_table(table, self._pools.pinned))
        return after

    def start(
        self,
        carry: Carry,
        held: Held,
        stack: Stack | None,
        fed: Fed,
        want: Want,
        stream: Stream | None,
        blocks: bool,
    ) -> Stepping:
        if (replay := self._replays.start(carry, held, stack, fed, want, stream, blocks)) is not None:
            return replay
        updates, written, inputs = (
            carry.updates(fed.values),
            carry.written(fed.values),
            self._tensors(held, stack, stream),
        )
        more = tuple(name for name in dict.fromkeys(written.values()) if name not in want.device)
        host = tuple(name for name in want.host if name not in more)

        def keep(results: Results) -> Held:
            outputs = [results[written[index]] if index in written else None for index in range(len(inputs))]
            shapes = [tensor.shape for tensor in inputs], [tensor and tensor.shape for tensor in outputs]
            after = self._store(held, stack, carry.forms.changes(updates, *shapes), outputs, stream)
            for name in more:
                if name in want.host:
                    results[name] = results[name].numpy()
                else:
                    del results[name]
            return after

        wanted = Want(tuple(dict.fromkeys(want.names + more)), host, want.device + more)
        return Stepping(self._router.start(fed.feed(carry, inputs), wanted, stream, blocks), keep)

    def close(self) -> None:
        self._replays.forget()
