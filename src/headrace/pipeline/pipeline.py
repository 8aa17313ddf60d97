"""Sessions and functions as the stages of one request."""

from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy
from itertools import count
from typing import Any

from headrace.device.device import Device
from headrace.device.stream import Event, Stream
from headrace.pipeline.itinerary import Itinerary, plan_itinerary
from headrace.pipeline.trip import Trip, is_on_a_device
from headrace.pipeline.wiring import Step, wire
from headrace.session.futures import Chore, Pending
from headrace.session.intake import check_names, choose_outputs
from headrace.session.runner import Feed, Outputs, Runner
from headrace.session.session import MOST_BYTES_IN_FLIGHT, Session
from headrace.shapes.specs import Spec

_TRACKS = 3
"""Sets of streams, so that one request's upload and another's download overlap a third's compute."""
_MOST_SHAPES = 4096


class Pipeline(Runner[Itinerary]):
    """Runs its stages in order. An input takes the latest earlier value of its name, or else the feed's.

    stages: sessions, and functions that take values by parameter name and return a dict of values.
    connect: for an input, the earlier output that it takes instead.

    By default a request returns the values that no later stage reads. Closing a pipeline leaves its sessions open.
    """

    inputs: tuple[Spec, ...]

    def __init__(self, stages: Iterable[Step], connect: Mapping[str, str] | None = None) -> None:
        self._stages, self._inputs = wire(stages, connect or {})
        self.inputs = tuple(self._inputs.values())
        self._required = [spec.name for spec in self.inputs if spec.required]
        self._sessions = list(dict.fromkeys(s.step for s in self._stages if isinstance(s.step, Session)))
        self._streams_by_track: dict[tuple[int, int, Device], Stream] = {}
        self._last: Event | None = None
        self._turns, self._requests = count(1), 0
        self._seen: set[object] = set()
        devices = sorted((session.device for session in self._sessions), key=lambda device: device.driver.is_host)
        super().__init__(devices[0] if devices else Device("cpu"), MOST_BYTES_IN_FLIGHT)

    def warmup(self, *feeds: Feed) -> None:
        """Run these feeds, and build each stage's bucket for the shapes that reach it."""
        self._enter()
        for feed in feeds:
            check_names(feed, self._inputs, self._required)
            self._trip(self._everything, None).start(feed, warm_up=True).finish()
            self._seen.add(_shapes(feed))

    def explain(self) -> str:
        """Where each stage runs, and each session's own account."""
        lines = []
        for stage, _, branch, _ in self._everything.legs:
            place = "the host" if branch is None else f"stream {branch + 1}"
            lines.append(f"S{stage.label[1:]} runs on {place}.")
            if isinstance(stage.step, Session):
                lines += [f"  {line}" for line in stage.step.explain().splitlines()]
        return "\n".join(lines)

    def stats(self) -> dict[str, int]:
        """The sums over its sessions, but its own `requests` and the most `lanes` of any."""
        each = [session.stats() for session in self._sessions]
        totals = Counter[str]()
        for stats in each:
            totals.update(stats)
        return {**totals, "requests": self._requests, "lanes": max((stats["lanes"] for stats in each), default=0)}

    def _choose(self, outputs: Outputs, to: str) -> Itinerary:
        asked = [outputs] if isinstance(outputs, str) else list(outputs or ())
        declared = [name for stage in self._stages for name in stage.outputs]
        open_ended = any(stage.is_function for stage in self._stages)
        names = choose_outputs(declared + asked * open_ended, asked, to).names
        return plan_itinerary(self._stages, names if asked else (), to == "device")

    def _start(self, feed: Feed, want: Itinerary, stream: Stream | None, waits: bool) -> Pending:
        check_names(feed, self._inputs, self._required)
        self._requests += 1
        if not waits and stream is None and (want.occupies_a_thread or self._is_new(feed)):
            copies = {name: self._own_copy(value) for name, value in feed.items()}
            nbytes = sum(getattr(value, "nbytes", 0) for value in copies.values())
            return Chore(lambda: self._trip(want, None).start(copies).finish(), nbytes)
        trip = self._trip(want, stream).start(feed)
        self._last = trip.done
        return trip

    def _trip(self, itinerary: Itinerary, given: Stream | None) -> Trip:
        track = 0 if (last := self._last) is None or last.finished else next(self._turns) % _TRACKS
        streams: list[Stream] = []
        for branch, device in enumerate(itinerary.branches):
            if given is not None and given.device is device and given not in streams:
                streams.append(given)
            elif (stream := self._streams_by_track.get((track, branch, device))) is not None:
                streams.append(stream)
            else:
                streams.append(self._streams_by_track.setdefault((track, branch, device), device.stream()))
        return Trip(itinerary, self.device, streams, given)

    def _is_new(self, feed: Feed) -> bool:
        """An engine may take seconds over a new shape, which `submit` must not wait for."""
        if (shapes := _shapes(feed)) in self._seen:
            return False
        if len(self._seen) >= _MOST_SHAPES:
            self._seen.clear()
        self._seen.add(shapes)
        return True

    def _own_copy(self, value: Any) -> Any:
        return self.device.upload(value) if is_on_a_device(value) else deepcopy(value)


def _shapes(feed: Feed) -> object:
    return tuple([getattr(value, "shape", None) for value in feed.values()])
