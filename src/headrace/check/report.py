"""Accesses, races and waits, in words."""

import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from traceback import format_list
from types import CodeType, FrameType
from typing import NamedTuple

from headrace.check.spans import Span

_DEEPEST = 16
_PLUMBING = (str(Path(__file__).with_name("_"))[:-1], str(sys.modules["contextlib"].__file__))
_WRAPPERS = {"Stream.wait", "Stream.synchronize", "Event.synchronize", "_Outcome.synchronize", "Pools.wait"}


class Origin(NamedTuple):
    """The thread and the calls that something came from."""

    thread: str
    frames: list[tuple[CodeType, int]]
    """The innermost first."""

    @classmethod
    def here(cls) -> "Origin":
        frames: list[tuple[CodeType, int]] = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and len(frames) < _DEEPEST:
            if not frame.f_code.co_filename.startswith(_PLUMBING):
                frames.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        return cls(threading.current_thread().name, frames)

    def asker(self) -> str:
        """The line that asked for a wait."""
        lines = (f"{code.co_filename}:{line}" for code, line in self.frames if code.co_qualname not in _WRAPPERS)
        return next(lines, "an unknown line")

    def __str__(self) -> str:
        stack = format_list([(code.co_filename, line, code.co_name, None) for code, line in reversed(self.frames)])
        return f"from thread {self.thread!r}:\n{''.join(stack)}"


class Access(NamedTuple):
    """One read or write of a range of addresses."""

    start: int
    end: int
    writes: bool
    span: Span
    tick: int
    name: str
    origin: Origin


def race_in_words(earlier: Access, first: str, later: Access, second: str | None, shared: Span) -> str:
    """`first` and `second` name their streams; None is the host."""
    memory = f"{shared.width:,} bytes at {shared.start:#x}" if shared.start >= 0 else "a graph's or engine's own memory"
    before = f"the {earlier.name} on {first} {'writes' if earlier.writes else 'reads'}"
    after = f"the {later.name} on {second or 'the host'} {'writes' if later.writes else 'reads'}"
    fix = "stream.wait(event)" if second else "event.synchronize()"
    return (
        f"{after} {memory} that {before}, and nothing orders them.\n"
        f"Missing: {second or 'the host'} must wait for an event recorded on {first} after the {earlier.name}, "
        f"as with {fix}.\n\n"
        f"Earlier, the {earlier.name}, {earlier.origin}\nLater, the {later.name}, {later.origin}"
    )


@dataclass
class Wait:
    """The waits of one line of source."""

    waiter: str
    """Either "stream" or "host"."""
    where: str
    count: int = 0
    needless: int = 0

    def __str__(self) -> str:
        return f"{self.where}: {self.needless:,} of {self.count:,} {self.waiter} waits ordered nothing"
