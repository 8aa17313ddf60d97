"""The order of steps: one at a time on each state, and those of different states side by side.

A state's turn passes from one step to the next when the first has succeeded or failed. Submitted steps are launched
on a thread of their own, so that one caller's Ctrl-C cannot lose another's step.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np

from headrace.device.foreign import is_foreign
from headrace.device.staging import inspect
from headrace.device.stream import Stream
from headrace.device.tensor import Tensor
from headrace.errors import ClosedError, HeadraceError, InputError
from headrace.runtime.ending import BackgroundThread
from headrace.runtime.pending import Results, outcome_of
from headrace.runtime.request import Want, on_host
from headrace.runtime.state.carry import Carry
from headrace.runtime.state.pairing import Pairs
from headrace.runtime.state.stack import Stack
from headrace.serving.dispatcher import Dispatcher
from headrace.serving.futures import Future
from headrace.serving.latency import Latencies
from headrace.serving.merge.limits import Limits
from headrace.serving.router import Router
from headrace.serving.state.grouping import Grouping
from headrace.serving.state.on_device import DeviceStore
from headrace.serving.state.on_host import HostStore
from headrace.serving.state.state import CLOSED, State
from headrace.serving.state.step import NOTHING, Step, begin, succeed
from headrace.serving.state.store import Account, Fed, Held, Home, Stepping, Store
from headrace.shapes.specs import format_bytes

T = TypeVar("T")
_as_bytes = np.ndarray.tobytes
_LINGER_SECONDS = 2e-4
"""An idle device waits for more steps until none has come for this long."""


class Stepper:
    """The states of one router."""

    def __init__(self, router: Router, dispatcher: Dispatcher, limits: Limits | None, latencies: Latencies) -> None:
        self.router, self._dispatcher, self._limits, self._lock = router, dispatcher, limits, dispatcher.lock
        self._latencies = latencies
        self.account = Account(router)
        self.is_on_host = bool(router.table.limits.direct or router.table.limits.plain)
        self.store: Store = (HostStore if self.is_on_host else DeviceStore)(router, self.account)
        self.grouping = limits and Grouping(router, self.store, limits.largest_batch)
        self.states: WeakSet[State] = WeakSet()
        self.merged = self.launches = self.uncounted = 0
        """As a launcher's."""
        self._carries: dict[object, Carry] = {}
        self._ready: list[Step] = []
        """Those whose turn has come."""
        self._again: list[Step] = []
        """Those whose launch failed. Each runs again alone, so that only the one at fault fails."""
        self._flying: set[object] = set()
        self._unfinished, self._since, self._is_hurried, self._closed = 0, 0.0, False, False
        self._alarms: SimpleQueue[None] = SimpleQueue()
        self._thread = BackgroundThread(self._serve, "headrace-stepper")
        self._thread.start()

    def open(self, session: object, pairs: Pairs) -> State:
        if (carry := self._carries.get(key := tuple(pairs.items()))) is None:
            carry = Carry(pairs, self.router.backend, self.router.intake)
            if self.grouping:
                self.grouping.add(carry)
            self._carries[key] = carry
        self.states.add(state := State(session, self, carry, self.store.zeros(carry, carry.first_shapes())))
        return state

    def step(self, state: State, feed: Any, want: Want, stream: Stream | None, copies: bool) -> Step:
        """Raises if the step cannot run. With `copies`, the caller may then overwrite its arrays."""
        carry, extra = state._carry, NOTHING
        intake = carry.intake
        if state._is_closed:
            raise ClosedError(CLOSED)
        if stream is not None and stream.device is not (device := self.router.device):
            raise InputError(f"stream= is a stream of {stream.device.name}, but the state is on {device.name}")
        if (seen := inspect(feed, intake.names, intake.dtypes)) is None:
            if isinstance(feed, Mapping):
                feed = {name: self._own(value, stream) for name, value in feed.items()}
            extra = intake.convert(feed, stream)[0]
            extra = {name: deepcopy(v) if copies and not isinstance(v, Tensor) else v for name, v in extra.items()}
            fed = {name: extra.pop(name) for name in intake.names}
            seen = inspect(fed, intake.names, intake.dtypes) or (None, list(fed.values()))  # type: ignore[assignment]
        key, values = seen  # type: ignore[misc]
        kind = carry.kinds.get(key) or carry.kind(key, values)
        if carry.tables:
            carry.check_indices(values)
        given = (*map(_as_bytes, values),) if copies and key is not None else values
        step = Step(state, want, kind, given, self._dispatcher.callbacks)
        if extra:
            step.extra = extra
        return step

    def _own(self, value: Any, stream: Stream | None) -> Any:
        """A step may start after its caller has moved on, and another library's tensor would not remember it."""
        if not is_foreign(value):
            return value
        return self.router.device.upload(value, stream)

    def run(self, state: State, feed: Any, want: Want, stream: Stream | None) -> Results:
        if self._limits is None or stream is not None or not (self._flying or self._unfinished):
            return self.in_turn(state, partial(self._run, self.step(state, feed, want, stream, False), stream))
        future = self.submit(state, feed, want)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _run(self, step: Step, stream: Stream | None) -> Results:
        try:
            self._flying.add(step)
            step.home = self._before(step, stream)
            results = (stepping := self._start([step], None, stream, True)).finish()
            _advance([step], stepping.after)
            self._latencies.note(stepping.route, step.started)
            return results
        finally:
            self._flying.discard(step)

    def whole_feed(self, state: State, feed: Any, want: Want) -> dict[str, Any]:
        """The request that this step would be, with a copy of the state's values."""
        step, carry = self.step(state, feed, want, None, False), state._carry
        carried = self.in_turn(state, lambda: self.store.read(self._before(step, None)))
        return Fed(None, step.values, step.extra).feed(carry, carried)

    def in_turn(self, state: State, work: Callable[[], T]) -> T:
        """Call `work` on this thread, after the state's earlier steps and before its later ones."""
        gate = SimpleQueue[None]()
        try:
            with self._lock:
                if is_free := state._turn is None:
                    state._turn = gate
                else:
                    state._waiting.append(gate)
            if not is_free:
                self.hurry()
                gate.get()
            return work()
        finally:
            with self._lock:
                if state._turn is gate:
                    self._pass_on(state)
                elif gate in state._waiting:
                    state._waiting.remove(gate)
                if self._ready:
                    self._alarms.put(None)

    def submit(self, state: State, feed: Any, want: Want) -> Future:
        step, dispatcher = self.step(state, feed, want, None, True), self._dispatcher
        with self._lock:
            if self._closed:
                raise ClosedError("the session is closed")
            if not self._ready:
                self._since, self._is_hurried = monotonic(), False
                self._alarms.put(None)
            # Ctrl-C is raised only at calls, so it finds either all of this done or none.
            self._unfinished += 1
            dispatcher.count += 1
            dispatcher.nbytes += step.kind.nbytes
            if state._turn is None:
                state._turn = step
                self._ready.append(step)
            else:
                state._waiting.append(step)
        return step

    def submit_now(self, state: State, feed: Any, want: Want, stream: Stream | None) -> Future:
        """A step must be on the caller's stream before what the caller queues next, so it cannot wait in line."""
        step, future = self.step(state, feed, want, stream, False), Future(self._dispatcher.callbacks)
        future.settle(outcome_of(partial(self.in_turn, state, partial(self._run, step, stream)), HeadraceError))
        return future

    def hurry(self) -> None:
        """Someone is waiting, and so will submit no more steps for now."""
        self._is_hurried = True
        self._alarms.put(None)

    def _pass_on(self, state: State) -> None:
        """The caller holds the lock."""
        state._turn = turn = state._waiting.popleft() if state._waiting else None
        if type(turn) is Step:
            self._since = self._since if self._ready else monotonic()
            self._is_hurried = True  # it has waited already
            self._ready.append(turn)
        elif turn is not None:
            turn.put(None)

    def _serve(self) -> None:
        seen = 0
        while not self._closed or self._unfinished:
            with self._lock:
                patience, seen = self._patience(seen), len(self._ready)
                steps, again, self._again = list[Step](), self._again, []
                if patience == 0:
                    steps, self._ready, self._is_hurried, seen = self._ready, [], False, 0
            if steps or again:
                self._launch_all(steps, again)
                del steps, again  # they keep the session alive
            else:
                with suppress(Empty):
                    self._alarms.get(timeout=patience)
                    while True:
                        self._alarms.get_nowait()

    def _patience(self, seen: int) -> float | None:
        """How much longer the ready steps wait for company. There were `seen` of them at the last look."""
        count, limits = len(self._ready), self._limits
        if not count:
            return None
        if limits is None or self._closed or count >= min(limits.largest_batch, len(self.states)):
            return 0
        left = max(0, self._since + limits.longest_wait - monotonic())
        if self._flying:
            return left
        return 0 if self._is_hurried or count == seen else min(left, _LINGER_SECONDS)

    def _launch_all(self, steps: list[Step], again: list[Step]) -> None:
        for step in again:
            self._launch([step], None)
        for step in begin(steps):
            self._end([step], None)
        for step in steps:
            if (state := step.state) is None:
                continue
            if state._is_new or step.extra or state._carry.longest or (home := state._home) is None:
                try:
                    home = self._before(step, None)
                except Exception as error:
                    self._end([step], error)
                    continue
            step.home = home
        steps = [step for step in steps if step.state is not None]
        launches: list[tuple[Sequence[Step], Stack | None]] = []
        if self.grouping and len(steps) > 1:
            try:
                launches = list(self.grouping.launches(steps))
            except Exception:
                logging.getLogger("headrace").debug("Steps could not be merged.", exc_info=True)
        for launch in launches or (([step], None) for step in steps):
            self._launch(*launch)

    def _before(self, step: Step, stream: Stream | None) -> Home:
        """The values that a step starts from. The state takes on those in its feed only if the step succeeds."""
        state = step.state
        carry = state._carry
        if state._is_new or state._home is None:
            state._require_open()
            shapes = carry.first_shapes(step.kind.shapes)
            if state._home is None or state._home.form.shapes != shapes:
                state._home = None
                state._home = self.store.zeros(carry, shapes)
        home = state._home
        if step.extra and not step.extra.keys().isdisjoint(carry.names):
            home = self.store.replaced(home, [*map(step.extra.get, carry.names)], stream)
        if carry.longest and not self.is_on_host and carry.nears_last_position(home.form.shapes, step.kind.shapes):
            # A GPU would read zeros past the table's end, where the CPU's engine raises.
            feed = Fed(None, [*map(on_host, step.values)], NOTHING).feed(carry, self.store.read(home))
            self.router.backend.run_on_cpu(feed, self.router.traits.output_names)
        return home

    def _start(self, steps: Sequence[Step], stack: Stack | None, stream: Stream | None, blocks: bool) -> Stepping:
        first, carry = steps[0], steps[0].state._carry
        if stack is None:
            optional = first.extra and {name: value for name, value in first.extra.items() if name not in carry.names}
            fed = Fed(first.kind.key, first.values, optional)
        else:
            fed = Fed(tuple([value.shape for value in stack.fed]), stack.fed, NOTHING)
        return self.store.start(carry, Held.now([step.home for step in steps]), stack, fed, first.want, stream, blocks)

    def _launch(self, steps: Sequence[Step], stack: Stack | None) -> None:
        self._flying.add(steps[0])
        try:
            stepping = self._start(steps, stack, None, False)
            self._dispatcher.follow(stepping, partial(self._land, steps, stack, stepping))
        except BaseException as error:
            self._end(steps, error)

    def _land(self, steps: Sequence[Step], stack: Stack | None, stepping: Stepping) -> None:
        outcome = outcome_of(lambda: stack.cut(stepping.finish()) if stack else [stepping.finish()])
        if not isinstance(outcome, BaseException):
            _advance(steps, stepping.after)
            self._latencies.note(None if stack else stepping.route, steps[len(steps) // 2].started)
        stepping.let_go()
        self._end(steps, outcome)

    def _end(self, steps: Sequence[Step], outcome: list[Results] | BaseException | None) -> None:
        """An outcome of None is for a cancelled step. A future that is kept must not keep its state or its inputs."""
        count = len(steps)
        with self._lock:
            self._flying.discard(steps[0])
            if count > 1 and isinstance(outcome, BaseException):
                self._again += steps
                return self._alarms.put(None)
            for step in steps:
                if step.extra:
                    del step.extra
                if (state := step.state)._waiting:
                    self._pass_on(state)
                else:
                    state._turn = None
                step.state = step.home = step.fed = None  # type: ignore[assignment]
            self._unfinished -= count
            self.merged += count * (count > 1)
            self.launches += count > 1
            self.uncounted += count - 1
            if self._ready or self._closed:
                self._alarms.put(None)
        del state
        self._dispatcher.free(count, sum([step.kind.nbytes for step in steps]))
        if isinstance(outcome, BaseException):
            steps[0].set_exception(outcome)
        elif outcome is not None:
            succeed(steps, outcome)

    def explain(self) -> Iterator[str]:
        where = "as arrays" if self.is_on_host else f"on {self.router.device.name}"
        yield f"Open states: {len(self.states):,}, holding {format_bytes(self.account.nbytes)} {where}."
        yield from (carry.explain() for carry in list(self._carries.values()))
        if self.grouping:
            yield from self.grouping.explain()
        if self.launches:
            yield f"{self.merged:,} steps shared {self.launches:,} launches, each counted above as one."

    def close(self) -> None:
        """Every step that was submitted runs first."""
        with self._lock:
            self._closed = True
        self._alarms.put(None)
        self._thread.join()
        for state in list(self.states):
            state._close()
        self.store.close()


def _advance(steps: Sequence[Step], after: Held) -> None:
    """Ctrl-C is raised only at calls and at the end of a turn of the loop, so no state is left half changed."""
    for step, form, home in zip(steps, *after, strict=True):
        state = step.state
        home.form, state._home, state._is_new = form, home, False
