"""A wrapper around any driver, which tells the observers of each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.check.observer import Ledger, Work
from headrace.check.spans import Span, private_span

if TYPE_CHECKING:
    from headrace.check.watch import Watch
    from headrace.drivers.protocol import Handle

Call = Callable[..., Any]


class Tap:
    """In all else it is the driver, attributes included."""

    _ledger: Ledger
    _watch: Watch
    _calls: _Calls

    def __init__(self, ledger: Ledger, watch: Watch) -> None:
        vars(self).update(_ledger=ledger, _watch=watch, _calls=_Calls(ledger, watch))

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ledger.driver, name)
        if self._watch.observers and not name.startswith("_") and (seen := getattr(self._calls, name, None)):
            return partial(seen, member)
        return member

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ledger.driver, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ledger.driver, name)


class _Calls:
    """Each takes the driver's method of its name. Work is told before the call, and order only once it holds."""

    def __init__(self, ledger: Ledger, watch: Watch) -> None:
        self._ledger, self._watch = ledger, watch
        self._captures: dict[int, list[Work]] = {}
        self._graphs: dict[int, Work] = {}

    def allocate(self, call: Call, size: int) -> int:
        return self._allocated(self._ledger.blocks, call(size), size)

    def allocate_pinned(self, call: Call, size: int) -> int:
        return self._allocated(self._ledger.pinned, call(size), size)

    def _allocated(self, sizes: dict[int, int], address: int, size: int) -> int:
        sizes[address] = size
        self._watch.renew(Span(address, size))
        return address

    def free(self, call: Call, address: int) -> None:
        size = self._ledger.blocks.pop(address, 0) or self._ledger.pinned.pop(address, 1)
        with self._watch.on_host(Work("free", writes=[Span(address, size)])):
            call(address)

    free_pinned = free

    def create_stream(self, call: Call) -> int:
        stream = self._ledger.add_stream(call())
        for observer in self._watch.observers:
            observer.created(self._ledger, stream)
        return stream

    def record(self, call: Call, event: Handle, stream: int) -> None:
        call(event, stream)
        for observer in self._watch.observers:
            observer.recorded(self._ledger, stream, event)

    def record_all(self, call: Call, event: Handle) -> None:
        call(event)
        for observer in self._watch.observers:
            observer.recorded(self._ledger, None, event)

    def wait_event(self, call: Call, stream: int, event: Handle) -> None:
        with self._watch.on_host(Work(f"make {self._ledger.stream_name(stream)} wait")):
            call(stream, event)
        for observer in self._watch.observers:
            observer.stream_waited(self._ledger, stream, event)

    def query(self, call: Call, event: Handle) -> bool:
        if is_done := bool(call(event)):
            self._saw(event, waited=False)
        return is_done

    def synchronize(self, call: Call, event: Handle) -> None:
        try:
            with self._watch.on_host(Work("host wait")):
                call(event)
        except Exception:  # work that failed is over too, unlike work whose wait Ctrl-C ended
            self._saw(event, waited=False)
            raise
        self._saw(event, waited=True)

    def _saw(self, event: Handle, waited: bool) -> None:
        for observer in self._watch.observers:
            observer.host_saw(event, waited)

    def copy(self, call: Call, target: int, source: int, size: int, stream: int) -> None:
        self._queue(self._copy(Span(target, size), Span(source, size)), call, target, source, size, stream)

    def copy_rows(
        self, call: Call, target: int, to_pitch: int, source: int, from_pitch: int, width: int, rows: int, stream: int
    ) -> None:
        work = self._copy(Span(target, width, to_pitch, rows), Span(source, width, from_pitch, rows))
        self._queue(work, call, target, to_pitch, source, from_pitch, width, rows, stream)

    def _copy(self, target: Span, source: Span) -> Work:
        is_pinned = self._watch.is_pinned
        name = "download" if is_pinned(target.start) else "upload" if is_pinned(source.start) else "device copy"
        return Work(name, [source], [target], target.nbytes)

    def fill(self, call: Call, target: int, pattern: bytes, count: int, stream: int) -> None:
        size = len(pattern) * count
        self._queue(Work("fill", (), [Span(target, size)], size), call, target, pattern, count, stream)

    def enqueue(self, call: Call, work: Call, stream: int) -> Any:
        return self._queue(Work("engine call"), call, work, stream)

    execute = enqueue

    def capture(self, call: Call, record: Call, stream: int) -> Handle:
        works = self._captures[stream] = []
        try:
            with self._watch.on_host(Work("capture")):
                graph = call(record, stream)
        finally:
            del self._captures[stream]
        reads, writes = [s for work in works for s in work.reads], [s for work in works for s in work.writes]
        self._graphs[id(graph)] = Work("graph launch", reads, [*writes, private_span()])
        return graph

    def recover(self, call: Call, stream: int) -> int:
        successor = self._ledger.add_stream(call(stream))
        for observer in self._watch.observers:
            observer.replaced(self._ledger, stream, successor)
        return successor

    def launch(self, call: Call, graph: Handle, stream: int) -> None:
        work = self._graphs.setdefault(id(graph), Work("graph launch", writes=[private_span()]))
        self._queue(work, call, graph, stream)

    def destroy_graph(self, call: Call, graph: Handle) -> None:
        work = self._graphs.pop(id(graph), Work(""))
        with self._watch.on_host(Work("destruction of a graph", writes=work.writes[-1:])):
            call(graph)

    def _queue(self, work: Work, call: Call, *arguments: Any) -> Any:
        if (stream := arguments[-1]) in self._captures:
            self._captures[stream].append(work)
            return call(*arguments)
        with self._watch.on_stream(self._ledger, stream, work):
            return call(*arguments)
