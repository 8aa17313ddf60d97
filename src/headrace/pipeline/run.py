"""One request's way through a pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from headrace.device.device import Device
from headrace.device.pool import Pools
from headrace.device.stream import Event, Stream
from headrace.device.tensor import Tensor
from headrace.errors import HeadraceError, InputError
from headrace.pipeline.schedule import Schedule, Task
from headrace.pipeline.turns import Turn
from headrace.pipeline.values import host_copy, is_on_a_device, own_copy
from headrace.pipeline.wiring import Stage
from headrace.runtime.outputs import OnDevice
from headrace.runtime.pending import Pending, Results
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
    """The values of the feed or of one stage. Those of a request on the device reach the host later."""

    __slots__ = ("arrays", "pending", "pools", "values")

    def __init__(self, values: Mapping[str, Any], pending: OnDevice | None = None, pools: Pools | None = None) -> None:
        self.values, self.pending, self.pools = values, pending, pools
        self.arrays: Results = {}


class PipelineRun(Pending):
    """Starts each stage in turn, and ends with one event after them all."""

    def __init__(
        self, schedule: Schedule, device: Device, streams: Sequence[Stream], caller_stream: Stream | None
    ) -> None:
        self._schedule, self._device, self._streams, self._caller_stream = schedule, device, streams, caller_stream
        self._latest: dict[str, _Made] = {}
        self._unread: dict[str, None] = {}
        self._ends: dict[object, Event] = {}
        self._fallible: list[tuple[Stage, Event]] = []
        """On the CPU only a stage's own event carries its failure. On a GPU every later call fails too."""
        self._pools = device.own
        self._before = None if caller_stream is None else caller_stream.record()
        self._tensors: Results = {}

    def start(self, feed: Mapping[str, Any], turn: Turn | None, warm_up: bool = False) -> "PipelineRun":
        self._latest = dict.fromkeys(feed, _Made(feed))
        for stream in self._streams:
            stream.wait(self._before)
        for task in self._schedule.tasks:
            feed = self._feed(task)
            try:
                self._run(task, feed, turn, warm_up)
            except HeadraceError as error:
                _blame(task.stage, error)
            except Exception as error:
                error.add_note(f"in {task.stage.label} of the pipeline")
                raise
        if unknown := [name for name in self._schedule.names if name not in self._latest]:
            raise InputError(f"there is no output {unknown[0]!r}; the values are {format_names(list(self._latest))}")
        if self._schedule.to_device:
            self._tensors = {name: self._on_device(name) for name in self._schedule.names or self._unread}
        self._join()
        return self

    def finish(self) -> Results:
        if self.waits and self.done is not None:
            self._pools.wait(self.done)
        if self._schedule.to_device:
            return self._tensors
        return {name: self._on_host(name, landed=True) for name in self._schedule.names or self._unread}

    def _feed(self, task: Task) -> dict[str, Any]:
        stage, latest, feed = task.stage, self._latest, {}
        for name, read in stage.reads.items():
            if read in latest:
                feed[name] = self._on_host(read) if task.branch is None else latest[read].values[read]
                self._unread.pop(read, None)
            elif stage.inputs[name].required:
                known = format_names(list(latest))
                raise InputError(f"{stage.label}: nothing gave its input {read!r}; the values are {known}")
        return feed

    def _run(self, task: Task, feed: dict[str, Any], turn: Turn | None, warm_up: bool) -> None:
        stage, want, branch, alone = task
        step = stage.step
        if not isinstance(step, Session):
            assert turn is not None
            arguments = host_copy(feed)  # it may write to them

            def call() -> Results:
                # It may reuse what it returns, so that is copied before its next call.
                results = _named(stage, step(**arguments))
                return {name: own_copy(value, self._device, self._caller_stream) for name, value in results.items()}

            made = _Made(turn.take(stage, call))
            names: Any = made.values
        elif warm_up and step.router.traits.needs_order:  # a real run would advance its state
            step.warmup(feed)
            arrays = step.router.intake.on_host(feed)
            made, names = (
                _Made(dict(zip(want.names, step.router.backend.rehearse(arrays, want.names), strict=True))),
                want.names,
            )
        else:
            step._enter()
            if warm_up:
                step.warmup(feed)
            stream = None if branch is None or (alone and self._caller_stream is None) else self._streams[branch]
            blocks = branch is None or step.router.reads_between_pieces
            pending, names = step.router.start(feed, want, stream, blocks), want.names
            if isinstance(pending, OnDevice):
                self._pools, self._ends[pending.done.stream] = step.router.pools, pending.done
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
        if (pending := made.pending) is not None:
            if not landed and made.pools is not None:
                try:
                    made.pools.wait(pending.done)
                finally:
                    _raise_first_failure(self._fallible)
            made.arrays, made.pending = pending.arrays(), None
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
        tensor = value if isinstance(value, Tensor) else self._device.upload(value, self._caller_stream)
        if (ready := tensor.ready) is not None and ready not in self._ends.values():
            self._ends[ready] = ready
        return tensor

    def _join(self) -> None:
        """One event after every branch, so that the request ends with one wait."""
        ends = [event for event in self._ends.values() if not event.finished]
        if self._caller_stream is not None:
            for event in ends:
                self._caller_stream.wait(event)
        if len(ends) > 1 or self._fallible:
            stream = self._caller_stream or (self._streams[-1] if self._streams else self._device.own_stream)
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
        self.waits = self.done is None or self._caller_stream is None or not self._schedule.to_device


def _named(stage: Stage, result: Any) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result
    name = getattr(stage.step, "__name__", "")
    if result is None or not name.isidentifier():
        raise InputError(f"it returned a {type(result).__name__}; return a dict of values by name")
    return {name: result}
