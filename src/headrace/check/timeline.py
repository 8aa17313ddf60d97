"""A timeline in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from headrace.check.observer import Ledger, Observer, Work
from headrace.check.timer import Timer
from headrace.check.watch import watch
from headrace.errors import DeviceError, HeadraceError, InputError
from headrace.writing import check_target, whole_file

MOST_SLICES = 200_000
_FIRST_TID = 1000
"""Perfetto takes a thread whose id is a pid for that process's main thread."""


class _Slice(NamedTuple):
    """One bar of the timeline."""

    device: Ledger | None
    """None for the host."""
    row: tuple[int, str]
    name: str
    nbytes: int
    link: int
    """Shared by a call on the host and the work that it queued."""
    start: float
    seconds: float


class Timeline(Observer):
    """Collects what ran when, on the host and on each stream."""

    def __init__(self, nvtx: Any) -> None:
        self._nvtx, self._began, self._links = nvtx, perf_counter(), count(1)
        self._slices: deque[_Slice] = deque(maxlen=MOST_SLICES)
        self._wanted = 0
        self._timers: dict[Ledger, Timer] = {}
        self._is_open = True

    @contextmanager
    def on_host(self, work: Work, link: int = 0) -> Iterator[None]:
        name, thread = f"queue {work.name}" if link else work.name, threading.current_thread()
        self._wanted += 1
        start = perf_counter()
        try:
            with self._nvtx.annotate(name, domain="headrace") if self._nvtx else nullcontext():
                yield
        finally:
            row = thread.native_id or 0, thread.name
            self._add(None, row, name, work.nbytes, link, start, perf_counter() - start)

    @contextmanager
    def on_stream(self, ledger: Ledger, stream: int, work: Work) -> Iterator[None]:
        if ledger.may_be_capturing():  # the work does not run now, and an event would become part of the graph
            yield
            return
        link, start = next(self._links), None
        report = partial(self._add, ledger, (stream, ledger.stream_name(stream)), work.name, work.nbytes, link)
        with watch.lock, suppress(DeviceError):  # the work itself reports a broken device
            if self._is_open:
                self._wanted += 1
                start = self._timer(ledger).start(stream)
        try:
            with self.on_host(work, link):
                yield
        finally:
            with watch.lock, suppress(DeviceError):
                if self._is_open and start is not None:
                    self._timer(ledger).stop(stream, start, report)

    def _timer(self, ledger: Ledger) -> Timer:
        return self._timers.get(ledger) or self._timers.setdefault(ledger, Timer(ledger.driver))

    def _add(self, *fields: Any) -> None:
        self._slices.append(_Slice(*fields))

    def close(self, wait: bool) -> None:
        with watch.lock:
            self._is_open = False
        for timer in self._timers.values():
            with suppress(DeviceError):
                timer.close(wait)

    def _ns(self, moment: float) -> int:
        return round((moment - self._began) * 1e9)

    def document(self) -> dict[str, Any]:
        slices, events = list(self._slices), []
        processes: dict[Ledger | None, int] = {None: 1}
        rows: dict[tuple[int, tuple[int, str]], int] = {}
        ends: dict[int, int] = {}
        calls = {each.link: self._ns(each.start) for each in slices if each.link and each.device is None}
        for device, row, name, nbytes, link, start, seconds in slices:
            pid = processes.setdefault(device, len(processes) + 1)
            tid = rows.setdefault((pid, row), len(rows) + _FIRST_TID)
            began, length = self._ns(start), round(max(0, seconds) * 1e9)
            if device:  # Perfetto drops a slice that starts below 0 or overlaps the last, and an arrow that points back
                began = max(began, ends.get(tid, 0), calls.get(link, 0) + 2)
                ends[tid] = began + length + 2
            event: dict[str, Any] = {"ph": "X", "name": name, "cat": "device" if device else "host"}
            event |= {"pid": pid, "tid": tid, "ts": began / 1e3, "dur": length / 1e3}
            event |= {"args": {"bytes": nbytes}} if nbytes else {}
            event |= {"bind_id": hex(link), "flow_in" if device else "flow_out": True} if link in calls else {}
            events.append(event)
        names = [_name("process", pid, 0, device.name if device else "host") for device, pid in processes.items()]
        names += [_name("thread", pid, tid, name) for (pid, (_, name)), tid in rows.items()]
        devices = {ledger.name: ledger.driver.description for ledger in self._timers}
        about = {"devices": devices, "dropped": max(0, self._wanted - len(slices))}
        return {"traceEvents": names + sorted(events, key=lambda event: event["ts"]), "otherData": about}


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


@contextmanager
def trace(path: str | os.PathLike[str], *, nvtx: bool = False) -> Iterator[None]:
    """Write a timeline of the block's work on every device and thread to a .json file, even if the block raises.

    With `nvtx`, each slice on the host is also a range for Nsight Systems.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"trace() takes the path of a .json file, not {path!r}")
    check_target(Path(path), [".json"])
    try:
        ranges = import_module("nvtx") if nvtx else None
    except ImportError as error:
        raise HeadraceError("trace(nvtx=True) needs NVIDIA's nvtx package; run `pip install nvtx`") from error
    target, process, timeline, interrupted = Path(path).absolute(), os.getpid(), Timeline(ranges), False
    try:
        watch.add(timeline)
        yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        watch.remove(timeline)
        if os.getpid() == process:  # a forked child leaves the file and the events to its parent
            timeline.close(wait=not interrupted)
            with whole_file(target) as file:
                file.write(json.dumps(timeline.document()).encode())
