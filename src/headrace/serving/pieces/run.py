"""One request's way through the pieces. All its work on the device is on one stream."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np

from headrace.device.device import Device, copy
from headrace.device.stream import Event, Stream
from headrace.device.tensor import Tensor
from headrace.errors import EngineError
from headrace.models.onnx.cut import Block, Branch, Kind, Loop, Piece
from headrace.runtime.outputs import OnDevice
from headrace.runtime.pending import Results
from headrace.runtime.request import Request, Want
from headrace.runtime.route import Route
from headrace.serving.pieces.demand import Demand
from headrace.serving.pieces.members import Member, Members, Unfit
from headrace.serving.pieces.shares import SharedBudget
from headrace.serving.router import Router

_LARGEST_FOR_THE_HOST = 4 << 20
"""An eager piece with larger inputs stays on the device, whichever is quicker at the work itself."""
_LARGEST_RESENT = 64 << 10
Observer = Callable[[Router, Iterable[Any]], None]
"""Is shown the router and the inputs of each captured piece."""


class Value:
    """A value between steps: on the device, on the host, or both."""

    __slots__ = ("array", "tensor")

    def __init__(self, value: Any) -> None:
        self.tensor: Any = value if isinstance(value, Tensor) else None
        self.array: Any = value if self.tensor is None else None

    def nearest(self) -> Any:
        """For a reader on the device."""
        return self.array if self.tensor is None else self.tensor


class Run:
    """The values so far, and what the pieces' routes add up to."""

    def __init__(
        self,
        device: Device,
        members: Members,
        budget: SharedBudget,
        demand: Demand,
        stream: Stream,
        observer: Observer | None = None,
    ) -> None:
        self._device, self._members, self._budget, self._pools = device, members, budget, budget.pools
        self._demand, self._stream, self._observer = demand, stream, observer
        self._values: dict[str, Value] = {}
        self._unawaited: list[Event] = []
        """On the CPU only a piece's own event carries its failure. On a GPU every later call fails too."""
        self.routes: set[Route | None] = set()
        self.is_padded = self.is_fused = False
        self.takes_arrays: dict[Piece, bool] = {}
        """For each eager piece, whether its inputs suited the host."""

    def results(self, main: Block, given: Mapping[str, Any], want: Want) -> Results:
        """The tensors among them can be used in the stream's order."""
        self._values = values = {name: Value(value) for name, value in given.items()}
        taken = set(map(id, given.values()))
        self._block(main)
        results = {}
        for name in want.names:
            value = values[name].nearest() if name in want.device else self._on_host(values[name])
            if name in want.device and (id(value) in taken or not isinstance(value, Tensor)):
                value = self._device.upload(value, self._stream)
            elif id(value) in taken:  # an input, a constant, or another output
                value = value.copy()
            taken.add(id(value))
            results[name] = value
        self._raise_failures()
        return results

    def _raise_failures(self) -> None:
        while self._unawaited:
            self._unawaited.pop(0).synchronize()

    def _on_host(self, value: Value) -> Any:
        if value.array is None:
            self._raise_failures()
            self._pools.traffic.downloads += 1
            self._pools.traffic.host_waits += 1
            value.array = self._device.download(value.tensor, self._stream)
        return value.array

    def _block(self, block: Block) -> list[Value]:
        for step in self._demand.steps[block]:
            if isinstance(step, Piece):
                self._piece(step)
            else:
                outputs = self._branch(step) if isinstance(step, Branch) else self._loop(step)
                self._values.update(zip(step.outputs, outputs, strict=False))
        return [self._values.get(name, _UNWANTED) for name in block.outputs]

    def _number(self, value: Value) -> Any:
        if (array := self._on_host(value)).size != 1:
            raise Unfit("a condition or a loop's limit is not one number")
        return array.item()

    def _branch(self, branch: Branch) -> list[Value]:
        return self._block(branch.blocks[not self._number(self._values[branch.condition])])

    def _loop(self, loop: Loop) -> list[Value]:
        values, (body,), carried = self._values, loop.blocks, [self._values[name] for name in loop.initial]
        limit = None if loop.limit is None else self._number(values[loop.limit])
        holds = loop.condition is None or self._number(values[loop.condition])
        goes_on = Value(np.ones(loop.shapes[1], bool))
        # After a turn this may be the number that the body would cast to its condition.
        condition = Value(np.array(holds))
        self._upload_once(body)
        rows: list[list[Value]] = [[] for _ in body.outputs[1 + len(carried) :]]
        for turn in count() if limit is None else range(limit):
            if not self._number(condition):
                break
            values.update(
                zip(body.inputs, [Value(np.full(loop.shapes[0], turn, np.int64)), goes_on, *carried], strict=True)
            )
            condition, *outputs = self._block(body)
            carried = outputs[: len(carried)]
            for row, output in zip(rows, outputs[len(carried) :], strict=True):
                row.append(output)
        return carried + [self._stack([value.nearest() for value in row]) for row in rows]

    def _upload_once(self, body: Block) -> None:
        """The large arrays that each turn would otherwise send again."""
        for name in {name for piece in body.pieces() if piece.kind is Kind.CAPTURED for name in piece.inputs}:
            value = self._values.get(name, _UNWANTED)
            if value.tensor is None and getattr(value.array, "nbytes", 0) >= _LARGEST_RESENT:
                value.tensor = self._device.upload(value.array, self._stream)

    def _stack(self, parts: Sequence[Any]) -> Value:
        if not parts:
            raise Unfit("a loop that collects a value from each turn had none")
        if any(part.shape != parts[0].shape for part in parts):
            raise EngineError("a value that a Loop collects from each turn changed its shape")
        if not any(isinstance(part, Tensor) for part in parts):
            return Value(np.stack(parts))
        shape, dtype, size = parts[0].shape, parts[0].dtype, parts[0].nbytes
        memory = self._pools.device.take(len(parts) * size, self._stream)
        for index, part in enumerate(parts):
            done = copy(Tensor(self._device, memory, shape, dtype, index * size), part, stream=self._stream)
        return Value(Tensor(self._device, memory, (len(parts), *shape), dtype, ready=done))

    def _piece(self, piece: Piece) -> None:
        inputs = [self._values[name] for name in piece.inputs]
        given, sizes = [value.nearest() for value in inputs], [self._on_host(self._values[n]) for n in piece.sizes]
        member = self._members.get(piece, given, sizes)
        router, want = member.router, self._demand.wants[piece]
        for index in router.table.guards.seen:
            given[index] = self._on_host(inputs[index])
        made = member.made_inputs(given, sizes, self._budget) if sizes or piece.seeds else []
        plan = router.plan_for(given + made)
        if self._prefers_host(member, plan.routes[False], plan.nbytes):
            request = Request([*map(self._on_host, inputs), *made], Want(want.names, want.names, ()))
        else:
            on_device = [index for index, value in enumerate(given) if isinstance(value, Tensor)]
            request = Request(given + made, want, on_device, self._stream, bool(want.host))
        pending = router.start_planned(plan, request)
        if piece.kind is Kind.CAPTURED:
            if self._observer is not None:
                self._observer(router, request.values)
            self.routes.add(pending.route)
            self.is_padded |= plan.is_padded and plan.compiled is not None
            self.is_fused |= plan.is_fused
        if isinstance(pending, OnDevice):
            self._collect(pending, request.want)
        else:
            self._values.update((name, Value(value)) for name, value in pending.finish().items())

    def _prefers_host(self, member: Member, route: Route, nbytes: int) -> bool:
        """From host to host, a piece with no graph can take the quickest way, which may be on the CPU."""
        piece, router = member.piece, member.router
        if piece.kind is Kind.HOST:
            return True
        if route is Route.REPLAY or router.fallback is None:
            if piece.kind is Kind.EAGER:
                self.takes_arrays[piece] = False
            return False
        if piece.kind is Kind.EAGER:
            self.takes_arrays[piece] = nbytes <= _LARGEST_FOR_THE_HOST
            return self.takes_arrays[piece] and self._demand.ends_on_host
        return router.traits.replans  # a new shape would make the device plan for seconds

    def _collect(self, pending: OnDevice, want: Want) -> None:
        self._values.update((name, Value(tensor)) for name, tensor in pending.tensors.items())
        if not want.host:
            if self._device.driver.is_host:
                self._unawaited.append(pending.done)
            return
        self._raise_failures()
        self._pools.wait(pending.done)
        for name, array in pending.arrays().items():
            if name in want.device:
                self._values[name].array = array
            else:
                self._values[name] = Value(array)
        if pending.timing is not None:
            pending.timing.finished = perf_counter()


_UNWANTED = Value(None)
