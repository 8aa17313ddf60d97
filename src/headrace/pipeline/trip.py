"""One request's way through a pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.device.stream import Event, Stream
from headrace.device.tensor import Tensor
from headrace.errors import HeadraceError, InputError
from headrace.pipeline.itinerary import Itinerary, Leg
from headrace.pipeline.turns import Turn
from headrace.pipeline.values import host_copy, is_on_a_device, own_copy
from headrace.pipeline.wiring import Stage
from headrace.session.futures import Results
from headrace.session.readout import Flight
from headrace.session.routes import host_feed
from headrace.session.session import Session
from headrace.shapes.specs import format_names


def _blame(stage: Stage, error: HeadraceError) -> NoReturn:
    raise type(error)(f"{stage.label}: {error}") from error.__cause__ or error


def _raise_first_failure(fallible: list[tuple[Stage, Event]]) -> None:
    for stage, event in fallible:
        try:
            if event.done():
                event.synchronize()
        except HeadraceError as error:
            _blame(stage, error)


class _Outcome(Event):
    """The end of a request, which also raises what went wrong in any of its stages."""

    __slots__ = ("fallible",)
    fallible: list[tuple[Stage, Event]]

    def synchronize(self) -> None:
        super().synchronize()
        _raise_first_failure(self.fallible)


class _Made:
    """The values of the feed or of one stage. Those of a flight reach the host later."""

    __slots__ = ("arrays", "flight", "pools", "values")

    def __init__(self, values: Mapping[str, Any], flight: Flight | None = None, pools: Pools | None = None) -> None:
        self.values, self.flight, self.pools = values, flight, pools
        self.arrays: Results = {}


class Trip:
    def __init__(self, itinerary: Itinerary, device: Device, streams: Sequence[Stream], given: Stream | None) -> None:
        self._itinerary, self._device, self._streams, self._given = itinerary, device, streams, given
        self._latest: dict[str, _Made] = {}
        self._unread: dict[str, None] = {}
        self._ends: dict[object, Event] = {}
        self._fallible: list[tuple[Stage, Event]] = []
        """On the CPU only a stage's own event carries its failure. On a GPU every later call fails too."""
        self._pools = device.own
        self._before = None if given is None else given.record()
        self._tensors: Results = {}
        self.done: Event | None = None
        self.nbytes = 0
        self.waits = True

    def start(self, feed: Mapping[str, Any], turn: Turn | None, warm_up: bool = False) -> "Trip":
        self._latest = dict.fromkeys(feed, _Made(feed))
        for stream in self._streams:
            stream.wait(self._before)
        for leg in self._itinerary.legs:
            feed = self._feed(leg)
            try:
                self._run(leg, feed, turn, warm_up)
            except HeadraceError as error:
                _blame(leg.stage, error)
            except Exception as error:
                error.add_note(f"in {leg.stage.label} of the pipeline")
                raise
        if unknown := [name for name in self._itinerary.names if name not in self._latest]:
            raise InputError(f"there is no output {unknown[0]!r}; the values are {format_names(list(self._latest))}")
        if self._itinerary.to_device:
            self._tensors = {name: self._on_device(name) for name in self._itinerary.names or self._unread}
        self._join()
        return self

    def finish(self) -> Results:
        if self.waits and self.done is not None:
            self._pools.wait(self.done)
        if self._itinerary.to_device:
            return self._tensors
        return {name: self._on_host(name, landed=True) for name in self._itinerary.names or self._unread}

    def _feed(self, leg: Leg) -> dict[str, Any]:
        stage, latest, feed = leg.stage, self._latest, {}
        for name, read in stage.reads.items():
            if read in latest:
                feed[name] = self._on_host(read) if leg.branch is None else latest[read].values[read]
                self._unread.pop(read, None)
            elif stage.inputs[name].required:
                known = format_names(list(latest))
                raise InputError(f"{stage.label}: nothing gave its input {read!r}; the values are {known}")
        return feed

    def _run(self, leg: Leg, feed: dict[str, Any], turn: Turn | None, warm_up: bool) -> None:
        stage, want, branch, alone = leg
        step = stage.step
        if not isinstance(step, Session):
            assert turn is not None
            arguments = host_copy(feed)  # it may write to them

            def call() -> Results:
                # It may reuse what it returns, so that is copied before its next call.
                results = _named(stage, step(**arguments))
                return {name: own_copy(value, self._device, self._given) for name, value in results.items()}

            made = _Made(turn.take(stage, call))
            names: Any = made.values
        elif warm_up and (opaque := step._router.traits.opaque):  # a real run would advance its state
            step.warmup(feed)
            arrays = host_feed(step._router.intake, feed)
            made, names = _Made(dict(zip(want.names, opaque.rehearse(arrays, want.names), strict=True))), want.names
        else:
            step._enter()
            if warm_up:
                step.warmup(feed)
            stream = None if branch is None or (alone and self._given is None) else self._streams[branch]
            pending, names = step._router.start(feed, want, stream, branch is None), want.names
            if isinstance(pending, Flight):
                self._pools, self._ends[pending.done.stream] = step._router.pools, pending.done
                self.nbytes += pending.nbytes
                if step.device.driver.is_host:
                    self._fallible.append((stage, pending.done))
                made = _Made(pending.tensors, pending if want.host else None, self._pools)
            else:
                made = _Made(pending.finish())
        for name in names:
            self._latest[name], self._unread[name] = made, None

    def _on_host(self, name: str, landed: bool = False) -> Any:
        made = self._latest[name]
        if (flight := made.flight) is not None:
            if not landed and made.pools is not None:
                try:
                    made.pools.wait(flight.done)
                finally:
                    _raise_first_failure(self._fallible)
            made.arrays, made.flight = flight.arrays(), None
        if name in made.arrays:
            return made.arrays[name]
        value = made.values[name]
        if not is_on_a_device(value):
            return value
        if self._before is not None:
            self._before.synchronize()
        return (value if isinstance(value, Tensor) else self._device.upload(value)).numpy()

    def _on_device(self, name: str) -> Tensor:
        value = self._latest[name].values[name]
        tensor = value if isinstance(value, Tensor) else self._device.upload(value, self._given)
        if (ready := tensor.ready) is not None and ready not in self._ends.values():
            self._ends[ready] = ready
        return tensor

    def _join(self) -> None:
        """One event after every branch, so that the request ends with one wait."""
        ends = [event for event in self._ends.values() if not event.finished]
        if self._given is not None:
            for event in ends:
                self._given.wait(event)
        if len(ends) > 1 or self._fallible:
            stream = self._given or (self._streams[-1] if self._streams else self._device.own_stream)
            for event in ends:
                stream.wait(event)
            self.done = outcome = _Outcome(stream.device, stream)
            outcome.fallible = self._fallible
            own = [event for _, event in self._fallible]
            for tensor in self._tensors.values():
                if tensor.ready in own:
                    tensor.ready = outcome
        elif ends:
            self.done = ends[0]
        self.waits = self.done is None or self._given is None or not self._itinerary.to_device


def _named(stage: Stage, result: Any) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result
    name = getattr(stage.step, "__name__", "")
    if result is None or not name.isidentifier():
        raise InputError(f"it returned a {type(result).__name__}; return a dict of values by name")
    return {name: result}
