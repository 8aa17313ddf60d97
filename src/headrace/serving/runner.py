"""The three ways to call a session or a pipeline."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, Self, TypeVar

from headrace.buckets.builder import builder
from headrace.device.device import Device
from headrace.device.stream import Stream, as_stream
from headrace.errors import ClosedError, InputError
from headrace.runtime.ending import Ending, our_calls
from headrace.runtime.pending import Pending, Results, in_flight
from headrace.serving.dispatcher import Dispatcher
from headrace.serving.futures import Future
from headrace.serving.state.state import State

Feed = Mapping[str, Any]
Outputs = Iterable[str] | None
To = Literal["host", "device"]
Wanted = TypeVar("Wanted")
_PER_THREAD_STREAM = 2
our_calls.mark(Future)


class Streams:
    """The callers' streams on one device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._streams: dict[int, Stream] = {}

    def adopt(self, stream: Any) -> Stream | None:
        if stream is None:
            return None
        caller_stream = as_stream(self.device, stream)
        if caller_stream.device is not self.device:
            raise InputError(
                f"stream= is a stream of {caller_stream.device.name}, but the request runs on {self.device.name}"
            )
        if caller_stream is stream or isinstance(stream, int) or caller_stream.handle == _PER_THREAD_STREAM:
            return caller_stream
        # One object for each stream lets its order stand in for events. It keeps its owner, and so the handle, alive.
        if len(self._streams) > 64:
            self._streams.clear()
        return self._streams.setdefault(caller_stream.handle, caller_stream)


class Runner(ABC, Generic[Wanted]):
    """`run`, `submit`, `map` and `close`, over one function that starts a request."""

    device: Device
    _start: Callable[[Feed, Wanted, Stream | None, bool], Pending]
    """Its last argument says whether the caller finishes the request at once."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Runner in cls.__bases__:  # a user's subclass may call `close` from its own methods
            our_calls.mark(cls)

    def __init__(self, device: Device, dispatcher: Dispatcher, *ends: Callable[[], None]) -> None:
        """`ends` are the steps of `close`, with the dispatcher's among them."""
        self.device = device
        self._everything = self._choose(None, "host")
        self._wants: dict[object, Wanted] = {}
        self._stream: Callable[[Any], Stream | None] = Streams(device).adopt
        self._dispatcher = dispatcher
        self._ending = Ending(*ends)
        weakref.finalize(self, self._ending.later).atexit = False

    @abstractmethod
    def _choose(self, outputs: Outputs, to: str) -> Wanted: ...

    @our_calls.mark
    def run(
        self, feed: Feed, outputs: Outputs = None, *, to: To = "host", stream: Any = None, state: State | None = None
    ) -> Results:
        """Run one request, and return the outputs by name: arrays, or with `to="device"` tensors.

        With `stream`, the request is ordered after the work on it and before what follows, and tensors are returned
        without waiting. With `state`, that gives the carried inputs and takes the carried outputs.
        """
        if builder.offer or self._ending.reason:
            self._enter()
        if state is not None:
            wanted = self._of_state(state, outputs, to)
            return state._stepper.run(state, feed, wanted, self._stream(stream))
        want = self._everything if outputs is None and to == "host" else self._want(outputs, to)
        return self._start(feed, want, stream if stream is None else self._stream(stream), True).finish()

    @our_calls.mark
    def submit(
        self,
        feed: Feed,
        outputs: Outputs = None,
        *,
        to: To = "host",
        stream: Any = None,
        block: bool = True,
        state: State | None = None,
    ) -> Future:
        """As `run`, with a future. Host inputs have been read on return.

        While the queue is full it waits, or with `block=False` raises BusyError.
        """
        if builder.offer or self._ending.reason:
            self._enter()
        if state is not None:
            wanted = self._of_state(state, outputs, to)
            self._dispatcher.admit(block)
            if stream is None:
                return state._stepper.submit(state, feed, wanted)
            return state._stepper.submit_now(state, feed, wanted, self._stream(stream))
        want, caller_stream = self._want(outputs, to), self._stream(stream)
        self._dispatcher.admit(block)
        if self._ending.reason:  # it may have waited
            raise ClosedError(self._ending.reason)
        return self._dispatcher.track(self._start(feed, want, caller_stream, False), self)

    @our_calls.mark
    def map(
        self,
        feeds: Iterable[Feed],
        outputs: Outputs = None,
        *,
        to: To = "host",
        stream: Any = None,
        state: State | None = None,
    ) -> Iterator[Results]:
        """Each feed's results, in order. It reads a bounded number of feeds ahead, so that their work overlaps."""
        self._enter()
        if isinstance(feeds, Mapping):
            raise InputError("map() takes an iterable of feeds; for one feed, use run()")
        outputs = outputs if outputs is None or isinstance(outputs, str) else tuple(outputs)
        want, caller_stream = self._want(outputs, to), self._stream(stream)
        if state is not None:
            self._of_state(state, outputs, to)

        def start(feed: Feed) -> Pending:
            if state is not None:
                return in_flight(self.submit(feed, outputs, to=to, stream=stream, state=state), 0)
            self._enter()
            return self._start(feed, want, caller_stream, False)

        return self._dispatcher.map(start, feeds)

    def close(self) -> None:
        """Wait for the requests in flight, and give back all memory. Results stay valid.

        In a signal handler that has interrupted a call of ours, it returns at once and ends in the background.
        """
        self._ending()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _enter(self) -> None:
        if self._ending.reason:
            raise ClosedError(self._ending.reason)
        if builder.offer:
            builder.hold()

    def _of_state(self, state: State, outputs: Outputs, to: str) -> Any:
        """The outputs of a step. The carried ones are left out unless they are named."""
        if type(state) is not State or state._session is not self:
            what = "a state of another session" if type(state) is State else f"a {type(state).__name__}"
            raise InputError(f"state= is {what}; a session takes those from its own state(), and a pipeline none")
        return (outputs is None and state._carry.wants.get(to)) or self._want(outputs, to)

    def _want(self, outputs: Outputs, to: str) -> Wanted:
        if outputs is None and to == "host":
            return self._everything
        names = outputs if outputs is None or isinstance(outputs, str) else tuple(outputs)
        if (want := self._wants.get((names, to))) is None:
            if len(self._wants) > 64:
                self._wants.clear()
            want = self._wants[names, to] = self._choose(names, to)
        return want
