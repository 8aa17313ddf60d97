"""Sessions and functions as the stages of one request."""

from collections import deque
from collections.abc import Iterable, Mapping

from headrace.device.device import Device
from headrace.device.stream import Event, Stream
from headrace.pipeline.run import PipelineRun
from headrace.pipeline.schedule import Schedule, plan_schedule
from headrace.pipeline.turns import Line, Turn, number_gates
from headrace.pipeline.values import own_copy
from headrace.pipeline.wiring import Step, wire
from headrace.runtime.intake import check_names
from headrace.runtime.pending import OnThread, Pending
from headrace.runtime.request import choose_outputs
from headrace.serving.dispatcher import Dispatcher
from headrace.serving.runner import Feed, Outputs, Runner
from headrace.session.session import MOST_BYTES_IN_FLIGHT, Session, total
from headrace.shapes.specs import Spec

_TRACKS = 3
"""Sets of streams, so that one request's upload and another's download overlap a third's compute."""
_MOST_SHAPES = 4096


class _Track:
    """A stream for each branch. One request at a time queues on them, so that a failure meets its own event."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, Device], Stream] = {}
        self.last: Event | None = None

    def streams(self, branches: list[Device], caller_stream: Stream | None) -> list[Stream]:
        streams: list[Stream] = []
        for key in enumerate(branches):
            if caller_stream is not None and caller_stream.device is key[1] and caller_stream not in streams:
                streams.append(caller_stream)
            else:
                streams.append(self._streams.get(key) or self._streams.setdefault(key, key[1].stream()))
        return streams


class Pipeline(Runner[Schedule]):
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
        self._in_order = any(session.router.traits.needs_order for session in self._sessions)
        self._idle = deque(_Track() for _ in range(_TRACKS))
        self._gates = number_gates(self._stages)
        self._line: Line = {}
        self._requests = 0
        self._seen: set[object] = set()
        devices = sorted((session.device for session in self._sessions), key=lambda device: device.driver.is_host)
        dispatcher = Dispatcher(MOST_BYTES_IN_FLIGHT)
        super().__init__(devices[0] if devices else Device("cpu"), dispatcher, dispatcher.close)

    def warmup(self, *feeds: Feed) -> None:
        """Run these feeds, and build each stage's bucket for the shapes that reach it."""
        self._enter()
        for feed in feeds:
            check_names(feed, self._inputs, self._required)
            self._queue_here(feed, self._everything, None, True, warm_up=True).finish()
            self._seen.add(_shapes(feed))

    def explain(self) -> str:
        """Where each stage runs, and each session's own account."""
        lines = []
        for stage, _, branch, _ in self._everything.tasks:
            place = "the host" if branch is None else f"stream {branch + 1}"
            lines.append(f"S{stage.label[1:]} runs on {place}.")
            if isinstance(stage.step, Session):
                lines += [f"  {line}" for line in stage.step.explain().splitlines()]
                lines += ["  The pipeline's own requests are not merged."] * bool(stage.step._mergers)
        return "\n".join(lines)

    def stats(self) -> dict[str, int]:
        """The sums over its sessions, but its own `requests` and `refused`, and the most `lanes` of any."""
        totals = total([session.stats() for session in self._sessions])
        return totals | {"requests": self._requests, "refused": self._dispatcher.refused}

    def _choose(self, outputs: Outputs, to: str) -> Schedule:
        asked = [outputs] if isinstance(outputs, str) else list(outputs or ())
        declared = [name for stage in self._stages for name in stage.outputs]
        open_ended = any(stage.is_function for stage in self._stages)
        names = choose_outputs(declared + asked * open_ended, asked, to).names
        return plan_schedule(self._stages, names if asked else (), to == "device")

    def _start(self, feed: Feed, want: Schedule, stream: Stream | None, blocks: bool) -> Pending:
        check_names(feed, self._inputs, self._required)
        self._requests += 1
        if not blocks and stream is None and not self._in_order and (want.occupies_a_thread or self._is_new(feed)):
            copies = {name: own_copy(value, self.device) for name, value in feed.items()}
            nbytes = sum(getattr(value, "nbytes", 0) for value in copies.values())
            if not self._gates:
                return OnThread(lambda: self._queue(copies, want, None, True, None).finish(), nbytes)
            turn = Turn(self._line, self._gates)
            return OnThread(lambda: self._queue(copies, want, None, True, turn).finish(), nbytes, turn)
        if self._gates:
            return self._queue_here(feed, want, stream, blocks)
        return self._queue(feed, want, stream, blocks, None)

    def _queue_here(
        self, feed: Feed, want: Schedule, caller_stream: Stream | None, blocks: bool, warm_up: bool = False
    ) -> Pending:
        """On the caller's thread, behind the requests that came before."""
        turn = Turn(self._line, self._gates)
        try:
            turn.join()
            return self._queue(feed, want, caller_stream, blocks, turn, warm_up)
        finally:
            list(turn.ending)

    def _queue(
        self,
        feed: Feed,
        want: Schedule,
        caller_stream: Stream | None,
        blocks: bool,
        turn: Turn | None,
        warm_up: bool = False,
    ) -> Pending:
        try:
            # One caller who waits stays on one track, where lanes and memory are already in order.
            last = self._idle[-1].last
            track = self._idle.pop() if last is None or last.finished else self._idle.popleft()
        except IndexError:
            track = _Track()
        try:
            streams = track.streams(want.branches, caller_stream)
            pending: Pending | None = None
            if want.chain is not None and not warm_up and (caller_stream is None or caller_stream is streams[0]):
                pending = want.chain.start(feed, streams[0], caller_stream is not None, blocks)
            pending = pending or PipelineRun(want, self.device, streams, caller_stream).start(feed, turn, warm_up)
            track.last = pending.done
            return pending
        finally:
            self._idle.append(track)

    def _is_new(self, feed: Feed) -> bool:
        """An engine may take seconds over a new shape, which `submit` must not wait for."""
        if (shapes := _shapes(feed)) in self._seen:
            return False
        if len(self._seen) >= _MOST_SHAPES:
            self._seen.clear()
        self._seen.add(shapes)
        return True


def _shapes(feed: Feed) -> object:
    return tuple([getattr(value, "shape", None) for value in feed.values()])
